//! Several f32 vectors with a value per channel, in one buffer. They cost a kernel one binding.

use burn::tensor::DType;
use burn_amp_core::extension::launch::{bind_handle, view};
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use cubecl::server::Handle;

pub struct Vectors<const N: usize> {
    buffer: Handle,
    /// Elements from the start of one to the start of the next.
    pub pitch: u32,
    pub views: [CubeTensor; N],
}

impl<const N: usize> Vectors<N> {
    pub fn like(vector: &CubeTensor) -> Self {
        let (client, shape) = (&vector.client, vector.meta.shape());
        let alignment = client.properties().memory.alignment.max(16) as usize;
        let pitch = shape[0].next_multiple_of(alignment / size_of::<f32>());
        let buffer = client.empty(N * pitch * size_of::<f32>());
        let view = |at: usize| view(vector, &buffer, at * pitch, shape.clone(), DType::F32);
        Self {
            views: std::array::from_fn(view),
            pitch: pitch as u32,
            buffer,
        }
    }

    pub fn bind(&self) -> BufferArg {
        bind_handle(&self.buffer, DType::F32)
    }
}
