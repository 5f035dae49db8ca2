//! Both passes, which are the same operation.

use burn::backend::DispatchTensor;
#[cfg(any(feature = "kernels", feature = "serve"))]
use burn::backend::TensorMetadata;

use super::types::{FIRST_FACTOR, Mask, SECOND_FACTOR};
use crate::device::tensor::{cast, device_of, flatten, from_floats, read_words, unflatten};
use burn_amp_core::extension::{Fallible, Op, Spec, Tensors, counted, spec};
#[cfg(feature = "kernels")]
use burn_amp_core::extension::{cube::Buffers, launch};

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

impl Op for Mask {
    const NAME: &'static str = "burn_amp::dropout";

    fn outputs(&self, inputs: &[DispatchTensor]) -> Vec<Spec> {
        vec![spec(&inputs[0])]
    }

    fn portable(&self, inputs: Tensors) -> Fallible<Tensors> {
        let [input, seed] = counted(inputs);
        let ((shape, dtype), seed) = (spec(&input), counted(read_words(seed)?));
        let factor = |at: usize| {
            if draw(at as u32, seed) < self.threshold {
                0.0
            } else {
                self.gain
            }
        };
        let factors = from_floats(
            (0..shape.num_elements()).map(factor).collect(),
            &device_of(&input),
        );
        Ok(vec![cast(
            unflatten(flatten(input) * factors, shape),
            dtype,
        )])
    }

    #[cfg(feature = "kernels")]
    fn fits(&self, hardware: &cubecl::ir::HardwareProperties, input: &DispatchTensor) -> bool {
        launch::fits(hardware, &input.shape())
    }

    #[cfg(feature = "kernels")]
    fn launch(&self, inputs: Buffers) -> Fallible<Buffers> {
        Ok(vec![super::kernels::launch(*self, counted(inputs))])
    }

    #[cfg(feature = "serve")]
    fn accept(&self, inputs: Tensors) -> Result<Tensors, String> {
        use burn::tensor::{DType, Shape};
        use burn_amp_core::extension::remote::{conform, leading};

        let expected = [leading(&inputs, 1)?, (Shape::new([2]), DType::I32)];
        let inputs = conform(inputs, &expected)?;
        match inputs[1].dtype() {
            DType::I32 => Ok(inputs),
            other => Err(format!("the seed is {}, and must be i32", other.name())),
        }
    }
}
