//! The model that `Learner` trains.

use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::{Arc, Mutex, OnceLock};

use burn::lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrScheduler};
use burn::module::{Module, Param, ParamGroup};
use burn::optim::{GradientsParams, ModuleOptimizer, MultiGradientsParams};
use burn::tensor::{Device, Tensor};
use burn::train::{InferenceStep, Interrupter, Learner, LearnerModel, TrainOutput, TrainStep};
use burn_amp_core::lock;

use super::bridge::bridge;
use super::run::{Assigned, Run};
use super::schedule::OnAppliedSteps;
use super::steps::{self, ByLossStep, Steps};
use crate::buckets::Copies;
use crate::checkpoint::CheckpointPart;
use crate::device::ordered;
use crate::dtype::Precision;
use crate::error::{Error, Result};
use crate::gradients::ScaledGradients;
use crate::optim::any::AmpOptimizer;
use crate::optim::average::Average;
use crate::params::Table;
use crate::params::walk::{self, EachParam};
use crate::precision::MixedPrecision;
use crate::scale::Outcome;

/// A [`MixedPrecision`] model as Burn's `Learner` takes it. The module has Burn's `TrainStep` and `InferenceStep`, or else a
/// [`LossStep`](crate::LossStep), and `S` says which. The example `learner` is a whole program.
///
/// It works on one device or several, with accumulation and with `Learner`'s checkpoints: its record is the module's, plus the
/// scaler's state. `Learner` sums the gradients of devices and micro-batches. Its DDP strategy is refused.
///
/// Clones are the same model, since `Learner` steps a clone while it holds the original. Each dereferences to the model as it was
/// when that clone was first dereferenced.
pub struct Supervised<M, S = ByLossStep> {
    pub(super) model: Arc<Mutex<MixedPrecision<M>>>,
    /// A `fork` that has been put off.
    pub(super) forked_to: Option<Device>,
    pub(super) run: Arc<Run>,
    snapshot: OnceLock<MixedPrecision<M>>,
    steps: PhantomData<fn() -> S>,
}

impl<M: Module> MixedPrecision<M> {
    /// Makes this a model for Burn's `Learner`. An error, such as divergence, stops the run through
    /// `interrupter`, which comes from `SupervisedTraining::interrupter`.
    pub fn stopping<S>(self, interrupter: Interrupter) -> Supervised<M, S>
    where
        M: Steps<S>,
    {
        let run = Arc::new(Run {
            interrupter,
            ..Run::default()
        });
        run.stop_unless(M::check_update(|| self.masters()));
        Supervised::of(Arc::new(Mutex::new(self)), None, run)
    }
}

impl<M, S> Supervised<M, S> {
    fn of(model: Arc<Mutex<MixedPrecision<M>>>, forked_to: Option<Device>, run: Arc<Run>) -> Self {
        let (snapshot, steps) = (OnceLock::new(), PhantomData);
        Self {
            model,
            forked_to,
            run,
            snapshot,
            steps,
        }
    }

    /// A scheduler for `Learner::new` that advances only on this model's applied steps. The steps take their rates in that way from
    /// any scheduler, but with this one `Learner` also shows and saves them so. Give `schedule` all its groups first, and pass
    /// the result on as it is. [`learner`](Self::learner) does this by itself.
    pub fn on_applied_steps(&self, schedule: impl Into<ModuleLrScheduler>) -> ModuleLrScheduler {
        OnAppliedSteps::scheduler(schedule.into(), Default::default(), self.run.clone())
    }
}

impl<M: Module, S> Supervised<M, S> {
    /// Gives the parameters in `group` an optimizer of their own, for [`learner`](Self::learner). The first group that matches counts.
    #[must_use]
    pub fn with_group(
        self,
        group: ParamGroup,
        optim: impl AmpOptimizer + CheckpointPart + Send + 'static,
    ) -> Self {
        let (group, optimizer) = (Some(group), Box::new(optim));
        lock(&self.run.optimizers).push(Assigned { group, optimizer });
        self
    }

