//! The scaler's state on the host, and the way there and back.

use burn::tensor::Device;
use serde::{Deserialize, Serialize};

use super::rule::{State, floor};
use super::{Run, Scaler, Step};
use crate::dtype::Precision;
use crate::error::Divergence;
use crate::error::{Error, Result};
use crate::settings::{Version, saved_as_json};

/// The state of a [`LossScaler`](crate::LossScaler), without its settings. Save and load it with any serde format, or
/// as JSON through Burn's [`Config`](burn::config::Config) trait.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LossScalerRecord {
    version: Version,
    precision: Precision,
    scale: f32,
    #[serde(rename = "clean")]
    growth_tracker: u32,
    #[serde(rename = "credit")]
    hysteresis_tracker: u32,
    floor: u32,
    applied: u32,
    overflows: u32,
    bad_losses: u32,
    optimizers: Vec<OptimizerState>,
    divergence: Option<Divergence>,
}

saved_as_json!(LossScalerRecord);

#[cfg(feature = "train")]
impl LossScalerRecord {
    /// Drops the last parameter that a divergence names, or failing that an optimizer's counts.
    pub(crate) fn shorten(&mut self) -> bool {
        let named = self.divergence.as_mut().and_then(|it| it.parameters.pop());
        named.is_some() || self.optimizers.pop().is_some()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct OptimizerState {
    key: u64,
    stalled: u32,
    trouble_began: u32,
    zero_norms: u32,
}

impl Scaler {
    pub fn to_record(&self) -> Result<LossScalerRecord> {
        let state = self.run.latest.state()?;
        let optimizers = self.run.optimizers.iter().map(|(key, step)| {
            step.state().map(|own| OptimizerState {
                key: *key,
                stalled: own.stalled,
                trouble_began: own.trouble_began,
                zero_norms: own.zero_norms,
            })
        });
        Ok(LossScalerRecord {
            version: Version,
            precision: self.precision,
            scale: state.scale,
            growth_tracker: state.growth_tracker,
            hysteresis_tracker: state.hysteresis_tracker,
            floor: state.floor,
            applied: state.applied,
            overflows: state.overflows,
            bad_losses: state.bad_losses,
            optimizers: optimizers.collect::<Result<_>>()?,
            divergence: self.divergence(&state)?,
        })
    }

    pub fn load_record(&mut self, mut record: LossScalerRecord) -> Result<()> {
        if !(record.scale > 0.0 && record.scale.is_finite()) {
            return Err(Error::record(format!("its loss scale is {}", record.scale)));
        }
        let own = record.optimizers.iter();
        let counts = own.flat_map(|own| [own.stalled, own.zero_norms]);
        let counts = counts.chain([
            record.growth_tracker,
            record.applied,
            record.overflows,
            record.bad_losses,
        ]);
        if let Some(count) = counts.max().filter(|count| *count > 1 << 30) {
            return Err(Error::record(format!("it counts {count} steps")));
        }
        if record.precision != self.precision {
            self.restart_scale(&mut record);
            record.optimizers.clear();
            record.divergence = None;
        }

        let settings = &self.settings;
        let scale = record.scale.clamp(settings.min_scale, settings.max_scale);
        let state = State {
            scale,
            growth_tracker: record.growth_tracker,
            hysteresis_tracker: record.hysteresis_tracker.min(settings.hysteresis),
            diverged: record.divergence.is_some().into(),
            floor: match scale == settings.min_scale {
                true => record.floor,
                false => floor::NOT_REACHED,
            },
            applied: record.applied,
            overflows: record.overflows,
            bad_losses: record.bad_losses,
            ..State::default()
        };
        let mut run = Run::starting_at(&state, &self.device);
        for own in record.optimizers {
            let state = State {
                stalled: own.stalled,
                trouble_began: own.trouble_began,
                zero_norms: own.zero_norms,
                ..state
            };
            run.optimizers
                .insert(own.key, Step::upload(&state, &self.device));
        }
        run.divergence = record.divergence;
        self.run = run;
        Ok(())
    }

    pub fn clear_divergence(&mut self) -> Result<()> {
        let mut record = self.to_record()?;
        if record.divergence.take().is_none() {
            return Ok(());
        }
        record.optimizers.clear();
        if record.floor != floor::NOT_REACHED {
            self.restart_scale(&mut record);
        }
        self.load_record(record)
    }

    /// The same scaler on another device.
    pub fn moved_to(&self, device: &Device) -> Result<Self> {
        let mut moved = self.clone();
        moved.device = device.clone().without_autodiff();
        if moved.device != self.device {
            moved.load_record(self.to_record()?)?;
        }
        Ok(moved)
    }

    fn restart_scale(&self, record: &mut LossScalerRecord) {
        record.scale = self.init_scale;
        record.growth_tracker = 0;
        record.hysteresis_tracker = self.settings.hysteresis;
        record.floor = floor::NOT_REACHED;
    }
}
