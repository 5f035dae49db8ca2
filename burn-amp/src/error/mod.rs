mod divergence;

use std::any::Any;
use std::path::PathBuf;

use burn::tensor::ExecutionError;

pub use divergence::{Cause, Divergence, History};

use crate::dtype::Precision;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What can go wrong in training. The model and the optimizer stay usable, unless the device
/// fails inside the update itself.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Too many steps were skipped for a reason that no loss scale can mend, or an update was too large.
    #[error("{0}")]
    Diverged(Box<Divergence>),

    /// A setting is out of its range.
    #[error("invalid setting: `{field}` is {value}, but must be {expected}")]
    #[non_exhaustive]
    InvalidSetting {
        /// The setting's name.
        field: &'static str,
        /// The value that it was given.
        value: String,
        /// The values that it may have.
        expected: &'static str,
    },

    /// The device cannot compute in the precision that was asked for.
    #[error("this device has no {precision}; it supports {}", list(supported))]
    #[non_exhaustive]
    UnsupportedPrecision {
        /// What was asked for.
        precision: Precision,
        /// What the device has.
        supported: Vec<Precision>,
    },

    /// A layer would give wrong results in the chosen precision.
    #[error("the {layer}{} cannot run in {precision}: {advice}", place(path))]
    #[non_exhaustive]
    UnsupportedLayer {
        /// The layer's type.
        layer: String,
        /// Its path in the module, which is empty for the module itself.
        path: String,
        /// The precision that it would run in.
        precision: Precision,
        /// Why not, and what to do.
        advice: String,
    },

    /// A parameter, or the gradient given for it, cannot be used.
    #[error("parameter `{path}` {problem}")]
    #[non_exhaustive]
    Parameter {
        /// Its path in the module.
        path: String,
        /// What is wrong, and what to do.
        problem: String,
    },

    /// A layer was given input that does not fit it.
    #[error("this {layer} {problem}")]
    #[non_exhaustive]
    Input {
        /// The layer's type.
        layer: &'static str,
        /// What is wrong.
        problem: String,
    },

    /// The module was wrapped without autodiff, and so has no masters.
    #[error(
        "the module is not on an autodiff device, or was not when it was wrapped, so it has no f32 masters. Build it on `device.autodiff()`, or call `train()` on it, before `init`"
    )]
    NoAutodiff,

    /// The module has nothing to train.
    #[error("the module has no float parameters")]
    NoParameters,

    /// The loss is empty or on another device, or under `Learner` in f16 was not scaled.
    #[error("{0}")]
    Loss(String),

    /// The loss has reached no parameter for `patience` steps.
    #[error("{0}")]
    NoGradients(String),

    /// The gradients went another way than through the wrapper's `backward` and `step`.
    #[error("{0}")]
    BypassedStep(String),

    /// The counts of samples do not add up, or only some gradients have one.
    #[error("{0}")]
    Count(String),

    /// Gradients, an optimizer or an average belong to another model or device.
    #[error("{0}")]
    Mismatch(String),

    /// Sharded state met an optimizer or a step that needs the whole.
    #[error("{0}")]
    Sharded(String),

    /// `Learner` or the model trains in a way that mixed precision cannot follow.
    #[error("{0}")]
    UnsupportedTraining(String),

    /// Saved state cannot be loaded.
    #[error("cannot load the record: {problem}")]
    #[non_exhaustive]
    Record {
        /// What is wrong with it.
        problem: String,
    },

    /// A checkpoint cannot be written or loaded.
    #[error("cannot {action} the checkpoint {}: {problem}", path.display())]
    #[non_exhaustive]
    Checkpoint {
        /// "write" or "load".
        action: &'static str,
        /// The file.
        path: PathBuf,
        /// What is wrong.
        problem: String,
    },

    /// One device's part of a data-parallel step returned an error or panicked.
    #[error("replica {rank} failed: {message}")]
    #[non_exhaustive]
    Replica {
        /// Its device's place in the list.
        rank: usize,
        /// What went wrong there.
        message: String,
    },

    /// Another process of a distributed job has failed. It gets the error itself.
    #[error("rank {rank} failed: {message}")]
    #[non_exhaustive]
    Rank {
        /// The lowest that has.
        rank: usize,
        /// What went wrong there.
        message: String,
    },

    /// The processes of a distributed job cannot work together, or no longer.
    #[error("{problem}")]
    #[non_exhaustive]
    Job {
        /// What is wrong, and what to do.
        problem: String,
    },

    /// Burn's `Learner` stopped on an error of its own, such as one from the dataset.
    #[error("`Learner` stopped: {message}")]
    #[non_exhaustive]
    Learner {
        /// Burn's account of it.
        message: String,
    },

    /// A batch could not be replayed for a diagnosis or an audit.
    #[error("cannot replay the batch: {problem}")]
    #[non_exhaustive]
    Replay {
        /// What is wrong, and what to do.
        problem: String,
    },

    /// A step cannot be [captured](crate::Captured). It has not been taken, and nothing has changed.
    #[error("cannot capture the step: {problem}")]
    #[non_exhaustive]
    Capture {
        /// What is in the way.
        cause: Uncapturable,
        /// The same in words, with what to do.
        problem: String,
    },

    /// The device failed while running or reading a step.
    #[error("the device failed: {message}")]
    #[non_exhaustive]
    Execution {
        /// Burn's account of the failure.
        message: String,
    },
}

/// What keeps a step from being captured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Uncapturable {
    /// The closure reads a tensor.
    Read,
    /// The closure makes a tensor from the host's data.
    Upload,
    /// The closure does not do the same at every call.
    Branch,
    /// The optimizer is one of Burn's.
    Optimizer,
    /// The device is under autocast.
    Autocast,
    /// The norms share their statistics between devices.
    SharedNorms,
    /// The device has no graphs, or has refused this one.
    Device,
}

impl Error {
    pub(crate) fn capture(cause: Uncapturable, problem: impl Into<String>) -> Self {
        let problem = problem.into();
        Self::Capture { cause, problem }
    }

    pub(crate) fn parameter(path: &str, problem: impl Into<String>) -> Self {
        let (path, problem) = (path.to_owned(), problem.into());
        Self::Parameter { path, problem }
    }

    pub(crate) fn job(problem: impl ToString) -> Self {
        let problem = problem.to_string();
        Self::Job { problem }
    }

    pub(crate) fn record(problem: impl ToString) -> Self {
        let problem = problem.to_string();
        Self::Record { problem }
    }
}

impl From<ExecutionError> for Error {
    fn from(error: ExecutionError) -> Self {
        let message = error.to_string();
        Self::Execution { message }
    }
}

pub fn panic_text(payload: &(dyn Any + Send)) -> &str {
    let owned = payload.downcast_ref::<String>().map(String::as_str);
    let text = owned.or_else(|| payload.downcast_ref::<&str>().copied());
    text.unwrap_or("no reason was given")
}

/// The module itself has no path to name.
fn place(path: &str) -> String {
    match path {
        "" => String::new(),
        _ => format!(" at `{path}`"),
    }
}

fn list(items: &[impl ToString]) -> String {
    let items: Vec<_> = items.iter().map(ToString::to_string).collect();
    items.join(", ")
}
