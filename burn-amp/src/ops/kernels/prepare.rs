//! One thread per parameter: counts the update, and works out the numbers that the update kernel
//! needs for that parameter, so that no thread there repeats the work.
//!
//! It moves about 64 bytes per tensor.

use std::ops::Range;

use burn::tensor::DType;
use burn_amp_core::extension::launch::{bind, bind_handle};
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use cubecl::server::Handle;

use super::reduce::{self, Partial};
use super::table::{Row, Table, write_row, write_shares};
use super::tuning::UNITS;
use crate::ops::types::{SHRINK, Update};
use crate::optim::WithFormula;
use crate::optim::average::blend::shares;
use crate::optim::formula::{Formula, Rates};
use crate::scale::rule::{
    CLIP_WORD, OUTCOME_WORD, POSITION_WORD, clip_factor, outcome, rate_index, unscale_factors,
};

/// Six buffers and the scalars.
pub const BINDINGS: u32 = 7;

/// Words that the host sends per step count: row, first and last partial, weight decay. A parameter
/// without a gradient has no partials. Then come [`Update::first_position`], the number of positions, and [`Update::lrs`].
const REQUEST_WORDS: usize = 4;

#[derive(CubeType, CubeLaunch)]
pub struct Counts {
    requests: u32,
    rows: u32,
    first_row: u32,
}

#[cube(launch_unchecked)]
pub fn prepare<F: Formula>(
    requests: &[u32],
    partials: &[Partial],
    scale: &[f32],
    steps: &[u32],
    new_steps: &mut [u32],
    table: &mut [u32],
    formula: F,
    clip_norm: f32,
    counts: Counts,
    shrink: f32,
) {
    if ABSOLUTE_POS_X < counts.requests {
        let own = ABSOLUTE_POS_X as usize;
        let request = own * REQUEST_WORDS;
        let (start, end) = (requests[request + 1], requests[request + 2]);
        let apply = table[OUTCOME_WORD] == outcome::APPLIED && start < end;
        let step = steps[own] + 1;
        new_steps[own] = select(apply, step, step - 1);

        if start < end {
            let mut clip = f32::from_bits(table[CLIP_WORD]);
            if clip_norm != 0.0 {
                let mut summary = reduce::nothing();
                for p in start..end {
                    reduce::absorb(&mut summary, partials[p as usize]);
                }
                clip *= clip_factor(reduce::norm(&summary, shrink) * clip, clip_norm);
            }
            let (first, second) = unscale_factors(scale[0]);
            let reached = table[POSITION_WORD];
            let rates_at = counts.requests as usize * REQUEST_WORDS;
            let position = rate_index(reached, requests[rates_at], requests[rates_at + 1]);
            let rate = position * counts.rows + requests[request];
            let lr = f32::from_bits(requests[rates_at + 2 + rate as usize]);
            let (step_size, correction) = F::schedule(&formula, lr, step);
            let weight_decay = f32::from_bits(requests[request + 3]);
            let rates = Rates {
                lr,
                weight_decay,
                step_size,
                correction,
            };
            let row = Row {
                apply,
                step,
                unscale: first,
                clip: second * clip,
                rates,
            };
            write_row(table, counts.first_row, requests[request], &row);
        }
    }
}

/// The same for the averages: counts the step, and works out each one's shares.
#[cube(launch_unchecked)]
pub fn prepare_averages(
    requests: &[u32],
    steps: &[u32],
    since: &[u32],
    new_steps: &mut [u32],
    new_since: &mut [u32],
    table: &mut [u32],
    rate: f32,
    count: u32,
    first_row: u32,
) {
    if ABSOLUTE_POS_X < count {
        let own = ABSOLUTE_POS_X as usize;
        let request = own * REQUEST_WORDS;
        let is_applied = table[OUTCOME_WORD] == outcome::APPLIED;
        let now = steps[0] + u32::cast_from(is_applied);
        let mut moved_by = since[own];
        if is_applied && requests[request + 1] < requests[request + 2] {
            write_shares(
                table,
                first_row,
                requests[request],
                &shares(rate, moved_by, now),
            );
            moved_by = now;
        }
        new_since[own] = moved_by;
        if own == 0 {
            new_steps[0] = now;
        }
    }
}

/// `counts` are the old [`Updated::averaged`](crate::ops::Updated::averaged), and the new.
pub fn launch_averages(requests: &Handle, counts: [&[CubeTensor; 2]; 2], table: &Table, rate: f32) {
    let [[steps, since], [new_steps, new_since]] = counts;
    let count = since.meta.num_elements() as u32;
    // SAFETY: there is a request for each of `since`, and its row is one of the table's.
    unsafe {
        prepare_averages::launch_unchecked(
            &steps.client,
            CubeCount::new_1d(count.div_ceil(UNITS)),
            CubeDim::new_1d(UNITS),
            bind_handle(requests, DType::U32),
            bind(steps),
            bind(since),
            bind(new_steps),
            bind(new_since),
            table.bind(),
            rate,
            count,
            table.first_row,
        );
    }
}

/// What the scan would have found in gradients of these norms: a [`Partial`] for each.
pub fn partials_of(norms: &[f32]) -> Vec<u32> {
    let partial = |norm: &f32| [norm * norm, (norm * SHRINK).powi(2), 0.0, 0.0];
    norms.iter().flat_map(partial).map(f32::to_bits).collect()
}

/// For so many step `counts`. `partials` has each target's.
pub fn requests(op: &Update, partials: &[Range<usize>], counts: usize) -> Vec<u32> {
    let mut requests = vec![[0; REQUEST_WORDS]; counts];
    for (row, (target, partials)) in op.targets.iter().zip(partials).enumerate() {
        let (start, end) = (partials.start as u32, partials.end as u32);
        requests[target.moments.index] = [row as u32, start, end, target.weight_decay.to_bits()];
    }
    let mut words = requests.into_flattened();
    words.extend([op.first_position, op.positions()]);
    words.extend(op.lrs.iter().map(|lr| lr.to_bits()));
    words
}

/// Writes a [`Row`] per target, and the new step counts.
pub struct Launch<'a> {
    pub requests: &'a Handle,
    pub partials: &'a Handle,
    pub scale: &'a CubeTensor,
    /// The old ones and the new.
    pub steps: [&'a CubeTensor; 2],
    pub table: &'a Table,
    pub op: &'a Update,
}

impl WithFormula for Launch<'_> {
    type Output = ();

    fn with<F: Formula>(self, formula: F) {
        let count = self.steps[0].meta.num_elements() as u32;
        // SAFETY: there is a request for each step count, and a rate for each row and position. A request's row is one of the
        // table's, and its range is from the scan that filled `partials`.
        unsafe {
            prepare::launch_unchecked::<F>(
                &self.scale.client,
                CubeCount::new_1d(count.div_ceil(UNITS)),
                CubeDim::new_1d(UNITS),
                bind_handle(self.requests, DType::U32),
                bind_handle(self.partials, DType::U32),
                bind(self.scale),
                bind(self.steps[0]),
                bind(self.steps[1]),
                self.table.bind(),
                formula.argument(),
                self.op.clipping.norm,
                CountsLaunch::new(count, self.op.targets.len() as u32, self.table.first_row),
                SHRINK,
            );
        }
    }
}
