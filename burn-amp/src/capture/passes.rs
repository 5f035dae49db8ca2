//! One device's forward and backward passes on fixed memory, and the checks that a graph can stand for them.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::backend::DispatchTensor;
use burn::module::Module;
use burn::tensor::{ExecutionError, Tensor};
use burn_amp_core::extension::{Buffers, Tensors};
use burn_amp_core::norms::{Request, Tallies, Tally, add_tallies, request, tallies};
use burn_cubecl::tensor::CubeTensor;

use super::batch::{Batch, contents, refilled};
use super::parts::{self, LossOf, Part};
use super::stage::{Stage, settled_values};
use crate::device::graph::Graph;
use crate::device::opmath::Draws;
use crate::device::queue::{buffers_of, check_all, spec_of, tensors_of};
use crate::device::trace::Trace;
use crate::error::{Error, Result, Uncapturable, panic_text};
use crate::ops::shelf;
use crate::parallel::Replica;
use crate::params::{Values, walk};

/// The closure is checked again after 1, 2, 4 and so on replays, and from here on at this interval.
const CHECK_EVERY: u64 = 1024;

/// What a read fails with while the closure is checked.
const NO_VALUE: &str =
    "this tensor belongs to a captured step, and has no value that the host could read";

/// What the passes are made of.
pub struct Script<'a, M, B> {
    pub replica: &'a Replica<M>,
    pub stage: &'a Stage,
    pub parts: &'a [Part<B>],
    /// Those of `parts`.
    pub tensors: &'a Tensors,
    pub loss_of: &'a LossOf<'a, M, B>,
}

pub struct Passes {
    pub scale: CubeTensor,
    /// The batch's tensors.
    pub inputs: Buffers,
    draws: Draws,
    trace: Trace,
    /// What each replay adds to the counts that the norms keep on the host.
    tallies: Tallies,
    /// Those that they keep on the device, summed over the replays since the latest [`flush`](Self::flush).
    rejected: Vec<(String, CubeTensor)>,
    replays: u64,
    flushed_at: u64,
}

/// Gives a module its running states back, which all its clones share.
struct Restore<'a, M: Module>(&'a M, Values);

impl<M: Module> Drop for Restore<'_, M> {
    fn drop(&mut self) {
        if !self.1.is_empty() {
            let _ = self.0.valid();
            walk::replace(self.0.clone(), &self.1);
        }
    }
}

impl Passes {
    /// Runs the passes until they have settled, and checks them. `first` goes on from their first run. The model stays as it is,
    /// but not the running states on the stage.
    pub fn new<M: Module, B: Batch>(
        script: &Script<M, B>,
        first: impl FnOnce(Replica<M>) -> Result<()>,
    ) -> Result<Self> {
        let given = [
            vec![script.replica.scale().into_dispatch()],
            script.tensors.clone(),
        ];
        let given = buffers_of(given.concat())?;
        let mut inputs: Buffers = given.iter().map(shelf::laid_out_like).collect();
        shelf::copy(&given, &inputs);
        check_all(&inputs)?;
        let scale = inputs.remove(0);
        let mut passes = Self {
            draws: Draws::on_device_of(&scale),
            scale,
            inputs,
            trace: Trace::default(),
            tallies: Tallies::new(),
            rejected: Vec::new(),
            replays: 0,
            flushed_at: 0,
        };
        let (_, mut counted, ()) = passes.perform(script, false, first)?;
        let layers = counted.iter_mut();
        let (paths, counts): (Vec<_>, Tensors) = layers
            .filter_map(|(path, it)| Some((path.clone(), it.rejected.take()?.into_dispatch())))
            .unzip();
        passes.rejected = paths
            .into_iter()
            .zip(shelf::copies(&buffers_of(counts)?))
            .collect();
        passes.tallies = counted;

        // The first run may have initialized a lazy parameter of another module, and has made the norms' counts.
        passes.trace = passes.perform(script, false, |_| Ok(()))?.0;
        if let Some((shape, dtype)) = &passes.trace.upload {
            let problem = format!(
                "the closure uploads {} data of shape {:?} from the host, as `from_data` does, and with autodiff `full`. Make that \
                 tensor before the closure, pass it in the batch, or compute it from `ones`",
                dtype.name(),
                shape.as_slice()
            );
            return Err(Error::capture(Uncapturable::Upload, problem));
        }
        // Another module's running states must be found out before a probe can ruin them.
        passes.rehearse(script, |_| Ok(()))?;
        passes.probe(script)?;
        Ok(passes)
    }

