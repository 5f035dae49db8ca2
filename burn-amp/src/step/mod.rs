//! One optimizer step, which every driver takes.
//!
//! ```text
//! prepare ─► scan ─► decide ─► update ─► hand the new weights to the module
//! ```

mod average;
mod fused;
mod plan;
mod prepared;
#[cfg(feature = "kernels")]
mod replayed;
mod sharded;
mod stock;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use burn::module::{Module, ParamId};

pub use fused::Runner;
pub use plan::{Weights, learning_rates};
#[cfg(feature = "kernels")]
pub use replayed::Outline;
pub use sharded::{Scanned, ShardExchange, Shards};
#[cfg(feature = "train")]
pub use stock::ranked;

use crate::error::{Error, Result};
use crate::gradients::{Entry, ScaledGradients};
use crate::ops::Check;
use crate::optim::any::{OptimizerMut, Rule};
use crate::params::Parameter;
use crate::params::statistics::{self, Statistics};
use crate::scale::rule::outcome;
use crate::scale::{Coverage, Portion, Rate, Scaler};
use plan::StepPlan;
use prepared::{Prepared, Stepped, grad_limit, is_queued};

const SHARDED: &str = "this optimizer or model has only one rank's part of a sharded state. Step it through its `Distributed`, \
    or take the whole from `Distributed::gather`";

/// All that one step leaves to the next, beside the weights and the optimizer.
#[derive(Clone, Debug)]
pub struct Stepper {
    pub scaler: Scaler,
    pub statistics: Statistics,
    /// The plan of each optimizer's latest step.
    plans: BTreeMap<u64, Arc<StepPlan>>,
    /// The parameters whose values the program cannot make again by building the model anew: those that a step has had a gradient for,
    /// and all that a mapper has met since the first step. A checkpoint hands them on.
    pub changed: Arc<HashSet<ParamId>>,
    /// Set only during a captured step.
    pub runner: Option<Runner>,
}

impl Stepper {
    pub fn new(scaler: Scaler) -> Self {
        Self {
            scaler,
            statistics: Statistics::default(),
            plans: BTreeMap::new(),
            changed: Arc::default(),
            runner: None,
        }
    }

    /// The parameters of each optimizer's latest step.
    pub fn stepped_ids(&self) -> impl Iterator<Item = ParamId> {
        self.plans.values().flat_map(|it| it.order.keys().copied())
    }

    /// With `shards`, the weights and the gradients are this rank's pieces of them.
    pub fn step<M: Module>(
        &mut self,
        mut optim: OptimizerMut,
        rate: Rate,
        Weights { module, masters }: Weights<M>,
        mut grads: ScaledGradients,
        mut shards: Option<Shards>,
    ) -> Result<()> {
        let device = self.scaler.device.clone();
        self.statistics
            .repair(module, grads.take_statistics(), &device);
        let counted = optim.average.as_ref().map(|average| average.steps.clone());
        let followed = grads
            .params()
            .filter(|it| it.is_statistic && counted.is_some());
        let followed: Vec<_> = followed.cloned().collect();
        let whole = shards.as_mut().map(|it| std::mem::take(&mut it.statistics));

        let stepped = self.update(
            optim.reborrow(),
            rate,
            Weights { module, masters },
            grads,
            shards,
        );
        if let Err(Error::Execution { .. }) = stepped {
            self.recover(Weights { module, masters });
            return stepped;
        }
        self.statistics.keep(module);
        if let Some((average, counted)) =
            optim.average.zip(counted).filter(|_| !followed.is_empty())
        {
            let values = whole.unwrap_or_else(|| statistics::values(module, &device));
            let pair =
                |param: Arc<Parameter>| Some((param.clone(), values.get(&param.id)?.clone()));
            let statistics: Vec<_> = followed.into_iter().filter_map(pair).collect();
            if !statistics.is_empty() {
                // The weights have been updated. Without the memory for this, the statistics' average only misses one step.
                _ = average::follow_statistics(average, statistics, &counted, &device);
            }
        }
        stepped
    }

    /// After a failure on the device, puts back what the step's passes have changed or lost.
    pub fn recover<M: Module>(&mut self, Weights { module, masters }: Weights<M>) {
        self.statistics.undo(module, &self.scaler.device);
        masters.restore(module, &self.scaler.device);
    }

