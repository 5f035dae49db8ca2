//! One pass over the gradients: unscale, and summarize each chunk.
//!
//! Per half-precision element it reads 2 bytes. It writes 4 more when the unscaled gradients are
//! wanted, and reads 4 more when they are added to a running sum.

use std::ops::Range;

use burn::tensor::DType;
use burn_amp_core::extension::launch::{bind, bind_handle};
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::{ElemType, HardwareProperties};
use cubecl::prelude::*;
use cubecl::server::Handle;

use super::batch::{self, Batch, Slot, Source, Strides, write};
use super::reduce::{self, Partial};
use super::slots::{Span, read};
use super::tuning;
use super::words::{pack, unpack};
use crate::ops::types::{SCAN_CHUNK as CHUNK, SHRINK};
use crate::scale::rule::{INFINITY_BITS, MAGNITUDE_MASK, unscale_factors};

/// What is written besides the summaries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Output {
    None,
    Unscaled,
    Sum,
}

pub fn slots(hardware: &HardwareProperties, output: Output) -> usize {
    match output {
        Output::None => batch::slot_count(hardware, 2, 1),
        Output::Unscaled => batch::slot_count(hardware, 3, 1),
        Output::Sum => batch::slot_count(hardware, 3, 2),
    }
}

/// `sums` and `output` are empty when they are not wanted.
#[cube(launch_unchecked)]
pub fn scan<G: Numeric, W: Numeric, N: Size, K: Size, M: Size>(
    grads: Sequence<Box<[Vector<G, K>]>>,
    sums: Sequence<Box<[Vector<W, M>]>>,
    output: &mut Sequence<Box<[Vector<W, M>]>>,
    slots: Sequence<Slot>,
    layouts: Sequence<Strides>,
    scale: &[f32],
    partials: &mut [Partial],
    first_partial: u32,
    cubes: u32,
    shrink: f32,
    #[comptime] units: u32,
    #[define(G, W)] _types: [ElemType; 2],
) {
    let width = N::value();
    let strided = comptime!(layouts.len() > 0);
    let share = batch::locate(&slots, &layouts, comptime!((CHUNK / width) as u32));
    let (first, second) = unscale_factors(scale[0]);

    let mut own = reduce::nothing();
    // A compiler may assume that the result of arithmetic is finite, so the loaded bits count too.
    let mut loaded = 0u32;
    #[unroll]
    for t in 0..grads.len() {
        let span = comptime!(Span::new(t, 1));
        if share.slot == t as u32 {
            for i in range_stepped(share.start, share.end, units) {
                let mut value = read::<G, K, N>(&grads, &share, i, strided, span);
                loaded = loaded.max(peak(value));
                value = value * Vector::new(first) * Vector::new(second);
                if comptime!(sums.len() > 0) {
                    let sum = unpack::<W, M, N>(sums[t][i as usize]);
                    loaded = loaded.max(peak(sum));
                    value += sum;
                }
                if comptime!(output.len() > 0) {
                    let unscaled = pack::<W, M, N>(value);
                    write(output, 0usize, (share.output + i) as usize, unscaled);
                }
                let small = value * Vector::new(shrink);
                own.squares += sum_of_squares(value);
                own.shrunk += sum_of_squares(small);
                own.peak = own.peak.max(peak(value));
            }
        }
    }
    own.peak = own.peak.max(select(loaded >= INFINITY_BITS, loaded, 0u32));

    let total = reduce::over_cube(&own, units);
    let cube = batch::cube_index();
    if UNIT_POS_X == 0 && cube < cubes {
        partials[(first_partial + cube) as usize] = reduce::pack(&total, share.index);
    }
}

/// Summing the lanes at once leaves a thread four running values, and so few registers.
#[cube]
fn sum_of_squares<N: Size>(values: Vector<f32, N>) -> f32 {
    let mut sum = 0.0f32;
    #[unroll]
    for lane in 0..N::value() {
        sum += values.extract(lane) * values.extract(lane);
    }
    sum
}

