//! The functions of `libcuda` that CubeCL and burn-amp call. Any other is a missing symbol.

use std::collections::VecDeque;
use std::ffi::{CStr, c_char, c_int, c_uint};

use super::streams::{Side, Stop, Stream, Transfer, Work};
use super::{CURRENT, Driver, Function, current, wait_for, with};
use crate::machine::{Launch, MAX_BLOCK, MAX_GRID, MAX_THREADS, WARP};
use crate::memory::POISON;
use crate::settings::SETTINGS;
use crate::{Result, ptx};

pub type Status = c_uint;
const SUCCESS: Status = 0;
const OUT_OF_MEMORY: Status = 2;
const DEVICE_UNAVAILABLE: Status = 46;
const NO_DEVICE: Status = 100;
const INVALID_DEVICE: Status = 101;
const NOT_READY: Status = 600;

/// Bytes of shared memory that a block has without asking.
const DEFAULT_SHARED: usize = 48 << 10;

/// The most launches that [`catch_up`] runs.
const CAUGHT_UP: usize = 2;

/// A pointer to a result, which the caller need not have initialized.
pub type Out<'a, T> = &'a mut std::mem::MaybeUninit<T>;

pub fn give<T>(out: Out<T>, value: T) -> Status {
    out.write(value);
    SUCCESS
}

