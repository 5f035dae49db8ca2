//! Convolutions and their gradients without tensor cores: any groups, strides and layout, in up to three dimensions.
//!
//! They copy nothing. A thread has a tile of up to 4 × 4 results, so that it loads one byte for each multiplication.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::{DType, Shape};
use burn_amp_core::extension::launch::{bind, blank, grid, is_software, thread_index, units};
use burn_cubecl::kernel::untile;
use burn_cubecl::ops::permute;
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::ElemType;
use cubecl::prelude::*;

use super::sum::sum;

/// The side of a tile.
const TILE: usize = 4;
/// A weight's gradient is cut into chunks of rows until there are this many threads, on a GPU and on a software adapter.
const THREADS: [usize; 2] = [1 << 16, 1 << 10];
/// The fewest and the most rows of a chunk.
const ROWS: [usize; 2] = [64, 16_384];

/// A value for each spatial axis. A tensor with fewer has leading axes of length 1.
#[derive(CubeType, CubeLaunch)]
pub struct Triple {
    depth: u32,
    height: u32,
    width: u32,
}

/// A tensor of activations, or a weight, whose `outer` axis is then the channels of the convolution's output.
#[derive(CubeType, CubeLaunch)]
pub struct Layout {
    channels: u32,
    size: Triple,
    outer_stride: u32,
    channel_stride: u32,
    strides: Triple,
}

/// The tap `t` of the output's position `p` reads the input's position `p * stride + t * dilation - padding`.
#[derive(CubeType, CubeLaunch)]
pub struct Steps {
    stride: Triple,
    padding: Triple,
    dilation: Triple,
    groups: u32,
}

#[cube]
fn volume(size: &Triple) -> u32 {
    size.depth * size.height * size.width
}

#[cube]
fn position(index: u32, size: &Triple) -> Triple {
    let line = index / size.width;
    Triple {
        depth: line / size.height,
        height: line % size.height,
        width: index % size.width,
    }
}

#[cube]
fn dot(position: &Triple, strides: &Triple) -> u32 {
    position.depth * strides.depth
        + position.height * strides.height
        + position.width * strides.width
}

/// Along one axis, the position that meets `own` under a tap. It is out of range if there is none.
#[cube]
fn partner(own: u32, reach: u32, stride: u32, padding: u32, #[comptime] transposed: bool) -> u32 {
    if comptime![transposed] {
        let start = own + padding - reach;
        let is_met = own + padding >= reach && start.is_multiple_of(stride);
        select(is_met, start / stride, u32::MAX)
    } else {
        let start = own * stride + reach;
        select(start >= padding, start - padding, u32::MAX)
    }
}

#[cube]
fn partners(own: &Triple, tap: &Triple, steps: &Steps, #[comptime] transposed: bool) -> Triple {
    let (stride, pad, dilation) = (&steps.stride, &steps.padding, &steps.dilation);
    let depth = tap.depth * dilation.depth;
    let height = tap.height * dilation.height;
    let width = tap.width * dilation.width;
    Triple {
        depth: partner(own.depth, depth, stride.depth, pad.depth, transposed),
        height: partner(own.height, height, stride.height, pad.height, transposed),
        width: partner(own.width, width, stride.width, pad.width, transposed),
    }
}

type Column = Vector<f32, Const<TILE>>;

