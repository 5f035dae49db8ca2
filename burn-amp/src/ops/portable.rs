//! The operations in plain tensor arithmetic. They serve the CPU, and are the reference for the
//! kernels. Decisions are taken on the host, where reading a CPU tensor costs nothing.

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::{ExecutionError, Tensor};

use super::method::schedule;
use super::tensor::{
    cast, device_of, flatten, from_floats, from_words, read_floats, read_words, times, unflatten,
};
use super::{
    Check, CheckOut, Evidence, Memory, Portable, Target, Unscale, UnscaleIn, UnscaleOut, Update,
    UpdateIn, UpdateOut, Verdict, record_words,
};
use crate::rule::{self, Findings, INFINITY_BITS, MAGNITUDE_MASK, STATE_WORDS, State, outcome};

type Result<T> = std::result::Result<T, ExecutionError>;

impl Portable for Unscale {
    fn portable(&self, inputs: UnscaleIn<DispatchTensor>) -> Result<UnscaleOut<DispatchTensor>> {
        let mut earlier = inputs.sums.into_iter();
        let add = |grad: DispatchTensor| match earlier.next() {
            Some(sum) => {
                let shape = grad.shape();
                unflatten(flatten(grad) + flatten(sum), shape)
            }
            None => grad,
        };
        let unscaled = unscale(inputs.grads, inputs.scale)?;
        Ok(UnscaleOut {
            sums: unscaled.into_iter().map(add).collect(),
        })
    }
}

impl Portable for Check {
    fn portable(&self, inputs: Evidence<DispatchTensor>) -> Result<CheckOut<DispatchTensor>> {
        Ok(self.judge(inputs)?.out)
    }
}

fn unscale(grads: Vec<DispatchTensor>, scale: DispatchTensor) -> Result<Vec<DispatchTensor>> {
    let (first, second) = rule::unscale_factors(read_floats(flatten(scale))?[0]);
    let one = |grad| times(times(cast(grad, burn::tensor::DType::F32), first), second);
    Ok(grads.into_iter().map(one).collect())
}

struct Judged {
    out: CheckOut<DispatchTensor>,
    state: State,
    /// The sum of squares of each unscaled gradient.
    squares: Vec<f64>,
}

impl Check {
    fn judge(&self, inputs: Evidence<DispatchTensor>) -> Result<Judged> {
        let device = device_of(&inputs.scale);
        let unscaled = unscale(inputs.grads, inputs.scale)?;
        let squares = sums_of_squares(&unscaled)?;

        let mut words = vec![0; record_words(unscaled.len())];
        let mut grad_peak = 0;
        for (flags, sum) in words[STATE_WORDS..].chunks_exact_mut(2).zip(&squares) {
            if !sum.is_finite() {
                flags[usize::from(sum.is_nan())] = 1;
                grad_peak = INFINITY_BITS;
            }
        }
        let losses = read_floats(flatten(inputs.losses))?;
        let loss_bits = losses.iter().map(|loss| loss.to_bits() & MAGNITUDE_MASK);
        let found = Findings {
            loss_peak: loss_bits.max().unwrap_or(0),
            grad_peak,
            norm: root(squares[..self.counted].iter().sum()),
        };

        let mut state = rule::load(&read_words(inputs.shared)?, &read_words(inputs.own)?);
        rule::advance(&mut state, &self.settings, &found);
        rule::store(&state, &mut words);
        let verdict = Verdict {
            record: from_words(&words, &device),
            scale: from_floats(vec![state.scale], &device).into_dispatch(),
        };
        Ok(Judged {
            out: CheckOut { verdict, unscaled },
            state,
            squares,
        })
    }
}

/// NaN for a tensor that holds a NaN, otherwise infinite only for one that holds an infinity.
fn sums_of_squares(tensors: &[DispatchTensor]) -> Result<Vec<f64>> {
    let sum = |tensor: DispatchTensor| flatten(tensor).square().sum();
    let sums = read_floats(Tensor::cat(tensors.iter().cloned().map(sum).collect(), 0))?;

    let shrink = 2f32.powi(-80);
    let widen = |(tensor, total): (&DispatchTensor, f32)| {
        if total != f32::INFINITY {
            return Ok(f64::from(total));
        }
        let shrunk = read_floats(sum(times(tensor.clone(), shrink)))?[0];
        Ok(f64::from(shrunk) / f64::from(shrink).powi(2))
    };
    tensors.iter().zip(sums).map(widen).collect()
}

