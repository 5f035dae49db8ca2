//! The launches of the update on [compact](crate::params::compact) state, and the memory that they take.

mod kernel;

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::HardwareProperties;
use cubecl::prelude::*;
use cubecl::server::Handle;

pub use kernel::{Form, update_compact};

use super::batch::{self, Batch, Source, bind, bind_handle};
use super::table::Table;
use super::{buckets, tuning};
use crate::device::queue;
use crate::ops::types::Pack;
use crate::ops::types::{Update, largest_weight};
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
    let mut weight = batch::packed(weight);
    let len = weight.meta.num_elements().next_multiple_of(GROUP);
    let lacking = ((len * weight.dtype.size()) as u64).saturating_sub(weight.handle.size_in_used());
    match weight.handle.offset_end.unwrap_or(0).checked_sub(lacking) {
        Some(after) => {
            weight.handle.offset_end = Some(after);
            weight
        }
        None => CubeTensor {
            handle: buckets::packed(
                &Pack {
                    len,
                    dtype: weight.dtype,
                    offsets: vec![0],
                },
                vec![weight.clone()],
            )
            .handle,
            ..weight
        },
    }
}

/// The launches of an update, from the largest down. Each then fits in the memory that the one before has freed.
pub struct Plan(Vec<Batch>);

fn stored(op: &Update, batch: &Batch) -> DType {
    op.targets[batch.first().index].half().unwrap_or(DType::F32)
}

impl Plan {
    pub fn new(op: &Update, grads: &[CubeTensor]) -> Self {
        let (device, grads) = (grads[0].client.properties(), &grads[..op.targets.len()]);
        let source = |(index, grad): (usize, &CubeTensor)| {
            Source::new(
                index,
                grad,
                tuning::width(&device.hardware, grad.dtype),
                false,
            )
        };
        let buffers = |source: &Source| {
            let target = op.targets[source.index];
            (
                target.master.map(|(place, half)| (place.bank, half)),
                target.moments.bank,
            )
        };
        let room = |source: &Source| {
            slots(
                &device.hardware,
                op.planes().len(),
                op.targets[source.index].master.is_some(),
            )
        };
        let elements: usize = grads.iter().map(|it| it.meta.num_elements()).sum();
        let most = (elements / SHARES).clamp(LEAST_ELEMENTS, batch::MAX_SHARED_ELEMENTS);
        let mut batches = batch::batches(
            device,
            grads.iter().enumerate().map(source),
            buffers,
            room,
            most,
        );
        batches.sort_by_key(|it| std::cmp::Reverse(it.len() * stored(op, it).size()));
        Self(batches)
    }

    /// Room for the new weights: those of the first launch if the update is [frugal](Update::frugal), and else of all.
    pub fn allocate(&self, op: &Update, client: &Client) -> Vec<Handle> {
        let batches = self.0.iter().take(if op.frugal { 1 } else { usize::MAX });
        batches
            .map(|it| it.allocate(client, stored(op, it)))
            .collect()
    }
}

pub struct Launch<'a> {
    pub op: &'a Update,
    pub plan: &'a Plan,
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
        let Self {
            op, grads, weights, ..
        } = self;
        let (client, planes, mut fresh) =
            (&grads[0].client, op.planes().len(), self.fresh.into_iter());
        let device = client.properties();
        let (word, count) = tuning::words(device);
        let words = |it: &CubeTensor| bind_handle(&it.handle, word.size());
        for batch in &self.plan.0 {
            let (target, dtype) = (op.targets[batch.first().index], stored(op, batch));
            let output = match fresh.next() {
                Some(output) => output,
                None => after_freeing(client, || batch.allocate(client, dtype))?,
            };
            let planes = &self.moments[target.moments.bank * planes..][..planes];
            let (moments, averages) =
                planes.split_at(planes.len() - usize::from(op.averaging.is_some()));
            let corrections = target
                .master
                .map(|(place, _)| &self.corrections[place.bank]);
            let (grad, grad_count) = batch.storage(device);

            // SAFETY: a thread stays below its slot's length, rounded up to a whole group. The weight is padded to that, and
            // so are its parts of the output and of the banks. `gradients` stays within the gradient. The table has flags and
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
                    batch
                        .padded()
                        .filter_map(|it| weights[it.index].as_ref())
                        .map(words)
                        .collect(),
                    [bind_handle(&output, word.size())].into_iter().collect(),
                    corrections.into_iter().map(words).collect(),
                    moments.first().into_iter().map(words).collect(),
                    moments.get(1).into_iter().map(bind).collect(),
                    averages.iter().map(words).collect(),
                    batch.slots(CHUNK, |at| {
                        (
                            op.targets[at].master.map(|it| it.0.offset),
                            op.targets[at].moments.offset,
                        )
                    }),
                    batch.layouts(),
                    self.table.bind(),
                    formula.argument(),
                    op.clipping.value,
                    op.averaging.unwrap_or_default(),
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
