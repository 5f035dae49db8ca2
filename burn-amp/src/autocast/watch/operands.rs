//! How each type in an operation's signature is copied for another run, and which hold float tensors.

use burn::backend::ops::PadMode;
use burn::backend::quantization::QuantizationParametersPrimitive;
use burn::backend::{Backend, FloatDType, Scalar, TensorPrimitive};
use burn::tensor::DType;
use burn_ir::HandleKind;

use crate::autocast::Amp;
use crate::autocast::tensor::{AmpDevice, AmpTensor, Carried};

/// What one run of an operation gets in place of its float tensors.
pub struct Swap<B: Backend> {
    /// Tensors in f32, in the order of the operands. Without them it gets its own.
    pub wide: Option<std::vec::IntoIter<AmpTensor<B>>>,
    pub own: Vec<AmpTensor<B>>,
    pub has_nan_scalar: bool,
}

impl<B: Backend> Swap<B> {
    pub fn new(wide: Option<Vec<AmpTensor<B>>>) -> Self {
        Self {
            wide: wide.map(Vec::into_iter),
            own: Vec::new(),
            has_nan_scalar: false,
        }
    }
}

pub trait Repeatable<B: Backend> {
    fn again(&self, swap: &mut Swap<B>) -> Self;
}

impl<B: Backend> Repeatable<B> for AmpTensor<B> {
    fn again(&self, swap: &mut Swap<B>) -> Self {
        swap.own.push(self.clone());
        swap.wide
            .as_mut()
            .and_then(Iterator::next)
            .unwrap_or_else(|| self.clone())
    }
}

impl<B: Backend> Repeatable<B> for FloatDType {
    fn again(&self, swap: &mut Swap<B>) -> Self {
        match swap.wide.is_some() && DType::from(*self).size() < 4 {
            true => Self::F32,
            false => *self,
        }
    }
}

impl<B: Backend> Repeatable<B> for Scalar {
    fn again(&self, swap: &mut Swap<B>) -> Self {
        swap.has_nan_scalar |= self.elem::<f64>().is_nan();
        *self
    }
}

impl<B: Backend> Repeatable<B> for PadMode {
    fn again(&self, _: &mut Swap<B>) -> Self {
        *self
    }
}

impl<B: Backend, D> Repeatable<B> for &AmpDevice<D> {
    fn again(&self, _: &mut Swap<B>) -> Self {
        self
    }
}

impl<B: Backend, T: Clone> Repeatable<B> for Carried<T> {
    fn again(&self, _: &mut Swap<B>) -> Self {
        self.clone()
    }
}

impl<B: Backend, T: Repeatable<B>> Repeatable<B> for Option<T> {
    fn again(&self, swap: &mut Swap<B>) -> Self {
        self.as_ref().map(|it| it.again(swap))
    }
}

impl<B: Backend, T: Repeatable<B>> Repeatable<B> for Vec<T> {
    fn again(&self, swap: &mut Swap<B>) -> Self {
        self.iter().map(|it| it.again(swap)).collect()
    }
}

impl<B: Backend> Repeatable<B> for TensorPrimitive<Amp<B>> {
    fn again(&self, swap: &mut Swap<B>) -> Self {
        match self {
            Self::Float(tensor) => Self::Float(tensor.again(swap)),
            other => other.clone(),
        }
    }
}

impl<B: Backend> Repeatable<B> for HandleKind<Amp<B>> {
    fn again(&self, swap: &mut Swap<B>) -> Self {
        match self {
            Self::Float(tensor) => Self::Float(tensor.again(swap)),
            other => other.clone(),
        }
    }
}

impl<B: Backend> Repeatable<B> for QuantizationParametersPrimitive<Amp<B>> {
    fn again(&self, _: &mut Swap<B>) -> Self {
        Self {
            scales: self.scales.clone(),
            global: self.global.clone(),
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
