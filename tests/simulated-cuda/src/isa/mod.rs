//! What each instruction does. Decoding gives a closure that does it for a warp.
//!
//! A decoder takes the modifiers that it understands, and an instruction with any left over is refused.
//! Registers have 64 bits, and an instruction reads only as many as its type has.

mod access;
mod convert;
mod float;
mod integer;
mod matrix;
mod rounding;
mod staging;
mod warp;

use crate::Result;
use crate::machine::{Mask, WARP, Warp, lanes};
use crate::ptx::{Operand, Register};

pub type Action = Box<dyn Fn(&mut Warp, Mask) -> Result<()> + Send + Sync>;

const UNKNOWN: &str = "it does not know this instruction";

fn unknown<T>() -> Result<T> {
    Err(UNKNOWN.into())
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    Predicate,
    /// Also the untyped ones, with their number of bits.
    Unsigned(u32),
    Signed(u32),
    Float(Format),
    /// Two halves in a word.
    Pair(Format),
    /// An f32 of which the tensor cores read 10 bits of the fraction.
    Tf32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    F16,
    Bf16,
    F32,
    F64,
}

impl Type {
    pub fn named(name: &str) -> Result<Self> {
        Ok(match (name, name.split_at_checked(1)) {
            ("pred", _) => Self::Predicate,
            ("f16", _) => Self::Float(Format::F16),
            ("bf16", _) => Self::Float(Format::Bf16),
            ("f32", _) => Self::Float(Format::F32),
            ("f64", _) => Self::Float(Format::F64),
            ("tf32", _) => Self::Tf32,
            ("f16x2", _) => Self::Pair(Format::F16),
            ("bf16x2", _) => Self::Pair(Format::Bf16),
            (_, Some((kind @ ("b" | "u" | "s"), bits @ ("8" | "16" | "32" | "64")))) => {
                let bits = bits.parse().unwrap_or_default();
                [Self::Unsigned(bits), Self::Signed(bits)][usize::from(kind == "s")]
            }
            _ => return Err(format!("it does not know the type `{name}`")),
        })
    }

    fn bits(self) -> u32 {
        match self {
            Self::Predicate => 1,
            Self::Unsigned(bits) | Self::Signed(bits) => bits,
            Self::Float(Format::F16 | Format::Bf16) => 16,
            Self::Float(Format::F32) | Self::Pair(_) | Self::Tf32 => 32,
            Self::Float(Format::F64) => 64,
        }
    }

    pub fn bytes(self) -> usize {
        self.bits() as usize / 8
    }

    /// Fills the register's other bits with the sign, or with zeros.
    #[inline]
    fn extend(self, value: u64) -> u64 {
        let spare = 64 - self.bits();
        match self {
            Self::Signed(_) => ((value << spare) as i64 >> spare) as u64,
            _ => value << spare >> spare,
        }
    }
}

/// An instruction that is being decoded.
struct Decoder<'a> {
    name: &'a str,
    modifiers: Vec<&'a str>,
    types: Vec<Type>,
    operands: &'a [Operand],
}

pub fn decode(opcode: &str, operands: &[Operand]) -> Result<Action> {
    let mut parts = opcode.split('.');
    let mut it = Decoder {
        name: parts.next().unwrap_or_default(),
        modifiers: Vec::new(),
        types: Vec::new(),
        operands,
    };
    for part in parts {
        match Type::named(part) {
            Ok(found) => it.types.push(found),
            Err(_) => it.modifiers.push(part),
        }
    }
    let action = match (it.name, it.types.last().copied()) {
        ("ld" | "st" | "atom" | "red" | "cvta" | "fence" | "membar", _) => access::decode(&mut it),
        ("shfl" | "vote" | "activemask" | "bar" | "trap", _) => warp::decode(&mut it),
        ("mov" | "selp" | "cvt", _) => convert::decode(&mut it),
        ("wmma" | "mma" | "ldmatrix" | "stmatrix", _) => matrix::decode(&mut it),
        ("cp" | "mbarrier" | "nanosleep", _) => staging::decode(&mut it),
        (_, Some(Type::Float(format))) => float::decode(&mut it, format, false),
        (_, Some(Type::Pair(format))) => float::decode(&mut it, format, true),
        _ => integer::decode(&mut it),
    }?;
    match it.modifiers.first() {
        None => Ok(action),
        Some(left) => Err(format!("{UNKNOWN} with `.{left}`")),
    }
}