/// A *row* is one position of one sample. A thread has `tile` neighbouring channels of four rows, which are `rows_apart`.
#[cube(launch_unchecked)]
pub fn convolution<F: Float>(
    input: &[F],
    weight: &[F],
    bias: &[F],
    output: &mut [F],
    from: &Layout,
    taps: &Layout,
    to: &Layout,
    steps: &Steps,
    rows: u32,
    rows_apart: u32,
    bias_stride: u32,
    #[comptime] tile: usize,
    #[comptime] transposed: bool,
    #[comptime] has_bias: bool,
    #[define(F)] _elem: ElemType,
) {
    let (thread, tiles) = (thread_index(), to.channels / tile as u32);
    if thread >= tiles * rows_apart {
        terminate!();
    }
    // Neighbouring threads write neighbouring elements.
    let is_last = to.channel_stride == 1;
    let first_row = select(is_last, thread / tiles, thread % rows_apart);
    let channel = select(is_last, thread % tiles, thread / rows_apart) * tile as u32;

    let (reads, writes) = (from.channels / steps.groups, to.channels / steps.groups);
    let first_read = channel / writes * reads;
    let mut first_weight = channel * taps.outer_stride;
    let mut next_read = taps.channel_stride;
    let mut next_write = taps.outer_stride;
    if comptime![transposed] {
        first_weight = first_read * taps.outer_stride + channel % writes * taps.channel_stride;
        next_read = taps.outer_stride;
        next_write = taps.channel_stride;
    }

    let mut starts = Sequence::<u32>::new();
    let mut places = Sequence::<Triple>::new();
    #[unroll]
    for lane in 0..TILE {
        let row = (first_row + lane as u32 * rows_apart).min(rows - 1);
        starts.push(row / volume(&to.size) * from.outer_stride + first_read * from.channel_stride);
        places.push(position(row % volume(&to.size), &to.size));
    }
    let mut sums = Array::<Column>::new(tile);
    #[unroll]
    for at in 0..tile {
        sums[at] = Column::new(0.0f32);
        if comptime![has_bias] {
            let place = (channel + at as u32) * bias_stride;
            sums[at] = Column::new(f32::cast_from(bias[place as usize]));
        }
    }

    for index in 0..volume(&taps.size) {
        let tap = position(index, &taps.size);
        let mut offsets = Sequence::<u32>::new();
        let mut inside = Sequence::<bool>::new();
        let mut any = false;
        #[unroll]
        for lane in 0..TILE {
            let met = partners(places.index(lane), &tap, steps, transposed);
            let is_inside = met.depth < from.size.depth
                && met.height < from.size.height
                && met.width < from.size.width;
            offsets.push(*starts.index(lane) + select(is_inside, dot(&met, &from.strides), 0u32));
            inside.push(is_inside);
            any = any || is_inside;
        }
        let weights = first_weight + dot(&tap, &taps.strides);
        for read in 0..select(any, reads, 0u32) {
            let mut values = Column::new(0.0f32);
            #[unroll]
            for lane in 0..TILE {
                let value = input[(*offsets.index(lane) + read * from.channel_stride) as usize];
                let value = select(*inside.index(lane), f32::cast_from(value), 0.0f32);
                values.insert(lane, value);
            }
            #[unroll]
            for at in 0..tile {
                let factor = weight[(weights + read * next_read + at as u32 * next_write) as usize];
                sums[at] += values * Column::new(f32::cast_from(factor));
            }
        }
    }

    #[unroll]
    for lane in 0..TILE {
        let row = first_row + lane as u32 * rows_apart;
        if row < rows {
            let start =
                row / volume(&to.size) * to.outer_stride + dot(places.index(lane), &to.strides);
            #[unroll]
            for at in 0..tile {
                let place = start + (channel + at as u32) * to.channel_stride;
                output[place as usize] = F::cast_from(sums[at].extract(lane));
            }
        }
    }
}

