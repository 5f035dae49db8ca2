//! The progress bar, and a log that does not tear it.

use std::sync::LazyLock;
use std::time::Instant;

use anyhow::Result;
use burn::tensor::Tensor;
use burn_amp::LossScaler;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use log::{Level, LevelFilter, Log, Metadata, Record};

/// Reading the loss waits for the device, so it is done only this often.
const STEPS_PER_READ: usize = 20;
/// Lines of progress where standard error is not a terminal.
const LINES: u64 = 10;

static SCREEN: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

struct Logger;

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        ["burn_amp", "burn_safe_norm"]
            .iter()
            .any(|ours| metadata.target().starts_with(ours))
    }

    fn log(&self, record: &Record) {
        if self.enabled(record.metadata()) {
            let label = if record.level() <= Level::Warn {
                "warning"
            } else {
                "note"
            };
            SCREEN.suspend(|| eprintln!("{label}: {}", record.args()));
        }
    }

    fn flush(&self) {}
}

pub fn start_logging() {
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}

pub struct Progress {
    bar: ProgressBar,
    steps: u64,
    lines: u64,
    unread: Vec<Tensor<1>>,
    loss: Option<f32>,
    samples: usize,
    started: Instant,
    seconds: f64,
}

impl Progress {
    pub fn new(steps: usize) -> Result<Self> {
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}  {msg}  {eta} left")?;
        let bar = ProgressBar::new(steps as u64).with_style(style);
        Ok(Self {
            bar: SCREEN.add(bar.with_finish(ProgressFinish::AndClear)),
            steps: steps as u64,
            lines: 0,
            unread: Vec::new(),
            loss: None,
            samples: 0,
            started: Instant::now(),
            seconds: 0.0,
        })
    }

    pub fn step(&mut self, loss: Tensor<1>, samples: usize, scaler: &LossScaler) -> Result<()> {
        self.unread.push(loss.inner());
        self.samples += samples;
        self.bar.inc(1);
        let done = self.bar.position();
        if self.unread.len() < STEPS_PER_READ && done < self.steps {
            return Ok(());
        }

        let mut losses =
            Tensor::cat(std::mem::take(&mut self.unread), 0).try_into_vec_as::<f32>()?;
        losses.retain(|loss| loss.is_finite());
        let mean = losses.iter().sum::<f32>() / losses.len() as f32;
        self.loss = mean.is_finite().then_some(mean);
        let message = format!("loss {mean:.4}  scale {}", scaler.report()?.scale());
        self.seconds = self.started.elapsed().as_secs_f64();

        let lines = done * LINES / self.steps;
        if self.bar.is_hidden() && std::mem::replace(&mut self.lines, lines) < lines {
            eprintln!("step {done}/{}  {message}", self.steps);
        }
        self.bar.set_message(message);
        if done == self.steps {
            self.bar.finish_and_clear();
        }
        Ok(())
    }

    /// The mean of the finite losses since the read before the last.
    pub fn loss(&self) -> Option<f32> {
        self.loss
    }

    pub fn samples_per_second(&self) -> f64 {
        self.samples as f64 / self.seconds
    }
}
