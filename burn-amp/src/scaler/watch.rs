//! Follows the state on the device without making a step wait for it.

use std::collections::VecDeque;
use std::sync::Arc;

use burn::module::ParamId;
use burn::tensor::Device;

use crate::error::{Cause, Divergence, Result};
use crate::ops::Readback;
use crate::ops::tensor::from_words;
use crate::rule::{self, INFINITY_BITS, STATE_WORDS, State, outcome};

/// Every this many steps, a copy of the state starts and the one before it is collected. It is a
/// prime, so that each of several optimizers that step in turn gets its state read.
pub const INTERVAL: usize = 7;

/// The record of one step, on the device.
#[derive(Debug)]
pub struct Step {
    pub words: Readback,
    /// The parameter behind each pair of flags.
    pub paths: Vec<Arc<str>>,
    /// The parameters that had a gradient.
    pub ids: Vec<ParamId>,
}

impl Step {
    /// Puts a state on the device.
    pub fn upload(state: &State, device: &Device) -> Arc<Self> {
        let mut words = vec![0; STATE_WORDS];
        rule::store(state, &mut words);
        Arc::new(Self {
            words: Readback::known(from_words(&words, device), words),
            paths: Vec::new(),
            ids: Vec::new(),
        })
    }

    /// May wait for the device.
    pub fn state(&self) -> Result<State> {
        let words = self.words.get()?;
        Ok(rule::load(words, words))
    }

    pub fn known_state(&self) -> Option<State> {
        self.words.peek().map(|words| rule::load(words, words))
    }

    fn diagnose(&self) -> Result<Divergence> {
        let state = self.state()?;
        let flags = self.words.get()?[STATE_WORDS..].chunks_exact(2);
        let any_nan = flags.clone().any(|flags| flags[1] != 0);
        let mut parameters: Vec<String> = Vec::new();
        for (path, _) in self
            .paths
            .iter()
            .zip(flags)
            .filter(|(_, flags)| flags != &[0, 0])
        {
            if !parameters.iter().any(|known| **known == **path) {
                parameters.push(path.to_string());
            }
        }
        Ok(Divergence {
            cause: match state.outcome {
                outcome::BAD_LOSS if state.loss_peak > INFINITY_BITS => Cause::NanLoss,
                outcome::BAD_LOSS => Cause::InfiniteLoss,
                _ if any_nan => Cause::NanGradient,
                _ => Cause::InfiniteGradient,
            },
            step: u64::from(state.applied + state.overflows + state.bad_losses),
            first_step: state.trouble_began.into(),
            scale: state.scale,
            parameters,
        })
    }
}

#[derive(Clone, Debug, Default)]
pub struct Watch {
    /// The steps since the last one that is known not to have diverged.
    unconfirmed: VecDeque<Arc<Step>>,
    copying: Option<Arc<Step>>,
    since_copy: usize,
}

impl Watch {
    pub fn push(&mut self, step: Arc<Step>) {
        self.unconfirmed.push_back(step);
        self.since_copy += 1;
    }

    /// The newest state that the host has not seen yet and can have without waiting for this step.
    pub fn poll(&mut self) -> Result<Option<State>> {
        if self.since_copy >= INTERVAL {
            self.since_copy = 0;
            let newest = self.unconfirmed.back().cloned();
            newest.iter().for_each(|step| step.words.start());
            if let Some(earlier) = std::mem::replace(&mut self.copying, newest) {
                earlier.state()?;
            }
        }
        let mut newest_first = self.unconfirmed.iter().enumerate().rev();
        let known = newest_first.find_map(|(at, step)| Some((at, step.known_state()?)));
        if let Some((at, _)) = known.filter(|(_, state)| state.diverged == 0) {
            self.unconfirmed.drain(..=at);
        }
        Ok(known.map(|(_, state)| state))
    }

    /// The account of the first step that diverged, if one has. Waits for the device.
    pub fn divergence(&self) -> Result<Option<Divergence>> {
        for step in &self.unconfirmed {
            if step.state()?.diverged != 0 {
                return step.diagnose().map(Some);
            }
        }
        Ok(None)
    }
}
