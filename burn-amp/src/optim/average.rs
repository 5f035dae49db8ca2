//! An exponential moving average of the weights, over the applied steps.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use burn::backend::ops::FloatTensorOps;
use burn::backend::{Dispatch, DispatchTensor, TensorMetadata};
use burn::module::{Module, ParamId};
use burn::tensor::{DType, Device, Shape, Tensor};

use crate::device::ordered;
use crate::device::tensor::{flatten, from_floats, read_floats, times, unflatten};
use crate::error::{Error, Result};
use crate::params::flat::Flat;
use crate::params::plane::Plane;
use crate::params::{Parameter, Table, Values, walk};
use crate::settings::checked;

/// A [`FusedOptimizer`](crate::FusedOptimizer) or one of Burn's that also keeps a moving average of the weights, in f32.
/// Save it with a [`CheckpointWriter`](crate::CheckpointWriter).
///
/// An average starts at the weight, and moves only in the steps that update that weight. A fused optimizer moves it
/// in the same kernel.
///
/// ```
/// # use burn::nn::{Linear, LinearConfig};
/// # use burn::tensor::{DType, Tensor};
/// # use burn_amp::*;
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let device = DeviceSet::find(BackendChoice::Auto)?.first()?.autodiff();
/// # let mut model = MixedPrecisionConfig::new(Precision::F16).init(LinearConfig::new(2, 1).init(&device))?;
/// # let loss = model.forward(model.cast(Tensor::<2>::ones([1, 2], &device))).cast(DType::F32) * 0.01;
/// let mut optim = Averaged::new(FusedAdamWConfig::new().init(), 0.999)?;
/// let grads = model.backward(loss);
/// model.step(&mut optim, 0.1, grads)?;
///
/// let smooth: Linear = optim.average_of(&model.masters())?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Averaged<O> {
    pub(crate) optim: O,
    pub(crate) average: Average,
}

impl<O> Averaged<O> {
    /// Each applied step leaves `decay` of the average, and takes the rest from the new weight.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidSetting`] unless `decay` is at least 0 and below 1.
    pub fn new(optim: O, decay: f64) -> Result<Self> {
        let decay = checked("decay", decay, "at least 0 and below 1", |it| {
            (0.0..1.0).contains(&it)
        })?;
        let average = Average::new((1.0 - decay) as f32, HashMap::new());
        Ok(Self { optim, average })
    }

    /// The optimizer alone. Its record has no average.
    pub fn optimizer(&self) -> &O {
        &self.optim
    }

    /// The same, as for loading a record. A step with it leaves the average as it is.
    pub fn optimizer_mut(&mut self) -> &mut O {
        &mut self.optim
    }

    /// The f32 `module`, such as a wrapper's [`masters`](crate::MixedPrecision::masters), with the averages in place of
    /// its weights and without autodiff. Running statistics, and weights that no step has updated, are `module`'s.
    /// Later steps do not change it.
    ///
    /// # Errors
    ///
    /// If `module` is in half or is not the one that this optimizer steps, or if the average is sharded.
    pub fn average_of<M: Module>(&self, module: &M) -> Result<M> {
        let (module, average) = (module.valid(), &self.average);
        if average.is_shard {
            return Err(Error::untrainable(super::SHARDED));
        }
        let table = Table::of(&module);
        let values = average.values(&table.params)?;
        if values.is_empty()
            && !(average.waiting.is_empty() && average.loose.is_empty() && average.begun.is_empty())
        {
            return Err(Error::untrainable(
                "the average belongs to none of this module's parameters. Pass the module that this optimizer steps",
            ));
        }
        match table
            .params
            .iter()
            .find(|it| it.dtype != DType::F32 && values.contains_key(&it.id))
        {
            Some(half) => Err(Error::parameter(
                half.path(),
                "is in half, and its average in f32. Pass `model.masters()`",
            )),
            None => Ok(walk::replace(module, &values)),
        }
    }
}

/// Averages on the host.
pub type Saved = HashMap<ParamId, (Shape, Vec<f32>)>;

