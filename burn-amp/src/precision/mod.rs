//! A module in half precision, with f32 master weights.

mod claim;
mod config;
mod module;
mod policy;
mod shared;

use std::collections::HashSet;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::module::{Module, ParamId};
use burn::tensor::{DType, Device, Tensor};
use burn_amp_core::or_panic;

pub use claim::Claim;
pub use config::MixedPrecisionConfig;
pub use module::Change;
pub(crate) use module::forward_module;
use policy::Policy;
pub use shared::{Wrapped, backward_shared};

use crate::buckets::cast_all;
use crate::device::queue::{end_segment, verify};
use crate::device::tensor::{cast, for_half_module};
use crate::diagnose::Warning;
use crate::dtype::Precision;
use crate::error::{Error, Result};
use crate::gradients::ScaledGradients;
use crate::optim::any::AmpOptimizer;
use crate::params::survey::Survey;
use crate::params::walk::{self, Leaves};
use crate::params::{Masters, Values};
use crate::scale::{AmpLearningRate, StepReport};
use crate::scaler::LossScaler;
use crate::step::{Stepper, Weights};

/// A module that runs in half precision and is updated in f32. See the [crate] for a whole program.
///
/// It dereferences to the half-precision working copy, so the module's own methods and fields work
/// as before. As a Burn [`Module`] it is the f32 masters: `map`, `freeze`, `load_record` and the
/// like act on those and refresh the working copy, and its record is that of the plain module.
/// `valid()` keeps the precision.
#[derive(Clone, Debug)]
#[doc(alias = "O2")]
pub struct MixedPrecision<M> {
    working: M,
    masters: Masters,
    _claim: Claim,
    pub(crate) leaves: Leaves,
    scaler: LossScaler,
    policy: Arc<Policy>,
    /// Why a mapper has had no effect, until a step has returned that or a load has replaced all weights.
    failed_mapper: Option<Error>,
    /// Burn's own loop has been tried on it since its latest step.
    is_bypassed: Arc<AtomicBool>,
    steps_since_mapper: u32,
}

/// Where mappers come at shorter intervals than this, frozen masters stay on the device between them.
const CALM_STEPS: u32 = 10;

impl<M: Module> MixedPrecision<M> {
    fn narrow(module: M, survey: Survey, policy: Policy, mut scaler: LossScaler) -> Self {
        let (mut masters, mut working, mut frozen) = (Values::new(), Values::new(), Vec::new());
        let (stored, mut seen, mut narrowed) = (
            policy.stored.dtype(),
            HashSet::new(),
            [Vec::new(), Vec::new()],
        );
        for found in &survey.found {
            if working.contains_key(&found.id) || seen.contains(&found.id) {
                continue;
            }
            let wide = stored == DType::F32 || survey.is_kept(&found.path);
            let value = if wide {
                found.value.clone()
            } else {
                for_half_module(found.value.clone())
            };
            let dtype = value.dtype();
            // Quantized matrices stay as they are.
            if !dtype.is_float() {
                continue;
            }
            if found.is_running_state && !(wide && dtype.size() < DType::F32.size()) {
                continue;
            }
            if wide {
                working.insert(found.id, cast(value, DType::F32));
                continue;
            }
            seen.insert(found.id);
            let is_trained = found.trained_on.is_some();
            if !policy.inference && policy.offloads() && !is_trained {
                frozen.push((found.id, value.clone()));
            } else if !policy.inference {
                masters.insert(found.id, cast(value.clone(), DType::F32));
            }
            // The first step frees those that it replaces, unless frozen ones share their memory.
            let value = masters.get(&found.id).cloned().unwrap_or(value);
            narrowed[usize::from(is_trained)].push((found.id, value));
        }
        for group in narrowed {
            let (ids, wide): (Vec<_>, _) = group.into_iter().unzip();
            working.extend(ids.into_iter().zip(cast_all(wide, stored)));
        }
        let mut masters = Masters::new(masters);
        for (id, value) in frozen {
            masters.offload(id, value, working[&id].clone());
        }
        // The first forward pass then has the same segments as any later one.
        if let Some(weight) = working.values().next() {
            end_segment(weight.clone());
        }
        let working = walk::replace(module, &working);
        let statistics = &mut scaler.stepper.statistics;
        let device = &scaler.stepper.scaler.device;
        statistics.remember(&working, device);
        Self {
            _claim: Claim::of(&working, &masters),
            working,
            masters,
            leaves: Leaves::default(),
            scaler,
            policy: Arc::new(Policy {
                kept: survey.kept,
                ..policy
            }),
            failed_mapper: None,
            is_bypassed: Arc::default(),
            steps_since_mapper: 0,
        }
    }

