//! The normalization rule, and the layer's settings and errors.

use burn::module::Module;
use burn::nn::{Linear, LinearConfig};
use burn::tensor::{DType, Device, FloatDType, Tensor};
use burn_amp::{Outcome, Precision};
use burn_safe_norm::{BatchNorm, BatchNormConfig};
use log::Level;

use super::harness::{alone, logged};
use super::support::*;

pub fn layer(channels: usize, device: &Device) -> BatchNorm {
    BatchNormConfig::new(channels).init(device)
}

/// The running mean, then the running variance.
pub fn statistics(norm: &BatchNorm) -> Vec<f32> {
    [
        values(norm.running_mean.value()),
        values(norm.running_var.value()),
    ]
    .concat()
}

pub fn column(values: &[f32], device: &Device) -> Tensor<2> {
    typed(values, [values.len(), 1], DType::F32, device)
}

#[test]
fn one_value_per_channel_is_normalized_with_the_running_statistics_and_still_trains() {
    for device in norm_devices() {
        let (norm, input) = (layer(1, &device), column(&[3.0], &device).require_grad());
        let output = norm.forward(input.clone());
        let grads = output.clone().backward();

        assert_close(&values(output), &[3.0], 1e-5);
        assert_close(&values(input.grad(&grads).unwrap()), &[1.0], 1e-5);
        assert_close(&values(norm.gamma.grad(&grads).unwrap()), &[3.0], 1e-5);
        assert_eq!(values(norm.beta.grad(&grads).unwrap()), [1.0]);
        assert_eq!((statistics(&norm), norm.fallbacks()), (vec![0.0, 1.0], 1));
    }
}

#[test]
fn the_fallback_is_decided_by_values_per_channel_not_by_batch_size() {
    let cases = [
        ([1, 3, 1, 1], 2, true),
        ([1, 3, 2, 2], 2, false),
        ([2, 3, 1, 1], 2, false),
        ([1, 3, 2, 2], 5, true),
        ([5, 3, 1, 1], 5, false),
    ];
    for device in norm_devices() {
        for (shape, min_values, falls_back) in cases {
            let norm = BatchNormConfig::new(3)
                .with_min_values(min_values)
                .init(&device);
            let ramp: Vec<_> = (1..=shape.iter().product())
                .map(|at: usize| at as f32)
                .collect();
            let output = values(norm.forward(typed(&ramp, shape, DType::F32, &device)));

            let means = &statistics(&norm)[..3];
            match falls_back {
                true => assert_close(
                    &[&output[..], means].concat(),
                    &[&ramp[..], &[0.0; 3]].concat(),
                    1e-5,
                ),
                false => assert!(
                    output[0] < -0.9 && means.iter().all(|it| *it > 0.1),
                    "{output:?}"
                ),
            }
            assert_eq!(norm.fallbacks(), u64::from(falls_back));
        }
    }
}

#[test]
fn an_empty_batch_gives_an_empty_output_and_changes_nothing() {
    for device in norm_devices() {
        let norm = layer(2, &device);
        assert_eq!(
            norm.forward(Tensor::<2>::zeros([0, 2], &device)).dims(),
            [0, 2]
        );
        assert_eq!(
            norm.forward(Tensor::<3>::zeros([4, 2, 0], &device)).dims(),
            [4, 2, 0]
        );
        let grads = norm
            .forward(Tensor::<2>::zeros([0, 2], &device))
            .sum()
            .backward();
        assert_eq!(values(norm.gamma.grad(&grads).unwrap()), [0.0, 0.0]);
        assert_eq!(
            (statistics(&norm), norm.fallbacks()),
            (vec![0.0, 0.0, 1.0, 1.0], 0)
        );
    }
}

#[test]
fn a_channel_that_is_not_finite_shows_in_the_output_and_spares_its_statistics() {
    // The last is finite, but its variance is not.
    let bad = [f32::INFINITY, f32::NEG_INFINITY, f32::NAN, 1e30];
    for device in norm_devices() {
        for (value, batch) in bad.into_iter().flat_map(|it| [(it, 2), (it, 700)]) {
            for at in [0, batch - 1] {
                let mut input = [1.0, 1.0, 3.0, 3.0].repeat(batch / 2);
                input[2 * at] = value;
                let norm = layer(2, &device);
                let output = values(norm.forward(typed(&input, [batch, 2], DType::F32, &device)));

                let healthy = |pair: &[f32]| [pair[0].is_finite(), pair[1].is_finite()];
                assert!(
                    output.chunks(2).all(|it| healthy(it) == [false, true]),
                    "{value}"
                );
                assert_close(&statistics(&norm), &[0.0, 0.2, 1.0, 1.0], 1e-6);
                assert_eq!(norm.rejected_updates().unwrap(), 1);

                let later = norm
                    .valid()
                    .forward(Tensor::<2>::ones([1, 2], &device.clone().inner()));
                assert_close(&values(later), &[1.0, 0.8], 1e-5);
            }
        }
    }
}

