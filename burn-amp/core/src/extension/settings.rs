//! The settings of the operations that a thread queues. Fusion sees only their names and tensors.

use std::cell::RefCell;

use super::Op;

/// An operation's name, and its settings as bytes.
pub type Settings = (&'static str, Vec<u8>);

thread_local! {
    static NOTED: RefCell<Option<Vec<Settings>>> = const { RefCell::new(None) };
}

/// Runs `code`, and returns the settings of all that it has queued.
pub fn noting<T>(code: impl FnOnce() -> T) -> (Vec<Settings>, T) {
    NOTED.set(Some(Vec::new()));
    let output = code();
    (NOTED.take().unwrap_or_default(), output)
}

pub(super) fn note<O: Op>(op: &O) {
    NOTED.with_borrow_mut(|noted| {
        if let Some(noted) = noted {
            noted.push((O::NAME, postcard::to_allocvec(op).unwrap_or_default()));
        }
    });
}
