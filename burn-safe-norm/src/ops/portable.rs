//! The passes in plain tensor operations: the CPU's version, and the reference for the kernels.

use burn::tensor::{DType, Tensor};
use burn_amp_core::extension::sum_along;

use super::types::{Forward, Running};
use crate::module::joining;

/// Elementwise, so that Fusion can join it with the activation that follows.
pub fn with_statistics<const D: usize>(
    input: Tensor<D>,
    [gamma, beta]: [Tensor<1>; 2],
    mean: Tensor<1>,
    variance: Tensor<1>,
    epsilon: f64,
) -> Tensor<D> {
    affine(input, mean, gamma / (variance + epsilon).sqrt(), beta)
}

pub fn affine<const D: usize>(
    input: Tensor<D>,
    mean: Tensor<1>,
    scale: Tensor<1>,
    beta: Tensor<1>,
) -> Tensor<D> {
    let dtype = input.dtype();
    let centred = input.cast(DType::F32) - spread(mean);
    (centred * spread(scale) + spread(beta)).cast(dtype)
}

/// The centred values as rows; then the mean as two terms, a rough one and what that missed, and the variance.
pub fn centre<const D: usize>(input: Tensor<D>) -> (Tensor<3>, [Tensor<1>; 3]) {
    let (input, count) = rows(input);
    // A long f32 sum is rough. What it missed shows as the mean of the values relative to it.
    let rough = sum(input.clone().detach()) / count;
    let shifted = input - spread(rough.clone());
    let missed = sum(shifted.clone()) / count;
    let centred = shifted - spread(missed.clone());
    let variance = sum(centred.clone() * centred.clone()) / count;
    (centred, [rough, missed, variance])
}

/// Returns the output, the mean and inverse deviation, and the new running state. It is
/// differentiable if `input` is.
pub fn forward<const D: usize>(
    op: Forward,
    input: Tensor<D>,
    [gamma, beta]: [Tensor<1>; 2],
    running: Running,
) -> (Tensor<D>, [Tensor<1>; 2], Running) {
    let (shape, dtype) = (input.shape(), input.dtype());
    let (centred, [rough, missed, variance]) = centre(input);
    let mean = rough + missed;
    let ([used, inv_std], running) = absorb(op, mean.clone(), variance, running);
    let (mut scale, mut offset) = (gamma * inv_std.clone(), beta);
    if op.constant_within >= 0.0 {
        scale = scale * inv_std.clone().detach().sign();
        offset = offset + (mean - used.clone()) * scale.clone();
    }
    let output = centred * spread(scale) + spread(offset);
    (output.cast(dtype).reshape(shape), [used, inv_std], running)
}

/// Returns the mean and the inverse deviation as [`Forward`] gives them, and the new running state.
pub fn absorb(
    op: Forward,
    mut mean: Tensor<1>,
    variance: Tensor<1>,
    running: Running,
) -> ([Tensor<1>; 2], Running) {
    let blend = |old: &Tensor<1>, new: &Tensor<1>, gain: f32| {
        old.clone() * (1.0 - op.momentum) + new.clone().without_autodiff() * gain
    };
    let new_mean = blend(&running.mean, &mean, op.momentum);
    let new_variance = blend(&running.variance, &variance, op.momentum * op.correction);
    // A mean that is not finite makes the variance NaN too.
    let corrected = variance.clone().without_autodiff() * op.correction;
    let bad = corrected.lower_equal_scalar(f32::MAX).bool_not();
    let inverse = |variance: Tensor<1>| (variance + op.epsilon).sqrt().recip();
    let (mut inv_std, mut kept) = (inverse(variance.clone()), bad.clone());
    if op.constant_within >= 0.0 {
        let limit = mean.clone().without_autodiff().abs() * op.constant_within;
        let limit = limit.clamp_min(op.epsilon.sqrt() * super::types::FAINT);
        let constant = variance.without_autodiff().sqrt().lower_equal(limit);
        let beside = |it: Tensor<1>| joining(it, &inv_std);
        mean = mean.mask_where(constant.clone(), beside(running.mean.clone()));
        let of_running = beside(-inverse(running.variance.clone()));
        inv_std = inv_std.mask_where(constant.clone(), of_running);
        kept = kept.bool_or(constant);
    }
    let running = Running {
        mean: new_mean.mask_where(kept.clone(), running.mean),
        variance: new_variance.mask_where(kept, running.variance),
        rejected: (running.rejected.clone()).mask_where(bad.clone(), running.rejected + 1.0),
    };
    ([mean, inv_std.mask_fill(bad, f32::NAN)], running)
}

