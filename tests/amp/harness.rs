//! Ways to watch the library from outside: its log, and a process of its own.

use std::cell::RefCell;
use std::process::Command;

use log::{Level, LevelFilter, Log, Metadata, Record};

thread_local! {
    static LINES: RefCell<Vec<(Level, String)>> = const { RefCell::new(Vec::new()) };
}

struct PerThread;

impl Log for PerThread {
    fn enabled(&self, metadata: &Metadata) -> bool {
        ["burn_amp", "burn_safe_norm"]
            .iter()
            .any(|ours| metadata.target().starts_with(ours))
    }

    fn log(&self, record: &Record) {
        if self.enabled(record.metadata()) {
            LINES.with_borrow_mut(|lines| lines.push((record.level(), record.args().to_string())));
        }
    }

    fn flush(&self) {}
}

/// What the library logs at `level` while `work` runs.
pub fn logged(level: Level, work: impl FnOnce()) -> Vec<String> {
    if log::set_logger(&PerThread).is_ok() {
        println!("capturing the log");
    }
    log::set_max_level(LevelFilter::Trace);
    LINES.take();
    work();
    let lines = LINES.take().into_iter().filter(|(at, _)| *at == level);
    lines.map(|(_, line)| line).collect()
}

/// Runs the calling test's `body` in a new process, for what is global or permanent in one.
pub fn alone(env: &[(&str, &str)], body: impl FnOnce()) {
    const CHILD: &str = "BURN_AMP_TEST_CHILD";
    if std::env::var_os(CHILD).is_some() {
        return body();
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let mut child = Command::new(std::env::current_exe().unwrap());
    child
        .args(["--exact", &test])
        .env(CHILD, "1")
        .envs(env.iter().copied());
    let output = child.output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && text.contains(" 1 passed"),
        "{text}"
    );
}

/// Hides every GPU, and the software adapters too.
pub const NO_ADAPTER: [(&str, &str); 4] = [
    ("CUDA_VISIBLE_DEVICES", ""),
    ("VK_ICD_FILENAMES", "/nonexistent"),
    ("VK_DRIVER_FILES", "/nonexistent"),
    ("__EGL_VENDOR_LIBRARY_FILENAMES", "/nonexistent"),
];
