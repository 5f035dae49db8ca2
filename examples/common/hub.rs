//! Files from Hugging Face.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use hf_hub::Cache;
use hf_hub::api::tokio::ApiBuilder;

use super::say;

/// The folder that has these files of `model`. `HF_HOME` moves it, and `HF_ENDPOINT` names a mirror.
///
/// hf-hub's own `get` fails on a mirror that answers a request for a range without an ETag.
pub fn download(model: &str, files: &[&str]) -> Result<PathBuf> {
    let folder = Cache::from_env()
        .path()
        .with_file_name("burn-amp")
        .join(model);
    std::fs::create_dir_all(&folder)?;
    for file in files.iter().filter(|it| !folder.join(it).exists()) {
        tokio::runtime::Runtime::new()?.block_on(async {
            let api = ApiBuilder::from_env().build()?;
            let url = api.model(model.to_owned()).url(file);
            say(format_args!("downloading {url} to {}", folder.display()));
            let mut response = api.client().get(url).send().await?.error_for_status()?;
            let mut partial = tempfile::NamedTempFile::new_in(&folder)?;
            while let Some(chunk) = response.chunk().await? {
                partial.write_all(&chunk)?;
            }
            anyhow::Ok(partial.persist(folder.join(file))?)
        })?;
    }
    Ok(folder)
}
