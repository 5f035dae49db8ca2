//! A module in half precision, with f32 master weights.

mod config;
mod module;
mod shared;
mod survey;

use std::collections::HashSet;
use std::ops::Deref;
use std::sync::Arc;

use burn::backend::TensorMetadata;
use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::{Module, ParamGroup, ParamId};
use burn::tensor::{DType, Device, Tensor};

pub use config::MixedPrecisionConfig;
pub use module::KeepF32;
pub use shared::{Wrapped, backward_shared};

use crate::error::Result;
use crate::ops::tensor::cast;
use crate::scaler::Values;
use crate::{AmpOptimizer, LossScaler, Precision, ScaledGradients, StepReport, walk};
use survey::Survey;

/// A module that runs in half precision and is updated in f32. See the [crate] for a whole program.
///
/// It dereferences to the half-precision working copy, so the module's own methods and fields work
/// as before. As a Burn [`Module`] it is the f32 masters: `map`, `freeze`, `load_record` and the
/// like act on those and refresh the working copy, and its record is that of the plain module.
/// `valid()` keeps the precision.
#[derive(Clone, Debug)]
pub struct MixedPrecision<M> {
    working: M,
    /// The f32 value of each parameter that is narrower in `working`.
    masters: Values,
    scaler: LossScaler,
    policy: Arc<Policy>,
}

/// Which parameters get which type.
#[derive(Debug)]
struct Policy {
    precision: Precision,
    groups: Vec<ParamGroup>,
    /// The paths that have been kept in f32. Loading a record changes ids, and so what a group of
    /// ids matches.
    kept: HashSet<String>,
}

impl Policy {
    /// The type of the working copy.
    fn stored_on(&self, device: &Device) -> DType {
        crate::device::autocast(device).map_or(self.precision.dtype(), |_| DType::F32)
    }
}

impl<M: Module> MixedPrecision<M> {
    fn narrow(module: M, survey: Survey, policy: &Policy, scaler: LossScaler) -> Self {
        let (mut masters, mut working) = (Values::new(), Values::new());
        let stored = policy.stored_on(scaler.device());
        for found in &survey.found {
            // Quantized weights stay as they are.
            if working.contains_key(&found.id) || !found.value.dtype().is_float() {
                continue;
            }
            let wide = stored == DType::F32 || survey.is_kept(&found.path);
            let dtype = found.value.dtype();
            if found.is_running_state && !(wide && dtype.size() < DType::F32.size()) {
                continue;
            }
            let master = cast(found.value.clone(), DType::F32);
            if wide {
                working.insert(found.id, master);
            } else {
                working.insert(found.id, cast(master.clone(), stored));
                masters.insert(found.id, master);
            }
        }
        Self {
            working: walk::replace(module, &working),
            masters,
            scaler,
            policy: Arc::new(Policy {
                precision: policy.precision,
                groups: policy.groups.clone(),
                kept: survey.into_kept(),
            }),
        }
    }

    /// The precision that the module computes in.
    pub fn precision(&self) -> Precision {
        self.policy.precision
    }

    /// Casts an input to the type of the working copy.
    pub fn cast<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        input.cast(self.stored_dtype())
    }

    pub(crate) fn stored_dtype(&self) -> DType {
        self.policy.stored_on(self.scaler.device())
    }

    /// The device, with the module's kind of autodiff, and the ids of what a step can change.
    pub(crate) fn layout(&self) -> (Device, HashSet<ParamId>) {
        let survey = Survey::of(&self.working, &[], &HashSet::new());
        let trained = survey.found.iter().find_map(|it| it.trained_on.clone());
        let changing = survey.found.iter().filter(|it| {
            (it.is_running_state || it.trained_on.is_some()) && it.value.shape().num_elements() > 0
        });
        (
            trained.unwrap_or_else(|| self.scaler.device().clone().autodiff()),
            changing.map(|it| it.id).collect(),
        )
    }

    /// Scales `loss` and runs the backward pass. Compute the loss in f32. For a loss that feeds
    /// several wrappers, use [`backward_shared`].
    pub fn backward<const D: usize>(&self, loss: Tensor<D>) -> ScaledGradients {
        self.scaler.backward(loss, &self.working)
    }

    /// Updates the masters and the working copy, unless the step has to be skipped.
    ///
    /// # Errors
    ///
    /// As [`LossScaler::step`].
    pub fn step(
        &mut self,
        optim: &mut impl AmpOptimizer,
        lr: impl Into<ModuleLearningRate>,
        grads: impl Into<ScaledGradients>,
    ) -> Result<()> {
        let weights = (&mut self.working, &mut self.masters);
        self.scaler
            .step_with_masters(optim, &lr.into(), weights, grads.into())
    }

    /// The report on the latest step.
    ///
    /// # Errors
    ///
    /// As [`LossScaler::report`].
    pub fn report(&self) -> Result<StepReport> {
        self.scaler.report()
    }

    /// The loss scaler, whose state belongs in a checkpoint beside the module's record.
    pub fn scaler(&self) -> &LossScaler {
        &self.scaler
    }

    /// The loss scaler, to load its state or clear a divergence.
    pub fn scaler_mut(&mut self) -> &mut LossScaler {
        &mut self.scaler
    }

    /// The plain f32 module as it is now, also after a divergence. Later steps do not change its
    /// weights, and no data is copied. It shares the running statistics, as any clone does: for a
    /// snapshot, keep `masters().valid()`.
    pub fn masters(&self) -> M {
        walk::replace(self.working.clone(), &self.masters)
    }

    /// Waits for the device, and returns the plain f32 module if training went well.
    ///
    /// # Errors
    ///
    /// [`Error::Diverged`](crate::Error::Diverged) if training diverged, however recently.
    /// [`masters`](Self::masters) then has the last good weights.
    /// [`Error::Parameter`](crate::Error::Parameter) if a running statistic is not finite.
    pub fn finish(&self) -> Result<M> {
        self.scaler.check()?;
        // `valid` takes in the updates that are still pending.
        Survey::of(&self.working.valid(), &[], &HashSet::new()).check_running_states()?;
        Ok(self.masters())
    }
}

impl<M> Deref for MixedPrecision<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.working
    }
}
