//! Follows a replay on a server.
//!
//! Each operation runs as it would in training, and again in f32 on *twins*: the values that its inputs would have in a
//! run that is wholly in f32. Both results come to the host. Where they differ it runs once more, in f32 on its own
//! inputs, which tells its own error from what it has inherited. Masks and indices are not twinned, so both runs
//! take the same branches and see the same random numbers.

mod judge;
mod operands;

use std::cell::RefCell;

use burn::backend::{Backend, Distribution, StreamId, TensorMetadata, read_sync};
use burn::tensor::{DType, Element, Shape, TensorData};
use rand::SeedableRng;
use rand::rngs::StdRng;

pub use operands::{Floats, Repeatable, Swap};

use super::tensor::{AmpTensor, Form, Mark};
use crate::diagnose::note::{Pass, Summary};
use judge::{Call, History, Replay, difference};

/// What a replay knows about a tensor.
#[derive(Clone, Debug)]
pub struct Trace<T> {
    twin: T,
    history: History,
}

thread_local! {
    /// Each connection has a thread, and each of the client's threads a stream. The others may go on training.
    static REPLAYS: RefCell<Vec<(StreamId, Replay, StdRng)>> = const { RefCell::new(Vec::new()) };
}

fn with_current<T>(work: impl FnOnce(&mut Replay, &mut StdRng) -> T) -> Option<T> {
    REPLAYS.with_borrow_mut(|all| {
        let (_, replay, rng) = all
            .iter_mut()
            .find(|(stream, ..)| *stream == StreamId::current())?;
        Some(work(replay, rng))
    })
}

pub fn is_on() -> bool {
    with_current(|_, _| ()).is_some()
}

/// Starts to watch this stream. A result that is further from f32's than `tolerance` is wrong.
pub fn begin(tolerance: f32) {
    end();
    REPLAYS.with_borrow_mut(|all| {
        all.push((
            StreamId::current(),
            Replay::new(tolerance),
            StdRng::seed_from_u64(0),
        ))
    });
}

pub fn begin_backward() {
    with_current(|replay, _| replay.pass = Pass::Backward);
}

pub fn end() {
    REPLAYS.with_borrow_mut(|all| all.retain(|(stream, ..)| *stream != StreamId::current()));
}

/// In a replay, numbers that leave the device's own generator as it is.
pub fn random<E: Element>(
    shape: &Shape,
    distribution: Distribution,
    dtype: DType,
) -> Option<TensorData> {
    with_current(|_, rng| {
        TensorData::random::<E, _, _>(shape.clone(), distribution, rng).convert_dtype(dtype)
    })
}

/// In a replay, the result of `call` with its traces.
pub fn watched<B: Backend, T: Floats<B>>(
    operation: &str,
    call: impl Fn(&mut Swap<B>) -> T,
) -> Option<T> {
    (T::ANY && is_on()).then(|| run(operation, &call))
}

/// Not generic over the operation, since there are hundreds.
fn run<B: Backend, T: Floats<B>>(operation: &str, call: &dyn Fn(&mut Swap<B>) -> T) -> T {
    let mut own = Swap::new(None);
    let (mut output, mut results) = (call(&mut own), Vec::new());
    output.floats(&mut results);
    follow(operation, own, results, &|inputs| {
        // Inside an f32 region, autocast leaves it alone.
        let wide = |it| AmpTensor::new(it, Mark::new(crate::dtype::Precision::F32, Form::Plain, 1));
        let (mut output, mut results) = (
            call(&mut Swap::new(Some(inputs.into_iter().map(wide).collect()))),
            Vec::new(),
        );
        output.floats(&mut results);
        results.into_iter().map(|it| widened(it)).collect()
    });
    output
}

type Primitives<B> = Vec<<B as burn::backend::BackendTypes>::FloatTensorPrimitive>;

