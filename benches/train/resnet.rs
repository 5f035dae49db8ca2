//! ResNet-50 as torchvision has it, with burn-safe-norm's BatchNorm.

use burn::module::Module;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::pool::{MaxPool2d, MaxPool2dConfig};
use burn::nn::{Linear, LinearConfig, PaddingConfig2d};
use burn::tensor::activation::relu;
use burn::tensor::module::adaptive_avg_pool2d;
use burn::tensor::{Device, Tensor};
use burn_safe_norm::{BatchNorm, BatchNormConfig};

#[derive(Module, Debug)]
pub struct ResNet {
    stem: Normalized,
    pool: MaxPool2d,
    blocks: Vec<Bottleneck>,
    head: Linear,
}

#[derive(Module, Debug)]
struct Bottleneck {
    narrow: Normalized,
    spatial: Normalized,
    widen: Normalized,
    shortcut: Option<Normalized>,
}

/// A convolution and its norm.
#[derive(Module, Debug)]
struct Normalized {
    conv: Conv2d,
    norm: BatchNorm,
}

fn padding(size: usize) -> PaddingConfig2d {
    PaddingConfig2d::Explicit(size / 2, size / 2, size / 2, size / 2)
}

impl Normalized {
    fn new(channels: [usize; 2], size: usize, stride: usize, device: &Device) -> Self {
        let conv = Conv2dConfig::new(channels, [size; 2]).with_stride([stride; 2]);
        Self {
            conv: conv
                .with_padding(padding(size))
                .with_bias(false)
                .init(device),
            norm: BatchNormConfig::new(channels[1]).init(device),
        }
    }

    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        self.norm.forward(self.conv.forward(x))
    }
}

impl ResNet {
    /// `stages` has the number of blocks in each stage, and the first has this `width`.
    pub fn new(width: usize, stages: &[usize], classes: usize, device: &Device) -> Self {
        let layer = |channels, size, stride| Normalized::new(channels, size, stride, device);
        let (mut blocks, mut channels) = (Vec::new(), width);
        for (stage, count) in stages.iter().enumerate() {
            let inner = width << stage;
            for block in 0..*count {
                let stride = if stage > 0 && block == 0 { 2 } else { 1 };
                blocks.push(Bottleneck {
                    narrow: layer([channels, inner], 1, 1),
                    spatial: layer([inner, inner], 3, stride),
                    widen: layer([inner, 4 * inner], 1, 1),
                    shortcut: (block == 0).then(|| layer([channels, 4 * inner], 1, stride)),
                });
                channels = 4 * inner;
            }
        }
        Self {
            stem: layer([3, width], 7, 2),
            pool: MaxPool2dConfig::new([3; 2])
                .with_strides([2; 2])
                .with_padding(padding(3))
                .init(),
            blocks,
            head: LinearConfig::new(channels, classes).init(device),
        }
    }

    pub fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        let mut x = self.pool.forward(relu(self.stem.forward(images)));
        for block in &self.blocks {
            let branch = relu(block.spatial.forward(relu(block.narrow.forward(x.clone()))));
            let shortcut = block.shortcut.iter().fold(x, |x, layer| layer.forward(x));
            x = relu(block.widen.forward(branch) + shortcut);
        }
        self.head
            .forward(adaptive_avg_pool2d(x, [1, 1]).flatten(1, 3))
    }
}
