//! Makes a scheduler that was given to `Learner::new` follow the applied steps.
//!
//! `Learner` advances it at every step. So its rates queue up here, and each applied step takes the oldest.

use std::collections::VecDeque;
use std::sync::Arc;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use serde::{Deserialize, Serialize};

use crate::params::Table;

#[derive(Default)]
pub struct Backlog {
    /// One for each skipped step.
    rates: VecDeque<ModuleLearningRate>,
    /// It is filled in at the first step after a resume.
    loaded: Option<SavedBacklog>,
}

/// Burn shows only the rate of a schedule's first group, and a record has little room. So after a resume, the first new rates stand
/// in for those of several groups, and for those that were left out.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SavedBacklog {
    len: usize,
    /// The oldest first.
    pub rates: Vec<f64>,
}

impl Backlog {
    /// The rates for a step to which `Learner` has given the `newest`. `table` is that of the model.
    pub fn next(
        &mut self,
        newest: ModuleLearningRate,
        table: impl FnOnce() -> Arc<Table>,
    ) -> ModuleLearningRate {
        if let Some(SavedBacklog { len, mut rates }) = self.loaded.take() {
            let in_a_group =
                |(id, path): &(_, &str)| newest.lr_from_param(*id, Some(path)) != newest.base();
            if table().named().iter().any(in_a_group) {
                rates.clear();
            }
            self.rates = rates.into_iter().map(Into::into).collect();
            self.rates.resize(len.min(1 << 20), newest.clone());
        }
        self.rates.push_back(newest);
        self.rates[0].clone()
    }

    pub fn note_applied(&mut self) {
        self.rates.pop_front();
    }

    pub fn save(&self) -> SavedBacklog {
        let (len, rates) = (
            self.rates.len(),
            self.rates.iter().map(ModuleLearningRate::base).collect(),
        );
        self.loaded.clone().unwrap_or(SavedBacklog { len, rates })
    }

    pub fn load(&mut self, saved: SavedBacklog) {
        self.loaded = Some(saved);
    }
}
