//! The custom operations of a server.

use std::sync::Arc;

#[cfg(any(feature = "kernels", feature = "flex"))]
use burn::backend::DispatchKindConversion as Converts;
use burn::backend::{BackendTensor, DispatchDevice, DispatchTensor, Scalar, TensorMetadata};
use burn::tensor::{DType, TensorData};
use burn_amp_core::extension::Op;
use burn_amp_core::extension::remote::handle;
use burn_ir::{BackendIr, CustomOpIr, HandleContainer, HandleKind, TensorIr};
use burn_remote::server::BackendServer;

use super::connect::{DESCRIBE, DESCRIPTION_BYTES, PROTOCOL};
use crate::autocast::failure::Slot::Failed;
use crate::autocast::failure::{Failure, Slot, attempt, contain_on_this_thread};
use crate::autocast::handle::Handle;
use crate::autocast::tensor::{Carried, Descent, Form, Mark};
use crate::autocast::watch::{self, Kept, Repeatable, Swap, Watch};
use crate::autocast::{Amp, AmpDevice, AmpTensor};
use crate::device::host::{CROSS, Command, Crossing, DRAWN, Host, VERIFY, WATCH};
use crate::device::queue::verify;
use crate::device::tensor::device_of;
use crate::device::{DeviceError, Obstacle};
use crate::diagnose::note::SUMMARY_WORDS;
use crate::dtype::Precision;
use crate::layers::{Loss, LossGrad, Mask, TableGrad};
use crate::ops::{Assign, Check, Mean, Pack, Summarize, Unpack, Unscale, Update};
use crate::optim::average::blend::Blend;
use crate::params::widen::Widen;

pub type RemoteOp =
    Arc<dyn Fn(&[Scalar], Vec<DispatchTensor>) -> Vec<DispatchTensor> + Send + Sync>;

