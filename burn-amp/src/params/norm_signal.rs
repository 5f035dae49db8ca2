//! Tells burn-safe-norm's layers what only this crate knows. Neither crate depends on the other.
//!
//! Such a layer offers a flag with the id 0 to a mapper of this name, and to no other. The id that comes back is the
//! message: its kind in the lowest 2 bits, then a count of replicas in 14, then a step's number.

use burn::module::{Flag, Module, ModuleMapper, Param, ParamId};

#[derive(Clone, Copy)]
pub enum Signal {
    /// A forward pass has failed on the device.
    Recover,
    /// This thread is one of `replicas` in a data-parallel step, whose number no other step has.
    Begin { step: u64, replicas: usize },
    /// Its part of that step is over.
    End { failed: bool },
}

struct NormSignal {
    message: u64,
    heard: bool,
}

impl ModuleMapper for NormSignal {
    fn map_flag(&mut self, mut flag: Param<Flag>) -> Param<Flag> {
        if flag.id.val() == 0 {
            (flag.id, self.heard) = (ParamId::from(self.message), true);
        }
        flag
    }
}

impl Signal {
    /// Returns whether `module` has such a layer.
    pub fn send(self, module: &impl Module) -> bool {
        let message = match self {
            Self::Recover => 0,
            Self::Begin { step, replicas } => 1 | (replicas.min(0x3fff) as u64) << 2 | step << 16,
            Self::End { failed } => 2 + u64::from(failed),
        };
        let mut signal = NormSignal {
            message,
            heard: false,
        };
        let _ = module.clone().map(&mut signal);
        signal.heard
    }
}

/// Gives such layers counts of their own, which a clone would share. They know this mapper by its name too.
#[cfg(feature = "serve")]
pub struct OwnNormCounts;

#[cfg(feature = "serve")]
impl ModuleMapper for OwnNormCounts {}
