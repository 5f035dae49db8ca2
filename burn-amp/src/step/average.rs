//! Moves the averages of the running statistics. They are many and small, so they go as one vector.

use std::sync::Arc;

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Device};
use burn_amp_core::extension::{self, Tensors};

use crate::device::queue::verify;
use crate::error::Result;
use crate::ops::Pack;
use crate::optim::average::blend::Blend;
use crate::optim::average::{Average, Counter, Packed, key_of};
use crate::params::Parameter;
use crate::params::flat::Place;

/// For the step that `average` has counted since `before`, if that was applied. An error loses nothing.
pub fn follow_statistics(
    average: &mut Average,
    statistics: Vec<(Arc<Parameter>, DispatchTensor)>,
    before: &Counter,
    device: &Device,
) -> Result<()> {
    let (params, values): (Vec<_>, Tensors) = statistics.into_iter().unzip();
    let (mut parts, mut len) = (Vec::new(), 0);
    for (param, value) in params.iter().zip(&values) {
        let elements = value.shape().num_elements();
        parts.push((key_of(param), len..len + elements, value.shape()));
        len += elements.next_multiple_of(Place::ALIGN);
    }
    let pack = |tensors| -> Result<DispatchTensor> {
        let (offsets, dtype) = (parts.iter().map(|part| part.1.start).collect(), DType::F32);
        Ok(extension::run(
            Pack {
                len,
                dtype,
                offsets,
            },
            tensors,
        )?
        .remove(0))
    };
    let fits = |it: &&Packed| it.parts == parts && it.values.device() == *device.as_dispatch();
    let averages = match average.statistics.as_ref().filter(fits) {
        Some(packed) => packed.values.clone(),
        None => {
            let here = |(param, value): (&Arc<Parameter>, &DispatchTensor)| {
                let (shape, device) = (value.shape(), device.clone());
                Arc::new(Parameter {
                    shape,
                    device,
                    ..Parameter::clone(param)
                })
            };
            let mut known =
                average.values(&Vec::from_iter(params.iter().zip(&values).map(here)))?;
            let first = |(param, value): (&Arc<Parameter>, &DispatchTensor)| {
                known
                    .remove(&param.id)
                    .map_or_else(|| value.clone(), |it| it.into_values())
            };
            pack(params.iter().zip(&values).map(first).collect())?
        }
    };
    let values = pack(values)?;
    let [since, now] = [before, &average.steps].map(|count| count.on(device));
    let inputs = vec![averages, values.clone(), values, since, now];
    let values = extension::run(Blend { rate: average.rate }, inputs)?.remove(0);
    verify(vec![values.clone()], device)?;
    parts
        .iter()
        .for_each(|(key, ..)| _ = average.waiting.remove(key));
    average.statistics = Some(Packed { parts, values });
    Ok(())
}
