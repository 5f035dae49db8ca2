//! Mixed precision under Burn's `Learner`.

mod metrics;
mod module;
mod schedule;

use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::{Module, Param};
use burn::optim::{GradientsParams, ModuleOptimizer, MultiGradientsParams};
use burn::tensor::{DType, Device, Tensor};
use burn::train::metric::ItemLazy;
use burn::train::{InferenceStep, Interrupter, TrainOutput, TrainStep};

pub use metrics::{FiniteLossMetric, ScalerMetric};

use crate::device::ordered;
use crate::error::{Error, Result};
use crate::params::walk::{self, EachParam};
use crate::precision::MixedPrecision;
use crate::scale::Outcome;
use crate::step::ScaledGradients;
use crate::step::{ScaledLoss, Source};

/// What a module implements, in place of `TrainStep` and `InferenceStep`, to train under Burn's
/// `Learner` in mixed precision. See [`Supervised`].
///
/// ```
/// use burn::module::Module;
/// use burn::nn::{Linear, LinearConfig};
/// use burn::tensor::{DType, Tensor};
/// use burn::train::{Interrupter, RegressionOutput};
/// use burn_amp::{BackendChoice, DeviceSet, LossStep, MixedPrecisionConfig, Precision};
///
/// #[derive(Module, Debug)]
/// struct Net {
///     linear: Linear,
/// }
///
/// impl LossStep for Net {
///     type Input = (Tensor<2>, Tensor<2>);
///     type Output = RegressionOutput;
///
///     fn loss(&self, (x, y): Self::Input) -> (Tensor<1>, RegressionOutput) {
///         let x = x.cast(self.linear.weight.dtype());
///         let output = self.linear.forward(x).cast(DType::F32);
///         let loss = (output.clone() - y.clone()).square().mean();
///         (loss.clone(), RegressionOutput::new(loss, output, y))
///     }
/// }
///
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let device = DeviceSet::find(BackendChoice::Auto)?.first()?.autodiff();
/// # let interrupter = Interrupter::new();
/// let net = Net { linear: LinearConfig::new(2, 1).init(&device) };
/// // This goes to `Learner::new`. The interrupter is `SupervisedTraining::interrupter()`.
/// let model = MixedPrecisionConfig::new(Precision::F16).init(net)?.stopping(interrupter);
/// # Ok(())
/// # }
/// ```
pub trait LossStep {
    /// A batch.
    type Input: Send + 'static;
    /// What the metrics get, such as Burn's `ClassificationOutput`.
    type Output: ItemLazy + 'static;

    /// The forward pass. Cast the input to the type of the weights, and compute the loss in f32.
    fn loss(&self, batch: Self::Input) -> (Tensor<1>, Self::Output);
}

/// A [`MixedPrecision`] model as Burn's `Learner` takes it. It dereferences to that model.
///
/// It works with Burn's optimizers, on one device or several, with accumulation and with `Learner`'s
/// checkpoints: its record is the module's, plus the scaler's state. The example `learner` is a whole
/// program.
///
/// `Learner` sums the gradients of devices and micro-batches. It advances a schedule on skipped steps too,
/// unless that goes through [`on_applied_steps`](Self::on_applied_steps). Its DDP strategy is refused.
#[derive(Clone)]
pub struct Supervised<M> {
    model: MixedPrecision<M>,
    interrupter: Interrupter,
    shared: Arc<Mutex<Shared>>,
    /// Where a worker's fork came from, if Burn would move its gradients back there unsafely.
    origin: Option<Device>,
}

/// `Learner` steps on clones, and passes only gradients from them to the optimizer.
#[derive(Default)]
struct Shared {
    /// The losses since the last optimizer step: each device's, summed, which keeps what is not finite.
    losses: Vec<Tensor<1>>,
    /// What stopped the run.
    fault: Option<Error>,
    feed: metrics::Feed,
    /// Optimizer steps in this process that changed the weights.
    applied: u64,
    /// Those of a schedule that follows them, for the next step.
    rates: Option<ModuleLearningRate>,
}

fn lock(shared: &Mutex<Shared>) -> MutexGuard<'_, Shared> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<M: Module + LossStep> MixedPrecision<M> {
    /// Makes this a model for Burn's `Learner`. An error, such as divergence, stops the run through
    /// `interrupter`, which comes from `SupervisedTraining::interrupter`.
    pub fn stopping(self, interrupter: Interrupter) -> Supervised<M> {
        Supervised {
            model: self,
            interrupter,
            shared: Arc::default(),
            origin: None,
        }
    }
}

impl<M: Module> Supervised<M> {
    /// The plain f32 module, if training went well.
    ///
    /// # Errors
    ///
    /// The error that stopped the run, or as [`MixedPrecision::finish`].
    /// [`masters`](MixedPrecision::masters) still has the weights.
    pub fn finish(&self) -> Result<M> {
        let fault = lock(&self.shared).fault.clone();
        let message = self.interrupter.error().map(|error| error.to_string());
        let fault = fault.or(message.map(|message| Error::Learner { message }));
        fault.map_or_else(|| self.model.finish(), Err)
    }

