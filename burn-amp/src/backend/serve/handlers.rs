//! The custom operations of a server.

#[cfg(any(feature = "kernels", feature = "flex"))]
use burn::backend::DispatchKindConversion as Converts;
use burn::backend::{BackendTensor, DispatchDevice, DispatchTensor, Scalar, TensorMetadata};
use burn::tensor::{DType, TensorData};
use burn_ir::{BackendIr, CustomOpIr, HandleContainer};
use burn_remote::server::BackendServer;

use super::connect::{DESCRIBE, DESCRIPTION_BYTES, PROTOCOL};
use super::region::PIN;
use super::server::{RemoteOp, Server, cannot_serve};
use crate::backend::{Carried, Form, Mark};
use crate::ops::remote::{Host, handle};
use crate::ops::{Check, Op, Unscale, Update};
use crate::{Amp, AmpDevice, AmpTensor, DeviceError, Precision};

/// One of Burn's own backends.
pub trait Hostable: BackendIr {
    fn device(device: &DispatchDevice) -> Option<Self::Device>;
    fn lift(tensor: BackendTensor<Self>) -> DispatchTensor;
    fn lower(tensor: DispatchTensor) -> BackendTensor<Self>;
}

macro_rules! hostable {
    ($feature:literal, $backend:ident) => {
        #[cfg(feature = $feature)]
        impl Hostable for burn::backend::$backend {
            fn device(device: &DispatchDevice) -> Option<Self::Device> {
                match device {
                    DispatchDevice::$backend(device) => Some(device.to_owned()),
                    _ => None,
                }
            }

            fn lift(tensor: BackendTensor<Self>) -> DispatchTensor {
                <DispatchTensor as Converts<Self>>::from_backend(tensor)
            }

            fn lower(tensor: DispatchTensor) -> BackendTensor<Self> {
                let lowered = <DispatchTensor as Converts<Self>>::try_into_backend(tensor);
                lowered.expect("an operation returns tensors on its own device")
            }
        }
    };
}

hostable!("kernels", Cube);
hostable!("flex", Flex);

type Handles<B> = HandleContainer<<Amp<B> as BackendIr>::Handle>;

const OURS: [(&str, RemoteOp); 3] = [
    (Unscale::NAME, handle::<Unscale>),
    (Check::NAME, handle::<Check>),
    (Update::NAME, handle::<Update>),
];

/// `devices` come with the names of their adapters.
pub fn server<B: Hostable>(
    settings: &Server,
    devices: Vec<(AmpDevice<B::Device>, String)>,
) -> Result<BackendServer<Amp<B>>, DeviceError> {
    let mut server = BackendServer::<Amp<B>>::new(devices.iter().map(|it| it.0.clone()));
    let ours = OURS.iter().map(|op| (*op, false));
    let ops: Vec<_> = ours
        .chain(settings.ops.iter().map(|op| (*op, true)))
        .collect();

    let mut descriptions = Vec::new();
    for (device, adapter) in devices {
        let host = Host {
            autocast: settings.autocast,
            adapter,
            url: String::new(),
            ops: ops
                .iter()
                .map(|((name, _), _)| (*name).to_owned())
                .collect(),
        };
        let mut text = serde_json::to_vec(&(PROTOCOL, host)).map_err(cannot_serve)?;
        if text.len() > DESCRIPTION_BYTES {
            return Err(cannot_serve("the names of the operations are too long"));
        }
        text.resize(DESCRIPTION_BYTES, b' ');
        descriptions.push((device, text.into_iter().map(i32::from).collect::<Vec<_>>()));
    }

    for ((name, op), follows_region) in ops {
        server = server.with_custom_op(name, move |handles, ir, device| {
            run::<B>(op, follows_region, handles, ir, device.precision);
        });
    }
    let server = server.with_custom_op(DESCRIBE, move |handles, ir, device| {
        let found = descriptions.iter().find(|(known, _)| known == device);
        let text = found.map(|(_, text)| text.clone()).unwrap_or_default();
        let data = TensorData::new(text, [DESCRIPTION_BYTES]);
        let inner = B::int_from_data(data, &device.inner);
        let precision = device.precision;
        handles.register_int_tensor::<Amp<B>>(&ir.outputs[0].id, Carried { inner, precision });
    });
    Ok(server.with_custom_op(PIN, |handles, ir, device| {
        let stored = handles
            .get_float_tensor::<Amp<B>>(&ir.inputs[0])
            .into_inner();
        let mark = Mark::new(
            device.precision,
            Form::Plain,
            ir.scalars[0].elem::<u64>() != 0,
        );
        handles.register_float_tensor::<Amp<B>>(&ir.outputs[0].id, AmpTensor { stored, mark });
    }))
}

/// Runs `op` on the inner backend, with the tensors as they are stored. The scaler's operations do
/// not follow an f32 region, which would spread from one gradient to every weight.
fn run<B: Hostable>(
    op: RemoteOp,
    follows_region: bool,
    handles: &mut Handles<B>,
    ir: &CustomOpIr,
    precision: Precision,
) {
    let fetch = |input: &burn_ir::TensorIr| match input.dtype {
        dtype if dtype.is_float() => {
            BackendTensor::Float(handles.get_float_tensor::<Amp<B>>(input))
        }
        DType::Bool(_) => BackendTensor::Bool(handles.get_bool_tensor::<Amp<B>>(input)),
        _ => BackendTensor::Int(handles.get_int_tensor::<Amp<B>>(input)),
    };
    let inputs: Vec<BackendTensor<Amp<B>>> = ir.inputs.iter().map(fetch).collect();
    let is_pinned = |it: &_| matches!(it, BackendTensor::<Amp<B>>::Float(it) if it.mark.pinned);
    let pinned = follows_region && inputs.iter().any(is_pinned);
    let inputs = inputs.into_iter().map(|input| {
        B::lift(match input {
            BackendTensor::Int(tensor) => BackendTensor::Int(tensor.inner),
            BackendTensor::Bool(tensor) => BackendTensor::Bool(tensor.inner),
            float if pinned => BackendTensor::Float(float.float().into_inner()),
            float => BackendTensor::Float(float.float().stored),
        })
    });

    let scalars: Vec<Scalar> = ir.scalars.iter().map(|it| (*it).into()).collect();
    for (declared, output) in ir.outputs.iter().zip(op(&scalars, inputs.collect())) {
        let id = &declared.id;
        match B::lower(output) {
            BackendTensor::Int(inner) => {
                handles.register_int_tensor::<Amp<B>>(id, Carried { inner, precision });
            }
            BackendTensor::Bool(inner) => {
                handles.register_bool_tensor::<Amp<B>>(id, Carried { inner, precision });
            }
            float => {
                let mut stored = float.float();
                let mut form = Form::Plain;
                if declared.dtype == DType::F32 && stored.dtype() == precision.dtype() {
                    form = if precision == Precision::F32 {
                        form
                    } else {
                        Form::Half
                    };
                } else if declared.dtype != stored.dtype() {
                    stored = B::float_cast(stored, declared.dtype.into());
                }
                let mark = Mark::new(precision, form, pinned);
                handles.register_float_tensor::<Amp<B>>(id, AmpTensor { stored, mark });
            }
        }
    }
}
