//! Reads a folder of MNIST-format (IDX) files.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;

use super::images::{Data, Images};

/// The most that one file may hold once unpacked.
const MAX_BYTES: u64 = 4 << 30;
/// Deflate cannot pack better than this.
const MAX_GZIP_RATIO: u64 = 1032;

pub fn load(folder: &Path) -> Result<Data> {
    let (train, train_path) = images(folder, "train")?;
    let (test, test_path) = images(folder, "t10k")?;
    ensure!(
        train.size == test.size,
        "{} has images of {:?} pixels, but {} has {:?}",
        test_path.display(),
        test.size,
        train_path.display(),
        train.size
    );
    Ok(Data { train, test })
}

fn images(folder: &Path, part: &str) -> Result<(Images, PathBuf)> {
    let images_path = find(folder, &format!("{part}-images-idx3-ubyte"))?;
    let labels_path = find(folder, &format!("{part}-labels-idx1-ubyte"))?;
    let named = |path: &Path| format!("cannot read {}", path.display());
    let ([count, height, width], pixels) =
        read(&images_path).with_context(|| named(&images_path))?;
    let ([labelled], labels) = read(&labels_path).with_context(|| named(&labels_path))?;
    ensure!(
        count == labelled,
        "{} has {count} images, but {} has {labelled} labels",
        images_path.display(),
        labels_path.display()
    );
    let size = [height, width];
    Ok((
        Images {
            size,
            pixels,
            labels,
        },
        images_path,
    ))
}

/// Accepts any letter case, `.idx` for `-idx`, and `.gz`. Some archives unpack each file into a
/// folder of its own name, so such a folder is searched too.
fn find(folder: &Path, wanted: &str) -> Result<PathBuf> {
    let entries = fs::read_dir(folder);
    let entries =
        entries.with_context(|| format!("cannot open the folder {}", folder.display()))?;
    let mut paths = Vec::new();
    for entry in entries {
        let path = entry?.path();
        let name = path
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .to_lowercase();
        if name
            .strip_suffix(".gz")
            .unwrap_or(&name)
            .replace(".idx", "-idx")
            == wanted
        {
            paths.push(path);
        }
    }
    // An unpacked file beside its archive has the shorter name, and is quicker to read.
    paths.sort_by_key(|path| (path.is_dir(), path.as_os_str().len(), path.clone()));
    match paths.into_iter().next() {
        Some(path) if path.is_dir() && !path.is_symlink() => find(&path, wanted),
        Some(path) => Ok(path),
        None => bail!("{} has no file {wanted}, gzipped or not", folder.display()),
    }
}

/// The dimensions and the bytes of a file. Memory is taken only as the data arrives.
fn read<const D: usize>(path: &Path) -> Result<([usize; D], Vec<u8>)> {
    let metadata = fs::metadata(path)?;
    ensure!(metadata.is_file(), "it is not a regular file");
    let mut file = BufReader::new(File::open(path)?);
    // Browsers unpack downloads and keep the name, so only the content tells.
    let (mut reader, room): (Box<dyn Read>, u64) = match file.fill_buf()?.starts_with(&[0x1f, 0x8b])
    {
        true => (
            Box::new(MultiGzDecoder::new(file)),
            metadata.len() * MAX_GZIP_RATIO,
        ),
        false => (Box::new(file), metadata.len()),
    };
    let mut word = || {
        let mut bytes = [0; 4];
        reader
            .read_exact(&mut bytes)
            .context("its header is cut short or damaged")?;
        anyhow::Ok(u32::from_be_bytes(bytes))
    };

    let (magic, expected) = (word()?, 0x800 + D as u32);
    ensure!(
        magic == expected,
        "it starts with {magic:#010x}, where an MNIST {} file has {expected:#010x}",
        if D == 1 { "label" } else { "image" }
    );
    let mut dims = [0; D];
    for dim in &mut dims {
        *dim = word()? as usize;
    }
    let claimed = dims
        .iter()
        .fold(1u64, |size, dim| size.saturating_mul(*dim as u64));
    ensure!(
        claimed > 0,
        "it is empty: its header gives the size {dims:?}"
    );
    let too_short = || format!("its header claims {dims:?} values, more than the file holds");
    ensure!(claimed <= room, too_short());
    ensure!(
        claimed <= MAX_BYTES,
        "its header claims {dims:?} values; the limit is 4 GiB"
    );

    let mut values = Vec::new();
    // The extra byte makes gzip reach its checksum, and shows whether there is more.
    let read = reader.take(claimed + 1).read_to_end(&mut values);
    let read = read.context("it is cut short or damaged")? as u64;
    ensure!(read >= claimed, too_short());
    ensure!(
        read == claimed,
        "it holds more than the {dims:?} values that its header claims"
    );
    Ok((dims, values))
}
