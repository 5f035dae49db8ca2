//! Hears from burn-amp what only that crate knows. Neither depends on the other.
//!
//! Its mapper `NormSignal` is offered a flag with the id 0. The id that comes back is the message: its
//! kind in the lowest 2 bits, then a count of replicas in 14, then a step's number. Its mapper `OwnNormCounts` parts
//! a copy's counts from those of its clones.

use std::any::type_name;

use burn::module::{
    Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor,
    Param, ParamId,
};
use burn::tensor::Device;

use crate::history::History;
use crate::sync::team;

impl Module for History {
    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        if type_name::<M>().ends_with("::OwnNormCounts") {
            return Self::default();
        }
        if type_name::<M>().ends_with("::NormSignal") {
            let mut flag = Param::from_bool(false);
            flag.id = ParamId::from(0);
            let message = mapper.map_flag(flag).id.val();
            match message & 3 {
                0 => self.drop_lost_counts(),
                1 => team::join(message >> 16, (message >> 2 & 0x3fff) as usize),
                kind => team::quit(kind == 3),
            }
        }
        self
    }

    fn visit<V: ModuleVisitor>(&self, _: &mut V) {}

    fn collect_devices(&self, devices: Devices) -> Devices {
        devices
    }

    fn fork(self, _: &Device) -> Self {
        self
    }

    fn to_device(self, _: &Device) -> Self {
        self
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

impl ModuleDisplayDefault for History {
    fn content(&self, content: Content) -> Option<Content> {
        Some(content)
    }
}

impl ModuleDisplay for History {}
