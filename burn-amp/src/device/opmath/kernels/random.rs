//! Random numbers whose seed is in a buffer. Burn's kernels take theirs as an argument, which a graph would repeat.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::Distribution;
use burn_amp_core::extension::launch::{bind, grid, thread_index, units};
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::ElemType;
use cubecl::prelude::*;

use crate::device::random::{FIRST_FACTOR, SECOND_FACTOR};

pub const KEY_WORDS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Law {
    Uniform,
    Bernoulli,
    Normal,
}

#[cube]
pub fn scramble(word: u32) -> u32 {
    let word = (word ^ (word >> 16)) * FIRST_FACTOR;
    let word = (word ^ (word >> 13)) * SECOND_FACTOR;
    word ^ (word >> 16)
}

/// From 0 up to 1, which it never is.
#[cube]
fn fraction(word: u32) -> f32 {
    f32::cast_from(word >> 8) / 16_777_216.0f32
}

/// A thread has one of `count` vectors. `number` tells the tensors of one key apart.
#[cube(launch_unchecked)]
pub fn draw<E: Numeric, N: Size>(
    key: &[u32],
    output: &mut [Vector<E, N>],
    count: u32,
    number: u32,
    offset: f32,
    width: f32,
    #[comptime] law: Law,
    #[define(E)] _elem: ElemType,
) {
    let at = thread_index();
    if at < count {
        let first = scramble(scramble(key[0] ^ scramble(number)) ^ key[1]);
        let second = scramble(scramble(key[2] ^ first) ^ key[3]);
        let mut values = Vector::<f32, N>::new(0.0);
        #[unroll]
        for lane in 0..N::value() {
            let mixed = scramble((at * N::value() as u32 + lane as u32) ^ first);
            let mut value = fraction(scramble(mixed ^ second));
            if comptime!(law == Law::Bernoulli) {
                value = select(value < width, 1.0f32, 0.0f32);
            } else {
                if comptime!(law == Law::Normal) {
                    let angle =
                        fraction(scramble(scramble(mixed) + second)) * core::f32::consts::TAU;
                    value = (-2.0f32 * (1.0f32 - value).ln()).abs().sqrt() * angle.cos();
                }
                value = offset + value * width;
            }
            values.insert(lane, value);
        }
        output[at as usize] = Vector::cast_from(values);
    }
}

/// Fills `output`, which has no gaps.
pub fn fill(output: &CubeTensor, distribution: Distribution, key: &CubeTensor, number: u32) {
    let (law, offset, width) = match distribution {
        Distribution::Default if output.dtype.is_float() => (Law::Uniform, 0.0, 1.0),
        Distribution::Default => (Law::Uniform, 0.0, 255.0),
        Distribution::Uniform(low, high) => (Law::Uniform, low, high - low),
        Distribution::Bernoulli(share) => (Law::Bernoulli, 0.0, share),
        Distribution::Normal(mean, deviation) => (Law::Normal, mean, deviation),
    };
    let len = output.meta.num_elements();
    let lanes = if len.is_multiple_of(4) { 4 } else { 1 };
    if len == 0 {
        return;
    }
    // SAFETY: threads stay within the output, and the key has its words.
    unsafe {
        draw::launch_unchecked(
            &output.client,
            grid(len / lanes),
            units(),
            lanes,
            bind(key),
            bind(output),
            (len / lanes) as u32,
            number,
            offset as f32,
            width as f32,
            law,
            dtype_to_storage_type(output.dtype),
        );
    }
}
