//! The driver that adds the other processes to a model.

use std::ops::Deref;
use std::sync::Arc;

use burn::module::Module;
use burn::tensor::{Device, Gradients, Tensor};
use burn_amp_core::extension::Tensors;
use burn_amp_core::lock;

use super::layout::Layout;
use super::shard::Shard;
use super::{alike, checks};
use crate::buckets::Member;
use crate::device::{computes_on, random};
use crate::error::{Error, Result};
use crate::gradients::{Count, Loss, OtherRanks, ScaledGradients, ScaledLoss, mean_loss};
use crate::params::Table;
use crate::precision::{Change, MixedPrecision, Wrapped, forward_module};
use crate::scaler::LossScaler;
use crate::world::{Call, Ranks, World};

/// Trains a [`MixedPrecision`] model in every process of a [`World`]. It dereferences to that model, and is a Burn module as that is.
/// In a world of one it only forwards.
///
/// A step takes the mean gradient over the samples of all ranks. One overflow or bad loss anywhere skips it everywhere, and
/// all ranks hold the same bits afterwards. Its own methods that can fail must be called on every rank, and then fail on all. So must a
/// mapper that changes the model.
///
/// ```
/// use burn::nn::LinearConfig;
/// use burn::tensor::{DType, Tensor};
/// use burn_amp::{Distributed, FusedAdamWConfig, MixedPrecisionConfig, Precision, ScaledGradients, World};
///
/// let world = World::from_launcher()?;
/// let device = world.device().autodiff();
/// let model = MixedPrecisionConfig::new(Precision::F16).init(LinearConfig::new(1, 1).init(&device))?;
/// let mut model = Distributed::new(model, &world)?;
/// let mut optim = FusedAdamWConfig::new().init();
///
/// let mut grads = ScaledGradients::default();
/// for part in world.share(&[0.1f32, 0.2, 0.3]).chunks(2) {
///     let x = Tensor::<1>::from_floats(part, &device).unsqueeze_dim::<2>(1);
///     let loss = model.forward(model.cast(x)).cast(DType::F32).square().mean();
///     grads.accumulate(model.backward(loss, part.len()))?;
/// }
/// model.step(&mut optim, 0.01, grads)?;
/// let net = model.finish()?;
/// # Ok::<_, burn_amp::Error>(())
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "DistributedDataParallel", alias = "DDP", alias = "ZeRO")]
pub struct Distributed<M> {
    pub(crate) model: MixedPrecision<M>,
    pub(crate) world: World,
    /// The model's number in its world.
    pub(super) number: u64,
    pub(crate) is_sharded: bool,
    /// As of the latest [`join`](Self::join).
    pub(super) layout: Option<Arc<Layout>>,
    pub(super) shard: Option<Arc<Shard>>,
    /// A mapper has run since, so the ranks may differ.
    pub(crate) is_changed: bool,
    /// The running states as all ranks had them after the latest step, in the layout's order.
    pub(super) states: Tensors,
    /// Steps since it was wrapped.
    pub(super) steps: u64,
    /// The losses of the latest step.
    pub(crate) losses: Vec<Loss>,
    /// Why the ranks are no longer alike.
    pub(super) out_of_sync: Option<String>,
}

/// Where the ranks' weights have come from.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    /// If they have steps behind them, they must be alike already.
    Built,
    Mapped,
    OneFile,
}

/// A model in a world of one.
impl<M: Module> From<MixedPrecision<M>> for Distributed<M> {
    fn from(model: MixedPrecision<M>) -> Self {
        Self {
            world: World::alone(std::slice::from_ref(model.scaler().device())),
            model,
            number: 0,
            is_sharded: false,
            layout: None,
            shard: None,
            is_changed: false,
            states: Vec::new(),
            steps: 0,
            losses: Vec::new(),
            out_of_sync: None,
        }
    }
}

impl<M: Module> Distributed<M> {
    /// Gives every rank the parameters and running statistics of rank 0. Each keeps the whole optimizer, and from here on draws
    /// random numbers of its own.
    ///
    /// # Errors
    ///
    /// If the ranks differ in their parameters, precision, scaler or checkpoint, or a model is not on its rank's device.
    pub fn new(model: MixedPrecision<M>, world: &World) -> Result<Self> {
        Self::wrap(model, false, world)
    }

