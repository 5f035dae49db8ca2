//! A step of all ranks.
//!
//! ```text
//! compare notes ─► average the gradients ─► the ordinary step, on the whole or on a shard ─► share the running statistics
//! ```

use std::sync::Arc;

use burn::backend::DispatchTensor;
use burn::module::Module;
use burn::tensor::Tensor;
use burn_amp_core::lock;
use serde::{Deserialize, Serialize};

use super::checks::{self, Arguments, odd_one};
use super::layout::Layout;
use super::model::Distributed;
use crate::buckets::{Member, Sum};
use crate::device::tensor::{from_floats, read_floats};
use crate::error::{Error, Result};
use crate::gradients::{Count, Entry, Loss, ScaledGradients, mean_loss};
use crate::ops::decision::{Summary, checksum};
use crate::optim::any::{AmpOptimizer, OptimizerMut};
use crate::params::{Parameter, Table};
use crate::scale::rule::FINITE_BITS;
use crate::scale::{AmpLearningRate, Coverage, Rate};
use crate::step::{Scanned, ShardExchange, Shards, Weights, learning_rates};
use crate::world::{Call, Ranks};

/// The weights are compared after 1, 2, 4 and so on steps, and from here on at this interval.
const COMPARE_EVERY: u64 = 1024;

/// What a rank says at the start of a step. Parameters go by their index in the model's table.
#[derive(Default, Serialize, Deserialize)]
struct Note {
    samples: usize,
    /// Its gradients are their sum over the samples, divided by this.
    divisor: usize,
    /// The mean over its samples.
    loss: f32,
    arguments: Arguments,
    /// The parameters that `split_off` has left out of this step.
    left_out: Vec<usize>,
    /// The other trained parameters for which it has no gradient.
    unreached: Vec<usize>,
}

/// How a rank's update has ended.
#[derive(Serialize, Deserialize)]
struct Ending {
    error: Option<String>,
    /// The applied steps, the bits of the scale, and now and then the checksum of the weights.
    state: Result<[u64; 3], String>,
}

impl<M: Module> Distributed<M> {
    /// Averages the ranks' gradients by their samples, and updates the model unless the step has to be skipped. Gradients without a
    /// count weigh as one sample. Among several ranks it waits for the device, and so returns a divergence in the very step.
    ///
    /// The running statistics become those of the lowest rank that had samples.
    ///
    /// # Errors
    ///
    /// As [`MixedPrecision::step`](crate::MixedPrecision::step). If that happens on some ranks only, the others get [`Error::Rank`]. After a
    /// failed forward or backward pass nothing has changed anywhere, and the next step can go ahead.
    ///
    /// [`Error::Job`] if a rank is gone, steps another model, or has another optimizer or learning rate.
    pub fn step(
        &mut self,
        optim: &mut impl AmpOptimizer,
        lr: impl AmpLearningRate,
        grads: impl Into<ScaledGradients>,
    ) -> Result<()> {
        let mut grads: ScaledGradients = grads.into();
        let Some(ranks) = self.world.ranks.clone() else {
            self.losses.clone_from(&grads.losses);
            return self.model.step(optim, lr, grads);
        };
        self.check_in_sync()?;
        if self.is_changed {
            self.join(false)?;
            self.publish_shard();
        }
        let layout = self.layout.clone().expect("the model has joined");
        let (mut optim, mut rate) = (optim.parts(), lr.into_rate());
        // Another rank may be in `unscale`. If this one has gradients, that mean would lack them, so it must fail.
        ranks.set_awaiting_step(self.number, !grads.losses.is_empty());
        let failure = lock(&ranks.norm_failure).take();
        let note =
            failure.map_or_else(|| self.prepare(&layout, &optim, &mut rate, &mut grads), Err);
        let call = Call::Step { model: self.number };
        let notes = ranks.agree(call, note);
        ranks.set_awaiting_step(self.number, false);
        let averaged = notes.and_then(|notes| {
            let coverage = self.average(&ranks, &layout, &notes, &mut grads)?;
            Ok((notes, coverage))
        });
        // No step follows an error, which would mend what a failed pass has done to the running statistics.
        let restore = |_: &Error| self.model.scaler().restore_statistics(&*self.model);
        let (notes, coverage) = averaged.inspect_err(restore)?;

        log::trace!("the gradients are averaged");
        self.steps += 1;
        self.losses.clone_from(&grads.losses);
        let loss = pooled_loss(&notes);
        let stepped = match self.shard.is_some() {
            true => self.update_shard(&ranks, &mut optim, rate, grads, &coverage, loss),
            false => self.update_whole(&ranks, optim, rate, grads),
        }?;
        let root = notes.iter().position(|note| note.samples > 0);
        if let Some(root) = root.filter(|_| !layout.states.is_empty()) {
            let working = self.model.parts_mut().0.module;
            // `valid` takes in the updates that are still pending.
            let _ = working.valid();
            let is_state = |it: &Parameter| layout.states.contains(&it.id);
            *working = checks::broadcast(working.clone(), is_state, root, &ranks)?;
        }
        stepped.and_then(|()| self.model.scaler().check())
    }

