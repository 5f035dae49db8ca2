//! A captured step, against ordinary ones.

/// CUDA forbids other threads to use a GPU during a recording, so there the test runs in a process of its own.
macro_rules! alone_on_cuda {
    () => {
        if backend() == BackendChoice::Cuda
            && super::super::harness::stderr_of(&[], || ()).is_some()
        {
            return;
        }
    };
}

mod access;
mod misuse;
mod random;
mod replays;
mod trainers;

use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::module::{Module, ModuleVisitor, Param};
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
use burn::tensor::activation::{relu, tanh};
use burn::tensor::{DType, Device, Tensor};
use burn_amp::*;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::support::*;

/// Burn's norm, in f32.
#[derive(Module, Debug)]
pub struct Wide {
    norm: BatchNorm,
    keep_f32: KeepF32,
}

#[derive(Module, Debug)]
pub struct Net {
    first: Linear,
    safe: burn_safe_norm::BatchNorm,
    second: Linear,
    burns: Wide,
    head: Linear,
    /// No loss depends on it.
    unused: Linear,
}

impl Net {
    pub fn new(device: &Device) -> Self {
        seeded(Self {
            first: LinearConfig::new(5, 12).init(device),
            safe: burn_safe_norm::BatchNormConfig::new(12).init(device),
            second: LinearConfig::new(12, 7).init(device),
            burns: Wide {
                norm: BatchNormConfig::new(7).init(device),
                keep_f32: KeepF32,
            },
            head: LinearConfig::new(7, 2).init(device),
            unused: LinearConfig::new(3, 3).init(device).no_grad(),
        })
    }

    pub fn loss(&self, (x, y, factor): Sample) -> Tensor<1> {
        let dtype = self.first.weight.dtype();
        let x = self
            .second
            .forward(relu(self.safe.forward(self.first.forward(x.cast(dtype)))));
        let x = tanh(self.burns.norm.forward(x.cast(DType::F32))).cast(dtype);
        (self.head.forward(x).cast(DType::F32) - y).square().mean() * factor
    }
}

/// Inputs, targets, and a factor on the loss.
pub type Sample = (Tensor<2>, Tensor<2>, Tensor<1>);

/// Every 50 steps have one that overflows, and one with a NaN.
pub fn sample(step: usize, rows: usize, device: &Device) -> Sample {
    let mut rng = StdRng::seed_from_u64(step as u64);
    let mut x: Vec<f32> = (0..rows * 5).map(|_| rng.random_range(-1.0..1.0)).collect();
    let y: Vec<f32> = x
        .chunks(5)
        .flat_map(|it| [it[0] * it[1], it[2] - it[4]])
        .collect();
    if step % 50 == 9 {
        x[0] = f32::NAN;
    }
    let factor = if step % 50 == 4 { 1e6 } else { 1.0 };
    let matrix = |values: &[f32]| typed(values, [rows, values.len() / rows], DType::F32, device);
    (matrix(&x), matrix(&y), vector(&[factor], device))
}

pub type Optimizer = Averaged<FusedOptimizer>;

pub fn model(precision: Precision, device: &Device) -> MixedPrecision<Net> {
    let scaler = classic()
        .with_growth_interval(11)
        .with_max_grad_norm(Some(0.5));
    in_half(precision)
        .with_scaler(scaler)
        .init(Net::new(device))
        .unwrap()
}

pub fn averaged(optim: FusedOptimizer) -> Optimizer {
    Averaged::new(optim, Some(0.9)).unwrap()
}

pub fn adamw() -> Optimizer {
    averaged(FusedAdamWConfig::new().init())
}

pub fn warm_up() -> Schedule {
    Schedule::new(LinearLrSchedulerConfig::new(1e-4, 1e-2, 30).init().unwrap())
}

/// Those of its parameters and running states, with one pattern for all NaNs.
pub fn bits(module: &impl Module) -> Vec<u32> {
    struct Bits(Vec<u32>);

    impl ModuleVisitor for Bits {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.extend(held(param.val()).into_iter().map(word));
        }
    }

    let mut bits = Bits(Vec::new());
    module.valid().visit(&mut bits);
    bits.0
}

pub fn word(value: f32) -> u32 {
    if value.is_nan() {
        u32::MAX
    } else {
        value.to_bits()
    }
}

/// All that a run has come to.
#[derive(Debug, PartialEq)]
pub struct State {
    pub counts: [u64; 5],
    pub scale: f32,
    pub working: Vec<u32>,
    pub masters: Vec<u32>,
    pub averages: Vec<u32>,
}

pub fn state(model: &MixedPrecision<Net>, optim: &Optimizer) -> State {
    let (report, masters) = (model.report().unwrap(), model.masters());
    State {
        counts: [
            report.applied_steps(),
            report.overflow_steps(),
            report.bad_loss_steps(),
            model.safe.rejected_updates().unwrap(),
            model.safe.fallbacks(),
        ],
        scale: report.scale(),
        working: bits(&**model),
        averages: bits(&optim.average_of(&masters).unwrap()),
        masters: bits(&masters),
    }
}

/// Returns the loss.
pub fn ordinary_step(
    (model, optim): (&mut MixedPrecision<Net>, &mut Optimizer),
    batch: Sample,
    lr: impl AmpLearningRate,
) -> Result<Tensor<1>, Error> {
    let loss = model.loss(batch);
    let grads = model.backward(loss.clone());
    model.step(optim, lr, grads).map(|()| loss.inner())
}

pub fn loss_of(net: &Replica<Net>, batch: Sample) -> Tensor<1> {
    net.loss(batch)
}

/// How many of `steps` a capture on `device` replays.
pub fn replays_on(device: &Device, steps: usize) -> u64 {
    if *device == cpu() { 0 } else { steps as u64 }
}
