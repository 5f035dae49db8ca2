//! Keeps part of a model in f32 on an autocast device.
//!
//! The region follows the data, not the clock, because Fusion reorders independent operations and the
//! backward pass interleaves branches. Whatever is computed from a tensor inside it is inside too.

use burn::tensor::Tensor;
use burn_amp_core::extension::autodiff::Node;

use crate::device::host::Crossing;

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
/// let device = DeviceSet::find(BackendChoice::Auto)?.first()?.amp(Precision::F16)?;
/// let filters = Tensor::<2>::from_floats([[1000.0]], &device);
/// let signal = Tensor::<2>::from_floats([[1000.0]], &device);
///
/// // In f16 this would be infinite.
/// let power = enter_f32(signal).matmul(filters);
/// let features = leave_f32(power.log());
/// assert!((features.into_scalar::<f32>() - 13.8155).abs() < 1e-3);
/// # Ok::<_, burn_amp::DeviceError>(())
/// ```
pub fn enter_f32<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    cross(tensor, [Crossing::Enter, Crossing::Leave])
}

/// Ends the region that [`enter_f32`] started.
pub fn leave_f32<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    cross(tensor, [Crossing::Leave, Crossing::Enter])
}

/// A gradient crosses the border in the other direction.
fn cross<const D: usize>(tensor: Tensor<D>, [forward, backward]: [Crossing; 2]) -> Tensor<D> {
    if crate::device::autocast(&tensor.device()).is_none() {
        return tensor;
    }
    let output = forward.of(tensor.clone().without_autodiff().into_dispatch());
    Node::of([tensor.into_dispatch()]).attach(output, move |_, grad| [backward.of(grad)])
}
