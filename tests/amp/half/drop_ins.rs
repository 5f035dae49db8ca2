//! The layers that replace Burn's, and what `init` says of Burn's.

use burn::module::{Module, Param, ParamGroup};
use burn::nn::activation::ActivationConfig;
use burn::nn::{self, LinearConfig};
use burn::tensor::{DType, Int, Tensor};
use burn_amp::activations::*;
use burn_amp::*;

use super::super::harness::{alone, assert_says, warned};
use super::super::support::*;

fn unscaled(precision: Precision) -> MixedPrecisionConfig {
    MixedPrecisionConfig::new(precision).with_scaler(LossScalerConfig::new().with_static_scale(1.0))
}

#[test]
fn a_row_that_is_looked_up_5001_times_has_that_gradient_rounded_once() {
    for device in devices() {
        for (precision, expected) in [(Precision::F16, 5000.0), (Precision::Bf16, 4992.0)] {
            if !Precision::supported_by(&device).contains(&precision) {
                continue;
            }
            let burns = nn::EmbeddingConfig::new(2, 1).init(&device);
            let ours = EmbeddingConfig::new(2, 1)
                .init(&device)
                .load_record(burns.clone().into_record());
            assert_eq!(values(ours.weight.val()), values(burns.weight.val()));

            let model = unscaled(precision).init(ours).unwrap();
            let rows = model.forward(Tensor::<2, Int>::ones([1, 5001], &device));
            assert_eq!(rows.dtype(), precision.dtype());
            let grads = model
                .backward(rows.cast(DType::F32).sum())
                .unscale()
                .unwrap();
            assert_eq!(values(grads.get(&model.weight).unwrap()), [0.0, expected]);
            assert_eq!(model.report().unwrap().warnings(), []);
        }
    }
}

#[test]
fn the_activations_equal_burns_in_f32_and_have_a_gradient_of_one_far_out_in_f16() {
    macro_rules! pairs {
        ($device:ident; $($ours:expr, $burns:expr, $slope:literal;)+) => {$(
            let x = vector(&[-3.0, -0.5, 0.0, 0.5, 3.0], &$device);
            assert_close(&values($ours.forward(x.clone())), &values($burns.forward(x)), 1e-6);
            let far = typed(&[11.25, 50.0, 1000.0], [3], DType::F16, &$device).require_grad();
            let grads = $ours.forward(far.clone()).sum().backward();
            assert_close(&values(far.grad(&grads).unwrap()), &[$slope; 3], 1e-3);
        )+};
    }
    for device in devices() {
        pairs! { device;
            EluConfig::new().with_alpha(0.5).init(), nn::EluConfig::new().with_alpha(0.5).init(), 1.0;
            CeluConfig::new().with_alpha(0.5).init(), nn::CeluConfig::new().with_alpha(0.5).init(), 1.0;
            Selu::new(), nn::Selu::new(), 1.0507;
            Gelu::new(), nn::Gelu::new(), 1.0;
            Gelu::new_approximate(), nn::Gelu::new_approximate(), 1.0;
        }
    }
}

#[derive(Module, Debug)]
struct Kept {
    act: nn::Elu,
    keep_f32: KeepF32,
}

#[derive(Module, Debug)]
struct Mixed {
    table: nn::Embedding,
    frozen: nn::Embedding,
    stages: Vec<(nn::Linear, Option<nn::Elu>)>,
    chosen: nn::activation::Activation,
    kept: Kept,
    ours: (Elu, Embedding),
    gain: Param<Tensor<1>>,
}

#[test]
fn init_names_each_unsound_layer_that_runs_in_half_and_no_other() {
    for on in devices() {
        let (elu, table) = (
            || nn::EluConfig::new().init(),
            || nn::EmbeddingConfig::new(2, 2).init(&on),
        );
        let stage = |act| (LinearConfig::new(2, 2).init(&on), act);
        let net = Mixed {
            table: table(),
            frozen: table().no_grad(),
            stages: vec![stage(None), stage(Some(elu()))],
            chosen: ActivationConfig::Selu.init(&on),
            kept: Kept {
                act: elu(),
                keep_f32: KeepF32,
            },
            ours: (EluConfig::new().init(), table().into()),
            gain: Param::from_tensor(vector(&[1.0], &on)),
        };
        let messages = |config: MixedPrecisionConfig, net: Mixed| {
            config
                .init(net)
                .unwrap()
                .report()
                .unwrap()
                .warning_messages()
        };

        let mut found = Vec::new();
        let log = warned(|| found = messages(unscaled(Precision::F16), net.clone()));
        assert_eq!((found.len(), found.join("\n")), (3, log));
        assert_says(
            &found[0],
            &["Embedding at `table` sums", "burn_amp::Embedding"],
        );
        assert_says(&found[1], &["Elu at `stages.1.1` has a NaN gradient"]);
        assert_says(&found[2], &["Selu at `chosen.Selu` has"]);

        let wide_table =
            unscaled(Precision::F16).with_f32_group(ParamGroup::from_path("table.weight"));
        assert_eq!(messages(wide_table, net.clone()).len(), 2);
        assert_eq!(messages(unscaled(Precision::F32), net.clone()), [""; 0]);
        assert_eq!(messages(unscaled(Precision::F16), net.valid()), [""; 0]);
    }
}

#[test]
fn a_loss_that_was_computed_in_half_draws_one_warning() {
    alone(&[], || {
        let model = wrap(Weights::new(&[&[1.0]], &cpu()), modest());
        assert_eq!(warned(|| drop(model.backward(model.sum()))), "");
        let said = [(); 2].map(|()| warned(|| drop(model.backward(model.w[0].val().mean()))));
        assert_says(
            &said[0],
            &[
                "the loss was computed in f16",
                "Cast the model's output to f32",
            ],
        );
        assert_eq!(said[1], "");
    });
}
