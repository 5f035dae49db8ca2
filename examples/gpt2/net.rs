//! GPT-2 from the drop-in layers. The fields have the names that its checkpoints use.

use burn::module::Module;
use burn::nn::{DropoutConfig, Linear, LinearConfig};
use burn::tensor::module::linear;
use burn::tensor::{Device, Int, Tensor};
use burn_amp::activations::{Dropout, Gelu, softmax};
use burn_amp::{Embedding, EmbeddingConfig};
use burn_safe_norm::{LayerNorm, LayerNormConfig};
use serde::Deserialize;

/// The score of a later position. It fits in f16, and is far below the scores of any GPT-2.
const HIDDEN: f32 = -3e4;

/// What counts of `config.json`.
#[derive(Deserialize)]
pub struct Sizes {
    pub vocab_size: usize,
    pub n_positions: usize,
    pub n_embd: usize,
    pub n_layer: usize,
    pub n_head: usize,
    pub n_inner: Option<usize>,
    pub layer_norm_epsilon: f64,
    pub embd_pdrop: f64,
    pub attn_pdrop: f64,
    pub resid_pdrop: f64,
}

#[derive(Module, Debug)]
pub struct Net {
    /// It also turns the last layer's output into logits.
    wte: Embedding,
    wpe: Embedding,
    h: Vec<Block>,
    ln_f: LayerNorm,
    dropout: Dropout,
}

#[derive(Module, Debug)]
struct Block {
    ln_1: LayerNorm,
    attn: Attention,
    ln_2: LayerNorm,
    mlp: FeedForward,
    dropout: Dropout,
}

#[derive(Module, Debug)]
struct Attention {
    /// Queries, keys and values, side by side.
    c_attn: Linear,
    c_proj: Linear,
    dropout: Dropout,
    heads: usize,
}

#[derive(Module, Debug)]
struct FeedForward {
    c_fc: Linear,
    gelu: Gelu,
    c_proj: Linear,
}

impl Net {
    pub fn new(sizes: &Sizes, device: &Device) -> Self {
        let (width, inner) = (sizes.n_embd, sizes.n_inner.unwrap_or(4 * sizes.n_embd));
        let linear = |from, to| LinearConfig::new(from, to).init(device);
        let norm = || {
            LayerNormConfig::new(width)
                .with_epsilon(sizes.layer_norm_epsilon)
                .init(device)
        };
        let dropout = |share| DropoutConfig::new(share).init().into();
        let block = |_| Block {
            ln_1: norm(),
            attn: Attention {
                c_attn: linear(width, 3 * width),
                c_proj: linear(width, width),
                dropout: dropout(sizes.attn_pdrop),
                heads: sizes.n_head,
            },
            ln_2: norm(),
            mlp: FeedForward {
                c_fc: linear(width, inner),
                gelu: Gelu::new_approximate(),
                c_proj: linear(inner, width),
            },
            dropout: dropout(sizes.resid_pdrop),
        };
        Self {
            wte: EmbeddingConfig::new(sizes.vocab_size, width).init(device),
            wpe: EmbeddingConfig::new(sizes.n_positions, width).init(device),
            h: (0..sizes.n_layer).map(block).collect(),
            ln_f: norm(),
            dropout: dropout(sizes.embd_pdrop),
        }
    }

    /// From `[batch, length]` to `[batch, length, width]`.
    pub fn hidden(&self, tokens: Tensor<2, Int>) -> Tensor<3> {
        let [_, length] = tokens.dims();
        let x = self.wte.forward(tokens) + self.wpe.weight.val().narrow(0, 0, length).unsqueeze();
        let bias = Tensor::<2>::ones([length, length], (&x.device(), x.dtype())).triu(1) * HIDDEN;
        let bias = bias.unsqueeze();
        let x = self.h.iter().fold(self.dropout.forward(x), |x, block| {
            block.forward(x, bias.clone())
        });
        self.ln_f.forward(x)
    }

    /// From rows of [`hidden`](Self::hidden) to `[rows, vocabulary]`.
    pub fn logits(&self, hidden: Tensor<2>) -> Tensor<2> {
        linear(hidden, self.wte.weight.val().transpose(), None)
    }
}

impl Block {
    fn forward(&self, x: Tensor<3>, bias: Tensor<4>) -> Tensor<3> {
        let x = x.clone()
            + self
                .dropout
                .forward(self.attn.forward(self.ln_1.forward(x), bias));
        let inner = self
            .mlp
            .gelu
            .forward(self.mlp.c_fc.forward(self.ln_2.forward(x.clone())));
        x + self.dropout.forward(self.mlp.c_proj.forward(inner))
    }
}

impl Attention {
    fn forward(&self, x: Tensor<3>, bias: Tensor<4>) -> Tensor<3> {
        let shape @ [batch, length, width] = x.dims();
        let (heads, all) = (
            [batch, length, self.heads, width / self.heads],
            self.c_attn.forward(x),
        );
        let [query, key, value] = [0, 1, 2].map(|at| {
            all.clone()
                .narrow(2, at * width, width)
                .reshape(heads)
                .swap_dims(1, 2)
        });
        // Dividing afterwards would be too late for f16's range.
        let scores = (query / (heads[3] as f32).sqrt()).matmul(key.transpose());
        let weights = self.dropout.forward(softmax(scores + bias, 3));
        self.c_proj
            .forward(weights.matmul(value).swap_dims(1, 2).reshape(shape))
    }
}
