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
#[cfg(test)]
mod offline;
mod prepare;
mod reduce;
mod scan;
mod slots;
mod table;
mod tuning;
mod update;
mod words;

use burn::backend::BackendTensor;
use burn::tensor::ExecutionError;
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::HardwareProperties;
use cubecl::prelude::CubeElement;

use super::method::{Hyper, Method};
use super::readback::Inbox;
use super::{
    AmpOps, Assign, AssignIn, AssignOut, Check, CheckOut, Evidence, Memory, Op, Target, Unscale,
    UnscaleIn, UnscaleOut, Update, UpdateIn, UpdateOut,
};
use scan::Output;
use table::Table;
#[cfg(test)]
use tuning::UNITS;

/// The kernel version of an operation.
pub trait Launch: Op {
    /// Whether a device's limits leave room for the kernels.
    fn fits(&self, hardware: &HardwareProperties) -> bool;
    fn launch(&self, inputs: Self::In<CubeTensor>) -> Self::Out<CubeTensor>;
}

impl AmpOps for CubeBackend {
    fn run<O: Launch>(op: O, inputs: O::In<BackendTensor<Self>>) -> O::Out<BackendTensor<Self>> {
        let inputs = O::map_in(inputs, |tensor| match tensor {
            BackendTensor::Int(tensor) => tensor,
            other => other.float(),
        });
        O::map_out(op.launch(inputs), |tensor| {
            if tensor.dtype.is_float() {
                BackendTensor::Float(tensor)
            } else {
                BackendTensor::Int(tensor)
            }
        })
    }

    #[cfg(feature = "cuda")]
    fn resolve(tensor: CubeTensor) -> CubeTensor {
        tensor
    }

    fn verify(tensors: Vec<CubeTensor>) -> Result<(), ExecutionError> {
        let Some(first) = tensors.first() else {
            return Ok(());
        };
        let checked = first.client.check(tensors.iter().map(|it| &it.handle));
        checked.map_err(|error| ExecutionError::with_context(error.to_string()))
    }

    fn start_read(tensor: CubeTensor, inbox: Inbox) {
        let words = tensor.meta.num_elements();
        let mut client = tensor.client;
        // SAFETY: the copy is queued on the stream that wrote the buffer, after that write, and
        // the buffer is never written again.
        unsafe { client.set_stream(tensor.handle.stream) };
        inbox.run(move || {
            let bytes = client.read_one(tensor.handle).ok()?;
            Some(u32::from_bytes(&bytes).get(..words)?.to_vec())
        });
    }
}

impl Launch for Unscale {
    fn fits(&self, hardware: &HardwareProperties) -> bool {
        scan::slots(hardware, Output::Sum) > 0
    }

    fn launch(&self, inputs: UnscaleIn<CubeTensor>) -> UnscaleOut<CubeTensor> {
        let output = if inputs.sums.is_empty() {
            Output::Unscaled
        } else {
            Output::Sum
        };
        UnscaleOut {
            sums: scan::launch(&inputs.grads, &inputs.sums, &inputs.scale, output).outputs,
        }
    }
}

impl Launch for Check {
    fn fits(&self, hardware: &HardwareProperties) -> bool {
        Unscale.fits(hardware) && hardware.max_bindings >= decide::BINDINGS
    }

    fn launch(&self, inputs: Evidence<CubeTensor>) -> CheckOut<CubeTensor> {
        let scanned = scan::launch(&inputs.grads, &[], &inputs.scale, Output::Unscaled);
        CheckOut {
            verdict: decide::launch(self, &inputs, &scanned.partials, 0).0,
            unscaled: scanned.outputs,
        }
    }
}

impl Launch for Update {
    fn fits(&self, hardware: &HardwareProperties) -> bool {
        self.check.fits(hardware)
            && hardware.max_bindings >= prepare::BINDINGS
            && update::slots(hardware, self.method, false) > 0
    }

    fn launch(&self, inputs: UpdateIn<CubeTensor>) -> UpdateOut<CubeTensor> {
        let evidence = inputs.evidence;
        let writable = |tensor: CubeTensor| match batch::packed(tensor) {
            tensor if tensor.can_mut() => tensor,
            shared => shared.copy(),
        };
        let memory = Memory {
            moments: inputs.memory.moments.into_iter().map(writable).collect(),
            counters: writable(inputs.memory.counters),
        };

        let partials = scan::launch(&evidence.grads, &[], &evidence.scale, Output::None).partials;
        let (verdict, table) =
            decide::launch(&self.check, &evidence, &partials, self.targets.len());
        prepare::launch(self, &evidence.scale, &table, &partials, &memory.counters);
        let (weights, halves) = update::launch(
            (self.method, self.hyper),
            &self.targets,
            evidence.grads,
            inputs.weights,
            &memory.moments,
            &table,
        );
        UpdateOut {
            verdict,
            weights,
            halves,
            memory,
        }
    }
}

const ASSIGN: Method = Method {
    moments: 0,
    nesterov: false,
    decoupled: false,
    cautious: false,
    clamp: false,
    assign: true,
};

impl Launch for Assign {
    fn fits(&self, hardware: &HardwareProperties) -> bool {
        update::slots(hardware, ASSIGN, false) > 0
    }

    fn launch(&self, inputs: AssignIn<CubeTensor>) -> AssignOut<CubeTensor> {
        let table = Table::applying(&inputs.scale.client, &self.record, self.halves.len());
        let target = |&half| Target {
            half,
            ..Target::default()
        };
        let targets: Vec<_> = self.halves.iter().map(target).collect();
        let formula = (ASSIGN, Hyper::default());
        let (weights, halves) = update::launch(
            formula,
            &targets,
            inputs.proposed,
            inputs.weights,
            &[],
            &table,
        );
        AssignOut {
            record: table.record(&inputs.scale),
            weights,
            halves,
        }
    }
}
