//! From `Tensor`, whose backend is a run-time value, to a backend type and back.

use burn::backend::autodiff::checkpoint::strategy::{
    BalancedCheckpointing, CheckpointStrategy, NoCheckpointing,
};
use burn::backend::tensor::FloatTensor;
use burn::backend::{
    Autodiff, Backend, BackendTensor, DispatchKindConversion as Converts, DispatchTensor,
};
use burn::tensor::{GradientCheckpointingStrategy as Strategy, Tensor};

use super::{Backward, Forward, Run, Running, autodiff};

pub fn train<B, const D: usize>(
    op: Forward,
    input: Tensor<D>,
    parameters: [Tensor<1>; 2],
    running: Running,
) -> (Tensor<D>, Running)
where
    B: Run<Forward, 6, 6> + Run<Backward, 5, 3>,
    DispatchTensor: Converts<B>
        + Converts<Autodiff<B, NoCheckpointing>>
        + Converts<Autodiff<B, BalancedCheckpointing>>,
{
    let strategy = input.gradient_checkpointing_strategy();
    let [gamma, beta] = parameters;
    let tracked = [
        input.into_dispatch(),
        gamma.into_dispatch(),
        beta.into_dispatch(),
    ];
    let running = running.into_array();
    let (output, running) = match strategy {
        Some(Strategy::Balanced) => under::<B, BalancedCheckpointing>(op, tracked, running),
        _ => under::<B, NoCheckpointing>(op, tracked, running),
    };
    (Tensor::from_dispatch(output), running)
}

fn under<B, C>(
    op: Forward,
    tracked: [DispatchTensor; 3],
    running: [DispatchTensor; 3],
) -> (DispatchTensor, Running)
where
    B: Run<Forward, 6, 6> + Run<Backward, 5, 3>,
    C: CheckpointStrategy,
    DispatchTensor: Converts<B> + Converts<Autodiff<B, C>>,
{
    let (tracked, running) = (
        tracked.map(lower::<Autodiff<B, C>>),
        running.map(lower::<B>),
    );
    let (output, running) = autodiff::train::<B, C>(op, tracked, running);
    (
        lift::<Autodiff<B, C>>(output),
        Running::from_array(running.map(lift::<B>)),
    )
}

pub fn lower<B: Backend>(tensor: DispatchTensor) -> FloatTensor<B>
where
    DispatchTensor: Converts<B>,
{
    let tensor = <DispatchTensor as Converts<B>>::try_into_backend(tensor);
    tensor.expect("the layer has checked the device").float()
}

pub fn lift<B: Backend>(tensor: FloatTensor<B>) -> DispatchTensor
where
    DispatchTensor: Converts<B>,
{
    <DispatchTensor as Converts<B>>::from_backend(BackendTensor::Float(tensor))
}

impl Running {
    pub fn into_array(self) -> [DispatchTensor; 3] {
        [self.mean, self.variance, self.rejected].map(Tensor::into_dispatch)
    }

    pub fn from_array(tensors: [DispatchTensor; 3]) -> Self {
        let [mean, variance, rejected] = tensors.map(Tensor::from_dispatch);
        Self {
            mean,
            variance,
            rejected,
        }
    }
}
