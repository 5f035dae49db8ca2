//! LayerNorm and RmsNorm as drop-ins, at their edges, and used wrongly.

use burn::config::Config;
use burn::module::{Module, Param};
use burn::nn;
use burn::tensor::{DType, Tensor};
use burn_safe_norm::{LayerNorm, LayerNormConfig, RmsNorm, RmsNormConfig};
use burn_store::{ModuleSnapshot, PyTorchToBurnAdapter, SafetensorsStore};

use super::super::harness::assert_says;
use super::super::support::*;
use super::drawn;

#[test]
fn they_load_burns_configs_and_records_and_then_print_and_compute_as_burns_do() {
    macro_rules! check {
        ($device:ident, $config:ident, $burns:expr) => {
            let mut burns = $burns.init(&$device);
            burns.gamma = Param::from_tensor(vector(&drawn(4, 1), &$device));
            let config = $config::load_binary($burns.to_string().as_bytes()).unwrap();
            let ours = config
                .init(&$device)
                .load_record(burns.clone().into_record());
            let back = $burns
                .init(&$device)
                .load_record(ours.clone().into_record());
            assert_eq!(ours.to_string(), burns.to_string());
            let x = typed(&drawn(12, 0), [3, 4], DType::F32, &$device);
            assert_close(
                &values(ours.forward(x.clone())),
                &values(burns.forward(x.clone())),
                1e-5,
            );
            assert_close(
                &values(ours.valid().forward(x.clone().inner())),
                &values(back.forward(x)),
                1e-5,
            );
        };
    }
    for device in devices() {
        check!(
            device,
            LayerNormConfig,
            nn::LayerNormConfig::new(4).with_epsilon(0.5)
        );
        check!(
            device,
            LayerNormConfig,
            nn::LayerNormConfig::new(4).with_bias(false)
        );
        check!(
            device,
            RmsNormConfig,
            nn::RmsNormConfig::new(4).with_epsilon(0.5)
        );
    }
}

#[derive(Module, Debug)]
struct Holder {
    ln: LayerNorm,
    rms: RmsNorm,
}

/// `tests/fixtures/pytorch/record.py` wrote the file.
#[test]
fn pytorchs_weights_load_with_no_renaming() {
    let mut holder = Holder {
        ln: LayerNormConfig::new(2).init(&cpu()),
        rms: RmsNormConfig::new(2).init(&cpu()),
    };
    let store = SafetensorsStore::from_file("tests/fixtures/pytorch/row_norms.safetensors");
    holder
        .load_from(&mut store.with_from_adapter(PyTorchToBurnAdapter))
        .unwrap();
    let loaded =
        [holder.ln.gamma, holder.ln.beta.unwrap(), holder.rms.gamma].map(|it| values(it.val()));
    assert_eq!(loaded.concat(), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
}

#[test]
fn a_row_that_is_not_finite_or_whose_squares_are_not_gives_nan_and_spares_the_others() {
    for device in norm_devices() {
        let rows = [f32::NAN, 0.0, 1.0, f32::INFINITY, 1e30, -1e30, -3.0, 3.0];
        let x = typed(&rows, [4, 2], DType::F32, &device);
        let (layer, rms) = (
            LayerNormConfig::new(2).init(&device),
            RmsNormConfig::new(2).init(&device),
        );
        for output in [layer.forward(x.clone()), rms.forward(x)].map(values) {
            assert!(output[..6].iter().all(|it| it.is_nan()), "{output:?}");
            assert_close(&output[6..], &[-1.0, 1.0], 1e-5);
        }
    }
}

#[test]
fn an_empty_batch_passes_and_a_frozen_layer_still_hands_the_gradient_on() {
    for device in devices() {
        let layer = LayerNormConfig::new(3).init(&device);
        assert_eq!(
            layer.forward(Tensor::<3>::zeros([2, 0, 3], &device)).dims(),
            [2, 0, 3]
        );
        let grads_of = |layer: &LayerNorm| {
            let x = vector(&[1.0, 2.0, 4.0], &device).require_grad();
            let grads = (layer.forward(x.clone()) * vector(&[1.0, 0.0, 0.0], &device)).backward();
            (
                values(x.grad(&grads).unwrap()),
                layer.gamma.grad(&grads).is_some(),
            )
        };
        let (trained, frozen) = (grads_of(&layer), grads_of(&layer.clone().no_grad()));
        assert!(trained.0[0] > 0.1 && trained.1);
        assert_eq!(frozen, (trained.0, false));
    }
}

#[test]
fn settings_and_input_that_do_not_fit_are_named() {
    let (layer, rms) = (
        LayerNormConfig::new(3).init(&cpu()),
        RmsNormConfig::new(3).init(&cpu()),
    );
    let mut short = layer.clone();
    short.beta = Some(Param::from_tensor(vector(&[0.0], &cpu())));
    let x = || Tensor::<2>::zeros([2, 3], &cpu());
    for (error, reason) in [
        (
            LayerNormConfig::new(0).try_init(&cpu()).err(),
            "LayerNorm setting: `d_model` is 0",
        ),
        (
            RmsNormConfig::new(1)
                .with_epsilon(0.0)
                .try_init(&cpu())
                .err(),
            "RmsNorm setting: `epsilon` is 0.0",
        ),
        (
            layer.try_forward(x().transpose()).err(),
            "shape [..., 3], but got [3, 2]",
        ),
        (
            rms.try_forward(x().cast(DType::F64)).err(),
            "RmsNorm takes f32, f16 or bf16 input, but got f64",
        ),
        (
            rms.try_forward(Tensor::<1>::zeros([3], &gpu())).err(),
            "but its input is on",
        ),
        (
            short.try_forward(x()).err(),
            "`beta` is 1 long where `gamma` is 3",
        ),
    ] {
        assert_says(&error.unwrap(), &[reason]);
    }
}
