//! The model with its optimizer: on the devices of this process, or as one rank of several.

use anyhow::Result;
use burn::module::Module;
use burn::tensor::{DType, Device, Tensor};
use burn_amp::{
    AmpLearningRate, AmpOptimizer, DataParallel, Distributed, Error, LossScaler, MixedPrecision,
    RankGradients, ScaledGradients,
};
use burn_safe_norm::SyncGroup;

use super::optimizer::Optimizer;
use super::{Flags, Hardware};

#[allow(clippy::large_enum_variant, reason = "a run has one")]
enum Model<N> {
    Local(DataParallel<N>),
    Rank(Distributed<N>),
}

enum Gradients {
    Local(ScaledGradients),
    Rank(RankGradients),
}

impl<N: Module> Model<N> {
    fn step(
        &mut self,
        optim: &mut impl AmpOptimizer,
        lr: impl AmpLearningRate,
        grads: Gradients,
    ) -> Result<(), Error> {
        match (self, grads) {
            (Self::Local(model), Gradients::Local(grads)) => model.step(optim, lr, grads),
            (Self::Rank(model), Gradients::Rank(grads)) => model.step(optim, lr, grads),
            _ => unreachable!("each kind of model gives its own kind of gradients"),
        }
    }
}

pub struct Engine<'a, N> {
    model: Model<N>,
    optim: Optimizer,
    group: Option<SyncGroup>,
    hardware: &'a Hardware,
    batch_size: usize,
}

impl<'a, N: Module> Engine<'a, N> {
    pub fn new(
        (model, optim): (MixedPrecision<N>, Optimizer),
        sync_norm: bool,
        hardware: &'a Hardware,
        flags: &Flags,
    ) -> Result<Self> {
        let (model, group) = match &hardware.world {
            None => (
                Model::Local(DataParallel::new(model, &hardware.devices)?),
                sync_norm
                    .then(|| SyncGroup::new(hardware.count()))
                    .transpose()?,
            ),
            Some(world) => (
                Model::Rank(if flags.shard {
                    Distributed::sharded(model, world)?
                } else {
                    Distributed::new(model, world)?
                }),
                sync_norm.then(|| SyncGroup::across(world.rank(), world.norm_exchange())),
            ),
        };
        Ok(Self {
            model,
            optim,
            group,
            hardware,
            batch_size: flags.batch_size.get(),
        })
    }

    /// One step on these samples. `loss_of` gives the mean loss of a micro-batch. Returns shares that add up to the step's mean loss.
    pub fn step(
        &mut self,
        indices: &[usize],
        lr: impl AmpLearningRate,
        loss_of: impl Fn(&N, &Device, &[usize]) -> Tensor<1> + Sync,
    ) -> Result<Vec<Tensor<1>>> {
        let (hardware, group) = (self.hardware, &self.group);
        let batches_of = |rank: usize| {
            indices
                .chunks(self.batch_size)
                .skip(rank)
                .step_by(hardware.count())
        };
        let enter = |rank: usize| group.as_ref().map(|group| group.enter(rank)).transpose();
        let (grads, mut shares) = match &mut self.model {
            Model::Local(model) => {
                let (grads, shares) = model.backward(indices.len(), |replica| {
                    let (rank, device) = (replica.rank(), replica.device().clone());
                    let guard = enter(rank)?;
                    let mut share = Tensor::zeros([1], (&hardware.devices[rank], DType::F32));
                    for own in batches_of(rank) {
                        let loss = loss_of(replica, &device, own);
                        replica.backward(loss.clone(), own.len())?;
                        share = share + loss.inner() * (own.len() as f64 / indices.len() as f64);
                    }
                    guard.map(|guard| guard.finish()).transpose()?;
                    Ok(share)
                })?;
                (Gradients::Local(grads), shares)
            }
            Model::Rank(model) => {
                let (guard, mut grads) = (enter(hardware.rank())?, RankGradients::default());
                for own in batches_of(hardware.rank()) {
                    grads.accumulate(
                        model.backward(loss_of(model, &hardware.first(), own), own.len()),
                    )?;
                }
                guard.map(|guard| guard.finish()).transpose()?;
                (Gradients::Rank(grads), Vec::new())
            }
        };
        match &mut self.optim {
            Optimizer::Plain(optim) => self.model.step(optim, lr, grads)?,
            Optimizer::Averaged(optim) => self.model.step(optim, lr, grads)?,
        }
        if let Model::Rank(model) = &self.model {
            shares.extend(
                model
                    .mean_loss()
                    .map(|loss| Tensor::from_data([loss], (&hardware.devices[0], DType::F32))),
            );
        }
        Ok(shares)
    }

    pub fn net(&self) -> &N {
        match &self.model {
            Model::Local(model) => model,
            Model::Rank(model) => model,
        }
    }

    pub fn scaler(&self) -> &LossScaler {
        match &self.model {
            Model::Local(model) => model.scaler(),
            Model::Rank(model) => model.scaler(),
        }
    }

    /// The masters and the moments in this process.
    pub fn state_bytes(&self) -> usize {
        let masters = match &self.model {
            Model::Local(model) => model.master_bytes(),
            Model::Rank(model) => model.master_bytes(),
        };
        masters + self.optim.fused().state_bytes()
    }

    /// All ranks call it, and only the first gets anything.
    pub fn whole(&self) -> Result<Option<(MixedPrecision<N>, Optimizer)>> {
        Ok(match (&self.model, &self.optim) {
            (Model::Local(model), optim) => Some((MixedPrecision::clone(model), optim.clone())),
            (Model::Rank(model), Optimizer::Plain(optim)) => model
                .gather(optim)?
                .map(|(model, it)| (model, Optimizer::Plain(it))),
            (Model::Rank(model), Optimizer::Averaged(optim)) => model
                .gather(optim)?
                .map(|(model, it)| (model, Optimizer::Averaged(it))),
        })
    }
}
