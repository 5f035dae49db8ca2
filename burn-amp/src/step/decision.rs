//! Judging a step on the host. The deciding kernel does the same on a GPU.

use burn::backend::DispatchTensor;
use serde::{Deserialize, Serialize};

use super::ops::{Check, SHRINK, Summarize};
use crate::device::extension::{self, Fallible, Tensors};
use crate::device::tensor::read_words;
use crate::scale::rule::{
    self, FINITE_BITS, INFINITY_BITS, MAGNITUDE_MASK, Observed, STATE_WORDS, State,
};
use crate::scale::spikes;

/// What a scan finds in some unscaled values.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Found {
    pub squares: f64,
    /// The largest bit pattern, sign cleared.
    pub peak: u32,
}

impl Found {
    pub fn absorb(&mut self, more: Self) {
        self.squares += more.squares;
        self.peak = self.peak.max(more.peak);
    }

    /// In each of `tensors`, which carry `scale`. Waits for the device.
    pub fn in_each(tensors: Tensors, scale: DispatchTensor) -> Fallible<Vec<Self>> {
        let mut found = vec![Self::default(); tensors.len()];
        if tensors.is_empty() {
            return Ok(found);
        }
        let inputs = std::iter::once(scale).chain(tensors).collect();
        let words = read_words(extension::run(Summarize, inputs)?.remove(0))?;
        for [plain, shrunk, peak, index] in words.as_chunks().0 {
            let [plain, shrunk] = [plain, shrunk].map(|bits| f64::from(f32::from_bits(*bits)));
            let squares = if plain.is_finite() {
                plain
            } else {
                shrunk / f64::from(SHRINK).powi(2)
            };
            found[*index as usize].absorb(Self {
                squares,
                peak: *peak,
            });
        }
        Ok(found)
    }
}

pub fn root(sum_of_squares: f64) -> f32 {
    (sum_of_squares.sqrt() as f32).min(f32::MAX)
}

/// The state after a step and its record, from the records of the scaler's latest step and of the optimizer's.
pub fn decide(
    op: &Check,
    grads: &[Found],
    losses: &[f32],
    [shared, own]: [&[u32]; 2],
) -> (State, Vec<u32>) {
    let (mut record, mut grad_peak) = (vec![0; op.words()], 0);
    for (at, Found { peak, .. }) in grads.iter().copied().enumerate() {
        let is_bad = peak
            > if at < op.counted {
                op.grad_limit
            } else {
                FINITE_BITS
            };
        record[STATE_WORDS + 2 * at + usize::from(peak > INFINITY_BITS)] = u32::from(is_bad);
        if is_bad || at < op.counted {
            grad_peak = grad_peak.max(peak);
        }
    }
    let (norm, threshold) = (
        root(grads[..op.counted].iter().map(|it| it.squares).sum()),
        op.settings.spike_threshold,
    );
    let found = Observed {
        loss_peak: losses
            .iter()
            .map(|loss| loss.to_bits() & MAGNITUDE_MASK)
            .max()
            .unwrap_or(0),
        grad_peak,
        grad_limit: op.grad_limit,
        same_pass: op.same_pass,
        norm,
        is_spike: spikes::is_spike(norm, own, threshold),
    };
    let mut state = rule::load(shared, own);
    state.position = op.position.unwrap_or(state.position);
    rule::advance(&mut state, &op.settings, &found);
    rule::store(&state, &mut record);
    rule::extend_history(&state, own, &mut record);
    if threshold != 0.0 {
        spikes::extend_norms(&state, own, &mut record);
    }
    (state, record)
}
