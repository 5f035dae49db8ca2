//! The tensor cores' instructions. A warp holds each matrix as a fragment: some registers of every thread.

use rustc_apfloat::Round;

use super::access::{Place, read, take_window};
use super::{Action, Decoder, Format, Type, unknown};
use crate::Result;
use crate::machine::{Mask, WARP, Warp};
use crate::ptx::{Operand, Register};

/// The bits of an f32 that TF32 has.
const TF32: u32 = 0xffff_e000;
/// Each row of a matrix in memory starts at a multiple of this.
const ROW_ALIGN: u64 = 16;

/// The nearest TF32 value, with ties away from zero.
pub fn to_tf32(bits: u64) -> u64 {
    let bits = bits as u32;
    u64::from(match f32::from_bits(bits).is_nan() {
        true => 0x7fff_ffff & TF32,
        false => (bits + 0x1000) & TF32,
    })
}

/// Where one element of a fragment lies.
#[derive(Clone, Copy)]
struct Element {
    lane: usize,
    register: Register,
    shift: u32,
    row: usize,
    column: usize,
}

struct Fragment {
    kind: Type,
    columns: usize,
    len: usize,
    elements: Vec<Element>,
}

impl Fragment {
    /// A matrix is cut into tiles of 8 rows, which follow each other downwards first. Four neighbouring threads share a
    /// row of a tile, and have `run` elements of it each. That is the documented layout of `mma`. The layout of `wmma` is
    /// secret, and its f16 operands have further registers, which repeat the first ones here.
    fn new(registers: &[Register], kind: Type, shape: [usize; 2], run: usize) -> Result<Self> {
        let ([rows, columns], per_register) = (shape, 4 / kind.bytes());
        let (held, len) = (registers.len() * per_register, rows * columns);
        if held == 0 || !(held * WARP).is_multiple_of(len) {
            return unknown();
        }
        let element = |(lane, at): (usize, usize)| {
            let tile = at % (len / WARP) / run;
            Element {
                lane,
                register: registers[at / per_register],
                shift: (at % per_register) as u32 * kind.bits(),
                row: tile % (rows / 8) * 8 + lane / 4,
                column: (tile / (rows / 8) * 4 + lane % 4) * run + at % run,
            }
        };
        let places = (0..WARP).flat_map(|lane| (0..held).map(move |at| (lane, at)));
        Ok(Self {
            kind,
            columns,
            len,
            elements: places.map(element).collect(),
        })
    }

    /// A left operand, or the transpose of a right one.
    fn operand(registers: &[Register], kind: Type, shape: [usize; 2]) -> Result<Self> {
        Self::new(registers, kind, shape, 4 / kind.bytes())
    }

    fn accumulator(registers: &[Register], kind: Type, shape: [usize; 2]) -> Result<Self> {
        Self::new(registers, kind, shape, 2)
    }

    fn get(&self, warp: &Warp, it: &Element) -> u64 {
        self.kind
            .extend(warp.registers[it.register][it.lane] >> it.shift)
    }

    fn set(&self, warp: &mut Warp, it: &Element, bits: u64) {
        let ones = (1 << self.kind.bits()) - 1;
        let word = &mut warp.registers[it.register][it.lane];
        *word = *word & !(ones << it.shift) | (bits & ones) << it.shift;
    }

    /// Row by row. A tensor core ignores the bits of an operand that TF32 lacks.
    fn values(&self, warp: &Warp) -> Vec<f64> {
        let mut values = vec![0.0; self.len];
        for it in &self.elements {
            let bits = self.get(warp, it);
            values[it.row * self.columns + it.column] = match self.kind {
                Type::Tf32 => f32::from_bits(bits as u32 & TF32).into(),
                Type::Float(format) => format.value(bits),
                _ => bits as i64 as f64,
            };
        }
        values
    }
}

pub fn decode(it: &mut Decoder) -> Result<Action> {
    if !(it.flag("sync") && it.flag("aligned")) {
        return unknown();
    }
    let step = it.choice(&["load", "store", "mma"]);
    let shape = take_shape(it);
    let action = match (it.name, step, &shape[..]) {
        ("ldmatrix" | "stmatrix", None, [8, 8]) => tiles(it),
        ("mma", None, &[m, n, k]) | ("wmma", Some("mma"), &[m, n, k]) => multiply(it, [m, n, k]),
        ("wmma", Some(step), &[m, n, k]) => transfer(it, [m, n, k], step == "store"),
        _ => unknown(),
    }?;
    Ok(Box::new(move |warp, mask| match mask {
        Mask::MAX => action(warp, mask),
        _ => Err("only part of a warp reaches a matrix instruction".into()),
    }))
}

/// The numbers of a modifier such as `m16n8k16`.
fn take_shape(it: &mut Decoder) -> Vec<usize> {
    let numbers = |word: &str| -> Option<Vec<usize>> {
        let parts = word.strip_prefix('m')?.split(['n', 'k']);
        parts.map(|part| part.parse().ok()).collect()
    };
    let at = it.modifiers.iter().position(|word| numbers(word).is_some());
    at.and_then(|at| numbers(it.modifiers.remove(at)))
        .unwrap_or_default()
}

