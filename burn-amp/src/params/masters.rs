//! The f32 value of each parameter that is narrower in the working copy.

use std::sync::Arc;

use burn::backend::DispatchTensor;
use burn::module::ParamId;
use burn::tensor::Device;

use super::flat::Flat;
use super::{Parameter, Values};
use crate::device::extension::Fallible;

/// A master is a tensor of its own until a fused optimizer first updates it. So wrapping copies nothing, and
/// neither a frozen weight nor one that Burn's optimizers step is ever packed.
#[derive(Clone, Debug, Default)]
pub struct Masters {
    /// These count, even if the parameter also has a place in `flat`.
    loose: Values,
    pub flat: Flat,
}

impl Masters {
    pub fn new(loose: Values) -> Self {
        Self {
            loose,
            flat: Flat::default(),
        }
    }

    pub fn contains(&self, id: ParamId) -> bool {
        self.loose.contains_key(&id) || self.flat.get(id).is_some()
    }

    /// No later step changes them.
    pub fn values(&self, wanted: impl Fn(ParamId) -> bool) -> Values {
        let mut values = self
            .flat
            .views(|id| wanted(id) && !self.loose.contains_key(&id));
        values.extend(
            self.loose
                .iter()
                .filter(|(id, _)| wanted(**id))
                .map(|(id, it)| (*id, it.clone())),
        );
        values
    }

    pub fn loose(&self, id: ParamId) -> Option<DispatchTensor> {
        self.loose.get(&id).cloned()
    }

    /// Returns the tensor that it replaces, if that was loose.
    pub fn set(&mut self, id: ParamId, value: DispatchTensor) -> Option<DispatchTensor> {
        if self.flat.get(id).is_some() {
            self.flat.revise();
        }
        self.loose.insert(id, value)
    }

    /// Moves those of `params` that are loose into the flat store.
    pub fn pack(&mut self, params: &[Arc<Parameter>], device: &Device) -> Fallible<()> {
        let loose = |param: &Arc<Parameter>| Some((param.clone(), vec![self.loose(param.id)?]));
        let loose: Vec<_> = params.iter().filter_map(loose).collect();
        if loose.is_empty() {
            return Ok(());
        }
        self.flat.fill(loose, 1, device)?;
        let packed = params
            .iter()
            .filter_map(|param| self.loose.remove(&param.id));
        crate::device::queue::release(packed.collect(), device);
        Ok(())
    }
}