    fn stop(&self, error: Error) {
        let mut shared = lock(&self.shared);
        let first = shared.fault.get_or_insert(error);
        self.interrupter.stop(Some(&first.to_string()));
    }

    fn backward(&self, loss: Tensor<1>) -> Result<GradientsParams> {
        let mut distributed = Distributed(false);
        walk::visit(&*self.model, &mut distributed);
        if distributed.0 {
            return Err(Error::untrainable(
                "`Learner`'s DDP strategy is not supported, since its ranks would each choose their \
                 own loss scale. Use `ExecutionStrategy::multi`, or burn-amp's `DataParallel`",
            ));
        }
        let mut grads = self.model.backward(loss.clone());
        if let Some(origin) = &self.origin {
            grads = grads.moved_to(origin)?;
        }
        let grads = grads.unscale()?;

        let loss = loss.without_autodiff().cast(DType::F32).sum();
        let losses = &mut lock(&self.shared).losses;
        match losses.iter_mut().find(|sum| sum.device() == loss.device()) {
            Some(sum) => *sum = sum.clone() + loss,
            None => losses.push(loss),
        }
        Ok(grads.into_params(&*self.model))
    }

    fn update(
        &mut self,
        optim: &mut ModuleOptimizer,
        rates: ModuleLearningRate,
        parts: Vec<GradientsParams>,
    ) -> Result<()> {
        let device = self.model.scaler().device().clone();
        let (losses, rates) = {
            let mut shared = lock(&self.shared);
            shared.fault.clone().map_or(Ok(()), Err)?;
            (
                std::mem::take(&mut shared.losses),
                shared.rates.take().unwrap_or(rates),
            )
        };
        let losses = losses
            .into_iter()
            .map(|loss| ordered::to_device(loss, &device));
        let zero = Tensor::zeros([1], (&device, DType::F32));
        let one = zero.ones_like();
        let loss = ScaledLoss::new(losses.fold(zero, |sum, loss| sum + loss), one)?;
        let grads: ScaledGradients = loss.collect(&*self.model, &mut Parts(parts, device));

        let stepped = self.model.step(optim, rates, grads);
        let (report, mut shared) = (self.model.report()?, lock(&self.shared));
        shared.applied += u64::from(stepped.is_ok() && report.outcome() == Some(Outcome::Applied));
        shared.feed.report(report);
        stepped
    }
}

struct Distributed(bool);

impl EachParam for Distributed {
    fn param<const D: usize>(&mut self, _: &str, param: &Param<Tensor<D>>) {
        self.0 |= param.is_distributed();
    }
}

/// The gradients of several devices, summed on one.
struct Parts(Vec<GradientsParams>, Device);

impl Source for Parts {
    fn take<const D: usize>(&mut self, param: &Param<Tensor<D>>) -> Option<Tensor<D>> {
        let grads = self.0.iter_mut().filter_map(|it| it.remove::<D>(param.id));
        grads
            .map(|it| ordered::to_device(it, &self.1))
            .reduce(Tensor::add)
    }
}

impl<M: Module + LossStep> TrainStep for Supervised<M> {
    type Input = M::Input;
    type Output = M::Output;

    fn step(&self, batch: M::Input) -> TrainOutput<M::Output> {
        let (loss, item) = self.model.loss(batch);
        lock(&self.shared).feed.count_batch();
        let grads = self.backward(loss).map_err(|error| self.stop(error));
        let grads = grads.unwrap_or_default();
        TrainOutput { grads, item }
    }

    fn optimize(
        self,
        optim: &mut ModuleOptimizer,
        rates: ModuleLearningRate,
        grads: GradientsParams,
    ) -> Self {
        let grads = vec![(grads, self.model.scaler().device().clone())];
        self.optimize_multi(optim, rates, MultiGradientsParams { grads })
    }

    fn optimize_multi(
        mut self,
        optim: &mut ModuleOptimizer,
        rates: ModuleLearningRate,
        grads: MultiGradientsParams,
    ) -> Self {
        // This is the model itself, and no worker's fork.
        self.origin = None;
        let parts = grads.grads.into_iter().map(|(grads, _)| grads).collect();
        if let Err(error) = self.update(optim, rates, parts) {
            self.stop(error);
        }
        self
    }
}

impl<M: Module + LossStep> InferenceStep for Supervised<M> {
    type Input = M::Input;
    type Output = M::Output;

    fn step(&self, batch: M::Input) -> M::Output {
        self.model.loss(batch).1
    }
}

impl<M> Deref for Supervised<M> {
    type Target = MixedPrecision<M>;

    fn deref(&self) -> &MixedPrecision<M> {
        &self.model
    }
}
