//! Drives the fused optimizers.

use std::sync::Arc;

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::module::Module;
use burn_amp_core::extension::{self, Fallible, Route, Tensors};

use super::plan::Weights;
use super::prepared::{Prepared, Stepped, warn_if_no_kernels};
use crate::device::queue::{release, succeeded, verify};
use crate::device::readback::Readback;
use crate::device::tensor::device_of;
use crate::error::Result;
use crate::ops::{self, Decision, Target, Update};
use crate::optim::FusedOptimizer;
use crate::optim::average::{Average, Counter};
use crate::params::taken::TakenWeights;

/// Runs the update in place of [`extension::run`], for a graph.
#[derive(Clone)]
pub struct Runner(pub Arc<dyn Fn(Update, Tensors) -> Fallible<Tensors> + Send + Sync>);

burn_amp_core::debug_as_name!(Runner);

/// One operation does it all, and the host does not learn what it has decided. It writes to the masters and the
/// moments only once it has every buffer that it needs, so after an error they are as they were.
pub fn update<M: Module>(
    optim: &mut FusedOptimizer,
    mut average: Option<&mut Average>,
    Weights { module, masters }: Weights<M>,
    prepared: Prepared,
    (decision, runner): (Option<Decision>, Option<&Runner>),
) -> Result<Stepped> {
    let (plan, mut inputs) = (prepared.plan, prepared.inputs);
    let (recipe, device) = (optim.recipe()?, device_of(&inputs[0]));
    let compact = recipe.compact;
    let mut update = Update {
        check: prepared.check,
        decision,
        compact,
        consumes_weights: false,
        method: recipe.method,
        moments: recipe.moments.len(),
        clipping: recipe.clipping,
        master_arenas: masters.store(compact).arenas(),
        targets: plan.targets.clone(),
        lrs: prepared.lrs,
        first_position: prepared.upcoming.first,
        averaging: average.as_ref().map(|it| it.rate),
        launches: plan.launches.clone(),
        #[cfg(feature = "kernels")]
        resident: None,
    };
    let state = &mut optim.state;
    let planes = state.moments.planes.len();
    warn_if_no_kernels(&update, &inputs[0], &plan);

    let mut stores = masters.store_mut(compact).check_out(&device);
    let mut moments = state.moments.check_out(&device).into_iter();
    for averages in average.iter_mut().flat_map(|it| it.flat.check_out(&device)) {
        stores.extend(moments.by_ref().take(planes).chain([averages]));
    }
    stores.extend(moments.chain(state.steps.clone()));
    if let Some(average) = &average {
        stores.extend(
            [average.steps.on(&device)]
                .into_iter()
                .chain(average.since.clone()),
        );
    }

    let (taken, weights) = TakenWeights::take(module, &plan.order, &inputs[0]);
    let can_fail = !crate::device::is_cpu(&device);
    let mut targeted = weights.iter().zip(&*plan.targets);
    let are_held =
        can_fail && targeted.any(|(weight, it)| it.master.is_some() && !weight.can_mut());
    // Fusion would skip an operation that has a lost input, and free the weights with it.
    update.consumes_weights = compact
        && !are_held
        && runner.is_none()
        && extension::route(&update, &inputs[0]) == Route::Kernels
        && succeeded(inputs.iter().chain(&stores).cloned().collect(), &device).is_ok();
    let consumes_weights = update.consumes_weights;
    // A weight without a whole master is its own only copy. The others share buffers, which cost nothing to keep if somebody
    // else holds a part, and would then leave no room to narrow the masters again.
    let spare = |(weight, target): (&DispatchTensor, &Target)| {
        let is_only_copy = compact || target.master.is_none();
        (are_held || can_fail && is_only_copy && !consumes_weights).then(|| weight.clone())
    };
    let spares: Vec<_> = weights.iter().zip(&*plan.targets).map(spare).collect();
    inputs.extend(weights.into_iter().chain(stores));

    // The module gets its new weights while Burn's threads are at work on them.
    let outputs = match runner {
        Some(runner) => (runner.0)(update, inputs),
        None => extension::run(update, inputs),
    };
    let result = outputs.and_then(|outputs| {
        let mut outputs = outputs.into_iter();
        let [record, scale] = ops::next(&mut outputs);
        taken.refill(module, outputs.by_ref().take(plan.params.len()));
        let confirm = if consumes_weights { verify } else { succeeded };
        confirm(vec![record.clone()], &device).map(|()| (record, scale, outputs))
    });
    if result.is_err() && !consumes_weights {
        let weights = spares.iter().cloned().zip(&*plan.params);
        let narrowed = |id, dtype| masters.narrowed(id, dtype);
        let old = weights.filter_map(|(spare, it)| spare.or_else(|| narrowed(it.id, it.dtype)));
        taken.refill(module, old);
    }
    let (record, scale, mut outputs) = result?;
    masters.store_mut(compact).commit(&mut outputs);
    if let Some(average) = &mut average {
        let [since, steps] = ops::next(&mut outputs.by_ref().rev());
        (average.since, average.steps) = (Some(since), Counter::OnDevice(steps));
    }
    state.steps = outputs.next_back();
    let mut moments = Vec::new();
    if let Some(average) = average {
        let mut averages = std::iter::from_fn(|| {
            moments.extend(outputs.by_ref().take(planes));
            outputs.next()
        });
        average.flat.commit(&mut averages);
    }
    let mut moments = moments.into_iter().chain(outputs);
    state.moments.commit(&mut moments);
    release(spares.into_iter().flatten().collect(), &device);
    Ok(Stepped::new(Readback::new(record), prepared.scanned, scale))
}
