//! The order of the samples. It follows from the seed alone, so it is the same however a step is split
//! among devices and micro-batches, and a run can enter it anywhere.

use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use serde::{Deserialize, Serialize};

/// Where the next step begins.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Position {
    pub epoch: usize,
    pub offset: usize,
}

pub struct Batches {
    samples: usize,
    /// Samples in a full step.
    size: usize,
    seed: u64,
    /// The number of the first step, and its position.
    start: (usize, Position),
    shuffled: Option<(usize, Vec<usize>)>,
}

impl Batches {
    pub fn new(samples: usize, size: usize, seed: u64, start: (usize, Position)) -> Self {
        Self {
            samples,
            size,
            seed,
            start,
            shuffled: None,
        }
    }

    fn steps_from(&self, offset: usize) -> usize {
        (self.samples - offset).div_ceil(self.size)
    }

    /// The run's total of steps when it ends after `epochs`.
    pub fn steps_in(&self, epochs: usize) -> usize {
        let (first, Position { epoch, offset }) = self.start;
        let Some(whole) = epochs.checked_sub(epoch + 1) else {
            return first;
        };
        let later = whole.saturating_mul(self.steps_from(0));
        later.saturating_add(first + self.steps_from(offset))
    }

    pub fn position(&self, step: usize) -> Position {
        let (first, Position { epoch, offset }) = self.start;
        match (step - first).checked_sub(self.steps_from(offset)) {
            None => Position {
                epoch,
                offset: offset + (step - first) * self.size,
            },
            Some(later) => Position {
                epoch: epoch + 1 + later / self.steps_from(0),
                offset: later % self.steps_from(0) * self.size,
            },
        }
    }

    /// The indices of a step's samples.
    pub fn at(&mut self, step: usize) -> &[usize] {
        let Position { epoch, offset } = self.position(step);
        self.shuffled.take_if(|(of, _)| *of != epoch);
        let (_, order) = self.shuffled.get_or_insert_with(|| {
            let mut order: Vec<_> = (0..self.samples).collect();
            order.shuffle(&mut StdRng::seed_from_u64(derived_seed(self.seed, epoch)));
            (epoch, order)
        });
        let rest = &order[offset..];
        &rest[..rest.len().min(self.size)]
    }
}

/// A seed for each number that differs from those of nearby seeds.
pub fn derived_seed(seed: u64, number: usize) -> u64 {
    seed.wrapping_mul(0x9e37_79b9_7f4a_7c15)
        .wrapping_add(number as u64)
}
