use std::fmt;

use burn::tensor::{DType, Device, Tensor};
use serde::{Deserialize, Serialize};

use crate::Error;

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

    /// The precisions that `device` can compute in.
    pub fn supported_by(device: &Device) -> Vec<Self> {
        let all = [Self::F16, Self::Bf16, Self::F32].into_iter();
        all.filter(|precision| device.supports_dtype(precision.dtype()))
            .collect()
    }

    pub(crate) fn check_on(self, device: &Device) -> Result<(), Error> {
        match Self::supported_by(device) {
            supported if supported.contains(&self) => Ok(()),
            supported => Err(Error::UnsupportedPrecision {
                precision: self,
                supported,
            }),
        }
    }
}

/// Vulkan lets a driver round what overflows f16 to 65,504, and no scaler can see that.
pub fn warn_if_f16_saturates(device: &Device) {
    let saturates = |len: usize| {
        let large = Tensor::<1>::from_data(&[1e5f32; 4][..len], (device, DType::F32));
        let narrowed = large.cast(DType::F16).try_into_vec_as::<f32>();
        narrowed.is_ok_and(|values| values.iter().any(|value| value.is_finite()))
    };
    if device.supports_dtype(DType::F16) && [1, 4].into_iter().any(saturates) {
        crate::notice::warn(
            "this device can round an f16 overflow to 65,504 in place of infinity, so the loss scaler \
             may miss it. Set a low static scale, or use f32",
        );
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.dtype().name())
    }
}
