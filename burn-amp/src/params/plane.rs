//! The kinds of buffer that a flat store has.

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Device, Int, Tensor};

use super::compact::{GROUP, scale_words};
use crate::device::tensor::flatten;

/// A buffer with something for each weight: an f32 value, or a share of some [compact](super::compact) words.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Plane {
    pub dtype: DType,
    /// Its elements for a [`GROUP`] of weights.
    per_group: usize,
}

impl Plane {
    pub const FLOATS: Self = Self {
        dtype: DType::F32,
        per_group: GROUP,
    };
    pub const CORRECTIONS: Self = Self::words(GROUP / 2);

    const fn words(per_group: usize) -> Self {
        Self {
            dtype: DType::I32,
            per_group,
        }
    }

    pub fn of_masters(compact: bool) -> Self {
        [Self::FLOATS, Self::CORRECTIONS][usize::from(compact)]
    }

    /// One for each moment, or else the codes of them all and the scales.
    pub fn of_moments(moments: usize, compact: bool) -> Vec<Self> {
        match compact && moments > 0 {
            true => vec![
                Self::words(moments * GROUP / 4),
                Self::words(scale_words(moments)),
            ],
            false => vec![Self::FLOATS; moments],
        }
    }

    /// Its elements for so many weights.
    pub fn len(self, weights: usize) -> usize {
        match self.dtype {
            DType::F32 => weights,
            _ => weights.div_ceil(GROUP).saturating_mul(self.per_group),
        }
    }

    /// A buffer of zeros for so many weights.
    pub fn zeros(self, weights: usize, device: &Device) -> DispatchTensor {
        let (len, options) = ([self.len(weights)], (device, self.dtype));
        match self.dtype {
            DType::F32 => Tensor::<1>::zeros(len, options).into_dispatch(),
            _ => Tensor::<1, Int>::zeros(len, options).into_dispatch(),
        }
    }

    /// Puts `part` into the buffer `whole`, from the weight `first` on.
    pub fn write(
        self,
        whole: DispatchTensor,
        first: usize,
        part: DispatchTensor,
    ) -> DispatchTensor {
        let range = self.len(first)..self.len(first) + part.shape().num_elements();
        if self.dtype == DType::F32 {
            let whole = Tensor::<1>::from_dispatch(whole);
            return whole.slice_assign(range, flatten(part)).into_dispatch();
        }
        let [whole, part] = [whole, part].map(Tensor::<1, Int>::from_dispatch);
        whole.slice_assign(range, part).into_dispatch()
    }
}
