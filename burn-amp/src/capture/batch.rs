//! What a captured step takes: tensors, and nothing that only the host would know.

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::module::ParamId;
use burn::tensor::{Bool, Int, Tensor};
use burn_amp_core::extension::{Tensors, plain};

use crate::params::walk::Tracking;

/// A tensor, or a tuple, an array, a `Vec` or an `Option` of batches. It cannot be implemented outside this crate, since a graph would
/// keep the first value of any other field.
#[diagnostic::on_unimplemented(
    note = "a captured step takes tensors, or tuples, arrays, `Vec`s and `Option`s of them. Pass a number as a tensor of one element"
)]
pub trait Batch: Clone + Send + Sync {
    #[doc(hidden)]
    fn map_tensors(self, contents: &mut Contents) -> Self;
}

/// Collects a batch's tensors, and puts others in their places while it has any.
#[derive(Default)]
pub struct Contents {
    /// Without autodiff.
    pub tensors: Tensors,
    /// The length of each list, and whether each tensor has autodiff.
    pub marks: Vec<usize>,
    replacements: std::vec::IntoIter<DispatchTensor>,
}

impl Contents {
    fn exchange(&mut self, tensor: DispatchTensor, has_autodiff: bool) -> Option<DispatchTensor> {
        self.tensors.push(tensor);
        self.marks.push(has_autodiff.into());
        self.replacements.next()
    }

    pub fn rows(&self) -> usize {
        self.tensors.first().map_or(1, |it| it.shape()[0])
    }
}

pub fn contents(batch: &impl Batch) -> Contents {
    let mut contents = Contents::default();
    batch.clone().map_tensors(&mut contents);
    contents
}

/// A batch like this one, of other tensors.
#[cfg(feature = "kernels")]
pub fn refilled<B: Batch>(batch: &B, tensors: Tensors) -> B {
    batch.clone().map_tensors(&mut Contents {
        replacements: tensors.into_iter(),
        ..Contents::default()
    })
}

impl<const D: usize> Batch for Tensor<D> {
    fn map_tensors(self, contents: &mut Contents) -> Self {
        match contents.exchange(plain(&self), self.is_autodiff()) {
            Some(other) => Tracking::of(&self).apply(ParamId::from(0), other),
            None => self,
        }
    }
}

macro_rules! without_gradients {
    ($($kind:ident),+) => {$(
        impl<const D: usize> Batch for Tensor<D, $kind> {
            fn map_tensors(self, contents: &mut Contents) -> Self {
                let mut tensor = self.into_dispatch();
                let autodiff = std::mem::take(&mut tensor.autodiff);
                let other = contents.exchange(tensor.clone(), autodiff != Default::default());
                Self::from_dispatch(DispatchTensor { autodiff, ..other.unwrap_or(tensor) })
            }
        }
    )+};
}

without_gradients!(Int, Bool);

impl<B: Batch> Batch for Vec<B> {
    fn map_tensors(self, contents: &mut Contents) -> Self {
        contents.marks.push(self.len());
        self.into_iter()
            .map(|it| it.map_tensors(contents))
            .collect()
    }
}

impl<B: Batch> Batch for Option<B> {
    fn map_tensors(self, contents: &mut Contents) -> Self {
        Vec::from_iter(self).map_tensors(contents).pop()
    }
}

impl<B: Batch, const N: usize> Batch for [B; N] {
    fn map_tensors(self, contents: &mut Contents) -> Self {
        self.map(|it| it.map_tensors(contents))
    }
}

macro_rules! tuples {
    ($(($($name:ident $at:tt),*))+) => {$(
        impl<$($name: Batch),*> Batch for ($($name,)*) {
            #[allow(clippy::unused_unit, unused_variables, reason = "one tuple is empty")]
            fn map_tensors(self, contents: &mut Contents) -> Self {
                ($(self.$at.map_tensors(contents),)*)
            }
        }
    )+};
}

tuples! {
    ()
    (A 0)
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
}
