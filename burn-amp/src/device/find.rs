//! Finding devices, with an error where Burn would panic.

use std::fmt;
use std::path::Path;

use burn::tensor::Device;

#[cfg(feature = "serve")]
use super::host::Host;
use super::presence;
use super::probe::{self, Miss};
use crate::notice::warn_once;

/// Where to look for devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum BackendChoice {
    /// CUDA, then a hardware wgpu adapter, then the CPU.
    #[default]
    Auto,
    /// CUDA, then a hardware wgpu adapter. Never a CPU, not even behind wgpu.
    Gpu,
    /// NVIDIA GPUs through CUDA. Needs the `cuda` feature.
    Cuda,
    /// wgpu, with a software adapter if there is no other. Needs the `wgpu` feature.
    Wgpu,
    /// Burn's Flex backend. Needs the `flex` feature.
    Cpu,
}

impl fmt::Display for BackendChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Gpu => "gpu",
            Self::Cuda => "cuda",
            Self::Wgpu => "wgpu",
            Self::Cpu => "cpu",
        })
    }
}

/// Why there is no device to train on.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DeviceError {
    /// No backend that was tried has a device.
    #[error(
        "found no device for backend `{requested}`:{}",
        attempt_lines(attempts)
    )]
    #[non_exhaustive]
    NotFound {
        /// What was asked for.
        requested: BackendChoice,
        /// Each backend that was tried, with what was found there and what to do.
        attempts: Vec<(BackendChoice, String)>,
    },

    /// Zero devices were asked for, or more than there are.
    #[error(
        "asked for {requested} devices, but the count must be from 1 to {}: {backend} has {}{}",
        found.len(), found.join(", "), hint.as_ref().map_or(String::new(), |it| format!(". {it}"))
    )]
    #[non_exhaustive]
    WrongCount {
        /// How many were asked for.
        requested: usize,
        /// The backend that was searched.
        backend: BackendChoice,
        /// The devices that it has.
        found: Vec<String>,
        /// What may be hiding others.
        hint: Option<String>,
    },

    /// A device is listed but does not start.
    #[error("cannot open {device}: {reason}")]
    #[non_exhaustive]
    Unusable {
        /// Which one.
        device: String,
        /// What its runtime said.
        reason: String,
    },

    /// [`install`](crate::install) was called after the first operation on a GPU.
    #[error(
        "an operation has run on a GPU already, and Burn's Fusion takes no new provider after that. Call \
         `burn_amp::install()` at the start of `main`"
    )]
    TooLate,

    /// Devices cannot be hosted as asked.
    #[error("cannot serve: {reason}")]
    #[non_exhaustive]
    CannotServe {
        /// Why not.
        reason: String,
    },

    /// A server cannot be reached or used.
    #[error("cannot connect to {url}: {reason}")]
    #[non_exhaustive]
    Connection {
        /// The server's address, as it was given.
        url: String,
        /// Why not.
        reason: String,
    },
}

fn attempt_lines(attempts: &[(BackendChoice, String)]) -> String {
    let line = |(backend, finding): &(BackendChoice, String)| format!("\n  {backend}: {finding}");
    attempts.iter().map(line).collect()
}

/// The devices of one backend. There is always at least one.
///
/// ```
/// use burn_amp::{BackendChoice, DeviceSet};
///
/// # fn main() -> Result<(), burn_amp::DeviceError> {
/// let devices = DeviceSet::find(BackendChoice::Auto)?;
/// let device = devices.for_rank(3)?.autodiff();
/// println!("training on {} through {}", DeviceSet::name_of(&device), devices.backend());
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct DeviceSet {
    pub(super) backend: BackendChoice,
    pub(super) hardware: bool,
    pub(super) devices: Vec<Device>,
}

