use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::PathBuf;

use burn_amp::{Backend, Precision};
use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::idx;
use super::images::Data;

/// The flags of every trainer.
#[derive(clap::Args)]
pub struct Flags {
    /// `auto` takes CUDA, then a hardware wgpu adapter, then the CPU. `gpu` never takes the CPU.
    /// `wgpu` accepts a software adapter
    #[arg(long, default_value = "auto", value_parser = super::backend::parser())]
    pub backend: Backend,

    /// The type that the model computes in
    #[arg(long, default_value = "f16", value_parser = precision())]
    pub precision: Precision,

    /// Your own data, instead of the built-in set
    #[arg(long, value_name = "PATH")]
    pub data: Option<PathBuf>,

    /// Samples per step. The last, shorter batch of an epoch is kept
    #[arg(long, value_name = "N", default_value = "64")]
    pub batch_size: NonZeroUsize,

    /// Passes over the data
    #[arg(long, value_name = "N", default_value = "8")]
    pub epochs: NonZeroUsize,

    /// Optimizer steps in all, applied or skipped. Overrides --epochs
    #[arg(long, value_name = "N")]
    pub steps: Option<NonZeroUsize>,

    /// Seeds the weights and the order of the data
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,

    /// Puts NaN into the forward pass of steps A to B - 1, counted from 0
    #[arg(long, value_name = "A..B", value_parser = step_range)]
    pub corrupt_steps: Option<Range<usize>>,

    /// Prints the report as one line of JSON
    #[arg(long)]
    pub json: bool,
}

impl Flags {
    pub fn images(&self) -> anyhow::Result<Data> {
        self.data
            .as_deref()
            .map_or_else(|| Ok(Data::digits()), idx::load)
    }

    pub fn total_steps(&self, samples: usize) -> usize {
        let per_epoch = samples.div_ceil(self.batch_size.get());
        let by_epochs = per_epoch.saturating_mul(self.epochs.get());
        self.steps.map_or(by_epochs, NonZeroUsize::get)
    }

    pub fn corrupts(&self, step: usize) -> bool {
        self.corrupt_steps.iter().any(|steps| steps.contains(&step))
    }
}

fn precision() -> impl TypedValueParser<Value = Precision> {
    PossibleValuesParser::new(["f16", "bf16", "f32"]).map(|name| match name.as_str() {
        "bf16" => Precision::Bf16,
        "f32" => Precision::F32,
        _ => Precision::F16,
    })
}

fn step_range(text: &str) -> Result<Range<usize>, &'static str> {
    let parse = |(start, end): (&str, &str)| Some(start.parse().ok()?..end.parse().ok()?);
    let range = text.split_once("..").and_then(parse);
    range
        .filter(|range: &Range<usize>| range.start <= range.end)
        .ok_or("expected two step numbers in rising order, such as 20..36")
}
