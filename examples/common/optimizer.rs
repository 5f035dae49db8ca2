//! The optimizer, with any average of the weights, and its schedule.

use std::f64::consts::PI;

use anyhow::Result;
use burn::lr_scheduler::{LrScheduler, LrSchedulerRecord};
use burn::module::ParamGroup;
use burn_amp::{Averaged, FusedOptimizer, Schedule, StepReport};

use super::Flags;

pub type Optimizer = Averaged<FusedOptimizer>;

/// With a `decay`, only the parameters of its group have any.
pub fn optimizer(flags: &Flags, decay: Option<(ParamGroup, f32)>) -> Result<Optimizer> {
    let fused = flags.optimizer.init(flags.optimizer_state, decay);
    Ok(Averaged::new(fused, flags.ema)?)
}

/// For a run of `steps` in all, which has come as far as `report` says.
pub fn schedule(
    flags: &Flags,
    (peak, decay): (f64, Decay),
    steps: usize,
    report: &StepReport,
) -> Result<Schedule> {
    let mut schedule = Schedule::new(Curve {
        peak,
        decay,
        warmup: flags.warmup.unwrap_or(0),
        end: steps,
        next: 0,
    });
    schedule.seek(report.applied_steps().try_into()?);
    Ok(schedule)
}

/// How the learning rate falls to zero.
#[derive(Clone, Copy)]
pub enum Decay {
    /// Half a cosine.
    Cosine,
    /// This power of the share of steps that is left.
    Polynomial(f64),
}

/// A linear warm-up, and then a decay.
#[derive(Clone, Copy)]
struct Curve {
    peak: f64,
    decay: Decay,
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
                let done = since as f64 / length as f64;
                self.peak
                    * match self.decay {
                        Decay::Cosine => (1.0 + (PI * done).cos()) / 2.0,
                        Decay::Polynomial(power) => (1.0 - done).max(0.0).powf(power),
                    }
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
