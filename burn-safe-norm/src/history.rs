//! What a layer has been through. Its clones share this, as they share the running statistics.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use burn::module::{
    Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor,
};
use burn::tensor::{Device, Tensor};
use burn_amp_core::lock;
use burn_amp_core::norms::{Request, Tally, with_request};

use crate::settings::LIBRARY;

/// Fallbacks in a row before the layer warns.
const FALLBACKS_TO_WARN: u64 = 100;

#[derive(Clone, Debug, Default)]
pub struct History(Arc<Mutex<Counts>>);

#[derive(Debug, Default)]
pub struct Counts {
    pub fallbacks: u64,
    /// Since the latest batch with statistics.
    in_a_row: u64,
    /// Of the latest batch that fell back.
    shape: Vec<usize>,
    /// Rejected updates per channel, on each device that has had a batch with statistics.
    pub rejected: Vec<Tensor<1>>,
    /// The running mean and variance before the batches of the step that is under way.
    before: Option<[Tensor<1>; 2]>,
    /// Where the layer is in its model, if burn-amp has told it.
    path: Option<String>,
    /// Such layers come many to a model, so those that burn-amp steps together share one warning.
    has_warned: Arc<AtomicBool>,
}

impl Counts {
    /// Notes a batch that is about to move the `running` statistics.
    pub fn note_update(&mut self, running: &[Tensor<1>; 2]) {
        self.in_a_row = 0;
        self.before.get_or_insert_with(|| running.clone());
    }

    /// Takes out the counts on the device of `vector`, to be pushed again once they are updated.
    pub fn take_rejected(&mut self, vector: &Tensor<1>) -> Tensor<1> {
        let fits = |it: &Tensor<1>| it.device() == vector.device() && it.dims() == vector.dims();
        match self.rejected.iter().position(fits) {
            Some(at) => self.rejected.swap_remove(at),
            None => vector.zeros_like(),
        }
    }

    fn tally(&self) -> Tally {
        Tally {
            fallbacks: self.fallbacks,
            shape: self.shape.clone(),
            has_updated: !self.rejected.is_empty(),
            rejected: self.rejected.first().cloned(),
        }
    }

    fn add(&mut self, tally: Tally) {
        (0..tally.fallbacks).for_each(|_| self.count_fallback(&tally.shape));
        if tally.has_updated {
            self.in_a_row = 0;
        }
        if let Some(more) = tally.rejected {
            let sum = match self.rejected.is_empty() {
                true => more,
                false => self.take_rejected(&more) + more,
            };
            self.rejected.push(sum);
        }
    }

    pub fn count_fallback(&mut self, shape: &[usize]) {
        self.shape = shape.to_vec();
        self.fallbacks += 1;
        self.in_a_row += 1;
        if self.in_a_row == FALLBACKS_TO_WARN && !self.has_warned.swap(true, Ordering::Relaxed) {
            let layer = match self.path.as_ref().filter(|path| !path.is_empty()) {
                Some(path) => format!("the BatchNorm `{path}`"),
                None => format!("a BatchNorm of {} channels", shape[1]),
            };
            LIBRARY.warn(&format!(
                "the last {FALLBACKS_TO_WARN} batches of {layer} had too few values per channel (the latest has shape \
                 {shape:?}), so it is a learned scale and offset on running statistics that do not learn. \
                 That suits pretrained statistics and a pooled context. Otherwise use a larger batch or a GroupNorm"
            ));
        }
    }
}

impl History {
    /// Holding this also makes threads take turns at updating the running statistics.
    pub fn lock(&self) -> MutexGuard<'_, Counts> {
        lock(&self.0)
    }
}

impl Module for History {
    fn map<M: ModuleMapper>(self, _: &mut M) -> Self {
        // A count that a failed kernel was to write would fail every later batch. It starts again.
        let is_sound = |counts: &Tensor<1>| counts.clone().try_into_data().is_ok();
        let separated = with_request(|pending| {
            let mut counts = self.lock();
            match &pending.request {
                Request::SeparateCounts => return Some(Self::default()),
                Request::DropLostCounts => counts.rejected.retain(is_sound),
                Request::KeepBatches(has_warned) => {
                    (counts.before, counts.has_warned) = (None, has_warned.clone());
                    counts.path.get_or_insert_with(|| pending.layer());
                }
                Request::GiveTally => _ = pending.tallies.insert(pending.layer(), counts.tally()),
                Request::AddTally => {
                    let layer = pending.layer();
                    counts.add(pending.tallies.remove(&layer).unwrap_or_default());
                }
                Request::TakeBackBatches => {
                    let before = counts.before.take().into_iter().flatten();
                    for (field, value) in ["running_mean", "running_var"].into_iter().zip(before) {
                        pending.answer(field, value);
                    }
                }
            }
            None
        });
        separated.flatten().unwrap_or(self)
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
