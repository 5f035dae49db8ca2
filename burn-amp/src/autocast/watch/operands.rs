//! How each type in an operation's signature is kept for a later run, and which hold float tensors.

use std::borrow::Borrow;

use burn::backend::ops::PadMode;
use burn::backend::quantization::QuantizationParametersPrimitive;
use burn::backend::{Backend, FloatDType, Scalar, TensorPrimitive};
use burn::tensor::DType;
use burn_ir::HandleKind;

use super::shadow::{Input, Inputs, Swap};
use crate::autocast::Amp;
use crate::autocast::tensor::{AmpDevice, AmpTensor, Carried};

/// An operand. What is kept of it holds no float tensor, since one that is held is rounded.
pub trait Repeatable<B: Backend> {
    type Kept: Kept<B>;
    fn keep(&self, inputs: &mut Inputs<B>) -> Self::Kept;
}

pub trait Kept<B: Backend>: 'static {
    type Operand<'a>;
    fn again(&self, swap: &mut Swap<B>) -> Self::Operand<'_>;
}

/// An operand that every run gets a clone of.
pub struct Same<T>(pub T);

impl<B: Backend, T: Clone + 'static> Kept<B> for Same<T> {
    type Operand<'a> = T;
    fn again(&self, _: &mut Swap<B>) -> T {
        self.0.clone()
    }
}

/// An operand that every run borrows.
pub struct Lent<T: ToOwned + ?Sized>(pub T::Owned);

impl<B: Backend, T: ToOwned + ?Sized + 'static> Kept<B> for Lent<T> {
    type Operand<'a> = &'a T;
    fn again(&self, _: &mut Swap<B>) -> &T {
        self.0.borrow()
    }
}

/// The place of a float tensor.
pub struct Hole;

impl<B: Backend> Repeatable<B> for AmpTensor<B> {
    type Kept = Hole;
    fn keep(&self, inputs: &mut Inputs<B>) -> Hole {
        inputs.floats.push(Input::of(self));
        Hole
    }
}

impl<B: Backend> Kept<B> for Hole {
    type Operand<'a> = AmpTensor<B>;
    fn again(&self, swap: &mut Swap<B>) -> AmpTensor<B> {
        swap.floats.next().expect("each hole has an input")
    }
}

impl<B: Backend> Repeatable<B> for FloatDType {
    type Kept = Self;
    fn keep(&self, _: &mut Inputs<B>) -> Self {
        *self
    }
}

impl<B: Backend> Kept<B> for FloatDType {
    type Operand<'a> = Self;
    fn again(&self, swap: &mut Swap<B>) -> Self {
        match swap.is_wide && DType::from(*self).size() < 4 {
            true => Self::F32,
            false => *self,
        }
    }
}

impl<B: Backend> Repeatable<B> for Scalar {
    type Kept = Same<Self>;
    fn keep(&self, inputs: &mut Inputs<B>) -> Same<Self> {
        inputs.has_nan_scalar |= self.elem::<f64>().is_nan();
        Same(*self)
    }
}

impl<B: Backend> Repeatable<B> for PadMode {
    type Kept = Same<Self>;
    fn keep(&self, _: &mut Inputs<B>) -> Same<Self> {
        Same(*self)
    }
}

impl<B: Backend, D: Clone + 'static> Repeatable<B> for &AmpDevice<D> {
    type Kept = Lent<AmpDevice<D>>;
    fn keep(&self, _: &mut Inputs<B>) -> Self::Kept {
        Lent(AmpDevice::clone(self))
    }
}

impl<B: Backend, T: Clone + 'static> Repeatable<B> for Carried<T> {
    type Kept = Same<Self>;
    fn keep(&self, _: &mut Inputs<B>) -> Same<Self> {
        Same(self.clone())
    }
}

impl<B: Backend, T: Repeatable<B>> Repeatable<B> for Option<T> {
    type Kept = Option<T::Kept>;
    fn keep(&self, inputs: &mut Inputs<B>) -> Self::Kept {
        self.as_ref().map(|it| it.keep(inputs))
    }
}

impl<B: Backend, T: Kept<B>> Kept<B> for Option<T> {
    type Operand<'a> = Option<T::Operand<'a>>;
    fn again(&self, swap: &mut Swap<B>) -> Self::Operand<'_> {
        self.as_ref().map(|it| it.again(swap))
    }
}

