//! BatchNorm's passes in a group. Each stops in the middle, where the replicas exchange their *totals*: four numbers for
//! each channel. Forward these are the mean, the sum of squared deviations from it, the count, and what the mean has missed.
//! Backward they are the sums of the output's gradient, and of that times the centred input. Zeros stand for no values.

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Tensor};
#[cfg(feature = "serve")]
use burn_amp_core::extension::remote;
use burn_amp_core::extension::{Spec, Tensors, counted, reshaped, spec, vector};

#[cfg(feature = "kernels")]
use super::kernels::shared as kernels;
use super::passes::{like_input, rank_3};
use super::portable;
use super::types::{Gradients, Merge, Normalize, PER_CHANNEL, Running, Totals};

fn own_totals(input: &DispatchTensor) -> Spec {
    vector(PER_CHANNEL * input.shape()[1], DType::F32)
}

/// The four numbers, each as `[replicas, channels]`.
fn columns(totals: DispatchTensor, channels: usize) -> [Tensor<2>; PER_CHANNEL] {
    let totals = Tensor::<1>::from_dispatch(totals);
    let replicas = totals.dims()[0] / (PER_CHANNEL * channels);
    let totals = totals.reshape([replicas, channels, PER_CHANNEL]);
    let column = |at| totals.clone().narrow(2, at, 1);
    std::array::from_fn(|at| column(at).reshape([replicas, channels]))
}

fn totals(_: &Totals, mut inputs: Tensors) -> Tensors {
    let input = rank_3(inputs.remove(0));
    let columns = match <[_; 2]>::try_from(inputs) {
        Ok([upstream, mean]) => {
            let [plain, weighted] =
                portable::sums([input, rank_3(upstream)], Tensor::from_dispatch(mean));
            let zeros = plain.zeros_like();
            [plain, weighted, zeros.clone(), zeros]
        }
        Err(_) => {
            let [batch, _, rest] = input.dims();
            let [rough, missed, variance] = portable::centre(input).1;
            let count = (batch * rest) as f32;
            let squares = variance.clone() * count;
            [rough, squares, variance.full_like(count), missed]
        }
    };
    let totals = Tensor::stack::<2>(columns.into(), 1);
    vec![totals.flatten::<1>(0, 1).into_dispatch()]
}

fn merge(op: &Merge, inputs: Tensors) -> Tensors {
    let [totals, running @ ..] = counted::<_, 4>(inputs);
    let [means, squares, counts, missed] = columns(totals, running[0].shape()[0]);
    let average = |values: Tensor<2>| (values * (counts.clone() / op.values)).sum_dim(0);
    // As within a replica, what a rough mean has missed shows in the gaps to it.
    let rough = average(means.clone());
    let gaps = means - rough.clone() + missed;
    let missed = average(gaps.clone());
    // The gap of a replica without values may be too large to square.
    let gaps = (gaps - missed.clone()) * counts.clone().clamp_max(1.0);
    let variance = (squares / op.values).sum_dim(0) + average(gaps.square());

    let [mean, variance] = [rough + missed, variance].map(|it| it.flatten::<1>(0, 1));
    let running = Running::from_tensors(running);
    let (saved, running) = portable::absorb(op.settings, mean, variance, running);
    let saved = saved.map(Tensor::into_dispatch);
    saved.into_iter().chain(running.into_tensors()).collect()
}

fn normalize(_: &Normalize, inputs: Tensors) -> Tensors {
    let [input, vectors @ ..] = counted::<_, 5>(inputs);
    let shape = input.shape();
    let [gamma, beta, mean, inv_std] = vectors.map(Tensor::<1>::from_dispatch);
    let output = portable::affine(rank_3(input), mean, gamma * inv_std.abs(), beta);
    vec![reshaped(output, shape)]
}

fn gradients(op: &Gradients, inputs: Tensors) -> Tensors {
    let [input, upstream, gamma, mean, inv_std, own, all] = counted(inputs);
    let shape = input.shape();
    let vectors = [gamma, mean, inv_std].map(Tensor::<1>::from_dispatch);
    let [[beta_grad, weighted], all] = [own, all].map(|totals| {
        let [plain, weighted, ..] = columns(totals, shape[1]);
        [plain, weighted].map(|it| it.sum_dim(0).flatten::<1>(0, 1))
    });
    let gamma_grad = weighted * vectors[2].clone().abs();
    let input_grad = portable::input_grad([input, upstream].map(rank_3), vectors, all, op.values);
    let [gamma_grad, beta_grad] = [gamma_grad, beta_grad].map(Tensor::into_dispatch);
    vec![reshaped(input_grad, shape), gamma_grad, beta_grad]
}

/// The length of the totals of one or more replicas, if `totals` has such a length.
#[cfg(feature = "serve")]
fn of_replicas(totals: Option<&DispatchTensor>, channels: usize) -> Spec {
    let one = PER_CHANNEL * channels.max(1);
    let len = totals.map_or(0, |totals| totals.shape().num_elements());
    vector(len.max(one).next_multiple_of(one), DType::F32)
}

/// Declares each operation by its outputs, and by the inputs that a server expects if the first is of this rank.
macro_rules! operations {
    ($($type:ident, $name:ident, $rank:literal, |$inputs:ident| $outputs:expr, $expected:expr;)+) => {$(
        burn_amp_core::operation!($type, concat!("burn_safe_norm::", stringify!($name), "_2"), |op, $inputs| {
            outputs: $outputs,
            portable: $name(op, $inputs),
            fits: |hardware, first| burn_amp_core::extension::launch::fits(hardware, first),
            launch: kernels::$name(op, $inputs),
            accept: {
                remote::leading(&$inputs, $rank)?;
                let expected: Vec<Spec> = $expected;
                remote::conform($inputs, &expected)
            },
        });
    )+};
}

operations! {
    Totals, totals, 2, |inputs| [own_totals(&inputs[0])], match inputs.len() {
        1 => like_input(&inputs[0], 1, 0),
        _ => like_input(&inputs[0], 2, 1),
    };
    Merge, merge, 1, |inputs| vec![spec(&inputs[1]); 5], {
        let channels = inputs.get(1).map_or(1, |it| it.shape().num_elements().max(1));
        [vec![of_replicas(inputs.first(), channels)], vec![vector(channels, DType::F32); 3]].concat()
    };
    Normalize, normalize, 2, |inputs| [spec(&inputs[0])], like_input(&inputs[0], 1, 4);
    Gradients, gradients, 2, |inputs| like_input(&inputs[0], 1, 2), {
        let totals = vec![own_totals(&inputs[0]), of_replicas(inputs.get(6), inputs[0].shape()[1])];
        [like_input(&inputs[0], 2, 3), totals].concat()
    };
}