    /// Runs the passes, and then `rest`, and writes the new running states over the old. In a probe all inputs are lost, so nothing is
    /// launched, and any read fails.
    fn perform<M: Module, B: Batch, T>(
        &self,
        script: &Script<M, B>,
        is_probe: bool,
        rest: impl FnOnce(Replica<M>) -> Result<T>,
    ) -> Result<(Trace, Tallies, T)> {
        let (Stage { weights, states }, real): (_, &M) = (script.stage, script.replica);
        let _restore = Restore(real, states.select(&settled_values(real)));
        let rejected = self.rejected_counts();
        let fixed = [
            std::slice::from_ref(&self.scale),
            &weights.buffers,
            &states.buffers,
            &rejected,
            &self.inputs,
        ]
        .concat();
        let specs = fixed.iter().map(spec_of).collect();
        let make = move || match is_probe {
            true => Err(ExecutionError::with_context(NO_VALUE)),
            false => Ok(fixed.clone()),
        };
        let run = |tensors: Tensors| {
            let mut tensors = tensors.into_iter();
            let [scale] = crate::ops::next(&mut tensors).map(Tensor::from_dispatch);
            let mut values = weights.named(&mut tensors);
            values.extend(states.named(&mut tensors));
            let module = walk::replace(request(real.clone(), Request::SeparateCounts), &values);
            drop(values);
            add_tallies(&module, self.with_rejected(Tallies::new(), &mut tensors));
            let part = |part: &Part<B>| {
                let own = tensors.by_ref().take(contents(&part.batch).tensors.len());
                Part {
                    batch: refilled(&part.batch, own.collect()),
                    ..*part
                }
            };
            let (parts, mut replica) = (
                script.parts.iter().map(part).collect(),
                script.replica.with(module, scale),
            );
            let passes = AssertUnwindSafe(|| parts::run(&mut replica, parts, script.loss_of));
            // As in an ordinary step, where the other ranks must hear of it.
            let panicked = |panic: Box<_>| Error::Replica {
                rank: script.replica.rank(),
                message: format!("it panicked: {}", panic_text(&*panic)),
            };
            catch_unwind(passes).map_err(panicked)?.map(|()| replica)
        };
        let (served, traced) = self
            .draws
            .serve(|| Trace::of(&self.scale.device, (specs, make), run));
        let (trace, replica) = traced?;
        let replica = replica?;
        let module = M::clone(&replica);
        let output = rest(replica)?;
        let counted = tallies(&module);
        if !is_probe {
            states.take_in(&settled_values(&module))?;
            let counts = self
                .rejected
                .iter()
                .filter_map(|it| counted.get(&it.0)?.rejected.clone());
            shelf::copy(
                &buffers_of(counts.map(Tensor::into_dispatch).collect())?,
                &rejected,
            );
        }
        if !is_probe && served != trace.random_operations {
            let problem = "the closure draws random numbers, and every replay would draw the same, since a GPU ran an operation before \
                `burn_amp::install` was called. Call that at the start of `main`, and leave Fusion's `max_explorations` unset";
            return Err(Error::capture(Uncapturable::Device, problem));
        }
        Ok((trace, counted, output))
    }

    fn with_rejected(
        &self,
        mut tallies: Tallies,
        counts: &mut impl Iterator<Item = DispatchTensor>,
    ) -> Tallies {
        for ((path, _), counts) in self.rejected.iter().zip(counts) {
            tallies.entry(path.clone()).or_default().rejected = Some(Tensor::from_dispatch(counts));
        }
        tallies
    }

