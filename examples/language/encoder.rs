//! A causal transformer from the drop-in layers.
//!
//! Burn's `TransformerEncoder` holds Burn's layers in typed fields, so they cannot be swapped there. This one has
//! the same field names, and so the same records. It always normalizes first.

use burn::module::Module;
use burn::nn::transformer::TransformerEncoderConfig;
use burn::nn::{DropoutConfig, Linear, LinearConfig};
use burn::tensor::{Device, Tensor};
use burn_amp::activations::{Dropout, Gelu, softmax};
use burn_safe_norm::{LayerNorm, LayerNormConfig};

/// The score of a later position. It fits in f16.
const HIDDEN: f32 = -1e4;

#[derive(Module, Debug)]
pub struct Encoder {
    layers: Vec<Block>,
}

#[derive(Module, Debug)]
struct Block {
    mha: Attention,
    pwff: FeedForward,
    norm_1: LayerNorm,
    norm_2: LayerNorm,
    dropout: Dropout,
}

#[derive(Module, Debug)]
struct FeedForward {
    linear_inner: Linear,
    gelu: Gelu,
    linear_outer: Linear,
}

#[derive(Module, Debug)]
struct Attention {
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    heads: usize,
}

impl Encoder {
    /// It takes the sizes and the dropout of `config`.
    pub fn new(config: &TransformerEncoderConfig, device: &Device) -> Self {
        let (width, inner) = (config.d_model, config.d_ff);
        let linear = |from, to| LinearConfig::new(from, to).init(device);
        let block = |_| Block {
            mha: Attention {
                query: linear(width, width),
                key: linear(width, width),
                value: linear(width, width),
                output: linear(width, width),
                heads: config.n_heads,
            },
            pwff: FeedForward {
                linear_inner: linear(width, inner),
                gelu: Gelu::new(),
                linear_outer: linear(inner, width),
            },
            norm_1: LayerNormConfig::new(width).init(device),
            norm_2: LayerNormConfig::new(width).init(device),
            dropout: DropoutConfig::new(config.dropout).init().into(),
        };
        Self {
            layers: (0..config.n_layers).map(block).collect(),
        }
    }

    /// Input and output are `[batch, length, d_model]`.
    pub fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        let [_, length, _] = x.dims();
        // The backward pass keeps nothing of a sum, and it would keep a mask.
        let bias = Tensor::<2>::ones([length, length], (&x.device(), x.dtype())).triu(1) * HIDDEN;
        let bias = bias.unsqueeze();
        self.layers
            .iter()
            .fold(x, |x, block| block.forward(x, bias.clone()))
    }
}

impl Block {
    fn forward(&self, x: Tensor<3>, bias: Tensor<4>) -> Tensor<3> {
        let (dropout, pwff) = (&self.dropout, &self.pwff);
        let attended = self
            .mha
            .forward(self.norm_2.forward(x.clone()), bias, dropout);
        let x = x + dropout.forward(attended);
        let hidden = pwff
            .gelu
            .forward(pwff.linear_inner.forward(self.norm_1.forward(x.clone())));
        x + dropout.forward(pwff.linear_outer.forward(dropout.forward(hidden)))
    }
}

impl Attention {
    fn forward(&self, x: Tensor<3>, bias: Tensor<4>, dropout: &Dropout) -> Tensor<3> {
        let shape @ [batch, length, width] = x.dims();
        let heads = [batch, length, self.heads, width / self.heads];
        let [query, key, value] = [&self.query, &self.key, &self.value]
            .map(|linear| linear.forward(x.clone()).reshape(heads).swap_dims(1, 2));
        let scores = query.matmul(key.transpose()) / (heads[3] as f32).sqrt();
        let weights = dropout.forward(softmax(scores + bias, 3));
        self.output
            .forward(weights.matmul(value).swap_dims(1, 2).reshape(shape))
    }
}
