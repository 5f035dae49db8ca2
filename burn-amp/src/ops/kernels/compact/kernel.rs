//! The update on [compact](crate::params::compact) state. A thread takes a whole group at a time, and moves all but the
//! gradient as words.
//!
//! Per element, Adam with half gradients reads 8¼ bytes and writes 6¼.

use cubecl::ir::ElemType;
use cubecl::prelude::*;

use crate::ops::kernels::batch::{self, Share, Slot, Strides, write};
use crate::ops::kernels::slots::{Span, fetch, read};
use crate::ops::kernels::table::{read_row, read_shares};
use crate::optim::average::blend::blend;
use crate::optim::formula::{Element, Formula};
use crate::params::compact::{
    GROUP, decode, dither, encode, join, scale_of, scale_words, size_of_moment, split, unless_zero,
};
use crate::scale::rule::{DIVERGED_WORD, MAGNITUDE_MASK, STATE_WORDS};

/// Elements per cube.
pub const CHUNK: usize = 16384;
/// Words in one access.
const QUAD: usize = 4;

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Form {
    pub moments: usize,
    /// Whether the weights are in half, and in which.
    pub is_half: bool,
    pub is_f16: bool,
    pub per_loop: usize,
}

impl Form {
    /// The accesses that a group of weights takes.
    fn quads(self) -> usize {
        if self.is_half { 2 } else { 4 }
    }
}

/// Appends the four words of `stored`, which has them one by one or in pairs.
#[cube]
fn open<W: Numeric, M: Size>(words: &mut Sequence<u32>, stored: Vector<W, M>) {
    let count = M::value();
    #[unroll]
    for at in 0..count {
        if comptime!(count == QUAD) {
            words.push(u32::cast_from(stored.extract(at)));
        } else {
            let pair = u64::cast_from(stored.extract(at));
            words.push(u32::cast_from(pair));
            words.push(u32::cast_from(pair >> 32));
        }
    }
}

/// Those four of `words` that make up access number `quad`.
#[cube]
fn close<W: Numeric, M: Size>(words: &Sequence<u32>, #[comptime] quad: usize) -> Vector<W, M> {
    let count = M::value();
    let mut stored = Vector::<W, M>::new(W::from_int(0));
    #[unroll]
    for at in 0..count {
        if comptime!(count == QUAD) {
            stored.insert(at, W::cast_from(words[comptime!(QUAD * quad + at)]));
        } else {
            let low = u64::cast_from(words[comptime!(QUAD * quad + 2 * at)]);
            let high = u64::cast_from(words[comptime!(QUAD * quad + 2 * at + 1)]);
            stored.insert(at, W::cast_from(low | (high << 32)));
        }
    }
    stored
}

/// The words of a group that takes `quads` accesses. There are none without a buffer.
#[cube]
fn load<W: Numeric, M: Size>(
    buffers: &Sequence<Box<[Vector<W, M>]>>,
    group: u32,
    #[comptime] quads: usize,
) -> Sequence<u32> {
    let mut words = Sequence::<u32>::new();
    if comptime!(buffers.len() > 0) {
        #[unroll]
        for quad in 0..quads {
            open::<W, M>(&mut words, buffers[0usize][group as usize * quads + quad]);
        }
    }
    words
}

#[cube]
fn store<W: Numeric, M: Size>(
    buffers: &mut Sequence<Box<[Vector<W, M>]>>,
    group: u32,
    words: &Sequence<u32>,
) {
    let quads = comptime!(words.len() / QUAD);
    #[unroll]
    for quad in 0..quads {
        let at = group as usize * quads + quad;
        write(buffers, 0usize, at, close::<W, M>(words, quad));
    }
}

/// Field number `at` of so many `bits`, with others above it.
#[cube]
fn field(words: &Sequence<u32>, #[comptime] at: usize, #[comptime] bits: usize) -> u32 {
    words[comptime!(at * bits / 32)] >> comptime!((at * bits % 32) as u32)
}

/// The words that hold `fields` of so many `bits`.
#[cube]
fn joined(fields: &Sequence<u32>, #[comptime] bits: usize) -> Sequence<u32> {
    let mut words = Sequence::<u32>::new();
    #[unroll]
    for at in 0..comptime!((fields.len() * bits).div_ceil(32)) {
        let first = comptime!(at * 32 / bits);
        let mut word = 0u32;
        #[unroll]
        for part in 0..comptime!((32 / bits).min(fields.len() - first)) {
            word |= fields[comptime!(first + part)] << comptime!((part * bits) as u32);
        }
        words.push(word);
    }
    words
}

