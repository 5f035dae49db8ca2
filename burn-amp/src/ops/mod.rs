//! Multi-tensor operations, as a backend extension.
//!
//! An operation is a value of a type that implements [`Op`]. [`run`] sends it to the kernels when
//! its tensors are on a CubeCL device, through the Fusion queue if there is one, to the server when
//! they are on one that has it, and to its portable version anywhere else.
//! No operation takes autodiff tensors or empty ones.

mod dispatch;
#[cfg(feature = "kernels")]
mod fusion;
#[cfg(feature = "kernels")]
mod kernels;
pub mod method;
pub mod nccl;
pub mod ordered;
mod portable;
mod readback;
#[cfg(feature = "serve")]
pub mod remote;
mod signatures;
pub mod tensor;
pub mod transfer;
#[cfg(feature = "serve")]
mod validate;
#[cfg(feature = "serve")]
mod wire;

use burn::backend::DispatchTensor;
#[cfg(feature = "kernels")]
use burn::backend::{Backend, BackendTensor};
use burn::tensor::{DType, ExecutionError, Shape};

pub use dispatch::{can_launch, release, run, verify};
pub use readback::Readback;
pub use signatures::*;

/// The most elements in one tensor. The kernels index with 32 bits.
pub const MAX_ELEMENTS: usize = (1 << 31) - 1;

/// A tensor at any level of the stack, or a description of one.
pub trait Operand: Clone + Send + Sync + 'static {}
impl<T: Clone + Send + Sync + 'static> Operand for T {}

/// The shape and type of a tensor that may not exist yet.
pub type Spec = (Shape, DType);

/// An operation's settings, and the layout of its tensors.
#[cfg_attr(not(feature = "kernels"), allow(dead_code))]
pub trait Op: Operand {
    const NAME: &'static str;
    type In<T: Operand>: Operand;
    type Out<T: Operand>: Operand;

    /// Converts every input, always in the same order.
    fn map_in<T: Operand, U: Operand>(from: Self::In<T>, f: impl FnMut(T) -> U) -> Self::In<U>;
    /// Converts every output, always in the same order.
    fn map_out<T: Operand, U: Operand>(from: Self::Out<T>, f: impl FnMut(T) -> U) -> Self::Out<U>;
    /// One of the inputs, to tell the device by.
    fn anchor<T: Operand>(inputs: &Self::In<T>) -> &T;
    fn output_specs(&self, inputs: &Self::In<Spec>) -> Self::Out<Spec>;
}

/// The version in plain tensor operations. It reads a few numbers back to the host.
pub trait Portable: Op {
    fn portable(
        &self,
        inputs: Self::In<DispatchTensor>,
    ) -> Result<Self::Out<DispatchTensor>, ExecutionError>;
}

#[cfg(not(feature = "kernels"))]
pub use Op as Launch;
#[cfg(feature = "kernels")]
pub use kernels::Launch;

#[cfg(not(feature = "serve"))]
pub use Op as Hosted;
#[cfg(feature = "serve")]
pub use remote::Hosted;

/// The backend extension.
#[cfg(feature = "kernels")]
pub trait AmpOps: Backend {
    fn run<O: Launch>(op: O, inputs: O::In<BackendTensor<Self>>) -> O::Out<BackendTensor<Self>>;

    /// As [`verify`].
    fn verify(tensors: Vec<Self::FloatTensorPrimitive>) -> Result<(), ExecutionError>;

    /// Starts copying an integer tensor to the host, in order with the work before it.
    fn start_read(tensor: Self::IntTensorPrimitive, inbox: readback::Inbox);

    /// The tensor as the kernels see it, once all that writes it has been launched.
    #[cfg(feature = "cuda")]
    fn resolve(tensor: Self::FloatTensorPrimitive) -> burn_cubecl::tensor::CubeTensor;

    /// Drops the tensors. Under Fusion that is one entry in the queue, not one for each.
    fn release(tensors: Vec<Self::FloatTensorPrimitive>) {
        drop(tensors);
    }
}
