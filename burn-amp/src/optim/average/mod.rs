//! An exponential moving average (EMA) of the weights and the running statistics, over the applied steps.

pub mod blend;

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::module::{Module, ParamId};
use burn::tensor::{DType, Device, Int, Shape, Tensor};
use burn_amp_core::extension::{self, Tensors};

use super::state::{Saved, SavedState, Shardable, Sharding, appended};
use crate::device::ordered;
use crate::device::tensor::{device_of, flatten, from_words, read_floats, read_words, unflatten};
use crate::error::{Error, Result};
use crate::params::filling::Filling;
use crate::params::flat::Flat;
use crate::params::plane::Plane;
use crate::params::reader::Reader;
use crate::params::{Parameter, Params, Source, Table, Values, walk};
use blend::Blend;

#[derive(Clone, Debug)]
pub struct Average {
    /// One minus the decay.
    pub rate: f32,
    /// The applied steps that it has counted.
    pub steps: Counter,
    /// The averages under a fused optimizer. Each has the place that its moments have in their store.
    pub flat: Flat,
    /// For each of those places, the step that has moved it last, or zero.
    pub since: Option<DispatchTensor>,
    /// The averages under one of Burn's optimizers.
    unpacked: HashMap<ParamId, Moved>,
    /// Every applied step moves these.
    pub statistics: Option<Packed>,
    /// Loaded, and moved to the device when a step needs them.
    pub waiting: SavedState,
    /// Set if it has only one rank's pieces.
    pub sharding: Option<Arc<dyn Sharding>>,
}

/// A count that only the device may know.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "an average has only one")]
pub enum Counter {
    Known(u32),
    OnDevice(DispatchTensor),
}

/// An average, and the step that has moved it last.
#[derive(Clone, Debug)]
pub struct Moved {
    values: DispatchTensor,
    since: u32,
}

/// The averages of several tensors, in one vector.
#[derive(Clone, Debug)]
pub struct Packed {
    /// By [`key_of`].
    pub parts: Vec<(ParamId, Range<usize>, Shape)>,
    pub values: DispatchTensor,
}

/// What a parameter's average is kept under. Loading a record does not restore the id of a running statistic, so that goes by its name
/// and its sibling's id, or else by its path. Such keys are saved, so they must never change.
pub fn key_of(param: &Parameter) -> ParamId {
    if !param.is_statistic {
        return param.id;
    }
    let name = param
        .sibling
        .and(param.path().rsplit('.').next())
        .unwrap_or(param.path());
    let backwards: Vec<_> = name.bytes().rev().collect();
    let [high, low] = [name.as_bytes(), &backwards].map(crc32fast::hash);
    ParamId::from((u64::from(high) << 32 | u64::from(low)) ^ param.sibling.map_or(0, |id| id.val()))
}

impl Counter {
    /// May wait for the device.
    pub fn read(&self) -> Result<u32> {
        match self {
            Self::Known(count) => Ok(*count),
            Self::OnDevice(word) => Ok(read_words(word.clone())?[0]),
        }
    }

    pub fn on(&self, device: &Device) -> DispatchTensor {
        match self {
            Self::Known(count) => from_words(&[*count], device),
            Self::OnDevice(word) if device_of(word) == *device => word.clone(),
            Self::OnDevice(word) => ordered::vector_to(word.clone(), device),
        }
    }

    pub fn add_one(&mut self) {
        match self {
            Self::Known(count) => *count += 1,
            Self::OnDevice(word) => {
                *word = (Tensor::<1, Int>::from_dispatch(word.clone()) + 1).into_dispatch()
            }
        }
    }
}

impl Packed {
    fn views(&self) -> impl Iterator<Item = (ParamId, DispatchTensor)> {
        let whole = Tensor::<1>::from_dispatch(self.values.clone());
        let view = move |(key, range, shape): &(_, Range<usize>, Shape)| {
            (
                *key,
                unflatten(whole.clone().slice(range.clone()), shape.clone()),
            )
        };
        self.parts.iter().map(view)
    }
}

impl Average {
    pub fn new(rate: f32, steps: u32, waiting: SavedState) -> Self {
        let mut flat = Flat::default();
        flat.revise();
        Self {
            rate,
            steps: Counter::Known(steps),
            flat,
            since: None,
            unpacked: HashMap::new(),
            statistics: None,
            waiting,
            sharding: None,
        }
    }

