//! The choices that depend on the kind of device.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::DType;
use cubecl::ir::{DeviceProperties, ElemType, HardwareProperties};

/// Threads in a cube on a GPU: the most that WebGPU guarantees.
pub const UNITS: u32 = 256;
/// The SIMD width of a software adapter.
const NARROW_UNITS: u32 = 8;

/// A software adapter with room for many slots. With few, it does well enough on a GPU's settings,
/// which lets the tests run those.
fn is_software(hardware: &HardwareProperties) -> bool {
    hardware.plane_size_max <= NARROW_UNITS && hardware.max_bindings >= 16
}

/// Threads in a cube of the kernels that have slots. A software adapter cannot jump over a branch,
/// so each of its threads steps through the code of every slot, and fewer threads do less of that.
pub fn units(hardware: &HardwareProperties) -> u32 {
    if is_software(hardware) {
        NARROW_UNITS
    } else {
        UNITS
    }
}

/// How many of a launch's `slots` share a copy of the update's loop. [`super::slots`] says why.
pub fn slots_per_loop(hardware: &HardwareProperties, slots: usize) -> usize {
    if is_software(hardware) { 1 } else { slots }
}

/// Elements per access, such that even a kernel's `narrowest` tensor moves 16 bytes at a time.
pub fn width(hardware: &HardwareProperties, narrowest: DType) -> usize {
    (16 / narrowest.size()).min(hardware.max_vector_size)
}

/// The type and the number of the components that `width` values of `dtype` are moved as. A GPU moves
/// a whole vector at once. A software adapter pays for each component, so f32 values go in pairs.
pub fn storage(device: &DeviceProperties, dtype: DType, width: usize) -> (ElemType, usize) {
    let word = dtype_to_storage_type(DType::U64);
    let packs = is_software(&device.hardware) && device.supports_type(word);
    match packs && width > 1 && dtype == DType::F32 {
        true => (word, width * dtype.size() / size_of::<u64>()),
        false => (dtype_to_storage_type(dtype), width),
    }
}

/// The same for 16 bytes that are plain bits.
pub fn words(device: &DeviceProperties) -> (DType, usize) {
    match storage(device, DType::F32, 4) {
        (_, 4) => (DType::U32, 4),
        (_, count) => (DType::U64, count),
    }
}

/// The most tensors in a launch of the compact update, whose code is long.
pub fn compact_slots(hardware: &HardwareProperties) -> usize {
    if is_software(hardware) { 4 } else { 16 }
}
