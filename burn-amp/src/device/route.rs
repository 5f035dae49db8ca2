//! What travels between processes. NCCL and MPI both follow these.

use std::ops::Range;

/// Some slices of a buffer, and the rank that they go to or come from.
#[derive(Clone, Debug)]
pub struct Leg {
    pub peer: usize,
    pub slices: Range<usize>,
}

/// From one buffer of equal slices to another. It has at most one leg to each rank, and one from each.
#[derive(Debug)]
pub struct Route {
    pub sends: Vec<Leg>,
    pub receives: Vec<Leg>,
}

fn end_of(legs: &[Leg]) -> usize {
    legs.iter().map(|leg| leg.slices.end).max().unwrap_or(0)
}

impl Route {
    /// The size of a slice, for a source of this `size`.
    pub fn slice_of(&self, size: usize) -> usize {
        assert!(size.is_multiple_of(self.slices_before()));
        size / self.slices_before()
    }

    pub fn slices_before(&self) -> usize {
        end_of(&self.sends)
    }

    pub fn slices_after(&self) -> usize {
        end_of(&self.receives)
    }

    /// The size of the target, for a source of this `size`.
    pub fn size_after(&self, size: usize) -> usize {
        self.slice_of(size) * self.slices_after()
    }

    /// How much of a source of this `size` leaves `rank`.
    pub fn sent_by(&self, rank: usize, size: usize) -> usize {
        let away = self.sends.iter().filter(|leg| leg.peer != rank);
        self.slice_of(size) * away.map(|leg| leg.slices.len()).sum::<usize>()
    }
}
