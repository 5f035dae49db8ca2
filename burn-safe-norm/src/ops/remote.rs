//! The fused passes on remote devices, which includes burn-amp's autocast devices.
//!
//! The layers work on any remote device as they are, through plain tensor operations. For the kernels,
//! the server must have this crate's operations, and the client must say that it does: an operation
//! that a server does not know ends the connection.
//!
//! With burn-amp's server:
//!
//! ```text
//! let server = Server::new([device]).with_autocast(Precision::F16);
//! let device = server.with_ops(burn_safe_norm::remote::ops()).host()?.remove(0);
//! burn_safe_norm::remote::assume_registered(&device);
//! ```

use std::sync::{PoisonError, RwLock};

use burn::backend::{DispatchKindConversion, DispatchTensor, Scalar};
use burn::tensor::Device;
use burn_ir::BackendIr;
use burn_remote::server::BackendServer;

use super::extension::Op;
use super::extension::autodiff::{lift, lower};
use super::extension::remote::handle;
use super::passes::{Backward, Forward};
use super::rows::{RowBackward, RowForward};
use super::shared::{Gradients, Merge, Normalize, Totals};

static REGISTERED: RwLock<Vec<Device>> = RwLock::new(Vec::new());

/// An operation on a server: from its scalars and inputs to its outputs.
pub type RemoteOp = fn(&[Scalar], Vec<DispatchTensor>) -> Vec<DispatchTensor>;

/// This crate's operations by name, as burn-amp's `Server::with_ops` takes them.
pub fn ops() -> impl Iterator<Item = (&'static str, RemoteOp)> {
    [
        (Forward::NAME, handle::<Forward> as RemoteOp),
        (Backward::NAME, handle::<Backward>),
        (RowForward::NAME, handle::<RowForward>),
        (RowBackward::NAME, handle::<RowBackward>),
        (Totals::NAME, handle::<Totals>),
        (Merge::NAME, handle::<Merge>),
        (Normalize::NAME, handle::<Normalize>),
        (Gradients::NAME, handle::<Gradients>),
    ]
    .into_iter()
}

/// Adds this crate's operations to a server of one of Burn's own backends.
pub fn register<B: BackendIr>(server: BackendServer<B>) -> BackendServer<B>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    ops().fold(server, |server, (name, op)| {
        server.with_custom_op(name, move |handles, ir, _| {
            let scalars: Vec<Scalar> = ir.scalars.iter().map(|it| (*it).into()).collect();
            let inputs = ir.inputs.iter().map(|it| handles.get_float_tensor::<B>(it));
            let outputs = op(&scalars, inputs.map(lift::<B>).collect());
            for (declared, output) in ir.outputs.iter().zip(outputs) {
                handles.register_float_tensor::<B>(&declared.id, lower::<B>(output));
            }
        })
    })
}

/// Says that the server of `device` has this crate's operations, so that layers on it use them.
pub fn assume_registered(device: &Device) {
    let device = device.clone().without_autodiff();
    let mut registered = REGISTERED.write().unwrap_or_else(PoisonError::into_inner);
    if !registered.contains(&device) {
        registered.push(device);
    }
}

pub(super) fn is_hosted(device: &Device) -> bool {
    let registered = REGISTERED.read().unwrap_or_else(PoisonError::into_inner);
    registered.contains(device)
}
