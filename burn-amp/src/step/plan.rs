//! Which gradient goes to which weight, master and moments. The kernels check no bounds, and rely on this.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::{Module, ParamId};
use burn::tensor::{DType, Device};

use crate::device::queue::verify;
use crate::device::tensor::unshared;
use crate::diagnose::{Warning, WarningLog};
use crate::error::{Error, Result};
use crate::gradients::ScaledGradients;
use crate::ops::{LaunchCache, Target};
use crate::optim::any::{OptimizerMut, Rule};
use crate::params::{Masters, Parameter, Params, Table, Values, walk};
use crate::scale::Scaler;
use crate::settings::checked;

/// What a step updates. The parameters of `module` that are in `masters` are half-precision copies of those.
pub struct Weights<'a, M> {
    pub module: &'a mut M,
    pub masters: &'a mut Masters,
}

impl<M: Module> Weights<'_, M> {
    /// Under a fused optimizer, puts the masters, the moments and the averages of `params` into their stores. An error loses nothing.
    pub fn admit(
        &mut self,
        params: &Params,
        optim: &mut OptimizerMut,
        device: &Device,
    ) -> Result<()> {
        let (Rule::Fused(fused), average) = (&mut optim.rule, &mut optim.average) else {
            return Ok(());
        };
        let recipe = fused.recipe.as_ref().map_err(Error::clone)?;
        // In this order, the two copies of the masters never meet the moments in memory.
        self.masters
            .pack(self.module, params, recipe.compact, device)?;
        fused.state.admit(params, recipe, device)?;
        average
            .iter_mut()
            .try_for_each(|it| it.admit(&fused.state.moments, device))
    }

    /// The same for all that is trained, and for which `optim` has just loaded something.
    pub fn admit_loaded(
        &mut self,
        optim: &mut OptimizerMut,
        is_trained: impl Fn(&Parameter) -> bool,
    ) -> Result<()> {
        let mut params = Table::of(self.module).params.clone();
        params.retain(|it| is_trained(it) && it.elements() > 0 && optim.has_waiting(it.id));
        match params.first() {
            Some(first) if params.iter().all(|it| it.device == first.device) => {
                self.admit(&params, optim, &first.device)
            }
            _ => Ok(()),
        }
    }
}

/// A plan is kept between steps, and holds no tensors.
#[derive(Debug)]
pub struct StepPlan {
    pub table: Arc<Table>,
    /// The parameters that have a gradient.
    pub params: Arc<[Arc<Parameter>]>,
    /// Each one's place in that list.
    pub order: HashMap<ParamId, usize>,
    /// One for each, if the optimizer is fused.
    pub targets: Arc<[Target]>,
    revisions: Option<[u64; 3]>,
    pub launches: LaunchCache,
}

/// Of the stores that a fused optimizer's targets point into.
fn revisions(masters: &Masters, OptimizerMut { rule, average }: &OptimizerMut) -> Option<[u64; 3]> {
    let Rule::Fused(optim) = rule else {
        return None;
    };
    let masters = masters.store(optim.recipe.as_ref().is_ok_and(|it| it.compact));
    let of_average = average.as_ref().map_or(0, |it| it.flat.revision());
    let of_moments = optim.state.moments.revision();
    Some([masters.revision(), of_moments, of_average])
}

impl StepPlan {
    /// The `earlier` plan if that still holds, or a new one.
    pub fn reuse(
        earlier: Option<Arc<Self>>,
        grads: &ScaledGradients,
        weights: &mut Weights<impl Module>,
        optim: &mut OptimizerMut,
        scaler: &Scaler,
    ) -> Result<Arc<Self>> {
        let table = Table::of(weights.module);
        match earlier.filter(|it| it.holds(&table, grads, weights.masters, optim)) {
            Some(plan) => Ok(plan),
            None => Self::new(table, grads, weights, optim, scaler).map(Arc::new),
        }
    }

    fn holds(
        &self,
        table: &Arc<Table>,
        grads: &ScaledGradients,
        masters: &Masters,
        optim: &OptimizerMut,
    ) -> bool {
        let is_wide = |it: &Arc<Parameter>| it.dtype == DType::F32 || masters.contains(it.id);
        let reached = grads.reached().map(Arc::as_ptr);
        Arc::ptr_eq(table, &self.table)
            && (self.revisions.is_some() || self.params.iter().all(is_wide))
            && revisions(masters, optim) == self.revisions
            && reached.eq(self.params.iter().map(Arc::as_ptr))
    }

