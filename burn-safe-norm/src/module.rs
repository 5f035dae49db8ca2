//! What all the layers need from Burn's autodiff.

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
