//! The passes as CubeCL kernels: one launch forward, and three backward.
//!
//! A team reads its row again for each sum, which a GPU serves from its cache. So per element in half precision, the forward
//! pass moves 4 bytes, the input's gradient 6, and the parameters' gradients 4 and a little for their partial sums.

use burn::tensor::{DType, Shape};
use burn_amp_core::extension::launch::{
    bind, blank, grid, is_finite, nan_unless, thread_index, units,
};
use burn_amp_core::extension::rows::{
    self, Crew, Pair, Rows, Teams, across, pair, seat, sum_of_lanes, widened,
};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::{ElemType, HardwareProperties};
use cubecl::prelude::*;

use super::types::{RowBackward, RowForward};

/// The most times that a kernel goes over a row.
const ROUNDS: usize = 3;
/// About what the largest GPUs need in flight to reach their bandwidth.
const THREADS: usize = 1 << 17;
/// Rows in a partial sum. With fewer, the sums would be a good part of the bytes moved.
const FEWEST_ROWS: usize = 32;
const MOST_ROWS: usize = 4096;

/// What a row's mean is relative to.
#[cube]
fn origin<F: Float, N: Size>(
    input: &[Vector<F, N>],
    from: u32,
    #[comptime] centred: bool,
) -> Vector<f32, N> {
    let mut origin = 0.0f32;
    if centred {
        origin = f32::cast_from(input[from as usize].extract(0usize));
    }
    Vector::new(origin)
}

/// `share` is 1 over the length of a row.
#[cube(launch_unchecked)]
pub fn normalize_rows<F: Float, N: Size>(
    input: &[Vector<F, N>],
    gamma: &[Vector<f32, N>],
    beta: &[Vector<f32, N>],
    output: &mut [Vector<F, N>],
    statistics: &mut [Pair],
    teams: Teams,
    pitch: u32,
    share: f32,
    epsilon: f32,
    #[comptime] centred: bool,
    #[comptime] has_beta: bool,
    #[define(F)] _elem: ElemType,
) {
    let seat = seat(&teams);
    let from = seat.row * pitch;
    let origin = origin::<F, N>(input, from, centred);
    let mut mean = 0.0f32;
    if centred {
        let mut sum = 0.0f32;
        for at in range_stepped(seat.member, seat.end, teams.size) {
            sum += sum_of_lanes(widened::<F, N>(input, from + at) - origin);
        }
        mean = across(Pair::new(sum), teams.size, false).extract(0usize) * share;
    }

    let mut squares = 0.0f32;
    for at in range_stepped(seat.member, seat.end, teams.size) {
        let value = widened::<F, N>(input, from + at) - origin - Vector::new(mean);
        squares += sum_of_lanes(value * value);
    }
    let variance = across(Pair::new(squares), teams.size, false).extract(0usize) * share;
    // An infinite variance alone would give an output that looks healthy.
    let inv_std = nan_unless(is_finite(variance), (variance + epsilon).inverse_sqrt());
    if seat.leads {
        statistics[seat.row as usize] = pair(mean, inv_std);
    }

    for at in range_stepped(seat.member, seat.end, teams.size) {
        let value = widened::<F, N>(input, from + at) - origin - Vector::new(mean);
        let mut result = value * Vector::new(inv_std) * gamma[at as usize];
        if has_beta {
            result += beta[at as usize];
        }
        output[(seat.row * teams.vectors + at) as usize] = Vector::cast_from(result);
    }
}

