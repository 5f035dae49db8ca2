//! Saving a run, and going on from it.

mod container;
mod file;
mod format;
mod frozen;
mod parts;
mod weights;

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use burn::module::Module;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use file::Problem;
#[cfg_attr(not(feature = "train"), allow(unused_imports))]
pub use format::{Checkpoint, Kind, Named, PIECE_BYTES, Part};
pub use frozen::Marks;
pub use parts::{CheckpointPart, Loaded, Role};

use crate::error::{Error, Result, panic_text};
use crate::notice::warn;
use crate::optim::any::{AmpOptimizer, OptimizerMut};
use crate::precision::MixedPrecision;
use crate::settings::{Listed, changes};
use crate::world::{Call, World, is_in_a_job};
use format::{MODEL, OPTIMIZER};

type Save<'a> = Box<dyn FnOnce() -> Result<Part, Problem> + 'a>;
/// Makes sure that the part fits, and changes nothing.
type Load<'a> = Box<dyn FnOnce(Part) -> Result<Commit<'a>, Problem> + 'a>;
/// Puts the loaded part in the place of the old one.
type Commit<'a> = Box<dyn FnOnce() -> Role<'a> + 'a>;

/// A part that is yet to be saved or loaded.
struct Pending<T> {
    name: String,
    kind: Kind,
    settings: Listed,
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
        self.with(
            name,
            part.kind(),
            part.settings(),
            Box::new(|| part.to_part()),
        )
    }

    /// As [`part`](Self::part) for a model, without the weights that are frozen and still as they were before the first step. So a
    /// checkpoint of LoRA has only the adapters. After a mapper that may have changed values since then, it has all weights.
    ///
    /// The file holds a checksum of each of those weights. It loads as any other does, into a model that has the same ones, so keep
    /// what they came from.
    pub fn part_without_frozen<P: CheckpointPart>(mut self, name: &str, model: &'a P) -> Self {
        self.world = self.world.or(model.world());
        let work = || Ok(parts::leave_out(model.to_part()?, model.frozen_marks()?));
        self.with(name, model.kind(), model.settings(), Box::new(work))
    }

    /// Adds a module's weights and running statistics.
    pub fn module(self, name: &str, module: &'a impl Module) -> Self {
        self.with(
            name,
            Kind::Module,
            Listed::new(),
            Box::new(|| parts::of_module(module)),
        )
    }

    fn with(mut self, name: &str, kind: Kind, settings: Listed, work: Save<'a>) -> Self {
        let name = name.to_owned();
        self.parts.push(Pending {
            name,
            kind,
            settings,
            work,
        });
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
        // They are kept until the end, since rank 0 fetches the others' shards while it writes.
        let (mut parts, mut loans) = (Vec::new(), Vec::new());
        let saved = guarded("write", path, || {
            distinct(&self.parts)?;
            let save = |Pending {
                            name,
                            kind,
                            settings,
                            work,
                        }: Pending<Save>| {
                let mut part = work()?;
                part.details.settings = settings;
                loans.append(&mut part.loans);
                Ok(Named { name, kind, part })
            };
            // The other ranks go through every part, so this one must too, even after an error.
            let all: Vec<_> = self.parts.into_iter().map(save).collect();
            parts = all.into_iter().collect::<Result<_, Problem>>()?;
            if !writes {
                return Ok(());
            }
            parts::check_owners(&parts)?;
            let mut bytes = Vec::new();
            ciborium::into_writer(state, &mut bytes)?;
            let (parts, state) = (std::mem::take(&mut parts), bytes);
            file::replace(path, Checkpoint { parts, state }.into_writer()?)
        });
        match self.world {
            Some(world) => world.agree(Call::Values, saved).map(drop),
            // Every rank has written, each at its own pace.
            None => loans
                .iter()
                .fold(saved, |saved, (sharding, _)| sharding.end_reading(saved)),
        }
    }
}

/// Loads what a [`CheckpointWriter`] has saved into the parts of the same names. The file of
/// [`MixedPrecision::save_checkpoint`] has the parts `model` and `optimizer`.
///
/// If a part is a [`Distributed`](crate::Distributed) model, every rank must make the same call, with the same file.
#[derive(Default)]
#[must_use = "nothing is loaded until `load`"]
pub struct CheckpointReader<'a> {
    parts: Vec<Pending<Load<'a>>>,
    allow_unused: bool,
    world: Option<World>,
}

impl<'a> CheckpointReader<'a> {
    /// With no parts.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds what [`CheckpointWriter::part`] takes. Its settings, and a schedule's scheduler, stay its own. A warning names the
    /// settings that differ from the saved run's.
    pub fn part<P: CheckpointPart>(mut self, name: &str, part: &'a mut P) -> Self {
        self.world = self.world.or(part.world().cloned());
        self.with(
            (name, part.kind(), part.settings()),
            part,
            P::with_part,
            P::role,
        )
    }