    /// In place of `Learner::new`, for any optimizer: a fused one or one of Burn's, alone or [`Averaged`](crate::Averaged). With a fused
    /// one, no step waits for the device. `schedule` is a number or a scheduler, and advances only on applied steps.
    pub fn learner(
        self,
        optim: impl AmpOptimizer + CheckpointPart + Send + 'static,
        schedule: impl Into<ModuleLrScheduler>,
    ) -> Learner<Self>
    where
        Self: LearnerModel,
    {
        let (run, optimizer) = (self.run.clone(), Box::new(optim));
        let mut all = lock(&run.optimizers);
        all.retain(|earlier| earlier.group.is_some());
        let group = None;
        all.push(Assigned { group, optimizer });
        drop(all);
        let schedule =
            OnAppliedSteps::scheduler(schedule.into(), run.optimizers.clone(), run.clone());
        Learner::new(self, bridge(run), schedule)
    }

    /// The plain f32 module, if training went well.
    ///
    /// # Errors
    ///
    /// The error that stopped the run, or as [`MixedPrecision::finish`].
    /// [`masters`](MixedPrecision::masters) still has the weights.
    pub fn finish(&self) -> Result<M> {
        let message = self.run.interrupter.error().map(|error| error.to_string());
        let fault = self.run.fault.get().cloned();
        let fault = fault.or(message.map(|message| Error::Learner { message }));
        fault.map_or_else(|| self.current().finish(), Err)
    }

    /// As [`finish`](Self::finish), with the averaged weights.
    ///
    /// # Errors
    ///
    /// As `finish`, or if [`learner`](Self::learner) was given no average.
    pub fn finish_averaged(&self) -> Result<M> {
        let mut all = lock(&self.run.optimizers);
        let mut averages = all.iter_mut().filter_map(|it| it.optimizer.parts().average);
        let first = Average::put_into(averages.next().as_deref(), &self.finish()?)?;
        averages.try_fold(first, |module, next| Average::put_into(Some(next), &module))
    }

    /// A copy of the model as it is now.
    pub(super) fn current(&self) -> MixedPrecision<M> {
        let model = lock(&self.model).clone();
        match &self.forked_to {
            Some(device) => model.fork(device),
            None => model,
        }
    }

    /// Another `model` in the same run.
    pub(super) fn around(&self, model: MixedPrecision<M>) -> Self {
        Self::of(Arc::new(Mutex::new(model)), None, self.run.clone())
    }

    fn update(&self, burns: &mut ModuleOptimizer, rates: ModuleLearningRate) -> Result<()> {
        let parts = std::mem::take(&mut *lock(&self.run.grads));
        let controls = lock(&self.run.controls).take();
        self.run.fault.get().cloned().map_or(Ok(()), Err)?;
        let mut model = lock(&self.model);
        let home = model.scaler().device().clone();
        let (mut sums, mut devices) = (vec![ScaledGradients::default()], vec![home]);
        for part in parts {
            match part.device().filter(|it| *it != devices[0]) {
                Some(device) => {
                    devices.push(device);
                    sums.push(part);
                }
                None => sums[0] = part,
            }
        }
        let grads = ScaledGradients::sum_over(sums, &devices, &Copies(devices.clone()))?;
        let mut grads = grads.meant_for(&model.scaler().stepper.scaler);

        let mut step = || {
            let Some(controls) = &controls else {
                let mut backlog = lock(&self.run.backlog);
                let rates = backlog.next(rates.clone(), || Table::of(&**model));
                model.step(burns, rates, std::mem::take(&mut grads))?;
                if model.report()?.outcome() == Some(Outcome::Applied) {
                    backlog.note_applied();
                }
                return Ok(());
            };
            let (mut all, mut schedules) = (lock(&controls.optimizers), lock(&controls.schedules));
            if all.is_empty() {
                return model.step(burns, &mut schedules[0], std::mem::take(&mut grads));
            }
            for (own, schedule) in all.iter_mut().zip(&mut *schedules) {
                let part = own.group.as_ref().map(|group| grads.split_off(group));
                let part = part.unwrap_or_else(|| std::mem::take(&mut grads));
                model.step(&mut *own.optimizer, schedule, part)?;
            }
            Ok(())
        };
        let (stepped, scaler) = (step(), &model.scaler().stepper.scaler);
        self.run.add_report(scaler.later_report());
        stepped
    }
}

