//! A large intermediate tensor, a few slices at a time.

use std::ops::Range;

use burn::tensor::{Device, Int, Shape, Tensor};

/// A chunk may always have this many elements, since a smaller one would only cost launches.
const SMALL: usize = 1 << 18;
/// Tensor cores and aligned views like whole tiles.
const TILE: usize = 32;
/// Mesa ends a thread's loops after 65,535 rounds.
const MOST_SLICES: usize = 1 << 15;

/// Cuts `count` slices of `size` elements into chunks of about `budget` elements. The first is the longest.
pub fn chunks(count: usize, size: usize, budget: usize) -> Vec<Range<usize>> {
    let slices = (budget.max(SMALL) / size.max(1) / TILE * TILE).clamp(TILE, MOST_SLICES);
    let starts = (0..count).step_by(slices);
    starts
        .map(|start| start..count.min(start + slices))
        .collect()
}

/// `arange(0..len)`. Under Fusion that takes time with the square of its length, so this adds two short ones.
pub fn positions(len: usize, device: &Device) -> Tensor<1, Int> {
    let side = len.isqrt() + 1;
    let low = Tensor::<1, Int>::arange(0..side as i64, device);
    let high = low.clone().unsqueeze_dim::<2>(1) * side as i32;
    let all: Tensor<1, Int> = (high + low.unsqueeze()).reshape(Shape::new([side * side]));
    all.narrow(0, 0, len)
}
