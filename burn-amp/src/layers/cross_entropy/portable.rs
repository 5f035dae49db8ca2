//! The passes in plain tensor operations: the CPU's version, and the reference for the kernels.

use std::ops::Range;

use burn::tensor::{Bool, DType, Int, Tensor};
use burn_amp_core::extension::sum_along;

use super::types::{Loss, UNLABELLED};
use crate::layers::chunks::positions;

/// Each row's largest logit, and the logarithm of its sum of exponentials relative to that.
pub type Statistics = [Tensor<2>; 2];

/// What the targets say. All but the class weights have the shape `[rows, 1]`.
pub struct Labels {
    /// 0 where the target is no class.
    classes: Tensor<2, Int>,
    ignored: Tensor<2, Bool>,
    /// That of each target: 0 where it is ignored, and NaN where it is no class.
    weights: Tensor<2>,
    class_weights: Option<Tensor<2>>,
    /// Of all classes.
    count: usize,
    smoothing: f32,
    mean_weight: f32,
}

impl Labels {
    pub fn new(
        op: &Loss,
        targets: Tensor<1, Int>,
        class_weights: Option<Tensor<1>>,
        count: usize,
    ) -> Self {
        // As floats, since a scalar need not fit the targets' own type.
        let wide = |it: &Tensor<1, Int>| it.clone().cast(burn::tensor::FloatDType::F32);
        let numbers: Tensor<1> = wide(&targets);
        let is = |token: &i32| numbers.clone().equal_scalar(*token as f32);
        let tokens = op.ignored.iter().map(is);
        let ignored = tokens.fold(is(&UNLABELLED), Tensor::bool_or);
        let too_high = numbers.clone().greater_equal_scalar(count as f32);
        let stray = numbers.clone().lower_scalar(0.0).bool_or(too_high);

        let classes = targets.mask_fill(stray.clone(), 0);
        let weights = match &class_weights {
            Some(weights) => weights.clone().select(0, classes.clone()),
            None => numbers.ones_like(),
        };
        let weights = weights
            .mask_fill(stray, f32::NAN)
            .mask_fill(ignored.clone(), 0.0);
        Self {
            classes: classes.unsqueeze_dim(1),
            ignored: ignored.unsqueeze_dim(1),
            weights: weights.unsqueeze_dim(1),
            class_weights: class_weights.map(Tensor::unsqueeze),
            count,
            smoothing: op.smoothing,
            mean_weight: op.mean_weight.unwrap_or(1.0),
        }
    }

    /// Returns the loss and the statistics. It is differentiable if `logits` is.
    pub fn of_logits(&self, logits: Tensor<2>) -> (Tensor<1>, Tensor<1>) {
        let (logarithms, statistics) = self.log_softmax(logits);
        let statistics = Tensor::cat(statistics.into(), 1).without_autodiff();
        let last = self.share().repeat_dim(0, 2);
        let statistics = Tensor::cat(vec![statistics.flatten(0, 1), last], 0);
        (self.mean(self.losses(logarithms)), statistics)
    }

    pub fn of_probabilities(&self, probabilities: Tensor<2>) -> Tensor<1> {
        self.mean(self.of_each(probabilities, false))
    }

    /// The weighted loss of each row, from logits or else from probabilities.
    pub fn of_each(&self, input: Tensor<2>, are_logits: bool) -> Tensor<2> {
        if are_logits {
            return self.losses(self.log_softmax(input).0);
        }
        // As in Burn, which keeps the logarithm and its gradient finite.
        let floor = f32::MIN_POSITIVE.sqrt();
        self.losses(
            self.counted(input.cast(DType::F32), 1.0)
                .clamp_min(floor)
                .log(),
        )
    }

    fn log_softmax(&self, logits: Tensor<2>) -> (Tensor<2>, Statistics) {
        let logits = self.counted(logits.cast(DType::F32), 0.0);
        let top = logits.clone().detach().max_dim(1);
        let shifted = logits - top.clone();
        let log_sum = sum_along(shifted.clone().exp(), 1).log();
        (shifted - log_sum.clone(), [top, log_sum])
    }

