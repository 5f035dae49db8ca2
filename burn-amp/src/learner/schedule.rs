//! A [`Schedule`] as one of Burn's schedulers.

use std::sync::{Arc, Mutex};

use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::lr_scheduler::{LrScheduler, LrSchedulerRecord};
use burn_amp_core::lock;

use super::run::{Controls, Optimizers, Run};
use crate::scale::Schedule;

/// Where Burn keeps a schedule's first group, and where this one keeps them all.
const FIRST_GROUP: &str = "0";
const ALL_GROUPS: &str = "burn_amp_groups";

#[derive(Clone)]
pub struct OnAppliedSteps {
    start: ModuleLrScheduler,
    controls: Controls,
    run: Arc<Run>,
}

impl OnAppliedSteps {
    /// The steps that it precedes take `optimizers`, if there are any.
    pub fn scheduler(
        start: ModuleLrScheduler,
        optimizers: Optimizers,
        run: Arc<Run>,
    ) -> ModuleLrScheduler {
        let count = lock(&optimizers).len().max(1);
        let schedules = Arc::new(Mutex::new(vec![Schedule::new(start.clone()); count]));
        let controls = Controls {
            schedules,
            optimizers,
        };
        ModuleLrScheduler::new(Self {
            start,
            controls,
            run,
        })
    }
}

impl LrScheduler for OnAppliedSteps {
    /// The number is only for `Learner` to show.
    fn step(&mut self) -> f64 {
        *lock(&self.run.controls) = Some(self.controls.clone());
        lock(&self.controls.schedules)[0].likely_rate()
    }

    /// A schedule of one group has the same record with this wrapper as without.
    fn to_record(&self) -> LrSchedulerRecord {
        let settled = lock(&self.controls.schedules)[0].settled_scheduler();
        let settled = settled.unwrap_or_else(|error| panic!("cannot save the schedule: {error}"));
        let all = settled.to_record();
        all.record(FIRST_GROUP).with_record(ALL_GROUPS, all)
    }

    fn load_record(&mut self, record: LrSchedulerRecord) {
        let mut all = record.record(ALL_GROUPS);
        if all.is_empty() {
            all = all.with_record(FIRST_GROUP, record);
        }
        let schedule = Schedule::new(self.start.clone().load_record(all));
        lock(&self.controls.schedules).fill(schedule);
    }
}
