//! What the trainers share: flags, data, the loop, progress and the report.

mod backend;
mod batches;
mod classifier;
mod flags;
mod idx;
mod images;
mod progress;
mod report;

use std::process::ExitCode;

pub use classifier::{Classifier, train};
pub use flags::Flags;

/// Runs a trainer. Wrong flags exit with 2, and any other failure with 1 and one message.
pub fn run<F: clap::Parser>(
    args: impl IntoIterator<Item = std::ffi::OsString>,
    train: impl FnOnce(F) -> anyhow::Result<()>,
) -> ExitCode {
    let flags = F::parse_from(args);
    // Burn reports some failures of the device, such as running out of memory, by panicking.
    std::panic::set_hook(Box::new(|panic| {
        let message = panic.payload_as_str().unwrap_or("no reason given");
        eprintln!("error: the backend failed: {message}");
        std::process::exit(1);
    }));
    progress::start_logging();
    match train(flags) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
