//! Accumulating, clipping, splitting and editing gradients, and gradients that do not fit.

use burn::module::{Module, ParamGroup};
use burn::nn::LinearConfig;
use burn::tensor::{DType, Tensor, TensorData};
use burn_amp::*;

use super::support::*;

fn outcome<M: Module>(model: &MixedPrecision<M>) -> Outcome {
    model.report().unwrap().outcome().unwrap()
}

#[test]
fn gradients_that_underflow_in_f16_match_f32_once_the_loss_is_scaled() {
    for device in devices() {
        let inputs: Vec<f32> = (0..32).map(|i| (i as f32 * 0.7).sin()).collect();
        let input = Tensor::<2>::from_data(TensorData::new(inputs, [4, 8]), &device);
        let net = LinearConfig::new(8, 3).init(&device);
        let gradient = |precision, scaler| {
            let config = in_half(precision).with_scaler(scaler);
            let model = config.init(net.clone()).unwrap();
            let loss = model
                .forward(model.cast(input.clone()))
                .cast(DType::F32)
                .sum()
                * 1e-8;
            let grads = model.backward(loss).unscale().unwrap();
            values(grads.get(&model.weight).unwrap() * 1e8)
        };
        let exact = gradient(Precision::F32, LossScalerConfig::new());
        assert!(exact.iter().all(|value| value.abs() > 0.01));

        let unscaled = gradient(
            Precision::F16,
            LossScalerConfig::new().with_static_scale(1.0),
        );
        assert_eq!(unscaled, vec![0.0; 24]);
        assert_close(
            &gradient(Precision::F16, LossScalerConfig::new()),
            &exact,
            2e-3,
        );
    }
}

#[test]
fn micro_batches_add_up_in_f32_and_one_bad_one_skips_the_window_once() {
    for (device, kind) in setups() {
        let mut model = wrap(Weights::new(&[&[0.0; 4]], &device), modest());
        let mut optim = kind.sgd();
        let mut window = |factors: &[f32], offset: f32| {
            let mut sum = ScaledGradients::default();
            for (at, factor) in factors.iter().enumerate() {
                let offset = if at == 1 { offset } else { 0.0 };
                sum.accumulate(model.backward(model.sum() * *factor + offset))
                    .unwrap();
            }
            optim.step(&mut model, 1.0, sum).unwrap();
            let report = model.report().unwrap();
            (
                report.outcome().unwrap(),
                report.scale(),
                model.masters().values()[0][0],
            )
        };
        assert_eq!(window(&[1.0, 1.0], 0.0), (Outcome::Applied, 1024.0, -2.0));
        // Each is finite in f16 once scaled, and their sum would not be.
        assert_eq!(
            window(&[60.0, 60.0, 60.0], 0.0),
            (Outcome::Applied, 1024.0, -182.0)
        );
        assert_eq!(
            window(&[1.0, 1e3, 1.0], 0.0),
            (Outcome::Overflow, 512.0, -182.0)
        );
        assert_eq!(
            window(&[1.0, 1.0, 1.0], f32::NAN),
            (Outcome::BadLoss, 512.0, -182.0)
        );
    }
}

#[test]
fn micro_batches_may_differ_in_scale_and_in_which_parameters_they_reach() {
    for device in devices() {
        let model = Weights::new(&[&[0.0], &[0.0], &[0.0]], &device);
        let mut sum = modest()
            .init(&device)
            .unwrap()
            .backward(model.w[0].val() + model.w[1].val(), &model);
        let other = LossScalerConfig::new().init(&device).unwrap();
        sum.accumulate(other.backward((model.w[1].val() + model.w[2].val()) * 4.0, &model))
            .unwrap();
        let sum = sum.unscale().unwrap();
        let seen: Vec<_> = model
            .w
            .iter()
            .flat_map(|it| values(sum.get(it).unwrap()))
            .collect();
        assert_eq!(seen, [1.0, 5.0, 4.0]);
    }
}

#[test]
fn clipping_acts_on_the_global_norm_and_the_report_gives_the_norm_before_it() {
    for (device, kind) in setups() {
        let config = LossScalerConfig::new().with_max_grad_norm(Some(1.0));
        let mut scaler = config.init(&device).unwrap();
        let mut model = Weights::new(&[&[0.0], &[0.0]], &device);
        let grads = scaler.backward(model.w[0].val() * 3.0 + model.w[1].val() * 4.0, &model);
        kind.sgd()
            .step_plain(&mut scaler, &mut model, 1.0, grads)
            .unwrap();
        assert_close(
            &[scaler.report().unwrap().grad_norm().unwrap()],
            &[5.0],
            1e-6,
        );
        assert_close(&model.values().concat(), &[-0.6, -0.8], 1e-6);
    }
}

#[test]
fn the_second_optimizer_unscales_by_the_scale_that_made_its_gradients() {
    for (device, kind) in setups() {
        let mut model = wrap(Weights::new(&[&[0.0], &[0.0]], &device), modest());
        let wide = |at: usize| model.w[at].val().cast(DType::F32);
        let mut first = model.backward(wide(0) * 1e3 + wide(1));
        let second = first.split_off(&ParamGroup::from_path("w.1"));

        kind.sgd().step(&mut model, 1.0, first).unwrap();
        assert_eq!(model.report().unwrap().scale(), 512.0);
        kind.sgd().step(&mut model, 1.0, second).unwrap();
        assert_eq!(model.masters().values(), [[0.0], [-1.0]]);
    }
}

