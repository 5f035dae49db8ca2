//! One rank's part of the masters and of the optimizer's state, as in ZeRO's first stage.

use std::sync::Arc;

use burn::backend::Dispatch;
use burn::backend::ops::FloatTensorOps;
use burn::module::Module;
use burn::tensor::{DType, Tensor, TensorData};

use super::layout::Layout;
use super::pieces::Pieces;
use crate::buckets::Placement;
use crate::device::queue::verify;
use crate::device::tensor::{cast, flatten, unshared};
use crate::error::{Error, Result};
use crate::optim::any::{OptimizerMut, Rule};
use crate::optim::average::Average;
use crate::optim::{Saved, Sharding, State};
use crate::params::{Masters, Parameter, ShardedMasters, Values, walk};
use crate::precision::MixedPrecision;
use crate::world::{Call, MastersService, Ranks};

#[derive(Clone, Debug)]
pub struct Shard {
    pub pieces: Pieces,
    pub masters: Masters,
    /// The number of its model.
    pub model: u64,
    /// It changes with each step.
    pub revision: u64,
    layout: Arc<Layout>,
}

impl Shard {
    /// Takes the masters of the trained parameters out of `model`, and keeps this rank's pieces.
    pub fn take<M: Module>(model: &mut MixedPrecision<M>, layout: &Arc<Layout>) -> Result<Self> {
        let device = model.scaler().device().clone();
        let (whole, _) = model.parts_mut();
        let mut weights = walk::values(whole.module);
        let (mut pieces, mut masters) = (Pieces::default(), Values::new());
        for param in &layout.table.params {
            let range = layout.ranges.get(&param.id).cloned();
            let master = range.as_ref().and_then(|_| whole.masters.take(param.id));
            let has_master = master.is_some();
            let values = master.or_else(|| weights.remove(&param.id));
            let Some((range, values)) = range.filter(|it| !it.is_empty()).zip(values) else {
                let none = Tensor::<1>::empty([0], (&device, DType::F32));
                pieces.push(param, none.into_dispatch());
                continue;
            };
            let piece = unshared(flatten(values).slice(range).into_dispatch());
            masters.extend(has_master.then(|| (param.id, piece.clone())));
            pieces.push(param, cast(piece, param.dtype));
        }
        verify(masters.values().cloned().collect(), &device)?;
        let (masters, layout) = (Masters::new(masters), layout.clone());
        Ok(Self {
            pieces,
            masters,
            model: 0,
            revision: 0,
            layout,
        })
    }

    /// Fails unless the optimizer is one whose state can be this shard's.
    pub fn check(&self, rule: &Rule) -> Result<()> {
        match rule {
            Rule::Burn(_) => Err(Error::Sharded(
                "sharded state needs a fused optimizer, such as `FusedAdamWConfig` makes".into(),
            )),
            Rule::Fused(optim) => optim.state.check_owner(&self.layout.table),
        }
    }

    /// Cuts the optimizer's state and average down to this rank's pieces, unless they are those already.
    pub fn cut(&self, OptimizerMut { rule, average }: &mut OptimizerMut) -> Result<()> {
        let ours: Arc<dyn Sharding> = self.layout.clone();
        let is_ours = |theirs: &Option<Arc<dyn Sharding>>| {
            theirs.as_ref().is_some_and(|it| Arc::ptr_eq(it, &ours))
        };
        if let Rule::Fused(optim) = rule
            && !is_ours(&optim.state.sharding)
        {
            optim.state = State::loaded(self.layout.cut(optim.state.whole(true)?)?);
            optim.state.sharding = Some(ours.clone());
        }
        if let Some(average) = average.as_mut().filter(|it| !is_ours(&it.sharding)) {
            **average = Average::new(average.rate, self.layout.cut(average.whole(true)?)?);
            average.sharding = Some(ours.clone());
        }
        Ok(())
    }

    /// Gives `working` the weights of all ranks' pieces.
    pub fn share_weights<M: Module>(&self, working: &mut M, ranks: &Ranks) -> Result<()> {
        let (own, params) = (walk::values(&self.pieces), &self.layout.table.params);
        for (bucket, slice) in self.layout.buckets.iter().zip(&self.layout.slices) {
            let piece = |part: &Placement| own[&params[part.index].id].clone();
            let pieces = slice.parts.iter().map(piece);
            let device = &params[bucket.parts[0].index].device;
            let packed = match slice.parts.is_empty() {
                true => Ok(Tensor::zeros([slice.len], (device, slice.dtype))),
                false => slice.pack(pieces.collect(), slice.dtype),
            };
            let mut weights = vec![None; params.len()];
            bucket.unpack(ranks.collective.join_slices(packed)?, &mut weights)?;
            let pairs = params.iter().zip(weights);
            let weights = pairs.filter_map(|(param, weight)| Some((param.id, weight?)));
            *working = walk::replace(working.clone(), &weights.collect());
        }
        Ok(())
    }

    /// The whole masters on the host, if this rank `wants` them.
    fn assemble(
        &self,
        ranks: &Ranks,
        wants: bool,
    ) -> Result<impl Iterator<Item = (&Parameter, TensorData)> + use<'_>> {
        let own = self.masters.values(&self.pieces, |_| true).into_iter();
        let own = own.map(|(id, piece)| Ok((id, Saved::of_tensor(piece)?)));
        let mut whole = self.layout.assemble_among(ranks, own.collect(), wants)?;
        Ok(self.layout.table.params.iter().filter_map(move |param| {
            let values = whole.remove(&param.id)?.planes.remove(0);
            Some((&**param, TensorData::new(values, param.shape.clone())))
        }))
    }

    /// Makes `masters` whole again, if this rank `wants` that. They wait on the host.
    pub fn give_back(&self, masters: &mut Masters, ranks: &Ranks, wants: bool) -> Result<()> {
        masters.sharded = None;
        for (param, values) in self.assemble(ranks, wants)? {
            masters.set_offloaded(param.id, values, param.device.as_dispatch().clone());
        }
        Ok(())
    }
}

impl MastersService for Shard {
    fn revision(&self) -> u64 {
        self.revision
    }

    fn serve(&self, ranks: &Ranks) {
        _ = self.assemble(ranks, false);
    }
}

impl ShardedMasters for Shard {
    fn fetch(&self) -> Values {
        let (model, revision) = (self.model, self.revision);
        let whole = Ranks::upgrade(&self.layout.ranks).and_then(|ranks| {
            ranks.meet(Call::Masters { model, revision }, &())?;
            self.assemble(&ranks, true)
        });
        let whole =
            whole.unwrap_or_else(|error| panic!("cannot fetch the sharded masters: {error}"));
        let upload = |(param, values): (&Parameter, _)| {
            let device = param.device.as_dispatch();
            (param.id, Dispatch::float_from_data(values, device))
        };
        whole.map(upload).collect()
    }
}
