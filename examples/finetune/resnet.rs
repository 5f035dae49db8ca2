//! ResNet-18, with the field names of timm and torchvision, so that their checkpoints load as they are.

use burn::module::Module;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::interpolate::{Interpolate2dConfig, InterpolateMode};
use burn::nn::pool::{MaxPool2d, MaxPool2dConfig};
use burn::nn::{Linear, LinearConfig, PaddingConfig2d};
use burn::tensor::activation::relu;
use burn::tensor::module::adaptive_avg_pool2d;
use burn::tensor::{Device, Tensor};
use burn_safe_norm::{BatchNorm, BatchNormConfig};

use super::common::Classifier;

/// The side of the images that it is fine-tuned on.
const SIDE: usize = 32;
const FEATURES: usize = 512;
/// The statistics of one 4×4 or 2×2 map are too unlike the running ones that evaluation uses.
const MIN_VALUES: usize = 32;

#[derive(Module, Debug)]
pub struct ResNet {
    conv1: Conv2d,
    bn1: BatchNorm,
    maxpool: MaxPool2d,
    layer1: [Block; 2],
    layer2: [Block; 2],
    layer3: [Block; 2],
    layer4: [Block; 2],
    fc: Linear,
}

impl ResNet {
    pub fn new(device: &Device) -> Self {
        let stage = |from, to| [Block::new(from, to, device), Block::new(to, to, device)];
        let pool = MaxPool2dConfig::new([3, 3]).with_strides([2, 2]);
        Self {
            conv1: conv([3, 64], 7, 2, device),
            bn1: norm(64, device),
            maxpool: pool.with_padding(padding(3)).init(),
            layer1: stage(64, 64),
            layer2: stage(64, 128),
            layer3: stage(128, 256),
            layer4: stage(256, FEATURES),
            fc: LinearConfig::new(FEATURES, 1000).init(device),
        }
    }

    /// With a new, untrained head.
    pub fn with_classes(self, classes: usize, device: &Device) -> Self {
        let fc = LinearConfig::new(FEATURES, classes).init(device);
        Self { fc, ..self }
    }

    /// From `[batch, 3, height, width]` to `[batch, classes]`.
    pub fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        let x = self
            .maxpool
            .forward(relu(self.bn1.forward(self.conv1.forward(images))));
        let x = self.blocks().fold(x, |x, block| block.forward(x));
        self.fc
            .forward(adaptive_avg_pool2d(x, [1, 1]).flatten(1, 3))
    }

    fn blocks(&self) -> impl Iterator<Item = &Block> {
        [&self.layer1, &self.layer2, &self.layer3, &self.layer4]
            .into_iter()
            .flatten()
    }
}

impl Classifier for ResNet {
    fn logits(&self, images: Tensor<4>) -> Tensor<2> {
        let resize = Interpolate2dConfig::new().with_output_size(Some([SIDE, SIDE]));
        let resize = resize.with_mode(InterpolateMode::Linear).init();
        self.forward(resize.forward(images).repeat_dim(1, 3))
    }

    fn norm_fallbacks(&self) -> u64 {
        let inner = self.blocks().flat_map(|block| [&block.bn1, &block.bn2]);
        let shortcuts = self
            .blocks()
            .filter_map(|block| Some(&block.downsample.as_ref()?.1));
        inner
            .chain(shortcuts)
            .chain([&self.bn1])
            .map(BatchNorm::fallbacks)
            .sum()
    }
}

#[derive(Module, Debug)]
struct Block {
    conv1: Conv2d,
    bn1: BatchNorm,
    conv2: Conv2d,
    bn2: BatchNorm,
    downsample: Option<(Conv2d, BatchNorm)>,
}

impl Block {
    /// A block that widens also halves the image.
    fn new(from: usize, to: usize, device: &Device) -> Self {
        let stride = if from == to { 1 } else { 2 };
        Self {
            conv1: conv([from, to], 3, stride, device),
            bn1: norm(to, device),
            conv2: conv([to, to], 3, 1, device),
            bn2: norm(to, device),
            downsample: (from != to)
                .then(|| (conv([from, to], 1, stride, device), norm(to, device))),
        }
    }

    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        let branch = relu(self.bn1.forward(self.conv1.forward(x.clone())));
        let branch = self.bn2.forward(self.conv2.forward(branch));
        match &self.downsample {
            Some((conv, norm)) => relu(branch + norm.forward(conv.forward(x))),
            None => relu(branch + x),
        }
    }
}

fn conv(channels: [usize; 2], size: usize, stride: usize, device: &Device) -> Conv2d {
    let config = Conv2dConfig::new(channels, [size, size]).with_stride([stride, stride]);
    config
        .with_padding(padding(size))
        .with_bias(false)
        .init(device)
}

fn padding(size: usize) -> PaddingConfig2d {
    PaddingConfig2d::Explicit(size / 2, size / 2, size / 2, size / 2)
}

fn norm(channels: usize, device: &Device) -> BatchNorm {
    BatchNormConfig::new(channels)
        .with_unbiased_running_var(true)
        .with_min_values(MIN_VALUES)
        .init(device)
}
