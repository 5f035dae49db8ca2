//! What is wrong with a model or a run that still goes on.

pub mod hazards;
mod outline;
mod warning;

pub use warning::{Warning, WarningLog};
