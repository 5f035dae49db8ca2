//! The settings of the mask.

use serde::{Deserialize, Serialize};

/// Zeroes the elements whose random number is below `threshold`, and multiplies the others by `gain`.
///
/// - In: a tensor, and two i32 words as the seed.
/// - Out: the result.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Mask {
    pub threshold: u32,
    pub gain: f32,
}

impl Mask {
    pub fn new(prob: f64) -> Self {
        let threshold = (prob * 2f64.powi(32)) as u32;
        let gain = (1.0 - prob).recip() as f32;
        Self { threshold, gain }
    }
}
