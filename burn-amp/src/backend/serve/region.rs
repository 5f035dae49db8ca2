//! Keeps part of a model in f32 on an autocast device.
//!
//! The region follows the data, not the clock, because Fusion reorders independent operations and the
//! backward pass interleaves branches. Whatever is computed from a tensor inside it is inside too.

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::{
    BalancedCheckpointing, CheckpointStrategy, NoCheckpointing,
};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind, unary};
use burn::backend::tensor::FloatTensor;
use burn::backend::{
    Autodiff, Backend, BackendTensor, DispatchKindConversion as Converts, DispatchTensor, Remote,
};
use burn::tensor::{GradientCheckpointingStrategy as Strategy, Tensor};

use crate::ops::remote::Crossing;

/// Starts a region that runs in f32, forward and backward, on an autocast device. It holds all that is
/// computed from the result, up to [`leave_f32`]. On any other device both do nothing.
///
/// Pass every input of the region through here, and every output through `leave_f32`. Regions can
/// be nested. A weight needs neither, unless the region multiplies it by another weight, or the model
/// also uses it outside the region.
///
/// ```
/// use burn::tensor::Tensor;
/// use burn_amp::{Autocast, BackendChoice, DeviceSet, Precision, enter_f32, leave_f32};
///
/// # fn main() -> Result<(), burn_amp::DeviceError> {
/// let device = DeviceSet::find(BackendChoice::Auto)?.first()?.amp(Precision::F16)?;
/// let filters = Tensor::<2>::from_floats([[1000.0]], &device);
/// let signal = Tensor::<2>::from_floats([[1000.0]], &device);
///
/// // In f16 this would be infinite.
/// let power = enter_f32(signal).matmul(filters);
/// let features = leave_f32(power.log());
/// assert!((features.into_scalar::<f32>() - 13.8155).abs() < 1e-3);
/// # Ok(())
/// # }
/// ```
pub fn enter_f32<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    cross(tensor, true)
}

/// Ends the region that [`enter_f32`] started.
pub fn leave_f32<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    cross(tensor, false)
}

fn cross<const D: usize>(tensor: Tensor<D>, inward: bool) -> Tensor<D> {
    if crate::device::autocast(&tensor.device()).is_none() {
        return tensor;
    }
    let strategy = tensor.gradient_checkpointing_strategy();
    let tensor = tensor.into_dispatch();
    Tensor::from_dispatch(match strategy {
        None => lift::<Remote>(pin(lower::<Remote>(tensor), inward)),
        Some(Strategy::Balanced) => tracked::<BalancedCheckpointing>(tensor, inward),
        Some(_) => tracked::<NoCheckpointing>(tensor, inward),
    })
}

fn pin(tensor: FloatTensor<Remote>, inward: bool) -> FloatTensor<Remote> {
    let crossing = match inward {
        true => Crossing::Enter,
        false => Crossing::Leave,
    };
    lower::<Remote>(crossing.of(lift::<Remote>(tensor)))
}

/// A gradient crosses the border in the other direction.
#[derive(Debug)]
struct Border;

impl Backward<Remote, 1> for Border {
    type State = bool;

    fn backward(self, ops: Ops<bool, 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        unary::<Remote, _>(ops.parents, ops.node, grads, |grad| pin(grad, !ops.state));
    }
}

fn tracked<C: CheckpointStrategy>(tensor: DispatchTensor, inward: bool) -> DispatchTensor
where
    DispatchTensor: Converts<Autodiff<Remote, C>>,
{
    let tensor = lower::<Autodiff<Remote, C>>(tensor);
    let output = pin(tensor.primitive().clone(), inward);
    let node = Border.prepare::<C>([tensor.node()]).compute_bound();
    lift::<Autodiff<Remote, C>>(match node.stateful() {
        OpsKind::Tracked(node) => node.finish(inward, output),
        OpsKind::UnTracked(node) => node.finish(output),
    })
}

fn lower<B: Backend>(tensor: DispatchTensor) -> FloatTensor<B>
where
    DispatchTensor: Converts<B>,
{
    let tensor = <DispatchTensor as Converts<B>>::try_into_backend(tensor);
    tensor.expect("an autocast device is remote").float()
}

fn lift<B: Backend>(tensor: FloatTensor<B>) -> DispatchTensor
where
    DispatchTensor: Converts<B>,
{
    <DispatchTensor as Converts<B>>::from_backend(BackendTensor::Float(tensor))
}
