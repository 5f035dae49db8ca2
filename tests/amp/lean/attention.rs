//! Attention against Burn's own, in f32 on the CPU.

use burn::nn::DropoutConfig;
use burn::tensor::ops::AttentionModuleOptions as Options;
use burn::tensor::{Bool, module};
use burn_amp::Error;
use burn_amp::activations::Dropout;
use burn_amp::layers::{attention, attention_with_dropout, try_attention};

use super::super::harness::assert_says;
use super::*;

const CAUSAL: Options = Options {
    scale: None,
    softcap: None,
    is_causal: true,
};

#[derive(Clone, Copy, Debug, Default)]
struct Case {
    /// The batch, the heads, those of the keys, the queries and the keys.
    sizes: [usize; 5],
    mask: Option<[usize; 4]>,
    bias: Option<[usize; 4]>,
    options: Options,
}

impl Case {
    /// The output and all gradients.
    fn run(self, is_ours: bool, dtype: DType, device: &Device) -> Vec<Vec<f32>> {
        let [batch, heads, key_heads, queries, keys] = self.sizes;
        let shapes = [
            [batch, queries, heads, 8],
            [batch, keys, key_heads, 8],
            [batch, keys, key_heads, 6],
        ];
        let shapes = shapes.into_iter().chain(self.bias).zip(0..);
        let leaves: Vec<_> = shapes
            .map(|(shape, seed)| leaf(shape, seed, dtype, device))
            .collect();
        let [query, key, value] = [0, 1, 2].map(|at| leaves[at].clone().swap_dims(1, 2) * 2.0);
        let mask = self
            .mask
            .map(|it| drawn(it, 7, DType::F32, device).greater_scalar(0.3));
        let bias = leaves.get(3).cloned();
        let output = if is_ours {
            attention(query, key, value, mask, bias, self.options)
        } else {
            let [key, value] = [key, value].map(|it| {
                it.unsqueeze_dim::<5>(2)
                    .repeat_dim(2, heads / key_heads)
                    .flatten(1, 2)
            });
            let mask = mask.map(|it| it.expand([batch, heads, queries, keys]));
            module::attention(query, key, value, mask, bias, self.options)
        };
        let grads = backward(output.clone());
        let grads = leaves.iter().map(|it| values(it.grad(&grads).unwrap()));
        [values(output)].into_iter().chain(grads).collect()
    }
}

#[test]
fn it_gives_burns_output_and_gradients_in_one_chunk_and_in_several() {
    let sized = |sizes, options| Case {
        sizes,
        options,
        ..Case::default()
    };
    let capped = Options {
        scale: Some(0.7),
        softcap: Some(2.0),
        is_causal: true,
    };
    // The first three have several chunks, and the last of those a shorter one.
    let cases = [
        Case {
            mask: Some([3, 1, 1, 250]),
            ..sized([3, 6, 2, 250, 250], CAUSAL)
        },
        Case {
            bias: Some([1, 8, 70, 900]),
            mask: Some([1, 1, 70, 900]),
            ..sized([1, 8, 8, 70, 900], capped)
        },
        Case {
            bias: Some([2, 1, 1, 600]),
            ..sized([2, 6, 1, 75, 600], Options::default())
        },
        sized([1, 2, 1, 1, 9], CAUSAL),
        sized([1, 1, 1, 5, 1], Options::default()),
        // The first queries see no key.
        sized([2, 2, 2, 9, 4], CAUSAL),
    ];
    for (at, case) in cases.into_iter().enumerate() {
        println!("{case:?}");
        let expected = case.run(false, DType::F32, &cpu());
        // Mesa takes long over each new kernel, so the other cases are only for the CPU and for f16.
        let settings = settings()
            .enumerate()
            .filter(|it| at == 0 || [0, 2].contains(&it.0));
        for (_, (device, dtype, tolerance)) in settings {
            assert_near(&case.run(true, dtype, &device), &expected, tolerance);
        }
    }
}