impl<B: Backend, T: Repeatable<B>> Repeatable<B> for Vec<T> {
    type Kept = Vec<T::Kept>;
    fn keep(&self, inputs: &mut Inputs<B>) -> Self::Kept {
        self.iter().map(|it| it.keep(inputs)).collect()
    }
}

impl<B: Backend, T: Kept<B>> Kept<B> for Vec<T> {
    type Operand<'a> = Vec<T::Operand<'a>>;
    fn again(&self, swap: &mut Swap<B>) -> Self::Operand<'_> {
        self.iter().map(|it| it.again(swap)).collect()
    }
}

/// A tensor of any kind, or the place of a float one.
pub struct Unless<T>(Option<T>);

macro_rules! of_any_kind {
    ($($name:ident),+) => {$(
        impl<B: Backend> Repeatable<B> for $name<Amp<B>> {
            type Kept = Unless<Self>;
            fn keep(&self, inputs: &mut Inputs<B>) -> Unless<Self> {
                let Self::Float(tensor) = self else {
                    return Unless(Some(self.clone()));
                };
                tensor.keep(inputs);
                Unless(None)
            }
        }

        impl<B: Backend> Kept<B> for Unless<$name<Amp<B>>> {
            type Operand<'a> = $name<Amp<B>>;
            fn again(&self, swap: &mut Swap<B>) -> $name<Amp<B>> {
                self.0.clone().unwrap_or_else(|| $name::Float(Hole.again(swap)))
            }
        }
    )+};
}

of_any_kind!(TensorPrimitive, HandleKind);

impl<B: Backend> Repeatable<B> for QuantizationParametersPrimitive<Amp<B>> {
    type Kept = (Hole, Option<Hole>);
    fn keep(&self, inputs: &mut Inputs<B>) -> Self::Kept {
        (self.scales.keep(inputs), self.global.keep(inputs))
    }
}

impl<B: Backend> Kept<B> for (Hole, Option<Hole>) {
    type Operand<'a> = QuantizationParametersPrimitive<Amp<B>>;
    fn again(&self, swap: &mut Swap<B>) -> Self::Operand<'_> {
        QuantizationParametersPrimitive {
            scales: self.0.again(swap),
            global: self.1.again(swap),
        }
    }
}

pub trait Floats<B: Backend> {
    /// An operation whose result cannot hold any is not watched.
    const ANY: bool = true;

    fn floats<'a>(&'a mut self, all: &mut Vec<&'a mut AmpTensor<B>>);
}

impl<B: Backend> Floats<B> for AmpTensor<B> {
    fn floats<'a>(&'a mut self, all: &mut Vec<&'a mut AmpTensor<B>>) {
        all.push(self);
    }
}

impl<B: Backend, T> Floats<B> for Carried<T> {
    const ANY: bool = false;

    fn floats<'a>(&'a mut self, _: &mut Vec<&'a mut AmpTensor<B>>) {}
}

impl<B: Backend> Floats<B> for TensorPrimitive<Amp<B>> {
    const ANY: bool = false;

    fn floats<'a>(&'a mut self, _: &mut Vec<&'a mut AmpTensor<B>>) {}
}

impl<B: Backend, T: Floats<B>> Floats<B> for Option<T> {
    fn floats<'a>(&'a mut self, all: &mut Vec<&'a mut AmpTensor<B>>) {
        if let Some(result) = self {
            result.floats(all);
        }
    }
}

impl<B: Backend, T: Floats<B>, U: Floats<B>> Floats<B> for (T, U) {
    const ANY: bool = T::ANY || U::ANY;

    fn floats<'a>(&'a mut self, all: &mut Vec<&'a mut AmpTensor<B>>) {
        self.0.floats(all);
        self.1.floats(all);
    }
}

impl<B: Backend> Floats<B> for Vec<HandleKind<Amp<B>>> {
    fn floats<'a>(&'a mut self, all: &mut Vec<&'a mut AmpTensor<B>>) {
        for result in self {
            if let HandleKind::Float(tensor) = result {
                all.push(tensor);
            }
        }
    }
}
