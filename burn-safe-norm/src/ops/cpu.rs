//! Gives Flex the portable passes as one autodiff node, so that it too keeps little for backward.

use burn::backend::ops::FloatTensorOps;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Flex, TensorMetadata};
use burn::tensor::{Shape, Tensor};

use super::typed::{lift, lower};
use super::{Backward, Forward, Run, Running, portable};

type Primitive = FloatTensor<Flex>;

impl Run<Forward, 6, 6> for Flex {
    fn run(op: Forward, [input, gamma, beta, running @ ..]: [Primitive; 6]) -> [Primitive; 6] {
        let (shape, parameters) = (input.shape(), [gamma, beta].map(vector));
        let running = Running::from_array(running.map(lift::<Flex>));
        let (output, saved, running) = portable::forward(op, rank_3(input), parameters, running);

        let [mean, inv_std] = saved.map(primitive);
        let [new_mean, new_variance, rejected] = running.into_array().map(lower::<Flex>);
        let output = Flex::float_reshape(primitive(output), shape);
        [output, mean, inv_std, new_mean, new_variance, rejected]
    }
}

impl Run<Backward, 5, 3> for Flex {
    fn run(_: Backward, [input, upstream, vectors @ ..]: [Primitive; 5]) -> [Primitive; 3] {
        let shape = input.shape();
        let (input_grad, grads) =
            portable::backward([input, upstream].map(rank_3), vectors.map(vector));
        let [gamma_grad, beta_grad] = grads.map(primitive);
        [
            Flex::float_reshape(primitive(input_grad), shape),
            gamma_grad,
            beta_grad,
        ]
    }
}

fn rank_3(tensor: Primitive) -> Tensor<3> {
    let shape = tensor.shape();
    let shape = Shape::new([shape[0], shape[1], shape[2..].iter().product()]);
    Tensor::from_dispatch(lift::<Flex>(Flex::float_reshape(tensor, shape)))
}

fn vector(tensor: Primitive) -> Tensor<1> {
    Tensor::from_dispatch(lift::<Flex>(tensor))
}

fn primitive<const D: usize>(tensor: Tensor<D>) -> Primitive {
    lower::<Flex>(tensor.into_dispatch())
}
