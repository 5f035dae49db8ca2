//! What each kind of part puts into a checkpoint, and takes from it.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use burn::module::{Module, ParamId};
use burn::optim::ModuleOptimizer;
use burn::tensor::Bytes;
use burn_pack::Reader;

use super::file::Problem;
use super::format::{Kind, Named, Part};
use super::frozen::{self, Marks};
use super::weights;
use crate::error::Result;
use crate::optim::any::{AmpOptimizer, Averaged, OptimizerMut, Plain};
use crate::optim::average::Average;
use crate::optim::record::{Entries, source_of, tensor_of};
use crate::optim::{FusedOptimizer, Saved, SavedState, Shardable, State};
use crate::params::{Masters, Table, walk};
use crate::precision::{Claim, MixedPrecision};
use crate::scale::Schedule;
use crate::scaler::LossScaler;
use crate::settings::{Listed, listed};
use crate::step::Weights;
use crate::world::World;

/// An average of an earlier format began at the initial weights. After this many steps, a new one moves as that did.
const UNCORRECTED: u32 = 1 << 30;
const NO_MODEL: &str = "`part_without_frozen` takes a model. Add any other part with `part`";
const OTHER_OPTIMIZER: &str = "it is from another kind of optimizer";

/// What a checkpoint can hold beside plain modules: a model under any driver, a [`LossScaler`], a [`Schedule`], and any
/// [`AmpOptimizer`](crate::AmpOptimizer). It cannot be implemented outside this crate.
pub trait CheckpointPart: Sized {
    #[doc(hidden)]
    fn kind(&self) -> Kind;

    /// The processes that save it together.
    #[doc(hidden)]
    fn world(&self) -> Option<&World> {
        None
    }

    /// Those that change the run if they are others when it goes on.
    #[doc(hidden)]
    fn settings(&self) -> Listed {
        Listed::new()
    }

    /// Its tensors are read when they are written. With sharded state, every rank must keep the part until then.
    #[doc(hidden)]
    fn to_part(&self) -> Result<Part, Problem>;

    /// Those of its frozen weights. Only a model has any.
    #[doc(hidden)]
    fn frozen_marks(&self) -> Result<Marks, Problem> {
        Err(NO_MODEL.into())
    }

    /// A copy that has the saved state. What is large may still be in the file.
    #[doc(hidden)]
    fn with_part(&self, part: Part) -> Result<Self, Problem>;

    #[doc(hidden)]
    fn role(&mut self) -> Role<'_> {
        Role::Other
    }
}

/// What a part has to do once it has replaced the old one, whose memory is then free.
pub enum Role<'a> {
    Model(Box<dyn Loaded + 'a>),
    Optimizer(OptimizerMut<'a>),
    Other,
}

/// A model that has just been loaded.
pub trait Loaded {
    /// Brings the state that `optim` has for this model from the file to where a step would put it.
    fn admit(&mut self, optim: &mut OptimizerMut) -> Result<()>;

    /// Reads what the model itself still has in the file.
    fn settle(&mut self) -> Result<()>;
}

/// A module without a wrapper.
pub struct Bare<'a, M>(pub &'a mut M);

impl<M: Module> Loaded for Bare<'_, M> {
    fn admit(&mut self, optim: &mut OptimizerMut) -> Result<()> {
        let (module, masters) = (&mut *self.0, &mut Masters::default());
        Weights { module, masters }.admit_loaded(optim, |param| param.trainable)
    }

    fn settle(&mut self) -> Result<()> {
        Ok(())
    }
}

impl<M: Module> Loaded for &mut MixedPrecision<M> {
    fn admit(&mut self, optim: &mut OptimizerMut) -> Result<()> {
        self.parts_mut()
            .0
            .admit_loaded(optim, |param| param.trainable)
    }

    fn settle(&mut self) -> Result<()> {
        MixedPrecision::settle(self)
    }
}

/// Refuses an optimizer that has stepped none of the models beside it.
pub fn check_owners(parts: &[Named]) -> Result<(), String> {
    let is_model = |it: &&Named| matches!(it.kind, Kind::MixedPrecision | Kind::Module);
    let (models, others): (Vec<_>, Vec<_>) = parts.iter().partition(is_model);
    let is_owned =
        |ids: &HashSet<_>| ids.is_empty() || models.iter().any(|it| !it.part.ids.is_disjoint(ids));
    let is_foreign = |other: &&Named| !models.is_empty() && !is_owned(&other.part.ids);
    match others.into_iter().find(is_foreign) {
        Some(Named { name, .. }) => Err(format!(
            "the state of `{name}` belongs to none of this model's parameters. Pass the optimizer that steps it"
        )),
        None => Ok(()),
    }
}

