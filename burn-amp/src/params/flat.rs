//! The values of many parameters in a few flat buffers, so that a launch binds them once and updates
//! them in place. The masters are one such store, and an optimizer's moments another.

use burn_amp_core::extension::{Fallible, Tensors};
use burn_amp_core::lock;
use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use burn::backend::{DispatchTensor, StreamId};
use burn::module::ParamId;
use burn::tensor::Device;
use serde::{Deserialize, Serialize};

use super::filling::{Filling, Run};
use super::plane::Plane;
use super::{Parameter, Params, Values};
use crate::device::queue::verify;
use crate::device::tensor::{
    bytes_of, device_of, flatten, parts_of, read_floats, read_words, unshared,
};
use crate::device::{is_cpu, ordered};
use crate::error::Result;

/// An arena of this size is 64 MiB, which every device can bind. A larger parameter has its own.
const ARENA_ELEMENTS: usize = 1 << 24;

/// Where a parameter's values are.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Place {
    /// Parameters are numbered in the order in which they came.
    pub index: usize,
    pub arena: usize,
    /// Its first element in the arena: a multiple of [`Place::ALIGN`].
    pub offset: usize,
}

impl Place {
    /// At such a border, every device can make a slice without a copy.
    pub const ALIGN: usize = 128;
}

/// A stretch of parameters. Clones of a store share it until one of them steps.
#[derive(Clone, Debug, Default)]
struct Arena {
    /// A buffer for each value that a weight has here, such as Adam's two moments.
    planes: Tensors,
    len: usize,
    /// Somebody may hold a view of it, or have a copy of it still in another stream's queue.
    lent: bool,
    /// A step has written it since it was allocated. Another stream waits only for the allocation.
    overwritten: bool,
    /// A graph writes it where it is, so it lends only copies.
    is_pinned: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Flat {
    places: Arc<HashMap<ParamId, (Place, Arc<Parameter>)>>,
    arenas: Vec<Arc<Mutex<Arena>>>,
    pub planes: Vec<Plane>,
    /// Changes whenever the places do, to a number that no other store has had.
    revision: u64,
    /// Of the latest step.
    stream: Option<StreamId>,
}

fn shared(arena: Arena) -> Arc<Mutex<Arena>> {
    Arc::new(Mutex::new(arena))
}

impl Arena {
    fn lend(&mut self) -> Tensors {
        if self.is_pinned {
            return self.planes.iter().cloned().map(unshared).collect();
        }
        self.lent = true;
        self.planes.clone()
    }
}

fn room(param: &Parameter) -> usize {
    param.elements().next_multiple_of(Place::ALIGN)
}

/// They share the arena's memory. Words come as vectors.
fn parts<'a>(
    arena: DispatchTensor,
    plane: Plane,
    of: impl Iterator<Item = &'a (Place, Arc<Parameter>)>,
) -> Tensors {
    let span = |(place, param): &(Place, Arc<Parameter>)| match plane == Plane::FLOATS {
        true => (place.offset, param.shape.clone()),
        false => (
            plane.len(place.offset),
            [plane.len(place.offset + room(param)) - plane.len(place.offset)].into(),
        ),
    };
    parts_of(arena, of.map(span).collect())
}

impl Flat {
    pub fn get(&self, id: ParamId) -> Option<&(Place, Arc<Parameter>)> {
        self.places.get(&id)
    }

    pub fn place_of(&self, id: ParamId) -> Option<Place> {
        self.get(id).map(|(place, _)| *place)
    }

    /// In the order in which they came. Another store that gets them in this order gives them the same places.
    pub fn params(&self) -> Vec<Arc<Parameter>> {
        let mut places: Vec<_> = self.places.values().collect();
        places.sort_unstable_by_key(|(place, _)| place.index);
        places.into_iter().map(|(_, param)| param.clone()).collect()
    }

    pub fn arenas(&self) -> usize {
        self.arenas.len()
    }

    pub fn bytes(&self) -> usize {
        let bytes =
            |arena: &Arc<Mutex<Arena>>| -> usize { lock(arena).planes.iter().map(bytes_of).sum() };
        self.arenas.iter().map(bytes).sum()
    }

    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// Makes every plan that was drawn up for this store out of date.
    pub fn revise(&mut self) {
        static REVISIONS: AtomicU64 = AtomicU64::new(1);
        self.revision = REVISIONS.fetch_add(1, Ordering::Relaxed);
    }

