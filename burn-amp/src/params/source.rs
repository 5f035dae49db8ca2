//! Values that are read only when they are needed, so that a whole model's state is never in memory twice.

use std::ops::Range;
use std::sync::Arc;

use burn::backend::DispatchTensor;
use burn::tensor::{Device, Shape};

use crate::device::tensor::{from_floats, make_room, unflatten};
use crate::error::Result;

/// One tensor's values in f32. They may be in the host's memory, on a device, in a file or on other ranks.
#[derive(Clone)]
pub enum Source {
    Held(Arc<Vec<f32>>),
    Deferred(Arc<dyn Fn() -> Result<Vec<f32>> + Send + Sync>),
}

impl Source {
    pub fn deferred(read: impl Fn() -> Result<Vec<f32>> + Send + Sync + 'static) -> Self {
        Self::Deferred(Arc::new(read))
    }

    pub fn read(&self) -> Result<Vec<f32>> {
        match self {
            Self::Held(values) => Ok(values.to_vec()),
            Self::Deferred(read) => read(),
        }
    }

    /// Reads it into the host's memory, and lets go of where it was.
    pub fn hold(&mut self) -> Result<()> {
        if let Self::Deferred(read) = self {
            *self = Self::Held(Arc::new(read()?));
        }
        Ok(())
    }

    pub fn slice(self, range: Range<usize>) -> Self {
        Self::deferred(move || Ok(self.read()?[range.clone()].to_vec()))
    }

    pub fn upload(&self, shape: &Shape, device: &Device) -> Result<DispatchTensor> {
        make_room(shape, device);
        Ok(unflatten(from_floats(self.read()?, device), shape.clone()))
    }
}

burn_amp_core::debug_as_name!(Source);
