//! The forward pass. Per element it reads the input twice, once for the statistics, and writes the
//! output: 6 bytes in half precision, 12 in f32.

use burn_amp_core::extension::launch::{bind, is_finite, nan_unless, units};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::ElemType;
use cubecl::prelude::*;

use super::layout::Layout;
use super::merge::{self, Partial, Partials, Storing, Teams};
use super::vectors::Vectors;
use super::walk::{self, Extents, Form, Strides, origin, per_lane};
use crate::ops::types::FAINT;
use crate::ops::types::Forward;

/// Welford's method, on values taken relative to the thread's first, so that a large mean costs no
/// precision.
#[cube(launch_unchecked)]
pub fn moments<F: Float, N: Size>(
    input: &[Vector<F, N>],
    partials: &mut [Partial],
    extents: Extents,
    strides: Strides,
    #[comptime] storing: Storing,
    #[define(F)] _elem: ElemType,
) {
    let form = comptime!(storing.form);
    let place = walk::place(&extents, form);
    let targets = merge::targets::<N>(&extents, &place, storing);
    let first_row = place.slice.min(extents.rows - 1);
    let first = origin(&extents, &strides, &place, first_row, form) + place.start * strides.run;
    let mut base = Vector::<f32, N>::cast_from(input[first as usize]);
    if !form.interleaved {
        // The lanes are of one channel, so one register can serve them all.
        base = Vector::new(base.extract(0usize));
    }
    let mut mean = Vector::<f32, N>::new(0.0);
    let mut squares = Vector::<f32, N>::new(0.0);
    let mut count = 0.0f32;
    for row in range_stepped(place.slice, extents.rows, extents.slices) {
        let from = origin(&extents, &strides, &place, row, form);
        for i in range_stepped(place.start, extents.run, extents.starts) {
            let value = Vector::cast_from(input[(from + i * strides.run) as usize]) - base;
            let gap = value - mean;
            count += 1.0;
            mean += gap * Vector::new(reciprocal(count));
            squares += gap * (value - mean);
        }
    }
    let found = merge::Sums::<N> {
        first: base + mean,
        second: squares,
        count,
    };
    merge::store::<N>(partials, &found, &targets, &extents, storing, true);
}

/// Of a count, to the last bit or two. On CUDA a division calls a subroutine for its rare cases, and
/// a call in the loop above makes `ptxas` spill registers.
#[cube]
fn reciprocal(count: f32) -> f32 {
    // Negating the exponent this way is off by an eighth at most. Each Newton step squares that.
    let mut guess = f32::from_bits(0x7f00_0000 - count.to_bits());
    #[unroll]
    for _ in 0..3 {
        guess += guess * (1.0 - count * guess);
    }
    guess
}

#[derive(CubeType, CubeLaunch)]
pub struct Numbers {
    pub values: f32,
    pub epsilon: f32,
    pub momentum: f32,
    pub correction: f32,
    pub constant_within: f32,
}

/// Writes the mean, the inverse deviation and the three running vectors, `pitch` apart.
#[cube(launch_unchecked)]
pub fn statistics(
    partials: &[Partial],
    running_mean: &[f32],
    running_var: &[f32],
    rejected: &[f32],
    results: &mut [f32],
    teams: Teams,
    numbers: Numbers,
    pitch: u32,
) {
    let total = merge::total(partials, &teams, true);
    if total.leads {
        let (at, pitch) = (total.channel, pitch as usize);
        let mut mean = total.first;
        let variance = total.second / numbers.values;
        let corrected = variance * numbers.correction;
        let mut inv_std = 1.0 / (variance + numbers.epsilon).sqrt();
        let (mut new_mean, mut new_var) = (running_mean[at], running_var[at]);
        let mut count = rejected[at];
        if is_finite(mean) && is_finite(corrected) {
            let within = numbers.constant_within;
            let limit = f32::max(f32::abs(mean) * within, f32::sqrt(numbers.epsilon) * FAINT);
            if within >= 0.0 && f32::sqrt(variance) <= limit {
                mean = new_mean;
                inv_std = -1.0f32 / f32::sqrt(new_var + numbers.epsilon);
            } else {
                let kept = 1.0 - numbers.momentum;
                new_mean = new_mean * kept + mean * numbers.momentum;
                new_var = new_var * kept + corrected * numbers.momentum;
            }
        } else {
            // An infinite variance alone would give zero here, and an output that looks healthy.
            inv_std = nan_unless(false, inv_std);
            count += 1.0;
        }
        results[at] = mean;
        results[at + pitch] = inv_std;
        results[at + 2 * pitch] = new_mean;
        results[at + 3 * pitch] = new_var;
        results[at + 4 * pitch] = count;
    }
}

