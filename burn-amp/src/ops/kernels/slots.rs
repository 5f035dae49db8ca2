//! Reading from the buffer of a cube's slot.
//!
//! CubeCL cannot choose a buffer at run time, so each slot needs code of its own: either a copy of the
//! kernel's whole loop, or only of the load, behind a few branches that a whole cube takes alike.
//!
//! On a GPU the update takes the branches, since 32 copies of its arithmetic take the driver seconds
//! to compile. The scan has little arithmetic, and the branches would take too many of its registers.
//! A software adapter would step through every branch for every vector, so it always gets copies.

use cubecl::prelude::*;

use super::batch::{Share, Strides};
use super::words::unpack;

/// The slots that one copy of a kernel's loop serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    first: usize,
    count: usize,
}

impl Span {
    pub fn new(copy: usize, count: usize) -> Self {
        let first = copy * count;
        Self { first, count }
    }

    fn lower(self) -> Self {
        let count = self.count / 2;
        Self { count, ..self }
    }

    fn upper(self) -> Self {
        Self {
            first: self.first + self.count / 2,
            count: self.count.div_ceil(2),
        }
    }
}

/// `buffers[slot][at]`.
#[cube]
pub fn fetch<E: Numeric, K: Size>(
    buffers: &Sequence<Box<[Vector<E, K>]>>,
    slot: u32,
    at: usize,
    #[comptime] span: Span,
) -> Vector<E, K> {
    if comptime!(span.count == 1) {
        buffers[comptime!(span.first)][at]
    } else if slot < comptime!(span.upper().first as u32) {
        fetch::<E, K>(buffers, slot, at, comptime!(span.lower()))
    } else {
        fetch::<E, K>(buffers, slot, at, comptime!(span.upper()))
    }
}

/// The same for a scalar in each lane, so that no branch stands between the loads.
#[cube]
fn gather<E: Numeric, K: Size, N: Size>(
    buffers: &Sequence<Box<[Vector<E, K>]>>,
    slot: u32,
    places: Vector<u32, N>,
    #[comptime] span: Span,
) -> Vector<E, N> {
    let mut values = Vector::<E, N>::new(E::from_int(0));
    if comptime!(span.count == 1) {
        #[unroll]
        for lane in 0..N::value() {
            let value = buffers[comptime!(span.first)][places.extract(lane) as usize];
            values.insert(lane, value.extract(0usize));
        }
    } else if slot < comptime!(span.upper().first as u32) {
        values = gather::<E, K, N>(buffers, slot, places, comptime!(span.lower()));
    } else {
        values = gather::<E, K, N>(buffers, slot, places, comptime!(span.upper()));
    }
    values
}

/// The gradient's vector number `i`, counted in row-major order. If the buffer has scalars they are
/// gathered, and otherwise the strides count vectors.
#[cube]
pub fn read<G: Numeric, K: Size, N: Size>(
    grads: &Sequence<Box<[Vector<G, K>]>>,
    share: &Share,
    i: u32,
    #[comptime] strided: bool,
    #[comptime] span: Span,
) -> Vector<f32, N> {
    let width = N::value();
    let stored = K::value();
    if comptime!(strided && stored != width) {
        let places = addresses::<N>(&share.strides, i * width as u32);
        Vector::<f32, N>::cast_from(gather::<G, K, N>(grads, share.slot, places, span))
    } else if strided {
        let at = address(&share.strides, i) as usize;
        unpack::<G, K, N>(fetch::<G, K>(grads, share.slot, at, span))
    } else {
        unpack::<G, K, N>(fetch::<G, K>(grads, share.slot, i as usize, span))
    }
}

#[cube]
fn address(strides: &Strides, i: u32) -> u32 {
    addresses::<Const<1>>(strides, i).extract(0usize)
}

/// Those of `i` and the positions after it. Only the first takes divisions; the rest are counted on from it.
#[cube]
fn addresses<N: Size>(strides: &Strides, i: u32) -> Vector<u32, N> {
    let rows = i / strides.size_0;
    let mut c = rows / strides.size_1;
    let mut a = i - rows * strides.size_0;
    let mut b = rows - c * strides.size_1;
    let mut places = Vector::<u32, N>::new(0);
    #[unroll]
    for lane in 0..N::value() {
        places.insert(
            lane,
            a * strides.stride_0 + b * strides.stride_1 + c * strides.stride_2,
        );
        a += 1;
        b += u32::cast_from(a == strides.size_0);
        a = select(a == strides.size_0, 0u32, a);
        c += u32::cast_from(b == strides.size_1);
        b = select(b == strides.size_1, 0u32, b);
    }
    places
}
