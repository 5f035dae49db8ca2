//! The memory behind a tensor, whether it is under Fusion or on a server in this process.

use std::any::Any;

use burn::backend::DispatchTensor;
use burn::tensor::{ExecutionError, Tensor};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::cuda::CudaRuntime;
use cubecl_runtime::runtime::Runtime;

use crate::device::queue::buffers_of;

/// A vector's memory, which stays in place while this lives.
pub struct Lent {
    pub at: u64,
    pub bytes: usize,
    _held: Box<dyn Any>,
}

impl Lent {
    /// Waits for all work on the vector's device. An error says that its values were lost.
    pub fn of(vector: &Tensor<1>) -> Result<Self, ExecutionError> {
        let buffer = buffer_of(vector)?;
        let bytes = buffer.meta.num_elements() * buffer.dtype.size();
        let is_as_declared = buffer.dtype == vector.dtype();
        assert!(is_as_declared, "autocast has narrowed a bucket");
        type Server = <CudaRuntime as Runtime>::Server;
        let held = buffer.client.get_resource::<Server>(buffer.handle);
        let held = held.map_err(|error| ExecutionError::with_context(error.to_string()))?;
        Ok(Self {
            at: held.resource().ptr,
            bytes,
            _held: Box::new(held),
        })
    }
}

fn buffer_of(tensor: &Tensor<1>) -> Result<CubeTensor, ExecutionError> {
    let device = tensor.device();
    let tensor = tensor.clone().without_autodiff().into_dispatch();
    #[cfg(feature = "serve")]
    if let Some(remote) = crate::device::host::as_remote(&device) {
        return hosted::borrow(tensor, &device, &remote);
    }
    device.sync()?;
    resolve(tensor)
}

fn resolve(tensor: DispatchTensor) -> Result<CubeTensor, ExecutionError> {
    let buffer = into_contiguous(buffers_of(vec![tensor])?.remove(0));
    let written = cubecl::future::block_on(buffer.client.sync_buffers([&buffer.handle]));
    written.map_err(|error| ExecutionError::with_context(error.to_string()))?;
    Ok(buffer)
}

#[cfg(feature = "serve")]
pub mod hosted {
    use std::collections::BTreeMap;
    use std::sync::Mutex;
    use std::sync::atomic::{AtomicU64, Ordering};

    use burn::backend::{RemoteDevice, Scalar};
    use burn::tensor::Device;
    use burn_amp_core::lock;

    use super::*;

    /// Leaves its input's buffer in this process's table, under its scalar.
    pub const LEND: &str = "burn_amp::lend";

    static LENT: Mutex<BTreeMap<u64, Result<CubeTensor, ExecutionError>>> =
        Mutex::new(BTreeMap::new());

    /// The server's side of [`borrow`].
    pub fn lend(scalars: &[Scalar], tensors: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
        for (key, tensor) in scalars.iter().zip(tensors) {
            let buffer = resolve(tensor);
            lock(&LENT).insert(key.elem(), buffer);
        }
        Vec::new()
    }

    pub(super) fn borrow(
        tensor: DispatchTensor,
        device: &Device,
        remote: &RemoteDevice,
    ) -> Result<CubeTensor, ExecutionError> {
        static KEYS: AtomicU64 = AtomicU64::new(0);
        let key = KEYS.fetch_add(1, Ordering::Relaxed);
        burn_amp_core::extension::remote::send(remote, LEND, &[key], vec![tensor], Vec::new());
        let synced = device.sync();
        let buffer = lock(&LENT).remove(&key);
        let missing = || ExecutionError::with_context("the server did not lend a buffer");
        synced.and(buffer.ok_or_else(missing).flatten())
    }
}