/// Takes the weights with these `marks` out of a model's part.
pub fn leave_out(mut part: Part, marks: Marks) -> Part {
    part.tensors.retain(|it| !marks.contains_key(&it.name));
    let saved: HashSet<_> = part.tensors.iter().filter_map(|it| it.param_id).collect();
    part.details.unchanged.retain(|id| saved.contains(id));
    part.details.frozen = marks;
    part
}

pub fn of_module(module: &impl Module) -> Result<Part, Problem> {
    let table = Table::of(module);
    let mut halves = table
        .params
        .iter()
        .filter(|param| param.dtype.is_float() && param.dtype.size() < 4);
    if let Some(half) = halves.find(|param| param.trainable || Claim::covers(param.id)) {
        let what = "is in half, so this is a working copy without its f32 masters";
        let path = half.path();
        return Err(format!("`{path}` {what}. Pass the wrapper itself to `part`").into());
    }
    Ok(Part {
        tensors: weights::stored(module, None),
        ids: table.params.iter().map(|it| it.id.val()).collect(),
        ..Part::default()
    })
}

pub fn with_weights<M: Module>(module: &M, part: Part) -> Result<M, Problem> {
    let saved = (part.tensors, part.details.frozen);
    Ok(weights::load(
        walk::with_own_states(module),
        saved,
        &Masters::default(),
        None,
    )?
    .0)
}

impl<M: Module> CheckpointPart for MixedPrecision<M> {
    fn kind(&self) -> Kind {
        Kind::MixedPrecision
    }

    fn settings(&self) -> Listed {
        self.scaler().settings()
    }

    fn to_part(&self) -> Result<Part, Problem> {
        self.scaler().restore_statistics(&**self);
        let table = Table::of(&**self);
        // A merge of LoRA's factors leaves none of the parameters that were stepped.
        let ids = table
            .params
            .iter()
            .map(|it| it.id)
            .chain(self.scaler().stepper.stepped_ids());
        let mut part = Part {
            tensors: weights::stored(&**self, Some(self.master_store()?)),
            ids: ids.map(|id| id.val()).collect(),
            ..self.scaler().to_part()?
        };
        let changed = &self.scaler().stepper.changed;
        let saved = part.tensors.iter().filter_map(|it| it.param_id);
        part.details.unchanged = saved
            .filter(|id| !changed.contains(&ParamId::from(*id)))
            .collect();
        Ok(part)
    }

    fn frozen_marks(&self) -> Result<Marks, Problem> {
        Ok(frozen::marks(
            &**self,
            self.master_store()?,
            &self.scaler().stepper.changed,
        )?)
    }

    fn with_part(&self, part: Part) -> Result<Self, Problem> {
        let ids = part.tensors.iter().filter_map(|it| it.param_id);
        let changed: Vec<_> = ids
            .filter(|id| !part.details.unchanged.contains(id))
            .map(ParamId::from)
            .collect();
        let (saved, now) = (
            (part.tensors, part.details.frozen),
            self.masters_as_they_are(),
        );
        let mut model =
            self.reloaded(|working, halves| weights::load(working, saved, now, Some(halves)))?;
        Arc::make_mut(&mut model.scaler_mut().stepper.changed).extend(changed);
        let record = serde_json::from_str(&part.text)?;
        model.scaler_mut().load_record(record)?;
        Ok(model)
    }

    fn role(&mut self) -> Role<'_> {
        Role::Model(Box::new(self))
    }
}

impl CheckpointPart for LossScaler {
    fn kind(&self) -> Kind {
        Kind::LossScaler
    }

    fn settings(&self) -> Listed {
        let mut settings = listed(&self.stepper.scaler.settings);
        settings.retain(|name, _| {
            ["max_grad_norm", "spike_factor", "spike_threshold"].contains(&&**name)
        });
        settings
            .values_mut()
            .filter(|it| *it == "0.0")
            .for_each(|it| *it = "None".into());
        settings
    }

    fn to_part(&self) -> Result<Part, Problem> {
        Ok(Part::of_text(serde_json::to_string(&self.to_record()?)?))
    }

    fn with_part(&self, part: Part) -> Result<Self, Problem> {
        let mut scaler = self.clone();
        scaler.load_record(serde_json::from_str(&part.text)?)?;
        Ok(scaler)
    }
}

impl CheckpointPart for Schedule {
    fn kind(&self) -> Kind {
        Kind::Schedule
    }

    fn to_part(&self) -> Result<Part, Problem> {
        Ok(Part::of_text(self.applied_steps()?.to_string()))
    }

    fn with_part(&self, part: Part) -> Result<Self, Problem> {
        let mut schedule = self.clone();
        schedule.seek(part.text.parse()?);
        Ok(schedule)
    }
}

impl CheckpointPart for FusedOptimizer {
    fn kind(&self) -> Kind {
        Kind::FusedOptimizer
    }

    fn settings(&self) -> Listed {
        self.recipe()
            .map(|it| it.settings.clone())
            .unwrap_or_default()
    }

