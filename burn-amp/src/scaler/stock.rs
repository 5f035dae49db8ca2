//! Drives Burn's own optimizers. They run on the host's say-so, which costs one read per step.

use burn::backend::DispatchTensor;
use burn::module::{Module, Param};
use burn::optim::{GradientsParams, ModuleOptimizer};
use burn::tensor::Tensor;

use super::step::{Done, Job, Trained, Updater, Values};
use crate::error::Result;
use crate::ops::{self, Assign, AssignIn, Readback, tensor::times};
use crate::rule::{self, outcome};
use crate::walk::{self, EachParam};

impl Updater for ModuleOptimizer {
    fn squares(&self) -> bool {
        !self.has_gradient_clipping()
    }

    fn update<M: Module>(&mut self, job: Job<'_>, module: &M) -> Result<Done> {
        let checked = ops::run(job.check, job.evidence)?;
        let mut done = Done::new(checked.verdict);
        let words = done.record.get()?;
        let state = rule::load(words, words);
        if state.outcome != outcome::APPLIED {
            return Ok(done);
        }

        let grads = job.params.iter().zip(checked.unscaled);
        let grads = grads.map(|(param, grad)| (param.id, in_f32(times(grad, state.clip))));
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
        let assign = Assign {
            record: words.to_vec(),
            halves: job.params.iter().map(|param| param.half).collect(),
        };
        let proposed = |param: &Trained| {
            values
                .remove(&param.id)
                .unwrap_or_else(|| param.weight.clone())
        };
        let inputs = AssignIn {
            proposed: job.params.iter().map(proposed).collect(),
            weights: job
                .params
                .iter()
                .map(|param| param.weight.clone())
                .collect(),
            scale: done.scale.clone(),
        };
        let out = ops::run(assign, inputs)?;
        // Reading this would be a second wait. The next step's record tells if a weight overflowed.
        (done.record, done.decided) = (Readback::new(out.record), Some(state));
        let ids: Vec<_> = job.params.iter().map(|it| (it.id, it.half)).collect();
        Ok(done.with(&ids, out.weights, out.halves))
    }
}

/// On an autocast device, all that the optimizer computes from the gradient is then in f32, Muon's
/// matrix products too. [`Assign`] ends the region.
fn in_f32(grad: DispatchTensor) -> DispatchTensor {
    #[cfg(feature = "serve")]
    if crate::device::autocast(&ops::tensor::device_of(&grad)).is_some() {
        return ops::remote::Crossing::Enter.of(grad);
    }
    grad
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
