//! A Llama from the drop-in layers. The fields have the names that its checkpoints use.

use std::f32::consts::TAU;

use burn::module::{Lora, Module, ModuleMapper, Param, ParamGroup};
use burn::nn::{DropoutConfig, Initializer};
use burn::tensor::ops::AttentionModuleOptions;
use burn::tensor::{DType, Device, FloatDType, Int, Tensor, TensorData};
use burn_amp::activations::{Dropout, gated_silu};
use burn_amp::layers::{
    Linear, LinearConfig, RotaryEncoding, RotaryEncodingConfig, attention_with_dropout,
};
use burn_amp::{CrossEntropyLoss, Embedding, EmbeddingConfig, recompute};
use burn_safe_norm::{RmsNorm, RmsNormConfig};
use serde::Deserialize;

/// What counts of `config.json`. A setting that is missing has the value that `transformers` gives it.
#[derive(Deserialize)]
#[serde(default)]
pub struct Sizes {
    pub vocab_size: usize,
    pub max_position_embeddings: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: Option<usize>,
    pub head_dim: Option<usize>,
    pub rms_norm_eps: f64,
    pub attention_dropout: f64,
    pub attention_bias: bool,
    pub mlp_bias: bool,
    pub tie_word_embeddings: bool,
    pub rope_theta: f32,
    #[serde(skip)]
    pub stretch: Option<Stretch>,
}

impl Default for Sizes {
    fn default() -> Self {
        Self {
            vocab_size: 32_000,
            max_position_embeddings: 2048,
            hidden_size: 4096,
            intermediate_size: 11_008,
            num_hidden_layers: 32,
            num_attention_heads: 32,
            num_key_value_heads: None,
            head_dim: None,
            rms_norm_eps: 1e-6,
            attention_dropout: 0.0,
            attention_bias: false,
            mlp_bias: false,
            tie_word_embeddings: false,
            rope_theta: 10_000.0,
            stretch: None,
        }
    }
}

impl Sizes {
    pub fn key_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn depth(&self) -> usize {
        self.head_dim
            .unwrap_or(self.hidden_size / self.num_attention_heads)
    }
}

/// How Llama 3 slows the encoding's long waves down.
#[derive(Deserialize)]
pub struct Stretch {
    factor: f32,
    low_freq_factor: f32,
    high_freq_factor: f32,
    original_max_position_embeddings: f32,
}

impl Stretch {
    /// A pair that turns often within the original length keeps its rate. One that turns seldom is slowed by the whole factor.
    fn apply(&self, rates: Tensor<1>) -> Tensor<1> {
        let turns = rates.clone() * (self.original_max_position_embeddings / TAU);
        let kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor);
        rates * (kept.clamp(0.0, 1.0) * (1.0 - 1.0 / self.factor) + 1.0 / self.factor)
    }
}

#[derive(Module, Debug)]
pub struct Net {
    embed_tokens: Embedding,
    layers: Vec<Block>,
    norm: RmsNorm,
    /// Without it, the table serves as the head.
    lm_head: Option<Linear>,
    recomputes: bool,
}

#[derive(Module, Debug)]
struct Block {
    self_attn: Attention,
    mlp: FeedForward,
    input_layernorm: RmsNorm,
    post_attention_layernorm: RmsNorm,
}

#[derive(Module, Debug)]
struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    rotary: RotaryEncoding,
    dropout: Dropout,
    depth: usize,
}

#[derive(Module, Debug)]
struct FeedForward {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
}

impl Net {
    /// For sequences up to this `length`. If it `recomputes`, the backward pass keeps only each block's input.
    pub fn new(sizes: &Sizes, length: usize, recomputes: bool, device: &Device) -> Self {
        let (width, inner, depth) = (sizes.hidden_size, sizes.intermediate_size, sizes.depth());
        let [queries, keys] = [sizes.num_attention_heads, sizes.key_heads()].map(|it| it * depth);
        let fill = || Initializer::Normal {
            mean: 0.0,
            std: 0.02,
        };
        let linear = |from, to, bias| {
            LinearConfig::new(from, to)
                .with_bias(bias)
                .with_initializer(fill())
                .init(device)
        };
        let norm = || {
            RmsNormConfig::new(width)
                .with_epsilon(sizes.rms_norm_eps)
                .init(device)
        };
        let rotary = RotaryEncodingConfig::new(length, depth)
            .with_theta(sizes.rope_theta)
            .with_split_halves(true);
        let rotary = match &sizes.stretch {
            Some(stretch) => rotary.init_with_frequency_scaling(|it| stretch.apply(it), device),
            None => rotary.init(device),
        };
        let block = |_| Block {
            self_attn: Attention {
                q_proj: linear(width, queries, sizes.attention_bias),
                k_proj: linear(width, keys, sizes.attention_bias),
                v_proj: linear(width, keys, sizes.attention_bias),
                o_proj: linear(queries, width, sizes.attention_bias),
                rotary: rotary.clone(),
                dropout: DropoutConfig::new(sizes.attention_dropout).init().into(),
                depth,
            },
            mlp: FeedForward {
                gate_proj: linear(width, inner, sizes.mlp_bias),
                up_proj: linear(width, inner, sizes.mlp_bias),
                down_proj: linear(inner, width, sizes.mlp_bias),
            },
            input_layernorm: norm(),
            post_attention_layernorm: norm(),
        };
        Self {
            embed_tokens: EmbeddingConfig::new(sizes.vocab_size, width)
                .with_initializer(fill())
                .init(device),
            layers: (0..sizes.num_hidden_layers).map(block).collect(),
            norm: norm(),
            lm_head: (!sizes.tie_word_embeddings).then(|| linear(width, sizes.vocab_size, false)),
            recomputes,
        }
    }

