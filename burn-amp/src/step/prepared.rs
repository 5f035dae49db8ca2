//! What an update takes, and what it gives.

use std::sync::Arc;

use burn::backend::DispatchTensor;
use burn::tensor::Tensor;
use burn_amp_core::extension::{self, Op, Route, Tensors};

use super::plan::{StepPlan, learning_rates};
use crate::device::readback::Readback;
use crate::device::tensor::device_of;
use crate::error::{Error, Result};
use crate::gradients::ScaledGradients;
use crate::notice::LIBRARY;
use crate::ops::Check;
use crate::optim::any::Rule;
use crate::optim::recipe::Clipping;
use crate::params::Parameter;
use crate::scale::rule::{FINITE_BITS, SQUARABLE_BITS, Settings};
use crate::scale::{Scaler, StepRecord, Upcoming};

pub struct Prepared {
    pub plan: Arc<StepPlan>,
    pub upcoming: Upcoming,
    /// Each parameter's rate, for each of the `upcoming` positions.
    pub lrs: Vec<f32>,
    pub check: Check,
    /// The inputs of the check. The step's own gradients come first, then those that the user replaced, and then the foreign ones.
    pub inputs: Tensors,
    /// The parameter of each gradient but the foreign ones.
    pub scanned: Arc<[Arc<Parameter>]>,
}

pub struct Stepped {
    pub record: StepRecord,
    pub scale: DispatchTensor,
}

impl Stepped {
    pub fn new(words: Readback, params: Arc<[Arc<Parameter>]>, scale: DispatchTensor) -> Self {
        let record = StepRecord {
            words,
            params,
            decided: None,
        };
        Self { record, scale }
    }
}

impl Prepared {
    /// Takes the tensors out of `grads`.
    pub fn new(
        plan: Arc<StepPlan>,
        upcoming: Upcoming,
        mut check: Check,
        grads: &mut ScaledGradients,
        foreign: Tensors,
        scaler: &Scaler,
    ) -> Result<Self> {
        let lrs = learning_rates(&plan.params, &upcoming.rates, &scaler.warnings)?;
        let device = &scaler.device;
        if let Some(other) = grads.device().filter(|it| it != device) {
            let problem = format!("is on {other:?}, but the loss scaler is on {device:?}");
            return Err(Error::parameter(plan.params[0].path(), problem));
        }
        let losses = match &grads.losses[..] {
            [loss] => loss.value.clone(),
            all => Tensor::cat(all.iter().map(|it| it.value.clone()).collect(), 0),
        };
        // An update adds the weights, and a few more.
        let mut inputs = Vec::with_capacity(4 * Check::FIXED_INPUTS + 2 * plan.params.len());
        let scale = grads.scale_times(grads.excess(), device);
        inputs.extend([scale, losses].map(Tensor::into_dispatch));
        inputs.extend(scaler.records(grads.portion()));
        inputs.extend(grads.entries.iter_mut().filter_map(|it| it.grad.take()));
        let mut replaced = Vec::new();
        for entry in &mut grads.entries {
            replaced.extend(entry.replaced.iter().map(|_| entry.param.clone()));
            inputs.append(&mut entry.replaced);
        }
        let scanned = match replaced.is_empty() {
            true => plan.params.clone(),
            false => plan.params.iter().cloned().chain(replaced).collect(),
        };
        (check.counted, check.foreign) = (plan.params.len(), foreign.len());
        check.grads = scanned.len() + foreign.len();
        inputs.extend(foreign);
        Ok(Self {
            plan,
            upcoming,
            lrs,
            check,
            inputs,
            scanned,
        })
    }
}

/// The bits of the largest gradient that does not skip a step.
pub fn grad_limit(rule: &Rule, settings: &Settings) -> Result<u32> {
    let clipped = (1..=SQUARABLE_BITS).contains(&settings.max_grad_norm.to_bits());
    let squares = match rule {
        Rule::Burn(optim) => !optim.has_gradient_clipping(),
        Rule::Fused(optim) => {
            let recipe = optim.recipe()?;
            recipe.squares && recipe.clipping == Clipping::NONE
        }
    };
    Ok([FINITE_BITS, SQUARABLE_BITS][usize::from(squares && !clipped)])
}

/// Whether `op` returns before it has run.
pub fn is_queued(op: &impl Op, first: &DispatchTensor) -> bool {
    matches!(extension::route(op, first), Route::Kernels | Route::Server)
}

pub fn warn_if_no_kernels(op: &impl Op, first: &DispatchTensor, plan: &StepPlan) {
    let device = device_of(first);
    if extension::route(op, first) == Route::Fallback
        && let Some(reason) = extension::why_no_kernels(&device, LIBRARY)
    {
        plan.table.warnings.once(format!(
            "{device:?} steps without the fused kernels, which is much slower, since gradients and weights \
             pass through the host: {reason}"
        ));
    }
}
