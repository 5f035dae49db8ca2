//! Judging a step on the host. The deciding kernel does the same on a GPU.

use burn::backend::DispatchTensor;
use burn::module::Module;
use burn_amp_core::extension::{self, Fallible, Tensors};
use serde::{Deserialize, Serialize};

use super::types::{Check, SHRINK, Summarize};
use crate::device::tensor::{device_of, flatten, from_floats, read_words};
use crate::params::{Table, walk};
use crate::scale::rule::{
    self, FINITE_BITS, INFINITY_BITS, MAGNITUDE_MASK, Observed, STATE_WORDS, State,
};
use crate::scale::spikes;

/// What a scan finds in some unscaled values.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    pub squares: f64,
    /// The largest bit pattern, sign cleared.
    pub peak: u32,
}

impl Summary {
    pub fn absorb(&mut self, more: Self) {
        self.squares += more.squares;
        self.peak = self.peak.max(more.peak);
    }

    /// As [`of_each`](Self::of_each), for tensors that carry no scale.
    pub fn of_plain(tensors: Tensors) -> Fallible<Vec<Self>> {
        let Some(first) = tensors.first() else {
            return Ok(Vec::new());
        };
        let one = from_floats(vec![1.0], &device_of(first));
        Self::of_each(tensors, one.into_dispatch())
    }

    /// The summary of each of `tensors`, which carry `scale`. Waits for the device.
    pub fn of_each(tensors: Tensors, scale: DispatchTensor) -> Fallible<Vec<Self>> {
        let mut found = vec![Self::default(); tensors.len()];
        if tensors.is_empty() {
            return Ok(found);
        }
        let inputs = std::iter::once(scale).chain(tensors).collect();
        let words = read_words(extension::run(Summarize, inputs)?.remove(0))?;
        for [plain, shrunk, peak, index] in words.as_chunks().0 {
            let [plain, shrunk] = [plain, shrunk].map(|bits| f64::from(f32::from_bits(*bits)));
            let restored = shrunk / f64::from(SHRINK).powi(2);
            let (squares, peak) = (if plain.is_finite() { plain } else { restored }, *peak);
            found[*index as usize].absorb(Self { squares, peak });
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
    grads: &[Summary],
    losses: &[f32],
    [shared, own]: [&[u32]; 2],
) -> (State, Vec<u32>) {
    let (mut record, mut grad_peak) = (vec![0; op.words()], 0);
    let (searched, foreign) = grads.split_at(op.grads - op.foreign);
    for (at, Summary { peak, .. }) in searched.iter().copied().enumerate() {
        let is_bad = peak > FINITE_BITS || at < op.counted && peak > op.grad_limit;
        record[STATE_WORDS + 2 * at + usize::from(peak > INFINITY_BITS)] = u32::from(is_bad);
        if is_bad || at < op.counted {
            grad_peak = grad_peak.max(peak);
        }
    }
    let are_finite = foreign.iter().all(|it| it.peak <= FINITE_BITS);
    let whole = grads[..op.counted]
        .iter()
        .chain(foreign.iter().filter(|_| are_finite));
    let norm = root(whole.map(|it| it.squares).sum());
    let sizes = losses.iter().map(|loss| loss.to_bits() & MAGNITUDE_MASK);
    let found = Observed {
        loss_peak: sizes.max().unwrap_or(0),
        grad_peak,
        grad_limit: op.grad_limit,
        same_pass: op.same_pass,
        norm,
        is_spike: spikes::is_spike(norm, own, &op.settings),
    };
    let mut state = rule::load(shared, own);
    state.position = op.position.unwrap_or(state.position);
    rule::advance(&mut state, &op.settings, &found);
    rule::store(&state, &mut record);
    rule::extend_history(&state, own, &mut record);
    spikes::extend_norms(&state, own, &mut record);
    (state, record)
}

/// The positive values, each times a factor that depends on its place.
fn tilted(tensor: DispatchTensor) -> DispatchTensor {
    const PERIOD: usize = 251;
    let values = flatten(tensor);
    let ([len], device) = (values.dims(), values.device());
    // Under Fusion, `arange` takes time with the square of its length.
    let period = from_floats((256..256 + PERIOD).map(|it| it as f32).collect(), &device);
    let rows = len.div_ceil(PERIOD);
    let factors = period
        .unsqueeze::<2>()
        .expand([rows, PERIOD])
        .reshape([rows * PERIOD])
        .narrow(0, 0, len);
    (values.clamp_min(0.0) * factors).into_dispatch()
}

/// A checksum of the sizes, the signs and the order of the weights that `module` trains. Waits for the device.
pub fn checksum(module: &impl Module) -> Fallible<u32> {
    let (table, values) = (Table::of(module), walk::values(module));
    let trained = table.params.iter().filter(|it| it.trainable);
    let tensors: Tensors = trained.map(|it| values[&it.id].clone()).collect();
    let mut summaries = Summary::of_plain(tensors.clone())?;
    // In groups, since these are copies in f32.
    for group in tensors.chunks(16) {
        summaries.extend(Summary::of_plain(
            group.iter().cloned().map(tilted).collect(),
        )?);
    }
    let words = |it: &Summary| [it.squares.to_bits(), it.peak.into()];
    let words: Vec<_> = summaries.iter().flat_map(words).collect();
    Ok(crc32fast::hash(bytemuck::cast_slice(&words)))
}
