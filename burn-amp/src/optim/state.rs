//! A fused optimizer's moments and step counts.

use std::collections::HashMap;
use std::sync::Arc;

use burn::backend::DispatchTensor;
use burn::module::ParamId;
use burn::tensor::{Device, Int, Shape, Tensor};

use super::config::Recipe;
use crate::device::ordered;
use crate::device::queue::verify;
use crate::device::tensor::{device_of, from_floats, from_words, read_words};
use crate::error::{Error, Result};
use crate::params::flat::Flat;
use crate::params::plane::Plane;
use crate::params::{Parameter, Table, compact};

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
    /// It is one rank's part of a sharded state, that of the model with this number.
    pub shard: Option<u64>,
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

    /// Makes sure that each of `params` has its moments on `device`. An error loses nothing.
    pub fn admit(
        &mut self,
        params: &[Arc<Parameter>],
        recipe: &Recipe,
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
                let moments = saved.map_or(&[][..], |it| &it.moments);
                let planes = match recipe.compact && !moments.is_empty() {
                    true => compact::encode_moments(moments)
                        .map(|it| from_words(&it, device))
                        .into(),
                    false => moments
                        .iter()
                        .map(|it| from_floats(it.clone(), device).into_dispatch())
                        .collect(),
                };
                new.push((param.clone(), planes));
                steps.push(saved.map_or(0, |it| it.steps));
            }
        }
        if self
            .steps
            .as_ref()
            .is_some_and(|it| device_of(it) != *device)
        {
            let moved = self.steps.clone().map(|it| ordered::vector_to(it, device));
            self.moments.move_to(device)?;
            self.steps = moved;
        }
        let earlier = self.steps.clone().map(Tensor::<1, Int>::from_dispatch);
        if !new.is_empty() {
            let steps = earlier
                .into_iter()
                .chain([Tensor::from_dispatch(from_words(&steps, device))]);
            let steps = Tensor::cat(steps.collect(), 0).into_dispatch();
            verify(vec![steps.clone()], device)?;
            self.moments.fill(
                new,
                &Plane::of_moments(recipe.moments.len(), recipe.compact),
                device,
            )?;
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
        let is_compact = self.moments.planes().iter().any(|it| *it != Plane::FLOATS);
        for (place, param, planes) in self.moments.download()? {
            let moments = match is_compact {
                true => compact::decode_moments(&planes[0], &planes[1], param.elements()),
                false => planes.into_iter().map(bytemuck::cast_vec).collect(),
            };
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
