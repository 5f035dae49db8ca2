//! A [`Schedule`] as one of Burn's schedulers.

use std::sync::{Arc, Mutex};

use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::lr_scheduler::{LrScheduler, LrSchedulerRecord};
use burn_amp_core::lock;

use super::run::{Controls, Optimizer, Run};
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
    /// The steps that it precedes take `optimizer`, if there is one.
    pub fn scheduler(
        start: ModuleLrScheduler,
        optimizer: Option<Arc<Mutex<dyn Optimizer>>>,
        run: Arc<Run>,
    ) -> ModuleLrScheduler {
        let schedule = Arc::new(Mutex::new(Schedule::new(start.clone())));
        let controls = Controls {
            schedule,
            optimizer,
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
        lock(&self.controls.schedule).likely_rate()
    }

    /// A schedule of one group has the same record with this wrapper as without.
    fn to_record(&self) -> LrSchedulerRecord {
        let settled = lock(&self.controls.schedule).settled_scheduler();
        let all = settled
            .unwrap_or_else(|error| panic!("cannot save the schedule: {error}"))
            .to_record();
        all.record(FIRST_GROUP).with_record(ALL_GROUPS, all)
    }

    fn load_record(&mut self, record: LrSchedulerRecord) {
        let mut all = record.record(ALL_GROUPS);
        if all.is_empty() {
            all = all.with_record(FIRST_GROUP, record);
        }
        let schedule = Schedule::new(self.start.clone().load_record(all));
        self.controls.schedule = Arc::new(Mutex::new(schedule));
    }
}
