//! Which of a segment's half tensors are rounded. This file is the whole rule.
//!
//! A *wide* tensor is one whose readers get its value in f32:
//!
//! - a temporary, which an operation of its own segment is the last to read;
//! - a sum, and what is computed from sums and extremes alone;
//! - whatever either pass divides by, and the steps that lead to it;
//! - a running total of many terms.
//!
//! All other tensors are rounded, also for the readers in their own segment, so that the backward pass sees the values that the
//! forward pass used. A wide tensor that outlives its segment has its true type all the same, and an f32 *twin* beside it.

use std::collections::{HashMap, HashSet};

use burn::tensor::DType;
use burn_ir::{
    BaseOperationIr as Base, FloatOperationIr as Float, NumericOperationIr as Numeric,
    OperationIr as Op, TensorId, TensorIr,
};

use super::kinds::{
    Kind, ONE, consumed, is_extreme, is_half, is_mask_or_clamp, is_square, kind, passes_size_on,
};

/// A running total gets a twin from this many additions on.
const LONG_TOTAL: u8 = 8;

/// What one segment tells the later ones about a half tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Legacy {
    /// It has a twin, and is small.
    Statistic,
    /// It has a twin.
    Wide,
    /// It is the result of this many additions in a row, and nothing else has read it. From [`LONG_TOTAL`] on it has a twin.
    Total(u8),
}

impl Legacy {
    pub fn has_twin(self) -> bool {
        !matches!(self, Self::Total(..LONG_TOTAL))
    }
}

/// What the rule depends on, besides the operations. It can differ between two runs of a segment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Circumstances {
    pub legacies: Vec<(TensorId, Legacy)>,
    /// The results of the powers whose exponent is below 1.
    pub roots: Vec<TensorId>,
    pub has_empty_tensor: bool,
}

pub struct Rounding {
    wide: HashSet<TensorId>,
    small: HashSet<TensorId>,
    totals: HashMap<TensorId, u8>,
    divisors: HashSet<TensorId>,
    /// What is computed from a tensor that was stored in f16, in a way that keeps an infinity.
    exposed: HashSet<TensorId>,
}

/// The tensor that `op` divides by.
fn divisor<'a>(op: &'a Op, roots: &[TensorId]) -> Option<&'a TensorIr> {
    match op {
        Op::NumericFloat(_, Numeric::Div(it)) => Some(&it.rhs),
        Op::Float(_, Float::Recip(it)) => Some(&it.input),
        Op::Float(_, Float::PowfScalar(it)) if roots.contains(&it.out.id) => Some(&it.lhs),
        _ => None,
    }
}

/// The tensor that the gradient of `op` divides by.
fn divisor_of_gradient(op: &Op) -> Option<&TensorIr> {
    match op {
        Op::Float(_, Float::Log(it) | Float::Log1p(it) | Float::Sqrt(it)) => Some(&it.input),
        Op::Float(_, Float::Powf(it)) => Some(&it.lhs),
        _ => None,
    }
}

/// The divisors of both passes, and the steps that lead to them. One that overflowed would give a quotient of zero, which
/// is finite and wrong. Any other kept tensor is multiplied by, so its overflow shows.
fn divisors(ops: &[&Op], roots: &[TensorId]) -> HashSet<TensorId> {
    let mut all = HashSet::new();
    for op in ops.iter().rev() {
        // Rounding what is squared would leave `1 - tanh(x)^2` no digits, while the backward pass multiplies by its true value.
        let passes = passes_size_on(op) || is_square(op) || is_mask_or_clamp(op);
        if passes && op.outputs().any(|it| all.contains(&it.id)) {
            all.extend(op.inputs().map(|it| it.id));
        }
        let own = divisor(op, roots).or(divisor_of_gradient(op));
        all.extend(own.map(|it| it.id));
    }
    all
}

/// Sums, extremes, and what is computed from those alone and is no larger.
fn statistics(ops: &[&Op], legacies: &[(TensorId, Legacy)]) -> HashSet<TensorId> {
    let inherited = legacies.iter().filter(|it| it.1 == Legacy::Statistic);
    let mut all: HashSet<_> = inherited.map(|it| it.0).collect();
    let axes = |tensor: &TensorIr| tensor.shape.iter().filter(|it| **it != ONE).count();
    for op in ops {
        let halves = || op.inputs().filter(|it| is_half(it));
        let is_no_larger = |out: &TensorIr| halves().any(|it| axes(out) <= axes(it));
        let is_derived = halves().all(|it| all.contains(&it.id)) && op.outputs().all(is_no_larger);
        let is_small = match (kind(op), op) {
            (Kind::Sum, _) => true,
            (_, Op::NumericFloat(_, op)) if is_extreme(op) => true,
            (Kind::Arithmetic | Kind::Move | Kind::View, _) => is_derived,
            _ => false,
        };
        all.extend(op.outputs().map(|it| it.id).filter(|_| is_small));
    }
    all
}

