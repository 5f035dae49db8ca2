//! Applies the policy to one call: looks at the operands, casts them, and labels the results.

use burn::backend::{Backend, TensorMetadata};
use burn::tensor::{DType, bf16, f16};

use super::policy::{self, Compute, Keep};
use super::tensor::{AmpTensor, Carried, Descent, Form, Mark, Term};
use crate::device::convert::cast_on;
use crate::device::opmath::sums_in_f32;
use crate::dtype::Precision;
use crate::notice::warn_once;

#[derive(Clone, Copy)]
pub struct CastPlan {
    compute: Compute,
    keep: Keep,
    pub precision: Precision,
    /// The first operand that the program sees as f32.
    first: Option<Mark>,
    /// Some operand needs f32.
    wide: bool,
    /// The last such operand is transposed.
    ends_transposed: bool,
    /// The part that the last such operand gives the result in a linear layer, or has itself in a sum.
    term: Option<Term>,
    /// Every such operand is of gradients.
    of_gradients: bool,
    depth: u8,
    /// The least and the greatest among the operands.
    descents: Option<[Descent; 2]>,
    /// It adds or subtracts. A weight minus an update is then no gradient, though the update has come from one.
    is_sum: bool,
}

impl CastPlan {
    #[inline(always)]
    pub fn new(op: &str) -> Self {
        let (compute, keep) = policy::rule(op);
        Self {
            compute,
            keep,
            precision: Precision::F32,
            first: None,
            wide: false,
            ends_transposed: false,
            term: None,
            of_gradients: true,
            depth: 0,
            descents: None,
            is_sum: matches!(op, "float_add" | "float_sub"),
        }
    }

    pub fn note_tensor<B: Backend>(&mut self, tensor: &AmpTensor<B>) {
        let mark = tensor.mark;
        self.precision = mark.precision;
        self.depth = self.depth.max(mark.depth);
        let descent = match (mark.descent, self.compute) {
            (Descent::One, Compute::Half) => Descent::Other,
            (Descent::One, _) if !matches!(self.keep, Keep::Reshaped | Keep::Transposed) => {
                Descent::Unscaled
            }
            (descent, _) => descent,
        };
        let [least, greatest] = self.descents.unwrap_or([descent; 2]);
        self.descents = Some([least.min(descent), greatest.max(descent)]);
        if tensor.dtype() == DType::F32 {
            let repeated = self.first.is_some_and(|it| it.identity == mark.identity);
            let summands = mark.summand && self.first.is_some_and(|it| it.summand);
            self.wide |= repeated || summands || mark.form != Form::Half;
            self.ends_transposed = mark.transposed;
            // Whether only the last `axes` are longer than 1.
            let spans = |axes| tensor.shape().iter().rev().skip(axes).all(|it| *it == 1);
            self.term = match self.keep {
                Keep::WideIfTransposed if mark.form == Form::Plain && spans(2) => {
                    Some(Term::Product)
                }
                Keep::Reshaped if tensor.shape().num_dims() == 1 => Some(Term::Bias),
                Keep::HalfIfLinear => mark.term.filter(|_| spans(1)),
                _ => None,
            };
            self.of_gradients &= mark.of_gradients;
            self.first.get_or_insert(mark);
        }
    }

    /// Scalars follow the tensors in every signature, so the precision is known.
    pub fn note_scalar(&mut self, value: f64) {
        // A GPU may flush a subnormal number to zero.
        self.wide |= match self.precision {
            Precision::F16 => {
                let held = f16::from_f64(value);
                held.to_f64() != value || value != 0.0 && held.is_finite() && !held.is_normal()
            }
            _ => bf16::from_f64(value).to_f64() != value,
        };
    }

    fn descent(&self) -> Descent {
        match self.descents {
            Some([least, greatest]) if !self.is_sum || least != Descent::Other => greatest,
            _ => Descent::Other,
        }
    }

