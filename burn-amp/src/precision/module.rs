//! The wrapper as a Burn module.

use std::any::type_name;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use burn::module::{Devices, Module, ModuleMapper, ModuleVisitor};
use burn::tensor::Device;

use super::policy::Policy;
use super::{CALM_STEPS, MixedPrecision};
use crate::device::ordered;
use crate::diagnose::Warning;
use crate::error::Error;
use crate::params::survey::Survey;
use crate::params::walk::{self, Leaves, WRAPPER};

/// Parts of the names of Burn's mappers that change no value.
const FLAG_SETTERS: [&str; 3] = [
    "::Module::freeze",
    "::Module::unfreeze",
    "::Module::set_require_grad",
];

const UNTIED: &str = "was tied to another parameter, and a mapper has given the two different values. Each has kept its own, which \
    `finish` and records give. To train them apart, wrap `masters()` anew. To keep them tied, give both places the same values";

/// Visitors, mappers and records see the f32 masters, exactly as in the module that was wrapped.
/// After a mapper the working copy is made again. Some of Burn's own need more, and only their names tell them.
impl<M: Module> Module for MixedPrecision<M> {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        let masters = self.masters();
        // The gradients are the working copy's, and so Burn's loop would step with none.
        if type_name::<V>().contains("::GradientsParamsConverter<") && !self.leaves.is_empty() {
            let warnings = &self.scaler.stepper.scaler.warnings;
            warnings.raise(Warning::BypassedStep, Warning::BypassedStep.to_string());
            self.is_bypassed.store(true, Ordering::Relaxed);
        }
        visitor.enter_module("", WRAPPER);
        visitor.exit_module("", WRAPPER);
        masters.visit(visitor);
    }

    fn map<Mapper: ModuleMapper>(mut self, mapper: &mut Mapper) -> Self {
        let is_load = type_name::<Mapper>().ends_with("::ModuleRecordMapper");
        let earlier = self.failed_mapper.take().filter(|_| !is_load);
        let mapped = self.through_masters(|mut masters| {
            // Loading a record must not reach the running statistics of clones.
            if is_load {
                masters = walk::loadable(walk::with_own_states(&masters));
            }
            masters.map(mapper)
        });
        let sets_flags = FLAG_SETTERS
            .iter()
            .any(|name| type_name::<Mapper>().contains(name));
        let mut mapped = match (sets_flags, &mapped.failed_mapper) {
            (true, Some(_)) => mapped.with_flags(mapper),
            (false, None) => mapped.with_all_changed(),
            _ => mapped,
        };
        mapped.failed_mapper = mapped.failed_mapper.or(earlier);
        mapped
    }

    fn materialize(self) -> Self {
        self.through_masters(M::materialize).with_all_changed()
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
    /// Before the first step, a mapper is part of building the model, which a program that resumes does again.
    fn with_all_changed(mut self) -> Self {
        let changed = &mut self.scaler.stepper.changed;
        if !changed.is_empty() {
            Arc::make_mut(changed).extend(walk::values(&self.working).keys());
        }
        self
    }

    /// Runs one of [`FLAG_SETTERS`] on the working copy, which takes no memory.
    fn with_flags(self, mapper: &mut impl ModuleMapper) -> Self {
        let working = self.working.map(mapper);
        Self {
            // The places of a tied parameter get one leaf again.
            working: walk::replace(working.clone(), &walk::values(&working)),
            leaves: Leaves::default(),
            failed_mapper: None,
            ..self
        }
    }

    /// If the device has no memory for the change, the model stays as it is, and its next step says so.
    fn through_masters(mut self, change: impl FnOnce(M) -> M) -> Self {
        let masters = match self.try_masters() {
            Ok(masters) => masters,
            Err(error) => {
                self.failed_mapper = Some(unmapped(error));
                return self;
            }
        };
        // The old working copy need not meet the new one in memory.
        drop((self.working, self.masters, self.leaves));
        let (mut module, mut policy) = (change(masters.clone()), Policy::clone(&self.policy));
        if self.steps_since_mapper > 0 {
            policy.is_mapped_often = self.steps_since_mapper < CALM_STEPS;
        }
        let mut survey = Survey::of(&module, &policy.groups, &policy.kept);
        let (parted, failed_mapper) = match survey.verify().and_then(|()| survey.parted_ties()) {
            Ok(parted) => (parted, None),
            Err(error) => (Vec::new(), Some(unmapped(error))),
        };
        if failed_mapper.is_some() || !parted.is_empty() {
            module = if parted.is_empty() {
                masters
            } else {
                walk::untie(module, &parted)
            };
            survey = Survey::of(&module, &policy.groups, &policy.kept);
        } else {
            drop(masters);
        }
        policy.untied = policy
            .untied
            .or(parted.first().map(|path| Error::parameter(path, UNTIED)));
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
        Self {
            failed_mapper: failed_mapper.or(self.failed_mapper),
            is_bypassed: self.is_bypassed,
            ..Self::narrow(module, survey, policy, scaler)
        }
    }
}

fn unmapped(cause: Error) -> Error {
    let cause = match cause {
        Error::Execution { message } => message,
        other => other.to_string(),
    };
    let message = format!(
        "a mapper, a load or a move has had no effect. Free some memory and repeat it: {cause}"
    );
    Error::Execution { message }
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
