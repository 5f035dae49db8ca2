//! What a server has seen in a replay, and how that is put into words.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::dtype::Precision;

/// The part of a training step that an operation belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Pass {
    /// From the inputs to the loss.
    Forward,
    /// From the loss to the gradients.
    Backward,
}

impl fmt::Display for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Forward => "forward",
            Self::Backward => "backward",
        })
    }
}

/// What an operation has done.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    // Its result is not finite.
    BadInput,
    BadWeight,
    /// It wrote minus infinity, which a softmax takes in its stride.
    Mask,
    /// It made NaN or infinity of such a mask.
    AllMasked,
    /// In f32 it is finite for the same inputs.
    Overflow,
    /// It is not, but it is for the inputs that f32 has.
    RoundedInputs,
    Invalid,

    // Its result is finite and wrong.
    /// For the same inputs.
    Inexact,
    /// The same, because it is too small for f16.
    Underflow,
    /// It ends a long chain of additions.
    LongSum,
    /// It is much further from f32's than its inputs are.
    Amplified,
    /// The same to a lesser degree, or in a sum. Sound models have those too.
    Cancelled,
}

/// One operation that went wrong.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Note {
    /// Operations are numbered as they run.
    pub order: u32,
    pub operation: String,
    pub pass: Pass,
    pub event: Event,
    /// The index of the nearest parameter before it.
    pub parameter: Option<u32>,
    /// It reads that parameter itself.
    pub is_direct: bool,
    /// Its result grows with the loss scale.
    pub is_scaled: bool,
    pub gave_nan: bool,
    pub largest_input: f32,
    /// The largest result in f32, for the same inputs.
    pub in_f32: f32,
    /// Relative, of its own making.
    pub error: f32,
}

/// What has become of the loss or of a gradient.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    /// The norm of f32's values, and of the difference from them.
    pub norm: f64,
    pub gap: f64,
    /// Where its values that are not finite began.
    pub fault: Option<Note>,
    /// The operation that most of the difference comes from, unless that is only rounding.
    pub suspect: Option<Note>,
    /// The largest value of the whole replay that grows with the loss scale and is held in f16, as f32 has it.
    pub largest_scaled: f32,
}

/// A [`Summary`] travels in this many integers, a byte to each.
pub const SUMMARY_WORDS: usize = 256;
/// Longer names of operations are cut, so that it fits.
pub const NAME_BYTES: usize = 64;

/// How far a result may be from f32's: some twenty units in the last place of f16, and ten of bf16.
pub fn tolerance(precision: Precision) -> f32 {
    match precision {
        Precision::Bf16 => 0.08,
        _ => 0.02,
    }
}

/// A note, with what the client knows.
#[derive(Clone, Debug)]
pub struct Account {
    pub note: Note,
    pub path: Option<String>,
    pub precision: Precision,
    pub autocast: bool,
}

/// With three digits or more, as people write it.
fn number(value: f32) -> String {
    match value {
        0.0 => "0".to_owned(),
        0.01..100.0 => format!("{value:.2}"),
        100.0..1e7 => format!("{value:.0}"),
        _ => format!("{value:.2e}"),
    }
}

pub fn percent(share: f32) -> String {
    match share {
        ..10.0 => format!("{:.0}%", 100.0 * share),
        _ => "far".to_owned(),
    }
}

impl Account {
    pub fn operation(&self) -> &str {
        self.note.operation.trim_start_matches("float_")
    }

    fn subject(&self) -> String {
        let name = self.operation();
        match (&self.path, self.note.is_direct, self.note.pass) {
            (None, _, Pass::Backward) => format!("`{name}`"),
            (None, ..) => format!("`{name}`, before any parameter,"),
            (Some(path), true, _) => format!("`{name}` with {path}"),
            (Some(path), false, Pass::Forward) => format!("`{name}` after {path}"),
            (Some(path), false, _) => format!("`{name}` near {path}"),
        }
    }

