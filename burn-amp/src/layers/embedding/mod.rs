use burn::config::Config;
use burn::module::{Module, Param};
use burn::nn::{self, Initializer};
use burn::tensor::module::embedding;
use burn::tensor::{DType, Device, Int, Tensor};

/// Settings of an [`Embedding`], as Burn's config has them.
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct EmbeddingConfig {
    /// The number of rows.
    pub n_embedding: usize,
    /// The length of a row.
    pub d_model: usize,
    /// How the table is filled. Default: from the standard normal distribution.
    #[config(default = "nn::EmbeddingConfig::new(0, 0).initializer")]
    pub initializer: Initializer,
}

impl EmbeddingConfig {
    /// The layer, with the values that Burn's would have.
    pub fn init(&self, device: &Device) -> Embedding {
        let config = nn::EmbeddingConfig::new(self.n_embedding, self.d_model);
        config
            .with_initializer(self.initializer.clone())
            .init(device)
            .into()
    }
}

/// Burn's `Embedding`, with a gradient that is summed in f32 and rounded once. Burn's own sums in the
/// table's type, where a frequent token's gradient soon stops growing.
///
/// While a half-precision table is trained, each forward pass keeps an f32 copy of it until the backward pass.
#[derive(Module)]
#[non_exhaustive]
pub struct Embedding {
    /// The table, of shape `[n_embedding, d_model]`.
    pub weight: Param<Tensor<2>>,
}

impl From<nn::Embedding> for Embedding {
    fn from(nn::Embedding { weight }: nn::Embedding) -> Self {
        Self { weight }
    }
}

impl Embedding {
    /// From indices of shape `[batch, length]` to rows of shape `[batch, length, d_model]`.
    pub fn forward(&self, input: Tensor<2, Int>) -> Tensor<3> {
        let table = self.weight.val();
        match table.dtype() {
            half @ (DType::F16 | DType::BF16) if table.is_tracked() => {
                embedding(table.cast(DType::F32), input).cast(half)
            }
            _ => embedding(table, input),
        }
    }
}
