//! Warnings that a user must see.

use burn_amp_core::Library;

pub const LIBRARY: Library = Library {
    name: "burn-amp",
    has_kernels: cfg!(feature = "kernels"),
};

pub fn warn(text: &str) {
    LIBRARY.warn(text);
}

pub fn warn_once(text: String) {
    LIBRARY.warn_once(text);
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
