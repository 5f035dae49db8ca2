//! The memory in which all graphs of one device find the trained weights and the running states.

use burn::backend::DispatchTensor;
use burn::module::{Module, ParamId};
use burn_amp_core::extension::Buffers;
use burn_amp_core::extension::launch::coincide;

use crate::device::queue::{buffers_of, check_all, spec_of, tensors_of};
use crate::error::{Error, Result, Uncapturable};
use crate::ops::shelf;
use crate::params::{Table, Values, walk};
use crate::precision::MixedPrecision;

/// Some parameters of a module, on a shelf.
pub struct Shelved {
    ids: Vec<ParamId>,
    pub buffers: Buffers,
}

pub struct Stage {
    pub weights: Shelved,
    pub states: Shelved,
}

/// The values of `module`, with the running states as its latest batches have left them.
pub fn settled_values<M: Module>(module: &M) -> Values {
    // `valid` takes in the updates that are still pending.
    let _ = module.valid();
    walk::values(module)
}

impl Stage {
    /// For the working copy on one device. It is yet to be filled.
    pub fn new(changing: &Changing, module: &impl Module) -> Result<Self> {
        let values = walk::values(module);
        let shelved = |ids: &Vec<ParamId>| -> Result<_> {
            let buffers = buffers_of(ids.iter().map(|id| values[id].clone()).collect())?;
            let (ids, buffers) = (ids.clone(), shelf::like(&buffers));
            check_all(&buffers)?;
            Ok(Shelved { ids, buffers })
        };
        let (weights, states) = (shelved(&changing.0)?, shelved(&changing.1)?);
        Ok(Self { weights, states })
    }

    pub fn take_in(&self, values: &Values) -> Result<()> {
        self.weights.take_in(values)?;
        self.states.take_in(values)
    }
}

/// The ids of a model's trained weights, and of its running states.
pub struct Changing(Vec<ParamId>, Vec<ParamId>);

impl Changing {
    pub fn of<M: Module>(model: &MixedPrecision<M>) -> Self {
        let (table, changing) = (Table::of(&**model), model.changing_ids());
        let params = table.params.iter().filter(|it| changing.contains(&it.id));
        let ids = |trained| {
            params
                .clone()
                .filter(|it| it.trainable == trained)
                .map(|it| it.id)
                .collect()
        };
        Self(ids(true), ids(false))
    }
}

impl Shelved {
    fn find(&self, values: &Values) -> Result<Buffers> {
        Ok(buffers_of(
            self.ids.iter().map(|id| values[id].clone()).collect(),
        )?)
    }

    /// Copies its parameters' `values` here, unless they are here.
    pub fn take_in(&self, values: &Values) -> Result<()> {
        let found = self.find(values)?;
        let specs = found
            .iter()
            .map(spec_of)
            .zip(self.buffers.iter().map(spec_of));
        if let Some((now, was)) = specs.into_iter().find(|(now, was)| now != was) {
            let [now, was] =
                [now, was].map(|(shape, dtype)| format!("{} {:?}", dtype.name(), shape.as_slice()));
            let problem = format!(
                "a running state has changed from {was} to {now}, and a graph has fixed memory. Keep its type and shape"
            );
            return Err(Error::capture(Uncapturable::Branch, problem));
        }
        // A lost one would take its neighbours on the shelf with it.
        check_all(&found)?;
        shelf::copy(&found, &self.buffers);
        Ok(check_all(&self.buffers)?)
    }

    /// Its parameters, with the next `tensors` as their values.
    pub fn named(&self, tensors: &mut impl Iterator<Item = DispatchTensor>) -> Values {
        self.ids.iter().copied().zip(tensors).collect()
    }

    /// Tensors over its memory, which change with each replay.
    pub fn views(&self) -> Result<Values> {
        Ok(self.named(&mut tensors_of(self.buffers.clone())?.into_iter()))
    }

    /// Copies of those `values` that lie here.
    pub fn copies_of(&self, values: &Values) -> Result<Values> {
        let pairs = self
            .find(values)?
            .into_iter()
            .zip(&self.buffers)
            .zip(&self.ids);
        let here = pairs.filter(|((found, own), _)| coincide(found, own));
        let (ids, found): (Vec<_>, Buffers) = here.map(|((found, _), id)| (*id, found)).unzip();
        let copies = shelf::copies(&found);
        check_all(&copies)?;
        Ok(ids.into_iter().zip(tensors_of(copies)?).collect())
    }

    /// Those of `values` that are its parameters'.
    pub fn select(&self, values: &Values) -> Values {
        self.ids
            .iter()
            .map(|id| (*id, values[id].clone()))
            .collect()
    }
}
