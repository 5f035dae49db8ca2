//! Frozen weights that a checkpoint leaves out. It holds a mark of each, which the weight of the model that loads it must have.

use std::collections::{BTreeMap, HashSet};

use burn::module::{Module, Param, ParamId};
use burn::tensor::Tensor;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::params::walk::{self, EachParam};
use crate::params::{Masters, survey::Survey};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    pub shape: Vec<usize>,
    /// Of its values in f32, or of its bytes if it is quantized.
    pub checksum: u32,
}

/// By the weights' paths.
pub type Marks = BTreeMap<String, Mark>;

impl Mark {
    /// Waits for the device, unless the checksum is known.
    pub fn of<const D: usize>(param: &Param<Tensor<D>>, masters: &Masters) -> Result<Self> {
        let value = param.base().without_autodiff();
        let checksum = match value.dtype().is_float() {
            true => masters.checksum(param.id, value.into_dispatch())?,
            false => crc32fast::hash(value.try_into_data()?.as_bytes()),
        };
        let shape = param.dims().into();
        Ok(Self { shape, checksum })
    }
}

/// Those of the float parameters of `module` that are frozen, and that are not among the `changed` ones.
pub fn marks(module: &impl Module, masters: &Masters, changed: &HashSet<ParamId>) -> Result<Marks> {
    struct Marker<'a> {
        masters: &'a Masters,
        kept: HashSet<ParamId>,
        marks: Vec<Result<(String, Mark)>>,
    }

    impl EachParam for Marker<'_> {
        fn param<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>) {
            // After `valid`, every weight would look frozen.
            if !self.kept.contains(&param.id) && !param.clone().train().is_require_grad() {
                self.marks
                    .push(Mark::of(param, self.masters).map(|it| (path.to_owned(), it)));
            }
        }
    }

    let found = Survey::of(module, &[], &HashSet::new()).found;
    let states = found
        .iter()
        .filter(|it| it.is_running_state)
        .map(|it| it.id);
    let (kept, marks) = (states.chain(changed.iter().copied()).collect(), Vec::new());
    let mut marker = Marker {
        masters,
        kept,
        marks,
    };
    walk::visit(module, &mut marker);
    marker.marks.into_iter().collect()
}