#[cube(launch_unchecked)]
pub fn normalize<F: Float, N: Size>(
    input: &[Vector<F, N>],
    output: &mut [Vector<F, N>],
    mean: &[f32],
    inv_std: &[f32],
    gamma: &[f32],
    beta: &[f32],
    extents: Extents,
    strides: Strides,
    output_strides: Strides,
    #[comptime] form: Form,
    #[define(F)] _elem: ElemType,
) {
    let place = walk::place(&extents, form);
    let mean = per_lane::<N>(mean, 0, &extents, &place, form);
    let beta = per_lane::<N>(beta, 0, &extents, &place, form);
    let scale = per_lane::<N>(gamma, 0, &extents, &place, form)
        * per_lane::<N>(inv_std, 0, &extents, &place, form).abs();
    for row in range_stepped(place.slice, extents.rows, extents.slices) {
        let from = origin(&extents, &strides, &place, row, form);
        let to = origin(&extents, &output_strides, &place, row, form);
        for i in range_stepped(place.start, extents.run, extents.starts) {
            let value = Vector::<f32, N>::cast_from(input[(from + i * strides.run) as usize]);
            output[(to + i * output_strides.run) as usize] =
                Vector::cast_from((value - mean) * scale + beta);
        }
    }
}

pub fn launch(op: Forward, [input, vectors @ ..]: [CubeTensor; 6]) -> [CubeTensor; 6] {
    let [gamma, beta, running @ ..] = vectors.map(into_contiguous);
    let layout = Layout::of([input]);
    let values = layout.values_per_channel() as f32;
    let [mean, inv_std, running_mean, running_var, rejected] =
        launch_statistics(op, &launch_moments(&layout), values, &running);
    let output = launch_normalize(&layout, [&gamma, &beta, &mean, &inv_std]);
    [output, mean, inv_std, running_mean, running_var, rejected]
}

pub fn launch_moments(layout: &Layout<1>) -> Partials {
    let reduction = layout.work().reduction();
    let partials = Partials::new(layout, &reduction);
    // SAFETY: threads stay within the layout's extents, which the tensor's own strides map into its
    // buffer. `partials` has an entry per lane of each thread that stores.
    unsafe {
        moments::launch_unchecked(
            layout.client(),
            reduction.grid(),
            units(),
            layout.width,
            bind(&layout.operands[0]),
            partials.bind(),
            layout.extents(&reduction),
            layout.strides(0),
            Storing::of(layout, &reduction),
            layout.elem(),
        );
    }
    partials
}

pub fn launch_statistics(
    op: Forward,
    partials: &Partials,
    values: f32,
    [mean, variance, rejected]: &[CubeTensor; 3],
) -> [CubeTensor; 5] {
    let results = Vectors::<5>::like(mean);
    // SAFETY: the layer has checked that every vector has a value per channel.
    unsafe {
        statistics::launch_unchecked(
            &mean.client,
            partials.grid(),
            units(),
            partials.bind(),
            bind(mean),
            bind(variance),
            bind(rejected),
            results.bind(),
            partials.teams(),
            NumbersLaunch::new(
                values,
                op.epsilon,
                op.momentum,
                op.correction,
                op.constant_within,
            ),
            results.pitch,
        );
    }
    results.views
}

pub fn launch_normalize(layout: &Layout<1>, vectors: [&CubeTensor; 4]) -> CubeTensor {
    let [gamma, beta, mean, inv_std] = vectors;
    let (elementwise, (output, output_strides)) = (layout.work().elementwise(), layout.output());
    // SAFETY: as for the other two.
    unsafe {
        normalize::launch_unchecked(
            layout.client(),
            elementwise.grid(),
            units(),
            layout.width,
            bind(&layout.operands[0]),
            bind(&output),
            bind(mean),
            bind(inv_std),
            bind(gamma),
            bind(beta),
            layout.extents(&elementwise),
            layout.strides(0),
            output_strides,
            layout.form,
            layout.elem(),
        );
    }
    output
}
