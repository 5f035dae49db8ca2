//! The mask as a CubeCL kernel, which reads and writes each element once.

use burn_amp_core::extension::launch::{bind, grid, thread_index, units};
use burn_amp_core::extension::rows::{Rows, widened};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::ElemType;
use cubecl::prelude::*;

use super::types::Mask;
use crate::device::opmath::scramble;

/// A thread has one of `count` vectors.
#[cube(launch_unchecked)]
pub fn dropout<F: Float, N: Size>(
    input: &[Vector<F, N>],
    seed: &[u32],
    output: &mut [Vector<F, N>],
    count: u32,
    vectors: u32,
    pitch: u32,
    threshold: u32,
    gain: f32,
    #[define(F)] _elem: ElemType,
) {
    let at = thread_index();
    if at < count {
        let (first, second) = (seed[0], seed[1]);
        let mut factors = Vector::<f32, N>::new(0.0);
        #[unroll]
        for lane in 0..N::value() {
            let element = at * N::value() as u32 + lane as u32;
            let drawn = scramble(scramble(element ^ first) ^ second);
            factors.insert(lane, select(drawn < threshold, 0.0f32, gain));
        }
        let values = widened::<F, N>(input, at / vectors * pitch + at % vectors);
        output[at as usize] = Vector::cast_from(values * factors);
    }
}

pub fn launch(op: Mask, [input, seed]: [CubeTensor; 2]) -> CubeTensor {
    let (rows, seed) = (Rows::of([input], &[]), into_contiguous(seed));
    let (count, output) = (rows.count * rows.vectors(), rows.output());
    // SAFETY: threads stay within the rows.
    unsafe {
        dropout::launch_unchecked(
            rows.client(),
            grid(count),
            units(),
            rows.width,
            bind(&rows.operands[0]),
            bind(&seed),
            bind(&output),
            count as u32,
            rows.vectors() as u32,
            rows.pitches[0],
            op.threshold,
            op.gain,
            rows.elem(),
        );
    }
    output
}
