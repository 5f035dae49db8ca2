//! The kernels against their portable versions, and what they launch and keep.

use burn::module::Param;
use burn::nn::DropoutConfig;
use burn::tensor::{DType, Device, Int, Tensor, TensorData, s};
use burn_amp::activations::{Dropout, Gelu, softmax};
use burn_amp::{CrossEntropyLossConfig, Embedding, EmbeddingConfig, Precision};
use burn_safe_norm::{LayerNormConfig, RmsNormConfig};
use proptest::prelude::*;

use super::super::counts::launches;
use super::super::harness::alone;
use super::super::kernels::seeded;
use super::super::norm_kernels::{PITCH, backward_from};
use super::super::support::*;
use super::{drawn, labels};

#[derive(Clone, Copy, Debug)]
enum Layout {
    Dense,
    /// With NaN between the rows.
    Pitched,
    Transposed,
    /// Every row is the first.
    Broadcast,
}

impl Layout {
    fn random(
        self,
        [rows, len]: [usize; 2],
        seed: u64,
        dtype: DType,
        device: &Device,
    ) -> Tensor<2> {
        let plain = device.clone().inner();
        let stored =
            |shape: [usize; 2]| typed(&drawn(shape[0] * shape[1], seed), shape, dtype, &plain);
        Tensor::from_inner(match self {
            Self::Dense => stored([rows, len]),
            Self::Pitched => {
                let pad = Tensor::full([rows, PITCH], f32::NAN, (&plain, dtype));
                Tensor::cat(vec![pad.clone(), stored([rows, len]), pad], 1)
                    .slice(s![.., PITCH..PITCH + len])
            }
            Self::Transposed => stored([len, rows]).transpose(),
            Self::Broadcast => stored([1, len]).expand([rows, len]),
        })
    }
}

/// A shape, the layouts of the input and of the output's gradient, and a seed, whose bits also choose the options.
type Case = ([usize; 2], [Layout; 2], u64);

fn cases() -> impl Strategy<Value = Case> {
    use Layout::*;
    let layout = || prop::sample::select(vec![Dense, Dense, Dense, Pitched, Transposed, Broadcast]);
    let len = prop::sample::select(vec![1, 3, 7, 8, 24, 129, 136, 1001, 4104]);
    let shape = prop_oneof![
        3 => (1usize..20, len).prop_map(<[usize; 2]>::from),
        1 => (100usize..700, prop::sample::select(vec![3, 16])).prop_map(<[usize; 2]>::from),
    ];
    (shape, [layout(), layout()], any::<u64>())
}

/// Each of these returns the results that are rounded to `dtype`, and those in f32.
type Run = fn(&Case, DType, &Device) -> [Vec<f32>; 2];

fn norm(&(shape, [layout, other], seed): &Case, dtype: DType, device: &Device) -> [Vec<f32>; 2] {
    let [gamma, beta] = [1, 2].map(|it| Param::from_tensor(vector(&drawn(shape[1], it), device)));
    let input = layout.random(shape, seed, dtype, device).require_grad();
    let output = if seed % 3 == 0 {
        let mut layer = RmsNormConfig::new(shape[1]).with_epsilon(0.1).init(device);
        layer.gamma = gamma.clone();
        layer.forward(input.clone())
    } else {
        let mut layer = LayerNormConfig::new(shape[1])
            .with_epsilon(0.1)
            .init(device);
        (layer.gamma, layer.beta) = (gamma.clone(), (seed % 3 == 1).then(|| beta.clone()));
        layer.forward(input.clone())
    };
    let grads = backward_from(output.clone(), other.random(shape, !seed, dtype, device));
    let averaged = [gamma, beta].into_iter().filter_map(|it| it.grad(&grads));
    [
        [values(output), values(input.grad(&grads).unwrap())].concat(),
        averaged
            .flat_map(|it| values(it / shape[0] as f32))
            .collect(),
    ]
}

/// The low ones are the frequent ones.
fn tokens(count: usize, kinds: usize, seed: u64) -> Vec<i32> {
    let token = |it: f32| (((it + 2.0) / 6.0).powi(4) * kinds as f32 * 0.999) as i32;
    drawn(count, seed).into_iter().map(token).collect()
}

fn loss(
    &(shape @ [rows, classes], [layout, _], seed): &Case,
    dtype: DType,
    device: &Device,
) -> [Vec<f32>; 2] {
    let config = CrossEntropyLossConfig::new()
        .with_pad_tokens((seed & 1 > 0).then(|| vec![1, 0]))
        .with_weights((seed & 2 > 0).then(|| drawn(classes, 1).iter().map(|it| it + 2.5).collect()))
        .with_smoothing((seed & 4 > 0).then_some(0.1));
    let logits = layout.random(shape, seed, dtype, device).require_grad();
    let loss = config
        .init(device)
        .forward(logits.clone(), labels(&tokens(rows, classes, seed), device));
    let grads = (loss.clone() * rows as f32).backward();
    [values(logits.grad(&grads).unwrap()), values(loss)]
}

fn table(shape: [usize; 2], dtype: DType, device: &Device) -> Embedding {
    let mut layer = EmbeddingConfig::new(shape[0], shape[1]).init(device);
    layer.weight = Param::from_tensor(Tensor::zeros(shape, (device, dtype)));
    layer
}

fn embedding(
    &(shape @ [count, width], [_, other], seed): &Case,
    dtype: DType,
    device: &Device,
) -> [Vec<f32>; 2] {
    let layer = table([1 + seed as usize % 30, width], dtype, device);
    let indices = labels(&tokens(count, layer.weight.dims()[0], seed), device).unsqueeze();
    let grads = backward_from(
        layer.forward(indices),
        other.random(shape, seed, dtype, device).unsqueeze(),
    );
    [values(layer.weight.grad(&grads).unwrap()), Vec::new()]
}

