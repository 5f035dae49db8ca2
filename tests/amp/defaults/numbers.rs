//! Results that must be right, or else not finite.

use burn::nn::{Initializer, LinearConfig};
use burn::tensor::{DType, Int, Tensor};
use burn_amp::*;

use super::super::harness::alone;
use super::super::support::*;
use super::sloped;

#[test]
fn under_autocast_a_long_sum_and_a_product_of_large_results_are_right() {
    for device in devices() {
        let device = device.amp(Precision::F16).unwrap();
        let output = |inputs: usize, value: f64| {
            let layer = LinearConfig::new(inputs, 4).with_bias(false);
            let layer = layer
                .with_initializer(Initializer::Constant { value })
                .init(&device);
            layer
                .forward(Tensor::<2>::ones([1, inputs], &device))
                .cast(DType::F32)
        };
        assert_close(&values(output(4096, 0.1)), &[409.6; 4], 1e-3);
        let [first, second] = [0, 1].map(|at| output(1, 300.0).narrow(1, at, 1));
        assert_eq!(values(first.clone() * second), [90_000.0]);
        assert_close(
            &values(first / output(1, 0.001).narrow(1, 0, 1)),
            &[300_000.0],
            1e-3,
        );
    }
}

#[test]
fn under_autocast_an_empty_batch_has_a_gradient_of_0() {
    alone(&[], || {
        for device in devices() {
            let device = device.amp(Precision::F16).unwrap();
            let layer = LinearConfig::new(8, 3).init(&device);
            let output = layer.forward(Tensor::<3>::zeros([0, 4, 8], &device));
            assert_eq!(output.dims(), [0, 4, 3]);
            assert_eq!(
                values(layer.weight.grad(&output.sum().backward()).unwrap()),
                [0.0; 24]
            );
        }
    });
}

#[test]
fn compact_state_trains_a_weight_beside_one_with_far_larger_gradients() {
    for device in devices() {
        let moved = |steps: usize, slopes: &dyn Fn(usize) -> [f32; 2]| {
            let config = in_half(Precision::F32);
            let mut model = config.init(Weights::new(&[&[0.0; 2]], &device)).unwrap();
            let config = FusedAdamWConfig::new()
                .with_epsilon(1e-12)
                .with_weight_decay(0.0);
            let mut optim = config.with_compact_state(true).init();
            for step in 0..steps {
                model
                    .step(
                        &mut optim,
                        1e-3,
                        model.backward(sloped(&model, &slopes(step))),
                    )
                    .unwrap();
            }
            -model.finish().unwrap().values()[0][1]
        };
        assert_close(&[moved(300, &|_| [1.0, 1e-5]) / 0.3], &[1.0], 0.03);
        assert_close(
            &[moved(1000, &|step| {
                [if step == 50 { 1e6 } else { 0.01 }, 0.01]
            })],
            &[0.999],
            0.02,
        );
    }
}

#[test]
fn an_index_that_is_not_in_the_table_skips_the_step() {
    for precision in [Precision::F16, Precision::F32] {
        for index in [4, -1] {
            let mut model = in_half(precision)
                .init(EmbeddingConfig::new(4, 2).init(&gpu()))
                .unwrap();
            let rows = model
                .forward(Tensor::<2, Int>::from_ints([[3, index]], &gpu()))
                .cast(DType::F32);
            assert_eq!(
                values(rows.clone())
                    .iter()
                    .map(|it| it.is_nan())
                    .collect::<Vec<_>>(),
                [false, false, true, true]
            );
            model
                .step(
                    &mut FusedSgdConfig::new().init(),
                    0.1,
                    model.backward(rows.mean()),
                )
                .unwrap();
            assert_eq!(model.report().unwrap().outcome(), Some(Outcome::BadLoss));
        }
    }
}