#[derive(Clone, Default)]
pub struct Settings {
    pub autocast: Option<Precision>,
    /// Other crates' operations, by name.
    pub ops: Vec<(&'static str, RemoteOp)>,
    /// The server's only client is this process.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub private: bool,
}

pub fn cannot_serve(reason: impl ToString) -> DeviceError {
    let reason = reason.to_string();
    DeviceError::CannotServe { reason }
}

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

type Handles<B> = HandleContainer<Handle<B>>;
type Operand<B> = HandleKind<Amp<B>>;

/// `devices` come with the names of their adapters, and what keeps them from computing in half.
pub fn server<B: Hostable>(
    settings: &Settings,
    devices: Vec<(AmpDevice<B::Device>, String, Option<Obstacle>)>,
) -> Result<BackendServer<Amp<B>>, DeviceError> {
    let mut server = BackendServer::<Amp<B>>::new(devices.iter().map(|it| it.0.clone()));
    macro_rules! named {
        ($($op:ty),+) => { [$((<$op>::NAME, Arc::new(handle::<$op>) as RemoteOp)),+] };
    }
    let steps = named!(
        Unscale, Check, Assign, Update, Widen, Blend, Summarize, Pack, Unpack, Mean
    );
    let layers = named!(Loss, LossGrad, Mask, TableGrad).into_iter();
    let mut ops = steps.map(|op| (op, false)).to_vec();
    ops.extend(layers.chain(settings.ops.clone()).map(|op| (op, true)));

    let mut descriptions = Vec::new();
    for (device, adapter, obstacle) in devices {
        let host = Host {
            autocast: settings.autocast,
            adapter,
            obstacle,
            url: String::new(),
            local: None,
            ops: ops.iter().map(|((name, _), _)| name.to_string()).collect(),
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
        let lend: RemoteOp = Arc::new(crate::device::nccl::lend);
        server = server.with_custom_op(crate::device::nccl::LEND, move |handles, ir, device| {
            answer::<B>(handles, ir, |inputs| {
                run::<B>(&lend, false, ir, inputs, device.precision)
            });
        });
    }
    for ((name, op), follows_region) in ops {
        server = server.with_custom_op(name, move |handles, ir, device| {
            answer::<B>(handles, ir, |inputs| {
                let precision = device.precision;
                if !follows_region {
                    return run::<B>(&op, false, ir, inputs, precision);
                }
                let watch = Watch::<B, _>::begin(name, |all| {
                    let (kept, op, ir) = (inputs.keep(all), op.clone(), ir.clone());
                    move |swap: &mut Swap<B>| run::<B>(&op, true, &ir, kept.again(swap), precision)
                });
                watch.end(run::<B>(&op, true, ir, inputs, precision))
            });
        });
    }
    let server = server.with_custom_op(DESCRIBE, move |handles, ir, device| {
        // It is the first operation of every connection.
        contain_on_this_thread();
        let found = descriptions.iter().find(|(known, _)| known == device);
        let text = found.map(|(_, text)| text.clone()).unwrap_or_default();
        answer::<B>(handles, ir, |_| words::<B>(text, device));
    });
    let server = server.with_custom_op(VERIFY, |handles, ir, _| {
        answer::<B>(handles, ir, |inputs| {
            let tensors: Vec<_> = inputs
                .into_iter()
                .map(|it| stored::<B>(it, false))
                .collect();
            let device = tensors.first().map(device_of);
            match device.map(|device| verify(tensors, &device)) {
                Some(Err(error)) => without_values::<B>(Slot::Failed(error.reason().into())),
                _ => without_values::<B>(Slot::Receipt),
            }
        });
    });
    let server = server.with_custom_op(DRAWN, |handles, ir, _| {
        answer::<B>(handles, ir, |_| match watch::take_has_drawn() {
            true => without_values::<B>(Slot::Failed("it has drawn random numbers".into())),
            false => without_values::<B>(Slot::Receipt),
        });
    });
    let server = server.with_custom_op(WATCH, |handles, ir, device| {
        answer::<B>(handles, ir, |all| control_replay::<B>(ir, all, device));
    });
    Ok(server.with_custom_op(CROSS, |handles, ir, device| {
        answer::<B>(handles, ir, |inputs| {
            let (Ok([HandleKind::Float(tensor)]), [word]) =
                (<[_; 1]>::try_from(inputs), &ir.scalars[..])
            else {
                panic!("`{CROSS}` takes one float tensor and one scalar");
            };
            let depth = Crossing::apply(word.elem(), tensor.mark.depth);
            let trace = tensor.trace.clone();
            let mut mark = Mark::new(device.precision, Form::Plain, depth);
            mark.descent = match word.elem::<u64>() == Crossing::Scale as u64 {
                true => Descent::Scaled,
                false => tensor.mark.descent,
            };
            let mut crossed = AmpTensor::new(tensor.into_inner(), mark);
            crossed.trace = trace;
            vec![HandleKind::Float(crossed)]
        });
    }))
}

/// An answer that is a vector of integers.
fn words<B: Hostable>(words: Vec<i32>, device: &AmpDevice<B::Device>) -> Vec<Operand<B>> {
    let shape = [words.len()];
    let inner = B::int_from_data(TensorData::new(words, shape), &device.inner);
    vec![HandleKind::Int(Carried::new(inner, device.precision))]
}

fn without_values<B: Hostable>(slot: Slot<B::IntTensorPrimitive>) -> Vec<Operand<B>> {
    vec![HandleKind::Int(Carried::lacking(slot))]
}

fn control_replay<B: Hostable>(
    ir: &CustomOpIr,
    inputs: Vec<Operand<B>>,
    device: &AmpDevice<B::Device>,
) -> Vec<Operand<B>> {
    let scalars: Vec<u64> = ir.scalars.iter().map(|scalar| scalar.elem()).collect();
    let command = scalars
        .first()
        .and_then(|at| Command::ALL.get(*at as usize));
    let (Some(command), [_, number]) = (command, &scalars[..]) else {
        panic!("`{WATCH}` takes a command and a number");
    };
    let tensors = inputs.into_iter().map(|input| match input {
        HandleKind::Float(tensor) => tensor,
        _ => panic!("`{WATCH}` takes only float tensors"),
    });
    match command {
        Command::Begin => watch::begin::<B>(f32::from_bits(*number as u32), &device.inner),
        Command::Backward => watch::begin_backward(),
        Command::End => watch::end(),
        Command::Parameter | Command::Scale => {
            let parameter = matches!(command, Command::Parameter).then_some(*number as u32);
            let label = |tensor| HandleKind::Float(watch::labelled(tensor, parameter));
            return tensors.map(label).collect();
        }
        Command::Summarize => {
            let mut all = Vec::new();
            for (at, summary) in watch::summaries(tensors.collect()).iter().enumerate() {
                let bytes = postcard::to_allocvec(summary).unwrap_or_default();
                all.extend(bytes.into_iter().map(i32::from));
                all.resize((at + 1) * SUMMARY_WORDS, 0);
            }
            return words::<B>(all, device);
        }
    }
    without_values::<B>(Slot::Receipt)
}

/// Gives the operation's outputs what `work` makes of its inputs, or the reason why it could not.
fn answer<B: Hostable>(
    handles: &mut Handles<B>,
    ir: &CustomOpIr,
    work: impl FnOnce(Vec<Operand<B>>) -> Vec<Operand<B>>,
) {
    let fetch = |input: &TensorIr| handles.get_handle(&input.id, &input.status).0;
    let inputs = ir.inputs.iter().map(fetch).collect();
    let failed = |failure: Failure| {
        let one = |output: &TensorIr| match (output.dtype, failure.clone()) {
            (dtype, why) if dtype.is_float() => HandleKind::Float(AmpTensor::lacking(Failed(why))),
            (DType::Bool(_), why) => HandleKind::Bool(Carried::lacking(Failed(why))),
            (_, why) => HandleKind::Int(Carried::lacking(Failed(why))),
        };
        ir.outputs.iter().map(one).collect()
    };
    let outputs = attempt(|| {
        let outputs = work(inputs);
        expect_count(ir, outputs.len());
        outputs
    });
    for (declared, output) in ir.outputs.iter().zip(outputs.unwrap_or_else(failed)) {
        handles.register_handle(declared.id, Handle(output));
    }
}

fn expect_count(ir: &CustomOpIr, returned: usize) {
    let (name, declared) = (&ir.id, ir.outputs.len());
    assert!(
        returned == declared,
        "`{name}` returned {returned} tensors, and the client expects {declared}"
    );
}

/// As the inner backend holds it, unless the operation is to run `in_f32`.
fn stored<B: Hostable>(operand: Operand<B>, in_f32: bool) -> DispatchTensor {
    B::lift(match operand {
        HandleKind::Float(tensor) if in_f32 => BackendTensor::Float(tensor.into_inner()),
        HandleKind::Float(tensor) => BackendTensor::Float(tensor.stored.take()),
        HandleKind::Int(tensor) => BackendTensor::Int(tensor.inner.take()),
        HandleKind::Bool(tensor) => BackendTensor::Bool(tensor.inner.take()),
        HandleKind::Quantized(tensor) => BackendTensor::Quantized(tensor.inner.take()),
    })
}

/// Runs `op` on the inner backend. The scaler's operations do not follow an f32 region, which would
/// spread from one gradient to every weight.
fn run<B: Hostable>(
    op: &RemoteOp,
    follows_region: bool,
    ir: &CustomOpIr,
    inputs: Vec<Operand<B>>,
    precision: Precision,
) -> Vec<Operand<B>> {
    let marks = inputs.iter().filter_map(|input| match input {
        HandleKind::Float(tensor) if follows_region => Some(tensor.mark),
        _ => None,
    });
    let depth = marks.clone().map(|mark| mark.depth).max().unwrap_or(0);
    let descent = marks
        .map(|mark| match mark.descent {
            // Only a loss gets the 1 that a backward pass starts from. Any other is a weight.
            Descent::One if ir.id == "burn_amp::cross_entropy_backward" => Descent::Unscaled,
            Descent::One => Descent::Other,
            descent => descent,
        })
        .max()
        .unwrap_or(Descent::Other);
    let in_f32 = depth > 0 || descent == Descent::Unscaled;
    let scalars: Vec<Scalar> = ir.scalars.iter().map(|it| (*it).into()).collect();
    let inputs = inputs.into_iter().map(|input| stored::<B>(input, in_f32));
    let outputs = op(&scalars, inputs.collect());
    expect_count(ir, outputs.len());

    let label = |(declared, output): (&TensorIr, DispatchTensor)| {
        let (name, shape) = (&ir.id, output.shape());
        assert!(
            shape == declared.shape,
            "`{name}` returned a tensor of {shape:?}, and the client expects {:?}",
            declared.shape
        );
        match B::lower(output) {
            BackendTensor::Int(inner) => HandleKind::Int(Carried::new(inner, precision)),
            BackendTensor::Bool(inner) => HandleKind::Bool(Carried::new(inner, precision)),
            float => {
                let (mut stored, mut form) = (float.float(), Form::Plain);
                if declared.dtype != stored.dtype() {
                    match (declared.dtype, stored.dtype() == precision.dtype()) {
                        (DType::F32, true) => form = Form::Half,
                        (dtype, _) => stored = B::float_cast(stored, dtype.into()),
                    }
                }
                let mark = Mark {
                    descent,
                    ..Mark::new(precision, form, depth)
                };
                HandleKind::Float(AmpTensor::new(stored, mark))
            }
        }
    };
    ir.outputs.iter().zip(outputs).map(label).collect()
}
