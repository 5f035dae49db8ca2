//! Requests to all the norms in a module. Only a mapper reaches a layer, and it can carry no message, so the thread holds that.

use std::cell::Cell;

use burn::module::{Module, ModuleMapper};

#[derive(Clone, Copy)]
pub enum Request {
    /// A forward pass has failed on the device, so counts that it was to write may be lost.
    DropLostCounts,
    /// The module is a copy whose batches its clones should not count.
    SeparateCounts,
}

thread_local! {
    static PENDING: Cell<Option<Request>> = const { Cell::new(None) };
}

struct Carrier;

impl ModuleMapper for Carrier {}

impl Drop for Carrier {
    fn drop(&mut self) {
        PENDING.set(None);
    }
}

pub fn request<M: Module>(module: M, request: Request) -> M {
    PENDING.set(Some(request));
    module.map(&mut Carrier)
}

/// What a layer is asked, if anything, while it is being mapped.
pub fn pending_request() -> Option<Request> {
    PENDING.get()
}
