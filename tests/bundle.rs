//! Every test, benchmark and trainer in one program, which `scripts/gpu-bundle` packs. Each program
//! would otherwise carry its own copy of Burn. The name that it is called by chooses what it does.

#![cfg(target_os = "linux")]
#![allow(dead_code, reason = "the parts have a `main` of their own")]
#![allow(clippy::duplicate_mod, reason = "the parts share modules")]

#[path = "amp/main.rs"]
mod amp;
#[path = "../examples/classify/main.rs"]
mod classify;
#[path = "../examples/gpt2/main.rs"]
mod gpt2;
#[path = "../examples/language/main.rs"]
mod language;
#[path = "../examples/learner/main.rs"]
mod learner;
#[path = "../examples/llama/main.rs"]
mod llama;
#[path = "../benches/norm/main.rs"]
mod norm;
#[path = "../benches/parallel/main.rs"]
mod parallel;
mod parity;
#[path = "../examples/segment.rs"]
mod segment;
#[path = "../examples/serve/main.rs"]
mod serve;
#[path = "../benches/step/main.rs"]
mod step;
#[path = "../benches/train/main.rs"]
mod train;

use std::ffi::{c_char, c_int};
use std::path::Path;
use std::process::ExitCode;

unsafe extern "C" {
    fn __real_main(count: c_int, arguments: *const *const c_char) -> c_int;
}

/// The test harness owns `main`, so the script has the linker put this in its place. An entry in `.init_array` would not do: it
/// could run before LLVM's own.
#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_main(count: c_int, arguments: *const *const c_char) -> c_int {
    let args: Vec<_> = std::env::args_os().collect();
    let name = args.first().and_then(|path| Path::new(path).file_name());
    let run = match name.and_then(|name| name.to_str()) {
        Some("classify") => classify::run,
        Some("gpt2") => gpt2::run,
        Some("language") => language::run,
        Some("learner") => learner::run,
        Some("llama") => llama::run,
        Some("norm") => norm::run,
        Some("parallel") => parallel::run,
        Some("segment") => segment::run,
        Some("serve") => serve::run,
        Some("step") => step::run,
        Some("train") => train::run,
        // SAFETY: these are the arguments of `main`.
        _ => return unsafe { __real_main(count, arguments) },
    };
    // Rust's own `main` would do this.
    // SAFETY: ignoring a signal runs no code.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    std::process::exit((run(args) != ExitCode::SUCCESS).into());
}