/// A thread has one tap, `N` channels of the input, `tile` channels of the gradient, and one chunk of `share` rows.
/// `partials` has a whole weight for each chunk.
#[cube(launch_unchecked)]
pub fn weight_sums<F: Float, N: Size>(
    input: &[F],
    grad: &[F],
    partials: &mut [f32],
    from: &Layout,
    taps: &Layout,
    to: &Layout,
    steps: &Steps,
    rows: u32,
    share: u32,
    #[comptime] tile: usize,
    #[define(F)] _elem: ElemType,
) {
    let (thread, count) = (thread_index(), volume(&taps.size));
    let (read_tiles, write_tiles) = (taps.channels / N::value() as u32, to.channels / tile as u32);
    let read = thread % read_tiles * N::value() as u32;
    let channel = thread / read_tiles % write_tiles * tile as u32;
    let rest = thread / read_tiles / write_tiles;
    let (tap, chunk) = (position(rest % count, &taps.size), rest / count);
    if chunk >= rows.div_ceil(share) {
        terminate!();
    }
    let first_read = channel / (to.channels / steps.groups) * taps.channels + read;

    let mut sums = Array::<Vector<f32, N>>::new(tile);
    #[unroll]
    for at in 0..tile {
        sums[at] = Vector::<f32, N>::new(0.0f32);
    }
    let mut row = chunk * share;
    let end = rows.min(row + share);
    // Each round takes what the chunk has of one line.
    while row < end {
        let sample = row / volume(&to.size);
        let own = position(row % volume(&to.size), &to.size);
        let met = partners(&own, &tap, steps, false);
        let len = (to.size.width - own.width).min(end - row);
        row += len;
        if met.depth < from.size.depth && met.height < from.size.height {
            let line = sample * from.outer_stride
                + first_read * from.channel_stride
                + met.depth * from.strides.depth
                + met.height * from.strides.height;
            let grads =
                sample * to.outer_stride + channel * to.channel_stride + dot(&own, &to.strides);
            let reach = tap.width * steps.dilation.width;
            for step in 0..len {
                let (stride, padding) = (steps.stride.width, steps.padding.width);
                let column = partner(own.width + step, reach, stride, padding, false);
                if column < from.size.width {
                    let mut values = Vector::<f32, N>::new(0.0f32);
                    #[unroll]
                    for lane in 0..N::value() {
                        let place =
                            line + column * from.strides.width + lane as u32 * from.channel_stride;
                        values.insert(lane, f32::cast_from(input[place as usize]));
                    }
                    #[unroll]
                    for at in 0..tile {
                        let place = grads + step * to.strides.width + at as u32 * to.channel_stride;
                        sums[at] +=
                            values * Vector::<f32, N>::new(f32::cast_from(grad[place as usize]));
                    }
                }
            }
        }
    }

    #[unroll]
    for at in 0..tile {
        let outer = chunk * to.channels + channel + at as u32;
        #[unroll]
        for lane in 0..N::value() {
            let place = (outer * taps.channels + read + lane as u32) * count + rest % count;
            partials[place as usize] = sums[at].extract(lane);
        }
    }
}

/// A convolution's options.
pub struct Window {
    stride: Vec<usize>,
    padding: Vec<usize>,
    dilation: Vec<usize>,
    groups: usize,
}

impl Window {
    /// `padding` is that before each axis. What comes after it follows from the shapes.
    pub fn new(stride: &[usize], padding: &[usize], dilation: &[usize], groups: usize) -> Self {
        Self {
            stride: stride.to_vec(),
            padding: padding.to_vec(),
            dilation: dilation.to_vec(),
            groups,
        }
    }

    pub fn steps(&self) -> StepsLaunch {
        let (stride, dilation) = (triple(&self.stride, 1), triple(&self.dilation, 1));
        let padding = triple(&self.padding, 0);
        StepsLaunch::new(stride, padding, dilation, self.groups as u32)
    }
}

fn triple(values: &[usize], missing: usize) -> TripleLaunch {
    let from_end = |back: usize| values.iter().rev().nth(back).map_or(missing, |it| *it) as u32;
    TripleLaunch::new(from_end(2), from_end(1), from_end(0))
}

pub fn layout(shape: &[usize], strides: &[usize]) -> LayoutLaunch {
    let (size, spatial) = (triple(&shape[2..], 1), triple(&strides[2..], 0));
    let (outer, channel) = (strides[0] as u32, strides[1] as u32);
    LayoutLaunch::new(shape[1] as u32, size, outer, channel, spatial)
}

fn layout_of(tensor: &CubeTensor) -> LayoutLaunch {
    layout(tensor.meta.shape(), tensor.meta.strides())
}

fn tile_of(channels: usize) -> usize {
    match channels % TILE {
        0 => TILE,
        _ => 1,
    }
}

/// The kernels check no bounds, and Burn does not compare all of these shapes before it queues a convolution.
pub fn check_shapes(wide: &[usize], weight: &[usize], narrow: &[usize], groups: usize) {
    let fits = wide[0] == narrow[0]
        && wide[1] == weight[1] * groups
        && narrow[1] == weight[0]
        && weight[0].is_multiple_of(groups);
    assert!(
        fits,
        "a convolution between {wide:?} and {narrow:?} in {groups} groups cannot have a weight of {weight:?}"
    );
}

