//! Trains a small segmenter one image at a time. The loop is in `common/trainer.rs`.
//!
//! The network has three resolutions, as HRNet has, and an object-context block, as OCRNet has, whose one proxy is 1×1. At batch size
//! 1 that gives BatchNorm both kinds of singleton: the proxy has one value per channel, and the context that it spreads over the image
//! is the same at every pixel.

#[path = "common/mod.rs"]
mod common;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use burn::module::{Module, ParamGroup};
use burn::nn::PaddingConfig2d;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::tensor::activation::{relu, softmax};
use burn::tensor::module::interpolate;
use burn::tensor::ops::{InterpolateMode, InterpolateOptions};
use burn::tensor::{Device, Int, Tensor, TensorData};
use burn_amp::CrossEntropyLoss;
use burn_safe_norm::{BatchNorm, BatchNormConfig};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use common::{Batch, Data, Decay, Digest, Flags, Hardware, Loaded, Manner, Part, Task};

const LEARNING_RATE: f64 = 5e-3;
const WIDTH: usize = 16;
/// A canvas has this many objects along each side.
const GRID: usize = 3;
/// The label of the background. That of an object is one more than its class.
const BACKGROUND: usize = 0;
/// The label of an object's faint edge, which no loss counts.
const IGNORED: usize = 1000;
/// A pixel with less ink than this is a faint edge.
const SOLID: u8 = 64;

/// Trains a small segmenter in mixed precision at batch size 1. Its images are the UCI handwritten digits, or those of a folder of
/// MNIST-format files (--data), pasted onto a larger canvas.
#[derive(clap::Parser)]
#[command(name = "segment")]
#[command(mut_arg("batch_size", |it| it.default_value("1")))]
#[command(mut_arg("epochs", |it| it.default_value("1")))]
struct Args {
    #[command(flatten)]
    flags: Flags,

    /// Normalizes with the statistics of all devices' batches together
    #[arg(long)]
    sync_norm: bool,
}

fn main() -> ExitCode {
    run(std::env::args_os().collect())
}

pub fn run(args: Vec<OsString>) -> ExitCode {
    common::run(args, train)
}

fn train(Args { flags, sync_norm }: Args) -> Result<()> {
    let data = flags.images()?;
    let has_ink = |part| data.part(part).pixels.iter().any(|ink| *ink >= SOLID);
    ensure!(
        has_ink(Part::Train) && has_ink(Part::Test),
        "the images have no objects: no pixel is at least {SOLID}"
    );
    let hardware = Hardware::open(&flags)?;
    let net = Net::new(data.train.size, data.classes() + 1, &hardware.first());
    common::train(net, &Segment { data, sync_norm }, &hardware, &flags)
}

/// A convolution, a norm and a ReLU.
#[derive(Module, Debug)]
struct Unit {
    conv: Conv2d,
    norm: BatchNorm,
}

impl Unit {
    fn new(channels: [usize; 2], size: usize, stride: usize, device: &Device) -> Self {
        let pad = size / 2;
        let conv = Conv2dConfig::new(channels, [size, size])
            .with_stride([stride, stride])
            .with_padding(PaddingConfig2d::Explicit(pad, pad, pad, pad));
        Self {
            conv: conv.with_bias(false).init(device),
            norm: BatchNormConfig::new(channels[1]).init(device),
        }
    }

    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        relu(self.norm.forward(self.conv.forward(x)))
    }
}

fn upsample(x: Tensor<4>, size: [usize; 2]) -> Tensor<4> {
    let bilinear = InterpolateOptions::new(InterpolateMode::Bilinear).with_align_corners(false);
    interpolate(x, bilinear.with_output_size(size))
}

/// Pools the pixels into one proxy, by how much each is part of an object, and gives every pixel the result.
#[derive(Module, Debug)]
struct ObjectContext {
    region: Conv2d,
    proxy: Unit,
    spread: Unit,
    fuse: Unit,
}

impl ObjectContext {
    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        let [batch, channels, height, width] = x.dims();
        let shares = softmax(self.region.forward(x.clone()).flatten::<3>(2, 3), 2);
        let pooled = (x.clone().flatten::<3>(2, 3) * shares).sum_dim(2);
        let proxy = self.proxy.forward(pooled.reshape([batch, channels, 1, 1]));
        let context = self.spread.forward(upsample(proxy, [height, width]));
        self.fuse.forward(Tensor::cat(vec![x, context], 1))
    }
}

#[derive(Module, Debug)]
struct Net {
    fine: Unit,
    middle: Unit,
    coarse: Vec<Unit>,
    /// Takes all three resolutions, at the middle one.
    join: Unit,
    context: ObjectContext,
    head: Conv2d,
    /// Tells ink from background at the finest resolution.
    detail: Conv2d,
}

impl Net {
    fn new([height, width]: [usize; 2], labels: usize, device: &Device) -> Self {
        // The finest resolution has about 8 pixels across an object.
        let stride = (height.min(width) / 8).max(1);
        let unit = |channels, size, stride| Unit::new(channels, size, stride, device);
        let pointwise = |channels| Conv2dConfig::new(channels, [1, 1]).init(device);
        Self {
            fine: unit([1, WIDTH / 2], 2 * stride + 1, stride),
            middle: unit([WIDTH / 2, WIDTH], 3, 2),
            coarse: vec![unit([WIDTH, 2 * WIDTH], 3, 2), unit([2 * WIDTH; 2], 3, 1)],
            join: unit([3 * WIDTH, 2 * WIDTH], 1, 1),
            context: ObjectContext {
                region: pointwise([2 * WIDTH, 1]),
                proxy: unit([2 * WIDTH, WIDTH / 2], 1, 1),
                spread: unit([WIDTH / 2; 2], 1, 1),
                fuse: unit([2 * WIDTH + WIDTH / 2, 2 * WIDTH], 1, 1),
            },
            head: pointwise([2 * WIDTH, labels]),
            detail: pointwise([WIDTH / 2, labels]),
        }
    }

