//! How a thread finds its elements. [`super::layout`] fills in the numbers.
//!
//! A tensor is seen as `rows × columns × run`, where a column is a channel and the run is the
//! innermost spatial extent. A thread stays in one column, so it holds that channel's numbers in
//! registers. It takes every `slices`th row and every `starts`th position of the run. Neighbouring
//! threads, and the lanes of a vector, lie along whichever axis is packed in memory.
//!
//! Where that is the columns, a cube takes a `tile` of them and has `depth` threads for each. Those can
//! merge their results in shared memory.

use cubecl::prelude::*;

use burn_amp_core::extension::launch::{UNITS, thread_index};

/// What is compiled into a kernel.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Form {
    /// The columns are the packed axis, so each lane has its own. Otherwise the run is.
    pub interleaved: bool,
    /// The spatial axes do not merge into one run, so a sample has several rows.
    pub split: bool,
    /// Every position of a small image is a column of its own.
    pub by_position: bool,
}

/// Extents, with the packed axis counted in vectors.
#[derive(CubeType, CubeLaunch)]
pub struct Extents {
    pub rows: u32,
    pub rows_per_sample: u32,
    pub columns: u32,
    pub run: u32,
    pub slices: u32,
    pub starts: u32,
    /// Above 1 only in a walk by position.
    pub columns_per_channel: u32,
    pub tile: u32,
    pub depth: u32,
    /// In a reduction, the partial results of each column.
    pub results: u32,
}

/// One tensor's strides, in vectors.
#[derive(CubeType, CubeLaunch)]
pub struct Strides {
    pub sample: u32,
    pub row: u32,
    pub column: u32,
    pub run: u32,
}

/// A spare thread has `rows` as its slice, so it finds nothing to do. Its column and start still exist.
#[derive(CubeType)]
pub struct Place {
    pub slice: u32,
    pub column: u32,
    pub start: u32,
}

#[cube]
pub fn place(extents: &Extents, #[comptime] form: Form) -> Place {
    let thread = thread_index();
    let mut column = thread / extents.starts % extents.columns;
    let mut slice = thread / extents.starts / extents.columns;
    let mut start = thread % extents.starts;
    let mut spare = false;
    if form.interleaved {
        let (cube, member) = (thread / UNITS, UNIT_POS_X / extents.tile);
        let tiles = (extents.columns - 1) / extents.tile + 1;
        let wanted = cube % tiles * extents.tile + UNIT_POS_X % extents.tile;
        let position = cube / tiles * extents.depth + member;
        column = wanted.min(extents.columns - 1);
        slice = position / extents.starts;
        start = position % extents.starts;
        spare = member >= extents.depth || wanted >= extents.columns;
    }
    Place {
        slice: select(spare || slice >= extents.slices, extents.rows, slice),
        column,
        start,
    }
}

/// Where the run of this thread's column begins in `row`.
#[cube]
pub fn origin(
    extents: &Extents,
    strides: &Strides,
    place: &Place,
    row: u32,
    #[comptime] form: Form,
) -> u32 {
    let mut at = row * strides.sample;
    if form.split {
        let sample = row / extents.rows_per_sample;
        at = sample * strides.sample + (row - sample * extents.rows_per_sample) * strides.row;
    }
    at + place.column * strides.column
}

/// The value that `values` has for the channel of each lane. They begin at `offset`.
#[cube]
pub fn per_lane<N: Size>(
    values: &[f32],
    offset: u32,
    extents: &Extents,
    place: &Place,
    #[comptime] form: Form,
) -> Vector<f32, N> {
    let width = N::value();
    if form.interleaved {
        let mut lanes = Vector::<f32, N>::new(0.0);
        #[unroll]
        for lane in 0..width {
            let mut channel = place.column * width as u32 + lane as u32;
            if form.by_position {
                channel /= extents.columns_per_channel;
            }
            lanes.insert(lane, values[(offset + channel) as usize]);
        }
        lanes
    } else {
        Vector::<f32, N>::new(values[(offset + place.column) as usize])
    }
}
