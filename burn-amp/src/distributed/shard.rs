//! One rank's part of the masters and of the optimizer's state, as in ZeRO's first stage.

use std::sync::Arc;

use burn::backend::DispatchTensor;
use burn::module::{Module, ParamId};
use burn::tensor::{DType, Tensor};

use super::layout::Layout;
use super::pieces::Pieces;
use crate::buckets::Placement;
use crate::device::queue::verify;
use crate::device::tensor::{cast, flatten, from_floats, read_floats, unflatten, unshared};
use crate::error::{Error, Result};
use crate::optim::any::{OptimizerMut, Rule};
use crate::optim::{SavedState, Shardable, Sharding, State};
use crate::params::{Masters, ShardedMasters, Values, walk};
use crate::precision::MixedPrecision;
use crate::world::{Call, Lender, Piece, Ranks, Wanted};

#[derive(Clone, Debug)]
pub struct Shard {
    pub pieces: Pieces,
    pub masters: Masters,
    /// The parameters whose masters it has a piece of, or another rank's shard does.
    spread: Arc<[ParamId]>,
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
        let mut spread = Vec::new();
        for param in &layout.table.params {
            let range = layout.ranges.get(&param.id).cloned();
            let has_master = range.is_some() && whole.masters.contains(param.id);
            let own = range
                .filter(|it| !it.is_empty())
                .zip(weights.remove(&param.id));
            let piece = own.map(|(range, weight)| {
                let cut = |master| unshared(flatten(master).slice(range).into_dispatch());
                whole.masters.peek(param.id, weight, cut)
            });
            if has_master {
                whole.masters.remove(param.id);
                spread.push(param.id);
            }
            let Some(piece) = piece.transpose()? else {
                let none = Tensor::<1>::empty([0], (&device, DType::F32));
                pieces.push(param, none.into_dispatch());
                continue;
            };
            masters.extend(has_master.then(|| (param.id, piece.clone())));
            pieces.push(param, cast(piece, param.dtype));
        }
        verify(masters.values().cloned().collect(), &device)?;
        let (masters, layout) = (Masters::new(masters), layout.clone());
        Ok(Self {
            pieces,
            masters,
            spread: spread.into(),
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
            optim.state = State::loaded(self.pieces_of(&optim.state)?);
            optim.state.sharding = Some(ours.clone());
        }
        if let Some(average) = average.as_mut().filter(|it| !is_ours(&it.sharding)) {
            **average = average.with_values(self.pieces_of(*average)?)?;
            average.sharding = Some(ours.clone());
        }
        Ok(())
    }

    /// Those of state that was not sharded are read only when they are needed.
    fn pieces_of(&self, state: &impl Shardable) -> Result<SavedState> {
        match state.sharding() {
            Some(_) => state.held(|whole| self.layout.cut(whole)),
            None => self.layout.cut(state.own()?),
        }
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

    /// One whole master, on the host.
    fn assemble(&self, id: ParamId) -> Option<Result<Vec<f32>>> {
        let index = self
            .layout
            .table
            .index_of(id)
            .filter(|_| self.spread.contains(&id))?;
        let len = self.layout.table.params[index].elements();
        let wanted = Wanted {
            lender: self.revision,
            index,
            plane: 0,
        };
        Some(Ranks::upgrade(&self.layout.ranks).and_then(|ranks| ranks.fetch(wanted, self, len)))
    }

    /// Makes `masters` whole again, if this rank `wants` that. They wait on the host. All ranks call it.
    pub fn give_back(&self, masters: &mut Masters, ranks: &Ranks, wants: bool) -> Result<()> {
        masters.sharded = None;
        let mut params = self.layout.table.params.iter().filter(|_| wants);
        let given = params.try_for_each(|param| {
            if let Some(values) = self.assemble(param.id).transpose()? {
                masters.set_on_host(param.id, values, param.shape.clone(), param.device.clone());
            }
            Ok(())
        });
        ranks.agree(Call::Gather, given).map(drop)
    }
}

impl Lender for Shard {
    fn piece(&self, wanted: Wanted) -> Result<Piece> {
        let id = self.layout.table.params[wanted.index].id;
        let range = &self.layout.ranges[&id];
        if range.is_empty() {
            return Ok(Piece::default());
        }
        let read = |master| read_floats(flatten(master));
        let values = self
            .masters
            .peek(id, self.pieces.get(wanted.index), read)??;
        Ok(Piece {
            first: range.start,
            values,
        })
    }
}

impl ShardedMasters for Shard {
    fn ids(&self) -> Vec<ParamId> {
        self.spread.to_vec()
    }

    fn fetch(&self, id: ParamId) -> Option<Result<DispatchTensor>> {
        let (param, values) = (self.layout.table.get(id)?, self.assemble(id)?);
        Some(values.map(|it| unflatten(from_floats(it, &param.device), param.shape.clone())))
    }
}
