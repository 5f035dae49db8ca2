//! Makes sure that the ranks have the same model, settings and weights.

use std::sync::Arc;

use burn::module::Module;
use serde::{Deserialize, Serialize};

use super::world::{Call, World};
use crate::device::autocast;
use crate::error::{Error, Result};
use crate::params::{Parameter, Table, walk};
use crate::precision::MixedPrecision;
use crate::step::buckets::Bucket;
use crate::step::decision::Found;
use crate::step::{Kind, Parts};

/// The first rank whose `key` is not that of rank 0.
pub fn odd_one<T, K: PartialEq>(all: &[T], key: impl Fn(&T) -> K) -> Option<usize> {
    all.iter().position(|it| key(it) != key(&all[0]))
}

/// Refuses ranks whose models or settings differ.
pub fn check_models<M: Module>(
    model: &MixedPrecision<M>,
    is_sharded: bool,
    world: &World,
) -> Result<()> {
    let all = world.agree(Call::Wrap, describe(model, is_sharded, world))?;
    let Some(rank) = odd_one(&all, Vec::clone) else {
        return Ok(());
    };
    let fact = |rank: usize, at: usize| all[rank].get(at).map_or("no further parameter", |it| it);
    let at = (0..)
        .find(|at| fact(0, *at) != fact(rank, *at))
        .unwrap_or_default();
    Err(Error::job(format!(
        "the ranks differ: rank 0 has {}, where rank {rank} has {}",
        fact(0, at),
        fact(rank, at)
    )))
}

fn describe<M: Module>(
    model: &MixedPrecision<M>,
    is_sharded: bool,
    world: &World,
) -> Result<Vec<String>> {
    model.check_trainable()?;
    let (device, report, table) = (
        model.scaler().device(),
        model.report()?,
        Table::of(&**model),
    );
    table.bad_tie.clone().map_or(Ok(()), Err)?;
    if !crate::device::computes_on(device, &world.device()) {
        return Err(Error::job(format!(
            "the model is on {device:?}, but this rank's device is {:?}. Build it on `world.device()`",
            world.device()
        )));
    }
    let steps = report.applied_steps() + report.skipped_steps();
    let mut facts = vec![
        format!("burn-amp {}", env!("CARGO_PKG_VERSION")),
        format!("{} state", if is_sharded { "sharded" } else { "whole" }),
        format!(
            "the precision {}{}",
            model.precision(),
            autocast(device).map_or("", |_| " under autocast")
        ),
        format!("taken {steps} steps (each rank must load the checkpoint)"),
        format!("the loss scale {}", report.scale()),
        format!("the scaler's {:?}", model.scaler().scaler.settings),
    ];
    facts.extend(table.params.iter().map(|it| {
        let frozen = if it.trainable { "" } else { ", not trained" };
        format!(
            "`{}` of shape {:?} in {}{frozen}",
            it.paths.join("` and `"),
            it.shape.as_slice(),
            it.dtype.name()
        )
    }));
    Ok(facts)
}

/// Gives the `wanted` float parameters of `module` the values that they have on `root`.
pub fn broadcast<M: Module>(
    module: M,
    wanted: impl Fn(&Parameter) -> bool,
    root: usize,
    world: &World,
) -> Result<M> {
    let (table, mut values) = (Table::of(&module), walk::values(&module));
    let sent = table
        .params
        .iter()
        .filter(|it| it.dtype.is_float() && it.elements() > 0 && wanted(it));
    let sent: Vec<_> = sent.collect();
    let mut received = crate::params::Values::new();
    for bucket in Bucket::all_for(sent.iter().map(|it| (it.shape.clone(), it.dtype)), 1) {
        let parts = bucket
            .parts
            .iter()
            .filter_map(|(at, ..)| values.remove(&sent[*at].id));
        let packed = world.broadcast(bucket.pack(parts.collect()).map_err(Error::from), root)?;
        received.extend(
            bucket
                .unpack(world.confirmed(packed)?)?
                .map(|(at, value)| (sent[at].id, value)),
        );
    }
    Ok(walk::replace(module, &received))
}

/// Checksums of what a rank passes to `step` beside its gradients.
#[derive(Serialize, Deserialize)]
pub struct Arguments(u32, u32);

impl Arguments {
    pub fn of((optim, average): &Parts, params: &[Arc<Parameter>], lrs: &[f32]) -> Result<Self> {
        let mut text = format!("{:?}", average.as_ref().map(|it| it.rate));
        if let Kind::Fused(optim) = optim {
            let (recipe, state) = (optim.recipe()?, &optim.state);
            // A sharded state is another on each rank.
            let each = params.iter().map(|it| {
                (
                    recipe.weight_decay_of(it),
                    state.shard.is_some() || state.has(it.id),
                )
            });
            text += &format!(
                "{:?}",
                (
                    recipe.method,
                    recipe.moments,
                    recipe.compact,
                    recipe.clipping,
                    each.collect::<Vec<_>>()
                )
            );
        }
        Ok(Self(
            crc32fast::hash(text.as_bytes()),
            crc32fast::hash(bytemuck::cast_slice(lrs)),
        ))
    }

    pub fn check(all: &[&Self]) -> Result<()> {
        let optimizer = odd_one(all, |it| it.0).map(|it| {
            (
                it,
                "another optimizer than rank 0, or has loaded another state into it",
            )
        });
        match optimizer.or_else(|| {
            Some((
                odd_one(all, |it| it.1)?,
                "another learning rate than rank 0",
            ))
        }) {
            Some((rank, what)) => Err(Error::job(format!(
                "the ranks differ: rank {rank} has {what}"
            ))),
            None => Ok(()),
        }
    }
}

/// A checksum of the sizes of the weights. Waits for the device.
pub fn digest<M: Module>(model: &MixedPrecision<M>, params: &[Arc<Parameter>]) -> Result<u32> {
    let mut values = walk::values(&**model);
    let weights = params
        .iter()
        .filter_map(|it| values.remove(&it.id))
        .collect();
    let found = Found::in_each(weights, model.scaler().scale().into_dispatch())?;
    let words: Vec<_> = found
        .iter()
        .flat_map(|it| [it.squares.to_bits(), it.peak.into()])
        .collect();
    Ok(crc32fast::hash(bytemuck::cast_slice(&words)))
}
