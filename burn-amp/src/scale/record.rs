//! The scaler's state on the host, and the way there and back.

use burn::tensor::Device;
use burn_amp_core::config::{Version, since};
use burn_amp_core::saved_as_json;
use serde::{Deserialize, Serialize};

use super::rule::{self, State, floor};
use super::{Run, Scaler, StepRecord};
use crate::dtype::Precision;
use crate::error::{Divergence, Error, Result};

/// The state of a [`LossScaler`](crate::LossScaler), without its settings. Save and load it with any serde format, or
/// as JSON through Burn's [`Config`](burn::config::Config) trait.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LossScalerRecord {
    version: Version<3>,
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
    #[serde(default, deserialize_with = "since::<2, _, _>")]
    spikes: u32,
    #[serde(default, deserialize_with = "since::<2, _, _>")]
    last_applied: u32,
    #[serde(default, deserialize_with = "since::<2, _, _>")]
    aim: f32,
    #[serde(default, deserialize_with = "since::<2, _, _>")]
    worked: f32,
    #[serde(default, deserialize_with = "since::<3, _, _>")]
    tight: u32,
}

saved_as_json!(LossScalerRecord);

impl LossScalerRecord {
    /// The norms stay, since they are unscaled and of applied steps.
    fn forget_trouble(&mut self) {
        self.divergence = None;
        for own in &mut self.optimizers {
            (own.stalled, own.trouble_began) = (0, 0);
            (own.zero_norms, own.spike_tracker) = (0, 0);
        }
    }

    /// Drops the last parameter that a divergence names, or failing that an optimizer's oldest norm, or its counts.
    #[cfg(feature = "train")]
    pub(crate) fn shorten(&mut self) -> bool {
        let named = self.divergence.as_mut().and_then(|it| it.parameters.pop());
        let norms = self.optimizers.iter_mut().map(|it| &mut it.norms);
        let longest = norms.max_by_key(|it| it.len());
        named.is_some() || longest.and_then(Vec::pop).is_some() || self.optimizers.pop().is_some()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct OptimizerState {
    key: u64,
    stalled: u32,
    trouble_began: u32,
    zero_norms: u32,
    #[serde(default, deserialize_with = "since::<2, _, _>")]
    spike_tracker: u32,
    /// Newest first.
    #[serde(default, deserialize_with = "since::<2, _, _>")]
    norms: Vec<f32>,
}

impl Scaler {
    pub fn to_record(&self) -> Result<LossScalerRecord> {
        let state = self.run.latest.state()?;
        let optimizers = self.run.optimizers.iter().map(|(key, step)| {
            let own = step.state()?;
            Ok(OptimizerState {
                key: *key,
                stalled: own.stalled,
                trouble_began: own.trouble_began,
                zero_norms: own.zero_norms,
                spike_tracker: own.spike_tracker,
                norms: step.norms()?,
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
            spikes: state.spikes,
            last_applied: state.last_applied,
            aim: state.aim,
            worked: rule::worked(&state),
            tight: state.tight,
        })
    }

    pub fn load_record(&mut self, mut record: LossScalerRecord) -> Result<()> {
        if !(record.scale > 0.0 && record.scale.is_finite()) {
            return Err(Error::record(format!("its loss scale is {}", record.scale)));
        }
        let own = record.optimizers.iter();
        let mut norms = own.clone().flat_map(|own| &own.norms);
        if let Some(norm) = norms.find(|it| !(**it > 0.0 && it.is_normal())) {
            return Err(Error::record(format!("it has a gradient norm of {norm}")));
        }
        let counts = own.flat_map(|own| [own.stalled, own.zero_norms]);
        let skipped = [record.overflows, record.bad_losses, record.spikes];
        let counts = counts
            .chain(skipped)
            .chain([record.growth_tracker, record.applied]);
        if let Some(count) = counts.max().filter(|count| *count >= 1 << 30) {
            return Err(Error::record(format!("it counts {count} steps")));
        }
        if record.precision != self.precision {
            self.restart_scale(&mut record);
            record.forget_trouble();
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
            spikes: record.spikes,
            last_applied: record.last_applied,
            aim: record.aim.max(scale).min(settings.max_scale),
            worked: Some(record.worked).filter(|it| *it > 0.0).unwrap_or(scale),
            tight: record.tight,
            ..State::default()
        };
        let mut run = Run::starting_at(&state, &self.device);
        for own in record.optimizers {
            let state = State {
                stalled: own.stalled,
                trouble_began: own.trouble_began,
                zero_norms: own.zero_norms,
                spike_tracker: own.spike_tracker,
                ..state
            };
            let latest = StepRecord::upload(&state, &own.norms, &self.device);
            run.optimizers.insert(own.key, latest);
        }
        run.divergence = record.divergence;
        self.run = run;
        Ok(())
    }

    pub fn clear_divergence(&mut self) -> Result<()> {
        let mut record = self.to_record()?;
        if record.divergence.is_none() {
            return Ok(());
        }
        record.forget_trouble();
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
        [record.scale, record.aim, record.worked] = [self.settings.init_scale; 3];
        (record.growth_tracker, record.tight) = (0, 0);
        record.hysteresis_tracker = self.settings.hysteresis;
        record.floor = floor::NOT_REACHED;
    }
}
