//! One optimizer step.
//!
//! ```text
//! collect gradients ─► scan ─► decide ─► update ─► hand the new weights to the module
//! ```

mod all_reduce;
mod backward;
pub mod buckets;
pub mod decision;
mod fused;
mod gradients;
#[cfg(feature = "kernels")]
mod kernels;
pub mod ops;
mod plan;
pub mod portable;
mod ranges;
pub mod rank;
mod scaler;
pub mod sharded;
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

use crate::device::extension::{self, Route};
use crate::device::readback::Readback;
use crate::device::tensor::device_of;
use crate::error::{Error, Result};
use crate::notice::warn_once;
use crate::optim::average::{Average, Averaged};
use crate::optim::config::Clipping;
use crate::optim::{FusedOptimizer, SHARDED};
use crate::params::{Masters, Table};
use crate::scale::rule::{FINITE_BITS, SQUARABLE_BITS, Settings, State};
use crate::scale::{Rate, Step};
use crate::sealed::Inside;
use ops::Check;
use plan::Plan;
pub use plan::learning_rates;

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

impl Kind<'_> {
    pub fn reborrow(&mut self) -> Kind<'_> {
        match self {
            Self::Stock(optim) => Kind::Stock(optim),
            Self::Fused(optim) => Kind::Fused(optim),
        }
    }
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
    if matches!(&optim.0, Kind::Fused(it) if it.state.shard.is_some()) {
        return Err(Error::untrainable(SHARDED));
    }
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
    let lrs = learning_rates(&plan.params, &upcoming.rates, &scaler.warnings)?;

    // Scan, decide and update.
    let (inputs, scanned) = grads.take_inputs(&plan, scaler.records(part), &device)?;
    let check = Check {
        settings: scaler.settings,
        grads: scanned.len(),
        counted: plan.params.len(),
        grad_limit: grad_limit(&optim.0, &scaler.settings)?,
        same_pass: scaler.continues_pass(part),
        position: upcoming.position,
    };
    let is_queued = is_queued(&check, &inputs[0]);
    let stepped = match optim {
        (Kind::Fused(optim), average) => fused::update(
            (optim, average),
            (check, None, inputs),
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

/// The bits of the largest gradient that does not skip a step.
fn grad_limit(optim: &Kind, settings: &Settings) -> Result<u32> {
    let clipped = (1..=SQUARABLE_BITS).contains(&settings.max_grad_norm.to_bits());
    let squares = match optim {
        Kind::Stock(optim) => !optim.has_gradient_clipping(),
        Kind::Fused(optim) => optim
            .recipe()
            .map(|it| it.squares && it.clipping == Clipping::NONE)?,
    };
    Ok(if squares && !clipped {
        SQUARABLE_BITS
    } else {
        FINITE_BITS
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
