//! The optimization that Burn caches for a stretch of operations.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use burn_cubecl::CubeDevice;
use burn_cubecl::fusion::FusedOperation;
use burn_fusion::stream::ScalarId;
use burn_ir::{FloatOperationIr as Float, OperationIr as Op, TensorId};

use super::kinds::is_half;
use super::ledger::SharedLedger;
use super::plan::SegmentPlan;
use super::rounding::Circumstances;
use super::tensors::{Context, Fallbacks, real_id};
use super::unfused::{Operations, Originals};

pub struct Segment {
    operations: Arc<Operations>,
    device: CubeDevice,
    ledger: SharedLedger,
    half_inputs: Vec<TensorId>,
    /// The result of each power, and its exponent.
    powers: Vec<(TensorId, ScalarId)>,
    /// The relative lengths of its tensors' axes.
    lengths: HashSet<usize>,
    plans: HashMap<Circumstances, SegmentPlan>,
}

impl FusedOperation for Segment {
    const NAME: &'static str = "burn_amp::opmath";
    type State = Operations;

    fn num_ops_fused(&self) -> usize {
        self.operations.ops.len()
    }

    fn run(&mut self, context: &mut Context, fallback: Fallbacks) {
        let mut ledger = self.ledger.lock();
        let legacy = |id: &TensorId| Some((*id, ledger.legacy(real_id(*id, context))?));
        let roots = self.powers.iter();
        let roots = roots.filter(|(_, exponent)| context.scalars[exponent].elem::<f64>() < 1.0);
        let mut lengths = self.lengths.iter();
        let circumstances = Circumstances {
            legacies: self.half_inputs.iter().filter_map(legacy).collect(),
            roots: roots.map(|(result, _)| *result).collect(),
            has_empty_tensor: lengths.any(|it| context.shapes_relative2global[it] == 0),
        };
        let plan = self.plans.entry(circumstances);
        let plan =
            plan.or_insert_with_key(|it| SegmentPlan::new(&self.operations, it, &self.device));
        let originals = Originals {
            operations: &self.operations,
            fallback,
            device: &self.device,
        };
        plan.run(context, &originals, &mut ledger);
    }

    fn to_state(&self) -> Operations {
        Operations::clone(&self.operations)
    }

    fn from_state(device: &CubeDevice, operations: Operations) -> Self {
        let ops = &operations.ops;
        let results = ops.iter().flat_map(|it| it.outputs());
        let mut seen: HashSet<_> = results.map(|it| it.id).collect();
        let inputs = ops.iter().flat_map(|it| it.inputs());
        let half_inputs = inputs.filter(|it| is_half(it) && seen.insert(it.id));
        let power = |op: &Op| match op {
            Op::Float(_, Float::PowfScalar(it)) => {
                let value = it.rhs.elem();
                Some((it.out.id, ScalarId { value }))
            }
            _ => None,
        };
        let tensors = ops.iter().flat_map(|it| it.nodes());
        Self {
            half_inputs: half_inputs.map(|it| it.id).collect(),
            powers: ops.iter().filter_map(power).collect(),
            lengths: tensors.flat_map(|it| it.shape.iter().copied()).collect(),
            operations: Arc::new(operations),
            device: device.clone(),
            ledger: SharedLedger::of(device),
            plans: HashMap::new(),
        }
    }
}
