//! Keeps a replay's reference in f32 on a GPU whose f32 products are TF32.
//!
//! TF32 has the 10 bits of f16's fraction, so a reference in it would round its operands as the run does, and could not see that harm.

use burn::backend::{Backend, TensorMetadata};
use burn::tensor::{DType, TensorData};

use super::shadow::{Float, read};

/// The bits of an f32 that TF32 has.
const TF32: u32 = 0xffff_e000;

#[cfg_attr(not(feature = "kernels"), allow(unused_variables))]
pub fn may_use_tf32<B: Backend>(operands: &[Float<B>]) -> bool {
    cfg_select! {
        feature = "kernels" => operands.iter().all(|it| it.dtype() == DType::F32) && operands.first().is_some_and(|first| {
            let device: &dyn std::any::Any = &first.device();
            device.downcast_ref::<burn_cubecl::CubeDevice>().is_some_and(|it| crate::device::speed::has_tf32(&it.client()))
        }),
        _ => false,
    }
}

/// Runs a `product` that is affine in each operand: once on the parts of the operands that TF32 holds, and then for what the rest
/// of each adds. Only the product of two such rests is lost, which is as small as f32's own rounding.
pub fn without_tf32<B: Backend>(
    operands: Vec<Float<B>>,
    product: impl Fn(Vec<Float<B>>) -> Vec<Float<B>>,
) -> Vec<Float<B>> {
    let values: Vec<_> = operands.iter().cloned().map(read::<B>).collect();
    // An infinity times a rest of zero would be NaN.
    if values
        .iter()
        .any(|all| all.is_empty() || all.iter().any(|it| !it.is_finite()))
    {
        return product(operands);
    }
    let leading = |value: f32| f32::from_bits(value.to_bits() & TF32);
    let part = |at: usize, of: &dyn Fn(f32) -> f32| {
        let data = TensorData::new(
            values[at].iter().copied().map(of).collect(),
            operands[at].shape(),
        );
        B::float_from_data(data, &operands[at].device())
    };
    let held: Vec<_> = (0..operands.len()).map(|at| part(at, &leading)).collect();
    let mut results = product(held.clone());
    for at in (0..operands.len()).filter(|at| values[*at].iter().any(|it| leading(*it) != *it)) {
        let with = |operand| {
            let mut operands = held.clone();
            operands[at] = operand;
            product(operands).into_iter()
        };
        let added = with(part(at, &|it| it - leading(it))).zip(with(part(at, &|_| 0.0)));
        let mend =
            |(result, (with_rest, without))| B::float_add(result, B::float_sub(with_rest, without));
        results = results.into_iter().zip(added).map(mend).collect();
    }
    results
}
