//! Decides from an operation's values whether it has gone wrong, and hands the blame on to its result.

use std::sync::Arc;

use crate::diagnose::note::{Event, NAME_BYTES, Note, Pass};
use crate::dtype::Precision;

/// An operation magnifies rounding if its result is this many times further from f32's than its inputs are.
const MAGNIFIES: f32 = 8.0;

/// From this many times on, a sum counts as having cancelled.
const CANCELS: f32 = 3.0;
/// In place of an operation, where a parameter is first seen.
pub const PARAMETER: &str = "parameter";
/// A chain of this many additions that is wrong counts as one sum, though each rounds only a little.
const LONG_SUM: u32 = 128;

/// Where a tensor comes from, and how it has fared.
#[derive(Clone, Debug, Default)]
pub struct History {
    /// The index of the nearest parameter, and the number of the operation that read it.
    pub parameter: Option<(u32, u32)>,
    /// It is computed from parameters alone.
    pub is_weight: bool,
    /// It is computed from the loss scale.
    pub is_scaled: bool,
    /// How many additions in a row have made it.
    pub additions: u32,
    /// Among its finite values.
    pub largest: f32,
    /// Relative to its reference.
    pub error: f32,
    /// Where its values that are not finite began.
    pub fault: Option<Arc<Note>>,
    /// Where most of its error began, unless that is only rounding.
    pub suspect: Option<Arc<Note>>,
}

impl History {
    /// As the parameter with this index, or else as the loss scale.
    pub fn label(&mut self, parameter: Option<u32>) {
        (self.is_weight, self.is_scaled) = (parameter.is_some(), parameter.is_none());
        self.parameter = parameter.map(|index| (index, 0));
        if let Some(fault) = self.fault.as_mut().map(Arc::make_mut) {
            fault.parameter = parameter;
            if fault.event != Event::Mask {
                fault.event = Event::BadWeight;
            }
        }
    }
}

/// One result of one operation.
pub struct Call<'a> {
    pub operation: &'a str,
    pub inputs: &'a [History],
    pub has_nan_scalar: bool,
    pub is_f16: bool,
    /// Terms that cancel in it are only a weak sign of trouble.
    pub sums: bool,
    pub values: &'a [f32],
    pub reference: &'a [f32],
}

