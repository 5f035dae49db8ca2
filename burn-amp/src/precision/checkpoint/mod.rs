//! Saving a run, and going on from it.

mod parts;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use burn::module::Module;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use parts::CheckpointPart;

use super::MixedPrecision;
use crate::checkpoint::{Checkpoint, Kind, MODEL, OPTIMIZER, Part, Problem};
use crate::error::{Error, Result, panic_text};
use crate::optim::FusedOptimizer;
use crate::params::Table;
use crate::sealed::Inside;

type Save<'a> = Box<dyn FnOnce() -> Result<Part, Problem> + 'a>;
/// Does all that can fail, and returns the rest.
type Load<'a> = Box<dyn FnOnce(Part) -> Result<Box<dyn FnOnce() + 'a>, Problem> + 'a>;

/// Saves the parts of any run in one file, each under a name of your choice. [`CheckpointReader`] loads them.
///
/// ```
/// # use burn::lr_scheduler::constant::ConstantLr;
/// # use burn::nn::LinearConfig;
/// # use burn::optim::AdamConfig;
/// # use burn_amp::*;
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let device = DeviceSet::find(BackendChoice::Auto)?.first()?.autodiff();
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
/// # Ok(std::fs::remove_file(path)?)
/// # }
/// ```
#[derive(Default)]
#[must_use = "nothing is written until `save`"]
pub struct CheckpointWriter<'a> {
    parts: Vec<(String, Kind, Save<'a>)>,
}

impl<'a> CheckpointWriter<'a> {
    /// With no parts.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a wrapped model with its scaler, a bare scaler, an optimizer with any average, or a schedule.
    pub fn part<P: CheckpointPart>(mut self, name: &str, part: &'a P) -> Self {
        self.parts
            .push((name.to_owned(), P::KIND, Box::new(|| part.to_part(Inside))));
        self
    }

    /// Adds a module's weights and running statistics.
    pub fn module(mut self, name: &str, module: &'a impl Module) -> Self {
        self.parts.push((
            name.to_owned(),
            Kind::Module,
            Box::new(|| parts::of_module(module)),
        ));
        self
    }

    /// Writes the parts and `state`, as [`MixedPrecision::save_checkpoint`] does. Waits for the device.
    ///
    /// # Errors
    ///
    /// [`Error::Checkpoint`] if two parts have one name, the file cannot be written, or the device has failed. An
    /// earlier file is then as it was.
    pub fn save(self, path: impl AsRef<Path>, state: &impl Serialize) -> Result<()> {
        let path = path.as_ref();
        guarded("write", path, || {
            distinct(&self.parts)?;
            let mut checkpoint = Checkpoint {
                parts: Vec::new(),
                state: Vec::new(),
            };
            ciborium::into_writer(state, &mut checkpoint.state)?;
            for (name, kind, save) in self.parts {
                checkpoint.parts.push((name, kind, save()?));
            }
            checkpoint.write(path)
        })
    }
}

/// Loads what a [`CheckpointWriter`] has saved into the parts of the same names. The file of
/// [`MixedPrecision::save_checkpoint`] has the parts `model` and `optimizer`.
#[derive(Default)]
#[must_use = "nothing is loaded until `load`"]
pub struct CheckpointReader<'a> {
    parts: Vec<(String, Kind, Load<'a>)>,
    allow_unused: bool,
}

impl<'a> CheckpointReader<'a> {
    /// With no parts.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds what [`CheckpointWriter::part`] takes. Its settings, and a schedule's scheduler, stay its own.
    pub fn part<P: CheckpointPart>(self, name: &str, part: &'a mut P) -> Self {
        self.with(name, P::KIND, part, |it, saved| it.with_part(saved, Inside))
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
        let load: Load<'a> = Box::new(move |part| {
            let loaded = loaded(target, part)?;
            Ok(Box::new(move || *target = loaded))
        });
        self.parts.push((name.to_owned(), kind, load));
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
            for (name, kind, load) in self.parts {
                let found = parts.extract_if(.., |(saved, ..)| *saved == name).next();
                let (_, saved, part) = found
                    .ok_or_else(|| format!("it has no part `{name}`, but only these: {all}"))?;
                if saved != kind {
                    return Err(format!(
                        "its part `{name}` is of the kind {saved:?}, and not {kind:?}"
                    )
                    .into());
                }
                commits.push(
                    load(part).map_err(|problem| format!("{problem} (in its part `{name}`)"))?,
                );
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

fn names<T>(parts: &[(String, Kind, T)]) -> String {
    let names: Vec<_> = parts.iter().map(|(name, ..)| format!("`{name}`")).collect();
    names.join(", ")
}

fn distinct<T>(parts: &[(String, Kind, T)]) -> Result<(), String> {
    let mut names = std::collections::HashSet::new();
    let repeated = parts.iter().find(|(name, ..)| !names.insert(name));
    repeated.map_or(Ok(()), |(name, ..)| {
        Err(format!("two parts are named `{name}`"))
    })
}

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
            let has_stepped = self.scaler().stepped_ids().any(|id| optim.state.has(id));
            if !has_stepped && optim.state.belongs_elsewhere(&Table::of(&**self)) {
                return Err("the optimizer's state belongs to none of this model's parameters. Pass the optimizer that steps it".into());
            }
            Ok(())
        })?;
        CheckpointWriter::new()
            .part(MODEL, self)
            .part(OPTIMIZER, optim)
            .save(path, state)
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
        CheckpointReader::new()
            .part(MODEL, self)
            .part(OPTIMIZER, optim)
            .load(path)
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
