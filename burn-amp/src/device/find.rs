//! Finding devices, with an error where Burn would panic.

use std::path::Path;

use burn::tensor::Device;

use super::error::{BackendChoice, DeviceError, attempt_lines};
#[cfg(feature = "serve")]
use super::host::Host;
use super::presence;
use super::probe::{self, Adapters, Miss};
use crate::notice::warn_once;

/// The devices of one backend. There is always at least one.
///
/// ```
/// use burn_amp::{BackendChoice, DeviceSet};
///
/// let devices = DeviceSet::find(BackendChoice::Auto)?;
/// let device = devices.for_rank(3)?.autodiff();
/// println!("training on {} through {}", DeviceSet::name_of(&device), devices.backend());
/// # Ok::<_, burn_amp::DeviceError>(())
/// ```
#[derive(Clone, Debug)]
pub struct DeviceSet {
    backend: BackendChoice,
    hardware: bool,
    devices: Vec<Device>,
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
                #[cfg(feature = "cuda")]
                BackendChoice::Cuda => super::cuda::probe(),
                #[cfg(feature = "wgpu")]
                BackendChoice::Wgpu => probe::wgpu(requested == BackendChoice::Wgpu),
                #[cfg(feature = "flex")]
                BackendChoice::Cpu => Ok(Adapters {
                    hardware: false,
                    devices: vec![Device::flex()],
                }),
                _ => Err(probe::not_built(backend)),
            };
            match found {
                Ok(Adapters { hardware, devices }) => {
                    if !attempts.is_empty() && !hardware {
                        passed_over = presence::gpu_under(Path::new("/")).or(passed_over);
                    }
                    if let Some(gpu) = passed_over {
                        let why = attempt_lines(&attempts);
                        warn_once(format!("using `{backend}`, although there is {gpu}:{why}"));
                    }
                    return Ok(Self {
                        backend,
                        hardware,
                        devices,
                    });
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

    /// Opens the first device, as [`for_rank`](Self::for_rank) does.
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
