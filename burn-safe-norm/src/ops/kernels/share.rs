//! Shares a tensor's vectors out among threads.

use cubecl::prelude::*;

use burn_amp_core::extension::launch::{UNITS, grid};

/// About what the largest GPUs need in flight to reach their bandwidth.
const THREADS: usize = 1 << 17;
/// Vectors per thread.
const MAX_WORK: usize = 256;
/// Neighbouring threads that read neighbouring vectors.
const WARP: usize = 32;
/// Neighbouring threads of a planar walk that merge their partial results before storing them.
pub const POOL: u32 = 16;
/// Bytes of a cache line, and of the parts that memory moves it in.
const LINE: usize = 128;
const SECTOR: usize = 32;
/// In an interleaved walk, a cube reads numbers for each of its channels, and may leave a result for
/// each. This many values of a channel per cube keep that to a few percent of the bytes.
const VALUES: usize = 128;

/// A tensor as the kernels see it, with the packed axis counted in vectors.
#[derive(Clone, Copy)]
pub struct Work {
    pub rows: usize,
    pub columns: usize,
    pub run: usize,
    pub vector_bytes: usize,
    pub interleaved: bool,
    /// A software adapter has few cores, and pays dearly for each thread and barrier.
    pub software: bool,
}

/// See [`super::walk`]. There is at least one vector for each slice, column and start.
#[derive(Clone, Copy)]
pub struct Share {
    pub work: Work,
    pub slices: usize,
    pub starts: usize,
    /// Whether threads merge their results before storing them. In a planar walk, `starts` is then a
    /// multiple of [`POOL`].
    pub pooled: bool,
}

impl Work {
    pub fn elementwise(self) -> Share {
        self.share(match (self.software, self.interleaved) {
            (true, _) => 16,
            (false, true) => self.values_per_thread() / 2,
            (false, false) => 2,
        })
    }

    pub fn reduction(self) -> Share {
        let mut share = self.share(match (self.software, self.interleaved) {
            (true, true) => VALUES,
            (true, false) => 16,
            (false, true) => self.values_per_thread(),
            (false, false) => 4,
        });
        share.pooled = !self.software && (self.interleaved || share.starts >= POOL as usize);
        if share.pooled && !self.interleaved {
            share.starts -= share.starts % POOL as usize;
        }
        share
    }

    /// A cache line of columns, or two if rows start inside a sector, which two cubes then both move.
    /// A narrow tensor is not cut.
    fn least_tile(self) -> usize {
        let aligned = (self.columns * self.vector_bytes).is_multiple_of(SECTOR);
        let tile = if aligned { LINE } else { 2 * LINE } / self.vector_bytes;
        match self.columns < (2 * tile).min(UNITS as usize) {
            true => self.columns,
            false => tile,
        }
    }

    fn values_per_thread(self) -> usize {
        VALUES.div_ceil(UNITS as usize / self.least_tile()).max(8)
    }

    fn share(self, least: usize) -> Share {
        let each = (self.rows * self.columns * self.run / THREADS).clamp(least, MAX_WORK);
        let neighbours = match self.interleaved {
            true => WARP.div_ceil(self.columns),
            false => WARP,
        };
        let per_row = (self.run / neighbours).clamp(1, each);
        Share {
            work: self,
            slices: self.rows.div_ceil(each / per_row),
            starts: self.run.div_ceil(per_row),
            pooled: false,
        }
    }
}

impl Share {
    fn per_column(&self) -> usize {
        self.slices * self.starts
    }

    /// The columns of a cube in an interleaved walk. It takes more where each has little work.
    pub fn tile(&self) -> usize {
        let filling = UNITS as usize / self.per_column();
        filling.clamp(self.work.least_tile(), self.work.columns)
    }

    /// A cube's threads for each of those.
    pub fn depth(&self) -> usize {
        (UNITS as usize / self.tile()).min(self.per_column())
    }

    fn threads(&self) -> usize {
        if !self.work.interleaved {
            return self.work.columns * self.per_column();
        }
        let tiles = self.work.columns.div_ceil(self.tile());
        tiles * self.per_column().div_ceil(self.depth()) * UNITS as usize
    }

    pub fn grid(&self) -> CubeCount {
        grid(self.threads())
    }

    pub fn partials_per_column(&self) -> usize {
        self.per_column()
            .div_ceil(match (self.pooled, self.work.interleaved) {
                (false, _) => 1,
                (true, false) => POOL as usize,
                (true, true) => self.depth(),
            })
    }
}

#[test]
fn few_large_channels_and_many_small_ones_both_give_every_multiprocessor_of_an_h100_two_cubes() {
    // [8, 3, 224, 224] and [32, 2048, 7, 7], in vectors of eight halves.
    for (rows, columns, run) in [(8, 3, 224 * 224 / 8), (32, 2048 * 49 / 8, 1)] {
        let work = Work {
            rows,
            columns,
            run,
            vector_bytes: 16,
            interleaved: run == 1,
            software: false,
        };
        for share in [work.reduction(), work.elementwise()] {
            assert!(share.threads() >= 2 * 132 * UNITS as usize);
        }
        assert!(work.reduction().partials_per_column() < 1000);
    }
}
