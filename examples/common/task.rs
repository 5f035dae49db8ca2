//! What a trainer brings to the loop: data, and how a network predicts classes from it.

use anyhow::Result;
use burn::module::{Module, ModuleMapper, Param, ParamGroup, ParamId};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::tensor::{DType, Device, Int, Tensor};
use burn_amp::LossScalerConfig;

use super::flags::Corruption;
use super::optimizer::Decay;
use super::report::Evaluation;
use super::resume::Digest;

#[derive(Clone, Copy)]
pub enum Part {
    Train,
    Test,
}

pub struct Batch<'a> {
    pub part: Part,
    pub indices: &'a [usize],
    pub device: &'a Device,
}

/// How a network takes its input.
#[derive(Clone, Copy)]
pub struct Manner {
    /// The type of the weights.
    pub dtype: DType,
    /// The pass is to have NaN in it.
    pub corrupt: bool,
}

impl Manner {
    pub fn spoil<const D: usize>(self, values: Tensor<D>) -> Tensor<D> {
        match self.corrupt {
            true => values * f32::NAN,
            false => values,
        }
    }
}

/// An input, and the right class for each row of its logits.
pub type Loaded<I> = (I, Tensor<1, Int>);

pub trait Task<N>: Sync {
    type Input: burn_amp::Batch;

    /// Samples that are evaluated at a time.
    const TEST_BATCH: usize = 64;
    /// The network has been trained before, so it is also evaluated as it comes.
    const PRETRAINED: bool = false;

    const DECAY: Decay = Decay::Cosine;
    /// Targets that count in neither the test loss nor the accuracy.
    const UNSCORED: &[usize] = &[];
    /// The test loss is also taken with the norms as they are in training.
    const TESTS_TRAIN_MODE: bool = false;

    /// The training data in a few words.
    fn describe(&self) -> String;
    /// Of the data and of any pretrained model. A checkpoint resumes only where they are the same.
    fn digests(&self) -> Vec<Digest>;
    fn samples(&self, part: Part) -> usize;
    /// For AdamW.
    fn learning_rate(&self) -> f64;
    /// All that comes from the host, which a captured step must be given.
    fn load(&self, batch: Batch) -> Loaded<Self::Input>;
    fn logits(&self, net: &N, input: Self::Input, manner: Manner) -> Tensor<2>;

    /// The mean loss in f32.
    fn loss(&self, net: &N, (input, targets): Loaded<Self::Input>, manner: Manner) -> Tensor<1> {
        self.loss_of_logits(self.logits(net, input, manner), targets)
    }

    fn loss_of_logits(&self, logits: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1> {
        let cross_entropy = CrossEntropyLossConfig::new().init(&logits.device());
        cross_entropy.forward(logits.cast(DType::F32), targets)
    }

    /// Off if a run that resumes loads them again from where they came.
    fn saves_frozen_weights(&self) -> bool {
        true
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
    let part = Part::Train;
    loss_of_loaded(
        task,
        net,
        task.load(Batch {
            part,
            indices,
            device,
        }),
        dtype,
        corruption,
    )
}

pub fn loss_of_loaded<N, T: Task<N>>(
    task: &T,
    net: &N,
    loaded: Loaded<T::Input>,
    dtype: DType,
    corruption: Option<Corruption>,
) -> Tensor<1> {
    let corrupt = corruption == Some(Corruption::Loss);
    let loss = task.loss(net, loaded, Manner { dtype, corrupt });
    match corruption {
        // The logarithm's slope at zero is infinite, and the clamp multiplies that by zero.
        Some(Corruption::Gradient) => loss.clone() + (loss * 0.0).log().clamp_min(0.0),
        Some(Corruption::Spike) => loss * 1000.0,
        _ => loss,
    }
}

/// On the held-out samples.
pub fn evaluate<N, T: Task<N>>(task: &T, net: &N, place: (&Device, DType)) -> Result<Evaluation> {
    in_batches_of(T::TEST_BATCH, task, net, place)
}

/// The same in training mode, where the norms see `size` samples at a time. `net` stays as it is.
pub fn evaluate_in_train_mode<N: Module>(
    task: &impl Task<N>,
    net: &N,
    (device, dtype): (&Device, DType),
    size: usize,
) -> Result<Evaluation> {
    /// Under other ids, no norm waits for the other ranks.
    struct Detach;

    impl ModuleMapper for Detach {
        fn map_float<const D: usize>(&mut self, mut param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.id = ParamId::new();
            param.set_require_grad(false)
        }
    }

    let copy = net.valid().train().map(&mut Detach);
    in_batches_of(size, task, &copy, (&device.clone().autodiff(), dtype))
}

fn in_batches_of<N, T: Task<N>>(
    size: usize,
    task: &T,
    net: &N,
    (device, dtype): (&Device, DType),
) -> Result<Evaluation> {
    let config = burn_amp::CrossEntropyLossConfig::new().with_pad_tokens(Some(T::UNSCORED.into()));
    let cross_entropy = config.init(device);
    let (mut loss, mut correct, mut rows) = (0.0, 0, 0);
    let all: Vec<_> = (0..task.samples(Part::Test)).collect();
    for indices in all.chunks(size) {
        let (part, corrupt) = (Part::Test, false);
        let (input, targets) = task.load(Batch {
            part,
            indices,
            device,
        });
        let logits = task.logits(net, input, Manner { dtype, corrupt });
        let guesses = logits.clone().argmax(1).try_into_vec_as::<i32>()?;
        let pairs = targets
            .clone()
            .try_into_vec_as::<i32>()?
            .into_iter()
            .zip(guesses);
        let scored: Vec<_> = pairs
            .filter(|(target, _)| !T::UNSCORED.contains(&(*target as usize)))
            .collect();
        correct += scored
            .iter()
            .filter(|(target, guess)| target == guess)
            .count();
        let mean = cross_entropy.forward(logits.cast(DType::F32), targets);
        loss += mean.try_into_scalar::<f64>()? * scored.len() as f64;
        rows += scored.len();
    }
    Ok(Evaluation {
        test_loss: (loss / rows as f64) as f32,
        test_accuracy: correct as f32 / rows as f32,
    })
}