    /// What to do about an operation that f32 gets right.
    fn remedy(&self) -> String {
        let (event, is_scaled) = (self.note.event, self.note.is_scaled);
        let own = match event {
            Event::Underflow if is_scaled => "Raise the loss scale, or ",
            Event::Overflow if is_scaled => "Lower `min_scale`, or ",
            _ => "",
        };
        let keep = if own.is_empty() { "Keep" } else { "keep" };
        let how = match self.autocast {
            true => "`enter_f32` and `leave_f32`",
            false => "casts, and `with_f32_group` for any weights",
        };
        let other = match (event, self.precision) {
            (Event::Overflow | Event::Underflow, Precision::F16) => ", or use bf16",
            _ => "",
        };
        // A cast back to half would overflow in its turn.
        let is_too_large =
            self.note.in_f32 > self.precision.largest() && self.note.pass == Pass::Forward;
        let what = match event {
            _ if is_too_large && self.path.is_none() => {
                return format!("Scale the input down{other}.");
            }
            _ if is_too_large => "the model in f32 from there to the next norm",
            Event::Amplified | Event::Cancelled | Event::RoundedInputs => {
                "it and the steps that lead to it in f32"
            }
            _ => "that layer in f32",
        };
        format!("{own}{keep} {what}, with {how}{other}.")
    }

    fn misuse(&self) -> &'static str {
        match (self.operation(), self.note.pass) {
            (_, Pass::Backward) => {
                "The slope of a root, a logarithm or a quotient is infinite at zero: add a small number under it."
            }
            ("burn_amp::cross_entropy", _) => {
                "A target is no class: it must be below the number of classes, or be a pad token or -100."
            }
            ("log" | "log1p", _) => {
                "It is the logarithm of zero or less: clamp its input, or use `log_softmax` or `log_sigmoid`."
            }
            ("sqrt" | "powf" | "powf_scalar", _) => {
                "It is the root of a negative number, or too large: clamp its input."
            }
            ("div" | "div_scalar" | "recip" | "remainder", _) => {
                "It divides by zero: add a small number to the divisor."
            }
            _ => {
                "Clamp its input to where it is defined, or lower the learning rate if that has grown."
            }
        }
    }
}

impl fmt::Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (note, half, subject) = (&self.note, self.precision, self.subject());
        let value = if note.gave_nan { "NaN" } else { "infinity" };
        let (inputs, wide) = (number(note.largest_input), number(note.in_f32));
        let finite =
            format!("{subject} gave {value}. Its inputs were finite and at most {inputs} in size");
        let (remedy, error, limit) = (self.remedy(), percent(note.error), number(half.largest()));
        let path = self.path.as_deref().unwrap_or_default();
        f.write_str(&match note.event {
            Event::BadInput | Event::Mask => format!(
                "{subject} was given {value}, so the batch or a constant is bad. Repair or drop those samples."
            ),
            Event::BadWeight => {
                format!("the weight {path} holds {value}. Load weights from before it did.")
            }
            Event::AllMasked => format!(
                "{subject} made {value} of a mask's minus infinity, as when a whole row is masked. Leave a position \
                 of each row open, or mask with -1e4."
            ),
            Event::Overflow if note.in_f32 > half.largest() => format!(
                "{finite}; in f32 the result is {wide}, which is past {half}'s {limit}. {remedy}"
            ),
            Event::Overflow => format!(
                "{finite}; in f32 the result is at most {wide}, but a step towards it leaves {half}'s range. {remedy}"
            ),
            Event::RoundedInputs => format!(
                "{finite}, but had been rounded in {half}, as a small number is to 0 and a probability to 1. In f32 it \
                 is finite. {remedy}"
            ),
            Event::Invalid => format!("{finite}, and f32 fails too. {}", self.misuse()),
            Event::Inexact => format!(
                "{subject} is {error} off in {half} for the same inputs, as when a long sum stops growing. {remedy}"
            ),
            Event::LongSum => format!(
                "{subject} is part of a long chain of additions in {half}, whose sum has stopped growing. Sum in f32, \
                 and cast a weight that is used many times to f32 first."
            ),
            Event::Cancelled => format!(
                "{subject} adds terms that nearly cancel, which leaves mostly their rounding in {half}. {remedy}"
            ),
            Event::Underflow => format!(
                "{subject} gives values of at most {wide}, which lose their digits in {half}. {remedy}"
            ),
            Event::Amplified => format!(
                "{subject} is {error} off, since it magnifies how its inputs were rounded in {half}, as when an epsilon \
                 vanishes or a probability becomes 1. {remedy}"
            ),
        })
    }
}
