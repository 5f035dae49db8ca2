//! The two passes, as operations.
//!
//! Between them go the *statistics*: two f32 values per row, which are its largest logit and the logarithm of the sum
//! of exponentials relative to that. As one number, they would lose three digits at logits of 60,000. A last pair starts
//! with 1 over the targets' total weight.

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Shape, Tensor};

#[cfg(feature = "kernels")]
use super::kernels;
use super::portable::Labels;
use super::types::{Loss, LossGrad};
#[cfg(feature = "serve")]
use burn_amp_core::extension::remote::{conform, leading};
use burn_amp_core::extension::{Fallible, Op, Spec, Tensors, counted, spec};
#[cfg(feature = "kernels")]
use burn_amp_core::extension::{cube::Buffers, rows};

fn scalar() -> Spec {
    (Shape::new([1]), DType::F32)
}

fn statistics(logits: &Shape) -> Spec {
    (Shape::new([2 * logits[0] + 2]), DType::F32)
}

impl Loss {
    /// Parts the class weights from the other tensors.
    fn split<T, const N: usize>(mut inputs: Vec<T>) -> ([T; N], Option<T>) {
        let weights = inputs.split_off(N).pop();
        (counted(inputs), weights)
    }

    fn labels(
        &self,
        logits: &DispatchTensor,
        targets: DispatchTensor,
        weights: Option<DispatchTensor>,
    ) -> Labels {
        let (targets, weights) = (
            Tensor::from_dispatch(targets),
            weights.map(Tensor::from_dispatch),
        );
        Labels::new(self, targets, weights, logits.shape()[1])
    }

    /// `between` are the tensors from the logits to the targets.
    #[cfg(feature = "serve")]
    fn conform(
        &self,
        inputs: Tensors,
        between: fn(&Shape) -> Vec<Spec>,
    ) -> Result<Tensors, String> {
        let (shape, dtype) = leading(&inputs, 2)?;
        let mut expected = vec![(Shape::new([shape[0], shape[1]]), dtype)];
        expected.extend(between(&shape));
        expected.push((Shape::new([shape[0]]), DType::I32));
        expected.extend(
            self.mean_weight
                .map(|_| (Shape::new([shape[1]]), DType::F32)),
        );
        conform(inputs, &expected)
    }
}

impl Op for Loss {
    const NAME: &'static str = "burn_amp::cross_entropy";

    fn outputs(&self, inputs: &[DispatchTensor]) -> Vec<Spec> {
        vec![scalar(), statistics(&inputs[0].shape())]
    }

    fn portable(&self, inputs: Tensors) -> Fallible<Tensors> {
        let ([logits, targets], weights) = Self::split(inputs);
        let labels = self.labels(&logits, targets, weights);
        let (loss, statistics) = labels.of_logits(Tensor::from_dispatch(logits));
        Ok(vec![loss.into_dispatch(), statistics.into_dispatch()])
    }

    #[cfg(feature = "kernels")]
    fn fits(&self, hardware: &cubecl::ir::HardwareProperties, logits: &DispatchTensor) -> bool {
        rows::fits(hardware, &logits.shape(), 1) && self.ignored.len() <= kernels::MOST_IGNORED
    }

    #[cfg(feature = "kernels")]
    fn launch(&self, inputs: Buffers) -> Fallible<Buffers> {
        let (inputs, weights) = Self::split(inputs);
        Ok(kernels::forward(self, inputs, weights).into())
    }

    #[cfg(feature = "serve")]
    fn accept(&self, inputs: Tensors) -> Result<Tensors, String> {
        self.conform(inputs, |_| Vec::new())
    }
}

impl Op for LossGrad {
    const NAME: &'static str = "burn_amp::cross_entropy_backward";

    fn outputs(&self, inputs: &[DispatchTensor]) -> Vec<Spec> {
        vec![spec(&inputs[0])]
    }

    fn portable(&self, inputs: Tensors) -> Fallible<Tensors> {
        let ([logits, upstream, statistics, targets], weights) = Loss::split(inputs);
        let labels = self.0.labels(&logits, targets, weights);
        let vectors = [upstream, statistics].map(Tensor::from_dispatch);
        Ok(vec![
            labels
                .grad(Tensor::from_dispatch(logits), vectors)
                .into_dispatch(),
        ])
    }

    #[cfg(feature = "kernels")]
    fn fits(&self, hardware: &cubecl::ir::HardwareProperties, logits: &DispatchTensor) -> bool {
        self.0.fits(hardware, logits)
    }

    #[cfg(feature = "kernels")]
    fn launch(&self, inputs: Buffers) -> Fallible<Buffers> {
        let (inputs, weights) = Loss::split(inputs);
        Ok(vec![kernels::backward(&self.0, inputs, weights)])
    }

    #[cfg(feature = "serve")]
    fn accept(&self, inputs: Tensors) -> Result<Tensors, String> {
        self.0
            .conform(inputs, |logits| vec![scalar(), statistics(logits)])
    }
}
