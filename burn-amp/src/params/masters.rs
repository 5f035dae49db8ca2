//! The f32 value of each parameter that is narrower in the working copy.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use burn::backend::ops::FloatTensorOps;
use burn::backend::{Dispatch, DispatchDevice, DispatchTensor, TensorMetadata, read_sync};
use burn::module::{Module, ParamId};
use burn::tensor::{DType, Device, TensorData};

use super::flat::Flat;
use super::plane::Plane;
use super::widen::Widen;
use super::{Parameter, Values, compact, walk};
use crate::device::queue::release;
use crate::device::tensor::{bytes_of, flatten, from_words, read_floats};
use crate::error::{Error, Result};
use crate::notice::warn_once;
use burn_amp_core::extension::{Fallible, pass};

/// Steps in a row that fetch the masters from the host, before a warning says what that costs.
const FETCHING_STEPS: u32 = 10;

/// A master is a tensor of its own until a fused optimizer first updates it. So wrapping copies nothing, and
/// neither a frozen weight nor one that Burn's optimizers step is ever packed.
#[derive(Clone, Debug, Default)]
pub struct Masters {
    /// Masters that no fused step has packed yet, or that were set since. They override the flat stores.
    loose: Values,
    flat: Flat,
    /// What a compact optimizer keeps in place of `flat`. The working copy has the rest.
    corrections: Flat,
    /// Parameters whose master is the half weight plus a correction.
    corrected: HashSet<ParamId>,
    /// Masters that wait on the host. They are in none of the other fields.
    parked: HashMap<ParamId, Arc<Parked>>,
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
struct Parked {
    values: TensorData,
    device: DispatchDevice,
    /// It has been copied to the device since the latest step.
    fetched: AtomicBool,
}

impl Parked {
    fn fetch(&self) -> DispatchTensor {
        self.fetched.store(true, Ordering::Relaxed);
        Dispatch::float_from_data(self.values.clone(), &self.device)
    }
}

impl Masters {
    pub fn new(loose: Values) -> Self {
        Self {
            loose,
            ..Self::default()
        }
    }

    /// Moves a loose master to the host, and waits for the device. If that has failed, the master stays.
    pub fn park(&mut self, id: ParamId) {
        let Some(master) = self
            .loose
            .get(&id)
            .filter(|it| it.shape().num_elements() > 0)
        else {
            return;
        };
        if let Ok(read) = read_sync(Dispatch::float_into_data(master.clone())) {
            // What Burn reads may hold on to the device's buffer, or to pinned memory.
            let values = TensorData::new(read.iter::<f32>().collect(), master.shape());
            self.set_parked(id, values, master.device());
        }
    }

    /// For a parameter that has no place in a store.
    pub fn set_parked(&mut self, id: ParamId, values: TensorData, device: DispatchDevice) {
        let fetched = AtomicBool::new(false);
        self.parked.insert(
            id,
            Arc::new(Parked {
                values,
                device,
                fetched,
            }),
        );
        self.loose.remove(&id);
    }

    /// Gives up a master that has no place in a store.
    pub fn take(&mut self, id: ParamId) -> Option<DispatchTensor> {
        let master = self.loose(id);
        self.loose.remove(&id);
        self.parked.remove(&id);
        master
    }

    pub fn is_sharded(&self) -> bool {
        self.sharded.is_some()
    }

    pub fn store(&self, compact: bool) -> &Flat {
        if compact {
            &self.corrections
        } else {
            &self.flat
        }
    }

    pub fn store_mut(&mut self, compact: bool) -> &mut Flat {
        if compact {
            &mut self.corrections
        } else {
            &mut self.flat
        }
    }

    /// On the device.
    pub fn bytes(&self) -> usize {
        self.loose.values().map(bytes_of).sum::<usize>()
            + self.flat.bytes()
            + self.corrections.bytes()
    }

