//! The public face of the scaler.

mod ranges;

use burn::module::Module;
use burn::optim::GradientsParams;
use burn::tensor::{Device, Tensor};

pub use ranges::{GradientRange, RangeReport};

use crate::dtype::Precision;
use crate::error::Result;
use crate::gradients::{ScaledGradients, ScaledLoss, WithMasters};
use crate::optim::any::AmpOptimizer;
use crate::params::Masters;
use crate::params::walk::Leaves;
use crate::scale::{
    AmpLearningRate, INTERVAL, LossScalerConfig, LossScalerRecord, Scaler, StepReport,
};
use crate::step::{Stepper, Weights};

impl LossScalerConfig {
    /// A scaler whose state lives on `device`. If that casts to bf16 or f32, the scale is fixed at 1.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidSetting`](crate::Error::InvalidSetting) names the first setting that is out of range.
    pub fn init(&self, device: &Device) -> Result<LossScaler> {
        let precision = crate::device::autocast(device).unwrap_or(Precision::F16);
        self.scaler(precision, device).map(LossScaler::new)
    }
}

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
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
///
/// One scaler can serve several optimizers. It tells them apart by the module given to
/// [`backward`](Self::backward), or the group given to [`ScaledGradients::split_off`], and counts
/// stalled steps for each, so that a healthy one cannot hide a stuck one.
#[derive(Clone, Debug)]
#[doc(alias = "GradScaler")]
pub struct LossScaler {
    pub(crate) stepper: Stepper,
}

impl LossScaler {
    /// With a fused optimizer, [`step`](Self::step) returns a divergence no more than this many
    /// steps after the one that diverged. The steps in between change nothing.
    pub const DIVERGENCE_DELAY: u64 = 2 * INTERVAL as u64 - 1;

    pub(crate) fn new(scaler: Scaler) -> Self {
        let stepper = Stepper::new(scaler);
        Self { stepper }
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
        self.backward_with_masters(loss, module, &Leaves::default(), inputs)
    }

    pub(crate) fn backward_with_masters<const D: usize, const E: usize, const N: usize>(
        &self,
        loss: Tensor<D>,
        module: &impl Module,
        masters: &Leaves,
        inputs: [&Tensor<E>; N],
    ) -> (ScaledGradients, [Option<Tensor<E>>; N]) {
        let loss = match ScaledLoss::new(loss, self.scale()) {
            Ok(loss) => loss,
            Err(error) => return (ScaledGradients::failed(error), inputs.map(|_| None)),
        };
        let mut grads = loss.backward();
        let of_inputs = inputs.map(|input| loss.unscaled(input, grads.as_ref()));
        let grads = loss.collect(module, &mut WithMasters(&mut grads, masters));
        (grads.meant_for(&self.stepper.scaler), of_inputs)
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
            Ok(loss) => {
                let grads = loss.collect(module, &mut differentiate(loss.value()));
                grads.meant_for(&self.stepper.scaler)
            }
            Err(error) => ScaledGradients::failed(error),
        }
    }

    /// Unscales and clips the gradients, updates `module` unless the step has to be skipped, and
    /// adjusts the scale. `lr` is a number, what one of Burn's schedulers gives, or a `&mut` [`Schedule`](crate::Schedule).
    ///
    /// Where a bad batch has ruined the running statistics of Burn's BatchNorm, they get their last
    /// finite values back.
    ///
    /// With one of Burn's optimizers this waits for the device once. With a fused one it does not.
    ///
    /// # Errors
    ///
    /// [`Error::Diverged`](crate::Error::Diverged) once training is stuck: at once with one of Burn's optimizers, and within
    /// [`DIVERGENCE_DELAY`](Self::DIVERGENCE_DELAY) steps with a fused one. A weight that
    /// overflows may take that long with either.
    ///
    /// [`Error::Execution`](crate::Error::Execution) if the forward or backward pass failed on the device, as when memory runs out.
    /// Nothing has changed then, and the next step can go ahead.
    ///
    /// Other errors mean that the learning rate is negative or not finite, that the loss has reached no
    /// parameter for `patience` steps, or that the gradients, the module and the optimizer do not belong
    /// together.
    pub fn step<M: Module>(
        &mut self,
        optim: &mut impl AmpOptimizer,
        lr: impl AmpLearningRate,
        module: &mut M,
        grads: impl Into<ScaledGradients>,
    ) -> Result<()> {
        let masters = &mut Masters::default();
        let weights = Weights { module, masters };
        self.stepper
            .step(optim.parts(), lr.into_rate(), weights, grads.into(), None)
    }

    /// The report on the latest step. Waits for the device, unless that step has been read already, and fails if that has.
    pub fn report(&self) -> Result<StepReport> {
        self.stepper.scaler.report()
    }

    /// Waits for the device and tells whether training has diverged. Call it after the last step.
    ///
    /// # Errors
    ///
    /// [`Error::Diverged`](crate::Error::Diverged) if it has, however recently, and [`Error::NoGradients`](crate::Error::NoGradients) if the loss has
    /// reached no parameter for `patience` steps.
    pub fn check(&self) -> Result<()> {
        self.stepper.scaler.check()
    }

    /// The current state, divergence included. Waits for the device, and fails if that has.
    pub fn to_record(&self) -> Result<LossScalerRecord> {
        self.stepper.scaler.to_record()
    }

    /// Continues from a saved state, under this scaler's settings: a scale outside the bounds moves
    /// to the nearer one. State saved under another precision keeps its step counts, and restarts
    /// the rest.
    ///
    /// # Errors
    ///
    /// If the record's numbers are impossible. The scaler is then unchanged.
    pub fn load_record(&mut self, record: LossScalerRecord) -> Result<()> {
        self.stepper.scaler.load_record(record)
    }

    /// Lets training go on after a divergence, once its cause has been dealt with. A scale that had
    /// backed off to its floor starts again from `init_scale`. Waits for the device, and fails if that has.
    pub fn clear_divergence(&mut self) -> Result<()> {
        self.stepper.scaler.clear_divergence()
    }

    /// Replaces the statistics of `module`, and of its clones, that a failed forward pass has lost.
    pub(crate) fn restore_statistics(&self, module: &impl Module) {
        self.stepper.statistics.restore(module, self.device());
    }

    pub(crate) fn scale(&self) -> Tensor<1> {
        self.stepper.scaler.scale()
    }

    pub(crate) fn device(&self) -> &Device {
        &self.stepper.scaler.device
    }
}
