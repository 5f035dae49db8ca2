//! The operations as CubeCL kernels, one source for CUDA and wgpu.
//!
//! A launch binds several tensors, one per *slot*. Each tensor is cut into chunks of equal size, and
//! each chunk is the work of one cube, so tensors of very different sizes share the GPU evenly.
//! Sizes and strides are run-time values and the number of slots is fixed per device, so no kernel
//! is compiled per shape. Nothing uses atomics: every sum has a fixed order.

#![allow(
    clippy::len_zero,
    reason = "inside a kernel, a `Sequence` has no `is_empty`"
)]

mod batch;
#[cfg(test)]
mod cuda_source;
mod decide;
mod prepare;
mod reduce;
mod scan;
mod slots;
mod table;
mod tuning;
mod update;
mod words;

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use burn::tensor::{DType, Shape};
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::HardwareProperties;
use cubecl::zspace::metadata::Metadata;

use super::ops::{Assign, Check, Checked, Target, Unscale, Update, Updated, next};
use crate::device::extension::Fallible;
use crate::device::extension::cube::Buffers;
use crate::device::queue;
use crate::optim::Method;
use batch::{addressable, packed};
use scan::Output;
use table::Table;
#[cfg(test)]
use tuning::UNITS;
use update::Destination;

/// Whether a device's limits leave room for an operation's kernels.
pub trait Fits {
    fn fits(&self, hardware: &HardwareProperties) -> bool;
}

impl Fits for Unscale {
    fn fits(&self, hardware: &HardwareProperties) -> bool {
        scan::slots(hardware, Output::Sum) > 0
    }
}

impl Fits for Check {
    fn fits(&self, hardware: &HardwareProperties) -> bool {
        scan::slots(hardware, Output::Unscaled) > 0 && hardware.max_bindings >= decide::BINDINGS
    }
}

impl Fits for Update {
    fn fits(&self, hardware: &HardwareProperties) -> bool {
        Fits::fits(&self.check, hardware)
            && hardware.max_bindings >= prepare::BINDINGS
            && update::slots(hardware, self.planes(), true, true) > 0
    }
}

impl Fits for Assign {
    fn fits(&self, hardware: &HardwareProperties) -> bool {
        update::slots(hardware, 0, false, true) > 0
    }
}

pub fn unscale(op: &Unscale, inputs: Buffers) -> Fallible<Buffers> {
    let mut inputs = inputs.into_iter();
    let [scale] = next(&mut inputs);
    let grads: Buffers = inputs.by_ref().take(op.grads).map(addressable).collect();
    let sums: Buffers = inputs.map(packed).collect();
    let scan = scan::Plan::new(
        &grads,
        if sums.is_empty() {
            Output::Unscaled
        } else {
            Output::Sum
        },
    );
    Ok(scan.launch([&grads, &sums], &scale, &scan.allocate(&scale.client)))
}

impl Checked<CubeTensor> {
    fn laid_out(self) -> Self {
        let [scale, losses, shared, own] =
            [self.scale, self.losses, self.shared, self.own].map(packed);
        Self {
            scale,
            losses,
            shared,
            own,
            grads: self.grads.into_iter().map(addressable).collect(),
        }
    }

    fn all(&self) -> impl Iterator<Item = &CubeTensor> {
        [&self.scale, &self.losses, &self.shared, &self.own]
            .into_iter()
            .chain(&self.grads)
    }

    /// Room for the record with `rows` after it, and for the next scale.
    fn allocate(&self, op: &Check, rows: usize) -> (Table, [CubeTensor; 2]) {
        let table = Table::empty(&self.scale.client, op.words(), rows);
        let record = table.record(&self.scale);
        (table, [record, empty_like(&self.scale)])
    }
}

fn empty_like(vector: &CubeTensor) -> CubeTensor {
    let len = vector.meta.num_elements();
    batch::wrap(
        vector,
        vector.client.empty(len * vector.dtype.size()),
        Shape::new([len]),
        vector.dtype,
    )
}

pub fn check(op: &Check, inputs: Buffers) -> Fallible<Buffers> {
    let inputs = op.operands(&mut inputs.into_iter()).laid_out();
    let client = &inputs.scale.client;
    let scan = scan::Plan::new(&inputs.grads, Output::Unscaled);
    let (buffers, (_, decision)) = (scan.allocate(client), inputs.allocate(op, 0));
    // CubeCL would skip one launch for a lost buffer, and then take the next one's partials for the whole.
    queue::check(client, inputs.all().map(|it| &it.handle).chain(&buffers))?;

    let unscaled = scan.launch([&inputs.grads, &[]], &inputs.scale, &buffers);
    decide::launch(op, &inputs, (&buffers[0], scan.partials), &decision);
    Ok(decision.into_iter().chain(unscaled).collect())
}

