use burn::module::Module;
use burn::nn::transformer::TransformerEncoderConfig;
use burn::nn::{Linear, LinearConfig};
use burn::tensor::{Device, Int, Tensor};
use burn_amp::{Embedding, EmbeddingConfig};
use burn_safe_norm::{LayerNorm, LayerNormConfig};

use super::encoder::Encoder;

/// The characters that a prediction sees.
pub const CONTEXT: usize = 32;
const WIDTH: usize = 48;
const HEADS: usize = 4;
const LAYERS: usize = 2;

/// Small enough for a software adapter.
#[derive(Module, Debug)]
pub struct Net {
    tokens: Embedding,
    positions: Embedding,
    encoder: Encoder,
    norm: LayerNorm,
    head: Linear,
}

impl Net {
    pub fn new(alphabet: usize, device: &Device) -> Self {
        let sizes = TransformerEncoderConfig::new(WIDTH, 4 * WIDTH, HEADS, LAYERS);
        Self {
            tokens: EmbeddingConfig::new(alphabet, WIDTH).init(device),
            positions: EmbeddingConfig::new(CONTEXT, WIDTH).init(device),
            encoder: Encoder::new(&sizes.with_dropout(0.0), device),
            norm: LayerNormConfig::new(WIDTH).init(device),
            head: LinearConfig::new(WIDTH, alphabet).init(device),
        }
    }

    /// From `[batch, CONTEXT]` to `[batch, CONTEXT, alphabet]`.
    pub fn forward(&self, tokens: Tensor<2, Int>) -> Tensor<3> {
        let x = self.tokens.forward(tokens) + self.positions.weight.val().unsqueeze();
        self.head
            .forward(self.norm.forward(self.encoder.forward(x)))
    }
}
