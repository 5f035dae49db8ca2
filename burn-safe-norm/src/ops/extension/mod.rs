//! Operations of our own, as extensions of Burn's backends.
//!
//! An operation is declared once, as a type that implements [`Op`]. [`run`] takes it to the kernels on a
//! CubeCL device, through Fusion's queue if there is one; to the server, if that has it; and to its
//! portable version anywhere else.
//!
//! burn-amp and burn-safe-norm have the same copy of this folder, since neither may depend on the other.

#![allow(
    dead_code,
    reason = "each crate, and each set of features, uses a part"
)]

pub mod autodiff;
#[cfg(feature = "kernels")]
pub mod cube;
#[cfg(feature = "serve")]
pub mod remote;

use burn::backend::{DispatchDevice, DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Device, ExecutionError, Shape};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The shape and type of a tensor that may not exist yet.
pub type Spec = (Shape, DType);
/// Float or integer tensors of one device. None is empty, and none has autodiff.
pub type Tensors = Vec<DispatchTensor>;
pub type Fallible<T> = Result<T, ExecutionError>;

pub fn spec(tensor: &DispatchTensor) -> Spec {
    (tensor.shape(), tensor.dtype())
}

/// An operation's settings. Its documentation lists its inputs and outputs.
pub trait Op: Serialize + DeserializeOwned + Send + Sync + 'static {
    const NAME: &'static str;

    fn outputs(&self, inputs: &[DispatchTensor]) -> Vec<Spec>;

    /// The version for any backend, which the kernels are tested against.
    fn portable(&self, inputs: Tensors) -> Fallible<Tensors>;

    /// Whether a device's limits leave room for the kernels. `first` is the first input.
    #[cfg(feature = "kernels")]
    fn fits(&self, hardware: &cubecl::ir::HardwareProperties, first: &DispatchTensor) -> bool;

    #[cfg(feature = "kernels")]
    fn launch(&self, inputs: cube::Buffers) -> Fallible<cube::Buffers>;

    /// On a server, checks what the kernels take on trust, and widens what autocast has stored in half.
    /// An error says what does not fit.
    #[cfg(feature = "serve")]
    fn accept(&self, inputs: Tensors) -> Result<Tensors, String>;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    Kernels,
    Server,
    /// The portable version, on Burn's CPU backend.
    Cpu,
    /// The portable version, on a backend that would do better with kernels.
    Fallback,
}

/// Where `op` would run if `first` were its first input.
#[allow(
    unreachable_patterns,
    unused_variables,
    reason = "the build may lack backends"
)]
pub fn route(op: &impl Op, first: &DispatchTensor) -> Route {
    match first.device() {
        #[cfg(feature = "kernels")]
        DispatchDevice::Cube(device) if op.fits(&device.client().properties().hardware, first) => {
            Route::Kernels
        }
        #[cfg(feature = "flex")]
        DispatchDevice::Flex(_) => Route::Cpu,
        #[cfg(feature = "serve")]
        device @ DispatchDevice::Remote(_) if super::is_hosted(&Device::new(device.clone())) => {
            Route::Server
        }
        _ => Route::Fallback,
    }
}

/// An operation that is queued reports its failure only when an output is read.
pub fn run<O: Op>(op: O, inputs: Tensors) -> Fallible<Tensors> {
    match route(&op, &inputs[0]) {
        #[cfg(feature = "kernels")]
        Route::Kernels => {
            let outputs = op.outputs(&inputs);
            cube::queue(O::NAME, inputs, outputs, move |buffers| op.launch(buffers))
        }
        #[cfg(feature = "serve")]
        Route::Server => remote::run(&op, inputs),
        _ => op.portable(inputs),
    }
}

/// Why `device` has taken [`Route::Fallback`], unless it is one that never has kernels.
pub fn why_no_kernels(device: &Device) -> Option<&'static str> {
    let device: &DispatchDevice = device.as_dispatch();
    match device {
        #[cfg(feature = "kernels")]
        DispatchDevice::Cube(_) => {
            Some("it allows too few buffers or threads, or a tensor is too large")
        }
        #[cfg(feature = "serve")]
        DispatchDevice::Remote(_) => None,
        // Without its feature a backend cannot be named, but only those with a pool are GPUs.
        #[allow(unreachable_patterns, reason = "the build may have no other backend")]
        _ => Device::new(device.clone()).memory_pool_usage().map(|_| {
            concat!(
                env!("CARGO_PKG_NAME"),
                " was built without its `wgpu`, `vulkan`, `metal` or `cuda` feature"
            )
        }),
    }
}
