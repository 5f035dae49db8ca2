//! What the host can tell about a run without asking the device: parameters that get no gradient, and the
//! share of steps that are skipped.

use std::collections::HashMap;
use std::sync::Arc;

use burn::module::ParamId;

use super::rule::{State, steps};
use crate::diagnose::Warning;
use crate::error::{Error, Result};
use crate::notice::abridged;
use crate::params::Parameter;

/// Steps in a row without a gradient before a parameter is worth a warning.
const UNREACHED_STEPS: u32 = 50;
/// The share of skipped steps is taken over the latest one or two stretches of this many.
const STRETCH: u32 = 100;
/// One step in this many may be skipped. A scale that falls from 2^16 to 1 skips 16.
const STEPS_PER_SKIP: u32 = 5;

/// A parameter that was given to a step.
pub struct Coverage {
    pub param: Arc<Parameter>,
    pub has_gradient: bool,
}

#[derive(Clone, Debug)]
pub struct Health {
    /// Steps in a row whose loss reached no parameter, though some were trainable.
    cut_off: u32,
    /// Each trainable parameter without a gradient in its latest step, and for how many steps.
    unreached: HashMap<ParamId, (Arc<Parameter>, u32)>,
    /// The states at which the two stretches began, the older first.
    marks: [State; 2],
}

impl Health {
    pub fn starting_at(state: &State) -> Self {
        Self {
            cut_off: 0,
            unreached: HashMap::new(),
            marks: [*state; 2],
        }
    }

    pub fn note_gradients(&mut self, params: &[Coverage], reached_any: bool) {
        let mut trainable = false;
        for covered in params {
            let param = &covered.param;
            trainable |= param.trainable;
            if param.trainable && !covered.has_gradient {
                let (_, steps) = self.unreached.entry(param.id).or_insert((param.clone(), 0));
                *steps = steps.saturating_add(1);
            } else if !self.unreached.is_empty() {
                self.unreached.remove(&param.id);
            }
        }
        self.cut_off = match reached_any {
            true => 0,
            false => self.cut_off.saturating_add(trainable.into()),
        };
    }

    pub fn note_state(&mut self, state: &State) {
        if steps(state) >= steps(&self.marks[1]) + STRETCH {
            self.marks = [self.marks[1], *state];
        }
    }

    /// A `patience` of zero never gives up.
    pub fn check(&self, patience: u32) -> Result<()> {
        if patience == 0 || self.cut_off < patience {
            return Ok(());
        }
        Err(Error::NoGradients(format!(
            "no parameter has had a gradient for {} steps, so nothing is learned. Look for a `detach` \
             between the weights and the loss, or for a loss that comes from a clone made before the \
             loop, which keeps the weights that it had then",
            self.cut_off
        )))
    }

    pub fn warnings(&self, state: &State) -> impl Iterator<Item = (Warning, String)> {
        let skips = Some(Warning::FrequentSkips).zip(self.frequent_skips(state));
        let unreached = Some(Warning::UnreachedParameters).zip(self.unreached_parameters());
        skips.into_iter().chain(unreached)
    }

    fn frequent_skips(&self, state: &State) -> Option<String> {
        let since = |count: fn(&State) -> u32| count(state).saturating_sub(count(&self.marks[0]));
        let (all, losses) = (since(steps), since(|state| state.bad_losses));
        let (gradients, spikes) = (since(|state| state.overflows), since(|state| state.spikes));
        let skipped = u64::from(losses + gradients + spikes);
        if all < STRETCH || skipped * u64::from(STEPS_PER_SKIP) < all.into() {
            return None;
        }
        let advice = if spikes > losses.max(gradients) {
            "Look for a kind of batch whose gradients are much larger than the others', or raise `spike_factor` or `spike_threshold`"
        } else if losses >= gradients {
            "Check the batches for bad values, and compute the loss in f32"
        } else {
            "Look for a square root, logarithm or division at zero, or for a gradient that half cannot hold"
        };
        let spikes = match spikes {
            0 => String::new(),
            _ => format!("{spikes} for a spike, "),
        };
        Some(format!(
            "{}% of the last {all} steps were skipped: {spikes}{losses} for a loss that was not finite, and \
             {gradients} for a gradient that was not. {advice}",
            (100 * skipped + u64::from(all / 2)) / u64::from(all)
        ))
    }

    fn unreached_parameters(&self) -> Option<String> {
        let long = self.unreached.values().filter(|it| it.1 >= UNREACHED_STEPS);
        let mut paths: Vec<_> = long.map(|(param, _)| param.path()).collect();
        paths.sort_unstable();
        (!paths.is_empty()).then(|| {
            format!(
                "these parameters have had no gradient for {UNREACHED_STEPS} steps or more, and are not \
                 learning: {}. Look for a layer that `forward` leaves out, or a `detach` after it. If that \
                 is meant, freeze them",
                abridged(&paths)
            )
        })
    }
}
