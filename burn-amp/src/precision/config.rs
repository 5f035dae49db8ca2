use std::collections::HashSet;

use burn::module::{Module, ParamGroup};
use serde::{Deserialize, Serialize};

use super::{MixedPrecision, Policy};
use crate::diagnose::Warning;
use crate::diagnose::hazards;
use crate::dtype::Precision;
use crate::error::Result;
use crate::params::survey::Survey;
use crate::scale::LossScalerConfig;
use crate::settings::{Version, saved_as_json};

/// Settings of a [`MixedPrecision`] wrapper.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MixedPrecisionConfig {
    #[serde(default)]
    version: Version<2>,
    /// Before the scaler's config, which has a version of its own.
    #[serde(default, deserialize_with = "crate::settings::since_2")]
    frozen_on_host: bool,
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
            frozen_on_host: false,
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
    /// must cast what goes into those layers and what comes out. May be called more than once. A group that
    /// names nothing draws a warning.
    #[must_use]
    pub fn with_f32_group(mut self, group: ParamGroup) -> Self {
        self.f32_groups.push(group);
        self
    }

    /// Keeps the f32 values of frozen weights on the host, so that the device holds them only in half: 2 bytes each, and
    /// not 6. That suits LoRA and a frozen backbone. Default: off.
    ///
    /// Whatever needs those values copies them to the device for as long as it does: `finish`, `masters`, a checkpoint,
    /// and any visitor or mapper. It changes nothing in f32 or under autocast, where there is no second copy.
    #[must_use]
    pub fn with_frozen_on_host(mut self, frozen_on_host: bool) -> Self {
        self.frozen_on_host = frozen_on_host;
        self
    }

    /// Wraps `module`. Clones of it keep their weights, and cost next to nothing, so pass one if you want
    /// the module back after an error. It warns of layers that go wrong in the precision.
    ///
    /// A module without autodiff is wrapped for inference: only its half weights are kept, and `step`
    /// is an error.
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
        survey.check_parameters()?;
        let stored = survey.check_on(&device, precision)?;

        let scaler = self.scaler.init_for(precision, &device)?;
        for message in self.f32_groups.iter().filter_map(|it| survey.unmatched(it)) {
            scaler
                .scaler
                .warnings
                .raise(Warning::UnmatchedGroup, message);
        }
        for (warning, message) in hazards::of(&module, &survey, stored, &device) {
            scaler.scaler.warnings.raise(warning, message);
        }
        let policy = Policy {
            precision,
            groups: self.f32_groups.clone(),
            kept: HashSet::new(),
            frozen_on_host: self.frozen_on_host,
            inference: !survey.has_autodiff(),
            refusal: None,
            is_replay: false,
        };
        Ok(MixedPrecision::narrow(module, survey, policy, scaler))
    }
}
