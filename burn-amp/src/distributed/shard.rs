//! One rank's part of the masters and of the optimizer's state: its slice of each bucket.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use burn::module::{Module, ParamId};
use burn::tensor::{DType, Shape, Tensor, TensorData};

use super::pieces::Pieces;
use super::world::{Call, World};
use crate::device::extension::Fallible;
use crate::device::queue::verify;
use crate::device::tensor::{cast, flatten, read_floats, unshared};
use crate::error::{Error, Result};
use crate::optim::average::Average;
use crate::optim::{Saved, State};
use crate::params::{Masters, Parameter, Table, Values, walk};
use crate::precision::MixedPrecision;
use crate::step::buckets::Bucket;
use crate::step::{Kind, Parts};

/// How the trained parameters lie in buckets.
#[derive(Debug)]
pub struct Layout {
    pub params: Vec<Arc<Parameter>>,
    pub buckets: Vec<Bucket>,
}

#[derive(Debug)]
pub struct Shard {
    pub pieces: Pieces,
    pub masters: Masters,
    /// This rank's slice of each bucket, with the pieces as its parts.
    pub slices: Vec<Bucket>,
    /// The elements that it has of each trained parameter.
    ranges: HashMap<ParamId, Range<usize>>,
    /// No other shard has it.
    number: u64,
}

type HostValues = HashMap<ParamId, Vec<f32>>;

impl Shard {
    /// Takes the masters of the trained parameters out of `model`, and keeps this rank's pieces.
    pub fn new<M: Module>(
        model: &mut MixedPrecision<M>,
        layout: &Layout,
        world: &World,
    ) -> Result<Self> {
        static NUMBERS: AtomicU64 = AtomicU64::new(0);
        let (mut slices, mut ranges) = (Vec::new(), HashMap::new());
        for bucket in &layout.buckets {
            let (len, mut parts) = (bucket.len / world.size(), Vec::new());
            let first = world.slice() * len;
            for (at, offset, shape) in &bucket.parts {
                let [start, end] = [first, first + len]
                    .map(|it| it.saturating_sub(*offset).min(shape.num_elements()));
                ranges.insert(layout.params[*at].id, start..end);
                parts.extend(
                    (start < end).then(|| (*at, offset + start - first, Shape::new([end - start]))),
                );
            }
            slices.push(Bucket {
                dtype: bucket.dtype,
                len,
                parts,
            });
        }

        let (working, whole, scaler) = model.parts_mut();
        let (device, mut weights) = (scaler.device(), walk::values(working));
        let (mut pieces, mut masters) = (Pieces::default(), Values::new());
        for param in &Table::of(working).params {
            let range = ranges.get(&param.id).cloned();
            let master = range.as_ref().and_then(|_| whole.take(param.id));
            let (has_master, values) = (
                master.is_some(),
                master.or_else(|| weights.remove(&param.id)),
            );
            match range.filter(|it| !it.is_empty()).zip(values) {
                Some((range, values)) => {
                    let piece = unshared(flatten(values).slice(range).into_dispatch());
                    masters.extend(has_master.then(|| (param.id, piece.clone())));
                    pieces.push(param, cast(piece, param.dtype));
                }
                None => pieces.push(
                    param,
                    Tensor::<1>::empty([0], (device, DType::F32)).into_dispatch(),
                ),
            }
        }
        verify(masters.values().cloned().collect(), device)?;
        Ok(Self {
            pieces,
            masters: Masters::new(masters),
            slices,
            ranges,
            number: NUMBERS.fetch_add(1, Ordering::Relaxed),
        })
    }

