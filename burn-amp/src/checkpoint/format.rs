//! A whole run in one file.
//!
//! The file is one of Burn's records. A run is a list of named parts, each with tensors, a record and a text, or some of
//! these. The tensors of the part `model` stand under their bare paths, so Burn loads them with `allow_unused`.
//!
//! | Entry | Kind | Holds |
//! |---|---|---|
//! | `burn_amp.checkpoint` | scalar | the format version |
//! | `burn_amp.crc32` | scalar | a checksum of the tensors and the metadata |
//! | `burn_amp.state.N` | byte tensors | the caller's state as CBOR, which unlike JSON holds NaN and infinity |
//! | `burn_amp.parts` | metadata | each part's name and kind, as JSON. Version 1 has just `model` and `optimizer` |
//!
//! [`entries`] has the names of the rest.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use burn::tensor::{Bytes, DType};
use burn_amp_core::config::accept_version;
use burn_pack::{Reader, Scalar, Tensor, Writer};
use serde::{Deserialize, Serialize};

use super::file::Problem;

const NEWEST: u64 = 2;
const VERSION: &str = "burn_amp.checkpoint";
const CHECKSUM: &str = "burn_amp.crc32";
const PARTS: &str = "burn_amp.parts";
const STATE: &str = "burn_amp.state.";
pub const MODEL: &str = "model";
pub const OPTIMIZER: &str = "optimizer";
/// The parts of every file of version 1.
const FIRST_PARTS: [(&str, Kind); 2] = [
    (MODEL, Kind::MixedPrecision),
    (OPTIMIZER, Kind::FusedOptimizer),
];
/// Burn refuses to read a tensor above a limit, which an optimizer's whole record can pass.
pub const PIECE_BYTES: usize = 1 << 30;

type Metadata = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    MixedPrecision,
    Module,
    LossScaler,
    FusedOptimizer,
    ModuleOptimizer,
    AveragedFusedOptimizer,
    AveragedModuleOptimizer,
    Schedule,
}

#[derive(Default)]
pub struct Part {
    /// A module's weights, or their averages.
    pub tensors: Vec<Tensor>,
    /// An optimizer's record.
    pub record: Vec<u8>,
    /// A scaler's record as JSON, a fused optimizer's number of moments, or a schedule's position.
    pub text: String,
    /// The parameters that it is about. They are not saved.
    pub ids: HashSet<u64>,
}

impl Part {
    pub fn of_text(text: String) -> Self {
        Self {
            text,
            ..Self::default()
        }
    }
}

pub struct Named {
    pub name: String,
    pub kind: Kind,
    pub part: Part,
}

pub struct Checkpoint {
    pub parts: Vec<Named>,
    pub state: Vec<u8>,
}

/// The prefixes of a part's tensors and of its record's pieces, and the key of its text.
fn entries(index: usize, name: &str) -> [String; 3] {
    match name {
        MODEL => ["", "burn_amp.model.", "burn_amp.scaler"].map(String::from),
        OPTIMIZER => ["average.", "optimizer.", "moments"].map(|entry| format!("burn_amp.{entry}")),
        _ => ["tensor.", "record.", "text"].map(|entry| format!("burn_amp.{index}.{entry}")),
    }
}

impl Checkpoint {
    pub fn into_writer(self) -> Result<Writer, Problem> {
        let list: Vec<_> = self.parts.iter().map(|it| (&it.name, it.kind)).collect();
        let mut metadata = BTreeMap::from([(PARTS.to_owned(), serde_json::to_string(&list)?)]);
        let mut tensors: Vec<_> = pieces(STATE, &self.state).collect();
        for (index, Named { name, part, .. }) in self.parts.into_iter().enumerate() {
            let [prefix, record, text] = entries(index, &name);
            for mut tensor in part.tensors {
                tensor.name.insert_str(0, &prefix);
                tensors.push(tensor);
            }
            tensors.extend(pieces(&record, &part.record));
            metadata.insert(text, part.text);
        }

        let checksum = checksum(&tensors, &metadata)?;
        let mut writer = Writer::new(tensors)
            .auto_extension(false)
            .overwrite(true)
            .with_scalar(VERSION, Scalar::UInt(NEWEST))
            .with_scalar(CHECKSUM, Scalar::UInt(checksum));
        for (key, value) in &metadata {
            writer = writer.with_metadata(key, value);
        }
        Ok(writer)
    }

    pub fn read(path: &Path) -> Result<Self, Problem> {
        if !std::fs::metadata(path)?.is_file() {
            return Err("it is not a file".into());
        }
        // This refuses a foreign file by its header. Its tensors would be read later and by the path, which
        // may be that of a newer file by then.
        Reader::from_file_exact(path).map_err(damaged)?;
        Self::from_bytes(std::fs::read(path)?)
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self, Problem> {
        let (mut metadata, mut all) = verified(bytes)?;
        let list: Vec<(String, Kind)> = match metadata.get(PARTS) {
            Some(list) => serde_json::from_str(list)?,
            None => FIRST_PARTS.map(|(name, kind)| (name.into(), kind)).into(),
        };
        let (state, mut parts) = (take_joined(STATE, &mut all)?, Vec::new());
        for (index, (name, kind)) in list.into_iter().enumerate() {
            let [prefix, record, text] = entries(index, &name);
            let is_own = |it: &mut Tensor| {
                let rest = it.name.strip_prefix(&prefix);
                rest.is_some_and(|rest| !rest.starts_with("burn_amp."))
            };
            let mut tensors: Vec<_> = all.extract_if(.., is_own).collect();
            for tensor in &mut tensors {
                tensor.name.replace_range(..prefix.len(), "");
            }
            let mut part = Part::of_text(metadata.remove(&text).unwrap_or_default());
            (part.tensors, part.record) = (tensors, take_joined(&record, &mut all)?);
            parts.push(Named { name, kind, part });
        }
        Ok(Self { parts, state })
    }
}

fn pieces(prefix: &str, bytes: &[u8]) -> impl Iterator<Item = Tensor> {
    let piece = move |(at, piece): (usize, &[u8])| {
        let name = format!("{prefix}{at:04}");
        let bytes = Bytes::from_elems(piece.to_vec());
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

fn damaged(error: burn_pack::Error) -> String {
    format!("it is cut short, damaged or not a checkpoint ({error})")
}

fn verified(bytes: Vec<u8>) -> Result<(Metadata, Vec<Tensor>), Problem> {
    let reader = Reader::from_bytes(Bytes::from_elems(bytes)).map_err(damaged)?;
    let number = |name: &str| u64::try_from(*reader.scalars().get(name)?).ok();
    let version = number(VERSION).ok_or("it is one of Burn's records, but not a checkpoint")?;
    accept_version(version, NEWEST)?;

    let (expected, metadata) = (number(CHECKSUM), reader.metadata().clone());
    let tensors = reader.into_tensors().map_err(damaged)?;
    if expected != Some(checksum(&tensors, &metadata).map_err(damaged)?) {
        return Err("it is damaged: its checksum is wrong".into());
    }
    Ok((metadata, tensors))
}

/// Part of the format, so it must never change.
fn checksum(tensors: &[Tensor], metadata: &Metadata) -> Result<u64, burn_pack::Error> {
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
