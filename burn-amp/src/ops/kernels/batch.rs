//! Packs tensors of any size and layout into the slots of launches, and tells a cube where it is.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::DType;
use burn_amp_core::extension::launch::{bind, is_aligned, share_a_buffer, view, whole};
use burn_cubecl::kernel::{into_contiguous, untile};
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::{DeviceProperties, ElemType, HardwareProperties};
use cubecl::prelude::*;
use cubecl::server::Handle;

use super::tuning::{self, UNITS};

/// Each slot has code of its own, so more slots cost compile time.
const MAX_SLOTS: u32 = 32;
/// With rows of this length, even the largest launch stays below the 65,535 cubes per dimension that
/// every device allows.
const GRID_COLUMNS: u32 = 1024;
/// Outputs of one launch share a buffer. This keeps it below the 128 MiB that WebGPU guarantees.
pub const MAX_SHARED_ELEMENTS: usize = 1 << 24;

/// How many tensors fit in a launch that has `fixed` other buffers and binds `each` per tensor.
pub fn slot_count(hardware: &HardwareProperties, fixed: u32, each: u32) -> usize {
    if hardware.max_units_per_cube < UNITS {
        return 0;
    }
    // The scalars travel in one more buffer.
    (hardware.max_bindings.saturating_sub(fixed + 1) / each).min(MAX_SLOTS) as usize
}

/// One tensor in a launch. Lengths and offsets count vectors.
#[derive(CubeType, CubeLaunch, CubeTypeMut)]
pub struct Slot {
    pub first_cube: u32,
    pub len: u32,
    /// The tensor's position in the operation's list.
    pub index: u32,
    /// Where it starts in the launch's f32 output, in its half output, and in the optimizer's moments.
    pub output: u32,
    pub half: u32,
    pub moments: u32,
}

/// Maps row-major positions to memory, for up to three dimensions, which a channels-last weight has.
#[derive(CubeType, CubeLaunch, CubeTypeMut)]
pub struct Strides {
    pub size_0: u32,
    pub size_1: u32,
    pub stride_0: u32,
    pub stride_1: u32,
    pub stride_2: u32,
}

/// A thread's share of its cube's chunk: from `start` to `end`, in steps of the size of the cube.
#[derive(CubeType)]
pub struct Share {
    pub slot: u32,
    pub index: u32,
    pub output: u32,
    pub half: u32,
    pub moments: u32,
    pub start: u32,
    pub end: u32,
    pub strides: Strides,
}

#[cube]
pub fn cube_index() -> u32 {
    CUBE_POS_Y * CUBE_COUNT_X + CUBE_POS_X
}

/// Finds this cube's chunk of `span` vectors. `layouts` is empty when every tensor is packed.
#[cube]
pub fn locate(slots: &Sequence<Slot>, layouts: &Sequence<Strides>, span: u32) -> Share {
    let cube = cube_index();
    let mut passed = 0u32;
    let mut found = Slot {
        first_cube: 0,
        len: 0,
        index: 0,
        output: 0,
        half: 0,
        moments: 0,
    };
    let mut strides = Strides {
        size_0: 1,
        size_1: 1,
        stride_0: 0,
        stride_1: 0,
        stride_2: 0,
    };
    #[unroll]
    for t in 0..slots.len() {
        let slot = slots.index(t);
        // With branches here, every buffer's address would wait in a register until they are passed.
        let reached = cube >= slot.first_cube;
        passed += u32::cast_from(reached);
        found.first_cube = select(reached, slot.first_cube, found.first_cube);
        found.len = select(reached, slot.len, found.len);
        found.index = select(reached, slot.index, found.index);
        found.output = select(reached, slot.output, found.output);
        found.half = select(reached, slot.half, found.half);
        found.moments = select(reached, slot.moments, found.moments);
        if comptime!(layouts.len() > 0) {
            let layout = layouts.index(t);
            strides.size_0 = select(reached, layout.size_0, strides.size_0);
            strides.size_1 = select(reached, layout.size_1, strides.size_1);
            strides.stride_0 = select(reached, layout.stride_0, strides.stride_0);
            strides.stride_1 = select(reached, layout.stride_1, strides.stride_1);
            strides.stride_2 = select(reached, layout.stride_2, strides.stride_2);
        }
    }
    let begin = (cube - found.first_cube) * span;
    Share {
        slot: passed - 1,
        index: found.index,
        output: found.output,
        half: found.half,
        moments: found.moments,
        start: begin + UNIT_POS_X,
        end: (begin + span).min(found.len),
        strides,
    }
}

