//! Kernels that read half and sum in f32, where Burn has none, and the random numbers of a graph.

pub mod conv;
#[cfg(test)]
mod cuda_source;
pub mod random;
pub mod sum;
