//! Drop-ins for those of Burn's activations that keep more for the backward pass than they need.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use burn::module::Module;
use burn::tensor::{AsIndex, DType, Tensor, activation};
use burn_amp_core::extension::autodiff::{attach, can_attach};
use burn_amp_core::extension::{Tensors, plain};

pub use super::dropout::Dropout;

/// `function`, computed in f32, with a gradient by hand. That gets the `Kept` tensor and the output's gradient, both in f32.
fn in_f32<const D: usize>(
    input: Tensor<D>,
    function: impl FnOnce(Tensor<D>) -> Tensor<D>,
    kept: Kept,
    grad: impl Fn(Tensor<D>, Tensor<D>) -> Tensor<D> + Send + Sync + 'static,
) -> Tensor<D> {
    let dtype = input.dtype();
    let is_double = dtype == DType::F64;
    let wide = if is_double { dtype } else { DType::F32 };
    let is_ours =
        input.is_tracked() && input.shape().num_elements() > 0 && can_attach(&plain(&input));
    let Some(strategy) = input.gradient_checkpointing_strategy().filter(|_| is_ours) else {
        return function(input.cast(wide)).cast(dtype);
    };
    let output = plain(&function(input.clone().without_autodiff().cast(wide)).cast(dtype));
    let own = (kept == Kept::Output).then(|| output.clone());
    let backward = move |mut inputs: Tensors, upstream| {
        let kept = own.clone().unwrap_or_else(|| inputs.remove(0));
        let [kept, upstream] = [kept, upstream].map(|it| Tensor::<D>::from_dispatch(it).cast(wide));
        vec![grad(kept, upstream).cast(dtype).into_dispatch()]
    };
    let parents = ([input.into_dispatch()], usize::from(kept == Kept::Input));
    let output = attach(output, parents, strategy, backward);
    Tensor::from_dispatch(output.expect("the backend has a name"))
}

/// The one tensor that a backward pass needs. It stays in its own type.
#[derive(Clone, Copy, PartialEq)]
enum Kept {
    Input,
    Output,
}

/// Burn's `softmax`, computed in f32. The output has the input's type, and is all that the backward pass keeps.
pub fn softmax<const D: usize>(input: Tensor<D>, dim: impl AsIndex) -> Tensor<D> {
    let dim = dim.as_index();
    let grad = move |output: Tensor<D>, upstream: Tensor<D>| {
        // Rounded, the output does not sum to 1, and a common part of `upstream` would not cancel.
        let mean = (upstream.clone() * output.clone()).sum_dim(dim) / output.clone().sum_dim(dim);
        (upstream - mean) * output
    };
    in_f32(input, |it| activation::softmax(it, dim), Kept::Output, grad)
}

/// Burn's `Gelu`, computed in f32. The backward pass keeps only the input, in its own type.
#[derive(Module, Debug, Default)]
#[non_exhaustive]
pub struct Gelu {
    /// Whether it takes the form with `tanh`.
    pub approximate: bool,
}

impl Gelu {
    /// The exact form.
    pub fn new() -> Self {
        Self::default()
    }

    /// The form with `tanh`.
    pub fn new_approximate() -> Self {
        Self { approximate: true }
    }

    /// The output has the input's type.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let approximate = self.approximate;
        if !approximate && !matches!(input.dtype(), DType::F16 | DType::BF16) {
            // This is one operation of Burn's, which keeps no more.
            return activation::gelu(input);
        }
        let function = |it| match approximate {
            true => activation::gelu_approximate(it),
            false => activation::gelu(it),
        };
        in_f32(input, function, Kept::Input, move |input, upstream| {
            upstream * gelu_slope(input, approximate)
        })
    }
}

/// GELU is `x` times a distribution function, so its slope is that function plus `x` times its density.
fn gelu_slope<const D: usize>(x: Tensor<D>, approximate: bool) -> Tensor<D> {
    const ROOT_OF_2_OVER_PI: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    const CUBIC: f64 = 0.044_715;
    // Beyond this it is 0 or 1, even in f64. The product with a scalar is where autocast widens.
    let x = (x * 1.0).clamp(-10.0, 10.0);
    let square = x.clone() * x.clone();
    let (step, density) = if approximate {
        let step = ((square.clone() * CUBIC + 1.0) * x.clone() * ROOT_OF_2_OVER_PI).tanh();
        let flatness = -step.clone() * step.clone() + 1.0;
        (step, flatness * (square * (3.0 * CUBIC) + 1.0))
    } else {
        ((x.clone() * FRAC_1_SQRT_2).erf(), (square * -0.5).exp())
    };
    (step + 1.0 + x * density * ROOT_OF_2_OVER_PI) * 0.5
}
