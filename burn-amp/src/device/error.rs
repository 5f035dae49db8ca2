//! Which backend was asked for, and why a device cannot serve.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Where to look for devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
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

pub fn attempt_lines(attempts: &[(BackendChoice, String)]) -> String {
    let line = |(backend, finding): &(BackendChoice, String)| format!("\n  {backend}: {finding}");
    attempts.iter().map(line).collect()
}

/// Why half tensors would also be computed in half on a device.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Obstacle {
    #[error(
        "Burn's CPU backend would also sum in half, and is faster in f32. To try half's range there all the same, use \
         `MixedPrecisionConfig::with_half_on_cpu`"
    )]
    Cpu,
    #[error(
        "an operation ran on a GPU before burn-amp could join Burn's Fusion, so half tensors would also be summed in half. \
         Call `burn_amp::install()` at the start of `main`"
    )]
    TooLate,
    #[error(
        "Fusion's `max_explorations` is set, and past that number half tensors would also be summed in half. Remove it \
         from Burn's configuration"
    )]
    Capped,
    #[error(
        "half arithmetic gave a wrong result for a known case. This release of Burn may not suit this release of burn-amp"
    )]
    Faulty,
    #[error("this driver rounds an f16 overflow to 65,504, so the loss scaler would miss it")]
    Saturates,
    #[error(
        "this device would also sum in half. On a GPU, turn on burn-amp's feature for its backend. For a remote one, use \
         burn-amp's `Server`"
    )]
    OtherBackend,
}
