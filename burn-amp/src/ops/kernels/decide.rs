//! One cube that adds up the chunk summaries, flags the tensors at fault and runs the scale rule.
//!
//! It reads 16 bytes per chunk.

use burn::tensor::DType;
use burn_amp_core::extension::launch::{bind, bind_handle};
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use cubecl::server::Handle;

use super::reduce::{self, Partial};
use super::tuning::UNITS;
use crate::ops::types::{Check, Checked, SHRINK};
use crate::scale::rule::{
    self, FINITE_BITS, INFINITY_BITS, MAGNITUDE_MASK, NORMS_WORD, Observed, STATE_WORDS, Settings,
    SettingsLaunch,
};
use crate::scale::spikes;

/// Six buffers and the scalars.
pub const BINDINGS: u32 = 7;

#[derive(CubeType, CubeLaunch)]
pub struct Counts {
    partials: u32,
    losses: u32,
    words: u32,
    /// Tensors that make up the norm.
    counted: u32,
    /// The first of [`Check::foreign`].
    first_foreign: u32,
    grad_limit: u32,
    same_pass: u32,
    /// One more than [`Check::position`], or zero.
    position: u32,
}

#[cube(launch_unchecked)]
pub fn decide(
    partials: &[Partial],
    losses: &[f32],
    shared: &[u32],
    own: &[u32],
    record: &mut [u32],
    scale: &mut [f32],
    limits: Settings,
    counts: Counts,
    shrink: f32,
) {
    // The state's own words have one writer, below.
    for word in range_stepped(NORMS_WORD as u32 + UNIT_POS_X, counts.words, UNITS) {
        record[word as usize] = 0;
    }
    sync_storage();

    let mut summary = reduce::nothing();
    let mut foreign = reduce::nothing();
    for p in range_stepped(UNIT_POS_X, counts.partials, UNITS) {
        let partial = partials[p as usize];
        let peak = partial.extract(2usize);
        let tensor = partial.extract(3usize);
        let mut limit = FINITE_BITS.runtime();
        if tensor < counts.counted {
            reduce::absorb(&mut summary, partial);
            limit = counts.grad_limit;
        }
        if tensor >= counts.first_foreign {
            reduce::absorb(&mut foreign, partial);
        } else if peak > limit {
            summary.peak = summary.peak.max(peak);
            // Threads that meet here all write the same value.
            record[STATE_WORDS + 2 * tensor as usize + usize::cast_from(peak > INFINITY_BITS)] = 1;
        }
    }
    let mut total = reduce::over_cube(&summary, UNITS);
    let others = reduce::over_cube(&foreign, UNITS);

    if UNIT_POS_X == 0 {
        let mut loss_peak = 0u32;
        for i in 0..counts.losses {
            loss_peak = loss_peak.max(losses[i as usize].to_bits() & MAGNITUDE_MASK);
        }
        if others.peak <= FINITE_BITS {
            total.squares += others.squares;
            total.shrunk += others.shrunk;
        }
        let norm = reduce::norm(&total, shrink);
        let found = Observed {
            loss_peak,
            grad_peak: total.peak,
            grad_limit: counts.grad_limit,
            same_pass: counts.same_pass != 0,
            norm,
            is_spike: spikes::is_spike(norm, own, &limits),
        };
        let mut state = rule::load(shared, own);
        if counts.position != 0 {
            state.position = counts.position - 1;
        }
        rule::advance(&mut state, &limits, &found);
        rule::store(&state, record);
        rule::extend_history(&state, own, record);
        spikes::extend_norms(&state, own, record);
        scale[0] = state.scale;
    }
}

/// Writes the record, and the next scale.
pub fn launch(
    check: &Check,
    inputs: &Checked<CubeTensor>,
    (partials, count): (&Handle, usize),
    [record, scale]: &[CubeTensor; 2],
) {
    let settings = check.settings;

    // SAFETY: the counts are the lengths of the buffers, every record has `STATE_WORDS` words or
    // more, and the scan wrote only indices of `inputs.grads` into the partials.
    unsafe {
        decide::launch_unchecked(
            &scale.client,
            CubeCount::new_single(),
            CubeDim::new_1d(UNITS),
            bind_handle(partials, DType::U32),
            bind(&inputs.losses),
            bind(&inputs.shared),
            bind(&inputs.own),
            bind(record),
            bind(scale),
            SettingsLaunch::new(
                settings.init_scale,
                settings.min_scale,
                settings.max_scale,
                settings.growth_factor,
                settings.backoff_factor,
                settings.growth_interval,
                settings.hysteresis,
                settings.patience,
                settings.max_grad_norm,
                settings.headroom,
                settings.spike_threshold,
                settings.spike_factor,
            ),
            CountsLaunch::new(
                count as u32,
                inputs.losses.meta.num_elements() as u32,
                check.words() as u32,
                check.counted as u32,
                (check.grads - check.foreign) as u32,
                check.grad_limit,
                check.same_pass.into(),
                check.position.map_or(0, |it| it + 1),
            ),
            SHRINK,
        );
    }
}
