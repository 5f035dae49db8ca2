//! The two passes of a training batch, as operations.

use burn::backend::ops::FloatTensorOps;
use burn::backend::{Dispatch, DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Shape, Tensor};
#[cfg(feature = "serve")]
use burn_amp_core::extension::remote;
use burn_amp_core::extension::{Spec, counted, reshaped, spec, vector};
use burn_amp_core::operation;

#[cfg(feature = "kernels")]
use super::kernels;
use super::portable;
use super::types::{Backward, Forward, Running};

// The number in a name changes whenever the operation's settings or tensors do.
operation!(Forward, "burn_safe_norm::forward_3", |op, inputs| {
    outputs: like_input(&inputs[0], 1, 5),
    portable: {
        let [input, gamma, beta, running @ ..] = counted::<_, 6>(inputs);
        let (shape, parameters) = (input.shape(), [gamma, beta].map(Tensor::from_dispatch));
        let running = Running::from_tensors(running);
        let (output, saved, running) = portable::forward(*op, rank_3(input), parameters, running);
        let vectors = saved.map(Tensor::into_dispatch).into_iter().chain(running.into_tensors());
        std::iter::once(reshaped(output, shape)).chain(vectors)
    },
    fits: |hardware, input| burn_amp_core::extension::launch::fits(hardware, input),
    launch: kernels::forward::launch(*op, counted(inputs)),
    accept: conform(inputs, 1, 5),
});

operation!(Backward, "burn_safe_norm::backward_3", |_, inputs| {
    outputs: like_input(&inputs[0], 1, 2),
    portable: {
        let [input, upstream, vectors @ ..] = counted::<_, 5>(inputs);
        let (shape, vectors) = (input.shape(), vectors.map(Tensor::from_dispatch));
        let (input_grad, grads) = portable::backward([input, upstream].map(rank_3), vectors);
        std::iter::once(reshaped(input_grad, shape)).chain(grads.map(Tensor::into_dispatch))
    },
    fits: |hardware, input| burn_amp_core::extension::launch::fits(hardware, input),
    launch: kernels::backward::launch(counted(inputs)),
    accept: conform(inputs, 2, 3),
});

/// So many `tensors` like `input`, and then so many f32 `vectors` over its channels.
pub fn like_input(input: &DispatchTensor, tensors: usize, vectors: usize) -> Vec<Spec> {
    let vector = vector(input.shape()[1], DType::F32);
    [vec![spec(input); tensors], vec![vector; vectors]].concat()
}

#[cfg(feature = "serve")]
fn conform(inputs: Vec<DispatchTensor>, tensors: usize, vectors: usize) -> remote::Accepted {
    remote::leading(&inputs, 2)?;
    let expected = like_input(&inputs[0], tensors, vectors);
    remote::conform(inputs, &expected)
}

pub fn rank_3(tensor: DispatchTensor) -> Tensor<3> {
    let shape = tensor.shape();
    let shape = Shape::new([shape[0], shape[1], shape[2..].iter().product()]);
    Tensor::from_dispatch(Dispatch::float_reshape(tensor, shape))
}
