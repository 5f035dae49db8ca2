//! Operations of our own, as extensions of Burn's backends.
//!
//! An operation is declared once, as a type that implements [`Op`]. [`run`] takes it to the kernels on a
//! CubeCL device, through Fusion's queue if there is one; to the server, if that has it; and to its
//! portable version anywhere else.

pub mod autodiff;
#[cfg(feature = "kernels")]
pub mod cube;
#[cfg(feature = "kernels")]
pub mod launch;
#[cfg(feature = "serve")]
pub mod remote;
#[cfg(feature = "kernels")]
pub mod rows;
#[cfg(feature = "kernels")]
pub mod settings;

use burn::backend::ops::FloatTensorOps;
use burn::backend::{Dispatch, DispatchDevice, DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Device, ExecutionError, Shape, Tensor, TensorData};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Library;
#[cfg(feature = "serve")]
use crate::served;
#[cfg(feature = "kernels")]
pub use cube::Buffers;

/// The shape and type of a tensor that may not exist yet.
pub type Spec = (Shape, DType);
/// Float or integer tensors of one device. None is empty, and none has autodiff.
pub type Tensors = Vec<DispatchTensor>;
pub type Fallible<T> = Result<T, ExecutionError>;

pub fn spec(tensor: &DispatchTensor) -> Spec {
    (tensor.shape(), tensor.dtype())
}

pub fn vector(len: usize, dtype: DType) -> Spec {
    (Shape::new([len]), dtype)
}

pub fn plain<const D: usize>(tensor: &Tensor<D>) -> DispatchTensor {
    tensor.clone().without_autodiff().into_dispatch()
}

pub fn from_floats(values: Vec<f32>, device: &Device) -> Tensor<1> {
    let shape = [values.len()];
    Tensor::from_data(TensorData::new(values, shape), (device, DType::F32))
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

/// With zeros in place of its NaNs.
pub fn without_nan(tensor: DispatchTensor) -> DispatchTensor {
    let shape = tensor.shape();
    let values = Tensor::<1>::from_dispatch(Dispatch::float_reshape(
        tensor,
        [shape.num_elements()].into(),
    ));
    reshaped(values.clone().mask_fill(values.is_nan(), 0.0), shape)
}

/// In pieces, since Burn's GPU reduction may give a whole axis to one thread, and Mesa's software
/// adapter silently ends a loop after 65,535 turns.
pub fn sum_along<const D: usize>(rows: Tensor<D>, axis: usize) -> Tensor<D> {
    const LONGEST: usize = 1 << 15;
    if rows.dims()[axis] <= LONGEST {
        return rows.sum_dim(axis);
    }
    let pieces = rows.split(LONGEST, axis).into_iter();
    let sums = pieces.map(|piece| piece.sum_dim(axis)).collect();
    sum_along(Tensor::cat(sums, axis), axis)
}

pub fn counted<T, const N: usize>(tensors: Vec<T>) -> [T; N] {
    let counted = tensors.try_into().ok();
    counted.expect("an operation has a fixed number of tensors")
}

/// An operation's settings. Its documentation lists its inputs and outputs.
///
/// A method that exists only under a feature has a default, because the other crate may be the one that turns it on.
pub trait Op: Serialize + DeserializeOwned + Send + Sync + 'static {
    const NAME: &'static str;

    fn outputs(&self, inputs: &[DispatchTensor]) -> Vec<Spec>;

    /// The version for any backend, which the kernels are tested against.
    fn portable(&self, inputs: Tensors) -> Fallible<Tensors>;

    /// Whether a device's limits leave room for the kernels, given the shape of the first input.
    #[cfg(feature = "kernels")]
    fn fits(&self, _: &cubecl::ir::HardwareProperties, _: &Shape) -> bool {
        false
    }

    #[cfg(feature = "kernels")]
    fn launch(&self, _: Buffers) -> Fallible<Buffers> {
        Err(ExecutionError::with_context("this build has no kernels"))
    }

    /// On a server, checks what the kernels take on trust, and widens what autocast has stored in half.
    /// An error says what does not fit.
    #[cfg(feature = "serve")]
    fn accept(&self, _: Tensors) -> Result<Tensors, String> {
        Err("this build cannot serve it".to_owned())
    }
}

