//! Half tensors, f32 arithmetic.
//!
//! Burn's kernels compute in the type of their tensors, and so square, divide and sum in half. On a GPU, a provider in Burn's Fusion
//! gives half tensors PyTorch's rule instead, which it calls `opmath`: load half, compute in f32, store half. Where the provider is not in
//! charge, nothing of ours computes in half.

#[cfg(feature = "kernels")]
mod kernels;
#[cfg(feature = "serve")]
pub mod observer;
#[cfg(feature = "kernels")]
mod provider;

#[cfg(feature = "kernels")]
use std::any::TypeId;
use std::sync::OnceLock;

use burn::backend::Backend;
use burn::tensor::Device;

use super::error::{DeviceError, Obstacle};
#[cfg(feature = "kernels")]
pub use {
    kernels::random::scramble,
    provider::{Draws, Recording, random_settings},
};

static IS_REGISTERED: OnceLock<bool> = OnceLock::new();

/// Makes every GPU of this process compute in f32 on half tensors: temporaries and sums are f32, and only what is kept is rounded.
/// With the feature `autotune`, it also has compiled kernels kept between runs, and replaces Burn's faulty kernels for the gradients
/// of f32 convolutions on tensor cores. All other code without a half tensor runs as it did.
///
/// [`DeviceSet::find`](crate::DeviceSet::find) calls it. A program that opens its own device calls it at the start of `main`.
/// Further calls give the same answer, and it does nothing in a build without a GPU feature.
///
/// ```
/// burn_amp::install()?;
/// let device = burn::tensor::Device::default();
/// # Ok::<_, burn_amp::DeviceError>(())
/// ```
///
/// # Errors
///
/// [`DeviceError::TooLate`] if an operation has run on a GPU already. A [`MixedPrecision`](crate::MixedPrecision) then
/// computes in f32.
#[doc(alias = "opmath")]
pub fn install() -> Result<(), DeviceError> {
    let register = || {
        #[cfg(feature = "kernels")]
        super::speed::cache_kernels();
        cfg_select! {
            feature = "kernels" => provider::register().is_ok(),
            _ => true,
        }
    };
    match IS_REGISTERED.get_or_init(register) {
        true => Ok(()),
        false => Err(DeviceError::TooLate),
    }
}

/// What keeps the provider from every GPU of this process.
#[cfg(feature = "kernels")]
fn obstacle_of_process() -> Option<Obstacle> {
    static IS_CAPPED: OnceLock<bool> = OnceLock::new();
    let cap = || burn::runtime_config().fusion().beam_search.max_explorations;
    match (install(), IS_CAPPED.get_or_init(|| cap().is_some())) {
        (Err(_), _) => Some(Obstacle::TooLate),
        (_, true) => Some(Obstacle::Capped),
        _ => None,
    }
}

/// The answer of the known case, once a GPU has run it.
#[cfg(feature = "kernels")]
static IS_RIGHT: OnceLock<bool> = OnceLock::new();

/// Neither half type has 2,048.5. `None` if the device has no such type, or has failed.
#[cfg(feature = "kernels")]
fn run_known_case(device: &Device) -> Option<bool> {
    use burn::backend::ops::FloatTensorOps;
    use burn::backend::{Dispatch, read_sync};
    use burn::tensor::{DType, TensorData};

    let mut types = [DType::F16, DType::BF16].into_iter();
    let dtype = types.find(|it| device.supports_dtype(*it))?;
    // Through `Tensor`, the device's default types would be fixed from here on.
    let large = TensorData::from([2048.0f32; 2]).convert_dtype(dtype);
    let large = Dispatch::float_from_data(large, device.as_dispatch());
    let sum = Dispatch::float_abs(Dispatch::float_add_scalar(large, 0.5.into()));
    let rest = Dispatch::float_sub_scalar(sum, 2048.into());
    let rest = read_sync(Dispatch::float_into_data(rest));
    Some(rest.ok()?.iter::<f32>().eq([0.5; 2]))
}

/// `None` if the provider is in charge on `device`. The first call for a GPU waits for it.
pub fn obstacle(device: &Device) -> Option<Obstacle> {
    let device = device.clone().without_autodiff();
    #[cfg(feature = "serve")]
    if let Some(theirs) = super::host::Host::of(&device, |host| host.obstacle) {
        return theirs;
    }
    #[cfg(feature = "kernels")]
    if matches!(device.as_dispatch(), burn::backend::DispatchDevice::Cube(_)) {
        return obstacle_of_process().or_else(|| {
            let known = IS_RIGHT.get().copied();
            let is_right = known.or_else(|| run_known_case(&device))?;
            (!IS_RIGHT.get_or_init(|| is_right)).then_some(Obstacle::Faulty)
        });
    }
    Some(match super::is_cpu(&device) {
        true => Obstacle::Cpu,
        false => Obstacle::OtherBackend,
    })
}

/// Whether the products of the backend `B` sum in f32 when their operands are half.
#[cfg_attr(not(feature = "kernels"), allow(clippy::extra_unused_type_parameters))]
pub fn sums_in_f32<B: Backend>() -> bool {
    cfg_select! {
        feature = "kernels" => {
            TypeId::of::<B>() == TypeId::of::<burn_cubecl::Cube>()
                && obstacle_of_process().is_none()
                && IS_RIGHT.get() != Some(&false)
        }
        _ => false,
    }
}
