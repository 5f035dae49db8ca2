//! Small models of Burn's own layers, whose sums are long enough to go wrong in half arithmetic.

use burn::module::{Module, Param};
use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::conv::{Conv2d, Conv2dConfig, ConvTranspose2d, ConvTranspose2dConfig};
use burn::nn::interpolate::{Interpolate2d, Interpolate2dConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{GroupNorm, GroupNormConfig, Linear, LinearConfig, PaddingConfig2d};
use burn::tensor::activation::{elu, relu, softmax};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use burn_safe_norm::{BatchNorm, BatchNormConfig};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

pub trait Model: Module {
    fn input(&self, device: &Device) -> Tensor<4>;
    /// `input` has the type of the weights.
    fn loss(&self, input: Tensor<4>) -> Tensor<1>;
}

/// The same on every device.
fn noise(shape: [usize; 4], least: f32, most: f32, device: &Device) -> Tensor<4> {
    let mut rng = StdRng::seed_from_u64(0);
    let values = (0..shape.iter().product()).map(|_| rng.random_range(least..most));
    Tensor::from_data(TensorData::new(values.collect(), shape), device)
}

/// The low classes are the frequent ones.
fn cross_entropy(logits: Tensor<2>) -> Tensor<1> {
    let ([rows, classes], device) = (logits.dims(), logits.device());
    let labels = (0..rows).map(|row| (row % classes * (row % 3) / 2) as i32);
    let labels = Tensor::<1, Int>::from_data(TensorData::new(labels.collect(), [rows]), &device);
    let criterion = CrossEntropyLossConfig::new().init(&device);
    criterion.forward(logits.cast(DType::F32), labels)
}

fn conv(channels: [usize; 2], stride: usize, device: &Device) -> Conv2d {
    let config = Conv2dConfig::new(channels, [3, 3]).with_stride([stride; 2]);
    config
        .with_padding(PaddingConfig2d::Explicit(1, 1, 1, 1))
        .init(device)
}

/// Two layers over 400 positions.
#[derive(Module, Debug)]
pub struct Encoder {
    layers: TransformerEncoder,
    head: Linear,
    is_causal: bool,
}

impl Encoder {
    pub fn new(is_causal: bool, device: &Device) -> Self {
        Self {
            layers: TransformerEncoderConfig::new(32, 128, 2, 2)
                .with_dropout(0.0)
                .init(device),
            head: LinearConfig::new(32, 16).init(device),
            is_causal,
        }
    }
}

impl Model for Encoder {
    fn input(&self, device: &Device) -> Tensor<4> {
        noise([1, 2, 400, 32], -2.0, 2.0, device)
    }

    fn loss(&self, input: Tensor<4>) -> Tensor<1> {
        let ([_, batch, length, _], device) = (input.dims(), input.device());
        let mut input = TransformerEncoderInput::new(input.flatten(0, 1));
        if self.is_causal {
            input = input.mask_attn(generate_autoregressive_mask(batch, length, &device));
        }
        cross_entropy(self.head.forward(self.layers.forward(input)).flatten(0, 1))
    }
}

/// Three convolutions, each with one of the two norms, on 16 images of 56 × 56.
#[derive(Module, Debug)]
pub struct Convolutions {
    blocks: Vec<(Conv2d, Option<GroupNorm>, Option<BatchNorm>)>,
    head: Linear,
}

impl Convolutions {
    const CHANNELS: usize = 8;

    fn new(norms: impl Fn() -> (Option<GroupNorm>, Option<BatchNorm>), device: &Device) -> Self {
        let block = |input| {
            let (group, batch) = norms();
            (conv([input, Self::CHANNELS], 1, device), group, batch)
        };
        Self {
            blocks: [3, Self::CHANNELS, Self::CHANNELS].map(block).into(),
            head: LinearConfig::new(Self::CHANNELS, 4).init(device),
        }
    }

    pub fn with_group_norm(device: &Device) -> Self {
        Self::new(
            || {
                (
                    Some(GroupNormConfig::new(2, Self::CHANNELS).init(device)),
                    None,
                )
            },
            device,
        )
    }

    pub fn with_batch_norm(device: &Device) -> Self {
        Self::new(
            || {
                (
                    None,
                    Some(BatchNormConfig::new(Self::CHANNELS).init(device)),
                )
            },
            device,
        )
    }
}

impl Model for Convolutions {
    fn input(&self, device: &Device) -> Tensor<4> {
        // Each image has a brightness of its own.
        noise([16, 3, 56, 56], 0.0, 1.0, device) * noise([16, 3, 1, 1], 0.2, 2.0, device)
    }

    fn loss(&self, mut x: Tensor<4>) -> Tensor<1> {
        for (conv, group, batch) in &self.blocks {
            x = conv.forward(x);
            x = group.iter().fold(x, |x, norm| norm.forward(x));
            x = relu(batch.iter().fold(x, |x, norm| norm.forward(x)));
        }
        cross_entropy(
            self.head
                .forward(x.flatten::<3>(2, 3).mean_dim(2).flatten(1, 2)),
        )
    }
}

/// Two levels down and up again, a context that is pooled by a softmax over 4,096 pixels, and a Dice loss.
#[derive(Module, Debug)]
pub struct Segmenter {
    stem: Conv2d,
    down: [Conv2d; 2],
    up: ConvTranspose2d,
    enlarge: Interpolate2d,
    regions: Conv2d,
    head: Conv2d,
}

impl Segmenter {
    pub fn new(device: &Device) -> Self {
        Self {
            stem: conv([3, 8], 1, device),
            down: [(); 2].map(|()| conv([8, 8], 2, device)),
            up: ConvTranspose2dConfig::new([8, 8], [2, 2])
                .with_stride([2, 2])
                .init(device),
            enlarge: Interpolate2dConfig::new()
                .with_scale_factor(Some([2.0, 2.0]))
                .init(),
            regions: Conv2dConfig::new([8, 1], [1, 1]).init(device),
            head: conv([16, 4], 1, device),
        }
    }
}

impl Model for Segmenter {
    fn input(&self, device: &Device) -> Tensor<4> {
        noise([4, 3, 64, 64], 0.0, 1.0, device)
    }

    fn loss(&self, images: Tensor<4>) -> Tensor<1> {
        let fine = relu(self.stem.forward(images.clone()));
        let coarse = self
            .down
            .iter()
            .fold(fine.clone(), |x, conv| relu(conv.forward(x)));
        let coarse = self.enlarge.forward(relu(self.up.forward(coarse)));
        let weights = softmax(self.regions.forward(fine.clone()).flatten::<3>(2, 3), 2);
        let context = fine
            .clone()
            .flatten::<3>(2, 3)
            .matmul(weights.swap_dims(1, 2));
        let joined = Tensor::cat(vec![fine, coarse + context.unsqueeze_dim(3)], 1);
        let shares = softmax(self.head.forward(joined), 1).narrow(1, 0, 3);

        let overlap = (shares.clone() * images.clone()).sum_dims(&[0, 2, 3]);
        let dice = overlap * 2.0 / (shares + images).sum_dims(&[0, 2, 3]);
        -dice.mean().cast(DType::F32) + 1.0
    }
}

/// A normalizing flow of four affine couplings, with a learnt scale for each value, on 2,048 samples.
#[derive(Module, Debug)]
pub struct Flow {
    couplings: Vec<(Linear, Linear)>,
    scales: Param<Tensor<1>>,
}

impl Flow {
    const SIDE: usize = 8;

    pub fn new(device: &Device) -> Self {
        let linear = |from, to| LinearConfig::new(from, to).init(device);
        let coupling = |_| (linear(Self::SIDE, 32), linear(32, 2 * Self::SIDE));
        Self {
            couplings: (0..4).map(coupling).collect(),
            scales: Param::from_tensor(Tensor::full([2 * Self::SIDE], 300.0, device)),
        }
    }
}

impl Model for Flow {
    fn input(&self, device: &Device) -> Tensor<4> {
        noise([1, 1, 2048, 2 * Self::SIDE], -400.0, 900.0, device)
    }

    fn loss(&self, samples: Tensor<4>) -> Tensor<1> {
        let halves =
            |x: Tensor<2>| [0, Self::SIDE].map(|start| x.clone().narrow(1, start, Self::SIDE));
        let [mut kept, mut moved] =
            halves(samples.flatten::<2>(0, 2) / self.scales.val().unsqueeze());
        let mut volume = -self.scales.val().log().sum().unsqueeze::<2>();
        for (inner, outer) in &self.couplings {
            let [stretch, shift] = halves(outer.forward(elu(inner.forward(kept.clone()), 1.0)));
            let stretch = stretch.tanh();
            (kept, moved) = (moved * stretch.clone().exp() + shift, kept);
            volume = volume + stretch.sum_dim(1);
        }
        let energy = (kept.square() + moved.square()).sum_dim(1) / 2.0;
        (energy - volume).cast(DType::F32).mean()
    }
}
