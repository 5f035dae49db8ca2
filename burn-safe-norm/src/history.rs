//! What a layer has been through. Its clones share this, as they share the running statistics.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::tensor::Tensor;

/// Fallbacks with no other batch among them before the layer warns.
const FALLBACKS_TO_WARN: u64 = 100;
/// One warning serves the process: such layers come many to a model.
static WARNED: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Debug, Default)]
pub struct History(Arc<Mutex<Counts>>);

#[derive(Debug, Default)]
pub struct Counts {
    pub fallbacks: u64,
    /// Rejected updates per channel, on each device that has had a batch with statistics.
    pub rejected: Vec<Tensor<1>>,
}

impl Counts {
    /// Takes out the counts on the device of `vector`, to be pushed again once they are updated.
    pub fn take_rejected(&mut self, vector: &Tensor<1>) -> Tensor<1> {
        let fits = |it: &Tensor<1>| it.device() == vector.device() && it.dims() == vector.dims();
        match self.rejected.iter().position(fits) {
            Some(at) => self.rejected.swap_remove(at),
            None => vector.zeros_like(),
        }
    }
}

impl History {
    /// Holding this also makes threads take turns at updating the running statistics.
    pub fn lock(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A count that a failed kernel was to write would fail every later batch. It starts again.
    pub fn drop_lost_counts(&self) {
        self.lock()
            .rejected
            .retain(|it| it.clone().try_into_data().is_ok());
    }

    pub fn count_fallback(&self, shape: &[usize]) {
        let mut counts = self.lock();
        counts.fallbacks += 1;
        let never_learned = counts.fallbacks == FALLBACKS_TO_WARN && counts.rejected.is_empty();
        if never_learned && !WARNED.swap(true, Ordering::Relaxed) {
            log::warn!(
                "all {FALLBACKS_TO_WARN} batches of a BatchNorm so far had too few values per \
                 channel (the latest has shape {shape:?}), so its running statistics do not learn. \
                 That suits pretrained statistics. Otherwise use a larger batch or a GroupNorm"
            );
        }
    }
}
