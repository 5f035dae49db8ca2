//! The C interface, and the one state behind it.
//!
//! Handles are numbers from 1. Each exported function has the safety contract of NVIDIA's.

#![allow(non_snake_case, reason = "the names are NVIDIA's")]
#![allow(clippy::missing_safety_doc, reason = "the contracts are NVIDIA's")]

mod cuda;
mod graphs;
mod nccl;
mod processes;
mod streams;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ffi::{CStr, c_char};
use std::io::Write;
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::Result;
use crate::machine::{Launch, Machine};
use crate::memory::Traffic;
use crate::ptx::Kernel;
use crate::settings::SETTINGS;
use streams::{Mark, Stop, Stream};

/// How long a thread waits for another to do its part. That one may be compiling kernels.
const PATIENCE: Duration = Duration::from_secs(300);

struct Function {
    kernel: &'static Kernel,
    module: usize,
    device: usize,
    most_shared: usize,
}

#[derive(Default)]
struct Driver {
    machine: Machine,
    streams: Vec<Stream>,
    /// The latest record of each event.
    events: HashMap<usize, Option<Mark>>,
    functions: Vec<Function>,
    /// Page-locked host memory, by address.
    pinned: BTreeMap<usize, Vec<u128>>,
    nccl: nccl::State,
    graphs: graphs::State,
    /// If launches are empty: the latest ones since the last read, for as long as they have had one block each.
    skipped: VecDeque<Launch>,
    /// For events, modules and graphs.
    last_handle: usize,
    counts: HashMap<String, u64>,
}

static DRIVER: LazyLock<Mutex<Driver>> = LazyLock::new(|| {
    let mut driver = Driver::default();
    driver.machine.traffic = SETTINGS.count_traffic.then(Traffic::default);
    Mutex::new(driver)
});
static CHANGED: Condvar = Condvar::new();

thread_local! {
    /// The device of the current context.
    static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
}

/// An error code could be logged and passed over, or be taken for a failure that a test expects.
pub fn fail(fault: &str) -> ! {
    _ = writeln!(std::io::stderr(), "simulated CUDA: {fault}");
    std::process::abort()
}

fn lock() -> MutexGuard<'static, Driver> {
    DRIVER.lock().unwrap_or_else(PoisonError::into_inner)
}

fn with<T>(call: impl FnOnce(&mut Driver) -> Result<T>) -> T {
    let result = call(&mut lock());
    CHANGED.notify_all();
    result.unwrap_or_else(|fault| fail(&fault))
}

/// Tries again whenever another thread has made a call, and now and then for other processes, until `attempt` lacks nothing.
fn wait_for(mut attempt: impl FnMut(&mut Driver) -> Result<(), Stop>) {
    let (mut driver, deadline) = (lock(), Instant::now() + PATIENCE);
    loop {
        match (
            attempt(&mut driver),
            deadline.checked_duration_since(Instant::now()),
        ) {
            (Ok(()), _) => return,
            (Err(Stop::Fault(fault)), _) => fail(&fault),
            (Err(Stop::PeerMissing), None) => fail("it waits for an NCCL rank that never comes"),
            (Err(Stop::PeerMissing), Some(left)) => {
                let woken = CHANGED.wait_timeout(driver, left.min(Duration::from_millis(10)));
                driver = woken.unwrap_or_else(PoisonError::into_inner).0;
            }
        }
    }
}

fn current() -> Result<usize> {
    CURRENT
        .get()
        .ok_or_else(|| "this thread has no context".into())
}

impl Driver {
    fn count(&mut self, name: &str, amount: usize) {
        *self.counts.entry(name.to_owned()).or_default() += amount as u64;
    }

    fn new_handle(&mut self) -> usize {
        self.last_handle += 1;
        self.last_handle
    }
}

/// For tests: `traffic`, `launches`, `graph launches`, `bytes to the host`, `bytes to other machines`, `contexts on device N`, or the calls of an NCCL function.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn simulatedCount(name: *const c_char) -> u64 {
    // SAFETY: the caller passes a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    with(|driver| match (&*name, &driver.machine.traffic) {
        ("traffic", Some(traffic)) => Ok(traffic.bytes),
        ("traffic", None) => Err("traffic is counted only with SIMULATED_CUDA_TRAFFIC=true".into()),
        (name, _) => Ok(driver.counts.get(name).copied().unwrap_or(0)),
    })
}
