//! A sum over any axes, of a tensor or of the product of two, in a fixed order. It reads each element once, where it lies.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::{DType, Shape};
use burn_cubecl::kernel::reduce::reduce_dims;
use burn_cubecl::kernel::{cast, untile};
use burn_cubecl::ops::numeric::mul;
use burn_cubecl::ops::reshape;
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::ElemType;
use cubecl::prelude::*;
use cubek::reduce::components::instructions::ReduceOperationConfig;

use burn_amp_core::extension::launch::{UNITS, bind, blank, fits, grid, units};
use burn_amp_core::extension::rows::{Teams, TeamsLaunch, across, pair, seat};

/// The most terms that one thread adds. A longer sum leaves partial ones for another launch.
const MOST_ROUNDS: usize = 512;
/// A team grows until each member has this few terms.
const FEWEST_ROUNDS: usize = 32;
/// Where neighbouring results lie side by side in memory, a larger team would break up their loads.
const LARGEST_TEAM_ACROSS: usize = 8;

/// Its strides are those of the two operands.
#[derive(CubeType, CubeLaunch)]
pub struct Axis {
    len: u32,
    first: u32,
    second: u32,
}

/// Where the element with this index lies in each operand. The fastest axis comes first.
#[cube]
fn offsets(index: u32, axes: &Sequence<Axis>) -> (u32, u32) {
    let mut rest = index;
    let mut first = 0u32;
    let mut second = 0u32;
    #[unroll]
    for at in 0..axes.len() {
        let axis = axes.index(at);
        let mut position = rest;
        if comptime![at + 1 < axes.len()] {
            position = rest % axis.len;
            rest /= axis.len;
        }
        first += position * axis.first;
        second += position * axis.second;
    }
    (first, second)
}

/// Each team adds one chunk of the `terms` of one of the `results`. With `is_last` there is one chunk, and `narrow` is written too.
#[cube(launch_unchecked)]
pub fn strided_sum<I: Float, J: Float, O: Float>(
    input: &[I],
    factors: &[J],
    wide: &mut [f32],
    narrow: &mut [O],
    teams: &Teams,
    kept: Sequence<Axis>,
    summed: Sequence<Axis>,
    results: u32,
    terms: u32,
    factor: f32,
    #[comptime] has_factors: bool,
    #[comptime] is_last: bool,
    #[define(I, J, O)] _elems: [ElemType; 3],
) {
    let seat = seat(teams);
    let (base, factors_base) = offsets(seat.row % results, &kept);
    let first = seat.row / results * teams.vectors;
    let end = terms.min(first + seat.end);
    let mut term = first + seat.member;
    let mut sum = 0.0f32;
    while term < end {
        let (at, factors_at) = offsets(term, &summed);
        let mut value = f32::cast_from(input[(base + at) as usize]);
        if comptime![has_factors] {
            value *= f32::cast_from(factors[(factors_base + factors_at) as usize]);
        }
        sum += value;
        term += teams.size;
    }
    let total = across(pair(sum, 0.0f32), teams.size, false).extract(0usize) * factor;
    if seat.leads {
        wide[seat.row as usize] = total;
        if comptime![is_last] {
            narrow[seat.row as usize] = O::cast_from(total);
        }
    }
}

/// An axis's length, and its stride in each operand.
type Extent = (usize, [usize; 2]);

/// Neighbours among `axes` are joined where they can be. There is at least one.
fn joined(operands: [&CubeTensor; 2], axes: impl Iterator<Item = usize>) -> Vec<Extent> {
    let shape = operands[0].meta.shape();
    let mut all: Vec<Extent> = Vec::new();
    for axis in axes.filter(|axis| shape[*axis] > 1) {
        let own = operands.map(|it| it.meta.strides()[axis]);
        match all.last_mut() {
            Some((len, strides)) if strides.map(|it| it * *len) == own => *len *= shape[axis],
            _ => all.push((shape[axis], own)),
        }
    }
    all.extend(all.is_empty().then_some((1, [0; 2])));
    all
}