pub fn agree_with_the_portable_versions(count: u32, device: &Device) {
    for precision in Precision::supported_by(device) {
        let rounding = match precision {
            Precision::F32 => 2e-5,
            Precision::F16 => 1e-3,
            _ => 1e-2,
        };
        // A table in f32 is Burn's to differentiate.
        let runs: &[Run] = if precision == Precision::F32 {
            &[norm, loss]
        } else {
            &[norm, loss, embedding]
        };
        for run in runs {
            seeded(count, cases(), |case| {
                let [actual, expected] =
                    [device, &cpu()].map(|it| run(&case, precision.dtype(), it));
                assert_close(&actual[0], &expected[0], rounding);
                assert_close(&actual[1], &expected[1], 2e-5);
            });
        }
    }
}

#[test]
fn kernels_agree_with_the_portable_versions_on_random_shapes_and_layouts() {
    agree_with_the_portable_versions(40, &gpu());
}

/// At the first limit a software adapter shares out the work as a real GPU does. The second leaves no room for kernels.
#[test]
fn on_wgpu_they_agree_under_lower_limits_on_bindings() {
    alone(&[], || {
        agree_with_the_portable_versions(25, &with_bindings(8));
        agree_with_the_portable_versions(2, &with_bindings(7));
    });
}

#[test]
fn the_same_batch_gives_the_same_results_bit_for_bit() {
    for run in [norm, loss, embedding] {
        seeded(3, cases(), |case| {
            assert_eq!(
                run(&case, DType::F16, &gpu()),
                run(&case, DType::F16, &gpu())
            )
        });
    }
}

/// One thread alone would run into Mesa's limit on loops.
#[test]
fn a_row_of_300_001_values_and_70_000_lookups_of_one_token_are_summed_whole() {
    let case = ([1, 300_001], [Layout::Dense; 2], 4);
    for run in [norm, loss] {
        let [actual, expected] = [gpu(), cpu()].map(|it| run(&case, DType::F16, &it).concat());
        assert_close(&actual, &expected, 1e-3);
    }
    let layer = table([3, 2], DType::F16, &gpu());
    let indices = (0..70_070).map(|at| i32::from(at % 1001 > 0) * 2).collect();
    let rows = layer.forward(Tensor::<2, Int>::from_data(
        TensorData::new(indices, [70, 1001]),
        &gpu(),
    ));
    let grad = layer.weight.grad(&(rows * 0.5).backward()).unwrap();
    assert_eq!(values(grad), [35.0, 35.0, 0.0, 0.0, 35_008.0, 35_008.0]);
}

#[test]
fn a_norm_takes_four_launches_and_the_loss_three_and_neither_copies_a_pitched_tensor() {
    alone(&[], || {
        let (layer, criterion) = (
            LayerNormConfig::new(64).init(&gpu()),
            CrossEntropyLossConfig::new().init(&gpu()),
        );
        let targets = labels(&[0; 8], &gpu());
        let _ = values(layer.forward(Tensor::<1>::ones([64], &gpu())));
        for layout in [Layout::Dense, Layout::Pitched] {
            let [input, upstream] =
                [0, 1].map(|seed| layout.random([8, 64], seed, DType::F16, &gpu()));
            let (input, mut grads) = (input.require_grad(), Vec::new());
            let of_norm = launches(&gpu(), || {
                grads.push(backward_from(layer.forward(input.clone()), upstream))
            });
            let of_loss = launches(&gpu(), || {
                grads.push(criterion.forward(input.clone(), targets.clone()).backward())
            });
            for (names, ours) in [(of_norm, 4), (of_loss, 3)] {
                let is_ours =
                    |name: &&&str| name.contains("burn_safe_norm") || name.contains("burn_amp");
                // Burn seeds every backward pass with a tensor of ones.
                assert!(
                    names.iter().filter(is_ours).count() == ours && names.len() <= ours + 1,
                    "{names:#?}"
                );
            }
        }
    });
}

#[test]
fn no_layer_holds_more_of_its_inputs_size_than_its_output() {
    alone(&[], || {
        let in_use = || {
            gpu().sync().unwrap();
            gpu().memory_pool_usage().unwrap().bytes_in_use
        };
        let (shape, bytes) = ([128, 512], 128 * 512 * 2);
        let input = Layout::Dense
            .random(shape, 0, DType::F16, &gpu())
            .require_grad();
        let (norm, targets) = (
            LayerNormConfig::new(512).init(&gpu()),
            labels(&[0; 128], &gpu()),
        );
        let (table, dropout) = (
            table([512, 512], DType::F16, &gpu()),
            Dropout::from(DropoutConfig::new(0.5).init()),
        );
        let layers: [(&dyn Fn(Tensor<2>) -> Tensor<2>, u64); 6] = [
            (&|x| norm.forward(x), bytes),
            (&|x| Gelu::new().forward(x), bytes),
            (&|x| softmax(x, 1), bytes),
            (&|x| dropout.forward(x), bytes),
            (
                &|_| table.forward(targets.clone().unsqueeze()).flatten(0, 1),
                bytes,
            ),
            (
                &|x| {
                    CrossEntropyLossConfig::new()
                        .init(&gpu())
                        .forward(x, targets.clone())
                        .unsqueeze()
                },
                0,
            ),
        ];
        let mut outputs = Vec::new();
        for (at, (layer, output)) in layers.into_iter().enumerate() {
            let before = in_use();
            outputs.push(layer(input.clone()));
            let added = in_use() - before;
            assert!(
                (output..output + bytes / 20).contains(&added),
                "layer {at}: {added}"
            );
        }
    });
}