#[derive(Clone, Debug)]
pub struct Average {
    /// One minus the decay.
    pub rate: f32,
    /// Under a fused optimizer. Each average has the place that its moments have in their store.
    pub flat: Flat,
    /// The places in `flat` that have been given a value.
    begun: HashSet<ParamId>,
    device: Option<Device>,
    /// Under one of Burn's.
    loose: Values,
    /// Loaded, and moved to the device at each parameter's next gradient.
    waiting: Saved,
    /// It has only one rank's pieces.
    pub is_shard: bool,
}

impl Average {
    pub fn new(rate: f32, waiting: Saved) -> Self {
        let mut flat = Flat::default();
        flat.revise();
        Self {
            rate,
            flat,
            begun: HashSet::new(),
            device: None,
            loose: Values::new(),
            waiting,
            is_shard: false,
        }
    }

    /// Of those `params` that have one, each on its parameter's device.
    fn values(&self, params: &[Arc<Parameter>]) -> Result<Values> {
        let wanted: HashSet<_> = params.iter().map(|it| it.id).collect();
        let mut values = self
            .flat
            .views(|id| wanted.contains(&id) && self.begun.contains(&id));
        for param in params {
            let uploaded = |(shape, values): &(Shape, Vec<f32>)| {
                unflatten(from_floats(values.clone(), &param.device), shape.clone())
            };
            let found = values
                .remove(&param.id)
                .or_else(|| self.loose.get(&param.id).cloned());
            let Some(mut value) = found.or_else(|| self.waiting.get(&param.id).map(uploaded))
            else {
                continue;
            };
            if value.shape() != param.shape {
                let (shape, known) = (param.shape.as_slice(), value.shape());
                let problem = format!(
                    "has shape {shape:?}, but an average of shape {:?}",
                    known.as_slice()
                );
                return Err(Error::parameter(param.path(), problem));
            }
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
        params: &[Arc<Parameter>],
        moments: &Flat,
        weights: impl FnOnce() -> Values,
        device: &Device,
    ) -> Result<()> {
        let (order, ours) = (moments.params(), self.flat.params());
        let agrees = ours
            .iter()
            .map(|it| it.id)
            .eq(order.iter().take(ours.len()).map(|it| it.id));
        if !agrees || self.device.as_ref().is_some_and(|it| it != device) {
            *self = Self {
                is_shard: self.is_shard,
                ..Self::new(self.rate, self.download()?)
            };
        }
        let new: Vec<_> = params
            .iter()
            .filter(|it| !self.begun.contains(&it.id))
            .cloned()
            .collect();
        let placed = order
            .into_iter()
            .filter(|it| self.flat.get(it.id).is_none());
        let mut writes: Vec<_> = placed.map(|it| (it, Vec::new())).collect();
        if writes.is_empty() && new.is_empty() {
            return Ok(());
        }
        let mut values = weights();
        values.extend(self.values(&new)?);
        writes.extend(
            new.iter()
                .map(|it| (it.clone(), values.remove(&it.id).into_iter().collect())),
        );
        self.flat.fill(writes, &[Plane::FLOATS], device)?;
        for param in new {
            self.begun.insert(param.id);
            self.waiting.remove(&param.id);
        }
        self.device = Some(device.clone());
        Ok(())
    }

    /// The averages after one of Burn's optimizers has taken `params` from the `old` weights to the `new`.
    pub fn moved(
        &self,
        params: &[Arc<Parameter>],
        [old, new]: [&[DispatchTensor]; 2],
    ) -> Result<Values> {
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
        self.loose.extend(values);
    }

    /// Waits for the device.
    pub fn download(&self) -> Result<Saved> {
        let mut all = self.waiting.clone();
        for (id, value) in &self.loose {
            all.insert(*id, (value.shape(), read_floats(flatten(value.clone()))?));
        }
        for (_, param, mut planes) in self.flat.download()? {
            if self.begun.contains(&param.id) {
                all.insert(
                    param.id,
                    (param.shape.clone(), bytemuck::cast_vec(planes.remove(0))),
                );
            }
        }
        Ok(all)
    }
}
