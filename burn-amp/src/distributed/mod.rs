//! One model trained by several processes, each with a device and a part of the batch.

mod pieces;
mod sameness;
mod shard;
mod step;
mod world;

use std::collections::HashSet;
use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;

use burn::module::{Module, ParamId};
use burn::tensor::Tensor;
use serde::Serialize;

pub use world::{World, WorldOptions};

use crate::error::{Error, Result};
use crate::optim::FusedOptimizer;
use crate::params::Table;
use crate::precision::MixedPrecision;
use crate::scale::{AmpLearningRate, StepReport};
use crate::sealed::Inside;
use crate::step::buckets::Bucket;
use crate::step::rank::RankGradients;
use crate::step::{AmpOptimizer, LossScaler};
use shard::{Layout, Shard};
use world::Call;

/// Trains a [`MixedPrecision`] model in every process of a [`World`]. It dereferences to the module's working copy.
///
/// A step takes the mean gradient over the samples of all ranks. One overflow or bad loss anywhere skips it everywhere, and
/// all ranks hold the same bits afterwards. Methods that can fail must be called on every rank, and then fail on all.
///
/// ```no_run
/// use burn::nn::LinearConfig;
/// use burn::tensor::{DType, Tensor};
/// use burn_amp::{Distributed, FusedAdamWConfig, MixedPrecisionConfig, Precision, World};
///
/// # fn main() -> Result<(), burn_amp::Error> {
/// let world = World::from_launcher()?;
/// let device = world.device().autodiff();
/// let model = MixedPrecisionConfig::new(Precision::F16).init(LinearConfig::new(2, 1).init(&device))?;
/// let mut model = Distributed::new(model, &world)?;
/// let mut optim = FusedAdamWConfig::new().init();
///
/// let samples = 4 + world.rank();
/// let x = Tensor::<2>::ones([samples, 2], &device);
/// let loss = model.forward(model.cast(x)).cast(DType::F32).square().mean();
/// let grads = model.backward(loss, samples);
/// model.step(&mut optim, 0.01, grads)?;
/// let net = model.finish()?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Distributed<M> {
    /// With a shard, it lacks the masters of what is trained.
    model: MixedPrecision<M>,
    table: Arc<Table>,
    layout: Layout,
    /// The running states, which a forward pass changes on each rank in its own way.
    states: HashSet<ParamId>,
    shard: Option<Shard>,
    /// Since it was wrapped.
    steps: u64,
    loss: Option<f32>,
    /// Why the ranks are no longer alike.
    torn: Option<String>,
    world: World,
}

impl<M: Module> Distributed<M> {
    /// Gives every rank the float parameters and running statistics of rank 0. Each keeps the whole optimizer.
    ///
    /// To resume a run, load its checkpoint on every rank first.
    ///
    /// # Errors
    ///
    /// If the ranks differ in their parameters, precision, scaler or steps taken, or a model is not on its rank's device.
    pub fn new(model: MixedPrecision<M>, world: &World) -> Result<Self> {
        Self::wrap(model, false, world)
    }