#[test]
fn half_input_whose_variance_overflows_its_type_is_normalized() {
    for device in norm_devices() {
        for precision in Precision::supported_by(&device) {
            let (norm, dtype) = (layer(1, &device), precision.dtype());
            let output = norm.forward(typed(&[-300.0, 300.0], [2, 1], dtype, &device));
            assert_eq!(output.dtype(), dtype);
            assert_close(&values(output), &[-1.0, 1.0], 1e-6);
            assert_close(&statistics(&norm), &[0.0, 9000.9], 1e-6);
        }
    }
}

#[test]
fn a_large_mean_costs_the_variance_little_precision() {
    for device in norm_devices() {
        for pairs in [1, 50_000] {
            let norm = BatchNormConfig::new(1).with_momentum(1.0).init(&device);
            let _ = norm.forward(column(&[10_000.0, 10_001.0].repeat(pairs), &device));
            let found = statistics(&norm);
            assert_close(&found[..1], &[10_000.5], 1e-6);
            // The means of the parts are f32, and so only within 0.0005. A sum of squares is off by 8.
            assert_close(&found[1..], &[0.25], 1e-4);
        }
    }
}

#[test]
fn an_outlier_in_first_place_costs_the_mean_no_precision() {
    let mut input = vec![0.1; 100_000];
    input[0] = 1e6;
    for device in norm_devices() {
        let norm = BatchNormConfig::new(1).with_momentum(1.0).init(&device);
        let _ = norm.forward(column(&input, &device));
        assert_close(&statistics(&norm)[..1], &[10.1], 1e-2);
    }
}

#[test]
fn a_layer_that_has_lost_its_checkpointing_strategy_takes_that_of_any_batch() {
    let device = cpu().gradient_checkpointing();
    let norm = layer(1, &device).valid().train();
    for batch in [&[1.0, 3.0][..], &[1.0]] {
        let grads = norm.forward(column(batch, &device)).sum().backward();
        assert_eq!(
            values(norm.beta.grad(&grads).unwrap()),
            [batch.len() as f32]
        );
    }
}

#[test]
fn the_running_variance_is_biased_unless_asked_otherwise() {
    for device in norm_devices() {
        for (unbiased, expected) in [(false, 1.0), (true, 1.1)] {
            let norm = BatchNormConfig::new(1)
                .with_unbiased_running_var(unbiased)
                .init(&device);
            assert_close(
                &values(norm.forward(column(&[1.0, 3.0], &device))),
                &[-1.0, 1.0],
                1e-5,
            );
            assert_close(&statistics(&norm), &[0.2, expected], 1e-6);
        }
    }
}

#[test]
fn under_gradient_checkpointing_a_batch_counts_once_and_gradients_are_the_same() {
    for device in norm_devices() {
        let run = |device: &Device| {
            let (norm, input) = (
                layer(1, device),
                column(&[3.0, 4.0, 8.0], device).require_grad(),
            );
            let output = norm.forward(input.clone() * 2.0).exp();
            let grad = input
                .grad(&(output.clone() * output).sum().backward())
                .unwrap();
            let loaded = layer(1, device).load_record(norm.into_record());
            assert_close(&statistics(&loaded)[..1], &[1.0], 1e-6);
            values(grad)
        };
        assert_close(
            &run(&device.clone().gradient_checkpointing()),
            &run(&device),
            1e-5,
        );
    }
}

#[test]
fn batches_from_several_threads_all_reach_the_statistics() {
    for device in norm_devices() {
        let norm = layer(1, &device);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                let (norm, device) = (norm.clone(), &device);
                scope.spawn(move || values(norm.forward(column(&[9.0, 11.0], device))));
            }
        });
        assert_close(
            &statistics(&norm)[..1],
            &[10.0 * (1.0 - 0.9f32.powi(4))],
            1e-6,
        );
    }
}

#[test]
fn it_warns_once_when_every_batch_falls_back_and_not_for_a_short_last_batch() {
    let warnings = |full_every: usize| {
        let norm = layer(1, &cpu());
        let batch = |step: usize| &[1.0, 2.0][..1 + usize::from(step.is_multiple_of(full_every))];
        logged(Level::Warn, || {
            (1..300).for_each(|step| drop(norm.forward(column(batch(step), &cpu()))))
        })
    };
    assert_eq!(warnings(2), [""; 0]);
    let [warning] = warnings(1000).try_into().unwrap();
    assert!(
        warning.contains("do not learn") && warning.contains("[1, 1]"),
        "{warning}"
    );
}

