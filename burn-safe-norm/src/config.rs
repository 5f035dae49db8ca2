use burn::module::{Param, RunningState};
use burn::tensor::{DType, Device, Tensor};
use burn_amp_core::{KeepF32, config, or_panic};

use crate::error::Error;
use crate::layer::BatchNorm;
use crate::settings::{BATCH_NORM, MIN_VALUES, check_settings};

config! {
    /// Settings of a [`BatchNorm`]. The first three are those of Burn's layer.
    BatchNormConfig(num_features: usize) version 1 {
        /// The number of channels.
        pub num_features: usize,
        /// Added to the variance before its root is taken. Default: 1e-5.
        pub epsilon: f64 = 1e-5 => with_epsilon,
        /// The share of each batch in the running statistics, from 0 to 1. Default: 0.1.
        pub momentum: f64 = 0.1 => with_momentum,
        /// A batch with fewer values per channel is normalized with the running statistics. Default: 2, the lowest allowed.
        min_values: usize = MIN_VALUES => with_min_values,
        /// Gives the running variance Bessel's correction, as PyTorch does. Default: off, as in Burn.
        unbiased_running_var: bool = false => with_unbiased_running_var,
    }
}

impl BatchNormConfig {
    /// A layer with f32 parameters and statistics, whatever the default type of `device` is.
    ///
    /// # Panics
    ///
    /// Where [`try_init`](Self::try_init) returns an error, as Burn's layer does.
    #[track_caller]
    pub fn init(&self, device: &Device) -> BatchNorm {
        or_panic(self.try_init(device))
    }

    /// As [`init`](Self::init), for settings that come from a file or a user.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidSetting`] names the first setting that is out of range.
    pub fn try_init(&self, device: &Device) -> Result<BatchNorm, Error> {
        let channels = self.num_features;
        BATCH_NORM.check("num_features", channels, channels >= 1, "at least 1")?;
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
