//! The two training passes, as a backend extension.
//!
//! Each works on a fixed number of float tensors. The input, the output and their gradients
//! are `[batch, channels, ...]` in one type, and never empty. Everything else is an f32 vector with a
//! value per channel.

#[cfg(any(feature = "kernels", feature = "flex", feature = "serve"))]
mod autodiff;
#[cfg(feature = "flex")]
mod cpu;
mod dispatch;
#[cfg(feature = "kernels")]
mod fusion;
#[cfg(any(feature = "kernels", feature = "flex", feature = "serve"))]
mod grouped;
#[cfg(feature = "kernels")]
mod kernels;
mod portable;
#[cfg(feature = "serve")]
pub mod remote;
#[cfg(any(feature = "kernels", feature = "flex", feature = "serve"))]
mod typed;
#[cfg(any(feature = "kernels", feature = "flex", feature = "serve"))]
#[cfg_attr(not(any(feature = "flex", feature = "serve")), allow(dead_code))]
mod untyped;

use burn::tensor::Tensor;

pub use dispatch::train;
#[cfg(any(feature = "kernels", feature = "flex", feature = "serve"))]
pub use grouped::normalize;
pub use portable::{absorb, moments, with_statistics};

/// From a replica's sums for the gradients of γ and β, the group's, and its number of values.
pub type Total = std::sync::Arc<dyn Fn([Tensor<1>; 2]) -> ([Tensor<1>; 2], f32) + Send + Sync>;

/// With no backend to name, there can be no node in Burn's graph.
#[cfg(not(any(feature = "kernels", feature = "flex", feature = "serve")))]
pub fn normalize<const D: usize>(
    _: Tensor<D>,
    _: [Tensor<1>; 2],
    _: [Tensor<1>; 2],
    _: Total,
) -> Option<Tensor<D>> {
    None
}

/// The state that a training batch updates.
pub struct Running {
    pub mean: Tensor<1>,
    pub variance: Tensor<1>,
    /// Updates that were rejected.
    pub rejected: Tensor<1>,
}

/// Normalizes with the batch's statistics, and updates the running ones where they stay finite.
///
/// - In: input, γ, β, then [`Running`].
/// - Out: output, mean, inverse deviation (NaN where rejected), then [`Running`].
#[derive(Clone, Copy, Debug)]
pub struct Forward {
    pub epsilon: f32,
    pub momentum: f32,
    /// Multiplies the batch's variance on its way into the running one.
    pub correction: f32,
}

/// - In: input, the output's gradient, γ, mean, inverse deviation.
/// - Out: the gradients of the input, γ and β.
#[cfg(any(feature = "kernels", feature = "flex", feature = "serve"))]
#[derive(Clone, Copy, Debug)]
pub struct Backward;

/// A backend that can run `O`. The first output is like the first input, and the others are vectors.
#[cfg(any(feature = "kernels", feature = "flex", feature = "serve"))]
pub trait Run<O, const IN: usize, const OUT: usize>: burn::backend::Backend {
    fn run(op: O, inputs: [Self::FloatTensorPrimitive; IN]) -> [Self::FloatTensorPrimitive; OUT];
}
