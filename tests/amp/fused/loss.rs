//! Cross-entropy at its edges, and used wrongly.

use burn::config::Config;
use burn::nn::loss as burns;
use burn::tensor::activation::softmax;
use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_amp::{CrossEntropyLoss, CrossEntropyLossConfig, Error};

use super::super::harness::assert_says;
use super::super::support::*;
use super::{drawn, labels};

/// The loss, and the gradient of `scale` times that.
fn run(
    config: &CrossEntropyLossConfig,
    logits: Tensor<2>,
    targets: &[i32],
    scale: f32,
) -> (f32, Vec<f32>) {
    let (device, logits) = (logits.device(), logits.require_grad());
    let loss = config
        .init(&device)
        .forward(logits.clone(), labels(targets, &device));
    let grad = logits.grad(&(loss.clone() * scale).backward()).unwrap();
    (values(loss)[0], values(grad))
}

fn half(logits: &[f32], classes: usize, device: &Device) -> Tensor<2> {
    typed(
        logits,
        [logits.len() / classes, classes],
        DType::F16,
        device,
    )
}

#[test]
fn with_50_257_classes_the_scale_keeps_each_small_gradient_from_vanishing() {
    for device in norm_devices() {
        let logits = half(&[60_000.0; 2 * 50_257], 50_257, &device);
        let weights = [vec![1.0; 50_256], vec![9999.0]].concat();
        let config = CrossEntropyLossConfig::new().with_weights(Some(weights));
        let (loss, grad) = run(&config, logits, &[0, 50_256], 32_768.0);
        assert_close(&[loss], &[50_257f32.ln()], 1e-5);
        // Without the scale it would be 2e-9, where f16 has nothing.
        let small = 32_768.0 / 50_257.0 / 10_000.0;
        assert_close(
            &[grad[1] / small, grad[50_256] / small, grad[0]],
            &[1.0, 1.0, -3.2768],
            2e-3,
        );
    }
}

#[test]
fn rows_that_are_ignored_count_for_nothing_whatever_they_hold_even_if_all_are() {
    let config = CrossEntropyLossConfig::new()
        .with_pad_tokens(Some(vec![1, 99]))
        .with_smoothing(Some(0.1));
    let (nan, inf) = (f32::NAN, f32::INFINITY);
    for device in norm_devices() {
        let logits = || half(&[nan, 0.0, -inf, -inf, inf, 1.0, 0.0, 0.0], 2, &device);
        assert_eq!(
            run(&config, logits(), &[1, -100, 99, 1], 1024.0),
            (0.0, vec![0.0; 8])
        );
        let (loss, grad) = run(&config, logits(), &[1, -100, 99, 0], 1.0);
        assert_close(&[loss], &[2f32.ln()], 1e-6);
        assert_close(&grad, &[0.0, 0.0, 0.0, 0.0, 0.0, 0.0, -0.45, 0.45], 1e-3);
    }
}

#[test]
fn an_empty_batch_has_a_loss_of_zero() {
    for device in devices() {
        let logits = Tensor::<2>::zeros([0, 3], (&device, DType::F16));
        assert_eq!(
            run(&CrossEntropyLossConfig::new(), logits, &[], 1.0),
            (0.0, Vec::new())
        );
    }
}

#[test]
fn a_logit_that_is_nan_or_infinite_spoils_the_loss() {
    for device in norm_devices() {
        for bad in [
            [f32::NAN, 0.0],
            [f32::INFINITY, 0.0],
            [f32::NEG_INFINITY; 2],
            [0.0, f32::NEG_INFINITY],
        ] {
            let logits = half(&[[1.0, 2.0], bad].concat(), 2, &device);
            let (loss, _) = run(&CrossEntropyLossConfig::new(), logits, &[0, 1], 1.0);
            assert!(!loss.is_finite(), "{bad:?}: {loss}");
        }
    }
}

