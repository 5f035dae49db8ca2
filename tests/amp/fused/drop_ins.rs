//! The embedding and GELU, beside Burn's.

use burn::module::Module;
use burn::nn;
use burn::tensor::{DType, Int, Tensor};
use burn_amp::activations::*;
use burn_amp::*;

use super::super::support::*;

fn unscaled(precision: Precision) -> MixedPrecisionConfig {
    in_half(precision).with_scaler(LossScalerConfig::new().with_static_scale(1.0))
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
fn gelu_equals_burns_in_f32_and_has_a_gradient_of_one_far_out_in_f16() {
    for device in devices() {
        for (ours, burns) in [
            (Gelu::new(), nn::Gelu::new()),
            (Gelu::new_approximate(), nn::Gelu::new_approximate()),
        ] {
            let x = vector(&[-3.0, -0.5, 0.0, 0.5, 3.0], &device);
            assert_close(
                &values(ours.forward(x.clone())),
                &values(burns.forward(x)),
                1e-6,
            );
            let far = typed(&[11.25, 50.0, 1000.0], [3], DType::F16, &device).require_grad();
            let grads = ours.forward(far.clone()).sum().backward();
            assert_close(&values(far.grad(&grads).unwrap()), &[1.0; 3], 1e-3);
        }
    }
}
