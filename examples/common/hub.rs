//! Files from Hugging Face, through the cache that its other tools use.

use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hf_hub::progress::{ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepository, RepoTypeModel};

use super::say;

/// The folder that has these files of `model`. If the cache has them all, nothing is asked of the network.
pub fn download(model: &str, files: &[&str]) -> Result<PathBuf> {
    tokio::runtime::Runtime::new()?.block_on(async {
        let (client, (owner, name)) = (HFClient::new()?, hf_hub::split_id(model));
        let (repository, cache) = (client.model(owner, name), client.cache_dir().display());
        if let Ok(folder) = fetch(&repository, files, true).await {
            return Ok(folder);
        }
        let offline = std::env::var("HF_HUB_OFFLINE").unwrap_or_default().to_uppercase();
        ensure!(
            !["1", "ON", "YES", "TRUE"].contains(&offline.as_str()),
            "HF_HUB_OFFLINE is set, and it is not in {cache}. Run `hf download {model}` where there is a network"
        );
        say(format_args!("downloading {model} from {} to {cache}", client.endpoint()));
        fetch(&repository, files, false).await?;
        match fetch(&repository, files, true).await {
            Ok(folder) => Ok(folder),
            // A file that was cached under an older commit joins the new one only at a second request.
            Err(_) => fetch(&repository, files, false).await,
        }
    })
}

/// Whether anything has arrived since it was last cleared.
#[derive(Default)]
struct Arrivals(AtomicBool);

impl ProgressHandler for Arrivals {
    fn on_progress(&self, _: &ProgressEvent) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// hf-hub tries again after an error, but would wait for a silent server for ever.
async fn fetch(
    repository: &HFRepository<RepoTypeModel>,
    files: &[&str],
    cached: bool,
) -> Result<PathBuf> {
    let seconds = std::env::var("HF_HUB_DOWNLOAD_TIMEOUT").map_or(Ok(60), |it| it.parse());
    let seconds = seconds.context("HF_HUB_DOWNLOAD_TIMEOUT is not a whole number of seconds")?;
    let (arrivals, mut path) = (Arc::new(Arrivals::default()), PathBuf::new());
    for file in files {
        let mut download = pin!(async {
            loop {
                let request = repository.download_file().filename(*file);
                let request = request.local_files_only(cached).progress(arrivals.clone());
                match request.send().await {
                    // Another process is downloading it.
                    Err(HFError::CacheLockTimeout { .. }) => {}
                    result => break result,
                }
            }
        });
        path = loop {
            arrivals.0.store(false, Ordering::Relaxed);
            match tokio::time::timeout(Duration::from_secs(seconds), &mut download).await {
                Ok(path) => break path?,
                Err(_) => ensure!(
                    arrivals.0.load(Ordering::Relaxed),
                    "nothing of {file} has come for {seconds} seconds. HF_HUB_DOWNLOAD_TIMEOUT sets that limit"
                ),
            }
        };
    }
    path.pop();
    Ok(path)
}
