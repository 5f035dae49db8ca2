//! Which parameters get which type, on which device.

use std::collections::HashSet;

use burn::module::ParamGroup;
use burn::tensor::Device;

use crate::device::{Obstacle, opmath::obstacle};
use crate::dtype::Precision;
use crate::error::{Error, Result};
use crate::notice::Said;
use crate::params::survey::Survey;

#[derive(Clone, Debug)]
pub struct Policy {
    pub precision: Precision,
    /// The type of the working copy.
    pub stored: Precision,
    pub groups: Vec<ParamGroup>,
    /// The paths that have been kept in f32. Loading a record changes ids, and so what a group of
    /// ids matches.
    pub kept: HashSet<String>,
    pub frozen_on_host: bool,
    /// The latest mapper came a few steps after the one before it, as when a loop freezes a model in turns.
    pub is_mapped_often: bool,
    pub half_on_cpu: bool,
    /// The module came without autodiff, so no masters are kept.
    pub inference: bool,
    /// Why the module cannot run on the device that it was moved to. It waits there in f32.
    pub refusal: Option<Error>,
    /// A mapper has given the places of a tied parameter different values. Each has kept its own, so training would not be that of the
    /// tied model.
    pub untied: Option<Error>,
    /// It is the copy that a replay runs, to which `cast` also brings inputs from the original's device.
    pub is_replay: bool,
    pub warnings: Said,
}

impl Policy {
    /// Whether frozen masters leave the device as soon as the working copy is made.
    pub fn offloads(&self) -> bool {
        self.frozen_on_host && !self.is_mapped_often && !self.is_replay
    }

    fn obstacle_on(&self, device: &Device) -> Option<Obstacle> {
        let saturates = || self.precision == Precision::F16 && crate::device::f16_saturates(device);
        let found = obstacle(device).filter(|it| *it != Obstacle::Cpu || !self.half_on_cpu);
        found.or_else(|| saturates().then_some(Obstacle::Saturates))
    }

    /// The type that the working copy has on `device`.
    pub fn stored_on(&self, device: &Device) -> Precision {
        let is_cast = self.precision != Precision::F32 && crate::device::autocast(device).is_none();
        match is_cast && self.obstacle_on(device).is_none() {
            true => self.precision,
            false => Precision::F32,
        }
    }

    /// Chooses the type for the module of `survey` on `device`, and says so if that is not the one that was asked for.
    pub fn settle_on(&mut self, device: &Device, survey: &Survey) -> Result<()> {
        let (precision, stored) = (self.precision, self.stored_on(device));
        self.stored = Precision::F32;
        survey.check_on(device, precision, stored)?;
        self.stored = stored;
        if stored != precision
            && crate::device::autocast(device).is_none()
            && let Some(obstacle) = self.obstacle_on(device)
        {
            self.warnings
                .once(format!("computing in f32, not {precision}: {obstacle}"));
        }
        Ok(())
    }
}