    /// An average that has come as far as this one, with other values. Waits for the device.
    pub fn with_values(&self, waiting: SavedState) -> Result<Self> {
        Ok(Self::new(self.rate, self.steps.read()?, waiting))
    }

    /// See [`Averaged::average_of`](crate::Averaged::average_of).
    pub fn put_into<M: Module>(average: Option<&Self>, module: &M) -> Result<M> {
        let none = "this optimizer keeps no average. Wrap it in `Averaged`, with a decay";
        let mut average = average.ok_or_else(|| Error::Mismatch(none.into()))?;
        let whole;
        if average.sharding.is_some() {
            whole = average.with_values(average.held(Ok)?)?;
            average = &whole;
        }
        let (module, now) = (module.valid(), average.steps.read()?);
        let (table, weights) = (Table::of(&module), walk::values(&module));
        let mut found = average.values(&table.params)?;
        if now > 0
            && table
                .params
                .iter()
                .all(|it| it.is_statistic || !found.contains_key(&it.id))
        {
            let problem = "the average belongs to none of this module's parameters. Pass the module that this optimizer steps";
            return Err(Error::Mismatch(problem.into()));
        }
        let (mut values, mut words) = (Values::new(), Words::default());
        for param in &table.params {
            let Some(moved) = found.remove(&param.id) else {
                continue;
            };
            if param.dtype != DType::F32 {
                let problem = "is in half, and its average in f32. Pass `model.masters()`";
                return Err(Error::parameter(param.path(), problem));
            }
            let weight = &weights[&param.id];
            let caught_up = match moved.since < now {
                true => average.blend(moved, [weight; 2], now, &mut words)?,
                false => moved.values,
            };
            values.insert(param.id, caught_up);
        }
        Ok(walk::replace(module, &values))
    }

    /// The averages of those `params` that have one, each on its parameter's device. May wait for the device.
    pub fn values(&self, params: &Params) -> Result<HashMap<ParamId, Moved>> {
        let (now, mut steps) = (self.steps.read()?, self.steps_of_flat()?);
        let wanted: HashSet<_> = params.iter().map(|it| it.id).collect();
        steps.retain(|id, _| wanted.contains(id));
        let mut views = self.flat.views(|id| steps.contains_key(&id));
        if params.iter().any(|param| param.is_statistic) {
            views.extend(self.statistics.iter().flat_map(Packed::views));
        }
        let mut all = HashMap::new();
        for param in params {
            let key = key_of(param);
            let mut moved = match (
                views.remove(&key),
                self.unpacked.get(&key),
                self.waiting.get(&key),
            ) {
                (Some(values), ..) => Moved {
                    values,
                    since: *steps.get(&key).unwrap_or(&now),
                },
                (_, Some(moved), _) => moved.clone(),
                (.., Some(saved)) => Moved {
                    values: saved.upload(&param.device)?.remove(0),
                    since: saved.steps,
                },
                _ => continue,
            };
            param.expect_like("an average", &moved.values.shape())?;
            if moved.values.device() != *param.device.as_dispatch() {
                let values: Tensor<1> = ordered::to_device(flatten(moved.values), &param.device);
                moved.values = unflatten(values, param.shape.clone());
            }
            all.insert(param.id, moved);
        }
        Ok(all)
    }

    /// [`since`](Self::since), for the places that a step has moved. Waits for the device.
    fn steps_of_flat(&self) -> Result<HashMap<ParamId, u32>> {
        let steps = self.since.clone().map_or(Ok(Vec::new()), read_words)?;
        let ids = self.flat.params().into_iter().map(|param| param.id);
        Ok(ids.zip(steps).filter(|(_, since)| *since > 0).collect())
    }

