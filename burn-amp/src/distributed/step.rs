//! A step of all ranks.
//!
//! ```text
//! meet ─► average the gradients ─► update: each rank the whole, or its shard ─► share the running statistics
//! ```

use std::collections::HashSet;
use std::sync::Arc;

use burn::backend::DispatchTensor;
use burn::module::{Module, ParamId};
use burn::tensor::Tensor;
use serde::{Deserialize, Serialize};

use super::Distributed;
use super::sameness::{self, Arguments, odd_one};
use super::world::{Call, World};
use crate::error::{Error, Result};
use crate::params::{Parameter, Table, Values};
use crate::scale::Rate;
use crate::step::decision::Found;
use crate::step::rank::{RankGradients, Share};
use crate::step::{Parts, ScaledGradients, learning_rates, sharded};

/// The weights are compared after 1, 2, 4 and so on steps, and from here on at this interval.
const COMPARE_EVERY: u64 = 1024;

/// What a rank says at the start of a step: its samples, the sum of their losses, its arguments, and the trained
/// parameters for which it has no gradient.
#[derive(Serialize, Deserialize)]
struct Note(usize, f64, Arguments, Vec<usize>);

/// What all ranks know after that.
struct Agreed {
    /// Each rank's share of the samples.
    weights: Vec<f32>,
    loss: f32,
    /// Some rank has a gradient for these.
    reached: HashSet<ParamId>,
}

impl<M: Module> Distributed<M> {
    pub(super) fn step_together(
        &mut self,
        mut optim: Parts,
        mut rate: Rate,
        grads: RankGradients,
    ) -> Result<()> {
        let mut share = None;
        let own = self.prepare(&optim, &mut rate, grads).map(|(note, own)| {
            share = Some(own);
            note
        });
        let agreed = self
            .world
            .agree(Call::Step, own)
            .and_then(|notes| self.combine(&notes));
        let averaged = agreed.and_then(|agreed| {
            let Share {
                grads, statistics, ..
            } = share.expect("no rank has failed");
            Ok(([self.average(grads, &agreed)?, statistics], agreed))
        });
        // No step follows an error, which would mend what a failed pass has done to the running statistics.
        let (grads, agreed) =
            averaged.inspect_err(|_| self.model.scaler().restore_statistics(&*self.model))?;

        log::trace!("the gradients are averaged");
        self.steps += 1;
        self.loss = agreed
            .weights
            .iter()
            .any(|it| *it > 0.0)
            .then_some(agreed.loss);
        let stepped = match self.shard.is_some() {
            true => self.update_shard(&mut optim, rate, grads, &agreed).map(Ok),
            false => self.update_whole(optim, rate, grads, agreed.loss),
        }?;
        if let Some(root) = agreed
            .weights
            .iter()
            .position(|it| *it > 0.0)
            .filter(|_| !self.states.is_empty())
        {
            let working = self.model.parts_mut().0;
            // `valid` takes in the updates that are still pending.
            let _ = working.valid();
            *working = sameness::broadcast(
                working.clone(),
                |it| self.states.contains(&it.id),
                root,
                &self.world,
            )?;
        }
        stepped.and_then(|()| self.model.scaler().check())
    }

    /// All that can fail on one rank alone before anything has changed.
    fn prepare(
        &mut self,
        optim: &Parts,
        rate: &mut Rate,
        grads: RankGradients,
    ) -> Result<(Note, Share)> {
        let scaler = &mut self.model.parts_mut().2.scaler;
        scaler.poll()?;
        let share = grads.into_share(self.steps, scaler.scale())?;
        if let Some(shard) = &self.shard {
            shard.check(&optim.0, &self.table)?;
        }
        let params = &self.layout.params;
        let missing: Vec<_> = (0..params.len())
            .filter(|at| !share.grads.contains_key(&params[*at].id))
            .collect();
        if params.len() - missing.len() < share.grads.len() {
            return Err(Error::untrainable(
                "the gradients are those of another model. Pass each model what its own `backward` gave",
            ));
        }
        let rates = rate.upcoming(scaler.latest())?.rates;
        let arguments = Arguments::of(
            optim,
            params,
            &learning_rates(params, &rates, &scaler.warnings)?,
        )?;
        let missing = if share.samples == 0 {
            Vec::new()
        } else {
            missing
        };
        Ok((Note(share.samples, share.loss, arguments, missing), share))
    }

    fn combine(&self, notes: &[Note]) -> Result<Agreed> {
        Arguments::check(&notes.iter().map(|it| &it.2).collect::<Vec<_>>())?;
        let total: f64 = notes.iter().map(|it| it.0 as f64).sum();
        let having = notes.iter().filter(|it| it.0 > 0);
        let mut lacking = vec![0; self.layout.params.len()];
        having
            .clone()
            .flat_map(|it| &it.3)
            .for_each(|at| lacking[*at] += 1);
        let (ranks, counted) = (having.count(), self.layout.params.iter().zip(lacking));
        Ok(Agreed {
            weights: notes
                .iter()
                .map(|it| (it.0 as f64 / total.max(1.0)) as f32)
                .collect(),
            loss: (notes.iter().map(|it| it.1).sum::<f64>() / total.max(1.0)) as f32,
            reached: counted
                .filter(|(_, lacking)| *lacking < ranks)
                .map(|(it, _)| it.id)
                .collect(),
        })
    }

