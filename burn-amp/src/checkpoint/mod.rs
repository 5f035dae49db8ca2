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

use std::collections::{BTreeMap, HashMap};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use burn::backend::DispatchTensor;
use burn::module::Module;
use burn::optim::OptimizerRecord;
use burn::store::ModuleRecord;
use burn::tensor::{Bytes, DType};
use burn_pack::{Reader, Scalar, Tensor, Writer};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result, panic_text};
use crate::settings::Version;
use crate::{FusedOptimizer, MixedPrecision, walk};

const VERSION: &str = "burn_amp.checkpoint";
const CHECKSUM: &str = "burn_amp.crc32";
const OPTIMIZER: &str = "burn_amp.optimizer.";
const SCALER: &str = "burn_amp.scaler";
const MOMENTS: &str = "burn_amp.moments";
const STATE: &str = "burn_amp.state.";
/// Burn refuses to read a tensor above a limit, which an optimizer's whole record can pass.
const PIECE_BYTES: usize = 1 << 30;

type Problem = Box<dyn std::error::Error>;

impl<M: Module> MixedPrecision<M> {
    /// Saves the masters, running statistics, scaler and optimizer in one file, with `state`, which is
    /// anything else that the run needs to go on, such as its place in the data. Waits for the device.
    ///
    /// The file is replaced in one step, so a crash leaves either the old one or the new. A symbolic link
    /// stays, and its target is replaced.
    ///
    /// ```
    /// # use burn::nn::LinearConfig;
    /// # use burn_amp::*;
    /// # fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let device = DeviceSet::find(BackendChoice::Auto)?.first()?.autodiff();
    /// # let net = LinearConfig::new(2, 1).init(&device);
    /// # let mut model = MixedPrecisionConfig::new(Precision::F16).init(net)?;
    /// # let mut optim = FusedAdamWConfig::new().init();
    /// # let path = std::env::temp_dir().join(format!("run-{}.bpk", std::process::id()));
    /// model.save_checkpoint(&path, &optim, &100)?;
    ///
    /// let step: u64 = model.load_checkpoint(&path, &mut optim)?;
    /// assert_eq!(step, 100);
    /// # Ok(std::fs::remove_file(path)?)
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Checkpoint`] if the file cannot be written, the device has failed, or `optim` has
    /// stepped only another model. An earlier file is then as it was.
    pub fn save_checkpoint(
        &self,
        path: impl AsRef<Path>,
        optim: &FusedOptimizer,
        state: &impl Serialize,
    ) -> Result<()> {
        let path = path.as_ref();
        guarded("write", path, || {
            // A merge of LoRA's factors leaves none of the parameters that were stepped.
            let has_stepped = self.scaler().stepped_ids().any(|id| optim.has_state_of(id));
            if !has_stepped && optim.belongs_elsewhere(&**self) {
                return Err("the optimizer's state belongs to none of this model's parameters. Pass the optimizer that steps it".into());
            }
            self.scaler().restore_statistics(&**self);
            let metadata = BTreeMap::from([
                (
                    SCALER.to_owned(),
                    serde_json::to_string(&self.scaler().to_record()?)?,
                ),
                (MOMENTS.to_owned(), optim.moments()?.to_string()),
            ]);
            // `valid` takes in the updates of running states that are still pending.
            let module = self.masters().valid().into_record().into_bytes()?;
            let mut tensors = Reader::from_bytes(module)?.into_tensors()?;
            tensors.extend(pieces(OPTIMIZER, &optim.to_record()?.into_bytes()?));
            let mut encoded = Vec::new();
            ciborium::into_writer(state, &mut encoded)?;
            tensors.extend(pieces(STATE, &encoded));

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
        })
    }

    /// Continues from [`save_checkpoint`](Self::save_checkpoint), and returns the `state` that was
    /// saved. The device and the precision may differ from those of the run that saved it.
    ///
    /// Clones of the model and of the optimizer stay as they are.
    /// The parameters take the saved ids, so make a `ParamGroup` of ids only afterwards.
    ///
    /// # Errors
    ///
    /// [`Error::Checkpoint`] if the file is missing, damaged, from a newer release, or from another
    /// model, one with other tied weights, or another kind of optimizer. The model and the optimizer are then unchanged.
    pub fn load_checkpoint<S: DeserializeOwned>(
        &mut self,
        path: impl AsRef<Path>,
        optim: &mut FusedOptimizer,
    ) -> Result<S> {
        let path = path.as_ref();
        guarded("load", path, || {
            let (metadata, mut weights) = read(path)?;
            let entry = |key: &str| metadata.get(key).map_or("", String::as_str);
            let optimizer = take_joined(OPTIMIZER, &mut weights)?;
            let state = take_joined(STATE, &mut weights)?;

            let ties = check_ties(&**self, &weights);
            let record = ModuleRecord::from_bytes(Writer::new(weights).into_bytes()?)?;
            let model = self.clone().try_load_record(record);
            let mut model = model.map_err(|error| format!("it is from another model. {error}"))?;
            ties?;
            let state = ciborium::from_reader(&*state)
                .map_err(|error| format!("it is from another program: {error}"))?;
            if entry(MOMENTS) != optim.moments()?.to_string() {
                return Err("it is from another kind of optimizer".into());
            }

            let mut loaded = optim.clone();
            loaded.load_record(OptimizerRecord::from_bytes(Bytes::from_elems(optimizer))?)?;
            let scaler = serde_json::from_str(entry(SCALER))?;
            model.scaler_mut().load_record(scaler)?;

            (*self, *optim) = (model, loaded);
            Ok(state)
        })
    }
}

/// Loading gives each parameter its saved id, and an id is what ties two places.
fn check_ties(module: &impl Module, saved: &[Tensor]) -> Result<(), String> {
    let saved: HashMap<_, _> = saved
        .iter()
        .map(|it| (it.name.as_str(), it.param_id))
        .collect();
    let (mut firsts_here, mut firsts_there, mut result) = (HashMap::new(), HashMap::new(), Ok(()));
    walk::visit(module, &mut |id, path: &str, _: DispatchTensor| {
        let Some((&path, saved_id)) = saved.get_key_value(path) else {
            return;
        };
        let here = *firsts_here.entry(id).or_insert(path);
        let there = *firsts_there.entry(saved_id).or_insert(path);
        if here != there && result.is_ok() {
            let (other, tied, untied) = match here == path {
                true => (there, "the file", "this model"),
                false => (here, "this model", "the file"),
            };
            result = Err(format!(
                "`{other}` and `{path}` are tied in {tied}, and not in {untied}"
            ));
        }
    });
    result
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

/// Burn's records report a device that has failed by panicking.
fn guarded<T>(
    action: &'static str,
    path: &Path,
    work: impl FnOnce() -> Result<T, Problem>,
) -> Result<T> {
    let problem = match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(problem)) => problem.to_string(),
        Err(panic) => panic_text(&*panic).to_owned(),
    };
    Err(Error::Checkpoint {
        action,
        path: path.to_owned(),
        problem,
    })
}

fn read(path: &Path) -> Result<(BTreeMap<String, String>, Vec<Tensor>), Problem> {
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
