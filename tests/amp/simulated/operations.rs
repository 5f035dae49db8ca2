//! The simulator's own check: Burn's kernels on it, against Burn's CPU backend.

use burn::tensor::activation::{log_softmax, sigmoid, silu};
use burn::tensor::module::{conv2d, max_pool2d};
use burn::tensor::ops::{ConvOptions, MaxPoolOptions};
use burn::tensor::{DType, Device, IndexingUpdateOp, Int, Tensor, s};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::super::support::*;

type Operation = fn(Tensor<2>, Tensor<2>) -> Tensor<2>;

/// Neither side is a whole number of warps.
const SHAPE: [usize; 2] = [36, 50];

fn rows(like: &Tensor<2>) -> Tensor<1, Int> {
    Tensor::from_ints([35, 0, 7, 7, 20], &like.device())
}

fn images(values: Tensor<2>) -> Tensor<4> {
    values.reshape([2, 9, 10, 10])
}

const OPERATIONS: [(&str, Operation); 18] = [
    ("arithmetic", |a, b| {
        (a.clone() * b.clone() - a) / (b.abs() + 1.0)
    }),
    ("exp and log", |a, b| a.exp() + (b.abs() + 0.5).log() + 2.0),
    ("roots and powers", |a, b| (a.abs() + 0.5).sqrt().powf(b)),
    ("trigonometry", |a, b| a.sin() * b.cos()),
    ("tanh and erf", |a, b| a.tanh() * b.erf()),
    ("activations", |a, b| silu(a) * sigmoid(b)),
    ("rounding", |a, b| {
        a.clone().floor() + b.clone().round() * a + b.ceil()
    }),
    ("masks", |a, b| {
        a.clone()
            .mask_where(a.greater(b.clone()), b)
            .clamp(-1.0, 0.5)
    }),
    ("integers", |a, b| {
        let whole = (a.clone() * 4.0).int();
        (whole.clone() * whole / 3).float().cast(a.dtype()) * b / 8.0
    }),
    ("means", |a, b| a.mean_dim(0) * b.mean_dim(1)),
    ("a mean of all", |a, b| (a * b).mean().unsqueeze()),
    ("extremes", |a, b| a.max_dim(1) * b.min_dim(0)),
    ("log-softmax", |a, b| log_softmax(a, 1) * b / 4.0),
    ("a product", |a, b| a.matmul(b.transpose()) / 16.0),
    ("joining and slicing", |a, b| {
        Tensor::cat(vec![a, b.flip([1])], 1).slice(s![3..30, 45..60])
    }),
    ("indexing", |a, b| {
        let (at, picked) = (rows(&a), a.clone().select(0, rows(&a)));
        b.select_assign(0, at, picked, IndexingUpdateOp::Add)
    }),
    ("a convolution", |a, b| {
        let weight = images(b).slice(s![.., .., ..3, ..3]) / 8.0;
        let options = ConvOptions::new([2, 1], [1, 1], [1, 1], 1);
        conv2d(images(a), weight, None, options).flatten::<2>(1, 3) / 4.0
    }),
    ("pooling", |a, b| {
        let pooled = max_pool2d(images(a), MaxPoolOptions::new([2, 2]));
        (pooled * images(b).slice(s![.., .., ..5, ..5])).flatten(1, 3)
    }),
];

/// The result, and the gradients of both inputs.
fn run(operation: Operation, dtype: DType, device: &Device) -> Vec<f32> {
    // Distinct in their row and column, and exact in every type, so that no side breaks a tie.
    let mut rng = StdRng::seed_from_u64(1);
    let inputs = [7, 11].map(|stride| {
        let offset = rng.random_range(0..127);
        let value = |at: usize| ((offset + at * stride) % 127) as f32 / 32.0 - 2.0 + 1.0 / 64.0;
        let all: Vec<_> = (0..SHAPE[0] * SHAPE[1]).map(value).collect();
        typed(&all, SHAPE, dtype, device).require_grad()
    });
    let output = operation(inputs[0].clone(), inputs[1].clone());
    let grads = output.clone().backward();
    let grads = inputs
        .iter()
        .filter_map(|it| it.grad(&grads))
        .flat_map(values);
    values(output).into_iter().chain(grads).collect()
}

#[test]
fn burns_operations_and_their_gradients_agree_with_the_cpu_in_every_type() {
    for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::F16, 1e-2), (DType::BF16, 8e-2)] {
        for (name, operation) in OPERATIONS {
            println!("{name} in {}", dtype.name());
            let expected = run(operation, DType::F32, &cpu());
            assert_close(&run(operation, dtype, &gpu()), &expected, tolerance);
        }
    }
}