    /// For a fused optimizer, this also makes room for the masters, the moments and the averages.
    fn new(
        table: Arc<Table>,
        grads: &ScaledGradients,
        weights: &mut Weights<impl Module>,
        optim: &mut OptimizerMut,
        scaler: &Scaler,
    ) -> Result<Self> {
        table.bad_tie.clone().map_or(Ok(()), Err)?;
        let device = &scaler.device;
        let matched = |graded: &Arc<Parameter>| {
            let problem = match table.get(graded.id) {
                None => {
                    "has a gradient but is not in the module given to `step`. Pass the module that \
                         `backward` was given, or use `split_off`"
                        .to_owned()
                }
                Some(param) if param.dtype != DType::F32 && !weights.masters.contains(param.id) => {
                    format!(
                        "is {}, but updates need f32 weights. Wrap the module in `MixedPrecision`",
                        param.dtype.name()
                    )
                }
                Some(param) if param.device != *device => format!(
                    "is on {:?}, but the loss scaler is on {device:?}",
                    param.device
                ),
                Some(param) => return param.expect_shape(&graded.shape).map(|()| param.clone()),
            };
            Err(Error::parameter(graded.path(), problem))
        };
        let params: Arc<[_]> = grads.reached().map(matched).collect::<Result<_>>()?;

        let mut targets = Arc::default();
        if let Rule::Fused(optim) = &optim.rule
            && !optim.state.has_stepped
        {
            optim.state.check_owner(&table)?;
            for message in optim.recipe()?.unmatched_groups(&table) {
                scaler.warnings.raise(Warning::UnmatchedGroup, message);
            }
        }
        weights.admit(&params, optim, device)?;
        let masters = &*weights.masters;
        if let Rule::Fused(optim) = &mut optim.rule {
            optim.state.has_stepped = true;
            let (recipe, state) = (optim.recipe()?, &optim.state);
            let store = masters.store(recipe.compact);
            let target = |param: &Arc<Parameter>| Target {
                master: store.place_of(param.id).map(|place| (place, param.dtype)),
                moments: state.moments.place_of(param.id).unwrap_or_default(),
                weight_decay: recipe.weight_decay_of(param),
            };
            targets = params.iter().map(target).collect();
        }
        Ok(Self {
            order: params.iter().map(|param| param.id).zip(0..).collect(),
            revisions: revisions(masters, optim),
            launches: Default::default(),
            table,
            params,
            targets,
        })
    }

    /// The weights that one launch writes share a buffer. A parameter that has had a gradient under the `earlier`
    /// plan and has none now would keep all of that buffer alive, so it moves to memory of its own.
    pub fn set_apart_idle<M: Module>(&self, earlier: &Self, weights: Weights<M>) {
        let Weights { module, masters } = weights;
        let ids = earlier.params.iter().map(|param| param.id);
        let idle: HashSet<_> = ids.filter(|id| !self.order.contains_key(id)).collect();
        if idle.is_empty() {
            return;
        }
        let (mut apart, mut wide, device) = (Values::new(), Values::new(), &self.params[0].device);
        walk::visit(module, &mut |id, _: &str, value: DispatchTensor| {
            // It may have been moved to another device since.
            if idle.contains(&id)
                && value.dtype().is_float()
                && value.device() == *device.as_dispatch()
            {
                apart.insert(id, unshared(value));
                let master = masters.unpacked(id).ok().flatten();
                wide.extend(master.map(|master| (id, unshared(master))));
            }
        });
        // Without the memory for that, they stay.
        let copies = apart.values().chain(wide.values()).cloned();
        if verify(copies.collect(), device).is_ok() {
            *module = walk::replace(module.clone(), &apart);
            for (id, master) in wide {
                masters.set(id, master);
            }
        }
    }
}

/// Each parameter's rate under the first of `rates`, then under the second, and so on.
pub fn learning_rates(
    params: &[Arc<Parameter>],
    rates: &[ModuleLearningRate],
    warnings: &WarningLog,
) -> Result<Vec<f32>> {
    let of_param = |(rates, param): (&ModuleLearningRate, &Arc<Parameter>)| {
        let rate = |path: &String| rates.lr_from_param(param.id, Some(path)) as f32;
        let (first, lr) = (param.path(), rate(&param.paths[0]));
        let differs = |path: &&String| rate(path).to_bits() != lr.to_bits();
        if let Some(other) = param.paths[1..].iter().find(differs) {
            let message = format!(
                "`{first}` and `{other}` are tied, and their groups have different learning rates. That of `{first}` counts"
            );
            warnings.raise(Warning::UnmatchedGroup, message);
        }
        let is_valid = |lr: f32| lr.is_finite() && lr >= 0.0;
        checked("learning rate", lr, "finite and not negative", is_valid)
    };
    let pairs = |rates| std::iter::repeat(rates).zip(params);
    rates.iter().flat_map(pairs).map(of_param).collect()
}