#[cube(launch_unchecked)]
pub fn rows_grad<F: Float, N: Size>(
    input: &[Vector<F, N>],
    upstream: &[Vector<F, N>],
    gamma: &[Vector<f32, N>],
    statistics: &[Pair],
    output: &mut [Vector<F, N>],
    teams: Teams,
    pitch: u32,
    upstream_pitch: u32,
    share: f32,
    #[comptime] centred: bool,
    #[define(F)] _elem: ElemType,
) {
    let seat = seat(&teams);
    let (from, above) = (seat.row * pitch, seat.row * upstream_pitch);
    let origin = origin::<F, N>(input, from, centred);
    let both = statistics[seat.row as usize];
    let mean = Vector::<f32, N>::new(both.extract(0usize));
    let inv_std = Vector::<f32, N>::new(both.extract(1usize));

    let mut sums = Pair::new(0.0);
    for at in range_stepped(seat.member, seat.end, teams.size) {
        let normal = (widened::<F, N>(input, from + at) - origin - mean) * inv_std;
        let scaled = widened::<F, N>(upstream, above + at) * gamma[at as usize];
        sums += pair(sum_of_lanes(scaled * normal), sum_of_lanes(scaled));
    }
    let means = across(sums, teams.size, false) * Pair::new(share);

    for at in range_stepped(seat.member, seat.end, teams.size) {
        let normal = (widened::<F, N>(input, from + at) - origin - mean) * inv_std;
        let mut scaled = widened::<F, N>(upstream, above + at) * gamma[at as usize];
        if centred {
            scaled -= Vector::new(means.extract(1usize));
        }
        let grad = (scaled - normal * Vector::new(means.extract(0usize))) * inv_std;
        output[(seat.row * teams.vectors + at) as usize] = Vector::cast_from(grad);
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct Slices {
    pub count: u32,
    pub rows: u32,
    pub vectors: u32,
    pub pitch: u32,
    pub upstream_pitch: u32,
}

/// A thread has one vector of columns, and every `count`th row. It leaves the sums for γ and β of each
/// column, so that those of one column lie together.
#[cube(launch_unchecked)]
pub fn column_sums<F: Float, N: Size>(
    input: &[Vector<F, N>],
    upstream: &[Vector<F, N>],
    statistics: &[Pair],
    partials: &mut [Pair],
    slices: Slices,
    #[comptime] centred: bool,
    #[define(F)] _elem: ElemType,
) {
    let slice = thread_index() / slices.vectors;
    let at = thread_index() % slices.vectors;
    if slice < slices.count {
        let mut weighted = Vector::<f32, N>::new(0.0);
        let mut plain = Vector::<f32, N>::new(0.0);
        for row in range_stepped(slice, slices.rows, slices.count) {
            let (from, both) = (row * slices.pitch, statistics[row as usize]);
            let value = widened::<F, N>(input, from + at) - origin::<F, N>(input, from, centred);
            let normal =
                (value - Vector::new(both.extract(0usize))) * Vector::new(both.extract(1usize));
            let grad = widened::<F, N>(upstream, row * slices.upstream_pitch + at);
            weighted += grad * normal;
            plain += grad;
        }
        #[unroll]
        for lane in 0..N::value() {
            let column = at * N::value() as u32 + lane as u32;
            partials[(column * slices.count + slice) as usize] =
                pair(weighted.extract(lane), plain.extract(lane));
        }
    }
}

#[cube(launch_unchecked)]
pub fn column_totals(
    partials: &[Pair],
    gamma_grad: &mut [f32],
    beta_grad: &mut [f32],
    teams: Teams,
) {
    let seat = seat(&teams);
    let mut sums = Pair::new(0.0);
    for at in range_stepped(seat.member, seat.end, teams.size) {
        sums += partials[(seat.row * teams.vectors + at) as usize];
    }
    let totals = across(sums, teams.size, false);
    if seat.leads {
        gamma_grad[seat.row as usize] = totals.extract(0usize);
        beta_grad[seat.row as usize] = totals.extract(1usize);
    }
}

pub fn fits(hardware: &HardwareProperties, input: &Shape) -> bool {
    rows::fits(hardware, input, ROUNDS)
}

pub fn forward(
    op: RowForward,
    [input, gamma]: [CubeTensor; 2],
    beta: Option<CubeTensor>,
) -> [CubeTensor; 2] {
    let (gamma, beta) = (into_contiguous(gamma), beta.map(into_contiguous));
    let beta_or_gamma = beta.as_ref().unwrap_or(&gamma);
    let rows = Rows::of([input], &[&gamma, beta_or_gamma]);
    let (crew, output) = (rows.crew(ROUNDS), rows.output());
    let statistics = blank(&gamma, [2 * rows.count], DType::F32);
    // SAFETY: threads stay within the rows, and the layer has checked that the parameters are as long as one.
    unsafe {
        normalize_rows::launch_unchecked(
            rows.client(),
            crew.grid(),
            units(),
            rows.width,
            bind(&rows.operands[0]),
            bind(&gamma),
            bind(beta_or_gamma),
            bind(&output),
            bind(&statistics),
            crew.teams(),
            rows.pitches[0],
            1.0 / rows.len as f32,
            op.epsilon,
            op.centred,
            beta.is_some(),
            rows.elem(),
        );
    }
    [output, statistics]
}

pub fn backward(op: RowBackward, inputs: [CubeTensor; 4]) -> Vec<CubeTensor> {
    let [input, upstream, gamma, statistics] = inputs;
    let (gamma, statistics) = (into_contiguous(gamma), into_contiguous(statistics));
    let rows = Rows::of([input, upstream], &[&gamma]);
    let (crew, mut grads) = (rows.crew(ROUNDS), vec![rows.output()]);
    // SAFETY: as in the forward pass, which wrote the statistics of each row.
    unsafe {
        rows_grad::launch_unchecked(
            rows.client(),
            crew.grid(),
            units(),
            rows.width,
            bind(&rows.operands[0]),
            bind(&rows.operands[1]),
            bind(&gamma),
            bind(&statistics),
            bind(&grads[0]),
            crew.teams(),
            rows.pitches[0],
            rows.pitches[1],
            1.0 / rows.len as f32,
            op.centred,
            rows.elem(),
        );
    }
    if op.of_parameters {
        grads.extend(parameter_grads(op, &rows, &statistics));
    }
    grads
}

fn parameter_grads(op: RowBackward, rows: &Rows<2>, statistics: &CubeTensor) -> [CubeTensor; 2] {
    let each = (rows.count * rows.vectors() / THREADS).clamp(FEWEST_ROWS, MOST_ROWS);
    let slices = rows.count.div_ceil(each);
    let partials = blank(statistics, [2 * rows.len * slices], DType::F32);
    let grads = [(); 2].map(|()| blank(statistics, [rows.len], DType::F32));
    let crew = Crew::new(rows.client(), rows.len, slices, 1);
    let [count, all_rows, vectors] = [slices, rows.count, rows.vectors()].map(|it| it as u32);
    let [pitch, upstream_pitch] = rows.pitches;
    // SAFETY: `partials` has a pair for each column and slice.
    unsafe {
        column_sums::launch_unchecked(
            rows.client(),
            grid(slices * rows.vectors()),
            units(),
            rows.width,
            bind(&rows.operands[0]),
            bind(&rows.operands[1]),
            bind(statistics),
            bind(&partials),
            SlicesLaunch::new(count, all_rows, vectors, pitch, upstream_pitch),
            op.centred,
            rows.elem(),
        );
        column_totals::launch_unchecked(
            rows.client(),
            crew.grid(),
            units(),
            bind(&partials),
            bind(&grads[0]),
            bind(&grads[1]),
            crew.teams(),
        );
    }
    grads
}
