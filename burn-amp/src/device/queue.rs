//! Questions to Burn's queues. None waits for the GPU.

#![cfg_attr(not(feature = "kernels"), allow(unused_variables))]
#![allow(irrefutable_let_patterns, reason = "backends may be missing")]

use burn::backend::DispatchTensor;
#[cfg(any(feature = "kernels", feature = "serve"))]
use burn::backend::TensorMetadata;
use burn::tensor::Device;
#[cfg(feature = "kernels")]
use burn::{backend::DispatchDevice, tensor::ExecutionError};

#[cfg(feature = "kernels")]
use burn_amp_core::extension::cube::{self, Buffers};
use burn_amp_core::extension::{Fallible, Tensors};
#[cfg(feature = "kernels")]
use burn_cubecl::tensor::CubeTensor;

/// Whether the work that writes these tensors could be queued, which it cannot once memory has run out.
/// Whatever is computed from a lost tensor is lost too.
pub fn verify(tensors: Tensors, device: &Device) -> Fallible<()> {
    #[cfg(feature = "kernels")]
    if matches!(device.as_dispatch(), DispatchDevice::Cube(_)) && !tensors.is_empty() {
        return check_all(&buffers_of(tensors)?);
    }
    succeeded(tensors, device)
}

/// As [`verify`], for outputs of an operation that checks its own buffers. It does not wait for CubeCL's queue.
pub fn succeeded(tensors: Tensors, device: &Device) -> Fallible<()> {
    #[cfg(feature = "serve")]
    if let Some(remote) = super::host::as_remote(device).filter(|_| super::is_hosted(device)) {
        let verified = super::host::verify(tensors, &remote);
        return verified.map_err(|error| super::tensor::read_error(device, error));
    }
    #[cfg(feature = "kernels")]
    if matches!(device.as_dispatch(), DispatchDevice::Cube(_)) && !tensors.is_empty() {
        buffers_of(tensors)?;
    }
    Ok(())
}

/// The same, for buffers.
#[cfg(feature = "kernels")]
pub fn check<'a>(
    client: &cubecl::client::Client,
    handles: impl IntoIterator<Item = &'a cubecl::server::Handle>,
) -> Fallible<()> {
    let failed = |error: _| ExecutionError::with_context(ToString::to_string(&error));
    client.check(handles).map_err(failed)
}

/// The same, for those of one device.
#[cfg(feature = "kernels")]
pub fn check_all<'a>(buffers: impl IntoIterator<Item = &'a CubeTensor>) -> Fallible<()> {
    let mut buffers = buffers.into_iter().peekable();
    let first = buffers.peek().copied();
    first.map_or(Ok(()), |first| {
        check(&first.client, buffers.map(|it| &it.handle))
    })
}

#[cfg(feature = "kernels")]
pub fn spec_of(buffer: &CubeTensor) -> burn_amp_core::extension::Spec {
    (buffer.shape(), buffer.dtype)
}

/// Tensors over the memory of `buffers`, which are on one device.
#[cfg(feature = "kernels")]
pub fn tensors_of(buffers: Buffers) -> Fallible<Tensors> {
    let Some(device) = buffers.first().map(|it| it.device.clone()) else {
        return Ok(Vec::new());
    };
    let specs = buffers.iter().map(spec_of).collect();
    cube::make(
        "burn_amp::lift",
        &device,
        specs,
        move || Ok(buffers.clone()),
    )
}

/// The tensors as the kernels see them, once all that writes them has been launched.
#[cfg(feature = "kernels")]
pub fn buffers_of(tensors: Tensors) -> Fallible<Buffers> {
    use burn::backend::ops::{BoolTensorOps, FloatTensorOps, IntTensorOps};
    use burn::backend::{Dispatch, read_sync};

    let Some(first) = tensors.first() else {
        return Ok(Vec::new());
    };
    let DispatchDevice::Cube(device) = first.device() else {
        return Err(ExecutionError::with_context("the tensor is not on a GPU"));
    };
    let (sender, fetched) = std::sync::mpsc::channel();
    let first = burn_amp_core::extension::spec(&tensors[0]);
    let fetch = move |buffers: Buffers| {
        let first = buffers[0].clone();
        _ = sender.send(buffers);
        Ok(vec![first])
    };
    let first = cube::queue("burn_amp::fetch", tensors, vec![first], fetch)?.remove(0);
    cube::drain(&device)?;
    // Fusion skips an entry whose input was never written, and gives the reason to its outputs.
    fetched.try_recv().or_else(|error| {
        match first.dtype() {
            dtype if dtype.is_float() => read_sync(Dispatch::float_into_data(first))?,
            dtype if dtype.is_bool() => read_sync(Dispatch::bool_into_data(first))?,
            _ => read_sync(Dispatch::int_into_data(first))?,
        };
        Err(ExecutionError::with_context(error.to_string()))
    })
}

/// Drops tensors of `device`. Under Fusion that is one entry in the queue, not one for each.
pub fn release(tensors: Tensors, device: &Device) {
    #[cfg(feature = "kernels")]
    if matches!(device.as_dispatch(), DispatchDevice::Cube(_)) {
        _ = cube::queue("burn_amp::release", tensors, Vec::new(), |_| Ok(Vec::new()));
    }
}

/// Ends Fusion's segment after all that this thread has queued for the device of `tensor`, as a read of it would. Which half tensors
/// are rounded depends on where segments end.
pub fn end_segment(tensor: DispatchTensor) {
    // A failure shows when a result is read.
    #[cfg(feature = "kernels")]
    if let DispatchDevice::Cube(device) = tensor.device() {
        _ = cube::drain(&device);
    }
    #[cfg(feature = "serve")]
    {
        let device = Device::new(tensor.device());
        let has_provider = super::host::Host::of(&device, |host| host.obstacle.is_none());
        if let Some(remote) = super::host::as_remote(&device).filter(|_| has_provider == Some(true))
            && tensor.shape().num_elements() > 0
        {
            super::host::request_check(vec![tensor], &remote);
        }
    }
}
