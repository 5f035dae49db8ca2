//! Tells a replay which half tensors the provider has not rounded. It takes any backend's devices and tensors.

#![cfg_attr(not(feature = "kernels"), allow(unused_variables))]

use std::any::Any;

use burn_ir::TensorId;

/// While it lives, the device remembers them.
pub struct Observer(#[cfg(feature = "kernels")] Option<super::provider::Observation>);

impl Observer {
    pub fn new(device: &dyn Any) -> Self {
        cfg_select! {
            feature = "kernels" => Self(device.downcast_ref().map(super::provider::Observation::new)),
            _ => Self(),
        }
    }

    /// Fusion's name for a tensor, which does not keep it alive.
    pub fn id_of(tensor: &dyn Any) -> Option<TensorId> {
        cfg_select! {
            feature = "kernels" => {
                type Fused = burn_fusion::FusionTensor<burn_cubecl::fusion::FusionCubeRuntime>;
                tensor.downcast_ref::<Fused>().map(|it| it.id)
            }
            _ => None,
        }
    }

    /// It knows once the operation that made the tensor has run.
    pub fn is_wide(&self, id: TensorId) -> bool {
        cfg_select! {
            feature = "kernels" => self.0.as_ref().is_some_and(|it| it.is_wide(id)),
            _ => false,
        }
    }
}
