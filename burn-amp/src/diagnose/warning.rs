//! The warnings, and a memory of those that have been given.

use std::fmt;
use std::sync::{Arc, Mutex};

use burn_amp_core::lock;

use crate::notice::warn;

/// A state of training that looks healthy and is not. [`StepReport::warning_messages`](crate::StepReport::warning_messages) has the details.
/// Each is also logged once, or printed on standard error if no logger takes warnings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Warning {
    /// Steps are being applied at `min_scale`, after the scale backed off to it.
    TrainingAtFloor,
    /// The gradient norm has been exactly zero for ten applied steps or more.
    ZeroGradients,
    /// One in five or more of the last 100 to 200 steps was skipped.
    FrequentSkips,
    /// A trainable parameter has had no gradient for 50 steps or more.
    UnreachedParameters,
    /// A `ParamGroup` in the settings names no parameter, or a learning rate's names a tied one by a later path.
    UnmatchedGroup,
    /// The device's default type is half, so some of Burn's layers and losses cannot take f32 tensors.
    HalfDevice,
    /// Gradients were collected from the wrapper by Burn's `GradientsParams`, which finds none there.
    BypassedStep,
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TrainingAtFloor => {
                "steps are being applied at `min_scale` after the loss scale backed off to it, so \
                 small f16 gradients may be lost. Lower `growth_interval` to recover sooner, or use \
                 bf16"
            }
            Self::ZeroGradients => {
                "the gradient norm stays exactly zero, so the model is not learning. Check that the \
                 loss depends on the weights; if gradients underflow, raise the loss scale"
            }
            Self::FrequentSkips => "one in five or more of the latest steps was skipped",
            Self::UnreachedParameters => "some trainable parameters get no gradient",
            Self::UnmatchedGroup => "a parameter group names no parameter",
            Self::HalfDevice => {
                "this device's default type is half, for as long as the process runs. Losses with class \
                 weights or label smoothing cannot take f32 logits on it, and the f32 module from `finish` \
                 cannot run there if it has a recurrent layer or a positional encoding. The frequencies of a \
                 `RotaryEncoding` are rounded. Evaluate with `valid()`, or leave the device in f32 and use `device.amp(..)`"
            }
            Self::BypassedStep => {
                "`GradientsParams` finds no gradients in a `MixedPrecision`, so Burn's own training loop \
                 does not train it. Call `let grads = model.backward(loss)`, and then \
                 `model.step(&mut optim, lr, grads)`"
            }
        })
    }
}

/// Clones of a scaler share it, so that they do not repeat each other.
#[derive(Clone, Debug, Default)]
pub struct WarningLog(Arc<Mutex<Logged>>);

#[derive(Debug, Default)]
struct Logged {
    warnings: Vec<Warning>,
    /// Warnings about the set-up, which no step's state shows.
    standing: Vec<(Warning, String)>,
}

impl WarningLog {
    /// Says it now, and in every report from here on.
    pub fn raise(&self, warning: Warning, message: String) {
        let mut logged = lock(&self.0);
        if logged.standing.iter().all(|(_, said)| *said != message) {
            warn(&message);
            logged.warnings.push(warning);
            logged.standing.push((warning, message));
        }
    }

    pub fn standing(&self) -> Vec<(Warning, String)> {
        lock(&self.0).standing.clone()
    }

    /// Says it, unless one of its kind has been said.
    pub fn once(&self, warning: Warning, message: &str) {
        let mut logged = lock(&self.0);
        if !logged.warnings.contains(&warning) {
            logged.warnings.push(warning);
            warn(message);
        }
    }
}
