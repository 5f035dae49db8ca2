//! Chooses how a training batch is run.

use std::sync::Once;

use burn::tensor::{Device, Tensor};

use super::{Forward, Running, portable};

/// `input` and `parameters` are on one autodiff device, and `running` on the same one without autodiff.
pub fn train<const D: usize>(
    op: Forward,
    input: Tensor<D>,
    parameters: [Tensor<1>; 2],
    running: Running,
) -> (Tensor<D>, Running) {
    let device = running.mean.device();
    #[cfg(feature = "kernels")]
    if super::kernels::can_launch(&device, &input.shape()) {
        return super::typed::train::<burn::backend::Cube, D>(op, input, parameters, running);
    }
    #[cfg(feature = "flex")]
    if matches!(device.as_dispatch(), burn::backend::DispatchDevice::Flex(_)) {
        return super::typed::train::<burn::backend::Flex, D>(op, input, parameters, running);
    }
    #[cfg(feature = "serve")]
    if matches!(
        device.as_dispatch(),
        burn::backend::DispatchDevice::Remote(_)
    ) && super::remote::is_registered(&device)
    {
        return super::typed::train::<burn::backend::Remote, D>(op, input, parameters, running);
    }
    // A node of our own needs the backend's type. Without it, Burn differentiates each operation.
    warn_if_gpu(&device);
    let (output, _, running) = portable::forward(op, input, parameters, running);
    (output, running)
}

fn warn_if_gpu(device: &Device) {
    static WARNED: Once = Once::new();
    // With no GPU feature of ours the variant cannot be named, but it can be printed.
    if !WARNED.is_completed() && format!("{device:?}").contains("Cube(") {
        let reason = if cfg!(feature = "kernels") {
            "the input has 2^31 elements or more, or the device allows too few buffers or threads"
        } else {
            "burn-safe-norm was built without its `wgpu`, `vulkan`, `metal` or `cuda` feature"
        };
        WARNED.call_once(|| {
            log::warn!(
                "{device:?} runs BatchNorm without the fused kernels, which is slower and takes \
                 more memory: {reason}"
            );
        });
    }
}
