//! One thread per parameter: counts the update, and works out the numbers that the update kernel
//! needs for that parameter, so that no thread there repeats the work.
//!
//! It moves about 64 bytes per tensor.

use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::batch::{bind, bind_handle};
use super::reduce::{self, Partial, SHRINK};
use super::scan::Partials;
use super::table::{Row, Table, write_row};
use super::tuning::UNITS;
use crate::ops::Update;
use crate::ops::method::{Hyper, HyperLaunch, schedule};
use crate::rule::{CLIP_WORD, OUTCOME_WORD, clip_factor, outcome, unscale_factors};

/// Five buffers and the scalars.
pub const BINDINGS: u32 = 6;

/// Words that the host sends per parameter: counter, first and last partial, rate, weight decay.
const REQUEST_WORDS: usize = 5;

#[cube(launch_unchecked)]
pub fn prepare(
    requests: &[u32],
    partials: &[Partial],
    scale: &[f32],
    counters: &mut [u32],
    table: &mut [u32],
    hyper: Hyper,
    first_row: u32,
    moments: u32,
    tensors: u32,
    shrink: f32,
) {
    if ABSOLUTE_POS_X < tensors {
        let request = ABSOLUTE_POS_X as usize * REQUEST_WORDS;
        let counter = requests[request] as usize;
        let lr = f32::from_bits(requests[request + 3]);

        let apply = table[OUTCOME_WORD] == outcome::APPLIED;
        let step = counters[counter] + 1;
        if apply {
            counters[counter] = step;
        }

        let mut clip = f32::from_bits(table[CLIP_WORD]);
        if hyper.clip_norm != 0.0 {
            let mut summary = reduce::nothing();
            for p in requests[request + 1]..requests[request + 2] {
                reduce::absorb(&mut summary, partials[p as usize]);
            }
            clip *= clip_factor(reduce::norm(&summary, shrink) * clip, hyper.clip_norm);
        }
        let (first, second) = unscale_factors(scale[0]);
        let now = schedule(&hyper, moments >= 2, lr, step);

        let row = Row {
            apply,
            unscale: first,
            clip: second * clip,
            step_size: now.step_size,
            gain: now.gain,
            correction: now.correction,
            weight_decay: f32::from_bits(requests[request + 4]),
            lr,
        };
        write_row(table, first_row, ABSOLUTE_POS_X, &row);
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

/// Writes a [`Row`] per target.
pub fn launch(
    update: &Update,
    scale: &CubeTensor,
    table: &Table,
    partials: &Partials,
    counters: &CubeTensor,
) {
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

    // SAFETY: `requests` and `table` have an entry per tensor, the ranges come from the scan that
    // filled `partials`, and the optimizer gives each target a counter of its own in `counters`.
    unsafe {
        prepare::launch_unchecked(
            client,
            CubeCount::new_1d((tensors as u32).div_ceil(UNITS)),
            CubeDim::new_1d(UNITS),
            bind_handle(&requests, size_of::<u32>()),
            partials.bind(),
            bind(scale),
            bind(counters),
            table.bind(),
            hyper_arg(update.hyper),
            table.first_row,
            update.method.moments as u32,
            tensors as u32,
            SHRINK,
        );
    }
}
