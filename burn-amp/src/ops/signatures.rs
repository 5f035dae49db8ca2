//! What each operation takes and returns.

use burn::tensor::{DType, Shape, bf16, f16};

use super::method::{Hyper, Method};
use super::{Op, Operand, Spec};
use crate::rule::{STATE_WORDS, Settings};

type One<T> = T;
type Many<T> = Vec<T>;

/// Declares a struct of tensors (`One`), lists of tensors (`Many`) and other such structs, with a
/// `map` over all its tensors.
macro_rules! operands {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $kind:ident),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name<T> {
            $($(#[$field_doc])* pub $field: $kind<T>,)*
        }

        impl<T> $name<T> {
            fn map<U>(self, f: &mut impl FnMut(T) -> U) -> $name<U> {
                $name { $($field: operands!(@map $kind, self.$field, f),)* }
            }
        }
    };
    (@map One, $value:expr, $f:ident) => { $f($value) };
    (@map Many, $value:expr, $f:ident) => { $value.into_iter().map(&mut *$f).collect() };
    (@map $nested:ident, $value:expr, $f:ident) => { $value.map($f) };
}

/// The part of [`Op`] that follows from the two structs.
macro_rules! layout {
    ($name:literal, $input:ident => $output:ident, anchor: $($anchor:ident).+) => {
        const NAME: &'static str = $name;
        type In<T: Operand> = $input<T>;
        type Out<T: Operand> = $output<T>;

        fn map_in<T: Operand, U: Operand>(from: $input<T>, mut f: impl FnMut(T) -> U) -> $input<U> {
            from.map(&mut f)
        }

        fn map_out<T: Operand, U: Operand>(
            from: $output<T>,
            mut f: impl FnMut(T) -> U,
        ) -> $output<U> {
            from.map(&mut f)
        }

        fn anchor<T: Operand>(inputs: &$input<T>) -> &T {
            &inputs.$($anchor).+
        }
    };
}

/// Divides gradients by their scale, in f32, and adds them to running sums if there are any.
#[derive(Clone)]
pub struct Unscale;

operands!(UnscaleIn {
    grads: Many,
    /// None, or an f32 tensor per gradient.
    sums: Many,
    scale: One,
});
operands!(UnscaleOut { sums: Many });

impl Op for Unscale {
    layout!("burn_amp::unscale", UnscaleIn => UnscaleOut, anchor: scale);

    fn output_specs(&self, inputs: &UnscaleIn<Spec>) -> UnscaleOut<Spec> {
        UnscaleOut {
            sums: widened(&inputs.grads),
        }
    }
}

/// Unscales gradients to f32, looks for values that are not finite, and runs the scale rule.
#[derive(Clone)]
pub struct Check {
    pub settings: Settings,
    /// How many of the gradients make up the norm. The rest are only searched.
    pub counted: usize,
    /// The bits of the largest of those that does not skip the step.
    pub grad_limit: u32,
    /// The latest step took another part of the same backward pass.
    pub same_pass: bool,
}

operands!(
    /// What a step is judged on.
    Evidence {
        grads: Many,
        /// The scale that made the gradients, which need not be the current one.
        scale: One,
        /// The losses before scaling, as one f32 vector.
        losses: One,
        /// The record of the scaler's latest step.
        shared: One,
        /// The record of this optimizer's latest step.
        own: One,
    }
);
operands!(Verdict {
    /// The record of this step: see [`STATE_WORDS`].
    record: One,
    /// The next scale, as an f32 tensor.
    scale: One,
});
operands!(CheckOut {
    verdict: Verdict,
    unscaled: Many,
});

impl Op for Check {
    layout!("burn_amp::check", Evidence => CheckOut, anchor: scale);

    fn output_specs(&self, inputs: &Evidence<Spec>) -> CheckOut<Spec> {
        CheckOut {
            verdict: verdict_specs(inputs.grads.len()),
            unscaled: widened(&inputs.grads),
        }
    }
}

