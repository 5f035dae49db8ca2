//! Helpers for tensors whose rank is known only at run time.

use burn::backend::ops::{FloatTensorOps, IntTensorOps, QTensorOps};
use burn::backend::{Dispatch, DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Device, ExecutionError, Int, Shape, Tensor, TensorData};
pub use burn_amp_core::extension::{from_floats, reshaped as unflatten};

pub fn device_of(tensor: &DispatchTensor) -> Device {
    Device::new(tensor.device())
}

pub fn bytes_of(tensor: &DispatchTensor) -> usize {
    tensor.shape().num_elements() * tensor.dtype().size()
}

pub fn cast(tensor: DispatchTensor, dtype: DType) -> DispatchTensor {
    if tensor.dtype() == dtype {
        return tensor;
    }
    // Fusion would join this with the cast of a tensor of one element, and then write neither.
    if tensor.shape().num_elements() == 0 {
        return Dispatch::float_empty(tensor.shape(), &tensor.device(), dtype.into());
    }
    Dispatch::float_cast(tensor, dtype.into())
}

/// Burn brings a quantized matrix to the type of what it meets. It widens any other quantized tensor, such as a bias, to f32, which then
/// cannot meet half. So in a half module those are floats, with the values that they had.
pub fn for_half_module(tensor: DispatchTensor) -> DispatchTensor {
    match tensor.dtype() {
        DType::QFloat(_) if tensor.rank() != 2 => Dispatch::dequantize(tensor, DType::F32.into()),
        _ => tensor,
    }
}

/// The same values, in memory that no other tensor shares.
pub fn unshared(tensor: DispatchTensor) -> DispatchTensor {
    match tensor.dtype().is_float() {
        true => Dispatch::float_cat(vec![tensor], 0),
        false => Dispatch::int_cat(vec![tensor], 0),
    }
}

/// The parts of a vector that have these first elements and shapes. They share its memory.
pub fn parts_of(vector: DispatchTensor, spans: Vec<(usize, Shape)>) -> Vec<DispatchTensor> {
    // Burn's `slice` copies a part whose end is not aligned.
    #[cfg(feature = "kernels")]
    if matches!(vector.device(), burn::backend::DispatchDevice::Cube(_)) {
        use burn_amp_core::extension::{cube, launch};
        let specs = spans
            .iter()
            .map(|it| (it.1.clone(), vector.dtype()))
            .collect();
        let cut = move |mut buffers: cube::Buffers| {
            let whole = launch::packed(buffers.remove(0));
            let view = |(start, shape): &(_, Shape)| {
                launch::view(&whole, &whole.handle, *start, shape.clone(), whole.dtype)
            };
            Ok(spans.iter().map(view).collect())
        };
        return burn_amp_core::or_panic(cube::queue("burn_amp::parts", vec![vector], specs, cut));
    }
    let part = |(start, shape): (usize, Shape)| {
        let range = [(start..start + shape.num_elements()).into()];
        match vector.dtype().is_float() {
            true => Dispatch::float_reshape(Dispatch::float_slice(vector.clone(), &range), shape),
            false => Dispatch::int_reshape(Dispatch::int_slice(vector.clone(), &range), shape),
        }
    };
    spans.into_iter().map(part).collect()
}

pub fn times(tensor: DispatchTensor, factor: f32) -> DispatchTensor {
    if factor == 1.0 {
        return tensor;
    }
    Dispatch::float_mul_scalar(tensor, factor.into())
}

/// As a vector of the same type.
pub fn reshaped(tensor: DispatchTensor) -> Tensor<1> {
    let shape = Shape::new([tensor.shape().num_elements()]);
    Tensor::from_dispatch(Dispatch::float_reshape(tensor, shape))
}

/// As an f32 vector.
pub fn flatten(tensor: DispatchTensor) -> Tensor<1> {
    reshaped(cast(tensor, DType::F32))
}

/// Before the upload of a tensor of this shape, among many. A large one waits for those before it, whose copies would
/// otherwise pile up in the device's queue.
pub fn make_room(shape: &Shape, device: &Device) {
    if shape.num_elements() >= 1 << 16 {
        // A failure shows in the tensors that it has cost.
        _ = device.sync();
    }
}

/// Words are stored as i32, the one 32-bit integer that every backend has.
pub fn from_words(words: &[u32], device: &Device) -> DispatchTensor {
    let values: Vec<i32> = words.iter().map(|word| word.cast_signed()).collect();
    let data = TensorData::new(values, [words.len()]);
    Tensor::<1, Int>::from_data(data, (device, DType::I32)).into_dispatch()
}

/// Waits for the device.
pub fn read_floats(tensor: Tensor<1>) -> Result<Vec<f32>, ExecutionError> {
    let device = tensor.device();
    let values = tensor.try_into_vec_as();
    values.map_err(|error| read_error(&device, error))
}

/// Waits for the device.
pub fn read_words(tensor: DispatchTensor) -> Result<Vec<u32>, ExecutionError> {
    let device = device_of(&tensor);
    let values = Tensor::<1, Int>::from_dispatch(tensor).try_into_vec_as::<i32>();
    let values = values.map_err(|error| read_error(&device, error))?;
    Ok(values.into_iter().map(i32::cast_unsigned).collect())
}

#[cfg_attr(not(feature = "serve"), allow(unused_variables))]
pub fn read_error(device: &Device, error: impl ToString) -> ExecutionError {
    // Burn's own account of a server that is gone is "RecvError".
    #[cfg(feature = "serve")]
    if let Some(url) = super::host::Host::of(device, |host| host.url.clone())
        && super::host::is_lost(device)
    {
        return ExecutionError::with_context(format!(
            "the server at {url} no longer answers. It has ended, or was sent an operation that it lacks, \
             such as one on quantized tensors or a cast between integer types"
        ));
    }
    ExecutionError::with_context(error.to_string())
}