    fn to_part(&self) -> Result<Part, Problem> {
        let (state, recipe) = (self.state.whole()?, self.recipe()?);
        Ok(Part {
            loans: Vec::from_iter(self.state.sharding().map(|it| (it.clone(), state.clone()))),
            moments: Entries::of(recipe, state),
            ids: self.state.ids().map(|id| id.val()).collect(),
            ..Part::of_text(recipe.moments.len().to_string())
        })
    }

    fn with_part(&self, part: Part) -> Result<Self, Problem> {
        let recipe = self.recipe()?;
        if part.text != recipe.moments.len().to_string() {
            return Err(OTHER_OPTIMIZER.into());
        }
        let (state, recipe) = (
            State::loaded(part.moments.into_state(recipe)?),
            self.recipe.clone(),
        );
        Ok(Self { recipe, state })
    }

    fn role(&mut self) -> Role<'_> {
        Role::Optimizer(self.parts())
    }
}

/// The names of the tensors and scalars in an optimizer's record. Each begins with its parameter's id.
fn names_in(record: Bytes) -> Result<BTreeSet<String>, Problem> {
    let reader = Reader::from_bytes(record)?;
    let tensors = reader.tensor_names().into_iter().map(String::from);
    Ok(reader.scalars().keys().cloned().chain(tensors).collect())
}

impl CheckpointPart for ModuleOptimizer {
    fn kind(&self) -> Kind {
        Kind::ModuleOptimizer
    }

    /// Burn gives its state only as a whole.
    fn to_part(&self) -> Result<Part, Problem> {
        let bytes = self.into_bytes()?.shared();
        let id = |name: String| name.split('.').next()?.parse().ok();
        Ok(Part {
            ids: names_in(bytes.clone())?
                .into_iter()
                .filter_map(id)
                .collect(),
            record: Some(bytes),
            ..Part::default()
        })
    }

    /// Burn drops state that is not of its kind without a word.
    fn with_part(&self, part: Part) -> Result<Self, Problem> {
        let record = part.record.ok_or(OTHER_OPTIMIZER)?.shared();
        let (names, optim) = (names_in(record.clone())?, self.clone().from_bytes(record)?);
        let is_whole = names_in(optim.into_bytes()?)? == names;
        is_whole.then_some(optim).ok_or(OTHER_OPTIMIZER.into())
    }
}

impl<O: Plain + CheckpointPart> CheckpointPart for Averaged<O> {
    fn kind(&self) -> Kind {
        match (self.optim.kind(), &self.average) {
            (kind, None) => kind,
            (Kind::FusedOptimizer, _) => Kind::AveragedFusedOptimizer,
            _ => Kind::AveragedModuleOptimizer,
        }
    }

    fn settings(&self) -> Listed {
        let mut settings = self.optim.settings();
        let decay = |average: &Average| ("decay".into(), (1.0 - average.rate).to_string());
        settings.extend(self.average.as_ref().map(decay));
        settings
    }

    fn to_part(&self) -> Result<Part, Problem> {
        let Some(average) = &self.average else {
            return self.optim.to_part();
        };
        // The other ranks come for both.
        let (averages, part) = (average.whole(), self.optim.to_part());
        let (mut part, steps) = (part?, average.steps.read()?);
        part.details.averaged_steps = Some(steps);
        let averages = averages?;
        part.loans
            .extend(average.sharding().map(|it| (it.clone(), averages.clone())));
        for (id, mut saved) in averages {
            let name = id.val().to_string();
            part.tensors
                .push(tensor_of(name, id, saved.shape, saved.planes.remove(0)));
            part.details
                .moved_by
                .extend((saved.steps != steps).then_some((id.val(), saved.steps)));
        }
        Ok(part)
    }

    fn with_part(&self, mut part: Part) -> Result<Self, Problem> {
        let (tensors, mut averages) = (std::mem::take(&mut part.tensors), SavedState::new());
        let earlier = if tensors.is_empty() { 0 } else { UNCORRECTED };
        let counted = part.details.averaged_steps.unwrap_or(earlier);
        for tensor in tensors {
            let (id, shape, values) = source_of(tensor).ok_or("an average has no parameter")?;
            let steps = part
                .details
                .moved_by
                .get(&id.val())
                .map_or(counted, |it| counted.min(*it));
            let (path, planes) = (String::new(), vec![values]);
            averages.insert(
                id,
                Saved {
                    path,
                    shape,
                    steps,
                    planes,
                },
            );
        }
        Ok(Self {
            optim: self.optim.with_part(part)?,
            average: self
                .average
                .as_ref()
                .map(|it| Average::new(it.rate, counted, averages)),
        })
    }

    fn role(&mut self) -> Role<'_> {
        Role::Optimizer(self.parts())
    }
}