/// The largest bit pattern, sign cleared.
#[cube]
pub fn peak<N: Size>(values: Vector<f32, N>) -> u32 {
    let mut most = 0u32;
    #[unroll]
    for lane in 0..N::value() {
        most = most.max(values.extract(lane).to_bits() & MAGNITUDE_MASK);
    }
    most
}

/// The launches of a scan. They follow from the gradients' layouts alone.
pub struct ScanLaunches {
    batches: Vec<Batch>,
    output: Output,
    /// The number of chunks, each of which gets a [`Partial`].
    pub partials: usize,
    /// Which of them belong to each tensor.
    pub of_tensor: Vec<Range<usize>>,
}

impl ScanLaunches {
    pub fn new(grads: &[CubeTensor], output: Output) -> Self {
        let (device, writes) = (grads[0].client.properties(), output != Output::None);
        let sources = Source::all(grads, |at| grads[at].dtype, !writes);
        let room = |_: &Source| slots(&device.hardware, output);
        let most = writes.then_some(batch::MAX_SHARED_ELEMENTS);
        let batches = batch::batches(device, sources, |_| (), room, most.unwrap_or(usize::MAX));
        let (mut of_tensor, mut partials) = (vec![0..0; grads.len()], 0);
        for source in batches.iter().flat_map(|batch| &batch.sources) {
            of_tensor[source.index] = partials..partials + source.cubes(CHUNK);
            partials += source.cubes(CHUNK);
        }
        Self {
            batches,
            output,
            partials,
            of_tensor,
        }
    }

    /// Room for the partials, and then for each launch's output if there is any.
    pub fn allocate(&self, client: &Client) -> Vec<Handle> {
        let writing = self.batches.iter().filter(|_| self.output != Output::None);
        let outputs = writing.map(|batch| batch.allocate(client, DType::F32));
        let partials = client.empty(self.partials * size_of::<[u32; 4]>());
        std::iter::once(partials).chain(outputs).collect()
    }

    /// Returns the unscaled gradients or the new sums, if those are wanted.
    pub fn launch(
        &self,
        [grads, sums]: [&[CubeTensor]; 2],
        scale: &CubeTensor,
        buffers: &[Handle],
    ) -> Vec<CubeTensor> {
        let (client, partials, mut outputs) = (&scale.client, &buffers[0], Vec::new());
        let units = tuning::units(&client.properties().hardware);
        for (at, batch) in self.batches.iter().enumerate() {
            let mut written = SequenceArg::new();
            if let Some(buffer) = buffers.get(1 + at) {
                outputs.resize(grads.len(), None);
                batch.share(buffer, DType::F32, grads, &mut outputs);
                written.push(bind_handle(buffer, DType::F32));
            }
            let added = match self.output {
                Output::Sum => batch.bind(sums),
                _ => SequenceArg::new(),
            };
            let (grad, grad_count) = batch.storage(client.properties());
            let (word, word_count) =
                tuning::storage(client.properties(), DType::F32, batch.first().width);
            // SAFETY: a thread stays below its slot's length. That is the length of the gradient, of
            // its sum and of its part of the output, and `read` maps it into the gradient's own
            // layout. `partials` has an entry for each of the first `cubes` cubes.
            unsafe {
                scan::launch_unchecked(
                    client,
                    batch.grid(CHUNK),
                    CubeDim::new_1d(units),
                    batch.first().width,
                    grad_count,
                    word_count,
                    batch.bind(grads),
                    added,
                    written,
                    batch.slots(CHUNK, |_| (None, 0)),
                    batch.layouts(),
                    bind(scale),
                    bind_handle(partials, DType::U32),
                    self.of_tensor[batch.first().index].start as u32,
                    batch.cubes(CHUNK) as u32,
                    SHRINK,
                    units,
                    [grad, word],
                );
            }
        }
        outputs.into_iter().flatten().collect()
    }
}
