//! Replacing a checkpoint's file.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;

use burn_pack::Writer;

pub type Problem = Box<dyn std::error::Error>;

pub fn replace(path: &Path, writer: Writer) -> Result<(), Problem> {
    let path = target_of(path)?;
    let folder = path.parent().filter(|it| !it.as_os_str().is_empty());
    let folder = folder.unwrap_or(Path::new("."));
    // Every writer shares a lock on the folder, so whoever has it alone knows that no scratch file is in
    // use. Where a folder cannot be locked, they stay.
    let lock = File::open(folder);
    if let Ok(lock) = &lock {
        if lock.try_lock().is_ok() {
            remove_stranded(&path, folder);
        }
        // A writer has it alone only for a moment. Whoever keeps it is no writer, and is not waited for.
        for _ in 0..100 {
            match lock.try_lock_shared() {
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(20)),
                _ => break,
            }
        }
    }
    Ok(writer.write_to_file(&path)?)
}

/// Unlike `canonicalize`, this follows a link to a file that does not exist yet.
fn target_of(path: &Path) -> Result<PathBuf, Problem> {
    let mut path = path.to_owned();
    for _ in 0..40 {
        match fs::read_link(&path) {
            Ok(target) => path = path.with_file_name("").join(target),
            Err(_) => return Ok(path),
        }
    }
    Err("its symbolic links form a loop".into())
}

/// A kill during a write strands Burn's scratch file, `NAME.PID-N.tmp`, which is as large as the
/// checkpoint. One that cannot be removed costs only space.
fn remove_stranded(path: &Path, folder: &Path) {
    let is_scratch = |name: &str| {
        let rest = name.strip_prefix(path.file_name()?.to_str()?)?;
        let middle = rest.strip_prefix('.')?.strip_suffix(".tmp")?;
        let (pid, count) = middle.split_once('-')?;
        pid.parse::<u32>().and(count.parse::<u64>()).ok()
    };
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().to_str().and_then(is_scratch).is_some() {
            let _ = fs::remove_file(entry.path());
        }
    }
}
