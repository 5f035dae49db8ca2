//! Runs a replay's journal, one operation at a time.
//!
//! Each operation runs again as it really did: in f32 where the provider did not round, and as written elsewhere. It also runs in f32 on
//! *references*: the values that its inputs would have in a run that is wholly in f32. Both results come to the host. Where they differ
//! it runs once more, in f32 on its own inputs, which tells its own error from what it has inherited. Masks and indices are those of
//! the real run, so all take the same branches and see the same random numbers.

use std::sync::Arc;

use burn::backend::{Backend, TensorMetadata};
use burn::tensor::DType;
use burn_ir::TensorId;

use super::values::{Float, in_type, may_use_tf32, read, read_both, widened, without_tf32};
use crate::autocast::judge::{Call, History, Judge, PARAMETER, difference};
use crate::autocast::policy::is_product;
use crate::autocast::tensor::{AmpTensor, Form, Mark};
use crate::autocast::trace::{Origin, Shadow, Trace};
use crate::device::opmath::observer::Observer;
use crate::diagnose::note::{Event, Note, Summary};
use crate::dtype::Precision;

/// The state of the journal's run.
pub struct Review {
    pub judge: Judge,
    observer: Observer,
    /// The first value that was not finite, or else the first mask.
    first_fault: Option<Arc<Note>>,
}

impl Review {
    pub fn new(tolerance: f32, observer: Observer) -> Self {
        Self {
            judge: Judge::new(tolerance),
            observer,
            first_fault: None,
        }
    }

    fn note_fault(&mut self, history: &History) {
        let faults = history.fault.clone().into_iter();
        let faults = self.first_fault.take().into_iter().chain(faults);
        self.first_fault = faults.min_by_key(|it| (it.event == Event::Mask, it.order));
    }

    /// Each tensor comes with the values that it has in the real run.
    pub fn summaries<B: Backend>(&mut self, tensors: Vec<(Input<B>, Vec<f32>)>) -> Vec<Summary> {
        let summary = |(input, values): (Input<B>, Vec<f32>)| {
            let seen = input.seen("loss", true, self);
            let history = seen.history;
            let (gap, norm) = difference(&values, &read::<B>(seen.reference));
            // The provider makes NaN of a quotient whose divisor has overflowed, where the journal may have a zero.
            let is_finite = values.iter().all(|it| it.is_finite());
            let fault = history.fault.or(self.first_fault.clone());
            Summary {
                norm,
                gap,
                fault: fault.filter(|_| !is_finite).as_deref().cloned(),
                suspect: history.suspect.as_deref().cloned(),
                largest_scaled: 0.0,
            }
        };
        let mut summaries: Vec<_> = tensors.into_iter().map(summary).collect();
        for summary in &mut summaries {
            summary.largest_scaled = self.judge.largest_scaled;
        }
        summaries
    }
}

/// A result of the real run, which this does not keep alive.
pub struct Stored<B: Backend> {
    trace: Trace<Float<B>>,
    id: Option<TensorId>,
    dtype: DType,
}

impl<B: Backend> Stored<B> {
    /// Gives `tensor` a new trace.
    pub fn trace(tensor: &mut AmpTensor<B>) -> Self {
        Self {
            trace: tensor.trace.insert(Trace::default()).clone(),
            id: Observer::id_of(tensor.stored.get()),
            dtype: tensor.stored_dtype(),
        }
    }

    /// Its shadow is `tensor`, as the parameter with this index, or else as the loss scale.
    pub fn label(self, tensor: &AmpTensor<B>, parameter: Option<u32>, review: &mut Review) {
        let mut shadow = adopted::<B>(tensor.stored.get().clone(), PARAMETER, review);
        shadow.history.label(parameter);
        review.note_fault(&shadow.history);
        _ = self.trace.set(shadow);
    }
}

/// The shadow of a tensor that comes from outside the replay. `operation` is the first to see it.
fn adopted<B: Backend>(value: Float<B>, operation: &str, review: &mut Review) -> Shadow<Float<B>> {
    let (reference, judge) = (widened::<B>(value.clone()), review.judge.next());
    Shadow {
        history: judge.adopt(operation, &read::<B>(reference.clone())),
        reference,
        value,
        unrounded: None,
    }
}

