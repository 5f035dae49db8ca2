//! The settings of the two passes.

use serde::{Deserialize, Serialize};

/// The target that is always ignored.
pub const UNLABELLED: i32 = -100;

/// - In: logits, targets, and the class weights if there are any.
/// - Out: the loss, statistics.
#[derive(Clone, Serialize, Deserialize)]
pub struct Loss {
    pub ignored: Vec<i32>,
    pub smoothing: f32,
    /// Over the classes, if they have weights.
    pub mean_weight: Option<f32>,
}

/// - In: logits, the loss's gradient, statistics, targets, and the class weights if there are any.
/// - Out: the logits' gradient.
#[derive(Serialize, Deserialize)]
pub struct LossGrad(pub Loss);