/// Zero, if there is no such moment.
#[cube]
fn moment(
    codes: &Sequence<u32>,
    scales: &Sequence<u32>,
    #[comptime] which: usize,
    #[comptime] lane: usize,
) -> f32 {
    let mut value = 0.0f32;
    if comptime!(which * QUAD < codes.len()) {
        let code = field(codes, comptime!(which * GROUP + lane), 8usize);
        value = decode(code, field(scales, which, 16usize), comptime!(which as u32));
    }
    value
}

/// Where a thread is, counted in groups.
#[derive(CubeType)]
struct At {
    /// In the parameter.
    group: u32,
    moments: u32,
}

/// Stores the moments of a group. `values` has those of its first weight, then of its second, and so on.
#[cube]
fn store_moments<W: Numeric, M: Size>(
    codes: &mut Sequence<Box<[Vector<W, M>]>>,
    scales: &mut Sequence<Box<[u32]>>,
    values: &Sequence<f32>,
    at: &At,
    step: u32,
    #[comptime] moments: usize,
) {
    let mut new_codes = Sequence::<u32>::new();
    let mut new_scales = Sequence::<u32>::new();
    #[unroll]
    for which in 0..moments {
        let mut least = MAGNITUDE_MASK.runtime();
        let mut most = 0u32;
        #[unroll]
        for lane in 0..GROUP {
            let size = size_of_moment(values[comptime!(3 * lane + which)]);
            least = least.min(unless_zero(size));
            most = most.max(size);
        }
        let number = comptime!(which as u32);
        let scale = scale_of(least, most, number);
        let noise = dither(step, at.group, number);
        #[unroll]
        for lane in 0..GROUP {
            let value = values[comptime!(3 * lane + which)];
            new_codes.push(encode(value, scale, number, noise, comptime!(lane as u32)));
        }
        new_scales.push(scale);
    }
    store::<W, M>(codes, at.moments, &joined(&new_codes, 8usize));
    let words = joined(&new_scales, 16usize);
    let count = comptime!(scale_words(moments));
    #[unroll]
    for word in 0..count {
        let place = at.moments as usize * count + word;
        write(scales, 0usize, place, words[word]);
    }
}

/// The gradients of a group. Past the end, the last vector comes again.
#[cube]
fn gradients<G: Numeric, K: Size, N: Size>(
    grads: &Sequence<Box<[Vector<G, K>]>>,
    share: &Share,
    group: u32,
    #[comptime] strided: bool,
    #[comptime] span: Span,
) -> Sequence<f32> {
    let width = N::value();
    let vectors = comptime!((GROUP / width) as u32);
    let mut values = Sequence::<f32>::new();
    #[unroll]
    for vector in 0..vectors {
        let i = (group * vectors + vector).min(share.end - 1);
        let loaded = read::<G, K, N>(grads, share, i, strided, span);
        #[unroll]
        for lane in 0..width {
            values.push(loaded.extract(lane));
        }
    }
    values
}