    /// Fails unless the optimizer is one whose state can be this shard's.
    pub fn check(&self, optim: &Kind, table: &Table) -> Result<()> {
        let problem = match optim {
            Kind::Stock(_) => {
                "sharded state needs a fused optimizer, such as `FusedAdamWConfig` makes"
            }
            Kind::Fused(it) if it.state.shard.is_some_and(|it| it != self.number) => {
                "this optimizer has a shard of another model's state"
            }
            Kind::Fused(it) if it.state.belongs_elsewhere(table) => {
                "the optimizer's state belongs to none of this module's parameters. Load the module's record as well, which restores their ids"
            }
            Kind::Fused(_) => return Ok(()),
        };
        Err(Error::untrainable(problem))
    }

    /// Cuts whatever is still whole of the optimizer's state and average down to this rank's pieces.
    pub fn cut(&self, (optim, average): &mut Parts, table: &Table) -> Result<()> {
        let cut = |id: ParamId, shape: &mut Shape, planes: &mut [Vec<f32>]| {
            let (Some(range), Some(param)) = (self.ranges.get(&id), table.get(id)) else {
                return Ok(true);
            };
            if *shape != param.shape {
                let problem = format!(
                    "has shape {:?}, but optimizer state of shape {:?}",
                    param.shape.as_slice(),
                    shape.as_slice()
                );
                return Err(Error::parameter(param.path(), problem));
            }
            planes
                .iter_mut()
                .for_each(|it| *it = it[range.clone()].to_vec());
            *shape = Shape::new([range.len()]);
            Ok(!range.is_empty())
        };
        if let Kind::Fused(optim) = optim
            && optim.state.shard.is_none()
        {
            let mut kept = HashMap::new();
            for (id, mut saved) in optim.state.download()? {
                kept.extend(cut(id, &mut saved.shape, &mut saved.moments)?.then_some((id, saved)));
            }
            optim.state = State::loaded(kept);
            optim.state.shard = Some(self.number);
        }
        if let Some(average) = average.as_mut().filter(|it| !it.is_shard) {
            let mut kept = HashMap::new();
            for (id, (mut shape, mut values)) in average.download()? {
                kept.extend(
                    cut(id, &mut shape, std::slice::from_mut(&mut values))?
                        .then_some((id, (shape, values))),
                );
            }
            **average = Average::new(average.rate, kept);
            average.is_shard = true;
        }
        Ok(())
    }

    /// Gives `working` the weights of all ranks' pieces.
    pub fn share_weights<M: Module>(
        &self,
        working: &mut M,
        layout: &Layout,
        world: &World,
    ) -> Result<()> {
        let (mut own, device) = (walk::values(&self.pieces), &layout.params[0].device);
        for (bucket, slice) in layout.buckets.iter().zip(&self.slices) {
            let pieces: Vec<_> = slice
                .parts
                .iter()
                .filter_map(|(at, ..)| own.remove(&layout.params[*at].id))
                .collect();
            let packed = match pieces.is_empty() {
                true => Ok(Tensor::zeros([slice.len], (device, slice.dtype))),
                false => slice.pack(pieces).map_err(Error::from),
            };
            let weights = bucket.unpack(world.confirmed(world.spread(packed)?)?)?;
            *working = walk::replace(
                working.clone(),
                &weights.map(|(at, it)| (layout.params[at].id, it)).collect(),
            );
        }
        Ok(())
    }

    /// The whole parameters of which the ranks have these pieces. A rank that does not `want` them gets none.
    fn assemble(
        &self,
        own: Result<HostValues>,
        want: bool,
        layout: &Layout,
        world: &World,
    ) -> Result<HostValues> {
        let places = |own: &HostValues| {
            (0..layout.params.len())
                .filter(|at| own.contains_key(&layout.params[*at].id))
                .collect::<Vec<_>>()
        };
        let present = world.agree(Call::Gather, own.as_ref().map(places).map_err(Error::clone))?;
        let (present, own): (HashSet<_>, _) = (present.into_iter().flatten().collect(), own?);
        let mut whole = HostValues::new();
        for (bucket, slice) in layout.buckets.iter().zip(&self.slices) {
            let mut parts = bucket
                .parts
                .iter()
                .filter(|(at, ..)| present.contains(at))
                .peekable();
            if parts.peek().is_none() {
                continue;
            }
            let mut values = vec![0.0; slice.len];
            for (at, offset, _) in &slice.parts {
                let piece = own.get(&layout.params[*at].id).map_or(&[][..], |it| it);
                values[*offset..][..piece.len()].copy_from_slice(piece);
            }
            let mut all = world.spread_from_host(&values)?;
            for (at, offset, shape) in parts.filter(|_| want) {
                whole.insert(
                    layout.params[*at].id,
                    all.floats_mut()[*offset..][..shape.num_elements()].to_vec(),
                );
            }
        }
        Ok(whole)
    }

