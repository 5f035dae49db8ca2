//! Masters and moments in few bits. The functions for one value are ordinary Rust, and `#[cube]` also compiles them
//! into the kernels. They use integers, so that every device stores the same bits.
//!
//! A master is its half weight and a 16-bit *correction*: how many of f32's steps lie between the two.
//!
//! A moment is an 8-bit *code*: how far its bit pattern lies below the largest of a group of [`GROUP`] neighbours. A
//! float's bit pattern is nearly its logarithm, so small values keep their relative precision. The group's 16-bit
//! *scale* has that largest pattern, and the finest step that still reaches the smallest.
//!
//! Storing what was restored changes no value. So a record holds plain f32, and a run goes on from it bit for bit.

#[cfg(feature = "kernels")]
use cubecl::prelude::*;

use super::Source;
use crate::error;

/// Values that share a scale.
pub const GROUP: usize = 16;

const SIGN: u32 = 1 << 31;
const MAGNITUDE: u32 = SIGN - 1;
/// The correction of a master that equals its half weight.
const EXACT: u32 = 0x8000;
/// f16's smallest normal number, as f32 has it.
const F16_NORMAL_BITS: u32 = 113 << 23;
const F16_NORMAL: f32 = f32::from_bits(F16_NORMAL_BITS);
/// From f16's exponents to f32's.
const F16_REBIAS: u32 = 112 << 23;

/// The steps between codes go from 2^16 patterns to 2^21, which is 128 to 4 codes for each power of two. The coarsest reach
/// a neighbour whose gradients are 2^31 times smaller.
const FINEST: u32 = 16;
/// A scale has the largest pattern without so many of its lowest bits.
const DROPPED: u32 = 20;
/// The largest finite pattern that a scale can name.
const LARGEST_MOMENT: u32 = 0x7f60_0000;

#[cfg(not(feature = "kernels"))]
fn select<T>(condition: bool, then: T, otherwise: T) -> T {
    if condition { then } else { otherwise }
}

/// The weight's size with the half type's exponents and f32's fraction. Where f16 is subnormal, it counts in 2^-37.
#[cfg_attr(feature = "kernels", cube)]
#[inline(always)]
fn extended(weight: f32, is_f16: bool) -> u32 {
    let bits = weight.to_bits() & MAGNITUDE;
    let subnormal = (f32::from_bits(bits) + F16_NORMAL).to_bits() - F16_NORMAL_BITS;
    let normal = bits.max(F16_REBIAS) - F16_REBIAS;
    let in_f16 = select(bits < F16_NORMAL_BITS, subnormal, normal);
    select(is_f16, in_f16, bits)
}

/// In bf16, a master just halfway to the next weight loses its last bit.
#[cfg_attr(feature = "kernels", cube)]
#[inline(always)]
fn correction(master: u32, half: u32) -> u32 {
    ((master + EXACT).max(half) - half).min(0xffffu32)
}

/// The bits of the nearest half weight, and above them its correction.
#[cfg_attr(feature = "kernels", cube)]
#[inline(always)]
pub fn split(master: f32, is_f16: bool) -> u32 {
    let (size, extra) = (extended(master, is_f16), select(is_f16, 13u32, 16u32));
    let half = (size + (1u32 << (extra - 1)) - 1 + ((size >> extra) & 1)) >> extra;
    (half & 0x7fff) | ((master.to_bits() & SIGN) >> 16) | (correction(size, half << extra) << 16)
}

/// The master, from the lowest 16 bits of each.
#[cfg_attr(feature = "kernels", cube)]
#[inline(always)]
pub fn join(half: u32, correction: u32, is_f16: bool) -> f32 {
    let rounded = (half & 0x7fff) << select(is_f16, 13u32, 16u32);
    let size = (rounded + (correction & 0xffff)).max(EXACT) - EXACT;
    let subnormal = (f32::from_bits(size + F16_NORMAL_BITS) - F16_NORMAL).to_bits();
    let is_subnormal = size < F16_NORMAL_BITS - F16_REBIAS;
    let narrow = select(is_subnormal, subnormal, size + F16_REBIAS);
    f32::from_bits(select(is_f16, narrow, size) | ((half & 0x8000) << 16))
}

/// What [`scale_of`] and [`encode`] take a moment's size to be.
#[cfg_attr(feature = "kernels", cube)]
#[inline(always)]
pub fn size_of_moment(value: f32) -> u32 {
    (value.to_bits() & MAGNITUDE).min(LARGEST_MOMENT)
}

/// The size for a group's minimum, in which zeros do not count.
#[cfg_attr(feature = "kernels", cube)]
#[inline(always)]
pub fn unless_zero(size: u32) -> u32 {
    select(size == 0, LARGEST_MOMENT, size)
}

/// The highest code. Only the first moment needs a bit for its sign.
#[cfg_attr(feature = "kernels", cube)]
#[inline(always)]
fn highest(moment: u32) -> u32 {
    select(moment == 0, 127u32, 255u32)
}

/// The scale of a group with these extreme sizes. `moment` counts from 0.
#[cfg_attr(feature = "kernels", cube)]
#[inline(always)]
pub fn scale_of(least: u32, most: u32, moment: u32) -> u32 {
    let top = (most + (1u32 << DROPPED) - 1) >> DROPPED;
    let span = (top << DROPPED) - least.min(most);
    let reach = (highest(moment) - 1) << FINEST;
    let coarsest = select(span > 16 * reach, 1u32, 0u32);
    let coarser = select(span > reach, 1u32, 0u32)
        + select(span > 2 * reach, 1u32, 0u32)
        + select(span > 4 * reach, 1u32, 0u32)
        + select(span > 8 * reach, 1u32, 0u32)
        + coarsest;
    // The top is a whole number of steps, so that a code keeps its value when the top moves.
    (top + (top & coarsest)) | (coarser << 11)
}

