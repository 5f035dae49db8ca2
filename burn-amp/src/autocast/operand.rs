//! How each type in an operation's signature passes through the decorator.

use std::ops::Range;

use burn::backend::ops::*;
use burn::backend::quantization::{QuantScheme, QuantizationParametersPrimitive};
use burn::backend::{
    Backend, BoolDType, Distribution, FloatDType, IntDType, Scalar, Shape, Slice, TensorData,
    TensorPrimitive,
};
use burn::tensor::IndexingUpdateOp;

use super::Amp;
use super::failure::{Failure, Slot};
use super::plan::CastPlan;
use super::tensor::{AmpDevice, AmpTensor, Carried};

/// An argument.
pub trait Operand<B: Backend> {
    type Inner;
    fn note(&self, _plan: &mut CastPlan) {}
    fn lower(self, plan: &CastPlan) -> Self::Inner;
}

/// A result.
pub trait Output<B: Backend> {
    type Inner;
    fn lift(inner: Self::Inner, plan: &CastPlan) -> Self;
    fn failed(failure: &Failure) -> Self;
}

/// The types after the semicolon are passed by reference.
macro_rules! unchanged {
    (@one $type:ty, $wrapper:ident<$kept:ty>, $copy:expr) => {
        impl<B: Backend> Operand<B> for $type {
            type Inner = Self;
            fn lower(self, _: &CastPlan) -> Self {
                self
            }
        }

        #[cfg(feature = "serve")]
        impl<B: Backend> super::watch::Repeatable<B> for $type {
            type Kept = super::watch::$wrapper<$kept>;
            fn keep(&self, _: &mut super::watch::Inputs<B>) -> Self::Kept {
                super::watch::$wrapper($copy(self))
            }
        }
    };
    ($($type:ty),+; $($lent:ty),+) => {
        $(unchanged!(@one $type, Same<Self>, Clone::clone);)+
        $(unchanged!(@one &$lent, Lent<$lent>, |it: &&$lent| <$lent>::to_owned(it));)+
    };
}

unchanged! {
    bool, usize, f64, [usize; 2], [usize; 3], Range<i64>,
    Shape, TensorData, Distribution, IntDType, BoolDType, IndexingUpdateOp,
    ConvOptions<1>, ConvOptions<2>, ConvOptions<3>, DeformConvOptions<2>,
    ConvTransposeOptions<1>, ConvTransposeOptions<2>, ConvTransposeOptions<3>,
    UnfoldOptions, InterpolateOptions, GridSampleOptions, AttentionModuleOptions;
    [usize], [(usize, usize)], [Slice], QuantScheme
}

impl<B: Backend> Operand<B> for FloatDType {
    type Inner = Self;
    fn lower(self, _: &CastPlan) -> Self {
        self
    }
}

impl<B: Backend> Operand<B> for Scalar {
    type Inner = Self;
    fn note(&self, plan: &mut CastPlan) {
        plan.note_scalar(self.elem());
    }
    fn lower(self, _: &CastPlan) -> Self {
        self
    }
}

impl<B: Backend> Operand<B> for PadMode {
    type Inner = Self;
    fn note(&self, plan: &mut CastPlan) {
        if let PadMode::Constant(value) = *self {
            plan.note_scalar(value.into());
        }
    }
    fn lower(self, _: &CastPlan) -> Self {
        self
    }
}

impl<'a, B: Backend, D> Operand<B> for &'a AmpDevice<D> {
    type Inner = &'a D;
    fn note(&self, plan: &mut CastPlan) {
        plan.precision = self.precision;
    }
    fn lower(self, _: &CastPlan) -> &'a D {
        &self.inner
    }
}

impl<B: Backend> Operand<B> for AmpTensor<B> {
    type Inner = B::FloatTensorPrimitive;
    fn note(&self, plan: &mut CastPlan) {
        plan.note_tensor(self);
    }
    fn lower(self, plan: &CastPlan) -> Self::Inner {
        plan.lower(self)
    }
}

impl<B: Backend, T> Operand<B> for Carried<T> {
    type Inner = T;
    fn note(&self, plan: &mut CastPlan) {
        plan.precision = self.precision;
    }
    fn lower(self, _: &CastPlan) -> T {
        self.inner.take()
    }
}

impl<B: Backend, T: Operand<B>> Operand<B> for Option<T> {
    type Inner = Option<T::Inner>;
    fn note(&self, plan: &mut CastPlan) {
        self.iter().for_each(|operand| operand.note(plan));
    }
    fn lower(self, plan: &CastPlan) -> Self::Inner {
        self.map(|operand| operand.lower(plan))
    }
}

