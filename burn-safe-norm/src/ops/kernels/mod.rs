//! BatchNorm's passes as CubeCL kernels, one source for CUDA and wgpu.
//!
//! Each pass is three launches. The first reads the tensors once and leaves a partial result per
//! thread, the second merges those per channel, and the third is elementwise. Sizes and strides are
//! run-time values, so no kernel is compiled per shape, and every sum has a fixed order.

pub mod backward;
#[cfg(test)]
mod cuda_source;
pub mod forward;
mod layout;
mod merge;
mod share;
pub mod shared;
mod vectors;
mod walk;
