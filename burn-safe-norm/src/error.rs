use burn::tensor::{DType, Shape};
use burn_amp_core::norms::Fault;

/// Why a layer cannot be built or applied. Nothing has changed when one of these is returned.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is out of its range.
    #[error("invalid {kind} setting: `{field}` is {value}, but must be {expected}")]
    #[non_exhaustive]
    InvalidSetting {
        /// The layer's type.
        kind: &'static str,
        /// The setting's name.
        field: &'static str,
        /// The value that it was given.
        value: String,
        /// The values that it may have.
        expected: &'static str,
    },

    /// The input does not have the layer's channels on its second axis.
    #[error(
        "this BatchNorm has {channels} channels and takes input of shape [batch, {channels}, ...], \
         but got {:?}",
        shape.to_vec()
    )]
    #[non_exhaustive]
    Shape {
        /// The layer's `num_features`.
        channels: usize,
        /// The input's shape.
        shape: Shape,
    },

    /// The input's last axis is not as long as the layer's parameters.
    #[error(
        "this {kind} has a `d_model` of {d_model} and takes input of shape [..., {d_model}], but got {:?}",
        shape.to_vec()
    )]
    #[non_exhaustive]
    Width {
        /// The layer's type.
        kind: &'static str,
        /// The layer's `d_model`.
        d_model: usize,
        /// The input's shape.
        shape: Shape,
    },

    /// The input has a type that f32 statistics cannot serve.
    #[error("{kind} takes f32, f16 or bf16 input, but got {}", dtype.name())]
    #[non_exhaustive]
    Type {
        /// The layer's type.
        kind: &'static str,
        /// The input's type.
        dtype: DType,
    },

    /// The input and the parameters are on different devices.
    #[error("this {kind} is on {layer}, but its input is on {input}")]
    #[non_exhaustive]
    Device {
        /// The layer's type.
        kind: &'static str,
        /// The device of the parameters.
        layer: String,
        /// The device of the input.
        input: String,
    },

    /// A replica in a [`SyncGroup`](crate::SyncGroup) did not take part as it must.
    #[error("cannot normalize across devices: replica {rank} {problem}")]
    #[non_exhaustive]
    Replica {
        /// The replica at fault, which need not be the one that gets this error.
        rank: usize,
        /// What it did.
        problem: String,
    },

    /// The device failed while a counter was being read.
    #[error("the device failed: {message}")]
    #[non_exhaustive]
    Execution {
        /// Burn's account of the failure.
        message: String,
    },
}

impl From<Fault> for Error {
    fn from(Fault { rank, problem }: Fault) -> Self {
        Self::Replica { rank, problem }
    }
}
