//! The operations as loops on the host's threads. They serve the CPU, where they work in place, and are the
//! reference for the kernels. Any other device without kernels has its tensors copied here and back.
//!
//! Chunks have a fixed size and are summed in order, so the number of threads changes no bit.

mod array;
mod compact;
mod loops;

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Device, Shape, Tensor};
use burn_amp_core::extension::{Fallible, Tensors};
use rayon::prelude::*;

use super::decision::{self, Summary, root};
use super::types::*;
use crate::device::tensor::{
    cast, device_of, from_floats, from_words, read_words, reshaped, unflatten,
};
use crate::optim::WithFormula;
use crate::optim::average::blend::{self, Shares};
use crate::optim::formula::{Formula, Rates};
use crate::params::flat::Place;
use crate::params::plane::Plane;
use crate::scale::rule::{self, DIVERGED_WORD, STATE_WORDS, State, outcome};
pub use array::Array;
use loops::{CHUNK, Chunk, Row, pieces};

/// Runs `work` on each job, all of which are parts of `arrays`. A thread is woken only for a chunk's worth.
fn in_parallel<J: Send, T: Send>(
    arrays: &[Array],
    jobs: Vec<J>,
    work: impl Fn(J) -> T + Send + Sync,
) -> Vec<T> {
    let elements: usize = arrays.iter().map(Array::len).sum();
    let least = (jobs.len() * CHUNK).div_ceil(elements.max(1));
    jobs.into_par_iter().with_min_len(least).map(work).collect()
}

fn floats(tensor: DispatchTensor) -> Fallible<Vec<f32>> {
    Ok(Array::of(tensor)?.floats_mut().to_vec())
}

/// The two factors that take `scale` off a gradient.
fn factors(scale: DispatchTensor) -> Fallible<(f32, f32)> {
    Ok(rule::unscale_factors(floats(scale)?[0]))
}

fn tensors(arrays: Vec<Array>, device: &Device) -> Tensors {
    let tensor = |array: Array| array.into_tensor(device);
    arrays.into_iter().map(tensor).collect()
}

pub fn unscale(op: &Unscale, inputs: Tensors) -> Fallible<Tensors> {
    let (device, mut inputs) = (device_of(&inputs[0]), inputs.into_iter());
    let [scale] = next(&mut inputs);
    let mut grads = Array::all(inputs.collect())?;
    let sums = grads.split_off(op.grads);
    Ok(tensors(unscaled(&grads, factors(scale)?, sums), &device))
}

fn unscaled(grads: &[Array], factors: (f32, f32), mut sums: Vec<Array>) -> Vec<Array> {
    let add = !sums.is_empty();
    if !add {
        let zeros = |grad: &Array| Array::zeros(grad.shape.clone(), DType::F32);
        sums.extend(grads.iter().map(zeros));
    }
    let mut jobs = Vec::new();
    for (grad, sum) in grads.iter().zip(&mut sums) {
        let chunks = pieces(0..grad.len(), CHUNK).zip(sum.floats_mut().chunks_mut(CHUNK));
        jobs.extend(chunks.map(|chunk| (grad, chunk)));
    }
    in_parallel(grads, jobs, |(grad, (range, sums))| {
        loops::unscale(grad, range, factors, sums, add)
    });
    sums
}

/// A step that has been scanned and decided.
struct Decided {
    grads: Vec<Array>,
    factors: (f32, f32),
    /// Of each unscaled gradient.
    norms: Vec<f32>,
    state: State,
    record: Vec<u32>,
}

impl Decided {
    fn of(op: &Check, inputs: Checked<DispatchTensor>, given: Option<&Decision>) -> Fallible<Self> {
        let (grads, factors) = (Array::all(inputs.grads)?, factors(inputs.scale)?);
        let (norms, (state, record)) = if let Some(given) = given {
            let record = given.record(op);
            (given.norms.clone(), (rule::load(&record, &record), record))
        } else {
            let mut found = vec![Summary::default(); grads.len()];
            for (at, part) in scanned(&grads, factors, CHUNK) {
                found[at].absorb(part);
            }
            let (shared, own) = (read_words(inputs.shared)?, read_words(inputs.own)?);
            let decided = decision::decide(op, &found, &floats(inputs.losses)?, [&shared, &own]);
            (found.iter().map(|it| root(it.squares)).collect(), decided)
        };
        Ok(Self {
            grads,
            factors,
            norms,
            state,
            record,
        })
    }

