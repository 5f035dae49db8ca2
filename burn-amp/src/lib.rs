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
//! # Ok::<_, Box<dyn std::error::Error>>(())
//! ```
//!
//! # Where to look
//!
//! | For | See |
//! |---|---|
//! | a model that cannot run wholly in half | `Autocast`, which puts the [`Amp`] backend behind a device |
//! | one loop for one process or many | [`World`] and [`Distributed`] |
//! | several devices in one process | [`DataParallel`] |
//! | devices of another machine | `Server` and `connect` |
//! | Burn's `Learner` | `MixedPrecision::stopping` |
//! | a program that opens its own GPU | [`install`] |
//! | layers that keep less for the backward pass than Burn's | [`layers`] and [`activations`] |
//! | blocks that run again in the backward pass | [`recompute()`] |
//! | saving a run | [`MixedPrecision::save_checkpoint`], or for any run [`CheckpointWriter`] |
//! | a loss that is NaN, or half that is quietly wrong | `MixedPrecision::diagnose` and `audit` |
//! | a schedule or a weight average that ignores skipped steps | [`Schedule`] and [`Averaged`] |
//!
//! # Features
//!
//! None is on by default. `cuda`, `wgpu`, `vulkan` and `metal` turn on Burn's backend of that name
//! and this crate's kernels; `flex` turns on Burn's CPU backend. `serve` adds autocast devices, the server,
//! and the replays that diagnose and audit a batch, `train` the support for `Learner`, and `mpi` a [`World`] of more than one process.
//! The GPU features turn on Burn's `fusion`, where half tensors get their f32 arithmetic.
//!
//! On a real GPU add `autotune`, which chooses kernels by timing them, and keeps kernels and choices between runs. On an NVIDIA GPU take
//! `nvrtc`, which is `cuda` with NVIDIA's own compiler.

#![warn(missing_docs)]

// Each module imports only from those below it.
#[cfg(feature = "train")]
mod learner;

mod capture;

mod parallel;

mod distributed;

mod checkpoint;

mod world;

#[cfg(feature = "serve")]
mod replay;

#[cfg(feature = "serve")]
mod remote;

mod precision;

mod autocast;

pub mod layers;

mod recompute;

mod scaler;

mod step;

mod gradients;

mod buckets;

mod ops;

mod optim;

mod scale;

mod diagnose;

mod params;

mod device;

mod settings;

mod error;

mod dtype;
mod example;
mod notice;

#[cfg(feature = "serve")]
pub use autocast::region::{enter_f32, leave_f32};
pub use autocast::{Amp, AmpDevice, AmpTensor};
/// A field `keep_f32: KeepF32` keeps all parameters of its module in f32 inside [`MixedPrecision`].
/// The module then casts its own input and output. The field adds nothing to records.
///
/// Only the field's name counts. A crate that does not depend on this one can give it any
/// tensor-free module type, such as `Param<Flag>`, but not a primitive, which Burn does not visit.
///
/// ```
/// use burn::nn::LayerNorm;
/// use burn::prelude::*;
/// use burn::tensor::DType;
/// use burn_amp::KeepF32;
///
/// #[derive(Module, Debug)]
/// struct WideNorm {
///     norm: LayerNorm,
///     keep_f32: KeepF32,
/// }
///
/// impl WideNorm {
///     fn forward(&self, x: Tensor<3>) -> Tensor<3> {
///         let dtype = x.dtype();
///         self.norm.forward(x.cast(DType::F32)).cast(dtype)
///     }
/// }
/// ```
#[doc(inline)]
pub use burn_amp_core::KeepF32;
pub use capture::{Batch, Captured, Driver};
pub use checkpoint::{CheckpointPart, CheckpointReader, CheckpointWriter};
pub use device::opmath::install;
pub use device::{BackendChoice, DeviceError, DeviceSet};
pub use diagnose::Warning;
#[cfg(feature = "serve")]
pub use diagnose::{
    audit::{Audit, Finding},
    diagnosis::{Diagnosis, Origin},
    note::Pass,
};
pub use distributed::Distributed;
pub use dtype::Precision;
pub use error::{Cause, Divergence, Error, Uncapturable};
pub use gradients::{ScaledGradients, UnscaledGradients};
pub use layers::{
    CrossEntropyLoss, CrossEntropyLossConfig, Embedding, EmbeddingConfig, activations,
};
#[cfg(feature = "train")]
pub use learner::{FiniteLossMetric, LossStep, ScalerMetric, Supervised, scaled};
pub use optim::FusedOptimizer;
pub use optim::any::{AmpOptimizer, Averaged};
pub use optim::configs::*;
pub use parallel::{DataParallel, Replica};
pub use precision::{MixedPrecision, MixedPrecisionConfig, Wrapped, backward_shared};
pub use recompute::{Arguments, recompute};
#[cfg(feature = "serve")]
pub use remote::{Autocast, Server, connect};
pub use scale::{
    AmpLearningRate, LossScalerConfig, LossScalerRecord, Outcome, ScaleRule, Schedule, StepReport,
};
pub use scaler::{GradientRange, LossScaler, RangeReport};
pub use world::{World, WorldConfig};
