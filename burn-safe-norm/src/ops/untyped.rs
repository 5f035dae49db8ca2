//! The passes on tensors of any rank and backend, without autodiff.

use burn::backend::ops::FloatTensorOps;
use burn::backend::{Dispatch, DispatchTensor, TensorMetadata};
use burn::tensor::{Shape, Tensor};

use super::{Forward, Running, portable};

pub fn forward(op: Forward, inputs: [DispatchTensor; 6]) -> [DispatchTensor; 6] {
    let [input, gamma, beta, running @ ..] = inputs;
    let (shape, parameters) = (input.shape(), [gamma, beta].map(Tensor::from_dispatch));
    let running = Running::from_array(running);
    let (output, saved, running) = portable::forward(op, rank_3(input), parameters, running);

    let [mean, inv_std] = saved.map(Tensor::into_dispatch);
    let [new_mean, new_variance, rejected] = running.into_array();
    let output = reshaped(output, shape);
    [output, mean, inv_std, new_mean, new_variance, rejected]
}

pub fn backward([input, upstream, vectors @ ..]: [DispatchTensor; 5]) -> [DispatchTensor; 3] {
    let (shape, vectors) = (input.shape(), vectors.map(Tensor::from_dispatch));
    let alone = |sums, count| (sums, count);
    let (input_grad, grads) = portable::backward([input, upstream].map(rank_3), vectors, alone);
    let [gamma_grad, beta_grad] = grads.map(Tensor::into_dispatch);
    [reshaped(input_grad, shape), gamma_grad, beta_grad]
}

pub fn rank_3(tensor: DispatchTensor) -> Tensor<3> {
    let shape = tensor.shape();
    let shape = Shape::new([shape[0], shape[1], shape[2..].iter().product()]);
    Tensor::from_dispatch(Dispatch::float_reshape(tensor, shape))
}

pub fn reshaped(tensor: Tensor<3>, shape: Shape) -> DispatchTensor {
    Dispatch::float_reshape(tensor.into_dispatch(), shape)
}
