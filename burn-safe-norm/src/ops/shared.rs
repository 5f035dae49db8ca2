//! BatchNorm's passes in a group. Each stops in the middle, where the replicas exchange their *totals*: four numbers for
//! each channel. Forward these are the mean, the sum of squared deviations from it, the count, and what the mean has missed.
//! Backward they are the sums of the output's gradient, and of that times the centred input. Zeros stand for no values.

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Shape, Tensor};
use serde::{Deserialize, Serialize};

#[cfg(feature = "kernels")]
use super::kernels::shared as kernels;
use super::passes::rank_3;
use super::portable;
use super::types::{Forward, Running};
use burn_amp_core::extension::{Fallible, Op, Spec, Tensors, counted, reshaped, spec};
#[cfg(feature = "kernels")]
use burn_amp_core::extension::{cube::Buffers, launch};

pub const PER_CHANNEL: usize = 4;

/// - In: the input, and for the backward pass the output's gradient and the mean.
/// - Out: this replica's totals.
#[derive(Serialize, Deserialize)]
pub struct Totals;

/// The middle of [`Forward`].
///
/// - In: the totals of all replicas, one after another, then [`Running`].
/// - Out: mean, inverse deviation, then [`Running`].
#[derive(Serialize, Deserialize)]
pub struct Merge {
    pub settings: Forward,
    /// Per channel, over all replicas.
    pub values: f32,
}

/// - In: input, γ, β, mean, inverse deviation.
/// - Out: output.
#[derive(Serialize, Deserialize)]
pub struct Normalize;

/// - In: input, the output's gradient, γ, mean, inverse deviation, this replica's totals, and those of all.
/// - Out: the gradients of the input, γ and β.
#[derive(Serialize, Deserialize)]
pub struct Gradients {
    /// Per channel, over all replicas.
    pub values: f32,
}

fn vector(len: usize) -> Spec {
    (Shape::new([len]), DType::F32)
}

fn channels(input: &DispatchTensor) -> usize {
    input.shape()[1]
}

/// The four numbers, each as `[replicas, channels]`.
fn columns(totals: DispatchTensor, channels: usize) -> [Tensor<2>; PER_CHANNEL] {
    let totals = Tensor::<1>::from_dispatch(totals);
    let replicas = totals.dims()[0] / (PER_CHANNEL * channels);
    let totals = totals.reshape([replicas, channels, PER_CHANNEL]);
    std::array::from_fn(|at| {
        totals
            .clone()
            .narrow(2, at, 1)
            .reshape([replicas, channels])
    })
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
            let ([batch, _, rest], [rough, missed, variance]) =
                (input.dims(), portable::moments(input));
            let count = (batch * rest) as f32;
            [
                rough,
                variance.clone() * count,
                variance.full_like(count),
                missed,
            ]
        }
    };
    vec![
        Tensor::stack::<2>(columns.into(), 1)
            .flatten::<1>(0, 1)
            .into_dispatch(),
    ]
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
    let (inv_std, running) = portable::absorb(
        op.settings,
        mean.clone(),
        variance,
        Running::from_tensors(running),
    );
    [mean, inv_std]
        .map(Tensor::into_dispatch)
        .into_iter()
        .chain(running.into_tensors())
        .collect()
}

fn normalize(_: &Normalize, inputs: Tensors) -> Tensors {
    let [input, vectors @ ..] = counted::<_, 5>(inputs);
    let (shape, [gamma, beta, mean, inv_std]) =
        (input.shape(), vectors.map(Tensor::<1>::from_dispatch));
    vec![reshaped(
        portable::affine(rank_3(input), mean, gamma * inv_std, beta),
        shape,
    )]
}

fn gradients(op: &Gradients, inputs: Tensors) -> Tensors {
    let [input, upstream, gamma, mean, inv_std, own, all] = counted(inputs);
    let (shape, vectors) = (
        input.shape(),
        [gamma, mean, inv_std].map(Tensor::<1>::from_dispatch),
    );
    let [[beta_grad, weighted], all] = [own, all].map(|totals| {
        let [plain, weighted, ..] = columns(totals, shape[1]);
        [plain, weighted].map(|it| it.sum_dim(0).flatten::<1>(0, 1))
    });
    let gamma_grad = weighted * vectors[2].clone();
    let input_grad = portable::input_grad([input, upstream].map(rank_3), vectors, all, op.values);
    vec![
        reshaped(input_grad, shape),
        gamma_grad.into_dispatch(),
        beta_grad.into_dispatch(),
    ]
}

/// The length of the totals of one or more replicas, if `totals` has such a length.
#[cfg(feature = "serve")]
fn of_replicas(totals: Option<&DispatchTensor>, channels: usize) -> Spec {
    let one = PER_CHANNEL * channels.max(1);
    vector(
        totals
            .map_or(0, |it| it.shape().num_elements())
            .max(one)
            .next_multiple_of(one),
    )
}

/// Declares each operation by its outputs, and by the inputs that a server expects if the first is of this rank.
macro_rules! operations {
    ($($op:ident, $name:ident, $rank:literal, |$inputs:ident| $outputs:expr, $expected:expr;)+) => {$(
        impl Op for $op {
            const NAME: &'static str = concat!("burn_safe_norm::", stringify!($name), "_1");

            fn outputs(&self, $inputs: &[DispatchTensor]) -> Vec<Spec> {
                $outputs
            }

            fn portable(&self, inputs: Tensors) -> Fallible<Tensors> {
                Ok($name(self, inputs))
            }

            #[cfg(feature = "kernels")]
            fn fits(&self, hardware: &cubecl::ir::HardwareProperties, first: &DispatchTensor) -> bool {
                launch::fits(hardware, &first.shape())
            }

            #[cfg(feature = "kernels")]
            fn launch(&self, inputs: Buffers) -> Fallible<Buffers> {
                Ok(kernels::$name(self, inputs))
            }

            #[cfg(feature = "serve")]
            fn accept(&self, $inputs: Tensors) -> Result<Tensors, String> {
                burn_amp_core::extension::remote::leading(&$inputs, $rank)?;
                let expected: Vec<Spec> = $expected;
                burn_amp_core::extension::remote::conform($inputs, &expected)
            }
        }
    )+};
}

operations! {
    Totals, totals, 2, |inputs| vec![vector(PER_CHANNEL * channels(&inputs[0]))], match inputs.len() {
        1 => vec![spec(&inputs[0])],
        _ => vec![spec(&inputs[0]), spec(&inputs[0]), vector(channels(&inputs[0]))],
    };
    Merge, merge, 1, |inputs| vec![spec(&inputs[1]); 5], {
        let channels = inputs.get(1).map_or(1, |it| it.shape().num_elements().max(1));
        [vec![of_replicas(inputs.first(), channels)], vec![vector(channels); 3]].concat()
    };
    Normalize, normalize, 2, |inputs| vec![spec(&inputs[0])], {
        [vec![spec(&inputs[0])], vec![vector(channels(&inputs[0])); 4]].concat()
    };
    Gradients, gradients, 2, |inputs| vec![spec(&inputs[0]), spec(&inputs[2]), spec(&inputs[2])], {
        let channels = channels(&inputs[0]);
        let totals = vec![vector(PER_CHANNEL * channels), of_replicas(inputs.get(6), channels)];
        [vec![spec(&inputs[0]); 2], vec![vector(channels); 3], totals].concat()
    };
}
