//! What all copies of a model have in common while `Learner` trains it.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};

use burn::module::ParamGroup;
use burn::train::Interrupter;
use burn_amp_core::lock;

use super::backlog::Backlog;
use crate::checkpoint::{CheckpointPart, Named, Problem, settle};
use crate::error::{Error, Result};
use crate::gradients::ScaledGradients;
use crate::notice::warn;
use crate::optim::any::AmpOptimizer;
use crate::scale::{Schedule, StepReport};
use crate::settings::changes;

/// `Learner` updates metrics on another thread, a few batches behind, so this many reports are kept.
const KEPT_REPORTS: usize = 16;

/// An optimizer of any type, in place of the one that `Learner` holds.
pub trait Optimizer: AmpOptimizer + Send {
    fn save(&self) -> Result<Named, Problem>;
    fn load(&mut self, saved: Named) -> Result<(), Problem>;
}

impl<O: AmpOptimizer + CheckpointPart + Send> Optimizer for O {
    fn save(&self) -> Result<Named, Problem> {
        let (name, kind, mut part) = (String::new(), self.kind(), self.to_part()?);
        part.details.settings = self.settings();
        Ok(Named { name, kind, part })
    }

    fn load(&mut self, saved: Named) -> Result<(), Problem> {
        if saved.kind != self.kind() {
            return Err("it is from another kind of optimizer, or differs in its average".into());
        }
        let changed = changes(&saved.part.details.settings, &self.settings()).join(", ");
        *self = self.with_part(saved.part)?;
        if !changed.is_empty() {
            warn(&format!(
                "the optimizer's checkpoint is from a run with other settings: {changed}. The run goes on with the new ones"
            ));
        }
        Ok(settle(vec![self.role()])?)
    }
}

/// An optimizer, and the parameters that it takes from those that no earlier one has taken.
pub struct Assigned {
    /// `None` takes all.
    pub group: Option<ParamGroup>,
    pub optimizer: Box<dyn Optimizer>,
}

pub type Optimizers = Arc<Mutex<Vec<Assigned>>>;

/// What a step takes in place of `Learner`'s rates, and of its optimizer unless the list is empty.
#[derive(Clone)]
pub struct Controls {
    /// One for each optimizer.
    pub schedules: Arc<Mutex<Vec<Schedule>>>,
    pub optimizers: Optimizers,
}

#[derive(Clone)]
struct Report {
    /// The batches that came before it.
    batches: u64,
    /// It waits for the device, on the thread that calls it.
    read: Arc<dyn Fn() -> Result<StepReport> + Send + Sync>,
}

#[derive(Default)]
pub struct Feed {
    pub batches: u64,
    /// Newest first.
    reports: VecDeque<Report>,
}

#[derive(Default)]
pub struct Run {
    pub interrupter: Interrupter,
    /// What stopped the run.
    pub fault: OnceLock<Error>,
    /// The gradients since the last step: a sum for each device. `Learner` could pass only their values, without scale or loss.
    pub grads: Mutex<Vec<ScaledGradients>>,
    /// The scheduler leaves these for the next step, since only one number can pass through `Learner`.
    pub controls: Mutex<Option<Controls>>,
    /// The optimizers that have been given to the model.
    pub optimizers: Optimizers,
    /// It stays empty if there are controls.
    pub backlog: Mutex<Backlog>,
    pub feed: Mutex<Feed>,
}

impl Run {
    pub fn stop(&self, error: Error) {
        let first = self.fault.get_or_init(|| error);
        self.interrupter.stop(Some(&first.to_string()));
    }

    pub fn stop_unless(&self, result: Result<()>) {
        result.unwrap_or_else(|error| self.stop(error));
    }

    pub fn add_batch(&self, grads: ScaledGradients) -> Result<()> {
        lock(&self.feed).batches += 1;
        grads.check_fault()?;
        let mut sums = lock(&self.grads);
        match sums.iter_mut().find(|sum| sum.device() == grads.device()) {
            Some(sum) => sum.accumulate(grads)?,
            None => sums.push(grads),
        }
        Ok(())
    }

    pub fn add_report(&self, read: impl Fn() -> Result<StepReport> + Send + Sync + 'static) {
        let (mut feed, read) = (lock(&self.feed), Arc::new(read));
        let batches = feed.batches;
        feed.reports.push_front(Report { batches, read });
        feed.reports.truncate(KEPT_REPORTS);
    }

    /// The report on the latest step that so many `batches` had come to.
    pub fn report_after(&self, batches: u64) -> Option<StepReport> {
        let reports = lock(&self.feed).reports.clone();
        (reports.iter().find(|it| it.batches <= batches)?.read)().ok()
    }
}