#[test]
fn a_target_that_is_no_class_is_named_on_the_cpu_and_gives_nan_elsewhere() {
    for (device, stray) in
        norm_devices().flat_map(|it| [2, -1, i32::MAX].map(|stray| (it.clone(), stray)))
    {
        let (logits, targets) = (half(&[0.0; 4], 2, &device), labels(&[0, stray], &device));
        match CrossEntropyLoss::new(None, &device).try_forward(logits, targets) {
            Ok(loss) => assert!(device != cpu() && values(loss)[0].is_nan()),
            Err(error) => assert_says(
                &error,
                &[&format!("target {stray} in row 1"), "from 0 to 1"],
            ),
        }
    }
}

#[test]
fn targets_may_have_any_integer_type() {
    for device in devices() {
        for dtype in [DType::I64, DType::U32, DType::U8]
            .into_iter()
            .filter(|it| device.supports_dtype(*it))
        {
            let targets = Tensor::from_data(TensorData::from([156, 3]), (&device, dtype));
            let loss = CrossEntropyLoss::new(Some(259), &device)
                .forward(half(&[0.0; 400], 200, &device), targets);
            assert_close(&values(loss), &[200f32.ln()], 1e-6);
        }
    }
}

#[test]
fn it_loads_burns_config_and_gives_burns_result_for_logits_and_probabilities() {
    for (device, logits) in devices().flat_map(|it| [(it.clone(), true), (it, false)]) {
        let config = burns::CrossEntropyLossConfig::new()
            .with_pad_tokens(Some(vec![2]))
            .with_weights(Some(vec![1.0, 2.0, 3.0, 4.0]))
            .with_smoothing(Some(0.1))
            .with_logits(logits);
        let ours = CrossEntropyLossConfig::load_binary(config.to_string().as_bytes()).unwrap();
        let input = softmax(typed(&drawn(12, 0), [3, 4], DType::F32, &device), 1).detach();
        let (loss, grad) = run(&ours, input.clone(), &[3, 2, 0], 1.0);

        let input = input.require_grad();
        let expected = config
            .init(&device)
            .forward(input.clone(), labels(&[3, 2, 0], &device));
        assert_close(
            &grad,
            &values(input.grad(&expected.backward()).unwrap()),
            1e-5,
        );
        assert_close(&[loss], &values(expected), 1e-5);
    }
}

#[test]
fn settings_and_input_that_do_not_fit_are_named() {
    let new = CrossEntropyLossConfig::new;
    for (config, name) in [
        (new().with_smoothing(Some(1.5)), "smoothing"),
        (new().with_smoothing(Some(f32::NAN)), "smoothing"),
        (new().with_weights(Some(vec![1.0, -1.0])), "weights"),
        (
            new().with_pad_tokens(Some(vec![u32::MAX as usize])),
            "pad_tokens",
        ),
    ] {
        let error = config.try_init(&cpu()).unwrap_err();
        assert!(matches!(error, Error::InvalidSetting { field, .. } if field == name));
    }

    let (plain, weighted) = (
        new().init(&cpu()),
        new().with_weights(Some(vec![1.0; 2])).init(&cpu()),
    );
    let logits = || half(&[0.0; 6], 3, &cpu());
    for (result, reason) in [
        (
            plain.try_forward(logits().transpose(), labels(&[0, 1], &cpu())),
            "got [3, 2] and 2 targets",
        ),
        (
            weighted.try_forward(logits(), labels(&[0, 1], &cpu())),
            "weights for 2 classes, but the logits have 3",
        ),
        (
            plain.try_forward(logits().cast(DType::F64), labels(&[0, 1], &cpu())),
            "but got f64",
        ),
        (
            plain.try_forward(logits(), labels(&[0, 1], &gpu())),
            "and targets on",
        ),
    ] {
        assert_says(&result.unwrap_err(), &["CrossEntropyLoss", reason]);
    }
}
