//! The loss scaler. The rule that it follows is in [`crate::rule`].

mod all_reduce;
mod backward;
mod config;
mod gradients;
mod record;
mod repair;
mod report;
mod step;
mod stock;
mod watch;

use std::collections::BTreeMap;
use std::sync::Arc;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;
use burn::optim::GradientsParams;
use burn::tensor::{Device, Tensor};

pub(crate) use backward::ScaledLoss;
#[cfg(feature = "train")]
pub(crate) use backward::Source;
pub use config::LossScalerConfig;
pub use gradients::{ScaledGradients, UnscaledGradients};
pub use record::LossScalerRecord;
pub use report::{Outcome, StepReport, Warning};
pub use step::AmpOptimizer;
pub(crate) use step::{Done, Job, Trained, Updater, Values};

use crate::Precision;
use crate::error::{Divergence, Error, Result};
use crate::rule::{Settings, State};
use report::Journal;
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
        match ScaledLoss::new(loss, self.scale()) {
            Ok(loss) => loss.collect(module, &mut loss.backward()),
            Err(error) => ScaledGradients::failed(error),
        }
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
    /// [`DIVERGENCE_DELAY`](Self::DIVERGENCE_DELAY) steps with a fused one. Other errors mean that
    /// the gradients, the module and the optimizer do not belong together.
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
        Ok(self.note(self.trail.latest.state()?))
    }

    /// Waits for the device and tells whether training has diverged. Call it after the last step.
    ///
    /// # Errors
    ///
    /// [`Error::Diverged`] if it has, however recently.
    pub fn check(&self) -> Result<()> {
        self.fail_if_diverged(&self.report()?.state)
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
            Some(state) => self.fail_if_diverged(&self.note(state).state),
            None => self.fail_if_diverged(&State::default()),
        }
    }

    fn note(&self, state: State) -> StepReport {
        let report = StepReport {
            state,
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