    /// The same wrapper around other weights. `load` gets the working copy with running states of its own, and a way to tell from a path
    /// which half type a weight is to have, if any. It returns the new working copy, and its masters.
    pub(crate) fn reloaded<E>(
        &self,
        load: impl FnOnce(M, &dyn Fn(&str) -> Option<DType>) -> Result<(M, Masters), E>,
    ) -> Result<Self, E> {
        let (survey, stored) = (self.survey(), self.stored_dtype());
        let half = |path: &str| (stored != DType::F32 && !survey.is_kept(path)).then_some(stored);
        let (working, mut masters) = load(walk::with_own_states(&self.working), &half)?;
        if self.policy.inference {
            masters = Masters::default();
        }
        let mut scaler = self.scaler.clone();
        scaler
            .stepper
            .statistics
            .remember(&working, self.scaler.device());
        Ok(Self {
            _claim: Claim::of(&working, &masters),
            masters,
            working,
            leaves: Leaves::default(),
            scaler,
            policy: self.policy.clone(),
            failed_mapper: None,
            is_bypassed: Arc::default(),
            steps_since_mapper: 0,
        })
    }

    /// Reads the masters that [`reloaded`](Self::reloaded) has left in their file.
    pub(crate) fn settle(&mut self) -> Result<()> {
        self.masters.settle(self.to_offload())
    }

    /// The working weights whose masters belong on the host.
    fn to_offload(&self) -> Values {
        let mut frozen = self.survey().found;
        frozen.retain(|it| self.policy.frozen_on_host && it.trained_on.is_none());
        frozen.into_iter().map(|it| (it.id, it.value)).collect()
    }

    pub(crate) fn survey(&self) -> Survey {
        Survey::of(&self.working, &self.policy.groups, &self.policy.kept)
    }

    /// The store of the masters, whatever a mapper has done.
    pub(crate) fn masters_as_they_are(&self) -> &Masters {
        &self.masters
    }

    /// The store of the masters, or the reason why the model is not what its user takes it for.
    pub(crate) fn master_store(&self) -> Result<&Masters> {
        self.failed_mapper.clone().map_or(Ok(&self.masters), Err)
    }

    /// The f32 `module` in a wrapper like this one.
    #[cfg(feature = "serve")]
    pub(crate) fn for_replay(&self, module: M, scaler: crate::scale::Scaler) -> Self {
        let survey = Survey::of(&module, &self.policy.groups, &self.policy.kept);
        let policy = Policy {
            is_replay: true,
            ..Policy::clone(&self.policy)
        };
        Self::narrow(module, survey, policy, LossScaler::new(scaler))
    }

    /// The precision that was asked for, which the loss scale follows.
    pub fn precision(&self) -> Precision {
        self.policy.precision
    }

    /// The precision that the module computes in. That is [`precision`](Self::precision), or f32 on a device where half
    /// tensors would also be summed in half, such as the CPU.
    pub fn computes_in(&self) -> Precision {
        crate::device::autocast(self.scaler.device()).unwrap_or(self.policy.stored)
    }

    /// Casts an input to the type of the working copy, which is f32 on the CPU and under autocast.
    pub fn cast<const D: usize>(&self, mut input: Tensor<D>) -> Tensor<D> {
        if self.policy.is_replay {
            let device = self.scaler.device().clone();
            let device = device.with_autodiff_context_from(&input.device());
            if input.device() != device {
                input = input.to_device(&device);
            }
        }
        input.cast(self.stored_dtype())
    }

