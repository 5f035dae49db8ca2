//! The f32 value of each parameter that is narrower in the working copy.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::module::{Module, ParamId};
use burn::tensor::{DType, Device, Shape};
use burn_amp_core::extension::{Fallible, pass};

use super::filling::Filling;
use super::flat::Flat;
use super::offloaded::{self, Home, Offloaded, Upload};
use super::plane::Plane;
use super::widen::Widen;
use super::{Parameter, Source, Values, compact, walk};
use crate::device::queue::{release, verify};
use crate::device::tensor::{
    bytes_of, cast, device_of, flatten, from_words, read_floats, unshared,
};
use crate::error::{Error, Result};
use crate::notice::warn;

/// Steps in a row that fetch the masters from the host, before a warning says what that costs.
const FETCHING_STEPS: u32 = 10;

/// A master is a tensor of its own until a fused optimizer first updates it. So wrapping copies nothing, and
/// neither a frozen weight nor one that Burn's optimizers step is ever packed.
#[derive(Clone, Debug, Default)]
pub struct Masters {
    /// Masters that no fused step has packed yet, or that were set since. They override the flat stores.
    unpacked: Values,
    flat: Flat,
    /// What a compact optimizer keeps in place of `flat`. The working copy has the rest.
    corrections: Flat,
    /// Parameters whose master is the half weight plus a correction.
    corrected: HashSet<ParamId>,
    /// Masters that are not on the device. They are in none of the other fields.
    offloaded: HashMap<ParamId, Arc<Offloaded>>,
    fetching_steps: u32,
    has_warned: bool,
    /// The masters that are spread over several ranks.
    pub sharded: Option<Arc<dyn ShardedMasters>>,
}

pub trait ShardedMasters: std::fmt::Debug + Send + Sync {
    /// In the same order on every rank.
    fn ids(&self) -> Vec<ParamId>;

    /// Fetches one from all ranks, if it is among those.
    fn fetch(&self, id: ParamId) -> Option<Result<DispatchTensor>>;
}

impl Masters {
    pub fn new(unpacked: Values) -> Self {
        Self {
            unpacked,
            ..Self::default()
        }
    }

    /// Takes the master of a frozen weight off the device. It has this `value`, in any float type, and is `half` in the working copy. If
    /// the device has failed, the master stays there.
    pub fn offload(&mut self, id: ParamId, value: DispatchTensor, half: DispatchTensor) {
        let has_values = value.shape().num_elements() > 0;
        match has_values
            .then(|| Offloaded::of_frozen(value.clone(), half))
            .flatten()
        {
            Some(master) => self.set_offloaded(id, Arc::new(master)),
            None => _ = self.set(id, cast(value, DType::F32)),
        }
    }

    /// For a parameter that has no place in a store.
    pub fn set_on_host(&mut self, id: ParamId, values: Vec<f32>, shape: Shape, device: Device) {
        let values = Source::Held(Arc::new(values));
        self.set_offloaded(id, Arc::new(Offloaded::on_host(values, shape, device)));
    }

    /// The same for a master that stays in a file until [`settle`](Self::settle), unless a store or a shard takes it before.
    pub fn set_in_file(&mut self, id: ParamId, upload: impl Upload) {
        self.set_offloaded(id, Arc::new(Offloaded::new(Home::File, upload)));
    }

    fn set_offloaded(&mut self, id: ParamId, master: Arc<Offloaded>) {
        self.offloaded.insert(id, master);
        self.unpacked.remove(&id);
    }

    /// Takes over a master that `other` has for the same `working` copy, if there is one.
    pub fn adopt(&mut self, id: ParamId, other: &Self, working: DispatchTensor) -> Result<()> {
        match other.offloaded.get(&id) {
            Some(master) => self.set_offloaded(id, master.clone()),
            None if other.unpacked.contains_key(&id) => {
                _ = self.set(id, other.unpacked[&id].clone())
            }
            None if other.contains(id) => _ = self.set(id, other.peek(id, working, unshared)?),
            None => {}
        }
        Ok(())
    }

    /// The [checksum](offloaded::checksum) of a parameter with this `working` copy.
    pub fn checksum(&self, id: ParamId, working: DispatchTensor) -> Result<u32> {
        match self.offloaded.get(&id) {
            Some(master) => master.checksum(),
            None => self.peek(id, working, offloaded::checksum)?,
        }
    }

