use burn::module::Module;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::{Linear, LinearConfig, PaddingConfig2d};
use burn::tensor::activation::relu;
use burn::tensor::module::adaptive_avg_pool2d;
use burn::tensor::{Device, Tensor};

use super::common::Classifier;

const WIDTH: usize = 16;

/// Two convolutions that shrink the image, a residual one beside a context branch, and a linear head.
/// It is small enough to train on a software adapter. Nothing in it knows about precision.
#[derive(Module, Debug)]
pub struct Net {
    stem: Stage,
    down: Stage,
    residual: Stage,
    /// Sees the image pooled to 1×1, as in a segmentation head, so its norm has one value per sample.
    context: Stage,
    head: Linear,
}

impl Net {
    pub fn new(
        [height, width]: [usize; 2],
        classes: usize,
        norm: NormKind,
        device: &Device,
    ) -> Self {
        // An image as small as the digits cannot afford to be halved twice.
        let stride = if height.min(width) < 16 { 1 } else { 2 };
        let area = height.div_ceil(2 * stride) * width.div_ceil(2 * stride);
        let stage = |channels: [usize; 2], size: usize, stride| {
            let pad = size / 2;
            let conv = Conv2dConfig::new(channels, [size, size])
                .with_stride([stride, stride])
                .with_padding(PaddingConfig2d::Explicit(pad, pad, pad, pad))
                .with_bias(false);
            Stage {
                conv: conv.init(device),
                norm: norm.init(channels[1], device),
            }
        };
        Self {
            stem: stage([1, WIDTH / 2], 3, stride),
            down: stage([WIDTH / 2, WIDTH], 3, 2),
            residual: stage([WIDTH, WIDTH], 3, 1),
            context: stage([WIDTH, WIDTH], 1, 1),
            head: LinearConfig::new(WIDTH * area, classes).init(device),
        }
    }
}

impl Classifier for Net {
    fn logits(&self, images: Tensor<4>) -> Tensor<2> {
        let x = relu(self.stem.forward(images));
        let x = relu(self.down.forward(x));
        let context = self.context.forward(adaptive_avg_pool2d(x.clone(), [1, 1]));
        let x = relu(x.clone() + self.residual.forward(x) + context);
        self.head.forward(x.flatten(1, 3))
    }

    fn norm_fallbacks(&self) -> u64 {
        let stages = [&self.stem, &self.down, &self.residual, &self.context];
        let counts = stages.map(|stage| match &stage.norm {
            Norm::Safe(norm) => norm.fallbacks(),
            Norm::Burn(_) => 0,
        });
        counts.iter().sum()
    }
}

#[derive(Module, Debug)]
struct Stage {
    conv: Conv2d,
    norm: Norm,
}

impl Stage {
    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        let x = self.conv.forward(x);
        match &self.norm {
            Norm::Safe(norm) => norm.forward(x),
            Norm::Burn(norm) => norm.forward(x),
        }
    }
}

#[derive(Module, Debug)]
enum Norm {
    Safe(burn_safe_norm::BatchNorm),
    Burn(burn::nn::BatchNorm),
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum NormKind {
    Safe,
    Burn,
}

impl NormKind {
    fn init(self, channels: usize, device: &Device) -> Norm {
        match self {
            Self::Safe => Norm::Safe(burn_safe_norm::BatchNormConfig::new(channels).init(device)),
            Self::Burn => Norm::Burn(burn::nn::BatchNormConfig::new(channels).init(device)),
        }
    }
}