enum Source<T> {
    Traced(Trace<T>),
    Outside(T),
}

/// A float operand of the real run.
pub struct Input<B: Backend> {
    source: Source<Float<B>>,
    mark: Mark,
    dtype: DType,
}

/// What an operation was given.
#[derive(Default)]
pub struct Inputs<B: Backend> {
    /// Its float tensors, in order.
    pub floats: Vec<Input<B>>,
    pub has_nan_scalar: bool,
}

/// What one more run of an operation gets in place of its float tensors.
pub struct Swap<B: Backend> {
    pub floats: std::vec::IntoIter<AmpTensor<B>>,
    /// The run is in f32.
    pub is_wide: bool,
}

/// An operand as an operation got it.
struct Seen<B: Backend> {
    reference: Float<B>,
    value: Float<B>,
    history: History,
    is_unrounded: bool,
}

impl<B: Backend> Input<B> {
    pub fn of(tensor: &AmpTensor<B>) -> Self {
        let outside = || Source::Outside(tensor.stored.get().clone());
        Self {
            source: tensor.trace.clone().map_or_else(outside, Source::Traced),
            mark: tensor.mark,
            dtype: tensor.stored_dtype(),
        }
    }

    fn seen(&self, operation: &str, takes_rounded: bool, review: &mut Review) -> Seen<B> {
        let outside;
        let shadow = match &self.source {
            Source::Traced(trace) => trace.get().expect("a tensor of an earlier replay was used"),
            Source::Outside(value) => {
                outside = adopted::<B>(value.clone(), operation, review);
                &outside
            }
        };
        let mut seen = Seen::<B> {
            reference: shadow.reference.clone(),
            value: shadow.value.clone(),
            history: shadow.history.clone(),
            is_unrounded: shadow.unrounded.is_some() && !takes_rounded,
        };
        if !seen.is_unrounded {
            seen.value = in_type::<B>(seen.value, self.dtype);
        }
        if let Some(origin) = shadow.unrounded.as_ref().filter(|_| takes_rounded) {
            let [values, reference] = read_both::<B>([&seen.value, &seen.reference]);
            let call = Call {
                operation: origin.operation,
                inputs: &origin.inputs,
                has_nan_scalar: false,
                is_f16: self.dtype == DType::F16,
                sums: true,
                values: &values,
                reference: &reference,
            };
            review.judge.count(&call);
            let mut unrounded = || read::<B>(shadow.value.clone());
            let rounded = origin.judge.judge(&call, &mut unrounded);
            seen.history = History {
                fault: seen.history.fault.or(rounded.fault.clone()),
                suspect: seen.history.suspect.or(rounded.suspect.clone()),
                ..rounded
            };
        }
        review.note_fault(&seen.history);
        seen
    }
}

type Again<B> = Box<dyn Fn(&mut Swap<B>) -> Vec<AmpTensor<B>>>;

/// An entry of the journal.
pub struct Operation<B: Backend> {
    pub name: &'static str,
    pub inputs: Inputs<B>,
    pub again: Again<B>,
}

impl<B: Backend> Operation<B> {
    fn run(&self, floats: Vec<AmpTensor<B>>, is_wide: bool) -> Vec<Float<B>> {
        let floats = floats.into_iter();
        let results = (self.again)(&mut Swap { floats, is_wide }).into_iter();
        results.map(|it| it.stored.take()).collect()
    }

    fn run_in_f32(&self, floats: impl Iterator<Item = Float<B>>) -> Vec<Float<B>> {
        let run = |floats: Vec<Float<B>>| -> Vec<_> {
            // Inside an f32 region, autocast leaves it alone.
            let wide = |it| AmpTensor::new(it, Mark::new(Precision::F32, Form::Plain, 1));
            let results = self.run(floats.into_iter().map(wide).collect(), true);
            results.into_iter().map(widened::<B>).collect()
        };
        let floats: Vec<_> = floats.map(widened::<B>).collect();
        let is_affine = is_product(self.name) && self.name != "attention";
        match is_affine && may_use_tf32::<B>(&floats) {
            true => without_tf32::<B>(floats, run),
            false => run(floats),
        }
    }

