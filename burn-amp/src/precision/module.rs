//! The wrapper as a Burn module.

use std::any::type_name;
use std::fmt;

use burn::module::{Devices, Module, ModuleMapper, ModuleVisitor};
use burn::tensor::Device;

use super::MixedPrecision;
use super::policy::Policy;
use crate::device::ordered;
use crate::diagnose::Warning;
use crate::params::survey::Survey;
use crate::params::walk::{self, Leaves, WRAPPER};

/// Visitors, mappers and records see the f32 masters, exactly as in the module that was wrapped.
/// After a mapper the working copy is made again. Two of Burn's own need more, and only their names tell them.
impl<M: Module> Module for MixedPrecision<M> {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        let masters = self.masters();
        // The gradients are the working copy's, and so Burn's loop would step with none.
        if type_name::<V>().contains("::GradientsParamsConverter<") && !self.leaves.is_empty() {
            let warnings = &self.scaler.stepper.scaler.warnings;
            warnings.raise(Warning::BypassedStep, Warning::BypassedStep.to_string());
        }
        visitor.enter_module("", WRAPPER);
        visitor.exit_module("", WRAPPER);
        masters.visit(visitor);
    }

    fn map<Mapper: ModuleMapper>(self, mapper: &mut Mapper) -> Self {
        self.through_masters(|mut masters| {
            // Loading a record must not reach the running statistics of clones.
            if type_name::<Mapper>().ends_with("::ModuleRecordMapper") {
                masters = walk::loadable(walk::with_own_states(&masters));
            }
            masters.map(mapper)
        })
    }

    fn materialize(self) -> Self {
        self.through_masters(M::materialize)
    }

    fn fork(self, device: &Device) -> Self {
        self.through_masters(|masters| ordered::fork(masters, device))
    }

    /// The same as `fork`: no gradient flows back to the wrapper that was moved.
    fn to_device(self, device: &Device) -> Self {
        self.fork(device)
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        self.working.collect_devices(devices)
    }

    fn num_params(&self) -> usize {
        self.working.num_params()
    }

    fn valid(&self) -> Self {
        Self {
            working: self.working.valid(),
            leaves: Leaves::default(),
            ..self.clone()
        }
    }

    fn train(self) -> Self {
        Self {
            working: self.working.train(),
            leaves: Leaves::default(),
            ..self
        }
    }
}

impl<M: Module> MixedPrecision<M> {
    fn through_masters(self, change: impl FnOnce(M) -> M) -> Self {
        let masters = self.masters();
        // The old working copy need not meet the new one in memory.
        drop((self.working, self.masters, self.leaves));
        let module = change(masters);
        let survey = Survey::of(&module, &self.policy.groups, &self.policy.kept);
        let mut policy = Policy::clone(&self.policy);
        if let Ok(to) = survey.device()
            && to != *self.scaler.device()
        {
            policy.refusal = policy.settle_on(&to, &survey).err();
        }
        // If the scaler cannot follow the module, the next step says that they are apart.
        let mut scaler = self.scaler;
        let follow = |to| scaler.stepper.scaler.moved_to(&to);
        if let Ok(moved) = survey.device().and_then(follow) {
            scaler.stepper.scaler = moved;
        }
        Self::narrow(module, survey, policy, scaler)
    }
}

pub trait Change<T>: FnOnce(T) -> T {}
impl<T, F: FnOnce(T) -> T> Change<T> for F {}

/// Makes a driver a Burn module, as its field `model` is. Its method `with` takes a change of that, and whether it is a mapper's.
macro_rules! forward_module {
    ($driver:ident) => {
        impl<M: Module> Module for $driver<M> {
            fn visit<V: burn::module::ModuleVisitor>(&self, visitor: &mut V) {
                self.model.visit(visitor);
            }

            fn map<Mapper: burn::module::ModuleMapper>(self, mapper: &mut Mapper) -> Self {
                self.with(|model| model.map(mapper), true)
            }

            fn materialize(self) -> Self {
                self.with(Module::materialize, true)
            }

            fn fork(self, device: &Device) -> Self {
                self.with(|model| model.fork(device), true)
            }

            fn to_device(self, device: &Device) -> Self {
                self.fork(device)
            }

            fn collect_devices(&self, devices: burn::module::Devices) -> burn::module::Devices {
                self.model.collect_devices(devices)
            }

            fn num_params(&self) -> usize {
                self.model.num_params()
            }

            fn valid(&self) -> Self {
                self.clone().with(|model| model.valid(), false)
            }

            fn train(self) -> Self {
                self.with(Module::train, false)
            }
        }
    };
}
pub(crate) use forward_module;

impl<M: fmt::Display> fmt::Display for MixedPrecision<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (precision, working) = (self.policy.precision, &self.working);
        write!(f, "MixedPrecision({precision}) {working}")
    }
}
