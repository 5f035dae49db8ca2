//! The two libraries, and how their warnings reach the user.

use std::io::Write;
use std::sync::Mutex;

use crate::lock;

#[derive(Clone, Copy)]
pub struct Library {
    pub name: &'static str,
    /// It was built with a GPU's feature.
    pub has_kernels: bool,
}

impl Library {
    /// Logs `text`. Where no logger takes warnings, it goes to standard error.
    pub fn warn(self, text: &str) {
        let target = self.name.replace('-', "_");
        match log::log_enabled!(target: &target, log::Level::Warn) {
            true => log::warn!(target: &target, "{text}"),
            // In one piece, so that a launcher does not mix the lines of several processes.
            false => _ = std::io::stderr().write_all(format!("{}: {text}\n", self.name).as_bytes()),
        }
    }

    /// As [`warn`](Self::warn), unless this process has said it before.
    pub fn warn_once(self, text: String) {
        static SAID: Mutex<Vec<String>> = Mutex::new(Vec::new());
        let mut said = lock(&SAID);
        if !said.contains(&text) {
            self.warn(&text);
            said.push(text);
        }
    }
}