pub fn done(call: impl FnOnce(&mut Driver) -> Result<()>) -> Status {
    with(call);
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn cuInit(_flags: c_uint) -> Status {
    if SETTINGS.devices == 0 {
        NO_DEVICE
    } else {
        SUCCESS
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDriverGetVersion(version: Out<c_int>) -> Status {
    give(version, 12_080)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorString(status: Status, text: Out<*const c_char>) -> Status {
    let known = match status {
        OUT_OF_MEMORY => c"out of memory",
        DEVICE_UNAVAILABLE => c"the device is busy",
        NO_DEVICE => c"no device",
        INVALID_DEVICE => c"no such device",
        _ => c"another error",
    };
    give(text, known.as_ptr())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetCount(count: Out<c_int>) -> Status {
    give(count, SETTINGS.devices as c_int)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGet(device: Out<c_int>, index: c_int) -> Status {
    match (index as usize) < SETTINGS.devices {
        true => give(device, index),
        false => INVALID_DEVICE,
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetAttribute(value: Out<c_uint>, attribute: c_uint, _: c_int) -> Status {
    let found = match attribute {
        1 => MAX_THREADS,
        2..=4 => MAX_BLOCK[attribute as usize - 2],
        5..=7 => MAX_GRID[attribute as usize - 5],
        10 => WARP as u32,
        // Multiprocessors.
        16 => 4,
        75 => SETTINGS.model.capability / 10,
        76 => SETTINGS.model.capability % 10,
        97 => SETTINGS.model.shared as u32,
        _ => super::fail(&format!("it does not know device attribute {attribute}")),
    };
    give(value, found)
}

unsafe fn give_text(buffer: *mut u8, room: c_int, text: &str) -> Status {
    let kept = &text.as_bytes()[..text.len().min(room as usize - 1)];
    // SAFETY: the caller's buffer has `room` bytes.
    unsafe { buffer.copy_from([kept, &[0]].concat().as_ptr(), kept.len() + 1) };
    SUCCESS
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuDeviceGetName(name: *mut u8, room: c_int, _: c_int) -> Status {
    // SAFETY: the contract is the caller's.
    unsafe {
        give_text(
            name,
            room,
            &format!("Simulated {} (not a GPU)", SETTINGS.model.name),
        )
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuDeviceGetPCIBusId(id: *mut u8, room: c_int, device: c_int) -> Status {
    // SAFETY: the contract is the caller's.
    unsafe { give_text(id, room, &format!("0000:f{device:x}:00.0")) }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetUuid(uuid: Out<[u8; 16]>, device: c_int) -> Status {
    give(uuid, [SETTINGS.visible[device as usize] as u8; 16])
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceTotalMem_v2(bytes: Out<usize>, _: c_int) -> Status {
    give(bytes, SETTINGS.memory)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRetain(context: Out<usize>, device: c_int) -> Status {
    if SETTINGS.busy == Some(device as usize) {
        return DEVICE_UNAVAILABLE;
    }
    super::lock().count(&format!("contexts on device {device}"), 1);
    give(context, device as usize + 1)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSetCurrent(context: usize) -> Status {
    CURRENT.set(context.checked_sub(1));
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetCurrent(context: Out<usize>) -> Status {
    give(context, CURRENT.get().map_or(0, |device| device + 1))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamCreate(stream: Out<usize>, _flags: c_uint) -> Status {
    done(|driver| {
        driver.streams.push(Stream {
            device: current()?,
            queue: VecDeque::new(),
            times: vec![0.0],
        });
        stream.write(driver.streams.len());
        Ok(())
    })
}

/// Its work still runs when something waits for it.
#[unsafe(no_mangle)]
pub extern "C" fn cuStreamDestroy_v2(stream: usize) -> Status {
    done(|driver| driver.stream(stream).map(drop))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamSynchronize(stream: usize) -> Status {
    let end = with(|driver| driver.end_of(stream));
    wait_for(|driver| driver.reach(end));
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamQuery(stream: usize) -> Status {
    with(|driver| {
        let end = driver.end_of(stream)?;
        match driver.reach(end) {
            Ok(()) => Ok(SUCCESS),
            Err(Stop::PeerMissing) => Ok(NOT_READY),
            Err(Stop::Fault(fault)) => Err(fault),
        }
    })
}

const NO_EVENT: &str = "the event does not exist";

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamWaitEvent(stream: usize, event: usize, _flags: c_uint) -> Status {
    done(|driver| {
        let recorded = *driver.events.get(&event).ok_or(NO_EVENT)?;
        let device = driver.stream(stream)?.device;
        recorded.map_or(Ok(()), |mark| {
            driver.enqueue(stream, device, Work::Wait(mark))
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventCreate(event: Out<usize>, _flags: c_uint) -> Status {
    done(|driver| {
        let handle = *event.write(driver.new_handle());
        driver.events.insert(handle, None);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventDestroy_v2(event: usize) -> Status {
    done(|driver| Ok(driver.events.remove(&event).map(drop).ok_or(NO_EVENT)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventRecord(event: usize, stream: usize) -> Status {
    done(|driver| {
        let end = driver.end_of(stream)?;
        *driver.events.get_mut(&event).ok_or(NO_EVENT)? = Some(end);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventSynchronize(event: usize) -> Status {
    if let Some(mark) = with(|driver| Ok(*driver.events.get(&event).ok_or(NO_EVENT)?)) {
        wait_for(|driver| driver.reach(mark));
    }
    SUCCESS
}

/// It is the time that the interpreter took, which gives autotune something to choose by.
#[unsafe(no_mangle)]
pub extern "C" fn cuEventElapsedTime(milliseconds: Out<f32>, start: usize, end: usize) -> Status {
    with(|driver| {
        let mut time = |event| -> Result<_> {
            let mark = driver
                .events
                .get(&event)
                .ok_or(NO_EVENT)?
                .ok_or("the event has not been recorded")?;
            Ok(driver
                .stream(mark.stream)?
                .times
                .get(mark.position)
                .copied())
        };
        Ok(match time(start)?.zip(time(end)?) {
            Some((start, end)) => give(milliseconds, 1e3 * (end - start) as f32),
            None => NOT_READY,
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventElapsedTime_v2(
    milliseconds: Out<f32>,
    start: usize,
    end: usize,
) -> Status {
    cuEventElapsedTime(milliseconds, start, end)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAlloc_v2(address: Out<u64>, len: usize) -> Status {
    with(|driver| {
        driver.graphs.forbid("allocating memory")?;
        let (device, heap) = (current()?, &mut driver.machine.heap);
        Ok(match len <= SETTINGS.memory - heap.in_use(device) {
            true => give(address, heap.allocate(device, len)),
            false => OUT_OF_MEMORY,
        })
    })
}

/// Freeing memory waits for the device.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemFree_v2(address: u64) -> Status {
    wait_for(|driver| {
        driver.graphs.forbid("freeing memory")?;
        driver.finish_device(current()?)?;
        Ok(driver.machine.heap.free(address)?)
    });
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAllocHost_v2(address: Out<usize>, len: usize) -> Status {
    // The spare words let the start be that of a page.
    const PAGE: usize = 4096;
    let mut memory = vec![u128::from_ne_bytes([POISON; 16]); (len + PAGE).div_ceil(16)];
    let start = memory
        .as_mut_ptr()
        .expose_provenance()
        .next_multiple_of(PAGE);
    with(|driver| driver.graphs.forbid("allocating page-locked memory"));
    super::lock().pinned.insert(start, memory);
    give(address, start)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFreeHost(address: usize) -> Status {
    wait_for(|driver| {
        driver.graphs.forbid("freeing page-locked memory")?;
        (0..SETTINGS.devices).try_for_each(|device| driver.finish_device(device))?;
        let freed = driver.pinned.remove(&address).map(drop);
        Ok(freed.ok_or_else(|| format!("{address:#x} is not page-locked memory"))?)
    });
    SUCCESS
}

/// Even among empty launches, a read of a few `bytes` gets the work of the last small ones. burn-amp would otherwise find its known
/// cases wrong, and compute in f32.
fn catch_up(driver: &mut Driver, bytes: usize, stream: usize) -> Result<bool> {
    let skipped = std::mem::take(&mut driver.skipped);
    for launch in skipped.into_iter().filter(|_| bytes <= 8) {
        driver.enqueue(stream, launch.device, Work::Launch(launch))?;
    }
    Ok(bytes <= 8)
}

/// Page-locked memory is read or written when the copy runs. Other host memory is read at once, and
/// a copy to it waits.
unsafe fn copy(mut transfer: Transfer, stream: usize) -> Status {
    if let (Side::Host(at), true) = (&transfer.to.0, SETTINGS.empty_launches)
        && !with(|driver| catch_up(driver, transfer.span(transfer.to.1), stream))
    {
        let first = std::ptr::with_exposed_provenance_mut::<u8>(*at);
        // SAFETY: the caller's destination has that many bytes.
        unsafe { first.write_bytes(0, transfer.span(transfer.to.1)) };
        return SUCCESS;
    }
    let waits = with(|driver| {
        let pageable = |side: &Side| match *side {
            Side::Host(at) => {
                let before = driver.pinned.range(..=at).next_back();
                let pinned = before.is_some_and(|(_, it)| at < it.as_ptr_range().end.addr());
                (!pinned).then_some(at)
            }
            _ => None,
        };
        let (waits, len) = (pageable(&transfer.to.0), transfer.span(transfer.from.1));
        if let Some(at) = pageable(&transfer.from.0) {
            let first = std::ptr::with_exposed_provenance(at);
            // SAFETY: the caller's source has that many bytes.
            let bytes = unsafe { std::slice::from_raw_parts(first, len) };
            transfer.from.0 = Side::Staged(bytes.to_vec());
        }
        driver.enqueue(stream, current()?, Work::Copy(transfer))?;
        Ok(waits.is_some())
    });
    if waits {
        cuStreamSynchronize(stream)
    } else {
        SUCCESS
    }
}

fn flat(to: Side, from: Side, len: usize) -> Transfer {
    Transfer {
        from: (from, len),
        to: (to, len),
        width: len,
        rows: 1,
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyHtoDAsync_v2(
    to: u64,
    from: usize,
    len: usize,
    on: usize,
) -> Status {
    // SAFETY: the contract is the caller's.
    unsafe { copy(flat(Side::Device(to), Side::Host(from), len), on) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyDtoHAsync_v2(
    to: usize,
    from: u64,
    len: usize,
    on: usize,
) -> Status {
    // SAFETY: the contract is the caller's.
    unsafe { copy(flat(Side::Host(to), Side::Device(from), len), on) }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, on: usize) -> Status {
    // SAFETY: no host memory takes part.
    unsafe { copy(flat(Side::Device(to), Side::Device(from), len), on) }
}

/// Half of a `CUDA_MEMCPY2D`.
#[repr(C)]
struct Rectangle {
    x: usize,
    y: usize,
    kind: c_uint,
    host: usize,
    device: u64,
    array: usize,
    pitch: usize,
}

#[repr(C)]
pub struct Copy2d {
    from: Rectangle,
    to: Rectangle,
    width: usize,
    rows: usize,
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpy2DAsync_v2(request: &Copy2d, stream: usize) -> Status {
    let side = |it: &Rectangle| match (it.kind, it.y * it.pitch + it.x) {
        _ if it.pitch < request.width => super::fail("a copy's rows are longer than its pitch"),
        (1, start) => (Side::Host(it.host + start), it.pitch),
        (2, start) => (Side::Device(it.device + start as u64), it.pitch),
        (kind, _) => super::fail(&format!("it does not know memory of kind {kind}")),
    };
    let transfer = Transfer {
        from: side(&request.from),
        to: side(&request.to),
        width: request.width,
        rows: request.rows,
    };
    // SAFETY: the contract is the caller's.
    unsafe { copy(transfer, stream) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuModuleLoadData(module: Out<usize>, text: *const c_char) -> Status {
    // SAFETY: PTX is a C string.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    let kernels = ptx::load(&text, SETTINGS.model.capability);
    done(|driver| {
        driver.graphs.forbid("loading a module")?;
        let (module, device) = (*module.write(driver.new_handle()), current()?);
        let function = |kernel| Function {
            kernel,
            module,
            device,
            most_shared: DEFAULT_SHARED,
        };
        // No module is ever unloaded.
        driver
            .functions
            .extend(kernels?.leak().iter().map(function));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuModuleGetFunction(
    function: Out<usize>,
    module: usize,
    name: *const c_char,
) -> Status {
    // SAFETY: the name is a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    done(|driver| {
        let wanted = |it: &Function| it.module == module && it.kernel.name == name;
        let found = driver.functions.iter().rposition(wanted);
        function.write(1 + found.ok_or_else(|| format!("the module has no kernel `{name}`"))?);
        Ok(())
    })
}

fn function(driver: &mut Driver, handle: usize) -> Result<&mut Function> {
    let found = driver.functions.get_mut(handle.wrapping_sub(1));
    Ok(found.ok_or("the function does not exist")?)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuFuncSetAttribute(handle: usize, attribute: c_uint, value: c_int) -> Status {
    const MAX_DYNAMIC_SHARED: c_uint = 8;
    done(|driver| {
        let function = function(driver, handle)?;
        function.most_shared = function.kernel.shared.saturating_add(value as usize);
        match attribute {
            MAX_DYNAMIC_SHARED if function.most_shared <= SETTINGS.model.shared => Ok(()),
            MAX_DYNAMIC_SHARED => Err(format!(
                "{value} bytes of shared memory are past the limits"
            )),
            _ => Err(format!("it does not know function attribute {attribute}")),
        }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuLaunchKernel(
    handle: usize,
    grid_x: c_uint,
    grid_y: c_uint,
    grid_z: c_uint,
    block_x: c_uint,
    block_y: c_uint,
    block_z: c_uint,
    shared: c_uint,
    stream: usize,
    arguments: *const *const u8,
    _extra: usize,
) -> Status {
    done(|driver| {
        let function = function(driver, handle)?;
        let mut params = Vec::new();
        for (at, (offset, size)) in function.kernel.params.iter().enumerate() {
            params.resize(*offset, POISON);
            // SAFETY: the caller has a pointer for each parameter, to a value of its size.
            params.extend(unsafe { std::slice::from_raw_parts(*arguments.add(at), *size) });
        }
        let launch = Launch {
            kernel: function.kernel,
            device: current()?,
            grid: [grid_x, grid_y, grid_z],
            block: [block_x, block_y, block_z],
            shared: shared as usize,
            params,
        };
        if function.device != launch.device {
            return Err("the kernel was loaded on another device".into());
        }
        launch.check(function.most_shared)?;
        driver.count("launches", 1);
        if SETTINGS.empty_launches && !launch.is_probe() {
            let is_small = launch.grid == [1; 3];
            driver.skipped.push_back(launch);
            let kept = if is_small { CAUGHT_UP } else { 0 };
            driver
                .skipped
                .drain(..driver.skipped.len().saturating_sub(kept));
            return Ok(());
        }
        driver.enqueue(stream, launch.device, Work::Launch(launch))
    })
}
