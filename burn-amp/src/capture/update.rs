//! The update as a graph of its own, after the devices have exchanged their gradients.

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::ExecutionError;
use burn_amp_core::extension::launch::{coincide, share_a_buffer, view};
use burn_amp_core::extension::{self, Buffers, Fallible, Op, Route, Tensors};
use burn_cubecl::tensor::CubeTensor;

use crate::device::graph::Graph;
use crate::device::queue::{buffers_of, check_all, spec_of, tensors_of};
use crate::error::{Error, Result};
use crate::ops::{Check, Decision, Resident, Update, shelf};
use crate::scale::rule::{DIVERGED_WORD, POSITION_WORD, STATE_WORDS};

/// Cuts off what the next step does not read of each record, so that all have one length.
pub fn only_states(records: &mut [CubeTensor]) {
    for record in records {
        *record = view(
            record,
            &record.handle,
            0,
            [STATE_WORDS].into(),
            record.dtype,
        );
    }
}

/// A step after a divergence launches all that any step does, and changes nothing. So it serves as a rehearsal.
pub fn halt(record: &CubeTensor) {
    shelf::write(record, DIVERGED_WORD, vec![1]);
}

pub struct UpdateGraph {
    graph: Graph,
    op: Update,
    resident: Resident,
    inputs: Buffers,
    /// The inputs that it overwrites where they lie. It works on copies of the others.
    in_place: Range<usize>,
    outputs: Buffers,
}

/// What [`extension::run`] does, through the `kept` graph if that holds, and else through a new one. Weights that are on the `stage` are
/// overwritten.
pub fn run(
    kept: &mut Option<UpdateGraph>,
    stage: &[CubeTensor],
    mut op: Update,
    inputs: Tensors,
) -> Fallible<Tensors> {
    if extension::route(&op, &inputs[0]) != Route::Kernels {
        return extension::run(op, inputs);
    }
    let (position, mut given) = (op.check.position.take(), buffers_of(inputs)?);
    check_all(&given)?;
    only_states(&mut given[2..4]);
    let first_weight = Check::FIXED_INPUTS + op.check.grads;
    let first_store = first_weight + op.targets.len();
    let mut buffers: Vec<_> = stage.iter().collect();
    buffers.dedup_by(|next, earlier| share_a_buffer(next, earlier));
    let is_staged = |weight| buffers.iter().any(|it| share_a_buffer(it, weight));
    let are_staged = given[first_weight..first_store].iter().all(is_staged);
    let counters = if op.averaging.is_some() { 3 } else { 1 };
    let in_place = [first_store, first_weight][usize::from(are_staged)]..given.len() - counters;

    let replayed = (|| {
        let graph = match kept.take().filter(|it| it.holds(&op, &given, &in_place)) {
            Some(graph) => graph,
            None => UpdateGraph::record(&op, &given, in_place)?,
        };
        kept.insert(graph).replay(op, position, &given)
    })();
    replayed.map_err(|error| match error {
        Error::Execution { message } => ExecutionError::with_context(message),
        other => ExecutionError::with_context(other.to_string()),
    })
}

/// Copies of `buffers`, but for those `in_place`. The copies are yet to be written.
fn with_room(buffers: &[CubeTensor], in_place: &Range<usize>) -> Buffers {
    let [before, after] = [&buffers[..in_place.start], &buffers[in_place.end..]].map(shelf::like);
    [&before, &buffers[in_place.clone()], &after].concat()
}

impl UpdateGraph {
    fn holds(&self, op: &Update, given: &[CubeTensor], in_place: &Range<usize>) -> bool {
        Arc::ptr_eq(&op.targets, &self.op.targets)
            && (op.check, op.decision.is_some()) == (self.op.check, self.op.decision.is_some())
            && *in_place == self.in_place
            && given
                .iter()
                .map(spec_of)
                .eq(self.inputs.iter().map(spec_of))
            && in_place
                .clone()
                .all(|at| coincide(&given[at], &self.inputs[at]))
    }

    fn record(op: &Update, given: &[CubeTensor], in_place: Range<usize>) -> Result<Self> {
        let inputs = with_room(given, &in_place);
        shelf::copy(given, &inputs);
        halt(&inputs[2]);
        let undecided = |decision: &Decision| Decision {
            state: vec![[0; 4]; STATE_WORDS],
            ..decision.clone()
        };
        let op = Update {
            decision: op.decision.as_ref().map(undecided),
            ..op.clone()
        };
        let launch = |resident: &Resident| {
            let resident = Some(resident.0.clone());
            Ok(Update {
                resident,
                ..op.clone()
            }
            .launch(inputs.clone())?)
        };
        let (graph, resident, outputs) = Graph::record(&given[0].device, inputs.clone(), launch)?;
        Ok(Self {
            graph,
            op,
            resident,
            inputs,
            in_place,
            outputs,
        })
    }

    fn replay(&self, op: Update, position: Option<u32>, given: &[CubeTensor]) -> Result<Tensors> {
        // The outputs have the record and the scale where the inputs have all that is checked.
        let gap = Check::FIXED_INPUTS + op.check.grads - 2;
        let fresh = with_room(
            &self.outputs,
            &(self.in_place.start - gap..self.in_place.end - gap),
        );
        shelf::copy(given, &self.inputs);
        if let Some(position) = position {
            shelf::write(&self.inputs[3], POSITION_WORD, vec![position]);
        }
        self.resident.write(op.lrs, op.first_position, op.decision);
        check_all(self.inputs.iter().chain(&fresh))?;
        self.graph.replay()?;
        shelf::copy(&self.outputs, &fresh);
        Ok(tensors_of(fresh)?)
    }
}
