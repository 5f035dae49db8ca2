//! The fused optimizers. Each is one file, and one line in the list below.

pub mod average;
pub mod config;
pub mod formula;
mod record;
mod state;

use burn::optim::OptimizerRecord;

use crate::error::{Error, Result};
use config::Recipe;
use formula::Formula;
pub use state::{Saved, State};

/// What is said of sharded state wherever the whole is needed.
pub const SHARDED: &str = "this optimizer has only one rank's part of a sharded state. `Distributed::gather` gives the whole";

/// A closure that is generic over the formula.
pub trait WithFormula {
    type Output;
    fn with<F: Formula>(self, formula: F) -> Self::Output;
}

macro_rules! optimizers {
    ($($file:ident: $formula:ident, $($config:ident),+;)+) => {
        $(mod $file;)+

        pub mod configs {
            $(pub use super::$file::{$($config),+};)+
        }

        /// Any optimizer's formula.
        #[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
        pub enum Method {
            $($formula($file::$formula),)+
        }

        $(impl From<$file::$formula> for Method {
            fn from(formula: $file::$formula) -> Self {
                Self::$formula(formula)
            }
        })+

        impl Method {
            pub fn apply<W: WithFormula>(self, work: W) -> W::Output {
                match self {
                    $(Self::$formula(formula) => work.with(formula),)+
                }
            }

            #[cfg(all(test, feature = "kernels"))]
            pub fn all() -> Vec<(&'static str, Self)> {
                vec![$((stringify!($file), Self::$formula(Default::default())),)+]
            }
        }
    };
}

// A server knows a formula by its place here, so new ones go last.
optimizers! {
    sgd: Sgd, FusedSgdConfig;
    adam: Adam, FusedAdamConfig, FusedAdamWConfig;
    lion: Lion, FusedLionConfig;
}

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
    fn new(recipe: Result<Recipe>) -> Self {
        Self {
            recipe,
            state: State::default(),
        }
    }

    pub(crate) fn recipe(&self) -> Result<&Recipe> {
        self.recipe.as_ref().map_err(Error::clone)
    }

    /// The size of the buffers that hold the moments. There are none before the first step.
    pub fn state_bytes(&self) -> usize {
        self.state.moments.bytes()
    }

    /// The moments and step counts, as a record that Burn's optimizer of the same name also loads.
    /// Waits for the device.
    ///
    /// # Errors
    ///
    /// If a setting is invalid, the state is sharded, or the device has failed.
    pub fn to_record(&self) -> Result<OptimizerRecord> {
        if self.state.shard.is_some() {
            return Err(Error::untrainable(SHARDED));
        }
        record::encode(self.recipe()?, self.state.download()?)
    }

    /// Replaces the state with a record from this kind of optimizer, or from Burn's of the same name.
    /// State is matched by parameter id, so load the model's record too. It goes to the model's
    /// device at the next step.
    ///
    /// # Errors
    ///
    /// If the record has the moments of another kind of optimizer. The state is then unchanged.
    pub fn load_record(&mut self, record: OptimizerRecord) -> Result<()> {
        self.state = State::loaded(record::decode(self.recipe()?, record)?);
        Ok(())
    }
}
