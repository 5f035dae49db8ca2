//! Gradients, from a backward pass to the step.

mod backward;
mod devices;
mod scaled;
mod unscaled;

pub use backward::{ScaledLoss, WithMasters};
pub use scaled::{Count, Entry, Loss, OtherRanks, ScaledGradients, mean_loss};
pub use unscaled::UnscaledGradients;