pub fn described(axes: &[Extent]) -> SequenceArg<Axis> {
    let axis = |(len, [first, second]): &Extent| {
        AxisLaunch::new(*len as u32, *first as u32, *second as u32)
    };
    axes.iter().map(axis).collect()
}

/// The sum or the mean over `axes`, with the given shape, in f32 and in `dtype`. It is of one operand, or of the product of two that
/// have one shape.
pub fn sum(
    operands: Vec<CubeTensor>,
    axes: &[usize],
    is_mean: bool,
    shape: Shape,
    dtype: DType,
) -> [CubeTensor; 2] {
    let operands: Vec<_> = operands.into_iter().map(untile).collect();
    let (first, results) = (&operands[0], shape.num_elements());
    let elements = first.meta.num_elements();
    if elements > 0 && fits(&first.client.properties().hardware, first.meta.shape()) {
        let share = results as f64 / elements as f64;
        let factor = if is_mean { share } else { 1.0 };
        return scaled_sum(&operands, axes, factor as f32, shape, dtype);
    }
    let operation = match is_mean {
        true => ReduceOperationConfig::Mean,
        false => ReduceOperationConfig::Sum,
    };
    let wide = operands.into_iter().map(|it| cast(it, DType::F32));
    let terms = wide.reduce(mul).expect("a sum has an operand");
    let wide = reduce_dims(terms, None, axes, Default::default(), operation);
    let wide = reshape(burn_amp_core::or_panic(wide), shape);
    [wide.clone(), cast(wide, dtype)]
}

fn scaled_sum(
    operands: &[CubeTensor],
    axes: &[usize],
    factor: f32,
    shape: Shape,
    dtype: DType,
) -> [CubeTensor; 2] {
    let (input, factors) = (&operands[0], &operands[operands.len() - 1]);
    let rank = input.meta.num_dims();
    let kept = (0..rank).rev().filter(|axis| !axes.contains(axis));
    let kept = joined([input, factors], kept);
    let mut by_stride = axes.to_vec();
    by_stride.sort_by_key(|axis| input.meta.strides()[*axis]);
    let summed = joined([input, factors], by_stride.into_iter());

    let results = shape.num_elements();
    let terms = input.meta.num_elements() / results;
    let largest = match kept[0].1[0] < summed[0].1[0] && kept[0].0 >= LARGEST_TEAM_ACROSS {
        true => LARGEST_TEAM_ACROSS,
        false => UNITS as usize,
    };
    let team = largest.min(terms.div_ceil(FEWEST_ROUNDS).next_power_of_two());
    let chunks = terms.div_ceil(team * MOST_ROUNDS);
    let (rows, is_last) = (chunks * results, chunks == 1);
    let shapes = match is_last {
        true => [shape.clone(), shape.clone()],
        false => [[chunks, results].into(), [1].into()],
    };
    let [wide, narrow] = shapes;
    let (wide, narrow) = (blank(input, wide, DType::F32), blank(input, narrow, dtype));
    // SAFETY: a thread reads within the input's shape, and each team writes one element of the results.
    unsafe {
        strided_sum::launch_unchecked(
            &input.client,
            grid(rows * team),
            units(),
            bind(input),
            bind(factors),
            bind(&wide),
            bind(&narrow),
            TeamsLaunch::new(rows as u32, terms.div_ceil(chunks) as u32, team as u32),
            described(&kept),
            described(&summed),
            results as u32,
            terms as u32,
            if is_last { factor } else { 1.0 },
            operands.len() == 2,
            is_last,
            [input.dtype, factors.dtype, dtype].map(dtype_to_storage_type),
        );
    }
    match is_last {
        true => [wide, narrow],
        false => scaled_sum(&[wide], &[0], factor, shape, dtype),
    }
}
