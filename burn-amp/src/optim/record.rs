//! Records in the layout of Burn's own optimizers, so that each kind loads the other's.
//!
//! Tensors and scalars are named after the parameter's id, and metadata maps each id to its path.
//! Burn ignores the scalars that are ours: the format version, and step counts that its optimizer does not keep.

use std::collections::{BTreeMap, HashMap};

use burn::module::ParamId;
use burn::optim::OptimizerRecord;
use burn::tensor::{Bytes, DType, Shape, TensorData};
use burn_amp_core::config::accept_version;
use burn_pack::{Reader, Scalar, Tensor, Writer};

use super::recipe::Recipe;
use super::state::{Saved, SavedState};
use crate::error::{Error, Result};
use crate::params::Source;

const VERSION: &str = "burn_amp.version";
const RANK: &str = "__rank";
/// Compact state rounds by the step count, so it saves one for every optimizer.
const STEPS: &str = "burn_amp.steps";

/// What a record holds. A tensor is read only when it is written somewhere.
#[derive(Default)]
pub struct Entries {
    pub tensors: Vec<Tensor>,
    pub scalars: BTreeMap<String, u64>,
    pub paths: BTreeMap<String, String>,
}

/// A tensor of f32 whose values come from `source`.
pub fn tensor_of(name: String, id: ParamId, shape: Shape, source: Source) -> Tensor {
    let len = shape.num_elements() * size_of::<f32>();
    Tensor::deferred(name, DType::F32, shape, Some(id.val()), len, move || {
        let values = source
            .read()
            .map_err(|error| burn_pack::Error::IoError(error.to_string()));
        values.map(Bytes::from_elems)
    })
}

/// The other way, for a tensor of any float type. `None` if it is not one, or is no parameter's.
pub fn source_of(tensor: Tensor) -> Option<(ParamId, Shape, Source)> {
    let size = tensor
        .shape
        .iter()
        .copied()
        .try_fold(tensor.dtype.size(), usize::checked_mul);
    let is_whole = tensor.dtype.is_float() && size == Some(tensor.byte_len());
    let (id, shape) = (tensor.param_id.filter(|_| is_whole)?, tensor.shape.clone());
    let source = Source::deferred(move || {
        let bytes = tensor.to_bytes().map_err(Error::record)?;
        let data = TensorData::from_bytes(bytes, tensor.shape.clone(), tensor.dtype);
        data.try_into_vec_as().map_err(Error::record)
    });
    Some((id.into(), shape, source))
}

impl Entries {
    pub fn of(recipe: &Recipe, state: SavedState) -> Self {
        let state: BTreeMap<_, _> = state.into_iter().map(|(id, it)| (id.val(), it)).collect();
        let mut entries = Self::default();
        entries.scalars.insert(VERSION.to_owned(), 1);
        for (id, saved) in state {
            let rank = saved.shape.num_dims() as u64;
            entries.scalars.insert(format!("{id}.{RANK}"), rank);
            let count = match recipe.time {
                Some(time) => Some(format!("{id}.{time}")),
                None => recipe.compact.then(|| format!("{STEPS}.{id}")),
            };
            entries
                .scalars
                .extend(count.map(|name| (name, saved.steps.into())));
            for (name, values) in recipe.moments.iter().zip(saved.planes) {
                let (name, shape) = (format!("{id}.{name}"), saved.shape.clone());
                entries
                    .tensors
                    .push(tensor_of(name, id.into(), shape, values));
            }
            entries.paths.insert(id.to_string(), saved.path);
        }
        entries
    }

    pub fn into_record(self) -> Result<OptimizerRecord> {
        let mut writer = Writer::new(self.tensors);
        for (name, value) in self.scalars {
            writer = writer.with_scalar(&name, Scalar::UInt(value));
        }
        for (id, path) in self.paths {
            writer = writer.with_metadata(&id, &path);
        }
        OptimizerRecord::from_bytes(writer.into_bytes().map_err(Error::record)?)
            .map_err(Error::record)
    }

    pub fn of_record(record: OptimizerRecord) -> Result<Self> {
        let bytes = record.into_bytes().map_err(Error::record)?;
        let reader = Reader::from_bytes(bytes).map_err(Error::record)?;
        let (scalars, paths) = (numbers(reader.scalars()), reader.metadata().clone());
        let tensors = reader.into_tensors().map_err(Error::record)?;
        Ok(Self {
            tensors,
            scalars,
            paths,
        })
    }

    pub fn into_state(self, recipe: &Recipe) -> Result<SavedState> {
        let number = |name: &str| self.scalars.get(name).copied();
        accept_version(number(VERSION).unwrap_or(1), 1).map_err(Error::record)?;

        let mut by_param: HashMap<u64, HashMap<String, (Shape, Source)>> = HashMap::new();
        for tensor in self.tensors {
            let name = tensor.name.clone();
            let foreign = || Error::record(format!("`{name}` is not optimizer state"));
            let (id, shape, source) = source_of(tensor).ok_or_else(foreign)?;
            by_param
                .entry(id.val())
                .or_default()
                .insert(name, (shape, source));
        }

        let of_param = |(id, mut tensors): (u64, HashMap<String, (Shape, Source)>)| {
            let path = self.paths.get(&id.to_string()).cloned().unwrap_or_default();
            let foreign = || {
                Error::record(format!(
                    "the state of `{path}` is from another kind of optimizer, or from one with other \
                     `momentum` or `amsgrad` settings"
                ))
            };
            let found = recipe
                .moments
                .iter()
                .map(|name| tensors.remove(&format!("{id}.{name}")));
            let (shapes, planes): (Vec<_>, _) = found.collect::<Option<_>>().ok_or_else(foreign)?;
            let shape = shapes.first().ok_or_else(foreign)?.clone();
            if !tensors.is_empty() || shapes.iter().any(|other| *other != shape) {
                return Err(foreign());
            }
            // An optimizer that saves no count needs to know only that the first step is behind it.
            let steps = match recipe.time {
                None => number(&format!("{STEPS}.{id}")).or(Some(1)),
                Some(time) => number(&format!("{id}.{time}")),
            };
            let steps = steps.and_then(|steps| i32::try_from(steps).ok());
            let steps = steps.ok_or_else(foreign)?.cast_unsigned();
            Ok((
                ParamId::from(id),
                Saved {
                    path,
                    shape,
                    steps,
                    planes,
                },
            ))
        };
        by_param.into_iter().map(of_param).collect()
    }
}

/// Those of a record's scalars that are whole and not negative.
pub fn numbers(scalars: &BTreeMap<String, Scalar>) -> BTreeMap<String, u64> {
    let number =
        |(name, value): (&String, &Scalar)| Some((name.clone(), u64::try_from(*value).ok()?));
    scalars.iter().filter_map(number).collect()
}
