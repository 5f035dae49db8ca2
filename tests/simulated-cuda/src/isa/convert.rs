//! Moves, selections and conversions.

use rustc_apfloat::Round;

use super::rounding::{self, Limits, NEAREST};
use super::{Action, Decoder, Format, Type, unknown};
use crate::Result;
use crate::ptx::Operand;

pub fn decode(it: &mut Decoder) -> Result<Action> {
    match (it.name, &it.types[..]) {
        ("selp", [_]) => it.map(|[a, b, choice]| if choice & 1 == 1 { a } else { b }),
        ("mov", &[kind]) => match it.operands {
            [Operand::List(parts), _] if parts.len() == 2 => unpack::<2>(it, kind),
            [Operand::List(_), _] => unpack::<4>(it, kind),
            [_, Operand::List(parts)] if parts.len() == 2 => pack::<2>(it, kind),
            [_, Operand::List(_)] => pack::<4>(it, kind),
            _ => it.map(|[value]| value),
        },
        ("cvt", &[to, from]) => convert(it, to, from),
        _ => unknown(),
    }
}

fn pack<const PARTS: usize>(it: &Decoder, whole: Type) -> Result<Action> {
    let bits = whole.bits() / PARTS as u32;
    let append = move |all: u64, part: u64| all << bits | Type::Unsigned(bits).extend(part);
    it.map(move |parts: [u64; PARTS]| parts.into_iter().rfold(0, append))
}

fn unpack<const PARTS: usize>(it: &Decoder, whole: Type) -> Result<Action> {
    let bits = whole.bits() as usize / PARTS;
    it.map_to::<PARTS, 1>(move |[all]| std::array::from_fn(|at| all >> (at * bits)))
}

fn convert(it: &mut Decoder, to: Type, from: Type) -> Result<Action> {
    let integer = move |bits: u64| match from {
        Type::Signed(_) => i128::from(from.extend(bits) as i64),
        _ => i128::from(from.extend(bits)),
    };
    let clamped = move |value: i128| match to {
        Type::Signed(bits) => value.clamp(-1 << (bits - 1), (1 << (bits - 1)) - 1) as u64,
        _ => value.clamp(0, (1 << to.bits()) - 1) as u64,
    };
    match (to, from) {
        (Type::Tf32, Type::Float(Format::F32)) if it.flag("rna") => {
            it.map(|[bits]| super::matrix::to_tf32(bits))
        }
        (Type::Predicate | Type::Tf32, _) | (_, Type::Predicate | Type::Pair(_) | Type::Tf32) => {
            unknown()
        }
        (Type::Pair(to), Type::Float(from)) => {
            let one = between_floats(it, to, from)?;
            it.map(move |[high, low]| one(high) << 16 | one(low))
        }
        (Type::Float(to), Type::Float(from)) => {
            let one = between_floats(it, to, from)?;
            it.map(move |[value]| one(value))
        }
        (_, Type::Float(from)) => {
            let limits = Limits::take(it);
            let Some(mode) = rounding::take(it, rounding::TO_INTEGER) else {
                return unknown();
            };
            // The manual's one exception to "NaN becomes 0".
            let wide = from == Format::F64 || to.bits() == 64;
            let nan = u64::from(wide) << (to.bits() - 1);
            it.map(move |[bits]| match limits.operand(from, bits) {
                value if value.is_nan() => nan,
                value => clamped(whole(value, mode) as i128),
            })
        }
        (Type::Float(to), _) => match rounding::take(it, rounding::TO_FLOAT) {
            Some(mode) => it.map(move |[bits]| to.integer(integer(bits), mode)),
            None => unknown(),
        },
        (Type::Pair(_), _) => unknown(),
        _ if it.flag("sat") => it.map(move |[bits]| clamped(integer(bits))),
        _ => it.map(move |[bits]| to.extend(from.extend(bits))),
    }
}

fn between_floats(
    it: &mut Decoder,
    to: Format,
    from: Format,
) -> Result<impl Fn(u64) -> u64 + use<>> {
    let limits = Limits::take(it);
    if limits.flush && (to, from) != (Format::F32, Format::F32) {
        return unknown();
    }
    let to_whole = rounding::take(it, rounding::TO_INTEGER);
    let mode = rounding::take(it, rounding::TO_FLOAT).unwrap_or(NEAREST);
    Ok(move |bits| {
        let value = limits.operand(from, bits);
        let value = to_whole.map_or(value, |mode| whole(value, mode));
        limits.result(to, to.rounded(value, mode))
    })
}

fn whole(value: f64, mode: Round) -> f64 {
    match mode {
        Round::TowardZero => value.trunc(),
        Round::TowardNegative => value.floor(),
        Round::TowardPositive => value.ceil(),
        _ => value.round_ties_even(),
    }
}
