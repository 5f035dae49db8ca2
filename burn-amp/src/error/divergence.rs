//! The account of a run that cannot go on.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::notice::abridged;

/// What made the last step before a divergence fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Cause {
    /// The loss was NaN.
    NanLoss,
    /// The loss was infinite.
    InfiniteLoss,
    /// The loss was finite, and a gradient held a NaN at the lowest scale.
    NanGradient,
    /// The loss was finite, and a gradient held an infinity at the lowest scale.
    InfiniteGradient,
    /// A gradient was above 2^63 and not clipped, so that its square would have ruined the optimizer's state.
    HugeGradient,
    /// An update would have made a weight or its working copy infinite. This ends a run at once.
    WeightOverflow,
}

/// The account of a run that the scaler stopped. Steps are counted from 1.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Divergence {
    pub(crate) cause: Cause,
    pub(crate) step: u64,
    pub(crate) first_step: u64,
    pub(crate) scale: f32,
    pub(crate) parameters: Vec<String>,
    #[serde(skip)]
    pub(crate) history: History,
}

impl Divergence {
    /// What went wrong.
    pub fn cause(&self) -> Cause {
        self.cause
    }

    /// The step at which the scaler gave up. No later step was applied.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// The first skipped step since the optimizer was last healthy.
    pub fn first_step(&self) -> u64 {
        self.first_step
    }

    /// The loss scale when the scaler gave up.
    pub fn scale(&self) -> f32 {
        self.scale
    }

    /// The paths of the parameters whose gradients, or updates, were out of range at that step.
    pub fn parameters(&self) -> &[String] {
        &self.parameters
    }
}

impl fmt::Display for Divergence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const LOSS_ADVICE: &str = "No loss scale can mend that. Check the batches for bad values, \
            compute the loss in f32, lower the learning rate, or use bf16 if activations pass \
            65,504.";
        const NOT_FINITE: &str = "Gradients not finite";
        let (what, heading, advice) = match self.cause {
            Cause::NanLoss => ("the loss is NaN", NOT_FINITE, LOSS_ADVICE),
            Cause::InfiniteLoss => ("the loss is infinite", NOT_FINITE, LOSS_ADVICE),
            Cause::NanGradient => (
                "the loss is finite but gradients are NaN at the lowest loss scale",
                NOT_FINITE,
                "Look for a square root, logarithm or division at zero, or for inputs of GELU beyond \
                 ±40 or of ELU beyond 11 in f16. Keep that part of the model in f32, or use bf16.",
            ),
            Cause::InfiniteGradient => (
                "the loss is finite but gradients are infinite at the lowest loss scale",
                NOT_FINITE,
                "Set a lower `min_scale` (it may be below 1), average the loss instead of summing \
                 it, or look for a square root, logarithm or division at zero.",
            ),
            Cause::HugeGradient => (
                "gradients are finite, but too large for an optimizer to square",
                "Gradients too large",
                "Look for a division by a tiny number, or clip with `max_grad_norm`.",
            ),
            Cause::WeightOverflow => (
                "the update would take weights out of their type's range, which in f16 ends at 65,504",
                "Parameters",
                "Those values stayed as they were, and the rest of the step was applied. Lower the \
                 learning rate, keep those parameters in f32, or use bf16.",
            ),
        };
        let (step, first_step, scale) = (self.step, self.first_step, self.scale);
        write!(
            f,
            "training diverged at step {step}: {what}. The trouble began at step {first_step}, and the \
             loss scale is {scale}. "
        )?;
        let ranks: Vec<_> = self
            .history
            .ranks
            .iter()
            .map(|rank| format!("rank {rank}"))
            .collect();
        if !ranks.is_empty() {
            write!(
                f,
                "The values that are not finite come from {}. ",
                abridged(&ranks)
            )?;
        }
        if !self.parameters.is_empty() {
            write!(f, "{heading}: {}. ", abridged(&self.parameters))?;
        }
        if let Some(largest) = self.history.largest_gradient {
            write!(f, "The largest is {largest:.2e}. ")?;
        }
        write!(f, "{advice} ")?;
        if heading == NOT_FINITE {
            write!(
                f,
                "To find the operation and the layer, replay the batch of step {first_step} with \
                 `MixedPrecision::diagnose`, which needs the feature `serve`. "
            )?;
        }
        write!(f, "{}", self.history)
    }
}

/// What led up to a divergence. It is for the message alone: it is not saved, and never makes a difference.
#[derive(Clone, Debug, Default)]
pub struct History {
    /// The optimizer's latest applied steps and the size of their losses, oldest first.
    pub losses: Vec<(u32, f32)>,
    pub largest_gradient: Option<f32>,
    /// Among several, those whose own losses or gradients were not finite in the last step.
    pub ranks: Vec<usize>,
}

impl PartialEq for History {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl History {
    /// A few of the steps from the latest usual loss on, if the last loss is far above the usual.
    fn climb(&self) -> Option<Vec<(u32, f32)>> {
        const SHOWN: usize = 5;
        let (_, last) = *self.losses.last()?;
        // One small loss among others is only an easy batch.
        let earliest = &self.losses[..self.losses.len().div_ceil(8)];
        let usual = earliest.iter().map(|(_, loss)| *loss).fold(0.0, f32::max);
        let start = self.losses.iter().rposition(|it| it.1 <= usual)?;
        let steps = &self.losses[start..];
        let spaced = (0..SHOWN).map(|at| steps[at * (steps.len() - 1) / (SHOWN - 1)]);
        let mut shown: Vec<_> = spaced.collect();
        shown.dedup();
        (last > 100.0 * usual).then_some(shown)
    }
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((step, loss)) = self.losses.last() else {
            return write!(f, "No skipped step has changed the weights.");
        };
        write!(f, "The weights are as step {step} left them")?;
        let Some(climb) = self.climb() else {
            let size = format!("the size of the loss was {loss:.2e}");
            return write!(f, ". Before its update, {size}.");
        };
        let point = |(step, loss): &(u32, f32)| format!("{loss:.2e} at step {step}");
        let points: Vec<_> = climb.iter().map(point).collect();
        write!(
            f,
            ", and are probably spoiled, since the size of the loss had climbed: {}. Go back to a \
             checkpoint from before that, with a lower learning rate.",
            points.join(", ")
        )
    }
}
