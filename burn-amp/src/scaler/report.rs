//! What the user is told about steps: the report, the warnings and the log.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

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

/// A state of training that looks healthy and is not. Each is also logged, once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Warning {
    /// Steps are being applied at `min_scale`, after the scale backed off to it.
    TrainingAtFloor,
    /// The gradient norm has been exactly zero for ten applied steps or more.
    ZeroGradients,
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
        })
    }
}

/// The latest step, and the run so far.
#[derive(Clone, Debug)]
pub struct StepReport {
    pub(super) state: State,
    pub(super) no_gradients: bool,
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
        let all = [
            (
                Warning::TrainingAtFloor,
                self.state.floor == floor::TRAINING,
            ),
            (
                Warning::ZeroGradients,
                self.state.zero_norms >= ZERO_NORM_STEPS,
            ),
        ];
        let holding = all.into_iter().filter(|(_, holds)| *holds);
        holding.map(|(warning, _)| warning).collect()
    }
}

/// Remembers what has been logged. Clones of a scaler share it, so that they do not repeat each other.
#[derive(Clone, Debug, Default)]
pub struct Journal(Arc<Mutex<Logged>>);

#[derive(Debug, Default)]
struct Logged {
    overflows: u64,
    bad_losses: u64,
    no_gradients: bool,
    warnings: Vec<Warning>,
}

impl Journal {
    pub fn note(&self, report: &StepReport) {
        let mut logged = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let steps = report.applied_steps() + report.skipped_steps();

        if has_doubled(&mut logged.overflows, report.overflow_steps()) {
            let (skipped, scale) = (logged.overflows, report.scale());
            log::info!(
                "skipped {skipped} of {steps} steps for overflow; the loss scale is {scale}"
            );
        }
        if has_doubled(&mut logged.bad_losses, report.bad_loss_steps()) {
            let skipped = logged.bad_losses;
            log::warn!("skipped {skipped} of {steps} steps because the loss was not finite");
        }
        if report.no_gradients && !std::mem::replace(&mut logged.no_gradients, true) {
            log::warn!(
                "a step had no gradients and did nothing. Check that the module is not frozen, is \
                 on an autodiff device, and is the one that the loss was computed with"
            );
        }
        for warning in report.warnings() {
            if !logged.warnings.contains(&warning) {
                logged.warnings.push(warning);
                log::warn!("{warning}");
            }
        }
    }
}

/// A count is logged each time it doubles, so a million skips make twenty lines.
fn has_doubled(logged: &mut u64, count: u64) -> bool {
    let doubled = count > 0 && count >= 2 * *logged;
    if doubled {
        *logged = count;
    }
    doubled
}
