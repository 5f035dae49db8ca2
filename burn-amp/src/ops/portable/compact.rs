//! The update on [compact](crate::params::compact) state: each block is restored, updated as any other, and stored again.

use std::ops::Range;

use burn::tensor::DType;
use bytemuck::cast_slice_mut;
use multiversion::multiversion;

use super::array::Array;
use super::loops::{self, CHUNK, Row, pieces};
use crate::optim::formula::Formula;
use crate::params::compact::{GROUP, decode, dither, encode_group, join, scale_words, split};

/// Elements that are restored at a time. They stay in the nearest cache.
const BLOCK: usize = 1024;

/// A stretch of one parameter. What is not kept is empty.
pub struct Chunk<'a> {
    grad: &'a Array,
    range: Range<usize>,
    dtype: DType,
    weights: &'a mut [u8],
    corrections: &'a mut [u16],
    codes: &'a mut [[u8; GROUP]],
    scales: &'a mut [u16],
    averages: &'a mut [f32],
}

/// Cuts a parameter into chunks. The planes hold words, whatever their type says.
pub fn chunks<'a>(
    (grad, weight): (&'a Array, &'a mut Array),
    corrections: &'a mut [f32],
    [codes, scales, _, averages]: [&'a mut [f32]; 4],
    moments: usize,
) -> impl Iterator<Item = Chunk<'a>> {
    let (dtype, groups) = (weight.dtype, CHUNK / GROUP);
    let weights = weight.bytes_mut().chunks_mut(CHUNK * dtype.size());
    let mut corrections = cast_slice_mut(corrections).chunks_mut(CHUNK);
    let mut codes = cast_slice_mut(codes).chunks_mut(groups * moments.max(1));
    let mut scales = cast_slice_mut(scales).chunks_mut(groups * 2 * scale_words(moments.max(1)));
    let mut averages = averages.chunks_mut(CHUNK);
    let pieces = pieces(0..grad.len(), CHUNK).zip(weights);
    pieces.map(move |(range, weights)| Chunk {
        grad,
        range,
        dtype,
        weights,
        corrections: corrections.next().unwrap_or_default(),
        codes: codes.next().unwrap_or_default(),
        scales: scales.next().unwrap_or_default(),
        averages: averages.next().unwrap_or_default(),
    })
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
fn restore_masters<const IS_F16: bool>(halves: &[u16], corrections: &[u16], masters: &mut [f32]) {
    for ((master, half), correction) in masters.iter_mut().zip(halves).zip(corrections) {
        *master = join((*half).into(), (*correction).into(), IS_F16);
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
fn store_masters<const IS_F16: bool>(masters: &[f32], halves: &mut [u16], corrections: &mut [u16]) {
    for ((master, half), correction) in masters.iter().zip(halves).zip(corrections) {
        let both = split(*master, IS_F16);
        (*half, *correction) = (both as u16, (both >> 16) as u16);
    }
}

/// Moment number `M` of `count`.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
fn restore_moment<const M: usize>(
    count: usize,
    codes: &[[u8; GROUP]],
    scales: &[u16],
    values: &mut [f32],
) {
    for (group, values) in values.as_chunks_mut::<GROUP>().0.iter_mut().enumerate() {
        let codes = codes[group * count + M];
        let scale = scales[2 * scale_words(count) * group + M];
        for lane in 0..GROUP {
            values[lane] = decode(codes[lane].into(), scale.into(), M as u32);
        }
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
fn store_moment<const M: usize>(
    count: usize,
    values: &[f32],
    [step, first]: [u32; 2],
    codes: &mut [[u8; GROUP]],
    scales: &mut [u16],
) {
    for (group, values) in values.as_chunks::<GROUP>().0.iter().enumerate() {
        let (dither, mut new) = (dither(step, first + group as u32, M as u32), [0; GROUP]);
        scales[2 * scale_words(count) * group + M] =
            encode_group(values, M as u32, dither, &mut new);
        codes[group * count + M] = new;
    }
}

/// Returns whether a weight would have left its range. `step` counts the parameter's updates.
pub fn update<F: Formula>(formula: F, count: usize, (row, step): (Row, u32), chunk: Chunk) -> bool {
    let (grad, range, dtype) = (chunk.grad, chunk.range, chunk.dtype);
    let (mut masters, mut moments, mut strayed) = ([0.0; BLOCK], [[0.0; BLOCK]; 3], false);
    let join_all =
        [restore_masters::<false>, restore_masters::<true>][usize::from(dtype == DType::F16)];
    let split_all =
        [store_masters::<false>, store_masters::<true>][usize::from(dtype == DType::F16)];
    for own in pieces(0..range.len(), BLOCK) {
        let len = own.len();
        let padded = own.len().next_multiple_of(GROUP);
        let group = own.start / GROUP;
        let stored = &mut chunk.weights[own.start * dtype.size()..own.end * dtype.size()];
        let codes = &mut chunk.codes[group * count..];
        let scales = &mut chunk.scales[2 * scale_words(count) * group..];
        let restorers = [
            restore_moment::<0>,
            restore_moment::<1>,
            restore_moment::<2>,
        ];
        for (restore, values) in restorers.iter().zip(&mut moments[..count]) {
            restore(count, codes, scales, &mut values[..padded]);
            values[len..padded].fill(0.0);
        }

        let [first, second, third] = &mut moments;
        let averages = chunk.averages.get_mut(own.clone()).unwrap_or_default();
        let mut apply = |weights: &mut [f32]| {
            let block = loops::Chunk {
                grad,
                range: range.start + own.start..range.start + own.end,
                weights,
                moments: [first, second, third, averages],
                half: (dtype != DType::F32).then_some((dtype, &mut [])),
            };
            strayed |= loops::update(formula, count, row, block);
        };
        if dtype == DType::F32 {
            apply(cast_slice_mut(stored));
        } else {
            let halves = cast_slice_mut(stored);
            let corrections = &mut chunk.corrections[own.clone()];
            join_all(halves, corrections, &mut masters[..len]);
            apply(&mut masters[..len]);
            split_all(&masters[..len], halves, corrections);
        }

        let place = [step, ((range.start + own.start) / GROUP) as u32];
        let storers = [store_moment::<0>, store_moment::<1>, store_moment::<2>];
        for (store, values) in storers.iter().zip(&moments[..count]) {
            store(count, &values[..padded], place, codes, scales);
        }
    }
    strayed
}
