//! The same step in PyTorch, in a process that waits for its turn.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;

/// Each side's idle threads spin for a while, which must not fall into the other's turn.
const SETTLE: Duration = Duration::from_millis(250);

pub struct PyTorch {
    /// Its version and device.
    pub about: String,
    process: Child,
    requests: ChildStdin,
    answers: Lines<BufReader<ChildStdout>>,
}

impl PyTorch {
    /// `case` is for `take_turns` in the script.
    pub fn start(case: &Value, on_gpu: bool) -> Result<Self> {
        let python = std::env::var_os("PYTHON").unwrap_or("python3".into());
        let mut command = Command::new(&python);
        command.args(["-c", include_str!("../pytorch.py"), "turns"]);
        if !on_gpu {
            command.env("CUDA_VISIBLE_DEVICES", "");
        }
        let process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut process = process.with_context(|| format!("cannot run {python:?}; set PYTHON"))?;
        let (requests, answers) =
            (process.stdin.take().zip(process.stdout.take())).context("no pipes")?;
        let mut pytorch = Self {
            about: String::new(),
            process,
            requests,
            answers: BufReader::new(answers).lines(),
        };
        let about = pytorch.ask(case);
        pytorch.about = about.with_context(|| {
            format!("{python:?} cannot run PyTorch. Install it there, or name another interpreter in PYTHON")
        })?;
        Ok(pytorch)
    }

    fn ask(&mut self, request: &impl std::fmt::Display) -> Result<String> {
        writeln!(self.requests, "{request}")?;
        Ok(self.answers.next().context("its process has ended")??)
    }

    /// The time of one of `steps` steps, by its own clock.
    pub fn time(&mut self, steps: u32) -> Result<Duration> {
        std::thread::sleep(SETTLE);
        let seconds = self.ask(&steps).context("PyTorch failed")?.parse()?;
        std::thread::sleep(SETTLE);
        Ok(Duration::try_from_secs_f64(seconds)?)
    }
}

impl Drop for PyTorch {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
