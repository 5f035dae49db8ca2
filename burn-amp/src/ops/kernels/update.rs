//! The second pass over the gradients: unscale, clip, update the moments and the f32 weight, and
//! write the half weight.
//!
//! Per element, Adam with half gradients reads 14 bytes and writes 14. Moments change in place.
//! Weights go to fresh memory, because the user may hold the old ones; a skipped step copies them.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::DType;
use burn_cubecl::kernel::cast;
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::{ElemType, HardwareProperties};
use cubecl::prelude::*;

use super::batch::{self, Slot, Source, Strides, bind, bind_handle, write};
use super::prepare::hyper_arg;
use super::scan::peak;
use super::slots::{Span, fetch, read};
use super::table::{Row, Table, read_row};
use super::tuning;
use super::words::{pack, unpack};
use crate::ops::method::{Hyper, Method};
use crate::ops::{Target, largest_weight};
use crate::rule::{DIVERGED_WORD, MAGNITUDE_MASK, STATE_WORDS};

/// Elements per cube.
const CHUNK: usize = 8192;

pub fn slots(hardware: &HardwareProperties, method: Method, half: bool) -> usize {
    batch::slot_count(hardware, 2 + method.moments as u32 + u32::from(half), 2)
}

/// `halves` is empty when no working copy is wanted.
#[cube(launch_unchecked)]
pub fn update<G: Numeric, H: Float, W: Numeric, N: Size, K: Size, M: Size>(
    grads: Sequence<Box<[Vector<G, K>]>>,
    weights: Sequence<Box<[Vector<W, M>]>>,
    moments: &mut Sequence<Box<[Vector<W, M>]>>,
    output: &mut [Vector<W, M>],
    halves: &mut Sequence<Box<[Vector<H, N>]>>,
    slots: Sequence<Slot>,
    layouts: Sequence<Strides>,
    table: &mut [u32],
    hyper: Hyper,
    first_row: u32,
    largest: u32,
    #[comptime] method: Method,
    #[comptime] per_loop: usize,
    #[define(G, H, W)] _types: [ElemType; 3],
) {
    let width = N::value();
    let strided = comptime!(layouts.len() > 0);
    let share = batch::locate(&slots, &layouts, comptime!((CHUNK / width) as u32));
    let row = read_row(&*table, first_row, share.index);
    let mut strayed = 0u32;

    #[unroll]
    for copy in 0..comptime!(grads.len() / per_loop) {
        let span = comptime!(Span::new(copy, per_loop));
        if share.slot / per_loop as u32 == copy as u32 {
            for i in range_stepped(share.start, share.end, CUBE_DIM_X) {
                let stored = fetch::<W, M>(&weights, share.slot, i as usize, span);
                let mut weight = unpack::<W, M, N>(stored);
                if row.apply {
                    let grad = read::<G, K, N>(&grads, &share, i, strided, span);
                    let mut proposed = grad;
                    if comptime!(!method.assign) {
                        let place = (share.moments + i) as usize;
                        proposed = apply(weight, grad, moments, place, &row, &hyper, method);
                    }
                    // Two forms of one check, since `ptxas` spills with each where the other stands.
                    if comptime!(method.moments == 0) {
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
                }
                let to = (share.output + i) as usize;
                output[to] = pack::<W, M, N>(weight);
                if comptime!(halves.len() > 0) {
                    write(halves, 0usize, to, Vector::<H, N>::cast_from(weight));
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

/// The formula of [`crate::ops::method`]. Returns the new weight.
#[cube]
fn apply<W: Numeric, M: Size, N: Size>(
    weight: Vector<f32, N>,
    scaled: Vector<f32, N>,
    moments: &mut Sequence<Box<[Vector<W, M>]>>,
    at: usize,
    row: &Row,
    hyper: &Hyper,
    #[comptime] method: Method,
) -> Vector<f32, N> {
    let zero = Vector::<f32, N>::new(0.0);
    let mut grad = scaled * Vector::new(row.unscale) * Vector::new(row.clip);
    if method.clamp {
        grad = grad.clamp(
            Vector::new(-hyper.clip_value),
            Vector::new(hyper.clip_value),
        );
    }
    let mut decay = zero;
    if method.decoupled {
        decay = weight * Vector::new(row.lr * row.weight_decay);
    } else {
        grad += weight * Vector::new(row.weight_decay);
    }

    let mut direction = grad;
    if comptime!(method.moments >= 1) {
        let first = unpack::<W, M, N>(moments[0][at]) * Vector::new(hyper.beta_1)
            + grad * Vector::new(row.gain);
        direction = first;
        if method.nesterov {
            direction = grad + first * Vector::new(hyper.beta_1);
        }
        if comptime!(method.moments >= 2) {
            let second = unpack::<W, M, N>(moments[1][at]) * Vector::new(hyper.beta_2)
                + grad * grad * Vector::new(1.0 - hyper.beta_2);
            let mut used = second;
            if comptime!(method.moments == 3) {
                used = second.max(unpack::<W, M, N>(moments[2][at]));
                write(moments, 2usize, at, pack::<W, M, N>(used));
            }
            write(moments, 1usize, at, pack::<W, M, N>(second));
            direction =
                first / (used.sqrt() * Vector::new(row.correction) + Vector::new(hyper.epsilon));
        }
        write(moments, 0usize, at, pack::<W, M, N>(first));
        if method.cautious {
            // CubeCL's CUDA compiler cannot compare two booleans.
            let rising = first.greater_equal(&zero);
            decay = select_many(
                weight.greater_equal(&zero),
                select_many(rising, decay, zero),
                select_many(rising, zero, decay),
            );
        }
    }
    weight - decay - direction * Vector::new(row.step_size)
}

/// Returns the new weights, and the working copies of those that have one.
pub fn launch(
    (method, hyper): (Method, Hyper),
    targets: &[Target],
    grads: Vec<CubeTensor>,
    weights: Vec<CubeTensor>,
    moments: &[CubeTensor],
    table: &Table,
) -> (Vec<CubeTensor>, Vec<CubeTensor>) {
    let client = weights[0].client.clone();
    let hardware = &client.properties().hardware;
    // At WebGPU's default limit there is no binding left for the working copy.
    let writes_halves = slots(hardware, method, true) > 0;
    let target = |source: &Source| targets[source.index];

    let source = |(index, grad): (usize, CubeTensor)| {
        let width = tuning::width(hardware, targets[index].half.unwrap_or(grad.dtype));
        Source::new(index, grad, width, false)
    };
    let batches = batch::batches(
        grads
            .into_iter()
            .take(weights.len())
            .enumerate()
            .map(source),
        |source| (target(source).place.bank, target(source).half),
        |source| {
            slots(
                hardware,
                method,
                writes_halves && target(source).half.is_some(),
            )
        },
        true,
    );

    let weights: Vec<_> = weights.into_iter().map(batch::packed).collect();
    let (mut updated, mut halves) = (Vec::new(), Vec::new());
    for batch in batches {
        let shared = target(batch.first());
        let bank = &moments[shared.place.bank * method.moments..][..method.moments];
        let (output, views) = batch.allocate(DType::F32);
        updated.extend(views);
        let mut narrowed = SequenceArg::new();
        if let Some(half) = shared.half.filter(|_| writes_halves) {
            let (buffer, views) = batch.allocate(half);
            halves.extend(views);
            narrowed.push(bind_handle(&buffer, half.size()));
        }
        let half = dtype_to_storage_type(shared.half.unwrap_or(DType::F32));
        let width = batch.first().width;
        let (grad, grad_count) = batch.storage();
        let (weight, weight_count) = tuning::storage(client.properties(), DType::F32, width);

        // SAFETY: a thread stays below its slot's length. That is the length of the gradient, of
        // the weight, and of their parts of the outputs and of the bank, and `read` maps it into
        // the gradient's own layout. `table` has flags and a row per weight.
        unsafe {
            update::launch_unchecked(
                &client,
                batch.grid(CHUNK),
                CubeDim::new_1d(tuning::units(hardware)),
                width,
                grad_count,
                weight_count,
                batch.bind(|source| &source.tensor),
                batch.bind(|source| &weights[source.index]),
                bank.iter().map(bind).collect(),
                bind_handle(&output, size_of::<f32>()),
                narrowed,
                batch.slots(CHUNK, |source| target(source).place.offset),
                batch.layouts(),
                table.bind(),
                hyper_arg(hyper),
                table.first_row,
                largest_weight(shared.half).to_bits(),
                method,
                batch.slots_per_loop(),
                [grad, half, weight],
            );
        }
    }

    if !writes_halves {
        let narrow = |(index, weight): &(usize, CubeTensor)| {
            Some((*index, cast(weight.clone(), targets[*index].half?)))
        };
        halves.extend(updated.iter().filter_map(narrow));
    }
    (batch::in_order(updated), batch::in_order(halves))
}
