//! What the kernels take on trust, checked for an operation that has come over the network. Autocast may have
//! stored any tensor in half, so all but the gradients are brought to their proper types.

use std::collections::HashSet;

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Shape};

use super::types::*;
use crate::device::tensor::cast;
use crate::params::flat::Place;
use crate::params::plane::Plane;
use crate::scale::rule::{FINITE_BITS, STATE_WORDS};

type Valid<T = ()> = Result<T, &'static str>;
type Operands<'a> = &'a mut [DispatchTensor];

fn require(holds: bool, otherwise: &'static str) -> Valid {
    holds.then_some(()).ok_or(otherwise)
}

fn split(operands: Operands, count: usize) -> Valid<(Operands, Operands)> {
    let parts = operands.split_at_mut_checked(count);
    parts.ok_or("tensors are missing")
}

fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}

fn is_float(dtype: DType) -> bool {
    is_half(dtype) || dtype == DType::F32
}

fn becomes(tensor: &mut DispatchTensor, dtype: DType) -> bool {
    if is_float(tensor.dtype()) && is_float(dtype) {
        *tensor = cast(tensor.clone(), dtype);
    }
    tensor.dtype() == dtype
}

/// The length of a vector of this type. An arena is padded, so it may be longer than any gradient.
fn length(tensor: &mut DispatchTensor, dtype: DType) -> Option<usize> {
    let len =
        Some(tensor.shape().num_elements()).filter(|len| (1..=MAX_ELEMENTS + 1).contains(len));
    len.filter(|_| tensor.rank() == 1 && becomes(tensor, dtype))
}

fn gradients(grads: &[DispatchTensor]) -> Valid {
    let fits = |it: &DispatchTensor| {
        (1..=MAX_ELEMENTS).contains(&it.shape().num_elements()) && is_float(it.dtype())
    };
    require(!grads.is_empty(), "there are no gradients")?;
    let all_fit = grads.iter().all(fits);
    require(all_fit, "a gradient is empty, too large or of another type")
}

fn scale(scale: &mut DispatchTensor) -> Valid {
    let is_one = length(scale, DType::F32) == Some(1);
    require(is_one, "the scale is not one f32")
}

/// A tensor of the same shape for each gradient, in the type that `dtype` gives for its index.
fn paired(tensors: Operands, grads: &[DispatchTensor], dtype: impl Fn(usize) -> DType) -> Valid {
    let counted = tensors.len() == grads.len();
    let mut pairs = tensors.iter_mut().zip(grads).enumerate();
    let fit = counted
        && pairs.all(|(at, (it, grad))| it.shape() == grad.shape() && becomes(it, dtype(at)));
    require(fit, "the weights or sums do not match the gradients")
}

pub fn unscale(op: &Unscale, inputs: Operands) -> Valid {
    let (first, rest) = split(inputs, 1)?;
    let (grads, sums) = split(rest, op.grads)?;
    scale(&mut first[0]).and(gradients(grads))?;
    match sums.is_empty() {
        true => Ok(()),
        false => paired(sums, grads, |_| DType::F32),
    }
}

pub fn check(op: &Check, inputs: Operands) -> Valid {
    let [first, losses, shared, own, grads @ ..] = inputs else {
        return Err("tensors are missing");
    };
    scale(first).and(gradients(grads))?;
    let counts =
        grads.len() == op.grads && (1..=op.grads.saturating_sub(op.foreign)).contains(&op.counted);
    require(counts, "it counts other gradients than it has")?;
    let is_finite = op.grad_limit <= FINITE_BITS;
    require(is_finite, "the limit on gradients is not finite")?;
    length(losses, DType::F32).ok_or("the losses are not an f32 vector")?;
    require(op.position < Some(1 << 31), "the schedule is past its end")?;
    let whole = length(shared, DType::I32).min(length(own, DType::I32)) >= Some(STATE_WORDS);
    require(whole, "a record is too short or of another type")
}

pub fn update(op: &Update, inputs: Operands) -> Valid {
    let (checked, rest) = split(inputs, op.check.grads.saturating_add(Check::FIXED_INPUTS))?;
    check(&op.check, checked)?;
    let grads = &checked[Check::FIXED_INPUTS..][..op.check.counted];
    let has_rates = !op.lrs.is_empty() && op.lrs.len().is_multiple_of(grads.len());
    let settings_match = op.targets.len() == grads.len() && has_rates && op.moments <= 3;
    require(settings_match, "the settings do not match the weights")?;
    let is_whole = |it: &Decision| it.state.len() == STATE_WORDS && it.norms.len() == grads.len();
    let decision_matches = op.decision.as_ref().is_none_or(is_whole);
    require(decision_matches, "the decision does not match the weights")?;
    let all_half = op.targets.iter().filter_map(Target::half).all(is_half);
    require(all_half, "a working copy is not in half")?;

    let (weights, rest) = split(rest, grads.len())?;
    let stored = |at: usize| op.targets[at].half().unwrap_or(DType::F32);
    paired(weights, grads, stored)?;
    let (masters, rest) = split(rest, op.master_arenas)?;
    let vectors = if op.averaging.is_some() { 3 } else { 1 };
    let (moments, counts) = split(
        rest,
        rest.len()
            .checked_sub(vectors)
            .ok_or("tensors are missing")?,
    )?;
    let lens: Vec<_> = counts.iter_mut().map(|it| length(it, DType::I32)).collect();
    let (steps, mut taken) = (lens[0], HashSet::new());
    let are_alike = op.averaging.is_none() || lens[1..] == [Some(1), steps];
    require(
        are_alike,
        "the counts of the averages do not match the step counts",
    )?;
    let mut indices = op.targets.iter().map(|it| it.moments.index);
    let all_counted = indices.all(|at| Some(at) < steps && taken.insert(at));
    require(all_counted, "a step count is missing or shared")?;

    let lens = grads.iter().map(|grad| grad.shape().num_elements());
    let sized = op.targets.iter().zip(lens);
    let master = |(target, len): (&Target, usize)| Some((target.master?.0, len));
    let of_masters = sized.clone().filter_map(master).collect();
    let of_moments = sized.map(|(target, len)| (target.moments, len)).collect();
    within(masters, &[Plane::of_masters(op.compact)], of_masters)?;
    within(moments, &op.planes(), of_moments)
}

