//! A training step that is recorded once, and then replayed as one graph.
//!
//! A graph reads and writes fixed memory. The weights and running states lie there while steps follow each other, and the user gets
//! at the model only through methods that copy them out first.

mod batch;
mod driver;
#[cfg(feature = "kernels")]
mod graphs;
mod parts;
#[cfg(feature = "kernels")]
mod passes;
#[cfg(feature = "kernels")]
mod several;
#[cfg(feature = "kernels")]
mod stage;
#[cfg(feature = "kernels")]
mod update;
#[cfg(feature = "kernels")]
mod whole;

use burn::module::Module;
use burn::tensor::Tensor;

pub use batch::Batch;
pub use driver::Driver;

use crate::device::{autocast, is_cpu};
use crate::distributed::Distributed;
use crate::error::{Error, Result, Uncapturable};
use crate::optim::any::{AmpOptimizer, Rule};
use crate::parallel::{DataParallel, Replica};
use crate::precision::MixedPrecision;
use crate::scale::AmpLearningRate;
use crate::scaler::LossScaler;
use parts::{Dealt, LossOf};

/// A model, its fused optimizer and its loss, whose step a GPU replays as one graph. The host then spends a fraction of a
/// millisecond on a step, however deep the model is. On the CPU the same program takes ordinary steps.
///
/// The first step with a batch's shapes calls the closure a few times, which changes nothing, and records it. Later steps
/// copy the batch to the graph's memory and replay. They give the bits of ordinary steps, but other random numbers.
///
/// So the closure must do the same at every call. Whatever changes from step to step goes into the batch, as a tensor. So does, or is
/// made before, whatever comes from the host, as with `from_data`. The closure cannot read a tensor.
///
#[doc = crate::example::start!()]
/// let mut step = model.capture(optim, |model, (x, y): (Tensor<2>, Tensor<2>)| {
///     let prediction = model.forward(model.cast(x)).cast(DType::F32);
///     (prediction - y).square().mean()
/// });
/// for _ in 0..10 {
///     let batch = (Tensor::ones([8, 2], &device), Tensor::zeros([8, 1], &device));
///     step.run(batch, 0.01)?;
/// }
/// let (model, _optim) = step.into_parts();
/// let net = model.finish()?;
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[doc(alias = "CUDAGraph", alias = "graph")]
pub struct Captured<'a, D: Driver, O, B> {
    /// The graphs end before the memory that they use.
    #[cfg(feature = "kernels")]
    graphs: Option<graphs::Graphs>,
    model: DataParallel<D::Module>,
    optim: O,
    loss_of: Box<LossOf<'a, D::Module, B>>,
    replayed_steps: u64,
}

impl<'a, D: Driver, O: AmpOptimizer, B: Batch> Captured<'a, D, O, B> {
    /// Batches of this many shapes get a graph each, with memory of its own for the activations. Any others get ordinary steps,
    /// and a warning. The counts of [`run_parts`](Self::run_parts) belong to the shape.
    pub const MOST_SHAPES: usize = parts::MOST_SHAPES;

    fn new(
        model: D,
        optim: O,
        loss_of: impl Fn(&Replica<D::Module>, B) -> Tensor<1> + Send + Sync + 'a,
    ) -> Self {
        Self {
            #[cfg(feature = "kernels")]
            graphs: None,
            model: model.into_parallel(),
            optim,
            loss_of: Box::new(loss_of),
            replayed_steps: 0,
        }
    }

    /// Takes a step on `batch`, whose first tensor has a row for each sample. Returns the loss in f32, without waiting for it.
    ///
    /// # Errors
    ///
    /// [`Error::Capture`] names what cannot be captured. Otherwise as the model's `step`.
    pub fn run(&mut self, batch: B, lr: impl AmpLearningRate) -> Result<Tensor<1>> {
        let devices = self.model.devices.len();
        if devices > 1 {
            let problem = format!(
                "the model is on {devices} devices. Call `run_parts`, with a part of the batch for each"
            );
            return Err(Error::Count(problem));
        }
        let rows = batch::contents(&batch).rows();
        self.run_parts([(batch, rows)], lr)
    }

    /// Takes one step on several micro-batches, each with the number of samples or tokens that its loss is the mean over. They
    /// are dealt out to the devices in turn, and each must be on its device. Returns the mean loss over all devices and ranks, which
    /// is NaN if none had a sample.
    ///
    /// If a device gets no part, or an empty one, the step is an ordinary one.
    ///
    /// # Errors
    ///
    /// As [`run`](Self::run).
    pub fn run_parts(
        &mut self,
        parts: impl IntoIterator<Item = (B, usize)>,
        lr: impl AmpLearningRate,
    ) -> Result<Tensor<1>> {
        self.check_setup()?;
        let dealt = Dealt::new(parts, &self.model, D::POOLS_COUNTS)?;
        #[cfg(feature = "kernels")]
        if !is_cpu(self.scaler().device()) && dealt.is_full() && !self.model.is_changed {
            let graphs = self.graphs.get_or_insert_with(graphs::Graphs::new);
            if graphs.serves(&dealt) {
                let step = graphs::Step {
                    model: &mut self.model,
                    optim: &mut self.optim,
                    loss_of: &*self.loss_of,
                    dealt: &dealt,
                    replayed_steps: &mut self.replayed_steps,
                };
                return graphs.step(step, lr).map(|()| self.mean_loss());
            }
        }
        self.step_ordinarily(&dealt, lr)
    }

