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
    /// Rejected updates per channel, on the device. `None` until a batch has had statistics.
    pub rejected: Option<Tensor<1>>,
}

impl History {
    /// Holding this also makes threads take turns at updating the running statistics.
    pub fn lock(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn count_fallback(&self, shape: &[usize]) {
        let mut counts = self.lock();
        counts.fallbacks += 1;
        let never_learned = counts.fallbacks == FALLBACKS_TO_WARN && counts.rejected.is_none();
        if never_learned && !WARNED.swap(true, Ordering::Relaxed) {
            log::warn!(
                "all {FALLBACKS_TO_WARN} batches of a BatchNorm so far had too few values per \
                 channel (the latest has shape {shape:?}), so its running statistics do not learn. \
                 That suits pretrained statistics. Otherwise use a larger batch or a GroupNorm"
            );
        }
    }
}
