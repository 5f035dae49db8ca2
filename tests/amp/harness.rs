//! Ways to try the library from outside: its log, a process of its own, and damaged files.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;

use burn::tensor::Device;
use burn_amp::Server;
use log::{Level, LevelFilter, Log, Metadata, Record};
use rand::RngExt;
use rand::rngs::StdRng;

use super::support::{cpu, gpus};

const CHILD: &str = "BURN_AMP_TEST_CHILD";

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

/// Such advice depends on the build and the GPU, and comes in whichever test is first.
pub fn is_about_speed(line: &str) -> bool {
    ["this build is slower", "tensor cores take f16"]
        .iter()
        .any(|it| line.contains(it))
}

/// What the library logs at `level` while `work` runs.
pub fn logged(level: Level, work: impl FnOnce()) -> Vec<String> {
    lines_at(|at| at == level, work)
}

/// The same at `level` and all that are more severe.
pub fn logged_up_to(level: Level, work: impl FnOnce()) -> Vec<String> {
    lines_at(|at| at <= level, work)
}

fn lines_at(wanted: impl Fn(Level) -> bool, work: impl FnOnce()) -> Vec<String> {
    if log::set_logger(&PerThread).is_ok() {
        println!("capturing the log");
    }
    log::set_max_level(LevelFilter::Trace);
    LINES.take();
    work();
    let lines = LINES
        .take()
        .into_iter()
        .filter(|(at, line)| wanted(*at) && !is_about_speed(line));
    lines.map(|(_, line)| line).collect()
}

/// What `work` returns, or the message of its panic.
pub fn panic_of<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| match panic.downcast::<String>() {
        Ok(text) => *text,
        Err(panic) => panic
            .downcast_ref::<&str>()
            .unwrap_or(&"no message")
            .to_string(),
    })
}

#[track_caller]
pub fn assert_says(text: &impl ToString, parts: &[&str]) {
    let text = text.to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "{text}");
}

/// The warnings that are logged while `work` runs, as one text.
pub fn warned(work: impl FnOnce()) -> String {
    logged(Level::Warn, work).join("\n")
}

/// Runs the calling test's `body` in a new process, for what is global or permanent in one. That
/// includes a device: Burn polls for each until the process ends, which slows every later test.
pub fn alone(env: &[(&str, &str)], body: impl FnOnce()) {
    stderr_of(env, body);
}

/// As [`alone`], with 1 GiB of memory for it and for each program that it starts.
pub fn with_little_memory(body: impl FnOnce()) {
    let mut child = Command::new("sh");
    child.args(["-c", r#"ulimit -d 1048576 && exec "$@""#, "sh"]);
    child.arg(std::env::current_exe().unwrap());
    // Each thread's stack counts, so the number of cores must not.
    child.env("RAYON_NUM_THREADS", "2");
    child.env("BURN_AMP_EXAMPLES", &*super::programs::FOLDER);
    in_child(child, body);
}

/// As [`alone`], and returns what `body` wrote to standard error. `None` in that process itself.
pub fn stderr_of(env: &[(&str, &str)], body: impl FnOnce()) -> Option<String> {
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.envs(env.iter().copied());
    in_child(child, body)
}

fn in_child(mut child: Command, body: impl FnOnce()) -> Option<String> {
    if std::env::var_os(CHILD).is_some() {
        body();
        return None;
    }
    let test = std::thread::current().name().unwrap().to_owned();
    child.args(["--exact", &test]).env(CHILD, "1");
    let output = child.output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && text.contains(" 1 passed"),
        "{text}"
    );
    Some(String::from_utf8_lossy(&output.stderr).into())
}

/// `count` devices on the CPU, and then on the GPU.
pub fn local_device_sets(count: usize) -> [Vec<Device>; 2] {
    [vec![cpu(); count], gpus()[..count].to_vec()]
}

/// Those, and in a second run of the test, [`alone`], devices of one server and each of its own.
pub fn device_sets(count: usize) -> [Vec<Device>; 2] {
    if std::env::var_os(CHILD).is_none() {
        alone(&[], || ());
        return local_device_sets(count);
    }
    let served = |count| {
        let hosted = Server::new(vec![cpu(); count]).host().unwrap();
        hosted.into_iter().map(Device::autodiff)
    };
    [
        served(count).collect(),
        (0..count).flat_map(|_| served(1)).collect(),
    ]
}

/// Hides every GPU, and the software adapters too.
pub const NO_ADAPTER: [(&str, &str); 4] = [
    ("CUDA_VISIBLE_DEVICES", ""),
    ("VK_ICD_FILENAMES", "/nonexistent"),
    ("VK_DRIVER_FILES", "/nonexistent"),
    ("__EGL_VENDOR_LIBRARY_FILENAMES", "/nonexistent"),
];

/// A copy of `good` that is cut short, or has a wrong bit or a run of wrong bytes.
pub fn damaged(good: &[u8], rng: &mut StdRng) -> Vec<u8> {
    let (mut bytes, at) = (good.to_vec(), rng.random_range(0..good.len()));
    match rng.random_range(0..3) {
        0 => bytes.truncate(at),
        1 => bytes[at] ^= 1 << rng.random_range(0..8),
        _ => bytes[at..].iter_mut().take(8).for_each(|it| *it = 0xff),
    }
    bytes
}
