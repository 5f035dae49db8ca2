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
mod buckets;
mod compact;
#[cfg(test)]
mod cuda_source;
mod decide;
mod fused;
mod prepare;
mod reduce;
mod scan;
pub mod shelf;
mod slots;
mod table;
mod tuning;
mod update;
mod uploads;
mod words;

use burn::tensor::DType;
use burn_amp_core::extension::launch::{self, blank, packed};
use burn_amp_core::extension::{Buffers, Fallible};
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::HardwareProperties;

pub use buckets::{mean, pack, unpack};
pub use fused::launch as update;
pub use uploads::Resident;

use super::types::*;
use crate::device::queue;
use crate::optim::Method;
use batch::addressable;
use scan::{Output, ScanLaunches};
use table::Table;
use update::{Destination, UpdateLaunches};

/// Whether a device's limits leave room for an operation's kernels.
pub trait Fits {
    /// Most need no more than a plain scan does.
    fn fits(&self, hardware: &HardwareProperties) -> bool {
        scan::slots(hardware, Output::None) > 0
    }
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
            && match self.compact {
                true => compact::slots(hardware, self.planes().len(), true) > 0,
                false => update::slots(hardware, self.planes().len(), true, true) > 0,
            }
    }
}

impl Fits for Summarize {}
impl Fits for Pack {}
impl Fits for Unpack {}
impl Fits for Mean {}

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
    let output = [Output::Sum, Output::Unscaled][usize::from(sums.is_empty())];
    let scan = ScanLaunches::new(&grads, output);
    Ok(scan.launch([&grads, &sums], &scale, &scan.allocate(&scale.client)))
}

impl Checked<CubeTensor> {
    fn laid_out(self) -> Self {
        Self {
            scale: packed(self.scale),
            losses: packed(self.losses),
            shared: packed(self.shared),
            own: packed(self.own),
            grads: self.grads.into_iter().map(addressable).collect(),
        }
    }

    fn all(&self) -> impl Iterator<Item = &CubeTensor> {
        let fixed = [&self.scale, &self.losses, &self.shared, &self.own];
        fixed.into_iter().chain(&self.grads)
    }

    /// Room for the record with `rows` after it, and for the next scale.
    fn allocate(&self, op: &Check, rows: usize) -> (Table, [CubeTensor; 2]) {
        self.around(Table::empty(&self.scale.client, op.words(), rows))
    }

    fn around(&self, table: Table) -> (Table, [CubeTensor; 2]) {
        let record = table.record(&self.scale);
        (table, [record, empty_like(&self.scale)])
    }
}

fn empty_like(vector: &CubeTensor) -> CubeTensor {
    blank(vector, [vector.meta.num_elements()], vector.dtype)
}

pub fn check(op: &Check, inputs: Buffers) -> Fallible<Buffers> {
    let inputs = op.operands(&mut inputs.into_iter()).laid_out();
    let client = &inputs.scale.client;
    let scan = ScanLaunches::new(&inputs.grads, Output::Unscaled);
    let (buffers, (_, decision)) = (scan.allocate(client), inputs.allocate(op, 0));
    // CubeCL would skip one launch for a lost buffer, and then take the next one's partials for the whole.
    queue::check(client, inputs.all().map(|it| &it.handle).chain(&buffers))?;

    let unscaled = scan.launch([&inputs.grads, &[]], &inputs.scale, &buffers);
    decide::launch(op, &inputs, (&buffers[0], scan.partials), &decision);
    Ok(decision.into_iter().chain(unscaled).collect())
}

pub fn summarize(_: &Summarize, inputs: Buffers) -> Fallible<Buffers> {
    let mut inputs = inputs.into_iter();
    let [scale] = next(&mut inputs);
    let tensors: Buffers = inputs.map(addressable).collect();
    let scan = ScanLaunches::new(&tensors, Output::None);
    let mut buffers = scan.allocate(&scale.client);
    let handles = tensors.iter().map(|tensor| &tensor.handle);
    queue::check(&scale.client, handles.chain(&buffers))?;
    scan.launch([&tensors, &[]], &scale, &buffers);
    let words = launch::wrap(&scale, buffers.remove(0), [4 * scan.partials], DType::I32);
    Ok(vec![words])
}

pub fn assign(op: &Assign, mut inputs: Buffers) -> Fallible<Buffers> {
    let weights = inputs.split_off(op.halves.len()).into_iter();
    let weights: Vec<_> = weights.map(|weight| Some(packed(weight))).collect();
    let proposed: Buffers = inputs.into_iter().map(addressable).collect();
    let destinations = op.halves.iter().map(|&half| Destination {
        half,
        ..Default::default()
    });
    let client = &proposed[0].client;
    let plan = UpdateLaunches::new(&proposed, destinations.collect(), 0, None);
    let fresh = plan.allocate(client, &[]);
    let words = Table::applying(&op.words(), proposed.len());
    let table = Table::over(uploads::upload(client, &words), op.record.len());
    let tensors = proposed.iter().chain(weights.iter().flatten());
    let handles = tensors.map(|tensor| &tensor.handle).chain(fresh.handles());
    queue::check(client, handles.chain([&table.buffer]))?;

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
        has_averages: false,
    });
    let (record, written) = (table.record(&proposed[0]), written.into_iter().flatten());
    Ok(std::iter::once(record).chain(written.flatten()).collect())
}
