//! The networks. `benches/pytorch.py` has the same ones.

use burn::module::Module;
use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{
    Embedding, EmbeddingConfig, GroupNorm, GroupNormConfig, Linear, LinearConfig, PaddingConfig2d,
};
use burn::tensor::activation::relu;
use burn::tensor::{DType, Device, Distribution, Int, Tensor};

/// A classifier with a fixed random batch.
pub trait Workload: Sync {
    type Net: Module;
    fn build(&self, device: &Device) -> Self::Net;
    /// `dtype` is that of the weights.
    fn logits(&self, net: &Self::Net, dtype: DType) -> Tensor<2>;
    fn targets(&self) -> Tensor<1, Int>;

    /// `dtype` is the one to compute in.
    fn loss(&self, logits: Tensor<2>, dtype: DType) -> Tensor<1> {
        let cross_entropy = CrossEntropyLossConfig::new().init(&logits.device());
        cross_entropy.forward(logits.cast(dtype), self.targets())
    }
}

pub trait Movable {
    /// The same batch on another device.
    fn on(&self, device: &Device) -> Self;
}

pub fn random_ints<const D: usize>(
    shape: [usize; D],
    below: usize,
    device: &Device,
) -> Tensor<D, Int> {
    Tensor::<D>::random(
        shape,
        Distribution::Uniform(0.0, below as f64 - 0.5),
        device,
    )
    .int()
}

#[derive(Module, Debug)]
pub struct Cnn {
    stem: Conv2d,
    blocks: Vec<(Conv2d, Option<GroupNorm>)>,
    head: Linear,
}

pub struct Images {
    images: Tensor<4>,
    targets: Tensor<1, Int>,
    channels: usize,
    blocks: usize,
    group_norm: bool,
}

impl Images {
    const CLASSES: usize = 16;

    pub fn new(large: bool, group_norm: bool, device: &Device) -> Self {
        let (batch, side, channels, blocks) = if large {
            (64, 56, 128, 8)
        } else {
            (16, 24, 8, 3)
        };
        Self {
            images: Tensor::random([batch, 3, side, side], Distribution::Default, device),
            targets: random_ints([batch], Self::CLASSES, device),
            channels,
            blocks,
            group_norm,
        }
    }
}

impl Movable for Images {
    fn on(&self, device: &Device) -> Self {
        Self {
            images: Tensor::from_data(self.images.to_data(), device),
            targets: Tensor::from_data(self.targets.to_data(), device),
            ..*self
        }
    }
}

impl Workload for Images {
    type Net = Cnn;

    fn build(&self, device: &Device) -> Cnn {
        let conv = |input| {
            let config = Conv2dConfig::new([input, self.channels], [3, 3]);
            config.with_padding(PaddingConfig2d::Same).init(device)
        };
        let norm = || GroupNormConfig::new(4, self.channels).init(device);
        let block = |_| (conv(self.channels), self.group_norm.then(norm));
        Cnn {
            stem: conv(3),
            blocks: (0..self.blocks).map(block).collect(),
            head: LinearConfig::new(self.channels, Self::CLASSES).init(device),
        }
    }

    fn logits(&self, net: &Cnn, dtype: DType) -> Tensor<2> {
        let mut x = relu(net.stem.forward(self.images.clone().cast(dtype)));
        for (conv, norm) in &net.blocks {
            let mut branch = conv.forward(x.clone());
            if let Some(norm) = norm {
                branch = norm.forward(branch);
            }
            x = relu(x + branch);
        }
        net.head
            .forward(x.flatten::<3>(2, 3).mean_dim(2).flatten(1, 2))
    }

    fn targets(&self) -> Tensor<1, Int> {
        self.targets.clone()
    }
}

#[derive(Module, Debug)]
pub struct Transformer {
    tokens: Embedding,
    positions: Embedding,
    encoder: TransformerEncoder,
    head: Linear,
}

pub struct Text {
    pub tokens: Tensor<2, Int>,
    targets: Tensor<1, Int>,
    pub vocabulary: usize,
    pub config: TransformerEncoderConfig,
}

impl Text {
    pub fn new(large: bool, device: &Device) -> Self {
        let (batch, length, vocabulary) = if large { (32, 512, 256) } else { (16, 64, 32) };
        let (width, heads, layers) = if large { (768, 12, 6) } else { (32, 4, 2) };
        let config = TransformerEncoderConfig::new(width, 4 * width, heads, layers);
        Self::of(
            [batch, length, vocabulary],
            config.with_dropout(0.0),
            device,
        )
    }

    pub fn of(
        [batch, length, vocabulary]: [usize; 3],
        config: TransformerEncoderConfig,
        device: &Device,
    ) -> Self {
        Self {
            tokens: random_ints([batch, length], vocabulary, device),
            targets: random_ints([batch * length], vocabulary, device),
            vocabulary,
            config: config.with_norm_first(true),
        }
    }
}

impl Movable for Text {
    fn on(&self, device: &Device) -> Self {
        Self {
            tokens: Tensor::from_data(self.tokens.to_data(), device),
            targets: Tensor::from_data(self.targets.to_data(), device),
            vocabulary: self.vocabulary,
            config: self.config.clone(),
        }
    }
}

impl Workload for Text {
    type Net = Transformer;

    fn build(&self, device: &Device) -> Transformer {
        let ([_, length], width) = (self.tokens.dims(), self.config.d_model);
        Transformer {
            tokens: EmbeddingConfig::new(self.vocabulary, width).init(device),
            positions: EmbeddingConfig::new(length, width).init(device),
            encoder: self.config.init(device),
            head: LinearConfig::new(width, self.vocabulary).init(device),
        }
    }

    fn logits(&self, net: &Transformer, _: DType) -> Tensor<2> {
        let [batch, length] = self.tokens.dims();
        let x = net.tokens.forward(self.tokens.clone()) + net.positions.weight.val().unsqueeze();
        let mask = generate_autoregressive_mask(batch, length, &x.device());
        let x = net
            .encoder
            .forward(TransformerEncoderInput::new(x).mask_attn(mask));
        net.head.forward(x).flatten(0, 1)
    }

    fn targets(&self) -> Tensor<1, Int> {
        self.targets.clone()
    }
}
