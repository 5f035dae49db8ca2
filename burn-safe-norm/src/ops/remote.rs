//! The fused passes on remote devices, which includes burn-amp's autocast devices.
//!
//! The layers work on any remote device as they are, through plain tensor operations. For the kernels, the server must have
//! this crate's operations. burn-amp's server tells its clients that it does:
//!
//! ```text
//! let server = Server::new([device]).with_autocast(Precision::F16);
//! let device = server.with_ops(burn_safe_norm::remote::ops()).host()?.remove(0);
//! ```

use burn::backend::{DispatchKindConversion, DispatchTensor, Scalar};
use burn::tensor::Device;
use burn_amp_core::extension::Op;
use burn_amp_core::extension::autodiff::{lift, lower};
use burn_amp_core::extension::remote::handle;
use burn_amp_core::served;
use burn_ir::BackendIr;
use burn_remote::server::BackendServer;

use super::rows::{RowBackward, RowForward};
use super::types::{Backward, Forward, Gradients, Merge, Normalize, Totals};

/// An operation on a server: from its scalars and inputs to its outputs.
pub type RemoteOp = fn(&[Scalar], Vec<DispatchTensor>) -> Vec<DispatchTensor>;

/// This crate's operations by name, as burn-amp's `Server::with_ops` takes them.
pub fn ops() -> impl Iterator<Item = (&'static str, RemoteOp)> {
    macro_rules! named {
        ($($op:ty),+) => { [$((<$op>::NAME, handle::<$op> as RemoteOp)),+].into_iter() };
    }
    let in_group = named!(Totals, Merge, Normalize, Gradients);
    named!(Forward, Backward, RowForward, RowBackward).chain(in_group)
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

/// Says that the server of `device` has [registered](register) this crate's operations, so that layers on it use them. If it
/// has not, the first one ends the connection.
pub fn assume_registered(device: &Device) {
    served::add(device, ops().map(|(name, _)| name.to_owned()).collect());
}
