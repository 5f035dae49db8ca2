//! A sum over any axes, in a fixed order. It reads each element once, where it lies.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::{DType, Shape};
use burn_cubecl::kernel::reduce::{KernelReduceStrategy, reduce_dims};
use burn_cubecl::kernel::{cast, untile};
use burn_cubecl::ops::reshape;
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::ElemType;
use cubecl::prelude::*;
use cubek::reduce::components::instructions::ReduceOperationConfig;

use crate::device::extension::launch::{UNITS, bind, blank, fits, grid, units};
use crate::device::extension::rows::{Teams, TeamsLaunch, across, pair, seat};

/// The most terms that one thread adds. A longer sum leaves partial ones for another launch.
const MOST_ROUNDS: usize = 512;
/// A team grows until each member has this few terms.
const FEWEST_ROUNDS: usize = 32;
/// Where neighbouring results lie side by side in memory, a larger team would break up their loads.
const LARGEST_TEAM_ACROSS: usize = 8;

#[derive(CubeType, CubeLaunch)]
pub struct Axis {
    len: u32,
    stride: u32,
}

/// Where the element with this index lies. The fastest axis comes first.
#[cube]
fn offset(index: u32, axes: &Sequence<Axis>) -> u32 {
    let mut rest = index;
    let mut offset = 0u32;
    #[unroll]
    for at in 0..axes.len() {
        let axis = axes.index(at);
        if comptime![at + 1 < axes.len()] {
            offset += rest % axis.len * axis.stride;
            rest /= axis.len;
        } else {
            offset += rest * axis.stride;
        }
    }
    offset
}

/// Each team adds one chunk of the `terms` of one of the `results`. With `is_last` there is one chunk, and `narrow` is written too.
#[cube(launch_unchecked)]
pub fn strided_sum<I: Float, O: Float>(
    input: &[I],
    wide: &mut [f32],
    narrow: &mut [O],
    teams: &Teams,
    kept: Sequence<Axis>,
    summed: Sequence<Axis>,
    results: u32,
    terms: u32,
    factor: f32,
    #[comptime] is_last: bool,
    #[define(I, O)] _elems: [ElemType; 2],
) {
    let seat = seat(teams);
    let base = offset(seat.row % results, &kept);
    let first = seat.row / results * teams.vectors;
    let end = terms.min(first + seat.end);
    let mut term = first + seat.member;
    let mut sum = 0.0f32;
    while term < end {
        sum += f32::cast_from(input[(base + offset(term, &summed)) as usize]);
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

/// The length and the stride of each of `axes`, with neighbours joined where they can be. There is at least one.
fn joined(tensor: &CubeTensor, axes: impl Iterator<Item = usize>) -> Vec<(usize, usize)> {
    let (shape, strides) = (tensor.meta.shape(), tensor.meta.strides());
    let mut all: Vec<(usize, usize)> = Vec::new();
    for axis in axes.filter(|axis| shape[*axis] > 1) {
        match all.last_mut() {
            Some((len, stride)) if *len * *stride == strides[axis] => *len *= shape[axis],
            _ => all.push((shape[axis], strides[axis])),
        }
    }
    all.extend(all.is_empty().then_some((1, 0)));
    all
}

pub fn described(axes: &[(usize, usize)]) -> SequenceArg<Axis> {
    let axis = |(len, stride): &(usize, usize)| AxisLaunch::new(*len as u32, *stride as u32);
    axes.iter().map(axis).collect()
}

/// The sum or the mean over `axes`, with the given shape, in f32 and in `dtype`.
pub fn sum(
    input: CubeTensor,
    axes: &[usize],
    is_mean: bool,
    shape: Shape,
    dtype: DType,
) -> [CubeTensor; 2] {
    let (input, results) = (untile(input), shape.num_elements());
    let elements = input.meta.num_elements();
    if elements > 0 && fits(&input.client.properties().hardware, input.meta.shape()) {
        let factor = if is_mean {
            results as f64 / elements as f64
        } else {
            1.0
        };
        return scaled_sum(input, axes, factor as f32, shape, dtype);
    }
    let (strategy, operation) = match is_mean {
        true => (KernelReduceStrategy::default(), ReduceOperationConfig::Mean),
        false => (KernelReduceStrategy::default(), ReduceOperationConfig::Sum),
    };
    let wide = reduce_dims(cast(input, DType::F32), None, axes, strategy, operation);
    let wide = reshape(wide.unwrap_or_else(|error| panic!("{error}")), shape);
    [wide.clone(), cast(wide, dtype)]
}

fn scaled_sum(
    input: CubeTensor,
    axes: &[usize],
    factor: f32,
    shape: Shape,
    dtype: DType,
) -> [CubeTensor; 2] {
    let rank = input.meta.num_dims();
    let kept = joined(&input, (0..rank).rev().filter(|it| !axes.contains(it)));
    let mut by_stride = axes.to_vec();
    by_stride.sort_by_key(|axis| input.meta.strides()[*axis]);
    let summed = joined(&input, by_stride.into_iter());

    let results = shape.num_elements();
    let terms = input.meta.num_elements() / results;
    let largest = match kept[0].1 < summed[0].1 && kept[0].0 >= LARGEST_TEAM_ACROSS {
        true => LARGEST_TEAM_ACROSS,
        false => UNITS as usize,
    };
    let team = terms
        .div_ceil(FEWEST_ROUNDS)
        .next_power_of_two()
        .min(largest);
    let chunks = terms.div_ceil(team * MOST_ROUNDS);
    let (rows, is_last) = (chunks * results, chunks == 1);
    let (wide, narrow) = match is_last {
        true => (
            blank(&input, shape.clone(), DType::F32),
            blank(&input, shape.clone(), dtype),
        ),
        false => (
            blank(&input, [chunks, results], DType::F32),
            blank(&input, [1], dtype),
        ),
    };
    // SAFETY: a thread reads within the input's shape, and each team writes one element of the results.
    unsafe {
        strided_sum::launch_unchecked(
            &input.client,
            grid(rows * team),
            units(),
            bind(&input),
            bind(&wide),
            bind(&narrow),
            TeamsLaunch::new(rows as u32, terms.div_ceil(chunks) as u32, team as u32),
            described(&kept),
            described(&summed),
            results as u32,
            terms as u32,
            if is_last { factor } else { 1.0 },
            is_last,
            [input.dtype, dtype].map(dtype_to_storage_type),
        );
    }
    match is_last {
        true => [wide, narrow],
        false => scaled_sum(wide, &[0], factor, shape, dtype),
    }
}
