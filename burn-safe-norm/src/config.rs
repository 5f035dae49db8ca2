use burn::module::{Param, RunningState};
use burn::tensor::{DType, Device, Tensor};
use serde::{Deserialize, Serialize};

use crate::module::KeepF32;
use crate::settings::{Kind, epsilon, known_version, saved_as_json, version};
use crate::{BatchNorm, Error};

pub const KIND: Kind = Kind("BatchNorm");

/// Settings of a [`BatchNorm`]. The first three are those of Burn's layer.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BatchNormConfig {
    #[serde(default = "version", deserialize_with = "known_version")]
    version: u64,
    /// The number of channels.
    pub num_features: usize,
    /// See [`with_epsilon`](Self::with_epsilon).
    #[serde(default = "epsilon")]
    pub epsilon: f64,
    /// See [`with_momentum`](Self::with_momentum).
    #[serde(default = "momentum")]
    pub momentum: f64,
    #[serde(default = "min_values")]
    min_values: usize,
    #[serde(default)]
    unbiased_running_var: bool,
}

saved_as_json!(BatchNormConfig);

fn momentum() -> f64 {
    0.1
}

pub fn min_values() -> usize {
    2
}

impl BatchNormConfig {
    /// The default settings for input with `num_features` channels.
    pub fn new(num_features: usize) -> Self {
        Self {
            version: version(),
            num_features,
            epsilon: epsilon(),
            momentum: momentum(),
            min_values: min_values(),
            unbiased_running_var: false,
        }
    }

    /// Added to the variance before its root is taken. Default: 1e-5.
    #[must_use]
    pub fn with_epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// The share of each batch in the running statistics, from 0 to 1. Default: 0.1.
    #[must_use]
    pub fn with_momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// A batch with fewer values per channel is normalized with the running statistics. Default: 2,
    /// the lowest allowed.
    #[must_use]
    pub fn with_min_values(self, min_values: usize) -> Self {
        Self { min_values, ..self }
    }

    /// Gives the running variance Bessel's correction, as PyTorch does. Default: off, as in Burn.
    #[must_use]
    pub fn with_unbiased_running_var(self, unbiased_running_var: bool) -> Self {
        Self {
            unbiased_running_var,
            ..self
        }
    }

    /// A layer with f32 parameters and statistics, whatever the default type of `device` is.
    ///
    /// # Panics
    ///
    /// Where [`try_init`](Self::try_init) returns an error, as Burn's layer does.
    #[track_caller]
    pub fn init(&self, device: &Device) -> BatchNorm {
        match self.try_init(device) {
            Ok(layer) => layer,
            Err(error) => panic!("{error}"),
        }
    }

    /// As [`init`](Self::init), for settings that come from a file or a user.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidSetting`] names the first setting that is out of range.
    pub fn try_init(&self, device: &Device) -> Result<BatchNorm, Error> {
        let channels = self.num_features;
        KIND.check("num_features", channels, channels >= 1, "at least 1")?;
        check_settings(self.epsilon, self.momentum, self.min_values)?;

        let ones = || Tensor::ones([channels], (device, DType::F32));
        let zeros = || Tensor::zeros([channels], (device, DType::F32));
        Ok(BatchNorm {
            gamma: Param::from_tensor(ones()),
            beta: Param::from_tensor(zeros()),
            training: Param::from_bool(true),
            running_mean: RunningState::new(zeros()),
            running_var: RunningState::new(ones()),
            momentum: self.momentum,
            epsilon: self.epsilon,
            min_values: self.min_values,
            unbiased_running_var: self.unbiased_running_var,
            keep_f32: KeepF32,
            history: Default::default(),
        })
    }
}

/// These can also be changed on the layer.
pub fn check_settings(epsilon: f64, momentum: f64, min_values: usize) -> Result<(), Error> {
    KIND.check_epsilon(epsilon)?;
    let share = (0.0..=1.0).contains(&momentum);
    KIND.check("momentum", momentum, share, "from 0 to 1")?;
    let expected = "at least 2, since one value has no variance";
    KIND.check("min_values", min_values, min_values >= 2, expected)
}
