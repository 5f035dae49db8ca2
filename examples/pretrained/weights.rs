//! A model's weights, in one safetensors file or in several with an index.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use burn::tensor::DType;
use burn_store::{FloatCastAdapter, ModuleSnapshot, ModuleStore, SafetensorsStore};
use serde::Deserialize;

use super::Family;
use super::common::{digest, digest_of_file, read_text};

pub const WHOLE: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";

pub fn in_file<T>(path: &Path, work: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    work(path).with_context(|| format!("cannot use {}", path.display()))
}

pub struct Weights {
    files: Vec<PathBuf>,
    /// The SHA-256 of the one file, or that of all files' digests.
    pub digest: String,
}

impl Weights {
    pub fn of(folder: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: HashMap<String, PathBuf>,
        }

        let mut names = BTreeSet::from([WHOLE.into()]);
        if !folder.join(WHOLE).exists() && folder.join(INDEX).exists() {
            names = in_file(&folder.join(INDEX), |path| {
                let index: Index = serde_json::from_str(&read_text(path)?)?;
                let names: BTreeSet<_> = index.weight_map.into_values().collect();
                let is_bare = |it: &PathBuf| it.file_name() == Some(it.as_os_str());
                ensure!(
                    !names.is_empty() && names.iter().all(is_bare),
                    "it must name files of its own folder"
                );
                Ok(names)
            })?;
        }
        let files: Vec<_> = names.iter().map(|it| folder.join(it)).collect();
        let digests = files.iter().map(|it| Ok(digest_of_file("--model", it)?.1));
        let digest = match &digests.collect::<Result<Vec<_>>>()?[..] {
            [one] => one.clone(),
            several => digest("--model", &[several.concat().as_bytes()]).1,
        };
        Ok(Self { files, digest })
    }

    /// Gives `net` the weights in f32, or in the type of their file if that `stays`.
    pub fn load<F: Family>(&self, net: &mut F::Net, stays: impl Fn(DType) -> bool) -> Result<()> {
        let (mut applied, mut missing) = (HashSet::new(), Vec::new());
        for file in &self.files {
            in_file(file, |path| {
                let mut plain = SafetensorsStore::from_file(path);
                let types: HashSet<_> = plain
                    .get_all_tensors()?
                    .values()
                    .map(|it| it.dtype)
                    .collect();
                let own = types
                    .iter()
                    .copied()
                    .find(|it| types.len() == 1 && stays(*it));
                let cast = FloatCastAdapter::to(own.unwrap_or(DType::F32));
                let mut store =
                    F::reading(SafetensorsStore::from_file(path), cast).allow_partial(true);
                let result = net.load_from(&mut store)?;
                if let Some(name) = result.unused.iter().find(|it| !F::is_spare(it)) {
                    bail!("it also has {name:?}, for which config.json has no place");
                }
                applied.extend(result.applied);
                missing.extend(result.missing);
                Ok(())
            })?;
        }
        match missing
            .into_iter()
            .find(|(name, _)| !applied.contains(name))
        {
            Some((name, _)) => in_file(&self.files[0], |_| {
                bail!("the weights lack {name:?}, which config.json calls for")
            }),
            None => Ok(()),
        }
    }
}
