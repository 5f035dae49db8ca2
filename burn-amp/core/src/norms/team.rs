//! The threads of one step of burn-amp's `DataParallel`. A barrier by itself cannot know that a replica has returned
//! without entering it.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

#[derive(Debug, Default)]
pub struct Team {
    pub(super) size: usize,
    pub(super) returned: AtomicUsize,
    pub(super) has_failed: AtomicBool,
    /// A member has entered a barrier, so one's failure may have caused another's.
    pub shares_statistics: AtomicBool,
}

thread_local! {
    pub(super) static TEAM: RefCell<Option<Arc<Team>>> = const { RefCell::new(None) };
}

impl Team {
    pub fn of(size: usize) -> Arc<Self> {
        Arc::new(Self {
            size,
            ..Self::default()
        })
    }

    /// Runs one member's `work`, which must not panic. Also returns how many had returned before it.
    pub fn run<T, E>(
        self: Arc<Self>,
        work: impl FnOnce() -> Result<T, E>,
    ) -> (Result<T, E>, usize) {
        let outer = TEAM.replace(Some(self.clone()));
        let result = work();
        TEAM.set(outer);
        self.has_failed.fetch_or(result.is_err(), Ordering::SeqCst);
        (result, self.returned.fetch_add(1, Ordering::SeqCst))
    }
}