#[test]
fn wrong_settings_and_inputs_are_errors_that_give_the_values() {
    let config = || BatchNormConfig::new(3);
    let settings = [
        (BatchNormConfig::new(0), "`num_features` is 0"),
        (config().with_epsilon(0.0), "`epsilon` is 0.0"),
        (config().with_epsilon(1e-60), "`epsilon` is 1e-60"),
        (config().with_epsilon(f64::NAN), "`epsilon` is NaN"),
        (config().with_momentum(1.5), "`momentum` is 1.5"),
        (config().with_momentum(f64::NAN), "`momentum` is NaN"),
        (config().with_min_values(1), "`min_values` is 1"),
    ];
    for (config, expected) in settings {
        let error = config.try_init(&cpu()).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }

    let (norm, ones) = (layer(3, &cpu()), Tensor::<2>::ones([2, 3], &cpu()));
    let mut mismatched = layer(3, &cpu());
    mismatched.running_var = layer(2, &cpu()).running_var;
    let inputs = [
        (
            norm.try_forward(ones.clone().transpose()).err(),
            "[batch, 3, ...], but got [3, 2]",
        ),
        (
            norm.try_forward(Tensor::<1>::ones([3], &cpu())).err(),
            "but got [3]",
        ),
        (
            norm.try_forward(ones.clone().cast(DType::F64)).err(),
            "but got f64",
        ),
        (
            norm.try_forward(Tensor::<2>::ones([2, 3], &gpu())).err(),
            "but its input is on",
        ),
        (
            mismatched.try_forward(ones).err(),
            "`running_var` is 2 long where `gamma` is 3",
        ),
    ];
    for (error, expected) in inputs {
        let error = error.unwrap().to_string();
        assert!(error.contains(expected), "{error}");
    }
    assert_eq!(statistics(&norm), [0.0, 0.0, 0.0, 1.0, 1.0, 1.0]);
}

#[derive(Module, Debug)]
struct Net {
    linear: Linear,
    norm: BatchNorm,
}

#[test]
fn inside_mixed_precision_it_stays_in_f32_and_a_bad_batch_is_a_skipped_step() {
    for (device, kind) in setups() {
        let net = Net {
            linear: seeded(LinearConfig::new(1, 2).init(&device)),
            norm: layer(2, &device),
        };
        let (mut model, mut optim) = (wrap(net, modest()), kind.sgd());
        let mut step = |batch: &[f32]| {
            let hidden = model.linear.forward(model.cast(column(batch, &device)));
            let loss = model.norm.forward(hidden).cast(DType::F32).mean();
            let grads = model.backward(loss);
            optim.step(&mut model, 0.1, grads).unwrap();
            (
                model.report().unwrap().outcome().unwrap(),
                statistics(&model.norm),
            )
        };
        let (outcome, learned) = step(&[1.0, 2.0, 4.0]);
        assert_eq!(outcome, Outcome::Applied);
        assert_eq!(
            step(&[1.0, f32::INFINITY]),
            (Outcome::BadLoss, learned.clone())
        );
        assert_eq!(step(&[1.0]), (Outcome::Applied, learned.clone()));

        assert_eq!(model.linear.weight.dtype(), DType::F16);
        assert_eq!(
            [
                model.norm.gamma.dtype(),
                model.norm.running_var.value().dtype()
            ],
            [DType::F32; 2]
        );
        let norm = model.finish().unwrap().norm;
        assert_close(&values(norm.beta.val()), &[-0.1, -0.1], 1e-3);
        assert_ne!(learned, [0.0, 0.0, 1.0, 1.0]);
        assert_eq!((statistics(&norm), norm.fallbacks()), (learned, 1));
        assert_eq!(norm.rejected_updates().unwrap(), 2);
    }
}

#[test]
fn on_a_device_whose_default_is_f16_its_state_is_still_f32() {
    alone(&[], || {
        for mut device in norm_devices() {
            device.configure(FloatDType::F16).unwrap();
            let converted = BatchNorm::from(burn::nn::BatchNormConfig::new(1).init(&device));
            assert_eq!(
                [
                    converted.beta.dtype(),
                    converted.running_mean.value().dtype()
                ],
                [DType::F32; 2]
            );
            assert!(converted.beta.is_require_grad());

            let model = in_half(Precision::F16).init(layer(1, &device)).unwrap();
            let output = model.forward(Tensor::<2>::from_floats([[-3000.0], [3000.0]], &device));
            assert_eq!(
                (output.dtype(), values(output)),
                (DType::F16, vec![-1.0, 1.0])
            );
            assert_close(&statistics(&model), &[0.0, 900_000.9], 1e-6);
        }
    });
}
