//! Kernels that work along a tensor's last axis.
//!
//! Each row has a *team* of neighbouring threads, whose size is a power of two. A member takes every `size`th
//! vector of the row. The size follows from the shape and the kind of device, so every sum has a fixed order.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::Shape;
use burn_cubecl::kernel::{into_contiguous, untile};
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::{ElemType, HardwareProperties};
use cubecl::prelude::*;

use super::launch::{self, UNITS, blank, grid, is_software, thread_index};

/// Mesa ends a thread's loops silently after 65,535 rounds in all.
const MOST_ROUNDS: usize = 48_000;
/// A member's vectors on a GPU, until the team fills its cube.
const SHARE: usize = 4;
/// Threads that keep a software adapter busy. Larger teams only cost it barriers.
const SOFTWARE_THREADS: usize = 512;

/// `rounds` is how often a kernel's loops turn for each vector of a row.
pub fn fits(hardware: &HardwareProperties, shape: &Shape, rounds: usize) -> bool {
    let per_member = shape[shape.num_dims() - 1].div_ceil(UNITS as usize);
    let may_be_mesa = hardware.plane_size_max <= 16;
    launch::fits(hardware, shape) && (!may_be_mesa || per_member * rounds <= MOST_ROUNDS)
}

/// `N` operands of one shape and type, as rows.
pub struct Rows<const N: usize> {
    pub operands: [CubeTensor; N],
    /// Vectors from the start of a row to the start of the next.
    pub pitches: [u32; N],
    pub count: usize,
    /// Elements in a row.
    pub len: usize,
    /// Elements per access.
    pub width: usize,
}

impl<const N: usize> Rows<N> {
    /// An operand is copied unless its rows are dense and evenly spaced. The kernels also read those
    /// `beside` them in vectors.
    pub fn of(operands: [CubeTensor; N], beside: &[&CubeTensor]) -> Self {
        let operands = operands.map(untile).map(|it| match pitch(&it) {
            Some(_) => it,
            None => into_contiguous(it),
        });
        let (first, shape) = (&operands[0], operands[0].meta.shape());
        let alike = |it: &CubeTensor| it.dtype == first.dtype && it.meta.shape() == shape;
        let is_uniform = operands.iter().all(alike);
        assert!(is_uniform, "a gradient is unlike its tensor: {operands:?}");
        let len = shape[shape.len() - 1];
        let pitches = operands.each_ref().map(|it| pitch(it).unwrap_or(len));

        let hardware = &first.client.properties().hardware;
        let wide = (16 / first.dtype.size()).min(hardware.max_vector_size);
        let divides = |width: &usize| {
            let whole = |it: &usize| it.is_multiple_of(*width);
            let start =
                |it: &CubeTensor| it.handle.offset_start.unwrap_or(0) as usize / it.dtype.size();
            let mut starts = operands.iter().chain(beside.iter().copied()).map(start);
            *width <= wide
                && whole(&len)
                && pitches.iter().all(whole)
                && starts.all(|it| whole(&it))
        };
        let width = [8, 4, 2].into_iter().find(divides).unwrap_or(1);
        Self {
            pitches: pitches.map(|it| (it / width) as u32),
            count: shape.num_elements() / len,
            len,
            width,
            operands,
        }
    }

    pub fn client(&self) -> &Client {
        &self.operands[0].client
    }

    pub fn elem(&self) -> ElemType {
        dtype_to_storage_type(self.operands[0].dtype)
    }

    pub fn vectors(&self) -> usize {
        self.len / self.width
    }

    /// A tensor like the operands, without gaps.
    pub fn output(&self) -> CubeTensor {
        let like = &self.operands[0];
        blank(like, like.meta.shape().clone(), like.dtype)
    }

    pub fn crew(&self, rounds: usize) -> Crew {
        Crew::new(self.client(), self.count, self.vectors(), rounds)
    }
}

