//! Drop-ins for those of Burn's layers that go wrong in half. Each has the same settings and records.

pub mod activations;
mod embedding;

use activations::{Celu, Elu, Gelu, Selu};
pub use embedding::{Embedding, EmbeddingConfig};

/// `init` tells a drop-in from Burn's layer by the name that it prints.
macro_rules! debug_with_crate {
    ($($name:ident { $($field:ident)? })+) => {$(
        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(concat!("burn_amp::", stringify!($name)))
                    $(.field(stringify!($field), &self.$field))?
                    .finish()
            }
        }
    )+};
}

debug_with_crate! { Embedding { weight } Gelu { approximate } Elu { alpha } Celu { alpha } Selu {} }
