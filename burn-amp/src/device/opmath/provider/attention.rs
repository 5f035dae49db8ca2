//! Burn's `attention` on half tensors, outside autodiff. Its flash kernels sum in f32, but trust more of a layout than they check.

use burn::backend::ops::BoolTensorOps;
use burn::backend::ops::attention::attention_fallback;
use burn::tensor::{DType, Shape};
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::attention::flash_attention;
use burn_cubecl::kernel::{cast, into_contiguous};
use burn_cubecl::tensor::CubeTensor;
use burn_ir::AttentionOpIr;
use cubek::attention::forward::launch::{BlueprintStrategy::Inferred, Strategy};
use cubek::attention::forward::routines::blackbox_accelerated::BlackboxAcceleratedStrategy;

use super::tensors::widened;
use crate::device::speed::has_tensor_cores;

/// The most elements in a vector, and the width of a tensor core's tile.
const WIDEST: usize = 16;

pub fn run(inputs: &[CubeTensor], op: &AttentionOpIr) -> CubeTensor {
    let operands = [0, 1, 2].map(|at| inputs[at].clone());
    let mask = op.mask.as_ref().map(|_| inputs[3].clone());
    flash(&operands, mask.as_ref(), op).unwrap_or_else(|| {
        let bias = op.attn_bias.as_ref().and(inputs.last());
        let (bias, options) = (bias.cloned().map(widened), op.options.clone().into());
        let [query, key, value] = operands.map(widened);
        let output = attention_fallback::<CubeBackend>(query, key, value, mask, bias, options);
        cast(output, op.out.dtype)
    })
}

/// The kernels load whole vectors along the last axis.
fn with_dense_rows(tensor: CubeTensor) -> CubeTensor {
    let (strides, width) = (tensor.meta.strides(), tensor.meta.shape()[3]);
    let vector = WIDEST.min(1 << width.trailing_zeros());
    match strides[3] == 1 && strides[..3].iter().all(|it| it.is_multiple_of(vector)) {
        true => tensor,
        false => into_contiguous(tensor),
    }
}

/// It has no bias, scale or cap, and refuses some shapes.
fn flash(
    operands: &[CubeTensor; 3],
    mask: Option<&CubeTensor>,
    op: &AttentionOpIr,
) -> Option<CubeTensor> {
    let [query, key, value] = operands.each_ref().map(|it| it.meta.shape().dims::<4>());
    let is_plain =
        op.attn_bias.is_none() && op.options.scale.is_none() && op.options.softcap.is_none();
    if !is_plain || key[..2] != query[..2] || value[..2] != query[..2] {
        return None;
    }
    let accelerated = |num_planes| {
        Strategy::BlackboxAccelerated(Inferred(BlackboxAcceleratedStrategy {
            num_planes,
            seq_q: 1,
            seq_kv: 1,
        }))
    };
    let mut strategies = Vec::new();
    // Its tiles are f16 for any input, which would lose bf16's range. It would leave the columns past the last whole tile unwritten.
    if operands[0].dtype == DType::F16
        && has_tensor_cores(&operands[0].client, DType::F16)
        && value[3].is_multiple_of(WIDEST)
    {
        // Each plane takes a tile of queries, and it refuses a number of queries that would leave one short.
        strategies.extend([4, 2, 1].map(accelerated));
    }
    // A thread holds eight rows of queries and of sums. For wider heads that is far slower than plain products.
    if query[3].max(value[3]) <= WIDEST {
        strategies.push(Strategy::Unit(Inferred(())));
    }
    if strategies.is_empty() {
        return None;
    }
    let scores = Shape::new([query[0], query[1], query[2], key[2]]);
    let mask = mask.map(|it| with_dense_rows(CubeBackend::bool_expand(it.clone(), scores)));
    let operands = operands.clone().map(with_dense_rows);
    strategies.into_iter().find_map(|strategy| {
        let options = op.options.clone().into();
        let ([query, key, value], mask) = (operands.clone(), mask.clone());
        flash_attention(query, key, value, mask, None, options, strategy).ok()
    })
}
