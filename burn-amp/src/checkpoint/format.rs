//! A whole run in one file.
//!
//! The file is one of Burn's records. A run is a list of named parts, each with some of the entries below. The tensors of the part
//! `model` stand under their bare paths, so Burn loads them with `allow_unused`. No tensor is read before it is written or loaded.
//!
//! | Entry | Kind | Holds |
//! |---|---|---|
//! | `burn_amp.checkpoint` | scalar | the format version |
//! | `burn_amp.crc32` | the last tensor; up to version 2 a scalar | a checksum of the other tensors and the metadata |
//! | `burn_amp.state.N` | byte tensors | the caller's state as CBOR, which unlike JSON holds NaN and infinity |
//! | `burn_amp.parts` | metadata | each part's name and kind, as JSON. Version 1 has just `model` and `optimizer` |
//!
//! [`Names`] has the rest.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::File;
use std::path::Path;
use std::sync::{Arc, Mutex};

use burn::tensor::{Bytes, DType};
use burn_amp_core::config::accept_version;
use burn_amp_core::lock;
use burn_pack::{Scalar, Tensor, Writer};
use crc32fast::Hasher;
use serde::{Deserialize, Serialize};

use super::container::{Container, Stretch};
use super::file::Problem;
use super::frozen::Marks;
use crate::optim::record::{Entries, numbers};
use crate::optim::{SavedState, Sharding};
use crate::settings::Listed;

const NEWEST: u64 = 3;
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
    /// What a fused optimizer's record holds.
    pub moments: Entries,
    /// The record of one of Burn's optimizers.
    pub record: Option<Bytes>,
    /// A scaler's record as JSON, a fused optimizer's number of moments, or a schedule's position.
    pub text: String,
    pub details: Details,
    /// The parameters that it is about. They are not saved.
    pub ids: HashSet<u64>,
    /// Sharded state, which the other ranks can fetch for as long as it is kept. It is not saved either.
    pub loans: Vec<(Arc<dyn Sharding>, SavedState)>,
}

/// What a part has had since version 3.
#[derive(Default, Serialize, Deserialize)]
pub struct Details {
    /// They are only compared with those of the part that loads it.
    pub settings: Listed,
    /// The steps that an average has counted.
    pub averaged_steps: Option<u32>,
    /// For each of its tensors that lags behind those, the last step that has moved it.
    pub moved_by: BTreeMap<u64, u32>,
    /// The frozen weights that it has left out.
    #[serde(default, skip_serializing_if = "Marks::is_empty")]
    pub frozen: Marks,
    /// The ids of those of its weights that the run has not changed.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub unchanged: BTreeSet<u64>,
}

/// [`Details`], and all of [`Part::moments`] but the tensors.
type Described = (Details, BTreeMap<String, u64>, Metadata);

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

/// Where a part is in the file. The first three are prefixes of tensors, and the others keys of the metadata.
struct Names {
    tensors: String,
    moments: String,
    /// Of its pieces. Up to version 2, a fused optimizer was saved as a record too.
    record: String,
    text: String,
    described: String,
}

impl Names {
    fn of(index: usize, name: &str) -> Self {
        let own = |entry: &str| format!("burn_amp.{index}.{entry}");
        let [tensors, record, text] = match name {
            MODEL => ["", "burn_amp.model.", "burn_amp.scaler"].map(String::from),
            OPTIMIZER => {
                ["average.", "optimizer.", "moments"].map(|entry| format!("burn_amp.{entry}"))
            }
            _ => ["tensor.", "record.", "text"].map(own),
        };
        let (moments, described) = (own("moment."), own("details"));
        Self {
            tensors,
            moments,
            record,
            text,
            described,
        }
    }
}

