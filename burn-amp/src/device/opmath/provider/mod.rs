//! The provider in Burn's Fusion.
//!
//! [`collector`] cuts the stream into segments. For each, [`rounding`] decides which tensors are rounded, [`rewrite`] turns the
//! operations into nodes in f32, [`schedule`] groups those into launches, and [`plan`] runs them.

mod attention;
mod checked;
mod collector;
mod fusers;
mod gemm;
mod interpolation;
mod kinds;
mod ledger;
mod plan;
mod products;
mod random;
mod recording;
mod rewrite;
mod rounding;
mod schedule;
mod segment;
mod tensors;
mod unfused;

use burn_cubecl::CubeDevice;
use burn_cubecl::fusion::{self, CubeFuser, OptimizationProvider, RegistryError};

#[cfg(feature = "serve")]
pub use ledger::Observation;
pub use random::{Draws, random_settings};
pub use recording::Recording;

struct Provider;

impl OptimizationProvider for Provider {
    type Operation = segment::Segment;

    fn fuser(&self, device: &CubeDevice) -> CubeFuser {
        CubeFuser::new(collector::Collector::new(device))
    }
}

/// Puts the provider in the place of Burn's own, whose fusers it holds.
pub fn register() -> Result<(), RegistryError> {
    fusion::register(Provider)?;
    let mut names = fusion::BUILTIN_NAMES.into_iter();
    names.try_for_each(fusion::remove)
}