    /// Gives `model` its masters back, if this rank `want`s them. They wait on the host.
    pub fn gather_masters<M: Module>(
        &self,
        model: &mut MixedPrecision<M>,
        want: bool,
        layout: &Layout,
        world: &World,
    ) -> Result<()> {
        let own = self.masters.values(&self.pieces, |_| true).into_iter();
        let own: Fallible<_> = own
            .map(|(id, piece)| Ok((id, read_floats(flatten(piece))?)))
            .collect();
        let mut whole = self.assemble(own.map_err(Error::from), want, layout, world)?;
        for param in &layout.params {
            if let Some(values) = whole.remove(&param.id) {
                let values = TensorData::new(values, param.shape.clone());
                model.parts_mut().1.set_parked(
                    param.id,
                    values,
                    param.device.as_dispatch().clone(),
                );
            }
        }
        Ok(())
    }

    /// The same for the optimizer's state and average.
    pub fn gather_state(
        &self,
        (optim, average): Parts,
        want: bool,
        layout: &Layout,
        world: &World,
    ) -> Result<()> {
        let is_cut = |id: &ParamId| self.ranges.contains_key(id);
        if let Kind::Fused(optim) = optim
            && optim.state.shard.is_some()
        {
            let own = optim.state.download();
            let steps_of = |own: &HashMap<ParamId, Saved>| {
                layout
                    .params
                    .iter()
                    .enumerate()
                    .filter_map(|(at, it)| Some((at, own.get(&it.id)?.steps)))
                    .collect::<Vec<_>>()
            };
            let steps = world.agree(
                Call::Gather,
                own.as_ref().map(steps_of).map_err(Error::clone),
            )?;
            let (own, mut whole): (HashMap<_, _>, HashMap<_, _>) =
                own?.into_iter().partition(|(id, _)| is_cut(id));
            for (at, steps) in steps.into_iter().flatten() {
                let param = &layout.params[at];
                whole.insert(
                    param.id,
                    Saved {
                        path: param.path().to_owned(),
                        shape: param.shape.clone(),
                        steps,
                        moments: Vec::new(),
                    },
                );
            }
            for moment in 0..optim.recipe()?.moments.len() {
                let pieces = own.iter().map(|(id, it)| (*id, it.moments[moment].clone()));
                for (id, values) in self.assemble(Ok(pieces.collect()), want, layout, world)? {
                    whole.entry(id).and_modify(|it| it.moments.push(values));
                }
            }
            optim.state = State::loaded(whole);
        }
        if let Some(average) = average.filter(|it| it.is_shard) {
            let mut whole = HashMap::new();
            let own = average.download().map(|all| {
                let own: HashMap<_, _>;
                (own, whole) = all.into_iter().partition(|(id, _)| is_cut(id));
                own.into_iter()
                    .map(|(id, (_, values))| (id, values))
                    .collect()
            });
            let mut values = self.assemble(own, want, layout, world)?;
            whole.extend(
                layout
                    .params
                    .iter()
                    .filter_map(|it| Some((it.id, (it.shape.clone(), values.remove(&it.id)?)))),
            );
            *average = Average::new(average.rate, whole);
        }
        Ok(())
    }
}
