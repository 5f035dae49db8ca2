//! Arithmetic and logic on integers and predicates.

use super::{Action, Comparison, Decoder, Type, unknown};
use crate::Result;
use crate::ptx::{CARRY, Operand};

pub fn decode(it: &mut Decoder) -> Result<Action> {
    let kind = it.only_type()?;
    let sets_carry = it.flag("cc");
    if sets_carry || matches!(it.name, "addc" | "subc" | "madc") {
        return with_carry(it, kind, sets_carry);
    }
    // Each type has its own loops, which the compiler can then vectorize.
    macro_rules! typed {
        ($own:ty, $wide:ty) => {{
            const BITS: u32 = <$own>::BITS;
            let wide = |a: u64, b: u64| (a as $own as $wide).wrapping_mul(b as $own as $wide);
            match (it.name, it.choice(&["wide"])) {
                ("mul", Some(_)) => it.map(move |[a, b]| wide(a, b) as u64),
                ("mad", Some(_)) => it.map(move |[a, b, c]| c.wrapping_add(wide(a, b) as u64)),
                (_, Some(_)) => unknown(),
                ("mul", _) if it.flag("hi") => it.map(move |[a, b]| (wide(a, b) >> BITS) as u64),
                ("mad", _) if it.flag("hi") => {
                    it.map(move |[a, b, c]| c.wrapping_add((wide(a, b) >> BITS) as u64))
                }
                ("mul", _) if it.flag("lo") => {
                    it.map(|[a, b]| (a as $own).wrapping_mul(b as _) as u64)
                }
                ("mad", _) if it.flag("lo") => {
                    it.map(|[a, b, c]| c.wrapping_add((a as $own).wrapping_mul(b as _) as u64))
                }
                // The manual leaves division by zero unspecified, so it gives poison.
                ("div", _) => it.map(|[a, b]| match b as $own {
                    0 => u64::MAX,
                    b => (a as $own).wrapping_div(b) as u64,
                }),
                ("rem", _) => it.map(|[a, b]| match b as $own {
                    0 => u64::MAX,
                    b => (a as $own).wrapping_rem(b) as u64,
                }),
                ("min", _) => it.map(|[a, b]| (a as $own).min(b as _) as u64),
                ("max", _) => it.map(|[a, b]| (a as $own).max(b as _) as u64),
                ("shr", _) => it.map(|[a, by]| (a as $own).unbounded_shr(by as u32) as u64),
                ("setp", _) => {
                    let comparison = Comparison::take(it)?;
                    it.map(move |[a, b]| comparison.holds(a as $own, b as $own).into())
                }
                _ => any_width(it, kind),
            }
        }};
    }
    match kind {
        Type::Unsigned(16) => typed!(u16, u32),
        Type::Unsigned(32) => typed!(u32, u64),
        Type::Unsigned(64) => typed!(u64, u128),
        Type::Signed(16) => typed!(i16, i32),
        Type::Signed(32) => typed!(i32, i64),
        Type::Signed(64) => typed!(i64, i128),
        _ => any_width(it, kind),
    }
}

fn with_carry(it: &mut Decoder, kind: Type, sets: bool) -> Result<Action> {
    let (Type::Unsigned(bits), [Operand::Register(result), inputs @ ..]) = (kind, it.operands)
    else {
        return unknown();
    };
    let (name, half) = (it.name.trim_end_matches('c'), it.choice(&["lo", "hi"]));
    let takes = name != it.name;
    let outputs = Operand::List(vec![*result, CARRY]);
    let operands = [&[outputs, Operand::Register(CARRY)], inputs].concat();
    let extended = Decoder {
        name,
        modifiers: Vec::new(),
        types: Vec::new(),
        operands: &operands,
    };

    let wide = move |value: u64| u128::from(kind.extend(value));
    let taken = move |carry: u64| u128::from(takes && carry & 1 == 1);
    let split = move |all: u128, carry| {
        [
            all as u64,
            if sets {
                (all >> bits) as u64 & 1
            } else {
                carry
            },
        ]
    };
    match (name, half.map(|it| if it == "hi" { bits } else { 0 })) {
        ("add", None) => {
            extended.map_to(move |[carry, a, b]| split(wide(a) + wide(b) + taken(carry), carry))
        }
        ("sub", None) => extended.map_to(move |[carry, a, b]| {
            split(wide(a).wrapping_sub(wide(b) + taken(carry)), carry)
        }),
        ("mad", Some(shift)) => extended.map_to(move |[carry, a, b, c]| {
            let product = wide(((wide(a) * wide(b)) >> shift) as u64);
            split(product + wide(c) + taken(carry), carry)
        }),
        _ => unknown(),
    }
}