/// `buffers[which][at] = value`, which `#[cube]` cannot express directly.
#[cube]
pub fn write<V: CubePrimitive>(
    buffers: &mut Sequence<Box<[V]>>,
    #[comptime] which: usize,
    at: usize,
    value: V,
) {
    let buffer: &mut [V] = buffers.index_mut(which);
    buffer[at] = value;
}

/// A gradient's layout, as a slot takes it.
pub struct Source {
    pub index: usize,
    pub dtype: DType,
    pub len: usize,
    /// Size and stride, innermost first, with neighbours merged where memory allows. They count
    /// vectors if the access is by rows.
    dims: Vec<(usize, usize)>,
    /// Elements per access: 1 unless the length is a whole number of vectors.
    pub width: usize,
    access: Access,
}

/// How the gradient is read. The kernel's other buffers are always packed.
#[derive(Clone, Copy, PartialEq)]
enum Access {
    Packed,
    /// In vectors, from rows with gaps between them, as CUDA allocates most matrices.
    Rows,
    /// One by one, as that of a convolution's weight must be.
    Scalars,
}

impl Source {
    /// The layouts of `tensors`, which are [`addressable`]. `narrowest` gives the narrowest type that a kernel moves for each.
    /// With `any_order` it may visit the values as they lie in memory, which makes a transposed or channels-last tensor a packed one.
    pub fn all(
        tensors: &[CubeTensor],
        narrowest: impl Fn(usize) -> DType,
        any_order: bool,
    ) -> Vec<Self> {
        let hardware = &tensors[0].client.properties().hardware;
        let width = |index| tuning::width(hardware, narrowest(index));
        let source = |(index, tensor)| Self::new(index, tensor, width(index), any_order);
        tensors.iter().enumerate().map(source).collect()
    }

    /// `width` is the widest vector to try.
    fn new(index: usize, tensor: &CubeTensor, width: usize, any_order: bool) -> Self {
        let mut dims = merged_dims(tensor, any_order);
        let len = tensor.meta.num_elements();
        let by_vectors = |width: &usize| match dims.as_slice() {
            [(row, 1), outer @ ..] if is_aligned(tensor) => {
                let mut counts = outer.iter().map(|(_, stride)| stride).chain([row]);
                counts.all(|count| count.is_multiple_of(*width))
            }
            _ => false,
        };
        let mut widths = [width, width.min(4)].into_iter().filter(|it| *it > 1);
        let (access, width) = match widths.clone().find(by_vectors) {
            Some(width) if dims.len() == 1 => (Access::Packed, width),
            Some(width) => {
                dims[0].0 /= width;
                dims[1..].iter_mut().for_each(|outer| outer.1 /= width);
                (Access::Rows, width)
            }
            None => {
                let whole = widths.find(|width| len.is_multiple_of(*width));
                (Access::Scalars, whole.unwrap_or(1))
            }
        };
        Self {
            access,
            index,
            dtype: tensor.dtype,
            len,
            dims,
            width,
        }
    }

    pub fn cubes(&self, chunk: usize) -> usize {
        self.len.div_ceil(chunk)
    }

    fn strides(&self) -> StridesLaunch {
        let dim = |d: usize| self.dims.get(d).copied().unwrap_or((1, 0));
        let [size_0, size_1] = [0, 1].map(|d| dim(d).0 as u32);
        let [a, b, c] = [0, 1, 2].map(|d| dim(d).1 as u32);
        StridesLaunch::new(size_0, size_1, a, b, c)
    }
}

