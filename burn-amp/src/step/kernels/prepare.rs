//! One thread per parameter: counts the update, and works out the numbers that the update kernel
//! needs for that parameter, so that no thread there repeats the work.
//!
//! It moves about 64 bytes per tensor.

use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use cubecl::server::Handle;

use super::batch::{bind, bind_handle};
use super::reduce::{self, Partial, SHRINK};
use super::scan;
use super::table::{Row, Table, write_row};
use super::tuning::UNITS;
use crate::optim::WithFormula;
use crate::optim::formula::{Formula, Rates};
use crate::scale::rule::{CLIP_WORD, OUTCOME_WORD, clip_factor, outcome, unscale_factors};
use crate::step::ops::Update;

/// Six buffers and the scalars.
pub const BINDINGS: u32 = 7;

/// Words that the host sends per step count: row, first and last partial, rate, weight decay. A parameter
/// without a gradient has no partials.
const REQUEST_WORDS: usize = 5;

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
    first_row: u32,
    count: u32,
    shrink: f32,
) {
    if ABSOLUTE_POS_X < count {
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
            let lr = f32::from_bits(requests[request + 3]);
            let (step_size, correction) = F::schedule(&formula, lr, step);
            let weight_decay = f32::from_bits(requests[request + 4]);
            let rates = Rates {
                lr,
                weight_decay,
                step_size,
                correction,
            };
            let row = Row {
                apply,
                unscale: first,
                clip: second * clip,
                rates,
            };
            write_row(table, first_row, requests[request], &row);
        }
    }
}

pub fn requests(op: &Update, scan: &scan::Plan, steps: &CubeTensor) -> Handle {
    let mut requests = vec![[0; REQUEST_WORDS]; steps.meta.num_elements()];
    for (row, ((target, lr), partials)) in op
        .targets
        .iter()
        .zip(&op.lrs)
        .zip(&scan.of_tensor)
        .enumerate()
    {
        let (start, end) = (partials.start as u32, partials.end as u32);
        requests[target.moments.index] = [
            row as u32,
            start,
            end,
            lr.to_bits(),
            target.weight_decay.to_bits(),
        ];
    }
    steps
        .client
        .create_from_slice(u32::as_bytes(requests.as_flattened()))
}

/// Writes a [`Row`] per target, and the new step counts.
pub struct Launch<'a> {
    pub requests: &'a Handle,
    pub partials: &'a Handle,
    pub scale: &'a CubeTensor,
    /// The old ones and the new.
    pub steps: [&'a CubeTensor; 2],
    pub table: &'a Table,
    pub clip_norm: f32,
}

impl WithFormula for Launch<'_> {
    type Output = ();

    fn with<F: Formula>(self, formula: F) {
        let count = self.steps[0].meta.num_elements() as u32;
        // SAFETY: there is a request for each step count. Its row is one of the table's, and its range is from
        // the scan that filled `partials`.
        unsafe {
            prepare::launch_unchecked::<F>(
                &self.scale.client,
                CubeCount::new_1d(count.div_ceil(UNITS)),
                CubeDim::new_1d(UNITS),
                bind_handle(self.requests, size_of::<u32>()),
                bind_handle(self.partials, size_of::<u32>()),
                bind(self.scale),
                bind(self.steps[0]),
                bind(self.steps[1]),
                self.table.bind(),
                formula.argument(),
                self.clip_norm,
                self.table.first_row,
                count,
                SHRINK,
            );
        }
    }
}
