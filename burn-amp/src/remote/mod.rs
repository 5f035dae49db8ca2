//! Hosts the decorator behind Burn's remote protocol, which is how an outside backend reaches `Tensor`.

mod connect;
mod handlers;
mod heartbeat;
mod server;

use std::sync::Mutex;

use burn::tensor::Device;

pub use connect::connect;
pub use server::Server;

use crate::device::DeviceError;
use crate::device::host::{Host, is_lost};
use crate::dtype::Precision;

/// Mixed precision as a property of the device. It is for `Device` alone, and may gain methods.
///
/// ```
/// use burn::tensor::{DType, Tensor};
/// use burn_amp::{Autocast, BackendChoice, DeviceSet, Precision};
///
/// let device = DeviceSet::find(BackendChoice::Auto)?.first()?.amp(Precision::F16)?;
/// let x = Tensor::<2>::from_floats([[2049.0]], &device);
///
/// // The product ran in f16, which has no 2049, and the program sees f32.
/// let product = x.matmul(Tensor::ones([1, 1], &device));
/// assert_eq!(product.dtype(), DType::F32);
/// assert_eq!(product.into_scalar::<f32>(), 2048.0);
/// # Ok::<_, burn_amp::DeviceError>(())
/// ```
pub trait Autocast {
    /// A device that computes on this one through [`Amp`](crate::Amp), with autodiff if this one has
    /// it. Asking again gives the same device, or a new one if its connection has ended.
    ///
    /// It is served from inside this process, over a loopback socket with a random token, until the
    /// process ends. Quantized tensors cannot pass, and neither can other crates' own operations:
    /// register those with [`Server::with_ops`] and use [`Server::host`].
    ///
    /// # Errors
    ///
    /// If the device lacks the precision or is remote itself, or no loopback port can be opened.
    fn amp(&self, precision: Precision) -> Result<Device, DeviceError>;

    /// The precision that this device casts to by itself, if it does.
    fn autocast(&self) -> Option<Precision>;

    /// Whether this device is from [`connect`], and its server has not answered for ten seconds. Work on
    /// it then waits until the server goes on. This call never waits.
    fn is_unresponsive(&self) -> bool;
}

/// `device` behind a server in this process, which is started once for each precision.
pub fn hosted(device: &Device, autocast: Option<Precision>) -> Result<Device, DeviceError> {
    type Key = (Device, Option<Precision>);
    static HOSTED: Mutex<Vec<(Key, Device)>> = Mutex::new(Vec::new());
    let mut hosted = burn_amp_core::lock(&HOSTED);
    let key = (device.clone().without_autodiff(), autocast);
    hosted.retain(|(known, served)| *known != key || !is_lost(served));
    let served = match hosted.iter().find(|(known, _)| *known == key) {
        Some((_, served)) => served.clone(),
        None => {
            let mut server = Server::new([key.0.clone()]);
            server.settings.autocast = autocast;
            let served = server.host()?.remove(0);
            hosted.push((key, served.clone()));
            served
        }
    };
    Ok(served.with_autodiff_context_from(device))
}

impl Autocast for Device {
    fn amp(&self, precision: Precision) -> Result<Device, DeviceError> {
        hosted(self, Some(precision))
    }

    fn autocast(&self) -> Option<Precision> {
        crate::device::autocast(self)
    }

    fn is_unresponsive(&self) -> bool {
        Host::of(self, |host| heartbeat::is_silent(&host.url)).unwrap_or(false)
    }
}
