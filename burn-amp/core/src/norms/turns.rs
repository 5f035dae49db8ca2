//! Lets the replicas of a step run their forward passes one at a time, in a fixed order.
//!
//! Burn has one random generator for the whole process, so replicas that drew from it together would get other masks in each run.
//! Replica 0 takes its first turn, then replica 1 its first, and so on in rounds. A turn ends at a backward pass or a shared norm.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::lock;

/// A replica that has been in a norm's backward exchange for this long may be waiting for one whose turn comes after its own.
const STUCK: Duration = Duration::from_secs(2);
/// One whose turn lasts this long may be waiting for the others at a barrier of the program's own.
const LONGEST_TURN: Duration = Duration::from_secs(30);

#[derive(Clone, Default, Debug)]
struct Seat {
    /// The turns that it has ended, or `usize::MAX` once it has returned.
    ended: usize,
    exchanging_since: Option<Instant>,
}

#[derive(Debug)]
pub struct Turns {
    seats: Mutex<Vec<Seat>>,
    changed: Condvar,
    is_wanted: Arc<AtomicBool>,
}

impl Turns {
    /// They take turns for as long as `is_wanted` is set, and clear it if that cannot work.
    pub fn among(replicas: usize, is_wanted: Arc<AtomicBool>) -> Self {
        let (seats, changed) = (Mutex::new(vec![Seat::default(); replicas]), Condvar::new());
        Self {
            seats,
            changed,
            is_wanted,
        }
    }

    pub fn wait_for_turn(&self, rank: usize) {
        let mut seats = lock(&self.seats);
        let own = (seats[rank].ended, rank);
        let comes_first = |(other, seat): (usize, &Seat)| {
            (seat.ended, other) < own && seat.exchanging_since.is_none_or(|it| it.elapsed() < STUCK)
        };
        let mut quiet = Duration::ZERO;
        while self.is_wanted.load(Ordering::SeqCst) && seats.iter().enumerate().any(comes_first) {
            let (woken, waited) = self
                .changed
                .wait_timeout(seats, STUCK)
                .unwrap_or_else(PoisonError::into_inner);
            (seats, quiet) = (
                woken,
                if waited.timed_out() {
                    quiet + STUCK
                } else {
                    Duration::ZERO
                },
            );
            if quiet >= LONGEST_TURN {
                self.is_wanted.store(false, Ordering::SeqCst);
                self.changed.notify_all();
            }
        }
    }

    pub fn end_turn(&self, rank: usize) {
        lock(&self.seats)[rank].ended += 1;
        self.changed.notify_all();
    }

    pub fn leave(&self, rank: usize) {
        lock(&self.seats)[rank].ended = usize::MAX;
        self.changed.notify_all();
    }

    pub fn set_exchanging(&self, rank: usize, is_exchanging: bool) {
        lock(&self.seats)[rank].exchanging_since = is_exchanging.then(Instant::now);
    }
}
