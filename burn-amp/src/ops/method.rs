//! The one update formula behind SGD, Adam and AdamW, and the per-parameter numbers that it needs.
//!
//! ```text
//! g = clamp(unscaled and clipped gradient) + coupled_decay * w
//! m = beta_1 * m + gain * g                       with one moment or more
//! v = beta_2 * v + (1 - beta_2) * g * g           with two; a third holds the largest v so far
//! d = g | m | g + beta_1 * m | m / (sqrt(v) * correction + epsilon)
//! w = w - decoupled_decay * w - step_size * d
//! ```
//!
//! A weight that this would take out of its working copy's range stays as it was, and ends the run.

#[cfg(feature = "kernels")]
use cubecl::prelude::*;

/// The settings that change which instructions run. Each value is a kernel of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Method {
    /// 0 for plain SGD, 1 with momentum, 2 for Adam, 3 for AMSGrad.
    pub moments: usize,
    pub nesterov: bool,
    /// Weight decay acts on the weight, not through the gradient.
    pub decoupled: bool,
    /// Weight decay acts only where the weight and the first moment have the same sign.
    pub cautious: bool,
    /// Gradients are clamped to `Hyper::clip_value`.
    pub clamp: bool,
    /// There is no formula: what comes in place of the gradient is the new weight.
    pub assign: bool,
}

/// The settings that are only numbers.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "kernels", derive(CubeType, CubeLaunch))]
pub struct Hyper {
    /// Adam's first decay rate, or SGD's momentum.
    pub beta_1: f32,
    pub beta_2: f32,
    /// The share of the gradient that enters the first moment.
    pub gain: f32,
    pub epsilon: f32,
    pub clip_value: f32,
    /// The limit on each tensor's own norm. Zero does not clip.
    pub clip_norm: f32,
}

/// The numbers that depend on how often a parameter has been updated.
#[cfg_attr(feature = "kernels", derive(CubeType))]
pub struct Schedule {
    pub step_size: f32,
    pub gain: f32,
    pub correction: f32,
}

/// The schedule of a parameter's update number `step`, counted from 1.
#[cfg_attr(feature = "kernels", cube)]
pub fn schedule(hyper: &Hyper, adaptive: bool, lr: f32, step: u32) -> Schedule {
    let mut step_size = lr;
    let mut gain = hyper.gain;
    let mut correction = 1.0f32;
    if adaptive {
        step_size = lr / (1.0 - power(hyper.beta_1, step));
        correction = 1.0 / (1.0 - power(hyper.beta_2, step)).sqrt();
    } else if step == 1 {
        // Momentum starts from the first gradient, undamped.
        gain = 1.0;
    }
    Schedule {
        step_size,
        gain,
        correction,
    }
}

/// By repeated squaring. A GPU's `pow` is allowed an error that is large beside `1 - 0.999^1`.
#[cfg_attr(feature = "kernels", cube)]
fn power(base: f32, exponent: u32) -> f32 {
    let mut result = 1.0f32;
    let mut square = base;
    let mut rest = exponent;
    while rest != 0 {
        if rest & 1 == 1 {
            result *= square;
        }
        square *= square;
        rest >>= 1;
    }
    result
}
