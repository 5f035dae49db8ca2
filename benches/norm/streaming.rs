//! Would a fallback that learns do better than the frozen one?
//!
//! A perceptron with a BatchNorm after each hidden layer trains from scratch on the digits at batch
//! size 1, so every batch falls back. The other side also moves the running statistics towards each
//! value that it has normalized, as exponentially weighted moments.

#[allow(dead_code, reason = "only the built-in set is used")]
#[path = "../../examples/common/images.rs"]
mod images;

use anyhow::{Error, Result};
use burn::lr_scheduler::cosine::CosineAnnealingLrSchedulerConfig;
use burn::module::Module;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Linear, LinearConfig};
use burn::optim::{AdamWConfig, GradientsParams, SgdConfig};
use burn::tensor::activation::relu;
use burn::tensor::{Device, Tensor};
use burn_safe_norm::{BatchNorm, BatchNormConfig};
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use serde_json::{Map, Value, json};

use super::common::rounded;
use images::Data;

const WIDTH: usize = 64;
const EPOCHS: usize = 3;
const SEEDS: u64 = 3;

#[derive(Module, Debug)]
struct Perceptron {
    hidden: Vec<(Linear, BatchNorm)>,
    head: Linear,
}

impl Perceptron {
    fn forward(&self, images: Tensor<4>, rate: Option<f64>) -> Tensor<2> {
        let mut x = images.flatten(1, 3);
        for (linear, norm) in &self.hidden {
            let raw = linear.forward(x);
            x = relu(norm.forward(raw.clone()));
            if let Some(rate) = rate {
                let (mean, variance) = (
                    norm.running_mean.value_sync(),
                    norm.running_var.value_sync(),
                );
                let gap = raw.detach().flatten(0, 1) - mean.clone();
                norm.running_mean.update(mean + gap.clone() * rate);
                norm.running_var
                    .update((variance + gap.square() * rate) * (1.0 - rate));
            }
        }
        self.head.forward(x)
    }
}

/// The test accuracy of each seed, for each optimizer and each rate of learning the statistics.
pub fn compare(device: &Device) -> Result<Value> {
    let data = Data::digits();
    let mut figures = Map::new();
    for optimizer in ["adamw", "sgd"] {
        for rate in [None, Some(0.1), Some(0.01), Some(0.001)] {
            let runs = (0..SEEDS).map(|seed| accuracy(&data, optimizer, rate, seed, device));
            let name = rate.map_or("frozen".into(), |rate| format!("streaming_{rate}"));
            figures.insert(
                format!("{optimizer}_{name}"),
                json!(runs.collect::<Result<Vec<_>>>()?),
            );
        }
    }
    Ok(figures.into())
}

fn accuracy(
    data: &Data,
    optimizer: &str,
    rate: Option<f64>,
    seed: u64,
    device: &Device,
) -> Result<f64> {
    device.seed(seed);
    let layer = |_| {
        (
            LinearConfig::new(WIDTH, WIDTH).init(device),
            BatchNormConfig::new(WIDTH).init(device),
        )
    };
    let mut net = Perceptron {
        hidden: (0..3).map(layer).collect(),
        head: LinearConfig::new(WIDTH, data.classes()).init(device),
    };
    let (mut optim, lr) = match optimizer {
        "adamw" => (AdamWConfig::new().init(), 1e-3),
        _ => (SgdConfig::new().init(), 2e-2),
    };
    let schedule = CosineAnnealingLrSchedulerConfig::new(lr, EPOCHS * data.train.len());
    let mut schedule = schedule.init().map_err(Error::msg)?;
    let cross_entropy = CrossEntropyLossConfig::new().init(device);

    let (mut order, mut rng): (Vec<_>, _) =
        ((0..data.train.len()).collect(), StdRng::seed_from_u64(seed));
    for _ in 0..EPOCHS {
        order.shuffle(&mut rng);
        for sample in &order {
            let (image, label) = data.train.batch(&[*sample], device);
            let loss = cross_entropy.forward(net.forward(image, rate), label);
            let grads = GradientsParams::from_grads(loss.backward(), &net);
            net = optim.step(schedule.step(), net, grads);
        }
    }

    let all: Vec<_> = (0..data.test.len()).collect();
    let (images, labels) = data.test.batch(&all, &device.clone().inner());
    let hits = net
        .valid()
        .forward(images, None)
        .argmax(1)
        .flatten(0, 1)
        .equal(labels);
    Ok(rounded(hits.float().mean().try_into_scalar()?))
}