    /// Reads the masters that are still in a file. Those of the `frozen` working weights leave the device again.
    pub fn settle(&mut self, mut frozen: Values) -> Result<()> {
        let in_file = self
            .offloaded
            .iter()
            .filter(|(_, it)| it.home == Home::File);
        for id in Vec::from_iter(in_file.map(|(id, _)| *id)) {
            let master = self.offloaded[&id].fetch()?;
            verify(vec![master.clone()], &device_of(&master))?;
            match frozen.remove(&id) {
                Some(half) => self.offload(id, master, half),
                None => _ = self.set(id, master),
            }
        }
        Ok(())
    }

    /// Offloads those masters of the `frozen` working weights that are tensors of their own.
    pub fn offload_all(&mut self, frozen: Values) {
        for (id, half) in frozen {
            if let Some(master) = self.unpacked.get(&id).cloned() {
                self.offload(id, master, half);
            }
        }
    }

    /// Gives up a master that has no place in a store.
    pub fn remove(&mut self, id: ParamId) {
        self.unpacked.remove(&id);
        self.offloaded.remove(&id);
    }

    pub fn store(&self, compact: bool) -> &Flat {
        [&self.flat, &self.corrections][usize::from(compact)]
    }

    pub fn store_mut(&mut self, compact: bool) -> &mut Flat {
        match compact {
            true => &mut self.corrections,
            false => &mut self.flat,
        }
    }

    /// On the device.
    pub fn bytes(&self) -> usize {
        let stores = self.flat.bytes() + self.corrections.bytes();
        stores + self.unpacked.values().map(bytes_of).sum::<usize>()
    }

    pub fn note_step(&mut self) {
        let fetched = self.offloaded.values().map(|master| &master.fetched);
        let fetched = fetched.filter(|flag| flag.swap(false, Ordering::Relaxed));
        self.fetching_steps = match fetched.count() {
            0 => 0,
            _ => self.fetching_steps.saturating_add(1),
        };
        if self.fetching_steps == FETCHING_STEPS && !std::mem::replace(&mut self.has_warned, true) {
            warn(
                "the frozen weights are being copied from the host at every step, since `masters` or a visitor is \
                 called that often, as for a weight penalty. Set `with_frozen_on_host(false)`",
            );
        }
    }

    pub fn contains(&self, id: ParamId) -> bool {
        self.unpacked.contains_key(&id)
            || self.is_in(false, id)
            || self.is_in(true, id)
            || self.offloaded.contains_key(&id)
    }

    /// Whether [`values`](Self::values) needs no new memory for this master.
    pub fn is_at_hand(&self, id: ParamId) -> bool {
        self.unpacked.contains_key(&id) || self.is_in(false, id) && !self.flat.is_pinned()
    }

    /// Whether that store has the master as it is now.
    fn is_in(&self, compact: bool, id: ParamId) -> bool {
        self.store(compact).get(id).is_some()
            && self.corrected.contains(&id) == compact
            && !self.unpacked.contains_key(&id)
    }

    /// The masters of the `working` copy. No later step changes them.
    pub fn values(
        &self,
        working: &impl Module,
        wanted: impl Fn(ParamId) -> bool,
    ) -> Result<Values> {
        let mut values = self.on_device(working, &wanted);
        let sharded = self.sharded.iter().flat_map(|it| it.ids());
        for id in sharded
            .chain(self.offloaded.keys().copied())
            .filter(|id| wanted(*id))
        {
            values.extend(self.unpacked(id)?.map(|master| (id, master)));
        }
        Ok(values)
    }

    fn on_device(&self, working: &impl Module, wanted: impl Fn(ParamId) -> bool) -> Values {
        let of_store = |compact| {
            self.store(compact)
                .views(|id| wanted(id) && self.is_in(compact, id))
        };
        let (mut values, mut corrections) = (of_store(false), of_store(true));
        if !corrections.is_empty() {
            walk::visit(working, &mut |id, _: &str, half: DispatchTensor| {
                if let Some(corrections) = corrections.remove(&id) {
                    let [master] = pass(Widen, vec![half, corrections]);
                    values.insert(id, master);
                }
            });
        }
        let unpacked = self.unpacked.iter().filter(|(id, _)| wanted(**id));
        values.extend(unpacked.map(|(id, master)| (*id, master.clone())));
        values
    }

    /// A master that is in no store, from wherever it is.
    pub fn unpacked(&self, id: ParamId) -> Result<Option<DispatchTensor>> {
        let offloaded = || Some(self.offloaded.get(&id)?.fetch());
        let sharded = || self.sharded.as_ref()?.fetch(id);
        let here = self.unpacked.get(&id).cloned().map(Ok);
        here.or_else(offloaded).or_else(sharded).transpose()
    }

