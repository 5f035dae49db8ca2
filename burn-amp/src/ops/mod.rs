//! The operations of a step and of the buckets. Each has a version in `kernels` and one in [`portable`].

pub mod decision;
#[cfg(feature = "kernels")]
mod kernels;
pub mod portable;
mod types;
#[cfg(feature = "serve")]
mod validate;

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Shape};
#[cfg(feature = "kernels")]
use burn_amp_core::extension::cube::Buffers;
use burn_amp_core::extension::{Fallible, Op, Spec, Tensors, spec};

pub use types::*;

fn widened(tensor: &DispatchTensor) -> Spec {
    (tensor.shape(), DType::F32)
}

/// Declares each operation by its outputs. The modules of its versions each have a function of its name.
macro_rules! operations {
    ($($op:ident, $name:ident, |$this:ident, $inputs:ident| $outputs:expr;)+) => {$(
        impl Op for $op {
            const NAME: &'static str = concat!("burn_amp::", stringify!($name));

            fn outputs(&self, $inputs: &[DispatchTensor]) -> Vec<Spec> {
                let $this = self;
                $outputs.collect()
            }

            fn portable(&self, inputs: Tensors) -> Fallible<Tensors> {
                portable::$name(self, inputs)
            }

            #[cfg(feature = "kernels")]
            fn fits(&self, hardware: &cubecl::ir::HardwareProperties, _: &DispatchTensor) -> bool {
                kernels::Fits::fits(self, hardware)
            }

            #[cfg(feature = "kernels")]
            fn launch(&self, inputs: Buffers) -> Fallible<Buffers> {
                kernels::$name(self, inputs)
            }

            #[cfg(feature = "serve")]
            fn accept(&self, mut inputs: Tensors) -> Result<Tensors, String> {
                validate::$name(self, &mut inputs)?;
                Ok(inputs)
            }
        }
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
        let record = (Shape::new([op.record.len()]), DType::I32);
        std::iter::once(record).chain(weights.iter().map(widened)).chain(halves)
    };
    Summarize, summarize, |_op, inputs| {
        let chunks = inputs[1..].iter().map(|it| it.shape().num_elements().div_ceil(SCAN_CHUNK));
        std::iter::once((Shape::new([4 * chunks.sum::<usize>()]), DType::I32))
    };
    Pack, pack, |op, _inputs| std::iter::once((Shape::new([op.len]), op.dtype));
    Unpack, unpack, |op, inputs| op.parts.iter().map(|part| (part.shape.clone(), inputs[0].dtype()));
    Mean, mean, |op, inputs| {
        std::iter::once((Shape::new([inputs[0].shape()[0] / op.weights.len()]), inputs[0].dtype()))
    };
}
