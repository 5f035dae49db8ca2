//! Partial results: how threads store them, and how a channel's become one, in a fixed order.

use burn::backend::ops::FloatTensorOps;
use burn::tensor::DType;
use burn_amp_core::extension::launch::{UNITS, bind_handle, grid, packed, thread_index};
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use cubecl::server::Handle;

use super::layout::Layout;
use super::share::{POOL, Share};
use super::walk::{Extents, Form, Place};

/// Partial results that one thread of the merging kernel takes, as long as there are threads to spare.
const WORK: usize = 4;
const SOFTWARE_WORK: usize = 64;

/// Two numbers and a count. As *moments* they are the mean and the sum of squared deviations from it.
/// Otherwise they are two plain sums.
pub type Partial = Vector<f32, Const<4>>;

/// The same in registers, for each lane of a vector.
#[derive(CubeType)]
pub struct Sums<N: Size> {
    pub first: Vector<f32, N>,
    pub second: Vector<f32, N>,
    pub count: f32,
}

type One = Const<1>;

#[cube]
fn lane<N: Size>(sums: &Sums<N>, #[comptime] at: usize) -> Partial {
    let mut partial = Partial::new(sums.count);
    partial.insert(0usize, sums.first.extract(at));
    partial.insert(1usize, sums.second.extract(at));
    partial
}

#[cube]
fn single(partial: Partial) -> Sums<One> {
    Sums::<One> {
        first: Vector::new(partial.extract(0usize)),
        second: Vector::new(partial.extract(1usize)),
        count: partial.extract(2usize),
    }
}

/// Moments merge by the formula of Chan, Golub and LeVeque, which subtracts no large sums.
#[cube]
fn merge<N: Size>(a: &Sums<N>, b: &Sums<N>, #[comptime] moments: bool) -> Sums<N> {
    let count = a.count + b.count;
    let mut first = a.first + b.first;
    let mut second = a.second + b.second;
    if moments {
        let gap = b.first - a.first;
        let shift = gap * Vector::new(b.count / count.max(1.0));
        first = a.first + shift;
        second += gap * shift * Vector::new(a.count);
    }
    Sums::<N> {
        first,
        second,
        count,
    }
}

#[cube]
fn merge_partials(a: Partial, b: Partial, #[comptime] moments: bool) -> Partial {
    lane::<One>(&merge::<One>(&single(a), &single(b), moments), 0usize)
}

/// How the first kernel of a pass leaves its results.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Storing {
    pub form: Form,
    pub pooled: bool,
}

impl Storing {
    pub fn of<const N: usize>(layout: &Layout<N>, share: &Share) -> Self {
        let (form, pooled) = (layout.form, share.pooled);
        Self { form, pooled }
    }
}

const NOWHERE: u32 = u32::MAX;

/// Where each thread of the cube will store, so that the results of one channel lie together. This waits
/// in shared memory, since `ptxas` spills a register that a loop has no use for.
#[cube]
pub fn targets<N: Size>(
    extents: &Extents,
    place: &Place,
    #[comptime] storing: Storing,
) -> Shared<[u32]> {
    let mut column = place.column;
    let mut own = place.slice * extents.starts + place.start;
    let mut stores = place.slice < extents.slices;
    if storing.form.interleaved {
        column *= N::value() as u32;
        if storing.pooled {
            own /= extents.depth;
            stores = stores && UNIT_POS_X < extents.tile;
        }
    } else if storing.pooled {
        stores = stores && own.is_multiple_of(POOL);
        own /= POOL;
    }
    let mut targets = Shared::<[u32]>::new_slice(UNITS as usize);
    targets[UNIT_POS_X as usize] = select(stores, column * extents.results + own, NOWHERE);
    targets
}

/// Stores the threads' results. All threads of the cube must call it.
#[cube]
pub fn store<N: Size>(
    partials: &mut [Partial],
    sums: &Sums<N>,
    targets: &Shared<[u32]>,
    extents: &Extents,
    #[comptime] storing: Storing,
    #[comptime] moments: bool,
) {
    if storing.form.interleaved {
        if storing.pooled {
            let all = pool::<N>(sums, UNIT_POS_X, extents.depth, extents.tile, moments);
            store_lanes::<N>(partials, &all, targets, extents);
        } else {
            store_lanes::<N>(partials, sums, targets, extents);
        }
    } else {
        let mut all = lane::<N>(sums, 0usize);
        #[unroll]
        for next in 1..N::value() {
            all = merge_partials(all, lane::<N>(sums, next), moments);
        }
        if storing.pooled {
            let pooled = pool::<One>(&single(all), UNIT_POS_X % POOL, POOL, 1u32, moments);
            all = lane::<One>(&pooled, 0usize);
        }
        store_lanes::<One>(partials, &single(all), targets, extents);
    }
}

