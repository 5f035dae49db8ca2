//! The one type of all fused optimizers.

use burn::optim::OptimizerRecord;

use super::recipe::Recipe;
use super::record::Entries;
use super::state::{Shardable, State};
use crate::error::{Error, Result};

/// An optimizer that checks, unscales, clips and applies all gradients in a few kernel launches.
///
/// Make one from a config such as [`FusedAdamWConfig`](crate::FusedAdamWConfig), and pass it to
/// [`MixedPrecision::step`](crate::MixedPrecision::step), or to
/// [`LossScaler::step`](crate::LossScaler::step) for a plain f32 model. The kernels decide on the
/// device whether to skip, so the step does not wait for it. Clones of the optimizer and of the model
/// never change.
#[derive(Clone, Debug)]
pub struct FusedOptimizer {
    pub(crate) recipe: Result<Recipe>,
    pub(crate) state: State,
}

impl FusedOptimizer {
    pub(super) fn new(recipe: Result<Recipe>) -> Self {
        let state = State::default();
        Self { recipe, state }
    }

    pub(crate) fn recipe(&self) -> Result<&Recipe> {
        self.recipe.as_ref().map_err(Error::clone)
    }

    /// The size of the buffers that hold the moments. There are none before the first step.
    pub fn state_bytes(&self) -> usize {
        self.state.moments.bytes()
    }

    /// The moments and step counts, as a record that Burn's optimizer of the same name also loads.
    /// Waits for the device. If the state is sharded, every rank must call it.
    ///
    /// # Errors
    ///
    /// If a setting is invalid, or a rank or a device has failed.
    pub fn to_record(&self) -> Result<OptimizerRecord> {
        let recipe = self.recipe()?;
        Entries::of(recipe, self.state.held(Ok)?).into_record()
    }

    /// Replaces the state with a record from this kind of optimizer, or from Burn's of the same name.
    /// State is matched by parameter id, so load the model's record too. It goes to the model's
    /// device at the next step.
    ///
    /// # Errors
    ///
    /// If the record has the moments of another kind of optimizer. The state is then unchanged.
    pub fn load_record(&mut self, record: OptimizerRecord) -> Result<()> {
        self.state = State::loaded(Entries::of_record(record)?.into_state(self.recipe()?)?);
        Ok(())
    }
}
