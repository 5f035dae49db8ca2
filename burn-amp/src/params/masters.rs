//! The f32 value of each parameter that is narrower in the working copy.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use burn::backend::ops::FloatTensorOps;
use burn::backend::{Dispatch, DispatchDevice, DispatchTensor, TensorMetadata, read_sync};
use burn::module::ParamId;
use burn::tensor::{Device, TensorData};

use super::flat::Flat;
use super::{Parameter, Values};
use crate::device::extension::Fallible;
use crate::notice::warn_once;

/// Steps in a row that fetch the masters from the host, before a warning says what that costs.
const FETCHING_STEPS: u32 = 10;

/// A master is a tensor of its own until a fused optimizer first updates it. So wrapping copies nothing, and
/// neither a frozen weight nor one that Burn's optimizers step is ever packed.
#[derive(Clone, Debug, Default)]
pub struct Masters {
    /// These count, even if the parameter also has a place in `flat`.
    loose: Values,
    pub flat: Flat,
    /// Those that wait on the host. They are in neither of the others.
    parked: HashMap<ParamId, Arc<Parked>>,
    fetching_steps: u32,
}

#[derive(Debug)]
struct Parked {
    values: TensorData,
    device: DispatchDevice,
    /// Since the latest step.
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
            let (device, fetched) = (master.device(), AtomicBool::new(false));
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
        self.loose.contains_key(&id) || self.flat.get(id).is_some() || self.parked.contains_key(&id)
    }

    /// No later step changes them.
    pub fn values(&self, wanted: impl Fn(ParamId) -> bool) -> Values {
        let mut values = self
            .flat
            .views(|id| wanted(id) && !self.loose.contains_key(&id));
        values.extend(
            self.loose
                .iter()
                .filter(|(id, _)| wanted(**id))
                .map(|(id, it)| (*id, it.clone())),
        );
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
        if self.flat.get(id).is_some() {
            self.flat.revise();
        }
        self.parked.remove(&id);
        self.loose.insert(id, value)
    }

    /// Moves those of `params` that are loose into the flat store.
    pub fn pack(&mut self, params: &[Arc<Parameter>], device: &Device) -> Fallible<()> {
        let loose = |param: &Arc<Parameter>| Some((param.clone(), vec![self.loose(param.id)?]));
        let loose: Vec<_> = params.iter().filter_map(loose).collect();
        if loose.is_empty() {
            return Ok(());
        }
        self.flat.fill(loose, 1, device)?;
        params
            .iter()
            .for_each(|param| _ = self.parked.remove(&param.id));
        let packed = params
            .iter()
            .filter_map(|param| self.loose.remove(&param.id));
        crate::device::queue::release(packed.collect(), device);
        Ok(())
    }
}
