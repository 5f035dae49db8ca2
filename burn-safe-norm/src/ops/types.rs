//! The settings and the state that BatchNorm's passes take.

use burn::backend::DispatchTensor;
use burn::tensor::Tensor;
use serde::{Deserialize, Serialize};

/// Normalizes with the batch's statistics, and updates the running ones where they stay finite.
///
/// - In: input, γ, β, then [`Running`].
/// - Out: output, mean, inverse deviation, then [`Running`].
///
/// The inverse deviation is NaN where a channel is rejected. It is negative where a channel is constant, and so both are the running ones.
/// A channel is constant too if its own statistics would normalize it to a deviation below this, since ε then outweighs its variance.
/// A layer before the norm can cancel a constant's mean, and leave its rounding.
pub const FAINT: f32 = 0.01;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Forward {
    pub epsilon: f32,
    pub momentum: f32,
    /// Multiplies the batch's variance on its way into the running one.
    pub correction: f32,
    /// A channel is constant if its deviation is at most this share of its mean. Negative if none is to be.
    pub constant_within: f32,
}

/// - In: input, the output's gradient, γ, mean, inverse deviation.
/// - Out: the gradients of the input, γ and β.
#[derive(Serialize, Deserialize)]
pub struct Backward;

/// The state that a training batch updates.
pub struct Running {
    pub mean: Tensor<1>,
    pub variance: Tensor<1>,
    /// Updates that were rejected.
    pub rejected: Tensor<1>,
}

impl Running {
    pub fn into_tensors(self) -> [DispatchTensor; 3] {
        [self.mean, self.variance, self.rejected].map(Tensor::into_dispatch)
    }

    pub fn from_tensors(tensors: [DispatchTensor; 3]) -> Self {
        let [mean, variance, rejected] = tensors.map(Tensor::from_dispatch);
        Self {
            mean,
            variance,
            rejected,
        }
    }
}

/// The numbers in the [totals](super::shared) of one channel.
pub const PER_CHANNEL: usize = 4;

/// - In: the input, and for the backward pass the output's gradient and the mean.
/// - Out: this replica's totals.
#[derive(Serialize, Deserialize)]
pub struct Totals;

/// The middle of [`Forward`].
///
/// - In: the totals of all replicas, one after another, then [`Running`].
/// - Out: mean, inverse deviation, then [`Running`].
#[derive(Serialize, Deserialize)]
pub struct Merge {
    pub settings: Forward,
    /// Per channel, over all replicas.
    pub values: f32,
}

/// - In: input, γ, β, mean, inverse deviation.
/// - Out: output.
#[derive(Serialize, Deserialize)]
pub struct Normalize;

/// - In: input, the output's gradient, γ, mean, inverse deviation, this replica's totals, and those of all.
/// - Out: the gradients of the input, γ and β.
#[derive(Serialize, Deserialize)]
pub struct Gradients {
    /// Per channel, over all replicas.
    pub values: f32,
}
