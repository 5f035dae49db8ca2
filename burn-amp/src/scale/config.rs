use burn::tensor::Device;
use burn_amp_core::config;
use serde::{Deserialize, Serialize};

use super::rule::{Settings, State};
use super::{Run, Scaler};
use crate::dtype::Precision;
use crate::error::Result;
use crate::settings::{checked, positive};

/// How the loss scale grows. Under both rules it backs off on an overflow, and keeps its bounds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ScaleRule {
    /// After `growth_interval` applied steps without an overflow, as in PyTorch. Each overflow costs range for that long.
    Classic,
    /// Only while the largest gradient leaves room. It then returns at every step towards the scale that has worked, and
    /// tries a higher one after `growth_interval` steps. So neither a burst nor an occasional NaN costs range for long.
    #[default]
    Headroom,
}

config! {
    /// Settings of a [`LossScaler`](crate::LossScaler).
    LossScalerConfig() version 3 {
        /// The scale of the first step, within the bounds. Default: 2^16.
        init_scale: f32 = 65_536.0 => with_init_scale,
        /// The floor of the scale, which may be below 1. Default: 1.
        min_scale: f32 = 1.0 => with_min_scale,
        /// The ceiling of the scale. Default: 2^24.
        max_scale: f32 = 16_777_216.0 => with_max_scale,
        /// What the scale is multiplied by after enough clean steps. Default: 2.
        growth_factor: f32 = 2.0 => with_growth_factor,
        /// What the scale is multiplied by after an overflow. Default: 0.5.
        backoff_factor: f32 = 0.5 => with_backoff_factor,
        /// Applied steps without an overflow before the scale grows. Default: 2000.
        growth_interval: u32 = 2000 => with_growth_interval,
        /// Overflows since the last growth before the scale backs off. Default: 1.
        hysteresis: u32 = 1 => with_hysteresis,
        /// How far the steps that no scale can mend may outnumber the applied ones before training
        /// stops with an error. `None` never gives up. Default: 50.
        patience: Option<u32> = Some(50) => with_patience,
        /// Clips the global norm of the unscaled gradients. Default: `None`.
        max_grad_norm: Option<f32> = None => with_max_grad_norm,
        /// How the scale grows. Default: [`ScaleRule::Headroom`].
        scale_rule: ScaleRule = ScaleRule::Headroom => with_scale_rule; since 2,
        /// Skips a step whose gradient norm is more than this many standard deviations above the mean of the latest
        /// 128 applied steps. 6 is usual. A lasting rise is accepted after 8 skips. Default: `None`.
        spike_threshold: Option<f32> = None => with_spike_threshold; since 2,
        /// Skips a step whose gradient norm is more than this many times the largest of the latest 128 applied steps.
        /// A lasting rise is accepted after 8 skips. Default: 1000.
        spike_factor: Option<f32> = Some(1000.0) => with_spike_factor; since 3,
    }
}

impl LossScalerConfig {
    /// Fixes the scale, by setting its start and both bounds.
    #[must_use]
    pub fn with_static_scale(self, scale: f32) -> Self {
        self.with_init_scale(scale)
            .with_min_scale(scale)
            .with_max_scale(scale)
    }

    pub(crate) fn scaler(&self, precision: Precision, device: &Device) -> Result<Scaler> {
        let mut settings = self.settings()?;
        let is_within = |scale| (settings.min_scale..=settings.max_scale).contains(&scale);
        let expected = "between `min_scale` and `max_scale`";
        checked("init_scale", self.init_scale, expected, is_within)?;
        if precision == Precision::F16 {
            if crate::device::f16_saturates(device) {
                crate::notice::warn(
                    "this device can round an f16 overflow to 65,504 in place of infinity, so the loss scaler may miss it. \
                     Under autocast, or with half tensors of your own, set a low static scale",
                );
            }
        } else {
            (settings.init_scale, settings.min_scale, settings.max_scale) = (1.0, 1.0, 1.0);
        }
        #[cfg(feature = "kernels")]
        crate::device::speed::warn_if_slow(device, precision);
        let device = device.clone().without_autodiff();
        let state = State {
            scale: settings.init_scale,
            aim: settings.init_scale,
            worked: settings.init_scale,
            hysteresis_tracker: settings.hysteresis,
            ..State::default()
        };
        Ok(Scaler {
            settings,
            precision,
            run: Run::starting_at(&state, &device),
            device,
            warnings: Default::default(),
            skips: Default::default(),
        })
    }

    fn settings(&self) -> Result<Settings> {
        let count = |field, value| checked(field, value, "at least 1", |value: u32| value >= 1);
        let (min, max) = (self.min_scale, self.max_scale);
        let (growth, backoff) = (self.growth_factor, self.backoff_factor);
        let is_invertible =
            |scale: f32| scale > 0.0 && scale.is_normal() && scale.recip().is_normal();
        let is_ceiling = |scale: f32| scale.is_finite() && scale >= min;
        let grows = |factor: f32| factor.is_finite() && factor > 1.0;
        let shrinks = |factor: f32| factor > 0.0 && factor < 1.0;
        let or_zero = |field, value: Option<f32>| value.map_or(Ok(0.0), |it| positive(field, it));
        let above_floor = "finite and at least `min_scale`";
        Ok(Settings {
            init_scale: self.init_scale,
            min_scale: checked("min_scale", min, "between 2^-126 and 2^126", is_invertible)?,
            max_scale: checked("max_scale", max, above_floor, is_ceiling)?,
            growth_factor: checked("growth_factor", growth, "finite and above 1", grows)?,
            backoff_factor: checked("backoff_factor", backoff, "above 0 and below 1", shrinks)?,
            growth_interval: count("growth_interval", self.growth_interval)?,
            hysteresis: count("hysteresis", self.hysteresis)?,
            patience: self.patience.map_or(Ok(0), |it| count("patience", it))?,
            max_grad_norm: or_zero("max_grad_norm", self.max_grad_norm)?,
            headroom: (self.scale_rule == ScaleRule::Headroom).into(),
            spike_threshold: or_zero("spike_threshold", self.spike_threshold)?,
            spike_factor: self.spike_factor.map_or(Ok(0.0), |it| {
                checked("spike_factor", it, "finite and above 1", grows)
            })?,
        })
    }
}
