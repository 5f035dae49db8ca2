//! The file of `--losses`, which has a line of JSON for each step.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, ensure};

const START: &str = r#"{"step":"#;

/// Opens it for the steps from `first` on. A run that `resumes` keeps the lines of those before.
pub fn open(path: &Path, first: usize, resumes: bool) -> Result<File> {
    let opened = || {
        let mut file = File::options().append(true).create(true).open(path)?;
        // A terminal or a pipe has nothing to lose.
        if file.metadata()?.is_file() && file.seek(SeekFrom::End(0))? > 0 {
            ensure!(
                resumes,
                "it is not empty. Choose another file, or pass --resume to continue its run"
            );
            let kept = bytes_before(first, path)?;
            // With no checkpoint to go on from, they may be those of another run.
            if first == 0 {
                let mut names = (1..).map(|number| path.with_added_extension(number.to_string()));
                std::fs::copy(
                    path,
                    names
                        .find(|it| !it.exists())
                        .expect("the numbers have no end"),
                )?;
            }
            file.set_len(kept)?;
        }
        Ok(file)
    };
    opened().with_context(|| format!("cannot write the losses to {}", path.display()))
}

pub fn line(step: usize, samples: &[usize], loss: f32, rate: Option<f64>) -> Result<String> {
    let rest = serde_json::json!({ "samples": samples, "loss": loss, "learning_rate": rate });
    Ok(format!(
        "{START}{step},{}\n",
        &serde_json::to_string(&rest)?[1..]
    ))
}

/// The length of the lines of the steps before `first`. The later ones are about to be taken again.
fn bytes_before(first: usize, path: &Path) -> Result<u64> {
    let (mut file, mut line, mut kept) = (BufReader::new(File::open(path)?), Vec::new(), 0);
    while file.read_until(b'\n', &mut line)? > 0 {
        let entry = serde_json::from_slice::<serde_json::Value>(&line);
        match entry.ok().and_then(|it| it["step"].as_u64()) {
            Some(step) if step < first as u64 && line.ends_with(b"\n") => {
                kept = file.stream_position()?
            }
            Some(_) => {}
            // A kill can cut the last line short.
            None => ensure!(
                line.starts_with(b"{")
                    && !line.ends_with(b"\n")
                    && (kept > 0 || line.starts_with(START.as_bytes())),
                "it holds something else than losses. Choose another file"
            ),
        }
        line.clear();
    }
    Ok(kept)
}
