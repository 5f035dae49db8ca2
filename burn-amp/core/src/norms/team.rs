//! The threads of one step of burn-amp's `DataParallel`. A barrier by itself cannot know that a replica has returned
//! without entering it.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use super::turns::Turns;

#[derive(Debug, Default)]
pub struct Team {
    pub(super) size: usize,
    pub(super) returned: AtomicUsize,
    pub(super) has_failed: AtomicBool,
    /// A member has entered a barrier, so one's failure may have caused another's.
    pub shares_statistics: AtomicBool,
    turns: Option<Turns>,
}

thread_local! {
    pub(super) static TEAM: RefCell<Option<Arc<Team>>> = const { RefCell::new(None) };
    /// This thread's rank in its team, and whether it is that replica's turn.
    static SEAT: Cell<(usize, bool)> = const { Cell::new((0, false)) };
}

impl Team {
    /// Its members run side by side, unless they are to take turns.
    pub fn of(size: usize, takes_turns: Option<Arc<AtomicBool>>) -> Arc<Self> {
        Arc::new(Self {
            size,
            turns: takes_turns.map(|it| Turns::among(size, it)),
            ..Self::default()
        })
    }

    /// Runs one member's `work`, which must not panic. Also returns how many had returned before it.
    pub fn run<T, E>(
        self: Arc<Self>,
        rank: usize,
        work: impl FnOnce() -> Result<T, E>,
    ) -> (Result<T, E>, usize) {
        let outer = (TEAM.replace(Some(self.clone())), SEAT.replace((rank, true)));
        self.turns
            .iter()
            .for_each(|turns| turns.wait_for_turn(rank));
        let result = work();
        TEAM.set(outer.0);
        SEAT.set(outer.1);
        self.has_failed.fetch_or(result.is_err(), Ordering::SeqCst);
        let place = self.returned.fetch_add(1, Ordering::SeqCst);
        self.turns.iter().for_each(|turns| turns.leave(rank));
        (result, place)
    }
}

/// Runs `work`, which draws no random numbers, between this replica's turn and its next. What the replica has drawn must have left
/// Burn's queues, which `flush` sees to.
pub fn out_of_turn<T>(flush: impl FnOnce(), work: impl FnOnce() -> T) -> T {
    let (team, (rank, has_turn)) = (TEAM.with_borrow(Clone::clone), SEAT.get());
    let Some(turns) = team.as_ref().and_then(|team| team.turns.as_ref()) else {
        return work();
    };
    if !has_turn {
        turns.set_exchanging(rank, true);
        let result = work();
        turns.set_exchanging(rank, false);
        return result;
    }
    flush();
    SEAT.set((rank, false));
    turns.end_turn(rank);
    let result = work();
    turns.wait_for_turn(rank);
    SEAT.set((rank, true));
    result
}
