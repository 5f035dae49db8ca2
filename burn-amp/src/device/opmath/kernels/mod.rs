//! Kernels that read half and sum in f32, where Burn has none, the random numbers of a graph, and masks as bits.

pub mod bits;
pub mod conv;
#[cfg(test)]
mod cuda_source;
pub mod random;
pub mod sum;
