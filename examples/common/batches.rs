use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;

use super::Flags;

/// The indices of each step's samples, without end. Every epoch is shuffled anew.
pub struct Batches {
    order: Vec<usize>,
    next: usize,
    size: usize,
    rng: StdRng,
}

impl Batches {
    pub fn new(samples: usize, flags: &Flags) -> Self {
        Self {
            order: (0..samples).collect(),
            next: samples,
            size: flags.batch_size.get(),
            rng: StdRng::seed_from_u64(flags.seed),
        }
    }
}

impl Iterator for Batches {
    type Item = Vec<usize>;

    fn next(&mut self) -> Option<Vec<usize>> {
        if self.next == self.order.len() {
            self.order.shuffle(&mut self.rng);
            self.next = 0;
        }
        let rest = self.order[self.next..].iter();
        let batch: Vec<_> = rest.take(self.size).copied().collect();
        self.next += batch.len();
        Some(batch)
    }
}
