//! Devices: finding them, running our operations on them, and moving data among them.

pub mod convert;
#[cfg(feature = "cuda")]
mod cuda;
mod error;
mod find;
#[cfg(feature = "kernels")]
pub mod graph;
#[cfg(feature = "serve")]
pub mod host;
#[cfg(feature = "cuda")]
pub mod nccl;
pub mod opmath;
pub mod ordered;
mod presence;
mod probe;
pub mod queue;
pub mod random;
pub mod readback;
pub mod route;
#[cfg(feature = "kernels")]
pub mod speed;
pub mod tensor;
#[cfg(feature = "kernels")]
pub mod trace;
pub mod transfer;

use std::sync::Mutex;

use burn::tensor::{DType, Device, Tensor};
use burn_amp_core::lock;

pub use error::{BackendChoice, DeviceError, Obstacle};
pub use find::DeviceSet;
#[cfg(feature = "serve")]
pub use probe::open;

use crate::dtype::Precision;
use crate::error::{Error, Result};
#[cfg(feature = "serve")]
use host::Host;

/// Whether `device` is one of this crate's server.
#[cfg(feature = "serve")]
pub fn is_hosted(device: &Device) -> bool {
    Host::of(device, |_| ()).is_some()
}

pub fn check_precision(device: &Device, precision: Precision) -> Result<()> {
    let supported = Precision::supported_by(device);
    if supported.contains(&precision) {
        return Ok(());
    }
    Err(Error::UnsupportedPrecision {
        precision,
        supported,
    })
}

/// Vulkan lets a driver round what overflows f16 to 65,504, and no scaler can see that. The first call for a device waits for it.
pub fn f16_saturates(device: &Device) -> bool {
    static KNOWN: Mutex<Vec<(Device, bool)>> = Mutex::new(Vec::new());
    let device = device.clone().without_autodiff();
    if let Some((_, known)) = lock(&KNOWN).iter().find(|it| it.0 == device) {
        return *known;
    }
    let saturates = |len: usize| {
        let large = Tensor::<1>::from_data(&[1e5f32; 4][..len], (&device, DType::F32));
        let narrowed = large.cast(DType::F16).try_into_vec_as::<f32>();
        narrowed.is_ok_and(|values| values.iter().any(|value| value.is_finite()))
    };
    let found = device.supports_dtype(DType::F16) && [1, 4].into_iter().any(saturates);
    lock(&KNOWN).push((device, found));
    found
}

/// The precision that `device` casts to by itself, if it does.
#[cfg_attr(not(feature = "serve"), allow(unused_variables))]
pub fn autocast(device: &Device) -> Option<Precision> {
    cfg_select! {
        feature = "serve" => Host::of(device, |host| host.autocast)?,
        _ => None,
    }
}

/// Tells an f16 autocast device that a gradient which is multiplied by `scale` will fit half.
pub fn as_scale(scale: Tensor<1>) -> Tensor<1> {
    #[cfg(feature = "serve")]
    if autocast(&scale.device()) == Some(Precision::F16) {
        return Tensor::from_dispatch(host::Crossing::Scale.of(scale.into_dispatch()));
    }
    scale
}

/// Whether `device` is `local`, or is served from it in this process.
pub fn computes_on(device: &Device, local: &Device) -> bool {
    #[cfg(feature = "serve")]
    if let Some(Some(served)) = Host::of(device, |host| host.local.clone())
        && computes_on(&served, local)
    {
        return true;
    }
    device.clone().without_autodiff() == *local
}

/// Whether `device` is of Burn's CPU backend.
#[cfg_attr(not(feature = "flex"), allow(unused_variables))]
pub fn is_cpu(device: &Device) -> bool {
    cfg_select! {
        feature = "flex" => device.clone().without_autodiff() == Device::flex(),
        _ => false,
    }
}

/// The number of the CUDA GPU that `device` computes on, if that is in this process.
#[cfg(feature = "cuda")]
pub fn cuda_index(device: &Device) -> Option<usize> {
    use burn::backend::{CubeDevice, DispatchDevice};

    #[cfg(feature = "serve")]
    if let Some(local) = Host::of(device, |host| host.local.clone()) {
        return cuda_index(&local?);
    }
    match device.clone().without_autodiff().as_dispatch() {
        DispatchDevice::Cube(CubeDevice::Cuda(device)) => Some(device.index),
        _ => None,
    }
}
