//! The summary of a set of unscaled gradient values, and its sum over a cube in a fixed order.

use cubecl::prelude::*;

use crate::scale::rule::{INFINITY_BITS, MAGNITUDE_MASK};

#[derive(CubeType, CubeTypeMut)]
pub struct Summary {
    pub squares: f32,
    /// The squares of the values times [`SHRINK`], for when `squares` overflows.
    pub shrunk: f32,
    /// The largest bit pattern, sign cleared.
    pub peak: u32,
}

/// A stored [`Summary`], then the index of the tensor that it describes.
pub type Partial = Vector<u32, Const<4>>;

#[cube]
pub fn nothing() -> Summary {
    Summary {
        squares: 0.0,
        shrunk: 0.0,
        peak: 0,
    }
}

#[cube]
pub fn pack(summary: &Summary, index: u32) -> Partial {
    let mut partial = Partial::new(index);
    partial.insert(0usize, summary.squares.to_bits());
    partial.insert(1usize, summary.shrunk.to_bits());
    partial.insert(2usize, summary.peak);
    partial
}

#[cube]
pub fn absorb(summary: &mut Summary, partial: Partial) {
    summary.squares += f32::from_bits(partial.extract(0usize));
    summary.shrunk += f32::from_bits(partial.extract(1usize));
    summary.peak = summary.peak.max(partial.extract(2usize));
}

#[cube]
pub fn norm(summary: &Summary, shrink: f32) -> f32 {
    let mut norm = summary.squares.sqrt();
    if summary.squares.to_bits() & MAGNITUDE_MASK >= INFINITY_BITS {
        norm = summary.shrunk.sqrt() / shrink;
    }
    f32::from_bits((norm.to_bits() & MAGNITUDE_MASK).min(INFINITY_BITS - 1))
}

/// The sum of every thread's summary. All threads must call it; only thread 0 gets the result. In each
/// round the upper half of those left hands over to the lower, so `units` is a power of two.
#[cube]
pub fn over_cube(own: &Summary, #[comptime] units: u32) -> Summary {
    let unit = UNIT_POS_X as usize;
    let mut shared = Shared::<[Partial]>::new_slice(units as usize);
    let mut total = nothing();
    absorb(&mut total, pack(own, 0));
    #[unroll]
    for round in 0..comptime!(units.ilog2()) {
        let kept = comptime!(units as usize >> (round + 1));
        if unit >= kept && unit < 2 * kept {
            shared[unit] = pack(&total, 0);
        }
        sync_cube();
        if unit < kept {
            absorb(&mut total, shared[unit + kept]);
        }
    }
    total
}