    fn update<M: Module>(
        &mut self,
        mut optim: OptimizerMut,
        mut rate: Rate,
        mut weights: Weights<M>,
        mut grads: ScaledGradients,
        shards: Option<Shards>,
    ) -> Result<()> {
        let (scaler, plans) = (&mut self.scaler, &mut self.plans);
        let (device, runner) = (scaler.device.clone(), self.runner.as_ref());
        scaler.poll()?;
        grads.check_fault()?;
        if grads.count.is_some_and(|count| count.samples == 0) {
            grads.entries.clear();
        }
        if shards.is_none() && (optim.is_sharded() || weights.masters.sharded.is_some()) {
            return Err(Error::Sharded(SHARDED.into()));
        }
        let mut foreign = grads.take_foreign();
        let own = coverage(&grads);
        let coverage = shards.as_ref().map_or(&own[..], |shards| shards.coverage);
        if !coverage.iter().any(|it| it.has_gradient) {
            scaler.note_gradients(coverage, grads.reached_any);
            return scaler.pass_over();
        }

        for it in coverage.iter().filter(|it| it.has_gradient) {
            if !self.changed.contains(&it.param.id) {
                Arc::make_mut(&mut self.changed).insert(it.param.id);
            }
        }

        let portion = grads.portion();
        let upcoming = rate.upcoming(scaler.latest_of(portion))?;
        let check = Check {
            settings: scaler.settings,
            grads: 0,
            counted: 0,
            foreign: 0,
            grad_limit: grad_limit(&optim.rule, &scaler.settings)?,
            same_pass: scaler.continues_pass(portion),
            position: upcoming.position,
        };
        let scale = || grads.scale_times(grads.excess(), &device).into_dispatch();
        let foreign_pieces = shards
            .as_ref()
            .map(|_| (std::mem::take(&mut foreign), scale()));
        // Most steps find the plan of the one before. A rank may have no piece of any parameter with a gradient, and so no plan.
        let earlier = plans.get(&portion.optimizer).cloned();
        let prepared = own.iter().any(|it| it.has_gradient).then(|| {
            let plan = StepPlan::reuse(earlier.clone(), &grads, &mut weights, &mut optim, scaler)?;
            Prepared::new(plan, upcoming, check, &mut grads, foreign, scaler)
        });
        let prepared = prepared.transpose();
        let ready = prepared.as_ref().ok().and_then(Option::as_ref);
        let plan = ready.map(|it| it.plan.clone());
        let has_run = ready.is_some_and(|it| !is_queued(&it.check, &it.inputs[0]));

        let OptimizerMut { rule, average } = optim.reborrow();
        let (module, masters) = (&mut *weights.module, &mut *weights.masters);
        let lent = Weights { module, masters };
        let stepped = match (rule, shards.zip(foreign_pieces)) {
            (Rule::Fused(optim), Some((shards, foreign))) => {
                let update = |prepared, decision| {
                    fused::update(optim, average, lent, prepared, (Some(decision), runner))
                };
                shards.update(prepared, foreign, check, scaler.records(portion), update)
            }
            (rule, _) => {
                let prepared = prepared?.expect("a parameter has a gradient");
                match rule {
                    Rule::Fused(optim) => {
                        fused::update(optim, average, lent, prepared, (None, runner))
                    }
                    Rule::Burn(optim) => stock::update(optim, average, lent, prepared),
                }
            }
        };
        let stepped = stepped?;

        if plan.is_none() && stepped.record.state()?.outcome == outcome::APPLIED {
            optim.average.iter_mut().for_each(|it| it.steps.add_one());
        }
        if let Some(plan) = plan {
            if let Some(earlier) = earlier.filter(|it| !Arc::ptr_eq(it, &plan)) {
                plan.set_apart_idle(&earlier, weights);
            }
            plans.insert(portion.optimizer, plan);
        }
        if has_run {
            stepped.record.words.get()?;
        }
        scaler.note_gradients(coverage, grads.reached_any);
        conclude(scaler, portion, stepped, rate)
    }
}

fn coverage(grads: &ScaledGradients) -> Vec<Coverage> {
    let of_entry = |entry: &Entry| Coverage {
        param: entry.param.clone(),
        has_gradient: entry.grad.is_some(),
    };
    grads.entries.iter().map(of_entry).collect()
}

fn conclude(scaler: &mut Scaler, portion: Portion, stepped: Stepped, rate: Rate) -> Result<()> {
    scaler.push(portion, stepped.record, stepped.scale);
    rate.used(scaler.latest_of(portion));
    scaler.poll()
}