impl<B: Backend, T: Operand<B>> Operand<B> for Vec<T> {
    type Inner = Vec<T::Inner>;
    fn note(&self, plan: &mut CastPlan) {
        self.iter().for_each(|operand| operand.note(plan));
    }
    fn lower(self, plan: &CastPlan) -> Self::Inner {
        self.into_iter().map(|it| it.lower(plan)).collect()
    }
}

impl<B: Backend> Operand<B> for TensorPrimitive<Amp<B>> {
    type Inner = TensorPrimitive<B>;
    fn note(&self, plan: &mut CastPlan) {
        match self {
            Self::Float(tensor) => plan.note_tensor(tensor),
            Self::QFloat(tensor) => plan.precision = tensor.precision,
        }
    }
    fn lower(self, plan: &CastPlan) -> Self::Inner {
        match self {
            Self::Float(tensor) => TensorPrimitive::Float(plan.lower(tensor)),
            Self::QFloat(tensor) => TensorPrimitive::QFloat(tensor.inner.take()),
        }
    }
}

impl<B: Backend> Operand<B> for QuantizationParametersPrimitive<Amp<B>> {
    type Inner = QuantizationParametersPrimitive<B>;
    fn lower(self, _: &CastPlan) -> Self::Inner {
        QuantizationParametersPrimitive {
            scales: self.scales.into_inner(),
            global: self.global.map(AmpTensor::into_inner),
        }
    }
}

impl<B: Backend> Output<B> for AmpTensor<B> {
    type Inner = B::FloatTensorPrimitive;
    fn lift(inner: Self::Inner, plan: &CastPlan) -> Self {
        plan.lift(inner)
    }
    fn failed(failure: &Failure) -> Self {
        Self::lacking(Slot::Failed(failure.clone()))
    }
}

impl<B: Backend, T> Output<B> for Carried<T> {
    type Inner = T;
    fn lift(inner: T, plan: &CastPlan) -> Self {
        plan.carry(inner)
    }
    fn failed(failure: &Failure) -> Self {
        Self::lacking(Slot::Failed(failure.clone()))
    }
}

impl<B: Backend, T: Output<B>> Output<B> for Option<T> {
    type Inner = Option<T::Inner>;
    fn lift(inner: Self::Inner, plan: &CastPlan) -> Self {
        inner.map(|inner| T::lift(inner, plan))
    }
    fn failed(failure: &Failure) -> Self {
        Some(T::failed(failure))
    }
}

impl<B: Backend, T: Output<B>, U: Output<B>> Output<B> for (T, U) {
    type Inner = (T::Inner, U::Inner);
    fn lift((first, second): Self::Inner, plan: &CastPlan) -> Self {
        (T::lift(first, plan), U::lift(second, plan))
    }
    fn failed(failure: &Failure) -> Self {
        (T::failed(failure), U::failed(failure))
    }
}

impl<B: Backend> Output<B> for TensorPrimitive<Amp<B>> {
    type Inner = TensorPrimitive<B>;
    fn lift(inner: Self::Inner, plan: &CastPlan) -> Self {
        match inner {
            TensorPrimitive::Float(tensor) => Self::Float(plan.lift(tensor)),
            TensorPrimitive::QFloat(tensor) => Self::QFloat(plan.carry(tensor)),
        }
    }
    fn failed(failure: &Failure) -> Self {
        Self::Float(Output::<B>::failed(failure))
    }
}

/// The fields after the semicolon are statistics, or the gradients of parameters.
macro_rules! results {
    ($($name:ident { $($field:ident)+; $($wide:ident)* })+) => {$(
        impl<B: Backend> Output<B> for $name<Amp<B>> {
            type Inner = $name<B>;
            fn lift(inner: $name<B>, plan: &CastPlan) -> Self {
                Self {
                    $($field: Output::<B>::lift(inner.$field, plan),)+
                    $($wide: Output::<B>::lift(inner.$wide, &plan.for_parameters()),)*
                }
            }
            fn failed(failure: &Failure) -> Self {
                Self {
                    $($field: Output::<B>::failed(failure),)+
                    $($wide: Output::<B>::failed(failure),)*
                }
            }
        }

        #[cfg(feature = "serve")]
        impl<B: Backend> super::watch::Floats<B> for $name<Amp<B>> {
            fn floats<'a>(&'a mut self, all: &mut Vec<&'a mut AmpTensor<B>>) {
                $(self.$field.floats(all);)+
                $(self.$wide.floats(all);)*
            }
        }
    )+};
}

results! {
    BatchNormTrain { output; mean variance }
    BatchNormTrainBackward { x_grad; gamma_grad beta_grad }
    DeformConv2dBackward { x_grad offset_grad mask_grad; weight_grad bias_grad }
    MaxPool1dWithIndices { output indices; }
    MaxPool2dWithIndices { output indices; }
    MaxPool1dBackward { x_grad; }
    MaxPool2dBackward { x_grad; }
}
