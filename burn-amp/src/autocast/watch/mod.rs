//! Follows a replay on a server.
//!
//! To read a result would change the run, since the provider in Fusion rounds what is held and not what is consumed at once. So the
//! batch first runs as in training, and each operation only leaves an entry in a journal. Afterwards [`shadow`] runs the journal.

mod operands;
mod shadow;
mod values;

use std::cell::RefCell;
use std::collections::HashSet;
use std::marker::PhantomData;

use burn::backend::{Backend, Distribution, StreamId};
use burn::tensor::{DType, Element, Shape, TensorData};
use rand::SeedableRng;
use rand::rngs::StdRng;

pub use operands::{Floats, Kept, Lent, Repeatable, Same};
pub use shadow::{Inputs, Swap};

use super::tensor::AmpTensor;
use crate::device::opmath::observer::Observer;
use crate::diagnose::note::{Pass, Summary};
use shadow::{Input, Operation, Review, Stored};
use values::read;

type Entry = Box<dyn FnOnce(&mut Review)>;

struct Replay {
    stream: StreamId,
    journal: Vec<Entry>,
    review: Review,
    rng: StdRng,
}

thread_local! {
    /// Each connection has a thread, and each of the client's threads a stream. The others may go on training.
    static REPLAYS: RefCell<Vec<Replay>> = const { RefCell::new(Vec::new()) };
}

fn with_current<T>(work: impl FnOnce(&mut Replay) -> T) -> Option<T> {
    REPLAYS.with_borrow_mut(|all| {
        let mut all = all.iter_mut();
        all.find(|it| it.stream == StreamId::current()).map(work)
    })
}

fn note(entry: impl FnOnce(&mut Review) + 'static) {
    with_current(|replay| replay.journal.push(Box::new(entry)));
}

pub fn is_on() -> bool {
    with_current(|_| ()).is_some()
}

/// Starts to watch this stream. A result that is further from f32's than `tolerance` is wrong.
pub fn begin<B: Backend>(tolerance: f32, device: &B::Device) {
    end();
    let replay = Replay {
        stream: StreamId::current(),
        journal: Vec::new(),
        review: Review::new(tolerance, Observer::new(device)),
        rng: StdRng::seed_from_u64(0),
    };
    REPLAYS.with_borrow_mut(|all| all.push(replay));
}

pub fn begin_backward() {
    note(|review| review.judge.pass = Pass::Backward);
}

fn take_current() -> Option<Replay> {
    let is_current = |it: &mut Replay| it.stream == StreamId::current();
    REPLAYS.with_borrow_mut(|all| all.extract_if(.., is_current).next())
}

pub fn end() {
    take_current();
}

thread_local! {
    /// The streams that have drawn, until they ask.
    static HAVE_DRAWN: RefCell<HashSet<StreamId>> = RefCell::default();
}

/// Whether this stream has drawn anything but a seed since it last asked.
pub fn take_has_drawn() -> bool {
    HAVE_DRAWN.with_borrow_mut(|all| all.remove(&StreamId::current()))
}

/// Notes a draw. In a replay, gives numbers that leave the device's own generator as it is.
pub fn random<E: Element>(
    shape: &Shape,
    distribution: Distribution,
    dtype: DType,
) -> Option<TensorData> {
    if distribution != crate::device::random::SEED_WORDS {
        HAVE_DRAWN.with_borrow_mut(|all| all.insert(StreamId::current()));
    }
    with_current(|Replay { rng, .. }| {
        TensorData::random::<E, _, _>(shape.clone(), distribution, rng).convert_dtype(dtype)
    })
}

/// An operation whose result is a `T`, between the look at its operands and the end of its real run.
pub struct Watch<B: Backend, T>(Option<Operation<B>>, PhantomData<T>);

impl<B: Backend, T: Floats<B>> Watch<B, T> {
    /// In a replay, `keep` takes note of the operands, and returns a function that runs the operation again.
    pub fn begin<F: Fn(&mut Swap<B>) -> T + 'static>(
        name: &'static str,
        keep: impl FnOnce(&mut Inputs<B>) -> F,
    ) -> Self {
        let operation = (T::ANY && is_on()).then(|| {
            let mut inputs = Inputs::default();
            let run = keep(&mut inputs);
            let again = Box::new(move |swap: &mut Swap<B>| {
                let (mut output, mut results) = (run(swap), Vec::new());
                output.floats(&mut results);
                results.into_iter().map(|it| it.clone()).collect()
            });
            Operation {
                name,
                inputs,
                again,
            }
        });
        Self(operation, PhantomData)
    }

    pub fn end(self, mut output: T) -> T {
        if let Some(operation) = self.0 {
            let mut results = Vec::new();
            output.floats(&mut results);
            record(operation, results);
        }
        output
    }
}

/// Not generic over the operation, since there are hundreds.
fn record<B: Backend>(operation: Operation<B>, results: Vec<&mut AmpTensor<B>>) {
    let results: Vec<_> = results.into_iter().map(Stored::trace).collect();
    note(move |review| operation.follow(results, review));
}

/// Names `tensor` as the parameter with this index, or else as the loss scale.
pub fn labelled<B: Backend>(mut tensor: AmpTensor<B>, parameter: Option<u32>) -> AmpTensor<B> {
    let (value, stored) = (tensor.clone(), Stored::trace(&mut tensor));
    note(move |review| stored.label(&value, parameter, review));
    tensor
}

/// Ends the replay, and says what has become of each of `tensors`.
pub fn summaries<B: Backend>(tensors: Vec<AmpTensor<B>>) -> Vec<Summary> {
    // These reads also make Fusion run all that it has queued.
    let real = |it: &AmpTensor<B>| (Input::of(it), read::<B>(it.stored.get().clone()));
    let reals: Vec<_> = tensors.iter().map(real).collect();
    let mut replay = take_current().expect("a replay has begun");
    for entry in replay.journal {
        entry(&mut replay.review);
    }
    replay.review.summaries(reals)
}