impl Call<'_> {
    fn is_scaled(&self) -> bool {
        self.inputs.iter().any(|it| it.is_scaled)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Judge {
    tolerance: f32,
    pub pass: Pass,
    order: u32,
    pub largest_scaled: f32,
}

fn largest(values: &[f32]) -> f32 {
    // As integers, which vector instructions can compare in any order.
    let magnitudes = values.iter().map(|value| value.abs().to_bits());
    let finite = magnitudes.map(|it| if it < f32::INFINITY.to_bits() { it } else { 0 });
    f32::from_bits(finite.fold(0, u32::max))
}

/// Whether every value is finite, or else minus infinity as in a mask.
fn is_mask(values: &[f32]) -> bool {
    values.iter().all(|it| *it < f32::INFINITY)
}

/// The norm of the difference, and that of `expected`. Where that is not finite, or both are a mask, nothing counts.
pub fn difference(actual: &[f32], expected: &[f32]) -> (f64, f64) {
    const LANES: usize = 8;
    let (mut gaps, mut norms, masked) = ([0.0; LANES], [0.0; LANES], -Precision::F16.largest());
    for (actual, expected) in actual.chunks(LANES).zip(expected.chunks(LANES)) {
        let sums = gaps.iter_mut().zip(&mut norms);
        for ((gap, norm), (&actual, &expected)) in sums.zip(actual.iter().zip(expected)) {
            let counts =
                expected.is_finite() & !((actual == f32::NEG_INFINITY) & (expected < masked));
            let [actual, expected] =
                [actual, expected].map(|it| f64::from(if counts { it } else { 0.0 }));
            *gap += (actual - expected).powi(2);
            *norm += expected.powi(2);
        }
    }
    let [gap, norm] = [gaps, norms].map(|it| it.iter().sum::<f64>().sqrt());
    (if gap.is_nan() { f64::INFINITY } else { gap }, norm)
}

fn relative_error(actual: &[f32], expected: &[f32]) -> f32 {
    let (gap, norm) = difference(actual, expected);
    (gap / norm.max(f64::MIN_POSITIVE)) as f32
}

/// Whether `wide` is finite wherever `values` is not, masks aside.
fn holds(wide: &[f32], values: &[f32]) -> bool {
    let mut failed = values.iter().zip(wide).filter(|pair| !pair.0.is_finite());
    failed.clone().any(|(_, wide)| wide.is_finite())
        && failed.all(|(value, wide)| wide.is_finite() || [*value, *wide] == [f32::NEG_INFINITY; 2])
}

impl Judge {
    pub fn new(tolerance: f32) -> Self {
        Self {
            tolerance,
            pass: Pass::Forward,
            order: 1,
            largest_scaled: 0.0,
        }
    }

    /// Takes a number for a note.
    pub fn next(&mut self) -> Self {
        self.order += 1;
        *self
    }

    pub fn count(&mut self, call: &Call) -> Self {
        if call.is_f16 && call.is_scaled() {
            self.largest_scaled = self.largest_scaled.max(largest(call.reference));
        }
        self.next()
    }

    /// The history of a tensor that was made outside the replay.
    pub fn adopt(&self, operation: &str, values: &[f32]) -> History {
        let call = Call {
            operation,
            inputs: &[],
            has_nan_scalar: false,
            is_f16: false,
            sums: false,
            values,
            reference: values,
        };
        self.judge(&call, &mut || values.to_vec())
    }

    /// `local` gives the result in f32 for the same inputs.
    pub fn judge(&self, call: &Call, local: &mut dyn FnMut() -> Vec<f32>) -> History {
        // In the backward pass, a saved activation says more about the place than a gradient does.
        let named = call.inputs.iter().rev().filter(|it| it.parameter.is_some());
        let nearest = named.max_by_key(|it| {
            let read = it.parameter.filter(|_| !it.is_weight).map(|(_, read)| read);
            (it.is_weight, !it.is_scaled, read)
        });
        let is_direct = nearest.is_some_and(|it| it.is_weight);
        let mut history = History {
            parameter: nearest
                .and_then(|it| it.parameter)
                .map(|(index, read)| (index, if is_direct { self.order } else { read })),
            is_weight: is_direct && call.inputs.iter().all(|it| it.is_weight),
            is_scaled: call.is_scaled(),
            additions: match call.operation {
                "float_add" | "float_sub" | "float_add_scalar" => {
                    1 + call.inputs.iter().map(|it| it.additions).max().unwrap_or(0)
                }
                _ => 0,
            },
            largest: largest(call.values),
            error: relative_error(call.values, call.reference),
            ..History::default()
        };
        let name = &call.operation[..call.operation.floor_char_boundary(NAME_BYTES)];
        let note = |event, local: &[f32], error| {
            Arc::new(Note {
                order: self.order,
                operation: name.to_owned(),
                pass: self.pass,
                event,
                parameter: history.parameter.map(|it| it.0),
                is_direct,
                is_scaled: history.is_scaled,
                gave_nan: call.values.iter().any(|it| it.is_nan()),
                largest_input: call.inputs.iter().map(|it| it.largest).fold(0.0, f32::max),
                in_f32: largest(local),
                error,
            })
        };

        let mut fault = None;
        if call.values.iter().any(|it| !it.is_finite()) {
            let faults = call.inputs.iter().filter_map(|it| it.fault.clone());
            fault = faults.min_by_key(|it| (it.event == Event::Mask, it.order));
            let is_masked =
                fault.as_ref().is_some_and(|it| it.event == Event::Mask) && !is_mask(call.values);
            let is_data = is_masked && (is_direct || history.parameter.is_none());
            let is_no_mask =
                |fault: &&mut Arc<Note>| is_data && fault.operation != "float_mask_fill";
            if let Some(mask) = fault.as_mut().filter(is_no_mask) {
                // No mask meets a weight, or comes before the first.
                Arc::make_mut(mask).event = match mask.operation.as_str() {
                    PARAMETER => Event::BadWeight,
                    _ => Event::BadInput,
                };
            } else if is_masked || fault.is_none() {
                let local = local();
                fault = Some(note(origin(call, &local, is_masked), &local, f32::INFINITY));
            }
        }

        let worst = call.inputs.iter().map(|it| it.error).fold(0.0, f32::max);
        let suspected = call.inputs.iter().filter(|it| it.suspect.is_some());
        let inherited = suspected.max_by(|a, b| a.error.total_cmp(&b.error));
        // An error that has sunk to that of rounding is to blame for nothing later.
        let still_counts = history.error > self.tolerance / 16.0;
        let mut suspect = inherited.and_then(|it| it.suspect.clone().filter(|_| still_counts));
        if history.error > self.tolerance / 2.0 {
            let local = local();
            let own = relative_error(call.values, &local);
            if own > self.tolerance / 2.0 && inherited.is_none_or(|it| own > it.error) {
                let event = match () {
                    () if own.is_infinite() => Event::Overflow,
                    () if call.is_f16 && largest(&local) < 16.0 * Precision::F16.smallest().0 => {
                        Event::Underflow
                    }
                    () => Event::Inexact,
                };
                suspect = Some(note(event, &local, own));
            } else if suspect.is_none()
                && history.additions >= LONG_SUM
                && history.error > self.tolerance
            {
                suspect = Some(note(Event::LongSum, &local, history.error));
            } else if inherited.is_none_or(|it| it.error <= self.tolerance / 2.0)
                && !call.sums
                && history.error > self.tolerance.max(MAGNIFIES * worst)
            {
                suspect = Some(note(Event::Amplified, &local, history.error));
            } else if suspect.is_none() && history.error > CANCELS * worst {
                suspect = Some(note(Event::Cancelled, &local, history.error));
            }
        }
        (history.fault, history.suspect) = (fault, suspect);
        history
    }
}

/// Why a result is not finite, when its inputs are, or hold only a mask.
fn origin(call: &Call, local: &[f32], is_masked: bool) -> Event {
    let name = call.operation.trim_start_matches("float_");
    let fills =
        call.inputs.is_empty() || ["mask_fill", "pad", "mul_scalar", "cast"].contains(&name);
    // A mask is often written as -1e9, which becomes minus infinity in f16.
    let mut pairs = local.iter().zip(call.values);
    let is_meant = pairs.all(|(wide, value)| value.is_finite() || *wide <= -1e6);
    match () {
        () if fills && is_meant && is_mask(call.values) => Event::Mask,
        () if holds(local, call.values) => Event::Overflow,
        () if call.inputs.is_empty() || call.has_nan_scalar => Event::BadInput,
        () if is_masked => Event::AllMasked,
        () if holds(call.reference, call.values) => Event::RoundedInputs,
        () => Event::Invalid,
    }
}
