use std::collections::HashSet;

use burn::module::{Module, ParamGroup};
use serde::{Deserialize, Serialize};

use super::survey::Survey;
use super::{MixedPrecision, Policy};
use crate::error::Result;
use crate::settings::{Version, checked, saved_as_json};
use crate::{LossScalerConfig, Precision};

/// Settings of a [`MixedPrecision`] wrapper.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MixedPrecisionConfig {
    #[serde(default)]
    version: Version,
    precision: Precision,
    #[serde(default)]
    scaler: LossScalerConfig,
    #[serde(default)]
    f32_groups: Vec<ParamGroup>,
}

saved_as_json!(MixedPrecisionConfig);

impl MixedPrecisionConfig {
    /// Runs the whole module in `precision`, with the default loss scaling.
    pub fn new(precision: Precision) -> Self {
        Self {
            version: Version,
            precision,
            scaler: LossScalerConfig::new(),
            f32_groups: Vec::new(),
        }
    }

    /// Sets the loss scaling. Bf16 and F32 fix the scale at 1, whatever is set here.
    #[must_use]
    pub fn with_scaler(mut self, scaler: LossScalerConfig) -> Self {
        self.scaler = scaler;
        self
    }

    /// Keeps the parameters in `group` in f32. Burn never mixes types, so the module's `forward`
    /// must cast what goes into those layers and what comes out. May be called more than once.
    #[must_use]
    pub fn with_f32_group(mut self, group: ParamGroup) -> Self {
        self.f32_groups.push(group);
        self
    }

    /// Wraps `module`, which must be on an autodiff device. Clones of it keep their weights, and
    /// cost next to nothing, so pass one if you want the module back after an error.
    ///
    /// On an autocast device the module stays in f32, since the device does the casting.
    ///
    /// # Errors
    ///
    /// If a setting is invalid, the device lacks the precision, or a layer or parameter cannot be
    /// trained in it. The error gives the path and the fix.
    pub fn init<M: Module>(&self, module: M) -> Result<MixedPrecision<M>> {
        let precision = self.precision;
        let survey = Survey::of(&module, &self.f32_groups, &HashSet::new());
        let device = survey.device()?;
        precision.check_on(&device)?;
        survey.check_parameters()?;
        let autocast = crate::device::autocast(&device);
        checked(
            "precision",
            precision,
            "the one that the device casts to",
            |it| autocast.is_none_or(|theirs| theirs == it),
        )?;
        let stored = autocast.map_or(precision, |_| Precision::F32);
        survey.check_layers(stored, device.settings().float_dtype.into())?;

        let scaler = self.scaler.init_for(precision, &device)?;
        let policy = Policy {
            precision,
            groups: self.f32_groups.clone(),
            kept: HashSet::new(),
        };
        Ok(MixedPrecision::narrow(module, survey, &policy, scaler))
    }
}
