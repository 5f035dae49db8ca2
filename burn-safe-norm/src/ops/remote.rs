//! The fused passes on remote devices, which includes burn-amp's autocast devices.
//!
//! The layer works on any remote device as it is, through plain tensor operations. For the kernels,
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

use burn::backend::tensor::FloatTensor;
use burn::backend::{DispatchKindConversion, DispatchTensor, Remote, Scalar, TensorMetadata};
use burn::remote::CustomOpClient;
use burn::tensor::{DType, Device, Shape};
use burn_ir::{BackendIr, CustomOpIr, ScalarIr, TensorIr};
use burn_remote::server::BackendServer;

use super::typed::{lift, lower};
use super::{Backward, Forward, Run, untyped};

// The number changes whenever an operation's scalars or tensors do.
const FORWARD: &str = "burn_safe_norm::forward_1";
const BACKWARD: &str = "burn_safe_norm::backward_1";

const MALFORMED: &str = "the client sent a malformed operation";

static REGISTERED: RwLock<Vec<Device>> = RwLock::new(Vec::new());

/// An operation on a server: from its scalars and inputs to its outputs.
pub type RemoteOp = fn(&[Scalar], Vec<DispatchTensor>) -> Vec<DispatchTensor>;

/// This crate's operations by name, as burn-amp's `Server::with_ops` takes them.
pub fn ops() -> impl Iterator<Item = (&'static str, RemoteOp)> {
    [(FORWARD, forward as RemoteOp), (BACKWARD, backward)].into_iter()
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

pub(super) fn is_registered(device: &Device) -> bool {
    let registered = REGISTERED.read().unwrap_or_else(PoisonError::into_inner);
    registered.contains(device)
}

impl Run<Forward, 6, 6> for Remote {
    fn run(op: Forward, inputs: [FloatTensor<Self>; 6]) -> [FloatTensor<Self>; 6] {
        send(FORWARD, &[op.epsilon, op.momentum, op.correction], inputs)
    }
}

impl Run<Backward, 5, 3> for Remote {
    fn run(_: Backward, inputs: [FloatTensor<Self>; 5]) -> [FloatTensor<Self>; 3] {
        send(BACKWARD, &[], inputs)
    }
}

fn send<const IN: usize, const OUT: usize>(
    name: &str,
    scalars: &[f32],
    inputs: [FloatTensor<Remote>; IN],
) -> [FloatTensor<Remote>; OUT] {
    let client = CustomOpClient::new(&inputs[0].device());
    let (shape, dtype) = (inputs[0].shape(), inputs[0].dtype());
    let declare = |at| match at {
        0 => TensorIr::uninit(client.create_empty_handle(), shape.clone(), dtype),
        _ => TensorIr::uninit(
            client.create_empty_handle(),
            Shape::new([shape[1]]),
            DType::F32,
        ),
    };
    let results = client.register(CustomOpIr {
        id: name.to_owned(),
        inputs: inputs.map(|tensor| tensor.into_ir()).into(),
        outputs: (0..OUT).map(declare).collect(),
        scalars: scalars
            .iter()
            .map(|it| ScalarIr::Float((*it).into()))
            .collect(),
    });
    results.try_into().expect("one tensor per declared output")
}

/// Under autocast any tensor may arrive in half. The first `like_input` get the first one's type, and
/// the others f32. The rest are vectors over its channels, which the kernels take on trust.
/// A panic is how a handler fails.
fn received<const N: usize>(
    tensors: Vec<DispatchTensor>,
    like_input: usize,
) -> [DispatchTensor; N] {
    use burn::backend::Dispatch;
    use burn::backend::ops::FloatTensorOps;

    let tensors: [DispatchTensor; N] = tensors.try_into().expect(MALFORMED);
    let shape = tensors[0].shape();
    assert!(
        shape.num_dims() >= 2 && shape.num_elements() > 0,
        "{MALFORMED}: the input has the shape {shape:?}"
    );
    for (at, tensor) in tensors.iter().enumerate() {
        let expected = if at < like_input {
            shape.clone()
        } else {
            Shape::new([shape[1]])
        };
        let (actual, dtype) = (tensor.shape(), tensor.dtype());
        assert!(
            actual == expected && matches!(dtype, DType::F32 | DType::F16 | DType::BF16),
            "{MALFORMED}: tensor {at} is {} of {actual:?}, and must be a float of {expected:?}",
            dtype.name()
        );
    }
    let (dtype, mut places) = (tensors[0].dtype(), 0..like_input);
    tensors.map(|tensor| match places.next().map_or(DType::F32, |_| dtype) {
        dtype if dtype == tensor.dtype() => tensor,
        dtype => Dispatch::float_cast(tensor, dtype.into()),
    })
}

fn forward(scalars: &[Scalar], tensors: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
    let scalars: &[Scalar; 3] = scalars.try_into().expect(MALFORMED);
    let [epsilon, momentum, correction] = scalars.map(|it| it.elem());
    let op = Forward {
        epsilon,
        momentum,
        correction,
    };
    let inputs = received(tensors, 1);
    #[cfg(feature = "kernels")]
    if let Some(outputs) = launched::<_, 6, 6>(op, &inputs) {
        return outputs;
    }
    untyped::forward(op, inputs).into()
}

fn backward(_: &[Scalar], tensors: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
    let inputs = received(tensors, 2);
    #[cfg(feature = "kernels")]
    if let Some(outputs) = launched::<_, 5, 3>(Backward, &inputs) {
        return outputs;
    }
    untyped::backward(inputs).into()
}

#[cfg(feature = "kernels")]
fn launched<O, const IN: usize, const OUT: usize>(
    op: O,
    inputs: &[DispatchTensor; IN],
) -> Option<Vec<DispatchTensor>>
where
    burn::backend::Cube: Run<O, IN, OUT>,
{
    use burn::backend::Cube;

    let fits = super::kernels::can_launch(&Device::new(inputs[0].device()), &inputs[0].shape());
    fits.then(|| {
        Cube::run(op, inputs.clone().map(lower::<Cube>))
            .map(lift::<Cube>)
            .into()
    })
}
