//! Both passes, which are the same operation.

use burn::backend::DispatchTensor;
use burn_amp_core::extension::{self, Fallible, counted, spec};

use super::types::Mask;
use crate::device::random::{FIRST_FACTOR, SECOND_FACTOR};
use crate::device::tensor::{cast, device_of, flatten, from_floats, read_words, unflatten};

/// The random number of the element `at`, in row-major order. With one round, the masks of two seeds would be
/// the same but for their order.
fn draw(at: u32, seed: [u32; 2]) -> u32 {
    seed.into_iter().fold(at, |word, key| {
        let word = word ^ key;
        let word = (word ^ word >> 16).wrapping_mul(FIRST_FACTOR);
        let word = (word ^ word >> 13).wrapping_mul(SECOND_FACTOR);
        word ^ word >> 16
    })
}

burn_amp_core::operation!(Mask, "burn_amp::dropout", |op, inputs| {
    outputs: [spec(&inputs[0])],
    portable: [masked(*op, counted(inputs))?],
    fits: |hardware, input| extension::launch::fits(hardware, input),
    launch: [super::kernels::launch(*op, counted(inputs))],
    accept: {
        let seed = extension::vector(2, burn::tensor::DType::I32);
        let expected = [extension::remote::leading(&inputs, 1)?, seed.clone()];
        let inputs = extension::remote::conform(inputs, &expected)?;
        match spec(&inputs[1]) {
            found if found == seed => Ok(inputs),
            (_, other) => Err(format!("the seed is {}, and must be i32", other.name())),
        }
    },
});

fn masked(op: Mask, [input, seed]: [DispatchTensor; 2]) -> Fallible<DispatchTensor> {
    let ((shape, dtype), seed) = (extension::spec(&input), counted(read_words(seed)?));
    let kept = (0..shape.num_elements()).map(|at| draw(at as u32, seed) >= op.threshold);
    let factors = kept.map(|is_kept| if is_kept { op.gain } else { 0.0 });
    let factors = from_floats(factors.collect(), &device_of(&input));
    Ok(cast(unflatten(flatten(input) * factors, shape), dtype))
}