    fn outputs(&self, device: &Device) -> [DispatchTensor; 2] {
        let scale = from_floats(vec![self.state.scale], device);
        [from_words(&self.record, device), scale.into_dispatch()]
    }
}

/// Each `chunk` of each tensor, with the tensor's index.
fn scanned(tensors: &[Array], factors: (f32, f32), chunk: usize) -> Vec<(usize, Summary)> {
    let chunks = |(at, tensor): (usize, &Array)| {
        pieces(0..tensor.len(), chunk).map(move |range| (at, range))
    };
    let jobs = tensors.iter().enumerate().flat_map(chunks).collect();
    in_parallel(tensors, jobs, |(at, range)| {
        let (squares, peak) = loops::scan(&tensors[at], range, factors);
        (at, Summary { squares, peak })
    })
}

pub fn summarize(_: &Summarize, inputs: Tensors) -> Fallible<Tensors> {
    let (device, mut inputs) = (device_of(&inputs[0]), inputs.into_iter());
    let [scale] = next(&mut inputs);
    let parts = scanned(&Array::all(inputs.collect())?, factors(scale)?, SCAN_CHUNK);
    let words_of = |(at, Summary { squares, peak }): (usize, Summary)| {
        let shrunk = squares * f64::from(SHRINK).powi(2);
        let [plain, shrunk] = [squares, shrunk].map(|sum| (sum as f32).to_bits());
        [plain, shrunk, peak, at as u32]
    };
    let words: Vec<_> = parts.into_iter().flat_map(words_of).collect();
    Ok(vec![from_words(&words, &device)])
}

/// Unlike the other operations here, it keeps the values on their device.
pub fn pack(op: &Pack, tensors: Tensors) -> Fallible<Tensors> {
    let (device, mut parts, mut end) = (device_of(&tensors[0]), Vec::new(), 0);
    let gap = |len: usize| (len > 0).then(|| Tensor::zeros([len], (&device, op.dtype)));
    for (tensor, offset) in tensors.into_iter().zip(&op.offsets) {
        parts.extend(gap(offset - end));
        end = offset + tensor.shape().num_elements();
        parts.push(reshaped(cast(tensor, op.dtype)));
    }
    parts.extend(gap(op.len - end));
    Ok(vec![Tensor::cat(parts, 0).into_dispatch()])
}

pub fn unpack(op: &Unpack, mut inputs: Tensors) -> Fallible<Tensors> {
    let bucket = Tensor::<1>::from_dispatch(inputs.remove(0));
    let part = |Span { offset, shape }: &Span| {
        let values = bucket.clone().narrow(0, *offset, shape.num_elements());
        unflatten(values, shape.clone())
    };
    Ok(op.parts.iter().map(part).collect())
}

#[cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "NCCL uses it"))]
pub fn mean(op: &Mean, mut inputs: Tensors) -> Fallible<Tensors> {
    let (device, slices) = (device_of(&inputs[0]), Array::of(inputs.remove(0))?);
    let mut output = Array::zeros(Shape::new([slices.len() / op.weights.len()]), slices.dtype);
    write_mean(&slices, &op.weights, output.bytes_mut());
    Ok(vec![output.into_tensor(&device)])
}

/// [`Mean`], for values that are on the host already.
pub fn write_mean(slices: &Array, weights: &[f32], output: &mut [u8]) {
    let ranges = pieces(0..slices.len() / weights.len(), CHUNK);
    let outputs = output.chunks_mut(CHUNK * slices.dtype.size());
    let jobs = ranges.zip(outputs).collect();
    in_parallel(std::slice::from_ref(slices), jobs, |(range, output)| {
        loops::mean(slices, weights, range, output)
    });
}

pub fn check(op: &Check, inputs: Tensors) -> Fallible<Tensors> {
    let device = device_of(&inputs[0]);
    let decided = Decided::of(op, op.operands(&mut inputs.into_iter()), None)?;
    let grads = unscaled(&decided.grads, decided.factors, Vec::new());
    let grads = tensors(grads, &device);
    Ok(decided.outputs(&device).into_iter().chain(grads).collect())
}

