use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::PathBuf;

use burn::optim::momentum::MomentumConfig;
use burn_amp::{
    BackendChoice, FusedAdamWConfig, FusedLionConfig, FusedOptimizer, FusedSgdConfig, Precision,
};

use super::idx;
use super::images::Data;

/// The flags of every trainer.
#[derive(clap::Args)]
pub struct Flags {
    /// `auto` takes CUDA, then a hardware wgpu adapter, then the CPU. `gpu` never takes the CPU.
    /// `wgpu` accepts a software adapter
    #[arg(long, default_value = "auto", value_parser = super::backend::parser())]
    pub backend: BackendChoice,

    /// The type that the model computes in
    #[arg(long, default_value = "f16", value_parser = super::backend::precision())]
    pub precision: Precision,

    /// How precision is mixed
    #[arg(long, default_value = "master")]
    pub mode: Mode,

    /// The fused optimizer. Each has a learning rate that suits it
    #[arg(long, default_value = "adamw")]
    pub optimizer: Optimizer,

    /// Trains on this many devices. The default is one, or with --remote all
    #[arg(long, value_name = "N")]
    pub devices: Option<usize>,

    /// Makes the devices logical ones on the first adapter
    #[arg(long)]
    pub share_adapter: bool,

    /// Trains on the devices of `serve` processes. The token comes from BURN_AMP_TOKEN
    #[arg(
        long,
        value_name = "URL,...",
        value_delimiter = ',',
        conflicts_with = "share_adapter"
    )]
    pub remote: Vec<String>,

    /// Your own data, instead of the built-in set
    #[arg(long, value_name = "PATH")]
    pub data: Option<PathBuf>,

    /// Samples per device and micro-batch. The last, shorter batch of an epoch is kept
    #[arg(long, value_name = "N", default_value = "64")]
    pub batch_size: NonZeroUsize,

    /// Micro-batches per device in each optimizer step
    #[arg(long, value_name = "N", default_value = "1")]
    pub accumulate: NonZeroUsize,

    /// Passes over the data
    #[arg(long, value_name = "N", default_value = "8")]
    pub epochs: NonZeroUsize,

    /// Optimizer steps in all, applied or skipped. Overrides --epochs
    #[arg(long, value_name = "N")]
    pub steps: Option<NonZeroUsize>,

    /// Seeds the weights and the order of the data
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,

    /// Saves the run in this folder: at intervals, at the end, on Ctrl-C and on divergence
    #[arg(long, value_name = "DIR")]
    pub checkpoint: Option<PathBuf>,

    /// Steps between checkpoints
    #[arg(long, value_name = "N", default_value = "100", requires = "checkpoint")]
    pub save_every: NonZeroUsize,

    /// Continues from the checkpoint, or says that there is none and starts
    #[arg(long, requires = "checkpoint")]
    pub resume: bool,

    /// Draws the loss, the scale and the skipped steps. Each step then waits for the device
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,

    /// Puts NaN into the forward pass of steps A to B - 1, counted from 0
    #[arg(long, value_name = "A..B", value_parser = step_range)]
    pub corrupt_steps: Option<Range<usize>>,

    /// Prints the report as one line of JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// The model is in half, with f32 master weights
    Master,
    /// The model is in f32, and the device picks a precision for each operation
    Autocast,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Optimizer {
    Adamw,
    /// With momentum
    Sgd,
    Lion,
}

impl Optimizer {
    pub fn init(self) -> FusedOptimizer {
        let momentum = MomentumConfig::new().with_dampening(0.0);
        match self {
            Self::Adamw => FusedAdamWConfig::new().init(),
            Self::Sgd => FusedSgdConfig::new().with_momentum(Some(momentum)).init(),
            Self::Lion => FusedLionConfig::new().init(),
        }
    }

    /// From the rate that suits AdamW.
    pub fn learning_rate(self, adamw: f64) -> f64 {
        adamw
            * match self {
                Self::Adamw => 1.0,
                Self::Sgd => 10.0,
                Self::Lion => 0.3,
            }
    }
}

impl Flags {
    pub fn images(&self) -> anyhow::Result<Data> {
        self.data
            .as_deref()
            .map_or_else(|| Ok(Data::digits()), idx::load)
    }

    /// The samples of one optimizer step.
    pub fn step_size(&self, devices: usize) -> usize {
        let per_device = self.batch_size.saturating_mul(self.accumulate);
        per_device.get().saturating_mul(devices)
    }

    pub fn corrupts(&self, step: usize) -> bool {
        self.corrupt_steps.iter().any(|steps| steps.contains(&step))
    }
}

fn step_range(text: &str) -> Result<Range<usize>, &'static str> {
    let parse = |(start, end): (&str, &str)| Some(start.parse().ok()?..end.parse().ok()?);
    let range = text.split_once("..").and_then(parse);
    range
        .filter(|range: &Range<usize>| range.start <= range.end)
        .ok_or("expected two step numbers in rising order, such as 20..36")
}
