//! An exponential moving average of the weights, over the applied steps.

use std::collections::HashSet;
use std::sync::Arc;

use burn::backend::ops::FloatTensorOps;
use burn::backend::{Dispatch, DispatchTensor, TensorMetadata};
use burn::module::{Module, ParamId};
use burn::tensor::{DType, Device, Tensor};

use super::state::{HostState, Saved, Sharding, whole};
use crate::device::ordered;
use crate::device::tensor::{flatten, from_floats, times, unflatten};
use crate::error::{Error, Result};
use crate::params::flat::Flat;
use crate::params::plane::Plane;
use crate::params::{Parameter, Params, Table, Values, walk};

#[derive(Clone, Debug)]
pub struct Average {
    /// One minus the decay.
    pub rate: f32,
    /// The averages under a fused optimizer. Each has the place that its moments have in their store.
    pub flat: Flat,
    /// The places in `flat` that have been given a value.
    begun: HashSet<ParamId>,
    device: Option<Device>,
    /// The averages under one of Burn's optimizers.
    unpacked: Values,
    /// Loaded, and moved to the device at each parameter's next gradient.
    waiting: HostState,
    /// Set if it has only one rank's pieces.
    pub sharding: Option<Arc<dyn Sharding>>,
}

impl Average {
    pub fn new(rate: f32, waiting: HostState) -> Self {
        let mut flat = Flat::default();
        flat.revise();
        Self {
            rate,
            flat,
            begun: HashSet::new(),
            device: None,
            unpacked: Values::new(),
            waiting,
            sharding: None,
        }
    }

    /// See [`Averaged::average_of`](crate::Averaged::average_of).
    pub fn put_into<M: Module>(average: Option<&Self>, module: &M) -> Result<M> {
        let none = "this optimizer keeps no average. Wrap it in `Averaged`, with a decay";
        let mut average = average.ok_or_else(|| Error::Mismatch(none.into()))?;
        let whole;
        if average.sharding.is_some() {
            whole = Self::new(average.rate, average.whole(true)?);
            average = &whole;
        }
        let module = module.valid();
        let table = Table::of(&module);
        let values = average.values(&table.params)?;
        let is_empty =
            average.waiting.is_empty() && average.unpacked.is_empty() && average.begun.is_empty();
        if values.is_empty() && !is_empty {
            let problem = "the average belongs to none of this module's parameters. Pass the module that this optimizer steps";
            return Err(Error::Mismatch(problem.into()));
        }
        let mut averaged = table.params.iter().filter(|it| values.contains_key(&it.id));
        if let Some(half) = averaged.find(|it| it.dtype != DType::F32) {
            let problem = "is in half, and its average in f32. Pass `model.masters()`";
            return Err(Error::parameter(half.path(), problem));
        }
        Ok(walk::replace(module, &values))
    }

    /// The averages of those `params` that have one, each on its parameter's device.
    fn values(&self, params: &Params) -> Result<Values> {
        let wanted: HashSet<_> = params.iter().map(|it| it.id).collect();
        let has_begun = |id| wanted.contains(&id) && self.begun.contains(&id);
        let mut values = self.flat.views(has_begun);
        for param in params {
            let uploaded = |saved: &Saved| {
                let values = from_floats(saved.planes[0].clone(), &param.device);
                unflatten(values, saved.shape.clone())
            };
            let found = values.remove(&param.id);
            let found = found.or_else(|| self.unpacked.get(&param.id).cloned());
            let found = found.or_else(|| self.waiting.get(&param.id).map(uploaded));
            let Some(mut value) = found else { continue };
            param.expect_like("an average", &value.shape())?;
            if value.device() != *param.device.as_dispatch() {
                let moved: Tensor<1> = ordered::to_device(flatten(value), &param.device);
                value = unflatten(moved, param.shape.clone());
            }
            values.insert(param.id, value);
        }
        Ok(values)
    }

    /// Takes on the places of `moments`, and starts those of `params` that have no average at their `weights`.
    /// An error loses nothing.
    pub fn admit(
        &mut self,
        params: &Params,
        moments: &Flat,
        weights: impl FnOnce() -> Values,
        device: &Device,
    ) -> Result<()> {
        let (order, ours) = (moments.params(), self.flat.params());
        let agrees =
            ours.len() <= order.len() && ours.iter().zip(&order).all(|(a, b)| a.id == b.id);
        if !agrees || self.device.as_ref().is_some_and(|it| it != device) {
            *self = Self {
                sharding: self.sharding.clone(),
                ..Self::new(self.rate, self.download()?)
            };
        }
        let mut new = params.to_vec();
        new.retain(|param| !self.begun.contains(&param.id));
        let placed = order.into_iter().skip(self.flat.params().len());
        let mut writes: Vec<_> = placed.map(|it| (it, Vec::new())).collect();
        if writes.is_empty() && new.is_empty() {
            return Ok(());
        }
        let mut values = weights();
        values.extend(self.values(&new)?);
        let first_value = |param: &Arc<Parameter>| Vec::from_iter(values.remove(&param.id));
        writes.extend(new.iter().cloned().zip(new.iter().map(first_value)));
        self.flat.fill(writes, &[Plane::FLOATS], device)?;
        for param in new {
            self.begun.insert(param.id);
            self.waiting.remove(&param.id);
        }
        self.device = Some(device.clone());
        Ok(())
    }

    /// The averages after one of Burn's optimizers has taken `params` from the `old` weights to the `new`.
    pub fn moved(&self, params: &Params, [old, new]: [&[DispatchTensor]; 2]) -> Result<Values> {
        let mut values = self.values(params)?;
        for ((param, old), new) in params.iter().zip(old).zip(new) {
            let average = values.remove(&param.id).unwrap_or_else(|| old.clone());
            let change = times(Dispatch::float_sub(new.clone(), average.clone()), self.rate);
            values.insert(param.id, Dispatch::float_add(average, change));
        }
        Ok(values)
    }

    /// Keeps what [`moved`](Self::moved) gave.
    pub fn commit(&mut self, values: Values) {
        self.waiting.retain(|id, _| !values.contains_key(id));
        self.unpacked.extend(values);
    }

    /// Waits for the device.
    pub fn download(&self) -> Result<HostState> {
        let mut all = self.waiting.clone();
        for (id, value) in &self.unpacked {
            all.insert(*id, Saved::of_tensor(value.clone())?);
        }
        for (_, param, mut planes) in self.flat.download()? {
            if self.begun.contains(&param.id) {
                let values = bytemuck::cast_vec(planes.remove(0));
                all.insert(param.id, Saved::of_values(param.shape.clone(), values));
            }
        }
        Ok(all)
    }

    /// As [`State::whole`](super::State::whole).
    pub fn whole(&self, wants: bool) -> Result<HostState> {
        whole(self.sharding.as_ref(), wants, || self.download())
    }
}