pub fn update(op: &Update, inputs: Tensors) -> Fallible<Tensors> {
    let device = device_of(&inputs[0]);
    let (checked, mut updated) = op.operands(inputs);
    let mut decided = Decided::of(&op.check, checked, op.decision.as_ref())?;
    if decided.state.outcome == outcome::APPLIED {
        let mut steps = read_words(updated.steps)?;
        for target in op.targets.iter() {
            steps[target.moments.index] += 1;
        }
        let (mut shares, mut averaged) = (vec![Shares::default(); op.targets.len()], None);
        if let Some((rate, [now, since])) = op.averaging.zip(updated.averaged) {
            let (now, mut since) = (read_words(now)?[0] + 1, read_words(since)?);
            for (shares, target) in shares.iter_mut().zip(op.targets.iter()) {
                let since = std::mem::replace(&mut since[target.moments.index], now);
                *shares = blend::shares(rate, since.min(now - 1), now);
            }
            averaged = Some([&[now], &since[..]].map(|words| from_words(words, &device)));
        }
        let [weights, masters, moments] =
            [updated.weights, updated.masters, updated.moments].map(Array::all);
        let mut arrays = [weights?, masters?, moments?];
        let strayed = op.method.apply(Apply {
            op,
            decided: &decided,
            steps: &steps,
            shares: &shares,
            arrays: &mut arrays,
        });
        flag(&mut decided.record, strayed);
        let [weights, masters, moments] = arrays.map(|it| tensors(it, &device));
        updated = Updated {
            weights,
            masters,
            moments,
            steps: from_words(&steps, &device),
            averaged,
        };
    }
    Ok(updated.after(decided.outputs(&device)))
}

/// Ends the run, for each of the weights that would have left its range.
fn flag(record: &mut [u32], strayed: Vec<Option<usize>>) {
    for at in strayed.into_iter().flatten() {
        (record[DIVERGED_WORD], record[STATE_WORDS + 2 * at]) = (1, 1);
    }
}

/// Each parameter's part of `arenas`, or nothing for one that has no place.
fn carve<'a>(
    arenas: impl Iterator<Item = &'a mut Array>,
    plane: Plane,
    places: impl Iterator<Item = Option<Place>>,
    grads: &[Array],
) -> Vec<&'a mut [f32]> {
    let mut places: Vec<_> = places.enumerate().collect();
    let mut parts: Vec<_> = places.iter().map(|_| Default::default()).collect();
    let mut arenas: Vec<_> = arenas.map(Array::floats_mut).collect();
    // From the back, so that the offsets hold in what is left.
    places.sort_unstable_by_key(|(_, place)| std::cmp::Reverse(place.map(|it| it.offset)));
    for (at, place) in places {
        if let Some(Place { arena, offset, .. }) = place {
            let part;
            (arenas[arena], part) =
                std::mem::take(&mut arenas[arena]).split_at_mut(plane.len(offset));
            parts[at] = &mut part[..plane.len(grads[at].len())];
        }
    }
    parts
}

/// Cuts a parameter into chunks. Of the three moments and the average, what is not kept is empty.
fn chunks<'a>(
    grad: &'a Array,
    weights: &'a mut [f32],
    moments: [&'a mut [f32]; 4],
    half: Option<&'a mut Array>,
) -> impl Iterator<Item = Chunk<'a>> {
    let mut moments = moments.map(|it| it.chunks_mut(CHUNK));
    let mut halves = half.map(|it| (it.dtype, it.bytes_mut().chunks_mut(2 * CHUNK)));
    let pieces = pieces(0..grad.len(), CHUNK).zip(weights.chunks_mut(CHUNK));
    pieces.map(move |(range, weights)| Chunk {
        grad,
        range,
        weights,
        moments: moments.each_mut().map(|it| it.next().unwrap_or_default()),
        half: halves.as_mut().and_then(|it| Some((it.0, it.1.next()?))),
    })
}

struct Apply<'a> {
    op: &'a Update,
    decided: &'a Decided,
    steps: &'a [u32],
    /// For each target's average.
    shares: &'a [Shares],
    /// The weights, the masters and the moments.
    arrays: &'a mut [Vec<Array>; 3],
}

