//! Drives Burn's own optimizers. They run on the host's say-so, which costs one read per step.

use std::sync::Arc;

use burn::backend::DispatchTensor;
use burn::module::{Module, Param};
use burn::optim::{GradientsParams, ModuleOptimizer};
use burn::tensor::Tensor;
use burn_amp_core::extension::{self, Tensors};

use super::plan::{StepPlan, Weights};
use super::prepared::{Prepared, Stepped, warn_if_no_kernels};
use crate::device::is_cpu;
use crate::device::queue::{release, succeeded};
use crate::device::readback::Readback;
use crate::device::tensor::{device_of, times};
use crate::error::Result;
use crate::ops::{Assign, next};
use crate::optim::average::Average;
use crate::params::taken::TakenWeights;
use crate::params::walk::{self, EachParam};
use crate::params::{Parameter, Values};
use crate::scale::Upcoming;
use crate::scale::rule::{self, outcome};

pub fn update<M: Module>(
    optim: &mut ModuleOptimizer,
    average: Option<&mut Average>,
    Weights { module, masters }: Weights<M>,
    prepared: Prepared,
) -> Result<Stepped> {
    let (plan, Upcoming { rates, first, .. }) = (&*prepared.plan, &prepared.upcoming);
    let (check, inputs, params) = (prepared.check, prepared.inputs, prepared.scanned);
    warn_if_no_kernels(&check, &inputs[0], plan);
    let mut checked = extension::run(check, inputs)?.into_iter();
    let [record, scale] = next(&mut checked);
    let (record, device) = (Readback::new(record), device_of(&scale));
    let words = record.get()?;
    let state = rule::load(words, words);
    if state.outcome != outcome::APPLIED {
        return Ok(Stepped::new(record, params, scale));
    }

    let ids = plan.params.iter().map(|param| param.id);
    let grads = checked.map(|grad| in_f32(times(grad, state.clip)));
    let grads = ranked(ids.zip(grads).collect(), module);
    let wide = masters.values(&*module, |id| plan.order.contains_key(&id))?;
    let before = walk::replace(module.clone(), &wide);
    let old = weights_of(&before, plan);
    let rates = &rates[rule::rate_index(state.position, *first, rates.len() as u32) as usize];
    let start = average.is_some().then(|| old.clone());
    // The optimizer takes a copy, so that its state outlives a failure. The CPU has none that a program survives.
    let mut copy = (!is_cpu(&device)).then(|| optim.clone());
    let stepped = copy
        .as_mut()
        .unwrap_or(optim)
        .step(rates.clone(), before, grads);
    let mut inputs = weights_of(&stepped, plan);
    drop(stepped);
    inputs.extend(old);

    let half = |param: &Arc<Parameter>| wide.contains_key(&param.id).then_some(param.dtype);
    let halves = plan.params.iter().map(half);
    let assign = Assign {
        record: words.iter().map(|it| it.to_le_bytes()).collect(),
        halves: halves.collect(),
    };
    drop(wide);
    let mut weights = extension::run(assign, inputs)?;
    let mut halves = weights.split_off(1 + plan.params.len()).into_iter();
    let record = weights.remove(0);
    let moved = match average.as_ref().zip(start) {
        Some((average, old)) => average.moved(&plan.params, [&old, &weights])?,
        None => Vec::new(),
    };
    succeeded(moved.iter().chain([&record]).cloned().collect(), &device)?;
    if let Some(average) = average {
        average.commit(&plan.params, moved)?;
    }
    if let Some(copy) = copy {
        *optim = copy;
    }

    let (taken, mut old) = TakenWeights::take(module, &plan.order, &scale);
    let pairs = plan.params.iter().zip(weights);
    let working = pairs.filter_map(|(param, weight)| {
        if !masters.contains(param.id) {
            return Some(weight);
        }
        old.extend(masters.set(param.id, weight));
        halves.next()
    });
    taken.refill(module, working);
    release(old, &device);
    // Reading this would be a second wait. The next step's record tells if a weight overflowed.
    let mut stepped = Stepped::new(Readback::new(record), params, scale);
    stepped.record.decided = Some(state);
    Ok(stepped)
}

/// Each from its first place, which is the only one that Burn updates.
fn weights_of(module: &impl Module, plan: &StepPlan) -> Tensors {
    let mut weights = vec![None; plan.params.len()];
    walk::visit(module, &mut |id, _: &str, value: DispatchTensor| {
        if let Some(at) = plan.order.get(&id) {
            weights[*at].get_or_insert(value);
        }
    });
    weights.into_iter().flatten().collect()
}

/// On an autocast device, all that the optimizer computes from the gradient is then in f32, Muon's
/// matrix products too. [`Assign`] ends the region.
fn in_f32(grad: DispatchTensor) -> DispatchTensor {
    #[cfg(feature = "serve")]
    if crate::device::autocast(&device_of(&grad)).is_some() {
        return crate::device::host::Crossing::Enter.of(grad);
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
