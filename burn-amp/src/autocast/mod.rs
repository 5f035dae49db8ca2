//! The backend decorator. What it casts is in [`policy`].

pub mod failure;
pub mod handle;
#[cfg(feature = "serve")]
mod judge;
mod operand;
mod plan;
mod policy;
#[cfg(feature = "serve")]
pub mod region;
mod table;
pub mod tensor;
#[cfg(feature = "serve")]
mod trace;
#[cfg(feature = "serve")]
pub mod watch;

use std::marker::PhantomData;

use burn::backend::distributed::{CollectiveTensor, DistributedOps, ReduceOperation};
use burn::backend::{
    Backend, BackendGraph, BackendTypes, DTypeUsageSet, Device, DeviceId, MemoryPoolUsage,
    ProfileDuration, ProfileOptions, ProfileToken, SlicedPoolReport,
};
use burn::tensor::{DType, TensorData};
use burn_amp_core::extension::Fallible;

pub use tensor::{AmpDevice, AmpTensor};
use tensor::{Carried, Form, Mark};

/// A backend that runs each of `B`'s operations in the precision that suits it.
///
/// Matrix products, convolutions and attention run in half. Exponentials, logarithms, powers and
/// reductions run in f32. The program sees f32 throughout, whatever a tensor is stored in.
///
/// `Tensor` code reaches it through `device.amp(precision)`, with the `serve` feature. Code that is
/// generic over Burn's backend traits uses it directly, with `Autodiff` above and `Fusion` below:
///
/// ```
/// use burn::backend::ops::FloatTensorOps;
/// use burn::backend::{Flex, FlexDevice, TensorMetadata};
/// use burn::tensor::DType;
/// use burn_amp::{Amp, AmpDevice, Precision};
///
/// type B = Amp<Flex>;
/// let device = AmpDevice::new(FlexDevice, Precision::Bf16);
/// let x = B::float_from_data([[1.0f32, 2.0], [3.0, 4.0]].into(), &device);
///
/// let product = B::float_matmul(x.clone(), x);
/// assert_eq!((product.dtype(), product.stored_dtype()), (DType::F32, DType::BF16));
/// assert_eq!(B::float_sum(product).stored_dtype(), DType::F32);
/// ```
#[derive(Clone, Debug, Default)]
pub struct Amp<B>(PhantomData<B>);

impl<B: Backend> BackendTypes for Amp<B> {
    type Device = AmpDevice<B::Device>;
    type FloatTensorPrimitive = AmpTensor<B>;
    type IntTensorPrimitive = Carried<B::IntTensorPrimitive>;
    type BoolTensorPrimitive = Carried<B::BoolTensorPrimitive>;
    type QuantizedTensorPrimitive = Carried<B::QuantizedTensorPrimitive>;
    type GraphPrimitive = B::GraphPrimitive;
}

macro_rules! on_inner_device {
    ($($name:ident($($arg:ident: $type:ty),*) $(-> $output:ty)?;)+) => {$(
        fn $name(device: &AmpDevice<B::Device>, $($arg: $type),*) $(-> $output)? {
            B::$name(&device.inner, $($arg),*)
        }
    )+};
}

#[deny(clippy::missing_trait_methods)]
impl<B: Backend> Backend for Amp<B> {
    on_inner_device! {
        ad_enabled() -> bool;
        seed(seed: u64);
        sync() -> Fallible<()>;
        flush() -> Fallible<()>;
        supports_dtype(dtype: DType) -> bool;
        dtype_usage(dtype: DType) -> DTypeUsageSet;
        memory_cleanup();
        memory_pool_report() -> Option<Vec<SlicedPoolReport>>;
        memory_pool_usage() -> Option<MemoryPoolUsage>;
        profile_start() -> Fallible<Option<ProfileToken>>;
        profile_end(token: ProfileToken, options: ProfileOptions) -> Fallible<ProfileDuration>;
        profile_abandon(token: ProfileToken);
        graph_prepare() -> Fallible<()>;
        graph_start_capture() -> Fallible<()>;
        graph_stop_capture() -> Fallible<BackendGraph<Self>>;
    }

    fn name(device: &Self::Device) -> String {
        format!("amp<{}, {}>", B::name(&device.inner), device.precision)
    }

    fn device_count(type_id: u16) -> usize {
        B::device_count(inner_id::<B>(DeviceId::new(type_id, 0)).type_id)
    }

    fn memory_persistent_allocations<O: Send, I: Send, F: Fn(I) -> O + Send>(
        device: &Self::Device,
        input: I,
        func: F,
    ) -> O {
        B::memory_persistent_allocations(&device.inner, input, func)
    }

    fn profile<O: Send + 'static>(
        device: &Self::Device,
        options: ProfileOptions,
        func: impl FnOnce() -> O + Send,
    ) -> Fallible<(O, ProfileDuration)> {
        B::profile(&device.inner, options, func)
    }

    unsafe fn graph_replay(device: &Self::Device, graph: &BackendGraph<Self>) -> Fallible<()> {
        // SAFETY: the graph is the inner backend's, and the caller has made the same promises.
        unsafe { B::graph_replay(&device.inner, graph) }
    }

    fn staging<'a, Iter: Iterator<Item = &'a mut TensorData>>(data: Iter, device: &Self::Device) {
        B::staging(data, &device.inner);
    }
}

fn inner_id<B: Backend>(id: DeviceId) -> DeviceId {
    AmpDevice::<B::Device>::from_id(id).inner.to_id()
}

impl<B: Backend> DistributedOps<Self> for Amp<B> {
    fn all_reduce(
        tensor: AmpTensor<B>,
        op: ReduceOperation,
        devices: Vec<DeviceId>,
    ) -> CollectiveTensor<Self> {
        let mark = Mark::new(tensor.mark.precision, Form::Plain, 0);
        let devices = devices.into_iter().map(inner_id::<B>).collect();
        let pending = B::all_reduce(tensor.into_inner(), op, devices);
        // SAFETY: it is not read, only wrapped as a result that is still pending.
        let stored = unsafe { pending.assume_resolved() };
        CollectiveTensor::new(AmpTensor::new(stored, mark))
    }

    on_inner_device! {
        sync_collective();
    }
}