    /// Whether it is inside an f32 region, or a backward pass that has no scale.
    fn is_all_f32(&self) -> bool {
        self.depth > 0 || self.descent() == Descent::Unscaled
    }

    /// Whether operands that the program sees as f32 reach the inner backend in half.
    fn in_half(&self) -> bool {
        let Some(first) = self.first.filter(|_| self.precision != Precision::F32) else {
            return false;
        };
        match self.compute {
            Compute::Stored => first.form != Form::Plain,
            _ if self.is_all_f32() => false,
            Compute::Half => true,
            Compute::F32 => false,
            Compute::Widest => !self.wide,
            Compute::First => first.form == Form::Half,
        }
    }

    /// Whether it is a product in half that `B` would also sum in half. It then runs in f32 on rounded operands, and its result is
    /// rounded, which is what tensor cores do.
    fn emulates<B: Backend>(&self) -> bool {
        self.compute == Compute::Half && self.in_half() && !sums_in_f32::<B>()
    }

    pub fn lower<B: Backend>(&self, tensor: AmpTensor<B>) -> B::FloatTensorPrimitive {
        if tensor.dtype() != DType::F32 || !self.in_half() {
            return tensor.into_inner();
        }
        let rounded = tensor.stored_as(self.precision.dtype());
        match self.emulates::<B>() {
            true => cast_on::<B>(rounded, DType::F32),
            false => rounded,
        }
    }

    pub fn lift<B: Backend>(&self, mut stored: B::FloatTensorPrimitive) -> AmpTensor<B> {
        if self.emulates::<B>() {
            stored = cast_on::<B>(stored, self.precision.dtype());
        }
        let first = self.first.map(|mark| mark.form);
        let terms = (self.first.and_then(|it| it.term), self.term);
        let is_linear = terms == (Some(Term::Product), Some(Term::Bias)) && !self.in_half();
        let narrows = self.keep == Keep::LikeFirst || self.keep == Keep::HalfIfLinear && is_linear;
        let form = match self.keep {
            _ if narrows && first == Some(Form::Half) && !self.is_all_f32() => {
                stored = cast_on::<B>(stored, self.precision.dtype());
                Form::Half
            }
            _ if !self.in_half() => Form::Plain,
            Keep::Wide | Keep::ParameterGradient => Form::Deferred,
            Keep::WideIfTransposed if self.first.is_some_and(|it| it.transposed) => Form::Deferred,
            _ if self.compute == Compute::Stored && first == Some(Form::Deferred) => Form::Deferred,
            _ => Form::Half,
        };
        let depth = match self.keep {
            Keep::ParameterGradient => 0,
            _ => self.depth,
        };
        let of_gradients = self.of_gradients && self.first.is_some();
        if of_gradients && self.keep == Keep::WideIfTransposed && self.in_half() {
            warn_once(
                "under autocast, a matrix product of two gradients ran in half, as Muon's do outside a \
                 step. Step through `LossScaler` or `MixedPrecision`, which run an optimizer in f32"
                    .to_owned(),
            );
        }
        let mark = Mark {
            descent: self.descent(),
            of_gradients: of_gradients
                || self.keep == Keep::ParameterGradient
                || self.keep == Keep::WideIfTransposed && form == Form::Deferred,
            term: self.term.filter(|_| self.keep != Keep::HalfIfLinear),
            transposed: self.keep == Keep::Transposed,
            summand: self.keep == Keep::WideIfTransposed && self.ends_transposed,
            ..Mark::new(self.precision, form, depth)
        };
        AmpTensor::new(stored, mark)
    }

    pub fn carry<T>(&self, inner: T) -> Carried<T> {
        Carried::new(inner, self.precision)
    }

    /// For the results of an operation that are statistics or the gradients of parameters.
    pub fn for_parameters(&self) -> Self {
        let keep = Keep::ParameterGradient;
        Self { keep, ..*self }
    }
}
