//! What outlives a segment on one device: the twins, and for a replay the list of what was not rounded.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard};

use burn_amp_core::lock;
use burn_cubecl::CubeDevice;
use burn_cubecl::fusion::CubeFusionHandle;
use burn_ir::{HandleContainer, TensorId};

use super::rounding::Legacy;

/// Each segment pays for checking this many entries.
const CHECKS_PER_SEGMENT: usize = 32;

/// Its ids are the real ones.
#[derive(Default)]
pub struct Ledger {
    entries: HashMap<TensorId, (Legacy, Option<CubeFusionHandle>)>,
    checks_due: usize,
    /// How many replays are going on.
    observers: usize,
    wide: HashSet<TensorId>,
}

impl Ledger {
    pub fn legacy(&self, id: TensorId) -> Option<Legacy> {
        self.entries.get(&id).map(|(legacy, _)| *legacy)
    }

    pub fn twin(&self, id: TensorId) -> CubeFusionHandle {
        let twin = self.entries[&id].1.clone();
        twin.expect("its legacy says that it has a twin")
    }

    pub fn bequeath(&mut self, id: TensorId, legacy: Legacy, twin: Option<CubeFusionHandle>) {
        self.entries.insert(id, (legacy, twin));
    }

    pub fn forget(&mut self, id: TensorId) {
        self.entries.remove(&id);
    }

    /// Forgets the tensors that have died outside a segment, as by a read or on another thread.
    pub fn sweep(&mut self, handles: &HandleContainer<CubeFusionHandle>) {
        self.checks_due += CHECKS_PER_SEGMENT;
        if self.checks_due >= self.entries.len() {
            self.entries.retain(|id, _| handles.has_handle(id));
            self.checks_due = 0;
        }
    }

    pub fn note_wide(&mut self, ids: impl Iterator<Item = TensorId>) {
        if self.observers > 0 {
            self.wide.extend(ids);
        }
    }
}

#[derive(Clone, Default)]
pub struct SharedLedger(Arc<Mutex<Ledger>>);

impl SharedLedger {
    pub fn of(device: &CubeDevice) -> Self {
        static ALL: Mutex<Vec<(CubeDevice, SharedLedger)>> = Mutex::new(Vec::new());
        let mut all = lock(&ALL);
        let known = all.iter().position(|(known, _)| known == device);
        let at = known.unwrap_or_else(|| {
            all.push((device.clone(), Self::default()));
            all.len() - 1
        });
        all[at].1.clone()
    }

    pub fn lock(&self) -> MutexGuard<'_, Ledger> {
        lock(&self.0)
    }
}

/// While it lives, the device remembers which half tensors it has not rounded.
#[cfg(feature = "serve")]
pub struct Observation(SharedLedger);

#[cfg(feature = "serve")]
impl Observation {
    pub fn new(device: &CubeDevice) -> Self {
        let ledger = SharedLedger::of(device);
        ledger.lock().observers += 1;
        Self(ledger)
    }

    /// It knows once the tensor's segment has run.
    pub fn is_wide(&self, id: TensorId) -> bool {
        self.0.lock().wide.contains(&id)
    }
}

#[cfg(feature = "serve")]
impl Drop for Observation {
    fn drop(&mut self) {
        let mut ledger = self.0.lock();
        ledger.observers -= 1;
        if ledger.observers == 0 {
            ledger.wide = HashSet::new();
        }
    }
}
