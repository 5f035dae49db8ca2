//! Running the examples as a user does.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};
use std::sync::LazyLock;

use serde_json::Value;

/// `BURN_AMP_EXAMPLES` names their folder where there is no Cargo to build them.
pub static FOLDER: LazyLock<PathBuf> =
    LazyLock::new(|| std::env::var_os("BURN_AMP_EXAMPLES").map_or_else(build, PathBuf::from));

fn build() -> PathBuf {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args("build --examples --message-format json".split(' '));
    // Cargo sets these for a test. `ring` would see them change, and all of Burn would be rebuilt.
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    let features = [
        ("cuda", cfg!(feature = "cuda")),
        ("nvrtc", cfg!(feature = "nvrtc")),
        ("metal", cfg!(feature = "metal")),
        ("vulkan", cfg!(feature = "vulkan")),
        ("autotune", cfg!(feature = "autotune")),
    ];
    for (name, _) in features.iter().filter(|(_, on)| *on) {
        cargo.args(["--features", name]);
    }
    let built = Run::of(&mut cargo);
    assert_eq!(built.code, Some(0), "{}", built.err);
    let messages = serde_json::Deserializer::from_str(&built.out).into_iter::<Value>();
    let mut paths = messages.filter_map(|it| Some(PathBuf::from(it.ok()?["executable"].as_str()?)));
    paths.next().unwrap().parent().unwrap().to_owned()
}

pub fn program(name: &str, args: &str) -> Command {
    let mut command = Command::new(FOLDER.join(name));
    command
        .args(args.split_whitespace())
        .env_remove("BURN_AMP_TOKEN");
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[cfg(unix)]
pub fn signal(child: u32, signal: libc::c_int) {
    // SAFETY: it takes no pointers.
    assert_eq!(unsafe { libc::kill(child.try_into().unwrap(), signal) }, 0);
}

pub struct Run {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl From<Output> for Run {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            code: output.status.code(),
            out: text(output.stdout),
            err: text(output.stderr),
        }
    }
}

impl Run {
    pub fn of(command: &mut Command) -> Self {
        command.output().unwrap().into()
    }

    #[track_caller]
    pub fn report(&self) -> Value {
        assert_eq!(self.code, Some(0), "{}", self.err);
        serde_json::from_str(self.out.lines().last().unwrap()).unwrap()
    }

    /// It trained, or it failed with a message that has `name`.
    #[track_caller]
    pub fn assert_survives(&self, name: &str) {
        match self.code {
            Some(0) => assert!(self.report()["test_loss"].is_f64(), "{}", self.out),
            _ => self.assert_fails(1, &[name]),
        }
    }

    #[track_caller]
    pub fn assert_fails(&self, code: i32, parts: &[&str]) {
        assert_eq!(
            (self.code, self.out.as_str()),
            (Some(code), ""),
            "{}",
            self.err
        );
        assert!(
            parts.iter().all(|part| self.err.contains(part)),
            "{}",
            self.err
        );
        assert!(!self.err.contains("the backend failed"), "{}", self.err);
    }
}

/// A `serve` process on loopback, which ends when this is dropped.
pub struct Served {
    process: Child,
    pub url: String,
}

impl Served {
    pub fn start(flags: &str, token: &str) -> Self {
        let mut command = program(
            "serve",
            &format!("--backend cpu --listen 127.0.0.1:0 {flags}"),
        );
        let mut process = command.env("BURN_AMP_TOKEN", token).spawn().unwrap();
        let line = BufReader::new(process.stdout.take().unwrap())
            .lines()
            .next();
        let url = line.unwrap().unwrap();
        Self { process, url }
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}
