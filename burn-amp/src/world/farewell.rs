//! Leaving a job without making the program wait.
//!
//! A `main` that returns an error drops its world first, and only then is the error printed. A rank that waited for the others
//! at that point would lose its message to the launcher, and would never end if one of them were stuck. So a thread leaves in its
//! place, and the process waits for that as it exits.

use std::ffi::c_int;
use std::sync::Mutex;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use burn_amp_core::lock;

/// The others learn nothing for this long, unless the process exits. They would fail, and the launcher then kills every rank.
const HEAD_START: Duration = Duration::from_secs(1);
/// How long a process that has failed waits for the others to print their own errors.
const GRACE: Duration = Duration::from_secs(5);

static LEAVING: Mutex<Option<JoinHandle<()>>> = Mutex::new(None);

/// Drops `connection` on another thread. MPI starts only once in a process, so this is called only once.
pub fn leave_in_background(connection: impl Send + 'static) {
    *lock(&LEAVING) = Some(thread::spawn(move || {
        thread::park_timeout(HEAD_START);
        drop(connection);
    }));
    // Handlers run in the opposite order of their registration, so the devices' libraries are still there for this one.
    call_at_exit();
}

fn wait_for_others(status: c_int) {
    let Some(leaving) = lock(&LEAVING).take() else {
        return;
    };
    leaving.thread().unpark();
    let started = Instant::now();
    while !leaving.is_finished() {
        if status != 0 && started.elapsed() > GRACE {
            // SAFETY: it has no precondition. The other handlers must not run, since the thread is still inside MPI.
            unsafe { _exit(status) }
        }
        thread::sleep(Duration::from_millis(5));
    }
}

unsafe extern "C" {
    fn _exit(status: c_int) -> !;
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn call_at_exit() {
    use std::ffi::c_void;

    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn handler(status: c_int, _: *mut c_void) {
        wait_for_others(status);
    }
    // SAFETY: the handler lives as long as the process, and does not use its argument.
    unsafe { on_exit(handler, std::ptr::null_mut()) };
}

/// Only glibc tells a handler the exit status.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn call_at_exit() {
    unsafe extern "C" {
        fn atexit(handler: extern "C" fn()) -> c_int;
    }
    extern "C" fn handler() {
        wait_for_others(0);
    }
    // SAFETY: the handler lives as long as the process.
    unsafe { atexit(handler) };
}
