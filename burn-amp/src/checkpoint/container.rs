//! Reads a file in the layout of Burn's records, a tensor at a time.
//!
//! Burn's own reader opens the path again for each tensor, and by then that may be a newer file.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use burn::tensor::{Bytes, DType};
use burn_amp_core::lock;
use burn_pack::{
    Error, FORMAT_VERSION, HEADER_SIZE, Header, Scalar, Tensor, aligned_data_section_start,
};
use serde::Deserialize;

/// Bytes that are hashed at a time.
const BLOCK: usize = 1 << 20;

trait Medium: Read + Seek + Send {}
impl<T: Read + Seek + Send> Medium for T {}

/// An open file that has passed its checksum once, and so must not be read after it has been written over.
struct Unchanged(File, Option<SystemTime>);

impl Read for Unchanged {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.0.read(buffer)?;
        match self.0.metadata()?.modified().ok() == self.1 {
            true => Ok(len),
            false => Err(io::Error::other(
                "the checkpoint was written over while it was being loaded",
            )),
        }
    }
}

impl Seek for Unchanged {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.seek(to)
    }
}

/// Some stretches of an open file, or of bytes in memory, taken as one.
#[derive(Clone)]
pub struct Stretch {
    medium: Arc<Mutex<dyn Medium>>,
    ranges: Vec<Range<usize>>,
}

impl Stretch {
    pub fn of_file(file: File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let len = usize::try_from(metadata.len()).map_err(io::Error::other)?;
        Ok(Self::of(Unchanged(file, metadata.modified().ok()), len))
    }

    #[cfg(feature = "train")]
    pub fn of_bytes(bytes: Vec<u8>) -> Self {
        let len = bytes.len();
        Self::of(io::Cursor::new(bytes), len)
    }

    fn of(medium: impl Medium + 'static, len: usize) -> Self {
        let (medium, ranges) = (Arc::new(Mutex::new(medium)), Vec::from_iter(Some(0..len)));
        Self { medium, ranges }
    }

    /// `None` if there are no `parts`. All are of one medium.
    pub fn joined(parts: impl Iterator<Item = Self>) -> Option<Self> {
        parts.reduce(|mut whole, part| {
            whole.ranges.extend(part.ranges);
            whole
        })
    }

    pub fn len(&self) -> usize {
        self.ranges.iter().map(Range::len).sum()
    }

    fn part(&self, wanted: Range<usize>) -> Result<Self, Error> {
        if wanted.start > wanted.end || wanted.end > self.len() {
            return Err(Error::IoError("the file ends too early".into()));
        }
        let (mut ranges, mut passed) = (Vec::new(), 0);
        for range in &self.ranges {
            let within = |at: usize| range.start + at.saturating_sub(passed).min(range.len());
            ranges.push(within(wanted.start)..within(wanted.end));
            passed += range.len();
        }
        ranges.retain(|range| !range.is_empty());
        let medium = self.medium.clone();
        Ok(Self { medium, ranges })
    }

    pub fn read(&self) -> Result<Bytes, Error> {
        // Words, so that the bytes can become floats where they are.
        let mut bytes = match self.len() {
            len if len.is_multiple_of(4) => Bytes::from_elems(vec![0u32; len / 4]),
            len => Bytes::from_elems(vec![0u8; len]),
        };
        let (mut medium, mut rest) = (lock(&self.medium), &mut bytes[..]);
        for range in &self.ranges {
            let part;
            (part, rest) = rest.split_at_mut(range.len());
            let read = medium.seek(SeekFrom::Start(range.start as u64));
            let read = read.and_then(|_| medium.read_exact(part));
            read.map_err(|error| Error::IoError(error.to_string()))?;
        }
        Ok(bytes)
    }

    pub fn hash(&self, hasher: &mut crc32fast::Hasher) -> Result<(), Error> {
        for start in (0..self.len()).step_by(BLOCK) {
            hasher.update(&self.part(start..self.len().min(start + BLOCK))?.read()?);
        }
        Ok(())
    }
}

/// What stands at the start of the file.
#[derive(Deserialize)]
struct Index {
    tensors: BTreeMap<String, Described>,
    #[serde(default)]
    metadata: BTreeMap<String, String>,
    #[serde(default)]
    scalars: BTreeMap<String, Scalar>,
}

#[derive(Deserialize)]
struct Described {
    dtype: DType,
    shape: Vec<usize>,
    data_offsets: (usize, usize),
    param_id: Option<u64>,
}

pub struct Container {
    /// In the order of their names, each with where it lies.
    pub tensors: Vec<(Tensor, Stretch)>,
    pub metadata: BTreeMap<String, String>,
    pub scalars: BTreeMap<String, Scalar>,
}

impl Container {
    pub fn open(whole: &Stretch) -> Result<Self, Error> {
        let header = Header::from_bytes(&whole.part(0..HEADER_SIZE)?.read()?)?;
        if header.version > FORMAT_VERSION {
            return Err(Error::InvalidVersion);
        }
        let size = header.metadata_size as usize;
        let index = whole.part(HEADER_SIZE..HEADER_SIZE + size)?.read()?;
        let index: Index = ciborium::from_reader(&*index)
            .map_err(|error| Error::MetadataDeserializationError(error.to_string()))?;
        let place = |offset: usize| offset.saturating_add(aligned_data_section_start(size));
        let tensor = |(name, it): (String, Described)| {
            let stretch = whole.part(place(it.data_offsets.0)..place(it.data_offsets.1))?;
            let (len, own) = (stretch.len(), stretch.clone());
            let tensor = Tensor::deferred(name, it.dtype, it.shape, it.param_id, len, move || {
                own.read()
            });
            Ok((tensor, stretch))
        };
        Ok(Self {
            tensors: index
                .tensors
                .into_iter()
                .map(tensor)
                .collect::<Result<_, _>>()?,
            metadata: index.metadata,
            scalars: index.scalars,
        })
    }
}