/// The sums of the output's gradient, and of that times the centred input.
pub fn sums([input, upstream]: [Tensor<3>; 2], mean: Tensor<1>) -> [Tensor<1>; 2] {
    let ((input, _), (upstream, _)) = (rows(input), rows(upstream));
    let weighted = upstream.clone() * (input - spread(mean));
    [sum(upstream), sum(weighted)]
}

/// From the [`sums`] of the whole batch that the statistics came from, which has `count` values per channel.
pub fn input_grad(
    [input, upstream]: [Tensor<3>; 2],
    [gamma, mean, inv_std]: [Tensor<1>; 3],
    sums: [Tensor<1>; 2],
    count: f32,
) -> Tensor<3> {
    let dtype = input.dtype();
    let ((input, _), (upstream, _)) = (rows(input), rows(upstream));
    let centred = input - spread(mean);
    from_centred(centred, upstream, [gamma, inv_std], sums, count).cast(dtype)
}

fn from_centred(
    centred: Tensor<3>,
    upstream: Tensor<3>,
    [gamma, inv_std]: [Tensor<1>; 2],
    [plain, weighted]: [Tensor<1>; 2],
    count: f32,
) -> Tensor<3> {
    // Running statistics do not depend on the input.
    let constant = inv_std.clone().lower_scalar(0.0);
    let [plain, weighted] = [plain, weighted].map(|sum| sum.mask_fill(constant.clone(), 0.0));
    let slope = weighted * inv_std.clone() * inv_std.clone() / -count;
    (centred * spread(slope) + upstream - spread(plain / count)) * spread(gamma * inv_std.abs())
}

/// Returns the gradients of the input, and of γ and β.
pub fn backward(
    [input, upstream]: [Tensor<3>; 2],
    [gamma, mean, inv_std]: [Tensor<1>; 3],
) -> (Tensor<3>, [Tensor<1>; 2]) {
    let dtype = input.dtype();
    let ((input, count), (upstream, _)) = (rows(input), rows(upstream));
    let centred = input - spread(mean);
    let sums = [upstream.clone(), upstream.clone() * centred.clone()].map(sum);
    let grads = [sums[1].clone() * inv_std.clone().abs(), sums[0].clone()];
    let input_grad = from_centred(centred, upstream, [gamma, inv_std], sums, count);
    (input_grad.cast(dtype), grads)
}

/// As `[batch, channels, rest]` in f32, and the number of values per channel.
fn rows<const D: usize>(tensor: Tensor<D>) -> (Tensor<3>, f32) {
    let shape = tensor.shape();
    let (batch, rest) = (shape[0], shape[2..].iter().product::<usize>());
    let tensor = tensor.cast(DType::F32).reshape([batch, shape[1], rest]);
    (tensor, (batch * rest) as f32)
}

fn sum(rows: Tensor<3>) -> Tensor<1> {
    let [_, channels, rest] = rows.dims();
    let per_sample = if rest == 1 { rows } else { sum_along(rows, 2) };
    sum_along(per_sample, 0).reshape([channels])
}

fn spread<const D: usize>(per_channel: Tensor<1>) -> Tensor<D> {
    let [channels] = per_channel.dims();
    let shape: [usize; D] = std::array::from_fn(|axis| if axis == 1 { channels } else { 1 });
    per_channel.reshape(shape)
}
