//! Several processes, under Open MPI's `mpirun`.

mod capture;
mod defaults;
mod faults;
mod layers;
mod machines;
mod norms;
mod steps;
mod trainers;

use std::process::{Command, Stdio};
use std::sync::LazyLock;

use burn_amp::{BackendChoice, World};

use super::programs::{FOLDER, Run};
use super::support::backend;

/// Names the backend in the processes of [`on_ranks`].
const RANK_OF: &str = "BURN_AMP_TEST_RANK_OF";

/// Builds a C file of this folder into a library to preload.
fn preloadable(name: &str) -> String {
    let library = format!(
        "{}/{name}-{}.so",
        env!("CARGO_TARGET_TMPDIR"),
        std::process::id()
    );
    let source = format!("tests/amp/distributed/{name}.c");
    let built = Run::of(Command::new("mpicc").args([
        "-shared",
        "-fPIC",
        "-Wl,--as-needed",
        &source,
        "-o",
        &library,
    ]));
    assert_eq!(built.code, Some(0), "{}", built.err);
    library
}

/// The processes share memory, and open no port beyond loopback.
fn mpirun() -> Command {
    static LOOPBACK: LazyLock<String> = LazyLock::new(|| preloadable("loopback"));
    let mut command = Command::new("mpirun");
    command
        .env("LD_PRELOAD", &*LOOPBACK)
        .args("--mca oob_tcp_if_include lo".split(' '));
    command
        .args("--allow-run-as-root --oversubscribe --bind-to none".split(' '))
        .env("OMPI_MCA_btl", "self,vader");
    command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

/// `classify --distributed` with each of these flags, on one rank each.
fn classify_on(ranks: &[&str]) -> Command {
    let mut command = mpirun();
    for (rank, flags) in ranks.iter().enumerate() {
        command
            .args((rank > 0).then_some(":"))
            .args(["-n", "1"])
            .arg(FOLDER.join("classify"));
        command
            .args(["--distributed", "--json"])
            .args(flags.split_whitespace());
    }
    command
}

/// Runs the calling test's `body` on so many ranks, once for each of `backends`.
fn on_ranks_of(backends: &[BackendChoice], count: usize, body: impl FnOnce(World)) {
    launched(mpirun, backends, count, body);
}

/// The same under another `launcher`.
fn launched(
    launcher: impl Fn() -> Command,
    backends: &[BackendChoice],
    count: usize,
    body: impl FnOnce(World),
) {
    if let Ok(name) = std::env::var(RANK_OF) {
        let backend = backends.iter().find(|it| it.to_string() == name).unwrap();
        // The simulated driver has a GPU for each, and a real machine may not.
        return body(
            World::options()
                .with_backend(*backend)
                .with_shared_gpus(true)
                .init()
                .unwrap(),
        );
    }
    for backend in backends {
        let (mut command, scratch) = (launcher(), tempfile::tempdir().unwrap());
        command
            .args(["-n", &count.to_string()])
            .arg(std::env::current_exe().unwrap());
        command.args([
            "--exact",
            "--nocapture",
            std::thread::current().name().unwrap(),
        ]);
        let run = Run::of(
            command
                .env(RANK_OF, backend.to_string())
                .env("TMPDIR", scratch.path()),
        );
        assert!(
            run.code == Some(0) && run.out.matches(" 1 passed").count() == count,
            "on {backend}: {}{}",
            run.out,
            run.err
        );
        print!("{}", run.out);
    }
}

/// On the CPU, and on the GPU.
fn on_ranks(count: usize, body: impl FnOnce(World)) {
    on_ranks_of(&[BackendChoice::Cpu, backend()], count, body);
}

/// Fails unless all ranks have the same bits.
#[track_caller]
fn assert_alike(world: &World, values: &[f32]) {
    let all = world
        .all_gather(values.iter().map(|it| it.to_bits()).collect::<Vec<_>>())
        .unwrap();
    assert!(all.iter().all(|it| *it == all[0]), "{all:?}");
}
