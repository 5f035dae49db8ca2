//! A fused optimizer's moments and step counts.

use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::Arc;

use burn::backend::DispatchTensor;
use burn::module::ParamId;
use burn::tensor::{Device, Int, Shape, Tensor};
use burn_amp_core::extension::Tensors;

use super::recipe::Recipe;
use crate::device::ordered;
use crate::device::queue::verify;
use crate::device::tensor::{device_of, from_words, make_room, read_words};
use crate::error::{Error, Result};
use crate::params::filling::{Filling, SMALL};
use crate::params::flat::Flat;
use crate::params::plane::Plane;
use crate::params::reader::Reader;
use crate::params::{Parameter, Params, Source, Table, compact};

/// One parameter's moments or average, outside a store.
#[derive(Clone, Debug)]
pub struct Saved {
    pub path: String,
    pub shape: Shape,
    /// How often a fused optimizer has updated it. Of an average, the step that has moved it last.
    pub steps: u32,
    /// Each has a value for every weight.
    pub planes: Vec<Source>,
}

impl Saved {
    pub fn of_param(param: &Parameter, steps: u32, planes: Vec<Source>) -> Self {
        Self {
            path: param.path().to_owned(),
            shape: param.shape.clone(),
            steps,
            planes,
        }
    }

    pub fn upload(&self, device: &Device) -> Result<Tensors> {
        let planes = self.planes.iter();
        planes.map(|it| it.upload(&self.shape, device)).collect()
    }

    pub fn filling(&self, device: &Device) -> Result<Filling> {
        Ok(match self.shape.num_elements() <= SMALL {
            true => Filling::Floats(
                self.planes
                    .iter()
                    .map(Source::read)
                    .collect::<Result<_>>()?,
            ),
            false => Filling::Tensors(self.upload(device)?),
        })
    }
}

pub type SavedState = HashMap<ParamId, Saved>;

/// Reads all of `state` into the host's memory. It goes by the paths, so that ranks ask each other for the same values together.
pub fn hold(state: &mut SavedState) -> Result<()> {
    let mut all: Vec<_> = state.values_mut().collect();
    all.sort_by(|a, b| a.path.cmp(&b.path));
    let mut planes = all.into_iter().flat_map(|saved| &mut saved.planes);
    planes.try_for_each(Source::hold)
}

/// How some state is cut into the pieces of several ranks. All ranks make each call.
pub trait Sharding: Debug + Send + Sync {
    /// The whole, from each rank's `own` pieces. A rank can read it while all others keep theirs, and wait.
    fn assemble(&self, own: Result<SavedState>) -> Result<SavedState>;

    /// Waits until every rank has read what it wants.
    fn end_reading(&self, own: Result<()>) -> Result<()>;
}

/// State of which a rank may have only its pieces.
pub trait Shardable {
    fn sharding(&self) -> Option<&Arc<dyn Sharding>>;

    /// What this rank has. It shares the stores' memory, so the next step copies those unless it has been dropped.
    fn own(&self) -> Result<SavedState>;

    /// As [`Sharding::assemble`], if it is sharded.
    fn whole(&self) -> Result<SavedState> {
        match self.sharding() {
            Some(sharding) => sharding.assemble(self.own()),
            None => self.own(),
        }
    }

    /// What `select` takes of the whole, in the host's memory. If it is sharded, every rank must call this.
    fn held(&self, select: impl FnOnce(SavedState) -> Result<SavedState>) -> Result<SavedState> {
        let whole = self.whole()?;
        let selected = select(whole.clone()).and_then(|mut it| hold(&mut it).map(|()| it));
        if let Some(sharding) = self.sharding() {
            sharding.end_reading(selected.as_ref().map(drop).map_err(Error::clone))?;
        }
        selected
    }
}

#[derive(Clone, Debug, Default)]
pub struct State {
    pub moments: Flat,
    /// The moments that it has for each weight.
    kept: usize,
    /// How often each parameter in `moments` has been updated, as an integer vector.
    pub steps: Option<DispatchTensor>,
    /// Loaded from a record, and moved to the device at each parameter's next gradient.
    pub waiting: SavedState,
    /// A step has found that it fits its module.
    pub has_stepped: bool,
    /// Set if it has only one rank's pieces.
    pub sharding: Option<Arc<dyn Sharding>>,
}

impl State {
    pub fn loaded(waiting: SavedState) -> Self {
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
                new.push(param.clone());
                steps.push(saved.map_or(0, |it| it.steps));
            }
        }
        if let Some(counts) = self.steps.clone().filter(|it| device_of(it) != *device) {
            let moved = ordered::vector_to(counts, device);
            self.moments.move_to(device)?;
            self.steps = Some(moved);
        }
        if !new.is_empty() {
            let steps = appended(self.steps.clone(), &steps, device)?;
            let planes = Plane::of_moments(recipe.moments.len(), recipe.compact);
            self.moments.fill(&new, &planes, device, |param| {
                match self
                    .waiting
                    .get(&param.id)
                    .filter(|it| !it.planes.is_empty())
                {
                    Some(saved) if recipe.compact => {
                        let encoded = compact::encode_moments(&saved.planes, param.elements())?;
                        make_room(&param.shape, device);
                        Ok(Filling::Tensors(
                            encoded.map(|words| from_words(&words, device)).into(),
                        ))
                    }
                    Some(saved) => saved.filling(device),
                    None => Ok(Filling::Tensors(Vec::new())),
                }
            })?;
            (self.steps, self.kept) = (Some(steps), recipe.moments.len());
            self.waiting.retain(|id, _| self.moments.get(*id).is_none());
        }
        Ok(())
    }
}

/// A vector of counts, with `more` at its end.
pub fn appended(
    counts: Option<DispatchTensor>,
    more: &[u32],
    device: &Device,
) -> Result<DispatchTensor> {
    let parts = counts.into_iter().chain([from_words(more, device)]);
    let all = Tensor::cat(parts.map(Tensor::<1, Int>::from_dispatch).collect(), 0).into_dispatch();
    verify(vec![all.clone()], device)?;
    Ok(all)
}

impl Shardable for State {
    fn sharding(&self) -> Option<&Arc<dyn Sharding>> {
        self.sharding.as_ref()
    }

    /// Of every parameter that has been updated. Waits for the device.
    fn own(&self) -> Result<SavedState> {
        let (mut all, store) = (self.waiting.clone(), Arc::new(Reader::new(&self.moments)));
        let counts = self.steps.clone().map_or(Ok(Vec::new()), read_words)?;
        let is_compact = self.moments.planes.iter().any(|it| *it != Plane::FLOATS);
        for (param, steps) in self
            .moments
            .params()
            .into_iter()
            .zip(counts)
            .filter(|it| it.1 > 0)
        {
            let (id, len) = (param.id, param.elements());
            let source = |moment| {
                let store = store.clone();
                Source::deferred(move || match is_compact {
                    true => Ok(compact::decode_moment(
                        &store.store.words(id, 0)?,
                        &store.store.words(id, 1)?,
                        moment,
                        len,
                    )),
                    false => store.floats(id, moment),
                })
            };
            all.insert(
                id,
                Saved::of_param(&param, steps, (0..self.kept).map(source).collect()),
            );
        }
        Ok(all)
    }
}