/// `corrections`, `codes`, `scales` and `averages` each have one buffer or none.
#[cube(launch_unchecked)]
pub fn update_compact<F: Formula, G: Numeric, W: Numeric, N: Size, K: Size, M: Size>(
    grads: Sequence<Box<[Vector<G, K>]>>,
    weights: Sequence<Box<[Vector<W, M>]>>,
    output: &mut Sequence<Box<[Vector<W, M>]>>,
    corrections: &mut Sequence<Box<[Vector<W, M>]>>,
    codes: &mut Sequence<Box<[Vector<W, M>]>>,
    scales: &mut Sequence<Box<[u32]>>,
    averages: &mut Sequence<Box<[Vector<W, M>]>>,
    slots: Sequence<Slot>,
    layouts: Sequence<Strides>,
    table: &mut [u32],
    formula: F,
    limit: f32,
    first_row: u32,
    largest: u32,
    #[comptime] form: Form,
    #[define(G, W)] _types: [ElemType; 2],
) {
    let width = N::value();
    let vectors = comptime!((GROUP / width) as u32);
    let strided = comptime!(layouts.len() > 0);
    let share = batch::locate(&slots, &layouts, comptime!((CHUNK / width) as u32));
    let row = read_row(&*table, first_row, share.index);
    let shares = read_shares(&*table, first_row, share.index);
    let first = (share.start - UNIT_POS_X) / vectors + UNIT_POS_X;
    let end = share.end.div_ceil(vectors);
    let mut strayed = 0u32;

    #[unroll]
    for copy in 0..comptime!(grads.len() / form.per_loop) {
        let span = comptime!(Span::new(copy, form.per_loop));
        // A spare cube starts past the end, but maybe in the last group.
        if share.slot / comptime!(form.per_loop as u32) == copy as u32
            && share.start - UNIT_POS_X < share.end
        {
            for group in range_stepped(first, end, CUBE_DIM_X) {
                let mut old = Sequence::<u32>::new();
                let quads = comptime!(form.quads());
                #[unroll]
                for quad in 0..quads {
                    let at = group as usize * quads + quad;
                    open::<W, M>(&mut old, fetch::<W, M>(&weights, share.slot, at, span));
                }
                let to = share.half / vectors + group;
                if row.apply {
                    let at = At {
                        group,
                        moments: share.moments / vectors + group,
                    };
                    let corrected = share.output / vectors + group;
                    let scaled = gradients::<G, K, N>(&grads, &share, group, strided, span);
                    let old_corrections = load::<W, M>(&*corrections, corrected, 2usize);
                    let old_codes = load::<W, M>(&*codes, at.moments, comptime!(form.moments));
                    let old_averages = load::<W, M>(&*averages, at.moments, 4usize);
                    let mut old_scales = Sequence::<u32>::new();
                    let count = comptime!(scale_words(form.moments));
                    #[unroll]
                    for word in 0..count {
                        old_scales.push(scales[0usize][at.moments as usize * count + word]);
                    }

                    let mut new = Sequence::<u32>::new();
                    let mut new_corrections = Sequence::<u32>::new();
                    let mut new_averages = Sequence::<u32>::new();
                    let mut moments = Sequence::<f32>::new();
                    #[unroll]
                    for lane in 0..GROUP {
                        let before = if comptime!(form.is_half) {
                            let correction = field(&old_corrections, lane, 16usize);
                            join(field(&old, lane, 16usize), correction, form.is_f16)
                        } else {
                            f32::from_bits(old[lane])
                        };
                        let mut it = Element {
                            weight: before,
                            grad: (scaled[lane] * row.unscale * row.clip).clamp(-limit, limit),
                            moment_1: moment(&old_codes, &old_scales, 0usize, lane),
                            moment_2: moment(&old_codes, &old_scales, 1usize, lane),
                            moment_3: moment(&old_codes, &old_scales, 2usize, lane),
                        };
                        F::update(&formula, &row.rates, &mut it);

                        // What lies past the parameter's end must count in no scale and no flag.
                        let exists = group * vectors + comptime!((lane / width) as u32) < share.end;
                        let bound = largest.max(before.to_bits() & MAGNITUDE_MASK);
                        let strays = it.weight.to_bits() & MAGNITUDE_MASK > bound;
                        strayed |= u32::cast_from(strays && exists);
                        let weight = select(strays, before, it.weight);
                        moments.push(select(exists, it.moment_1, 0.0f32));
                        moments.push(select(exists, it.moment_2, 0.0f32));
                        moments.push(select(exists, it.moment_3, 0.0f32));
                        if comptime!(form.is_half) {
                            let both = split(weight, form.is_f16);
                            new.push(both & 0xffff);
                            new_corrections.push(both >> 16);
                        } else {
                            new.push(weight.to_bits());
                        }
                        if comptime!(averages.len() > 0) {
                            let average = f32::from_bits(old_averages[lane]);
                            new_averages.push(blend(average, before, weight, &shares).to_bits());
                        }
                    }
                    store::<W, M>(output, to, &joined(&new, comptime!(8 * quads)));
                    store::<W, M>(corrections, corrected, &joined(&new_corrections, 16usize));
                    store::<W, M>(averages, at.moments, &new_averages);
                    let kept = comptime!(form.moments);
                    store_moments::<W, M>(codes, scales, &moments, &at, row.step, kept);
                } else {
                    store::<W, M>(output, to, &old);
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
