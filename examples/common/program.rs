//! A program's exit code, its one message, and its log.

use std::fmt::Display;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::sync::{LazyLock, OnceLock};

use anyhow::{Result, anyhow};
use burn_amp::World;
use indicatif::{MultiProgress, ProgressDrawTarget};
use log::{Level, LevelFilter, Log, Metadata, Record};

/// Burn reports some failures of the device, such as running out of memory, by panicking on a thread
/// of its own. The first message is the cause of the others.
static FIRST_PANIC: OnceLock<String> = OnceLock::new();

static RANK: OnceLock<usize> = OnceLock::new();

/// From here on, any rank but the first says nothing but its error.
#[allow(dead_code, reason = "a server has no rank")]
pub fn become_rank(world: &World) {
    if *RANK.get_or_init(|| world.rank()) > 0 {
        SCREEN.set_draw_target(ProgressDrawTarget::hidden());
    }
}

fn other_rank() -> Option<usize> {
    RANK.get().copied().filter(|it| *it > 0)
}

/// A line on standard error. Unlike `eprintln!`, this does not end the run once nobody reads there.
pub fn say(line: impl Display) {
    if other_rank().is_none() {
        write_whole(line);
    }
}

/// In one piece, so that a launcher does not mix the lines of several processes.
fn write_whole(line: impl Display) {
    _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// Wrong flags exit with 2, and any other failure with 1 and one message.
pub fn run<F: clap::Parser>(
    args: impl IntoIterator<Item = std::ffi::OsString>,
    work: impl FnOnce(F) -> Result<()>,
) -> ExitCode {
    let flags = F::parse_from(args);
    std::panic::set_hook(Box::new(|panic| {
        FIRST_PANIC.get_or_init(|| panic.payload_as_str().unwrap_or("no reason given").into());
    }));
    start_logging();
    match without_panic(|| work(flags)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let place = other_rank().map_or(String::new(), |rank| format!(" on rank {rank}"));
            write_whole(format_args!("error{place}: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

pub fn without_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let result = catch_unwind(AssertUnwindSafe(work));
    result.unwrap_or_else(|_| {
        Err(anyhow!(
            "the backend failed: {}",
            FIRST_PANIC.get_or_init(String::new)
        ))
    })
}

/// Progress bars are drawn here, so that the log does not tear them.
pub static SCREEN: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

struct Logger;

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        let from = |name| metadata.target().starts_with(name);
        // A server says there why it ended a client's connection.
        from("burn_amp")
            || from("burn_safe_norm")
            || from("burn_remote::server") && metadata.level() == Level::Error
    }

    fn log(&self, record: &Record) {
        if self.enabled(record.metadata()) {
            let label = if record.level() <= Level::Warn {
                "warning"
            } else {
                "note"
            };
            SCREEN.suspend(|| say(format_args!("{label}: {}", record.args())));
        }
    }

    fn flush(&self) {}
}

fn start_logging() {
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}