/// The products are exact. An A100 cuts their sum off toward zero where it is f32.
fn multiply(it: &mut Decoder, [m, n, k]: [usize; 3]) -> Result<Action> {
    // A fragment is the same for either order in memory.
    while it.choice(&["row", "col"]).is_some() {}
    const F16: Type = Type::Float(Format::F16);
    let ([to, left, right, from], lists) = match it.types[..] {
        [to, from] => ([to, F16, F16, from], it.operands),
        [to, left, right, from] => ([to, left, right, from], it.operands),
        _ => return unknown(),
    };
    let lists: Vec<_> = lists.iter().filter_map(Operand::registers).collect();
    let [d, a, b, c] = lists[..] else {
        return unknown();
    };
    let (a, b) = (
        Fragment::operand(a, left, [m, k])?,
        Fragment::operand(b, right, [n, k])?,
    );
    let (c, d) = (
        Fragment::accumulator(c, from, [m, n])?,
        Fragment::accumulator(d, to, [m, n])?,
    );
    Ok(Box::new(move |warp, _| {
        let [a, b, c] = [&a, &b, &c].map(|it| it.values(warp));
        for at in &d.elements {
            let pairs = a[at.row * k..][..k].iter().zip(&b[at.column * k..][..k]);
            let sum = pairs.fold(c[at.row * n + at.column], |sum, (a, b)| sum + a * b);
            let bits = match to {
                Type::Float(Format::F32) if (sum as f32).is_finite() => {
                    Format::F32.rounded(sum, Round::TowardZero)
                }
                Type::Float(format) => format.nearest(sum),
                _ => sum as i64 as u64,
            };
            d.set(warp, at, bits);
        }
        Ok(())
    }))
}

/// `wmma.load` and `wmma.store`.
fn transfer(it: &mut Decoder, [m, n, k]: [usize; 3], stores: bool) -> Result<Action> {
    let (kind, window) = (it.only_type()?, take_window(it));
    let (registers, base, offset, stride) = match it.operands {
        [
            list,
            Operand::Address(base, offset),
            Operand::Register(stride),
        ]
        | [
            Operand::Address(base, offset),
            list,
            Operand::Register(stride),
        ] => (
            list.registers().unwrap_or_default(),
            *base,
            *offset,
            *stride,
        ),
        _ => return unknown(),
    };
    let place = Place {
        base,
        offset,
        window,
    };
    let (fragment, along_rows) =
        match (it.choice(&["a", "b", "c", "d"]), it.choice(&["row", "col"])) {
            (Some("a"), Some(order)) => {
                (Fragment::operand(registers, kind, [m, k])?, order == "row")
            }
            (Some("b"), Some(order)) => {
                (Fragment::operand(registers, kind, [n, k])?, order == "col")
            }
            (Some(_), Some(order)) => (
                Fragment::accumulator(registers, kind, [m, n])?,
                order == "row",
            ),
            _ => return unknown(),
        };
    let size = kind.bytes();
    Ok(Box::new(move |warp, _| {
        let (start, strides) = (
            place.of(warp, 0),
            warp.registers[stride].map(|it| it as u32),
        );
        if (0..WARP).any(|lane| place.of(warp, lane) != start || strides[lane] != strides[0]) {
            return Err("the threads of a warp name different matrices".into());
        }
        let pitch = u64::from(strides[0]) * size as u64;
        if !(start | pitch).is_multiple_of(ROW_ALIGN) {
            return Err(format!(
                "a matrix at {start:#x} with rows of {pitch} bytes is misaligned"
            ));
        }
        for at in &fragment.elements {
            let [line, along] = if along_rows {
                [at.row, at.column]
            } else {
                [at.column, at.row]
            };
            let address = start + line as u64 * pitch + (along * size) as u64;
            exchange(warp, &fragment, at, address, stores)?;
        }
        Ok(())
    }))
}

/// `ldmatrix` and `stmatrix`: a tile of 8 by 8 for each register, and a thread names each of their rows.
fn tiles(it: &mut Decoder) -> Result<Action> {
    let (window, transposes, stores) = (take_window(it), it.flag("trans"), it.name == "stmatrix");
    let (registers, base, offset) = match it.operands {
        [list, Operand::Address(base, offset)] | [Operand::Address(base, offset), list] => {
            (list.registers().unwrap_or_default(), *base, *offset)
        }
        _ => return unknown(),
    };
    let place = Place {
        base,
        offset,
        window,
    };
    if !it.flag(&format!("x{}", registers.len())) || it.only_type()?.bytes() != 2 {
        return unknown();
    }
    let fragment = Fragment::operand(registers, Type::Unsigned(16), [8 * registers.len(), 8])?;
    Ok(Box::new(move |warp, _| {
        let rows: [u64; WARP] = std::array::from_fn(|lane| place.of(warp, lane));
        for at in &fragment.elements {
            let (first, own) = (at.row / 8 * 8, at.row % 8);
            let [line, along] = if transposes {
                [at.column, own]
            } else {
                [own, at.column]
            };
            let row = rows[first + line];
            if !row.is_multiple_of(ROW_ALIGN) {
                return Err(format!("a matrix's row at {row:#x} is misaligned"));
            }
            exchange(warp, &fragment, at, row + 2 * along as u64, stores)?;
        }
        Ok(())
    }))
}

/// Moves one element between its register and `address`.
#[inline]
fn exchange(
    warp: &mut Warp,
    fragment: &Fragment,
    at: &Element,
    address: u64,
    stores: bool,
) -> Result<()> {
    let (size, held) = (fragment.kind.bytes(), fragment.get(warp, at));
    let bytes = warp.bytes(at.lane, address, size, stores)?;
    if stores {
        bytes.copy_from_slice(&held.to_le_bytes()[..size]);
    } else {
        let loaded = read(bytes);
        fragment.set(warp, at, loaded);
    }
    Ok(())
}
