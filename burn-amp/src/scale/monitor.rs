//! Follows the state on the device without making a step wait for it.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use burn::tensor::Device;

use super::rule::{self, HISTORY_WORD, INFINITY_BITS, NORMS_WORD, STATE_WORDS, State, outcome};
use crate::device::readback::Readback;
use crate::device::tensor::from_words;
use crate::error::{Cause, Divergence, History, Result};
use crate::params::Parameter;

/// Every this many steps, a copy of the state starts and the one before it is collected. It is a
/// prime, so that each of several optimizers that step in turn gets its state read.
pub const INTERVAL: usize = 7;

/// The record of one step, on the device.
#[derive(Debug)]
pub struct StepRecord {
    pub words: Readback,
    /// The parameter behind each pair of flags.
    pub params: Arc<[Arc<Parameter>]>,
    /// Its state as the host has read it before the update, which can still end the run.
    pub decided: Option<State>,
}

impl StepRecord {
    /// Puts a state on the device, with the latest `norms`.
    pub fn upload(state: &State, norms: &[f32], device: &Device) -> Arc<Self> {
        let mut words = vec![0; STATE_WORDS];
        rule::store(state, &mut words);
        for (word, norm) in words[NORMS_WORD..].iter_mut().zip(norms) {
            *word = norm.to_bits();
        }
        Arc::new(Self {
            words: Readback::known(from_words(&words, device), words),
            params: Arc::default(),
            decided: None,
        })
    }

    /// May wait for the device.
    pub fn state(&self) -> Result<State> {
        let words = self.words.get()?;
        Ok(rule::load(words, words))
    }

    /// May wait for the device.
    pub fn norms(&self) -> Result<Vec<f32>> {
        let norms = &self.words.get()?[NORMS_WORD..STATE_WORDS];
        let kept = norms.iter().copied().take_while(|bits| *bits != 0);
        Ok(kept.map(f32::from_bits).collect())
    }

    pub fn known_state(&self) -> Option<State> {
        let read = self.words.peek().map(|words| rule::load(words, words));
        read.or(self.decided)
    }

    /// Waits for the device, unless the host knows how the step was judged.
    pub fn decided_state(&self) -> Result<State> {
        self.known_state().map_or_else(|| self.state(), Ok)
    }

    fn diagnose(&self) -> Result<Divergence> {
        let state = self.state()?;
        let flags = self.words.get()?[STATE_WORDS..].chunks_exact(2);
        let any_nan = flags.clone().any(|flags| flags[1] != 0);
        let (flagged, mut named) = (self.params.iter().zip(flags), HashSet::new());
        let flagged = flagged.filter(|(param, flags)| flags != &[0, 0] && named.insert(param.id));
        let parameters: Vec<_> = flagged.map(|(param, _)| param.path().to_owned()).collect();
        let cause = match state.outcome {
            outcome::APPLIED if !parameters.is_empty() => Cause::WeightOverflow,
            outcome::BAD_LOSS if state.loss_peak > INFINITY_BITS => Cause::NanLoss,
            outcome::BAD_LOSS => Cause::InfiniteLoss,
            outcome::OVERFLOW if state.grad_peak < INFINITY_BITS => Cause::HugeGradient,
            _ if any_nan => Cause::NanGradient,
            _ => Cause::InfiniteGradient,
        };
        let applied = self.words.get()?[HISTORY_WORD..NORMS_WORD].rchunks_exact(2);
        let applied = applied.filter(|pair| pair[0] != 0);
        let losses = applied
            .map(|pair| (pair[0], f32::from_bits(pair[1])))
            .collect();
        let largest_gradient =
            (cause == Cause::HugeGradient).then(|| f32::from_bits(state.grad_peak));
        let (step, began) = (rule::steps(&state), state.trouble_began);
        Ok(Divergence {
            cause,
            step: step.into(),
            first_step: if began == 0 { step } else { began }.into(),
            scale: state.scale,
            parameters,
            history: History {
                losses,
                largest_gradient,
                ranks: Vec::new(),
            },
        })
    }
}

#[derive(Clone, Debug, Default)]
pub struct Monitor {
    /// The steps since the last one that is known not to have diverged.
    unconfirmed: VecDeque<Arc<StepRecord>>,
    copying: Option<Arc<StepRecord>>,
    since_copy: usize,
}

impl Monitor {
    pub fn push(&mut self, step: Arc<StepRecord>) {
        self.since_copy += usize::from(step.decided.is_none());
        self.unconfirmed.push_back(step);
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
            let is_final = self.unconfirmed[at].words.peek().is_some();
            self.unconfirmed.drain(..at + usize::from(is_final));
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