    pub fn note_step(&mut self) {
        let fetched = self
            .parked
            .values()
            .filter(|it| it.fetched.swap(false, Ordering::Relaxed));
        self.fetching_steps = match fetched.count() > 0 {
            true => self.fetching_steps.saturating_add(1),
            false => 0,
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
        self.loose.contains_key(&id)
            || self.is_in(false, id)
            || self.is_in(true, id)
            || self.parked.contains_key(&id)
    }

    /// Whether that store has the master as it is now.
    fn is_in(&self, compact: bool, id: ParamId) -> bool {
        self.store(compact).get(id).is_some()
            && self.corrected.contains(&id) == compact
            && !self.loose.contains_key(&id)
    }

    /// The masters of the `working` copy. No later step changes them.
    pub fn values(&self, working: &impl Module, wanted: impl Fn(ParamId) -> bool) -> Values {
        let mut values = self.flat.views(|id| wanted(id) && self.is_in(false, id));
        let mut corrections = self
            .corrections
            .views(|id| wanted(id) && self.is_in(true, id));
        if !corrections.is_empty() {
            walk::visit(working, &mut |id, _: &str, half: DispatchTensor| {
                if let Some(corrections) = corrections.remove(&id) {
                    let [master] = pass(Widen, vec![half, corrections]);
                    values.insert(id, master);
                }
            });
        }
        values.extend(
            self.loose
                .iter()
                .filter(|(id, _)| wanted(**id))
                .map(|(id, it)| (*id, it.clone())),
        );
        let sharded = self.sharded.iter().flat_map(|it| it.fetch());
        values.extend(sharded.filter(|(id, _)| wanted(*id)));
        let parked = self.parked.iter().filter(|(id, _)| wanted(**id));
        values.extend(parked.map(|(id, it)| (*id, it.fetch())));
        values
    }

    pub fn loose(&self, id: ParamId) -> Option<DispatchTensor> {
        let parked = || Some(self.parked.get(&id)?.fetch());
        self.loose.get(&id).cloned().or_else(parked)
    }

    /// Returns the tensor that it replaces, if that was loose.
    pub fn set(&mut self, id: ParamId, value: DispatchTensor) -> Option<DispatchTensor> {
        for store in [&mut self.flat, &mut self.corrections] {
            if store.get(id).is_some() {
                store.revise();
            }
        }
        self.parked.remove(&id);
        self.loose.insert(id, value)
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
        let parts = params
            .iter()
            .map(|it| ((*it).clone(), values.remove(&it.id).into_iter().collect()));
        let plane = if compact {
            Plane::CORRECTIONS
        } else {
            Plane::FLOATS
        };
        self.store_mut(compact)
            .fill(parts.collect(), &[plane], device)?;

        self.parked.retain(|id, _| !ids.contains(id));
        release(
            params
                .iter()
                .filter_map(|it| self.loose.remove(&it.id))
                .collect(),
            device,
        );
        match compact {
            true => self.corrected.extend(ids),
            false => self.corrected.retain(|id| !ids.contains(id)),
        }
        if !self
            .store(!compact)
            .params()
            .iter()
            .any(|it| self.is_in(!compact, it.id))
        {
            *self.store_mut(!compact) = Flat::default();
        }
        self.store_mut(!compact).revise();
        Ok(())
    }
}

fn corrections_of(param: &Parameter, master_and_half: [DispatchTensor; 2]) -> Result<Vec<u32>> {
    let [masters, halves]: [Fallible<_>; 2] = master_and_half.map(|it| read_floats(flatten(it)));
    let (masters, halves) = (masters?, halves?);
    if let Some((master, _)) = masters
        .iter()
        .zip(&halves)
        .find(|(_, half)| !half.is_finite())
    {
        let problem = format!(
            "has the value {master}, which is not finite in {}, so compact state cannot hold it",
            param.dtype.name()
        );
        return Err(Error::parameter(param.path(), problem));
    }
    Ok(compact::corrections(
        &masters,
        &halves,
        param.dtype == DType::F16,
    ))
}
