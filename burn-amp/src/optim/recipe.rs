//! The checked settings of any fused optimizer.

use burn::grad_clipping::GradientClippingConfig as Clip;
use burn::module::ParamGroup;
use serde::{Deserialize, Serialize};

use super::Method;
use crate::error::Result;
use crate::params::{Parameter, Table, groups};
use crate::settings::{Listed, checked, positive};

/// The limits on each tensor's gradient, after the scaler's global clipping.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Clipping {
    pub value: f32,
    /// Zero does not clip.
    pub norm: f32,
}

impl Clipping {
    pub const NONE: Self = Self {
        value: f32::MAX,
        norm: 0.0,
    };
}

/// The checked settings of any optimizer.
#[derive(Clone, Debug)]
pub struct Recipe {
    pub method: Method,
    /// The moments that are kept, up to three, by their names in the records of Burn's optimizer.
    pub moments: &'static [&'static str],
    /// The name of the step count there, if it has one.
    pub time: Option<&'static str>,
    /// A gradient above 2^63 would make a moment infinite for good.
    pub squares: bool,
    pub compact: bool,
    pub clipping: Clipping,
    pub weight_decay: f32,
    pub groups: Vec<(ParamGroup, f32)>,
    /// The config's, as a checkpoint lists them.
    pub settings: Listed,
}

impl Recipe {
    pub fn new(method: impl Into<Method>, moments: &'static [&'static str]) -> Self {
        Self {
            method: method.into(),
            moments,
            time: None,
            squares: false,
            compact: false,
            clipping: Clipping::NONE,
            weight_decay: 0.0,
            groups: Vec::new(),
            settings: Listed::new(),
        }
    }

    pub fn regularized(mut self, decay: f32, clipping: &Option<Clip>) -> Result<Self> {
        self.weight_decay = checked_decay(decay)?;
        match *clipping {
            Some(Clip::Value(limit)) => self.clipping.value = positive("grad_clipping", limit)?,
            Some(Clip::Norm(limit)) => self.clipping.norm = positive("grad_clipping", limit)?,
            None => {}
        }
        Ok(self)
    }

    pub fn grouped(mut self, groups: &[(ParamGroup, f32)]) -> Result<Self> {
        for (group, decay) in groups {
            self.groups.push((group.clone(), checked_decay(*decay)?));
        }
        // A group may be made of ids, which are others in each process.
        let decays: Vec<_> = groups.iter().map(|(_, decay)| *decay).collect();
        self.settings
            .insert("group_weight_decay".into(), format!("{decays:?}"));
        self.settings.remove("compact_state");
        Ok(self)
    }

    pub fn weight_decay_of(&self, param: &Parameter) -> f32 {
        let mut groups = self.groups.iter().rev();
        let own = groups.find(|(group, _)| groups::selects(group, param.id, &param.paths));
        own.map_or(self.weight_decay, |(_, decay)| *decay)
    }

    pub fn unmatched_groups(&self, table: &Table) -> impl Iterator<Item = String> {
        let unmatched =
            |(group, _): &_| groups::unmatched("with_group_weight_decay", group, &table.named());
        self.groups.iter().filter_map(unmatched)
    }
}

pub fn decay_rate(field: &'static str, value: f32) -> Result<f32> {
    let in_range = |rate| (0.0..1.0).contains(&rate);
    checked(field, value, "at least 0 and below 1", in_range)
}

fn checked_decay(decay: f32) -> Result<f32> {
    let valid = |decay: f32| decay.is_finite() && decay >= 0.0;
    checked("weight_decay", decay, "finite and not negative", valid)
}
