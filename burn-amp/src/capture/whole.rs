//! The whole step of a model on one device, as one graph.
//!
//! The weights, the running states and the stores are overwritten where they lie. The scale, the records and the counts are few, and
//! are copied in and out around each replay. So the scaler and the schedule have ordinary tensors, and work as they always do.

use std::sync::Arc;

use burn::backend::DispatchTensor;
use burn::module::Module;
use burn::tensor::{ExecutionError, Tensor};
use burn_amp_core::extension::launch::coincide;
use burn_amp_core::extension::{self, Buffers, Route, Tensors, spec};
use burn_cubecl::tensor::CubeTensor;

use super::batch::Batch;
use super::passes::{Passes, Script};
use super::update::{halt, only_states};
use crate::device::graph::Graph;
use crate::device::queue::{buffers_of, check_all, spec_of, tensors_of};
use crate::error::Result;
use crate::gradients::mean_loss;
use crate::ops::{Resident, Update, next, shelf};
use crate::optim::any::{OptimizerMut, Rule};
use crate::optim::average::Counter;
use crate::parallel::Replica;
use crate::params::flat::Flat;
use crate::precision::MixedPrecision;
use crate::scale::Rate;
use crate::scale::rule::POSITION_WORD;
use crate::step::{Outline, Runner, Weights};

pub struct Whole {
    graph: Graph,
    pub passes: Passes,
    outline: Outline,
    resident: Resident,
    /// The scale, two records and the [`counters`].
    inputs: Buffers,
    /// The record, the scale, the loss and the counters.
    outputs: Buffers,
    stores: Buffers,
}

/// The tensors of an optimizer that each step replaces.
fn counters<'a>(optim: &'a mut OptimizerMut) -> Vec<&'a mut DispatchTensor> {
    let mut counters = Vec::new();
    if let Rule::Fused(fused) = &mut optim.rule {
        counters.extend(&mut fused.state.steps);
    }
    if let Some(average) = &mut optim.average {
        if let Counter::OnDevice(steps) = &mut average.steps {
            counters.push(steps);
        }
        counters.extend(&mut average.since);
        counters.extend(average.statistics.as_mut().map(|it| &mut it.values));
    }
    counters
}

/// Returns the old ones.
fn replace_counters(
    optim: &mut OptimizerMut,
    new: impl IntoIterator<Item = DispatchTensor>,
) -> Tensors {
    let pairs = counters(optim).into_iter().zip(new);
    pairs
        .map(|(old, new)| std::mem::replace(old, new))
        .collect()
}

/// The stores that an update overwrites.
pub fn stores<'a, M: Module>(
    model: &'a mut MixedPrecision<M>,
    optim: OptimizerMut<'a>,
) -> Vec<&'a mut Flat> {
    let Rule::Fused(fused) = optim.rule else {
        return Vec::new();
    };
    let masters = model
        .parts_mut()
        .0
        .masters
        .store_mut(fused.recipe.as_ref().is_ok_and(|it| it.compact));
    let averages = optim.average.map(|it| &mut it.flat);
    [masters, &mut fused.state.moments]
        .into_iter()
        .chain(averages)
        .collect()
}

/// Their buffers, which stay where they are from here on.
pub fn pinned<M: Module>(
    model: &mut MixedPrecision<M>,
    optim: &mut OptimizerMut,
) -> Result<Buffers> {
    let (device, mut tensors) = (model.scaler().device().clone(), Vec::new());
    for store in stores(model, optim.reborrow()) {
        tensors.extend(store.pin(&device)?);
    }
    Ok(buffers_of(tensors)?)
}

/// The step after the passes of `replica`, from the scale and the records in `inputs`. Returns [`Whole::outputs`].
fn update<M: Module>(
    model: &mut MixedPrecision<M>,
    optim: &mut OptimizerMut,
    (inputs, resident): (&[CubeTensor], Resident),
    mut replica: Replica<M>,
) -> Result<(Outline, Buffers)> {
    let run = move |mut op: Update, inputs: Tensors| {
        if extension::route(&op, &inputs[0]) != Route::Kernels {
            let problem = "it allows too few buffers or threads for the update's kernels, which a captured step needs";
            return Err(ExecutionError::with_context(problem));
        }
        (op.resident, op.check.position) = (Some(resident.0.clone()), None);
        extension::run(op, inputs)
    };
    let (grads, module) = (std::mem::take(&mut replica.grads), &mut M::clone(&replica));
    drop(replica);
    let (losses, samples) = (grads.losses.clone(), grads.samples());
    let mut inputs = tensors_of(inputs.to_vec())?.into_iter();
    let [scale, shared, own] = next(&mut inputs);
    let (Weights { masters, .. }, stepper) = model.parts_mut();

    let own_counters = replace_counters(optim, inputs);
    let state = (Tensor::from_dispatch(scale), [shared, own]);
    let stepped = stepper.rehearse(
        state,
        Runner(Arc::new(run)),
        optim.reborrow(),
        Weights { module, masters },
        grads,
    );
    let new_counters = replace_counters(optim, own_counters);

    let (outline, left) = stepped?;
    let loss = mean_loss(&losses, samples).map(Tensor::into_dispatch);
    let outputs = left.into_iter().chain(loss).chain(new_counters);
    Ok((outline, buffers_of(outputs.collect())?))
}