/// Implements [`Op`] from a closure for each method, and leaves out those that the calling crate has no feature for.
#[macro_export]
macro_rules! operation {
    ($type:ty, $name:expr, |$op:pat_param, $inputs:ident| {
        outputs: $outputs:expr,
        portable: $portable:expr,
        fits: |$hardware:pat_param, $first:pat_param| $fits:expr,
        launch: $launch:expr,
        accept: $accept:expr,
    }) => {
        const _: () = {
            use $crate::extension::{Fallible, Op, Spec, Tensors};
            #[cfg(feature = "kernels")]
            use {burn::tensor::Shape, cubecl::ir::HardwareProperties, $crate::extension::Buffers};

            #[allow(
                unused_mut,
                unused_variables,
                reason = "each closure takes what it needs"
            )]
            impl Op for $type {
                const NAME: &'static str = $name;

                fn outputs(&self, $inputs: &[burn::backend::DispatchTensor]) -> Vec<Spec> {
                    let $op = self;
                    $outputs.into_iter().collect()
                }

                fn portable(&self, mut $inputs: Tensors) -> Fallible<Tensors> {
                    let $op = self;
                    Ok($portable.into_iter().collect())
                }

                #[cfg(feature = "kernels")]
                fn fits(&self, $hardware: &HardwareProperties, $first: &Shape) -> bool {
                    let $op = self;
                    $fits
                }

                #[cfg(feature = "kernels")]
                fn launch(&self, mut $inputs: Buffers) -> Fallible<Buffers> {
                    let $op = self;
                    Ok($launch.into_iter().collect())
                }

                #[cfg(feature = "serve")]
                fn accept(&self, mut $inputs: Tensors) -> Result<Tensors, String> {
                    let $op = self;
                    $accept
                }
            }
        };
    };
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
pub fn route<O: Op>(op: &O, first: &DispatchTensor) -> Route {
    let shape = || first.shape();
    match first.device() {
        #[cfg(feature = "kernels")]
        DispatchDevice::Cube(device)
            if op.fits(&device.client().properties().hardware, &shape()) =>
        {
            Route::Kernels
        }
        #[cfg(feature = "flex")]
        DispatchDevice::Flex(_) => Route::Cpu,
        #[cfg(feature = "serve")]
        DispatchDevice::Remote(device) if served::has(&device, O::NAME) => Route::Server,
        _ => Route::Fallback,
    }
}

/// An operation that is queued reports its failure only when an output is read.
pub fn run<O: Op>(op: O, inputs: Tensors) -> Fallible<Tensors> {
    match route(&op, &inputs[0]) {
        #[cfg(feature = "kernels")]
        Route::Kernels => {
            let outputs = op.outputs(&inputs);
            settings::note(&op);
            cube::queue(O::NAME, inputs, outputs, move |buffers| op.launch(buffers))
        }
        #[cfg(feature = "serve")]
        Route::Server => remote::run(&op, inputs),
        _ => op.portable(inputs),
    }
}

/// [`run`] for a layer, whose passes fail as Burn's own operations do.
pub fn pass<const N: usize>(op: impl Op, inputs: Tensors) -> [DispatchTensor; N] {
    counted(crate::or_panic(run(op, inputs)))
}

/// Why `device` has taken [`Route::Fallback`], unless it is one that never has kernels.
pub fn why_no_kernels(device: &Device, library: Library) -> Option<String> {
    // Without its feature a backend cannot be named, but only those with a pool are GPUs.
    let is_local_gpu = match device.as_dispatch() {
        #[cfg(feature = "serve")]
        DispatchDevice::Remote(_) => false,
        _ => device.memory_pool_usage().is_some(),
    };
    let name = library.name;
    is_local_gpu.then(|| match library.has_kernels {
        true => "it allows too few buffers or threads, or a tensor is too large".to_owned(),
        false => {
            format!("{name} was built without its `wgpu`, `vulkan`, `metal` or `cuda` feature")
        }
    })
}