#[cube]
fn store_lanes<N: Size>(
    partials: &mut [Partial],
    sums: &Sums<N>,
    targets: &Shared<[u32]>,
    extents: &Extents,
) {
    let first = targets[UNIT_POS_X as usize];
    if first != NOWHERE {
        #[unroll]
        for next in 0..N::value() {
            partials[(first + next as u32 * extents.results) as usize] = lane::<N>(sums, next);
        }
    }
}

/// Merges `size` rows of `step` neighbouring threads into the first row. `member` is the thread's place
/// among them all. In each round the upper half of the rows hands over to the lower. All threads of the
/// cube must call it.
#[cube]
fn pool<N: Size>(
    own: &Sums<N>,
    member: u32,
    size: u32,
    step: u32,
    #[comptime] moments: bool,
) -> Sums<N> {
    let mut firsts = Shared::<[Vector<f32, N>]>::new_slice(UNITS as usize);
    let mut seconds = Shared::<[Vector<f32, N>]>::new_slice(UNITS as usize);
    let mut counts = Shared::<[f32]>::new_slice(UNITS as usize);
    let unit = UNIT_POS_X as usize;
    let mut first = own.first;
    let mut second = own.second;
    let mut count = own.count;
    let mut left = size;
    // Even a single row passes a barrier, which keeps the targets out of registers.
    loop {
        let kept = left - left / 2;
        // A thread writes only once, so no round needs a second barrier.
        if member >= kept * step && member < left * step {
            firsts[unit] = first;
            seconds[unit] = second;
            counts[unit] = count;
        }
        sync_cube();
        if member + kept * step < left * step {
            let at = unit + (kept * step) as usize;
            let ours = Sums::<N> {
                first,
                second,
                count,
            };
            let theirs = Sums::<N> {
                first: firsts[at],
                second: seconds[at],
                count: counts[at],
            };
            let both = merge::<N>(&ours, &theirs, moments);
            first = both.first;
            second = both.second;
            count = both.count;
        }
        left = kept;
        if left == 1 {
            break;
        }
    }
    Sums::<N> {
        first,
        second,
        count,
    }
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
    // The spare threads of the last cube repeat the last channel.
    let first = channel.min(teams.channels - 1) * teams.partials;
    let mut own = partials[(first + member) as usize];
    for at in range_stepped(member + teams.size, teams.partials, teams.size) {
        own = merge_partials(own, partials[(first + at) as usize], moments);
    }
    let all = pool::<One>(&single(own), member, teams.size, 1u32, moments);
    Total {
        leads: channel < teams.channels && member == 0,
        channel: channel as usize,
        first: all.first.extract(0usize),
        second: all.second.extract(0usize),
    }
}

/// The buffer between the first two launches of a pass.
pub struct Partials {
    buffer: Handle,
    channels: usize,
    per_channel: usize,
    team_size: usize,
}

impl Partials {
    pub fn new<const N: usize>(layout: &Layout<N>, share: &Share) -> Self {
        let per_channel = layout.columns_per_channel * share.partials_per_column();
        let channels = layout.channels();
        let each = [WORK, SOFTWARE_WORK][usize::from(share.work.software)];
        let bytes = channels * per_channel * size_of::<[f32; 4]>();
        Self::over(layout.client().empty(bytes), channels, per_channel, each)
    }

    /// A member of a channel's team takes `each` of its results.
    fn over(buffer: Handle, channels: usize, per_channel: usize, each: usize) -> Self {
        let wanted = per_channel.div_ceil(each).next_power_of_two();
        Self {
            buffer,
            channels,
            per_channel,
            team_size: wanted.min(UNITS as usize),
        }
    }

    /// From their totals, which come replica by replica.
    pub fn of_replicas(totals: CubeTensor, channels: usize) -> Self {
        let per_channel = totals.meta.num_elements() / (4 * channels);
        let by_replica = CubeBackend::float_reshape(totals, [per_channel, channels, 4].into());
        let by_channel = packed(CubeBackend::float_swap_dims(by_replica, 0, 1));
        Self::over(by_channel.handle, channels, per_channel, WORK)
    }

    pub fn bind(&self) -> BufferArg {
        bind_handle(&self.buffer, DType::F32)
    }

    pub fn grid(&self) -> CubeCount {
        grid(self.channels * self.team_size)
    }

    pub fn teams(&self) -> TeamsLaunch {
        let (size, partials) = (self.team_size as u32, self.per_channel as u32);
        TeamsLaunch::new(self.channels as u32, size, partials)
    }
}
