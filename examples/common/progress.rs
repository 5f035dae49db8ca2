//! The progress bar.

use std::ops::Range;
use std::time::Instant;

use anyhow::Result;
use burn::tensor::Tensor;
use burn_amp::LossScaler;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::program::{SCREEN, say};

/// Reading the loss waits for the device, so it is done only this often.
const STEPS_PER_READ: usize = 20;
/// Lines of progress where standard error is not a terminal.
const LINES: usize = 10;

pub struct Progress {
    bar: ProgressBar,
    /// Those still to come.
    steps: Range<usize>,
    lines: usize,
    /// The losses of the steps since the latest read.
    unread: Vec<Tensor<1>>,
    loss: Option<f32>,
    samples: usize,
    started: Instant,
    seconds: f64,
}

impl Progress {
    pub fn new(steps: Range<usize>) -> Result<Self> {
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}  {msg}  {eta} left")?;
        let bar = ProgressBar::new(steps.end as u64).with_style(style);
        let bar = bar.with_position(steps.start as u64);
        Ok(Self {
            bar: SCREEN.add(bar.with_finish(ProgressFinish::AndClear)),
            steps,
            lines: 0,
            unread: Vec::new(),
            loss: None,
            samples: 0,
            started: Instant::now(),
            seconds: 0.0,
        })
    }

    pub fn step(&mut self, loss: Tensor<1>, samples: usize, scaler: &LossScaler) -> Result<()> {
        self.unread.push(loss);
        self.samples += samples;
        self.steps.start += 1;
        self.bar.inc(1);
        if self.unread.len() < STEPS_PER_READ && !self.steps.is_empty() {
            return Ok(());
        }

        let unread = Tensor::cat(std::mem::take(&mut self.unread), 0);
        let mut losses = unread.try_into_vec_as::<f32>()?;
        losses.retain(|loss| loss.is_finite());
        let mean = losses.iter().sum::<f32>() / losses.len() as f32;
        self.loss = mean.is_finite().then_some(mean);
        let message = format!("loss {mean:.4}  scale {}", scaler.report()?.scale());
        self.seconds = self.started.elapsed().as_secs_f64();

        let (done, all) = (self.steps.start, self.steps.end);
        let lines = done * LINES / all;
        if self.bar.is_hidden() && std::mem::replace(&mut self.lines, lines) < lines {
            say(format_args!("step {done}/{all}  {message}"));
        }
        self.bar.set_message(message);
        if self.steps.is_empty() {
            self.bar.finish_and_clear();
        }
        Ok(())
    }

    /// The mean of the finite losses since the read before the last.
    pub fn loss(&self) -> Option<f32> {
        self.loss
    }

    pub fn samples_per_second(&self) -> f64 {
        match self.samples {
            0 => 0.0,
            samples => samples as f64 / self.seconds,
        }
    }
}
