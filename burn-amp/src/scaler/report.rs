//! What the user is told about steps: the report and its warnings.

use std::fmt;

use crate::rule::{State, floor, outcome};

/// Applied steps in a row with a gradient norm of zero before that is worth a warning.
const ZERO_NORM_STEPS: u32 = 10;

/// What became of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The weights were updated.
    Applied,
    /// Skipped: a gradient was not finite.
    Overflow,
    /// Skipped: a loss was not finite.
    BadLoss,
    /// No parameter had a gradient. Such a step is not counted.
    NoGradients,
    /// Not taken, because training had diverged before it.
    Halted,
}

/// A state of training that looks healthy and is not. [`StepReport::warning_messages`] has the details.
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
    /// The module has a layer that gives wrong results or gradients in its precision.
    UnsoundLayer,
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
            Self::UnsoundLayer => "a layer gives wrong results or gradients in half precision",
            Self::HalfDevice => {
                "this device's default type is half, for as long as the process runs. Losses with class \
                 weights or label smoothing cannot take f32 logits on it, and the f32 module from `finish` \
                 cannot run there if it has a recurrent layer or a positional encoding. Evaluate with \
                 `valid()`, or leave the device in f32 and use `device.amp(..)`"
            }
            Self::BypassedStep => {
                "`GradientsParams` finds no gradients in a `MixedPrecision`, so Burn's own training loop \
                 does not train it. Call `let grads = model.backward(loss)`, and then \
                 `model.step(&mut optim, lr, grads)`"
            }
        })
    }
}

/// The latest step, and the run so far.
#[derive(Clone, Debug)]
pub struct StepReport {
    pub(super) state: State,
    pub(super) no_gradients: bool,
    /// The warnings that do not follow from `state`, with their messages.
    pub(super) noticed: Vec<(Warning, String)>,
}

impl StepReport {
    /// What became of the latest step. `None` if there was none since `init` or `load_record`.
    pub fn outcome(&self) -> Option<Outcome> {
        match self.state.outcome {
            _ if self.no_gradients => Some(Outcome::NoGradients),
            outcome::NONE => None,
            outcome::APPLIED => Some(Outcome::Applied),
            outcome::OVERFLOW => Some(Outcome::Overflow),
            outcome::BAD_LOSS => Some(Outcome::BadLoss),
            _ => Some(Outcome::Halted),
        }
    }

    /// The scale that the next backward pass will use.
    pub fn scale(&self) -> f32 {
        self.state.scale
    }

    /// The global norm of the unscaled gradients before clipping, if the step was applied.
    pub fn grad_norm(&self) -> Option<f32> {
        (self.outcome() == Some(Outcome::Applied)).then_some(self.state.norm)
    }

    /// Steps so far that updated the weights.
    pub fn applied_steps(&self) -> u64 {
        self.state.applied.into()
    }

    /// Steps so far that were skipped, for either reason.
    pub fn skipped_steps(&self) -> u64 {
        self.overflow_steps() + self.bad_loss_steps()
    }

    /// Steps so far that were skipped for a gradient that was not finite.
    pub fn overflow_steps(&self) -> u64 {
        self.state.overflows.into()
    }

    /// Steps so far that were skipped for a loss that was not finite.
    pub fn bad_loss_steps(&self) -> u64 {
        self.state.bad_losses.into()
    }

    /// The warnings that hold now.
    pub fn warnings(&self) -> Vec<Warning> {
        let mut warnings: Vec<_> = self.explained().map(|(warning, _)| warning).collect();
        warnings.dedup();
        warnings
    }

    /// The same in words, with the parameters, layers or groups concerned and what to do.
    pub fn warning_messages(&self) -> Vec<String> {
        self.explained().map(|(_, message)| message).collect()
    }

    pub(super) fn explained(&self) -> impl Iterator<Item = (Warning, String)> {
        let of_state = [
            (
                Warning::TrainingAtFloor,
                self.state.floor == floor::TRAINING,
            ),
            (
                Warning::ZeroGradients,
                self.state.zero_norms >= ZERO_NORM_STEPS,
            ),
        ];
        let holding = of_state.into_iter().filter(|(_, holds)| *holds);
        let holding = holding.map(|(warning, _)| (warning, warning.to_string()));
        holding.chain(self.noticed.iter().cloned())
    }
}