    /// Fills in the shadows of its `results`.
    pub fn follow(self, results: Vec<Stored<B>>, review: &mut Review) {
        let (name, floats) = (self.name, &self.inputs.floats);
        // The names of custom operations begin with their crate's.
        let takes_rounded = is_product(name) || name.contains("::");
        let seen = |input: &Input<B>| input.seen(name, takes_rounded, review);
        let inputs: Vec<_> = floats.iter().map(seen).collect();
        let values = || inputs.iter().map(|it| it.value.clone());
        let reference = |(at, it): (usize, &Seen<B>)| match is_branch(name, at) {
            true => it.value.clone(),
            false => it.reference.clone(),
        };
        let references = self.run_in_f32(inputs.iter().enumerate().map(reference));

        let is_wide =
            |it: &Stored<B>| !takes_rounded && it.id.is_some_and(|id| review.observer.is_wide(id));
        let is_wide: Vec<_> = results.iter().map(is_wide).collect();
        let ran_in_f32 = is_wide.contains(&true) || inputs.iter().any(|it| it.is_unrounded);
        let mut local = ran_in_f32.then(|| self.run_in_f32(values()));
        let own = local.clone().unwrap_or_else(|| {
            let marked = |(value, input): (_, &Input<B>)| AmpTensor::new(value, input.mark);
            self.run(values().zip(floats).map(marked).collect(), false)
        });

        let histories: Vec<_> = inputs.iter().map(|it| it.history.clone()).collect();
        let most = values().map(|value| value.shape().num_elements()).max();
        let outcomes = results.into_iter().zip(own).zip(references);
        for (at, ((result, value), mut reference)) in outcomes.enumerate() {
            let value = match is_wide[at] {
                true => value,
                false => in_type::<B>(value, result.dtype),
            };
            let [numbers, mut expected] = read_both::<B>([&value, &reference]);
            if let ("float_mask_fill", [input]) = (name, &inputs[..])
                && !input.history.is_scaled
                && let Some(clamped) = clamped(input, &numbers)
            {
                (expected, reference) = (read::<B>(clamped.clone()), clamped);
            }
            let call = Call {
                operation: name,
                inputs: &histories,
                has_nan_scalar: self.inputs.has_nan_scalar,
                is_f16: value.dtype() == DType::F16,
                sums: Some(numbers.len()) < most || is_product(name),
                reference: &expected,
                values: &numbers,
            };
            let mut on_own_inputs = || {
                let all = local.get_or_insert_with(|| self.run_in_f32(values()));
                read::<B>(all[at].clone())
            };
            let judge = review.judge.count(&call);
            let history = judge.judge(&call, &mut on_own_inputs);
            review.note_fault(&history);
            let unrounded = is_wide[at].then(|| Origin {
                operation: name,
                inputs: histories.clone(),
                judge,
            });
            _ = result.trace.set(Shadow {
                reference,
                value,
                history,
                unrounded,
            });
        }
    }
}

/// Autodiff turns a clamp into a mask and a fill. If `result` is such a clamp of `input`, this is the same of its reference. A
/// clamp does not jump, and under the input's mask the reference would hide a probability that has been rounded to its bound.
fn clamped<B: Backend>(input: &Seen<B>, result: &[f32]) -> Option<Float<B>> {
    let (reference, values) = (input.reference.clone(), read::<B>(input.value.clone()));
    let pairs = || values.iter().copied().zip(result.iter().copied());
    let (_, bound) = pairs().find(|(before, after)| before != after)?;
    if pairs().all(|(before, after)| before.max(bound) == after) {
        return Some(B::float_clamp_min(reference, bound.into()));
    }
    let is_ceiling = pairs().all(|(before, after)| before.min(bound) == after);
    is_ceiling.then(|| B::float_clamp_max(reference, bound.into()))
}

/// Whether the operation jumps with this input, so that the least rounding could take its reference elsewhere.
fn is_branch(operation: &str, input: usize) -> bool {
    match operation.trim_start_matches("float_") {
        "relu_backward" => input == 0,
        "max_pool1d_with_indices_backward" | "max_pool2d_with_indices_backward" => input == 0,
        "sign" | "round" | "floor" | "ceil" | "trunc" | "remainder" | "remainder_scalar" => true,
        _ => false,
    }
}