fn root(sum_of_squares: f64) -> f32 {
    (sum_of_squares.sqrt() as f32).min(f32::MAX)
}

impl Portable for Update {
    fn portable(&self, inputs: UpdateIn<DispatchTensor>) -> Result<UpdateOut<DispatchTensor>> {
        let judged = self.check.judge(inputs.evidence)?;
        let (mut weights, mut memory) = (inputs.weights, inputs.memory);

        if judged.state.outcome == outcome::APPLIED {
            let device = device_of(&memory.counters);
            let mut counters = read_words(memory.counters)?;
            let mut banks: Vec<Tensor<1>> = memory.moments.into_iter().map(flatten).collect();

            let grads = judged.out.unscaled.into_iter().zip(judged.squares);
            for ((weight, target), (grad, squares)) in
                weights.iter_mut().zip(&self.targets).zip(grads)
            {
                let clip = judged.state.clip;
                let own_clip = rule::clip_factor(root(squares) * clip, self.hyper.clip_norm);
                let grad = flatten(times(grad, clip * own_clip));

                let step = &mut counters[target.place.counter];
                *step += 1;
                let range = target.place.offset..target.place.offset + grad.dims()[0];
                let bank = &mut banks[target.place.bank * self.method.moments..];
                let bank = &mut bank[..self.method.moments];
                let part = |moment: &Tensor<1>| moment.clone().slice([range.clone()]);
                let mut moments: Vec<_> = bank.iter().map(part).collect();

                let updated =
                    self.apply(target, *step, flatten(weight.clone()), grad, &mut moments);
                *weight = unflatten(updated, weight.shape());
                for (whole, part) in bank.iter_mut().zip(moments) {
                    whole.inplace(|whole| whole.slice_assign([range.clone()], part));
                }
            }
            memory = Memory {
                moments: banks.into_iter().map(Tensor::into_dispatch).collect(),
                counters: from_words(&counters, &device),
            };
        }

        let narrow =
            |(weight, target): (&DispatchTensor, &Target)| Some(cast(weight.clone(), target.half?));
        Ok(UpdateOut {
            verdict: judged.out.verdict,
            halves: weights
                .iter()
                .zip(&self.targets)
                .filter_map(narrow)
                .collect(),
            weights,
            memory,
        })
    }
}

impl Update {
    /// The formula of [`super::method`].
    fn apply(
        &self,
        target: &Target,
        step: u32,
        mut weight: Tensor<1>,
        mut grad: Tensor<1>,
        moments: &mut [Tensor<1>],
    ) -> Tensor<1> {
        let (method, hyper) = (self.method, self.hyper);
        let now = schedule(&hyper, method.moments >= 2, target.lr, step);

        if method.clamp {
            grad = grad.clamp(-hyper.clip_value, hyper.clip_value);
        }
        if !method.decoupled && target.weight_decay != 0.0 {
            grad = grad + weight.clone() * target.weight_decay;
        }
        if let [first, ..] = moments {
            *first = first.clone() * hyper.beta_1 + grad.clone() * now.gain;
        }
        if let [_, second, ..] = moments {
            *second = second.clone() * hyper.beta_2 + grad.clone().square() * (1.0 - hyper.beta_2);
        }
        if let [_, second, largest] = moments {
            *largest = largest.clone().max_pair(second.clone());
        }
        let direction = match &*moments {
            [] => grad,
            [first] if method.nesterov => grad + first.clone() * hyper.beta_1,
            [first] => first.clone(),
            [first, .., second] => {
                first.clone() / (second.clone().sqrt() * now.correction + hyper.epsilon)
            }
        };

        if method.decoupled && target.weight_decay != 0.0 {
            let mut decay = weight.clone() * (target.lr * target.weight_decay);
            if method.cautious {
                let positive = |tensor: &Tensor<1>| tensor.clone().greater_equal_scalar(0.0);
                decay = decay.mask_fill(positive(&weight).not_equal(positive(&moments[0])), 0.0);
            }
            weight = weight - decay;
        }
        weight - direction * now.step_size
    }
}
