//! The two passes, as operations.
//!
//! Between them go the *statistics*: two f32 values per row, which are its largest logit and the logarithm of the sum
//! of exponentials relative to that. As one number, they would lose three digits at logits of 60,000. A last pair starts
//! with 1 over the targets' total weight.

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Shape, Tensor};
use burn_amp_core::extension::{Spec, counted, spec, vector};
#[cfg(feature = "serve")]
use burn_amp_core::extension::{Tensors, remote};
use burn_amp_core::operation;

#[cfg(feature = "kernels")]
use super::kernels;
use super::portable::Labels;
use super::types::{Loss, LossGrad};

fn statistics(logits: &Shape) -> Spec {
    vector(2 * logits[0] + 2, DType::F32)
}

/// Parts the class weights from the other tensors.
fn split<T, const N: usize>(mut inputs: Vec<T>) -> ([T; N], Option<T>) {
    let weights = inputs.split_off(N).pop();
    (counted(inputs), weights)
}

impl Loss {
    fn labels(
        &self,
        logits: &DispatchTensor,
        targets: DispatchTensor,
        weights: Option<DispatchTensor>,
    ) -> Labels {
        let targets = Tensor::from_dispatch(targets);
        let weights = weights.map(Tensor::from_dispatch);
        Labels::new(self, targets, weights, logits.shape()[1])
    }

    /// `between` are the tensors from the logits to the targets.
    #[cfg(feature = "serve")]
    fn conform(&self, inputs: Tensors, between: fn(&Shape) -> Vec<Spec>) -> remote::Accepted {
        let (shape, dtype) = remote::leading(&inputs, 2)?;
        let mut expected = vec![(Shape::new([shape[0], shape[1]]), dtype)];
        expected.extend(between(&shape));
        expected.push(vector(shape[0], DType::I32));
        expected.extend(self.mean_weight.map(|_| vector(shape[1], DType::F32)));
        remote::conform(inputs, &expected)
    }
}

operation!(Loss, "burn_amp::cross_entropy", |op, inputs| {
    outputs: [vector(1, DType::F32), statistics(&inputs[0].shape())],
    portable: {
        let ([logits, targets], weights) = split(inputs);
        let (loss, statistics) = op.labels(&logits, targets, weights).of_logits(Tensor::from_dispatch(logits));
        [loss, statistics].map(Tensor::into_dispatch)
    },
    fits: |hardware, logits| kernels::fits(op, hardware, logits),
    launch: kernels::forward(op, split(inputs)),
    accept: op.conform(inputs, |_| Vec::new()),
});

operation!(LossGrad, "burn_amp::cross_entropy_backward", |LossGrad(op), inputs| {
    outputs: [spec(&inputs[0])],
    portable: {
        let ([logits, upstream, statistics, targets], weights) = split(inputs);
        let (labels, vectors) = (op.labels(&logits, targets, weights), [upstream, statistics]);
        [labels.grad(Tensor::from_dispatch(logits), vectors.map(Tensor::from_dispatch)).into_dispatch()]
    },
    fits: |hardware, logits| kernels::fits(op, hardware, logits),
    launch: [kernels::backward(op, split(inputs))],
    accept: op.conform(inputs, |logits| vec![vector(1, DType::F32), statistics(logits)]),
});
