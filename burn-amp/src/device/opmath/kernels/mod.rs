//! Kernels that read half and sum in f32, where Burn has none.

pub mod conv;
#[cfg(test)]
mod cuda_source;
pub mod sum;