impl WithFormula for Apply<'_> {
    type Output = Vec<Option<usize>>;

    fn with<F: Formula>(self, formula: F) -> Self::Output {
        let (op, decided, steps) = (self.op, self.decided, self.steps);
        let [weights, masters, moments] = self.arrays;
        let (grads, targets) = (&decided.grads[..op.targets.len()], op.targets.iter());
        let places = targets.clone().map(|target| Some(target.master?.0));
        let plane = Plane::of_masters(op.compact);
        let masters = carve(masters.iter_mut(), plane, places, grads);
        let (kinds, mut planes) = (op.planes(), <[(Vec<_>, Option<Plane>); 4]>::default());
        for (arena, (at, kind)) in moments.iter_mut().zip(kinds.iter().enumerate().cycle()) {
            let is_average = op.averaging.is_some() && at + 1 == kinds.len();
            let plane = &mut planes[if is_average { 3 } else { at }];
            plane.0.push(arena);
            plane.1 = Some(*kind);
        }
        let mut planes = planes.map(|(arenas, kind)| {
            let places = targets.clone().map(|it| kind.map(|_| it.moments));
            let kind = kind.unwrap_or(Plane::FLOATS);
            carve(arenas.into_iter(), kind, places, grads).into_iter()
        });

        let position = rule::rate_index(decided.state.position, op.first_position, op.positions());
        let lrs = &op.lrs[position as usize * grads.len()..];
        let (mut jobs, mut compact_jobs) = (Vec::new(), Vec::new());
        for (at, ((target, weight), master)) in targets.zip(weights).zip(masters).enumerate() {
            let (clip, (first, second)) = (decided.state.clip, decided.factors);
            let clip = clip * rule::clip_factor(decided.norms[at] * clip, op.clipping.norm);
            let (lr, weight_decay, step) =
                (lrs[at], target.weight_decay, steps[target.moments.index]);
            let (step_size, correction) = F::schedule(&formula, lr, step);
            let rates = Rates {
                lr,
                weight_decay,
                step_size,
                correction,
            };
            let row = Row {
                factors: [first, second * clip],
                limit: op.clipping.value,
                shares: self.shares[at],
                rates,
            };
            let moments = planes.each_mut().map(|it| it.next().unwrap_or_default());
            if op.compact {
                let chunks = compact::chunks((&grads[at], weight), master, moments, op.moments);
                compact_jobs.extend(chunks.map(|chunk| (at, (row, step), chunk)));
                continue;
            }
            let (wide, half) = match target.master {
                Some(_) => (master, Some(weight)),
                None => (weight.floats_mut(), None),
            };
            jobs.extend(chunks(&grads[at], wide, moments, half).map(|chunk| (at, row, chunk)));
        }
        if op.compact {
            return in_parallel(grads, compact_jobs, |(at, row, chunk)| {
                compact::update(formula, op.moments, row, chunk).then_some(at)
            });
        }
        in_parallel(grads, jobs, |(at, row, chunk)| {
            loops::update(formula, op.moments, row, chunk).then_some(at)
        })
    }
}

pub fn assign(op: &Assign, inputs: Tensors) -> Fallible<Tensors> {
    let (device, mut record) = (device_of(&inputs[0]), op.words());
    let mut proposed = Array::all(inputs)?;
    let mut weights = proposed.split_off(op.halves.len());
    let room = |(half, weight): (&Option<DType>, &Array)| {
        Some(Array::zeros(weight.shape.clone(), (*half)?))
    };
    let mut halves: Vec<_> = op.halves.iter().zip(&weights).map(room).collect();

    let mut jobs = Vec::new();
    for (at, (weight, half)) in weights.iter_mut().zip(&mut halves).enumerate() {
        let weight = weight.floats_mut();
        let chunks = chunks(&proposed[at], weight, Default::default(), half.as_mut());
        jobs.extend(chunks.map(|chunk| (at, chunk)));
    }
    let take = |(at, chunk)| {
        loops::replace::<0, _>(chunk, Shares::default(), |it| it.weight = it.grad).then_some(at)
    };
    flag(&mut record, in_parallel(&proposed, jobs, take));
    weights.extend(halves.into_iter().flatten());
    let (record, weights) = (from_words(&record, &device), tensors(weights, &device));
    Ok(std::iter::once(record).chain(weights).collect())
}
