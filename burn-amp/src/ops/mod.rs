//! The operations of a step and of the buckets. Each has a version in `kernels` and one in [`portable`].

pub mod decision;
#[cfg(feature = "kernels")]
mod kernels;
pub mod portable;
mod types;
#[cfg(feature = "serve")]
mod validate;

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::DType;
use burn_amp_core::extension::{Spec, spec, vector};

#[cfg(feature = "kernels")]
pub use kernels::{Resident, shelf};
pub use types::*;

fn widened(tensor: &DispatchTensor) -> Spec {
    (tensor.shape(), DType::F32)
}

/// Declares each operation by its outputs. The modules of its versions each have a function of its name.
macro_rules! operations {
    ($($type:ident, $name:ident, |$op:ident, $inputs:ident| $outputs:expr;)+) => {$(
        burn_amp_core::operation!($type, concat!("burn_amp::", stringify!($name)), |$op, $inputs| {
            outputs: $outputs,
            portable: portable::$name($op, $inputs)?,
            fits: |hardware, _| kernels::Fits::fits($op, hardware),
            launch: kernels::$name($op, $inputs)?,
            accept: validate::$name($op, &mut $inputs).map(|()| $inputs).map_err(String::from),
        });
    )+};
}

operations! {
    Unscale, unscale, |op, inputs| inputs[1..][..op.grads].iter().map(widened);
    Check, check, |op, inputs| {
        op.decision().into_iter().chain(inputs[Check::FIXED_INPUTS..].iter().map(widened))
    };
    Update, update, |op, inputs| {
        let updated = inputs[Check::FIXED_INPUTS + op.check.grads..].iter().map(spec);
        op.check.decision().into_iter().chain(updated)
    };
    Assign, assign, |op, inputs| {
        let weights = &inputs[op.halves.len()..];
        let halves = weights.iter().zip(&op.halves).filter_map(|(it, half)| Some((it.shape(), (*half)?)));
        let record = vector(op.record.len(), DType::I32);
        std::iter::once(record).chain(weights.iter().map(widened)).chain(halves)
    };
    Summarize, summarize, |op, inputs| {
        let chunks = inputs[1..].iter().map(|it| it.shape().num_elements().div_ceil(SCAN_CHUNK));
        [vector(4 * chunks.sum::<usize>(), DType::I32)]
    };
    Pack, pack, |op, inputs| [vector(op.len, op.dtype)];
    Unpack, unpack, |op, inputs| op.parts.iter().map(|part| (part.shape.clone(), inputs[0].dtype()));
    Mean, mean, |op, inputs| [vector(inputs[0].shape()[0] / op.weights.len(), inputs[0].dtype())];
}