    /// Freezes all weights, and gives each linear layer of the blocks an adapter.
    pub fn with_adapters(self, rank: usize, seed: u64) -> Self {
        let lora = Lora::new(rank, 2.0 * rank as f64).set_dtype(FloatDType::F32);
        let adapted = self.apply_lora(lora.set_param_group(ParamGroup::from_predicate("_proj.")));
        adapted.map(&mut FirstFactors {
            count: seed << 40,
            is_next: false,
        })
    }

    /// From `[batch, length]` to `[batch, length, width]`.
    pub fn hidden(&self, tokens: Tensor<2, Int>) -> Tensor<3> {
        let through = |x, block: &Block| match self.recomputes {
            true => recompute(block, x, Block::forward),
            false => block.forward(x),
        };
        let x = self.embed_tokens.forward(tokens);
        self.norm.forward(self.layers.iter().fold(x, through))
    }

    /// Of shape `[width, vocabulary]`.
    pub fn head(&self) -> Tensor<2> {
        let tied = || self.embed_tokens.weight.val().transpose();
        self.lm_head
            .as_ref()
            .map_or_else(tied, |it| it.weight.val())
    }

    /// Of rows of [`hidden`](Self::hidden).
    pub fn loss(&self, hidden: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1> {
        CrossEntropyLoss::new(None, &hidden.device()).forward_linear(
            hidden,
            self.head(),
            None,
            targets,
        )
    }
}

impl Block {
    fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        let x = x.clone() + self.self_attn.forward(self.input_layernorm.forward(x));
        let (mlp, normed) = (&self.mlp, self.post_attention_layernorm.forward(x.clone()));
        let inner = gated_silu(
            mlp.gate_proj.forward(normed.clone()),
            mlp.up_proj.forward(normed),
        );
        x + mlp.down_proj.forward(inner)
    }
}

impl Attention {
    fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        let [query, key, value] = [&self.q_proj, &self.k_proj, &self.v_proj].map(|layer| {
            let all = layer.forward(x.clone());
            let [batch, length, width] = all.dims();
            all.reshape([batch, length, width / self.depth, self.depth])
                .swap_dims(1, 2)
        });
        let [query, key] = [query, key].map(|it| self.rotary.forward(it));
        let causal = AttentionModuleOptions {
            is_causal: true,
            ..Default::default()
        };
        let mixed = attention_with_dropout(query, key, value, None, None, causal, &self.dropout);
        self.o_proj.forward(mixed.swap_dims(1, 2).flatten(2, 3))
    }
}

/// Fills each adapter's first factor evenly up to 1 over the root of its rows. The numbers are SplitMix64's of a running count, so they
/// are the same on every device, and `in_pytorch.py` can make them too.
struct FirstFactors {
    count: u64,
    is_next: bool,
}

impl FirstFactors {
    /// From -1 to 1.
    fn draw(&mut self) -> f32 {
        self.count = self.count.wrapping_add(1);
        let word = self.count.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (word >> 40) as f32 / 2f32.powi(23) - 1.0
    }
}

impl ModuleMapper for FirstFactors {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.is_next = name == "a";
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if !self.is_next {
            return param;
        }
        param.map(|old| {
            let (shape, root) = (old.shape(), (old.dims()[0] as f32).sqrt());
            let values = (0..shape.num_elements()).map(|_| self.draw() / root);
            let data = TensorData::new(values.collect(), shape);
            Tensor::from_data(data, (&old.device(), DType::F32)).require_grad()
        })
    }
}