/// Elements from one row to the next, if that is all there is to say about the layout.
fn pitch(tensor: &CubeTensor) -> Option<usize> {
    let (shape, strides) = (tensor.meta.shape(), tensor.meta.strides());
    let last = shape.len() - 1;
    let outer = (0..last).rev().filter(|axis| shape[*axis] > 1);
    let innermost = outer.clone().next();
    let pitch = innermost.map_or(shape[last], |axis| strides[axis]);
    let mut reach = pitch;
    for axis in outer {
        if strides[axis] != reach {
            return None;
        }
        reach *= shape[axis];
    }
    let dense = shape[last] == 1 || strides[last] == 1;
    (dense && u32::try_from(reach).is_ok()).then_some(pitch)
}

/// The teams of one launch.
#[derive(Clone, Copy)]
pub struct Crew {
    rows: usize,
    vectors: usize,
    size: usize,
}

impl Crew {
    pub fn new(client: &Client, rows: usize, vectors: usize, rounds: usize) -> Self {
        let mut wanted = vectors.div_ceil(SHARE);
        if is_software(&client.properties().hardware) {
            wanted = wanted.min(SOFTWARE_THREADS.div_ceil(rows));
        }
        let least = vectors.div_ceil((MOST_ROUNDS / rounds).max(1));
        let size = wanted.max(least).next_power_of_two().min(UNITS as usize);
        Self {
            rows,
            vectors,
            size,
        }
    }

    pub fn cubes(self) -> usize {
        (self.rows * self.size).div_ceil(UNITS as usize)
    }

    pub fn grid(self) -> CubeCount {
        grid(self.rows * self.size)
    }

    pub fn teams(self) -> TeamsLaunch {
        TeamsLaunch::new(self.rows as u32, self.vectors as u32, self.size as u32)
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct Teams {
    pub rows: u32,
    /// In a row.
    pub vectors: u32,
    pub size: u32,
}

/// A thread's place. A spare thread has the last row, and no vectors of it.
#[derive(CubeType)]
pub struct Seat {
    pub row: u32,
    pub member: u32,
    pub end: u32,
    /// One thread of each row does.
    pub leads: bool,
}

#[cube]
pub fn seat(teams: &Teams) -> Seat {
    let (row, member) = (thread_index() / teams.size, UNIT_POS_X % teams.size);
    Seat {
        row: row.min(teams.rows - 1),
        member,
        end: select(row < teams.rows, teams.vectors, 0u32),
        leads: row < teams.rows && member == 0,
    }
}

pub type Pair = Vector<f32, Const<2>>;

#[cube]
pub fn pair(first: f32, second: f32) -> Pair {
    let mut both = Pair::new(first);
    both.insert(1usize, second);
    both
}

/// The sums, or else the `largest`, over each `size` neighbouring threads. All of them get the same bits.
/// All threads of the cube must call it.
#[cube]
pub fn across(own: Pair, size: u32, #[comptime] largest: bool) -> Pair {
    let mut shared = Shared::<[Pair]>::new_slice(2 * UNITS as usize);
    let mut all = own;
    let mut step = 1u32;
    // The rounds take the two halves in turn, so that each needs one barrier.
    let mut side = 0u32;
    while step < size {
        shared[(side + UNIT_POS_X) as usize] = all;
        sync_cube();
        let other = shared[(side + (UNIT_POS_X ^ step)) as usize];
        if largest {
            let first = all.extract(0usize).max(other.extract(0usize));
            all = pair(first, all.extract(1usize).max(other.extract(1usize)));
        } else {
            all += other;
        }
        step *= 2;
        side ^= UNITS;
    }
    // CubeCL may give the next call the same memory.
    sync_cube();
    all
}

#[cube]
pub fn sum_of_lanes<N: Size>(values: Vector<f32, N>) -> f32 {
    let mut sum = values.extract(0usize);
    #[unroll]
    for lane in 1..N::value() {
        sum += values.extract(lane);
    }
    sum
}

#[cube]
pub fn widened<F: Float, N: Size>(buffer: &[Vector<F, N>], at: u32) -> Vector<f32, N> {
    Vector::<f32, N>::cast_from(buffer[at as usize])
}