/// How many additions in a row have made each running total, such as the gradient of a weight that is used at every time
/// step. A residual stream is none, since its branch reads it too.
fn totals(ops: &[&Op], legacies: &[(TensorId, Legacy)]) -> HashMap<TensorId, u8> {
    let count = |(id, legacy): &(TensorId, Legacy)| match legacy {
        Legacy::Total(count) => Some((*id, *count)),
        _ => None,
    };
    let mut all: HashMap<_, _> = legacies.iter().filter_map(count).collect();
    for op in ops {
        let own: Vec<_> = consumed(op).collect();
        let counts = op.inputs().filter_map(|it| {
            let count = all.remove(&it.id)?;
            own.contains(&it.id).then_some(count)
        });
        let before = counts.max().unwrap_or(0);
        if let Op::NumericFloat(_, Numeric::Add(sum)) = op
            && sum.lhs.shape == sum.rhs.shape
        {
            all.insert(sum.out.id, LONG_TOTAL.min(before + 1));
        }
    }
    all
}

impl Rounding {
    /// `ops` are in the program's order, without drops. Results from `recent_from` on stay wide.
    pub fn new(ops: &[&Op], recent_from: Option<TensorId>, given: &Circumstances) -> Self {
        let small = statistics(ops, &given.legacies);
        let divisors = divisors(ops, &given.roots);
        let totals = totals(ops, &given.legacies);
        let needs_f32 = |id: &TensorId| {
            small.contains(id)
                || divisors.contains(id)
                || totals.get(id) == Some(&LONG_TOTAL)
                || recent_from.is_some_and(|first| *id >= first)
        };

        // A move that gives a rounded tensor is cheaper in half, and an extreme must equal one of its inputs.
        let mut temporaries: HashSet<_> = ops.iter().flat_map(|op| consumed(op)).collect();
        for op in ops.iter().rev() {
            let is_rounded =
                |it: &TensorIr| is_half(it) && !temporaries.contains(&it.id) && !needs_f32(&it.id);
            if matches!(kind(op), Kind::View | Kind::Move) && op.outputs().any(is_rounded) {
                op.inputs().for_each(|it| _ = temporaries.remove(&it.id));
            }
        }

        let twinned = given.legacies.iter().filter(|it| it.1.has_twin());
        let mut wide: HashSet<_> = twinned.map(|it| it.0).collect();
        let inherited = given.legacies.iter().filter(|it| it.1 == Legacy::Statistic);
        let mut exposed: HashSet<_> = inherited.map(|it| it.0).collect();
        let mut from_half = HashSet::new();
        for op in ops {
            let is_from_half = |it: &TensorIr| is_half(it) || from_half.contains(&it.id);
            let has_half_source = op.inputs().any(is_from_half);
            let reads_wide = op.inputs().any(|it| wide.contains(&it.id));
            let rounded = |it: &&TensorIr| it.dtype == DType::F16 && !wide.contains(&it.id);
            exposed.extend(op.inputs().filter(rounded).map(|it| it.id));
            let keeps_infinity = passes_size_on(op)
                || kind(op) == Kind::Sum
                || matches!(op, Op::NumericFloat(_, Numeric::Clamp(_)));
            let is_exposed = keeps_infinity && op.inputs().any(|it| exposed.contains(&it.id));
            for out in op.outputs() {
                let is_wide = match kind(op) {
                    Kind::Arithmetic | Kind::Sum => {
                        temporaries.contains(&out.id) || needs_f32(&out.id)
                    }
                    Kind::View | Kind::Move => reads_wide,
                    // A cast rounds, unless it only ends a detour through f32, as in Burn's sigmoid.
                    Kind::Cast => {
                        let from_f32 = op.inputs().all(|it| it.dtype == DType::F32);
                        from_f32
                            && has_half_source
                            && (temporaries.contains(&out.id) || divisors.contains(&out.id))
                    }
                    _ => false,
                };
                wide.extend((is_wide && is_half(out)).then_some(out.id));
                from_half.extend(has_half_source.then_some(out.id));
                exposed.extend((is_exposed && is_half(out)).then_some(out.id));
            }
        }
        Self {
            wide,
            small,
            totals,
            divisors,
            exposed,
        }
    }

    pub fn is_wide(&self, id: TensorId) -> bool {
        self.wide.contains(&id)
    }

    /// The input of `op` in which an overflow of f16 must become NaN, since it would give a quotient of zero. Where a mask lies on
    /// the way to the division, that is the tensor under the mask, because an infinity that the mask puts in is meant.
    pub fn to_guard<'a>(&self, op: &'a Op, given: &Circumstances) -> Option<&'a TensorIr> {
        let leads_to_division = op.outputs().any(|it| self.divisors.contains(&it.id));
        let tensor = match op {
            Op::BaseFloat(Base::MaskFill(it)) if leads_to_division => &it.tensor,
            Op::BaseFloat(Base::MaskWhere(it)) if leads_to_division => &it.tensor,
            _ => divisor(op, &given.roots)?,
        };
        let is_exposed = tensor.dtype == DType::F16 && self.exposed.contains(&tensor.id);
        (is_exposed && !given.has_empty_tensor).then_some(tensor)
    }

    /// For a half tensor that outlives the segment.
    pub fn legacy(&self, id: TensorId) -> Option<Legacy> {
        let total = self.totals.get(&id).map(|count| Legacy::Total(*count));
        match self.is_wide(id) {
            true if self.small.contains(&id) => Some(Legacy::Statistic),
            true => total.filter(|it| it.has_twin()).or(Some(Legacy::Wide)),
            false => total.filter(|it| !it.has_twin()),
        }
    }
}
