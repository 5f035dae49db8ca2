//! The table's gradient as CubeCL kernels, with no atomics.
//!
//! The lookups are sorted by row, and within one by position. A row's team then finds its own by bisection, and adds
//! them in that order. So that a frequent token does not hold up the rest, whole chunks of one row's lookups are summed first.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::{DType, Shape};
use burn_amp_core::extension::launch::{self, bind, blank, grid, thread_index, units};
use burn_amp_core::extension::rows::{self, Crew, Rows, Teams, seat, widened};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::{ElemType, HardwareProperties};
use cubecl::prelude::*;

use crate::layers::index_of;

/// Sorted runs that one launch merges.
const RUNS: u32 = 16;
const CHUNK: u32 = 64;
/// With more, the end of the last runs would not fit in 32 bits.
const MOST_LOOKUPS: usize = 1 << 27;

/// A row, and the position that asked for it.
type Lookup = Vector<u32, Const<2>>;

/// The most that a row's sum takes: its whole chunks, and a part of one at either end.
fn rounds(lookups: usize) -> usize {
    lookups / CHUNK as usize + 2 * CHUNK as usize
}

pub fn fits(hardware: &HardwareProperties, upstream: &Shape, table: &Shape) -> bool {
    let lookups = upstream[0] * upstream[1];
    lookups <= MOST_LOOKUPS
        && launch::fits(hardware, table)
        && rows::fits(hardware, upstream, rounds(lookups))
}

#[cube(launch_unchecked)]
pub fn list_lookups<I: Int>(
    indices: &[I],
    lookups: &mut [Lookup],
    count: u32,
    #[define(I)] _index: ElemType,
) {
    let at = thread_index();
    if at < count {
        let index = index_of::<I>(indices[at as usize]);
        let mut lookup = Lookup::new(at);
        lookup.insert(0usize, u32::cast_from(select(index < 0, i32::MAX, index)));
        lookups[at as usize] = lookup;
    }
}

/// The first place from `start` to `end` whose row is at least `row`.
#[cube]
fn bisect(lookups: &[Lookup], start: u32, end: u32, row: u32) -> u32 {
    let mut low = start;
    let mut high = end;
    while low < high {
        let middle = (low + high) / 2;
        let before = lookups[middle as usize].extract(0usize) < row;
        low = select(before, middle + 1, low);
        high = select(before, high, middle);
    }
    low
}

/// Each lookup counts those that go before it in the runs that its own is merged with.
#[cube(launch_unchecked)]
pub fn merge_lookups(runs: &[Lookup], merged: &mut [Lookup], count: u32, run: u32) {
    let at = thread_index();
    if at < count {
        let (lookup, own) = (runs[at as usize], at / run);
        let first = own / RUNS * RUNS;
        let mut place = first * run + at % run;
        for other in first..first + RUNS {
            let start = (other * run).min(count);
            let end = select(other == own, start, (start + run).min(count));
            // Among equal rows, those of an earlier run go first.
            let row = lookup.extract(0usize) + u32::cast_from(other < own);
            place += bisect(runs, start, end, row) - start;
        }
        merged[place as usize] = lookup;
    }
}

/// A team has a chunk, and leaves it alone unless all of it is of one row.
#[cube(launch_unchecked)]
pub fn chunk_sums<F: Float, N: Size>(
    upstream: &[Vector<F, N>],
    lookups: &[Lookup],
    sums: &mut [Vector<f32, N>],
    teams: Teams,
    pitch: u32,
    #[define(F)] _elem: ElemType,
) {
    let seat = seat(&teams);
    let start = seat.row * CHUNK;
    let first = lookups[start as usize];
    let last = lookups[(start + CHUNK - 1) as usize];
    let is_one_row = first.extract(0usize) == last.extract(0usize);
    let end = select(is_one_row, seat.end, 0u32);
    for at in range_stepped(seat.member, end, teams.size) {
        let mut sum = Vector::<f32, N>::new(0.0);
        for next in start..start + CHUNK {
            let position = lookups[next as usize].extract(1usize);
            sum += widened::<F, N>(upstream, position * pitch + at);
        }
        sums[(seat.row * teams.vectors + at) as usize] = sum;
    }
}

#[cube(launch_unchecked)]
pub fn table_grad<F: Float, N: Size>(
    upstream: &[Vector<F, N>],
    lookups: &[Lookup],
    chunks: &[Vector<f32, N>],
    output: &mut [Vector<F, N>],
    teams: Teams,
    pitch: u32,
    count: u32,
    #[define(F)] _elem: ElemType,
) {
    let seat = seat(&teams);
    let start = bisect(lookups, 0u32, count, seat.row);
    let end = bisect(lookups, start, count, seat.row + 1);
    for at in range_stepped(seat.member, seat.end, teams.size) {
        let mut sum = Vector::<f32, N>::new(0.0);
        let mut next = start;
        while next < end {
            if next.is_multiple_of(CHUNK) && next + CHUNK <= end {
                sum += chunks[(next / CHUNK * teams.vectors + at) as usize];
                next += CHUNK;
            } else {
                let position = lookups[next as usize].extract(1usize);
                sum += widened::<F, N>(upstream, position * pitch + at);
                next += 1;
            }
        }
        output[(seat.row * teams.vectors + at) as usize] = Vector::cast_from(sum);
    }
}

fn sorted(indices: &CubeTensor, count: usize) -> CubeTensor {
    let [mut lookups, mut spare] = [(); 2].map(|()| blank(indices, [2 * count], DType::U32));
    let (client, index) = (&indices.client, dtype_to_storage_type(indices.dtype));
    // SAFETY: each buffer has `count` entries, and a merge puts them in another order.
    unsafe {
        let (len, first) = (count as u32, bind(&lookups));
        list_lookups::launch_unchecked(
            client,
            grid(count),
            units(),
            bind(indices),
            first,
            len,
            index,
        );
        let mut run = 1;
        while run < count {
            let (from, to) = (bind(&lookups), bind(&spare));
            merge_lookups::launch_unchecked(
                client,
                grid(count),
                units(),
                from,
                to,
                len,
                run as u32,
            );
            (lookups, spare, run) = (spare, lookups, run * RUNS as usize);
        }
    }
    lookups
}

pub fn launch(table_rows: usize, [upstream, indices]: [CubeTensor; 2]) -> CubeTensor {
    let rows = Rows::of([upstream], &[]);
    let ([upstream], [pitch]) = (&rows.operands, rows.pitches);
    let lookups = sorted(&into_contiguous(indices), rows.count);
    let chunks = rows.count / CHUNK as usize;
    let sums = blank(upstream, [chunks.max(1), rows.len], DType::F32);
    let output = blank(upstream, [table_rows, rows.len], upstream.dtype);
    let crew = |count| Crew::new(rows.client(), count, rows.vectors(), rounds(rows.count));
    // SAFETY: each lookup's position is a row of `upstream`, and only chunks that have been summed are read.
    unsafe {
        if chunks > 0 {
            chunk_sums::launch_unchecked(
                rows.client(),
                crew(chunks).grid(),
                units(),
                rows.width,
                bind(upstream),
                bind(&lookups),
                bind(&sums),
                crew(chunks).teams(),
                pitch,
                rows.elem(),
            );
        }
        table_grad::launch_unchecked(
            rows.client(),
            crew(table_rows).grid(),
            units(),
            rows.width,
            bind(upstream),
            bind(&lookups),
            bind(&sums),
            bind(&output),
            crew(table_rows).teams(),
            pitch,
            rows.count as u32,
            rows.elem(),
        );
    }
    output
}
