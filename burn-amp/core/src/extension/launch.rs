//! What the layers' kernels share: the size of a cube, the grid, and buffers.

use burn::tensor::{DType, Shape};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::HardwareProperties;
use cubecl::prelude::*;
use cubecl::server::Handle;

/// Threads in a cube.
pub const UNITS: u32 = 128;
/// The most buffers that a kernel binds, which is what WebGPU guarantees.
const BINDINGS: u32 = 7;

const EXPONENT_BITS: u32 = 0x7f80_0000;
const QUIET_NAN_BITS: u32 = 0x7fc0_0000;

/// Whether the device can run such kernels on a tensor of `shape`.
pub fn fits(hardware: &HardwareProperties, shape: &Shape) -> bool {
    // The kernels index with 32 bits.
    i32::try_from(shape.num_elements()).is_ok()
        && hardware.max_bindings >= BINDINGS
        && hardware.max_units_per_cube >= UNITS
}

/// One with the bindings that WebGPU guarantees, and no more, gets the settings of a GPU. That lets
/// the tests run those.
pub fn is_software(hardware: &HardwareProperties) -> bool {
    hardware.plane_size_max <= 8 && hardware.max_bindings > BINDINGS
}

pub fn units() -> CubeDim {
    CubeDim::new_1d(UNITS)
}

/// Enough cubes for `threads`, within the 65,535 per dimension that every device allows.
pub fn grid(threads: usize) -> CubeCount {
    let cubes = threads.div_ceil(UNITS as usize) as u32;
    let rows = cubes.div_ceil(32_768);
    CubeCount::Static(cubes.div_ceil(rows), rows, 1)
}

#[cube]
pub fn thread_index() -> u32 {
    (CUBE_POS_Y * CUBE_COUNT_X + CUBE_POS_X) * UNITS + UNIT_POS_X
}

/// By bit pattern, since a shader compiler may assume that floats are finite.
#[cube]
pub fn is_finite(value: f32) -> bool {
    value.to_bits() & EXPONENT_BITS != EXPONENT_BITS
}

/// NaN, unless it is `sound`.
#[cube]
pub fn nan_unless(sound: bool, value: f32) -> f32 {
    f32::from_bits(value.to_bits() | select(sound, 0u32, QUIET_NAN_BITS))
}

pub fn bind(tensor: &CubeTensor) -> BufferArg {
    bind_handle(&tensor.handle, tensor.dtype)
}

pub fn bind_handle(handle: &Handle, dtype: DType) -> BufferArg {
    let len = handle.size_in_used() as usize / dtype.size();
    // SAFETY: the length is the handle's own.
    unsafe { BufferArg::from_raw_parts(handle.clone(), len) }
}

/// A tensor without gaps on the device of `like`, which a kernel has yet to fill.
pub fn blank(like: &CubeTensor, shape: impl Into<Shape>, dtype: DType) -> CubeTensor {
    let shape = shape.into();
    let handle = like.client.empty(shape.num_elements() * dtype.size());
    wrap(like, handle, shape, dtype)
}

/// A tensor without gaps `over` that memory, on the device of `like`.
pub fn wrap(like: &CubeTensor, over: Handle, shape: impl Into<Shape>, dtype: DType) -> CubeTensor {
    let (client, device) = (like.client.clone(), like.device.clone());
    CubeTensor::new_contiguous(client, device, shape.into(), over, dtype)
}

/// The part `of` a buffer from the element `start` on.
pub fn view(
    like: &CubeTensor,
    of: &Handle,
    start: usize,
    shape: Shape,
    dtype: DType,
) -> CubeTensor {
    let bytes = |elements: usize| (elements * dtype.size()) as u64;
    let after = of.size_in_used() - bytes(start + shape.num_elements());
    let part = of.clone().offset_start(bytes(start)).offset_end(after);
    wrap(like, part, shape, dtype)
}

/// The whole buffer that `tensor` is a part of, and the byte at which it starts there.
pub fn whole(tensor: &CubeTensor) -> (Handle, usize) {
    let mut handle = tensor.handle.clone();
    let start = handle.offset_start.take().unwrap_or(0);
    handle.offset_end = None;
    (handle, start as usize)
}

pub fn share_a_buffer(first: &CubeTensor, second: &CubeTensor) -> bool {
    first.handle.memory.descriptor().id == second.handle.memory.descriptor().id
}

/// Whether they start at the same byte of the same buffer.
pub fn coincide(first: &CubeTensor, second: &CubeTensor) -> bool {
    let start = |it: &CubeTensor| it.handle.offset_start.unwrap_or(0);
    share_a_buffer(first, second) && start(first) == start(second)
}

/// Whether it starts where the widest vector can be read.
pub fn is_aligned(tensor: &CubeTensor) -> bool {
    tensor.handle.offset_start.unwrap_or(0).is_multiple_of(16)
}

/// Row-major and aligned; copied only if it is not.
pub fn packed(tensor: CubeTensor) -> CubeTensor {
    match into_contiguous(tensor) {
        tensor if is_aligned(&tensor) => tensor,
        tensor => into_contiguous(tensor.copy()),
    }
}