impl Checkpoint {
    pub fn into_writer(self) -> Result<Writer, Problem> {
        let list: Vec<_> = self.parts.iter().map(|it| (&it.name, it.kind)).collect();
        let mut metadata = BTreeMap::from([(PARTS.to_owned(), serde_json::to_string(&list)?)]);
        let mut tensors = pieces(STATE, Bytes::from_elems(self.state));
        for (index, Named { name, part, .. }) in self.parts.into_iter().enumerate() {
            let (names, moments) = (Names::of(index, &name), part.moments);
            for (prefix, group) in [
                (names.tensors, part.tensors),
                (names.moments, moments.tensors),
            ] {
                tensors.extend(group.into_iter().map(|mut tensor| {
                    tensor.name.insert_str(0, &prefix);
                    tensor
                }));
            }
            tensors.extend(
                part.record
                    .into_iter()
                    .flat_map(|it| pieces(&names.record, it)),
            );
            let described: Described = (part.details, moments.scalars, moments.paths);
            metadata.insert(names.described, serde_json::to_string(&described)?);
            metadata.insert(names.text, part.text);
        }

        let mut writer = Writer::new(with_checksum(tensors, metadata.clone()))
            .auto_extension(false)
            .overwrite(true)
            .with_scalar(VERSION, Scalar::UInt(NEWEST));
        for (key, value) in &metadata {
            writer = writer.with_metadata(key, value);
        }
        Ok(writer)
    }

    /// Also returns the checksum. The file stays open for as long as any of its tensors is kept.
    pub fn open(path: &Path) -> Result<(Self, u32), Problem> {
        if !std::fs::metadata(path)?.is_file() {
            return Err("it is not a file".into());
        }
        Self::from_stretch(&Stretch::of_file(File::open(path)?)?)
    }

    #[cfg(feature = "train")]
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self, Problem> {
        Ok(Self::from_stretch(&Stretch::of_bytes(bytes))?.0)
    }

    fn from_stretch(whole: &Stretch) -> Result<(Self, u32), Problem> {
        let (
            Container {
                mut tensors,
                mut metadata,
                ..
            },
            checksum,
        ) = verified(whole)?;
        let list: Vec<(String, Kind)> = match metadata.get(PARTS) {
            Some(list) => serde_json::from_str(list)?,
            None => FIRST_PARTS.map(|(name, kind)| (name.into(), kind)).into(),
        };
        let state = take_joined(STATE, &mut tensors)
            .map(|it| it.read())
            .transpose()?;
        let (state, mut parts) = (state.map_or_else(Vec::new, |it| it.to_vec()), Vec::new());
        for (index, (name, kind)) in list.into_iter().enumerate() {
            let names = Names::of(index, &name);
            let mut part = Part::of_text(metadata.remove(&names.text).unwrap_or_default());
            part.tensors = take(&names.tensors, &mut tensors);
            part.moments.tensors = take(&names.moments, &mut tensors);
            if let Some(described) = metadata.get(&names.described) {
                (part.details, part.moments.scalars, part.moments.paths) =
                    serde_json::from_str(described)?;
            }
            match (take_joined(&names.record, &mut tensors), kind) {
                (Some(record), Kind::FusedOptimizer | Kind::AveragedFusedOptimizer) => {
                    let mut record = Container::open(&record)?;
                    part.moments = Entries {
                        tensors: take("", &mut record.tensors),
                        scalars: numbers(&record.scalars),
                        paths: record.metadata,
                    };
                }
                (record, _) => part.record = record.map(|it| it.read()).transpose()?,
            }
            parts.push(Named { name, kind, part });
        }
        Ok((Self { parts, state }, checksum))
    }
}

fn pieces(prefix: &str, bytes: Bytes) -> Vec<Tensor> {
    let bytes = bytes.shared();
    let piece = |(at, start): (usize, usize)| {
        let piece = bytes.view(start, bytes.len().min(start + PIECE_BYTES));
        let piece = piece.expect("shared bytes have views");
        Tensor::new(
            format!("{prefix}{at:04}"),
            DType::U8,
            [piece.len()],
            None,
            piece,
        )
    };
    (0..bytes.len())
        .step_by(PIECE_BYTES)
        .enumerate()
        .map(piece)
        .collect()
}

