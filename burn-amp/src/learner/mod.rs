//! Mixed precision under Burn's `Learner`.

mod backlog;
mod bridge;
mod metrics;
mod module;
mod run;
mod schedule;
mod steps;
mod supervised;

pub use metrics::{FiniteLossMetric, ScalerMetric};
pub use steps::{LossStep, scaled};
pub use supervised::Supervised;
