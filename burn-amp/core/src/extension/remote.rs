//! An operation on its way to a server, and there.
//!
//! Its settings travel as the scalars of one of Burn's custom operations. Burn caches a graph for each
//! number of scalars that it sees, so the format must give every float the same length.

use burn::backend::ops::FloatTensorOps;
use burn::backend::{
    BackendTensor, Dispatch, DispatchDevice, DispatchKindConversion, DispatchTensor,
    DispatchTensorKind, Remote, RemoteDevice, Scalar, TensorMetadata,
};
use burn::remote::CustomOpClient;
use burn::tensor::{DType, ExecutionError};
use burn_ir::{CustomOpIr, ScalarIr, TensorIr};

use super::{Fallible, Op, Spec, Tensors, spec};

/// The tensors that an operation is to run on, or what is wrong with them.
pub type Accepted = Result<Tensors, String>;

/// Queues a custom operation. An unknown one ends the connection.
pub fn send(
    device: &RemoteDevice,
    name: &str,
    words: &[u64],
    inputs: Tensors,
    outputs: Vec<Spec>,
) -> Tensors {
    let client = CustomOpClient::new(device);
    let describe = |tensor: DispatchTensor| match tensor.kind {
        DispatchTensorKind::Remote(BackendTensor::Int(tensor)) => tensor.into_ir(),
        DispatchTensorKind::Remote(tensor) => tensor.float().into_ir(),
        _ => unreachable!("callers check that all operands are on one device"),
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

pub(super) fn run<O: Op>(op: &O, inputs: Tensors) -> Fallible<Tensors> {
    let DispatchDevice::Remote(device) = inputs[0].device() else {
        unreachable!("only a remote device has a server");
    };
    let bytes = postcard::to_allocvec(op);
    let mut bytes = bytes.map_err(|error| ExecutionError::with_context(error.to_string()))?;
    bytes.resize(bytes.len().next_multiple_of(8), 0);
    let word = |bytes: &[u8; 8]| u64::from_le_bytes(*bytes);
    let words: Vec<_> = bytes.as_chunks().0.iter().map(word).collect();
    let outputs = op.outputs(&inputs);
    Ok(send(&device, O::NAME, &words, inputs, outputs))
}

/// The server's side. A panic is how a handler fails: reading its outputs gives the message.
pub fn handle<O: Op>(scalars: &[Scalar], inputs: Tensors) -> Tensors {
    let bytes_of = |word: &Scalar| word.elem::<u64>().to_le_bytes();
    let bytes: Vec<u8> = scalars.iter().flat_map(bytes_of).collect();
    let op = postcard::from_bytes::<O>(&bytes).map_err(|error| error.to_string());
    let accepted = op.and_then(|op| Ok((op.accept(inputs)?, op)));
    let malformed = format_args!("the client sent a malformed operation: in `{}`", O::NAME);
    let (inputs, op) = accepted.unwrap_or_else(|problem| panic!("{malformed}, {problem}"));
    crate::or_panic(super::run(op, inputs))
}

/// The first tensor's shape and type, if it has elements and at least `rank` axes.
pub fn leading(tensors: &Tensors, rank: usize) -> Result<Spec, String> {
    let sound = |(shape, dtype): &Spec| {
        dtype.is_float() && shape.num_dims() >= rank && shape.num_elements() > 0
    };
    let first = tensors.first().map(spec).filter(sound);
    first
        .ok_or_else(|| "the input is missing or empty, or has too few axes or no floats".to_owned())
}

/// Checks the tensors' number and shapes, and casts floats to their `expected` type. Integers may have any.
pub fn conform(tensors: Tensors, expected: &[Spec]) -> Accepted {
    if tensors.len() != expected.len() {
        let (given, expected) = (tensors.len(), expected.len());
        return Err(format!("there are {given} tensors, and must be {expected}"));
    }
    let conform = |(at, (tensor, (wanted, like))): (usize, (DispatchTensor, &Spec))| {
        let (shape, dtype) = spec(&tensor);
        let is_float = matches!(dtype, DType::F32 | DType::F16 | DType::BF16);
        let (kind, is_of_kind) = match like.is_float() {
            true => ("a float", is_float),
            false => ("an integer", dtype.is_int() || dtype.is_uint()),
        };
        if shape != *wanted || !is_of_kind {
            let dtype = dtype.name();
            return Err(format!(
                "tensor {at} is {dtype} of {shape:?}, and must be {kind} of {wanted:?}"
            ));
        }
        Ok(match dtype.is_float() && dtype != *like {
            true => Dispatch::float_cast(tensor, (*like).into()),
            false => tensor,
        })
    };
    let numbered = tensors.into_iter().zip(expected).enumerate();
    numbered.map(conform).collect()
}