    /// Adds a module.
    pub fn module(self, name: &str, module: &'a mut impl Module) -> Self {
        let role = |module| Role::Model(Box::new(parts::Bare(module)));
        self.with(
            (name, Kind::Module, Listed::new()),
            module,
            parts::with_weights,
            role,
        )
    }

    fn with<T>(
        mut self,
        (name, kind, settings): (&str, Kind, Listed),
        target: &'a mut T,
        loaded: fn(&T, Part) -> Result<T, Problem>,
        role: fn(&'a mut T) -> Role<'a>,
    ) -> Self {
        let work: Load<'a> = Box::new(move |part| {
            let loaded = loaded(target, part)?;
            Ok(Box::new(move || {
                *target = loaded;
                role(target)
            }))
        });
        let name = name.to_owned();
        self.parts.push(Pending {
            name,
            kind,
            settings,
            work,
        });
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
    pub fn load<S: DeserializeOwned>(mut self, path: impl AsRef<Path>) -> Result<S> {
        let (path, world) = (path.as_ref(), self.world.take());
        let fitted = guarded("load", path, || self.fit(path));
        let checksum = fitted.as_ref().map(|it| it.checksum).map_err(Error::clone);
        let checksums = world
            .as_ref()
            .map_or(Ok(Vec::new()), |it| it.agree(Call::Load, checksum));
        let (fitted, checksums) = (fitted?, checksums?);
        if let Some(rank) = checksums.iter().position(|it| *it != checksums[0]) {
            let problem =
                format!("the ranks differ: rank {rank} has read another file than rank 0");
            return guarded("load", path, || Err(problem.into()));
        }
        let settled = guarded("load", path, || {
            let mut roles: Vec<_> = fitted.commits.into_iter().map(|commit| commit()).collect();
            // The model may be about to be sharded, so the first step reads what this rank needs of the optimizers.
            roles.retain(|it| world.is_some() || !is_in_a_job() || matches!(it, Role::Model(_)));
            let halfway = |error| {
                format!("{error}. The parts are half loaded: load them again before you go on")
            };
            Ok(settle(roles).map_err(halfway)?)
        });
        match world {
            Some(world) => world.agree(Call::Load, settled).map(drop)?,
            None => settled?,
        }
        for change in fitted.changes {
            warn(&format!(
                "{} is from a run with other settings{change}",
                path.display()
            ));
        }
        Ok(fitted.state)
    }

    fn fit<S: DeserializeOwned>(self, path: &Path) -> Result<Fitted<'a, S>, Problem> {
        distinct(&self.parts)?;
        let (Checkpoint { mut parts, state }, checksum) = Checkpoint::open(path)?;
        let (all, mut commits, mut changed) = (names(&parts), Vec::new(), Vec::new());
        for Pending {
            name,
            kind,
            settings,
            work,
        } in self.parts
        {
            let found = parts.extract_if(.., |saved| saved.name == name).next();
            let missing = || format!("it has no part `{name}`, but only these: {all}");
            let found = found.ok_or_else(missing)?;
            let (saved, part) = (found.kind, found.part);
            if saved != kind {
                let problem =
                    format!("its part `{name}` is of the kind {saved:?}, and not {kind:?}");
                return Err(problem.into());
            }
            let listed = changes(&part.details.settings, &settings).join(", ");
            if !listed.is_empty() {
                changed.push(format!(
                    " in its part `{name}`: {listed}. The run goes on with the new ones"
                ));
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
        Ok(Fitted {
            commits,
            state,
            checksum,
            changes: changed,
        })
    }
}

/// A file that fits the parts, none of which has changed yet.
struct Fitted<'a, S> {
    commits: Vec<Commit<'a>>,
    state: S,
    checksum: u32,
    /// For each part whose settings are others than the saved ones.
    changes: Vec<String>,
}

/// Reads all that the loaded parts still have in the file.
pub fn settle(roles: Vec<Role>) -> Result<()> {
    let (mut models, mut optimizers) = (Vec::new(), Vec::new());
    for role in roles {
        match role {
            Role::Model(model) => models.push(model),
            Role::Optimizer(optim) => optimizers.push(optim),
            Role::Other => {}
        }
    }
    let mut settled = Ok(());
    for mut model in models {
        // State that finds no room on the device waits on the host, and the next step says why if that lasts.
        optimizers
            .iter_mut()
            .for_each(|optim| _ = model.admit(optim));
        settled = settled.and(model.settle());
    }
    optimizers
        .iter_mut()
        .map(OptimizerMut::hold_waiting)
        .fold(settled, Result::and)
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
    /// model, one with other tied weights, or another kind of optimizer. The model and the optimizer are then unchanged. If memory
    /// runs out after they have taken the file's place, the error says to load them again.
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
