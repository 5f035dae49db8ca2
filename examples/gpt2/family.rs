//! GPT-2's settings and files.

use anyhow::{Result, ensure};
use burn::tensor::{Device, Int, Tensor};
use burn_store::{ModuleAdapter, SafetensorsStore};
use serde::Deserialize;
use serde_json::Value;

use super::net::{Net, Sizes};
use super::pretrained::{Extent, Family, expect_ranges, expect_settings};

impl Sizes {
    /// With this `dropout` in place of the model's own.
    pub fn of(config: &Value, dropout: Option<f64>) -> Result<Self> {
        expect_settings(
            config,
            &[
                ("model_type", &["gpt2".into()]),
                (
                    "activation_function",
                    &["gelu_new".into(), "gelu_pytorch_tanh".into()],
                ),
                ("scale_attn_weights", &[true.into()]),
                ("scale_attn_by_inverse_layer_idx", &[false.into()]),
                ("add_cross_attention", &[false.into()]),
                ("tie_word_embeddings", &[true.into()]),
            ],
        )?;
        let mut it = Self::deserialize(config)?;
        if let Some(share) = dropout {
            [it.embd_pdrop, it.attn_pdrop, it.resid_pdrop] = [share; 3];
        }
        let counts = [
            it.vocab_size,
            it.n_positions,
            it.n_embd,
            it.n_head,
            it.n_inner.unwrap_or(1),
        ];
        let shares = [
            it.embd_pdrop,
            it.attn_pdrop,
            it.resid_pdrop,
            it.layer_norm_epsilon,
        ];
        expect_ranges(&counts, it.n_layer, &shares)?;
        ensure!(
            it.n_embd.is_multiple_of(it.n_head),
            "`n_head` does not divide `n_embd`"
        );
        Ok(it)
    }
}

impl Family for Sizes {
    type Net = Net;

    fn extent(&self) -> Extent {
        Extent {
            vocabulary: self.vocab_size,
            positions: self.n_positions,
            width: self.n_embd,
        }
    }

    fn net(&self, _: usize, device: &Device) -> Net {
        Net::new(self, device)
    }

    /// Its linear layers have their weights as Burn's do, and not transposed.
    fn reading(store: SafetensorsStore, cast: impl ModuleAdapter + 'static) -> SafetensorsStore {
        store
            .with_from_adapter(cast)
            .with_key_remapping(r"^transformer\.", "")
            .with_key_remapping(r"(ln_\w)\.weight$", "$1.gamma")
            .with_key_remapping(r"(ln_\w)\.bias$", "$1.beta")
    }

    fn writing(store: SafetensorsStore) -> SafetensorsStore {
        store
            .with_key_remapping(r"\.gamma$", ".weight")
            .with_key_remapping(r"\.beta$", ".bias")
            .with_key_remapping(r"^", "transformer.")
    }

    /// Older files have the causal masks, and the tied head again.
    fn is_spare(name: &str) -> bool {
        name.ends_with(".attn.bias")
            || name.ends_with(".attn.masked_bias")
            || name == "lm_head.weight"
    }

    fn hidden(net: &Net, tokens: Tensor<2, Int>) -> Tensor<3> {
        net.hidden(tokens)
    }

    fn logits(net: &Net, hidden: Tensor<2>) -> Tensor<2> {
        net.logits(hidden)
    }
}
