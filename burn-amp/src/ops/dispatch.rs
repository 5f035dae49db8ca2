//! Chooses between the kernels and the portable version.

use std::sync::Once;

use burn::backend::DispatchTensor;
use burn::tensor::{Device, ExecutionError};

use super::readback::Inbox;
use super::tensor::device_of;
use super::{Hosted, Launch, Portable};

pub use cube::release;

pub fn run<O: Portable + Launch + Hosted>(
    op: O,
    inputs: O::In<DispatchTensor>,
) -> Result<O::Out<DispatchTensor>, ExecutionError> {
    let device = device_of(O::anchor(&inputs));
    #[cfg(feature = "kernels")]
    if cube::can_launch(&op, &device) {
        return Ok(cube::run(op, inputs));
    }
    #[cfg(feature = "serve")]
    if let Some(remote) = super::remote::as_remote(&device).filter(|_| is_hosted(&device)) {
        return Ok(super::remote::run(op, inputs, &remote));
    }
    warn_if_gpu(&device);
    op.portable(inputs)
}

/// Whether the work that writes these float tensors could be queued, which it cannot once memory has run
/// out. Whatever is computed from such a tensor is lost too. This waits for Burn's queues, not for the GPU.
#[cfg_attr(not(feature = "serve"), allow(unused_variables))]
pub fn verify(tensors: Vec<DispatchTensor>, device: &Device) -> Result<(), ExecutionError> {
    #[cfg(feature = "serve")]
    if let Some(remote) = super::remote::as_remote(device).filter(|_| is_hosted(device)) {
        let verified = super::remote::verify(tensors, &remote);
        return verified.map_err(|error| super::tensor::read_error(device, error));
    }
    cube::verify(tensors)
}

/// Whether `op` is queued on `device`, and so neither waits for it nor fails.
pub fn can_launch(op: &impl Launch, device: &Device) -> bool {
    cube::can_launch(op, device) || is_hosted(device)
}

#[cfg_attr(not(feature = "serve"), allow(unused_variables))]
fn is_hosted(device: &Device) -> bool {
    cfg_select! {
        feature = "serve" => super::remote::Host::of(device, |_| ()).is_some(),
        _ => false,
    }
}

pub fn start_read(tensor: DispatchTensor, inbox: Inbox) {
    #[cfg(feature = "serve")]
    if let burn::backend::DispatchTensorKind::Remote(tensor) = &tensor.kind {
        return super::remote::start_read(tensor.clone().int(), inbox);
    }
    cube::start_read(tensor, inbox);
}

fn warn_if_gpu(device: &Device) {
    static WARNED: Once = Once::new();
    // With no GPU feature of ours the variant cannot be named, but it can be printed.
    if !WARNED.is_completed() && format!("{device:?}").contains("Cube(") {
        let reason = if cfg!(feature = "kernels") {
            "it allows too few buffers or threads per kernel"
        } else {
            "burn-amp was built without its `wgpu`, `vulkan`, `metal` or `cuda` feature"
        };
        WARNED.call_once(|| {
            log::warn!(
                "{device:?} runs loss scaling without the fused kernels, which is slower and waits \
                 for the device at every step: {reason}"
            );
        });
    }
}

#[cfg(feature = "kernels")]
mod cube {
    use burn::backend::tensor::FloatTensor;
    use burn::backend::{
        BackendTensor, Cube, DispatchDevice, DispatchKindConversion, DispatchTensorKind,
    };

    use super::*;
    use crate::ops::AmpOps;

    pub fn can_launch(op: &impl Launch, device: &Device) -> bool {
        #[allow(unreachable_patterns, reason = "the build may have no other backend")]
        match device.as_dispatch() {
            DispatchDevice::Cube(device) => op.fits(&device.client().properties().hardware),
            _ => false,
        }
    }

    pub fn run<O: Launch>(op: O, inputs: O::In<DispatchTensor>) -> O::Out<DispatchTensor> {
        let inputs = O::map_in(inputs, |tensor| match tensor.kind {
            DispatchTensorKind::Cube(tensor) => tensor,
            _ => unreachable!("callers check that all operands are on one device"),
        });
        O::map_out(
            Cube::run(op, inputs),
            <DispatchTensor as DispatchKindConversion<Cube>>::from_backend,
        )
    }

    pub fn start_read(tensor: DispatchTensor, inbox: Inbox) {
        if let DispatchTensorKind::Cube(BackendTensor::Int(tensor)) = tensor.kind {
            Cube::start_read(tensor, inbox);
        }
    }

    /// Drops float tensors of one device.
    pub fn release(tensors: Vec<DispatchTensor>) {
        Cube::release(floats(tensors));
    }

    pub fn verify(tensors: Vec<DispatchTensor>) -> Result<(), ExecutionError> {
        Cube::verify(floats(tensors))
    }

    fn floats(tensors: Vec<DispatchTensor>) -> Vec<FloatTensor<Cube>> {
        let primitives = tensors.into_iter().filter_map(|tensor| match tensor.kind {
            DispatchTensorKind::Cube(BackendTensor::Float(tensor)) => Some(tensor),
            _ => None,
        });
        primitives.collect()
    }
}

#[cfg(not(feature = "kernels"))]
mod cube {
    use super::*;

    pub fn can_launch(_: &impl Launch, _: &Device) -> bool {
        false
    }

    pub fn start_read(_: DispatchTensor, _: Inbox) {}

    pub fn release(_: Vec<DispatchTensor>) {}

    pub fn verify(_: Vec<DispatchTensor>) -> Result<(), ExecutionError> {
        Ok(())
    }
}
