use std::fmt;

use burn::tensor::{DType, Device, bf16, f16};
use serde::{Deserialize, Serialize};

/// The floating-point type that a model computes in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// IEEE half precision. Its range is narrow, so the loss is scaled dynamically.
    F16,
    /// Brain floating point. It has the range of f32, so the scale is fixed at 1.
    Bf16,
    /// Full precision, with the scale fixed at 1. Bad steps are still skipped and diagnosed.
    F32,
}

impl Precision {
    /// Burn's name for this type.
    pub fn dtype(self) -> DType {
        match self {
            Self::F16 => DType::F16,
            Self::Bf16 => DType::BF16,
            Self::F32 => DType::F32,
        }
    }

    /// The largest finite value.
    pub(crate) fn largest(self) -> f32 {
        match self {
            Self::F16 => f16::MAX.to_f32(),
            Self::Bf16 => bf16::MAX.to_f32(),
            Self::F32 => f32::MAX,
        }
    }

    /// The smallest normal value, and the smallest of all.
    pub(crate) fn smallest(self) -> (f32, f32) {
        match self {
            Self::F16 => (f16::MIN_POSITIVE.into(), f16::from_bits(1).into()),
            Self::Bf16 => (f32::MIN_POSITIVE, bf16::from_bits(1).into()),
            Self::F32 => (f32::MIN_POSITIVE, f32::from_bits(1)),
        }
    }

    /// How often a finite `size` other than zero can be doubled in this type.
    pub(crate) fn bits_above(self, size: f32) -> Option<f32> {
        Some(self.largest().log2() - size.log2()).filter(|bits| bits.is_finite())
    }

    /// The precisions that `device` can compute in.
    pub fn supported_by(device: &Device) -> Vec<Self> {
        let all = [Self::F16, Self::Bf16, Self::F32].into_iter();
        all.filter(|precision| device.supports_dtype(precision.dtype()))
            .collect()
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.dtype().name())
    }
}
