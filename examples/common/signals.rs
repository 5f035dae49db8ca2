//! Ctrl-C, SIGTERM, SIGHUP and SIGUSR1 ask a run to save and stop.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::Result;
use burn::tensor::Device;
use burn_amp::Autocast;

use super::program::say;

/// `timeout` and job schedulers signal a process, and then its group. That is one request.
const SAME_REQUEST: Duration = Duration::from_secs(1);

static FIRST: OnceLock<Instant> = OnceLock::new();

pub fn interrupted() -> bool {
    FIRST.get().is_some()
}

/// A second request ends the process at once. So does the first if the server of one of `devices` has
/// stopped answering, since the save would wait for it.
pub fn handle(devices: &[Device]) -> Result<()> {
    let devices = devices.to_vec();
    let handler = move || {
        if FIRST.set(Instant::now()).is_ok() {
            let devices = devices.clone();
            std::thread::spawn(move || end_if_unresponsive(&devices));
        } else if FIRST.wait().elapsed() > SAME_REQUEST {
            std::process::exit(1);
        }
    };
    #[cfg(unix)]
    take_usr1_for_term();
    // SAFETY: ignoring a signal runs no code.
    #[cfg(unix)]
    let ignore_hangups = || unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) };
    #[cfg(unix)]
    if ignore_hangups() == libc::SIG_IGN {
        // The run is under `nohup`, which the handler would undo.
        ctrlc::set_handler(handler)?;
        ignore_hangups();
        return Ok(());
    }
    Ok(ctrlc::set_handler(handler)?)
}

/// After a SIGTERM, Open MPI 5 kills its ranks too soon for a save. SIGUSR1 it only passes on.
#[cfg(unix)]
fn take_usr1_for_term() {
    extern "C" fn terminate(_: libc::c_int) {
        // SAFETY: a handler may call `raise`.
        unsafe { libc::raise(libc::SIGTERM) };
    }
    // SAFETY: the handler has the type that `signal` expects.
    unsafe { libc::signal(libc::SIGUSR1, terminate as *const () as libc::sighandler_t) };
}

fn end_if_unresponsive(devices: &[Device]) {
    while !devices.iter().any(Autocast::is_unresponsive) {
        std::thread::sleep(Duration::from_millis(100));
    }
    say(
        "error: interrupted while a server does not answer, so nothing more is saved. --resume continues from the last checkpoint",
    );
    std::process::exit(1);
}
