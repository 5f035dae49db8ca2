//! The values of many parameters in a few flat buffers, so that a launch binds them once and updates
//! them in place. The masters are one such store, and an optimizer's moments another.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::backend::{DispatchTensor, StreamId, TensorMetadata};
use burn::module::ParamId;
use burn::tensor::{DType, Device, Int, Tensor};
use serde::{Deserialize, Serialize};

use super::plane::Plane;
use super::{Parameter, Values};
use crate::device::queue::verify;
use crate::device::tensor::{
    bytes_of, cast, device_of, flatten, read_floats, read_words, unflatten, unshared,
};
use crate::device::{is_cpu, ordered};
use burn_amp_core::extension::{Fallible, Tensors};

/// A bank of this size is 64 MiB, which every device can bind. A larger parameter has its own.
const BANK_ELEMENTS: usize = 1 << 24;

/// Where a parameter's values are.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Place {
    /// Parameters are numbered in the order in which they came.
    pub index: usize,
    pub bank: usize,
    /// Its first element in the bank: a multiple of [`Place::ALIGN`].
    pub offset: usize,
}

impl Place {
    /// At such a border, every device can make a slice without a copy.
    pub const ALIGN: usize = 128;
}

/// A stretch of parameters. Clones of a store share it until one of them steps.
#[derive(Clone, Debug, Default)]
struct Bank {
    /// A buffer for each value that a weight has here, such as Adam's two moments.
    planes: Tensors,
    len: usize,
    /// Somebody may hold a view of it, or have a copy of it still in another stream's queue.
    lent: bool,
    /// A step has written it since it was allocated. Another stream waits only for the allocation.
    overwritten: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Flat {
    places: Arc<HashMap<ParamId, (Place, Arc<Parameter>)>>,
    banks: Vec<Arc<Mutex<Bank>>>,
    planes: Vec<Plane>,
    /// Changes whenever the places do, to a number that no other store has had.
    revision: u64,
    /// Of the latest step.
    stream: Option<StreamId>,
}

fn lock(bank: &Mutex<Bank>) -> MutexGuard<'_, Bank> {
    bank.lock().unwrap_or_else(PoisonError::into_inner)
}

fn shared(bank: Bank) -> Arc<Mutex<Bank>> {
    Arc::new(Mutex::new(bank))
}

impl Bank {
    fn lend(&mut self) -> Tensors {
        self.lent = true;
        self.planes.clone()
    }
}

fn room(param: &Parameter) -> usize {
    param.elements().next_multiple_of(Place::ALIGN)
}

