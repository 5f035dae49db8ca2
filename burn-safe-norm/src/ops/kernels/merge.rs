//! Partial results: how threads store them, and how a channel's become one, in a fixed order.

use burn::tensor::DType;
use cubecl::prelude::*;
use cubecl::server::Handle;

use super::layout::Layout;
use super::share::{POOL, Share};
use super::walk::{Extents, Form, Place};
use super::{UNITS, bind_handle, thread_index};

/// Partial results that one thread of the merging kernel takes, as long as there are threads to spare.
const WORK: usize = 16;

/// Two numbers and a count. As *moments* they are the mean and the sum of squared deviations from it.
/// Otherwise they are two plain sums.
pub type Partial = Vector<f32, Const<4>>;

#[cube]
fn partial(first: f32, second: f32, count: f32) -> Partial {
    let mut partial = Partial::new(count);
    partial.insert(0usize, first);
    partial.insert(1usize, second);
    partial
}

/// Moments merge by the formula of Chan, Golub and LeVeque, which subtracts no large sums.
#[cube]
fn merge(a: Partial, b: Partial, #[comptime] moments: bool) -> Partial {
    if moments {
        let count = a.extract(2usize) + b.extract(2usize);
        let gap = b.extract(0usize) - a.extract(0usize);
        let shift = gap * (b.extract(2usize) / count);
        let squares = a.extract(1usize) + b.extract(1usize) + gap * shift * a.extract(2usize);
        partial(a.extract(0usize) + shift, squares, count)
    } else {
        a + b
    }
}

/// How the first kernel of a pass leaves its results.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Storing {
    pub form: Form,
    pub pooled: bool,
}

/// Stores a thread's results, so that those of one channel lie together. All threads of the cube must
/// call it.
#[cube]
pub fn store<N: Size>(
    partials: &mut [Partial],
    sums: (Vector<f32, N>, Vector<f32, N>, f32),
    extents: &Extents,
    place: &Place,
    #[comptime] storing: Storing,
    #[comptime] moments: bool,
) {
    let (first, second, count) = sums;
    let width = N::value();
    let per_column = extents.slices * extents.starts;
    let own = place.slice * extents.starts + place.start;
    let working = place.slice < extents.slices;
    if storing.form.interleaved {
        if working {
            #[unroll]
            for lane in 0..width {
                let at = (place.column * width as u32 + lane as u32) * per_column + own;
                partials[at as usize] = partial(first.extract(lane), second.extract(lane), count);
            }
        }
    } else {
        let at = place.column * per_column + own;
        let mut all = partial(first.extract(0usize), second.extract(0usize), count);
        #[unroll]
        for lane in 1..width {
            let next = partial(first.extract(lane), second.extract(lane), count);
            all = merge(all, next, moments);
        }
        if storing.pooled {
            all = among_neighbours(all, POOL, moments);
            if working && UNIT_POS_X.is_multiple_of(POOL) {
                partials[(at / POOL) as usize] = all;
            }
        } else if working {
            partials[at as usize] = all;
        }
    }
}

/// Merges over each group of `size` neighbouring threads, for the first of the group. All threads of the
/// cube must call it.
#[cube]
fn among_neighbours(own: Partial, size: u32, #[comptime] moments: bool) -> Partial {
    let mut shared = Shared::<[Partial]>::new_slice(UNITS as usize);
    shared[UNIT_POS_X as usize] = own;
    sync_cube();

    let mut all = own;
    if UNIT_POS_X.is_multiple_of(size) {
        for other in 1..size {
            all = merge(all, shared[(UNIT_POS_X + other) as usize], moments);
        }
    }
    all
}

/// Each channel has a team of neighbouring threads. Its size divides `UNITS`, and each member has at
/// least one partial result.
#[derive(CubeType, CubeLaunch)]
pub struct Teams {
    pub channels: u32,
    pub size: u32,
    pub partials: u32,
}

#[derive(CubeType)]
pub struct Total {
    /// Only the leader of a team has the numbers.
    pub leads: bool,
    pub channel: usize,
    pub first: f32,
    pub second: f32,
}

/// All threads of the cube must call it.
#[cube]
pub fn total(partials: &[Partial], teams: &Teams, #[comptime] moments: bool) -> Total {
    let (channel, member) = (thread_index() / teams.size, UNIT_POS_X % teams.size);
    let mut own = Partial::new(0.0);
    if channel < teams.channels {
        let first = channel * teams.partials;
        own = partials[(first + member) as usize];
        for at in range_stepped(member + teams.size, teams.partials, teams.size) {
            own = merge(own, partials[(first + at) as usize], moments);
        }
    }
    own = among_neighbours(own, teams.size, moments);
    Total {
        leads: channel < teams.channels && member == 0,
        channel: channel as usize,
        first: own.extract(0usize),
        second: own.extract(1usize),
    }
}

/// The buffer between the first two launches of a pass.
pub struct Partials {
    buffer: Handle,
    channels: usize,
    per_channel: usize,
    pub storing: Storing,
}

impl Partials {
    pub fn new<const N: usize>(layout: &Layout<N>, share: &Share) -> Self {
        let per_channel = layout.columns_per_channel * share.partials_per_column();
        let channels = layout.channels();
        Self {
            buffer: layout
                .client()
                .empty(channels * per_channel * size_of::<[f32; 4]>()),
            channels,
            per_channel,
            storing: Storing {
                form: layout.form,
                pooled: share.pooled,
            },
        }
    }

    pub fn bind(&self) -> BufferArg {
        bind_handle(&self.buffer, DType::F32)
    }

    fn team_size(&self) -> usize {
        let size = self.per_channel.div_ceil(WORK).next_power_of_two();
        size.min(UNITS as usize)
    }

    pub fn grid(&self) -> CubeCount {
        super::grid(self.channels * self.team_size())
    }

    pub fn teams(&self) -> TeamsLaunch {
        TeamsLaunch::new(
            self.channels as u32,
            self.team_size() as u32,
            self.per_channel as u32,
        )
    }
}
