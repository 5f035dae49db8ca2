use burn::module::Module;
use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::{LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::tensor::activation::softmax;
use burn::tensor::{Bool, DType, Device, Int, Tensor};
use burn_amp::activations::Gelu;
use burn_amp::{Embedding, EmbeddingConfig};

/// The characters that a prediction sees.
pub const CONTEXT: usize = 32;
const WIDTH: usize = 48;
const HEADS: usize = 4;

/// Small enough for a software adapter.
#[derive(Module, Debug)]
pub struct Net {
    tokens: Embedding,
    positions: Embedding,
    encoder: Encoder,
    norm: LayerNorm,
    head: Linear,
}

/// Burn's `TransformerEncoder` computes its GELU and its softmax in half. With these names, the records are the same.
#[derive(Module, Debug)]
struct Encoder {
    layers: Vec<Block>,
}

#[derive(Module, Debug)]
struct Block {
    mha: Attention,
    pwff: FeedForward,
    norm_1: LayerNorm,
    norm_2: LayerNorm,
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
}

impl Attention {
    fn forward(&self, x: Tensor<3>, mask: Tensor<3, Bool>) -> Tensor<3> {
        let (shape, dtype) = (x.dims(), x.dtype());
        let [query, key, value] = [&self.query, &self.key, &self.value].map(|linear| {
            let heads = [shape[0], CONTEXT, HEADS, WIDTH / HEADS];
            linear.forward(x.clone()).reshape(heads).swap_dims(1, 2)
        });
        let scores =
            query.matmul(key.transpose()).cast(DType::F32) / ((WIDTH / HEADS) as f32).sqrt();
        let weights = softmax(scores.mask_fill(mask.unsqueeze_dim(1), -1e4), 3).cast(dtype);
        self.output
            .forward(weights.matmul(value).swap_dims(1, 2).reshape(shape))
    }
}

impl Block {
    fn new(device: &Device) -> Self {
        let square = || LinearConfig::new(WIDTH, WIDTH).init(device);
        Self {
            mha: Attention {
                query: square(),
                key: square(),
                value: square(),
                output: square(),
            },
            pwff: FeedForward {
                linear_inner: LinearConfig::new(WIDTH, 4 * WIDTH).init(device),
                gelu: Gelu::new(),
                linear_outer: LinearConfig::new(4 * WIDTH, WIDTH).init(device),
            },
            norm_1: LayerNormConfig::new(WIDTH).init(device),
            norm_2: LayerNormConfig::new(WIDTH).init(device),
        }
    }

    fn forward(&self, x: Tensor<3>, mask: Tensor<3, Bool>) -> Tensor<3> {
        let x = x.clone() + self.mha.forward(self.norm_2.forward(x), mask);
        let FeedForward {
            linear_inner,
            gelu,
            linear_outer,
        } = &self.pwff;
        let hidden = gelu.forward(linear_inner.forward(self.norm_1.forward(x.clone())));
        x + linear_outer.forward(hidden)
    }
}

impl Net {
    pub fn new(alphabet: usize, device: &Device) -> Self {
        Self {
            tokens: EmbeddingConfig::new(alphabet, WIDTH).init(device),
            positions: EmbeddingConfig::new(CONTEXT, WIDTH).init(device),
            encoder: Encoder {
                layers: vec![Block::new(device), Block::new(device)],
            },
            norm: LayerNormConfig::new(WIDTH).init(device),
            head: LinearConfig::new(WIDTH, alphabet).init(device),
        }
    }

    /// From `[batch, CONTEXT]` to `[batch, CONTEXT, alphabet]`.
    pub fn forward(&self, tokens: Tensor<2, Int>) -> Tensor<3> {
        let [batch, _] = tokens.dims();
        let x = self.tokens.forward(tokens) + self.positions.weight.val().unsqueeze();
        let mask = generate_autoregressive_mask(batch, CONTEXT, &x.device());
        let x = self
            .encoder
            .layers
            .iter()
            .fold(x, |x, block| block.forward(x, mask.clone()));
        self.head.forward(self.norm.forward(x))
    }
}