impl DeviceSet {
    /// Finds the devices of the first backend that `requested` allows and that has any. Where wgpu
    /// has both discrete and integrated GPUs, only the discrete ones count.
    ///
    /// If it passes over a GPU, it warns once with the reason and the remedy: in the log, or on standard
    /// error if no logger takes warnings. It opens no CUDA device. It calls [`install`](crate::install).
    ///
    /// # Errors
    ///
    /// [`DeviceError::NotFound`] says what was tried and what to do.
    pub fn find(requested: BackendChoice) -> Result<Self, DeviceError> {
        // If it is too late, the first model that would compute in half says so.
        _ = super::opmath::install();
        let order: &[BackendChoice] = match requested {
            BackendChoice::Auto => &[BackendChoice::Cuda, BackendChoice::Wgpu, BackendChoice::Cpu],
            BackendChoice::Gpu => &[BackendChoice::Cuda, BackendChoice::Wgpu],
            _ => &[requested],
        };
        let (mut attempts, mut passed_over) = (Vec::new(), None);
        for &backend in order {
            let found = match backend {
                BackendChoice::Cuda => probe::cuda(),
                BackendChoice::Wgpu => probe::wgpu(requested == BackendChoice::Wgpu),
                _ => probe::cpu(),
            };
            match found {
                Ok(devices) => {
                    if !attempts.is_empty() && !devices.hardware {
                        passed_over = presence::gpu_under(Path::new("/")).or(passed_over);
                    }
                    if let Some(gpu) = passed_over {
                        let reasons = attempt_lines(&attempts);
                        warn_once(format!(
                            "using `{backend}`, although there is {gpu}:{reasons}"
                        ));
                    }
                    return Ok(devices);
                }
                Err(Miss { finding, gpu }) => {
                    passed_over = passed_over.or(gpu);
                    attempts.push((backend, finding));
                }
            }
        }
        Err(DeviceError::NotFound {
            requested,
            attempts,
        })
    }

    /// The backend that was chosen: `Cuda`, `Wgpu` or `Cpu`.
    pub fn backend(&self) -> BackendChoice {
        self.backend
    }

    /// Whether these are real GPUs, and not a CPU or a software adapter.
    pub fn is_gpu(&self) -> bool {
        self.hardware
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.devices.len()
    }

    /// What tells this device from the machine's others.
    pub(crate) fn identity(&self, index: usize) -> String {
        #[cfg(feature = "cuda")]
        if self.backend == BackendChoice::Cuda
            && let Some(uuid) = super::cuda::uuid(index)
        {
            return uuid;
        }
        index.to_string()
    }

    /// Opens the first device.
    ///
    /// # Errors
    ///
    /// If it does not start.
    pub fn first(&self) -> Result<Device, DeviceError> {
        self.for_rank(0)
    }

    /// Opens the device of a process or thread. Ranks beyond the count wrap around.
    ///
    /// # Errors
    ///
    /// If it does not start.
    pub fn for_rank(&self, rank: usize) -> Result<Device, DeviceError> {
        let index = rank % self.count();
        let device = &self.devices[index];
        probe::open(device).map_err(|reason| DeviceError::Unusable {
            device: format!("{} device {index}", self.backend),
            reason,
        })?;
        Ok(device.clone())
    }

    /// Opens the first `count` devices.
    ///
    /// # Errors
    ///
    /// If `count` is zero or more than there are, or a device does not start.
    pub fn take(&self, count: usize) -> Result<Vec<Device>, DeviceError> {
        if (1..=self.count()).contains(&count) {
            return (0..count).map(|rank| self.for_rank(rank)).collect();
        }
        let name = |rank| match self.for_rank(rank) {
            Ok(device) => Self::name_of(&device),
            Err(error) => error.to_string(),
        };
        Err(DeviceError::WrongCount {
            requested: count,
            backend: self.backend,
            found: (0..self.count()).map(name).collect(),
            hint: (self.backend == BackendChoice::Cuda).then(probe::visible_devices),
        })
    }

    /// Opens `count` logical devices on the first adapter, to try a program for several devices on
    /// one. On wgpu each has its own queue of work and memory pool, and tensors are copied between
    /// them. CUDA and the CPU give the same device each time. Asking again gives the same devices.
    ///
    /// # Errors
    ///
    /// If `count` is zero or above 64, or the adapter does not start.
    pub fn share_first(&self, count: usize) -> Result<Vec<Device>, DeviceError> {
        let first = self.first()?;
        if count == 0 {
            return self.take(0);
        }
        let shared = match count {
            ..=64 => probe::share(first, count),
            _ => Err("an adapter is shared among 64 at most".to_owned()),
        };
        shared.map_err(|reason| DeviceError::Unusable {
            device: format!("{count} logical devices"),
            reason,
        })
    }

    /// The name of the adapter behind a device that is open, or "CPU".
    pub fn name_of(device: &Device) -> String {
        #[cfg(feature = "serve")]
        if let Some(adapter) = Host::of(device, |host| host.adapter.clone()) {
            return adapter;
        }
        probe::adapter_name(device).unwrap_or_else(|| "CPU".to_owned())
    }
}
