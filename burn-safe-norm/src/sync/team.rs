//! The threads of one step of burn-amp's `DataParallel`. A group by itself cannot know that a replica has
//! returned without entering.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

#[derive(Debug, Default)]
pub struct Team {
    pub step: u64,
    pub size: usize,
    returned: AtomicUsize,
    failed: AtomicBool,
}

impl Team {
    pub fn returned(&self) -> usize {
        self.returned.load(Ordering::SeqCst)
    }

    pub fn has_failed(&self) -> bool {
        self.failed.load(Ordering::SeqCst)
    }
}

thread_local! {
    static OWN: RefCell<Option<Arc<Team>>> = const { RefCell::new(None) };
}

fn teams() -> MutexGuard<'static, BTreeMap<u64, Arc<Team>>> {
    static TEAMS: Mutex<BTreeMap<u64, Arc<Team>>> = Mutex::new(BTreeMap::new());
    TEAMS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn own() -> Option<Arc<Team>> {
    OWN.with_borrow(Clone::clone)
}

/// Every layer of the model calls this and [`quit`], and once is enough.
pub fn join(step: u64, size: usize) {
    let new = || {
        Arc::new(Team {
            step,
            size,
            ..Team::default()
        })
    };
    OWN.set(Some(teams().entry(step).or_insert_with(new).clone()));
}

pub fn quit(failed: bool) {
    if let Some(team) = OWN.take() {
        team.failed.fetch_or(failed, Ordering::SeqCst);
        if team.returned.fetch_add(1, Ordering::SeqCst) + 1 == team.size {
            teams().remove(&team.step);
        }
    }
}
