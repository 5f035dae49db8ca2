//! The passes in plain tensor operations: the CPU's version, and the reference for the kernels.

use burn::tensor::{Bool, DType, IndexingUpdateOp, Int, Tensor};
use burn_amp_core::extension::sum_along;

use super::types::{Loss, UNLABELLED};

/// What the targets say. All but the class weights have the shape `[rows, 1]`.
pub struct Labels {
    /// 0 where the target is no class.
    classes: Tensor<2, Int>,
    ignored: Tensor<2, Bool>,
    /// That of each target: 0 where it is ignored, and NaN where it is no class.
    weights: Tensor<2>,
    class_weights: Option<Tensor<2>>,
    smoothing: f32,
    mean_weight: f32,
}

impl Labels {
    pub fn new(
        op: &Loss,
        targets: Tensor<1, Int>,
        class_weights: Option<Tensor<1>>,
        classes: usize,
    ) -> Self {
        // As floats, since a scalar need not fit the targets' own type.
        let wide = |it: &Tensor<1, Int>| it.clone().cast(burn::tensor::FloatDType::F32);
        let numbers: Tensor<1> = wide(&targets);
        let is = |token: &i32| numbers.clone().equal_scalar(*token as f32);
        let tokens = op.ignored.iter().map(is);
        let ignored = tokens.fold(is(&UNLABELLED), Tensor::bool_or);
        let too_high = numbers.clone().greater_equal_scalar(classes as f32);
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

    /// With each row's largest logit, and the logarithm of its sum.
    fn log_softmax(&self, logits: Tensor<2>) -> (Tensor<2>, [Tensor<2>; 2]) {
        let logits = self.counted(logits.cast(DType::F32), 0.0);
        let top = logits.clone().detach().max_dim(1);
        let shifted = logits - top.clone();
        let log_sum = sum_along(shifted.clone().exp(), 1).log();
        (shifted - log_sum.clone(), [top, log_sum])
    }

    pub fn grad(&self, logits: Tensor<2>, [upstream, statistics]: [Tensor<1>; 2]) -> Tensor<2> {
        let ([rows, classes], dtype) = (logits.dims(), logits.dtype());
        let statistics = statistics.reshape([rows + 1, 2]).narrow(0, 0, rows);
        let [top, log_sum] = [0, 1].map(|at| statistics.clone().narrow(1, at, 1));
        let hard = self.weights.clone() * (1.0 - self.smoothing);
        let mass = hard.clone() + self.smoothing * self.mean_weight;

        let mut grad = (logits.cast(DType::F32) - top - log_sum).exp() * mass;
        grad = grad.scatter(1, self.classes.clone(), -hard, IndexingUpdateOp::Add);
        if self.smoothing > 0.0 {
            let soft = self.smoothing / classes as f32;
            grad = match &self.class_weights {
                Some(weights) => grad - weights.clone() * soft,
                None => grad - soft,
            };
        }
        self.counted(grad * (upstream * self.share()).unsqueeze(), 0.0)
            .cast(dtype)
    }

    fn losses(&self, logarithms: Tensor<2>) -> Tensor<2> {
        let [_, classes] = logarithms.dims();
        let own = logarithms.clone().gather(1, self.classes.clone());
        let mut rows = own * self.weights.clone() * (1.0 - self.smoothing);
        if self.smoothing > 0.0 {
            let weighted = match &self.class_weights {
                Some(weights) => logarithms * weights.clone(),
                None => logarithms,
            };
            rows = rows + sum_along(weighted, 1) * (self.smoothing / classes as f32);
        }
        self.counted(-rows, 0.0)
    }

    fn mean(&self, losses: Tensor<2>) -> Tensor<1> {
        sum_along(losses, 0).flatten(0, 1) * self.share()
    }

    /// With `filler` in the rows that are ignored, whatever they held.
    fn counted(&self, rows: Tensor<2>, filler: f32) -> Tensor<2> {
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
