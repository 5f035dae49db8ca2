//! Reads the parameters of a store one by one. Each read waits for the device, so small neighbours share one.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Mutex;

use burn::module::ParamId;
use burn_amp_core::lock;

use super::flat::Flat;
use crate::error::Result;

/// An arena is cut into windows of this many elements, and this many are kept.
const WINDOW: usize = 1 << 16;
const MOST_WINDOWS: usize = 16;

/// An arena, one of its planes, and a window's first element.
type Key = (usize, usize, usize);

pub struct Reader {
    pub store: Flat,
    windows: Mutex<HashMap<Key, Vec<f32>>>,
}

impl Reader {
    /// Of `store` as it is now.
    pub fn new(store: &Flat) -> Self {
        Self {
            store: store.clone(),
            windows: Mutex::default(),
        }
    }

    /// A parameter's part of a plane of floats.
    pub fn floats(&self, id: ParamId, plane: usize) -> Result<Vec<f32>> {
        let (place, param) = self.store.get(id).expect("it is one of the store's");
        let (within, len, of) = (
            place.offset % WINDOW,
            param.elements(),
            (place.arena, plane),
        );
        if within + len > WINDOW || 2 * len > WINDOW {
            return self.store.floats(of, place.offset, len);
        }
        let (mut windows, key) = (
            lock(&self.windows),
            (place.arena, plane, place.offset - within),
        );
        if windows.len() == MOST_WINDOWS && !windows.contains_key(&key) {
            windows.clear();
        }
        let window = match windows.entry(key) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(self.store.floats(of, key.2, WINDOW)?),
        };
        Ok(window[within..][..len].to_vec())
    }
}
