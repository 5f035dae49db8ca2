//! A fused optimizer's moments and step counts.

use std::collections::HashMap;
use std::sync::Arc;

use burn::backend::DispatchTensor;
use burn::module::ParamId;
use burn::tensor::{Device, Int, Shape, Tensor};

use crate::device::ordered;
use crate::device::queue::verify;
use crate::device::tensor::{device_of, from_floats, from_words, read_words};
use crate::error::{Error, Result};
use crate::params::flat::Flat;
use crate::params::{Parameter, Table};

/// One parameter's state on the host.
#[derive(Clone, Debug)]
pub struct Saved {
    pub path: String,
    pub shape: Shape,
    pub steps: u32,
    pub moments: Vec<Vec<f32>>,
}

#[derive(Clone, Debug, Default)]
pub struct State {
    pub moments: Flat,
    /// How often each parameter in `moments` has been updated, as an integer vector.
    pub steps: Option<DispatchTensor>,
    /// Loaded from a record, and moved to the device at each parameter's next gradient.
    waiting: HashMap<ParamId, Saved>,
}

impl State {
    pub fn loaded(waiting: HashMap<ParamId, Saved>) -> Self {
        Self {
            waiting,
            ..Self::default()
        }
    }

    pub fn has(&self, id: ParamId) -> bool {
        self.moments.get(id).is_some() || self.waiting.contains_key(&id)
    }

    /// Whether there is state, and none of it is for a parameter of `table`.
    pub fn belongs_elsewhere(&self, table: &Table) -> bool {
        let is_empty = self.steps.is_none() && self.waiting.is_empty();
        !is_empty && !table.params.iter().any(|param| self.has(param.id))
    }

    /// Makes sure that each of `params` has this many moments on `device`. An error loses nothing.
    pub fn admit(
        &mut self,
        params: &[Arc<Parameter>],
        moments: usize,
        device: &Device,
    ) -> Result<()> {
        let (mut new, mut steps) = (Vec::new(), Vec::new());
        for param in params {
            let (present, saved) = (self.moments.get(param.id), self.waiting.get(&param.id));
            let known = present
                .map(|(_, it)| &it.shape)
                .or(saved.map(|it| &it.shape));
            if let Some(known) = known.filter(|known| **known != param.shape) {
                let (shape, known) = (param.shape.as_slice(), known.as_slice());
                let problem =
                    format!("has shape {shape:?}, but optimizer state of shape {known:?}");
                return Err(Error::parameter(param.path(), problem));
            }
            if present.is_none() {
                let upload =
                    |values: &Vec<f32>| from_floats(values.clone(), device).into_dispatch();
                new.push((
                    param.clone(),
                    saved
                        .iter()
                        .flat_map(|it| &it.moments)
                        .map(upload)
                        .collect(),
                ));
                steps.push(saved.map_or(0, |it| it.steps));
            }
        }
        let mut earlier = self.steps.clone().map(Tensor::<1, Int>::from_dispatch);
        if let Some(from) = self.steps.as_ref().map(device_of).filter(|it| it != device) {
            earlier =
                earlier.map(|it| ordered::moving(it, [&from, device], |it| it.to_device(device)));
            self.moments.move_to(device)?;
            self.steps = earlier.clone().map(Tensor::into_dispatch);
        }
        if !new.is_empty() {
            let steps = earlier
                .into_iter()
                .chain([Tensor::from_dispatch(from_words(&steps, device))]);
            let steps = Tensor::cat(steps.collect(), 0).into_dispatch();
            verify(vec![steps.clone()], device)?;
            self.moments.fill(new, moments, device)?;
            self.steps = Some(steps);
            self.waiting.retain(|id, _| self.moments.get(*id).is_none());
        }
        Ok(())
    }

    /// The state of every parameter that has been updated. Waits for the device.
    pub fn download(&self) -> Result<HashMap<ParamId, Saved>> {
        let mut all = self.waiting.clone();
        let steps = self
            .steps
            .clone()
            .map(read_words)
            .transpose()?
            .unwrap_or_default();
        for (place, param, moments) in self.moments.download()? {
            let (path, shape, steps) = (
                param.path().to_owned(),
                param.shape.clone(),
                steps[place.index],
            );
            if steps > 0 {
                all.insert(
                    param.id,
                    Saved {
                        path,
                        shape,
                        steps,
                        moments,
                    },
                );
            }
        }
        Ok(all)
    }
}
