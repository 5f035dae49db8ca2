//! The layers of a transformer.

use std::collections::HashMap;

use burn::module::Param;
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use burn_amp::{CrossEntropyLossConfig, EmbeddingConfig, Precision};
use burn_safe_norm::{LayerNormConfig, RmsNormConfig};
use serde::Deserialize;

use super::support::*;
use super::{Number, cases};

/// The devices of both modes that have `precision`.
fn devices_with(precision: Precision) -> impl Iterator<Item = Device> {
    norm_devices().filter(move |it| Precision::supported_by(it).contains(&precision))
}

fn rounding(precision: Precision) -> f32 {
    match precision {
        Precision::F16 => 1.0 / 1024.0,
        Precision::Bf16 => 1.0 / 128.0,
        _ => 1e-5,
    }
}

#[derive(Deserialize)]
struct NormCase {
    name: String,
    dtype: Precision,
    shape: [usize; 3],
    centred: bool,
    #[serde(flatten)]
    tensors: HashMap<String, Vec<f32>>,
}

#[test]
fn layer_norm_and_rms_norm_follow_pytorch() {
    for case in cases::<NormCase>("row_norm.json") {
        println!("{}", case.name);
        for device in devices_with(case.dtype) {
            let param = |name| Some(Param::from_tensor(vector(case.tensors.get(name)?, &device)));
            let tensor = |name| typed(&case.tensors[name], case.shape, case.dtype.dtype(), &device);
            let (input, gamma, beta) = (
                tensor("input").require_grad(),
                param("gamma").unwrap(),
                param("beta"),
            );
            let output = if case.centred {
                let mut norm = LayerNormConfig::new(case.shape[2]).init(&device);
                (norm.gamma, norm.beta) = (gamma.clone(), beta.clone());
                norm.forward(input.clone())
            } else {
                let mut norm = RmsNormConfig::new(case.shape[2]).init(&device);
                norm.gamma = gamma.clone();
                norm.forward(input.clone())
            };
            assert_eq!(output.dtype(), case.dtype.dtype());
            let grads = (output.clone() * tensor("upstream")).backward();

            assert_close(
                &values(output),
                &case.tensors["output"],
                rounding(case.dtype),
            );
            // Over a constant row, it is 316 times a difference.
            let tolerance = rounding(case.dtype).max(1e-4);
            assert_close(
                &values(input.grad(&grads).unwrap()),
                &case.tensors["input_grad"],
                tolerance,
            );
            for (param, name) in [(Some(gamma), "gamma_grad"), (beta, "beta_grad")] {
                let Some(param) = param else { continue };
                assert_close(
                    &values(param.grad(&grads).unwrap()),
                    &case.tensors[name],
                    1e-5,
                );
            }
        }
    }
}

#[derive(Deserialize)]
struct LossCase {
    name: String,
    dtype: Precision,
    shape: [usize; 2],
    config: CrossEntropyLossConfig,
    logits: Vec<Number>,
    targets: Vec<i32>,
    loss: f32,
    grad: Vec<f32>,
}

#[test]
fn cross_entropy_follows_pytorch() {
    for case in cases::<LossCase>("cross_entropy.json") {
        println!("{} in {}", case.name, case.dtype);
        for device in devices_with(case.dtype) {
            let logits: Vec<_> = case.logits.iter().map(Number::value).collect();
            let logits = typed(&logits, case.shape, case.dtype.dtype(), &device).require_grad();
            let targets = Tensor::<1, Int>::from_ints(case.targets.as_slice(), &device);
            let loss = case.config.init(&device).forward(logits.clone(), targets);
            assert_eq!(loss.dtype(), DType::F32);
            let grad = logits.grad(&(loss.clone() * 64.0).backward()).unwrap();
            assert_close(&values(loss), &[case.loss], 1e-5);
            assert_close(&values(grad), &case.grad, rounding(case.dtype));
        }
    }
}

#[derive(Deserialize)]
struct EmbeddingCase {
    dtype: Precision,
    shape: [usize; 2],
    indices: Vec<i32>,
    upstream: Vec<f32>,
    grad: Vec<f32>,
}

#[test]
fn the_embeddings_gradient_follows_pytorch() {
    for case in cases::<EmbeddingCase>("embedding.json") {
        let ([rows, width], length, dtype) =
            (case.shape, case.indices.len() / 2, case.dtype.dtype());
        for device in devices_with(case.dtype) {
            let mut layer = EmbeddingConfig::new(rows, width).init(&device);
            layer.weight = Param::from_tensor(Tensor::zeros(case.shape, (&device, dtype)));
            let indices =
                Tensor::from_data(TensorData::new(case.indices.clone(), [2, length]), &device);
            let upstream = typed(&case.upstream, [2, length, width], dtype, &device);
            let grads = (layer.forward(indices) * upstream).backward();
            assert_close(
                &values(layer.weight.grad(&grads).unwrap()),
                &case.grad,
                rounding(case.dtype),
            );
        }
    }
}
