//! The time of a wait.

use std::time::{Duration, Instant};

/// Leaves out the time for which the process was suspended, so that a job which is stopped as a whole can go on. Look at it
/// more often than [`LONGEST_GAP`](Self::LONGEST_GAP).
#[derive(Clone, Copy)]
pub struct Stopwatch {
    looked: Instant,
    elapsed: Duration,
}

impl Stopwatch {
    /// A longer gap between two looks counts as this.
    pub const LONGEST_GAP: Duration = Duration::from_millis(250);

    pub fn start() -> Self {
        let (looked, elapsed) = (Instant::now(), Duration::ZERO);
        Self { looked, elapsed }
    }

    pub fn elapsed(&mut self) -> Duration {
        let before = std::mem::replace(&mut self.looked, Instant::now());
        self.elapsed += (self.looked - before).min(Self::LONGEST_GAP);
        self.elapsed
    }
}
