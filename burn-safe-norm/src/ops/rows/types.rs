//! The settings of the two passes.

use serde::{Deserialize, Serialize};

/// - In: input, γ, and β if there is one.
/// - Out: output, statistics.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct RowForward {
    pub epsilon: f32,
    /// Whether the mean is taken off, as in LayerNorm.
    pub centred: bool,
}

/// - In: input, the output's gradient, γ, statistics.
/// - Out: the gradient of the input, and those of γ and β if they are wanted.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct RowBackward {
    pub centred: bool,
    pub of_parameters: bool,
}
