//! Mixed precision under Burn's `Learner`. The comments that begin with "AMP" mark what differs from an f32 program.

#[path = "../common/backend.rs"]
mod backend;
#[allow(dead_code, reason = "this uses only the built-in set")]
#[path = "../common/images.rs"]
mod images;

use std::ffi::OsString;
use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, ensure};
use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::{DType, activation::relu};
use burn::train::metric::AccuracyMetric;
use burn::train::{
    ClassificationOutput, ExecutionStrategy, InferenceStep, MultiDeviceOptim, SupervisedTraining,
    TrainOutput, TrainStep,
};
use burn_amp::{
    BackendChoice, DeviceSet, FiniteLossMetric, FusedAdamWConfig, MixedPrecisionConfig, Precision,
    ScalerMetric, scaled,
};
use clap::Parser;

use images::{Data, Images};

/// Trains a small network on the UCI handwritten digits with Burn's Learner, in f16.
#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "auto", value_parser = backend::parser())]
    backend: BackendChoice,
    /// Logical devices on the first adapter
    #[arg(long, default_value_t = 1)]
    devices: usize,
    /// Batches in each optimizer step
    #[arg(long, default_value = "1")]
    accumulate: NonZeroUsize,
    #[arg(long, default_value_t = 10)]
    epochs: usize,
    /// Continues from the checkpoint of this epoch
    #[arg(long, value_name = "EPOCH")]
    resume: Option<usize>,
    /// Puts NaN into each batch that has a training image with a number below this
    #[arg(long, value_name = "N", default_value_t = 1)]
    corrupt_images: usize,
    /// For logs and checkpoints
    #[arg(long, default_value = "target/learner")]
    folder: PathBuf,
}

#[derive(Module, Debug)]
struct Net {
    hidden: Linear,
    head: Linear,
}

type Batch = (Tensor<4>, Tensor<1, Int>);

impl Net {
    fn classify(&self, (images, labels): Batch) -> ClassificationOutput {
        // AMP: half in, f32 out.
        let x = images.flatten::<2>(1, 3).cast(self.hidden.weight.dtype());
        let logits = self
            .head
            .forward(relu(self.hidden.forward(x)))
            .cast(DType::F32);
        let cross_entropy = CrossEntropyLossConfig::new().init(&logits.device());
        let loss = cross_entropy.forward(logits.clone(), labels.clone());
        ClassificationOutput::new(loss, logits, labels)
    }
}

impl TrainStep for Net {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, batch: Batch) -> TrainOutput<ClassificationOutput> {
        let item = self.classify(batch);
        // AMP: only f16 needs `scaled`.
        TrainOutput::new(self, scaled(item.loss.clone()).backward(), item)
    }
}

impl InferenceStep for Net {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, batch: Batch) -> ClassificationOutput {
        self.classify(batch)
    }
}

/// Images, of which the first so many are corrupt.
#[derive(Clone)]
struct Digits(Arc<Images>, usize);

impl Batcher<usize, Batch> for Digits {
    fn batch(&self, indices: Vec<usize>, device: &Device) -> Batch {
        let (images, labels) = self.0.batch(&indices, device);
        match indices.iter().any(|at| *at < self.1) {
            true => (images * f32::NAN, labels),
            false => (images, labels),
        }
    }
}

fn main() -> ExitCode {
    run(std::env::args_os().collect())
}

pub fn run(args: Vec<OsString>) -> ExitCode {
    let trained = train(Args::parse_from(args));
    trained
        .inspect_err(|error| _ = writeln!(std::io::stderr(), "error: {error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn train(args: Args) -> Result<()> {
    let earlier = std::fs::read_dir(args.folder.join("checkpoint"));
    ensure!(
        args.resume.is_some() || !earlier.is_ok_and(|mut files| files.next().is_some()),
        "{} holds a run already. Pass --resume to continue it, or choose another --folder",
        args.folder.display()
    );
    let devices = DeviceSet::find(args.backend)?.share_first(args.devices)?;
    let devices: Vec<_> = devices.into_iter().map(Device::autodiff).collect();
    let Data { train, test } = Data::digits();
    let [train, test] = [(train, args.corrupt_images), (test, 0)].map(|(images, corrupt)| {
        let indices = InMemDataset::new((0..images.len()).collect());
        let loader = DataLoaderBuilder::new(Digits(Arc::new(images), corrupt));
        loader
            .batch_size(16)
            .shuffle(0)
            .set_device(devices[0].clone())
            .build(indices)
    });
    let net = Net {
        hidden: LinearConfig::new(64, 64).init(&devices[0]),
        head: LinearConfig::new(64, 10).init(&devices[0]),
    };

    let training = SupervisedTraining::new(&args.folder, train, test);
    // AMP: an error, such as a divergence, stops the run.
    let model = MixedPrecisionConfig::new(Precision::F16).init(net)?;
    let model = model.stopping(training.interrupter());

    let mut training = training
        .metrics((FiniteLossMetric::new(), AccuracyMetric::new()))
        .metric_train_numeric(ScalerMetric::loss_scale(&model))
        .metric_train_numeric(ScalerMetric::skipped_steps(&model))
        .metric_train_numeric(ScalerMetric::grad_norm(&model))
        .with_default_checkpointers()
        .grads_accumulation(args.accumulate.get())
        .num_epochs(args.epochs)
        .summary();
    if devices.len() > 1 {
        let strategy = ExecutionStrategy::multi(devices, MultiDeviceOptim::OptimMainDevice);
        training = training.with_training_strategy(strategy.into());
    }
    if let Some(epoch) = args.resume {
        // `Learner` panics without it.
        let saved = args.folder.join(format!("checkpoint/model-{epoch}.bpk"));
        ensure!(
            saved.exists(),
            "there is nothing to resume: {} does not exist",
            saved.display()
        );
        training = training.checkpoint(epoch);
    }

    // AMP: in place of `Learner::new`, which takes only Burn's optimizers.
    let result = training.launch(model.learner(FusedAdamWConfig::new().init(), 3e-3));
    drop(result.renderer);
    let (net, report): (Net, _) = (result.model.finish()?, result.model.report()?);
    writeln!(
        std::io::stdout(),
        "trained {} weights: {} steps applied, {} skipped",
        net.num_params(),
        report.applied_steps(),
        report.skipped_steps()
    )?;
    Ok(())
}
