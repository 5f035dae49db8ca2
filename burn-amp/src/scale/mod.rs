//! The loss scale: its rule, its state on the device, and what the host has learned of that.

mod config;
mod health;
mod monitor;
mod record;
mod report;
pub mod rule;
mod schedule;
pub mod spikes;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use burn::backend::DispatchTensor;
use burn::tensor::{Device, Tensor};

pub use config::{LossScalerConfig, ScaleRule};
pub use monitor::{INTERVAL, StepRecord};
pub use record::LossScalerRecord;
pub use report::{Outcome, StepReport};
#[cfg(feature = "kernels")]
pub use schedule::MOST_RATES;
pub use schedule::{AmpLearningRate, Rate, Schedule, Upcoming};

use crate::device::tensor::from_floats;
use crate::diagnose::WarningLog;
use crate::dtype::Precision;
use crate::error::{Divergence, Error, Result};
pub use health::Coverage;
use health::Health;
use monitor::Monitor;
use report::SkipLog;
use rule::{Settings, State};

#[derive(Clone, Debug)]
pub struct Scaler {
    pub settings: Settings,
    pub precision: Precision,
    /// Without autodiff.
    pub device: Device,
    pub warnings: WarningLog,
    skips: Arc<Mutex<SkipLog>>,
    run: Run,
}

/// The steps that the next one builds on. A record never changes, so clones are independent.
#[derive(Clone, Debug)]
struct Run {
    scale: Tensor<1>,
    /// Where an optimizer that has not stepped yet takes its own counts from.
    start: Arc<StepRecord>,
    latest: Arc<StepRecord>,
    /// Each optimizer's latest step.
    optimizers: BTreeMap<u64, Arc<StepRecord>>,
    monitor: Monitor,
    no_gradients: bool,
    health: Health,
    /// The optimizers that have had their parts of the latest backward pass.
    parts: Vec<Portion>,
    /// A divergence that came with a record, and so has no step to diagnose.
    divergence: Option<Divergence>,
    /// The ranks whose own losses or gradients were not finite in the latest step.
    culprits: Vec<usize>,
}

impl Run {
    fn starting_at(state: &State, device: &Device) -> Self {
        let start = StepRecord::upload(state, &[], device);
        Self::of(
            from_floats(vec![state.scale], device),
            [start.clone(), start],
            state,
        )
    }

    fn of(scale: Tensor<1>, [latest, start]: [Arc<StepRecord>; 2], state: &State) -> Self {
        Self {
            scale,
            latest,
            start,
            optimizers: BTreeMap::new(),
            monitor: Monitor::default(),
            no_gradients: false,
            health: Health::starting_at(state),
            parts: Vec::new(),
            divergence: None,
            culprits: Vec::new(),
        }
    }
}

/// Whose gradients a step takes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Portion {
    pub optimizer: u64,
    /// The same in all the parts of a backward pass that was split.
    pub pass: Option<u64>,
}

impl Scaler {
    pub fn scale(&self) -> Tensor<1> {
        self.run.scale.clone()
    }

    pub fn clips(&self) -> bool {
        self.settings.max_grad_norm != 0.0
    }

    pub fn latest(&self) -> &Arc<StepRecord> {
        &self.run.latest
    }

    /// This optimizer's latest step.
    pub fn latest_of(&self, part: Portion) -> &Arc<StepRecord> {
        let own = self.run.optimizers.get(&part.optimizer);
        own.unwrap_or(&self.run.start)
    }

    /// The record of the latest step, and that of this optimizer's latest.
    pub fn records(&self, part: Portion) -> [DispatchTensor; 2] {
        [&self.run.latest, self.latest_of(part)].map(|step| step.words.tensor())
    }

    /// A scaler whose next step starts from this scale and these [`records`](Self::records), and reads nothing.
    #[cfg(feature = "kernels")]
    pub fn standing_in(&self, scale: Tensor<1>, records: [DispatchTensor; 2]) -> Self {
        let [latest, start] = records.map(|words| {
            Arc::new(StepRecord {
                words: crate::device::readback::Readback::new(words),
                params: Arc::default(),
                decided: None,
            })
        });
        let run = Run::of(scale, [latest, start], &State::default());
        Self {
            run,
            ..self.clone()
        }
    }

