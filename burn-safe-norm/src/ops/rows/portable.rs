//! The passes in plain tensor operations: the CPU's version, and the reference for the kernels.

use burn::tensor::{DType, Tensor};
use burn_amp_core::extension::sum_along;

use super::types::{RowBackward, RowForward};

/// Returns the output and the statistics. It is differentiable if `input` is.
pub fn forward(
    op: RowForward,
    input: Tensor<2>,
    gamma: Tensor<1>,
    beta: Option<Tensor<1>>,
) -> (Tensor<2>, Tensor<1>) {
    let dtype = input.dtype();
    let mut values = input.cast(DType::F32);
    let mut mean = None;
    if op.centred {
        let shifted = from_first(values);
        values = shifted.clone() - mean.insert(mean_of(shifted)).clone();
    }
    let variance = mean_of(values.clone() * values.clone());
    // An infinite variance alone would give an output that looks healthy.
    let bad = variance.clone().lower_equal_scalar(f32::MAX).bool_not();
    let inv_std = (variance + op.epsilon).sqrt().recip();
    let inv_std = inv_std.mask_fill(bad, f32::NAN);

    let mut output = values * inv_std.clone() * gamma.unsqueeze();
    if let Some(beta) = beta {
        output = output + beta.unsqueeze();
    }
    let mean = mean.unwrap_or_else(|| inv_std.zeros_like());
    let statistics = Tensor::cat(vec![mean, inv_std], 1).flatten(0, 1);
    (output.cast(dtype), statistics)
}

/// Returns the gradient of the input, and those of the parameters.
pub fn backward(
    op: RowBackward,
    [input, upstream]: [Tensor<2>; 2],
    [gamma, statistics]: [Tensor<1>; 2],
) -> (Tensor<2>, Vec<Tensor<1>>) {
    let (dtype, [rows, _]) = (input.dtype(), input.dims());
    let [mean, inv_std] = [0, 1].map(|at| statistics.clone().reshape([rows, 2]).narrow(1, at, 1));
    let (mut values, upstream) = (input.cast(DType::F32), upstream.cast(DType::F32));
    let mut scaled = upstream.clone() * gamma.unsqueeze();
    if op.centred {
        values = from_first(values) - mean;
    }
    let normal = values * inv_std.clone();
    let slope = mean_of(scaled.clone() * normal.clone());
    if op.centred {
        scaled = scaled.clone() - mean_of(scaled);
    }
    let input_grad = ((scaled - normal.clone() * slope) * inv_std).cast(dtype);
    if !op.of_parameters {
        return (input_grad, Vec::new());
    }
    let terms = [normal * upstream.clone(), upstream];
    let grads = terms.map(|term| sum_along(term, 0).flatten(0, 1));
    (input_grad, grads.into())
}

/// Each row, less its first value.
fn from_first(rows: Tensor<2>) -> Tensor<2> {
    // Autocast widens a product with a scalar, and would subtract two half tensors in half.
    let first = rows.clone().detach().narrow(1, 0, 1) * 1.0;
    rows - first
}

fn mean_of(rows: Tensor<2>) -> Tensor<2> {
    let [_, len] = rows.dims();
    sum_along(rows, 1) / len as f32
}
