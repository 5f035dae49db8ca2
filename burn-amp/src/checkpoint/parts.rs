//! What each kind of part puts into a checkpoint, and takes from it.

use std::collections::{BTreeSet, HashMap, HashSet};

use burn::backend::DispatchTensor;
use burn::module::{Module, ParamId};
use burn::optim::{ModuleOptimizer, OptimizerRecord};
use burn::store::ModuleRecord;
use burn::tensor::{Bytes, DType, TensorData};
use burn_pack::{Reader, Tensor, Writer};

use super::file::Problem;
use super::format::{Kind, Named, Part};
use crate::optim::any::{Averaged, Plain};
use crate::optim::average::Average;
use crate::optim::{FusedOptimizer, HostState, Saved};
use crate::params::{Table, walk};
use crate::precision::MixedPrecision;
use crate::scale::Schedule;
use crate::scaler::LossScaler;
use crate::world::World;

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

    /// A rank that `writes` nothing only gives its shard to the one that does.
    #[doc(hidden)]
    fn to_part(&self, writes: bool) -> Result<Part, Problem>;

    /// A copy that has the saved state.
    #[doc(hidden)]
    fn with_part(&self, part: Part) -> Result<Self, Problem>;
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

pub fn of_module(module: &impl Module) -> Result<Part, Problem> {
    let table = Table::of(module);
    let mut trained = table.params.iter().filter(|param| param.trainable);
    if let Some(half) = trained.find(|param| param.dtype.size() < 4) {
        let what = "is trained in half, so this is a working copy without its f32 masters";
        let path = half.path();
        return Err(format!("`{path}` {what}. Pass the wrapper itself to `part`").into());
    }
    // `valid` takes in the updates of running states that are still pending.
    let record = module.valid().into_record().into_bytes()?;
    Ok(Part {
        tensors: Reader::from_bytes(record)?.into_tensors()?,
        ids: table.params.iter().map(|it| it.id.val()).collect(),
        ..Part::default()
    })
}

pub fn with_weights<M: Module>(module: &M, part: Part) -> Result<M, Problem> {
    load_weights(walk::loadable(walk::with_own_states(module)), part.tensors)
}

fn load_weights<M: Module>(module: M, weights: Vec<Tensor>) -> Result<M, Problem> {
    let ties = check_ties(&module, &weights);
    let record = ModuleRecord::from_bytes(Writer::new(weights).into_bytes()?)?;
    let loaded = module
        .try_load_record(record)
        .map_err(|error| format!("it is from another model. {error}"))?;
    ties?;
    Ok(loaded)
}

/// Loading gives each parameter its saved id, and an id is what ties two places.
fn check_ties(module: &impl Module, saved: &[Tensor]) -> Result<(), String> {
    let saved = saved.iter().map(|it| (it.name.as_str(), it.param_id));
    let saved: HashMap<_, _> = saved.collect();
    let (mut firsts_here, mut firsts_there, mut result) = (HashMap::new(), HashMap::new(), Ok(()));
    walk::visit(module, &mut |id, path: &str, _: DispatchTensor| {
        let Some((&path, saved_id)) = saved.get_key_value(path) else {
            return;
        };
        let here = *firsts_here.entry(id).or_insert(path);
        let there = *firsts_there.entry(saved_id).or_insert(path);
        if here != there && result.is_ok() {
            let (other, tied, untied) = match here == path {
                true => (there, "the file", "this model"),
                false => (here, "this model", "the file"),
            };
            let problem = format!("`{other}` and `{path}` are tied in {tied}, and not in {untied}");
            result = Err(problem);
        }
    });
    result
}

impl<M: Module> CheckpointPart for MixedPrecision<M> {
    fn kind(&self) -> Kind {
        Kind::MixedPrecision
    }

