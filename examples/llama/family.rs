//! A Llama's settings and files.

use anyhow::{Context, Result, bail, ensure};
use burn::tensor::{Device, Int, Tensor};
use burn_store::{BurnToPyTorchAdapter, ModuleAdapter, PyTorchToBurnAdapter, SafetensorsStore};
use serde::Deserialize;
use serde_json::Value;

use super::net::{Net, Sizes, Stretch};
use super::pretrained::{Extent, Family, expect_ranges, expect_settings};

impl Sizes {
    /// With this `dropout` in place of the model's own.
    pub fn of(config: &Value, dropout: Option<f64>) -> Result<Self> {
        expect_settings(
            config,
            &[
                ("model_type", &["llama".into()]),
                ("hidden_act", &["silu".into(), "swish".into()]),
                ("rope_interleaved", &[false.into()]),
                ("quantization_config", &[Value::Null]),
            ],
        )?;
        let mut it = Self::deserialize(config)?;
        it.attention_dropout = dropout.unwrap_or(it.attention_dropout);
        // Since version 5, `transformers` has all of the encoding's settings in one place.
        let names = ["rope_parameters", "rope_scaling"];
        if let Some(rope) = names
            .into_iter()
            .map(|name| &config[name])
            .find(|it| !it.is_null())
        {
            it.rope_theta = rope["rope_theta"]
                .as_f64()
                .map_or(it.rope_theta, |it| it as f32);
            it.stretch = match rope["rope_type"].as_str().or(rope["type"].as_str()) {
                None | Some("default") => None,
                Some("llama3") => Some(
                    Stretch::deserialize(rope).context("in the settings of its rotary encoding")?,
                ),
                Some(other) => bail!(
                    "its `rope_type` is {other:?}, and this trainer has only \"default\" and \"llama3\""
                ),
            };
        }

        let counts = [
            it.vocab_size,
            it.max_position_embeddings,
            it.hidden_size,
            it.intermediate_size,
        ];
        let heads = [
            it.num_attention_heads,
            it.key_heads(),
            it.head_dim.unwrap_or(1),
        ];
        let shares = [it.attention_dropout, it.rms_norm_eps];
        expect_ranges(
            &[&counts[..], &heads].concat(),
            it.num_hidden_layers,
            &shares,
        )?;
        ensure!(
            it.num_attention_heads.is_multiple_of(it.key_heads()),
            "`num_key_value_heads` does not divide `num_attention_heads`"
        );
        ensure!(
            it.depth() > 0 && it.depth().is_multiple_of(2),
            "a head has {} values, which is 0 or odd",
            it.depth()
        );
        ensure!(
            it.rope_theta > 0.0 && it.rope_theta.is_finite(),
            "`rope_theta` is not a positive number"
        );
        Ok(it)
    }
}

pub struct Llama {
    pub sizes: Sizes,
    /// Of LoRA's adapters.
    pub rank: Option<usize>,
    pub recomputes: bool,
}

impl Family for Llama {
    type Net = Net;

    fn extent(&self) -> Extent {
        Extent {
            vocabulary: self.sizes.vocab_size,
            positions: self.sizes.max_position_embeddings,
            width: self.sizes.hidden_size,
        }
    }

    fn net(&self, length: usize, device: &Device) -> Net {
        Net::new(&self.sizes, length, self.recomputes, device)
    }

    fn reading(store: SafetensorsStore, cast: impl ModuleAdapter + 'static) -> SafetensorsStore {
        let store = store.with_from_adapter(PyTorchToBurnAdapter.chain(cast));
        store.with_key_remapping(r"^model\.", "")
    }

    fn writing(store: SafetensorsStore) -> SafetensorsStore {
        let store = store.with_to_adapter(BurnToPyTorchAdapter);
        store.with_key_remapping(r"^(embed_tokens|layers|norm)\.", "model.$1.")
    }

    /// Older files have the frequencies, and a tied head again.
    fn is_spare(name: &str) -> bool {
        name.ends_with(".rotary_emb.inv_freq") || name == "lm_head.weight"
    }

    fn hidden(net: &Net, tokens: Tensor<2, Int>) -> Tensor<3> {
        net.hidden(tokens)
    }

    fn logits(net: &Net, hidden: Tensor<2>) -> Tensor<2> {
        hidden.matmul(net.head())
    }

    fn loss(net: &Net, hidden: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1> {
        net.loss(hidden, targets)
    }

    fn has_adapters(&self) -> bool {
        self.rank.is_some()
    }

    fn adapted(&self, net: Net, seed: u64) -> Net {
        self.rank
            .into_iter()
            .fold(net, |net, rank| net.with_adapters(rank, seed))
    }
}