    /// Whether the latest step took another part of the same backward pass. Gradients that come to the same
    /// optimizer again are a clone, and count as a new pass.
    pub fn continues_pass(&self, part: Portion) -> bool {
        let pass = self.run.parts.last().and_then(|latest| latest.pass);
        pass.is_some() && pass == part.pass && !self.run.parts.contains(&part)
    }

    /// Takes the record of a step, and the scale that it has left.
    pub fn push(&mut self, part: Portion, step: StepRecord, scale: DispatchTensor) {
        if !self.continues_pass(part) {
            self.run.parts.clear();
        }
        let (run, step) = (&mut self.run, Arc::new(step));
        run.parts.push(part);
        run.optimizers.insert(part.optimizer, step.clone());
        run.monitor.push(step.clone());
        (run.latest, run.scale, run.no_gradients) = (step, Tensor::from_dispatch(scale), false);
    }

    /// Takes each parameter of a step. `reached_any` tells whether the loss gave any.
    pub fn note_gradients(&mut self, params: &[Coverage], reached_any: bool) {
        self.run.health.note_gradients(params, reached_any);
    }

    /// In place of a step that has no gradients.
    pub fn pass_over(&mut self) -> Result<()> {
        self.run.no_gradients = true;
        self.note(self.run.start.state()?);
        self.run.health.check(self.settings.patience)
    }

    /// Acts on what the host has learned since the last call.
    pub fn poll(&mut self) -> Result<()> {
        let Some(state) = self.run.monitor.poll()? else {
            return self.fail_if_diverged(&State::default());
        };
        self.run.health.note_state(&state);
        self.fail_if_diverged(&self.note(state).state)
    }

    pub fn report(&self) -> Result<StepReport> {
        Ok(self.note(self.run.latest.decided_state()?))
    }

    /// The report on the latest step, without its warnings. Whoever calls the result waits for the device.
    #[cfg(feature = "train")]
    pub fn later_report(&self) -> impl Fn() -> Result<StepReport> + Send + Sync + use<> {
        let (step, precision) = (self.run.latest.clone(), self.precision);
        let no_gradients = self.run.no_gradients;
        let report = move |state| StepReport {
            state,
            noticed: Vec::new(),
            precision,
            no_gradients,
        };
        move || step.decided_state().map(report)
    }

    pub fn check(&self) -> Result<()> {
        self.fail_if_diverged(&self.note(self.run.latest.state()?).state)?;
        self.run.health.check(self.settings.patience)
    }

    fn note(&self, state: State) -> StepReport {
        let mut noticed = self.warnings.standing();
        noticed.extend(self.run.health.warnings(&state));
        let report = StepReport {
            state,
            noticed,
            precision: self.precision,
            no_gradients: self.run.no_gradients,
        };
        burn_amp_core::lock(&self.skips).note(&report);
        for (warning, message) in report.explained() {
            self.warnings.once(warning, &message);
        }
        report
    }

    /// Whether the next step could end the run by being skipped. Waits for the device.
    pub fn may_give_up(&self) -> Result<bool> {
        let mut stalled = 0;
        for step in self.run.optimizers.values() {
            stalled = stalled.max(step.decided_state()?.stalled);
        }
        Ok(stalled + 1 == self.settings.patience)
    }

    /// Names the `ranks` in the message, if the next step ends the run.
    pub fn blame(&mut self, ranks: Vec<usize>) {
        self.run.culprits = ranks;
    }

    fn divergence(&self, state: &State) -> Result<Option<Divergence>> {
        if self.run.divergence.is_some() || state.diverged == 0 {
            return Ok(self.run.divergence.clone());
        }
        let mut found = self.run.monitor.divergence()?;
        for divergence in found.iter_mut() {
            divergence.history.ranks.clone_from(&self.run.culprits);
        }
        Ok(found)
    }

    fn fail_if_diverged(&self, state: &State) -> Result<()> {
        let divergence = self.divergence(state)?;
        divergence.map_or(Ok(()), |found| Err(Error::Diverged(Box::new(found))))
    }
}
