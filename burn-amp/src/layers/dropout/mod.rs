//! Dropout that keeps no mask.

#[cfg(feature = "kernels")]
pub mod kernels;
mod ops;
pub mod types;

use burn::module::{Flag, Module, Param};
use burn::nn;
use burn::tensor::{DType, Tensor};
use burn_amp_core::extension::autodiff::attach;
use burn_amp_core::extension::{Route, pass, plain, route};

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
}

impl From<nn::Dropout> for Dropout {
    fn from(nn::Dropout { prob, training }: nn::Dropout) -> Self {
        Self { prob, training }
    }
}

impl Dropout {
    /// The output has the input's type. Without autodiff, or after `freeze`, it is the input.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let is_on =
            self.training.is_enabled() && self.prob != 0.0 && input.shape().num_elements() > 0;
        let Some(strategy) = input.gradient_checkpointing_strategy().filter(|_| is_on) else {
            return input;
        };
        let (op, values) = (Mask::new(self.prob), plain(&input));
        if input.dtype() == DType::F64 || route(&op, &values) == Route::Fallback {
            let (prob, training) = (self.prob, self.training.clone());
            return nn::Dropout { prob, training }.forward(input);
        }

        let seed = seed_words(&input.device().without_autodiff()).into_dispatch();
        let [output] = pass(op, vec![values, seed.clone()]);
        let backward = move |_, upstream| pass::<1>(op, vec![upstream, seed.clone()]).into();
        let output = attach(output, ([input.into_dispatch()], 0), strategy, backward);
        Tensor::from_dispatch(output.expect("a backend with a route has a name"))
    }
}
