//! A model's folder, as `transformers` writes and reads it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use burn::tensor::{DType, Device};
use burn_store::{ModuleSnapshot, SafetensorsStore};
use serde_json::Value;
use tokenizers::Tokenizer;

use super::common::{Flags, digest_of_file, hub, read_text};
use super::family::Family;
use super::weights::{INDEX, WHOLE as WEIGHTS, Weights, in_file};

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
/// What else `transformers` reads if it is there. Without the first, it would assume its family's usual special tokens.
const OPTIONAL: [&str; 7] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "generation_config.json",
];

pub struct Folder<F> {
    path: PathBuf,
    config: Value,
    /// The files that are saved as they came, by name.
    copied: HashMap<&'static str, String>,
    pub family: F,
    pub weights: Weights,
    pub tokenizer: Tokenizer,
}

/// With those of the optional files that the saved model needs.
pub fn download((model, others): (&str, &[&str])) -> Result<PathBuf> {
    let fetched = hub::download(model, &[&[CONFIG, TOKENIZER, WEIGHTS], others].concat());
    fetched.with_context(|| format!("cannot get {model} (--model names a local copy)"))
}

impl<F: Family> Folder<F> {
    pub fn open(path: PathBuf, family: impl FnOnce(&Value) -> Result<F>) -> Result<Self> {
        ensure!(
            path.is_dir(),
            "{} is not a folder. --model takes one that has {CONFIG}, {TOKENIZER} and {WEIGHTS}",
            path.display()
        );
        let (config, family) = in_file(&path.join(CONFIG), |path| {
            let config: Value = serde_json::from_str(&read_text(path)?)?;
            let family = family(&config)?;
            Ok((config, family))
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
            weights: Weights::of(&path)?,
            path,
            config,
            copied,
            family,
            tokenizer,
        })
    }

    /// For sequences up to this `length`. The weights are f32, unless the type that they come in `stays`.
    pub fn load(
        &self,
        length: usize,
        device: &Device,
        stays: impl Fn(DType) -> bool,
    ) -> Result<F::Net> {
        let mut net = self.family.net(length, device);
        self.weights.load::<F>(&mut net, stays)?;
        Ok(net)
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
            let mut ours = [WEIGHTS, INDEX, CONFIG, TOKENIZER]
                .into_iter()
                .chain(OPTIONAL);
            if let Some(name) = ours.find(|name| !is_own && output.join(name).exists()) {
                bail!("it has a {name} already. Choose another --output, or delete the folder");
            }
            Ok(tempfile::tempfile_in(output).map(drop)?)
        })
    }

    pub fn save(&self, net: &F::Net, output: &Path, receipt: Option<&Path>) -> Result<()> {
        in_file(output, |output| {
            let store = SafetensorsStore::from_file(output.join(WEIGHTS)).overwrite(true);
            net.save_into(&mut F::writing(store.metadata("format", "pt")))?;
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

/// Where a run with checkpoints notes which model it has saved.
pub fn receipt(flags: &Flags) -> Option<PathBuf> {
    Some(flags.checkpoint.as_ref()?.join("output.sha256"))
}

fn digest_of(folder: &Path) -> Result<String> {
    Ok(digest_of_file("--output", &folder.join(WEIGHTS))?.1)
}