/// Room for the scale, the records and `counters`, with a record that lets no step change anything.
fn halted<M: Module>(model: &MixedPrecision<M>, counters: Tensors) -> Result<Buffers> {
    let scaler = &model.scaler().stepper.scaler;
    let record = scaler.latest().words.tensor();
    let state = vec![scaler.scale().into_dispatch(), record.clone(), record];
    let mut given = buffers_of([state, counters].concat())?;
    only_states(&mut given[1..3]);
    let inputs = shelf::copies(&given);
    halt(&inputs[1]);
    check_all(&inputs)?;
    Ok(inputs)
}

impl Whole {
    /// Changes nothing, but for the running states on the stage. The optimizer's state is made, as by a skipped step.
    pub fn record<M: Module, B: Batch>(
        script: &Script<M, B>,
        model: &mut MixedPrecision<M>,
        optim: &mut OptimizerMut,
    ) -> Result<Self> {
        let inputs = halted(model, Vec::new())?;
        let first =
            |replica| update(model, optim, (&inputs, Resident::default()), replica).map(drop);
        let mut passes = Passes::new(script, first)?;

        let inputs = halted(
            model,
            counters(optim).into_iter().map(|it| it.clone()).collect(),
        )?;
        let stores = pinned(model, optim)?;
        passes.scale = inputs[0].clone();
        let rest = |replica, resident: &Resident| {
            update(model, optim, (&inputs, resident.clone()), replica)
        };
        let kept = [&stores[..], &inputs].concat();
        let (graph, resident, (outline, outputs)) = passes.record(script, &kept, rest)?;
        Ok(Self {
            graph,
            passes,
            outline,
            resident,
            inputs,
            outputs,
            stores,
        })
    }

    /// Whether the optimizer's state is still where, and as large as, it was recorded.
    pub fn holds(&self, stores: &Buffers, optim: &mut OptimizerMut) -> bool {
        let counters = counters(optim).into_iter().map(|it| spec(it));
        stores.len() == self.stores.len()
            && stores
                .iter()
                .zip(&self.stores)
                .all(|(now, then)| coincide(now, then))
            && counters.eq(self.inputs[3..].iter().map(spec_of))
    }

    /// The weights and the running states of `model` are on the stage. `loss` is set once the graph has been replayed.
    pub fn replay<M: Module>(
        &mut self,
        (model, optim): (&mut MixedPrecision<M>, &mut OptimizerMut),
        (batch, rate): (&Tensors, Rate),
        loss: &mut Option<Tensor<1>>,
    ) -> Result<()> {
        let (weights, stepper) = model.parts_mut();
        stepper.replay(&self.outline, rate, |state, upcoming, lrs| {
            let counted = counters(optim).into_iter().map(|it| it.clone());
            let mut given = buffers_of(
                state
                    .into_iter()
                    .chain(counted)
                    .chain(batch.clone())
                    .collect(),
            )?;
            only_states(&mut given[1..3]);
            let (fixed, fresh) = (
                [&self.inputs[..], &self.passes.inputs].concat(),
                shelf::like(&self.outputs),
            );
            shelf::copy(&given, &fixed);
            if let Some(position) = upcoming.position {
                shelf::write(&fixed[2], POSITION_WORD, vec![position]);
            }
            self.resident.write(lrs, upcoming.first, None);
            // A graph does not ask whether its inputs were written.
            check_all(given.iter().chain(&fixed).chain(&fresh))?;
            self.passes.replay(&self.graph, weights.module)?;

            shelf::copy(&self.outputs, &fresh);
            let mut outputs = tensors_of(fresh)?.into_iter();
            let [record, scale, mean] = next(&mut outputs);
            replace_counters(optim, outputs);
            *loss = Some(Tensor::from_dispatch(mean));
            Ok([record, scale])
        })
    }
}
