//! What the user is told about steps: the report.

use super::rule::{State, floor, outcome};
use crate::diagnose::Warning;
use crate::dtype::Precision;
use crate::notice::warn;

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
    /// Skipped: the gradients were finite, but their norm was far above the usual.
    Spike,
}

/// The latest step, and the run so far.
#[derive(Clone, Debug)]
pub struct StepReport {
    pub(super) state: State,
    pub(super) precision: Precision,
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
            outcome::SPIKE => Some(Outcome::Spike),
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

    /// Steps so far that were skipped, for any reason.
    pub fn skipped_steps(&self) -> u64 {
        self.overflow_steps() + self.bad_loss_steps() + self.spike_steps()
    }

    /// Steps so far that were skipped for a gradient that was not finite.
    pub fn overflow_steps(&self) -> u64 {
        self.state.overflows.into()
    }

    /// Steps so far that were skipped for a loss that was not finite.
    pub fn bad_loss_steps(&self) -> u64 {
        self.state.bad_losses.into()
    }

    /// Steps so far that were skipped for a spike.
    pub fn spike_steps(&self) -> u64 {
        self.state.spikes.into()
    }

    /// The number of the latest step that updated the weights, counted from 1.
    pub fn last_applied_step(&self) -> Option<u64> {
        Some(self.state.last_applied.into()).filter(|step| *step > 0)
    }

    /// How often the largest scaled gradient could have been doubled without an overflow, if the step was applied
    /// and a gradient was not zero. It can be too low: it takes every gradient to be in half, those of parameters kept in
    /// f32 and sums of micro-batches too, and at this scaler's own scale. [`ranges`](crate::LossScaler::ranges) is exact
    /// for one backward pass.
    pub fn headroom_bits(&self) -> Option<f32> {
        let largest = f32::from_bits(self.state.grad_peak) * self.state.pass_scale;
        self.grad_norm().and(self.precision.bits_above(largest))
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
        let at_floor = (self.state.floor == floor::TRAINING).then_some(Warning::TrainingAtFloor);
        let zeros = (self.state.zero_norms >= ZERO_NORM_STEPS).then_some(Warning::ZeroGradients);
        let holding = at_floor.into_iter().chain(zeros);
        let holding = holding.map(|warning| (warning, warning.to_string()));
        holding.chain(self.noticed.iter().cloned())
    }
}

/// The skipped steps that have been logged.
#[derive(Debug, Default)]
pub struct SkipLog {
    overflows: u64,
    bad_losses: u64,
    spikes: u64,
    no_gradients: bool,
}

impl SkipLog {
    pub fn note(&mut self, report: &StepReport) {
        let steps = report.applied_steps() + report.skipped_steps();
        let skipped = |count: u64| format!("skipped {count} of {steps} steps");
        if has_doubled(&mut self.overflows, report.overflow_steps()) {
            let (skipped, scale) = (skipped(self.overflows), report.scale());
            log::info!("{skipped} for overflow; the loss scale is {scale}");
        }
        if has_doubled(&mut self.bad_losses, report.bad_loss_steps()) {
            warn(&(skipped(self.bad_losses) + " because the loss was not finite"));
        }
        if has_doubled(&mut self.spikes, report.spike_steps()) {
            log::info!("{} for a spike of the gradients", skipped(self.spikes));
        }
        if report.no_gradients && !std::mem::replace(&mut self.no_gradients, true) {
            warn(
                "a step had no gradients and did nothing. Check that the module is not frozen, is \
                 on an autodiff device, and is the one that the loss was computed with",
            );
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
