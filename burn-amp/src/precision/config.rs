use std::collections::HashSet;

use burn::module::{Module, ParamGroup};
use burn::tensor::DType;
use burn_amp_core::config;

use super::{MixedPrecision, Policy};
use crate::diagnose::Warning;
use crate::dtype::Precision;
use crate::error::Result;
use crate::params::survey::Survey;
use crate::scale::LossScalerConfig;
use crate::scaler::LossScaler;

config! {
    /// Settings of a [`MixedPrecision`] wrapper, which runs the whole module in `precision`.
    MixedPrecisionConfig(precision: Precision) version 3 {
        /// Keeps the f32 values of frozen weights on the host, so that the device holds them only in half: 2 bytes each, and
        /// not 6. A weight that comes in the half type needs no copy at all. Default: on.
        ///
        /// Whatever needs those values copies them to the device for as long as it does: `finish`, `masters`, and any visitor or
        /// mapper. Turn it off if each step calls `masters`. It changes nothing where the module is in f32, since there is no second copy.
        frozen_on_host: bool = true => with_frozen_on_host; since 2,
        /// Keeps the working copy in half on Burn's CPU backend, where it is f32 otherwise. Default: off.
        ///
        /// That shows whether a run's values fit the precision, without a GPU. It is not for training: that backend also sums in half,
        /// so some gradients are wrong, and it is slower than in f32.
        half_on_cpu: bool = false => with_half_on_cpu; since 3,
        precision: Precision,
        /// Sets the loss scaling. Bf16 and F32 fix the scale at 1, whatever is set here.
        scaler: LossScalerConfig = LossScalerConfig::new() => with_scaler,
        f32_groups: Vec<ParamGroup> = Vec::new(),
    }
}

impl MixedPrecisionConfig {
    /// Keeps the parameters in `group` in f32. Burn never mixes types, so the module's `forward`
    /// must cast what goes into those layers and what comes out. May be called more than once. A group that
    /// names nothing draws a warning.
    #[must_use]
    pub fn with_f32_group(mut self, group: ParamGroup) -> Self {
        self.f32_groups.push(group);
        self
    }

    /// Wraps `module`. Clones of it keep their weights, and cost next to nothing, so pass one if you want
    /// the module back after an error.
    ///
    /// A module without autodiff is wrapped for inference: only its half weights are kept, and `step`
    /// is an error.
    ///
    /// On an autocast device the module stays in f32, since the device does the casting. It also does, with one line that says why,
    /// where half tensors would be summed in half: on the CPU, or on a GPU that was used before [`install`](crate::install).
    /// [`MixedPrecision::computes_in`] tells.
    ///
    /// # Errors
    ///
    /// If a setting is invalid, the device lacks the precision, or a layer or parameter cannot be
    /// trained in it. The error gives the path and the fix.
    pub fn init<M: Module>(&self, module: M) -> Result<MixedPrecision<M>> {
        // Burn makes a module's parameters when they are first used, which may be now.
        _ = crate::device::opmath::install();
        let survey = Survey::of(&module, &self.f32_groups, &HashSet::new());
        let device = survey.device()?;
        survey.check_parameters()?;
        let mut policy = Policy {
            precision: self.precision,
            stored: Precision::F32,
            groups: self.f32_groups.clone(),
            kept: HashSet::new(),
            frozen_on_host: self.frozen_on_host,
            is_mapped_often: false,
            half_on_cpu: self.half_on_cpu,
            inference: !survey.has_autodiff(),
            refusal: None,
            untied: None,
            is_replay: false,
            warnings: Default::default(),
        };
        policy.settle_on(&device, &survey)?;

        let scaler = LossScaler::new(self.scaler.scaler(self.precision, &device)?);
        let warnings = &scaler.stepper.scaler.warnings;
        for message in self.f32_groups.iter().filter_map(|it| survey.unmatched(it)) {
            warnings.raise(Warning::UnmatchedGroup, message);
        }
        let default = DType::from(device.settings().float_dtype);
        if policy.stored != Precision::F32 && default != DType::F32 {
            warnings.raise(Warning::HalfDevice, Warning::HalfDevice.to_string());
        }
        Ok(MixedPrecision::narrow(module, survey, policy, scaler))
    }
}