/// A number below 2^16 that decides which way a value rounds. Rounding to the nearest would freeze a moment that
/// moves by a thousandth per step. From step to step it turns by the golden ratio, which spreads it evenly.
#[cfg_attr(feature = "kernels", cube)]
#[inline(always)]
pub fn dither(step: u32, group: u32, moment: u32) -> u32 {
    (((step & 0xffff) * 40_503) & 0xffff) + (((group & 0xffff) * 48_013) & 0xffff) + moment * 21_845
}

/// Out of the coarsest codes' reach, a first moment becomes zero, and the others rise to the lowest code. An optimizer
/// divides by those, so both errors shorten its step. `dither` is that of the group, and `lane` the place in it.
#[cfg_attr(feature = "kernels", cube)]
#[inline(always)]
pub fn encode(value: f32, scale: u32, moment: u32, dither: u32, lane: u32) -> u32 {
    let (size, coarser) = (size_of_moment(value), (scale >> 11) & 7);
    let noise = ((dither + lane * 27_145) & 0xffff) << coarser;
    let below = (((scale & 0x7ff) << DROPPED) - size + noise) >> (FINEST + coarser);
    let code = highest(moment) - below.min(select(moment == 0, 127u32, 254u32));
    select(size == 0, 0u32, code) | select(moment == 0, (value.to_bits() & SIGN) >> 24, 0u32)
}

/// From the lowest 8 bits of `code`, and the lowest 16 of `scale`.
#[cfg_attr(feature = "kernels", cube)]
#[inline(always)]
pub fn decode(code: u32, scale: u32, moment: u32) -> f32 {
    let (level, top) = (code & highest(moment), (scale & 0x7ff) << DROPPED);
    let below = (highest(moment) - level) << (FINEST + ((scale >> 11) & 7));
    let sign = select(moment == 0, (code & 0x80) << 24, 0u32);
    f32::from_bits(select(level == 0, 0u32, top - below.min(top)) | sign)
}

/// The corrections of `masters`, whose working copy has the values `halves`.
pub fn corrections(masters: &[f32], halves: &[f32], is_f16: bool) -> Vec<u32> {
    let mut words = vec![0; masters.len().div_ceil(2)];
    let stored: &mut [u16] = bytemuck::cast_slice_mut(&mut words);
    for ((stored, master), half) in stored.iter_mut().zip(masters).zip(halves) {
        *stored = correction(extended(*master, is_f16), extended(*half, is_f16)) as u16;
    }
    words
}

/// The words that hold a group's scales.
pub const fn scale_words(moments: usize) -> usize {
    moments.div_ceil(2)
}

/// Stores one moment of one group, and returns its scale.
#[inline(always)]
pub fn encode_group(
    values: &[f32; GROUP],
    moment: u32,
    dither: u32,
    codes: &mut [u8; GROUP],
) -> u16 {
    let (mut least, mut most) = (u32::MAX, 0);
    for value in values {
        let size = size_of_moment(*value);
        (least, most) = (least.min(unless_zero(size)), most.max(size));
    }
    let scale = scale_of(least, most, moment);
    for lane in 0..GROUP {
        codes[lane] = encode(values[lane], scale, moment, dither, lane as u32) as u8;
    }
    scale as u16
}

/// The codes and the scales of a parameter of `len` values. Each group has the codes of all its `moments` in turn.
pub fn encode_moments(moments: &[Source], len: usize) -> error::Result<[Vec<u32>; 2]> {
    let (count, groups) = (moments.len(), len.div_ceil(GROUP));
    let mut codes = vec![0; groups * count * GROUP / 4];
    let mut scales = vec![0; groups * scale_words(count)];
    let all_codes: &mut [[u8; GROUP]] = bytemuck::cast_slice_mut(&mut codes);
    let all_scales: &mut [u16] = bytemuck::cast_slice_mut(&mut scales);
    for (moment, source) in moments.iter().enumerate() {
        for (group, values) in source.read()?.chunks(GROUP).enumerate() {
            let mut padded = [0.0; GROUP];
            padded[..values.len()].copy_from_slice(values);
            let dither = dither(0, group as u32, moment as u32);
            let codes = &mut all_codes[group * count + moment];
            all_scales[2 * scale_words(count) * group + moment] =
                encode_group(&padded, moment as u32, dither, codes);
        }
    }
    Ok([codes, scales])
}

/// The `len` values of one moment.
pub fn decode_moment(codes: &[u32], scales: &[u32], moment: usize, len: usize) -> Vec<f32> {
    let (codes, scales): (&[u8], &[u16]) =
        (bytemuck::cast_slice(codes), bytemuck::cast_slice(scales));
    let count = codes.len() / len.next_multiple_of(GROUP);
    let value = |at: usize| {
        let (group, lane) = (at / GROUP, at % GROUP);
        let scale = scales[2 * scale_words(count) * group + moment];
        let code = codes[(group * count + moment) * GROUP + lane];
        decode(code.into(), scale.into(), moment as u32)
    };
    (0..len).map(value).collect()
}
