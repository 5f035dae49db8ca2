//! What the kernels take on trust, checked for an operation that has come over the network.

use std::collections::HashSet;

use burn::tensor::DType;

use super::*;
use crate::rule::{FINITE_BITS, STATE_WORDS};

type Valid = Result<(), &'static str>;

pub trait Validate: Op {
    /// An error says what does not fit.
    fn validate(&self, inputs: &Self::In<Spec>) -> Valid;
}

fn require(holds: bool, otherwise: &'static str) -> Valid {
    holds.then_some(()).ok_or(otherwise)
}

/// The length of a vector of this type.
fn length((shape, actual): &Spec, dtype: DType) -> Option<usize> {
    let is_vector = shape.num_dims() == 1 && *actual == dtype;
    Some(shape.num_elements()).filter(|len| is_vector && *len <= MAX_ELEMENTS)
}

fn gradients(grads: &[Spec], scale: &Spec) -> Valid {
    let fits = |(shape, dtype): &Spec| {
        let sized = (1..=MAX_ELEMENTS).contains(&shape.num_elements());
        sized && matches!(dtype, DType::F16 | DType::BF16 | DType::F32)
    };
    require(!grads.is_empty(), "there are no gradients")?;
    require(
        grads.iter().all(fits),
        "a gradient is empty, too large or of another type",
    )?;
    require(
        length(scale, DType::F32) == Some(1),
        "the scale is not one f32",
    )
}

/// One f32 tensor of the same shape for each gradient.
fn paired(tensors: &[Spec], grads: &[Spec]) -> Valid {
    let fits = |((shape, dtype), grad): (&Spec, &Spec)| *shape == grad.0 && *dtype == DType::F32;
    let all_fit = tensors.len() == grads.len() && tensors.iter().zip(grads).all(fits);
    require(all_fit, "the weights or sums do not match the gradients")
}

impl Validate for Unscale {
    fn validate(&self, inputs: &UnscaleIn<Spec>) -> Valid {
        gradients(&inputs.grads, &inputs.scale)?;
        match inputs.sums.is_empty() {
            true => Ok(()),
            false => paired(&inputs.sums, &inputs.grads),
        }
    }
}

impl Validate for Check {
    fn validate(&self, inputs: &Evidence<Spec>) -> Valid {
        gradients(&inputs.grads, &inputs.scale)?;
        require(
            (1..=inputs.grads.len()).contains(&self.counted),
            "it counts other gradients than it has",
        )?;
        require(
            self.grad_limit <= FINITE_BITS,
            "the limit on gradients is not finite",
        )?;
        require(
            length(&inputs.losses, DType::F32) > Some(0),
            "the losses are not an f32 vector",
        )?;
        let whole = |record| length(record, DType::I32) >= Some(STATE_WORDS);
        require(
            whole(&inputs.shared) && whole(&inputs.own),
            "a record is too short or of another type",
        )
    }
}

impl Validate for Update {
    fn validate(&self, inputs: &UpdateIn<Spec>) -> Valid {
        self.check.validate(&inputs.evidence)?;
        paired(
            &inputs.weights,
            &inputs.evidence.grads[..self.check.counted],
        )?;
        require(
            self.targets.len() == inputs.weights.len(),
            "the targets do not match the weights",
        )?;
        let (method, memory) = (self.method, &inputs.memory);
        let known =
            method.moments <= 3 && !method.assign && (method.moments > 0 || !method.cautious);
        require(known, "the method is unknown")?;

        let (counters, mut taken) = (length(&memory.counters, DType::I32), HashSet::new());
        for (Target { place, .. }, (shape, _)) in self.targets.iter().zip(&inputs.weights) {
            let own_counter = Some(place.counter) < counters && taken.insert(place.counter);
            require(own_counter, "a step count is missing or shared")?;
            require(
                place.offset.is_multiple_of(Place::ALIGN),
                "an offset is not aligned",
            )?;
            let first = place.bank.saturating_mul(method.moments);
            let bank = memory
                .moments
                .get(first..first.saturating_add(method.moments));
            let end = place.offset.saturating_add(shape.num_elements());
            // A moment's bank is padded, so the largest parameter's is longer than any gradient.
            let holds = |(shape, dtype): &Spec| {
                shape.num_dims() == 1 && *dtype == DType::F32 && shape[0] >= end
            };
            require(
                bank.is_some_and(|it| it.iter().all(holds)),
                "a moment lies outside its bank",
            )?;
        }
        let floats = memory.moments.iter().all(|(_, dtype)| *dtype == DType::F32);
        require(floats, "a bank is not f32")
    }
}

impl Validate for Assign {
    fn validate(&self, inputs: &AssignIn<Spec>) -> Valid {
        gradients(&inputs.proposed, &inputs.scale)?;
        paired(&inputs.weights, &inputs.proposed)?;
        require(
            self.halves.len() == inputs.weights.len(),
            "the types do not match the weights",
        )?;
        require(
            self.record.len() >= record_words(self.halves.len()),
            "the record is too short",
        )
    }
}
