//! One loop for one process or many. Copy this file to start a program of your own. Several processes need the feature `mpi`.
//!
//! ```sh
//! cargo run --example cluster
//! mpirun -n 3 --oversubscribe target/debug/examples/cluster
//! mpirun -n 3 --oversubscribe target/debug/examples/cluster --shard
//! ```
//!
//! A tiny language model learns sums such as "3 + 5 = 8, 5 + 8 = 3" in sequences of unequal length. Each step takes the mean over
//! all tokens of all ranks, so every launch ends with the same loss. On a GPU it does so with `--f32`, and nearly so in f16.

use burn::lr_scheduler::cosine::CosineAnnealingLrSchedulerConfig;
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::gelu;
use burn_amp::{
    CrossEntropyLossConfig, Distributed, Embedding, EmbeddingConfig, FusedAdamWConfig,
    MixedPrecisionConfig, Precision, ScaledGradients, Schedule, World,
};

const DIGITS: usize = 10;
const WIDTH: usize = 16;
const STEPS: usize = 200;
/// The sequences of a step, over all ranks.
const BATCH: usize = 40;
const MICRO_BATCH: usize = 8;

/// Predicts a digit from the two before it.
#[derive(Module, Debug)]
struct Net {
    embedding: Embedding,
    hidden: Linear,
    head: Linear,
}

impl Net {
    fn new(device: &Device) -> Self {
        Self {
            embedding: EmbeddingConfig::new(DIGITS, WIDTH).init(device),
            hidden: LinearConfig::new(2 * WIDTH, 8 * WIDTH).init(device),
            head: LinearConfig::new(8 * WIDTH, DIGITS).init(device),
        }
    }
}

/// Each digit is the last one of the sum of the two before it.
fn sequence(number: usize) -> Vec<i32> {
    let mut digits = vec![(number % 10) as i32, (number / 10 % 10) as i32];
    for at in 0..1 + number % 7 {
        digits.push((digits[at] + digits[at + 1]) % 10);
    }
    digits
}

/// The mean loss of all tokens that have two before them, and their number.
fn loss_of(net: &Net, sequences: &[Vec<i32>], device: &Device) -> (Tensor<1>, usize) {
    let windows = sequences.iter().flat_map(|digits| digits.windows(3));
    let digits: Vec<i32> = windows.flatten().copied().collect();
    let tokens = digits.len() / 3;
    let windows = Tensor::<2, Int>::from_data(TensorData::new(digits, [tokens, 3]), device);
    let context = net.embedding.forward(windows.clone().narrow(1, 0, 2));
    let logits = net
        .head
        .forward(gelu(net.hidden.forward(context.flatten(1, 2))));
    let targets = windows.narrow(1, 2, 1).flatten(0, 1);
    let cross_entropy = CrossEntropyLossConfig::new().init(device);
    (cross_entropy.forward(logits, targets), tokens)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let has_flag = |flag: &str| std::env::args().any(|argument| argument == flag);
    // Without a launcher, this process is the only rank.
    let world = World::from_launcher()?;
    let device = world.device().autodiff();
    device.seed(0);

    let precision = if has_flag("--f32") {
        Precision::F32
    } else {
        Precision::F16
    };
    let model = MixedPrecisionConfig::new(precision).init(Net::new(&device))?;
    let mut model = match has_flag("--shard") {
        true => Distributed::sharded(model, &world)?,
        false => Distributed::new(model, &world)?,
    };
    let mut optim = FusedAdamWConfig::new().init();
    let mut schedule = Schedule::new(CosineAnnealingLrSchedulerConfig::new(0.005, STEPS).init()?);

    for step in 1..=STEPS {
        let batch: Vec<_> = (step * BATCH..(step + 1) * BATCH).map(sequence).collect();
        let mut grads = ScaledGradients::default();
        // This rank's sequences. It may have none.
        for part in world.share(&batch).chunks(MICRO_BATCH) {
            let (loss, tokens) = loss_of(&model, part, &device);
            grads.accumulate(model.backward(loss, tokens))?;
        }
        model.step(&mut optim, &mut schedule, grads)?;

        if world.rank() == 0 && step % 50 == 0 {
            println!(
                "step {step}: loss {:.4}",
                model.mean_loss().unwrap_or(f32::NAN)
            );
        }
    }

    let net: Net = model.finish()?;
    if world.rank() == 0 {
        let all: Vec<_> = (0..100).map(sequence).collect();
        let (loss, _) = loss_of(&net, &all, &device);
        println!("final loss {:.4}", loss.into_scalar::<f32>());
    }
    Ok(())
}
