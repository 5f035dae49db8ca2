//! The fused optimizers. Each is one file, and one line in the list below.

pub mod any;
pub mod average;
mod config;
pub mod formula;
mod fused;
pub mod recipe;
pub mod record;
mod state;

use formula::Formula;
pub use fused::FusedOptimizer;
pub use state::{Saved, SavedState, Shardable, Sharding, State};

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
