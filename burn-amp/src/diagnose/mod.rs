//! What is wrong with a model, a batch, or a run that still goes on.

#[cfg(feature = "serve")]
pub mod audit;
#[cfg(feature = "serve")]
pub mod diagnosis;
#[cfg(feature = "serve")]
pub mod note;
mod warning;

pub use warning::{Warning, WarningLog};
