//! Between a vector of `N` values and what it is stored as: itself, or `M` 64-bit words.
//! [`super::tuning::storage`] chooses.

use cubecl::prelude::*;

/// A word holds two f32 values.
#[cube]
pub fn unpack<S: Numeric, M: Size, N: Size>(stored: Vector<S, M>) -> Vector<f32, N> {
    let count = M::value();
    let width = N::value();
    let mut values = Vector::<f32, N>::new(0.0);
    #[unroll]
    for lane in 0..width {
        if comptime!(count == width) {
            values.insert(lane, f32::cast_from(stored.extract(lane)));
        } else {
            let word = u64::cast_from(stored.extract(comptime!(lane / 2)));
            let bits = u32::cast_from(word >> comptime!((lane % 2 * 32) as u64));
            values.insert(lane, f32::from_bits(bits));
        }
    }
    values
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
