//! Sends the operations to a server that has them, and runs them there.

use std::sync::{PoisonError, RwLock};
use std::task::{Context, Poll, Waker};

use burn::backend::ops::IntTensorOps;
use burn::backend::{
    BackendTensor, DispatchDevice, DispatchKindConversion, DispatchTensor, DispatchTensorKind,
    Remote, RemoteDevice, Scalar, TensorMetadata,
};
use burn::remote::CustomOpClient;
use burn::tensor::{DType, Device, ExecutionError, Shape, TensorData};
use burn_ir::{CustomOpIr, ScalarIr, TensorIr};
use serde::{Deserialize, Serialize};

use super::readback::Inbox;
use super::tensor::cast;
use super::validate::Validate;
use super::wire::Wire;
use super::{Assign, Check, Launch, Op, Portable, Spec, Unscale, Update};
use crate::Precision;

/// What a server says about one of its devices.
#[derive(Clone, Serialize, Deserialize)]
pub struct Host {
    pub autocast: Option<Precision>,
    pub adapter: String,
    pub ops: Vec<String>,
    /// Filled in by the client.
    #[serde(skip)]
    pub url: String,
    /// The device behind it, if the server is part of this process.
    #[serde(skip)]
    pub local: Option<Device>,
}

static HOSTS: RwLock<Vec<(RemoteDevice, Host)>> = RwLock::new(Vec::new());

pub fn as_remote(device: &Device) -> Option<RemoteDevice> {
    #[allow(unreachable_patterns, reason = "the build may have no other backend")]
    match device.clone().without_autodiff().as_dispatch() {
        DispatchDevice::Remote(device) => Some(device.clone()),
        _ => None,
    }
}

impl Host {
    pub fn remember(self, device: RemoteDevice) {
        let mut hosts = HOSTS.write().unwrap_or_else(PoisonError::into_inner);
        hosts.retain(|(known, _)| *known != device);
        hosts.push((device, self));
    }

    /// `None` unless the device is one of this crate's server.
    pub fn of<T>(device: &Device, read: impl FnOnce(&Host) -> T) -> Option<T> {
        let device = as_remote(device)?;
        let hosts = HOSTS.read().unwrap_or_else(PoisonError::into_inner);
        let found = hosts.iter().find(|(known, _)| *known == device);
        found.map(|(_, host)| read(host))
    }
}

/// Queues a custom operation. An unknown one ends the connection.
pub fn send(
    device: &RemoteDevice,
    name: &str,
    words: &[u64],
    inputs: Vec<DispatchTensor>,
    outputs: Vec<Spec>,
) -> Vec<DispatchTensor> {
    let client = CustomOpClient::new(device);
    let describe = |tensor: DispatchTensor| {
        #[allow(unreachable_patterns, reason = "the build may have no other backend")]
        match tensor.kind {
            DispatchTensorKind::Remote(BackendTensor::Int(tensor)) => tensor.into_ir(),
            DispatchTensorKind::Remote(tensor) => tensor.float().into_ir(),
            _ => unreachable!("callers check that all operands are on one device"),
        }
    };
    let declare = |(shape, dtype)| TensorIr::uninit(client.create_empty_handle(), shape, dtype);
    let results = client.register(CustomOpIr {
        id: name.to_owned(),
        inputs: inputs.into_iter().map(describe).collect(),
        outputs: outputs.into_iter().map(declare).collect(),
        scalars: words.iter().copied().map(ScalarIr::UInt).collect(),
    });
    let typed = results.into_iter().map(|it| match it.dtype().is_float() {
        true => BackendTensor::Float(it),
        false => BackendTensor::Int(it),
    });
    let lift = <DispatchTensor as DispatchKindConversion<Remote>>::from_backend;
    typed.map(lift).collect()
}

/// Gives a word that is read without waiting for the GPU, or the failure of one of its inputs.
pub const VERIFY: &str = "burn_amp::verify";

pub fn verify(tensors: Vec<DispatchTensor>, device: &RemoteDevice) -> Result<(), ExecutionError> {
    let receipt = send(
        device,
        VERIFY,
        &[],
        tensors,
        vec![(Shape::new([1]), DType::I32)],
    )
    .remove(0);
    burn::backend::read_sync(burn::backend::Dispatch::int_into_data(receipt)).map(drop)
}

/// Whether the connection to a device of this crate's server has ended.
pub fn is_lost(device: &Device) -> bool {
    as_remote(device).is_some_and(|device| verify(Vec::new(), &device).is_err())
}

