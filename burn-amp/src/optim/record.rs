//! Records in the layout of Burn's own optimizers, so that each kind loads the other's.
//!
//! Tensors and scalars are named after the parameter's id, and metadata maps each id to its path.
//! Burn ignores the scalars that are ours: the format version, and step counts that its optimizer does not keep.

use std::collections::{BTreeMap, HashMap};

use burn::module::ParamId;
use burn::optim::OptimizerRecord;
use burn::tensor::{Bytes, DType, TensorData};
use burn_amp_core::config::accept_version;
use burn_pack::{Reader, Scalar, Writer};

use super::recipe::Recipe;
use super::state::{HostState, Saved};
use crate::error::{Error, Result};

const VERSION: &str = "burn_amp.version";
const RANK: &str = "__rank";
/// Compact state rounds by the step count, so it saves one for every optimizer.
const STEPS: &str = "burn_amp.steps";

pub fn encode(recipe: &Recipe, params: HostState) -> Result<OptimizerRecord> {
    let params: BTreeMap<_, _> = params.into_iter().map(|(id, it)| (id.val(), it)).collect();
    let mut scalars = vec![(VERSION.to_owned(), 1)];
    let (mut tensors, mut paths) = (Vec::new(), Vec::new());
    for (id, saved) in params {
        scalars.push((format!("{id}.{RANK}"), saved.shape.num_dims() as u64));
        if let Some(time) = recipe.time {
            scalars.push((format!("{id}.{time}"), saved.steps.into()));
        } else if recipe.compact {
            scalars.push((format!("{STEPS}.{id}"), saved.steps.into()));
        }
        for (name, values) in recipe.moments.iter().zip(saved.planes) {
            let (name, bytes) = (format!("{id}.{name}"), Bytes::from_elems(values));
            let shape = saved.shape.clone();
            let tensor = burn_pack::Tensor::new(name, DType::F32, shape, Some(id), bytes);
            tensors.push(tensor);
        }
        paths.push((id.to_string(), saved.path));
    }

    let mut writer = Writer::new(tensors);
    for (name, value) in scalars {
        writer = writer.with_scalar(&name, Scalar::UInt(value));
    }
    for (id, path) in paths {
        writer = writer.with_metadata(&id, &path);
    }
    OptimizerRecord::from_bytes(writer.into_bytes().map_err(Error::record)?).map_err(Error::record)
}

pub fn decode(recipe: &Recipe, record: OptimizerRecord) -> Result<HostState> {
    let bytes = record.into_bytes().map_err(Error::record)?;
    let reader = Reader::from_bytes(bytes).map_err(Error::record)?;
    let (scalars, paths) = (reader.scalars().clone(), reader.metadata().clone());
    let number = |name: &str| scalars.get(name).and_then(|it| u64::try_from(*it).ok());
    accept_version(number(VERSION).unwrap_or(1), 1).map_err(Error::record)?;

    let mut by_param: HashMap<u64, HashMap<String, TensorData>> = HashMap::new();
    for tensor in reader.into_tensors().map_err(Error::record)? {
        let (name, dtype, shape, id, bytes) = tensor.into_parts().map_err(Error::record)?;
        let mut lens = shape.iter().copied();
        let size = lens.try_fold(dtype.size(), usize::checked_mul);
        let (Some(id), true) = (id, dtype.is_float() && size == Some(bytes.len())) else {
            return Err(Error::record(format!("`{name}` is not optimizer state")));
        };
        let data = TensorData::from_bytes(bytes, shape, dtype);
        by_param.entry(id).or_default().insert(name, data);
    }

    let decode_param = |(id, mut tensors): (u64, HashMap<String, TensorData>)| {
        let path = paths.get(&id.to_string()).cloned().unwrap_or_default();
        let foreign = || {
            Error::record(format!(
                "the state of `{path}` is from another kind of optimizer, or from one with other \
                 `momentum` or `amsgrad` settings"
            ))
        };
        let names = recipe.moments.iter();
        let found = names.map(|name| tensors.remove(&format!("{id}.{name}")));
        let found: Vec<_> = found.collect::<Option<_>>().ok_or_else(foreign)?;
        let shape = found.first().ok_or_else(foreign)?.shape().clone();
        if !tensors.is_empty() || found.iter().any(|data| *data.shape() != shape) {
            return Err(foreign());
        }
        // An optimizer that saves no count needs to know only that the first step is behind it.
        let steps = match recipe.time {
            None => number(&format!("{STEPS}.{id}")).or(Some(1)),
            Some(time) => number(&format!("{id}.{time}")),
        };
        let steps = steps.and_then(|steps| i32::try_from(steps).ok());
        let values = found.into_iter().map(TensorData::try_into_vec_as::<f32>);
        let saved = Saved {
            steps: steps.ok_or_else(foreign)?.cast_unsigned(),
            planes: values.collect::<Result<_, _>>().map_err(Error::record)?,
            path,
            shape,
        };
        Ok((ParamId::from(id), saved))
    };
    by_param.into_iter().map(decode_param).collect()
}