fn follow<B: Backend>(
    operation: &str,
    Swap {
        own: inputs,
        has_nan_scalar,
        ..
    }: Swap<B>,
    results: Vec<&mut AmpTensor<B>>,
    in_f32: &dyn Fn(Primitives<B>) -> Primitives<B>,
) {
    let traces: Vec<_> = inputs.iter().map(|it| trace_of(it, operation)).collect();
    let twin = |(at, (input, trace)): (usize, (_, &Trace<B::FloatTensorPrimitive>))| match is_branch(
        operation, at,
    ) {
        true => widened(input),
        false => trace.twin.clone(),
    };
    let twins = in_f32(inputs.iter().zip(&traces).enumerate().map(twin).collect());
    let histories: Vec<_> = traces.into_iter().map(|it| it.history).collect();
    let sizes = inputs.iter().map(|it| it.shape().num_elements());
    let (most, mut local) = (sizes.max().unwrap_or(0), None);

    for (at, (result, twin)) in results.into_iter().zip(twins).enumerate() {
        let values = read::<B>(widened(result));
        let twin = match (operation, &inputs[..]) {
            ("float_mask_fill", [input]) if !histories[0].is_scaled => {
                clamped(input, &values).unwrap_or(twin)
            }
            _ => twin,
        };
        let call = Call {
            operation,
            inputs: &histories,
            has_nan_scalar,
            is_f16: result.stored_dtype() == DType::F16,
            sums: values.len() < most || super::policy::is_product(operation),
            twin: &read::<B>(twin.clone()),
            values: &values,
        };
        let Some(replay) = with_current(|replay, _| replay.count(&call)) else {
            return;
        };
        let mut on_own_inputs = || {
            let all = local.get_or_insert_with(|| in_f32(inputs.iter().map(widened).collect()));
            read::<B>(all[at].clone())
        };
        let history = replay.judge(&call, &mut on_own_inputs);
        result.trace = Some(Box::new(Trace { twin, history }));
    }
}

/// Autodiff turns a clamp into a mask and a fill. If `result` is such a clamp of `input`, this is the same of its twin. A
/// clamp does not jump, and under the input's mask the twin would hide a probability that has been rounded to its bound.
fn clamped<B: Backend>(input: &AmpTensor<B>, result: &[f32]) -> Option<B::FloatTensorPrimitive> {
    let (twin, values) = (
        input.trace.as_ref()?.twin.clone(),
        read::<B>(widened(input)),
    );
    let pairs = || values.iter().copied().zip(result.iter().copied());
    let (_, bound) = pairs().find(|(before, after)| before != after)?;
    if pairs().all(|(before, after)| before.max(bound) == after) {
        return Some(B::float_clamp_min(twin, bound.into()));
    }
    let is_ceiling = pairs().all(|(before, after)| before.min(bound) == after);
    is_ceiling.then(|| B::float_clamp_max(twin, bound.into()))
}

/// Whether the operation jumps with this input, so that the least rounding could take its twin elsewhere.
fn is_branch(operation: &str, input: usize) -> bool {
    match operation.trim_start_matches("float_") {
        "relu_backward"
        | "max_pool1d_with_indices_backward"
        | "max_pool2d_with_indices_backward" => input == 0,
        name => [
            "sign",
            "round",
            "floor",
            "ceil",
            "trunc",
            "remainder",
            "remainder_scalar",
        ]
        .contains(&name),
    }
}

fn widened<B: Backend>(tensor: &AmpTensor<B>) -> B::FloatTensorPrimitive {
    match tensor.stored_dtype() {
        DType::F64 => tensor.stored.get().clone(),
        _ => tensor.clone().stored_as(DType::F32),
    }
}

/// A panic here fails the operation, as any other does.
fn read<B: Backend>(tensor: B::FloatTensorPrimitive) -> Vec<f32> {
    if tensor.shape().num_elements() == 0 {
        return Vec::new();
    }
    let data = read_sync(B::float_into_data(tensor)).unwrap_or_else(|error| panic!("{error}"));
    data.iter::<f32>().collect()
}

/// A tensor without one comes from outside the replay, and `operation` is the first to see it.
fn trace_of<B: Backend>(tensor: &AmpTensor<B>, operation: &str) -> Trace<B::FloatTensorPrimitive> {
    tensor.trace.as_deref().cloned().unwrap_or_else(|| {
        let (twin, replay) = (
            widened(tensor),
            with_current(|replay, _| replay.next()).unwrap_or(Replay::new(0.0)),
        );
        Trace {
            history: replay.adopt(operation, &read::<B>(twin.clone())),
            twin,
        }
    })
}

/// Names `tensor` as the parameter with this index, or else as the loss scale.
pub fn labelled<B: Backend>(mut tensor: AmpTensor<B>, parameter: Option<u32>) -> AmpTensor<B> {
    tensor.trace = None;
    let mut trace = trace_of(&tensor, judge::PARAMETER);
    trace.history.label(parameter);
    tensor.trace = Some(Box::new(trace));
    tensor
}

pub fn summary<B: Backend>(tensor: &AmpTensor<B>) -> Summary {
    let Trace { twin, history } = trace_of(tensor, "loss");
    let (gap, norm) = difference(&read::<B>(widened(tensor)), &read::<B>(twin));
    Summary {
        norm,
        gap,
        fault: history.fault.as_deref().cloned(),
        suspect: history.suspect.as_deref().cloned(),
        largest_scaled: with_current(|replay, _| replay.largest_scaled).unwrap_or(0.0),
    }
}
