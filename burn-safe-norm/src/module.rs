//! What all the layers need from Burn's modules and autodiff.

use burn::module::{Content, Module, ModuleDisplay, ModuleDisplayDefault};
use burn::tensor::Tensor;

/// Gives `tensor` the kind of autodiff that `other` has, if any. Burn refuses to combine two kinds.
pub fn joining<const D: usize, const E: usize>(tensor: Tensor<D>, other: &Tensor<E>) -> Tensor<D> {
    match other.gradient_checkpointing_strategy() {
        Some(strategy) if tensor.gradient_checkpointing_strategy() != Some(strategy) => tensor
            .autodiff()
            .with_gradient_checkpointing_strategy(strategy),
        _ => tensor,
    }
}

/// burn-amp's `MixedPrecision` leaves a module in f32 if Burn's visitors see a field named
/// `keep_f32` in it.
#[derive(Clone, Copy, Debug)]
pub struct KeepF32;

impl Module for KeepF32 {
    burn::empty!(module);
}

impl ModuleDisplayDefault for KeepF32 {
    fn content(&self, content: Content) -> Option<Content> {
        Some(content)
    }
}

impl ModuleDisplay for KeepF32 {}
