//! The second pass over the gradients: unscale, clip, update the moments and the f32 weight, and
//! write the half weight.
//!
//! Per element, Adam with half gradients reads 14 bytes and writes 14. Masters and moments change in place. What
//! the module holds goes to fresh memory, since another stream would not wait for a write in place. Only a graph overwrites it.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::DType;
use burn_amp_core::extension::launch::{bind, bind_handle};
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::{ElemType, HardwareProperties};
use cubecl::prelude::*;
use cubecl::server::Handle;

use super::batch::{self, Batch, Homes, Slot, Source, Strides, write};
use super::scan::peak;
use super::slots::{Span, fetch, read};
use super::table::{Row, Table, read_row, read_shares};
use super::tuning;
use super::words::{pack, unpack};
use crate::ops::types::largest_weight;
use crate::optim::WithFormula;
use crate::optim::average::blend::blend;
use crate::optim::formula::{Element, Formula};
use crate::params::flat::Place;
use crate::scale::rule::{DIVERGED_WORD, MAGNITUDE_MASK, STATE_WORDS};

/// Elements per cube.
const CHUNK: usize = 8192;

/// Each slot binds a gradient, and also the weight unless that has a `master`.
pub fn slots(hardware: &HardwareProperties, planes: usize, master: bool, half: bool) -> usize {
    let fixed = 2 + planes as u32 + u32::from(half);
    batch::slot_count(hardware, fixed, 2 - u32::from(master))
}

/// With no `weights`, those are in `output`. `halves` and `averages` are empty when they are not wanted. To `assign` is to
/// take what comes in place of the gradient as the new weight.
#[cube(launch_unchecked)]
pub fn update<F: Formula, G: Numeric, H: Float, W: Numeric, N: Size, K: Size, M: Size>(
    grads: Sequence<Box<[Vector<G, K>]>>,
    weights: Sequence<Box<[Vector<W, M>]>>,
    moments: &mut Sequence<Box<[Vector<W, M>]>>,
    averages: &mut Sequence<Box<[Vector<W, M>]>>,
    output: &mut [Vector<W, M>],
    halves: &mut Sequence<Box<[Vector<H, N>]>>,
    slots: Sequence<Slot>,
    layouts: Sequence<Strides>,
    table: &mut [u32],
    formula: F,
    limit: f32,
    first_row: u32,
    largest: u32,
    #[comptime] assign: bool,
    #[comptime] per_loop: usize,
    #[define(G, H, W)] _types: [ElemType; 3],
) {
    let width = N::value();
    let strided = comptime!(layouts.len() > 0);
    let share = batch::locate(&slots, &layouts, comptime!((CHUNK / width) as u32));
    let row = read_row(&*table, first_row, share.index);
    let shares = read_shares(&*table, first_row, share.index);
    let mut strayed = 0u32;

    #[unroll]
    for copy in 0..comptime!(grads.len() / per_loop) {
        let span = comptime!(Span::new(copy, per_loop));
        if share.slot / per_loop as u32 == copy as u32 {
            for i in range_stepped(share.start, share.end, CUBE_DIM_X) {
                let to = (share.output + i) as usize;
                let stored = if comptime!(weights.len() > 0) {
                    fetch::<W, M>(&weights, share.slot, i as usize, span)
                } else {
                    output[to]
                };
                let mut weight = unpack::<W, M, N>(stored);
                if row.apply {
                    let before = weight;
                    let mut proposed = read::<G, K, N>(&grads, &share, i, strided, span);
                    if comptime!(!assign) {
                        let place = (share.moments + i) as usize;
                        proposed = apply::<F, W, M, N>(
                            weight, proposed, moments, place, &row, &formula, limit,
                        );
                    }
                    // Two forms of one check, since `ptxas` spills with each where the other stands.
                    if comptime!(moments.len() == 0) {
                        #[unroll]
                        for lane in 0..width {
                            let (old, new) = (weight.extract(lane), proposed.extract(lane));
                            let bound = largest.max(old.to_bits() & MAGNITUDE_MASK);
                            let strays = new.to_bits() & MAGNITUDE_MASK > bound;
                            weight.insert(lane, select(strays, old, new));
                            strayed |= u32::cast_from(strays);
                        }
                    } else {
                        if peak(proposed) > largest {
                            #[unroll]
                            for lane in 0..width {
                                let (old, new) = (weight.extract(lane), proposed.extract(lane));
                                let bound = largest.max(old.to_bits() & MAGNITUDE_MASK);
                                if new.to_bits() & MAGNITUDE_MASK > bound {
                                    proposed.insert(lane, old);
                                    strayed = 1;
                                }
                            }
                        }
                        weight = proposed;
                    }
                    if comptime!(averages.len() > 0) {
                        let place = (share.moments + i) as usize;
                        let mut moved = load::<W, M, N>(&*averages, 0usize, place);
                        #[unroll]
                        for lane in 0..width {
                            let (old, new) = (before.extract(lane), weight.extract(lane));
                            moved.insert(lane, blend(moved.extract(lane), old, new, &shares));
                        }
                        store::<W, M, N>(averages, 0usize, place, moved);
                    }
                }
                output[to] = pack::<W, M, N>(weight);
                if comptime!(halves.len() > 0) {
                    let narrow = Vector::<H, N>::cast_from(weight);
                    write(halves, 0usize, (share.half + i) as usize, narrow);
                }
            }
        }
    }
    // Threads that meet here all write the same value.
    if strayed != 0 {
        table[DIVERGED_WORD] = 1;
        table[STATE_WORDS + 2 * share.index as usize] = 1;
    }
}

