//! A master that is not on the device.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Device, Shape, bf16, f16};
use half::slice::HalfFloatSliceExt;

use super::Source;
use crate::device::tensor::{cast, device_of, flatten, read_floats};
use crate::error::Result;

/// Brings a master to its device.
pub trait Upload: Fn() -> Result<DispatchTensor> + Send + Sync + 'static {}
impl<F: Fn() -> Result<DispatchTensor> + Send + Sync + 'static> Upload for F {}

#[derive(Clone, Copy, PartialEq)]
pub enum Home {
    Host,
    /// The checkpoint that is being loaded.
    File,
    /// The half weight has all of its value.
    WorkingCopy,
}

pub struct Offloaded {
    upload: Box<dyn Upload>,
    pub home: Home,
    /// It has been copied from the host since the latest step.
    pub fetched: AtomicBool,
    checksum: OnceLock<u32>,
}

burn_amp_core::debug_as_name!(Offloaded);

impl Offloaded {
    pub fn new(home: Home, upload: impl Upload) -> Self {
        Self {
            upload: Box::new(upload),
            home,
            fetched: AtomicBool::new(false),
            checksum: OnceLock::new(),
        }
    }

    pub fn on_host(values: Source, shape: Shape, device: Device) -> Self {
        Self::new(Home::Host, move || values.upload(&shape, &device))
    }

    /// The master of a frozen weight that has this `value`, and is `half` in the working copy. Waits for the device, unless those
    /// have one type. `None` if the device has failed.
    pub fn of_frozen(value: DispatchTensor, half: DispatchTensor) -> Option<Self> {
        if value.dtype() == half.dtype() {
            return Some(Self::new(Home::WorkingCopy, move || {
                Ok(cast(half.clone(), DType::F32))
            }));
        }
        let (shape, device) = (value.shape(), device_of(&value));
        let values = read_floats(flatten(value)).ok()?;
        let master = Self::on_host(in_fewest_bytes(&values), shape, device);
        _ = master.checksum.set(checksum_of(&values));
        Some(master)
    }

    pub fn fetch(&self) -> Result<DispatchTensor> {
        self.fetched
            .store(self.home != Home::WorkingCopy, Ordering::Relaxed);
        (self.upload)()
    }

    pub fn checksum(&self) -> Result<u32> {
        if let Some(known) = self.checksum.get() {
            return Ok(*known);
        }
        let found = checksum((self.upload)()?)?;
        Ok(*self.checksum.get_or_init(|| found))
    }
}

/// Of a float tensor's values in f32. Checkpoints hold it, so it must never change. Waits for the device.
pub fn checksum(tensor: DispatchTensor) -> Result<u32> {
    Ok(match tensor.shape().num_elements() {
        0 => checksum_of(&[]),
        _ => checksum_of(&read_floats(flatten(tensor))?),
    })
}

fn checksum_of(values: &[f32]) -> u32 {
    crc32fast::hash(bytemuck::cast_slice(values))
}

/// A copy, since what Burn reads may hold on to the device's buffer. Values that came from a half file take two bytes each again.
fn in_fewest_bytes(values: &[f32]) -> Source {
    macro_rules! try_in {
        ($($half:ty),+) => {$(
            if values.iter().all(|it| <$half>::from_f32(*it).to_f32().to_bits() == it.to_bits()) {
                let mut halves = vec![<$half>::ZERO; values.len()];
                halves.convert_from_f32_slice(values);
                return Source::deferred(move || Ok(halves.to_f32_vec()));
            }
        )+};
    }
    try_in!(bf16, f16);
    Source::Held(Arc::new(values.to_vec()))
}