    /// As [`new`](Self::new), but of N ranks each keeps only 1/N of the masters, and of a fused optimizer's moments and average.
    /// A step sends as much as without.
    pub fn sharded(model: MixedPrecision<M>, world: &World) -> Result<Self> {
        Self::wrap(model, true, world)
    }

    fn wrap(model: MixedPrecision<M>, is_sharded: bool, world: &World) -> Result<Self> {
        let mut wrapped = Self::unjoined(model, is_sharded, world);
        if let Some(ranks) = &wrapped.world.ranks {
            // The shards of models that have been dropped.
            lock(&ranks.lenders)
                .shards
                .retain(|_, shard| Arc::strong_count(shard) > 1);
            wrapped.number = ranks.next_number();
        }
        wrapped.join(Origin::Built)?;
        Ok(wrapped)
    }

    pub(super) fn unjoined(model: MixedPrecision<M>, is_sharded: bool, world: &World) -> Self {
        Self {
            world: world.clone(),
            is_sharded,
            is_changed: world.ranks.is_some(),
            ..Self::from(model)
        }
    }

    /// Makes the ranks alike, and shards the masters.
    pub(super) fn join(&mut self, origin: Origin) -> Result<()> {
        let placed = self.model.check_trainable().and(self.check_device());
        let Some(ranks) = self.world.ranks.clone() else {
            return placed;
        };
        let may_be_resumed = origin == Origin::Built;
        let facts =
            placed.and_then(|()| checks::describe(&self.model, self.is_sharded, may_be_resumed));
        checks::compare(&ranks.agree(Call::Wrap, facts)?)?;
        if origin == Origin::OneFile {
            lock(&ranks.lenders).shards.remove(&self.number);
        } else {
            // This is a mapper that changes nothing on rank 0, which writes the checkpoints.
            let changed = self.model.scaler().stepper.changed.clone();
            self.model = alike::like_first_rank(self.model.clone(), &ranks)?;
            self.model.scaler_mut().stepper.changed = changed;
        }
        let table = Table::of(&*self.model);
        ranks.learn_paths(&table);
        let known = self.layout.take_if(|it| Arc::ptr_eq(&it.table, &table));
        let layout = known.unwrap_or_else(|| Arc::new(Layout::new(&self.model, table, &ranks)));
        let mut model = self.model.clone();
        let shard = model.check_ready().and_then(|()| {
            self.is_sharded
                .then(|| Shard::take(&mut model, &layout))
                .transpose()
        });
        ranks.agree(Call::Wrap, shard.as_ref().map(drop).map_err(Error::clone))?;
        self.states = alike::values_of(&*model, &layout.states);
        (self.model, self.layout, self.shard) = (model, Some(layout), shard?.map(Arc::new));
        self.is_changed = false;
        self.publish_shard();
        random::set_apart(ranks.rank, &ranks.device);
        Ok(())
    }

    fn check_device(&self) -> Result<()> {
        let (device, own) = (self.model.scaler().device(), self.world.device());
        computes_on(device, &own).then_some(()).ok_or_else(|| Error::job(format!(
            "the model is on {device:?}, but this rank's device is {own:?}. Build it on `world.device()`"
        )))
    }

    /// Lets the model and the other ranks fetch the masters of the shard as it is now.
    pub(super) fn publish_shard(&mut self) {
        if let Some((shard, ranks)) = self.shard.as_mut().zip(self.world.ranks.as_ref()) {
            let own = Arc::make_mut(shard);
            own.revision = ranks.next_number();
            ranks.lend_as(shard.revision, &(shard.clone() as _));
            lock(&ranks.lenders)
                .shards
                .insert(self.number, shard.clone());
            self.model.parts_mut().0.masters.sharded = Some(shard.clone());
        }
    }

    /// Takes the shard from its other holders until it is published again, so that it can change in place.
    pub(super) fn withdraw_shard(&mut self) -> (&mut Shard, &mut MixedPrecision<M>) {
        self.model.parts_mut().0.masters.sharded = None;
        for ranks in self.world.ranks.iter() {
            lock(&ranks.lenders).shards.remove(&self.number);
        }
        let shard = self.shard.as_mut().expect("the state is sharded");
        (Arc::make_mut(shard), &mut self.model)
    }