/// Changes how many f32 regions a tensor is inside. Its scalar is a [`Crossing`].
pub const CROSS: &str = "burn_amp::cross";

#[derive(Clone, Copy, Debug)]
pub enum Crossing {
    Leave,
    Enter,
    LeaveAll,
}

impl Crossing {
    /// The depth after the crossing whose number is `word`.
    pub fn apply(word: u64, depth: u8) -> u8 {
        match word {
            _ if word == Self::Leave as u64 => depth.saturating_sub(1),
            _ if word == Self::Enter as u64 => depth.saturating_add(1),
            _ => 0,
        }
    }

    /// `tensor` is on an autocast device, without autodiff.
    pub fn of(self, tensor: DispatchTensor) -> DispatchTensor {
        let device = as_remote(&Device::new(tensor.device()));
        let device = device.expect("an autocast device is remote");
        let spec = (tensor.shape(), tensor.dtype());
        send(&device, CROSS, &[self as u64], vec![tensor], vec![spec]).remove(0)
    }
}

/// An operation that a server can run.
pub trait Hosted: Op<In<()>: Wire> + Wire + Validate {
    /// Where the inputs list their gradients, which alone may arrive in half.
    fn grads<T: super::Operand>(inputs: &mut Self::In<T>) -> &mut Vec<T>;
}

macro_rules! hosted {
    ($($op:ident: $($grads:ident).+;)+) => {$(
        impl Hosted for $op {
            fn grads<T: super::Operand>(inputs: &mut Self::In<T>) -> &mut Vec<T> {
                &mut inputs.$($grads).+
            }
        }
    )+};
}

hosted! {
    Unscale: grads;
    Check: grads;
    Assign: proposed;
    Update: evidence.grads;
}

pub fn run<O: Hosted>(
    op: O,
    inputs: O::In<DispatchTensor>,
    device: &RemoteDevice,
) -> O::Out<DispatchTensor> {
    let (mut tensors, mut outputs, mut words) = (Vec::new(), Vec::new(), Vec::new());
    let specs = O::map_in(inputs, |tensor| {
        let spec = (tensor.shape(), tensor.dtype());
        tensors.push(tensor);
        spec
    });
    let layout = O::map_out(op.output_specs(&specs), |spec| outputs.push(spec));
    op.put(&mut words);
    O::map_in(specs, drop).put(&mut words);

    let mut results = send(device, O::NAME, &words, tensors, outputs).into_iter();
    O::map_out(layout, |()| {
        results.next().expect("one tensor per declared output")
    })
}

/// The server's side of [`run`]. A panic is how a handler fails: reading its outputs gives the message.
pub fn handle<O: Hosted + Portable + Launch>(
    scalars: &[Scalar],
    tensors: Vec<DispatchTensor>,
) -> Vec<DispatchTensor> {
    const MALFORMED: &str = "the client sent a malformed operation";
    let words = &mut scalars.iter().map(|scalar| scalar.elem::<u64>());
    let op = O::take(words).expect(MALFORMED);
    let layout = <O::In<()>>::take(words).expect(MALFORMED);

    let mut tensors = tensors.into_iter();
    let mut inputs = O::map_in(layout, |()| tensors.next().expect(MALFORMED));
    let grads = std::mem::take(O::grads(&mut inputs));
    let mut inputs = O::map_in(inputs, |tensor| match tensor.dtype().is_float() {
        true => cast(tensor, DType::F32),
        false => tensor,
    });
    *O::grads(&mut inputs) = grads;
    let specs = O::map_in(inputs.clone(), |it| (it.shape(), it.dtype()));
    if let Err(problem) = op.validate(&specs) {
        panic!("{MALFORMED}: in `{}`, {problem}", O::NAME);
    }

    let mut outputs = Vec::new();
    let results = super::run(op, inputs).unwrap_or_else(|error| panic!("{error}"));
    O::map_out(results, |tensor| outputs.push(tensor));
    outputs
}

pub fn start_read(
    tensor: <Remote as burn::backend::BackendTypes>::IntTensorPrimitive,
    inbox: Inbox,
) {
    let mut read = Box::pin(Remote::int_into_data(tensor));
    // The first poll sends the request, which has to follow this thread's work.
    let early = read.as_mut().poll(&mut Context::from_waker(Waker::noop()));
    inbox.run(move || {
        let data: TensorData = match early {
            Poll::Ready(data) => data.ok()?,
            Poll::Pending => burn::backend::read_sync(read).ok()?,
        };
        let words = data.try_into_vec_as::<i32>().ok()?;
        Some(words.into_iter().map(i32::cast_unsigned).collect())
    });
}