/// Each of `places` has so many elements, in an arena of these `planes`.
fn within(buffers: Operands, planes: &[Plane], mut places: Vec<(Place, usize)>) -> Valid {
    let kinds = buffers.iter_mut().zip(planes.iter().cycle());
    let lens: Option<Vec<_>> = kinds.map(|(it, plane)| length(it, plane.dtype)).collect();
    let lens = lens.ok_or("an arena is not an f32 vector, or for compact state one of i32")?;
    places.sort_unstable_by_key(|(place, _)| (place.arena, place.offset));
    let mut free = (0, 0);
    for (Place { arena, offset, .. }, len) in places {
        let is_aligned = offset.is_multiple_of(Place::ALIGN);
        require(is_aligned, "an offset is not aligned")?;
        require((arena, offset) >= free, "two parameters overlap")?;
        free = (arena, offset.saturating_add(len));
        let own = lens.chunks_exact(planes.len().max(1)).nth(arena);
        let holds = |(len, plane): (&usize, &Plane)| *len >= plane.len(free.1);
        let is_inside = planes.is_empty() || own.is_some_and(|it| it.iter().zip(planes).all(holds));
        require(is_inside, "a parameter lies outside its arena")?;
    }
    Ok(())
}

pub fn assign(op: &Assign, inputs: Operands) -> Valid {
    let (proposed, weights) = split(inputs, op.halves.len())?;
    gradients(proposed)?;
    paired(weights, proposed, |_| DType::F32)?;
    let all_half = op.halves.iter().flatten().copied().all(is_half);
    require(all_half, "a working copy is not in half")?;
    let has_flags = op.record.len() >= STATE_WORDS + 2 * op.halves.len();
    require(has_flags, "the record is too short")
}

pub fn summarize(_: &Summarize, inputs: Operands) -> Valid {
    let (first, tensors) = split(inputs, 1)?;
    scale(&mut first[0]).and(gradients(tensors))
}

/// Parts of these offsets and lengths lie one after another in a bucket of `len` elements.
fn in_bucket(parts: impl Iterator<Item = (usize, Option<usize>)>, len: usize) -> Valid {
    let mut free = 0;
    for (offset, elements) in parts {
        let follows = offset >= free && offset.is_multiple_of(Place::ALIGN);
        require(follows, "an offset is not aligned, or two parts overlap")?;
        let elements = elements.filter(|count| *count > 0);
        free = offset.saturating_add(elements.ok_or("a part is empty or too large")?);
    }
    let fits = free <= len && u32::try_from(len).is_ok();
    require(fits, "a part lies outside its bucket, or that is too large")
}

pub fn pack(op: &Pack, inputs: Operands) -> Valid {
    gradients(inputs)?;
    let settings_match = op.offsets.len() == inputs.len() && is_float(op.dtype);
    require(settings_match, "the settings do not match the tensors")?;
    let lens = inputs.iter().map(|it| Some(it.shape().num_elements()));
    in_bucket(op.offsets.iter().copied().zip(lens), op.len)
}

fn bucket(inputs: Operands) -> Valid<usize> {
    match inputs {
        [bucket] if bucket.rank() == 1 && is_float(bucket.dtype()) => Ok(bucket.shape()[0]),
        _ => Err("it takes one float vector"),
    }
}

pub fn unpack(op: &Unpack, inputs: Operands) -> Valid {
    let elements = |shape: &Shape| shape.iter().copied().try_fold(1, usize::checked_mul);
    let parts = op.parts.iter().map(|it| (it.offset, elements(&it.shape)));
    in_bucket(parts, bucket(inputs)?)
}

pub fn mean(op: &Mean, inputs: Operands) -> Valid {
    let len = bucket(inputs)?;
    let is_even = len > 0
        && len.is_multiple_of(op.weights.len() * Place::ALIGN)
        && u32::try_from(len).is_ok();
    require(is_even, "the vector has no aligned slice for each weight")
}
