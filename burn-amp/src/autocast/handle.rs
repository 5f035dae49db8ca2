//! How tensors pass to and from Burn's interpreter, which is what runs a server's operations.
//!
//! Fusion in Burn 0.22 describes a float's `permute` and `flip` and a boolean's `permute` as operations on
//! integers, and an integer `matmul` as one on floats. The interpreter believes it. So a tensor that is
//! asked for as another kind goes in disguise, and those operations look under it.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use burn::backend::Backend;
use burn_ir::{BackendIr, HandleKind, TensorHandle};

use super::Amp;
use super::failure::Slot;
use super::tensor::{AmpTensor, Carried};

#[derive(Clone)]
pub struct Handle<B: Backend>(pub(crate) HandleKind<Amp<B>>);

impl<B: Backend> Handle<B> {
    /// What `slot` really holds, if that is a tensor of another kind.
    pub(super) fn under<T>(slot: &Slot<T>) -> Option<HandleKind<Amp<B>>> {
        match slot {
            Slot::Mislabelled(tensor) => tensor.0.downcast_ref().cloned(),
            _ => None,
        }
    }
}

/// The disguise of `tensor`, for a `slot` of any kind.
pub fn disguised<B: Backend, T>(tensor: HandleKind<Amp<B>>) -> Slot<T> {
    Slot::Mislabelled(Arc::new(AssertUnwindSafe(Box::new(tensor))))
}

macro_rules! kinds {
    ($($tensor:ident, $handle:ident: $kind:ident, $type:ident, $wrapper:ident.$slot:ident;)+) => {$(
        fn $tensor(handle: TensorHandle<Handle<B>>) -> Self::$type {
            match handle.handle.0 {
                HandleKind::$kind(tensor) => tensor,
                other => $wrapper::lacking(disguised(other)),
            }
        }

        fn $handle(tensor: Self::$type) -> Handle<B> {
            Handle(Handle::under(&tensor.$slot).unwrap_or(HandleKind::$kind(tensor)))
        }
    )+};
}

impl<B: BackendIr> BackendIr for Amp<B> {
    type Handle = Handle<B>;

    kinds! {
        float_tensor, float_tensor_handle: Float, FloatTensorPrimitive, AmpTensor.stored;
        int_tensor, int_tensor_handle: Int, IntTensorPrimitive, Carried.inner;
        bool_tensor, bool_tensor_handle: Bool, BoolTensorPrimitive, Carried.inner;
        quantized_tensor, quantized_tensor_handle: Quantized, QuantizedTensorPrimitive, Carried.inner;
    }
}