    /// All that can fail on one rank alone before anything has changed. It brings `grads` to the current scale.
    fn prepare(
        &mut self,
        layout: &Layout,
        optim: &OptimizerMut,
        rate: &mut Rate,
        grads: &mut ScaledGradients,
    ) -> Result<Note> {
        let (scaler, params) = (&mut self.model.parts_mut().1.scaler, &layout.table.params);
        scaler.poll()?;
        grads.check_fault()?;
        let is_ours = |param: &Arc<Parameter>| layout.ranges.contains_key(&param.id);
        if !grads.reached().all(is_ours) {
            let problem = "the gradients are those of another model. Pass each model what its own `backward` gave";
            return Err(Error::Mismatch(problem.into()));
        }
        self.shard.iter().try_for_each(|it| it.check(&optim.rule))?;
        let rates = rate.upcoming(scaler.latest())?.rates;
        let lrs = learning_rates(params, &rates, &scaler.warnings)?;
        let arguments = Arguments::of(optim, params, &lrs)?;
        let mut note = Note {
            arguments,
            ..Note::default()
        };
        let Some(loss) = mean_loss(&grads.losses, grads.samples()) else {
            return Ok(note);
        };

        let count = grads.count.unwrap_or(Count::new(1, 1));
        let mut numbers = vec![loss, scaler.scale()];
        numbers.extend(grads.scale.clone());
        let numbers = read_floats(Tensor::cat(numbers, 0))?;
        (note.samples, note.divisor, note.loss) = (count.samples, count.safe_divisor, numbers[0]);
        keep_bad_originals(grads)?;
        let factor = count.safe_divisor as f64 / count.divisor as f64 / f64::from(numbers[1]);
        if count.safe_divisor != count.divisor || numbers.get(2) != Some(&numbers[1]) {
            grads.divide(factor)?;
        }
        let mut has_gradient = vec![None; params.len()];
        for entry in &grads.entries {
            if let Some(at) = layout.table.index_of(entry.param.id) {
                has_gradient[at] = Some(entry.grad.is_some());
            }
        }
        for (at, has_gradient) in has_gradient.into_iter().enumerate() {
            match has_gradient {
                None => note.left_out.push(at),
                Some(false) if params[at].trainable => note.unreached.push(at),
                Some(_) => {}
            }
        }
        Ok(note)
    }

    /// Makes `grads` those of all ranks: the whole of each gradient, or this rank's piece. Returns the parameters of the step.
    fn average(
        &self,
        ranks: &Ranks,
        layout: &Layout,
        notes: &[Note],
        grads: &mut ScaledGradients,
    ) -> Result<Vec<Coverage>> {
        Arguments::compare(&notes.iter().map(|it| it.arguments).collect::<Vec<_>>())?;
        let (params, device) = (&layout.table.params, self.model.scaler().device());
        let with_data: Vec<_> = notes.iter().filter(|it| it.samples > 0).collect();
        if odd_one(&with_data, |it| it.left_out.clone()).is_some() {
            return Err(checks::differ("they step different parts of the gradients"));
        }
        // For each parameter of the step, the ranks that have a gradient for it.
        let all = |trainable| Some(with_data.len() * usize::from(trainable));
        let mut holders: Vec<_> = params.iter().map(|it| all(it.trainable)).collect();
        for note in &with_data {
            for &at in &note.unreached {
                holders[at] = holders[at].map(|count| count - 1);
            }
            note.left_out.iter().for_each(|at| holders[*at] = None);
        }
        let wanted: Vec<_> = holders.iter().map(|it| *it > Some(0)).collect();

        let (tensors, mut earlier) = (grads.take_by_index(&layout.table), grads.take_statistics());
        grads.entries.clear();
        let weights: Vec<_> = notes.iter().map(|it| it.divisor as f32).collect();
        let slices = self.shard.as_ref().map(|_| &layout.slices[..]);
        let sum = Sum {
            buckets: &layout.buckets,
            slices,
            weights: &weights,
            wanted: &wanted,
        };
        let device = device.clone();
        let means = sum.run(&*ranks.collective, &mut [Member { device, tensors }])?;

        let mut coverage = Vec::new();
        let means = means.into_iter().enumerate();
        for (at, grad) in means.filter(|(at, _)| holders[*at].is_some()) {
            let (param, has_gradient) = (params[at].clone(), wanted[at]);
            let mut entry = Entry::new(&param);
            (entry.grad, entry.earlier) = (grad, earlier.remove(&param.id));
            grads.entries.push(entry);
            coverage.push(Coverage {
                param,
                has_gradient,
            });
        }
        let samples = notes.iter().map(|it| it.samples).sum();
        let value = from_floats(vec![pooled_loss(notes)], self.model.scaler().device());
        grads.losses = Vec::from_iter((samples > 0).then_some(Loss { value, samples }));
        grads.count = Some(Count::new(samples, notes.iter().map(|it| it.divisor).sum()));
        grads.scale = Some(self.model.scaler().scale());
        grads.reached_any |= wanted.contains(&true);
        Ok(coverage)
    }