/// It shares the bank's memory, unless its end is not aligned. Words come as a vector.
fn part(bank: DispatchTensor, plane: Plane, place: &Place, param: &Parameter) -> DispatchTensor {
    if plane != Plane::FLOATS {
        let words = plane.len(place.offset)..plane.len(place.offset + room(param));
        return Tensor::<1, Int>::from_dispatch(bank)
            .slice(words)
            .into_dispatch();
    }
    let mut view = Tensor::<1>::from_dispatch(bank).slice(place.offset..place.offset + room(param));
    if param.elements() < room(param) {
        view = view.slice(..param.elements());
    }
    unflatten(view, param.shape.clone())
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

    pub fn banks(&self) -> usize {
        self.banks.len()
    }

    pub fn planes(&self) -> &[Plane] {
        &self.planes
    }

    pub fn bytes(&self) -> usize {
        self.banks
            .iter()
            .map(|it| lock(it).planes.iter().map(bytes_of).sum::<usize>())
            .sum()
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

    /// Gives each parameter a place if it has none, and these values: one for each of the `planes`, or none for
    /// zeros. Newcomers join the last bank while that has room. After an error the store is as it was.
    pub fn fill(
        &mut self,
        params: Vec<(Arc<Parameter>, Tensors)>,
        planes: &[Plane],
        device: &Device,
    ) -> Fallible<()> {
        let mut next = Self {
            planes: planes.to_vec(),
            ..self.clone()
        };
        let mut lens: Vec<_> = self.banks.iter().map(|bank| lock(bank).len).collect();
        let mut writes: HashMap<usize, Vec<_>> = HashMap::new();
        for (param, values) in params {
            let (places, room) = (Arc::make_mut(&mut next.places), room(&param));
            let index = places.len();
            let (place, _) = places.entry(param.id).or_insert_with(|| {
                if lens.last().is_none_or(|len| len + room > BANK_ELEMENTS) {
                    lens.push(0);
                }
                let (bank, offset) = (lens.len() - 1, lens[lens.len() - 1]);
                lens[bank] += room;
                (
                    Place {
                        index,
                        bank,
                        offset,
                    },
                    param,
                )
            });
            writes
                .entry(place.bank)
                .or_default()
                .push((place.offset, values));
        }

        next.banks.resize_with(lens.len(), Arc::default);
        let mut written = Vec::new();
        for (at, (bank, len)) in next.banks.iter_mut().zip(lens).enumerate() {
            let Some(writes) = writes.remove(&at) else {
                continue;
            };
            let earlier = (0, lock(bank).lend());
            let plane = |(at, plane): (usize, &Plane)| {
                let all = std::iter::once(&earlier).chain(&writes);
                let parts =
                    all.filter_map(|(offset, values)| Some((*offset, values.get(at)?.clone())));
                plane.filled(len, parts, device)
            };
            let planes: Tensors = planes.iter().enumerate().map(plane).collect();
            written.extend(planes.iter().cloned());
            *bank = shared(Bank {
                planes,
                len,
                ..Bank::default()
            });
        }
        verify(written, device)?;
        *self = next;
        self.revise();
        Ok(())
    }

    /// Buffers that an update may overwrite, bank after bank. They are copies where a clone or a view could
    /// see the change. Until [`commit`](Self::commit) the store keeps its own, except on the CPU, where an
    /// update cannot fail.
    pub fn check_out(&mut self, device: &Device) -> Tensors {
        let mut buffers = Vec::new();
        for bank in &self.banks {
            let (is_sole, mut bank) = (Arc::strong_count(bank) == 1, lock(bank));
            match is_sole && !bank.lent {
                true if is_cpu(device) => buffers.append(&mut bank.planes),
                true => buffers.extend(bank.planes.iter().cloned()),
                false => {
                    self.on_its_stream(|| buffers.extend(bank.lend().into_iter().map(unshared)))
                }
            }
        }
        buffers
    }

    /// Takes the buffers of each bank back from an update.
    pub fn commit(&mut self, buffers: &mut impl Iterator<Item = DispatchTensor>) {
        for bank in &mut self.banks {
            let len = lock(bank).len;
            *bank = shared(Bank {
                planes: buffers.take(self.planes.len()).collect(),
                len,
                lent: false,
                overwritten: true,
            });
        }
        self.stream = Some(StreamId::current());
    }

    /// Each `wanted` parameter's part of the first plane, which no later step changes.
    pub fn views(&self, wanted: impl Fn(ParamId) -> bool) -> Values {
        let lend = |bank: &Arc<Mutex<Bank>>| {
            let mut bank = lock(bank);
            let device = device_of(&bank.planes[0]);
            if std::mem::take(&mut bank.overwritten) && !is_cpu(&device) {
                // Any stream waits for a fresh copy. Without the memory for one, the host waits.
                self.on_its_stream(|| {
                    let copy = unshared(bank.planes[0].clone());
                    match verify(vec![copy.clone()], &device) {
                        Ok(()) => bank.planes[0] = copy,
                        Err(_) => _ = device.sync(),
                    }
                });
            }
            bank.lend().remove(0)
        };
        let mut banks = vec![None; self.banks.len()];
        let mut places: Vec<_> = self
            .places
            .values()
            .filter(|(_, it)| wanted(it.id))
            .collect();
        places.sort_unstable_by_key(|(place, _)| place.index);
        let view = |(place, param): &(Place, Arc<Parameter>)| {
            let bank = banks[place.bank].get_or_insert_with(|| lend(&self.banks[place.bank]));
            (param.id, part(bank.clone(), self.planes[0], place, param))
        };
        places.into_iter().map(view).collect()
    }

    /// A parameter's part of the first plane as it is now, in a `half` type.
    pub fn narrowed(&self, id: ParamId, half: DType) -> Option<DispatchTensor> {
        let (place, param) = self.get(id)?;
        let bank = lock(&self.banks[place.bank]).planes[0].clone();
        Some(cast(part(bank, Plane::FLOATS, place, param), half))
    }

    /// The bits of each parameter's part of every plane. Waits for the device.
    pub fn download(&self) -> Fallible<impl Iterator<Item = (Place, &Parameter, Vec<Vec<u32>>)>> {
        let bits = |plane: DispatchTensor| match plane.dtype().is_float() {
            true => read_floats(flatten(plane)).map(bytemuck::cast_vec),
            false => read_words(plane),
        };
        let read = |bank: &Arc<Mutex<Bank>>| {
            let planes = lock(bank).planes.clone();
            planes.into_iter().map(bits).collect()
        };
        let banks: Vec<Vec<_>> =
            self.on_its_stream(|| self.banks.iter().map(read).collect::<Fallible<_>>())?;
        Ok(self.places.values().map(move |(place, param)| {
            let part = |(bits, plane): (&Vec<u32>, &Plane)| {
                bits[plane.len(place.offset)..][..plane.len(param.elements())].to_vec()
            };
            (
                *place,
                &**param,
                banks[place.bank]
                    .iter()
                    .zip(&self.planes)
                    .map(part)
                    .collect(),
            )
        }))
    }

    /// After an error the store is where it was.
    pub fn move_to(&mut self, device: &Device) -> Fallible<()> {
        let moved = |plane| ordered::vector_to(plane, device);
        let moved = |bank: &Arc<Mutex<Bank>>| {
            let mut bank = lock(bank);
            let planes: Tensors = bank.lend().into_iter().map(moved).collect();
            verify(planes.clone(), device)?;
            // It counts as lent too, since a move between logical devices may keep the memory.
            Ok(shared(Bank { planes, ..*bank }))
        };
        self.banks =
            self.on_its_stream(|| self.banks.iter().map(moved).collect::<Fallible<_>>())?;
        self.revise();
        Ok(())
    }
}
