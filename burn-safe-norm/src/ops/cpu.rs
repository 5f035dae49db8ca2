//! Gives Flex the portable passes as one autodiff node, so that it too keeps little for backward.

use burn::backend::Flex;
use burn::backend::tensor::FloatTensor;

use super::typed::{lift, lower};
use super::{Backward, Forward, Run, untyped};

type Primitive = FloatTensor<Flex>;

impl Run<Forward, 6, 6> for Flex {
    fn run(op: Forward, inputs: [Primitive; 6]) -> [Primitive; 6] {
        untyped::forward(op, inputs.map(lift::<Flex>)).map(lower::<Flex>)
    }
}

impl Run<Backward, 5, 3> for Flex {
    fn run(_: Backward, inputs: [Primitive; 5]) -> [Primitive; 3] {
        untyped::backward(inputs.map(lift::<Flex>)).map(lower::<Flex>)
    }
}