    /// Lets `read` see one parameter in f32, given its `working` copy. As with [`Flat::peek`], it must not keep that.
    pub fn peek<T>(
        &self,
        id: ParamId,
        working: DispatchTensor,
        read: impl FnOnce(DispatchTensor) -> T,
    ) -> Result<T> {
        Ok(if self.is_in(false, id) {
            self.flat.peek(id, 0, read)
        } else if self.is_in(true, id) {
            self.corrections.peek(id, 0, |corrections| {
                let [master] = pass(Widen, vec![working, corrections]);
                read(master)
            })
        } else {
            read(
                self.unpacked(id)?
                    .unwrap_or_else(|| cast(working, DType::F32)),
            )
        })
    }

    /// A working copy that is made anew, unless that is a part of its master.
    pub fn narrowed(&self, id: ParamId, half: DType) -> Option<DispatchTensor> {
        match self.is_in(false, id) {
            true => Some(self.flat.peek(id, 0, |master| cast(master, half))),
            false => Some(cast(self.unpacked(id).ok()??, half)),
        }
    }

    /// Makes the weights of `working` again that the device has had no memory for.
    pub fn restore<M: Module>(&self, working: &mut M, device: &Device) {
        let mut weights = walk::values(working);
        weights.retain(|id, _| self.contains(*id));
        if verify(weights.values().cloned().collect(), device).is_err() {
            weights.retain(|_, weight| verify(vec![weight.clone()], device).is_err());
            let again =
                |(id, lost): (_, DispatchTensor)| Some((id, self.narrowed(id, lost.dtype())?));
            let again = weights.into_iter().filter_map(again).collect();
            *working = walk::replace(working.clone(), &again);
        }
    }

    /// Returns the tensor that it replaces, if that was unpacked.
    pub fn set(&mut self, id: ParamId, value: DispatchTensor) -> Option<DispatchTensor> {
        for store in [&mut self.flat, &mut self.corrections] {
            if store.get(id).is_some() {
                store.revise();
            }
        }
        self.offloaded.remove(&id);
        self.unpacked.insert(id, value)
    }

    /// Moves those of `params` that are elsewhere into one of the stores. For the compact one, that waits for the device.
    pub fn pack(
        &mut self,
        working: &impl Module,
        params: &[Arc<Parameter>],
        compact: bool,
        device: &Device,
    ) -> Result<()> {
        let elsewhere = |it: &&Arc<Parameter>| self.contains(it.id) && !self.is_in(compact, it.id);
        let params: Vec<_> = params.iter().filter(elsewhere).cloned().collect();
        if params.is_empty() {
            return Ok(());
        }
        let ids: HashSet<_> = params.iter().map(|it| it.id).collect();
        let mut values = self.on_device(working, |id| ids.contains(&id));
        let (halves, mut store) = (walk::values(working), self.store(compact).clone());
        store.fill(&params, &[Plane::of_masters(compact)], device, |param| {
            let master = values.remove(&param.id).map(Ok);
            let master = master.unwrap_or_else(|| self.offloaded[&param.id].fetch())?;
            Ok(Filling::Tensors(vec![match compact {
                true => from_words(
                    &corrections_of(param, [master, halves[&param.id].clone()])?,
                    device,
                ),
                false => master,
            }]))
        })?;
        *self.store_mut(compact) = store;

        self.offloaded.retain(|id, _| !ids.contains(id));
        let replaced = params.iter().filter_map(|it| self.unpacked.remove(&it.id));
        release(replaced.collect(), device);
        match compact {
            true => self.corrected.extend(ids),
            false => self.corrected.retain(|id| !ids.contains(id)),
        }
        let others = self.store(!compact).params();
        if !others.iter().any(|param| self.is_in(!compact, param.id)) {
            *self.store_mut(!compact) = Flat::default();
        }
        self.store_mut(!compact).revise();
        Ok(())
    }
}

fn corrections_of(param: &Parameter, master_and_half: [DispatchTensor; 2]) -> Result<Vec<u32>> {
    let [masters, halves]: [Fallible<_>; 2] = master_and_half.map(|it| read_floats(flatten(it)));
    let (masters, halves) = (masters?, halves?);
    if let Some(at) = halves.iter().position(|half| !half.is_finite()) {
        let master = masters[at];
        let problem = format!(
            "has the value {master}, which is not finite in {}, so compact state cannot hold it",
            param.dtype.name()
        );
        return Err(Error::parameter(param.path(), problem));
    }
    let is_f16 = param.dtype == DType::F16;
    Ok(compact::corrections(&masters, &halves, is_f16))
}
