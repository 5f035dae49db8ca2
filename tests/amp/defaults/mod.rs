//! Ordinary programs that a default could spoil in silence.

mod averages;
#[cfg(target_os = "linux")]
pub mod memory;
mod models;
mod numbers;
mod saved;
pub mod statistics;
mod steps;
mod trainers;

use burn::module::Module;
use burn::tensor::{DType, Tensor};
use burn_amp::*;

use super::support::*;

/// Its gradient is `slopes` in the first weight.
fn sloped(model: &Weights, slopes: &[f32]) -> Tensor<1> {
    let weight = model.w[0].val().cast(DType::F32);
    (vector(slopes, &weight.device()) * weight).sum()
}

fn unscaled<M: Module>(module: M) -> MixedPrecision<M> {
    wrap(module, LossScalerConfig::new().with_static_scale(1.0))
}
