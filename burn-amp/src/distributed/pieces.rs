//! One rank's pieces of the parameters, as a module that the step can update.

use burn::backend::DispatchTensor;
use burn::module::{Devices, Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::{Device, Tensor};

use crate::params::Parameter;

/// Each has the id and the paths of its parameter, so that groups select it. It may be empty.
#[derive(Clone, Debug, Default)]
pub struct Pieces(Vec<(Vec<String>, Param<Tensor<1>>)>);

impl Pieces {
    pub fn push(&mut self, of: &Parameter, values: DispatchTensor) {
        let piece = Param::initialized(of.id, Tensor::from_dispatch(values));
        self.0.push((of.paths.clone(), piece));
    }

    pub fn get(&self, index: usize) -> DispatchTensor {
        self.0[index].1.val().into_dispatch()
    }
}

impl Module for Pieces {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        for (paths, piece) in &self.0 {
            for path in paths {
                visitor.enter_module(path, "Pieces");
                visitor.visit_float(piece);
                visitor.exit_module(path, "Pieces");
            }
        }
    }

    fn map<Mapper: ModuleMapper>(self, mapper: &mut Mapper) -> Self {
        let mapped = |(paths, piece)| (paths, mapper.map_float(piece));
        Self(self.0.into_iter().map(mapped).collect())
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        devices
    }

    fn fork(self, _: &Device) -> Self {
        unreachable!("a shard stays on its rank's device")
    }

    fn to_device(self, device: &Device) -> Self {
        self.fork(device)
    }

    fn materialize(self) -> Self {
        self
    }

    fn valid(&self) -> Self {
        self.clone()
    }

    fn train(self) -> Self {
        self
    }
}
