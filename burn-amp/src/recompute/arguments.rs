//! Values whose tensors can all be found.

use burn::backend::DispatchTensor;
use burn::tensor::{Bool, DType, Device, Int, Tensor};

/// What a block under [`recompute`](crate::recompute()) takes and returns: a tensor, a number, a `bool` or a string, or a tuple, an
/// array, a `Vec` or an `Option` of those. It cannot be implemented outside this crate, since a tensor that stayed hidden could block the
/// backward pass.
#[diagnostic::on_unimplemented(
    note = "pass tensors, numbers, `bool`s and strings, or tuples, arrays, `Vec`s and `Option`s of them. Build any other type inside the block"
)]
pub trait Arguments: Clone + Send + Sync {
    #[doc(hidden)]
    fn map_tensors(self, each: &mut dyn Each) -> Self;
}

/// Sees the parts of a value in order, and gives the tensors that take their places.
pub trait Each {
    fn float(&mut self, tensor: DispatchTensor) -> DispatchTensor;

    /// An integer tensor or a mask.
    fn other(&mut self, tensor: DispatchTensor) -> DispatchTensor {
        tensor
    }

    /// The start of a `Vec` or an `Option`.
    fn list(&mut self, _len: usize) {}
}

impl<F: FnMut(DispatchTensor) -> DispatchTensor> Each for F {
    fn float(&mut self, tensor: DispatchTensor) -> DispatchTensor {
        self(tensor)
    }
}

macro_rules! tensors {
    ($($tensor:ty => $method:ident),+) => {$(
        impl<const D: usize> Arguments for $tensor {
            fn map_tensors(self, each: &mut dyn Each) -> Self {
                Self::from_dispatch(each.$method(self.into_dispatch()))
            }
        }
    )+};
}

tensors!(Tensor<D> => float, Tensor<D, Int> => other, Tensor<D, Bool> => other);

macro_rules! constants {
    ($($type:ty),+) => {$(
        impl Arguments for $type {
            fn map_tensors(self, _: &mut dyn Each) -> Self {
                self
            }
        }
    )+};
}

constants!(
    (),
    bool,
    usize,
    u32,
    u64,
    i32,
    i64,
    f32,
    f64,
    &'static str,
    String,
    DType,
    Device
);

impl<A: Arguments> Arguments for Vec<A> {
    fn map_tensors(self, each: &mut dyn Each) -> Self {
        each.list(self.len());
        self.into_iter().map(|it| it.map_tensors(each)).collect()
    }
}

impl<A: Arguments> Arguments for Option<A> {
    fn map_tensors(self, each: &mut dyn Each) -> Self {
        Vec::from_iter(self).map_tensors(each).pop()
    }
}

impl<A: Arguments, const N: usize> Arguments for [A; N] {
    fn map_tensors(self, each: &mut dyn Each) -> Self {
        self.map(|it| it.map_tensors(each))
    }
}

macro_rules! tuples {
    ($(($($name:ident $at:tt),+))+) => {$(
        impl<$($name: Arguments),+> Arguments for ($($name,)+) {
            fn map_tensors(self, each: &mut dyn Each) -> Self {
                ($(self.$at.map_tensors(each),)+)
            }
        }
    )+};
}

tuples! {
    (A 0)
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
}
