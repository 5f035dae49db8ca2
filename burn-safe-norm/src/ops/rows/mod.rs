//! The passes of LayerNorm and RmsNorm.
//!
//! The input, the output and their gradients are `[..., len]` in one type, and never empty. The parameters are f32.
//! The forward pass leaves two f32 *statistics* per row: the mean, and the inverse deviation. The mean is taken
//! relative to the row's first value, so that a large one costs no precision.

#[cfg(all(test, feature = "kernels"))]
mod cuda_source;
#[cfg(feature = "kernels")]
mod kernels;
mod portable;
mod types;

use burn::backend::TensorMetadata;
use burn::tensor::{DType, Device, Shape, Tensor};

pub use types::{RowBackward, RowForward};

use burn_amp_core::extension::autodiff::{Node, can_attach};
#[cfg(feature = "serve")]
use burn_amp_core::extension::remote::{conform, leading};
use burn_amp_core::extension::{
    Route, Spec, Tensors, as_matrix, counted, pass, plain, reshaped, route, spec, vector,
};
use burn_amp_core::operation;

/// `input` and the parameters are on one device, with one kind of autodiff or none.
pub fn normalize<const D: usize>(
    op: RowForward,
    input: Tensor<D>,
    gamma: Tensor<1>,
    beta: Option<Tensor<1>>,
) -> Tensor<D> {
    let mut inputs = vec![plain(&input), plain(&gamma)];
    if route(&op, &inputs[0]) == Route::Fallback {
        super::warn_if_gpu(&Device::new(inputs[0].device()));
    }
    if !can_attach(&inputs[0]) {
        // Burn differentiates each operation.
        let (shape, rows) = (input.shape(), as_matrix(input.into_dispatch()));
        return portable::forward(op, rows, gamma, beta).0.reshape(shape);
    }
    inputs.extend(beta.as_ref().map(plain));
    let [output, statistics] = pass(op, inputs);
    let forward = move |inputs| {
        let [output, _] = pass(op, inputs);
        output
    };

    let op = RowBackward {
        centred: op.centred,
        of_parameters: gamma.is_tracked() || beta.as_ref().is_some_and(Tensor::is_tracked),
    };
    let backward = move |mut kept: Tensors, upstream| -> Tensors {
        kept.insert(1, upstream);
        kept.push(statistics);
        match op.of_parameters {
            true => pass::<3>(op, kept).into(),
            false => pass::<1>(op, kept).into(),
        }
    };
    let parameters = [Some(gamma), beta].into_iter().flatten();
    let parents =
        std::iter::once(input.into_dispatch()).chain(parameters.map(Tensor::into_dispatch));
    let node = Node::of(parents).keeping(2).remade_by(forward);
    node.attach(output, backward)
}

fn len(shape: &Shape) -> usize {
    shape[shape.num_dims() - 1]
}

fn parameter(input: &Shape) -> Spec {
    vector(len(input), DType::F32)
}

fn statistics(input: &Shape) -> Spec {
    vector(2 * (input.num_elements() / len(input)), DType::F32)
}

// The number in a name changes whenever the operation's settings or tensors do.
operation!(RowForward, "burn_safe_norm::row_forward_1", |op, inputs| {
    outputs: [spec(&inputs[0]), statistics(&inputs[0].shape())],
    portable: {
        let beta = inputs.split_off(2).pop().map(Tensor::from_dispatch);
        let [input, gamma] = counted(inputs);
        let (shape, gamma) = (input.shape(), Tensor::from_dispatch(gamma));
        let (output, statistics) = portable::forward(*op, as_matrix(input), gamma, beta);
        [reshaped(output, shape), statistics.into_dispatch()]
    },
    fits: |hardware, input| kernels::fits(hardware, input),
    launch: {
        let beta = inputs.split_off(2).pop();
        kernels::forward(*op, counted(inputs), beta)
    },
    accept: {
        let input = leading(&inputs, 1)?;
        let parameters = vec![parameter(&input.0); inputs.len().clamp(2, 3) - 1];
        conform(inputs, &[vec![input], parameters].concat())
    },
});

operation!(RowBackward, "burn_safe_norm::row_backward_1", |op, inputs| {
    outputs: {
        let parameters = vec![parameter(&inputs[0].shape()); 2 * usize::from(op.of_parameters)];
        [vec![spec(&inputs[0])], parameters].concat()
    },
    portable: {
        let [input, upstream, vectors @ ..] = counted::<_, 4>(inputs);
        let (shape, vectors) = (input.shape(), vectors.map(Tensor::from_dispatch));
        let (input_grad, grads) = portable::backward(*op, [input, upstream].map(as_matrix), vectors);
        std::iter::once(reshaped(input_grad, shape)).chain(grads.into_iter().map(Tensor::into_dispatch))
    },
    fits: |hardware, input| kernels::fits(hardware, input),
    launch: kernels::backward(*op, counted(inputs)),
    accept: {
        let input = leading(&inputs, 1)?;
        let (gamma, statistics) = (parameter(&input.0), statistics(&input.0));
        conform(inputs, &[input.clone(), input, gamma, statistics])
    },
});
