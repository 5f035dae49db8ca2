//! The launches of the update on [compact](crate::params::compact) state, and the memory that they take.

mod kernel;

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::DType;
use burn_amp_core::extension::launch::{self, bind, bind_handle};
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::HardwareProperties;
use cubecl::prelude::*;
use cubecl::server::Handle;

pub use kernel::{Form, update_compact};

use super::batch::{self, Batch, Homes, Source};
use super::table::Table;
use super::{buckets, tuning};
use crate::device::queue;
use crate::ops::types::{Pack, Target, Update, largest_weight};
use crate::optim::WithFormula;
use crate::optim::formula::Formula;
use crate::params::compact::GROUP;
use kernel::CHUNK;

/// A launch holds its old weights and its new ones, so it takes at most this fraction of them all.
const SHARES: usize = 12;
/// Smaller launches would save too little to be worth their time.
const LEAST_ELEMENTS: usize = 1 << 19;

/// Each slot binds a gradient and a weight.
pub fn slots(hardware: &HardwareProperties, planes: usize, half: bool) -> usize {
    batch::slot_count(hardware, 2 + planes as u32 + u32::from(half), 2)
        .min(tuning::compact_slots(hardware))
}

/// The weight without gaps, in a buffer that reaches to the end of its last group.
pub fn padded(weight: CubeTensor) -> CubeTensor {
    let mut weight = launch::packed(weight);
    let len = weight.meta.num_elements().next_multiple_of(GROUP);
    let lacking = ((len * weight.dtype.size()) as u64).saturating_sub(weight.handle.size_in_used());
    let spare = weight.handle.offset_end.unwrap_or(0);
    if let Some(after) = spare.checked_sub(lacking) {
        weight.handle.offset_end = Some(after);
    } else {
        let (dtype, offsets) = (weight.dtype, vec![0]);
        let pack = Pack {
            len,
            dtype,
            offsets,
        };
        weight.handle = buckets::packed(&pack, vec![weight.clone()]).handle;
    }
    weight
}

/// The launches of an update, from the largest down. Each then fits in the memory that the one before has freed.
pub struct CompactLaunches(Vec<Batch>);

fn stored(op: &Update, batch: &Batch) -> DType {
    op.targets[batch.first().index].half().unwrap_or(DType::F32)
}

impl CompactLaunches {
    pub fn new(op: &Update, grads: &[CubeTensor], homes: Option<&Homes>) -> Self {
        let device = grads[0].client.properties();
        let sources = Source::all(grads, |at| grads[at].dtype, false);
        let buffers = |source: &Source| {
            let target = op.targets[source.index];
            let masters = target.master.map(|(place, half)| (place.arena, half));
            (masters, target.moments.arena, Homes::buffer(homes, source))
        };
        let room = |source: &Source| {
            let is_half = op.targets[source.index].master.is_some();
            slots(&device.hardware, op.planes().len(), is_half)
        };
        let elements: usize = grads.iter().map(|it| it.meta.num_elements()).sum();
        let most = (elements / SHARES).clamp(LEAST_ELEMENTS, batch::MAX_SHARED_ELEMENTS);
        let mut batches = batch::batches(device, sources, buffers, room, most);
        batches.sort_by_key(|it| std::cmp::Reverse(it.len() * stored(op, it).size()));
        homes.inspect(|it| it.direct(&mut batches));
        Self(batches)
    }

    /// Room for the new weights: those of the first launch if the update is [consuming](Update::consumes_weights), and else of all.
    pub fn allocate(
        &self,
        op: &Update,
        client: &Client,
        overwritten: &[CubeTensor],
    ) -> Vec<Handle> {
        let count = if op.consumes_weights { 1 } else { usize::MAX };
        let batches = self.0.iter().take(count);
        let allocate = |batch: &Batch| batch.output(client, stored(op, batch), overwritten);
        batches.map(allocate).collect()
    }
}

pub struct Launch<'a> {
    pub op: &'a Update,
    pub plan: &'a CompactLaunches,
    pub fresh: Vec<Handle>,
    pub grads: &'a [CubeTensor],
    /// [`padded`]. Each is replaced by its successor.
    pub weights: &'a mut [Option<CubeTensor>],
    pub corrections: &'a [CubeTensor],
    pub moments: &'a [CubeTensor],
    pub table: &'a Table,
}

impl WithFormula for Launch<'_> {
    /// A buffer that could not be had. The weights of its launch and of later ones are as they were.
    type Output = Result<(), Handle>;

    fn with<F: Formula>(self, formula: F) -> Self::Output {
        let (op, grads, weights) = (self.op, self.grads, self.weights);
        let (client, planes) = (&grads[0].client, op.planes().len());
        let mut fresh = self.fresh.into_iter();
        let stored_at =
            |target: Target| (target.master.map(|it| it.0.offset), target.moments.offset);
        let device = client.properties();
        let (word, count) = tuning::words(device);
        let words = |it: &CubeTensor| bind_handle(&it.handle, word);
        for batch in &self.plan.0 {
            let (target, dtype) = (op.targets[batch.first().index], stored(op, batch));
            let output = match fresh.next() {
                Some(output) => output,
                None => after_freeing(client, || batch.allocate(client, dtype))?,
            };
            let planes = &self.moments[target.moments.arena * planes..][..planes];
            let (moments, averages) =
                planes.split_at(planes.len() - usize::from(op.averaging.is_some()));
            let corrections = target.master.map(|it| &self.corrections[it.0.arena]);
            let old = batch.padded().flat_map(|source| &weights[source.index]);
            let (grad, grad_count) = batch.storage(device);

            // SAFETY: a thread stays below its slot's length, rounded up to a whole group. The weight is padded to that, and
            // so are its parts of the output and of the arenas. `gradients` stays within the gradient. The table has flags and
            // a row per weight.
            unsafe {
                update_compact::launch_unchecked::<F>(
                    client,
                    batch.grid(CHUNK),
                    CubeDim::new_1d(tuning::units(&device.hardware)),
                    batch.first().width,
                    grad_count,
                    count,
                    batch.bind(grads),
                    old.map(words).collect(),
                    [bind_handle(&output, word)].into_iter().collect(),
                    corrections.into_iter().map(words).collect(),
                    moments.first().into_iter().map(words).collect(),
                    moments.get(1).into_iter().map(bind).collect(),
                    averages.iter().map(words).collect(),
                    batch.slots(CHUNK, |at| stored_at(op.targets[at])),
                    batch.layouts(),
                    self.table.bind(),
                    formula.argument(),
                    op.clipping.value,
                    self.table.first_row,
                    largest_weight(target.half()),
                    Form {
                        moments: op.moments,
                        is_half: dtype != DType::F32,
                        is_f16: dtype == DType::F16,
                        per_loop: batch.slots_per_loop(&device.hardware),
                    },
                    [grad, dtype_to_storage_type(word)],
                );
            }
            batch.share(&output, dtype, grads, weights);
        }
        Ok(())
    }
}

/// wgpu keeps a launch's buffers until it is submitted. Neither call waits for the GPU.
fn after_freeing(client: &Client, allocate: impl FnOnce() -> Handle) -> Result<Handle, Handle> {
    _ = client.flush();
    let buffer = allocate();
    match queue::check(client, [&buffer]) {
        Ok(()) => Ok(buffer),
        Err(_) => Err(buffer),
    }
}
