//! Where a fused optimizer keeps its moments and step counts.
//!
//! Many parameters share one flat tensor per moment, so that a launch binds it once.

use std::collections::HashMap;

use burn::backend::ops::{FloatTensorOps, IntTensorOps};
use burn::backend::{Dispatch, DispatchTensor, TensorMetadata};
use burn::module::ParamId;
use burn::tensor::{DType, Device, Shape, Tensor};

use super::config::Recipe;
use crate::error::{Error, Result};
use crate::ops::ordered;
use crate::ops::tensor::{device_of, flatten, from_floats, from_words, read_floats, read_words};
use crate::ops::{Memory, Place};
use crate::scaler::Trained;

/// A bank of this size is 64 MiB, which every device can bind. A larger parameter has its own.
const BANK_ELEMENTS: usize = 1 << 24;

/// One parameter's state on the host.
#[derive(Clone, Debug)]
pub struct Saved {
    pub path: String,
    pub shape: Shape,
    pub steps: u32,
    pub moments: Vec<Vec<f32>>,
}

#[derive(Clone, Debug)]
pub struct Resident {
    pub place: Place,
    pub weight_decay: f32,
    path: String,
    shape: Shape,
}

#[derive(Clone, Debug, Default)]
pub struct State {
    pub residents: HashMap<ParamId, Resident>,
    /// Loaded from a record, and moved to the device at each parameter's next gradient.
    pub waiting: HashMap<ParamId, Saved>,
    pub memory: Option<Memory<DispatchTensor>>,
    banks: usize,
}

impl State {
    /// Makes sure that each of `params` has a place on `device`.
    pub fn admit(&mut self, params: &[Trained], recipe: &Recipe, device: &Device) -> Result<()> {
        let mut new = Vec::new();
        for param in params {
            let resident = self.residents.get(&param.id).map(|it| &it.shape);
            let known = resident.or_else(|| self.waiting.get(&param.id).map(|it| &it.shape));
            let shape = param.weight.shape();
            if let Some(known) = known.filter(|known| **known != shape) {
                let (shape, known) = (shape.as_slice(), known.as_slice());
                let problem =
                    format!("has shape {shape:?}, but optimizer state of shape {known:?}");
                return Err(Error::parameter(&param.paths[0], problem));
            }
            if resident.is_none() {
                new.push(param);
            }
        }
        self.move_to(device);

        let mut rest = new.as_slice();
        while !rest.is_empty() {
            let mut size = 0;
            let fitting = rest.iter().take_while(|param| {
                size += room(param);
                size <= BANK_ELEMENTS
            });
            let (bank, after) = rest.split_at(fitting.count().max(1));
            self.add_bank(bank, recipe, device);
            rest = after;
        }
        Ok(())
    }

    fn add_bank(&mut self, params: &[&Trained], recipe: &Recipe, device: &Device) {
        let size = params.iter().map(|param| room(param)).sum();
        let mut contents = vec![Vec::new(); recipe.method.moments];
        let mut counters = Vec::new();
        let mut offset = 0;
        for param in params {
            let saved = self.waiting.remove(&param.id);
            counters.push(saved.as_ref().map_or(0, |saved| saved.steps));
            for (content, values) in contents
                .iter_mut()
                .zip(saved.iter().flat_map(|it| &it.moments))
            {
                content.resize(size, 0.0);
                content[offset..][..values.len()].copy_from_slice(values);
            }
            let resident = Resident {
                place: Place {
                    counter: self.residents.len(),
                    bank: self.banks,
                    offset,
                },
                weight_decay: recipe.weight_decay(param.id, &param.paths),
                path: param.paths[0].clone(),
                shape: param.weight.shape(),
            };
            self.residents.insert(param.id, resident);
            offset += room(param);
        }
        self.banks += 1;

        let upload = |content: Vec<f32>| match content.is_empty() {
            true => Tensor::<1>::zeros([size], (device, DType::F32)).into_dispatch(),
            false => from_floats(content, device).into_dispatch(),
        };
        let mut memory = Memory {
            moments: contents.into_iter().map(upload).collect(),
            counters: from_words(&counters, device),
        };
        if let Some(earlier) = self.memory.take() {
            memory.moments.splice(..0, earlier.moments);
            memory.counters = Dispatch::int_cat(vec![earlier.counters, memory.counters], 0);
        }
        self.memory = Some(memory);
    }

    fn move_to(&mut self, device: &Device) {
        let elsewhere = |memory: &mut Memory<_>| device_of(&memory.counters) != *device;
        if let Some(memory) = self.memory.take_if(elsewhere) {
            let (from, to) = (device_of(&memory.counters), device.as_dispatch());
            let transfer = |Memory { moments, counters }: Memory<_>| Memory {
                moments: (moments.into_iter())
                    .map(|it| Dispatch::float_to_device(it, to))
                    .collect(),
                counters: Dispatch::int_to_device(counters, to),
            };
            self.memory = Some(ordered::moving(memory, [&from, device], transfer));
        }
    }

    /// The state of every parameter that has been updated. Waits for the device.
    pub fn download(&self, moments: usize) -> Result<HashMap<ParamId, Saved>> {
        let mut all = self.waiting.clone();
        let Some(memory) = &self.memory else {
            return Ok(all);
        };
        let counters = read_words(memory.counters.clone())?;
        let banks = memory.moments.iter().cloned().map(flatten).map(read_floats);
        let banks = banks.collect::<Result<Vec<_>, _>>()?;

        for (id, resident) in &self.residents {
            let Place {
                counter,
                bank,
                offset,
            } = resident.place;
            let part = |bank: &Vec<f32>| bank[offset..][..resident.shape.num_elements()].to_vec();
            let saved = Saved {
                path: resident.path.clone(),
                shape: resident.shape.clone(),
                steps: counters[counter],
                moments: banks[bank * moments..][..moments]
                    .iter()
                    .map(part)
                    .collect(),
            };
            if saved.steps > 0 {
                all.insert(*id, saved);
            }
        }
        Ok(all)
    }
}

fn room(param: &Trained) -> usize {
    let elements = param.weight.shape().num_elements();
    elements.next_multiple_of(Place::ALIGN)
}
