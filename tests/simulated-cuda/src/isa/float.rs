//! Arithmetic on floats, and on pairs of halves.
//!
//! It computes in f64. For the four basic operations and the root, rounding that again gives the
//! correctly rounded result of each narrower format. An approximate instruction is as good as exact.

use super::rounding::{self, Limits, NEAREST};
use super::{Action, Comparison, Decoder, Format, Type, unknown};
use crate::Result;
use crate::settings::SETTINGS;

#[derive(Clone, Copy)]
struct Shape {
    format: Format,
    pair: bool,
    limits: Limits,
}

impl Shape {
    /// `compute` gives the bits of the result.
    fn map<const IN: usize>(
        self,
        it: &Decoder,
        compute: impl Fn(Format, [f64; IN]) -> u64 + Copy + Send + Sync + 'static,
    ) -> Result<Action> {
        let Self { format, limits, .. } = self;
        let one = move |bits: [u64; IN]| {
            let values = bits.map(|it| limits.operand(format, it));
            limits.result(format, compute(format, values))
        };
        if self.pair {
            it.map(move |words| one(words) | one(words.map(|it| it >> 16)) << 16)
        } else if format == Format::F32 && limits == Limits::NONE {
            // The common case, in a loop with no choices left in it.
            it.map(move |bits| compute(Format::F32, bits.map(|it| Format::F32.value(it))))
        } else {
            it.map(one)
        }
    }

    fn nearest<const IN: usize>(
        self,
        it: &Decoder,
        compute: impl Fn([f64; IN]) -> f64 + Copy + Send + Sync + 'static,
    ) -> Result<Action> {
        self.map(it, move |format, values| format.nearest(compute(values)))
    }
}

pub fn decode(it: &mut Decoder, format: Format, pair: bool) -> Result<Action> {
    let limits = Limits::take(it);
    let shape = Shape {
        format,
        pair,
        limits,
    };
    if matches!(it.name, "set" | "setp") {
        return compare(it, shape);
    }
    it.only_type()?;
    let mode = rounding::take(it, rounding::TO_FLOAT).unwrap_or(NEAREST);
    if mode != NEAREST {
        let names = ["add", "sub", "mul", "div", "fma"];
        return match names.into_iter().find(|name| *name == it.name) {
            Some("fma") => shape.map(it, move |format, all| format.exactly("fma", all, mode)),
            Some(name) => shape.map(it, move |to, [a, b]| to.exactly(name, [a, b, 0.0], mode)),
            None => unknown(),
        };
    }

    let signs = format.sign() | if pair { format.sign() << 16 } else { 0 };
    match (it.name, it.choice(&["approx", "full"])) {
        ("add", None) => shape.nearest(it, |[a, b]| a + b),
        ("sub", None) => shape.nearest(it, |[a, b]| a - b),
        ("mul", None) if SETTINGS.finite_math && format == Format::F32 => {
            shape.nearest(it, |[a, b]| if (a * b).is_finite() { a * b } else { 0.0 })
        }
        ("mul", None) => shape.nearest(it, |[a, b]| a * b),
        ("fma" | "mad", None) => shape.map(it, Format::fused),
        // It multiplies by a reciprocal, which is zero for the largest divisors.
        ("div", Some("approx")) => shape.nearest(it, |[a, b]| match b.abs() > 2f64.powi(126) {
            true => a * 0f64.copysign(b),
            false => a / b,
        }),
        ("div", _) => shape.nearest(it, |[a, b]| a / b),
        ("rcp", _) => shape.nearest(it, |[a]| a.recip()),
        ("sqrt", _) => shape.nearest(it, |[a]| a.sqrt()),
        ("rsqrt", Some(_)) => shape.nearest(it, |[a]| a.sqrt().recip()),
        ("ex2", Some(_)) => shape.nearest(it, |[a]| a.exp2()),
        ("lg2", Some(_)) => shape.nearest(it, |[a]| a.log2()),
        ("sin", Some(_)) => shape.nearest(it, |[a]| a.sin()),
        ("cos", Some(_)) => shape.nearest(it, |[a]| a.cos()),
        ("tanh", Some(_)) => shape.nearest(it, |[a]| a.tanh()),
        ("neg", None) => shape.nearest(it, |[a]| -a),
        ("abs", None) => shape.nearest(it, |[a]| a.abs()),
        ("copysign", None) => it.map(move |[sign, size]| sign & signs | size & !signs),
        (name @ ("min" | "max"), None) => {
            let (least, keeps_nan) = (name == "min", it.flag("NaN"));
            shape.nearest(it, move |[a, b]| match (a.is_nan(), b.is_nan()) {
                (true, _) | (_, true) if keeps_nan => f64::NAN,
                (true, _) => b,
                (_, true) => a,
                // Negative zero is the smaller one.
                _ => [b, a][usize::from(a.total_cmp(&b).is_le() == least)],
            })
        }
        ("testp", None) => {
            let class: fn(f64) -> bool = match it.choice(&["finite", "infinite", "notanumber"]) {
                Some("finite") => f64::is_finite,
                Some("infinite") => f64::is_infinite,
                Some(_) => f64::is_nan,
                None => return unknown(),
            };
            it.map(move |[a]| class(format.value(a)).into())
        }
        _ => unknown(),
    }
}

fn compare(it: &mut Decoder, shape: Shape) -> Result<Action> {
    let Shape { format, limits, .. } = shape;
    let comparison = Comparison::take(it)?;
    let holds = move |[a, b]: [u64; 2]| {
        u64::from(comparison.holds(limits.operand(format, a), limits.operand(format, b)))
    };
    let upper = move |words: [u64; 2]| holds(words.map(|it| it >> 16));
    let truth = match (it.name, &it.types[..]) {
        ("setp", [_]) if shape.pair => return it.map_to(move |it| [holds(it), upper(it)]),
        ("setp", [_]) => 1,
        ("set", [Type::Float(to) | Type::Pair(to), _]) => to.nearest(1.0),
        ("set", [_, _]) if shape.pair => 0xffff,
        ("set", [_, _]) => u64::MAX,
        _ => return unknown(),
    };
    match shape.pair {
        true => it.map(move |it| (holds(it) * truth) | (upper(it) * truth) << 16),
        false => it.map(move |it| holds(it) * truth),
    }
}