    /// Takes on the places of `moments`. An error loses nothing.
    pub fn admit(&mut self, moments: &Flat, device: &Device) -> Result<()> {
        let (order, ours) = (moments.params(), self.flat.params());
        let agrees =
            ours.len() <= order.len() && ours.iter().zip(&order).all(|(a, b)| a.id == b.id);
        if !agrees
            || self
                .since
                .as_ref()
                .is_some_and(|it| device_of(it) != *device)
        {
            let mut own = self.own()?;
            super::state::hold(&mut own)?;
            *self = Self {
                sharding: self.sharding.clone(),
                ..self.with_values(own)?
            };
        }
        let new = &order[self.flat.params().len()..];
        if new.is_empty() {
            return Ok(());
        }
        let saved = |param: &Parameter| self.waiting.get(&param.id);
        let steps: Vec<_> = new
            .iter()
            .map(|param| saved(param).map_or(0, |it| it.steps))
            .collect();
        let since = appended(self.since.clone(), &steps, device)?;
        self.flat.fill(new, &[Plane::FLOATS], device, |param| {
            let Some(saved) = saved(param) else {
                return Ok(Filling::Tensors(Vec::new()));
            };
            param.expect_like("an average", &saved.shape)?;
            saved.filling(device)
        })?;
        self.since = Some(since);
        self.waiting.retain(|id, _| self.flat.get(*id).is_none());
        Ok(())
    }

    fn blend(
        &self,
        moved: Moved,
        [old, new]: [&DispatchTensor; 2],
        now: u32,
        words: &mut Words,
    ) -> Result<DispatchTensor> {
        let device = device_of(new);
        let [since, now] = [moved.since, now].map(|count| words.of(count, &device));
        let inputs = vec![moved.values, old.clone(), new.clone(), since, now];
        Ok(extension::run(Blend { rate: self.rate }, inputs)?.remove(0))
    }

    /// The averages after one of Burn's optimizers has taken `params` from the `old` weights to the `new`.
    pub fn moved(&self, params: &Params, [old, new]: [&[DispatchTensor]; 2]) -> Result<Tensors> {
        let (mut found, mut words) = (self.values(params)?, Words::default());
        let now = self.steps.read()? + 1;
        let moved = |((param, old), new): ((&Arc<Parameter>, &DispatchTensor), _)| {
            let unmoved = || Moved {
                values: old.clone(),
                since: 0,
            };
            self.blend(
                found.remove(&param.id).unwrap_or_else(unmoved),
                [old, new],
                now,
                &mut words,
            )
        };
        params.iter().zip(old).zip(new).map(moved).collect()
    }

    /// Keeps what [`moved`](Self::moved) gave, and counts that step.
    pub fn commit(&mut self, params: &Params, averages: Tensors) -> Result<()> {
        self.steps.add_one();
        let since = self.steps.read()?;
        for (param, values) in params.iter().zip(averages) {
            self.waiting.remove(&param.id);
            self.unpacked.insert(param.id, Moved { values, since });
        }
        Ok(())
    }
}

impl Moved {
    pub fn into_values(self) -> DispatchTensor {
        self.values
    }
}

/// Counts that have been put on a device. Most parameters share theirs.
#[derive(Default)]
struct Words(HashMap<u32, DispatchTensor>);

impl Words {
    fn of(&mut self, count: u32, device: &Device) -> DispatchTensor {
        let word = self
            .0
            .entry(count)
            .or_insert_with(|| from_words(&[count], device));
        Counter::OnDevice(word.clone()).on(device)
    }
}

impl Shardable for Average {
    fn sharding(&self) -> Option<&Arc<dyn Sharding>> {
        self.sharding.as_ref()
    }

    /// Waits for the device.
    fn own(&self) -> Result<SavedState> {
        let (mut all, since) = (self.waiting.clone(), self.steps.read()?);
        let statistics = self.statistics.iter().flat_map(Packed::views);
        let statistics = statistics.map(|(key, values)| (key, Moved { values, since }));
        for (key, Moved { values, since }) in statistics.chain(self.unpacked.clone()) {
            let saved = Saved {
                path: String::new(),
                shape: values.shape(),
                steps: since,
                planes: vec![Source::deferred(move || {
                    Ok(read_floats(flatten(values.clone()))?)
                })],
            };
            all.insert(key, saved);
        }
        let (steps, store) = (self.steps_of_flat()?, Arc::new(Reader::new(&self.flat)));
        for param in self
            .flat
            .params()
            .into_iter()
            .filter(|it| steps.contains_key(&it.id))
        {
            let (id, store) = (param.id, store.clone());
            let values = Source::deferred(move || store.floats(id, 0));
            all.insert(id, Saved::of_param(&param, steps[&id], vec![values]));
        }
        Ok(all)
    }
}