pub fn update(op: &Update, inputs: Buffers) -> Fallible<Buffers> {
    let (
        inputs,
        Updated {
            weights,
            masters,
            moments,
            steps,
        },
    ) = op.operands(inputs);
    let (inputs, steps) = (inputs.laid_out(), packed(steps));
    let [masters, moments] =
        [masters, moments].map(|it| it.into_iter().map(packed).collect::<Buffers>());
    // The old half weights end here, so the new ones get their memory.
    let plain = |(weight, target): (_, &Target)| target.master.is_none().then(|| packed(weight));
    let weights: Vec<_> = weights.into_iter().zip(&*op.targets).map(plain).collect();

    // A launch with a lost buffer would take the masters with it. So every allocation comes first.
    let (client, launches) = (&inputs.scale.client, op.launches.get(op, &inputs.grads));
    let Launches { scan, update, .. } = &*launches;
    let (fresh, (table, decision)) = (
        update.allocate(client),
        inputs.allocate(&op.check, op.targets.len()),
    );
    let (partials, requests) = (
        scan.allocate(client).remove(0),
        prepare::requests(op, scan, &steps),
    );
    let new_steps = empty_like(&steps);
    let tensors = inputs
        .all()
        .chain(weights.iter().flatten())
        .chain(&masters)
        .chain(&moments);
    let tensors = tensors
        .chain(&decision)
        .chain([&steps, &new_steps])
        .map(|it| &it.handle);
    queue::check(
        client,
        tensors.chain(fresh.handles()).chain([&partials, &requests]),
    )?;

    scan.launch(
        [&inputs.grads, &[]],
        &inputs.scale,
        std::slice::from_ref(&partials),
    );
    decide::launch(&op.check, &inputs, (&partials, scan.partials), &decision);
    op.method.apply(prepare::Launch {
        requests: &requests,
        partials: &partials,
        scale: &inputs.scale,
        steps: [&steps, &new_steps],
        table: &table,
        op,
    });
    let [wide, narrow] = op.method.apply(update::Launch {
        plan: update,
        fresh,
        grads: &inputs.grads,
        weights: &weights,
        masters: &masters,
        moments: &moments,
        table: &table,
        limit: Some(op.clipping.value),
        averaging: op.averaging,
    });
    let weights = narrow
        .into_iter()
        .zip(wide)
        .filter_map(|(narrow, wide)| narrow.or(wide))
        .collect();
    Ok(Updated {
        weights,
        masters,
        moments,
        steps: new_steps,
    }
    .after(decision))
}

pub fn assign(op: &Assign, mut inputs: Buffers) -> Fallible<Buffers> {
    let weights: Vec<_> = inputs
        .split_off(op.halves.len())
        .into_iter()
        .map(|it| Some(packed(it)))
        .collect();
    let proposed: Buffers = inputs.into_iter().map(addressable).collect();
    let destinations = op.halves.iter().map(|&half| Destination {
        half,
        ..Default::default()
    });
    let (client, plan) = (
        &proposed[0].client,
        update::Plan::new(&proposed, destinations.collect(), 0),
    );
    let (fresh, table) = (
        plan.allocate(client),
        Table::applying(client, &op.words(), proposed.len()),
    );
    let tensors = proposed
        .iter()
        .chain(weights.iter().flatten())
        .map(|it| &it.handle);
    queue::check(
        client,
        tensors.chain(fresh.handles()).chain([&table.buffer]),
    )?;

    // The kernel needs some formula, and does not run it.
    let written = Method::Sgd(Default::default()).apply(update::Launch {
        plan: &plan,
        fresh,
        grads: &proposed,
        weights: &weights,
        masters: &[],
        moments: &[],
        table: &table,
        limit: None,
        averaging: None,
    });
    Ok(std::iter::once(table.record(&proposed[0]))
        .chain(written.into_iter().flatten().flatten())
        .collect())
}

/// The launches of an update with certain targets, for as long as its gradients keep their layouts.
#[derive(Clone, Default)]
pub struct Cache(Arc<Mutex<Option<Arc<Launches>>>>);

struct Launches {
    layouts: Vec<(Metadata, DType, bool)>,
    scan: scan::Plan,
    update: update::Plan,
}

impl Cache {
    fn get(&self, op: &Update, grads: &[CubeTensor]) -> Arc<Launches> {
        let layouts = || {
            grads
                .iter()
                .map(|it| (&*it.meta, it.dtype, batch::is_aligned(it)))
        };
        let holds = |known: &Arc<Launches>| {
            let mut pairs = known.layouts.iter().zip(layouts());
            known.layouts.len() == grads.len() && pairs.all(|((a, b, c), now)| (a, *b, *c) == now)
        };
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let launches = kept.take().filter(holds).unwrap_or_else(|| {
            let destination = |it: &Target| Destination {
                master: it.master.map(|(place, _)| place),
                half: it.half(),
                moments: it.moments,
            };
            Arc::new(Launches {
                layouts: layouts()
                    .map(|(meta, dtype, aligned)| (meta.clone(), dtype, aligned))
                    .collect(),
                scan: scan::Plan::new(grads, Output::None),
                update: update::Plan::new(
                    grads,
                    op.targets.iter().map(destination).collect(),
                    op.planes(),
                ),
            })
        });
        kept.insert(launches).clone()
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Cache")
    }
}
