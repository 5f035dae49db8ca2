//! Warnings that a user must see.

use std::io::Write;
use std::sync::{Mutex, PoisonError};

/// Logs `text`. Where no logger takes warnings, it goes to standard error.
pub fn warn(text: &str) {
    match log::log_enabled!(log::Level::Warn) {
        true => log::warn!("{text}"),
        false => _ = writeln!(std::io::stderr(), "burn-amp: {text}"),
    }
}

/// As [`warn`], unless this process has said it before.
pub fn warn_once(text: String) {
    static SAID: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let mut said = SAID.lock().unwrap_or_else(PoisonError::into_inner);
    if !said.contains(&text) {
        warn(&text);
        said.push(text);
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
