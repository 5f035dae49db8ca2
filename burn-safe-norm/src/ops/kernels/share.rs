//! Shares a tensor's vectors out among threads.

use cubecl::ir::HardwareProperties;
use cubecl::prelude::*;

/// About what the largest GPUs need in flight to reach their bandwidth.
const THREADS: usize = 1 << 17;
/// Vectors per thread.
const MAX_WORK: usize = 256;
/// Neighbouring threads that read neighbouring vectors.
const WARP: usize = 32;
/// Neighbouring threads that merge their partial results before storing them.
pub const POOL: u32 = 16;

/// A tensor as the kernels see it, with the packed axis counted in vectors.
#[derive(Clone, Copy)]
pub struct Work {
    pub rows: usize,
    pub columns: usize,
    pub run: usize,
    pub interleaved: bool,
    /// A software adapter has few cores, and pays dearly for each thread and barrier.
    pub software: bool,
}

/// One with the bindings that WebGPU guarantees, and no more, gets the settings of a GPU. That lets
/// the tests run those.
pub fn is_software(hardware: &HardwareProperties) -> bool {
    hardware.plane_size_max <= 8 && hardware.max_bindings > super::BINDINGS
}

/// See [`super::walk`]. Every thread gets at least one vector.
#[derive(Clone, Copy)]
pub struct Share {
    pub work: Work,
    pub slices: usize,
    pub starts: usize,
    /// Whether `starts` is a multiple of [`POOL`], and each pool stores one partial result.
    pub pooled: bool,
}

impl Work {
    pub fn elementwise(self) -> Share {
        self.share(2)
    }

    /// Each lane of an interleaved walk leaves a partial result, so those threads take more.
    pub fn reduction(self) -> Share {
        let mut share = self.share(if self.interleaved { 8 } else { 4 });
        if !self.software && !self.interleaved && share.starts >= POOL as usize {
            share.pooled = true;
            share.starts -= share.starts % POOL as usize;
        }
        share
    }

    fn share(self, least: usize) -> Share {
        let least = if self.software { 16 } else { least };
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
    fn threads(&self) -> usize {
        self.slices * self.work.columns * self.starts
    }

    pub fn grid(&self) -> CubeCount {
        super::grid(self.threads())
    }

    pub fn partials_per_column(&self) -> usize {
        self.slices * self.starts / if self.pooled { POOL as usize } else { 1 }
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
            interleaved: run == 1,
            software: false,
        };
        for share in [work.reduction(), work.elementwise()] {
            assert!(share.threads() >= 2 * 132 * super::UNITS as usize);
        }
        assert!(work.reduction().partials_per_column() < 1000);
    }
}