    /// As [`new`](Self::new), but of N ranks each keeps only 1/N of the masters, and of a fused optimizer's moments and average.
    /// A step sends as much as without.
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new).
    pub fn sharded(model: MixedPrecision<M>, world: &World) -> Result<Self> {
        Self::wrap(model, true, world)
    }

    fn wrap(model: MixedPrecision<M>, is_sharded: bool, world: &World) -> Result<Self> {
        sameness::check_models(&model, is_sharded, world)?;
        // What arrives together shares its memory, which a frozen weight would never give up.
        let model = sameness::broadcast(model, |it| it.trainable, 0, world)?;
        let mut model = sameness::broadcast(model, |it| !it.trainable, 0, world)?;
        let (table, (_, mut states)) = (Table::of(&*model), model.layout());
        let params: Vec<_> = table
            .params
            .iter()
            .filter(|it| it.trainable)
            .cloned()
            .collect();
        params.iter().for_each(|it| _ = states.remove(&it.id));
        let buckets = Bucket::all_for(
            params.iter().map(|it| (it.shape.clone(), it.dtype)),
            world.size(),
        );
        let layout = Layout { params, buckets };

        let shard = is_sharded
            .then(|| Shard::new(&mut model, &layout, world))
            .transpose();
        world.agree(Call::Wrap, shard.as_ref().map(drop).map_err(Error::clone))?;
        world.learn_layers(&table);
        Ok(Self {
            model,
            table,
            layout,
            states,
            shard: shard?,
            steps: 0,
            loss: None,
            torn: None,
            world: world.clone(),
        })
    }

    /// As [`MixedPrecision::cast`].
    pub fn cast<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        self.model.cast(input)
    }

    /// Runs the backward pass for `loss`, which is the mean over this rank's `samples`. With no samples the loss is ignored, and
    /// a synchronized norm takes whatever went through it on this rank as constants.
    pub fn backward<const D: usize>(&self, loss: Tensor<D>, samples: usize) -> RankGradients {
        if samples == 0 {
            return RankGradients::default();
        }
        self.world.begin_backward(samples);
        RankGradients::new(self.model.backward(loss), samples, self.steps)
    }

    /// Averages the ranks' gradients by their samples, and updates the model unless the step has to be skipped. It waits for
    /// the device, and so returns a divergence in the very step.
    ///
    /// The running statistics become those of the lowest rank that had samples.
    ///
    /// # Errors
    ///
    /// As [`MixedPrecision::step`]. If that happens on some ranks only, the others get [`Error::Rank`]. After a failed forward
    /// or backward pass nothing has changed anywhere, and the next step can go ahead.
    ///
    /// [`Error::Job`] if a rank is gone, or has another optimizer or learning rate.
    pub fn step(
        &mut self,
        optim: &mut impl AmpOptimizer,
        lr: impl AmpLearningRate,
        grads: RankGradients,
    ) -> Result<()> {
        self.check_alike()?;
        self.step_together(optim.parts(Inside), lr.into_rate(Inside), grads)
    }

    fn check_alike(&self) -> Result<()> {
        self.torn.as_ref().map_or(Ok(()), |cause| {
            Err(Error::job(format!("an update has left the ranks with different weights, so resume from a checkpoint: {cause}")))
        })
    }

    /// The mean loss of the latest step over all ranks, if it had any samples.
    pub fn mean_loss(&self) -> Option<f32> {
        self.loss
    }

    /// The report on the latest step, which is the same on all ranks. A rank may ask by itself.
    ///
    /// # Errors
    ///
    /// As [`MixedPrecision::report`].
    pub fn report(&self) -> Result<StepReport> {
        self.model.report()
    }

    /// This rank's copy of the loss scaler.
    pub fn scaler(&self) -> &LossScaler {
        self.model.scaler()
    }

    /// As [`LossScaler::clear_divergence`].
    ///
    /// # Errors
    ///
    /// If a device has failed.
    pub fn clear_divergence(&mut self) -> Result<()> {
        // Gradients that are still about carry the old scale.
        self.steps += 1;
        self.world
            .agree(Call::Step, self.model.scaler_mut().clear_divergence())
            .map(drop)
    }

    /// The size of the masters' buffers on this rank's device.
    pub fn master_bytes(&self) -> usize {
        self.model.master_bytes() + self.shard.as_ref().map_or(0, |it| it.masters.bytes())
    }

    /// The whole model and optimizer as one process would have them, for a [`CheckpointWriter`](crate::CheckpointWriter), a
    /// diagnosis or the weight average. Only rank 0 gets them. What was sharded is in the host's memory.
    ///
    /// # Errors
    ///
    /// If a rank or a device has failed.
    pub fn gather<O: AmpOptimizer + Clone>(
        &self,
        optim: &O,
    ) -> Result<Option<(MixedPrecision<M>, O)>> {
        let (mut optim, want) = (optim.clone(), self.world.rank() == 0);
        let model = self.whole_model(want)?;
        if let Some(shard) = &self.shard {
            let parts = optim.parts(Inside);
            self.world
                .agree(Call::Gather, shard.check(&parts.0, &self.table))?;
            shard.gather_state(parts, want, &self.layout, &self.world)?;
        }
        Ok(want.then_some((model, optim)))
    }

    fn whole_model(&self, want: bool) -> Result<MixedPrecision<M>> {
        let mut model = self.model.clone();
        self.world.agree(Call::Gather, self.check_alike())?;
        if let Some(shard) = &self.shard {
            shard.gather_masters(&mut model, want, &self.layout, &self.world)?;
        }
        Ok(model)
    }

    /// Has rank 0 write the file of [`MixedPrecision::save_checkpoint`], with its `state`. It loads on any number of ranks,
    /// sharded or not.
    ///
    /// # Errors
    ///
    /// As that method and [`gather`](Self::gather).
    pub fn save_checkpoint(
        &self,
        path: impl AsRef<Path>,
        optim: &FusedOptimizer,
        state: &impl Serialize,
    ) -> Result<()> {
        let saved = self.gather(optim)?.map_or(Ok(()), |(model, optim)| {
            model.save_checkpoint(path, &optim, state)
        });
        self.world.agree(Call::Gather, saved).map(drop)
    }

    /// The plain f32 module, on every rank, if training went well.
    ///
    /// # Errors
    ///
    /// As [`MixedPrecision::finish`] and [`gather`](Self::gather).
    pub fn finish(&self) -> Result<M> {
        self.whole_model(true)?.finish()
    }
}

impl<M> Deref for Distributed<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.model
    }
}
