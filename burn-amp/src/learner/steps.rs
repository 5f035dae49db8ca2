//! The two ways in which a module runs a batch: Burn's `TrainStep`, and [`LossStep`].

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use burn::module::Module;
use burn::optim::SgdConfig;
use burn::tensor::{DType, Gradients, Tensor};
use burn::train::metric::ItemLazy;
use burn::train::{InferenceStep, TrainOutput, TrainStep};

use crate::error::{Error, Result};
use crate::gradients::{ScaledGradients, ScaledLoss};
use crate::ops::decision::checksum;
use crate::params::{Table, walk};
use crate::step::ranked;

/// One method in place of `TrainStep` and `InferenceStep`, which cannot forget to scale the loss. See [`Supervised`](crate::Supervised).
pub trait LossStep {
    /// A batch.
    type Input: Send + 'static;
    /// What the metrics get, such as Burn's `ClassificationOutput`.
    type Output: ItemLazy + 'static;

    /// The forward pass. Cast the input to the type of the weights, and compute the loss in f32.
    fn loss(&self, batch: Self::Input) -> (Tensor<1>, Self::Output);
}

/// The batch that this thread is running.
struct Batch {
    scale: Tensor<1>,
    /// The sum of the losses that have been scaled.
    loss: Option<Tensor<1>>,
}

thread_local! {
    static BATCH: RefCell<Option<Batch>> = const { RefCell::new(None) };
}

/// For a `TrainStep` in f16: write `burn_amp::scaled(loss).backward()` in place of `loss.backward()`. The gradients then carry the loss
/// scale. Outside a [`Supervised`](crate::Supervised) model it changes nothing, so the module still trains by itself.
pub fn scaled<const D: usize>(loss: Tensor<D>) -> Scaled<D> {
    Scaled(loss)
}

/// A loss whose `backward` applies the loss scale.
#[must_use = "call `backward` on it"]
pub struct Scaled<const D: usize>(Tensor<D>);

impl<const D: usize> Scaled<D> {
    pub fn backward(self) -> Gradients {
        let Some(scale) = BATCH.with_borrow(|batch| Some(batch.as_ref()?.scale.clone())) else {
            return self.0.backward();
        };
        let loss = ScaledLoss::widened(self.0).flatten::<1>(0, D - 1);
        let sum = loss.clone().without_autodiff().sum();
        BATCH.with_borrow_mut(|batch| {
            if let Some(Batch { loss, .. }) = batch {
                *loss = Some(loss.take().into_iter().fold(sum, Tensor::add));
            }
        });
        // A loss that nothing trainable went into has no graph, without which Burn would panic.
        let loss = match loss.is_tracked() {
            true => loss,
            false => loss.autodiff().require_grad(),
        };
        (loss * crate::device::as_scale(scale)).backward()
    }
}

/// Runs `step` with `scale`, and collects the gradients of `module`. Only if it `needs_scale` must the step have called [`scaled`].
pub fn collect<T>(
    module: &impl Module,
    scale: Tensor<1>,
    needs_scale: bool,
    step: impl FnOnce() -> TrainOutput<T>,
) -> (ScaledGradients, T) {
    let (loss, device) = (None, scale.device());
    BATCH.set(Some(Batch {
        scale: scale.clone(),
        loss,
    }));
    let output = catch_unwind(AssertUnwindSafe(step));
    let batch = BATCH.take();
    let TrainOutput { mut grads, item } = output.unwrap_or_else(|panic| resume_unwind(panic));
    let loss = match batch.and_then(|batch| batch.loss) {
        Some(loss) => ScaledLoss::new(loss, scale),
        None if needs_scale => Err(Error::Loss(NOT_SCALED.into())),
        None => ScaledLoss::new(Tensor::<1>::zeros([1], (&device, DType::F32)), scale),
    };
    let grads = loss.map(|loss| loss.collect(module, &mut grads));
    let grads = grads.unwrap_or_else(ScaledGradients::failed);
    (grads, item)
}

const NOT_SCALED: &str = "in f16 the loss must be scaled, or small gradients vanish. In the model's `TrainStep`, write \
    `burn_amp::scaled(loss).backward()` in place of `loss.backward()`";

/// What `Learner` needs of a module. `S` says which of the two it has implemented.
pub trait Steps<S>: Module {
    type Input: Send + 'static;
    type Output: ItemLazy + 'static;
    type TestInput: Send + 'static;
    type TestOutput: ItemLazy + 'static;

    fn train_step(&self, batch: Self::Input) -> TrainOutput<Self::Output>;
    fn test_step(&self, batch: Self::TestInput) -> Self::TestOutput;

    /// Fails if the f32 `module` would update its weights in a way of its own.
    fn check_update(_module: impl FnOnce() -> Self) -> Result<()> {
        Ok(())
    }
}

pub struct ByLossStep;
pub struct ByTrainStep;

impl<M: Module + LossStep> Steps<ByLossStep> for M {
    type Input = M::Input;
    type Output = M::Output;
    type TestInput = M::Input;
    type TestOutput = M::Output;

    fn train_step(&self, batch: M::Input) -> TrainOutput<M::Output> {
        let (loss, item) = self.loss(batch);
        TrainOutput::new(self, scaled(loss).backward(), item)
    }

    fn test_step(&self, batch: M::Input) -> M::Output {
        self.loss(batch).1
    }
}

impl<M: Module + TrainStep + InferenceStep> Steps<ByTrainStep> for M {
    type Input = <M as TrainStep>::Input;
    type Output = <M as TrainStep>::Output;
    type TestInput = <M as InferenceStep>::Input;
    type TestOutput = <M as InferenceStep>::Output;

    fn train_step(&self, batch: Self::Input) -> TrainOutput<Self::Output> {
        TrainStep::step(self, batch)
    }

    fn test_step(&self, batch: Self::TestInput) -> Self::TestOutput {
        InferenceStep::step(self, batch)
    }

    /// Nothing tells whether a type overrides a method, so this tries it, with a step that is large enough to meet any limit on the weights.
    fn check_update(module: impl FnOnce() -> Self) -> Result<()> {
        const RATE: f64 = 1000.0;
        let (module, mut sgd) = (walk::with_own_states(&module()), SgdConfig::new().init());
        let (table, mut weights) = (Table::of(&module), walk::values(&module));
        weights.retain(|id, _| table.get(*id).is_some_and(|it| it.trainable));
        let grads = || ranked(weights.clone(), &module);
        let usual = checksum(&sgd.step(RATE, module.clone(), grads()))?;
        let own = checksum(&module.clone().optimize(&mut sgd, RATE.into(), grads()))?;
        let problem = "the model overrides `TrainStep::optimize`, which a mixed-precision step cannot call. Write a loop of \
            your own, and change the weights with `map` after each step";
        let refusal = Error::UnsupportedTraining(problem.into());
        if own == usual { Ok(()) } else { Err(refusal) }
    }
}
