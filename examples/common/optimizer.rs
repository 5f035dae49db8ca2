//! The optimizer, with its learning rate and any average of the weights.

use std::f64::consts::PI;
use std::path::Path;

use anyhow::Result;
use burn::lr_scheduler::{LrScheduler, LrSchedulerRecord};
use burn::module::{Module, ParamGroup};
use burn_amp::{
    Averaged, CheckpointReader, CheckpointWriter, Error, FusedOptimizer, MixedPrecision, Schedule,
    StepReport,
};

use super::Flags;
use super::resume::Place;

#[derive(Clone)]
#[allow(clippy::large_enum_variant, reason = "a run has one")]
pub enum Optimizer {
    Plain(FusedOptimizer),
    Averaged(Averaged<FusedOptimizer>),
}

impl Optimizer {
    pub fn new(flags: &Flags, decay: Option<(ParamGroup, f32)>) -> Result<Self> {
        let optim = flags.optimizer.init(flags.optimizer_state, decay);
        Ok(match flags.ema {
            Some(decay) => Self::Averaged(Averaged::new(optim, decay)?),
            None => Self::Plain(optim),
        })
    }

    pub fn fused(&self) -> &FusedOptimizer {
        match self {
            Self::Plain(optim) => optim,
            Self::Averaged(optim) => optim.optimizer(),
        }
    }

    /// `model` with the averaged weights, for evaluation.
    pub fn average<N: Module>(
        &self,
        model: &MixedPrecision<N>,
    ) -> Result<Option<MixedPrecision<N>>> {
        Ok(match self {
            Self::Plain(_) => None,
            Self::Averaged(optim) => Some(optim.average_of(model)?),
        })
    }

    pub fn save<N: Module>(
        &self,
        model: &MixedPrecision<N>,
        path: &Path,
        place: &Place,
    ) -> Result<(), Error> {
        match self {
            Self::Plain(optim) => model.save_checkpoint(path, optim, place),
            Self::Averaged(optim) => CheckpointWriter::new()
                .part("model", model)
                .part("optimizer", optim)
                .save(path, place),
        }
    }

    pub fn load<N: Module>(
        &mut self,
        model: &mut MixedPrecision<N>,
        path: &Path,
    ) -> Result<Place, Error> {
        match self {
            Self::Plain(optim) => model.load_checkpoint(path, optim),
            Self::Averaged(optim) => CheckpointReader::new()
                .part("model", model)
                .part("optimizer", optim)
                .load(path),
        }
    }
}

/// A linear warm-up, and then half a cosine down to zero.
#[derive(Clone, Copy)]
struct Curve {
    peak: f64,
    warmup: usize,
    end: usize,
    next: usize,
}

impl Curve {
    fn at(&self, step: usize) -> f64 {
        match step.checked_sub(self.warmup) {
            None => self.peak * (step + 1) as f64 / self.warmup as f64,
            Some(since) => {
                let length = self.end.saturating_sub(self.warmup).max(1);
                self.peak * ((1.0 + (PI * since as f64 / length as f64).cos()) / 2.0)
            }
        }
    }
}

impl LrScheduler for Curve {
    fn step(&mut self) -> f64 {
        self.next += 1;
        self.at(self.next - 1)
    }

    fn to_record(&self) -> LrSchedulerRecord {
        LrSchedulerRecord::new().with_scalar("next", self.next)
    }

    fn load_record(&mut self, record: LrSchedulerRecord) {
        self.next = record.scalar("next").unwrap_or(0);
    }
}

/// With `--warmup` it follows the applied steps, and otherwise all steps.
pub struct LearningRate {
    curve: Curve,
    pub schedule: Option<Schedule>,
}

impl LearningRate {
    /// For a run of `steps` in all, which has come as far as `report` says.
    pub fn new(flags: &Flags, peak: f64, steps: usize, report: &StepReport) -> Result<Self> {
        let curve = Curve {
            peak,
            warmup: flags.warmup.unwrap_or(0),
            end: steps,
            next: 0,
        };
        let mut schedule = flags.warmup.map(|_| Schedule::new(curve));
        if let Some(schedule) = &mut schedule {
            schedule.seek(report.applied_steps().try_into()?);
        }
        Ok(Self { curve, schedule })
    }

    pub fn at(&self, step: usize) -> f64 {
        self.curve.at(step)
    }

    pub fn of_last_applied_step(&self, report: &StepReport) -> Result<Option<f64>> {
        Ok(match &self.schedule {
            Some(schedule) => schedule.last_rate()?,
            None => report
                .last_applied_step()
                .map(|step| self.at(step as usize - 1)),
        })
    }
}
