//! What only the simulated driver can show. `scripts/simulate-cuda test` runs these.

mod capture;
mod devices;
mod kernels;
mod models;
mod operations;
mod step;
mod trainer;
mod transfers;

use std::ffi::{CString, c_char};

use super::harness::alone;

/// One of the driver's counters, which are for the whole process.
fn count(name: &str) -> u64 {
    type Count = unsafe extern "C" fn(*const c_char) -> u64;
    let name = CString::new(name).unwrap();
    // SAFETY: that is the function's type in tests/simulated-cuda.
    unsafe {
        let driver = Box::leak(Box::new(libloading::Library::new("libcuda.so").unwrap()));
        driver.get::<Count>("simulatedCount").unwrap()(name.as_ptr())
    }
}

/// How much `work` raises a counter.
pub fn counted(name: &str, work: impl FnOnce()) -> u64 {
    let before = count(name);
    work();
    count(name) - before
}

/// As [`alone`], on a machine that has no library of these names.
fn alone_without(libraries: &[&str], env: &[(&str, &str)], body: impl FnOnce()) {
    // The loader gives up at a file that is empty.
    let hiding = tempfile::tempdir().unwrap();
    for name in libraries {
        std::fs::write(hiding.path().join(name), "").unwrap();
    }
    let path = std::env::var("LD_LIBRARY_PATH").unwrap();
    let path = format!("{}:{path}", hiding.path().display());
    alone(&[env, &[("LD_LIBRARY_PATH", &path)]].concat(), body);
}
