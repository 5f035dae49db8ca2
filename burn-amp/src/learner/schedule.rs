//! A schedule that stands still while steps are skipped.

use std::sync::{Arc, Mutex};

use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::lr_scheduler::{LrScheduler, LrSchedulerRecord};

use super::{Shared, Supervised, lock};

/// Where Burn keeps a schedule's first group, and where this one keeps them all.
const FIRST_GROUP: &str = "0";
const ALL_GROUPS: &str = "burn_amp_groups";

impl<M> Supervised<M> {
    /// Makes `schedule` advance only on this model's applied steps. Give it all its groups first, and pass
    /// the result to `Learner::new` as it is.
    pub fn on_applied_steps(&self, schedule: impl Into<ModuleLrScheduler>) -> ModuleLrScheduler {
        ModuleLrScheduler::new(OnAppliedSteps {
            settled: schedule.into(),
            offered: None,
            shared: self.shared.clone(),
        })
    }
}

#[derive(Clone)]
struct OnAppliedSteps {
    settled: ModuleLrScheduler,
    /// The schedule after the rates that it gave last, and the count of applied steps at that time.
    offered: Option<(ModuleLrScheduler, u64)>,
    shared: Arc<Mutex<Shared>>,
}

impl OnAppliedSteps {
    fn current(&self) -> &ModuleLrScheduler {
        match &self.offered {
            Some((advanced, applied)) if *applied < lock(&self.shared).applied => advanced,
            _ => &self.settled,
        }
    }
}

impl LrScheduler for OnAppliedSteps {
    /// Only one number can pass through `Learner` from here, so the groups' rates go to the model directly.
    fn step(&mut self) -> f64 {
        self.settled = self.current().clone();
        let (mut advanced, mut shared) = (self.settled.clone(), lock(&self.shared));
        let base = shared.rates.insert(advanced.step()).base();
        self.offered = Some((advanced, shared.applied));
        base
    }

    /// A schedule of one group has the same record with this wrapper as without.
    fn to_record(&self) -> LrSchedulerRecord {
        let all = self.current().to_record();
        all.record(FIRST_GROUP).with_record(ALL_GROUPS, all)
    }

    fn load_record(&mut self, record: LrSchedulerRecord) {
        let all = record.record(ALL_GROUPS);
        let all = if all.is_empty() {
            all.with_record(FIRST_GROUP, record)
        } else {
            all
        };
        (self.settled, self.offered) = (self.settled.clone().load_record(all), None);
    }
}
