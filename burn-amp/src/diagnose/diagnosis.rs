//! Where a value that is not finite began.

use std::fmt;

use super::note::{Account, Event, Pass};

/// Why an operation's result was not finite.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// The batch, or a constant, was not finite.
    BadInput,
    /// A weight or a running statistic was not.
    BadWeight,
    /// In f32 it is finite for the same inputs.
    Overflow,
    /// Its inputs had been rounded, as to zero. With f32's inputs it is finite.
    Rounding,
    /// It is not finite in f32 either, as for 0/0 or the logarithm of a negative number.
    InvalidOperation,
}

/// The first operation of a replay whose result was not finite and reached the loss or a gradient. It prints as a
/// few sentences, with what to do.
#[derive(Clone, Debug)]
pub struct Diagnosis(pub(crate) Account);

impl Diagnosis {
    /// The pass that it is in. If that is the backward pass, the loss was finite.
    pub fn pass(&self) -> Pass {
        self.0.note.pass
    }

    /// Why it failed.
    pub fn origin(&self) -> Origin {
        match self.0.note.event {
            Event::BadInput | Event::Mask => Origin::BadInput,
            Event::BadWeight => Origin::BadWeight,
            Event::Overflow => Origin::Overflow,
            Event::RoundedInputs => Origin::Rounding,
            _ => Origin::InvalidOperation,
        }
    }

    /// Its name in Burn's backend traits, without `float_`.
    pub fn operation(&self) -> &str {
        self.0.operation()
    }

    /// The path of the parameter that it reads, or else of the nearest one before it.
    pub fn parameter(&self) -> Option<&str> {
        self.0.path.as_deref()
    }

    /// The largest size of a finite value among its inputs.
    pub fn largest_input(&self) -> f32 {
        self.0.note.largest_input
    }

    /// The largest size of its result in f32 for the same inputs, if that is finite.
    pub fn largest_in_f32(&self) -> Option<f32> {
        (self.origin() == Origin::Overflow).then_some(self.0.note.in_f32)
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.pass(), self.0)
    }
}
