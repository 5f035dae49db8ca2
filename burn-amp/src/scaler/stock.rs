//! Drives Burn's own optimizers. They run on the host's say-so, which costs one read per step.

use burn::backend::DispatchTensor;
use burn::module::{Module, Param};
use burn::optim::{GradientsParams, ModuleOptimizer};
use burn::tensor::Tensor;

use super::step::{Done, Job, Updater, Values};
use crate::error::Result;
use crate::ops::{self, tensor::cast, tensor::times};
use crate::rule::{self, outcome};
use crate::walk::{self, EachParam};

impl Updater for ModuleOptimizer {
    fn update<M: Module>(&mut self, job: Job<'_>, module: &M) -> Result<Done> {
        let checked = ops::run(job.check, job.evidence)?;
        let mut done = Done::new(checked.verdict);
        let words = done.record.get()?;
        let state = rule::load(words, words);
        if state.outcome != outcome::APPLIED {
            return Ok(done);
        }

        let grads = job.params.iter().zip(checked.unscaled);
        let grads = grads.map(|(param, grad)| (param.id, times(grad, state.clip)));
        let grads = ranked(grads.collect(), module);

        let narrowed = job.params.iter().filter(|param| param.half.is_some());
        let masters = narrowed.map(|param| (param.id, param.weight.clone()));
        let masters = walk::replace(module.clone(), &masters.collect());
        let stepped = self.step(job.rates.clone(), masters, grads);

        // Burn updates only the first place of a tied parameter.
        let mut values = Values::new();
        walk::visit(&stepped, &mut |id, _: &str, value: DispatchTensor| {
            values.entry(id).or_insert(value);
        });
        for param in job.params {
            let Some(weight) = values.remove(&param.id) else {
                continue;
            };
            if let Some(half) = param.half {
                done.halves.insert(param.id, cast(weight.clone(), half));
            }
            done.weights.insert(param.id, weight);
        }
        Ok(done)
    }
}

/// Gives each gradient its parameter's rank back.
pub fn ranked(grads: Values, module: &impl Module) -> GradientsParams {
    let mut ranked = Ranked(grads, GradientsParams::new());
    walk::visit(module, &mut ranked);
    ranked.1
}

struct Ranked(Values, GradientsParams);

impl EachParam for Ranked {
    fn param<const D: usize>(&mut self, _: &str, param: &Param<Tensor<D>>) {
        if let Some(grad) = self.0.remove(&param.id) {
            self.1.register(param.id, Tensor::<D>::from_dispatch(grad));
        }
    }
}
