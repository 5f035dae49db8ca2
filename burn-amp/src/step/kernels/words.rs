//! Between a vector of `N` values and what it is stored as: itself, or `M` 64-bit words.
//! [`super::tuning::storage`] chooses.

use cubecl::prelude::*;

/// Words hold two f32 values, or four f16 values.
#[cube]
pub fn unpack<S: Numeric, M: Size, N: Size>(stored: Vector<S, M>) -> Vector<f32, N> {
    let count = M::value();
    let width = N::value();
    let per_word = comptime!(width / count);
    let mut values = Vector::<f32, N>::new(0.0);
    #[unroll]
    for lane in 0..width {
        let part = stored.extract(comptime!(lane / per_word));
        if comptime!(per_word == 1) {
            values.insert(lane, f32::cast_from(part));
        } else {
            let shift = comptime!((lane % per_word * 64 / per_word) as u64);
            let bits = u32::cast_from(u64::cast_from(part) >> shift);
            if comptime!(per_word == 2) {
                values.insert(lane, f32::from_bits(bits));
            } else {
                values.insert(lane, widen(bits));
            }
        }
    }
    values
}

/// The f16 in the low half of `bits`, exactly. WGSL cannot reinterpret a word as halves here.
#[cube]
fn widen(bits: u32) -> f32 {
    let magnitude = bits & 0x7fff;
    // Shifted into place, with the exponent's bias raised from 15 to 127.
    let mut wide = (magnitude << 13) + 0x3800_0000;
    wide = select(magnitude >= 0x7c00, wide | 0x7f80_0000, wide);
    // A subnormal is a count of 2^-24.
    let tiny = f32::cast_from(magnitude) / 16_777_216.0;
    wide = select(magnitude < 0x400, tiny.to_bits(), wide);
    f32::from_bits(wide | ((bits & 0x8000) << 16))
}

/// For f32 values only.
#[cube]
pub fn pack<S: Numeric, M: Size, N: Size>(values: Vector<f32, N>) -> Vector<S, M> {
    let count = M::value();
    let width = N::value();
    let mut stored = Vector::<S, M>::new(S::from_int(0));
    #[unroll]
    for at in 0..count {
        if comptime!(count == width) {
            stored.insert(at, S::cast_from(values.extract(at)));
        } else {
            let low = u64::cast_from(values.extract(comptime!(2 * at)).to_bits());
            let high = u64::cast_from(values.extract(comptime!(2 * at + 1)).to_bits());
            stored.insert(at, S::cast_from(low | (high << 32)));
        }
    }
    stored
}
