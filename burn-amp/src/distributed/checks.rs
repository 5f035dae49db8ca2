//! Makes sure that the ranks have the same model, settings and weights.

use std::fmt::Write;
use std::sync::Arc;

use burn::module::Module;
use serde::{Deserialize, Serialize};

use crate::device::autocast;
use crate::error::{Error, Result};
use crate::ops::decision::checksum;
use crate::optim::any::{OptimizerMut, Rule};
use crate::params::{Parameter, Table};
use crate::precision::MixedPrecision;

/// The first rank whose `key` is not that of rank 0.
pub fn odd_one<T, K: PartialEq>(all: &[T], key: impl Fn(&T) -> K) -> Option<usize> {
    all.iter().position(|it| key(it) != key(&all[0]))
}

/// The facts in which ranks must agree. Those include the weights, if they `may_be_resumed` and have steps behind them.
pub fn describe<M: Module>(
    model: &MixedPrecision<M>,
    is_sharded: bool,
    may_be_resumed: bool,
) -> Result<Vec<String>> {
    let (report, table) = (model.report()?, Table::of(&**model));
    table.bad_tie.clone().map_or(Ok(()), Err)?;
    let steps = report.applied_steps() + report.skipped_steps();
    let mode = autocast(model.scaler().device()).map_or("", |_| " under autocast");
    let mut facts = vec![
        format!("burn-amp {}", env!("CARGO_PKG_VERSION")),
        format!("{} state", if is_sharded { "sharded" } else { "whole" }),
        format!("the precision {}{mode}", model.precision()),
        format!("taken {steps} steps (each rank must load the checkpoint)"),
        format!("the loss scale {}", report.scale()),
        format!("the scaler's {:?}", model.scaler().stepper.scaler.settings),
    ];
    for param in &table.params {
        let (paths, shape) = (param.paths.join("` and `"), param.shape.as_slice());
        let dtype = param.dtype.name();
        let frozen = if param.trainable { "" } else { ", not trained" };
        facts.push(format!("`{paths}` of shape {shape:?} in {dtype}{frozen}"));
    }
    if may_be_resumed && steps > 0 {
        let checksum = checksum(&**model)?;
        facts.push(format!(
            "weights with the checksum {checksum:08x} (each rank must load the same checkpoint)"
        ));
    }
    Ok(facts)
}

pub fn differ(how: &str) -> Error {
    Error::job(format!("the ranks differ: {how}"))
}

/// Refuses ranks whose facts differ.
pub fn compare(all: &[Vec<String>]) -> Result<()> {
    let Some(rank) = odd_one(all, Vec::clone) else {
        return Ok(());
    };
    let pairs = all[0].iter().zip(&all[rank]);
    let at = pairs.take_while(|(ours, theirs)| ours == theirs).count();
    let [first, other] =
        [0, rank].map(|rank| all[rank].get(at).map_or("no further parameter", |it| it));
    let how = format!("rank 0 has {first}, where rank {rank} has {other}");
    Err(differ(&how))
}

/// Checksums of what a rank passes to `step` beside its gradients.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Arguments {
    optimizer: u32,
    rates: u32,
}

impl Arguments {
    pub fn of(optim: &OptimizerMut, params: &[Arc<Parameter>], lrs: &[f32]) -> Result<Self> {
        let mut text = format!("{:?}", optim.average.as_ref().map(|it| it.rate));
        if let Rule::Fused(fused) = &optim.rule {
            let recipe = fused.recipe()?;
            let form = (recipe.moments, recipe.compact, recipe.clipping);
            _ = write!(text, "{:?} {form:?}", recipe.method);
            for param in params {
                // A sharded state is another on each rank.
                let has_state = optim.is_sharded() || fused.state.has(param.id);
                _ = write!(text, "{} {has_state}", recipe.weight_decay_of(param));
            }
        }
        Ok(Self {
            optimizer: crc32fast::hash(text.as_bytes()),
            rates: crc32fast::hash(bytemuck::cast_slice(lrs)),
        })
    }

    pub fn compare(all: &[Self]) -> Result<()> {
        if let Some(rank) = odd_one(all, |arguments| arguments.optimizer) {
            let what = "another optimizer than rank 0, or has loaded another state into it";
            return Err(differ(&format!("rank {rank} has {what}")));
        }
        let other_rate = |rank| format!("rank {rank} has another learning rate than rank 0");
        odd_one(all, |it| it.rates).map_or(Ok(()), |rank| Err(differ(&other_rate(rank))))
    }
}

pub fn drifted(rank: usize) -> Error {
    Error::job(format!(
        "ranks 0 and {rank} have come to different weights from the same gradients. Their optimizers differ in settings or \
         state, or their devices round differently, which does not matter with sharded state"
    ))
}