/// The result has `shape`, and is channels-last if the input is. A `transposed` one is also the gradient of a plain one's input.
pub fn convolve(
    input: &CubeTensor,
    weight: &CubeTensor,
    bias: Option<&CubeTensor>,
    window: Window,
    shape: Shape,
    transposed: bool,
) -> CubeTensor {
    let [input, weight] = [input, weight].map(|it| untile(it.clone()));
    let (given, taps) = (input.meta.shape(), weight.meta.shape());
    match transposed {
        true => check_shapes(&shape, taps, given, window.groups),
        false => check_shapes(given, taps, &shape, window.groups),
    }
    let (rank, channels) = (shape.num_dims(), shape[1]);
    let biases = bias.map_or(channels, |it| it.meta.num_elements());
    assert!(
        biases == channels,
        "a convolution to {channels} channels has {biases} biases"
    );

    let rows = shape.num_elements() / channels;
    let output = if input.meta.strides()[1] == 1 && input.meta.shape()[1] > 1 {
        let order = [0].into_iter().chain(2..rank).chain([1]);
        let stored: Vec<_> = order.map(|axis| shape[axis]).collect();
        let axes: Vec<_> = [0, rank - 1].into_iter().chain(1..rank - 1).collect();
        permute(blank(&input, stored, input.dtype), &axes)
    } else {
        blank(&input, shape, input.dtype)
    };
    let (tile, rows_apart) = (tile_of(channels / window.groups), rows.div_ceil(TILE));
    // SAFETY: the shapes agree, and the kernel reads only the positions that lie inside the input.
    unsafe {
        convolution::launch_unchecked(
            &input.client,
            grid(channels / tile * rows_apart),
            units(),
            bind(&input),
            bind(&weight),
            bind(bias.unwrap_or(&weight)),
            bind(&output),
            layout_of(&input),
            layout_of(&weight),
            layout_of(&output),
            window.steps(),
            rows as u32,
            rows_apart as u32,
            bias.map_or(0, |it| it.meta.strides()[0]) as u32,
            tile,
            transposed,
            bias.is_some(),
            dtype_to_storage_type(input.dtype),
        );
    }
    output
}

/// The gradient of a weight of `shape`.
pub fn weight_gradient(
    input: &CubeTensor,
    grad: &CubeTensor,
    window: Window,
    shape: Shape,
) -> CubeTensor {
    let [input, grad] = [input, grad].map(|it| untile(it.clone()));
    check_shapes(input.meta.shape(), &shape, grad.meta.shape(), window.groups);
    let (width, tile) = (tile_of(shape[1]), tile_of(shape[0] / window.groups));
    let (weights, rows) = (shape.num_elements(), grad.meta.num_elements() / shape[0]);
    let tiles = weights / (width * tile);
    let threads = THREADS[usize::from(is_software(&input.client.properties().hardware))];
    // The partial sums should take less memory than the gradient that they come from.
    let most_chunks = grad.meta.num_elements() / (4 * weights);
    let chunks = threads.div_ceil(tiles).min(most_chunks);
    let share = rows.div_ceil(chunks.max(1)).clamp(ROWS[0], ROWS[1]);
    let chunks = rows.div_ceil(share);

    let partials = blank(&input, [chunks, weights], DType::F32);
    // SAFETY: the shapes agree, and the kernel reads only the positions that lie inside the input.
    unsafe {
        weight_sums::launch_unchecked(
            &input.client,
            grid(chunks * tiles),
            units(),
            width,
            bind(&input),
            bind(&grad),
            bind(&partials),
            layout_of(&input),
            layout(&shape, &vec![0; shape.num_dims()]),
            layout_of(&grad),
            window.steps(),
            rows as u32,
            share as u32,
            tile,
            dtype_to_storage_type(input.dtype),
        );
    }
    let [_, gradient] = sum(vec![partials], &[0], false, shape, input.dtype);
    gradient
}
