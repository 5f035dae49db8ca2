//! Every operation of Burn's backend traits, by signature. Each goes to the inner backend's own
//! version, with its operands cast as [`super::policy`] says.

// An operation that Burn adds with a default body would otherwise bypass the inner backend.
#![deny(clippy::missing_trait_methods)]

use std::ops::Range;

use burn::backend::ops::*;
use burn::backend::quantization::{QuantScheme, QuantizationParametersPrimitive};
use burn::backend::{
    Backend, BackendTypes, BoolDType, Distribution, ExecutionError, FloatDType, IntDType, Scalar,
    Shape, Slice, StreamId, TensorData, TensorMetadata, TensorPrimitive,
};
use burn::tensor::IndexingUpdateOp;
use burn_ir::HandleKind;

use super::Amp;
use super::failure::{Slot, attempt};
use super::handle::{Handle, disguised};
use super::operand::{Operand, Output};
use super::plan::CastPlan;
use super::tensor::{AmpDevice, AmpTensor, Carried, Descent, Form, Mark};
#[cfg(feature = "serve")]
use super::watch::{Kept, Repeatable, Swap, Watch, random};
use crate::dtype::Precision;

type F<B> = AmpTensor<B>;
type I<B> = Carried<<B as BackendTypes>::IntTensorPrimitive>;
/// A mask.
type M<B> = Carried<<B as BackendTypes>::BoolTensorPrimitive>;
type Q<B> = Carried<<B as BackendTypes>::QuantizedTensorPrimitive>;
type D<B> = AmpDevice<<B as BackendTypes>::Device>;
type Read = Result<TensorData, ExecutionError>;

/// Takes rows of operations that share a signature.
macro_rules! delegate {
    (@call $op:ident ($($arg:ident),+)) => {
        delegate!(@watched $op($($arg),+) {
            let mut plan = CastPlan::new(stringify!($op));
            $(Operand::<B>::note(&$arg, &mut plan);)+
            Output::<B>::lift(B::$op($(Operand::<B>::lower($arg, &plan)),+), &plan)
        })
    };
    // A replay runs `body` again later, on stand-ins for the operands.
    (@watched $op:ident ($($arg:ident),+) $body:block) => {
        guarded::<B, _>(|| {
            #[cfg(feature = "serve")]
            let watch = Watch::<B, _>::begin(stringify!($op), |inputs| {
                $(let $arg = Repeatable::<B>::keep(&$arg, inputs);)+
                move |swap: &mut Swap<B>| {
                    $(let $arg = Kept::<B>::again(&$arg, swap);)+
                    $body
                }
            });
            let output = $body;
            #[cfg(feature = "serve")]
            let output = watch.end(output);
            output
        })
    };
    (@one $op:ident ($($arg:ident: $type:ty),+) -> $output:ty) => {
        fn $op($($arg: $type),+) -> $output {
            delegate!(@call $op($($arg),+))
        }
    };
    ($($($op:ident)+ ($($args:tt)+) -> $output:ty;)+) => {
        $(delegate!(@row [$($op)+] ($($args)+) -> $output);)+
    };
    (@row [$($op:ident)+] $args:tt -> $output:ty) => {
        $(delegate!(@one $op $args -> $output);)+
    };
}

mod float;
mod module;
mod other;

fn guarded<B: Backend, T: Output<B>>(work: impl FnOnce() -> T) -> T {
    attempt(work).unwrap_or_else(|failure| T::failed(&failure))
}

/// Burn's server polls a read on some other thread. That thread's stream would wait only until the
/// buffer was allocated, and so could miss later work in place and read old values.
fn on_this_stream<T, R>(
    start: impl FnOnce() -> R,
) -> impl Future<Output = Result<T, ExecutionError>> + Send
where
    R: Future<Output = Result<T, ExecutionError>> + Send,
{
    let (stream, mut read) = (StreamId::current(), attempt(start).map(Box::pin));
    std::future::poll_fn(move |context| match &mut read {
        Ok(read) => stream.executes(|| read.as_mut().poll(context)),
        Err(failure) => Err(ExecutionError::with_context(failure.to_string())).into(),
    })
}
