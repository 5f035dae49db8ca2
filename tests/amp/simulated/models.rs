//! What differs between the GPUs that the driver stands in for.

use burn::nn::LinearConfig;
use burn::tensor::module::conv2d_weight_backward;
use burn::tensor::ops::ConvOptions;
use burn::tensor::{DType, Device};
use burn_amp::*;

use super::super::half::{draw, error};
use super::super::harness::{alone, assert_says, stderr_of};
use super::super::support::*;

/// The product of two square matrices, one full of `value` and one of ones, over their side.
fn mean_product(value: f32, dtype: DType) -> Vec<f32> {
    let [left, right] = [value, 1.0].map(|it| typed(&[it; 64 * 64], [64, 64], dtype, &gpu()));
    values(left.matmul(right).cast(DType::F32) / 64.0)
}

/// TF32 rounds it to 1.
const FINE: f32 = 1.0 + 1.0 / 4096.0;

#[test]
fn an_a100_rounds_the_operands_of_an_f32_product_to_tf32() {
    alone(&[("SIMULATED_CUDA_MODEL", "A100")], || {
        assert_eq!(mean_product(FINE, DType::F32), [1.0; 64 * 64])
    });
}

/// What a process on this `model` of GPU is told while it wraps a layer in each of these `precisions`.
fn told(model: &str, precisions: &[Precision]) -> Option<String> {
    stderr_of(&[("SIMULATED_CUDA_MODEL", model)], || {
        for precision in precisions {
            let net = LinearConfig::new(2, 2).init(&gpu());
            MixedPrecisionConfig::new(*precision).init(net).unwrap();
        }
    })
}

#[test]
fn a_t4_multiplies_in_every_type_and_exactly_in_f32() {
    alone(&[("SIMULATED_CUDA_MODEL", "T4")], || {
        for (value, dtype) in [(FINE, DType::F32), (1.5, DType::F16), (1.5, DType::BF16)] {
            assert_eq!(mean_product(value, dtype), [value; 64 * 64]);
        }
    });
}

#[test]
fn a_t4_says_that_bf16_is_slow_and_needs_no_other_compiler() {
    if let Some(said) = told("T4", &[Precision::Bf16]) {
        assert_says(&said, &["tensor cores take f16 and not bf16"]);
        assert!(!said.contains("nvrtc"), "{said}");
    }
}

#[test]
fn a_slow_build_says_once_which_features_it_lacks() {
    if let Some(said) = told("A100", &[Precision::Bf16, Precision::F16]) {
        assert_says(&said, &["slower", "`autotune`"]);
        assert_eq!(
            (said.lines().count(), said.contains("`nvrtc`")),
            (1, !cfg!(feature = "nvrtc")),
            "{said}"
        );
    }
}

#[test]
fn a_weights_gradient_over_one_large_image_is_summed_in_bands_of_rows() {
    alone(&[("SIMULATED_CUDA_MODEL", "A100")], || {
        let shapes = [[1, 8, 751, 749], [8, 8, 9, 7], [1, 8, 375, 375]];
        let run = |device: Device, dtype| {
            let [x, weight, grad] = shapes.map(|shape| {
                let drawn = draw(shape.iter().product(), 1.0, shape[2] as u64);
                typed(&drawn, shape, dtype, &device.clone().inner())
            });
            let options = ConvOptions::new([2; 2], [3; 2], [1; 2], 1);
            values(conv2d_weight_backward(x, weight, grad, options))
        };
        let error = error(&run(gpu(), DType::F16), &run(cpu(), DType::F32), 0.0);
        assert!(error <= 1e-3, "{error}");
    });
}
