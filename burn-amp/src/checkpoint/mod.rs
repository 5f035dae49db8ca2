//! Saving a run, and going on from it.

mod file;
mod format;
mod parts;

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use burn::module::Module;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use file::Problem;
#[cfg_attr(not(feature = "train"), allow(unused_imports))]
pub use format::{Checkpoint, Kind, Named, PIECE_BYTES, Part};
pub use parts::CheckpointPart;

use crate::error::{Error, Result, panic_text};
use crate::optim::any::AmpOptimizer;
use crate::precision::MixedPrecision;
use crate::world::{Call, World};
use format::{MODEL, OPTIMIZER};

/// Takes whether this process writes the file.
type Save<'a> = Box<dyn FnOnce(bool) -> Result<Part, Problem> + 'a>;
/// Does all that can fail, and returns the rest.
type Load<'a> = Box<dyn FnOnce(Part) -> Result<Box<dyn FnOnce() + 'a>, Problem> + 'a>;

/// A part that is yet to be saved or loaded.
struct Pending<T> {
    name: String,
    kind: Kind,
    work: T,
}

/// Saves the parts of any run in one file, each under a name of your choice. [`CheckpointReader`] loads them.
///
/// If a part is a [`Distributed`](crate::Distributed) model, every rank must make the same call, and rank 0 writes.
///
#[doc = crate::example::start!()]
/// # use burn::lr_scheduler::constant::ConstantLr;
/// # use burn::optim::AdamConfig;
/// # let mut critic = LinearConfig::new(2, 1).init(&device);
/// # let mut generator = MixedPrecisionConfig::new(Precision::F16).init(LinearConfig::new(2, 2).init(&device))?;
/// # let (mut fused, mut adam) = (FusedAdamWConfig::new().init(), AdamConfig::new().init());
/// # let (mut scaler, mut schedule) = (LossScalerConfig::new().init(&device)?, Schedule::new(ConstantLr::new(0.1)));
/// # let path = std::env::temp_dir().join(format!("gan-{}.bpk", std::process::id()));
/// CheckpointWriter::new()
///     .part("generator", &generator)
///     .part("its optimizer", &fused)
///     .part("schedule", &schedule)
///     .module("critic", &critic) // a plain module, with a bare scaler
///     .part("critic's optimizer", &adam)
///     .part("critic's scaler", &scaler)
///     .save(&path, &100)?;
///
/// let step: u64 = CheckpointReader::new()
///     .part("generator", &mut generator)
///     .part("its optimizer", &mut fused)
///     .part("schedule", &mut schedule)
///     .module("critic", &mut critic)
///     .part("critic's optimizer", &mut adam)
///     .part("critic's scaler", &mut scaler)
///     .load(&path)?;
/// assert_eq!(step, 100);
/// # std::fs::remove_file(path)?;
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Default)]
#[must_use = "nothing is written until `save`"]
pub struct CheckpointWriter<'a> {
    parts: Vec<Pending<Save<'a>>>,
    world: Option<&'a World>,
}

impl<'a> CheckpointWriter<'a> {
    /// With no parts.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a model under any driver with its scaler, a bare scaler, an optimizer with any average, or a schedule.
    pub fn part<P: CheckpointPart>(mut self, name: &str, part: &'a P) -> Self {
        self.world = self.world.or(part.world());
        self.with(name, part.kind(), Box::new(|writes| part.to_part(writes)))
    }

    /// Adds a module's weights and running statistics.
    pub fn module(self, name: &str, module: &'a impl Module) -> Self {
        self.with(name, Kind::Module, Box::new(|_| parts::of_module(module)))
    }

    fn with(mut self, name: &str, kind: Kind, work: Save<'a>) -> Self {
        let name = name.to_owned();
        self.parts.push(Pending { name, kind, work });
        self
    }

    /// Writes the parts and `state`, which is anything else that the run needs to go on, such as its place in the data. Waits for the device.
    ///
    /// The file is replaced in one step, so a crash leaves either the old one or the new. A symbolic link
    /// stays, and its target is replaced.
    ///
    /// # Errors
    ///
    /// [`Error::Checkpoint`] if two parts have one name, an optimizer has stepped none of the models, the file cannot be written, or
    /// the device has failed. An earlier file is then as it was.
    pub fn save(self, path: impl AsRef<Path>, state: &impl Serialize) -> Result<()> {
        let (path, writes) = (path.as_ref(), self.world.is_none_or(|it| it.rank() == 0));
        let saved = guarded("write", path, || {
            distinct(&self.parts)?;
            let save = |Pending { name, kind, work }: Pending<Save>| {
                work(writes).map(|part| Named { name, kind, part })
            };
            // The other ranks go through every part, so this one must too, even after an error.
            let parts: Vec<_> = self.parts.into_iter().map(save).collect();
            let parts = parts.into_iter().collect::<Result<Vec<_>, _>>()?;
            if !writes {
                return Ok(());
            }
            parts::check_owners(&parts)?;
            let mut bytes = Vec::new();
            ciborium::into_writer(state, &mut bytes)?;
            let state = bytes;
            file::replace(path, Checkpoint { parts, state }.into_writer()?)
        });
        match self.world {
            Some(world) => world.agree(Call::Values, saved).map(drop),
            None => saved,
        }
    }
}