fn merged_dims(tensor: &CubeTensor, any_order: bool) -> Vec<(usize, usize)> {
    let (shape, strides) = (tensor.meta.shape(), tensor.meta.strides());
    let dims = shape.iter().copied().zip(strides.iter().copied()).rev();
    let mut dims: Vec<_> = dims.filter(|(size, _)| *size != 1).collect();
    if any_order {
        dims.sort_by_key(|(_, stride)| *stride);
    }
    dims.dedup_by(|outer, inner| {
        let continues = outer.1 == inner.0 * inner.1;
        if continues {
            inner.0 *= outer.0;
        }
        continues
    });
    dims
}

/// In a layout that [`Strides`] can describe; copied only if it is not.
pub fn addressable(tensor: CubeTensor) -> CubeTensor {
    let tensor = untile(tensor);
    match tensor.meta.num_dims() > 3 && merged_dims(&tensor, false).len() > 3 {
        true => into_contiguous(tensor),
        false => tensor,
    }
}

/// The tensors of one launch: same type, same way of access.
pub struct Batch {
    pub sources: Vec<Source>,
    slots: usize,
    /// Where each tensor starts in an output buffer, in elements; then the buffer's length.
    offsets: Vec<usize>,
}

/// Splits `sources` into launches. Tensors share one only if `key` agrees; `slots` gives the room
/// in a launch by its first tensor. Together they have at `most` so many elements.
pub fn batches<K: PartialEq>(
    device: &DeviceProperties,
    sources: impl IntoIterator<Item = Source>,
    key: impl Fn(&Source) -> K,
    slots: impl Fn(&Source) -> usize,
    most: usize,
) -> Vec<Batch> {
    let mut batches: Vec<Batch> = Vec::new();
    let mut open: Vec<(_, usize)> = Vec::new();
    // Every output starts where the device can bind it, even at two bytes per element.
    let align = device.memory.alignment.max(32) as usize / 2;
    for source in sources {
        let class = (source.dtype, source.width, source.access, key(&source));

        let latest = open.iter().position(|(other, _)| *other == class);
        let has_room =
            |batch: &Batch| batch.len() + source.len <= most && batch.sources.len() < batch.slots;
        let at = match latest.map(|entry| open[entry].1) {
            Some(at) if has_room(&batches[at]) => at,
            _ => {
                latest.map(|entry| open.swap_remove(entry));
                open.push((class, batches.len()));
                batches.push(Batch {
                    sources: Vec::new(),
                    slots: slots(&source),
                    offsets: vec![0],
                });
                batches.len() - 1
            }
        };
        let batch = &mut batches[at];
        let end = batch.len() + source.len.next_multiple_of(align);
        batch.offsets.push(end);
        batch.sources.push(source);
    }
    batches
}

/// Where the weights lie that an update overwrites: for each the number of its buffer, and its first element there.
#[derive(PartialEq)]
pub struct Homes(Vec<(usize, usize)>);

impl Homes {
    pub fn of(weights: &[CubeTensor]) -> Self {
        let mut buffers: Vec<&CubeTensor> = Vec::new();
        let home = |weight| {
            let known = buffers.iter().position(|it| share_a_buffer(it, weight));
            buffers.extend(known.is_none().then_some(weight));
            (
                known.unwrap_or(buffers.len() - 1),
                whole(weight).1 / weight.dtype.size(),
            )
        };
        Self(weights.iter().map(home).collect())
    }

    /// A launch has one output, so only weights of one buffer can share it.
    pub fn buffer(homes: Option<&Self>, source: &Source) -> Option<usize> {
        homes.map(|it| it.0[source.index].0)
    }

    /// Has `batches` write there.
    pub fn direct(&self, batches: &mut [Batch]) {
        for batch in batches {
            for (offset, source) in batch.offsets.iter_mut().zip(&batch.sources) {
                *offset = self.0[source.index].1;
            }
        }
    }
}

