//! A model's folder, as `transformers` writes and reads it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use burn::tensor::{DType, Device};
use burn_store::{FloatCastAdapter, ModuleSnapshot, SafetensorsStore};
use serde::Deserialize;
use serde_json::Value;
use tokenizers::Tokenizer;

use super::common::{Flags, digest_of_file, hub, read_text};
use super::net::{Net, Sizes};

const MODEL: &str = "distilbert/distilgpt2";
const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const WEIGHTS: &str = "model.safetensors";
/// What else `transformers` reads if it is there. Without the first, it would assume GPT-2's own special tokens.
const OPTIONAL: [&str; 7] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "generation_config.json",
];

pub struct Folder {
    path: PathBuf,
    config: Value,
    /// The files that are saved as they came, by name.
    copied: HashMap<&'static str, String>,
    pub sizes: Sizes,
    pub tokenizer: Tokenizer,
}

pub fn download() -> Result<PathBuf> {
    let fetched = hub::download(MODEL, &[CONFIG, TOKENIZER, WEIGHTS]);
    fetched.with_context(|| format!("cannot get {MODEL} (--model names a local copy)"))
}

fn in_file<T>(path: &Path, work: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    work(path).with_context(|| format!("cannot use {}", path.display()))
}

impl Folder {
    pub fn open(path: PathBuf) -> Result<Self> {
        ensure!(
            path.is_dir(),
            "{} is not a folder. --model takes one that has {CONFIG}, {TOKENIZER} and {WEIGHTS}",
            path.display()
        );
        let (config, sizes) = in_file(&path.join(CONFIG), |path| {
            let config: Value = serde_json::from_str(&read_text(path)?)?;
            let sizes = Sizes::of(&config)?;
            Ok((config, sizes))
        })?;
        let present = OPTIONAL.into_iter().filter(|name| path.join(name).exists());
        let read = |name| Ok((name, in_file(&path.join(name), read_text)?));
        let copied: HashMap<_, _> = present
            .chain([TOKENIZER])
            .map(read)
            .collect::<Result<_>>()?;
        let tokenizer = in_file(&path.join(TOKENIZER), |_| {
            tokenizers::from_str(&copied[TOKENIZER]).map_err(|error| anyhow!(error))
        })?;
        Ok(Self {
            path,
            config,
            copied,
            sizes,
            tokenizer,
        })
    }

    pub fn weights(&self) -> PathBuf {
        self.path.join(WEIGHTS)
    }

    /// In f32. GPT-2's linear layers have their weights as Burn's do, and not transposed.
    pub fn load(&self, device: &Device) -> Result<Net> {
        in_file(&self.weights(), |path| {
            let mut store = SafetensorsStore::from_file(path)
                .with_from_adapter(FloatCastAdapter::to(DType::F32))
                .with_key_remapping(r"^transformer\.", "")
                .with_key_remapping(r"(ln_\w)\.weight$", "$1.gamma")
                .with_key_remapping(r"(ln_\w)\.bias$", "$1.beta");
            let mut net = Net::new(&self.sizes, device);
            let unused = net.load_from(&mut store)?.unused;
            // Older files have the causal masks, and the tied head again.
            let is_known = |name: &str| {
                name.ends_with(".attn.bias")
                    || name.ends_with(".attn.masked_bias")
                    || name == "lm_head.weight"
            };
            let foreign = unused.iter().find(|it| !is_known(it));
            ensure!(
                foreign.is_none(),
                "it also has {:?}, for which {CONFIG} has no place",
                foreign.map_or("", |it| it)
            );
            Ok(net)
        })
    }

    /// Better now than after training. A run may replace the model that its `receipt` names.
    pub fn check_output(&self, output: &Path, receipt: Option<&Path>) -> Result<()> {
        in_file(output, |output| {
            std::fs::create_dir_all(output)?;
            ensure!(
                output.canonicalize()? != self.path.canonicalize()?,
                "the model comes from there. Choose another --output"
            );
            let is_own = receipt
                .and_then(|it| std::fs::read_to_string(it).ok())
                .is_some_and(|it| digest_of(output).is_ok_and(|found| found == it));
            let mut ours = [WEIGHTS, CONFIG, TOKENIZER].into_iter().chain(OPTIONAL);
            if let Some(name) = ours.find(|name| !is_own && output.join(name).exists()) {
                bail!("it has a {name} already. Choose another --output, or delete the folder");
            }
            Ok(tempfile::tempfile_in(output).map(drop)?)
        })
    }

    pub fn save(&self, net: &Net, output: &Path, receipt: Option<&Path>) -> Result<()> {
        in_file(output, |output| {
            let mut store = SafetensorsStore::from_file(output.join(WEIGHTS))
                .overwrite(true)
                .metadata("format", "pt")
                .with_key_remapping(r"\.gamma$", ".weight")
                .with_key_remapping(r"\.beta$", ".bias")
                .with_key_remapping(r"^", "transformer.");
            net.save_into(&mut store)?;
            if let Some(receipt) = receipt {
                std::fs::write(receipt, digest_of(output)?)?;
            }
            // `transformers` would otherwise round the weights to the type that they came in.
            let mut config = self.config.clone();
            for name in ["dtype", "torch_dtype"] {
                config
                    .get_mut(name)
                    .into_iter()
                    .for_each(|it| *it = "float32".into());
            }
            std::fs::write(output.join(CONFIG), serde_json::to_string_pretty(&config)?)?;
            for (name, text) in &self.copied {
                std::fs::write(output.join(name), text)?;
            }
            Ok(())
        })
    }
}

impl Sizes {
    fn of(config: &Value) -> Result<Self> {
        let implemented: [(&str, Value); 6] = [
            ("model_type", "gpt2".into()),
            ("activation_function", "gelu_new".into()),
            ("scale_attn_weights", true.into()),
            ("scale_attn_by_inverse_layer_idx", false.into()),
            ("add_cross_attention", false.into()),
            ("tie_word_embeddings", true.into()),
        ];
        for (name, expected) in implemented {
            let found = config.get(name).unwrap_or(&expected);
            // That is another name for the same function.
            let is_alias = expected == "gelu_new" && found == "gelu_pytorch_tanh";
            ensure!(
                *found == expected || is_alias,
                "its `{name}` is {found}, and this trainer has only {expected}"
            );
        }
        let sizes = Self::deserialize(config)?;
        let counts = [
            sizes.vocab_size,
            sizes.n_positions,
            sizes.n_embd,
            sizes.n_head,
            sizes.n_inner.unwrap_or(1),
        ];
        ensure!(
            counts.iter().all(|it| (1..1 << 24).contains(it)) && sizes.n_layer < 1 << 12,
            "a size is zero, or far too large"
        );
        ensure!(
            sizes.n_embd.is_multiple_of(sizes.n_head),
            "`n_head` does not divide `n_embd`"
        );
        let shares = [
            sizes.embd_pdrop,
            sizes.attn_pdrop,
            sizes.resid_pdrop,
            sizes.layer_norm_epsilon,
        ];
        ensure!(
            shares.iter().all(|it| (0.0..1.0).contains(it)),
            "a dropout or the epsilon is not from 0 to below 1"
        );
        Ok(sizes)
    }
}

/// Where a run with checkpoints notes which model it has saved.
pub fn receipt(flags: &Flags) -> Option<PathBuf> {
    Some(flags.checkpoint.as_ref()?.join("output.sha256"))
}

fn digest_of(folder: &Path) -> Result<String> {
    Ok(digest_of_file("--output", &folder.join(WEIGHTS))?.1)
}