    /// The same around what `change` makes of the model. A mapper gives that all its masters back.
    fn with(mut self, change: impl Change<MixedPrecision<M>>, is_mapped: bool) -> Self {
        self.model = change(self.model);
        if let Some(ranks) = self.world.ranks.as_ref().filter(|_| is_mapped) {
            ranks.learn_paths(&Table::of(&*self.model));
            (self.is_changed, self.shard) = (true, None);
        }
        self
    }

    /// Runs the backward pass for `loss`, which is the mean over `count` samples or tokens. Call it once for each micro-batch,
    /// and [`accumulate`](ScaledGradients::accumulate) the results. Ranks need not have equally many.
    ///
    /// With a count of 0 the loss is ignored. If its batch went through a shared norm, the other ranks' gradients still flow through that.
    pub fn backward<const D: usize>(&self, loss: Tensor<D>, count: usize) -> ScaledGradients {
        let (scale, model) = (self.model.scaler().scale(), &self.model);
        self.divisor(count)
            .map_or_else(ScaledGradients::failed, |divisor| {
                let count = Count::new(count, divisor);
                self.with_ranks(ScaledLoss::gradients(
                    loss,
                    scale,
                    count,
                    &**model,
                    &model.leaves,
                ))
            })
    }

    /// What this process's next backward pass divides its sum by. It waits for the other ranks to come to theirs.
    pub(crate) fn divisor(&self, samples: usize) -> Result<usize> {
        let ranks = self.world.ranks.as_ref();
        Ok(ranks
            .map_or(Ok(samples), |ranks| ranks.most_samples(samples))?
            .max(1))
    }

    /// Tells `grads` that other ranks have the rest of their batch.
    pub(crate) fn with_ranks(&self, mut grads: ScaledGradients) -> ScaledGradients {
        let has_loss = !grads.losses.is_empty();
        if let Some(ranks) = self.world.ranks.clone().filter(|_| has_loss) {
            let model = self.number;
            ranks.set_awaiting_step(model, true);
            grads.ranks = Some(Arc::new(RanksOfModel { ranks, model }));
        }
        grads.meant_for(&self.model.scaler().stepper.scaler)
    }

    /// The mean loss of the latest step over all ranks, if it had any samples. It waits for the device, and gives `None` if that has failed.
    pub fn mean_loss(&self) -> Option<f32> {
        self.mean_loss_on_device()?.try_into_scalar().ok()
    }

    /// The same without waiting, for a loop that reads its losses only now and then.
    pub fn mean_loss_on_device(&self) -> Option<Tensor<1>> {
        mean_loss(&self.losses, self.losses.iter().map(|it| it.samples).sum())
    }

    /// As [`LossScaler::clear_divergence`].
    pub fn clear_divergence(&mut self) -> Result<()> {
        let cleared = self.model.scaler_mut().clear_divergence();
        self.world.agree(Call::Values, cleared).map(drop)
    }

    /// The size of the masters' buffers on this rank's device.
    pub fn master_bytes(&self) -> usize {
        self.model.master_bytes() + self.shard.as_ref().map_or(0, |it| it.masters.bytes())
    }
}

#[derive(Debug)]
struct RanksOfModel {
    ranks: Arc<Ranks>,
    model: u64,
}

impl OtherRanks for RanksOfModel {
    fn average(&self, grads: &mut ScaledGradients, own: Result<()>) -> Result<()> {
        let table = grads.table.clone().unwrap_or_default();
        let tensors = grads.take_by_index(&table);
        let device: Device = grads.device().unwrap_or(self.ranks.device.clone());
        self.ranks.meet(Call::Unscale { model: self.model }, &())?;
        let own = own.map(|()| Member { device, tensors });
        let mut means = self
            .ranks
            .mean_in_f32(own, grads.count.map_or(1, |count| count.samples))?;
        for entry in &mut grads.entries {
            if let Some(at) = table.index_of(entry.param.id) {
                entry.grad = means[at].take();
            }
        }
        Ok(())
    }
}

impl<M: Module> Wrapped for Distributed<M> {
    fn loss_scaler(&self) -> &LossScaler {
        self.model.scaler()
    }

    fn collect(&self, loss: &ScaledLoss, grads: &mut Option<Gradients>) -> ScaledGradients {
        self.with_ranks(self.model.collect(loss, grads))
    }
}

forward_module!(Distributed);

impl<M> Deref for Distributed<M> {
    type Target = MixedPrecision<M>;

    fn deref(&self) -> &MixedPrecision<M> {
        &self.model
    }
}
