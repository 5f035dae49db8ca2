//! Drop-ins for those of Burn's layers that waste memory or time, or cannot run in half. Each has the same settings and records.
//!
//! They have the names of Burn's, so import each by name.

pub mod activations;
mod attention;
mod chunks;
mod cross_entropy;
#[cfg(all(test, feature = "kernels"))]
mod cuda_source;
mod dropout;
mod embedding;
mod linear;
mod positional;
mod rotary;

use burn::tensor::{DType, Tensor};
#[cfg(feature = "kernels")]
use cubecl::prelude::*;

pub use attention::{attention, attention_with_dropout, try_attention};
pub use cross_entropy::{CrossEntropyLoss, CrossEntropyLossConfig};
pub use embedding::{Embedding, EmbeddingConfig};
pub use linear::{Linear, LinearConfig};
pub use positional::{PositionalEncoding, PositionalEncodingConfig};
pub use rotary::{RotaryEncoding, RotaryEncodingConfig};
#[cfg(feature = "serve")]
pub(crate) use {
    cross_entropy::types::{Loss, LossGrad},
    dropout::types::Mask,
    embedding::ops::TableGrad,
};

/// In f32, unless it is f64.
fn wide<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    match tensor.dtype() {
        DType::F64 => tensor,
        _ => tensor.cast(DType::F32),
    }
}

/// The error for input that does not fit `layer`, unless it `fits`.
fn expect(
    layer: &'static str,
    fits: bool,
    problem: impl FnOnce() -> String,
) -> crate::error::Result<()> {
    match fits {
        true => Ok(()),
        false => Err(crate::error::Error::Input {
            layer,
            problem: problem(),
        }),
    }
}

/// An index of any integer type. One that i32 cannot hold becomes its largest value, which is no class and no row.
#[cfg(feature = "kernels")]
#[cube]
fn index_of<I: Int>(index: I) -> i32 {
    let narrow = i32::cast_from(index);
    let same_sign = narrow >= 0 || index < I::from_int(0);
    select(same_sign && I::cast_from(narrow) == index, narrow, i32::MAX)
}
