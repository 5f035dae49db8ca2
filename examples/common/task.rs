//! What a trainer brings to the loop: data, and how a network predicts classes from it.

use anyhow::Result;
use burn::module::ParamGroup;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::tensor::{DType, Device, Int, Tensor};
use burn_amp::LossScalerConfig;

use super::flags::Corruption;
use super::report::Evaluation;

#[derive(Clone, Copy)]
pub enum Part {
    Train,
    Test,
}

pub struct Batch<'a> {
    pub part: Part,
    pub indices: &'a [usize],
    pub device: &'a Device,
    /// The type of the weights.
    pub dtype: DType,
    /// It is to have NaN in it.
    pub corrupt: bool,
}

pub trait Task<N>: Sync {
    /// Samples that are evaluated at a time.
    const TEST_BATCH: usize = 64;
    /// The network has been trained before, so it is also evaluated as it comes.
    const PRETRAINED: bool = false;

    /// The training data in a few words. A checkpoint resumes only where they are the same.
    fn describe(&self) -> String;
    fn samples(&self, part: Part) -> usize;
    /// For AdamW.
    fn learning_rate(&self) -> f64;
    /// Logits, and the right class for each row.
    fn predict(&self, net: &N, batch: Batch) -> (Tensor<2>, Tensor<1, Int>);

    /// The mean loss in f32.
    fn loss(&self, logits: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1> {
        let cross_entropy = CrossEntropyLossConfig::new().init(&logits.device());
        cross_entropy.forward(logits.cast(DType::F32), targets)
    }

    /// From what the flags have set.
    fn scaler(&self, config: LossScalerConfig) -> LossScalerConfig {
        config
    }

    /// A weight decay in place of the optimizer's default, and the parameters that get it.
    fn weight_decay(&self) -> Option<(ParamGroup, f32)> {
        None
    }

    fn sync_norm(&self) -> bool {
        false
    }

    fn norm_fallbacks(&self, _: &N) -> u64 {
        0
    }

    /// Prints what the trained network can do, before the report.
    fn show(&self, _: &N, _: &Device) -> Result<()> {
        Ok(())
    }

    /// Takes the trained network in f32.
    fn keep(&self, _: N) -> Result<()> {
        Ok(())
    }
}

/// The mean loss of some training samples.
pub fn loss<N>(
    task: &impl Task<N>,
    net: &N,
    (device, dtype): (&Device, DType),
    indices: &[usize],
    corruption: Option<Corruption>,
) -> Tensor<1> {
    let batch = Batch {
        part: Part::Train,
        indices,
        device,
        dtype,
        corrupt: corruption == Some(Corruption::Loss),
    };
    let (logits, targets) = task.predict(net, batch);
    let loss = task.loss(logits, targets);
    match corruption {
        // The logarithm's slope at zero is infinite, and the clamp multiplies that by zero.
        Some(Corruption::Gradient) => loss.clone() + (loss * 0.0).log().clamp_min(0.0),
        Some(Corruption::Spike) => loss * 1000.0,
        _ => loss,
    }
}

/// On the held-out samples.
pub fn evaluate<N, T: Task<N>>(
    task: &T,
    net: &N,
    (device, dtype): (&Device, DType),
) -> Result<Evaluation> {
    let cross_entropy = CrossEntropyLossConfig::new().init(device);
    let (mut loss, mut correct, mut rows) = (0.0, 0, 0);
    let all: Vec<_> = (0..task.samples(Part::Test)).collect();
    for indices in all.chunks(T::TEST_BATCH) {
        let (logits, targets) = task.predict(
            net,
            Batch {
                part: Part::Test,
                indices,
                device,
                dtype,
                corrupt: false,
            },
        );
        let (logits, [count]) = (logits.cast(DType::F32), targets.dims());
        let hits = logits
            .clone()
            .argmax(1)
            .flatten(0, 1)
            .equal(targets.clone());
        correct += hits.int().sum().try_into_scalar::<u32>()?;
        loss += cross_entropy
            .forward(logits, targets)
            .try_into_scalar::<f64>()?
            * count as f64;
        rows += count;
    }
    Ok(Evaluation {
        test_loss: (loss / rows as f64) as f32,
        test_accuracy: correct as f32 / rows as f32,
    })
}
