use burn::module::Module;
use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::tensor::{Device, Int, Tensor};

/// The characters that a prediction sees.
pub const CONTEXT: usize = 32;
const WIDTH: usize = 48;

/// Burn's stock layers, small enough for a software adapter. Nothing in it knows about precision.
#[derive(Module, Debug)]
pub struct Net {
    tokens: Embedding,
    positions: Embedding,
    encoder: TransformerEncoder,
    norm: LayerNorm,
    head: Linear,
}

impl Net {
    pub fn new(alphabet: usize, device: &Device) -> Self {
        let encoder = TransformerEncoderConfig::new(WIDTH, 4 * WIDTH, 4, 2);
        Self {
            tokens: EmbeddingConfig::new(alphabet, WIDTH).init(device),
            positions: EmbeddingConfig::new(CONTEXT, WIDTH).init(device),
            encoder: encoder.with_dropout(0.0).with_norm_first(true).init(device),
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
            .forward(TransformerEncoderInput::new(x).mask_attn(mask));
        self.head.forward(self.norm.forward(x))
    }
}
