//! The passes, a chunk of queries at a time. They are made of Burn's operations, so the products run on its kernels.
//!
//! A product has one batch axis, for the keys' heads of all samples. The queries of the heads that share those keys are its rows.

use std::ops::Range;

use burn::tensor::kind::Basic;
use burn::tensor::ops::AttentionModuleOptions;
use burn::tensor::{Bool, DType, Int, Shape, Tensor};

use crate::layers::activations::softmax_grad;
use crate::layers::chunks::{chunks, positions};
use crate::layers::wide;

/// A chunk's scores may have this many times the elements of all queries.
const GROWTH: usize = 4;

/// Each query's largest score, and the sum of exponentials relative to that.
type Statistics = [Tensor<4>; 2];

/// Applies dropout to the weights of the chunk with this number, or to their gradient.
pub trait Thin: Fn(Tensor<3>, usize) -> Tensor<3> {}
impl<F: Fn(Tensor<3>, usize) -> Tensor<3>> Thin for F {}

pub struct Passes {
    /// That of all scores.
    shape: [usize; 4],
    key_heads: usize,
    dtype: DType,
    scale: f64,
    softcap: Option<f64>,
    mask: Option<Tensor<4, Bool>>,
    /// Those of the keys, if it is causal.
    positions: Option<Tensor<1, Int>>,
    /// None if there is nothing to compute.
    chunks: Vec<Chunk>,
}

struct Chunk {
    queries: Range<usize>,
    /// The keys up to the last that any of them sees.
    seen: usize,
}

impl Chunk {
    /// Its part of a mask or a bias.
    fn part<K: Basic>(&self, whole: &Tensor<4, K>) -> Tensor<4, K> {
        whole.clone().slice(self.place(whole.dims()))
    }

    fn place(&self, [batch, heads, queries, keys]: [usize; 4]) -> [Range<usize>; 4] {
        let rows = if queries == 1 {
            0..1
        } else {
            self.queries.clone()
        };
        [0..batch, 0..heads, rows, 0..self.seen.min(keys)]
    }

    /// Its rows of the keys or the values.
    fn seen_of(&self, all: &Tensor<3>) -> Tensor<3> {
        all.clone().narrow(1, 0, self.seen)
    }
}

impl Passes {
    pub fn new(
        operands: &[Tensor<4>; 3],
        mask: Option<Tensor<4, Bool>>,
        options: AttentionModuleOptions,
    ) -> Self {
        let [query, key, _] = operands;
        let ([batch, heads, queries, depth], [_, key_heads, keys, _]) = (query.dims(), key.dims());
        let is_empty = operands.iter().any(|it| it.dims().contains(&0));
        let budget = GROWTH * query.shape().num_elements();
        let chunks = chunks(
            if is_empty { 0 } else { queries },
            batch * heads * keys,
            budget,
        );
        let chunk = |rows: Range<usize>| Chunk {
            seen: match options.is_causal {
                true => keys.saturating_sub(queries - rows.end).max(1),
                false => keys,
            },
            queries: rows,
        };
        let device = query.device().without_autodiff();
        Self {
            shape: [batch, heads, queries, keys],
            key_heads,
            dtype: query.dtype(),
            scale: options.scale.unwrap_or((depth as f64).powf(-0.5)),
            softcap: options.softcap,
            mask,
            positions: (options.is_causal && !is_empty)
                .then(|| positions(keys.max(queries), &device)),
            chunks: chunks.into_iter().map(chunk).collect(),
        }
    }

    /// As a product takes it.
    fn grouped(&self, tensor: Tensor<4>) -> Tensor<3> {
        let [batch, heads, rows, len] = tensor.dims();
        tensor.reshape(Shape::new([
            batch * self.key_heads,
            heads / self.key_heads * rows,
            len,
        ]))
    }

