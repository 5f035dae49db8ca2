//! Runs one node by itself.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use burn::backend::TensorMetadata;
use burn::tensor::DType;
use burn_cubecl::fusion::FallbackOperation;
use burn_cubecl::kernel::cast;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeBackend, CubeDevice};
use burn_ir::{OperationIr as Op, TensorId};
use serde::{Deserialize, Serialize};

use super::kinds::lacking_interpolation;
use super::rewrite::{Node, Work};
use super::tensors::{Context, Fallbacks, fetch, real_id, store, take};
use super::{interpolation, products, random, recording};
use crate::device::opmath::kernels::sum::sum;

/// A segment as Burn saves it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Operations {
    /// In Burn's order, which is not the program's.
    pub ops: Vec<Op>,
    /// If the segment was cut for its length, the first result that may be a temporary of the next.
    pub recent_from: Option<TensorId>,
}

/// The segment's operations as the program wrote them, and Burn's closure for each.
pub struct Originals<'a> {
    pub operations: &'a Arc<Operations>,
    pub fallback: Fallbacks<'a>,
    pub device: &'a CubeDevice,
}

struct Original {
    operations: Arc<Operations>,
    at: usize,
    closure: Box<dyn FallbackOperation>,
}

pub struct Unfused {
    node: Arc<Node>,
    original: Option<Original>,
    device: CubeDevice,
}

impl Unfused {
    pub fn new(node: Arc<Node>, originals: &Originals) -> Self {
        let original = match node.work {
            Work::Burns(at) | Work::BurnsInHalf(at) | Work::Product(at) => Some(Original {
                operations: originals.operations.clone(),
                closure: (originals.fallback)(at),
                at,
            }),
            _ => None,
        };
        let device = originals.device.clone();
        Self {
            node,
            original,
            device,
        }
    }
}

impl FallbackOperation for Unfused {
    fn run(&self, context: &mut Context) {
        let Node { op, work } = &*self.node;
        if let (Op::Custom(_) | Op::Distributed(_), Some(original)) = (op, &self.original) {
            return original.closure.run(context);
        }
        let inputs: Vec<_> = op.inputs().map(|it| fetch(it, context)).collect();
        let drawn = random::random_settings(op).zip(op.outputs().next());
        let drawn = drawn.map(|(distribution, it)| (real_id(it.id, context), distribution));
        let repeated = drawn.and_then(|(result, _)| recording::repeated(result));
        let outputs = match (work, &self.original) {
            _ if let Some(values) = random::served(op, &self.device, context, repeated) => {
                vec![values]
            }
            _ if let Some(options) = lacking_interpolation(op) => {
                vec![interpolation::backward(
                    &inputs[0].shape(),
                    inputs[1].clone(),
                    &options,
                )]
            }
            (Work::Product(_), Some(original)) => {
                let burns = |inputs, context: &mut Context| original.run_on(inputs, context);
                products::run(op, inputs, context, burns)
            }
            (_, Some(original)) => original.run_on(inputs, context),
            (Work::Cast, _) => inputs,
            (Work::Sum { axes, is_mean }, _) => {
                let half = op.outputs().last().map(|it| &context.tensors[&it.id]);
                let half = half.expect("a sum has results");
                sum(inputs, axes, *is_mean, half.shape.clone(), half.dtype).into()
            }
            _ => unreachable!("a guard is always fused"),
        };
        if let Some((result, distribution)) = drawn {
            recording::keep(result, distribution, &outputs[0]);
        }
        for (declared, tensor) in op.outputs().zip(outputs) {
            store(declared.id, in_type(tensor, declared.dtype), context);
        }
    }
}

fn in_type(tensor: CubeTensor, dtype: DType) -> CubeTensor {
    match tensor.dtype() != dtype && dtype.is_float() {
        true => cast(tensor, dtype),
        false => tensor,
    }
}

impl Original {
    /// Burn's closure takes its types from the handles that it finds under the program's ids. So we put `inputs` there for as long as
    /// it runs.
    fn run_on(&self, inputs: Vec<CubeTensor>, context: &mut Context) -> Vec<CubeTensor> {
        let op = &self.operations.ops[self.at];
        let nodes = op.nodes().into_iter();
        let displaced: Vec<_> = nodes.map(|it| (it.id, take(it.id, context))).collect();
        for (declared, tensor) in op.inputs().zip(inputs) {
            store(declared.id, tensor, context);
        }
        let outputs = catch_unwind(AssertUnwindSafe(|| {
            self.closure.run(context);
            let results = op.outputs().map(|it| {
                let mut real = context.tensors[&it.id].clone();
                real.status = burn_ir::TensorStatus::ReadWrite;
                context.handles.get_float_tensor::<CubeBackend>(&real)
            });
            results.collect()
        }));
        // A tensor that is read twice is listed twice, and the first has its handle.
        for (id, handle) in displaced.into_iter().rev() {
            take(id, context);
            if let Some(handle) = handle {
                let id = context.tensors[&id].id;
                context.handles.register_handle(id, handle);
            }
        }
        outputs.unwrap_or_else(|panic| resume_unwind(panic))
    }
}
