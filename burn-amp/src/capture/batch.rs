//! What a captured step takes: tensors, and nothing that only the host would know.

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::module::ParamId;
use burn::tensor::{Bool, Int, Tensor};
use burn_amp_core::extension::autodiff::rankless;
use burn_amp_core::extension::{Tensors, plain};

use crate::params::walk::Tracking;
use crate::recompute::{Arguments, Each};

/// A tensor, or a tuple, an array, a `Vec` or an `Option` of batches. It cannot be implemented outside this crate, since a graph would
/// keep the first value of any other field.
#[diagnostic::on_unimplemented(
    note = "a captured step takes tensors, or tuples, arrays, `Vec`s and `Option`s of them. Pass a number as a tensor of one element"
)]
pub trait Batch: Arguments {}

impl<const D: usize> Batch for Tensor<D> {}
impl<const D: usize> Batch for Tensor<D, Int> {}
impl<const D: usize> Batch for Tensor<D, Bool> {}
impl<B: Batch> Batch for Vec<B> {}
impl<B: Batch> Batch for Option<B> {}
impl<B: Batch, const N: usize> Batch for [B; N] {}

macro_rules! tuples {
    ($(($($name:ident),*))+) => {$(impl<$($name: Batch),*> Batch for ($($name,)*) {})+};
}

tuples!(()(A)(A, B)(A, B, C)(A, B, C, D)(A, B, C, D, E)(
    A, B, C, D, E, F
));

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

impl Each for Contents {
    fn float(&mut self, tensor: DispatchTensor) -> DispatchTensor {
        let old = rankless(&tensor);
        match self.exchange(plain(&old), old.is_autodiff()) {
            Some(other) => Tracking::of(&old)
                .apply::<1>(ParamId::from(0), other)
                .into_dispatch(),
            None => tensor,
        }
    }

    fn other(&mut self, mut tensor: DispatchTensor) -> DispatchTensor {
        let autodiff = std::mem::take(&mut tensor.autodiff);
        let other = self.exchange(tensor.clone(), autodiff != Default::default());
        DispatchTensor {
            autodiff,
            ..other.unwrap_or(tensor)
        }
    }

    fn list(&mut self, len: usize) {
        self.marks.push(len);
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
