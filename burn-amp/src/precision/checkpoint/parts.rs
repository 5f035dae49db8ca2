//! What each kind of part puts into a checkpoint, and takes from it.

use std::collections::{BTreeSet, HashMap};

use burn::backend::DispatchTensor;
use burn::module::{Module, ParamId};
use burn::optim::{ModuleOptimizer, OptimizerRecord};
use burn::store::ModuleRecord;
use burn::tensor::{Bytes, DType, TensorData};
use burn_pack::{Reader, Tensor, Writer};

use crate::checkpoint::{Kind, Part, Problem};
use crate::optim::FusedOptimizer;
use crate::optim::average::{Average, Averaged, Saved};
use crate::params::walk;
use crate::precision::MixedPrecision;
use crate::scale::Schedule;
use crate::sealed::Inside;
use crate::step::LossScaler;

const OTHER_OPTIMIZER: &str = "it is from another kind of optimizer";

/// What a checkpoint can hold beside plain modules: a [`MixedPrecision`] model, a [`LossScaler`], a [`Schedule`], and a
/// [`FusedOptimizer`] or one of Burn's, alone or [`Averaged`]. It cannot be implemented outside this crate.
pub trait CheckpointPart: Sealed {}

impl<P: Sealed> CheckpointPart for P {}

pub trait Sealed: Sized {
    const KIND: Kind;

    fn to_part(&self, _: Inside) -> Result<Part, Problem>;

    /// A copy that has the saved state.
    fn with_part(&self, part: Part, _: Inside) -> Result<Self, Problem>;
}

pub fn of_module(module: &impl Module) -> Result<Part, Problem> {
    // `valid` takes in the updates of running states that are still pending.
    let record = module.valid().into_record().into_bytes()?;
    Ok(Part {
        tensors: Reader::from_bytes(record)?.into_tensors()?,
        ..Part::default()
    })
}

pub fn with_weights<M: Module>(module: &M, part: Part) -> Result<M, Problem> {
    load_weights(
        walk::loadable(walk::with_own_states(module)),
        check_ties(module, &part.tensors),
        part.tensors,
    )
}

fn load_weights<M: Module>(
    module: M,
    ties: Result<(), String>,
    weights: Vec<Tensor>,
) -> Result<M, Problem> {
    let record = ModuleRecord::from_bytes(Writer::new(weights).into_bytes()?)?;
    let loaded = module
        .try_load_record(record)
        .map_err(|error| format!("it is from another model. {error}"))?;
    ties?;
    Ok(loaded)
}

/// Loading gives each parameter its saved id, and an id is what ties two places.
fn check_ties(module: &impl Module, saved: &[Tensor]) -> Result<(), String> {
    let saved: HashMap<_, _> = saved
        .iter()
        .map(|it| (it.name.as_str(), it.param_id))
        .collect();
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
            result = Err(format!(
                "`{other}` and `{path}` are tied in {tied}, and not in {untied}"
            ));
        }
    });
    result
}

impl<M: Module> Sealed for MixedPrecision<M> {
    const KIND: Kind = Kind::MixedPrecision;

    fn to_part(&self, _: Inside) -> Result<Part, Problem> {
        self.scaler().restore_statistics(&**self);
        Ok(Part {
            text: self.scaler().to_part(Inside)?.text,
            ..of_module(&self.masters())?
        })
    }

    fn with_part(&self, part: Part, _: Inside) -> Result<Self, Problem> {
        let mut model = load_weights(
            self.clone(),
            check_ties(&**self, &part.tensors),
            part.tensors,
        )?;
        model
            .scaler_mut()
            .load_record(serde_json::from_str(&part.text)?)?;
        Ok(model)
    }
}

impl Sealed for LossScaler {
    const KIND: Kind = Kind::LossScaler;

    fn to_part(&self, _: Inside) -> Result<Part, Problem> {
        Ok(Part {
            text: serde_json::to_string(&self.to_record()?)?,
            ..Part::default()
        })
    }

    fn with_part(&self, part: Part, _: Inside) -> Result<Self, Problem> {
        let mut scaler = self.clone();
        scaler.load_record(serde_json::from_str(&part.text)?)?;
        Ok(scaler)
    }
}

