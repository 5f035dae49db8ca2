//! The launches of one segment, and how they run.

use std::collections::{HashMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::tensor::ExecutionError;
use burn_cubecl::CubeDevice;
use burn_cubecl::fusion::FallbackOperation;
use burn_fusion::stream::ScalarId;
use burn_ir::{OperationIr as Op, ScalarIr, TensorError, TensorId, TensorIr};

use super::fusers::Fusers;
use super::kinds::{Kind, consumed, is_half, kind, place};
use super::ledger::Ledger;
use super::rewrite::{NAN, NEARLY_INFINITE, OwnTensor, Rewriter, UNITY};
use super::rounding::{Circumstances, Legacy, Rounding};
use super::schedule::{Launch, schedule};

use super::tensors::{Context, mend_strides, real_id, take};
use super::unfused::{Operations, Originals, Unfused};
use crate::error::panic_text;

pub struct SegmentPlan {
    own: Vec<OwnTensor>,
    /// Each input that has a twin, and the id that the nodes know the twin by.
    twins: Vec<(TensorId, TensorId)>,
    /// The inputs whose legacy ends here.
    settled: Vec<TensorId>,
    /// The tensors that nothing reads or needs afterwards.
    unread: Vec<TensorId>,
    launches: Vec<Launch>,
    /// The half results that are not rounded.
    wide: Vec<TensorId>,
    /// For the half tensors that outlive the segment, with the ids of their twins.
    legacies: Vec<(TensorId, Legacy, Option<TensorId>)>,
}

/// The indices of the operations that compute, in the program's order and in groups that share no tensor. Burn gives
/// us such groups together at a sync and apart otherwise, which must not change a bit.
fn related(ops: &[Op]) -> Vec<Vec<usize>> {
    let mut order: Vec<_> = (0..ops.len()).collect();
    order.retain(|at| kind(&ops[*at]) != Kind::Bookkeeping);
    order.sort_by_key(|at| place(&ops[*at]));
    let mut groups: Vec<(Vec<usize>, HashSet<TensorId>)> = Vec::new();
    for at in order {
        let mut tensors: HashSet<_> = ops[at].nodes().iter().map(|it| it.id).collect();
        let mut members = vec![at];
        for (others, theirs) in
            Vec::from_iter(groups.extract_if(.., |it| !it.1.is_disjoint(&tensors)))
        {
            members.extend(others);
            tensors.extend(theirs);
        }
        members.sort_by_key(|at| place(&ops[*at]));
        groups.push((members, tensors));
    }
    groups.sort_by_key(|it| place(&ops[it.0[0]]));
    groups.into_iter().map(|it| it.0).collect()
}

impl SegmentPlan {
    pub fn new(segment: &Operations, given: &Circumstances, device: &CubeDevice) -> Self {
        let (ops, fusers) = (&segment.ops, Fusers::new(device));
        let nodes = ops.iter().flat_map(|it| it.nodes());
        let tensors: HashMap<_, _> = nodes.map(|it| (it.id, it)).collect();
        let freed: HashSet<_> = ops.iter().flat_map(consumed).collect();
        let mut survivors: HashSet<_> = tensors.keys().copied().collect();
        survivors.retain(|id| !freed.contains(id));

        // CUDA keeps every rounding. A shader compiler may drop a cast to half that a cast back follows, as Mesa 26 does.
        let is_cuda = cfg_select! {
            feature = "cuda" => matches!(device, CubeDevice::Cuda(_)),
            _ => false,
        };
        let mut rewriter = Rewriter::default();
        rewriter.drops_roundings = !is_cuda;
        let twinned = given.legacies.iter().filter(|it| it.1.has_twin());
        let twin = |(id, _): &(TensorId, _)| (*id, rewriter.make_wide(tensors[id]).id);
        let twins: Vec<_> = twinned.map(twin).collect();

        let (mut launches, mut wide, mut legacies) = (Vec::new(), Vec::new(), Vec::new());
        for group in related(ops) {
            let members: Vec<_> = group.iter().map(|at| &ops[*at]).collect();
            let rounding = Rounding::new(&members, segment.recent_from, given);
            for at in group {
                rewriter.add(at, &ops[at], &rounding, given);
            }
            let results = members.iter().flat_map(|it| it.outputs());
            for id in results.filter(|it| is_half(it)).map(|it| it.id) {
                wide.extend(rounding.is_wide(id).then_some(id));
                if let Some(legacy) = rounding.legacy(id).filter(|_| survivors.contains(&id)) {
                    let twin = rewriter.wide_id(id);
                    survivors.extend(twin);
                    legacies.push((id, legacy, twin));
                }
            }
            // Burn's fused kernel writes nothing if one of its results is empty.
            let (nodes, may_fuse) = (rewriter.take_nodes(&survivors), !given.has_empty_tensor);
            launches.extend(schedule(nodes, &survivors, &fusers, may_fuse));
        }

        let freed_later: HashSet<_> = launches.iter().flat_map(|it| &it.frees).collect();
        let inputs = freed.iter().chain(twins.iter().map(|(_, twin)| twin));
        let unread = inputs.filter(|id| !freed_later.contains(id));
        let ends = |(id, legacy): &&(TensorId, Legacy)| !legacy.has_twin() || freed.contains(id);
        Self {
            settled: given.legacies.iter().filter(ends).map(|it| it.0).collect(),
            unread: unread.copied().collect(),
            own: rewriter.own,
            twins,
            launches,
            wide,
            legacies,
        }
    }

    pub fn run(&mut self, context: &mut Context, originals: &Originals, ledger: &mut Ledger) {
        self.declare(context);
        for (id, twin) in &self.twins {
            let handle = ledger.twin(real_id(*id, context));
            context.handles.register_handle(*twin, handle);
        }
        for id in &self.settled {
            ledger.forget(real_id(*id, context));
        }
        self.unread.iter().for_each(|id| _ = take(*id, context));

        for launch in &mut self.launches {
            run_contained(launch, context, originals);
            launch.frees.iter().for_each(|id| _ = take(*id, context));
        }

        ledger.note_wide(self.wide.iter().map(|id| real_id(*id, context)));
        for (id, legacy, twin) in &self.legacies {
            let twin = twin.and_then(|it| take(it, context));
            // A launch that has failed leaves none.
            if twin.is_some() == legacy.has_twin() {
                ledger.bequeath(real_id(*id, context), *legacy, twin);
            }
        }
        ledger.sweep(&context.handles);
    }

    /// A fused kernel takes the types and the real shapes of its tensors from the context, and its scalars too.
    fn declare(&self, context: &mut Context) {
        for OwnTensor { id, dtype, like } in &self.own {
            let shape = context.tensors[like].shape.clone();
            let tensor = TensorIr::uninit(*id, shape, *dtype);
            context.tensors.insert(*id, tensor);
        }
        for (value, scalar) in [NEARLY_INFINITE, NAN, UNITY] {
            let scalar = ScalarIr::Float(scalar);
            context.scalars.insert(ScalarId { value }, scalar);
        }
    }
}

/// Burn would give a failure to every result of the segment. This gives it to those of the launch, and so to what follows from them.
fn run_contained(launch: &mut Launch, context: &mut Context, originals: &Originals) {
    let Launch { nodes, kernel, .. } = launch;
    let inputs = || nodes.iter().flat_map(|it| it.op.inputs());
    let mut errors = inputs()
        .take_while(|_| context.handles.has_errors())
        .filter_map(|it| context.handles.error(&real_id(it.id, context)));
    let earlier = errors.next().map(TensorError::propagated);
    drop(errors);

    let unfused = |at: usize| Unfused::new(nodes[at].clone(), originals);
    let run = || match kernel {
        Some(kernel) => {
            inputs().for_each(|it| mend_strides(it, context));
            kernel.run(context, &|at| Box::new(unfused(at)));
        }
        None => (0..nodes.len()).for_each(|at| unfused(at).run(context)),
    };
    let error = earlier.or_else(|| {
        let panic = catch_unwind(AssertUnwindSafe(run)).err()?;
        let cause = ExecutionError::with_context(panic_text(&*panic));
        Some(TensorError::new(cause))
    });
    let Some(error) = error else {
        return;
    };
    for out in nodes.iter().flat_map(|it| it.op.outputs()) {
        let id = real_id(out.id, context);
        context.handles.set_error(id, error.clone());
    }
}
