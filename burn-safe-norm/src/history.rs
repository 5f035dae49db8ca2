//! What a layer has been through. Its clones share this, as they share the running statistics.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use burn::module::{
    Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor,
};
use burn::tensor::{Device, Tensor};
use burn_amp_core::lock;
use burn_amp_core::norms::{Request, pending_request};

use crate::settings::LIBRARY;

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
        lock(&self.0)
    }

    pub fn count_fallback(&self, shape: &[usize]) {
        let mut counts = self.lock();
        counts.fallbacks += 1;
        let never_learned = counts.fallbacks == FALLBACKS_TO_WARN && counts.rejected.is_empty();
        if never_learned && !WARNED.swap(true, Ordering::Relaxed) {
            LIBRARY.warn(&format!(
                "all {FALLBACKS_TO_WARN} batches of a BatchNorm so far had too few values per \
                 channel (the latest has shape {shape:?}), so its running statistics do not learn. \
                 That suits pretrained statistics. Otherwise use a larger batch or a GroupNorm"
            ));
        }
    }
}

impl Module for History {
    fn map<M: ModuleMapper>(self, _: &mut M) -> Self {
        // A count that a failed kernel was to write would fail every later batch. It starts again.
        let is_sound = |counts: &Tensor<1>| counts.clone().try_into_data().is_ok();
        match pending_request() {
            Some(Request::SeparateCounts) => return Self::default(),
            Some(Request::DropLostCounts) => self.lock().rejected.retain(is_sound),
            None => {}
        }
        self
    }

    fn visit<V: ModuleVisitor>(&self, _: &mut V) {}

    fn collect_devices(&self, devices: Devices) -> Devices {
        devices
    }

    fn fork(self, _: &Device) -> Self {
        self
    }

    fn to_device(self, _: &Device) -> Self {
        self
    }

    fn materialize(self) -> Self {
        self
    }

    fn valid(&self) -> Self {
        self.clone()
    }

    fn train(self) -> Self {
        self
    }
}

impl ModuleDisplayDefault for History {
    fn content(&self, content: Content) -> Option<Content> {
        Some(content)
    }
}

impl ModuleDisplay for History {}
