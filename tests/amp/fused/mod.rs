//! The fused layers of a transformer.

mod drop_ins;
mod dropout;
pub mod kernels;
mod loss;
mod model;
mod norms;

use burn::tensor::{Device, Int, Tensor};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

/// Values from -2 to 4.
fn drawn(count: usize, seed: u64) -> Vec<f32> {
    let mut rng = StdRng::seed_from_u64(seed);
    (0..count).map(|_| rng.random_range(-2.0..4.0)).collect()
}

fn labels(targets: &[i32], device: &Device) -> Tensor<1, Int> {
    Tensor::from_ints(targets, device)
}
