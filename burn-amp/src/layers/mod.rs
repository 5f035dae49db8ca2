//! Drop-ins for those of Burn's layers that waste memory or time. Each has the same settings and records.

pub mod activations;
mod cross_entropy;
#[cfg(all(test, feature = "kernels"))]
mod cuda_source;
mod dropout;
mod embedding;

#[cfg(feature = "kernels")]
use cubecl::prelude::*;

pub use cross_entropy::{CrossEntropyLoss, CrossEntropyLossConfig};
pub use embedding::{Embedding, EmbeddingConfig};
#[cfg(feature = "serve")]
pub use {
    cross_entropy::types::{Loss, LossGrad},
    dropout::types::Mask,
    embedding::ops::TableGrad,
};

/// An index of any integer type. One that i32 cannot hold becomes its largest value, which is no class and no row.
#[cfg(feature = "kernels")]
#[cube]
fn index_of<I: Int>(index: I) -> i32 {
    let narrow = i32::cast_from(index);
    let same_sign = narrow >= 0 || index < I::from_int(0);
    select(same_sign && I::cast_from(narrow) == index, narrow, i32::MAX)
}
