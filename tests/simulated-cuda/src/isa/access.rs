//! Loads, stores and atomics. Every access takes effect at once, so ordering and caching need no work.

use super::{Action, Decoder, Format, Type, unknown};
use crate::Result;
use crate::machine::{WARP, Warp, lanes};
use crate::memory::{LOCAL, PARAMS, SHARED};
use crate::ptx::{Operand, Register};

const WITHOUT_EFFECT: [&str; 19] = [
    "nc", "ca", "cg", "cs", "cv", "lu", "wb", "wt", "volatile", "weak", "relaxed", "acquire",
    "release", "acq_rel", "sc", "cta", "gpu", "gl", "sys",
];

/// An address operand.
#[derive(Clone, Copy)]
pub struct Place {
    pub base: Register,
    pub offset: u64,
    /// Where its space lies among the generic addresses, or 0.
    pub window: u64,
}

impl Place {
    #[inline]
    pub fn of(self, warp: &Warp, lane: usize) -> u64 {
        let address = warp.registers[self.base][lane].wrapping_add(self.offset);
        match self.window {
            0 => address,
            // The register may have 32 bits.
            window => window + u64::from(address as u32),
        }
    }
}

/// Takes the modifier that names a space, for [`Place::window`].
pub fn take_window(it: &mut Decoder) -> u64 {
    match it.choice(&["global", "const", "shared", "shared::cta", "local", "param"]) {
        Some("shared" | "shared::cta") => SHARED,
        Some("local") => LOCAL,
        Some("param") => PARAMS,
        _ => 0,
    }
}

pub fn decode(it: &mut Decoder) -> Result<Action> {
    while it.choice(&WITHOUT_EFFECT).is_some() {}
    if matches!(it.name, "fence" | "membar") {
        return Ok(Box::new(|_, _| Ok(())));
    }
    let window = take_window(it);
    let kind = it.only_type()?;
    if it.name == "cvta" {
        let shift = if it.flag("to") {
            window.wrapping_neg()
        } else {
            window
        };
        return it.map(move |[address]| address.wrapping_add(shift));
    }

    let (mut place, mut registers) = (None, Vec::new());
    for operand in it.operands {
        registers.extend(operand.registers().into_iter().flatten());
        if let Operand::Address(base, offset) = *operand {
            place = Some(Place {
                base,
                offset,
                window,
            });
        }
    }
    let count = match it.choice(&["v2", "v4"]) {
        Some("v2") => 2,
        Some(_) => 4,
        None => 1,
    };
    let fits = registers.len() == count && count * kind.bytes() <= 16;
    match (it.name, place, kind.bytes()) {
        ("atom" | "red", Some(place), _) if count == 1 => atomic(it, kind, place, registers),
        ("ld" | "st", Some(place), 1) if fits => Ok(transfer::<1>(it, kind, place, registers)),
        ("ld" | "st", Some(place), 2) if fits => Ok(transfer::<2>(it, kind, place, registers)),
        ("ld" | "st", Some(place), 4) if fits => Ok(transfer::<4>(it, kind, place, registers)),
        ("ld" | "st", Some(place), 8) if fits => Ok(transfer::<8>(it, kind, place, registers)),
        _ => unknown(),
    }
}

#[inline]
pub fn read(bytes: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(word)
}

/// A load or a store of values of `SIZE` bytes.
fn transfer<const SIZE: usize>(
    it: &Decoder,
    kind: Type,
    place: Place,
    registers: Vec<Register>,
) -> Action {
    let len = SIZE * registers.len();
    if it.name == "st" {
        return Box::new(move |warp, mask| {
            for lane in lanes(mask) {
                let mut values = [0; 4];
                for (value, register) in values.iter_mut().zip(&registers) {
                    *value = warp.registers[*register][lane];
                }
                let bytes = warp.bytes(lane, place.of(warp, lane), len, true)?;
                for (to, value) in bytes.chunks_exact_mut(SIZE).zip(values) {
                    to.copy_from_slice(&value.to_le_bytes()[..SIZE]);
                }
            }
            Ok(())
        });
    }
    Box::new(move |warp, mask| {
        let bases = &warp.registers[place.base];
        let uniform = place.window == PARAMS && mask == !0 && *bases == [bases[0]; WARP];
        for lane in lanes(if uniform { 1 } else { mask }) {
            let bytes = warp.bytes(lane, place.of(warp, lane), len, false)?;
            let mut values = [0; 4];
            for (value, from) in values.iter_mut().zip(bytes.chunks_exact(SIZE)) {
                *value = kind.extend(read(from));
            }
            for (register, value) in registers.iter().zip(values) {
                match uniform {
                    true => warp.registers[*register] = [value; WARP],
                    false => warp.registers[*register][lane] = value,
                }
            }
        }
        Ok(())
    })
}

fn atomic(it: &mut Decoder, kind: Type, place: Place, registers: Vec<Register>) -> Result<Action> {
    type Change = Box<dyn Fn(u64, u64, u64) -> u64 + Send + Sync>;
    let less = move |a: u64, b: u64| match kind {
        Type::Signed(_) => (a as i64) < (b as i64),
        _ => a < b,
    };
    let sum = |format: Format, a, b| format.nearest(format.value(a) + format.value(b));
    it.flag("noftz");
    let name = it.choice(&["add", "min", "max", "and", "or", "xor", "exch", "cas"]);
    let change: Change = match (name, kind) {
        // In global memory it flushes subnormals.
        (Some("add"), Type::Float(to @ Format::F32)) if place.window != SHARED => {
            Box::new(move |old, a, _| to.flushed(sum(to, to.flushed(old), to.flushed(a))))
        }
        (Some("add"), Type::Float(format)) => Box::new(move |old, a, _| sum(format, old, a)),
        (Some("add"), Type::Pair(format)) => {
            Box::new(move |old, a, _| sum(format, old, a) | sum(format, old >> 16, a >> 16) << 16)
        }
        (None, _) | (_, Type::Float(_) | Type::Pair(_)) => return unknown(),
        (Some("add"), _) => Box::new(|old, a, _| old.wrapping_add(a)),
        (Some("min"), _) => Box::new(move |old, a, _| if less(a, old) { a } else { old }),
        (Some("max"), _) => Box::new(move |old, a, _| if less(old, a) { a } else { old }),
        (Some("and"), _) => Box::new(|old, a, _| old & a),
        (Some("or"), _) => Box::new(|old, a, _| old | a),
        (Some("xor"), _) => Box::new(|old, a, _| old ^ a),
        (Some("exch"), _) => Box::new(|_, a, _| a),
        (Some(_), _) => Box::new(|old, a, b| if old == a { b } else { old }),
    };
    let (result, operands) = match (it.name, name, &registers[..]) {
        ("atom", Some("cas"), &[result, a, b]) => (Some(result), [a, b]),
        (_, Some("cas"), _) => return unknown(),
        ("atom", _, &[result, a]) => (Some(result), [a, a]),
        ("red", _, &[a]) => (None, [a, a]),
        _ => return unknown(),
    };
    Ok(Box::new(move |warp, mask| {
        for lane in lanes(mask) {
            let [a, b] = operands.map(|it| kind.extend(warp.registers[it][lane]));
            let bytes = warp.bytes(lane, place.of(warp, lane), kind.bytes(), true)?;
            let old = kind.extend(read(bytes));
            bytes.copy_from_slice(&change(old, a, b).to_le_bytes()[..kind.bytes()]);
            if let Some(result) = result {
                warp.registers[result][lane] = old;
            }
        }
        Ok(())
    }))
}
