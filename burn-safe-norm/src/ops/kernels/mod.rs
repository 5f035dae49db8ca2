//! The passes as CubeCL kernels, one source for CUDA and wgpu.
//!
//! Each pass is three launches. The first reads the tensors once and leaves a partial result per
//! thread, the second merges those per channel, and the third is elementwise. Sizes and strides are
//! run-time values, so no kernel is compiled per shape, and every sum has a fixed order.

mod backward;
#[cfg(test)]
mod cuda_source;
mod forward;
mod layout;
mod merge;
#[cfg(test)]
mod offline;
mod share;
mod walk;

use burn::tensor::{DType, Shape};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::HardwareProperties;
use cubecl::prelude::*;
use cubecl::server::Handle;

use super::Forward;

/// Threads in a cube.
const UNITS: u32 = 128;
/// The most buffers that a kernel binds, which is what WebGPU guarantees.
const BINDINGS: u32 = 7;

pub fn fits(hardware: &HardwareProperties, input: &Shape) -> bool {
    // The kernels index with 32 bits.
    i32::try_from(input.num_elements()).is_ok()
        && hardware.max_bindings >= BINDINGS
        && hardware.max_units_per_cube >= UNITS
}

pub fn forward(op: Forward, [input, vectors @ ..]: [CubeTensor; 6]) -> [CubeTensor; 6] {
    forward::launch(op, input, vectors.map(into_contiguous))
}

pub fn backward([input, upstream, vectors @ ..]: [CubeTensor; 5]) -> [CubeTensor; 3] {
    backward::launch([input, upstream], vectors.map(into_contiguous))
}

/// Enough cubes for `threads`, within the 65,535 per dimension that every device allows.
fn grid(threads: usize) -> CubeCount {
    let cubes = threads.div_ceil(UNITS as usize) as u32;
    let rows = cubes.div_ceil(32_768);
    CubeCount::Static(cubes.div_ceil(rows), rows, 1)
}

#[cube]
fn thread_index() -> u32 {
    (CUBE_POS_Y * CUBE_COUNT_X + CUBE_POS_X) * UNITS + UNIT_POS_X
}

fn bind(tensor: &CubeTensor) -> BufferArg {
    bind_handle(&tensor.handle, tensor.dtype)
}

fn bind_handle(handle: &Handle, dtype: DType) -> BufferArg {
    let len = handle.size_in_used() as usize / dtype.size();
    // SAFETY: the length is the handle's own.
    unsafe { BufferArg::from_raw_parts(handle.clone(), len) }
}

/// Several f32 vectors with a value per channel, in one buffer. They cost a kernel one binding.
struct Vectors<const N: usize> {
    buffer: Handle,
    /// Elements from the start of one to the start of the next.
    pitch: u32,
    views: [CubeTensor; N],
}

impl<const N: usize> Vectors<N> {
    fn like(vector: &CubeTensor) -> Self {
        let (client, shape) = (&vector.client, vector.meta.shape());
        let bytes = (shape[0] * size_of::<f32>()) as u64;
        let pitch = bytes.next_multiple_of(client.properties().memory.alignment.max(16));
        let buffer = client.empty(N * pitch as usize);
        let views = std::array::from_fn(|at| {
            let start = at as u64 * pitch;
            let after = buffer.size_in_used() - start - bytes;
            let view = buffer.clone().offset_start(start).offset_end(after);
            let device = vector.device.clone();
            CubeTensor::new_contiguous(client.clone(), device, shape.clone(), view, DType::F32)
        });
        Self {
            buffer,
            pitch: pitch as u32 / size_of::<f32>() as u32,
            views,
        }
    }

    fn bind(&self) -> BufferArg {
        bind_handle(&self.buffer, DType::F32)
    }
}
