//! The values of a replay: reading them, widening them, and keeping them in f32 on a GPU whose f32 products are TF32.

use burn::backend::ops::TransactionPrimitive;
use burn::backend::{Backend, BackendTypes, TensorMetadata, read_sync};
use burn::tensor::{DType, TensorData};
use burn_amp_core::extension::counted;
use burn_amp_core::or_panic;

use crate::device::convert::cast_on;

pub type Float<B> = <B as BackendTypes>::FloatTensorPrimitive;

pub fn in_type<B: Backend>(tensor: Float<B>, dtype: DType) -> Float<B> {
    match tensor.dtype() == dtype {
        true => tensor,
        false => cast_on::<B>(tensor, dtype),
    }
}

pub fn widened<B: Backend>(tensor: Float<B>) -> Float<B> {
    match tensor.dtype() {
        DType::F64 => tensor,
        _ => in_type::<B>(tensor, DType::F32),
    }
}

/// A panic here fails the replay.
pub fn read<B: Backend>(tensor: Float<B>) -> Vec<f32> {
    if tensor.shape().num_elements() == 0 {
        return Vec::new();
    }
    let data = or_panic(read_sync(B::float_into_data(tensor)));
    or_panic(data.try_into_vec_as())
}

/// Two of one shape, in one wait for the device.
pub fn read_both<B: Backend>(tensors: [&Float<B>; 2]) -> [Vec<f32>; 2] {
    if tensors[0].shape().num_elements() == 0 {
        return Default::default();
    }
    let both = TransactionPrimitive::new(tensors.map(Clone::clone).into(), vec![], vec![], vec![]);
    let both = or_panic(read_sync(B::tr_execute(both))).read_floats;
    counted(both).map(|data: TensorData| or_panic(data.try_into_vec_as()))
}

/// The bits of an f32 that TF32 has. Its fraction is f16's, so a reference in it would round as the run does, and miss that harm.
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
    let is_unfit = |all: &Vec<f32>| all.is_empty() || all.iter().any(|it| !it.is_finite());
    if values.iter().any(is_unfit) {
        return product(operands);
    }
    let leading = |value: f32| f32::from_bits(value.to_bits() & TF32);
    let part = |at: usize, of: &dyn Fn(f32) -> f32| {
        let part = values[at].iter().copied().map(of).collect();
        let data = TensorData::new(part, operands[at].shape());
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