    fn by_heads(&self, tensor: Tensor<3>, heads: usize) -> Tensor<4> {
        let [_, rows, len] = tensor.dims();
        tensor.reshape(Shape::new([
            self.shape[0],
            heads,
            rows * self.key_heads / heads,
            len,
        ]))
    }

    fn rows_of(&self, all: &Tensor<4>, chunk: &Chunk) -> Tensor<3> {
        self.grouped(
            all.clone()
                .narrow(2, chunk.queries.start, chunk.queries.len()),
        )
    }

    /// The chunk's scaled queries, and their products with the keys. Scaling afterwards would be too late for f16's range.
    fn products(
        &self,
        query: &Tensor<4>,
        key: &Tensor<3>,
        chunk: &Chunk,
    ) -> (Tensor<3>, Tensor<4>) {
        let query = self.rows_of(query, chunk) * self.scale;
        let products = query.clone().matmul(chunk.seen_of(key).transpose());
        (query, self.by_heads(products, self.shape[1]))
    }

    /// In f32, with minus infinity for what is hidden.
    fn scores(&self, products: Tensor<4>, bias: Option<&Tensor<4>>, chunk: &Chunk) -> Tensor<4> {
        let mut scores = wide(products);
        if let Some(cap) = self.softcap {
            scores = (scores / cap).tanh() * cap;
        }
        if let Some(bias) = bias {
            let dtype = scores.dtype();
            scores = scores + chunk.part(bias).cast(dtype);
        }
        let later = self.positions.as_ref().map(|all| {
            let [.., queries, keys] = self.shape;
            let own = all
                .clone()
                .narrow(0, chunk.queries.start, chunk.queries.len());
            let last = own.unsqueeze_dim::<2>(1) + (keys as i32 - queries as i32);
            all.clone()
                .narrow(0, 0, chunk.seen)
                .unsqueeze()
                .greater(last)
                .unsqueeze()
        });
        let masks = self.mask.iter().map(|it| chunk.part(it)).chain(later);
        masks.fold(scores, |scores, mask| {
            scores.mask_fill(mask, f32::NEG_INFINITY)
        })
    }

    fn weights(&self, scores: Tensor<4>, [top, total]: Statistics) -> Tensor<3> {
        self.grouped(((scores - top).exp() / total).cast(self.dtype))
    }

    /// The heads lie side by side in memory, so that joining them afterwards copies nothing.
    fn joined(&self, parts: Vec<Tensor<3>>) -> Tensor<4> {
        let part = |it| self.by_heads(it, self.shape[1]).swap_dims(1, 2);
        Tensor::cat(parts.into_iter().map(part).collect(), 1).swap_dims(1, 2)
    }

    pub fn forward(
        &self,
        [query, key, value]: [Tensor<4>; 3],
        bias: Option<Tensor<4>>,
        thin: impl Thin,
    ) -> (Tensor<4>, Vec<Statistics>) {
        if self.chunks.is_empty() {
            let ([batch, heads, queries, _], depth) = (self.shape, value.dims()[3]);
            let zeros = Tensor::zeros(
                [batch, heads, queries, depth],
                (&query.device(), self.dtype),
            );
            return (zeros, Vec::new());
        }
        let [key, value] = [key, value].map(|it| self.grouped(it));
        // The clamps are for a query that sees no key, and each is a launch.
        let [.., queries, keys] = self.shape;
        let all_see = self.mask.is_none() && bias.is_none() && queries <= keys;
        let at_least = |it: Tensor<4>, floor: f32| if all_see { it } else { it.clamp_min(floor) };
        let each = |(number, chunk): (usize, &Chunk)| {
            let (_, products) = self.products(&query, &key, chunk);
            // Each use widens the products anew, so that the scores are never in memory.
            let scores = || self.scores(products.clone(), bias.as_ref(), chunk);
            let top = at_least(scores().detach().max_dim(3), f32::MIN);
            let total = at_least((scores() - top.clone()).exp().sum_dim(3), 1.0);
            let weights = self.weights(scores(), [top.clone(), total.clone()]);
            drop(products);
            (
                thin(weights, number).matmul(chunk.seen_of(&value)),
                [top, total],
            )
        };
        let (outputs, statistics) = self.chunks.iter().enumerate().map(each).unzip();
        (self.joined(outputs), statistics)
    }