#[test]
fn the_backward_pass_has_the_dropout_masks_of_the_forward_pass_and_each_chunk_its_own() {
    let dropout: Dropout = DropoutConfig::new(0.5).init().into();
    for (device, dtype, tolerance) in settings() {
        // With the identity as the values, the output is the weights after dropout.
        let identity = Tensor::<2>::eye(128, &device)
            .cast(dtype)
            .unsqueeze::<4>()
            .repeat_dim(1, 32);
        let all = [
            leaf([1, 32, 128, 4], 0, dtype, &device),
            leaf([1, 32, 128, 4], 1, dtype, &device),
            identity.detach().require_grad(),
        ];
        let [query, key, value] = all.clone();
        let output =
            attention_with_dropout(query, key, value, None, None, Options::default(), &dropout);
        let (kept, grads) = (values(output.clone()), backward(output));
        let kept: Vec<_> = kept.iter().map(|it| 2.0 * f32::from(*it > 0.0)).collect();
        let alike = kept
            .iter()
            .zip(&kept[64 * 128..])
            .filter(|(a, b)| a == b)
            .count();
        assert!((alike as f32 / kept.len() as f32 - 0.5).abs() < 0.02);

        let twins = all
            .clone()
            .map(|it| typed(&values(it.clone()), it.dims(), DType::F32, &cpu()).require_grad());
        let [query, key, value] = twins.clone();
        let weights = burn::tensor::activation::softmax(query.matmul(key.transpose()) / 2.0, 3);
        let expected =
            backward((weights * typed(&kept, [1, 32, 128, 128], DType::F32, &cpu())).matmul(value));
        assert_near(
            &all.map(|it| values(it.grad(&grads).unwrap())),
            &twins.map(|it| values(it.grad(&expected).unwrap())),
            tolerance,
        );
    }
}

#[test]
fn nothing_to_attend_to_gives_zeros() {
    for device in devices() {
        for [batch, queries, keys] in [[0, 3, 3], [2, 0, 3], [2, 3, 0]] {
            let [query, key] =
                [queries, keys].map(|it| leaf([batch, 2, it, 4], 0, DType::F32, &device));
            let output = attention(query.clone(), key.clone(), key, None, None, CAUSAL);
            assert_eq!(values(output.clone()), vec![0.0; batch * 2 * queries * 4]);
            assert_eq!(
                values(query.grad(&output.backward()).unwrap()),
                vec![0.0; batch * 2 * queries * 4]
            );
        }
    }
}

#[test]
fn what_does_not_fit_is_named() {
    let of = |shape| Tensor::<4>::ones(shape, &cpu());
    let query = of([2, 4, 5, 8]);
    let refused = |key: Tensor<4>, mask: Option<[usize; 4]>, options| {
        let mask = mask.map(|it| Tensor::<4, Bool>::full(it, false, &cpu()));
        try_attention(query.clone(), key.clone(), key, mask, None, options, None).unwrap_err()
    };
    assert_says(
        &refused(of([2, 3, 5, 8]), None, CAUSAL),
        &["divide", "[2, 3, 5, 8]"],
    );
    assert_says(
        &refused(query.clone(), Some([1, 1, 2, 5]), CAUSAL),
        &["mask", "[2, 4, 5, 5]", "[1, 1, 2, 5]"],
    );
    assert_says(
        &refused(query.clone().cast(DType::F16), None, CAUSAL),
        &["f32, f16, f16"],
    );
    assert_says(
        &refused(Tensor::ones([2, 4, 5, 8], &gpu()), None, CAUSAL),
        &["another tensor on"],
    );
    let capped = Options {
        softcap: Some(0.0),
        ..CAUSAL
    };
    assert!(matches!(
        refused(query.clone(), None, capped),
        Error::InvalidSetting { .. }
    ));
}
