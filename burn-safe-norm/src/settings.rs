//! The checks that the layers have in common.

use std::fmt::Debug;

use burn::tensor::{DType, Tensor};
use burn_amp_core::Library;

use crate::error::Error;

pub const LIBRARY: Library = Library {
    name: "burn-safe-norm",
    has_kernels: cfg!(feature = "kernels"),
};

pub const BATCH_NORM: Kind = Kind("BatchNorm");
/// The fewest values that have a variance.
pub const MIN_VALUES: usize = 2;

/// The type of a layer, as its errors name it.
#[derive(Clone, Copy)]
pub struct Kind(pub &'static str);

impl Kind {
    pub fn check(
        self,
        field: &'static str,
        value: impl Debug,
        valid: bool,
        expected: &'static str,
    ) -> Result<(), Error> {
        match valid {
            true => Ok(()),
            false => Err(Error::InvalidSetting {
                kind: self.0,
                field,
                value: format!("{value:?}"),
                expected,
            }),
        }
    }

    pub fn check_epsilon(self, epsilon: f64) -> Result<(), Error> {
        // A GPU treats subnormal numbers as zero.
        let positive = epsilon > 0.0 && (epsilon as f32).is_normal();
        self.check("epsilon", epsilon, positive, "positive and finite in f32")
    }

    /// Its type and its device.
    pub fn check_input<const D: usize>(
        self,
        input: &Tensor<D>,
        gamma: &Tensor<1>,
    ) -> Result<(), Error> {
        let (kind, dtype) = (self.0, input.dtype());
        if !matches!(dtype, DType::F32 | DType::F16 | DType::BF16) {
            return Err(Error::Type { kind, dtype });
        }
        let [layer, input] = [gamma.device(), input.device()].map(|it| it.without_autodiff());
        if layer != input {
            let (layer, input) = (format!("{layer:?}"), format!("{input:?}"));
            return Err(Error::Device { kind, layer, input });
        }
        Ok(())
    }
}

/// The settings of a BatchNorm that can also be changed on the layer.
pub fn check_settings(epsilon: f64, momentum: f64, min_values: usize) -> Result<(), Error> {
    BATCH_NORM.check_epsilon(epsilon)?;
    let share = (0.0..=1.0).contains(&momentum);
    BATCH_NORM.check("momentum", momentum, share, "from 0 to 1")?;
    let expected = "at least 2, since one value has no variance";
    BATCH_NORM.check("min_values", min_values, min_values >= MIN_VALUES, expected)
}