    /// Whether the working copy would have the same type on `device`.
    pub(crate) fn is_stored_alike_on(&self, device: &Device) -> bool {
        self.policy.stored_on(device) == self.policy.stored
    }

    pub(crate) fn stored_dtype(&self) -> DType {
        self.policy.stored.dtype()
    }

    /// The device, with the module's kind of autodiff.
    pub(crate) fn training_device(&self) -> Device {
        let survey = self.survey();
        let trained = survey.found.iter().find_map(|it| it.trained_on.clone());
        trained.unwrap_or_else(|| self.scaler.device().clone().autodiff())
    }

    /// What a step can change: the trainable parameters and the running states.
    pub(crate) fn changing_ids(&self) -> HashSet<ParamId> {
        let mut found = self.survey().found;
        found.retain(|it| it.is_running_state || it.trained_on.is_some());
        found.retain(|it| it.value.shape().num_elements() > 0);
        found.iter().map(|it| it.id).collect()
    }

    /// What a step changes.
    pub(crate) fn parts_mut(&mut self) -> (Weights<'_, M>, &mut Stepper) {
        self.leaves = Leaves::default();
        self.is_bypassed = Arc::default();
        let (module, masters) = (&mut self.working, &mut self.masters);
        (Weights { module, masters }, &mut self.scaler.stepper)
    }

    pub(crate) fn check_device(&self) -> Result<()> {
        self.policy.refusal.clone().map_or(Ok(()), Err)
    }

    pub(crate) fn check_trainable(&self) -> Result<()> {
        if self.policy.inference {
            return Err(Error::NoAutodiff);
        }
        self.policy.untied.clone().map_or(Ok(()), Err)?;
        self.check_device()
    }

    /// Before a step.
    pub(crate) fn check_ready(&mut self) -> Result<()> {
        self.failed_mapper.take().map_or(Ok(()), Err)?;
        self.check_trainable()
    }

    pub(crate) fn note_step(&mut self) {
        self.masters.note_step();
        self.steps_since_mapper = self.steps_since_mapper.saturating_add(1);
        if self.steps_since_mapper == CALM_STEPS && self.policy.is_mapped_often {
            self.masters.offload_all(self.to_offload());
        }
    }

    /// Scales `loss` and runs the backward pass. A term that is computed from the
    /// [`masters`](Self::masters), such as a weight penalty, counts too. For a loss that feeds several
    /// wrappers, use [`backward_shared`].
    pub fn backward<const D: usize>(&self, loss: Tensor<D>) -> ScaledGradients {
        self.backward_with_inputs::<D, 1, 0>(loss, []).0
    }

    /// As [`backward`](Self::backward), and also returns the gradients of `inputs`, unscaled and in f32, as
    /// for an adversarial example. Call `require_grad` on each before the forward pass: any other gets `None`.
    ///
    /// Where the scale is too high for the batch they are not finite, as the parameters' gradients are.
    /// Only a `step` lowers it, so without steps choose a static scale.
    ///
    #[doc = crate::example::start!()]
    /// let x = Tensor::<2>::ones([1, 2], &device).require_grad();
    /// let loss = model.forward(model.cast(x.clone())).cast(DType::F32).sum() * 1e-7;
    /// let (_, [of_x]) = model.backward_with_inputs(loss, [&x]);
    /// assert!(of_x.unwrap().abs().sum().into_scalar::<f32>() > 0.0);
    /// # Ok::<_, Box<dyn std::error::Error>>(())
    /// ```
    pub fn backward_with_inputs<const D: usize, const E: usize, const N: usize>(
        &self,
        loss: Tensor<D>,
        inputs: [&Tensor<E>; N],
    ) -> (ScaledGradients, [Option<Tensor<E>>; N]) {
        self.scaler
            .backward_with_masters(loss, &self.working, &self.leaves, inputs)
    }

