//! What lets a Llama train in little memory.

mod attention;
mod drivers;
mod encodings;
mod head;
#[path = "../../../examples/llama/net.rs"]
#[allow(dead_code)]
mod llama;
mod lora;
mod memory;
mod recomputing;

use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::{DType, Device, Gradients, Int, Tensor, TensorData};
use burn_amp::LossScalerConfig;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::support::*;

/// Multiples of 1/64 from -1 to 1, which every type holds, TF32 too.
fn drawn<const D: usize>(shape: [usize; D], seed: u64, dtype: DType, device: &Device) -> Tensor<D> {
    let mut rng = StdRng::seed_from_u64(seed);
    let values = (0..shape.iter().product()).map(|_| rng.random_range(-64..=64) as f32 / 64.0);
    typed(&Vec::from_iter(values), shape, dtype, device)
}

fn leaf<const D: usize>(shape: [usize; D], seed: u64, dtype: DType, device: &Device) -> Tensor<D> {
    drawn(shape, seed, dtype, device).require_grad()
}

fn tokens<const D: usize>(
    shape: [usize; D],
    below: i32,
    seed: u64,
    device: &Device,
) -> Tensor<D, Int> {
    let mut rng = StdRng::seed_from_u64(seed);
    let values = (0..shape.iter().product()).map(|_| rng.random_range(0..below));
    Tensor::from_data(TensorData::new(values.collect(), shape), device)
}

/// The backward pass of a weighted sum of `output`. It has a loss scale, without which autocast would compute in f32.
fn backward<const D: usize>(output: Tensor<D>) -> Gradients {
    let weights = drawn(output.dims(), 99, DType::F32, &output.device());
    let scaler = LossScalerConfig::new()
        .with_init_scale(1.0)
        .init(&output.device());
    let (loss, mut grads) = ((output.cast(DType::F32) * weights).sum(), None);
    drop(
        scaler
            .unwrap()
            .backward_with(loss, &Weights { w: Vec::new() }, |scaled| {
                grads = Some(scaled.backward());
                Default::default()
            }),
    );
    grads.unwrap()
}

/// The CPU in f32, the GPU in f32 and f16 and under checkpointing, and the GPU under autocast. Each has the error that it may have.
fn settings() -> impl Iterator<Item = (Device, DType, f32)> {
    let single = if has_tf32(&gpu()) { 2e-3 } else { 1e-5 };
    let all = [
        (cpu(), DType::F32, 1e-5),
        (gpu(), DType::F32, single),
        (gpu(), DType::F16, 3e-3),
        (gpu().gradient_checkpointing(), DType::F16, 3e-3),
        (under_autocast(), DType::F32, 3e-3),
    ];
    all.into_iter().enumerate().map(|(at, it)| {
        println!("in setting {at}");
        it
    })
}

fn under_autocast() -> Device {
    norm_devices().nth(2).unwrap()
}

/// Each list is within `tolerance` of its own, relative to that one's norm.
#[track_caller]
fn assert_near(actual: &[Vec<f32>], expected: &[Vec<f32>], tolerance: f32) {
    assert_eq!(actual.len(), expected.len());
    for (at, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert_eq!(actual.len(), expected.len(), "list {at}");
        let gap: f32 = actual
            .iter()
            .zip(expected)
            .map(|(a, b)| (a - b).powi(2))
            .sum();
        let size: f32 = expected.iter().map(|it| it * it).sum();
        assert!(
            gap.sqrt() <= tolerance * size.sqrt() + 1e-6,
            "list {at} is off by {} of {}",
            gap.sqrt(),
            size.sqrt()
        );
    }
}

/// That of each parameter, or nothing.
fn gradients(module: &impl Module, grads: &Gradients) -> Vec<Vec<f32>> {
    struct Gather<'a>(&'a Gradients, Vec<Vec<f32>>);
    impl ModuleVisitor for Gather<'_> {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            let grad = param
                .is_require_grad()
                .then(|| param.grad(self.0))
                .flatten();
            self.1.push(grad.map(values).unwrap_or_default());
        }
    }
    let mut gather = Gather(grads, Vec::new());
    module.visit(&mut gather);
    gather.1
}

fn small_llama(
    layers: usize,
    dropout: f64,
    length: usize,
    recomputes: bool,
    device: &Device,
) -> llama::Net {
    let sizes = llama::Sizes {
        vocab_size: 64,
        hidden_size: 32,
        intermediate_size: 48,
        num_hidden_layers: layers,
        num_attention_heads: 4,
        num_key_value_heads: Some(2),
        attention_dropout: dropout,
        tie_word_embeddings: true,
        ..Default::default()
    };
    seeded(llama::Net::new(&sizes, length, recomputes, device))
}

/// Of predicting each token itself.
fn loss_of(net: &llama::Net, text: Tensor<2, Int>) -> Tensor<1> {
    net.loss(net.hidden(text.clone()).flatten(0, 1), text.flatten(0, 1))
}
