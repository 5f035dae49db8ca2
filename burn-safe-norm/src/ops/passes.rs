//! The two passes of a training batch, as operations.

use burn::backend::ops::FloatTensorOps;
use burn::backend::{Dispatch, DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Shape, Tensor};

#[cfg(feature = "kernels")]
use super::kernels;
use super::portable;
use super::types::{Backward, Forward, Running};
use burn_amp_core::extension::{Fallible, Op, Spec, Tensors, counted, reshaped, spec};
#[cfg(feature = "kernels")]
use burn_amp_core::extension::{cube::Buffers, launch};

// The number in a name changes whenever the operation's settings or tensors do.
impl Op for Forward {
    const NAME: &'static str = "burn_safe_norm::forward_2";

    fn outputs(&self, inputs: &[DispatchTensor]) -> Vec<Spec> {
        like_input_and_vectors(&inputs[0], 5)
    }

    fn portable(&self, inputs: Tensors) -> Fallible<Tensors> {
        let [input, gamma, beta, running @ ..] = counted::<_, 6>(inputs);
        let (shape, parameters) = (input.shape(), [gamma, beta].map(Tensor::from_dispatch));
        let (output, saved, running) = portable::forward(
            *self,
            rank_3(input),
            parameters,
            Running::from_tensors(running),
        );
        let outputs =
            std::iter::once(reshaped(output, shape)).chain(saved.map(Tensor::into_dispatch));
        Ok(outputs.chain(running.into_tensors()).collect())
    }

    #[cfg(feature = "kernels")]
    fn fits(&self, hardware: &cubecl::ir::HardwareProperties, input: &DispatchTensor) -> bool {
        launch::fits(hardware, &input.shape())
    }

    #[cfg(feature = "kernels")]
    fn launch(&self, inputs: Buffers) -> Fallible<Buffers> {
        Ok(kernels::forward(*self, counted(inputs)).into())
    }

    #[cfg(feature = "serve")]
    fn accept(&self, inputs: Tensors) -> Result<Tensors, String> {
        accept(inputs, 1, 5)
    }
}

impl Op for Backward {
    const NAME: &'static str = "burn_safe_norm::backward_2";

    fn outputs(&self, inputs: &[DispatchTensor]) -> Vec<Spec> {
        like_input_and_vectors(&inputs[0], 2)
    }

    fn portable(&self, inputs: Tensors) -> Fallible<Tensors> {
        let [input, upstream, vectors @ ..] = counted::<_, 5>(inputs);
        let (shape, vectors) = (input.shape(), vectors.map(Tensor::from_dispatch));
        let (input_grad, grads) = portable::backward([input, upstream].map(rank_3), vectors);
        Ok(std::iter::once(reshaped(input_grad, shape))
            .chain(grads.map(Tensor::into_dispatch))
            .collect())
    }

    #[cfg(feature = "kernels")]
    fn fits(&self, hardware: &cubecl::ir::HardwareProperties, input: &DispatchTensor) -> bool {
        launch::fits(hardware, &input.shape())
    }

    #[cfg(feature = "kernels")]
    fn launch(&self, inputs: Buffers) -> Fallible<Buffers> {
        Ok(kernels::backward(counted(inputs)).into())
    }

    #[cfg(feature = "serve")]
    fn accept(&self, inputs: Tensors) -> Result<Tensors, String> {
        accept(inputs, 2, 3)
    }
}

fn like_input_and_vectors(input: &DispatchTensor, vectors: usize) -> Vec<Spec> {
    let vector = (Shape::new([input.shape()[1]]), DType::F32);
    std::iter::once(spec(input))
        .chain(std::iter::repeat_n(vector, vectors))
        .collect()
}

/// The first `like_input` get the first one's type. The `vectors` after them are over its channels, and get f32.
#[cfg(feature = "serve")]
fn accept(tensors: Tensors, like_input: usize, vectors: usize) -> Result<Tensors, String> {
    use burn_amp_core::extension::remote::{conform, leading};

    let input = leading(&tensors, 2)?;
    let vector = (Shape::new([input.0[1]]), DType::F32);
    conform(
        tensors,
        &[vec![input; like_input], vec![vector; vectors]].concat(),
    )
}

pub fn rank_3(tensor: DispatchTensor) -> Tensor<3> {
    let shape = tensor.shape();
    let shape = Shape::new([shape[0], shape[1], shape[2..].iter().product()]);
    Tensor::from_dispatch(Dispatch::float_reshape(tensor, shape))
}