impl<'a> Decoder<'a> {
    /// Takes the first modifier that is one of `choices`.
    fn choice(&mut self, choices: &[&str]) -> Option<&'a str> {
        let at = self.modifiers.iter().position(|it| choices.contains(it))?;
        Some(self.modifiers.remove(at))
    }

    fn flag(&mut self, name: &str) -> bool {
        self.choice(&[name]).is_some()
    }

    fn only_type(&self) -> Result<Type> {
        match self.types[..] {
            [only] => Ok(only),
            _ => unknown(),
        }
    }

    /// The registers of the first operand, and those of all the others.
    fn registers<const OUT: usize, const IN: usize>(
        &self,
    ) -> Result<([Register; OUT], [Register; IN])> {
        let flat = |operands: &[Operand]| -> Option<Vec<Register>> {
            let lists = operands.iter().map(Operand::registers);
            Some(lists.collect::<Option<Vec<_>>>()?.concat())
        };
        let both = self.operands.split_at_checked(1).and_then(|(first, rest)| {
            Some((flat(first)?.try_into().ok()?, flat(rest)?.try_into().ok()?))
        });
        both.ok_or_else(|| format!("{UNKNOWN} with these operands"))
    }

    /// An instruction whose results depend only on the same thread's inputs.
    fn map_to<const OUT: usize, const IN: usize>(
        &self,
        compute: impl Fn([u64; IN]) -> [u64; OUT] + Send + Sync + 'static,
    ) -> Result<Action> {
        let (outputs, inputs) = self.registers::<OUT, IN>()?;
        Ok(Box::new(move |warp, mask| {
            let sources = inputs.map(|it| &warp.registers[it]);
            let mut results = [[0; WARP]; OUT];
            let mut one = |lane: usize| {
                let values = compute(std::array::from_fn(|at| sources[at][lane]));
                (0..OUT).for_each(|at| results[at][lane] = values[at]);
            };
            match mask {
                Mask::MAX => (0..WARP).for_each(&mut one),
                _ => lanes(mask).for_each(&mut one),
            }
            for (output, result) in outputs.iter().zip(&results) {
                let register = &mut warp.registers[*output];
                match mask {
                    Mask::MAX => *register = *result,
                    _ => lanes(mask).for_each(|lane| register[lane] = result[lane]),
                }
            }
            Ok(())
        }))
    }

    fn map<const IN: usize>(
        &self,
        compute: impl Fn([u64; IN]) -> u64 + Send + Sync + 'static,
    ) -> Result<Action> {
        self.map_to(move |inputs| [compute(inputs)])
    }
}

impl Operand {
    fn registers(&self) -> Option<&[Register]> {
        match self {
            Self::Register(only) => Some(std::slice::from_ref(only)),
            Self::List(all) => Some(all),
            Self::Address(..) => None,
        }
    }
}

/// A comparison, as the set of outcomes for which it holds.
#[derive(Clone, Copy)]
struct Comparison(u8);

impl Comparison {
    fn take(it: &mut Decoder) -> Result<Self> {
        // A bit each for less, equal, greater and unordered.
        const ALL: [&str; 15] = [
            "", "lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu", "gtu",
            "neu", "geu",
        ];
        let name = match it.choice(&["lo", "ls", "hi", "hs"]) {
            Some("lo") => Some("lt"),
            Some("ls") => Some("le"),
            Some("hi") => Some("gt"),
            Some(_) => Some("ge"),
            None => it.choice(&ALL),
        };
        let found = ALL.iter().position(|it| Some(*it) == name);
        found.map_or_else(unknown, |outcomes| Ok(Self(outcomes as u8)))
    }

    #[inline]
    fn holds<T: PartialOrd>(self, a: T, b: T) -> bool {
        let ordered = u8::from(a < b) | u8::from(a == b) << 1 | u8::from(a > b) << 2;
        self.0 & (ordered | u8::from(ordered == 0) << 3) != 0
    }
}
