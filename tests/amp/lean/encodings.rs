//! The encodings and the gate against Burn's operations, in f32 on the CPU.

use burn::config::Config;
use burn::nn;
use burn::tensor::activation::silu;
use burn_amp::activations::gated_silu;
use burn_amp::layers::{PositionalEncodingConfig, RotaryEncodingConfig};

use super::super::harness::{assert_says, panic_of};
use super::*;

type Layer = fn(Tensor<4>) -> Tensor<4>;

fn shifted(x: Tensor<4>) -> Tensor<4> {
    let mut layer =
        RotaryEncodingConfig::new(6, 8).init_with_frequency_scaling(|it| it / 2.0, &x.device());
    layer.shift(4);
    layer.forward(x)
}

fn burns_shifted(x: Tensor<4>) -> Tensor<4> {
    let layer = nn::RotaryEncodingConfig::new(10, 8)
        .init_with_frequency_scaling(|it| it / 2.0, &x.device());
    layer.apply(x, 4)
}

/// Makes neighbours of the values that are half a vector apart, and back.
fn burns_on_halves(x: Tensor<4>) -> Tensor<4> {
    let layer = nn::RotaryEncodingConfig::new(6, 8).init(&x.device());
    let swapped = |x: Tensor<4>, first: i32| {
        x.reshape([2, 3, 5, first, -1])
            .swap_dims(3, 4)
            .flatten::<4>(3, 4)
    };
    swapped(layer.forward(swapped(x, 2)), 4)
}

#[test]
fn they_give_burns_outputs_and_gradients_in_the_type_of_their_input() {
    let pairs: [(Layer, Layer); 5] = [
        (
            |x| {
                RotaryEncodingConfig::new(9, 8)
                    .with_theta(50.0)
                    .init(&x.device())
                    .apply(x, 3)
            },
            |x| {
                nn::RotaryEncodingConfig::new(9, 8)
                    .with_theta(50.0)
                    .init(&x.device())
                    .apply(x, 3)
            },
        ),
        (shifted, burns_shifted),
        (
            |x| {
                RotaryEncodingConfig::new(6, 8)
                    .with_split_halves(true)
                    .init(&x.device())
                    .forward(x)
            },
            burns_on_halves,
        ),
        (
            |x| {
                PositionalEncodingConfig::new(8)
                    .init(&x.device())
                    .forward(x.flatten(0, 1))
                    .unsqueeze()
            },
            |x| {
                nn::PositionalEncodingConfig::new(8)
                    .init(&x.device())
                    .forward(x.flatten(0, 1))
                    .unsqueeze()
            },
        ),
        (
            |x| gated_silu(x.clone() * 8.0, x.flip([3])),
            |x| silu(x.clone() * 8.0) * x.flip([3]),
        ),
    ];
    let run = |layer: Layer, dtype, device: &Device| {
        let x = leaf([2, 5, 3, 8], 0, dtype, device);
        let output = layer(x.clone().swap_dims(1, 2));
        assert_eq!(output.dtype(), dtype);
        // The square needs the output in the backward pass.
        let grads = backward(output.clone() * output.clone());
        [values(output), values(x.grad(&grads).unwrap())]
    };
    for (ours, burns) in pairs {
        let expected = run(burns, DType::F32, &cpu());
        for (device, dtype, tolerance) in settings() {
            assert_near(&run(ours, dtype, &device), &expected, tolerance);
        }
    }
}

#[test]
fn far_positions_keep_their_angles_in_half() {
    for device in devices() {
        let layer = RotaryEncodingConfig::new(100_000, 2).init(&device);
        let turned = layer.apply(typed(&[1.0, 0.0], [1, 2], DType::F16, &device), 99_999);
        assert_close(
            &values(turned),
            &[99_999f64.cos() as f32, 99_999f64.sin() as f32],
            5e-4,
        );
    }
}

#[test]
fn burns_configs_load_and_misfits_are_named() {
    let saved = nn::RotaryEncodingConfig::new(4, 8)
        .with_theta(7.0)
        .to_string();
    assert_eq!(
        RotaryEncodingConfig::load_binary(saved.as_bytes())
            .unwrap()
            .theta,
        7.0
    );
    let saved = nn::PositionalEncodingConfig::new(8)
        .with_max_sequence_size(4)
        .to_string();
    let added = PositionalEncodingConfig::load_binary(saved.as_bytes())
        .unwrap()
        .init(&cpu());
    let saved = nn::LinearConfig::new(2, 3).with_bias(false).to_string();
    assert!(
        !burn_amp::layers::LinearConfig::load_binary(saved.as_bytes())
            .unwrap()
            .bias
    );

    assert_says(
        &RotaryEncodingConfig::new(4, 7)
            .try_init(&cpu())
            .unwrap_err(),
        &["d_model", "even"],
    );
    let (rotary, long) = (
        RotaryEncodingConfig::new(4, 8).init(&cpu()),
        Tensor::<3>::ones([1, 5, 8], &cpu()),
    );
    assert_says(
        &panic_of(|| rotary.forward(long.clone())).unwrap_err(),
        &["4 positions", "[1, 5, 8]"],
    );
    assert_says(
        &panic_of(|| added.forward(long)).unwrap_err(),
        &["up to 4", "[1, 5, 8]"],
    );
}
