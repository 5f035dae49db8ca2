//! The kinds of buffer that a flat store has.

use burn::backend::DispatchTensor;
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

    /// A buffer for `weights` that has each of `parts` from that weight on, and zeros elsewhere.
    pub fn filled(
        self,
        weights: usize,
        parts: impl Iterator<Item = (usize, DispatchTensor)>,
        device: &Device,
    ) -> DispatchTensor {
        let (len, options) = ([self.len(weights)], (device, self.dtype));
        let parts = parts.map(|(first, part)| (self.len(first), part));
        if self.dtype == DType::F32 {
            let parts = parts.map(|(at, part)| (at, flatten(part)));
            let write = |whole: Tensor<1>, (at, part): (usize, Tensor<1>)| {
                whole.slice_assign(at..at + part.dims()[0], part)
            };
            let whole = parts.fold(Tensor::zeros(len, options), write);
            return whole.into_dispatch();
        }
        let parts = parts.map(|(at, part)| (at, Tensor::from_dispatch(part)));
        let write = |whole: Tensor<1, Int>, (at, part): (usize, Tensor<1, Int>)| {
            whole.slice_assign(at..at + part.dims()[0], part)
        };
        let whole = parts.fold(Tensor::zeros(len, options), write);
        whole.into_dispatch()
    }
}
