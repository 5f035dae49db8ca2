//! A linear layer fused with the loss. It makes the logits of a few classes at a time, and in the backward pass makes them again.
//!
//! Chunks of classes give finished parts of the weight's gradient. Chunks of rows would need all of that in f32.

use std::ops::Range;

use burn::backend::DispatchTensor;
use burn::tensor::module::linear;
use burn::tensor::{DType, Int, Tensor};
use burn_amp_core::extension::autodiff::{Node, can_attach};
use burn_amp_core::extension::{Tensors, plain, reshaped, sum_along};
use burn_amp_core::or_panic;

use super::portable::{Labels, Statistics};
use super::{CrossEntropyLoss, LAYER};
use crate::error::Result;
use crate::layers::chunks::{chunks, positions};
use crate::layers::expect;
use crate::layers::linear::dense;

/// A chunk's logits may have this many times the elements of the input.
const GROWTH: usize = 4;

impl CrossEntropyLoss {
    /// The mean loss of the logits `input × weight + bias`, which are never all in memory. The shapes are those of Burn's `Linear`:
    /// `[rows, width]`, `[width, classes]` and `[classes]`. For a head that is tied to an embedding, pass the table's transpose.
    ///
    /// The backward pass computes the product again, and keeps only the input and two numbers per row.
    ///
    /// ```
    /// # use burn::tensor::{Int, Tensor};
    /// # use burn_amp::*;
    /// # let device = DeviceSet::find(BackendChoice::Auto)?.first()?.autodiff();
    /// let tokens = EmbeddingConfig::new(1000, 16).init(&device);
    /// let hidden = tokens.forward(Tensor::from_ints([[1, 2, 3]], &device)).flatten(0, 1);
    /// let (head, next) = (tokens.weight.val().transpose(), Tensor::from_ints([2, 3, 4], &device));
    /// let loss = CrossEntropyLoss::new(None, &device).forward_linear(hidden, head, None, next);
    /// assert!(tokens.weight.grad(&loss.backward()).is_some());
    /// # Ok::<_, Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Panics
    ///
    /// Where [`try_forward_linear`](Self::try_forward_linear) returns an error.
    #[doc(alias = "linear_cross_entropy")]
    #[track_caller]
    pub fn forward_linear(
        &self,
        input: Tensor<2>,
        weight: Tensor<2>,
        bias: Option<Tensor<1>>,
        targets: Tensor<1, Int>,
    ) -> Tensor<1> {
        or_panic(self.try_forward_linear(input, weight, bias, targets))
    }

    /// As [`forward_linear`](Self::forward_linear), for input that may not fit.
    ///
    /// # Errors
    ///
    /// As [`try_forward`](Self::try_forward), or if the input, the weight and the bias do not agree in shape, type or device.
    pub fn try_forward_linear(
        &self,
        input: Tensor<2>,
        weight: Tensor<2>,
        bias: Option<Tensor<1>>,
        targets: Tensor<1, Int>,
    ) -> Result<Tensor<1>> {
        check_layer(&input, &weight, bias.as_ref())?;
        let ([rows, width], [_, classes], dtype) = (input.dims(), weight.dims(), input.dtype());
        self.check([rows, classes], &input, &targets)?;
        if !self.logits || rows * width == 0 || !can_attach(&plain(&input)) {
            return self.try_forward(linear(input, dense(weight, dtype), bias), targets);
        }

        let (op, class_weights) = self.settings(&input.device().without_autodiff());
        let head = Head {
            weight: weight.clone().without_autodiff(),
            bias: bias.clone().map(Tensor::without_autodiff),
            labels: Labels::new(&op, targets.without_autodiff(), class_weights, classes),
            chunks: chunks(classes, rows, GROWTH * rows * width),
        };
        let (loss, statistics) = head.forward(input.clone().without_autodiff());
        let wants = [
            input.is_tracked(),
            weight.is_tracked(),
            bias.as_ref().is_some_and(Tensor::is_tracked),
        ];
        let mut parents = vec![input.into_dispatch()];
        parents.extend(wants[1].then(|| weight.into_dispatch()));
        parents.extend(bias.filter(|_| wants[2]).map(Tensor::into_dispatch));
        let backward = move |mut kept: Tensors, upstream| {
            let (input, upstream) = (
                Tensor::from_dispatch(kept.remove(0)),
                Tensor::from_dispatch(upstream),
            );
            let [of_input, others @ ..] = head.backward(input, &statistics, upstream, wants);
            std::iter::once(of_input).chain(others.into_iter().filter(Option::is_some))
        };
        Ok(Node::of(parents)
            .keeping(1)
            .attach(loss.into_dispatch(), backward))
    }
}

fn check_layer(input: &Tensor<2>, weight: &Tensor<2>, bias: Option<&Tensor<1>>) -> Result<()> {
    let (ours @ [_, width], theirs @ [from, classes]) = (input.dims(), weight.dims());
    expect(LAYER, width == from, || {
        format!(
            "takes input of shape [rows, width] and a weight of shape [width, classes], but got {ours:?} and {theirs:?}. \
             For an embedding's table, pass its transpose"
        )
    })?;
    let [len] = bias.map_or([classes], Tensor::dims);
    expect(LAYER, len == classes, || {
        format!("got a weight for {classes} classes, and a bias for {len}")
    })?;
    let (dtype, device) = (input.dtype(), input.device().without_autodiff());
    let others = [(weight.dtype(), weight.device())].into_iter();
    for (other, place) in others.chain(bias.map(|it| (it.dtype(), it.device()))) {
        expect(LAYER, other == dtype || !other.is_float(), || {
            format!(
                "got {} input, and a weight or a bias in {}",
                dtype.name(),
                other.name()
            )
        })?;
        let place = place.without_autodiff();
        expect(LAYER, place == device, || {
            format!("got input on {device:?}, and a weight or a bias on {place:?}")
        })?;
    }
    Ok(())
}