    pub fn grad(&self, logits: Tensor<2>, [upstream, statistics]: [Tensor<1>; 2]) -> Tensor<2> {
        let [rows, classes] = logits.dims();
        let statistics = statistics.reshape([rows + 1, 2]).narrow(0, 0, rows);
        let statistics = [0, 1].map(|at| statistics.clone().narrow(1, at, 1));
        let is_target = self.is_target(positions(classes, &logits.device()).unsqueeze(), 0);
        self.grad_of(
            logits,
            (&(0..classes), is_target),
            &statistics,
            &self.gain(upstream),
        )
    }

    /// From the gradient of the mean to that of each row's loss.
    pub fn gain(&self, upstream: Tensor<1>) -> Tensor<2> {
        (upstream * self.share()).unsqueeze()
    }

    /// The gradient of the logits of some `classes`, in their type.
    pub fn grad_of(
        &self,
        logits: Tensor<2>,
        (classes, is_target): (&Range<usize>, Tensor<2, Bool>),
        [top, log_sum]: &Statistics,
        gain: &Tensor<2>,
    ) -> Tensor<2> {
        let (hard, dtype) = (
            self.weights.clone() * (1.0 - self.smoothing),
            logits.dtype(),
        );
        let mass = hard.clone() + self.smoothing * self.mean_weight;
        let grad = (logits.cast(DType::F32) - top.clone() - log_sum.clone()).exp() * mass;
        let mut grad = grad.clone().mask_where(is_target, grad - hard);
        if self.is_smoothed() {
            grad = grad - self.class_weights(classes) * (self.smoothing / self.count as f32);
        }
        self.counted(grad * gain.clone(), 0.0).cast(dtype)
    }

    /// For each row, and for each class that lies one of these `numbers` past `first`.
    pub fn is_target(&self, numbers: Tensor<2, Int>, first: usize) -> Tensor<2, Bool> {
        let own = self.classes.clone().cast(numbers.dtype()) - first as i32;
        numbers.equal(own)
    }

    pub fn is_smoothed(&self) -> bool {
        self.smoothing > 0.0
    }

    /// As a row.
    pub fn class_weights(&self, classes: &Range<usize>) -> Tensor<2> {
        match self.class_weights.clone() {
            Some(weights) => weights.narrow(1, classes.start, classes.len()),
            None => Tensor::ones([1, classes.len()], (&self.weights.device(), DType::F32)),
        }
    }

    fn losses(&self, logarithms: Tensor<2>) -> Tensor<2> {
        let own = logarithms.clone().gather(1, self.classes.clone());
        let all = || sum_along(logarithms * self.class_weights(&(0..self.count)), 1);
        self.losses_from(own, self.is_smoothed().then(all))
    }

    /// From the logarithm of the target's probability and, with smoothing, the weighted sum of `all` the logarithms.
    pub fn losses_from(&self, own: Tensor<2>, all: Option<Tensor<2>>) -> Tensor<2> {
        let hard = own * self.weights.clone() * (1.0 - self.smoothing);
        let soft = all.map(|it| it * (self.smoothing / self.count as f32));
        self.counted(-soft.into_iter().fold(hard, Tensor::add), 0.0)
    }

    pub fn mean(&self, losses: Tensor<2>) -> Tensor<1> {
        sum_along(losses, 0).flatten(0, 1) * self.share()
    }

    /// With `filler` in the rows that are ignored, whatever they held.
    pub fn counted(&self, rows: Tensor<2>, filler: f32) -> Tensor<2> {
        let mask = self.ignored.clone().expand(rows.shape());
        rows.mask_fill(mask, filler)
    }

    /// 1 over the total weight, or 0 if no row counts.
    fn share(&self) -> Tensor<1> {
        let total = sum_along(self.weights.clone(), 0).flatten::<1>(0, 1);
        let is_empty = total.clone().equal_scalar(0.0);
        total.recip().mask_fill(is_empty, 0.0)
    }
}