    fn on_its_stream<T>(&self, work: impl FnOnce() -> T) -> T {
        self.stream.unwrap_or_else(StreamId::current).executes(work)
    }

    /// Gives each parameter a place if it has none, and its `values` for the `planes`. They are
    /// asked for in turn. Newcomers join the last arena while that has room. After an error the store is as it was.
    pub fn fill(
        &mut self,
        params: &Params,
        planes: &[Plane],
        device: &Device,
        mut values: impl FnMut(&Parameter) -> Result<Filling>,
    ) -> Result<()> {
        let mut next = self.clone();
        next.planes = planes.to_vec();
        let mut lens: Vec<_> = self.arenas.iter().map(|arena| lock(arena).len).collect();
        let mut writes: HashMap<usize, Vec<_>> = HashMap::new();
        for param in params {
            let (places, room) = (Arc::make_mut(&mut next.places), room(param));
            let index = places.len();
            let (place, _) = places.entry(param.id).or_insert_with(|| {
                if lens.last().is_none_or(|len| len + room > ARENA_ELEMENTS) {
                    lens.push(0);
                }
                let (arena, offset) = (lens.len() - 1, lens[lens.len() - 1]);
                lens[arena] += room;
                let place = Place {
                    index,
                    arena,
                    offset,
                };
                (place, param.clone())
            });
            let in_arena = writes.entry(place.arena).or_default();
            in_arena.push((place.offset, param));
        }

        next.arenas.resize_with(lens.len(), Arc::default);
        let mut written = Vec::new();
        for (at, (arena, len)) in next.arenas.iter_mut().zip(lens).enumerate() {
            let Some(writes) = writes.remove(&at) else {
                continue;
            };
            let write = |buffers: Tensors, (first, parts): (usize, Tensors)| -> Tensors {
                let (mut parts, pairs) = (parts.into_iter(), buffers.into_iter().zip(planes));
                let written = pairs.map(|(buffer, plane)| match parts.next() {
                    Some(part) => plane.write(buffer, first, part),
                    None => buffer,
                });
                written.collect()
            };
            let zeros = planes.iter().map(|plane| plane.zeros(len, device));
            let mut planes = write(zeros.collect(), (0, lock(arena).lend()));
            let mut run = Run::default();
            for (offset, param) in writes {
                if !run.reaches(offset) {
                    planes = write(planes, run.upload(device));
                }
                match values(param)? {
                    Filling::Tensors(parts) => planes = write(planes, (offset, parts)),
                    Filling::Floats(parts) => run.push(offset, room(param), parts),
                }
            }
            planes = write(planes, run.upload(device));
            written.extend(planes.iter().cloned());
            *arena = shared(Arena {
                planes,
                len,
                ..Arena::default()
            });
        }
        verify(written, device)?;
        *self = next;
        self.revise();
        Ok(())
    }

    /// Buffers that an update may overwrite, arena after arena. They are copies where a clone or a view could
    /// see the change. Until [`commit`](Self::commit) the store keeps its own, except on the CPU, where an
    /// update cannot fail.
    pub fn check_out(&mut self, device: &Device) -> Tensors {
        let mut buffers = Vec::new();
        for arena in &self.arenas {
            let (is_sole, mut arena) = (Arc::strong_count(arena) == 1, lock(arena));
            match is_sole && !arena.lent {
                true if is_cpu(device) => buffers.append(&mut arena.planes),
                true => buffers.extend(arena.planes.iter().cloned()),
                false => {
                    self.on_its_stream(|| buffers.extend(arena.lend().into_iter().map(unshared)))
                }
            }
        }
        buffers
    }

    /// Takes the buffers of each arena back from an update.
    pub fn commit(&mut self, buffers: &mut impl Iterator<Item = DispatchTensor>) {
        for arena in &mut self.arenas {
            let Arena { len, is_pinned, .. } = *lock(arena);
            *arena = shared(Arena {
                planes: buffers.take(self.planes.len()).collect(),
                len,
                lent: false,
                overwritten: true,
                is_pinned,
            });
        }
        self.stream = Some(StreamId::current());
    }

