//! The float formats: their bits as values, and values rounded to them.

use half::{bf16, f16};
use rustc_apfloat::{Float, FloatConvert, Round, ieee};

use super::{Decoder, Format};

/// Runs `$body` with `$soft` as the format's type in software, which has every rounding mode.
macro_rules! soft {
    ($format:expr, $soft:ident => $body:expr) => {
        match $format {
            Format::F16 => soft!(Half, $soft, $body),
            Format::Bf16 => soft!(BFloat, $soft, $body),
            Format::F32 => soft!(Single, $soft, $body),
            Format::F64 => soft!(Double, $soft, $body),
        }
    };
    ($type:ident, $soft:ident, $body:expr) => {{
        type $soft = ieee::$type;
        $body.value.to_bits() as u64
    }};
}

pub const NEAREST: Round = Round::NearestTiesToEven;

/// Takes one of `names`, which are for the nearest, toward zero, down and up.
pub fn take(it: &mut Decoder, names: [&str; 4]) -> Option<Round> {
    use Round::*;
    let name = it.choice(&names)?;
    let modes = [NEAREST, TowardZero, TowardNegative, TowardPositive];
    Some(modes[names.iter().position(|it| *it == name)?])
}

pub const TO_FLOAT: [&str; 4] = ["rn", "rz", "rm", "rp"];
pub const TO_INTEGER: [&str; 4] = ["rni", "rzi", "rmi", "rpi"];

impl Format {
    #[inline]
    pub fn sign(self) -> u64 {
        1 << (super::Type::Float(self).bits() - 1)
    }

    /// Exact, since f64 holds every value of the others.
    #[inline]
    pub fn value(self, bits: u64) -> f64 {
        match self {
            Self::F16 => f16::from_bits(bits as u16).to_f32().into(),
            Self::Bf16 => f32::from_bits((bits as u32) << 16).into(),
            Self::F32 => f32::from_bits(bits as u32).into(),
            Self::F64 => f64::from_bits(bits),
        }
    }

    /// The nearest value. Every NaN becomes the one that the hardware makes.
    #[inline]
    pub fn nearest(self, value: f64) -> u64 {
        match self {
            _ if value.is_nan() => self.sign() - 1,
            Self::F16 => f16::from_f32(to_odd(value)).to_bits().into(),
            Self::Bf16 => bf16::from_f32(to_odd(value)).to_bits().into(),
            Self::F32 => (value as f32).to_bits().into(),
            Self::F64 => value.to_bits(),
        }
    }

    pub fn rounded(self, value: f64, mode: Round) -> u64 {
        if mode == NEAREST || value.is_nan() {
            return self.nearest(value);
        }
        // Every sum of a tensor core comes this way.
        if (self, mode) == (Self::F32, Round::TowardZero) {
            return toward_zero(value).to_bits().into();
        }
        let value = ieee::Double::from_bits(value.to_bits().into());
        soft!(self, Soft => FloatConvert::<Soft>::convert_r(value, mode, &mut false))
    }

    pub fn integer(self, value: i128, mode: Round) -> u64 {
        match i32::try_from(value) {
            Ok(small) => self.rounded(small.into(), mode),
            Err(_) => soft!(self, Soft => Soft::from_i128_r(value, mode)),
        }
    }

    /// `a * b + c` with one rounding. The three are values of this format.
    #[inline]
    pub fn fused(self, [a, b, c]: [f64; 3]) -> u64 {
        if self == Self::F64 {
            return self.nearest(a.mul_add(b, c));
        }
        // The product is exact. If the sum is not, an odd last bit keeps it from looking like a tie.
        let (product, sum) = (a * b, a * b + c);
        let moved = sum - product;
        let error = (product - (sum - moved)) + (c - moved);
        let inexact = error != 0.0 && sum.is_finite();
        let overshot = inexact && (error < 0.0) != (sum < 0.0);
        let odd = (sum.to_bits() - u64::from(overshot)) | u64::from(inexact);
        self.nearest(f64::from_bits(odd))
    }

    /// One of `add`, `sub`, `mul`, `div` and `fma`, in any rounding mode.
    pub fn exactly(self, name: &str, operands: [f64; 3], mode: Round) -> u64 {
        let bits = soft!(self, Soft => {
            let [a, b, c] = operands.map(|it| Soft::from_bits(self.nearest(it).into()));
            match name {
                "add" => a.add_r(b, mode),
                "sub" => a.sub_r(b, mode),
                "mul" => a.mul_r(b, mode),
                "div" => a.div_r(b, mode),
                _ => a.mul_add_r(b, c, mode),
            }
        });
        self.nearest(self.value(bits))
    }

    /// A subnormal becomes a zero of its sign.
    #[inline]
    pub fn flushed(self, bits: u64) -> u64 {
        let exponent = match self {
            Self::F16 => 0x7c00,
            Self::Bf16 => 0x7f80,
            Self::F32 => 0x7f80_0000,
            Self::F64 => 0x7ff << 52,
        };
        match bits & exponent {
            0 => bits & self.sign(),
            _ => bits,
        }
    }
}

#[inline]
fn toward_zero(value: f64) -> f32 {
    let near = value as f32;
    f32::from_bits(near.to_bits() - u32::from(f64::from(near).abs() > value.abs()))
}

/// Cuts off toward zero, and sets the last bit if that lost any. A second rounding, to a narrower
/// format, then gives what a single one would.
#[inline]
fn to_odd(value: f64) -> f32 {
    let cut = toward_zero(value);
    f32::from_bits(cut.to_bits() | u32::from(f64::from(cut) != value))
}

/// The modifiers that act on an instruction's operands and its result.
#[derive(Clone, Copy, PartialEq)]
pub struct Limits {
    pub flush: bool,
    saturate: bool,
    relu: bool,
}

impl Limits {
    pub const NONE: Self = Self {
        flush: false,
        saturate: false,
        relu: false,
    };

    pub fn take(it: &mut Decoder) -> Self {
        Self {
            flush: it.flag("ftz"),
            saturate: it.flag("sat"),
            relu: it.flag("relu"),
        }
    }

    #[inline]
    pub fn operand(self, format: Format, bits: u64) -> f64 {
        format.value(if self.flush {
            format.flushed(bits)
        } else {
            bits
        })
    }

    #[inline]
    pub fn result(self, format: Format, bits: u64) -> u64 {
        if self == Self::NONE {
            return bits;
        }
        format.nearest(match self.operand(format, bits) {
            value if self.saturate && value > 0.0 => value.min(1.0),
            value if self.saturate || self.relu && value <= 0.0 => 0.0,
            value => value,
        })
    }
}
