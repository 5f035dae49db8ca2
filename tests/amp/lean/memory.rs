//! Bytes in the GPU's pool. Each test has a process of its own.

use burn::module::{Lora, QLora, Quantizer};
use burn::nn::DropoutConfig;
use burn::tensor::ops::AttentionModuleOptions;
use burn::tensor::quantization::{Calibration, QuantValue};
use burn_amp::activations::{Dropout, Gelu, gated_silu, softmax};
use burn_amp::layers::{LinearConfig, PositionalEncodingConfig, attention};
use burn_amp::{CrossEntropyLoss, Precision};
use burn_safe_norm::{BatchNormConfig, LayerNormConfig};

use super::super::half::common::peak;
use super::super::harness::alone;
use super::*;

fn in_use() -> u64 {
    gpu().sync().unwrap();
    gpu().memory_pool_usage().unwrap().bytes_in_use
}

/// The bytes that `forward` keeps for the backward pass, and the most that both passes add.
fn bytes_of<const D: usize>(forward: impl Fn() -> Tensor<D>) -> [u64; 2] {
    let loss = || forward().cast(DType::F32).sum();
    loss().backward();
    let before = in_use();
    let passes = || {
        let (loss, kept) = (loss(), in_use() - before);
        let _grads = loss.backward();
        Ok((kept, in_use()).0)
    };
    let (kept, peak) = peak::measure(&gpu(), &[], passes).unwrap();
    [kept, peak.unwrap() - before]
}

#[test]
fn attention_and_the_head_never_hold_all_scores_or_all_logits() {
    alone(&[], || {
        let [short, long] = [256, 1024].map(|length| {
            let x = leaf([1, 8, length, 8], 0, DType::F16, &gpu());
            let options = AttentionModuleOptions {
                is_causal: true,
                ..Default::default()
            };
            bytes_of(|| attention(x.clone(), x.clone(), x.clone(), None, None, options))[1]
        });
        assert!(
            long <= 4 * short && long < 8 * 1024 * 1024 * 2 / 4,
            "{short} and {long}"
        );

        let [input, weight] = [[512, 8], [8, 8192]].map(|it| leaf(it, 0, DType::F16, &gpu()));
        let (criterion, targets) = (
            CrossEntropyLoss::new(None, &gpu()),
            tokens([512], 9, 0, &gpu()),
        );
        let [_, peak] = bytes_of(|| {
            criterion.forward_linear(input.clone(), weight.clone(), None, targets.clone())
        });
        assert!(peak < 512 * 8192 * 2 / 4, "{peak}");
    });
}

#[test]
fn recomputing_keeps_one_tensor_for_each_block() {
    alone(&[], || {
        let [one, three] = [1, 3].map(|layers| {
            let model = wrap(small_llama(layers, 0.1, 256, true, &gpu()), modest());
            let text = tokens([2, 256], 64, 0, &gpu());
            bytes_of(|| loss_of(&model, text.clone()))[0]
        });
        let each = (three - one) as f32 / (2.0 * 2.0 * 256.0 * 32.0 * 2.0);
        assert!((1.0..1.05).contains(&each), "{each}");
    });
}

#[test]
fn an_adapter_keeps_no_copy_of_its_base() {
    alone(&[], || {
        let (x, lora) = (leaf([4, 512], 0, DType::F16, &gpu()), Lora::new(2, 2.0));
        let plain = || {
            LinearConfig::new(512, 512)
                .with_bias(false)
                .init(&gpu())
                .no_grad()
        };
        let scheme = gpu()
            .settings()
            .quantization
            .scheme
            .with_value(QuantValue::Q8S);
        let quantized = QLora::new(lora.clone(), Quantizer::new(Calibration::MinMax, scheme));
        for layer in [plain().apply_lora(lora), plain().apply_qlora(quantized)] {
            let model = in_half(Precision::F16).init(layer).unwrap();
            let [kept, _] = bytes_of(|| model.forward(x.clone()));
            assert!(kept < 512 * 512 / 16, "{kept}");
        }
    });
}

#[test]
fn no_layer_keeps_more_under_burns_checkpointing() {
    fn dropout() -> Dropout {
        DropoutConfig::new(0.1).init().into()
    }
    type Layer = fn(Tensor<3>) -> Tensor<3>;
    let layers: [Layer; 7] = [
        |x| softmax(x, 2),
        |x| dropout().forward(softmax(x * 0.5, 2)),
        |x| Gelu::new_approximate().forward(x),
        |x| gated_silu(x.clone(), x),
        |x| {
            LayerNormConfig::new(64)
                .init(&x.device())
                .forward(x.clone() + dropout().forward(x))
        },
        |x| BatchNormConfig::new(64).init(&x.device()).forward(x),
        |x| {
            PositionalEncodingConfig::new(64)
                .with_max_sequence_size(64)
                .init(&x.device())
                .forward(x)
        },
    ];
    alone(&[], || {
        let devices = || [gpu(), gpu().gradient_checkpointing()];
        for (at, layer) in layers.into_iter().enumerate() {
            let [without, with] = devices().map(|device| {
                let [x, weight] =
                    [[8, 64, 64], [1, 64, 64]].map(|it| leaf(it, 0, DType::F16, &device));
                bytes_of(|| layer(x.clone().matmul(weight.clone())).matmul(weight.clone()))[0]
            });
            assert!(
                with <= without,
                "layer {at} keeps {with}, and {without} without checkpointing"
            );
        }
        for has_adapters in [false, true] {
            let [without, with] = devices().map(|device| {
                let net = small_llama(2, 0.1, 64, false, &device);
                let model = wrap(
                    if has_adapters {
                        net.with_adapters(2, 0)
                    } else {
                        net
                    },
                    modest(),
                );
                bytes_of(|| loss_of(&model, tokens([4, 64], 64, 0, &device)))
            });
            assert!(
                with[0] <= without[0] && with[1] <= without[1],
                "{with:?}, and {without:?} without checkpointing"
            );
        }
    });
}

#[test]
fn the_gradient_of_a_linear_layer_takes_two_bytes_for_each_weight() {
    alone(&[], || {
        let model = wrap(LinearConfig::new(256, 256).init(&gpu()), modest());
        let x = drawn([4, 2, 256], 0, DType::F16, &gpu());
        let [_, peak] = bytes_of(|| model.forward(x.clone()));
        assert!(peak < 3 * 256 * 256, "{peak}");
    });
}
