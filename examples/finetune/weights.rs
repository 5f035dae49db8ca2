//! Fetches and loads a checkpoint.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use burn_store::{ModuleSnapshot, PyTorchToBurnAdapter, PytorchStore, SafetensorsStore};
use ureq::tls::{RootCerts, TlsConfig};

use super::common::say;
use super::resnet::ResNet;

const MODEL: &str = "timm/resnet18.a1_in1k";

/// Keeps the file in the user's cache folder. `HF_ENDPOINT` names a mirror, as for the hub's own tools.
pub fn download() -> Result<PathBuf> {
    let cache = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let cache = cache.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let folder = cache
        .unwrap_or_else(std::env::temp_dir)
        .join("burn-amp")
        .join(MODEL);
    let path = folder.join("model.safetensors");
    if !path.exists() {
        let hub = std::env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let url = format!(
            "{}/{MODEL}/resolve/main/model.safetensors",
            hub.trim_end_matches('/')
        );
        say(format_args!("downloading {url} to {}", path.display()));
        fetch(&url, &folder, &path)
            .with_context(|| format!("cannot download {url}; name a local copy with --weights"))?;
    }
    Ok(path)
}

/// The file gets its name only once it is whole.
fn fetch(url: &str, folder: &Path, path: &Path) -> Result<()> {
    let agent = ureq::Agent::config_builder()
        .tls_config(
            TlsConfig::builder()
                .root_certs(RootCerts::PlatformVerifier)
                .build(),
        )
        .timeout_connect(Some(Duration::from_secs(30)))
        .timeout_global(Some(Duration::from_secs(1800)));
    let response = agent.build().new_agent().get(url).call()?;
    fs::create_dir_all(folder)?;
    let mut partial = tempfile::NamedTempFile::new_in(folder)?;
    std::io::copy(&mut response.into_body().into_reader(), &mut partial)?;
    partial.persist(path)?;
    Ok(())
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