/// Judges a step as [`Check`] does and, unless it is skipped, applies an optimizer.
#[derive(Clone)]
pub struct Update {
    pub check: Check,
    pub method: Method,
    pub hyper: Hyper,
    /// One for each weight, and for each counted gradient.
    pub targets: Vec<Target>,
}

/// One parameter's part in an [`Update`].
#[derive(Clone, Copy, Default)]
pub struct Target {
    pub place: Place,
    pub lr: f32,
    pub weight_decay: f32,
    /// The type of the working copy to write beside the f32 weight.
    pub half: Option<DType>,
}

/// Where a parameter's optimizer state is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Place {
    /// Its index among the step counts.
    pub counter: usize,
    /// A bank is one flat f32 tensor per moment, shared by many parameters.
    pub bank: usize,
    /// Its first element in the bank: a multiple of [`Place::ALIGN`].
    pub offset: usize,
}

impl Place {
    pub const ALIGN: usize = 64;
}

operands!(
    /// An optimizer's state. Only these are ever written in place, and only when nothing else holds
    /// them.
    Memory {
        /// The moments of the first bank, then those of the second, and so on.
        moments: Many,
        /// The number of updates of each parameter, as one integer vector.
        counters: One,
    }
);
operands!(UpdateIn {
    evidence: Evidence,
    weights: Many,
    memory: Memory,
});
operands!(UpdateOut {
    verdict: Verdict,
    weights: Many,
    /// One for each target that asks for it.
    halves: Many,
    memory: Memory,
});

impl Op for Update {
    layout!("burn_amp::update", UpdateIn => UpdateOut, anchor: evidence.scale);

    fn output_specs(&self, inputs: &UpdateIn<Spec>) -> UpdateOut<Spec> {
        UpdateOut {
            verdict: verdict_specs(inputs.evidence.grads.len()),
            weights: inputs.weights.clone(),
            halves: narrowed(self.targets.iter().map(|it| it.half), &inputs.weights),
            memory: inputs.memory.clone(),
        }
    }
}

/// Takes the weights that one of Burn's optimizers proposes, as [`Update`] takes its own: a value that
/// would leave its type's range stays as it was, and ends the run.
#[derive(Clone)]
pub struct Assign {
    /// The record of the step, from [`Check`].
    pub record: Vec<u32>,
    /// The type of each weight's working copy.
    pub halves: Vec<Option<DType>>,
}

operands!(AssignIn {
    proposed: Many,
    weights: Many,
    /// Only tells the device.
    scale: One,
});
operands!(AssignOut {
    record: One,
    weights: Many,
    halves: Many,
});

impl Op for Assign {
    layout!("burn_amp::assign", AssignIn => AssignOut, anchor: scale);

    fn output_specs(&self, inputs: &AssignIn<Spec>) -> AssignOut<Spec> {
        AssignOut {
            record: (Shape::new([self.record.len()]), DType::I32),
            weights: inputs.weights.clone(),
            halves: narrowed(self.halves.iter().copied(), &inputs.weights),
        }
    }
}

/// The largest weight whose working copy is finite.
pub fn largest_weight(half: Option<DType>) -> f32 {
    match half {
        Some(DType::F16) => f16::MAX.to_f32(),
        Some(_) => bf16::MAX.to_f32(),
        None => f32::MAX,
    }
}

fn narrowed(halves: impl Iterator<Item = Option<DType>>, weights: &[Spec]) -> Vec<Spec> {
    let narrow = |(half, (shape, _)): (Option<DType>, &Spec)| Some((shape.clone(), half?));
    halves.zip(weights).filter_map(narrow).collect()
}

/// The length of the record of a step with this many gradient tensors.
pub fn record_words(tensors: usize) -> usize {
    STATE_WORDS + 2 * tensors
}

fn verdict_specs(tensors: usize) -> Verdict<Spec> {
    Verdict {
        record: (Shape::new([record_words(tensors)]), DType::I32),
        scale: (Shape::new([1]), DType::F32),
    }
}

fn widened(specs: &[Spec]) -> Vec<Spec> {
    let widen = |(shape, _): &Spec| (shape.clone(), DType::F32);
    specs.iter().map(widen).collect()
}