impl Sealed for Schedule {
    const KIND: Kind = Kind::Schedule;

    fn to_part(&self, _: Inside) -> Result<Part, Problem> {
        Ok(Part {
            text: self.applied_steps()?.to_string(),
            ..Part::default()
        })
    }

    fn with_part(&self, part: Part, _: Inside) -> Result<Self, Problem> {
        let mut schedule = self.clone();
        schedule.seek(part.text.parse()?);
        Ok(schedule)
    }
}

impl Sealed for FusedOptimizer {
    const KIND: Kind = Kind::FusedOptimizer;

    fn to_part(&self, _: Inside) -> Result<Part, Problem> {
        Ok(Part {
            record: self.to_record()?.into_bytes()?.to_vec(),
            text: self.recipe()?.moments.len().to_string(),
            ..Part::default()
        })
    }

    fn with_part(&self, part: Part, _: Inside) -> Result<Self, Problem> {
        if part.text != self.recipe()?.moments.len().to_string() {
            return Err(OTHER_OPTIMIZER.into());
        }
        let mut optim = self.clone();
        optim.load_record(OptimizerRecord::from_bytes(Bytes::from_elems(part.record))?)?;
        Ok(optim)
    }
}

impl Sealed for ModuleOptimizer {
    const KIND: Kind = Kind::ModuleOptimizer;

    fn to_part(&self, _: Inside) -> Result<Part, Problem> {
        Ok(Part {
            record: self.into_bytes()?.to_vec(),
            ..Part::default()
        })
    }

    /// Burn drops state that is not of its kind without a word.
    fn with_part(&self, part: Part, _: Inside) -> Result<Self, Problem> {
        let names = |record: Bytes| -> Result<BTreeSet<String>, Problem> {
            let reader = Reader::from_bytes(record)?;
            let scalars: Vec<_> = reader.scalars().keys().cloned().collect();
            Ok(reader
                .into_tensors()?
                .into_iter()
                .map(|it| it.name)
                .chain(scalars)
                .collect())
        };
        let record = Bytes::from_elems(part.record);
        let optim = self.clone().from_bytes(record.clone())?;
        match names(optim.into_bytes()?)? == names(record)? {
            true => Ok(optim),
            false => Err(OTHER_OPTIMIZER.into()),
        }
    }
}

impl Sealed for Averaged<FusedOptimizer> {
    const KIND: Kind = Kind::AveragedFusedOptimizer;

    fn to_part(&self, _: Inside) -> Result<Part, Problem> {
        of_averaged(self)
    }

    fn with_part(&self, part: Part, _: Inside) -> Result<Self, Problem> {
        with_averages(self, part)
    }
}

impl Sealed for Averaged<ModuleOptimizer> {
    const KIND: Kind = Kind::AveragedModuleOptimizer;

    fn to_part(&self, _: Inside) -> Result<Part, Problem> {
        of_averaged(self)
    }

    fn with_part(&self, part: Part, _: Inside) -> Result<Self, Problem> {
        with_averages(self, part)
    }
}

fn of_averaged(averaged: &Averaged<impl Sealed>) -> Result<Part, Problem> {
    let mut tensors = Vec::new();
    for (id, (shape, values)) in averaged.average.download()? {
        tensors.push(Tensor::new(
            id.val().to_string(),
            DType::F32,
            shape,
            Some(id.val()),
            Bytes::from_elems(values),
        ));
    }
    tensors.sort_by_key(|it| it.param_id);
    Ok(Part {
        tensors,
        ..averaged.optim.to_part(Inside)?
    })
}

fn with_averages<O: Sealed>(
    averaged: &Averaged<O>,
    mut part: Part,
) -> Result<Averaged<O>, Problem> {
    let mut saved = Saved::new();
    for tensor in std::mem::take(&mut part.tensors) {
        let (_, dtype, shape, id, bytes) = tensor.into_parts()?;
        let values = TensorData::from_bytes(bytes, shape.clone(), dtype).try_into_vec_as()?;
        saved.insert(
            ParamId::from(id.ok_or("an average has no parameter")?),
            (shape, values),
        );
    }
    Ok(Averaged {
        optim: averaged.optim.with_part(part, Inside)?,
        average: Average::new(averaged.average.rate, saved),
    })
}
