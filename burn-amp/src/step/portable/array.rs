//! A tensor's values in the host's memory. On Burn's CPU backend that is the tensor's own memory.

use std::ops::Range;
use std::sync::Arc;

use burn::backend::ops::FloatTensorOps;
use burn::backend::{Dispatch, DispatchTensor, TensorMetadata, read_sync};
use burn::tensor::{Bytes, DType, Device, Shape, TensorData, bf16, f16};
use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;

use crate::device::extension::{Fallible, Tensors};
use crate::device::tensor::{device_of, read_error};

/// Row-major, in f16, bf16 or f32.
pub struct Array {
    bytes: Arc<Bytes>,
    pub dtype: DType,
    pub shape: Shape,
}

impl Array {
    /// Any other backend waits for its device here.
    pub fn of(tensor: DispatchTensor) -> Fallible<Self> {
        let (dtype, shape, device) = (tensor.dtype(), tensor.shape(), device_of(&tensor));
        #[allow(
            clippy::match_single_binding,
            unreachable_patterns,
            reason = "the build may lack backends"
        )]
        let bytes = match tensor.kind {
            #[cfg(feature = "flex")]
            burn::backend::DispatchTensorKind::Flex(tensor) => {
                tensor.float().to_contiguous().data_arc()
            }
            _ => {
                let data = read_sync(Dispatch::float_into_data(tensor));
                Arc::new(
                    data.map_err(|error| read_error(&device, error))?
                        .into_parts()
                        .0,
                )
            }
        };
        Ok(Self {
            bytes,
            dtype,
            shape,
        })
    }

    pub fn all(tensors: Tensors) -> Fallible<Vec<Self>> {
        tensors.into_iter().map(Self::of).collect()
    }

    pub fn zeros(shape: Shape, dtype: DType) -> Self {
        let len = shape.num_elements();
        let bytes = Arc::new(match dtype {
            DType::F32 => Bytes::from_elems(vec![0f32; len]),
            _ => Bytes::from_elems(vec![0u16; len]),
        });
        Self {
            bytes,
            dtype,
            shape,
        }
    }

    pub fn into_tensor(self, device: &Device) -> DispatchTensor {
        let data = TensorData::from_bytes(Arc::unwrap_or_clone(self.bytes), self.shape, self.dtype);
        Dispatch::float_from_data(data, device.as_dispatch())
    }

    pub fn len(&self) -> usize {
        self.shape.num_elements()
    }

    /// Copies the values first, if another tensor has them too.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        Arc::<Bytes>::make_mut(&mut self.bytes)
    }

    pub fn floats_mut(&mut self) -> &mut [f32] {
        cast_slice_mut(self.bytes_mut())
    }

    /// The values in `range` as f32, at the start of `block`.
    #[inline(always)]
    pub fn widen<'a>(&self, range: Range<usize>, block: &'a mut [f32]) -> &'a mut [f32] {
        let block = &mut block[..range.len()];
        match self.dtype {
            DType::F16 => cast_slice::<_, f16>(&self.bytes)[range].convert_to_f32_slice(block),
            DType::BF16 => cast_slice::<_, bf16>(&self.bytes)[range].convert_to_f32_slice(block),
            _ => block.copy_from_slice(&cast_slice(&self.bytes)[range]),
        }
        block
    }
}

/// Writes `values` as `half`.
#[inline(always)]
pub fn narrow(values: &[f32], half: DType, bytes: &mut [u8]) {
    match half {
        DType::F16 => cast_slice_mut::<_, f16>(bytes).convert_from_f32_slice(values),
        _ => cast_slice_mut::<_, bf16>(bytes).convert_from_f32_slice(values),
    }
}
