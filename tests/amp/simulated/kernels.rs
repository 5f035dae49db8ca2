//! What the kernels move, and what they rely on.

use burn::tensor::{DType, Tensor};
use burn_amp::*;

use super::super::harness::alone;
use super::super::norm::layer;
use super::super::norm_kernels::backward_from;
use super::super::support::*;
use super::super::{fused, kernels, norm_kernels};
use super::counted;

#[test]
fn a_bad_gradient_is_found_even_where_its_product_comes_out_finite() {
    alone(&[("SIMULATED_CUDA_FINITE_MATH", "true")], || {
        assert_eq!(values(vector(&[f32::INFINITY], &gpu()) * 3.0), [0.0]);
        for kind in [Kind::Stock, Kind::Fused] {
            for (bad, dtype) in [(f32::INFINITY, DType::F16), (f32::NAN, DType::F32)] {
                let mut model = wrap(Weights::new(&[&[0.0; 8]], &gpu()), modest());
                let grad = [1.0, 1.0, bad, 1.0, 1.0, 1.0, 1.0, 1.0];
                let grads = model.given(model.scaler(), 1.0, &[&grad], dtype);
                kind.sgd().step(&mut model, 1.0, grads).unwrap();
                assert_eq!(model.report().unwrap().outcome(), Some(Outcome::Overflow));
            }
        }
    });
}

/// For newer GPUs, the compilers use instructions that the default device lacks, above all for bf16.
fn agree_with_the_portable_versions(model: &str) {
    alone(&[("SIMULATED_CUDA_MODEL", model)], || {
        kernels::agrees_with_the_portable_version(2, &gpu());
        norm_kernels::agrees_with_the_portable_version(12, &gpu());
        fused::kernels::agree_with_the_portable_versions(4, &gpu());
    });
}

#[test]
fn the_kernels_for_an_a100_agree_with_the_portable_versions() {
    agree_with_the_portable_versions("A100");
}

#[test]
fn the_kernels_for_an_h100_agree_with_the_portable_versions() {
    agree_with_the_portable_versions("H100");
}

/// The bytes that a forward and a backward pass move, over the least that they could.
fn traffic([batch, channels, side]: [usize; 3], channels_last: bool, dtype: DType) -> f64 {
    let (device, elements) = (gpu().inner(), batch * channels * side * side);
    // A flat buffer has no gaps between its rows.
    let tensor = || {
        let flat = typed(&vec![1.0; elements], [elements], dtype, &device);
        Tensor::from_inner(match channels_last {
            true => (flat.reshape([batch, 1, side, side, channels])).permute([0, 4, 1, 2, 3]),
            false => flat.reshape([batch, channels, 1, side, side]),
        })
    };
    let (norm, input, upstream) = (layer(channels, &gpu()), tensor().require_grad(), tensor());
    device.sync().unwrap();
    let bytes = counted("traffic", || {
        let _grads = backward_from(norm.forward(input), upstream);
        device.sync().unwrap();
    });
    // Burn starts the backward pass from a tensor of ones, which is not the layer's.
    let tensors = bytes as f64 / (elements * dtype.size()) as f64 - 1.0;
    tensors / 8.0
}

#[test]
fn channels_last_batch_norm_moves_at_most_15_percent_more_than_channels_first() {
    alone(&[("SIMULATED_CUDA_TRAFFIC", "true")], || {
        let shapes = [
            [32, 64, 28],
            [8, 256, 14],
            [8, 2048, 7],
            [4, 96, 32],
            [2, 8, 112],
            [2, 3, 224],
            [4, 1001, 8],
            [4, 136, 16],
            [4, 100, 16],
            [4, 40, 16],
        ];
        let mut worst = 0f64;
        for shape in shapes {
            for dtype in [DType::F16, DType::F32] {
                let [first, last] = [false, true].map(|it| traffic(shape, it, dtype));
                println!("{shape:?} in {}: {first:.3} and {last:.3}", dtype.name());
                assert!(first >= 1.0 && last >= 1.0);
                worst = worst.max(last / first);
            }
        }
        assert!(worst <= 1.15, "{worst}");
    });
}