/// Nothing here has autodiff.
struct Head {
    weight: Tensor<2>,
    bias: Option<Tensor<1>>,
    labels: Labels,
    chunks: Vec<Range<usize>>,
}

/// Some of the classes.
struct Chunk {
    classes: Range<usize>,
    weight: Tensor<2>,
    logits: Tensor<2>,
    /// From 0, one for each.
    numbers: Tensor<2, Int>,
}

impl Head {
    fn chunks(&self, input: &Tensor<2>) -> impl Iterator<Item = Chunk> {
        let weight = dense(self.weight.clone(), input.dtype());
        let numbers = positions(self.chunks[0].len(), &input.device()).unsqueeze::<2>();
        self.chunks.iter().cloned().map(move |classes| {
            let weight = weight.clone().narrow(1, classes.start, classes.len());
            let bias = self
                .bias
                .clone()
                .map(|it| it.narrow(0, classes.start, classes.len()));
            Chunk {
                logits: linear(input.clone(), weight.clone(), bias),
                numbers: numbers.clone().narrow(1, 0, classes.len()),
                classes,
                weight,
            }
        })
    }

    /// The sums are relative to the largest logit so far, and move whenever a larger one comes.
    fn forward(&self, input: Tensor<2>) -> (Tensor<1>, Statistics) {
        let labels = &self.labels;
        let zeros = |rows| Tensor::<2>::zeros([rows, 1], (&input.device(), DType::F32));
        let [mut sum, mut own, mut gaps] = [input.dims()[0]; 3].map(zeros);
        // Starting from minus infinity, a row would subtract that from itself.
        let (mut top, mut weight_so_far) = (sum.clone() + f32::MIN, zeros(1));
        for chunk in self.chunks(&input) {
            let logits = || chunk.logits.clone().cast(DType::F32);
            let higher = chunk
                .logits
                .clone()
                .max_dim(1)
                .cast(DType::F32)
                .max_pair(top.clone());
            let (shifted, fall) = (|| logits() - higher.clone(), top - higher.clone());
            sum = sum * fall.clone().exp() + shifted().exp().sum_dim(1);
            let is_target = labels.is_target(chunk.numbers.clone(), chunk.classes.start);
            // `bool_not` would put the whole mask into memory.
            let zeros = Tensor::zeros(chunk.logits.shape(), (&input.device(), DType::F32));
            own = own + zeros.mask_where(is_target, logits()).sum_dim(1);
            if labels.is_smoothed() {
                let weights = labels.class_weights(&chunk.classes);
                gaps =
                    gaps + fall * weight_so_far.clone() + (shifted() * weights.clone()).sum_dim(1);
                weight_so_far = weight_so_far + weights.sum_dim(1);
            }
            top = higher;
        }
        let log_sum = sum.log();
        let all = labels
            .is_smoothed()
            .then(|| gaps - log_sum.clone() * weight_so_far);
        let losses = labels.losses_from(own - top.clone() - log_sum.clone(), all);
        (labels.mean(losses), [top, log_sum])
    }

    /// The gradients of the input, the weight and the bias, if it `wants` them.
    fn backward(
        &self,
        input: Tensor<2>,
        statistics: &Statistics,
        upstream: Tensor<1>,
        wants: [bool; 3],
    ) -> [Option<DispatchTensor>; 3] {
        let (device, dtype, [width, classes]) = (input.device(), input.dtype(), self.weight.dims());
        let gain = self.labels.gain(upstream);
        // A NaN in a row that is ignored would reach the weight's gradient.
        let input = self.labels.counted(input, 0.0);
        let zeros = |rows| Tensor::<2>::zeros([rows, classes], (&device, dtype));
        let (mut of_weight, mut of_bias) =
            (wants[1].then(|| zeros(width)), wants[2].then(|| zeros(1)));
        let mut of_input = None;
        for chunk in self.chunks(&input) {
            let is_target = self.labels.is_target(chunk.numbers, chunk.classes.start);
            let grad =
                self.labels
                    .grad_of(chunk.logits, (&chunk.classes, is_target), statistics, &gain);
            let put = |all: Tensor<2>, part: Tensor<2>| {
                all.slice_assign([0..part.dims()[0], chunk.classes.clone()], part)
            };
            of_weight =
                of_weight.map(|all| put(all, input.clone().transpose().matmul(grad.clone())));
            of_bias = of_bias
                .map(|all| put(all, sum_along(grad.clone().cast(DType::F32), 0).cast(dtype)));
            if wants[0] {
                let term = grad.matmul(chunk.weight.transpose()).cast(DType::F32);
                of_input = Some(of_input.into_iter().fold(term, Tensor::add));
            }
        }
        [
            of_input.map(|it| it.cast(dtype).into_dispatch()),
            of_weight.map(Tensor::into_dispatch),
            of_bias.map(|it| reshaped(it, [classes].into())),
        ]
    }
}
