//! The checkpoint folder, and what the trainers save beside the model.

use std::cell::Cell;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use burn::module::Module;
use burn::tensor::Device;
use burn_amp::{Distributed, Error};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use super::Flags;
use super::batches::Position;
use super::optimizer::Optimizer;
use super::program::say;
use super::signals;

const FILE: &str = "checkpoint.bpk";
const BEFORE_DIVERGENCE: &str = "before-divergence.bpk";
const VERSION: u32 = 1;

/// How far a run has come in its data.
#[derive(Clone, Serialize, Deserialize)]
pub struct Place {
    pub version: u32,
    pub data: String,
    pub seed: u64,
    pub position: Position,
    pub norm_fallbacks: u64,
    /// Checkpoints up to format version 2 have none.
    #[serde(default)]
    pub digests: Vec<Digest>,
}

/// What a run rests on, by the flag that names it, and a SHA-256 of that.
pub type Digest = (String, String);

pub fn digest(flag: &str, parts: &[&[u8]]) -> Digest {
    let hasher = parts.iter().fold(Sha256::new(), Sha256::chain_update);
    (flag.to_owned(), format!("{:x}", hasher.finalize()))
}

pub fn digest_of_file(flag: &str, path: &Path) -> Result<Digest> {
    let mut hasher = Sha256::new();
    let copied = File::open(path).and_then(|mut file| std::io::copy(&mut file, &mut hasher));
    copied.with_context(|| format!("cannot read {}", path.display()))?;
    Ok((flag.to_owned(), format!("{:x}", hasher.finalize())))
}

impl Place {
    pub fn beginning(data: String, digests: Vec<Digest>, seed: u64) -> Self {
        Self {
            version: VERSION,
            data,
            seed,
            position: Position::default(),
            norm_fallbacks: 0,
            digests,
        }
    }
}

pub struct Checkpoints {
    pub path: PathBuf,
    pub exists: bool,
    /// The file is that of a run that has diverged.
    spoiled: Cell<bool>,
}

impl Checkpoints {
    /// From here on, a signal asks the run to save and stop.
    pub fn open(flags: &Flags, devices: &[Device]) -> Result<Option<Self>> {
        let Some(folder) = &flags.checkpoint else {
            return Ok(None);
        };
        let unusable = || format!("cannot keep checkpoints in {}", folder.display());
        std::fs::create_dir_all(folder).with_context(unusable)?;
        // Better now than after the first hundred steps.
        tempfile::tempfile_in(folder).with_context(unusable)?;

        let path = folder.join(FILE);
        let exists = path.try_exists().with_context(unusable)?;
        ensure!(
            flags.resume || !exists,
            "{} holds a run already. Pass --resume to continue it, or choose another folder",
            path.display()
        );
        if flags.resume && !exists {
            say(format_args!(
                "warning: there is nothing to resume, since {} does not exist. Starting at step 0",
                path.display()
            ));
        }
        signals::handle(devices)?;
        Ok(Some(Self {
            path,
            exists,
            spoiled: Cell::new(false),
        }))
    }

    /// The weights of a run that diverged may be spoiled, so they must not be the only ones left.
    pub fn before_saving(&self, diverged: bool) -> Result<()> {
        let kept = self.path.with_file_name(BEFORE_DIVERGENCE);
        if !self.spoiled.replace(diverged) && diverged && self.path.exists() {
            std::fs::copy(&self.path, &kept)
                .with_context(|| format!("cannot write {}", kept.display()))?;
            say(format_args!(
                "note: the previous checkpoint is kept as {}",
                kept.display()
            ));
        }
        Ok(())
    }

    /// Loads the checkpoint if there is one, and moves `place` from the beginning to where it was saved.
    pub fn resume<N: Module>(
        &self,
        place: &mut Place,
        samples: usize,
        model: &mut Distributed<N>,
        optim: &mut Optimizer,
    ) -> Result<()> {
        if !self.exists {
            return Ok(());
        }
        let saved = match model.load_checkpoint::<Place>(&self.path, optim) {
            Err(error) if error.to_string().contains("AveragedFusedOptimizer") => {
                return Err(error).context("--ema cannot be added or left out when a run resumes");
            }
            loaded => loaded?,
        };
        let file = self.path.display();
        ensure!(
            saved.version == VERSION,
            "{file} is from a newer release of this trainer"
        );
        ensure!(
            saved.data == place.data && saved.position.offset < samples,
            "{file} is from a run on {}, and this one is on {}",
            saved.data,
            place.data
        );
        if let Some((flag, _)) = saved.digests.iter().find(|it| !place.digests.contains(it)) {
            bail!("{file} is from a run with another {flag}");
        }
        ensure!(
            saved.seed == place.seed,
            "{file} is from a run with --seed {}",
            saved.seed
        );

        if let Err(Error::Diverged(divergence)) = model.scaler().check() {
            say(format_args!(
                "warning: that run diverged at step {}. Going on from the weights that it had then",
                divergence.step()
            ));
            self.spoiled.set(true);
            model.clear_divergence()?;
        }
        say(format_args!("resuming from {file}"));
        (place.position, place.norm_fallbacks) = (saved.position, saved.norm_fallbacks);
        Ok(())
    }
}
