//! Dropout that keeps no mask.

#[cfg(feature = "kernels")]
pub mod kernels;
mod ops;
pub mod types;

use burn::module::{Flag, Module, Param};
use burn::nn;
use burn::tensor::{DType, Int, Tensor};
use burn_amp_core::extension::autodiff::Node;
use burn_amp_core::extension::{Route, Tensors, pass, plain, route};
use burn_amp_core::tape::once;

use crate::device::random::seed_words;
use types::Mask;

/// Burn's `Dropout`, whose backward pass makes the mask again from a seed. Burn's keeps it, at the size and in the
/// type of the input. Convert that one: `DropoutConfig::new(0.1).init().into()`.
///
/// The seeds come from the device's generator, so `Device::seed` repeats a run.
#[derive(Module, Debug)]
pub struct Dropout {
    prob: f64,
    training: Param<Flag>,
    /// Holds nothing. Visitors see its name.
    own_seed: Option<Param<Flag>>,
}

impl From<nn::Dropout> for Dropout {
    fn from(nn::Dropout { prob, training }: nn::Dropout) -> Self {
        Self {
            prob,
            training,
            own_seed: None,
        }
    }
}

impl Dropout {
    /// The output has the input's type. Without autodiff, or after `freeze`, it is the input.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        if !self.is_on(&input) {
            return input;
        }
        if input.dtype() == DType::F64
            || route(&Mask::new(self.prob), &plain(&input)) == Route::Fallback
        {
            let (prob, training) = (self.prob, self.training.clone());
            return nn::Dropout { prob, training }.forward(input);
        }
        self.draw(&input).apply(input)
    }

    pub(super) fn is_on<const D: usize>(&self, input: &Tensor<D>) -> bool {
        let is_training = self.training.is_enabled() && input.is_autodiff();
        is_training && self.prob != 0.0 && input.shape().num_elements() > 0
    }

    /// A new mask, on the device of `input`.
    pub(super) fn draw<const D: usize>(&self, input: &Tensor<D>) -> Drawn {
        let seed = once(|| seed_words(&input.device().without_autodiff()));
        Drawn(Mask::new(self.prob), seed)
    }
}

/// A mask for a tensor of any shape, as its settings and its seed.
#[derive(Clone)]
pub struct Drawn(Mask, Tensor<1, Int>);

impl Drawn {
    /// Another mask for each `number`.
    pub fn numbered(&self, number: usize) -> Self {
        Self(self.0, self.1.clone() + number as i32)
    }

    pub fn apply<const D: usize>(self, input: Tensor<D>) -> Tensor<D> {
        let masked = move |mut inputs: Tensors| {
            inputs.push(self.1.clone().into_dispatch());
            let [output] = pass(self.0, inputs);
            output
        };
        let output = masked(vec![plain(&input)]);
        let node = Node::of([input.into_dispatch()]).remade_by(masked.clone());
        node.attach(output, move |_, upstream| [masked(vec![upstream])])
    }
}