/// The tensors with this prefix, without it.
fn take(prefix: &str, all: &mut Vec<(Tensor, Stretch)>) -> Vec<Tensor> {
    let is_own = |(tensor, _): &mut (Tensor, _)| {
        let rest = tensor.name.strip_prefix(prefix);
        rest.is_some_and(|rest| !rest.starts_with("burn_amp."))
    };
    let bare = |(mut tensor, _): (Tensor, _)| {
        tensor.name.replace_range(..prefix.len(), "");
        tensor
    };
    all.extract_if(.., is_own).map(bare).collect()
}

fn take_joined(prefix: &str, all: &mut Vec<(Tensor, Stretch)>) -> Option<Stretch> {
    let pieces = all.extract_if(.., |(tensor, _)| tensor.name.starts_with(prefix));
    Stretch::joined(pieces.map(|(_, stretch)| stretch))
}

fn damaged(error: burn_pack::Error) -> String {
    format!("it is cut short, damaged or not a checkpoint ({error})")
}

// The checksum is part of the format, so it must never change. It takes the tensors in the order of their names, each with its
// description, and then the metadata.

fn hash_description(tensor: &Tensor, hasher: &mut Hasher) {
    hasher.update(tensor.name.as_bytes());
    hasher.update(tensor.dtype.name().as_bytes());
    let sizes = tensor.shape.iter().map(|size| *size as u64);
    for number in sizes.chain(tensor.param_id) {
        hasher.update(&number.to_le_bytes());
    }
}

fn checksum(mut hasher: Hasher, metadata: &Metadata) -> u32 {
    for text in metadata.iter().flat_map(|(key, value)| [key, value]) {
        hasher.update(text.as_bytes());
    }
    hasher.finalize()
}

/// Burn's writer reads each tensor once and in order, so the last can be the checksum of those before it.
fn with_checksum(mut tensors: Vec<Tensor>, metadata: Metadata) -> Vec<Tensor> {
    tensors.sort_by(|a, b| a.name.cmp(&b.name));
    let hasher = Arc::new(Mutex::new(Hasher::new()));
    let hashed = |tensor: Tensor| {
        let (hasher, it) = (hasher.clone(), tensor.clone());
        Tensor::deferred(
            it.name.clone(),
            it.dtype,
            it.shape.clone(),
            it.param_id,
            it.byte_len(),
            move || {
                let (bytes, mut hasher) = (tensor.to_bytes()?, lock(&hasher));
                hash_description(&tensor, &mut hasher);
                hasher.update(&bytes);
                Ok(bytes)
            },
        )
    };
    let mut tensors: Vec<_> = tensors.into_iter().map(hashed).collect();
    tensors.push(Tensor::deferred(
        CHECKSUM.into(),
        DType::U8,
        [4],
        None,
        4,
        move || {
            let checksum = checksum(lock(&hasher).clone(), &metadata);
            Ok(Bytes::from_elems(checksum.to_le_bytes().to_vec()))
        },
    ));
    tensors
}

/// Reads the whole file once, a block at a time.
fn verified(whole: &Stretch) -> Result<(Container, u32), Problem> {
    let mut container = Container::open(whole).map_err(damaged)?;
    let scalars = numbers(&container.scalars);
    let version = scalars
        .get(VERSION)
        .ok_or("it is one of Burn's records, but not a checkpoint")?;
    let expected = match accept_version(*version, NEWEST)? {
        1 | 2 => scalars.get(CHECKSUM).and_then(|it| u32::try_from(*it).ok()),
        _ => {
            let last = take_joined(CHECKSUM, &mut container.tensors).filter(|it| it.len() == 4);
            let last = last.map(|it| it.read()).transpose().map_err(damaged)?;
            last.and_then(|bytes| Some(u32::from_le_bytes(*bytes.first_chunk()?)))
        }
    };
    let mut hasher = Hasher::new();
    for (tensor, stretch) in &container.tensors {
        hash_description(tensor, &mut hasher);
        stretch.hash(&mut hasher).map_err(damaged)?;
    }
    let found = checksum(hasher, &container.metadata);
    match expected == Some(found) {
        true => Ok((container, found)),
        false => Err("it is damaged: its checksum is wrong".into()),
    }
}
