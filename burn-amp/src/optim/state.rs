//! A fused optimizer's moments and step counts.

use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::Arc;

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::module::ParamId;
use burn::tensor::{Device, Int, Shape, Tensor};

use super::recipe::Recipe;
use crate::device::ordered;
use crate::device::queue::verify;
use crate::device::tensor::{device_of, flatten, from_floats, from_words, read_floats, read_words};
use crate::error::{Error, Result};
use crate::params::flat::Flat;
use crate::params::plane::Plane;
use crate::params::{Parameter, Params, Table, compact};

/// One parameter's moments, average or master, on the host.
#[derive(Clone, Debug)]
pub struct Saved {
    pub path: String,
    pub shape: Shape,
    /// How often a fused optimizer has updated it.
    pub steps: u32,
    /// Each has a value for every weight.
    pub planes: Vec<Vec<f32>>,
}

impl Saved {
    pub fn of_param(param: &Parameter, steps: u32, planes: Vec<Vec<f32>>) -> Self {
        Self {
            path: param.path().to_owned(),
            shape: param.shape.clone(),
            steps,
            planes,
        }
    }

    pub fn of_values(shape: Shape, values: Vec<f32>) -> Self {
        Self {
            path: String::new(),
            shape,
            steps: 0,
            planes: vec![values],
        }
    }

    /// Waits for the device.
    pub fn of_tensor(value: DispatchTensor) -> Result<Self> {
        Ok(Self::of_values(value.shape(), read_floats(flatten(value))?))
    }
}

pub type HostState = HashMap<ParamId, Saved>;

/// How some state is cut into the pieces of several ranks.
pub trait Sharding: Debug + Send + Sync {
    /// The whole, from each rank's `own` pieces. All ranks call it, and one that does not want the result gets only what is not cut.
    fn assemble(&self, own: Result<HostState>, wants: bool) -> Result<HostState>;
}

pub fn whole(
    sharding: Option<&Arc<dyn Sharding>>,
    wants: bool,
    download: impl FnOnce() -> Result<HostState>,
) -> Result<HostState> {
    match sharding {
        Some(sharding) => sharding.assemble(download(), wants),
        None if wants => download(),
        None => Ok(HostState::new()),
    }
}

#[derive(Clone, Debug, Default)]
pub struct State {
    pub moments: Flat,
    /// How often each parameter in `moments` has been updated, as an integer vector.
    pub steps: Option<DispatchTensor>,
    /// Loaded from a record, and moved to the device at each parameter's next gradient.
    waiting: HostState,
    /// Set if it has only one rank's pieces.
    pub sharding: Option<Arc<dyn Sharding>>,
}

impl State {
    pub fn loaded(waiting: HostState) -> Self {
        Self {
            waiting,
            ..Self::default()
        }
    }

    pub fn has(&self, id: ParamId) -> bool {
        self.moments.get(id).is_some() || self.waiting.contains_key(&id)
    }

    pub fn ids(&self) -> impl Iterator<Item = ParamId> {
        let present = self.moments.params().into_iter().map(|it| it.id);
        present.chain(self.waiting.keys().copied())
    }

    /// Fails if there is state, and none of it is for a parameter of `table`. The moments would restart without a word.
    pub fn check_owner(&self, table: &Table) -> Result<()> {
        let is_empty = self.steps.is_none() && self.waiting.is_empty();
        if is_empty || table.params.iter().any(|param| self.has(param.id)) {
            return Ok(());
        }
        Err(Error::record(
            "the optimizer's state belongs to none of this module's parameters. Load the module's record as well, which restores their ids",
        ))
    }

    /// Makes sure that each of `params` has its moments on `device`. An error loses nothing.
    pub fn admit(&mut self, params: &Params, recipe: &Recipe, device: &Device) -> Result<()> {
        let (mut new, mut steps) = (Vec::new(), Vec::new());
        for param in params {
            let (present, saved) = (self.moments.get(param.id), self.waiting.get(&param.id));
            let known = present.map(|(_, known)| &known.shape);
            let known = known.or(saved.map(|saved| &saved.shape));
            known.map_or(Ok(()), |known| param.expect_like("optimizer state", known))?;
            if present.is_none() {
                let moments = saved.map_or(&[][..], |it| &it.planes);
                let words = |plane: Vec<u32>| from_words(&plane, device);
                let floats = |plane: &Vec<f32>| from_floats(plane.clone(), device).into_dispatch();
                let planes = match recipe.compact && !moments.is_empty() {
                    true => compact::encode_moments(moments).map(words).into(),
                    false => moments.iter().map(floats).collect(),
                };
                new.push((param.clone(), planes));
                steps.push(saved.map_or(0, |it| it.steps));
            }
        }
        if let Some(counts) = self.steps.clone().filter(|it| device_of(it) != *device) {
            let moved = ordered::vector_to(counts, device);
            self.moments.move_to(device)?;
            self.steps = Some(moved);
        }
        let earlier = self.steps.clone().map(Tensor::<1, Int>::from_dispatch);
        if !new.is_empty() {
            let added = Tensor::from_dispatch(from_words(&steps, device));
            let steps =
                Tensor::cat(earlier.into_iter().chain([added]).collect(), 0).into_dispatch();
            verify(vec![steps.clone()], device)?;
            let planes = Plane::of_moments(recipe.moments.len(), recipe.compact);
            self.moments.fill(new, &planes, device)?;
            self.steps = Some(steps);
            self.waiting.retain(|id, _| self.moments.get(*id).is_none());
        }
        Ok(())
    }

    /// The state of every parameter that has been updated. Waits for the device.
    pub fn download(&self) -> Result<HostState> {
        let mut all = self.waiting.clone();
        let counts = self.steps.clone().map_or(Ok(Vec::new()), read_words)?;
        let is_compact = self.moments.planes.iter().any(|it| *it != Plane::FLOATS);
        for (place, param, planes) in self.moments.download()? {
            let planes = match is_compact {
                true => compact::decode_moments(&planes[0], &planes[1], param.elements()),
                false => planes.into_iter().map(bytemuck::cast_vec).collect(),
            };
            let saved = Saved::of_param(param, counts[place.index], planes);
            all.extend((saved.steps > 0).then_some((param.id, saved)));
        }
        Ok(all)
    }

    /// All of it, if this rank `wants` it. If it is sharded, every rank must call this.
    pub fn whole(&self, wants: bool) -> Result<HostState> {
        whole(self.sharding.as_ref(), wants, || self.download())
    }
}
