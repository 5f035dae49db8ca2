//! Drop-ins for those of Burn's activations that keep more for the backward pass than they need.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use burn::backend::DispatchTensor;
use burn::module::Module;
use burn::tensor::{AsIndex, DType, GradientCheckpointingStrategy, Tensor, activation};
use burn_amp_core::extension::autodiff::{Node, can_attach, strategy_of};
use burn_amp_core::extension::{Tensors, counted, plain};
use burn_amp_core::or_panic;

pub use super::dropout::Dropout;
use super::{expect, wide};

/// `function`, computed in f32, with gradients by hand. `grads` gets the `Kept` tensors and the output's gradient, all in f32.
fn in_f32<const D: usize, const N: usize>(
    inputs: [Tensor<D>; N],
    function: impl Fn([Tensor<D>; N]) -> Tensor<D> + Copy + Send + Sync + 'static,
    kept: Kept,
    grads: impl FnOnce([Tensor<D>; N], Tensor<D>) -> [Tensor<D>; N] + Send + 'static,
) -> Tensor<D> {
    let (first, dtype) = (&inputs[0], inputs[0].dtype());
    let is_ours = inputs.iter().any(Tensor::is_tracked)
        && first.shape().num_elements() > 0
        && can_attach(&plain(first));
    if !is_ours {
        return function(inputs.map(wide)).cast(dtype);
    }
    let widened = |it: DispatchTensor| wide(Tensor::<D>::from_dispatch(it));
    let forward = move |inputs: Tensors| {
        let output = function(counted(inputs).map(widened));
        output.cast(dtype).into_dispatch()
    };
    let output = forward(inputs.iter().map(plain).collect());
    let inputs = inputs.map(Tensor::into_dispatch);
    // Checkpointing holds on to the input, from which the output can be made again.
    let is_checkpointed = strategy_of(&inputs) == Some(GradientCheckpointingStrategy::Balanced);
    let own = (kept == Kept::Output && !is_checkpointed).then(|| output.clone());
    let node = Node::of(inputs).keeping(if own.is_some() { 0 } else { N });
    let backward = move |inputs: Tensors, upstream| {
        let kept = match kept {
            Kept::Inputs => inputs,
            Kept::Output => vec![own.unwrap_or_else(|| forward(inputs))],
        };
        let grads = grads(counted(kept).map(widened), widened(upstream));
        grads.map(|it| it.cast(dtype).into_dispatch())
    };
    node.remade_by(forward).attach(output, backward)
}

/// What a backward pass needs. It stays in its own type.
#[derive(Clone, Copy, PartialEq)]
enum Kept {
    Inputs,
    /// Of a function with one input.
    Output,
}

/// Burn's `softmax`, computed in f32. The output has the input's type, and is all that the backward pass keeps.
pub fn softmax<const D: usize>(input: Tensor<D>, dim: impl AsIndex) -> Tensor<D> {
    let dim = dim.as_index();
    let function = move |[input]: [_; 1]| activation::softmax(input, dim);
    in_f32(
        [input],
        function,
        Kept::Output,
        move |[output], upstream| [softmax_grad(|| output.clone(), || upstream.clone(), dim)],
    )
}

/// Each closure gives its tensor in f32. One that widens it anew at each call leaves no copy in memory.
pub(super) fn softmax_grad<const D: usize>(
    output: impl Fn() -> Tensor<D>,
    upstream: impl Fn() -> Tensor<D>,
    dim: isize,
) -> Tensor<D> {
    // Rounded, the output does not sum to 1, and a common part of `upstream` would not cancel. A row that is all masked sums to 0.
    let total = output().sum_dim(dim).clamp_min(f32::MIN_POSITIVE);
    let mean = (upstream() * output()).sum_dim(dim) / total;
    (upstream() - mean) * output()
}

/// `silu(gate) * values`, as in Llama's feed-forward layer, computed in f32. The backward pass keeps only the two inputs, where Burn's
/// operations keep two more tensors of that size.
///
/// # Panics
///
/// If the inputs differ in shape or type.
#[doc(alias = "swiglu")]
#[track_caller]
pub fn gated_silu<const D: usize>(gate: Tensor<D>, values: Tensor<D>) -> Tensor<D> {
    let [ours, theirs] = [&gate, &values].map(|it| (it.dims(), it.dtype().name()));
    or_panic(expect("gated_silu", ours == theirs, || {
        format!("takes two tensors of one shape and type, but got {ours:?} and {theirs:?}")
    }));
    let function = |[gate, values]: [Tensor<D>; 2]| activation::silu(gate) * values;
    in_f32(
        [gate, values],
        function,
        Kept::Inputs,
        |[gate, values], upstream| {
            let share = activation::sigmoid(gate.clone());
            let (passed, rest) = (upstream * share.clone(), -share + 1.0);
            [
                passed.clone() * values * (gate.clone() * rest + 1.0),
                passed * gate,
            ]
        },
    )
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
        let function = move |[it]: [_; 1]| match approximate {
            true => activation::gelu_approximate(it),
            false => activation::gelu(it),
        };
        in_f32([input], function, Kept::Inputs, move |[input], upstream| {
            [upstream * gelu_slope(input, approximate)]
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
