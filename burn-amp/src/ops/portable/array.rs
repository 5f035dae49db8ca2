//! A tensor's values in the host's memory. On Burn's CPU backend that is the tensor's own memory.

use std::ops::Range;
use std::sync::Arc;

use burn::backend::ops::{FloatTensorOps, IntTensorOps};
use burn::backend::{Dispatch, DispatchTensor, TensorMetadata, read_sync};
use burn::tensor::{Bytes, DType, Device, Shape, TensorData, bf16};
use burn_amp_core::extension::{Fallible, Tensors};
use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;

use crate::device::convert::{narrow_to_f16, widen_f16};
use crate::device::tensor::{device_of, read_error};

/// Row-major, in f16, bf16, f32 or i32.
pub struct Array {
    bytes: Arc<Bytes>,
    /// Its first element among those, as in a view of a bucket.
    start: usize,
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
        let (bytes, start) = match tensor.kind {
            #[cfg(feature = "flex")]
            burn::backend::DispatchTensorKind::Flex(tensor) => {
                let tensor = match tensor {
                    burn::backend::BackendTensor::Int(words) => words,
                    floats => floats.float(),
                };
                match tensor.layout().contiguous_offsets() {
                    Some((start, _)) => (tensor.data_arc(), start),
                    None => (tensor.to_contiguous().data_arc(), 0),
                }
            }
            _ => {
                let data = match dtype.is_float() {
                    true => read_sync(Dispatch::float_into_data(tensor)),
                    false => read_sync(Dispatch::int_into_data(tensor)),
                };
                let data = data.map_err(|error| read_error(&device, error))?;
                (Arc::new(data.into_parts().0), 0)
            }
        };
        Ok(Self {
            bytes,
            start,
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
            DType::F32 | DType::I32 => Bytes::from_elems(vec![0u32; len]),
            _ if len.is_multiple_of(2) => Bytes::from_elems(vec![0u32; len / 2]),
            _ => Bytes::from_elems(vec![0u16; len]),
        });
        Self {
            bytes,
            start: 0,
            dtype,
            shape,
        }
    }

    pub fn into_tensor(mut self, device: &Device) -> DispatchTensor {
        if !self.is_whole() {
            self = self.copied();
        }
        let data = TensorData::from_bytes(Arc::unwrap_or_clone(self.bytes), self.shape, self.dtype);
        match self.dtype.is_float() {
            true => Dispatch::float_from_data(data, device.as_dispatch()),
            false => Dispatch::int_from_data(data, device.as_dispatch()),
        }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[self.start * self.dtype.size()..][..self.len() * self.dtype.size()]
    }

    pub fn len(&self) -> usize {
        self.shape.num_elements()
    }

    /// Copies the values first, if another tensor has them too.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        if !self.is_whole() && Arc::strong_count(&self.bytes) > 1 {
            *self = self.copied();
        }
        let [start, len] = [self.start, self.len()].map(|it| it * self.dtype.size());
        &mut Arc::<Bytes>::make_mut(&mut self.bytes)[start..][..len]
    }

    fn is_whole(&self) -> bool {
        self.bytes().len() == self.bytes.len()
    }

    fn copied(&self) -> Self {
        let mut copy = Self::zeros(self.shape.clone(), self.dtype);
        copy.bytes_mut().copy_from_slice(self.bytes());
        copy
    }

    /// The bytes of its memory, which may hold more than its values.
    pub fn capacity(&self) -> usize {
        self.bytes.len()
    }

    /// A vector with any values, in the memory of `old` if that is enough.
    pub fn recycled(old: Option<Self>, len: usize, dtype: DType) -> Self {
        let shape = Shape::new([len]);
        match old.filter(|it| it.bytes.len() >= len * dtype.size()) {
            Some(Self { bytes, .. }) => Self {
                bytes,
                start: 0,
                dtype,
                shape,
            },
            None => Self::zeros(shape, dtype),
        }
    }

    pub fn floats_mut(&mut self) -> &mut [f32] {
        cast_slice_mut(self.bytes_mut())
    }

    /// The values in `range` as f32, at the start of `block`.
    #[inline(always)]
    pub fn widen<'a>(&self, range: Range<usize>, block: &'a mut [f32]) -> &'a mut [f32] {
        let block = &mut block[..range.len()];
        match self.dtype {
            DType::F16 => widen_f16(&cast_slice(self.bytes())[range], block),
            DType::BF16 => cast_slice::<_, bf16>(self.bytes())[range].convert_to_f32_slice(block),
            _ => block.copy_from_slice(&cast_slice(self.bytes())[range]),
        }
        block
    }
}

impl AsMut<[u8]> for Array {
    fn as_mut(&mut self) -> &mut [u8] {
        self.bytes_mut()
    }
}

/// Writes `values` as `dtype`.
#[inline(always)]
pub fn narrow(values: &[f32], dtype: DType, bytes: &mut [u8]) {
    match dtype {
        DType::F16 => narrow_to_f16(values, cast_slice_mut(bytes)),
        DType::BF16 => cast_slice_mut::<_, bf16>(bytes).convert_from_f32_slice(values),
        _ => cast_slice_mut(bytes).copy_from_slice(values),
    }
}
