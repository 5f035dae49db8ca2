//! A learning rate that follows the applied steps, which only the device has counted.
//!
//! The host knows the count as of some earlier step. It sends the rate of each position that the steps since then
//! may have reached, and the device picks one.

use std::collections::VecDeque;
use std::sync::Arc;

use burn::lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrScheduler};

use super::monitor::{INTERVAL, StepRecord};
use crate::error::Result;

/// The scaler learns of a step sooner than this, unless a multiple of [`INTERVAL`] optimizers take turns.
const MOST_PENDING: usize = 3 * INTERVAL;
/// The most positions that a step has rates for.
#[cfg(feature = "kernels")]
pub const MOST_RATES: usize = MOST_PENDING + 1;

/// One of Burn's schedulers, advanced only by the steps that are applied. Pass `&mut schedule` to `step` in place of
/// a number. With a fused optimizer that adds no read. Give each optimizer its own.
///
#[doc = crate::example::start!()]
/// use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
///
/// # let mut model = MixedPrecisionConfig::new(Precision::F32).init(net)?;
/// let mut schedule = Schedule::new(LinearLrSchedulerConfig::new(1e-4, 1e-2, 100).init()?);
/// for x in [1.0, f32::NAN, 1.0] {
///     let loss = model.forward(model.cast(Tensor::<2>::full([1, 2], x, &device))).cast(DType::F32);
///     let grads = model.backward(loss);
///     model.step(&mut optim, &mut schedule, grads)?;
/// }
/// assert_eq!(schedule.applied_steps()?, 2);
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Schedule {
    start: ModuleLrScheduler,
    /// It has given the rates up to the end of `upcoming`.
    scheduler: ModuleLrScheduler,
    /// The applied steps that the host knows of.
    position: u32,
    /// The rates of the latest of those.
    last: Option<ModuleLearningRate>,
    /// The rates from there on.
    upcoming: VecDeque<ModuleLearningRate>,
    /// Steps whose outcome is not counted in `position`, oldest first.
    pending: VecDeque<Arc<StepRecord>>,
}

/// The rates that a step may need.
pub struct Upcoming {
    /// For the positions from `first` on. The last also serves for all later ones.
    pub rates: Vec<ModuleLearningRate>,
    pub first: u32,
    /// The position, unless it is that in the optimizer's latest record.
    pub position: Option<u32>,
}

impl Schedule {
    /// Starts `scheduler`, which is one of Burn's, one of your own, or a `ModuleLrScheduler` with a rate per group.
    pub fn new(scheduler: impl Into<ModuleLrScheduler>) -> Self {
        let start = scheduler.into();
        Self {
            scheduler: start.clone(),
            start,
            position: 0,
            last: None,
            upcoming: VecDeque::new(),
            pending: VecDeque::new(),
        }
    }

    /// The steps that have advanced it. Waits for the device, and fails if that has.
    pub fn applied_steps(&self) -> Result<u32> {
        let latest = self.pending.back().map(|step| step.state()).transpose()?;
        Ok(latest.map_or(self.position, |state| state.position))
    }

    /// The rate of the latest applied step, for parameters in no group. Waits for the device, and fails if that has.
    pub fn last_rate(&self) -> Result<Option<f64>> {
        let mut settled = self.clone();
        settled.settle(self.pending.len())?;
        Ok(settled.last.as_ref().map(ModuleLearningRate::base))
    }

    /// Puts it where it is after so many [`applied_steps`](Self::applied_steps), as when a run is resumed. It runs
    /// the scheduler from its start for that.
    pub fn seek(&mut self, applied_steps: u32) {
        *self = Self::new(self.start.clone());
        self.advance_to(applied_steps);
    }

    /// The rate of the next step, if all that are under way are applied.
    #[cfg(feature = "train")]
    pub(crate) fn likely_rate(&mut self) -> f64 {
        self.look_ahead();
        self.upcoming[self.pending.len()].base()
    }

    /// The scheduler as the applied steps have left it. Waits for the device.
    #[cfg(feature = "train")]
    pub(crate) fn settled_scheduler(&self) -> Result<ModuleLrScheduler> {
        let mut settled = self.clone();
        settled.seek(self.applied_steps()?);
        Ok(settled.scheduler)
    }

    fn look_ahead(&mut self) {
        while self.upcoming.len() <= self.pending.len() {
            self.upcoming.push_back(self.scheduler.step());
        }
    }

    fn advance_to(&mut self, position: u32) {
        while self.position < position {
            let known = self.upcoming.pop_front();
            self.last = known.or_else(|| Some(self.scheduler.step()));
            self.position += 1;
        }
    }

    /// Counts the oldest pending `steps`. Waits for the last of them, unless that is known.
    fn settle(&mut self, steps: usize) -> Result<()> {
        if let Some(step) = steps.checked_sub(1).map(|at| &self.pending[at]) {
            self.advance_to(step.decided_state()?.position);
            self.pending.drain(..steps);
        }
        Ok(())
    }

    fn upcoming(&mut self, latest: &Arc<StepRecord>) -> Result<Upcoming> {
        // Another step may have come in between, or a record have been loaded.
        let pending = &self.pending;
        let follows = pending.back().is_some_and(|it| Arc::ptr_eq(it, latest));
        let known = pending.iter().rposition(|it| it.known_state().is_some());
        self.settle(match known {
            _ if !follows => self.pending.len(),
            Some(at) => at + 1,
            None => usize::from(self.pending.len() >= MOST_PENDING),
        })?;
        self.look_ahead();
        let rates = self.upcoming.range(..=self.pending.len());
        Ok(Upcoming {
            rates: rates.cloned().collect(),
            first: self.position,
            position: self.pending.is_empty().then_some(self.position),
        })
    }
}

burn_amp_core::debug_as_name!(Schedule);

/// What `step` takes as its learning rate: a number, what one of Burn's schedulers gives, or a `&mut` [`Schedule`].
/// It cannot be implemented outside this crate.
pub trait AmpLearningRate {
    #[doc(hidden)]
    fn into_rate<'a>(self) -> Rate<'a>
    where
        Self: 'a;
}

pub enum Rate<'a> {
    Given(ModuleLearningRate),
    Scheduled(&'a mut Schedule),
}

impl<T: Into<ModuleLearningRate>> AmpLearningRate for T {
    fn into_rate<'a>(self) -> Rate<'a>
    where
        Self: 'a,
    {
        Rate::Given(self.into())
    }
}

impl AmpLearningRate for &mut Schedule {
    fn into_rate<'a>(self) -> Rate<'a>
    where
        Self: 'a,
    {
        Rate::Scheduled(self)
    }
}

impl Rate<'_> {
    /// For the step after an optimizer's `latest`.
    pub fn upcoming(&mut self, latest: &Arc<StepRecord>) -> Result<Upcoming> {
        match self {
            Self::Scheduled(schedule) => schedule.upcoming(latest),
            Self::Given(rates) => Ok(Upcoming {
                rates: vec![rates.clone()],
                first: 0,
                position: Some(0),
            }),
        }
    }

    /// Takes note of the `step` that was given those.
    pub fn used(self, step: &Arc<StepRecord>) {
        if let Self::Scheduled(schedule) = self {
            schedule.pending.push_back(step.clone());
        }
    }
}