    fn rehearse<M: Module, B: Batch, T>(
        &self,
        script: &Script<M, B>,
        rest: impl FnOnce(Replica<M>) -> Result<T>,
    ) -> Result<T> {
        let (trace, _, output) = self.perform(script, false, rest)?;
        self.expect(&trace).map(|()| output)
    }

    /// Fails if the closure reads, or no longer does what it did.
    pub fn probe<M: Module, B: Batch>(&self, script: &Script<M, B>) -> Result<()> {
        match self.perform(script, true, |_| Ok(())) {
            Err(Error::Replica { message, .. }) if message.contains(NO_VALUE) => {
                let problem = "the closure reads a tensor, as `into_scalar`, `into_data` and printing do, and a replay would not. Read the \
                    loss that `run` returns, and make a choice on the device, as with `mask_where`";
                Err(Error::capture(Uncapturable::Read, problem))
            }
            performed => self.expect(&performed?.0),
        }
    }

    fn expect(&self, trace: &Trace) -> Result<()> {
        let Some(difference) = self.trace.difference(trace) else {
            return Ok(());
        };
        let mut problem = format!(
            "the closure branches on the host, or uses a value that changes there, and a replay would not follow: {difference}. Pass what \
             changes in the batch, as a tensor. Any other module that it calls must be in `valid()` mode"
        );
        if self.replays > 1 {
            let since = (self.replays / 2).min(CHECK_EVERY);
            problem += &format!(
                ". Up to {since} of the latest steps have been replayed without that change"
            );
        }
        Err(Error::capture(Uncapturable::Branch, problem))
    }

    /// The graph of the passes and of `rest`. That overwrites `kept`, and must leave it as it was in a rehearsal.
    pub fn record<M: Module, B: Batch, A: Default, T>(
        &self,
        script: &Script<M, B>,
        kept: &[CubeTensor],
        mut rest: impl FnMut(Replica<M>, &A) -> Result<T>,
    ) -> Result<(Graph, A, T)> {
        let Stage { weights, states } = script.stage;
        let kept = [
            kept,
            &weights.buffers,
            &states.buffers,
            &self.rejected_counts(),
        ]
        .concat();
        let recorded = Graph::record(&self.scale.device, kept, |attempt| {
            self.rehearse(script, |replica| rest(replica, attempt))
        })?;
        self.clear_rejected();
        Ok(recorded)
    }

    fn rejected_counts(&self) -> Buffers {
        self.rejected.iter().map(|it| it.1.clone()).collect()
    }

    fn clear_rejected(&self) {
        for (_, counts) in &self.rejected {
            shelf::write(counts, 0, vec![0; counts.meta.num_elements()]);
        }
    }

    /// Whether the closure should be [probed](Self::probe) before the next replay.
    pub fn is_due(&self) -> bool {
        self.replays.is_power_of_two()
            || self.replays > 0 && self.replays.is_multiple_of(CHECK_EVERY)
    }

    /// Replays its `graph`, whose inputs have been written, for `module`.
    pub fn replay(&mut self, graph: &Graph, module: &impl Module) -> Result<()> {
        self.draws.renew()?;
        graph.replay()?;
        self.replays += 1;
        if self.tallies.values().any(|it| it.fallbacks > 0) {
            add_tallies(module, self.tallies.clone());
        }
        Ok(())
    }

    /// Gives the norms of `module` what the device has counted.
    pub fn flush(&mut self, module: &impl Module) -> Result<()> {
        if self.rejected.is_empty() || self.flushed_at == self.replays {
            return Ok(());
        }
        let copies = shelf::copies(&self.rejected_counts());
        check_all(&copies)?;
        let on_device = |(path, it): (&String, &Tally)| {
            (
                path.clone(),
                Tally {
                    fallbacks: 0,
                    ..it.clone()
                },
            )
        };
        let tallies = self.tallies.iter().map(on_device).collect();
        add_tallies(
            module,
            self.with_rejected(tallies, &mut tensors_of(copies)?.into_iter()),
        );
        self.clear_rejected();
        self.flushed_at = self.replays;
        Ok(())
    }
}
