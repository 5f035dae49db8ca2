//! The training loop of the image classifiers.

use anyhow::{Error, Result};
use burn::lr_scheduler::cosine::CosineAnnealingLrSchedulerConfig;
use burn::module::Module;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::tensor::{DType, Device, Tensor};
use burn_amp::{Devices, FusedAdamWConfig, MixedPrecision, MixedPrecisionConfig};

use super::Flags;
use super::batches::Batches;
use super::images::{Data, Images};
use super::progress::Progress;
use super::report::{Evaluation, Report};

pub trait Classifier: Module {
    /// From `[batch, 1, height, width]` to `[batch, classes]`.
    fn logits(&self, images: Tensor<4>) -> Tensor<2>;
    /// How often its norms have fallen back to their running statistics.
    fn norm_fallbacks(&self) -> u64;
}

/// Trains `net`, which is on the first of `devices`, and prints the report.
pub fn train(
    net: impl Classifier,
    learning_rate: f64,
    data: &Data,
    devices: &Devices,
    flags: &Flags,
) -> Result<()> {
    let device = devices.first()?.autodiff();
    let mut model = MixedPrecisionConfig::new(flags.precision).init(net)?;
    let mut optim = FusedAdamWConfig::new().init();
    let cross_entropy = CrossEntropyLossConfig::new().init(&device);

    let steps = flags.total_steps(data.train.len());
    let schedule = CosineAnnealingLrSchedulerConfig::new(learning_rate, steps);
    let mut schedule = schedule.init().map_err(Error::msg)?;
    eprintln!(
        "training on {} images in {}, with backend {} on {}",
        data.train.len(),
        flags.precision,
        devices.backend(),
        Devices::name_of(&device)
    );

    let mut progress = Progress::new(steps)?;
    for (step, batch) in Batches::new(data.train.len(), flags)
        .take(steps)
        .enumerate()
    {
        let (mut images, labels) = data.train.batch(&batch, &device);
        if flags.corrupts(step) {
            images = images * f32::NAN;
        }
        let logits = model.logits(model.cast(images));
        let loss = cross_entropy.forward(logits.cast(DType::F32), labels);
        let grads = model.backward(loss.clone());
        model.step(&mut optim, schedule.step(), grads)?;
        progress.step(loss, batch.len(), model.scaler())?;
    }
    let fallbacks = model.finish()?.norm_fallbacks();

    let device = device.inner();
    let evaluation = evaluate(&model.valid(), &data.test, &device)?;
    let report = Report::new(
        (devices.backend(), &device),
        &model,
        &progress,
        evaluation,
        fallbacks,
    );
    report?.print(flags.json)
}

fn evaluate(
    model: &MixedPrecision<impl Classifier>,
    test: &Images,
    device: &Device,
) -> Result<Evaluation> {
    let cross_entropy = CrossEntropyLossConfig::new().init(device);
    let (mut loss, mut correct) = (0.0, 0);
    for batch in (0..test.len()).collect::<Vec<_>>().chunks(64) {
        let (images, labels) = test.batch(batch, device);
        let logits = model.logits(model.cast(images)).cast(DType::F32);
        let hits = logits.clone().argmax(1).flatten(0, 1).equal(labels.clone());
        correct += hits.int().sum().try_into_scalar::<u32>()?;
        loss += cross_entropy
            .forward(logits, labels)
            .try_into_scalar::<f32>()?
            * batch.len() as f32;
    }
    Ok(Evaluation {
        test_loss: loss / test.len() as f32,
        test_accuracy: correct as f32 / test.len() as f32,
    })
}
