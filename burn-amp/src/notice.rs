//! Warnings that a user must see.

use std::io::Write;
use std::sync::{Mutex, PoisonError};

/// Logs `text` unless it has been said before. Where no logger takes warnings, it goes to standard error.
pub fn warn_once(text: String) {
    static SAID: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let mut said = SAID.lock().unwrap_or_else(PoisonError::into_inner);
    if said.contains(&text) {
        return;
    }
    match log::log_enabled!(log::Level::Warn) {
        true => log::warn!("{text}"),
        false => _ = writeln!(std::io::stderr(), "burn-amp: {text}"),
    }
    said.push(text);
}
