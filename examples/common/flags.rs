use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::PathBuf;

use burn::module::ParamGroup;
use burn::optim::momentum::MomentumConfig;
use burn_amp::{
    BackendChoice, FusedAdamWConfig, FusedLionConfig, FusedOptimizer, FusedSgdConfig,
    LossScalerConfig, Precision, ScaleRule,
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

    /// The type that the model computes in on a GPU
    #[arg(long, default_value = "f16", value_parser = super::backend::precision())]
    pub precision: Precision,

    /// Keeps the weights in half on the CPU, which computes in f32 otherwise. It shows a run's range, and gives some wrong gradients
    #[arg(long)]
    pub half_on_cpu: bool,

    /// How precision is mixed
    #[arg(long, default_value = "master")]
    pub mode: Mode,

    /// The fused optimizer. Each has a learning rate that suits it
    #[arg(long, default_value = "adamw")]
    pub optimizer: Optimizer,

    /// How the masters and the optimizer's moments are stored
    #[arg(long, default_value = "full")]
    pub optimizer_state: OptimizerState,

    /// How the loss scale grows
    #[arg(long, default_value = "headroom")]
    pub scale_rule: Rule,

    /// Skips a step whose gradients are more than 6 deviations above the usual
    #[arg(long)]
    pub skip_spikes: bool,

    /// Raises the learning rate over this many applied steps
    #[arg(long, value_name = "N")]
    pub warmup: Option<usize>,

    /// Keeps a moving average of the weights with this decay, and evaluates that too
    #[arg(long, value_name = "DECAY", value_parser = fraction)]
    pub ema: Option<f64>,

    /// Records the step once, and replays it as one graph. That gives the same weights, unless the model has dropout
    #[arg(long)]
    pub capture: bool,

    /// Compares the first batch in half and in f32, prints what differs, and trains
    #[arg(long)]
    pub audit: bool,

    /// Trains on this many devices in each process. The default is one, or with --remote all
    #[arg(long, value_name = "N")]
    pub devices: Option<usize>,

    /// Makes the devices logical ones on the first adapter. With --distributed, lets processes share a GPU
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

    /// Trains as one of the processes of mpirun or srun, each with one device or with --devices. Only the first prints and saves
    #[arg(long, conflicts_with = "remote")]
    pub distributed: bool,

    /// Gives each of those processes only its part of the masters and the moments
    #[arg(long, requires = "distributed")]
    pub shard: bool,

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

    /// Draws the loss, the scale, the headroom and the skipped steps. Each step then waits for the device
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,

    /// Writes each step's samples, loss and learning rate as a line of JSON, to a new file or to that of the run that resumes. Each step then waits for the device
    #[arg(long, value_name = "FILE")]
    pub losses: Option<PathBuf>,

    /// Spoils steps A to B - 1, counted from 0
    #[arg(long, value_name = "A..B", value_parser = step_range)]
    pub corrupt_steps: Option<Range<usize>>,

    /// How those steps are spoiled
    #[arg(long, default_value = "loss", requires = "corrupt_steps")]
    pub corrupt: Corruption,

    /// Spoils only the first of those steps, and every Nth after it
    #[arg(
        long,
        value_name = "N",
        default_value = "1",
        requires = "corrupt_steps"
    )]
    pub corrupt_every: NonZeroUsize,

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

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum OptimizerState {
    /// In f32
    Full,
    /// In about a third of the bytes
    Compact,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Rule {
    /// After 2,000 steps without an overflow
    Classic,
    /// As soon as the gradients leave room, back to a scale that has worked
    Headroom,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Corruption {
    /// NaN in the forward pass
    Loss,
    /// NaN in the gradients, under a finite loss
    Gradient,
    /// A loss that is 1,000 times too large
    Spike,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Optimizer {
    Adamw,
    /// With momentum
    Sgd,
    Lion,
}

impl Optimizer {
    /// With a `decay`, only the parameters of its group have any.
    pub fn init(self, state: OptimizerState, decay: Option<(ParamGroup, f32)>) -> FusedOptimizer {
        let groups = decay
            .into_iter()
            .flat_map(|own| [(ParamGroup::all(), 0.0), own]);
        macro_rules! init {
            ($config:expr) => {{
                let config = $config.with_compact_state(state == OptimizerState::Compact);
                groups
                    .fold(config, |it, (group, decay)| {
                        it.with_group_weight_decay(group, decay)
                    })
                    .init()
            }};
        }
        match self {
            Self::Adamw => init!(FusedAdamWConfig::new()),
            Self::Sgd => init!(
                FusedSgdConfig::new()
                    .with_momentum(Some(MomentumConfig::new().with_dampening(0.0)))
            ),
            Self::Lion => init!(FusedLionConfig::new()),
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

    pub fn scaler(&self) -> LossScalerConfig {
        let rule = match self.scale_rule {
            Rule::Classic => ScaleRule::Classic,
            Rule::Headroom => ScaleRule::Headroom,
        };
        LossScalerConfig::new()
            .with_scale_rule(rule)
            .with_spike_threshold(self.skip_spikes.then_some(6.0))
    }

    pub fn corruption(&self, step: usize) -> Option<Corruption> {
        let steps = self
            .corrupt_steps
            .as_ref()
            .filter(|steps| steps.contains(&step))?;
        ((step - steps.start) % self.corrupt_every == 0).then_some(self.corrupt)
    }
}

pub fn fraction(text: &str) -> Result<f64, &'static str> {
    let fraction = text.parse().ok().filter(|it| (0.0..1.0).contains(it));
    fraction.ok_or("expected a number from 0 to below 1, such as 0.999")
}

fn step_range(text: &str) -> Result<Range<usize>, &'static str> {
    let parse = |(start, end): (&str, &str)| Some(start.parse().ok()?..end.parse().ok()?);
    let range = text.split_once("..").and_then(parse);
    range
        .filter(|range: &Range<usize>| range.start <= range.end)
        .ok_or("expected two step numbers in rising order, such as 20..36")
}