    fn to_part(&self, writes: bool) -> Result<Part, Problem> {
        self.scaler().restore_statistics(&**self);
        if !writes {
            return Ok(Part::default());
        }
        let mut part = of_module(&self.masters())?;
        // A merge of LoRA's factors leaves none of the parameters that were stepped.
        part.ids
            .extend(self.scaler().stepper.stepped_ids().map(|id| id.val()));
        part.text = self.scaler().to_part(writes)?.text;
        Ok(part)
    }

    fn with_part(&self, part: Part) -> Result<Self, Problem> {
        let mut model = load_weights(self.clone(), part.tensors)?;
        let record = serde_json::from_str(&part.text)?;
        model.scaler_mut().load_record(record)?;
        Ok(model)
    }
}

impl CheckpointPart for LossScaler {
    fn kind(&self) -> Kind {
        Kind::LossScaler
    }

    fn to_part(&self, _: bool) -> Result<Part, Problem> {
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

    fn to_part(&self, _: bool) -> Result<Part, Problem> {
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

    fn to_part(&self, writes: bool) -> Result<Part, Problem> {
        Ok(Part {
            record: self.record_for(writes)?.into_bytes()?.to_vec(),
            ids: self.state.ids().map(|id| id.val()).collect(),
            ..Part::of_text(self.recipe()?.moments.len().to_string())
        })
    }

    fn with_part(&self, part: Part) -> Result<Self, Problem> {
        if part.text != self.recipe()?.moments.len().to_string() {
            return Err(OTHER_OPTIMIZER.into());
        }
        let mut optim = self.clone();
        optim.load_record(OptimizerRecord::from_bytes(Bytes::from_elems(part.record))?)?;
        Ok(optim)
    }
}

/// The names of the tensors and scalars in an optimizer's record. Each begins with its parameter's id.
fn names_in(record: Bytes) -> Result<BTreeSet<String>, Problem> {
    let reader = Reader::from_bytes(record)?;
    let mut names: BTreeSet<_> = reader.scalars().keys().cloned().collect();
    names.extend(reader.into_tensors()?.into_iter().map(|it| it.name));
    Ok(names)
}

impl CheckpointPart for ModuleOptimizer {
    fn kind(&self) -> Kind {
        Kind::ModuleOptimizer
    }

    fn to_part(&self, _: bool) -> Result<Part, Problem> {
        let bytes = self.into_bytes()?;
        let id = |name: String| name.split('.').next()?.parse().ok();
        Ok(Part {
            record: bytes.to_vec(),
            ids: names_in(bytes)?.into_iter().filter_map(id).collect(),
            ..Part::default()
        })
    }

    /// Burn drops state that is not of its kind without a word.
    fn with_part(&self, part: Part) -> Result<Self, Problem> {
        let record = Bytes::from_elems(part.record);
        let optim = self.clone().from_bytes(record.clone())?;
        let is_whole = names_in(optim.into_bytes()?)? == names_in(record)?;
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

    fn to_part(&self, writes: bool) -> Result<Part, Problem> {
        let averages = self.average.as_ref().map(|it| it.whole(writes));
        let mut part = self.optim.to_part(writes)?;
        for (id, mut saved) in averages.transpose()?.unwrap_or_default() {
            let (id, values) = (id.val(), Bytes::from_elems(saved.planes.remove(0)));
            let tensor = Tensor::new(id.to_string(), DType::F32, saved.shape, Some(id), values);
            part.tensors.push(tensor);
        }
        part.tensors.sort_by_key(|it| it.param_id);
        Ok(part)
    }

    fn with_part(&self, mut part: Part) -> Result<Self, Problem> {
        let mut saved = HostState::new();
        for tensor in std::mem::take(&mut part.tensors) {
            let (_, dtype, shape, id, bytes) = tensor.into_parts()?;
            let values = TensorData::from_bytes(bytes, shape.clone(), dtype).try_into_vec_as()?;
            let id = ParamId::from(id.ok_or("an average has no parameter")?);
            saved.insert(id, Saved::of_values(shape, values));
        }
        Ok(Self {
            optim: self.optim.with_part(part)?,
            average: self.average.as_ref().map(|it| Average::new(it.rate, saved)),
        })
    }
}
