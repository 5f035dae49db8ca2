//! Warnings that a user must see.

use std::sync::{Arc, Mutex};

use burn_amp_core::{Library, lock};

pub const LIBRARY: Library = Library {
    name: "burn-amp",
    has_kernels: cfg!(feature = "kernels"),
};

pub fn warn(text: &str) {
    LIBRARY.warn(text);
}

/// For what concerns the build or the machine. A warning about a model goes through that model's [`Said`].
pub fn warn_once(text: String) {
    LIBRARY.warn_once(text);
}

/// The warnings that have been given about one model. Its clones share them.
#[derive(Clone, Debug, Default)]
pub struct Said(Arc<Mutex<Vec<String>>>);

impl Said {
    pub fn once(&self, text: String) {
        let mut said = lock(&self.0);
        if !said.contains(&text) {
            warn(&text);
            said.push(text);
        }
    }
}

/// The items, or of a long list the first and the last few.
pub fn abridged(items: &[impl AsRef<str>]) -> String {
    const EACH_END: usize = 4;
    let mut items: Vec<_> = items.iter().map(AsRef::as_ref).collect();
    let between = items.len().saturating_sub(2 * EACH_END);
    let gap = format!("{between} more");
    if between > 1 {
        items.splice(EACH_END..EACH_END + between, [gap.as_str()]);
    }
    items.join(", ")
}
