//! One optimizer step.
//!
//! ```text
//! collect gradients ─► scan ─► decide ─► update ─► hand the new weights to the module
//! ```

mod all_reduce;
mod backward;
mod gradients;
#[cfg(feature = "kernels")]
mod kernels;
pub mod ops;
mod plan;
mod portable;
mod ranges;
mod scaler;
mod stock;
#[cfg(feature = "serve")]
mod validate;

use std::sync::Arc;

use burn::backend::DispatchTensor;
use burn::module::Module;
use burn::optim::ModuleOptimizer;

#[cfg(feature = "train")]
pub use backward::Source;
pub use backward::{ScaledLoss, WithMasters};
pub use gradients::{ScaledGradients, UnscaledGradients};
pub use ranges::{GradientRange, RangeReport};
pub use scaler::LossScaler;

use crate::device::extension::{self, Route, Tensors};
use crate::device::queue::{is_held, release, succeeded};
use crate::device::readback::Readback;
use crate::device::tensor::device_of;
use crate::error::Result;
use crate::notice::warn_once;
use crate::optim::FusedOptimizer;
use crate::optim::average::{Average, Averaged};
use crate::optim::config::Clipping;
use crate::params::vacancy::Vacancy;
use crate::params::{Masters, Table};
use crate::scale::rule::{FINITE_BITS, SQUARABLE_BITS, State};
use crate::scale::{Rate, Step};
use crate::sealed::Inside;
use ops::{Check, Target, Update};
use plan::Plan;

/// An optimizer that a [`LossScaler`] can drive: any of Burn's, as a `ModuleOptimizer`, or a [`FusedOptimizer`], alone
/// or [`Averaged`]. It cannot be implemented outside this crate; implement Burn's `Optimizer` instead.
pub trait AmpOptimizer: Sealed {}

impl<O: Sealed> AmpOptimizer for O {}

pub trait Sealed {
    fn parts(&mut self, _: Inside) -> Parts<'_>;
}

pub type Parts<'a> = (Kind<'a>, Option<&'a mut Average>);

pub enum Kind<'a> {
    Stock(&'a mut ModuleOptimizer),
    Fused(&'a mut FusedOptimizer),
}

impl Sealed for ModuleOptimizer {
    fn parts(&mut self, _: Inside) -> Parts<'_> {
        (Kind::Stock(self), None)
    }
}

impl Sealed for FusedOptimizer {
    fn parts(&mut self, _: Inside) -> Parts<'_> {
        (Kind::Fused(self), None)
    }
}

impl Sealed for Averaged<ModuleOptimizer> {
    fn parts(&mut self, _: Inside) -> Parts<'_> {
        (Kind::Stock(&mut self.optim), Some(&mut self.average))
    }
}

impl Sealed for Averaged<FusedOptimizer> {
    fn parts(&mut self, _: Inside) -> Parts<'_> {
        (Kind::Fused(&mut self.optim), Some(&mut self.average))
    }
}

/// What the device makes of a step.
struct Stepped {
    record: Readback,
    /// See [`Step::decided`].
    decided: Option<State>,
    scale: DispatchTensor,
}

/// Steps `module`, whose parameters in `masters` are half-precision copies of those.
pub fn step<M: Module>(
    LossScaler {
        scaler,
        statistics,
        plans,
    }: &mut LossScaler,
    mut optim: Parts,
    mut rate: Rate,
    (module, masters): (&mut M, &mut Masters),
    mut grads: ScaledGradients,
) -> Result<()> {
    let device = scaler.device.clone();
    statistics.repair(module, grads.take_statistics(), &device);
    scaler.poll()?;
    grads.check_fault()?;
    let reached: Vec<_> = grads.entries.iter().map(|it| it.grad.is_some()).collect();
    if !reached.contains(&true) {
        scaler.note_gradients(grads.params().zip(reached), grads.reached_any);
        return scaler.pass_over();
    }

    // Where each gradient goes. Most steps find the plan of the one before.
    let (part, table) = (grads.part(), Table::of(module));
    let earlier = plans.get(&part.optimizer).cloned();
    let plan = match earlier
        .clone()
        .filter(|it| it.holds(&table, &grads, masters, &optim))
    {
        Some(plan) => plan,
        None => Arc::new(Plan::new(
            table,
            &grads,
            (&*module, &mut *masters),
            &mut optim,
            scaler,
        )?),
    };
    let upcoming = rate.upcoming(scaler.latest_of(part))?;
    let lrs = plan.learning_rates(&upcoming.rates, &scaler.warnings)?;

    // Scan, decide and update.
    let (inputs, scanned) = grads.take_inputs(&plan, scaler.records(part), &device)?;
    let clipped = (1..=SQUARABLE_BITS).contains(&scaler.settings.max_grad_norm.to_bits());
    let squares = match &optim.0 {
        Kind::Stock(optim) => !optim.has_gradient_clipping(),
        Kind::Fused(optim) => optim
            .recipe()
            .map(|it| it.squares && it.clipping == Clipping::NONE)?,
    };
    let check = Check {
        settings: scaler.settings,
        grads: scanned.len(),
        counted: plan.params.len(),
        grad_limit: if squares && !clipped {
            SQUARABLE_BITS
        } else {
            FINITE_BITS
        },
        same_pass: scaler.continues_pass(part),
        position: upcoming.position,
    };
    let is_queued = is_queued(&check, &inputs[0]);
    let stepped = match optim {
        (Kind::Fused(optim), average) => fused(
            (optim, average),
            (check, inputs),
            (&plan, lrs, upcoming.first),
            (module, masters),
        ),
        (Kind::Stock(optim), average) => stock::update(
            (optim, average),
            (check, inputs),
            (&plan, &upcoming),
            (module, masters),
        ),
    };
    let Stepped {
        record,
        decided,
        scale,
    } = stepped.inspect_err(|_| statistics.recover(module, &device))?;

    // Take note of it.
    if let Some(earlier) = earlier.filter(|it| !Arc::ptr_eq(it, &plan)) {
        plan.set_apart_idle(&earlier, module, masters);
    }
    plans.insert(part.optimizer, plan);
    if !is_queued {
        record.get()?;
    }
    scaler.note_gradients(grads.params().zip(reached), grads.reached_any);
    scaler.push(
        part,
        Step {
            words: record,
            params: scanned,
            decided,
        },
        scale,
    );
    rate.used(scaler.latest_of(part));
    scaler.poll()
}

