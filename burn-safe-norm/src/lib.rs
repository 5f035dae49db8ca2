//! Normalization layers for [Burn](https://burn.dev) that no batch can break. Swap them in by changing an import.
//!
//! [`LayerNorm`] and [`RmsNorm`] take half input, compute in f32, and keep little more than the input for
//! the backward pass.
//!
//! On a batch with one value per channel, [`BatchNorm`] normalizes with the
//! running statistics and goes on training. An empty batch, or one that is not finite, leaves the
//! statistics as they were. It takes f16 and bf16 input, and on a GPU it trains through fused kernels.
//! In a [`SyncGroup`], the replicas on several devices normalize as one.
//!
//! ```
//! use burn::tensor::{Device, Tensor};
//! use burn_safe_norm::BatchNormConfig;
//!
//! # let device = Device::flex();
//! let device = device.autodiff();
//! let norm = BatchNormConfig::new(1).init(&device);
//!
//! // Burn's own layer would return 0 here, with no gradient.
//! let output = norm.forward(Tensor::<2>::from_floats([[3.0]], &device));
//! assert!((output.into_scalar::<f32>() - 3.0).abs() < 1e-3);
//! assert_eq!(norm.fallbacks(), 1);
//! ```
//!
//! # Features
//!
//! None is on by default. `cuda`, `wgpu`, `vulkan` and `metal` turn on Burn's backend of that name
//! and this crate's kernels. `flex` turns on Burn's CPU backend and the short backward pass for it.
//! Outside a group any other backend works too, through plain tensor operations. `serve` brings the kernels to remote
//! devices. Fusion and autotune follow what the application chose in Burn.

#![warn(missing_docs)]

mod config;
mod drop_in;
mod error;
mod group;
mod history;
mod layer;
mod module;
mod ops;
mod row_norms;
mod settings;

pub use config::BatchNormConfig;
pub use error::Error;
pub use group::{SyncGroup, SyncGuard};
pub use layer::BatchNorm;
#[cfg(feature = "serve")]
pub use ops::remote;
pub use row_norms::{LayerNorm, LayerNormConfig, RmsNorm, RmsNormConfig};