/// Runs the formula on each lane. Returns the new weights.
#[cube]
fn apply<F: Formula, W: Numeric, M: Size, N: Size>(
    weights: Vector<f32, N>,
    scaled: Vector<f32, N>,
    moments: &mut Sequence<Box<[Vector<W, M>]>>,
    at: usize,
    row: &Row,
    formula: &F,
    limit: f32,
) -> Vector<f32, N> {
    let grads = scaled * Vector::new(row.unscale) * Vector::new(row.clip);
    let grads = grads.clamp(Vector::new(-limit), Vector::new(limit));
    let mut proposed = weights;
    let mut first = load::<W, M, N>(&*moments, 0usize, at);
    let mut second = load::<W, M, N>(&*moments, 1usize, at);
    let mut third = load::<W, M, N>(&*moments, 2usize, at);
    #[unroll]
    for lane in 0..N::value() {
        let mut it = Element {
            weight: weights.extract(lane),
            grad: grads.extract(lane),
            moment_1: first.extract(lane),
            moment_2: second.extract(lane),
            moment_3: third.extract(lane),
        };
        F::update(formula, &row.rates, &mut it);
        proposed.insert(lane, it.weight);
        first.insert(lane, it.moment_1);
        second.insert(lane, it.moment_2);
        third.insert(lane, it.moment_3);
    }
    store::<W, M, N>(moments, 2usize, at, third);
    store::<W, M, N>(moments, 1usize, at, second);
    store::<W, M, N>(moments, 0usize, at, first);
    proposed
}

/// Zeros, if there is no such moment.
#[cube]
fn load<W: Numeric, M: Size, N: Size>(
    moments: &Sequence<Box<[Vector<W, M>]>>,
    #[comptime] which: usize,
    at: usize,
) -> Vector<f32, N> {
    if comptime!(which < moments.len()) {
        unpack::<W, M, N>(moments[which][at])
    } else {
        Vector::<f32, N>::new(0.0)
    }
}

#[cube]
fn store<W: Numeric, M: Size, N: Size>(
    moments: &mut Sequence<Box<[Vector<W, M>]>>,
    #[comptime] which: usize,
    at: usize,
    values: Vector<f32, N>,
) {
    if comptime!(which < moments.len()) {
        write(moments, which, at, pack::<W, M, N>(values));
    }
}

/// Where one parameter's results go.
#[derive(Clone, Copy, Default)]
pub struct Destination {
    pub master: Option<Place>,
    pub half: Option<DType>,
    pub moments: Place,
}

/// The launches of an update. They follow from the gradients' layouts and the destinations alone.
pub struct UpdateLaunches {
    batches: Vec<Batch>,
    destinations: Vec<Destination>,
    /// The moments and the average.
    planes: usize,
}

/// For each launch, the buffers of its f32 weights and of its half ones.
#[derive(Default)]
pub struct Fresh(Vec<[Option<Handle>; 2]>);

impl Fresh {
    pub fn handles(&self) -> impl Iterator<Item = &Handle> {
        self.0.iter().flatten().flatten()
    }
}

