//! The operations in plain tensor arithmetic. They serve the CPU, and are the reference for the
//! kernels. Decisions are taken on the host, where reading a CPU tensor costs nothing.

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::{DType, ExecutionError, Tensor};

use super::method::schedule;
use super::tensor::{
    cast, device_of, flatten, from_floats, from_words, read_floats, read_words, times, unflatten,
};
use super::{
    Assign, AssignIn, AssignOut, Check, CheckOut, Evidence, Memory, Portable, Target, Unscale,
    UnscaleIn, UnscaleOut, Update, UpdateIn, UpdateOut, Verdict, largest_weight, record_words,
};
use crate::rule::{
    self, DIVERGED_WORD, Findings, INFINITY_BITS, MAGNITUDE_MASK, STATE_WORDS, State, outcome,
};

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
    let one = |grad| times(times(cast(grad, DType::F32), first), second);
    Ok(grads.into_iter().map(one).collect())
}

struct Judged {
    out: CheckOut<DispatchTensor>,
    state: State,
    record: Vec<u32>,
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
        let peaks = of_each(&unscaled, |it| flatten(it).max_abs())?;
        for (at, flags) in words[STATE_WORDS..].chunks_exact_mut(2).enumerate() {
            // A maximum may pass over a NaN, and a sum never does.
            let peak = match squares[at] {
                sum if !sum.is_finite() => INFINITY_BITS + u32::from(sum.is_nan()),
                _ if at < self.counted => peaks[at].to_bits(),
                _ => 0,
            };
            flags[usize::from(peak > INFINITY_BITS)] = u32::from(peak > self.grad_limit);
            grad_peak = grad_peak.max(peak);
        }
        let losses = read_floats(flatten(inputs.losses))?;
        let loss_bits = losses.iter().map(|loss| loss.to_bits() & MAGNITUDE_MASK);
        let found = Findings {
            loss_peak: loss_bits.max().unwrap_or(0),
            grad_peak,
            grad_limit: self.grad_limit,
            same_pass: self.same_pass,
            norm: root(squares[..self.counted].iter().sum()),
        };

        let own = read_words(inputs.own)?;
        let mut state = rule::load(&read_words(inputs.shared)?, &own);
        rule::advance(&mut state, &self.settings, &found);
        rule::store(&state, &mut words);
        rule::extend_history(&state, &own, &mut words);
        let verdict = Verdict {
            record: from_words(&words, &device),
            scale: from_floats(vec![state.scale], &device).into_dispatch(),
        };
        Ok(Judged {
            out: CheckOut { verdict, unscaled },
            state,
            record: words,
            squares,
        })
    }
}

/// One number from each tensor, in one read.
fn of_each(
    tensors: &[DispatchTensor],
    number: impl Fn(DispatchTensor) -> Tensor<1>,
) -> Result<Vec<f32>> {
    read_floats(Tensor::cat(
        tensors.iter().cloned().map(number).collect(),
        0,
    ))
}

/// NaN for a tensor that holds a NaN, otherwise infinite only for one that holds an infinity.
fn sums_of_squares(tensors: &[DispatchTensor]) -> Result<Vec<f64>> {
    let sum = |tensor: DispatchTensor| flatten(tensor).square().sum();
    let sums = of_each(tensors, sum)?;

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
        let (mut weights, mut memory) = (inputs.weights.clone(), inputs.memory);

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

        let assign = Assign {
            record: judged.record,
            halves: self.targets.iter().map(|target| target.half).collect(),
        };
        let scale = judged.out.verdict.scale;
        let AssignOut {
            record,
            weights,
            halves,
        } = assign.portable(AssignIn {
            proposed: weights,
            weights: inputs.weights,
            scale: scale.clone(),
        })?;
        Ok(UpdateOut {
            verdict: Verdict { record, scale },
            weights,
            halves,
            memory,
        })
    }
}

impl Portable for Assign {
    fn portable(&self, inputs: AssignIn<DispatchTensor>) -> Result<AssignOut<DispatchTensor>> {
        let (device, mut record) = (device_of(&inputs.scale), self.record.clone());
        let mut weights = inputs.proposed;
        let squares = sums_of_squares(&weights)?;
        for (at, old) in inputs.weights.into_iter().enumerate() {
            let largest = largest_weight(self.halves[at]);
            if squares[at].sqrt() < f64::from(largest) / 2.0 {
                continue;
            }
            let size = |value: f32| value.to_bits() & MAGNITUDE_MASK;
            let (shape, mut values) = (old.shape(), read_floats(flatten(weights[at].clone()))?);
            for (value, old) in values.iter_mut().zip(read_floats(flatten(old))?) {
                if size(*value) > size(largest).max(size(old)) {
                    (*value, record[DIVERGED_WORD], record[STATE_WORDS + 2 * at]) = (old, 1, 1);
                }
            }
            weights[at] = unflatten(from_floats(values, &device), shape);
        }
        let narrow = |(weight, half): (&DispatchTensor, &Option<DType>)| {
            Some(cast(weight.clone(), (*half)?))
        };
        Ok(AssignOut {
            record: from_words(&record, &device),
            halves: weights
                .iter()
                .zip(&self.halves)
                .filter_map(narrow)
                .collect(),
            weights,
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