    /// The inner result is the same on all ranks, and leaves them alike.
    fn update_whole(
        &mut self,
        ranks: &Ranks,
        optim: OptimizerMut,
        rate: Rate,
        grads: ScaledGradients,
    ) -> Result<Result<()>> {
        let (weights, stepper) = self.model.parts_mut();
        let stepped = stepper.step(optim, rate, weights, grads, None);
        let is_due = stepped.is_err()
            || self.steps.is_power_of_two()
            || self.steps.is_multiple_of(COMPARE_EVERY);
        let state = self.model.report().and_then(|report| {
            let weights = is_due.then(|| checksum(&*self.model));
            let words = [report.scale().to_bits(), weights.unwrap_or(Ok(0))?];
            Ok([report.applied_steps(), words[0].into(), words[1].into()])
        });
        let own = Ending {
            error: stepped.as_ref().err().map(Error::to_string),
            state: state.map_err(|error| error.to_string()),
        };
        let all = ranks.agree(Call::Transfer, Ok(own))?;
        let Some(odd) = odd_one(&all, |it| (it.error.is_some(), it.state.clone())) else {
            return Ok(stepped);
        };
        let failure = |(rank, ending): (usize, Ending)| {
            let message = ending.error.or(ending.state.err())?;
            Some(Error::Rank { rank, message })
        };
        let cause = all.into_iter().enumerate().find_map(failure);
        Err(self.lose_sync(cause.unwrap_or_else(|| checks::drifted(odd))))
    }

    /// As [`update_whole`](Self::update_whole).
    fn update_shard(
        &mut self,
        ranks: &Ranks,
        optim: &mut OptimizerMut,
        rate: Rate,
        mut grads: ScaledGradients,
        coverage: &[Coverage],
        loss: f32,
    ) -> Result<Result<()>> {
        let shared = self.shard.as_mut().expect("the state is sharded");
        ranks.agree(Call::Transfer, shared.cut(optim))?;
        // With no other holder, the shard is updated in place.
        let (whole, stepper) = self.model.parts_mut();
        whole.masters.sharded = None;
        lock(&ranks.shards).remove(&self.number);
        let shard = Arc::make_mut(shared);

        let (device, earlier) = (&stepper.scaler.device, grads.take_statistics());
        stepper.statistics.repair(whole.module, earlier, device);
        let pieces = Table::of(&shard.pieces);
        for entry in &mut grads.entries {
            let piece = pieces.get(entry.param.id).expect("each has a piece");
            entry.param = piece.clone();
        }
        let mut progress = Progress { ranks, ended: None };
        let exchange = &mut progress;
        let shards = Shards {
            coverage,
            loss,
            exchange,
        };
        let (module, masters) = (&mut shard.pieces, &mut shard.masters);
        let weights = Weights { module, masters };
        let stepped = stepper.step(optim.reborrow(), rate, weights, grads, Some(shards));
        let shared = match progress.ended {
            Some(true) => shard.share_weights(whole.module, ranks),
            Some(false) => stepped.clone(),
            None => Ok(()),
        };
        self.publish_shard();
        shared.map_err(|error| self.lose_sync(error))?;
        Ok(stepped)
    }

    fn lose_sync(&mut self, cause: Error) -> Error {
        self.out_of_sync = Some(cause.to_string());
        cause
    }
}

fn pooled_loss(notes: &[Note]) -> f32 {
    let sum_of = |note: &Note| f64::from(note.loss) * note.samples as f64;
    let samples: usize = notes.iter().map(|note| note.samples).sum();
    (notes.iter().map(sum_of).sum::<f64>() / samples as f64) as f32
}

/// Undoes an edit that hides a value which is not finite, so that the mean shows it to all ranks. Waits for the device.
fn keep_bad_originals(grads: &mut ScaledGradients) -> Result<()> {
    let take = |(at, entry): (usize, &mut Entry)| {
        std::iter::repeat(at).zip(std::mem::take(&mut entry.replaced))
    };
    let (places, originals): (Vec<_>, Vec<DispatchTensor>) =
        grads.entries.iter_mut().enumerate().flat_map(take).unzip();
    let summaries = Summary::of_plain(originals.clone())?;
    for ((at, original), summary) in places.into_iter().zip(originals).zip(summaries) {
        if summary.peak > FINITE_BITS {
            grads.entries[at].grad = Some(original);
        }
    }
    Ok(())
}

/// How far the update of the shards has come.
struct Progress<'a> {
    ranks: &'a Ranks,
    /// Once an update has run: whether it did so on every rank.
    ended: Option<bool>,
}

impl ShardExchange for Progress<'_> {
    fn scans(&mut self, own: Result<Vec<Scanned>>) -> Result<Vec<Scanned>> {
        let all = self.ranks.agree(Call::Transfer, own)?;
        Ok(all.into_iter().flatten().collect())
    }

    fn overflows(&mut self, own: Result<Vec<usize>>) -> Result<Vec<usize>> {
        let all = self.ranks.agree(Call::Transfer, own);
        self.ended = Some(all.is_ok());
        Ok(all?.concat())
    }
}
