//! One thread per parameter: counts the update, and works out the numbers that the update kernel
//! needs for that parameter, so that no thread there repeats the work.
//!
//! It moves about 64 bytes per tensor.

use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use cubecl::server::Handle;

use super::batch::{bind, bind_handle};
use super::reduce::{self, Partial, SHRINK};
use super::scan::Partials;
use super::tuning::UNITS;
use crate::ops::method::{Hyper, HyperLaunch, schedule};
use crate::ops::{Update, Verdict};
use crate::rule::{CLIP_WORD, OUTCOME_WORD, clip_factor, outcome, unscale_factors};

/// Six buffers and the scalars.
pub const BINDINGS: u32 = 7;

/// Words that the host sends per parameter: counter, first and last partial, rate, weight decay.
const REQUEST_WORDS: usize = 5;
const ROW_WORDS: usize = 8;

/// One parameter's numbers for one step.
#[derive(CubeType)]
pub struct Row {
    pub apply: bool,
    /// The gradient is multiplied by these two in turn.
    pub unscale: f32,
    pub clip: f32,
    pub step_size: f32,
    pub gain: f32,
    pub correction: f32,
    pub weight_decay: f32,
    pub lr: f32,
}

#[cube]
pub fn read_row(rows: &[f32], index: u32) -> Row {
    let at = index as usize * ROW_WORDS;
    Row {
        apply: rows[at] != 0.0,
        unscale: rows[at + 1],
        clip: rows[at + 2],
        step_size: rows[at + 3],
        gain: rows[at + 4],
        correction: rows[at + 5],
        weight_decay: rows[at + 6],
        lr: rows[at + 7],
    }
}

#[cube(launch_unchecked)]
pub fn prepare(
    requests: &[u32],
    partials: &[Partial],
    record: &[u32],
    scale: &[f32],
    counters: &mut [u32],
    rows: &mut [f32],
    hyper: Hyper,
    moments: u32,
    tensors: u32,
    shrink: f32,
) {
    if ABSOLUTE_POS_X < tensors {
        let request = ABSOLUTE_POS_X as usize * REQUEST_WORDS;
        let counter = requests[request] as usize;
        let lr = f32::from_bits(requests[request + 3]);

        let apply = record[OUTCOME_WORD] == outcome::APPLIED;
        let step = counters[counter] + 1;
        if apply {
            counters[counter] = step;
        }

        let mut clip = f32::from_bits(record[CLIP_WORD]);
        if hyper.clip_norm != 0.0 {
            let mut summary = reduce::nothing();
            for p in requests[request + 1]..requests[request + 2] {
                reduce::absorb(&mut summary, partials[p as usize]);
            }
            clip *= clip_factor(reduce::norm(&summary, shrink) * clip, hyper.clip_norm);
        }
        let (first, second) = unscale_factors(scale[0]);
        let now = schedule(&hyper, moments >= 2, lr, step);

        let at = ABSOLUTE_POS_X as usize * ROW_WORDS;
        rows[at] = f32::cast_from(apply);
        rows[at + 1] = first;
        rows[at + 2] = second * clip;
        rows[at + 3] = now.step_size;
        rows[at + 4] = now.gain;
        rows[at + 5] = now.correction;
        rows[at + 6] = f32::from_bits(requests[request + 4]);
        rows[at + 7] = lr;
    }
}

pub fn hyper_arg(hyper: Hyper) -> HyperLaunch {
    HyperLaunch::new(
        hyper.beta_1,
        hyper.beta_2,
        hyper.gain,
        hyper.epsilon,
        hyper.clip_value,
        hyper.clip_norm,
    )
}

/// Returns a [`Row`] per target.
pub fn launch(
    update: &Update,
    scale: &CubeTensor,
    verdict: &Verdict<CubeTensor>,
    partials: &Partials,
    counters: &CubeTensor,
) -> Handle {
    let client = &scale.client;
    let tensors = update.targets.len();
    let requests = update.targets.iter().zip(&partials.of_tensor);
    let requests = requests.flat_map(|(target, chunks)| -> [u32; REQUEST_WORDS] {
        [
            target.place.counter as u32,
            chunks.start as u32,
            chunks.end as u32,
            target.lr.to_bits(),
            target.weight_decay.to_bits(),
        ]
    });
    let requests = client.create_from_slice(u32::as_bytes(&requests.collect::<Vec<_>>()));
    let rows = client.empty(tensors * ROW_WORDS * size_of::<f32>());

    // SAFETY: `requests` and `rows` have an entry per tensor, the ranges come from the scan that
    // filled `partials`, and the optimizer gives each target a counter of its own in `counters`.
    unsafe {
        prepare::launch_unchecked(
            client,
            CubeCount::new_1d((tensors as u32).div_ceil(UNITS)),
            CubeDim::new_1d(UNITS),
            bind_handle(&requests, size_of::<u32>()),
            partials.bind(),
            bind(&verdict.record),
            bind(scale),
            bind(counters),
            bind_handle(&rows, size_of::<f32>()),
            hyper_arg(update.hyper),
            update.method.moments as u32,
            tensors as u32,
            SHRINK,
        );
    }
    rows
}