impl UpdateLaunches {
    pub fn new(
        grads: &[CubeTensor],
        destinations: Vec<Destination>,
        planes: usize,
        homes: Option<&Homes>,
    ) -> Self {
        let device = grads[0].client.properties();
        let narrowest = |at: usize| destinations[at].half.unwrap_or(grads[at].dtype);
        let sources = Source::all(grads, narrowest, false);
        let buffers = |source: &Source| {
            let to = destinations[source.index];
            let masters = to.master.map(|place| place.arena);
            (
                masters,
                to.half,
                to.moments.arena,
                Homes::buffer(homes, source),
            )
        };
        let room = |source: &Source| {
            let (master, half, ..) = buffers(source);
            slots(&device.hardware, planes, master.is_some(), half.is_some())
        };
        let mut batches =
            batch::batches(device, sources, buffers, room, batch::MAX_SHARED_ELEMENTS);
        homes.inspect(|it| it.direct(&mut batches));
        Self {
            batches,
            destinations,
            planes,
        }
    }

    pub fn allocate(&self, client: &Client, overwritten: &[CubeTensor]) -> Fresh {
        let buffers = |batch: &Batch| {
            let Destination { master, half, .. } = self.destinations[batch.first().index];
            [master.is_none().then_some(DType::F32), half]
                .map(|it| Some(batch.output(client, it?, overwritten)))
        };
        Fresh(self.batches.iter().map(buffers).collect())
    }
}

pub struct Launch<'a> {
    pub plan: &'a UpdateLaunches,
    pub fresh: Fresh,
    pub grads: &'a [CubeTensor],
    /// Packed. Only those without a master are read.
    pub weights: &'a [Option<CubeTensor>],
    pub masters: &'a [CubeTensor],
    pub moments: &'a [CubeTensor],
    pub table: &'a Table,
    /// On the gradients' values. Without one, they are the new weights.
    pub limit: Option<f32>,
    pub has_averages: bool,
}

impl WithFormula for Launch<'_> {
    /// For each parameter, its f32 weight unless that is a master, and its half weight if it has one.
    type Output = [Vec<Option<CubeTensor>>; 2];

    fn with<F: Formula>(self, formula: F) -> Self::Output {
        let Self { plan, grads, .. } = self;
        let (client, to) = (&grads[0].client, &plan.destinations);
        let device = client.properties();
        let (mut weights, mut halves) = (vec![None; to.len()], vec![None; to.len()]);
        for (batch, [wide, narrow]) in plan.batches.iter().zip(&self.fresh.0) {
            let first = to[batch.first().index];
            let (half, width) = (first.half.unwrap_or(DType::F32), batch.first().width);
            if let Some(wide) = wide {
                batch.share(wide, DType::F32, grads, &mut weights);
            }
            if let Some(narrow) = narrow {
                batch.share(narrow, half, grads, &mut halves);
            }
            let masters = first.master.map(|place| &self.masters[place.arena].handle);
            let output = wide.as_ref().or(masters);
            let output = output.expect("a weight without a master has fresh memory");
            let (grad, grad_count) = batch.storage(device);
            let (weight, weight_count) = tuning::storage(device, DType::F32, width);
            let planes = &self.moments[first.moments.arena * plan.planes..][..plan.planes];
            let (moments_only, averages) =
                planes.split_at(plan.planes - usize::from(self.has_averages));

            let unmastered = batch.padded().flat_map(|it| &self.weights[it.index]);
            let stored = |at: usize| (to[at].master.map(|it| it.offset), to[at].moments.offset);
            // SAFETY: a thread stays below its slot's length. That is the length of the gradient, of
            // the weight, and of their parts of the outputs and of the arenas, and `read` maps it into
            // the gradient's own layout. The table has flags and a row per weight.
            unsafe {
                update::launch_unchecked::<F>(
                    client,
                    batch.grid(CHUNK),
                    CubeDim::new_1d(tuning::units(&device.hardware)),
                    width,
                    grad_count,
                    weight_count,
                    batch.bind(grads),
                    unmastered.map(bind).collect(),
                    moments_only.iter().map(bind).collect(),
                    averages.iter().map(bind).collect(),
                    bind_handle(output, DType::F32),
                    narrow.iter().map(|it| bind_handle(it, half)).collect(),
                    batch.slots(CHUNK, stored),
                    batch.layouts(),
                    self.table.bind(),
                    formula.argument(),
                    self.limit.unwrap_or_default(),
                    self.table.first_row,
                    largest_weight(first.half),
                    self.limit.is_none(),
                    batch.slots_per_loop(&device.hardware),
                    [grad, dtype_to_storage_type(half), weight],
                );
            }
        }
        [weights, halves]
    }
}