#[test]
fn edited_gradients_are_applied_but_an_edit_cannot_hide_an_overflow() {
    for (device, kind) in setups() {
        let mut model = wrap(Weights::new(&[&[0.0]], &device), modest());
        let mut optim = kind.sgd();
        for (factor, expected) in [(8.0, Outcome::Applied), (1e3, Outcome::Overflow)] {
            let mut grads = model.backward(model.sum() * factor).unscale().unwrap();
            let clipped = grads.get(&model.w[0]).unwrap().clamp(-2.0, 2.0);
            grads.replace(&model.w[0], clipped).unwrap();
            optim.step(&mut model, 1.0, grads).unwrap();
            assert_eq!(outcome(&model), expected);
            assert!(
                model
                    .report()
                    .unwrap()
                    .grad_norm()
                    .is_none_or(|norm| norm == 2.0)
            );
            assert_eq!(model.masters().values(), [[-2.0]]);
        }
    }
}

#[test]
fn empty_tensors_are_passed_over() {
    for (device, kind) in setups() {
        for weights in [[&[1.0; 4][..], &[]], [&[], &[1.0; 4]]] {
            let mut model = wrap(Weights::new(&weights, &device), modest());
            let grads = model.given(model.scaler(), 1.0, &weights, DType::F16);
            kind.sgd().step(&mut model, 512.0, grads).unwrap();
            assert_eq!(model.masters().values().concat(), [0.5; 4]);
        }
    }
}

#[test]
fn huge_finite_gradients_are_applied_with_the_right_norm() {
    for (device, kind) in setups() {
        for (count, value, dtype) in [(100_000, 60_000.0, DType::F16), (100, 1e30, DType::F32)] {
            let config = LossScalerConfig::new()
                .with_static_scale(1.0)
                .with_max_grad_norm(Some(1.0));
            let mut model = wrap(Weights::new(&[&vec![0.0; count]], &device), config);
            let grads = model.given(model.scaler(), 1.0, &[&vec![value; count]], dtype);
            kind.sgd().step(&mut model, 1.0, grads).unwrap();

            let root = (count as f32).sqrt();
            assert_close(
                &[model.report().unwrap().grad_norm().unwrap()],
                &[value * root],
                1e-4,
            );
            assert_close(
                &[model.masters().values()[0][count - 1] * root],
                &[-1.0],
                1e-4,
            );
        }
    }
}

#[test]
fn what_does_not_fit_is_an_error_and_changes_nothing() {
    for (device, kind) in setups() {
        let mut scaler = modest().init(&device).unwrap();
        let mut model = Weights::new(&[&[1.0, 2.0]], &device);
        let other = Weights::new(&[&[1.0, 2.0]], &device);
        let mut optim = kind.adamw();
        let cases = [
            (
                scaler.backward(other.sum(), &other),
                0.1,
                "`w.0` has a gradient but is not in the module",
            ),
            (
                model.given(&scaler, 1.0, &[&[1.0]], DType::F32),
                0.1,
                "`w.0` has shape [2], but a gradient of shape [1]",
            ),
            (
                scaler.backward(vector(&[], &device), &model),
                0.1,
                "the loss has no elements",
            ),
            (
                scaler.backward(model.sum(), &model),
                f64::NAN,
                "`learning rate` is NaN",
            ),
        ];
        for (grads, lr, message) in cases {
            let error = optim
                .step_plain(&mut scaler, &mut model, lr, grads)
                .unwrap_err();
            assert!(error.to_string().contains(message), "{error}");
        }
        assert_eq!(model.values(), [[1.0, 2.0]]);
        assert_eq!(scaler.report().unwrap().outcome(), None);

        let mut half = (*wrap(model, modest())).clone();
        let grads = scaler.backward(half.sum(), &half);
        let error = optim
            .step_plain(&mut scaler, &mut half, 0.1, grads)
            .unwrap_err();
        assert!(
            error
                .to_string()
                .contains("Wrap the module in `MixedPrecision`"),
            "{error}"
        );
    }

    let mut scaler = modest().init(&gpu()).unwrap();
    let mut model = Weights::new(&[&[1.0]], &cpu());
    let grads = scaler.backward(model.sum(), &model);
    let error = Kind::Fused
        .sgd()
        .step_plain(&mut scaler, &mut model, 0.1, grads)
        .unwrap_err();
    assert!(
        error.to_string().contains("but the loss scaler is on"),
        "{error}"
    );
}

#[test]
fn of_two_optimizers_in_turn_either_gets_the_warning_about_zero_gradients() {
    for ((device, kind), stuck) in setups().flat_map(|it| [(it.clone(), 0), (it, 1)]) {
        let mut scaler = modest().init(&device).unwrap();
        let mut pairs = [(); 2].map(|()| (Weights::new(&[&[1.0]], &device), kind.sgd()));
        let lines = super::harness::logged(log::Level::Warn, || {
            for turn in (0..80).map(|step| step % 2) {
                let (model, optim) = &mut pairs[turn];
                let grads = scaler.backward(model.sum() * f32::from(turn != stuck), model);
                optim.step_plain(&mut scaler, model, 0.1, grads).unwrap();
            }
        });
        assert_eq!(lines, [Warning::ZeroGradients.to_string()]);
    }
}