    /// The gradients of the operands, and that of the bias if it `wants_bias`.
    pub fn backward(
        &self,
        operands: [Tensor<4>; 3],
        (bias, wants_bias): (Option<Tensor<4>>, bool),
        thin: impl Thin,
        statistics: Vec<Statistics>,
        upstream: Tensor<4>,
    ) -> Vec<Tensor<4>> {
        if self.chunks.is_empty() {
            return operands
                .iter()
                .chain(&bias)
                .map(Tensor::zeros_like)
                .collect();
        }
        let [query, key, value] = operands;
        let [key, value] = [key, value].map(|it| self.grouped(it));
        let (mut of_query, mut of_key, mut of_value) = (Vec::new(), None, None);
        let mut of_bias = bias
            .as_ref()
            .filter(|_| wants_bias)
            .map(|it| wide(it.zeros_like()));
        for (number, (chunk, statistics)) in self.chunks.iter().zip(statistics).enumerate() {
            let (query, products) = self.products(&query, &key, chunk);
            let capped = self.softcap.map(|cap| (products.clone(), cap));
            let weights = self.weights(self.scores(products, bias.as_ref(), chunk), statistics);
            let upstream = self.rows_of(&upstream, chunk);
            let term = thin(weights.clone(), number)
                .transpose()
                .matmul(upstream.clone());
            of_value = Some(added(of_value, term));

            let of_weights = thin(upstream.matmul(chunk.seen_of(&value).transpose()), number);
            let mut of_scores =
                softmax_grad(|| wide(weights.clone()), || wide(of_weights.clone()), 2);
            drop((weights, of_weights));
            of_bias = of_bias.map(|sum| self.added_to_bias(sum, of_scores.clone(), chunk));
            if let Some((products, cap)) = capped {
                of_scores =
                    of_scores * (-(wide(self.grouped(products)) / cap).tanh().square() + 1.0);
            }
            let of_scores = of_scores.cast(self.dtype);
            of_key = Some(added(of_key, of_scores.clone().transpose().matmul(query)));
            of_query.push(of_scores.matmul(chunk.seen_of(&key)) * self.scale);
        }
        let of_others = [of_key, of_value].into_iter().flatten();
        let of_others = of_others.map(|it| self.by_heads(it.cast(self.dtype), self.key_heads));
        let of_bias = of_bias.zip(bias).map(|(sum, bias)| sum.cast(bias.dtype()));
        [self.joined(of_query)]
            .into_iter()
            .chain(of_others)
            .chain(of_bias)
            .collect()
    }

    fn added_to_bias(&self, sum: Tensor<4>, of_scores: Tensor<3>, chunk: &Chunk) -> Tensor<4> {
        let shape = sum.dims();
        let shared = (0..4).filter(|axis| shape[*axis] == 1);
        let term = shared.fold(self.by_heads(of_scores, self.shape[1]), Tensor::sum_dim);
        let part = chunk.part(&sum) + term.cast(sum.dtype());
        sum.slice_assign(chunk.place(shape), part)
    }
}

/// The `sum` so far in f32, with one more `term`. Each chunk sees at least the keys that the one before it did, and the last sees all.
fn added(sum: Option<Tensor<3>>, term: Tensor<3>) -> Tensor<3> {
    let term = wide(term);
    match sum {
        None => term,
        Some(sum) if sum.dims() == term.dims() => sum + term,
        Some(sum) => {
            let place = sum.dims().map(|len| 0..len);
            let part = sum + term.clone().slice(place.clone());
            term.slice_assign(place, part)
        }
    }
}
