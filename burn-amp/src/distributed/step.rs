//! A step of all ranks.
//!
//! ```text
//! compare notes ─► average the gradients ─► share the running statistics ─► the ordinary step, on the whole or on a shard
//! ```

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use burn::backend::DispatchTensor;
use burn::module::Module;
use burn::tensor::Tensor;
use burn_amp_core::lock;
use serde::{Deserialize, Serialize};

use super::alike;
use super::checks::{self, Arguments, odd_one};
use super::layout::Layout;
use super::model::{Distributed, Origin};
use crate::buckets::{Member, Sum, changed};
use crate::device::random;
use crate::device::tensor::{from_floats, read_floats};
use crate::error::{Error, Result};
use crate::gradients::{Count, Entry, Loss, ScaledGradients, mean_loss};
use crate::ops::decision::{Summary, checksum};
use crate::optim::any::{AmpOptimizer, OptimizerMut};
use crate::params::{Parameter, Table, statistics};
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
    /// Its gradients are their sum over the samples, divided by this. It is zero if it has none.
    divisor: usize,
    /// The mean over its samples.
    loss: f32,
    arguments: Arguments,
    /// The parameters that `split_off` has left out of this step.
    left_out: Vec<usize>,
    /// The other trained parameters for which it has no gradient.
    unreached: Vec<usize>,
    /// Those of `left_out` whose gradients count in the norm.
    foreign: Vec<usize>,
    /// For each of the layout's running states, whether its passes have changed it.
    moved: Vec<bool>,
    /// A loss or a gradient of its own is not finite. Gradients are searched only if the step could end the run.
    is_bad: bool,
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
    /// Each running statistic becomes that of the lowest rank whose samples have changed it.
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
            // Every rank must come to `join`, which then fails on all.
            let ready = self.model.check_ready();
            ranks.agree(Call::Wrap, ready)?;
            self.join(Origin::Mapped)?;
        }
        let layout = self.layout.clone().expect("the model has joined");
        let (mut optim, mut rate) = (optim.parts(), lr.into_rate());
        // Another rank may be in `unscale`. If this one has gradients, that mean would lack them, so it must fail.
        ranks.set_awaiting_step(self.number, !grads.losses.is_empty());
        self.model.note_step();
        let (weights, stepper) = self.model.parts_mut();
        stepper.statistics.repair(
            weights.module,
            grads.take_statistics(),
            &stepper.scaler.device,
        );
        let failure = lock(&ranks.norm_failure).take();
        let note =
            failure.map_or_else(|| self.prepare(&layout, &optim, &mut rate, &mut grads), Err);
        let call = Call::Step { model: self.number };
        let notes = ranks.agree(call, note);
        ranks.set_awaiting_step(self.number, false);
        let averaged = notes.and_then(|notes| {
            let coverage = self.average(&ranks, &layout, &notes, &mut grads)?;
            self.share_states(&ranks, &layout, &notes)?;
            Ok((notes, coverage))
        });
        let (weights, stepper) = self.model.parts_mut();
        let (notes, coverage) = averaged.inspect_err(|_| stepper.recover(weights))?;
        let bad = notes.iter().enumerate().filter(|(_, note)| note.is_bad);
        stepper.scaler.blame(bad.map(|(rank, _)| rank).collect());

        log::trace!("the gradients are averaged");
        self.steps += 1;
        self.losses.clone_from(&grads.losses);
        let loss = pooled_loss(&notes);
        let stepped = match self.shard.is_some() {
            true => self.update_shard(&ranks, &mut optim, rate, grads, &coverage, loss),
            false => self.update_whole(&ranks, optim, rate, grads),
        }?;
        self.states = alike::values_of(&*self.model, &layout.states);
        // The program may have seeded all ranks alike again.
        random::set_apart(ranks.rank, &ranks.device);
        stepped.and_then(|()| self.model.scaler().check())
    }

    /// Gives each running state that has changed anywhere its value from one rank.
    fn share_states(&mut self, ranks: &Ranks, layout: &Layout, notes: &[Note]) -> Result<()> {
        let mut by_root = BTreeMap::<_, HashSet<_>>::new();
        for (at, id) in layout.states.iter().enumerate() {
            // Without samples, a rank only follows the others.
            let precedence = |(_, note): &(usize, &Note)| (note.samples == 0, !note.moved[at]);
            let root = notes.iter().enumerate().min_by_key(precedence);
            if let Some((root, _)) = root.filter(|_| notes.iter().any(|note| note.moved[at])) {
                by_root.entry(root).or_default().insert(*id);
            }
        }
        let working = self.model.parts_mut().0.module;
        for (root, ids) in by_root {
            *working = alike::broadcast(working.clone(), |it| ids.contains(&it.id), root, ranks)?;
        }
        Ok(())
    }

    /// All that can fail on one rank alone before anything has changed. It brings `grads` to the current scale.
    fn prepare(
        &mut self,
        layout: &Layout,
        optim: &OptimizerMut,
        rate: &mut Rate,
        grads: &mut ScaledGradients,
    ) -> Result<Note> {
        if !layout.states.is_empty() {
            // `valid` takes in the updates that are still pending.
            let _ = M::valid(&self.model);
        }
        let moved = changed(
            &self.states,
            &alike::values_of(&*self.model, &layout.states),
        )?;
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
            moved,
            ..Note::default()
        };
        let count = grads.count.unwrap_or(Count::new(1, 1));
        let Some(loss) = mean_loss(&grads.losses, grads.samples()).filter(|_| count.divisor > 0)
        else {
            grads.entries.clear();
            return Ok(note);
        };

        let mut numbers = vec![loss, scaler.scale()];
        numbers.extend(grads.scale.clone());
        let numbers = read_floats(Tensor::cat(numbers, 0))?;
        (note.samples, note.divisor, note.loss) = (count.samples, count.safe_divisor, numbers[0]);
        keep_bad_originals(grads)?;
        note.is_bad = !note.loss.is_finite();
        if !note.is_bad && scaler.may_give_up()? {
            let found = Summary::of_plain(grads.own().filter_map(|it| it.grad.clone()).collect())?;
            note.is_bad = found.iter().any(|it| it.peak > FINITE_BITS);
        }
        let factor = count.safe_divisor as f64 / count.divisor as f64 / f64::from(numbers[1]);
        if count.safe_divisor != count.divisor || numbers.get(2) != Some(&numbers[1]) {
            grads.divide(factor)?;
        }
        let mut has_gradient = vec![None; params.len()];
        for entry in &grads.entries {
            match layout.table.index_of(entry.param.id) {
                Some(at) if entry.is_foreign => {
                    note.foreign.extend(entry.grad.as_ref().map(|_| at))
                }
                Some(at) => has_gradient[at] = Some(entry.grad.is_some()),
                None => {}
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
        let samples = notes.iter().map(|it| it.samples).sum();
        let with_data: Vec<_> = notes
            .iter()
            .filter(|it| it.divisor > 0 && samples > 0)
            .collect();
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
        let mut wanted: Vec<_> = holders.iter().map(|it| *it > Some(0)).collect();
        with_data
            .iter()
            .flat_map(|note| &note.foreign)
            .for_each(|at| wanted[*at] = true);

        let tensors = grads.take_by_index(&layout.table);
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
        for (at, grad) in means.into_iter().enumerate() {
            let (param, has_gradient, is_foreign) =
                (params[at].clone(), wanted[at], holders[at].is_none());
            grads.entries.push(Entry {
                grad,
                is_foreign,
                ..Entry::new(&param)
            });
            coverage.extend((!is_foreign).then_some(Coverage {
                param,
                has_gradient,
            }));
        }
        let value = from_floats(vec![pooled_loss(notes)], self.model.scaler().device());
        grads.losses = Vec::from_iter((samples > 0).then_some(Loss { value, samples }));
        let divisor = notes.iter().map(|it| it.divisor).sum();
        grads.count = (samples > 0).then(|| Count::new(samples, divisor));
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
        let shard = self.shard.as_ref().expect("the state is sharded");
        ranks.agree(
            Call::Transfer,
            shard.cut(optim).and_then(|()| optim.hold_waiting()),
        )?;
        let (shard, model) = self.withdraw_shard();
        let (whole, stepper) = model.parts_mut();
        stepper.statistics.keep(whole.module);
        let statistics = statistics::values(whole.module, &stepper.scaler.device);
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
            statistics,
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