    /// Gives it buffers that nobody else can see, and that stay its own while it is read. Returns them, for a graph to overwrite.
    #[cfg(feature = "kernels")]
    pub fn pin(&mut self, device: &Device) -> Fallible<Tensors> {
        let buffers = self.check_out(device);
        verify(buffers.clone(), device)?;
        self.commit(&mut buffers.iter().cloned());
        self.arenas.iter().for_each(|it| lock(it).is_pinned = true);
        Ok(buffers)
    }

    pub fn is_pinned(&self) -> bool {
        self.arenas.first().is_some_and(|it| lock(it).is_pinned)
    }

    /// Once no graph is left.
    #[cfg(feature = "kernels")]
    pub fn unpin(&mut self) {
        self.arenas.iter().for_each(|it| lock(it).is_pinned = false);
    }

    /// Each `wanted` parameter's part of the first plane, which no later step changes.
    pub fn views(&self, wanted: impl Fn(ParamId) -> bool) -> Values {
        let lend = |arena: &Arc<Mutex<Arena>>| {
            let mut arena = lock(arena);
            if arena.is_pinned {
                return self.on_its_stream(|| arena.lend().remove(0));
            }
            let device = device_of(&arena.planes[0]);
            if std::mem::take(&mut arena.overwritten) && !is_cpu(&device) {
                // Any stream waits for a fresh copy. Without the memory for one, the host waits.
                self.on_its_stream(|| {
                    let copy = unshared(arena.planes[0].clone());
                    match verify(vec![copy.clone()], &device) {
                        Ok(()) => arena.planes[0] = copy,
                        Err(_) => _ = device.sync(),
                    }
                });
            }
            arena.lend().remove(0)
        };
        let mut places: Vec<_> = self.places.values().filter(|it| wanted(it.1.id)).collect();
        places.sort_unstable_by_key(|(place, _)| place.index);
        let mut views = Values::new();
        for places in places.chunk_by(|first, second| first.0.arena == second.0.arena) {
            let parts = parts(
                lend(&self.arenas[places[0].0.arena]),
                self.planes[0],
                places.iter().copied(),
            );
            views.extend(places.iter().map(|it| it.1.id).zip(parts));
        }
        views
    }

    /// Lets `read` see a parameter's part of a plane as it is now. The next step overwrites that, so `read` must not keep it.
    pub fn peek<T>(&self, id: ParamId, plane: usize, read: impl FnOnce(DispatchTensor) -> T) -> T {
        let placed = &self.places[&id];
        self.on_its_stream(|| {
            let arena = lock(&self.arenas[placed.0.arena]).planes[plane].clone();
            read(parts(arena, self.planes[plane], std::iter::once(placed)).remove(0))
        })
    }

    /// At most `len` floats of an arena's plane, from `start` on. Waits for the device.
    pub(super) fn floats(
        &self,
        (arena, plane): (usize, usize),
        start: usize,
        len: usize,
    ) -> Result<Vec<f32>> {
        self.on_its_stream(|| {
            let (whole, rest) = {
                let arena = lock(&self.arenas[arena]);
                (arena.planes[plane].clone(), arena.len - start)
            };
            let part = parts_of(whole, vec![(start, [len.min(rest)].into())]).remove(0);
            Ok(read_floats(flatten(part))?)
        })
    }

    /// A parameter's part of a plane of words. Waits for the device.
    pub fn words(&self, id: ParamId, plane: usize) -> Result<Vec<u32>> {
        let mut words = self.peek(id, plane, read_words)?;
        words.truncate(self.planes[plane].len(self.places[&id].1.elements()));
        Ok(words)
    }

    /// After an error the store is where it was.
    pub fn move_to(&mut self, device: &Device) -> Fallible<()> {
        let moved = |plane| ordered::vector_to(plane, device);
        let moved = |arena: &Arc<Mutex<Arena>>| {
            let mut arena = lock(arena);
            let planes: Tensors = arena.lend().into_iter().map(moved).collect();
            verify(planes.clone(), device)?;
            // It counts as lent too, since a move between logical devices may keep the memory.
            Ok(shared(Arena { planes, ..*arena }))
        };
        self.arenas =
            self.on_its_stream(|| self.arenas.iter().map(moved).collect::<Fallible<_>>())?;
        self.revise();
        Ok(())
    }
}