    /// As [`run_parts`](Self::run_parts), but as an ordinary step. It suits a shape that is too rare for a graph, such as that of an
    /// epoch's last batch.
    pub fn run_uncaptured(
        &mut self,
        parts: impl IntoIterator<Item = (B, usize)>,
        lr: impl AmpLearningRate,
    ) -> Result<Tensor<1>> {
        self.check_setup()?;
        let dealt = Dealt::new(parts, &self.model, D::POOLS_COUNTS)?;
        self.step_ordinarily(&dealt, lr)
    }

    fn step_ordinarily(&mut self, dealt: &Dealt<B>, lr: impl AmpLearningRate) -> Result<Tensor<1>> {
        let released = self.release();
        let loss_of = &*self.loss_of;
        let work = |replica: &mut Replica<D::Module>| {
            Ok(parts::run(
                replica,
                dealt.parts[replica.rank()].clone(),
                loss_of,
            )?)
        };
        let passes = released
            .and_then(|()| dealt.check_devices(&self.model.devices))
            .and_then(|()| {
                self.model
                    .backward_on_threads(dealt.samples, dealt.divisor, work)
            });
        parts::step(&mut self.model, &mut self.optim, lr, passes.map(|it| it.0))?;
        Ok(self.mean_loss())
    }

    fn mean_loss(&self) -> Tensor<1> {
        let none = || crate::device::tensor::from_floats(vec![f32::NAN], self.scaler().device());
        self.model.mean_loss_on_device().unwrap_or_else(none)
    }

    /// These are errors on the CPU too, so that a program which runs there runs on a GPU.
    fn check_setup(&mut self) -> Result<()> {
        let device = self.model.scaler().device();
        let has_graphs = cfg_select! {
            feature = "kernels" => matches!(device.as_dispatch(), burn::backend::DispatchDevice::Cube(_)),
            _ => false,
        };
        let has_company = self.model.devices.len() > 1 || self.model.world.ranks.is_some();
        let (cause, problem) = if autocast(device).is_some() {
            let problem = "the device is under autocast, where every operation passes through a server. Wrap the model in \
                `MixedPrecision` on a plain device";
            (Uncapturable::Autocast, problem)
        } else if matches!(self.optim.parts().rule, Rule::Burn(_)) {
            let problem = "the optimizer is one of Burn's, which keep their counts on the host. Use a fused one, such as `FusedAdamWConfig`";
            (Uncapturable::Optimizer, problem)
        } else if has_company && self.model.world.syncs_norms() {
            let problem = "the norms share their statistics, so the devices meet on the host in the middle of each pass. Do \
                without `sync_norms`, or without a capture";
            (Uncapturable::SharedNorms, problem)
        } else if !has_graphs && !is_cpu(device) {
            let problem = "only a GPU of this process has graphs, and only with burn-amp's feature `wgpu`, `vulkan`, `metal` or `cuda`";
            (Uncapturable::Device, problem)
        } else {
            return Ok(());
        };
        Err(Error::capture(cause, problem))
    }

    /// Gives the model memory that no graph writes.
    fn release(&mut self) -> Result<()> {
        #[cfg(feature = "kernels")]
        if let Some(graphs) = &mut self.graphs {
            graphs.release(&mut self.model)?;
        }
        Ok(())
    }

    fn discard_graphs(&mut self) {
        #[cfg(feature = "kernels")]
        if let Some(graphs) = self.graphs.take() {
            graphs.discard(&mut self.model, self.optim.parts());
        }
    }

    /// The loss scaler, for its reports. This copies nothing.
    pub fn scaler(&self) -> &LossScaler {
        self.model.scaler()
    }

    /// The steps so far whose passes were a graph.
    pub fn replayed_steps(&self) -> u64 {
        self.replayed_steps
    }

    /// The model and the optimizer, to evaluate or to save. No later step changes what is taken from them. That costs a copy of the
    /// working weights, and another before the next step.
    ///
    /// The graphs stay, unless a clone of the model or the optimizer, such as from `valid()`, is still alive at the next step.
    ///
    /// # Errors
    ///
    /// [`Error::Execution`] if the device has no memory for the copy.
    pub fn parts(&mut self) -> Result<(&D, &O)> {
        self.release()?;
        Ok((D::within(&self.model), &self.optim))
    }

    /// The same, to change them, as by loading a checkpoint. The next step records anew.
    pub fn parts_mut(&mut self) -> (&mut D, &mut O) {
        self.discard_graphs();
        self.model.forget_copies();
        (D::within_mut(&mut self.model), &mut self.optim)
    }

    /// Frees the graphs.
    pub fn into_parts(mut self) -> (D, O) {
        self.discard_graphs();
        (D::out_of(self.model), self.optim)
    }
}

impl<D: Driver, O, B> std::fmt::Debug for Captured<'_, D, O, B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut shown = f.debug_struct("Captured");
        shown
            .field("replayed_steps", &self.replayed_steps)
            .finish_non_exhaustive()
    }
}

macro_rules! capture_for {
    ($($driver:ident),+) => {$(
        impl<M: Module> $driver<M> {
            /// Makes a step that a GPU replays as one graph. `loss_of` gives the mean loss of a batch. [`Captured`] has the rules.
            pub fn capture<'a, O: AmpOptimizer, B: Batch>(
                self,
                optim: O,
                loss_of: impl Fn(&Replica<M>, B) -> Tensor<1> + Send + Sync + 'a,
            ) -> Captured<'a, Self, O, B> {
                Captured::new(self, optim, loss_of)
            }
        }
    )+};
}

capture_for!(MixedPrecision, Distributed, DataParallel);
