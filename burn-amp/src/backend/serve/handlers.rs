//! The custom operations of a server.

use std::sync::Arc;

#[cfg(any(feature = "kernels", feature = "flex"))]
use burn::backend::DispatchKindConversion as Converts;
use burn::backend::{BackendTensor, DispatchDevice, DispatchTensor, Scalar, TensorMetadata};
use burn::tensor::{DType, TensorData};
use burn_ir::{BackendIr, CustomOpIr, HandleContainer};
use burn_remote::server::BackendServer;

use super::connect::{DESCRIBE, DESCRIPTION_BYTES, PROTOCOL};
use super::server::{RemoteOp, Server, cannot_serve};
use crate::backend::{Carried, Form, Mark};
use crate::ops::remote::{CROSS, Crossing, Host, handle};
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

/// `devices` come with the names of their adapters.
pub fn server<B: Hostable>(
    settings: &Server,
    devices: Vec<(AmpDevice<B::Device>, String)>,
) -> Result<BackendServer<Amp<B>>, DeviceError> {
    let mut server = BackendServer::<Amp<B>>::new(devices.iter().map(|it| it.0.clone()));
    let ours: [(&str, RemoteOp); 3] = [
        (Unscale::NAME, Arc::new(handle::<Unscale>)),
        (Check::NAME, Arc::new(handle::<Check>)),
        (Update::NAME, Arc::new(handle::<Update>)),
    ];
    let theirs = settings.ops.iter().map(|op| (op.clone(), true));
    let ops: Vec<_> = ours
        .map(|op| (op, false))
        .into_iter()
        .chain(theirs)
        .collect();

    let mut descriptions = Vec::new();
    for (device, adapter) in devices {
        let host = Host {
            autocast: settings.autocast,
            adapter,
            url: String::new(),
            local: None,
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

    #[cfg(feature = "cuda")]
    if settings.private {
        let lend: RemoteOp = Arc::new(crate::ops::nccl::lend);
        server = server.with_custom_op(crate::ops::nccl::LEND, move |handles, ir, device| {
            run::<B>(&lend, false, handles, ir, device.precision);
        });
    }
    for ((name, op), follows_region) in ops {
        server = server.with_custom_op(name, move |handles, ir, device| {
            run::<B>(&op, follows_region, handles, ir, device.precision);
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
    Ok(server.with_custom_op(CROSS, |handles, ir, device| {
        let tensor = handles.get_float_tensor::<Amp<B>>(&ir.inputs[0]);
        let depth = Crossing::apply(ir.scalars[0].elem(), tensor.mark.depth);
        let mark = Mark::new(device.precision, Form::Plain, depth);
        let stored = tensor.into_inner();
        handles.register_float_tensor::<Amp<B>>(&ir.outputs[0].id, AmpTensor { stored, mark });
    }))
}

/// Runs `op` on the inner backend, with the tensors as they are stored. The scaler's operations do
/// not follow an f32 region, which would spread from one gradient to every weight.
fn run<B: Hostable>(
    op: &RemoteOp,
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
    let depths = inputs.iter().filter_map(|input| match input {
        BackendTensor::Float(tensor) if follows_region => Some(tensor.mark.depth),
        _ => None,
    });
    let depth = depths.max().unwrap_or(0);
    let inputs = inputs.into_iter().map(|input| {
        B::lift(match input {
            BackendTensor::Int(tensor) => BackendTensor::Int(tensor.inner),
            BackendTensor::Bool(tensor) => BackendTensor::Bool(tensor.inner),
            float if depth > 0 => BackendTensor::Float(float.float().into_inner()),
            float => BackendTensor::Float(float.float().stored),
        })
    });

    let scalars: Vec<Scalar> = ir.scalars.iter().map(|it| (*it).into()).collect();
    let outputs = op(&scalars, inputs.collect());
    let (returned, declared) = (outputs.len(), ir.outputs.len());
    // The client would wait for ever for a missing one.
    assert!(
        returned == declared,
        "`{}` returned {returned} tensors, and the client expects {declared}",
        ir.id
    );
    for (declared, output) in ir.outputs.iter().zip(outputs) {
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
                let mark = Mark::new(precision, form, depth);
                handles.register_float_tensor::<Amp<B>>(id, AmpTensor { stored, mark });
            }
        }
    }
}