    /// From `[batch, 1, height, width]` to `[batch, labels, height, width]`.
    fn logits(&self, images: Tensor<4>) -> Tensor<4> {
        let size_of = |x: &Tensor<4>| [x.dims()[2], x.dims()[3]];
        let fine = self.fine.forward(images.clone());
        let middle = self.middle.forward(fine.clone());
        let coarse = self
            .coarse
            .iter()
            .fold(middle.clone(), |x, unit| unit.forward(x));
        let coarse = upsample(coarse, size_of(&middle));
        let x = self
            .context
            .forward(self.join.forward(Tensor::cat(vec![middle, coarse], 1)));
        let logits = upsample(self.head.forward(x), size_of(&fine)) + self.detail.forward(fine);
        match size_of(&logits) == size_of(&images) {
            true => logits,
            false => upsample(logits, size_of(&images)),
        }
    }

    fn units(&self) -> impl Iterator<Item = &Unit> {
        let ObjectContext {
            proxy,
            spread,
            fuse,
            ..
        } = &self.context;
        [&self.fine, &self.middle, &self.join, proxy, spread, fuse]
            .into_iter()
            .chain(&self.coarse)
    }
}

struct Segment {
    data: Data,
    sync_norm: bool,
}

impl Segment {
    /// Each object has a cell of the canvas to itself, which is half as large again.
    fn cell(&self) -> [usize; 2] {
        self.data.train.size.map(|len| len + len / 2)
    }

    /// The ink and the label of each pixel. The first object is the image `index`, and the others follow from that.
    fn canvas(&self, part: Part, index: usize) -> Vec<(u8, usize)> {
        let (images, [cell_height, cell_width]) = (self.data.part(part), self.cell());
        let ([height, width], mut rng) = (images.size, StdRng::seed_from_u64(index as u64));
        let mut canvas = vec![(0, BACKGROUND); GRID * cell_height * GRID * cell_width];
        for place in 0..GRID * GRID {
            let image = if place == 0 {
                index
            } else {
                rng.random_range(0..images.len())
            };
            let top = place / GRID * cell_height + rng.random_range(0..=cell_height - height);
            let left = place % GRID * cell_width + rng.random_range(0..=cell_width - width);
            let pixels = &images.pixels[image * height * width..][..height * width];
            for (at, &ink) in pixels.iter().enumerate() {
                let label = match ink {
                    0 => BACKGROUND,
                    1..SOLID => IGNORED,
                    _ => usize::from(images.labels[image]) + 1,
                };
                canvas[(top + at / width) * GRID * cell_width + left + at % width] = (ink, label);
            }
        }
        canvas
    }
}

impl Task<Net> for Segment {
    type Input = Tensor<4>;

    const TEST_BATCH: usize = 8;
    const DECAY: Decay = Decay::Polynomial(0.9);
    const UNSCORED: &[usize] = &[BACKGROUND, IGNORED];
    const TESTS_TRAIN_MODE: bool = true;

    fn describe(&self) -> String {
        format!("{} canvases", self.data.train.len())
    }

    fn digests(&self) -> Vec<Digest> {
        vec![self.data.digest()]
    }

    fn samples(&self, part: Part) -> usize {
        self.data.part(part).len()
    }

    fn learning_rate(&self) -> f64 {
        LEARNING_RATE
    }

    fn load(&self, batch: Batch) -> Loaded<Tensor<4>> {
        let pixels = batch
            .indices
            .iter()
            .flat_map(|at| self.canvas(batch.part, *at));
        let (inks, labels): (Vec<_>, Vec<_>) = pixels
            .map(|(ink, label)| (f32::from(ink) / 255.0, label as i32))
            .unzip();
        let ([height, width], count) = (self.cell().map(|len| GRID * len), labels.len());
        let images = TensorData::new(inks, [batch.indices.len(), 1, height, width]);
        let labels = Tensor::from_data(TensorData::new(labels, [count]), batch.device);
        (Tensor::from_data(images, batch.device), labels)
    }

    /// A row for each pixel.
    fn logits(&self, net: &Net, images: Tensor<4>, manner: Manner) -> Tensor<2> {
        let logits = net.logits(manner.spoil(images).cast(manner.dtype));
        logits.permute([0, 2, 3, 1]).flatten(0, 2)
    }

    fn loss_of_logits(&self, logits: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1> {
        CrossEntropyLoss::new(Some(IGNORED), &logits.device()).forward(logits, targets)
    }

    /// That leaves out the biases, and the norms' `gamma` and `beta`.
    fn weight_decay(&self) -> Option<(ParamGroup, f32)> {
        Some((ParamGroup::from_predicate(".weight"), 0.01))
    }

    fn sync_norm(&self) -> bool {
        self.sync_norm
    }

    fn norm_fallbacks(&self, net: &Net) -> u64 {
        net.units().map(|unit| unit.norm.fallbacks()).sum()
    }
}
