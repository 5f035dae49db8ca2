//! One device's passes as a graph of their own, whose gradients then meet the other devices'.

use burn::module::Module;
use burn::tensor::Tensor;
use burn_amp_core::extension::Buffers;

use super::batch::Batch;
use super::passes::{Passes, Script};
use super::stage::settled_values;
use crate::device::graph::Graph;
use crate::device::queue::{buffers_of, check_all, tensors_of};
use crate::error::Result;
use crate::gradients::ScaledGradients;
use crate::ops::shelf;
use crate::parallel::Replica;
use crate::params::statistics::Statistics;
use crate::params::walk;

pub struct PassesGraph {
    graph: Graph,
    pub passes: Passes,
    /// Over the memory that each replay writes.
    grads: ScaledGradients,
    losses: Buffers,
}

impl PassesGraph {
    pub fn record<M: Module, B: Batch>(script: &Script<M, B>) -> Result<Self> {
        script.stage.take_in(&settled_values::<M>(script.replica))?;
        let passes = Passes::new(script, |replica| replica.grads.check_fault())?;
        let rest = |replica: Replica<M>, (): &()| {
            // The update cannot see what the statistics were before the last part. With several devices an ordinary step cannot either.
            if replica.is_alone() {
                let (earlier, device) = (
                    replica.grads.clone().take_statistics(),
                    replica.device().clone().inner(),
                );
                Statistics::default().repair(&*replica, earlier, &device);
            }
            Ok(replica.grads)
        };
        let (graph, (), grads) = passes.record(script, &[], rest)?;
        let losses = grads
            .losses
            .iter()
            .map(|it| it.value.clone().into_dispatch());
        let losses = buffers_of(losses.collect())?;
        Ok(Self {
            graph,
            passes,
            grads,
            losses,
        })
    }

    /// The gradients hold until the next replay. The exchange copies them, and all else in them is a copy.
    pub fn replay<M: Module, B: Batch>(
        &mut self,
        script: &Script<M, B>,
    ) -> Result<ScaledGradients> {
        let (module, states): (&M, _) = (script.replica, &script.stage.states);
        if self.passes.is_due() {
            self.passes.probe(script)?;
        }
        let (scale, mut before) = (script.replica.scale(), settled_values(module));
        script.stage.take_in(&before)?;
        let given =
            buffers_of([vec![scale.clone().into_dispatch()], script.tensors.clone()].concat())?;
        let fixed = [
            std::slice::from_ref(&self.passes.scale),
            &self.passes.inputs,
        ]
        .concat();
        let outputs = [&states.buffers[..], &self.losses].concat();
        let fresh = shelf::like(&outputs);
        shelf::copy(&given, &fixed);
        check_all(fixed.iter().chain(&fresh))?;
        self.passes.replay(&self.graph, module)?;

        shelf::copy(&outputs, &fresh);
        let (mut outputs, mut grads) = (tensors_of(fresh)?.into_iter(), self.grads.clone());
        // Clones share their running states.
        walk::replace(module.clone(), &states.named(&mut outputs));
        for (loss, value) in grads.losses.iter_mut().zip(outputs) {
            loss.value = Tensor::from_dispatch(value);
        }
        for entry in grads.entries.iter_mut().filter(|it| it.earlier.is_some()) {
            entry.earlier = before.remove(&entry.param.id);
        }
        grads.scale = grads.scale.map(|_| scale);
        Ok(grads)
    }
}
