//! The f32 value of each parameter that is narrower in the working copy.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use burn::backend::ops::FloatTensorOps;
use burn::backend::{Dispatch, DispatchDevice, DispatchTensor, TensorMetadata, read_sync};
use burn::module::{Module, ParamId};
use burn::tensor::{DType, Device, TensorData};
use burn_amp_core::extension::{Fallible, pass};

use super::flat::Flat;
use super::plane::Plane;
use super::widen::Widen;
use super::{Parameter, Values, compact, walk};
use crate::device::queue::release;
use crate::device::tensor::{bytes_of, flatten, from_words, read_floats};
use crate::error::{Error, Result};
use crate::notice::warn_once;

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
    /// Masters that wait on the host. They are in none of the other fields.
    offloaded: HashMap<ParamId, Arc<Offloaded>>,
    fetching_steps: u32,
    /// The masters that are spread over several ranks.
    pub sharded: Option<Arc<dyn ShardedMasters>>,
}

pub trait ShardedMasters: std::fmt::Debug + Send + Sync {
    /// Fetches them from all ranks.
    ///
    /// # Panics
    ///
    /// If a rank cannot give its part. Burn's `Module` has no way to return an error.
    fn fetch(&self) -> Values;
}

#[derive(Debug)]
struct Offloaded {
    values: TensorData,
    device: DispatchDevice,
    /// It has been copied to the device since the latest step.
    fetched: AtomicBool,
}

impl Offloaded {
    fn fetch(&self) -> DispatchTensor {
        self.fetched.store(true, Ordering::Relaxed);
        Dispatch::float_from_data(self.values.clone(), &self.device)
    }
}

impl Masters {
    pub fn new(unpacked: Values) -> Self {
        Self {
            unpacked,
            ..Self::default()
        }
    }

    /// Moves an unpacked master to the host, and waits for the device. If that has failed, the master stays.
    pub fn offload(&mut self, id: ParamId) {
        let has_values = |master: &&DispatchTensor| master.shape().num_elements() > 0;
        let Some(master) = self.unpacked.get(&id).filter(has_values) else {
            return;
        };
        if let Ok(read) = read_sync(Dispatch::float_into_data(master.clone())) {
            // What Burn reads may hold on to the device's buffer, or to pinned memory.
            let values = TensorData::new(read.iter::<f32>().collect(), master.shape());
            self.set_offloaded(id, values, master.device());
        }
    }

    /// For a parameter that has no place in a store.
    pub fn set_offloaded(&mut self, id: ParamId, values: TensorData, device: DispatchDevice) {
        let fetched = AtomicBool::new(false);
        let offloaded = Offloaded {
            values,
            device,
            fetched,
        };
        self.offloaded.insert(id, Arc::new(offloaded));
        self.unpacked.remove(&id);
    }

    /// Gives up a master that has no place in a store.
    pub fn take(&mut self, id: ParamId) -> Option<DispatchTensor> {
        let master = self.unpacked(id);
        self.unpacked.remove(&id);
        self.offloaded.remove(&id);
        master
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
        if self.fetching_steps == FETCHING_STEPS {
            warn_once(
                "the frozen weights are being copied from the host at every step, since `masters` or a visitor is \
                 called that often, as by `Learner` or for a weight penalty. Turn `with_frozen_on_host` off"
                    .to_owned(),
            );
        }
    }

    pub fn contains(&self, id: ParamId) -> bool {
        self.unpacked.contains_key(&id)
            || self.is_in(false, id)
            || self.is_in(true, id)
            || self.offloaded.contains_key(&id)
    }

    /// Whether that store has the master as it is now.
    fn is_in(&self, compact: bool, id: ParamId) -> bool {
        self.store(compact).get(id).is_some()
            && self.corrected.contains(&id) == compact
            && !self.unpacked.contains_key(&id)
    }

    /// The masters of the `working` copy. No later step changes them.
    pub fn values(&self, working: &impl Module, wanted: impl Fn(ParamId) -> bool) -> Values {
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
        let sharded = self.sharded.iter().flat_map(|it| it.fetch());
        values.extend(sharded.filter(|(id, _)| wanted(*id)));
        let offloaded = self.offloaded.iter().filter(|(id, _)| wanted(**id));
        values.extend(offloaded.map(|(id, it)| (*id, it.fetch())));
        values
    }

    pub fn unpacked(&self, id: ParamId) -> Option<DispatchTensor> {
        let offloaded = || Some(self.offloaded.get(&id)?.fetch());
        self.unpacked.get(&id).cloned().or_else(offloaded)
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
        let params: Vec<_> = params.iter().filter(elsewhere).collect();
        if params.is_empty() {
            return Ok(());
        }
        let ids: HashSet<_> = params.iter().map(|it| it.id).collect();
        let mut values = self.values(working, |id| ids.contains(&id));
        if compact {
            let halves = walk::values(working);
            for param in &params {
                let corrections =
                    corrections_of(param, [&values, &halves].map(|it| it[&param.id].clone()))?;
                values.insert(param.id, from_words(&corrections, device));
            }
        }
        let part = |it: &&Arc<Parameter>| ((*it).clone(), Vec::from_iter(values.remove(&it.id)));
        let (parts, planes) = (params.iter().map(part), [Plane::of_masters(compact)]);
        self.store_mut(compact)
            .fill(parts.collect(), &planes, device)?;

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
