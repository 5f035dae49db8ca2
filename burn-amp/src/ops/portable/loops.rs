//! The arithmetic on one chunk of a tensor. Each loop is compiled for every set of vector instructions that
//! matters, and gives the same bits with all of them.

use std::ops::Range;

use burn::tensor::DType;
use multiversion::multiversion;

use super::array::{Array, narrow};
use crate::ops::types::largest_weight;
use crate::optim::average::blend::{Shares, blend};
use crate::optim::formula::{Element, Formula, Rates};
use crate::scale::rule::MAGNITUDE_MASK;

/// Elements in one piece of work for a thread.
pub const CHUNK: usize = 1 << 15;
/// Elements that are converted at a time. So few let the processor overlap one block's arithmetic with the next one's loads.
const BLOCK: usize = 128;
const LANES: usize = 16;

/// `range` in pieces of `size`.
pub fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    let piece = move |start| start..end.min(start + size);
    range.step_by(size).map(piece)
}

#[inline(always)]
fn magnitude(value: f32) -> u32 {
    value.to_bits() & MAGNITUDE_MASK
}

/// The sum of the unscaled values' squares, and their largest bit pattern.
#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
pub fn scan(grad: &Array, range: Range<usize>, (first, second): (f32, f32)) -> (f64, u32) {
    let (mut block, mut squares, mut peaks) = ([0.0; BLOCK], [0f64; LANES], [0; LANES]);
    for range in pieces(range, BLOCK) {
        let len = grad.widen(range, &mut block).len();
        let padded = &mut block[..len.next_multiple_of(LANES)];
        padded[len..].fill(0.0);
        for values in padded.as_chunks::<LANES>().0 {
            for lane in 0..LANES {
                let value = values[lane] * first * second;
                squares[lane] += f64::from(value) * f64::from(value);
                peaks[lane] = magnitude(value).max(peaks[lane]);
            }
        }
    }
    (squares.iter().sum(), peaks.into_iter().fold(0, u32::max))
}

/// Adds the unscaled values in `range` to `sums`, or without `add` overwrites those.
#[multiversion(targets("x86_64+avx2"))]
pub fn unscale(
    grad: &Array,
    range: Range<usize>,
    (first, second): (f32, f32),
    sums: &mut [f32],
    add: bool,
) {
    let mut block = [0.0; BLOCK];
    for (range, sums) in pieces(range, BLOCK).zip(sums.chunks_mut(BLOCK)) {
        for (sum, value) in sums.iter_mut().zip(grad.widen(range, &mut block)) {
            let value = *value * first * second;
            *sum = if add { value + *sum } else { value };
        }
    }
}

/// The weighted sum of the `range` of each of the `slices`, in their type.
#[multiversion(targets("x86_64+avx2"))]
pub fn mean(slices: &Array, weights: &[f32], range: Range<usize>, output: &mut [u8]) {
    let (mut block, len) = ([0.0; BLOCK], slices.len() / weights.len());
    for (range, output) in pieces(range, BLOCK).zip(output.chunks_mut(BLOCK * slices.dtype.size()))
    {
        let sums = &mut [0.0; BLOCK][..range.len()];
        for (slice, weight) in weights.iter().enumerate() {
            let from = slice * len;
            let values = slices.widen(from + range.start..from + range.end, &mut block);
            for (sum, value) in sums.iter_mut().zip(values) {
                *sum += *value * weight;
            }
        }
        narrow(sums, slices.dtype, output);
    }
}

/// A stretch of one parameter, and all that an update reads and writes for it.
pub struct Chunk<'a> {
    pub grad: &'a Array,
    pub range: Range<usize>,
    pub weights: &'a mut [f32],
    /// The last is the average.
    pub moments: [&'a mut [f32]; 4],
    /// The type of the working copy, and its bytes if those are wanted.
    pub half: Option<(DType, &'a mut [u8])>,
}

/// Replaces each weight with what `propose` makes of it, the gradient and the first `N` moments. Returns whether
/// a weight would have left its range, and so stays as it was.
#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
pub fn replace<const N: usize, P: Fn(&mut Element)>(
    chunk: Chunk,
    shares: Shares,
    propose: P,
) -> bool {
    let (grad, range, weights, mut half) = (chunk.grad, chunk.range, chunk.weights, chunk.half);
    let [first, second, third, averages] = chunk.moments;
    let largest = largest_weight(half.as_ref().map(|(dtype, _)| *dtype));
    let (mut block, mut strayed) = ([0.0; BLOCK], false);
    for own in pieces(0..range.len(), BLOCK) {
        let grads = grad.widen(range.start + own.start..range.start + own.end, &mut block);
        let (len, weights) = (grads.len(), &mut weights[own.start..][..grads.len()]);
        let end = own.start + len;
        let kept = |moment: usize| if moment < N { own.start..end } else { 0..0 };
        let first = &mut first[kept(0)];
        let second = &mut second[kept(1)];
        let third = &mut third[kept(2)];
        let averages = averages.get_mut(own.clone()).unwrap_or_default();
        let mut peak = 0;
        for at in 0..len {
            let mut it = Element {
                weight: weights[at],
                grad: grads[at],
                moment_1: if N > 0 { first[at] } else { 0.0 },
                moment_2: if N > 1 { second[at] } else { 0.0 },
                moment_3: if N > 2 { third[at] } else { 0.0 },
            };
            propose(&mut it);
            // A choice here would become a masked store, which some processors take ten times as long for.
            (grads[at], peak) = (it.weight, peak.max(magnitude(it.weight)));
            if N > 0 {
                first[at] = it.moment_1;
            }
            if N > 1 {
                second[at] = it.moment_2;
            }
            if N > 2 {
                third[at] = it.moment_3;
            }
        }
        let proposed = grads;
        if peak > largest {
            for (new, old) in proposed.iter_mut().zip(&*weights) {
                if magnitude(*new) > largest.max(magnitude(*old)) {
                    (*new, strayed) = (*old, true);
                }
            }
        }
        for ((average, old), new) in averages.iter_mut().zip(&*weights).zip(&*proposed) {
            *average = blend(*average, *old, *new, &shares);
        }
        weights.copy_from_slice(proposed);
        if let Some((dtype, bytes)) = half.as_mut().filter(|it| !it.1.is_empty()) {
            narrow(weights, *dtype, &mut bytes[2 * own.start..2 * own.end]);
        }
    }
    strayed
}

/// One parameter's numbers for one step.
#[derive(Clone, Copy)]
pub struct Row {
    /// The gradient is multiplied by these two in turn, and then clamped.
    pub factors: [f32; 2],
    pub limit: f32,
    pub shares: Shares,
    pub rates: Rates,
}

pub fn update<F: Formula>(formula: F, moments: usize, row: Row, chunk: Chunk) -> bool {
    let propose = move |it: &mut Element| {
        let unscaled = it.grad * row.factors[0] * row.factors[1];
        // It is finite, so these need not handle NaN as `max` and `min` do.
        let raised = if unscaled > -row.limit {
            unscaled
        } else {
            -row.limit
        };
        it.grad = if raised < row.limit {
            raised
        } else {
            row.limit
        };
        F::update(&formula, &row.rates, it);
    };
    match moments {
        0 => replace::<0, _>(chunk, row.shares, propose),
        1 => replace::<1, _>(chunk, row.shares, propose),
        2 => replace::<2, _>(chunk, row.shares, propose),
        _ => replace::<3, _>(chunk, row.shares, propose),
    }
}
