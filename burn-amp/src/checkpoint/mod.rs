//! A whole run in one file.
//!
//! The file is one of Burn's records. It has the module's tensors under their paths, so Burn loads
//! the weights from it with `allow_unused`. Beside them:
//!
//! | Entry | Kind | Holds |
//! |---|---|---|
//! | `burn_amp.checkpoint` | scalar | the format version |
//! | `burn_amp.crc32` | scalar | a checksum of the tensors and the metadata |
//! | `burn_amp.optimizer.N` | byte tensors | the optimizer's record, in pieces |
//! | `burn_amp.state.N` | byte tensors | the caller's state as CBOR, which unlike JSON holds NaN and infinity |
//! | `burn_amp.scaler` | metadata | the scaler's record, as JSON |
//! | `burn_amp.moments` | metadata | how many moments the optimizer has for each weight |

mod file;

use std::collections::BTreeMap;
use std::path::Path;

use burn::tensor::{Bytes, DType};
use burn_pack::{Reader, Scalar, Tensor, Writer};

use crate::settings::Version;

const VERSION: &str = "burn_amp.checkpoint";
const CHECKSUM: &str = "burn_amp.crc32";
const OPTIMIZER: &str = "burn_amp.optimizer.";
const SCALER: &str = "burn_amp.scaler";
const MOMENTS: &str = "burn_amp.moments";
const STATE: &str = "burn_amp.state.";
/// Burn refuses to read a tensor above a limit, which an optimizer's whole record can pass.
const PIECE_BYTES: usize = 1 << 30;

pub type Problem = Box<dyn std::error::Error>;

pub struct Checkpoint {
    pub weights: Vec<Tensor>,
    pub optimizer: Bytes,
    pub state: Vec<u8>,
    pub scaler: String,
    pub moments: String,
}

impl Checkpoint {
    pub fn write(self, path: &Path) -> Result<(), Problem> {
        let metadata = BTreeMap::from([
            (SCALER.to_owned(), self.scaler),
            (MOMENTS.to_owned(), self.moments),
        ]);
        let mut tensors = self.weights;
        tensors.extend(pieces(OPTIMIZER, &self.optimizer).chain(pieces(STATE, &self.state)));
        drop(self.optimizer);

        let checksum = checksum(&tensors, &metadata)?;
        let mut writer = Writer::new(tensors)
            .auto_extension(false)
            .overwrite(true)
            .with_scalar(VERSION, Scalar::UInt(Version::NUMBER))
            .with_scalar(CHECKSUM, Scalar::UInt(checksum));
        for (key, value) in &metadata {
            writer = writer.with_metadata(key, value);
        }
        file::replace(path, writer)
    }

    pub fn read(path: &Path) -> Result<Self, Problem> {
        let (mut metadata, mut weights) = verified(path)?;
        Ok(Self {
            optimizer: Bytes::from_elems(take_joined(OPTIMIZER, &mut weights)?),
            state: take_joined(STATE, &mut weights)?,
            scaler: metadata.remove(SCALER).unwrap_or_default(),
            moments: metadata.remove(MOMENTS).unwrap_or_default(),
            weights,
        })
    }
}

fn pieces(prefix: &str, bytes: &[u8]) -> impl Iterator<Item = Tensor> {
    let piece = move |(at, piece): (usize, &[u8])| {
        let (name, bytes) = (
            format!("{prefix}{at:04}"),
            Bytes::from_elems(piece.to_vec()),
        );
        Tensor::new(name, DType::U8, [piece.len()], None, bytes)
    };
    bytes.chunks(PIECE_BYTES).enumerate().map(piece)
}

fn take_joined(prefix: &str, tensors: &mut Vec<Tensor>) -> Result<Vec<u8>, burn_pack::Error> {
    let mut bytes = Vec::new();
    for piece in tensors.extract_if(.., |it| it.name.starts_with(prefix)) {
        bytes.extend_from_slice(&piece.into_bytes()?);
    }
    Ok(bytes)
}

fn verified(path: &Path) -> Result<(BTreeMap<String, String>, Vec<Tensor>), Problem> {
    if !std::fs::metadata(path)?.is_file() {
        return Err("it is not a file".into());
    }
    let damaged = |error| format!("it is cut short, damaged or not a checkpoint ({error})");
    // This refuses a foreign file by its header. Its tensors would be read later and by the path, which
    // may be that of a newer file by then.
    Reader::from_file_exact(path).map_err(damaged)?;
    let reader = Reader::from_bytes(Bytes::from_elems(std::fs::read(path)?)).map_err(damaged)?;
    let number = |name: &str| u64::try_from(*reader.scalars().get(name)?).ok();
    Version::accept(number(VERSION).ok_or("it is one of Burn's records, but not a checkpoint")?)?;

    let (expected, metadata) = (number(CHECKSUM), reader.metadata().clone());
    let tensors = reader.into_tensors().map_err(damaged)?;
    if expected != Some(checksum(&tensors, &metadata).map_err(damaged)?) {
        return Err("it is damaged: its checksum is wrong".into());
    }
    Ok((metadata, tensors))
}

/// Part of the format, so it must never change.
fn checksum(
    tensors: &[Tensor],
    metadata: &BTreeMap<String, String>,
) -> Result<u64, burn_pack::Error> {
    let mut sorted: Vec<_> = tensors.iter().collect();
    sorted.sort_by_key(|tensor| &tensor.name);
    let mut hasher = crc32fast::Hasher::new();
    for tensor in sorted {
        hasher.update(tensor.name.as_bytes());
        hasher.update(tensor.dtype.name().as_bytes());
        let sizes = tensor.shape.iter().map(|size| *size as u64);
        for number in sizes.chain(tensor.param_id) {
            hasher.update(&number.to_le_bytes());
        }
        hasher.update(&tensor.to_bytes()?);
    }
    for text in metadata.iter().flat_map(|(key, value)| [key, value]) {
        hasher.update(text.as_bytes());
    }
    Ok(hasher.finalize().into())
}
