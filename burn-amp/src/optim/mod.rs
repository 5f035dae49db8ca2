//! Fused SGD, Adam and AdamW. Their arithmetic is in [`crate::ops::method`].

mod config;
mod record;
mod state;

use burn::backend::{DispatchTensor, StreamId};
use burn::module::{Module, ParamId};
use burn::optim::OptimizerRecord;

pub use config::{FusedAdamConfig, FusedAdamWConfig, FusedSgdConfig};

use crate::error::{Error, Result};
use crate::ops::{self, Target, Update, UpdateIn};
use crate::scaler::{Done, Job, Trained, Updater};
use crate::{Warning, walk};
use config::Recipe;
use state::State;

/// An optimizer that checks, unscales, clips and applies all gradients in a few kernel launches.
///
/// Make one with [`FusedAdamWConfig`], [`FusedAdamConfig`] or [`FusedSgdConfig`], and pass it to
/// [`MixedPrecision::step`](crate::MixedPrecision::step), or to
/// [`LossScaler::step`](crate::LossScaler::step) for a plain f32 model. The kernels decide on the
/// device whether to skip, so the step does not wait for it. Clones of the optimizer and of the model
/// never change.
#[derive(Clone, Debug)]
pub struct FusedOptimizer {
    recipe: Result<Recipe>,
    state: State,
    /// Of the latest step. It wrote the moments in place, and no other stream knows to wait for that.
    stream: StreamId,
}

impl FusedOptimizer {
    fn new(recipe: Result<Recipe>) -> Self {
        Self {
            recipe,
            state: State::default(),
            stream: StreamId::current(),
        }
    }

    pub(crate) fn moments(&self) -> Result<usize> {
        Ok(self.recipe.as_ref().map_err(Error::clone)?.method.moments)
    }

    /// The moments and step counts, as a record that Burn's optimizer of the same name also loads.
    /// Waits for the device.
    ///
    /// # Errors
    ///
    /// If a setting is invalid or the device has failed.
    pub fn to_record(&self) -> Result<OptimizerRecord> {
        let moments = self.moments()?;
        let saved = self.stream.executes(|| self.state.download(moments))?;
        record::encode(saved, moments)
    }

    /// Replaces the state with a record from this kind of optimizer, or from Burn's of the same name.
    /// State is matched by parameter id, so load the model's record too. It goes to the model's
    /// device at the next step.
    ///
    /// # Errors
    ///
    /// If the record has the moments of another kind of optimizer. The state is then unchanged.
    pub fn load_record(&mut self, record: OptimizerRecord) -> Result<()> {
        let waiting = record::decode(record, self.moments()?)?;
        self.state = State::default();
        self.state.waiting = waiting;
        Ok(())
    }

    pub(crate) fn has_state_of(&self, id: ParamId) -> bool {
        self.state.residents.contains_key(&id) || self.state.waiting.contains_key(&id)
    }

    /// Whether it has state, and none of it is for a parameter of `module`.
    pub(crate) fn belongs_elsewhere(&self, module: &impl Module) -> bool {
        let mut fits = self.state.residents.is_empty() && self.state.waiting.is_empty();
        walk::visit(module, &mut |id, _: &str, _: DispatchTensor| {
            fits |= self.has_state_of(id)
        });
        !fits
    }

    /// A record that fits no parameter would otherwise restart the moments without a word.
    fn check_record_fits(&self, module: &impl Module) -> Result<()> {
        if !self.belongs_elsewhere(module) {
            return Ok(());
        }
        Err(Error::record(
            "the optimizer's state belongs to none of this module's parameters. Load the module's \
             record as well, which restores their ids",
        ))
    }
}

impl Updater for FusedOptimizer {
    fn squares(&self) -> bool {
        let squares =
            |it: &Recipe| it.method.moments >= 2 && !it.method.clamp && it.hyper.clip_norm == 0.0;
        self.recipe.as_ref().is_ok_and(squares)
    }

    fn update<M: Module>(&mut self, job: Job<'_>, module: &M) -> Result<Done> {
        let recipe = self.recipe.as_ref().map_err(Error::clone)?;
        if self.state.residents.is_empty() {
            self.check_record_fits(module)?;
            for message in recipe.unmatched_groups(module) {
                job.journal.raise(Warning::UnmatchedGroup, message);
            }
        }
        self.state.admit(&job.params, recipe, job.device)?;

        let target = |param: &Trained| {
            let resident = &self.state.residents[&param.id];
            Target {
                place: resident.place,
                lr: param.lr,
                weight_decay: resident.weight_decay,
                half: param.half,
            }
        };
        let update = Update {
            check: job.check,
            method: recipe.method,
            hyper: recipe.hyper,
            targets: job.params.iter().map(target).collect(),
        };
        let ids: Vec<_> = job.params.iter().map(|it| (it.id, it.half)).collect();

        // Kernels cannot fail here, and write in place only what nothing else holds. The portable
        // version can fail, so it gets a clone.
        let memory = match ops::can_launch(&update, job.device) {
            true => self.state.memory.take(),
            false => self.state.memory.clone(),
        };
        let inputs = UpdateIn {
            evidence: job.evidence,
            weights: job.params.into_iter().map(|param| param.weight).collect(),
            memory: memory.expect("a step has a parameter, and admitting it made a bank"),
        };
        let out = ops::run(update, inputs)?;
        (self.state.memory, self.stream) = (Some(out.memory), StreamId::current());

        Ok(Done::new(out.verdict).with(&ids, out.weights, out.halves))
    }
}
