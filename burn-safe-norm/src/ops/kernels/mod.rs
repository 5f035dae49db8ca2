//! BatchNorm's passes as CubeCL kernels, one source for CUDA and wgpu.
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
mod share;
pub mod shared;
mod walk;

use burn::tensor::DType;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use cubecl::server::Handle;

use super::types::Forward;
use burn_amp_core::extension::launch::{UNITS, bind, bind_handle, grid, thread_index};

pub fn forward(op: Forward, [input, vectors @ ..]: [CubeTensor; 6]) -> [CubeTensor; 6] {
    forward::launch(op, input, vectors.map(into_contiguous))
}

pub fn backward([input, upstream, vectors @ ..]: [CubeTensor; 5]) -> [CubeTensor; 3] {
    backward::launch([input, upstream], vectors.map(into_contiguous))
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
