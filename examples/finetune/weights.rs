//! Fetches and loads a checkpoint.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use burn_store::{ModuleSnapshot, PyTorchToBurnAdapter, PytorchStore, SafetensorsStore};

use super::common::hub;
use super::resnet::ResNet;

const MODEL: &str = "timm/resnet18.a1_in1k";
const FILE: &str = "model.safetensors";

pub fn download() -> Result<PathBuf> {
    let fetched = hub::download(MODEL, &[FILE]).map(|folder| folder.join(FILE));
    fetched.with_context(|| format!("cannot get {MODEL} (--weights names a local copy)"))
}

pub fn load(mut net: ResNet, path: &Path) -> Result<ResNet> {
    let mut apply = || {
        // Safetensors starts with the length of a JSON header, whatever the file is called.
        let mut start = [0; 9];
        File::open(path)?.read_exact(&mut start)?;
        let result = if start[8] == b'{' {
            let store = SafetensorsStore::from_file(path);
            net.load_from(&mut store.with_from_adapter(PyTorchToBurnAdapter))?
        } else {
            net.load_from(&mut PytorchStore::from_file(path))?
        };
        // A deeper ResNet has every tensor of this one, and would load without this check.
        let foreign = result
            .unused
            .iter()
            .find(|it| !it.ends_with("num_batches_tracked"));
        ensure!(
            foreign.is_none(),
            "it also has {:?}",
            foreign.map_or("", |it| it)
        );
        Ok(())
    };
    apply().with_context(|| format!("cannot load {} as a ResNet-18", path.display()))?;
    Ok(net)
}