/// Finds whether `Learner`'s DDP strategy has marked the parameters.
struct UsesDdp(bool);

impl EachParam for UsesDdp {
    fn param<const D: usize>(&mut self, _: &str, param: &Param<Tensor<D>>) {
        self.0 |= param.is_distributed();
    }
}

const NO_DDP: &str = "`Learner`'s DDP strategy is not supported, since its ranks would each choose their own loss scale. Use \
    `ExecutionStrategy::multi`, or burn-amp's `DataParallel`";

impl<M: Steps<S>, S> TrainStep for Supervised<M, S> {
    type Input = M::Input;
    type Output = M::Output;

    fn step(&self, batch: M::Input) -> TrainOutput<M::Output> {
        let model = lock(&self.model);
        let (mut module, mut scale) = (M::clone(&model), model.scaler().scale());
        let needs_scale = model.precision() == Precision::F16;
        drop(model);
        if let Some(device) = &self.forked_to {
            let fork = ordered::fork(module, device);
            // A fork gives each place of a tied parameter a leaf of its own.
            module = walk::replace(fork.clone(), &walk::values(&fork));
            scale = ordered::to_device(scale, &device.clone().without_autodiff());
        }
        let mut ddp = UsesDdp(false);
        walk::visit(&module, &mut ddp);
        if ddp.0 {
            self.run.stop(Error::UnsupportedTraining(NO_DDP.into()));
            module = module.valid().train();
        }
        let (grads, item) =
            steps::collect(&module, scale, needs_scale, || module.train_step(batch));
        self.run.stop_unless(self.run.add_batch(grads));
        let grads = GradientsParams::new();
        TrainOutput { grads, item }
    }

    fn optimize(
        self,
        optim: &mut ModuleOptimizer,
        rates: ModuleLearningRate,
        _: GradientsParams,
    ) -> Self {
        // This is the model itself, and no worker's fork, so it has to be where it was forked to.
        let home = lock(&self.model).scaler().device().clone();
        let is_elsewhere = |device: &Device| device.clone().without_autodiff() != home;
        let stepped = match self.forked_to.as_ref().is_some_and(is_elsewhere) {
            true => self.around(self.current()),
            false => Self::of(self.model, None, self.run),
        };
        stepped.run.stop_unless(stepped.update(optim, rates));
        stepped
    }

    fn optimize_multi(
        self,
        optim: &mut ModuleOptimizer,
        rates: ModuleLearningRate,
        _: MultiGradientsParams,
    ) -> Self {
        self.optimize(optim, rates, GradientsParams::new())
    }
}

impl<M: Steps<S>, S> InferenceStep for Supervised<M, S> {
    type Input = M::TestInput;
    type Output = M::TestOutput;

    fn step(&self, batch: M::TestInput) -> M::TestOutput {
        self.current().test_step(batch)
    }
}

impl<M, S> Clone for Supervised<M, S> {
    fn clone(&self) -> Self {
        Self::of(self.model.clone(), self.forked_to.clone(), self.run.clone())
    }
}

impl<M: Module, S> Deref for Supervised<M, S> {
    type Target = MixedPrecision<M>;

    fn deref(&self) -> &MixedPrecision<M> {
        self.snapshot.get_or_init(|| self.current())
    }
}