    /// The mean gradient of each parameter that has one, or of this rank's piece of it.
    fn average(&self, mut own: Values, agreed: &Agreed) -> Result<Values> {
        let (params, mut means) = (&self.layout.params, Values::new());
        for (number, bucket) in self.layout.buckets.iter().enumerate() {
            if !bucket
                .parts
                .iter()
                .any(|(at, ..)| agreed.reached.contains(&params[*at].id))
            {
                continue;
            }
            let part =
                |param: &Parameter| own.remove(&param.id).unwrap_or_else(|| zeros_like(param));
            let packed = bucket.pack(
                bucket
                    .parts
                    .iter()
                    .map(|(at, ..)| &*params[*at])
                    .map(part)
                    .collect(),
            );
            let mean = self.world.mean(
                packed.map_err(Error::from),
                &agreed.weights,
                self.shard.is_none(),
            )?;
            let parts = self
                .shard
                .as_ref()
                .map_or(bucket, |it| &it.slices[number])
                .unpack(mean)?;
            means.extend(
                parts
                    .map(|(at, it)| (params[at].id, it))
                    .filter(|(id, _)| agreed.reached.contains(id)),
            );
        }
        Ok(means)
    }

    /// The inner result is the same on all ranks, and leaves them alike.
    fn update_whole(
        &mut self,
        optim: Parts,
        rate: Rate,
        grads: [Values; 2],
        loss: f32,
    ) -> Result<Result<()>> {
        let (working, masters, scaler) = self.model.parts_mut();
        let grads = ScaledGradients::of(self.table.clone(), grads, scaler.scale(), loss);
        let stepped = crate::step::step(scaler, optim, rate, (working, masters), grads);
        let is_due = stepped.is_err()
            || self.steps.is_power_of_two()
            || self.steps.is_multiple_of(COMPARE_EVERY);
        let state = || {
            let report = self.model.report()?;
            let weights = is_due
                .then(|| sameness::digest(&self.model, &self.layout.params))
                .transpose()?;
            Ok((report.applied_steps(), report.scale().to_bits(), weights))
        };
        let own = (
            stepped.as_ref().err().map(Error::to_string),
            state().map_err(|error: Error| error.to_string()),
        );
        let all = self.world.agree(Call::Step, Ok(own))?;

        let failed = all
            .iter()
            .enumerate()
            .find_map(|(rank, it)| Some((rank, it.0.clone().or(it.1.clone().err())?)));
        match (odd_one(&all, |it| (it.0.is_some(), it.1.clone())), failed) {
            (None, _) => Ok(stepped),
            (Some(_), Some((rank, message))) => Err(self.tear(Error::Rank { rank, message })),
            (Some(rank), None) => Err(self.tear(Error::job(format!(
                "ranks 0 and {rank} have come to different weights from the same gradients. Their optimizers differ in settings or \
                 state, or their devices round differently, which does not matter with sharded state"
            )))),
        }
    }

    fn update_shard(
        &mut self,
        optim: &mut Parts,
        rate: Rate,
        [grads, statistics]: [Values; 2],
        agreed: &Agreed,
    ) -> Result<()> {
        let (Some(shard), (working, _, scaler)) = (&mut self.shard, self.model.parts_mut()) else {
            return Ok(());
        };
        let device = scaler.device().clone();
        scaler.statistics.repair(working, statistics, &device);
        let has_gradient = |it: &Arc<Parameter>| agreed.reached.contains(&it.id);
        scaler.scaler.note_gradients(
            self.table.params.iter().map(|it| (it, has_gradient(it))),
            !agreed.reached.is_empty(),
        );
        if agreed.reached.is_empty() {
            return scaler.scaler.pass_over();
        }
        self.world
            .agree(Call::Step, shard.cut(optim, &self.table))?;

        let reached = self
            .layout
            .params
            .iter()
            .filter(|it| has_gradient(it))
            .cloned()
            .collect();
        let grads = ScaledGradients::of(
            Table::of(&shard.pieces),
            [grads, Values::new()],
            scaler.scale(),
            agreed.loss,
        );
        let mut peers = Peers {
            world: &self.world,
            has_updated: false,
        };
        let optim = (optim.0.reborrow(), optim.1.as_deref_mut());
        let stepped = sharded::step(
            scaler,
            (optim, rate),
            (&mut shard.pieces, &mut shard.masters),
            (grads, reached, agreed.loss),
            &mut peers,
        );
        let shared = stepped.and_then(|is_applied| match is_applied {
            true => shard.share_weights(working, &self.layout, &self.world),
            false => Ok(()),
        });
        let has_updated = peers.has_updated;
        shared.map_err(|error| if has_updated { self.tear(error) } else { error })
    }

    /// Takes note that the ranks are no longer alike.
    fn tear(&mut self, error: Error) -> Error {
        self.torn = Some(error.to_string());
        error
    }
}

struct Peers<'a> {
    world: &'a World,
    has_updated: bool,
}

impl sharded::Peers for Peers<'_> {
    fn found(&mut self, own: Result<Vec<(usize, Found)>>) -> Result<Vec<(usize, Found)>> {
        Ok(self.world.agree(Call::Step, own)?.concat())
    }

    fn strayed(&mut self, own: Result<Vec<usize>>) -> Result<Vec<usize>> {
        self.has_updated = true;
        Ok(self.world.agree(Call::Step, own)?.concat())
    }
}

/// It takes no memory.
fn zeros_like(param: &Parameter) -> DispatchTensor {
    Tensor::<1>::zeros([1], (&param.device, param.dtype))
        .expand([param.elements()])
        .into_dispatch()
}
