//! Both passes, which are the same operation.

use burn::backend::DispatchTensor;
#[cfg(any(feature = "kernels", feature = "serve"))]
use burn::backend::TensorMetadata;
use serde::{Deserialize, Serialize};

use crate::device::extension::{Fallible, Op, Spec, Tensors, counted, spec};
#[cfg(feature = "kernels")]
use crate::device::extension::{cube::Buffers, launch};
use crate::device::tensor::{cast, device_of, flatten, from_floats, read_words, unflatten};

/// Zeroes the elements whose [`draw`] is below `threshold`, and multiplies the others by `gain`.
///
/// - In: a tensor, and two i32 words as the seed.
/// - Out: the result.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Mask {
    pub threshold: u32,
    pub gain: f32,
}

impl Mask {
    pub fn new(prob: f64) -> Self {
        Self {
            threshold: (prob * 2f64.powi(32)) as u32,
            gain: (1.0 - prob).recip() as f32,
        }
    }
}

/// The multipliers of MurmurHash3's finalizer.
pub const FIRST_FACTOR: u32 = 0x85eb_ca6b;
pub const SECOND_FACTOR: u32 = 0xc2b2_ae35;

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
        use crate::device::extension::remote::{conform, leading};
        use burn::tensor::{DType, Shape};

        let expected = [leading(&inputs, 1)?, (Shape::new([2]), DType::I32)];
        let inputs = conform(inputs, &expected)?;
        match inputs[1].dtype() {
            DType::I32 => Ok(inputs),
            other => Err(format!("the seed is {}, and must be i32", other.name())),
        }
    }
}
