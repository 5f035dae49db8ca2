use std::io::Write;

use anyhow::Result;
use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::Tensor;
use burn_amp::{MixedPrecision, Precision};
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::Hardware;
use super::flags::Mode;
use super::progress::Progress;

/// How the model does on held-out data.
#[derive(Serialize)]
pub struct Evaluation {
    pub test_loss: f32,
    /// From 0 to 1.
    pub test_accuracy: f32,
}

/// What the trainer knows beside the scaler's report.
#[derive(Serialize)]
pub struct Results {
    #[serde(flatten)]
    pub evaluation: Evaluation,
    /// Of a pretrained network, before this process trained it.
    pub initial_test_loss: Option<f32>,
    /// With the norms as they are in training.
    pub train_mode_test_loss: Option<f32>,
    /// With the averaged weights.
    pub ema_test_loss: Option<f32>,
    /// Of the last applied step.
    pub learning_rate: Option<f64>,
    /// Those of this process's steps that were a graph.
    pub replayed_steps: u64,
    pub norm_fallbacks: u64,
    pub audit_findings: Option<usize>,
    /// The masters and the moments in this process.
    pub state_bytes: usize,
    /// The most that the first device's pool had in use during one step.
    pub peak_bytes: Option<u64>,
}

/// The closing summary of a run.
#[derive(Serialize)]
pub struct Report {
    backend: String,
    adapter: String,
    devices: usize,
    precision: Precision,
    /// It is f32 where half tensors would also be summed in half, as on the CPU.
    computes_in: Precision,
    mode: Mode,
    steps: u64,
    applied_steps: u64,
    skipped_steps: u64,
    /// Those of the skipped steps whose loss was not finite.
    bad_loss_steps: u64,
    /// Those whose gradients spiked. The others overflowed.
    spike_steps: u64,
    loss_scale: f32,
    final_loss: Option<f32>,
    #[serde(flatten)]
    results: Results,
    samples_per_second: f64,
    weights_digest: String,
}

impl Report {
    pub fn new<M: Module>(
        (hardware, mode): (&Hardware, Mode),
        model: &MixedPrecision<M>,
        progress: &Progress,
        results: Results,
    ) -> Result<Self> {
        let steps = model.report()?;
        let mut digest = WeightsDigest(Sha256::new());
        model.valid().visit(&mut digest);
        Ok(Self {
            backend: hardware.backend.clone(),
            adapter: hardware.adapter(),
            devices: hardware.count(),
            precision: model.precision(),
            computes_in: model.computes_in(),
            mode,
            steps: steps.applied_steps() + steps.skipped_steps(),
            applied_steps: steps.applied_steps(),
            skipped_steps: steps.skipped_steps(),
            bad_loss_steps: steps.bad_loss_steps(),
            spike_steps: steps.spike_steps(),
            loss_scale: steps.scale(),
            final_loss: progress.loss(),
            results,
            samples_per_second: progress.samples_per_second(),
            weights_digest: format!("{:x}", digest.0.finalize()),
        })
    }

    pub fn print(&self, json: bool) -> Result<()> {
        let mut out = std::io::stdout().lock();
        if json {
            return Ok(writeln!(out, "{}", serde_json::to_string(self)?)?);
        }
        let overflows = self.skipped_steps - self.bad_loss_steps - self.spike_steps;
        writeln!(
            out,
            "steps          {} applied, {overflows} skipped for overflow, {} for a bad loss, {} for a spike",
            self.applied_steps, self.bad_loss_steps, self.spike_steps
        )?;
        if self.results.replayed_steps > 0 {
            writeln!(out, "replayed       {}", self.results.replayed_steps)?;
        }
        writeln!(out, "computes in    {}", self.computes_in)?;
        writeln!(out, "loss scale     {}", self.loss_scale)?;
        writeln!(out, "norm fallbacks {}", self.results.norm_fallbacks)?;
        writeln!(
            out,
            "training loss  {:.4}",
            self.final_loss.unwrap_or(f32::NAN)
        )?;
        writeln!(
            out,
            "test loss      {:.4}",
            self.results.evaluation.test_loss
        )?;
        if let Some(loss) = self.results.initial_test_loss {
            writeln!(out, "  before training {loss:.4}")?;
        }
        if let Some(loss) = self.results.train_mode_test_loss {
            writeln!(out, "  in training mode {loss:.4}")?;
        }
        if let Some(loss) = self.results.ema_test_loss {
            writeln!(out, "  of the average {loss:.4}")?;
        }
        writeln!(
            out,
            "test accuracy  {:.2}%",
            100.0 * self.results.evaluation.test_accuracy
        )?;
        if let Some(bytes) = self.results.peak_bytes {
            writeln!(
                out,
                "peak memory    {:.1} MiB",
                bytes as f64 / f64::from(1 << 20)
            )?;
        }
        writeln!(
            out,
            "speed          {:.0} samples/s",
            self.samples_per_second
        )?;
        Ok(())
    }
}

struct WeightsDigest(Sha256);

impl ModuleVisitor for WeightsDigest {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.0.update(param.val().into_data().as_bytes());
    }
}