/// Loads what a [`CheckpointWriter`] has saved into the parts of the same names. The file of
/// [`MixedPrecision::save_checkpoint`] has the parts `model` and `optimizer`.
#[derive(Default)]
#[must_use = "nothing is loaded until `load`"]
pub struct CheckpointReader<'a> {
    parts: Vec<Pending<Load<'a>>>,
    allow_unused: bool,
}

impl<'a> CheckpointReader<'a> {
    /// With no parts.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds what [`CheckpointWriter::part`] takes. Its settings, and a schedule's scheduler, stay its own.
    pub fn part<P: CheckpointPart>(self, name: &str, part: &'a mut P) -> Self {
        self.with(name, part.kind(), part, P::with_part)
    }

    /// Adds a module.
    pub fn module(self, name: &str, module: &'a mut impl Module) -> Self {
        self.with(name, Kind::Module, module, parts::with_weights)
    }

    fn with<T>(
        mut self,
        name: &str,
        kind: Kind,
        target: &'a mut T,
        loaded: fn(&T, Part) -> Result<T, Problem>,
    ) -> Self {
        let work: Load<'a> = Box::new(move |part| {
            let loaded = loaded(target, part)?;
            Ok(Box::new(move || *target = loaded))
        });
        let name = name.to_owned();
        self.parts.push(Pending { name, kind, work });
        self
    }

    /// Lets the file have parts that are not loaded, as when only the model is wanted.
    pub fn allow_unused(mut self) -> Self {
        self.allow_unused = true;
        self
    }

    /// Loads every part or none, and returns the `state` that was saved.
    ///
    /// # Errors
    ///
    /// As [`MixedPrecision::load_checkpoint`], or if the file's parts have other names or kinds than these.
    pub fn load<S: DeserializeOwned>(self, path: impl AsRef<Path>) -> Result<S> {
        let path = path.as_ref();
        guarded("load", path, || {
            distinct(&self.parts)?;
            let Checkpoint { mut parts, state } = Checkpoint::read(path)?;
            let (all, mut commits) = (names(&parts), Vec::new());
            for Pending { name, kind, work } in self.parts {
                let found = parts.extract_if(.., |saved| saved.name == name).next();
                let missing = || format!("it has no part `{name}`, but only these: {all}");
                let found = found.ok_or_else(missing)?;
                let (saved, part) = (found.kind, found.part);
                if saved != kind {
                    let problem =
                        format!("its part `{name}` is of the kind {saved:?}, and not {kind:?}");
                    return Err(problem.into());
                }
                let placed = |problem| format!("{problem} (in its part `{name}`)");
                commits.push(work(part).map_err(placed)?);
            }
            if !parts.is_empty() && !self.allow_unused {
                let unused = names(&parts);
                return Err(format!("it also has {unused}. Give a `CheckpointReader` each part, or call its `allow_unused`").into());
            }
            let state = ciborium::from_reader(&*state)
                .map_err(|error| format!("it is from another program: {error}"))?;
            commits.into_iter().for_each(|commit| commit());
            Ok(state)
        })
    }
}

fn names(parts: &[Named]) -> String {
    let names: Vec<_> = parts.iter().map(|it| format!("`{}`", it.name)).collect();
    names.join(", ")
}

fn distinct<T>(parts: &[Pending<T>]) -> Result<(), String> {
    let mut names = HashSet::new();
    match parts.iter().find(|part| !names.insert(&part.name)) {
        Some(repeated) => Err(format!("two parts are named `{}`", repeated.name)),
        None => Ok(()),
    }
}

/// Every driver's `save_checkpoint`.
pub fn save(
    model: &impl CheckpointPart,
    path: &Path,
    optim: &impl CheckpointPart,
    state: &impl Serialize,
) -> Result<()> {
    let writer = CheckpointWriter::new().part(MODEL, model);
    writer.part(OPTIMIZER, optim).save(path, state)
}

/// Every driver's `load_checkpoint`.
pub fn load<S: DeserializeOwned>(
    model: &mut impl CheckpointPart,
    path: &Path,
    optim: &mut impl CheckpointPart,
) -> Result<S> {
    let reader = CheckpointReader::new().part(MODEL, model);
    reader.part(OPTIMIZER, optim).load(path)
}

impl<M: Module> MixedPrecision<M> {
    /// Saves the masters, running statistics, scaler and optimizer in one file. It is short for a [`CheckpointWriter`] with the parts
    /// `model` and `optimizer`.
    ///
    #[doc = crate::example::start!()]
    /// # let path = std::env::temp_dir().join(format!("run-{}.bpk", std::process::id()));
    /// model.save_checkpoint(&path, &optim, &100)?;
    ///
    /// let step: u64 = model.load_checkpoint(&path, &mut optim)?;
    /// assert_eq!(step, 100);
    /// # std::fs::remove_file(path)?;
    /// # Ok::<_, Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`CheckpointWriter::save`].
    pub fn save_checkpoint(
        &self,
        path: impl AsRef<Path>,
        optim: &(impl AmpOptimizer + CheckpointPart),
        state: &impl Serialize,
    ) -> Result<()> {
        save(self, path.as_ref(), optim, state)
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
        optim: &mut (impl AmpOptimizer + CheckpointPart),
    ) -> Result<S> {
        load(self, path.as_ref(), optim)
    }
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
