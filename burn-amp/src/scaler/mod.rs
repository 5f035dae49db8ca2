//! The loss scaler. The rule that it follows is in [`crate::rule`].

mod all_reduce;
mod backward;
mod config;
mod gradients;
mod health;
mod journal;
mod record;
mod repair;
mod report;
mod step;
mod stock;
mod watch;

use std::collections::BTreeMap;
use std::sync::Arc;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::{Module, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::{Device, Tensor};

#[cfg(feature = "train")]
pub(crate) use backward::Source;
pub(crate) use backward::{ScaledLoss, WithMasters};
pub use config::LossScalerConfig;
pub use gradients::{ScaledGradients, UnscaledGradients};
pub use record::LossScalerRecord;
pub use report::{Outcome, StepReport, Warning};
pub use step::AmpOptimizer;
pub(crate) use step::{Done, Job, Trained, Updater, Values};

use crate::error::{Error, Result};
use crate::rule::{Settings, State};
use crate::walk::Leaves;
use crate::{Divergence, Precision};
use health::Health;
use journal::Journal;
use watch::{Step, Watch};

/// Dynamic loss scaling between a floor and a ceiling, with its state on the device.
///
/// [`MixedPrecision`](crate::MixedPrecision) has one inside. Use one directly with a module whose
/// weights are f32: one on an autocast device, or one that casts to half in its own `forward`.
///
/// ```
/// use burn::nn::LinearConfig;
/// use burn::optim::SgdConfig;
/// use burn::tensor::Tensor;
/// use burn_amp::{BackendChoice, DeviceSet, LossScalerConfig, Outcome};
///
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let device = DeviceSet::find(BackendChoice::Auto)?.first()?.autodiff();
/// let mut model = LinearConfig::new(2, 1).init(&device);
/// let mut optim = SgdConfig::new().init();
/// let mut scaler = LossScalerConfig::new().init(&device)?;
///
/// let loss = model.forward(Tensor::<2>::full([1, 2], f32::NAN, &device)).sum();
/// let grads = scaler.backward(loss, &model);
/// scaler.step(&mut optim, 0.1, &mut model, grads)?;
///
/// assert_eq!(scaler.report()?.outcome(), Some(Outcome::BadLoss));
/// scaler.check()?;
/// # Ok(())
/// # }
/// ```
///
/// One scaler can serve several optimizers. It tells them apart by the module given to
/// [`backward`](Self::backward), or the group given to [`ScaledGradients::split_off`], and counts
/// stalled steps for each, so that a healthy one cannot hide a stuck one.
#[derive(Clone, Debug)]
pub struct LossScaler {
    settings: Settings,
    init_scale: f32,
    precision: Precision,
    /// Without autodiff.
    device: Device,
    trail: Trail,
    journal: Journal,
    statistics: repair::Statistics,
}

/// The steps that the next one builds on. A record never changes, so clones are independent.
#[derive(Clone, Debug)]
struct Trail {
    scale: Tensor<1>,
    /// Where an optimizer that has not stepped yet takes its own counts from.
    start: Arc<Step>,
    latest: Arc<Step>,
    /// Each optimizer's latest step.
    optimizers: BTreeMap<u64, Arc<Step>>,
    watch: Watch,
    no_gradients: bool,
    health: Health,
    /// The backward pass that the latest step took a part of, and the optimizers that have had theirs.
    pass: Option<(u64, Vec<u64>)>,
    /// A divergence that came with a record, and so has no step to diagnose.
    divergence: Option<Divergence>,
}

impl LossScaler {
    /// With a fused optimizer, [`step`](Self::step) returns a divergence no more than this many
    /// steps after the one that diverged. The steps in between change nothing.
    pub const DIVERGENCE_DELAY: u64 = 2 * watch::INTERVAL as u64 - 1;

    fn new(settings: Settings, init_scale: f32, precision: Precision, device: &Device) -> Self {
        let device = device.clone().without_autodiff();
        let state = State {
            scale: init_scale,
            credit: settings.hysteresis,
            ..State::default()
        };
        Self {
            settings,
            init_scale,
            precision,
            trail: Trail::starting_at(&state, &device),
            device,
            journal: Journal::default(),
            statistics: Default::default(),
        }
    }

    /// Scales `loss`, runs the backward pass and collects the gradients of `module`. A loss with
    /// several elements counts as their sum.
    pub fn backward<const D: usize>(
        &self,
        loss: Tensor<D>,
        module: &impl Module,
    ) -> ScaledGradients {
        self.backward_with_inputs::<D, 1, 0>(loss, module, []).0
    }

    /// As [`backward`](Self::backward), and also returns the gradients of `inputs`, unscaled and in f32.
    /// See [`MixedPrecision::backward_with_inputs`](crate::MixedPrecision::backward_with_inputs).
    pub fn backward_with_inputs<const D: usize, const E: usize, const N: usize>(
        &self,
        loss: Tensor<D>,
        module: &impl Module,
        inputs: [&Tensor<E>; N],
    ) -> (ScaledGradients, [Option<Tensor<E>>; N]) {
        self.backward_with_masters(loss, (module, &Leaves::default()), inputs)
    }

    pub(crate) fn backward_with_masters<const D: usize, const E: usize, const N: usize>(
        &self,
        loss: Tensor<D>,
        (module, masters): (&impl Module, &Leaves),
        inputs: [&Tensor<E>; N],
    ) -> (ScaledGradients, [Option<Tensor<E>>; N]) {
        let loss = match ScaledLoss::new(loss, self.scale()) {
            Ok(loss) => loss,
            Err(error) => return (ScaledGradients::failed(error), inputs.map(|_| None)),
        };
        let mut grads = loss.backward();
        let of_inputs = inputs.map(|input| loss.unscaled(input, grads.as_ref()));
        (
            loss.collect(module, &mut WithMasters(&mut grads, masters)),
            of_inputs,
        )
    }

    /// As [`backward`](Self::backward), for a backward pass of your own: `differentiate` gets the
    /// scaled loss and returns its gradients, in f16, bf16 or f32.
    pub fn backward_with<const D: usize>(
        &self,
        loss: Tensor<D>,
        module: &impl Module,
        differentiate: impl FnOnce(Tensor<1>) -> GradientsParams,
    ) -> ScaledGradients {
        match ScaledLoss::new(loss, self.scale()) {
            Ok(loss) => loss.collect(module, &mut differentiate(loss.value())),
            Err(error) => ScaledGradients::failed(error),
        }
    }

    /// Unscales and clips the gradients, updates `module` unless the step has to be skipped, and
    /// adjusts the scale. `lr` is a number or what one of Burn's schedulers gives.
    ///
    /// Where a bad batch has ruined the running statistics of Burn's BatchNorm, they get their last
    /// finite values back.
    ///
    /// With one of Burn's optimizers this waits for the device once. With a fused one it does not.
    ///
    /// # Errors
    ///
    /// [`Error::Diverged`] once training is stuck: at once with one of Burn's optimizers, and within
    /// [`DIVERGENCE_DELAY`](Self::DIVERGENCE_DELAY) steps with a fused one. A weight that
    /// overflows may take that long with either.
    ///
    /// [`Error::Execution`] if the forward or backward pass failed on the device, as when memory runs out.
    /// Nothing has changed then, and the next step can go ahead.
    ///
    /// Other errors mean that the learning rate is negative or not finite, that the loss has reached no
    /// parameter for `patience` steps, or that the gradients, the module and the optimizer do not belong
    /// together.
    pub fn step<M: Module>(
        &mut self,
        optim: &mut impl AmpOptimizer,
        lr: impl Into<ModuleLearningRate>,
        module: &mut M,
        grads: impl Into<ScaledGradients>,
    ) -> Result<()> {
        self.step_with_masters(
            optim,
            &lr.into(),
            (module, &mut Values::new()),
            grads.into(),
        )
    }

    /// The report on the latest step. Waits for the device, unless that step has been read already.
    ///
    /// # Errors
    ///
    /// If the device has failed.
    pub fn report(&self) -> Result<StepReport> {
        let latest = &self.trail.latest;
        Ok(self.note(latest.known_state().map_or_else(|| latest.state(), Ok)?))
    }

    /// Waits for the device and tells whether training has diverged. Call it after the last step.
    ///
    /// # Errors
    ///
    /// [`Error::Diverged`] if it has, however recently, and [`Error::Untrainable`] if the loss has
    /// reached no parameter for `patience` steps.
    pub fn check(&self) -> Result<()> {
        self.fail_if_diverged(&self.note(self.trail.latest.state()?).state)?;
        self.trail.health.check(self.settings.patience)
    }

    /// Warns now, and in every report from here on.
    pub(crate) fn raise(&self, warning: Warning, message: String) {
        self.journal.raise(warning, message);
    }

    /// The parameters of each optimizer's latest step.
    pub(crate) fn stepped_ids(&self) -> impl Iterator<Item = ParamId> {
        self.trail
            .optimizers
            .values()
            .flat_map(|step| step.ids.iter().copied())
    }

    pub(crate) fn scale(&self) -> Tensor<1> {
        self.trail.scale.clone()
    }

    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    /// Acts on what the host has learned since the last call.
    fn poll(&mut self) -> Result<()> {
        match self.trail.watch.poll()? {
            Some(state) => {
                self.trail.health.note_state(&state);
                self.fail_if_diverged(&self.note(state).state)
            }
            None => self.fail_if_diverged(&State::default()),
        }
    }

    fn note(&self, state: State) -> StepReport {
        let mut noticed = self.journal.standing();
        noticed.extend(self.trail.health.warnings(&state));
        let report = StepReport {
            state,
            noticed,
            no_gradients: self.trail.no_gradients,
        };
        self.journal.note(&report);
        report
    }

    fn divergence(&self, state: &State) -> Result<Option<Divergence>> {
        match &self.trail.divergence {
            None if state.diverged != 0 => self.trail.watch.divergence(),
            loaded => Ok(loaded.clone()),
        }
    }

    fn fail_if_diverged(&self, state: &State) -> Result<()> {
        let divergence = self.divergence(state)?;
        divergence.map_or(Ok(()), |found| Err(Error::Diverged(Box::new(found))))
    }
}
