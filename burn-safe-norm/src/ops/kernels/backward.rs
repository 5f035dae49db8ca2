//! The backward pass. Per element it reads the input and the output's gradient twice, and writes the
//! input's gradient: 10 bytes in half precision, 20 in f32.

use burn_amp_core::extension::launch::{bind, units};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::ElemType;
use cubecl::prelude::*;

use super::layout::Layout;
use super::merge::{self, Partial, Partials, Storing, Teams};
use super::vectors::Vectors;
use super::walk::{self, Extents, Form, Strides, origin, per_lane};

/// The sums of the gradient, and of the gradient times the centred input.
#[cube(launch_unchecked)]
pub fn sums<F: Float, N: Size>(
    input: &[Vector<F, N>],
    upstream: &[Vector<F, N>],
    mean: &[f32],
    partials: &mut [Partial],
    extents: Extents,
    strides: Strides,
    upstream_strides: Strides,
    #[comptime] storing: Storing,
    #[define(F)] _elem: ElemType,
) {
    let form = comptime!(storing.form);
    let place = walk::place(&extents, form);
    let targets = merge::targets::<N>(&extents, &place, storing);
    let mean = per_lane::<N>(mean, 0, &extents, &place, form);
    let mut plain = Vector::<f32, N>::new(0.0);
    let mut weighted = Vector::<f32, N>::new(0.0);
    for row in range_stepped(place.slice, extents.rows, extents.slices) {
        let from = origin(&extents, &strides, &place, row, form);
        let above = origin(&extents, &upstream_strides, &place, row, form);
        for i in range_stepped(place.start, extents.run, extents.starts) {
            let value = Vector::<f32, N>::cast_from(input[(from + i * strides.run) as usize]);
            let grad = upstream[(above + i * upstream_strides.run) as usize];
            let grad = Vector::<f32, N>::cast_from(grad);
            plain += grad;
            weighted += grad * (value - mean);
        }
    }
    let found = merge::Sums::<N> {
        first: plain,
        second: weighted,
        count: 0.0,
    };
    merge::store::<N>(partials, &found, &targets, &extents, storing, false);
}

/// Writes the gradients of γ and β, and the three terms of the input's gradient, `pitch` apart.
#[cube(launch_unchecked)]
pub fn terms(
    partials: &[Partial],
    gamma: &[f32],
    inv_std: &[f32],
    results: &mut [f32],
    teams: Teams,
    values: f32,
    pitch: u32,
) {
    let total = merge::total(partials, &teams, false);
    if total.leads {
        let (at, pitch) = (total.channel, pitch as usize);
        // Running statistics do not depend on the input.
        let is_constant = inv_std[at] < 0.0;
        let inv_std = inv_std[at].abs();
        let gamma_grad = total.second * inv_std;
        results[at] = gamma_grad;
        results[at + pitch] = total.first;
        results[at + 2 * pitch] = select(is_constant, 0.0, total.first / values);
        results[at + 3 * pitch] = select(is_constant, 0.0, gamma_grad / values * inv_std);
        results[at + 4 * pitch] = gamma[at] * inv_std;
    }
}

#[cube(launch_unchecked)]
pub fn input_grad<F: Float, N: Size>(
    input: &[Vector<F, N>],
    upstream: &[Vector<F, N>],
    output: &mut [Vector<F, N>],
    mean: &[f32],
    terms: &[f32],
    pitch: u32,
    extents: Extents,
    strides: Strides,
    upstream_strides: Strides,
    output_strides: Strides,
    #[comptime] form: Form,
    #[define(F)] _elem: ElemType,
) {
    let place = walk::place(&extents, form);
    let mean = per_lane::<N>(mean, 0, &extents, &place, form);
    let average = per_lane::<N>(terms, 2 * pitch, &extents, &place, form);
    let slope = per_lane::<N>(terms, 3 * pitch, &extents, &place, form);
    let scale = per_lane::<N>(terms, 4 * pitch, &extents, &place, form);
    for row in range_stepped(place.slice, extents.rows, extents.slices) {
        let from = origin(&extents, &strides, &place, row, form);
        let above = origin(&extents, &upstream_strides, &place, row, form);
        let to = origin(&extents, &output_strides, &place, row, form);
        for i in range_stepped(place.start, extents.run, extents.starts) {
            let value = Vector::<f32, N>::cast_from(input[(from + i * strides.run) as usize]);
            let grad = upstream[(above + i * upstream_strides.run) as usize];
            let residual = Vector::<f32, N>::cast_from(grad) - average - (value - mean) * slope;
            output[(to + i * output_strides.run) as usize] = Vector::cast_from(residual * scale);
        }
    }
}

pub fn launch([input, upstream, vectors @ ..]: [CubeTensor; 5]) -> [CubeTensor; 3] {
    let [gamma, mean, inv_std] = vectors.map(into_contiguous);
    let layout = Layout::of([input, upstream]);
    let values = layout.values_per_channel() as f32;
    let terms = launch_terms(&launch_sums(&layout, &mean), [&gamma, &inv_std], values);
    let output = launch_input_grad(&layout, &mean, &terms);
    let [gamma_grad, beta_grad, ..] = terms.views;
    [output, gamma_grad, beta_grad]
}

pub fn launch_sums(layout: &Layout<2>, mean: &CubeTensor) -> Partials {
    let ([input, upstream], reduction) = (&layout.operands, layout.work().reduction());
    let partials = Partials::new(layout, &reduction);
    // SAFETY: as in the forward pass. The layout has checked that `upstream` is like the input.
    unsafe {
        sums::launch_unchecked(
            layout.client(),
            reduction.grid(),
            units(),
            layout.width,
            bind(input),
            bind(upstream),
            bind(mean),
            partials.bind(),
            layout.extents(&reduction),
            layout.strides(0),
            layout.strides(1),
            Storing::of(layout, &reduction),
            layout.elem(),
        );
    }
    partials
}

pub fn launch_terms(partials: &Partials, vectors: [&CubeTensor; 2], values: f32) -> Vectors<5> {
    let [gamma, inv_std] = vectors;
    let results = Vectors::like(gamma);
    // SAFETY: as in the forward pass.
    unsafe {
        terms::launch_unchecked(
            &gamma.client,
            partials.grid(),
            units(),
            partials.bind(),
            bind(gamma),
            bind(inv_std),
            results.bind(),
            partials.teams(),
            values,
            results.pitch,
        );
    }
    results
}

pub fn launch_input_grad(layout: &Layout<2>, mean: &CubeTensor, terms: &Vectors<5>) -> CubeTensor {
    let ([input, upstream], elementwise) = (&layout.operands, layout.work().elementwise());
    let (output, output_strides) = layout.output();
    // SAFETY: as for the sums.
    unsafe {
        input_grad::launch_unchecked(
            layout.client(),
            elementwise.grid(),
            units(),
            layout.width,
            bind(input),
            bind(upstream),
            bind(&output),
            bind(mean),
            terms.bind(),
            terms.pitch,
            layout.extents(&elementwise),
            layout.strides(0),
            layout.strides(1),
            output_strides,
            layout.form,
            layout.elem(),
        );
    }
    output
}