fn any_width(it: &mut Decoder, kind: Type) -> Result<Action> {
    let bits = kind.bits();
    let signed = matches!(kind, Type::Signed(_));
    match it.name {
        "add" => it.map(|[a, b]| a.wrapping_add(b)),
        "sub" => it.map(|[a, b]| a.wrapping_sub(b)),
        "neg" => it.map(|[a]| a.wrapping_neg()),
        "abs" => it.map(move |[a]| (kind.extend(a) as i64).unsigned_abs()),
        "and" => it.map(|[a, b]| a & b),
        "or" => it.map(|[a, b]| a | b),
        "xor" => it.map(|[a, b]| a ^ b),
        "not" => it.map(|[a]| !a),
        "shl" => it.map(|[a, by]| a.unbounded_shl(by as u32)),
        "popc" => it.map(move |[a]| kind.extend(a).count_ones().into()),
        "clz" => it.map(move |[a]| (kind.extend(a).leading_zeros() - (64 - bits)).into()),
        "brev" => it.map(move |[a]| a.reverse_bits() >> (64 - bits)),
        "bfind" if !signed => {
            let from_top = it.flag("shiftamt");
            it.map(move |[a]| match kind.extend(a).checked_ilog2() {
                None => u64::MAX,
                Some(at) if from_top => (bits - 1 - at).into(),
                Some(at) => at.into(),
            })
        }
        "bfe" => it.map(move |[a, start, len]| {
            let (start, len) = (start as u8 as u32, (len as u8 as u32).min(64));
            match (len, signed) {
                (0, _) => 0,
                (_, true) => {
                    Type::Signed(len).extend((kind.extend(a) as i64).unbounded_shr(start) as u64)
                }
                (_, false) => Type::Unsigned(len).extend(kind.extend(a).unbounded_shr(start)),
            }
        }),
        "bfi" => it.map(|[field, base, start, len]| {
            let start = start as u8 as u32;
            let mask = (!u64::MAX.unbounded_shl(len as u8 as u32)).unbounded_shl(start);
            base & !mask | field.unbounded_shl(start) & mask
        }),
        "shf" => {
            let (left, wraps) = match (it.choice(&["l", "r"]), it.choice(&["wrap", "clamp"])) {
                (Some(direction), Some(mode)) => (direction == "l", mode == "wrap"),
                _ => return unknown(),
            };
            it.map(move |[low, high, by]| {
                let by = if wraps {
                    by as u32 % 32
                } else {
                    (by as u32).min(32)
                };
                let both = joined(low, high);
                if left { both << by >> 32 } else { both >> by }
            })
        }
        "prmt" => it.map(|[low, high, selectors]| {
            let bytes = joined(low, high).to_le_bytes();
            let pick = |at: usize| {
                let selector = (selectors >> (4 * at)) as usize;
                let byte = bytes[selector & 7];
                match selector & 8 {
                    0 => byte,
                    _ => (byte as i8 >> 7) as u8,
                }
            };
            u32::from_le_bytes(std::array::from_fn(pick)).into()
        }),
        "lop3" => it.map(|[a, b, c, table]| {
            let rows = (0..8).filter(|row| table >> row & 1 == 1);
            let term = |value: u64, set: u64| if set == 0 { !value } else { value };
            rows.fold(0, |all, row| {
                all | term(a, row & 4) & term(b, row & 2) & term(c, row & 1)
            })
        }),
        _ => unknown(),
    }
}

fn joined(low: u64, high: u64) -> u64 {
    high << 32 | low & 0xffff_ffff
}
