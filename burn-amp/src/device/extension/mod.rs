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
#[cfg(feature = "kernels")]
pub mod launch;
#[cfg(all(test, feature = "kernels"))]
pub mod offline;
#[cfg(feature = "serve")]
pub mod remote;
#[cfg(feature = "kernels")]
pub mod rows;

use burn::backend::ops::FloatTensorOps;
use burn::backend::{Dispatch, DispatchDevice, DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Device, ExecutionError, Shape, Tensor};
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

pub fn plain<const D: usize>(tensor: &Tensor<D>) -> DispatchTensor {
    tensor.clone().without_autodiff().into_dispatch()
}

/// With the last axis as its rows.
pub fn as_matrix(tensor: DispatchTensor) -> Tensor<2> {
    let shape = tensor.shape();
    let len = shape[shape.num_dims() - 1];
    let shape = Shape::new([shape.num_elements() / len, len]);
    Tensor::from_dispatch(Dispatch::float_reshape(tensor, shape))
}

pub fn reshaped<const D: usize>(tensor: Tensor<D>, shape: Shape) -> DispatchTensor {
    Dispatch::float_reshape(tensor.into_dispatch(), shape)
}

/// In pieces, since Burn's GPU reduction may give a whole axis to one thread, and Mesa's software
/// adapter silently ends a loop after 65,535 turns.
pub fn sum_along<const D: usize>(rows: Tensor<D>, axis: usize) -> Tensor<D> {
    const LONGEST: usize = 1 << 15;
    if rows.dims()[axis] <= LONGEST {
        return rows.sum_dim(axis);
    }
    let pieces = rows.split(LONGEST, axis).into_iter();
    sum_along(
        Tensor::cat(pieces.map(|it| it.sum_dim(axis)).collect(), axis),
        axis,
    )
}

pub fn counted<T, const N: usize>(tensors: Vec<T>) -> [T; N] {
    let counted = tensors.try_into().ok();
    counted.expect("an operation has a fixed number of tensors")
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

/// [`run`] for a layer, whose passes fail as Burn's own operations do.
pub fn pass<const N: usize>(op: impl Op, inputs: Tensors) -> [DispatchTensor; N] {
    counted(run(op, inputs).unwrap_or_else(|error| panic!("{error}")))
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