impl Batch {
    pub fn len(&self) -> usize {
        self.offsets[self.sources.len()]
    }

    pub fn first(&self) -> &Source {
        &self.sources[0]
    }

    pub fn slots_per_loop(&self, hardware: &HardwareProperties) -> usize {
        tuning::slots_per_loop(hardware, self.slots)
    }

    /// How the gradients are moved.
    pub fn storage(&self, device: &DeviceProperties) -> (ElemType, usize) {
        let (first, dtype) = (self.first(), self.first().dtype);
        match first.access {
            Access::Packed => tuning::storage(device, dtype, first.width),
            Access::Rows => (dtype_to_storage_type(dtype), first.width),
            Access::Scalars => (dtype_to_storage_type(dtype), 1),
        }
    }

    pub fn cubes(&self, chunk: usize) -> usize {
        self.sources.iter().map(|source| source.cubes(chunk)).sum()
    }

    /// May have a few cubes too many. Their chunks lie past the end of the last tensor.
    pub fn grid(&self, chunk: usize) -> CubeCount {
        let cubes = self.cubes(chunk) as u32;
        let rows = cubes.div_ceil(GRID_COLUMNS);
        CubeCount::Static(cubes.div_ceil(rows), rows, 1)
    }

    /// One entry per slot. Spare slots repeat the first tensor, and no cube reaches them.
    pub fn padded(&self) -> impl Iterator<Item = &Source> {
        let spare = std::iter::repeat(self.first());
        self.sources.iter().chain(spare).take(self.slots)
    }

    pub fn bind<C: CubePrimitive>(&self, tensors: &[CubeTensor]) -> SequenceArg<Box<[C]>> {
        self.padded().map(|it| bind(&tensors[it.index])).collect()
    }

    /// `stored` gives a tensor's offset in the f32 output, unless that is a buffer of this launch's own, and in
    /// the moments.
    pub fn slots(
        &self,
        chunk: usize,
        stored: impl Fn(usize) -> (Option<usize>, usize),
    ) -> SequenceArg<Slot> {
        let mut next_cube = 0;
        let placed = self.sources.iter().zip(&self.offsets);
        let used = placed.map(|(source, &own)| {
            let (first_cube, (output, moments)) = (next_cube, stored(source.index));
            next_cube += source.cubes(chunk) as u32;
            let elements = [source.len, output.unwrap_or(own), own, moments];
            let [len, output, half, moments] = elements.map(|it| (it / source.width) as u32);
            SlotLaunch::new(first_cube, len, source.index as u32, output, half, moments)
        });
        let spare = std::iter::repeat_with(|| SlotLaunch::new(u32::MAX, 0, 0, 0, 0, 0));
        used.chain(spare).take(self.slots).collect()
    }

    pub fn layouts(&self) -> SequenceArg<Strides> {
        let strided = self.padded().filter(|it| it.access != Access::Packed);
        strided.map(Source::strides).collect()
    }

    /// One buffer for this launch's outputs. One binding and one allocation then serve them all.
    pub fn allocate(&self, client: &Client, dtype: DType) -> Handle {
        client.empty(self.len() * dtype.size())
    }

    /// The same, unless there are weights that are `overwritten`.
    pub fn output(&self, client: &Client, dtype: DType, overwritten: &[CubeTensor]) -> Handle {
        let home = overwritten.get(self.first().index);
        home.map_or_else(|| self.allocate(client, dtype), |it| whole(it).0)
    }

    /// Puts each tensor's view of that `buffer` at its index in `views`. It is shaped like its gradient.
    pub fn share(
        &self,
        buffer: &Handle,
        dtype: DType,
        grads: &[CubeTensor],
        views: &mut [Option<CubeTensor>],
    ) {
        for (source, at) in self.sources.iter().zip(&self.offsets) {
            let like = &grads[source.index];
            views[source.index] = Some(view(like, buffer, *at, like.meta.shape().clone(), dtype));
        }
    }
}
