//! What the trainers share: flags, data, the loop, progress and the report.

mod backend;
mod batches;
mod classifier;
mod flags;
mod idx;
mod images;
mod progress;
mod report;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::sync::OnceLock;

pub use classifier::{Classifier, train};
pub use flags::Flags;

/// Runs a trainer. Wrong flags exit with 2, and any other failure with 1 and one message.
pub fn run<F: clap::Parser>(
    args: impl IntoIterator<Item = std::ffi::OsString>,
    train: impl FnOnce(F) -> anyhow::Result<()>,
) -> ExitCode {
    let flags = F::parse_from(args);
    // Burn reports some failures of the device, such as running out of memory, by panicking on a
    // thread of its own. The first message is the cause of the others.
    static FIRST_PANIC: OnceLock<String> = OnceLock::new();
    std::panic::set_hook(Box::new(|panic| {
        FIRST_PANIC.get_or_init(|| panic.payload_as_str().unwrap_or("no reason given").into());
    }));
    progress::start_logging();
    match catch_unwind(AssertUnwindSafe(|| train(flags))) {
        Ok(Ok(())) => return ExitCode::SUCCESS,
        Ok(Err(error)) => eprintln!("error: {error:#}"),
        Err(_) => eprintln!(
            "error: the backend failed: {}",
            FIRST_PANIC.get_or_init(String::new)
        ),
    }
    ExitCode::FAILURE
}
