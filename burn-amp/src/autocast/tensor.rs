//! The decorator's devices and tensors.

use std::sync::atomic::{AtomicU64, Ordering};

use burn::backend::{
    Backend, BackendTypes, Device, DeviceId, DeviceOps, DeviceSettings, TensorMetadata,
};
use burn::tensor::{DType, Shape};

use super::failure::Slot;
use crate::device::convert::cast_on;
use crate::dtype::Precision;

/// A device of [`Amp`](crate::Amp): a device of the inner backend, and the precision to use on it.
#[derive(Clone, Debug, PartialEq)]
pub struct AmpDevice<D> {
    pub(crate) inner: D,
    pub(crate) precision: Precision,
}

impl<D> AmpDevice<D> {
    /// With [`Precision::F32`], every operation passes through unchanged.
    pub fn new(inner: D, precision: Precision) -> Self {
        Self { inner, precision }
    }
}

/// The inner backend's default device, in f16.
impl<D: Default> Default for AmpDevice<D> {
    fn default() -> Self {
        Self::new(D::default(), Precision::F16)
    }
}

/// An id is the inner device's, with the precision in the two highest bits of the type.
const PRECISION_SHIFT: u16 = 14;

impl<D: DeviceOps> Device for AmpDevice<D> {
    fn from_id(mut id: DeviceId) -> Self {
        let precision = match id.type_id >> PRECISION_SHIFT {
            0 => Precision::F16,
            1 => Precision::Bf16,
            _ => Precision::F32,
        };
        id.type_id &= (1 << PRECISION_SHIFT) - 1;
        Self::new(D::from_id(id), precision)
    }

    fn to_id(&self) -> DeviceId {
        let mut id = self.inner.to_id();
        id.type_id |= (self.precision as u16) << PRECISION_SHIFT;
        id
    }
}

impl<D: DeviceOps> DeviceOps for AmpDevice<D> {
    fn defaults(&self) -> DeviceSettings {
        self.inner.defaults()
    }
}

/// How a float tensor's storage relates to the type that the program sees.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    /// They are the same.
    Plain,
    /// Seen as f32, stored in half, and half to the policy.
    Half,
    /// Seen as f32 and stored in half, but f32 to the policy.
    Deferred,
}

/// The part that a tensor would have in a linear layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Term {
    /// A half product with one f32 matrix on the right.
    Product,
    /// A vector that has just been reshaped.
    Bias,
}

/// Whether a tensor may be a gradient of activations. The decorator cannot see autodiff, but a backward pass starts from a single 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Descent {
    Other,
    /// It is such a 1, or just as well a weight. Half holds it exactly, so a product with it stays in half.
    One,
    /// It is a multiple of such a 1. Much of it could vanish in f16, so what is computed from it is f32.
    Unscaled,
    /// It is a multiple of a loss scale.
    #[cfg_attr(not(feature = "serve"), allow(dead_code))]
    Scaled,
}

/// What the decorator knows about a tensor.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    pub precision: Precision,
    pub form: Form,
    /// How many f32 regions it is inside.
    pub depth: u8,
    pub descent: Descent,
    pub transposed: bool,
    /// It is a product with a transposed tensor on the right.
    pub summand: bool,
    pub term: Option<Term>,
    /// It is computed from the gradients of parameters alone, as in an optimizer.
    pub of_gradients: bool,
    /// Clones share it, which is how a square is told from any other product.
    pub identity: u64,
}

impl Mark {
    pub fn new(precision: Precision, form: Form, depth: u8) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self {
            precision,
            form,
            depth,
            descent: Descent::Other,
            transposed: false,
            summand: false,
            term: None,
            of_gradients: false,
            identity: NEXT.fetch_add(1, Ordering::Relaxed),
        }
    }

    /// For the same values in another `form`.
    pub fn passed_on(&self, form: Form) -> Self {
        Self {
            descent: self.descent,
            ..Self::new(self.precision, form, self.depth)
        }
    }
}

/// A float tensor of [`Amp`](crate::Amp). Its `dtype` is the type that the program sees.
#[derive(Clone, Debug)]
pub struct AmpTensor<B: BackendTypes> {
    pub(crate) stored: Slot<B::FloatTensorPrimitive>,
    pub(crate) mark: Mark,
    /// Only in a replay.
    #[cfg(feature = "serve")]
    pub(crate) trace: Option<super::trace::Trace<B::FloatTensorPrimitive>>,
}

impl<B: Backend> AmpTensor<B> {
    pub(crate) fn new(stored: B::FloatTensorPrimitive, mark: Mark) -> Self {
        let mut tensor = Self::lacking(Slot::Held(stored));
        tensor.mark = mark;
        tensor
    }

    /// For a slot that holds no tensor.
    pub(crate) fn lacking(stored: Slot<B::FloatTensorPrimitive>) -> Self {
        let mark = Mark::new(Precision::F32, Form::Plain, 0);
        Self {
            stored,
            mark,
            #[cfg(feature = "serve")]
            trace: None,
        }
    }

    /// The type that it is held in.
    pub fn stored_dtype(&self) -> DType {
        self.stored.get().dtype()
    }

    /// The inner backend's tensor, in the type that the program sees.
    pub fn into_inner(self) -> B::FloatTensorPrimitive {
        let dtype = self.dtype();
        self.stored_as(dtype)
    }

    pub(crate) fn stored_as(self, dtype: DType) -> B::FloatTensorPrimitive {
        match self.stored_dtype() == dtype {
            true => self.stored.take(),
            false => cast_on::<B>(self.stored.take(), dtype),
        }
    }
}

impl<B: BackendTypes> TensorMetadata for AmpTensor<B> {
    type Device = AmpDevice<B::Device>;

    fn dtype(&self) -> DType {
        match self.mark.form {
            Form::Plain => self.stored.get().dtype(),
            Form::Half | Form::Deferred => DType::F32,
        }
    }

    fn shape(&self) -> Shape {
        self.stored.get().shape()
    }

    fn rank(&self) -> usize {
        self.stored.get().rank()
    }

    fn device(&self) -> Self::Device {
        AmpDevice::new(self.stored.get().device(), self.mark.precision)
    }

    fn can_mut(&self) -> bool {
        self.stored.get().can_mut()
    }
}

/// An integer, boolean or quantized tensor, which only has to remember its device's precision.
#[derive(Clone, Debug)]
pub struct Carried<T> {
    pub(crate) inner: Slot<T>,
    pub(crate) precision: Precision,
}

impl<T> Carried<T> {
    pub(crate) fn new(inner: T, precision: Precision) -> Self {
        let inner = Slot::Held(inner);
        Self { inner, precision }
    }

    /// For a slot that holds no tensor.
    pub(crate) fn lacking(inner: Slot<T>) -> Self {
        let precision = Precision::F32;
        Self { inner, precision }
    }
}

impl<T: TensorMetadata> TensorMetadata for Carried<T> {
    type Device = AmpDevice<T::Device>;

    fn dtype(&self) -> DType {
        self.inner.get().dtype()
    }

    fn shape(&self) -> Shape {
        self.inner.get().shape()
    }

    fn rank(&self) -> usize {
        self.inner.get().rank()
    }

    fn device(&self) -> Self::Device {
        AmpDevice::new(self.inner.get().device(), self.precision)
    }

    fn can_mut(&self) -> bool {
        self.inner.get().can_mut()
    }
}