    /// Updates the masters and the working copy, unless the step has to be skipped.
    ///
    /// # Errors
    ///
    /// As [`LossScaler::step`], or if the module was wrapped without autodiff or moved to a device that
    /// `init` would refuse, or a mapper has untied a parameter or found no memory.
    pub fn step(
        &mut self,
        optim: &mut (impl AmpOptimizer + ?Sized),
        lr: impl AmpLearningRate,
        grads: impl Into<ScaledGradients>,
    ) -> Result<()> {
        self.check_ready()?;
        self.note_step();
        let (weights, stepper) = self.parts_mut();
        stepper.step(optim.parts(), lr.into_rate(), weights, grads.into(), None)
    }

    /// The report on the latest step.
    ///
    /// # Errors
    ///
    /// As [`LossScaler::report`], or if the module was moved to a device that `init` would refuse.
    pub fn report(&self) -> Result<StepReport> {
        self.check_device()?;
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
    /// weights, and it shares their memory until the next one. It shares the running statistics, as any clone does: for a
    /// snapshot, keep `masters().valid()`. That also keeps a loss from sending gradients to this model.
    ///
    /// A module that was wrapped without autodiff has no masters, and gives its half weights widened.
    ///
    /// # Panics
    ///
    /// If the masters are sharded, and a rank cannot give its part. If the device has no memory for them, reading them fails.
    pub fn masters(&self) -> M {
        or_panic(self.fetch_masters()).0
    }

    /// The f32 module, and whether the device has had the memory for it.
    fn fetch_masters(&self) -> Result<(M, Result<()>)> {
        if !self.policy.inference {
            let masters = self.masters.values(&self.working, |_| true)?;
            let made = masters
                .iter()
                .filter(|(id, _)| !self.masters.is_at_hand(**id));
            let written = verify(made.map(|it| it.1.clone()).collect(), self.scaler.device());
            // Leaves are kept until the next step, and lost ones would fail every later call.
            let leaves = written
                .as_ref()
                .map_or_else(|_| Leaves::default(), |()| self.leaves.clone());
            return Ok((
                leaves.replace(self.working.clone(), &masters),
                written.map_err(Error::from),
            ));
        }
        let (mut widened, half) = (Values::new(), self.stored_dtype());
        walk::visit(&self.working, &mut |id, _: &str, value: DispatchTensor| {
            widened.extend((value.dtype() == half).then(|| (id, cast(value, DType::F32))));
        });
        let written = verify(widened.values().cloned().collect(), self.scaler.device());
        Ok((
            walk::replace(self.working.clone(), &widened),
            written.map_err(Error::from),
        ))
    }

    fn try_masters(&self) -> Result<M> {
        let (module, written) = self.fetch_masters()?;
        written.map(|()| module)
    }

    /// The size of the masters' buffers on the device. A weight that is in f32 anyway has none.
    pub fn master_bytes(&self) -> usize {
        self.masters.bytes()
    }

    /// Waits for the device, and returns the plain f32 module if training went well.
    ///
    /// # Errors
    ///
    /// As [`report`](Self::report) and [`LossScaler::check`], [`Error::BypassedStep`] if Burn's own loop
    /// was tried on it after its latest step, and [`Error::Parameter`] if a running statistic is not finite. After
    /// [`Error::Execution`] for lack of memory, free some and call it again.
    /// [`masters`](Self::masters) still has the weights.
    pub fn finish(&self) -> Result<M> {
        self.report()?;
        self.scaler.check()?;
        self.master_store()?;
        if self.is_bypassed.load(Ordering::Relaxed) {
            return Err(Error::BypassedStep(Warning::BypassedStep.to_string()));
        }
        self.scaler.restore_statistics(&self.working);
        // `valid` takes in the updates that are still pending.
        Survey::of(&self.working.valid(), &[], &HashSet::new()).check_running_states()?;
        self.try_masters()
    }
}

impl<M> Deref for MixedPrecision<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.working
    }
}
