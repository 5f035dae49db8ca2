//! Mixed-precision training for [Burn](https://burn.dev), with fused, floor-bounded loss scaling.
//!
//! [`MixedPrecision`] runs a module in half precision and keeps f32 master weights. Its
//! [`LossScaler`] skips steps that overflow, never lets the scale fall to zero, and ends a run that
//! is stuck with an error that names the cause. A [`FusedOptimizer`] does the whole update in a few
//! kernel launches, without waiting for the GPU.
//!
//! ```
//! use burn::nn::loss::{MseLoss, Reduction};
//! use burn::nn::{Linear, LinearConfig};
//! use burn::tensor::{DType, Tensor};
//! use burn_amp::{BackendChoice, DeviceSet, FusedAdamWConfig, MixedPrecisionConfig, Precision};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let device = DeviceSet::find(BackendChoice::Auto)?.first()?.autodiff();
//! let net = LinearConfig::new(2, 1).init(&device);
//!
//! let mut model = MixedPrecisionConfig::new(Precision::F16).init(net)?;
//! let mut optim = FusedAdamWConfig::new().init();
//!
//! let x = Tensor::<2>::from_floats([[0.0, 1.0], [1.0, 0.0], [1.0, 1.0]], &device);
//! let y = Tensor::<2>::from_floats([[2.0], [-1.0], [1.0]], &device);
//! for _ in 0..300 {
//!     let output = model.forward(model.cast(x.clone()));
//!     let loss = MseLoss::new().forward(output.cast(DType::F32), y.clone(), Reduction::Mean);
//!     let grads = model.backward(loss);
//!     model.step(&mut optim, 0.05, grads)?;
//! }
//!
//! // An ordinary f32 module again.
//! let net: Linear = model.finish()?;
//! assert!((net.forward(x) - y).abs().max().into_scalar::<f32>() < 0.1);
//! # Ok(())
//! # }
//! ```
//!
//! # Where to look
//!
//! | For | See |
//! |---|---|
//! | a model that cannot run wholly in half | `Autocast`, which puts the [`Amp`] backend behind a device |
//! | several devices | [`DataParallel`] |
//! | other machines | `Server` and `connect` |
//! | Burn's `Learner` | `LossStep` |
//! | layers of Burn's that go wrong in half | [`Embedding`] and [`activations`] |
//! | saving a run | [`MixedPrecision::save_checkpoint`] |
//!
//! # Features
//!
//! None is on by default. `cuda`, `wgpu`, `vulkan` and `metal` turn on Burn's backend of that name
//! and this crate's kernels; `flex` turns on Burn's CPU backend. `serve` adds autocast devices and
//! the server, and `train` the support for `Learner`. Fusion and autotune follow what the application
//! chose in Burn.

#![warn(missing_docs)]

mod backend;
mod checkpoint;
mod device;
mod divergence;
mod dtype;
mod error;
mod groups;
mod layers;
mod norm_signal;
mod notice;
mod ops;
mod optim;
mod parallel;
mod precision;
mod rule;
mod scaler;
mod settings;
#[cfg(feature = "train")]
mod train;
mod walk;

#[cfg(feature = "serve")]
pub use backend::serve::{Autocast, Server, connect, enter_f32, leave_f32};
pub use backend::{Amp, AmpDevice, AmpTensor};
pub use device::{BackendChoice, DeviceError, DeviceSet};
pub use divergence::{Cause, Divergence};
pub use dtype::Precision;
pub use error::Error;
pub use layers::*;
pub use optim::{FusedAdamConfig, FusedAdamWConfig, FusedOptimizer, FusedSgdConfig};
pub use parallel::{DataParallel, Replica};
pub use precision::{KeepF32, MixedPrecision, MixedPrecisionConfig, Wrapped, backward_shared};
pub use scaler::{
    AmpOptimizer, LossScaler, LossScalerConfig, LossScalerRecord, Outcome, ScaledGradients,
    StepReport, UnscaledGradients, Warning,
};
#[cfg(feature = "train")]
pub use train::{FiniteLossMetric, LossStep, ScalerMetric, Supervised};