/// One operation does it all, and the host does not learn what it has decided. It writes to the masters and the
/// moments only once it has every buffer that it needs, so after an error they are as they were.
fn fused<M: Module>(
    (optim, mut average): (&mut FusedOptimizer, Option<&mut Average>),
    (check, mut inputs): (Check, Tensors),
    (plan, lrs, first_position): (&Plan, Vec<f32>, u32),
    (module, masters): (&mut M, &mut Masters),
) -> Result<Stepped> {
    let (recipe, device) = (optim.recipe()?, device_of(&inputs[0]));
    let update = Update {
        check,
        method: recipe.method,
        moments: recipe.moments.len(),
        clipping: recipe.clipping,
        master_banks: masters.flat.banks(),
        targets: plan.targets.clone(),
        lrs,
        first_position,
        averaging: average.as_ref().map(|it| it.rate),
        #[cfg(feature = "kernels")]
        launches: plan.launches.clone(),
    };
    let (planes, state) = (update.moments, &mut optim.state);
    is_queued(&update, &inputs[0]);

    let (vacancy, weights) = Vacancy::take(module, &plan.order, &inputs[0]);
    // A weight without a master is its own only copy. The others share buffers, which cost nothing to keep if somebody
    // else holds a part, and would then leave no room to narrow the masters again.
    let can_fail = !crate::device::is_cpu(&device);
    let mut targeted = weights.iter().zip(&*plan.targets);
    let are_held = can_fail && targeted.any(|(weight, it)| it.master.is_some() && is_held(weight));
    let spare = |(weight, target): (&DispatchTensor, &Target)| {
        (are_held || can_fail && target.master.is_none()).then(|| weight.clone())
    };
    let spares: Vec<_> = weights.iter().zip(&*plan.targets).map(spare).collect();
    inputs.extend(weights);
    inputs.extend(masters.flat.check_out(&device));
    let mut moments = state.moments.check_out(&device).into_iter();
    for averages in average.iter_mut().flat_map(|it| it.flat.check_out(&device)) {
        inputs.extend(moments.by_ref().take(planes).chain([averages]));
    }
    inputs.extend(moments);
    inputs.extend(state.steps.clone());

    // The module gets its new weights while Burn's threads are at work on them.
    let result = match extension::run(update, inputs) {
        Ok(outputs) => {
            let mut outputs = outputs.into_iter();
            let [record, scale] = ops::next(&mut outputs);
            vacancy.refill(module, outputs.by_ref().take(plan.params.len()));
            succeeded(vec![record.clone()], &device).map(|()| (record, scale, outputs))
        }
        Err(error) => Err(error),
    };
    let (record, scale, mut outputs) = result.inspect_err(|_| {
        let weights = spares.iter().cloned().zip(&*plan.params);
        let weights = weights
            .filter_map(|(spare, it)| spare.or_else(|| masters.flat.narrowed(it.id, it.dtype)));
        vacancy.refill(module, weights);
    })?;
    masters.flat.commit(&mut outputs, 1);
    state.steps = outputs.next_back();
    let mut moments = Vec::new();
    if let Some(average) = average {
        let mut averages = std::iter::from_fn(|| {
            moments.extend(outputs.by_ref().take(planes));
            outputs.next()
        });
        average.flat.commit(&mut averages, 1);
    }
    state
        .moments
        .commit(&mut moments.into_iter().chain(outputs), planes);
    release(spares.into_iter().flatten().collect(), &device);
    Ok(Stepped {
        record: Readback::new(record),
        decided: None,
        scale,
    })
}

/// Whether `op` returns before it has run. Warns of a GPU where it does not.
fn is_queued(op: &impl extension::Op, first: &DispatchTensor) -> bool {
    let route = extension::route(op, first);
    if route == Route::Fallback {
        let device = device_of(first);
        if let Some(reason) = extension::why_no_kernels(&device) {
            warn_once(format!(
                "{device:?} steps without the fused kernels, which is much slower, since gradients and weights \
                 pass through the host: {reason}"
            ));
        }
    }
    matches!(route, Route::Kernels | Route::Server)
}
