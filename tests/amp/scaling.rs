//! The scale rule, divergence and the warnings.

use burn::module::Module;
use burn::tensor::{DType, Tensor};
use burn_amp::*;
use log::Level;
use proptest::prelude::*;

use super::harness::logged;
use super::kernels::seeded;
use super::support::*;

type Model = MixedPrecision<Weights>;

fn model(device: &burn::tensor::Device, config: LossScalerConfig) -> Model {
    wrap(Weights::new(&[&[1.0, 2.0], &[3.0]], device), config)
}

/// Small enough for the default scale.
fn healthy(model: &Weights) -> Tensor<1> {
    model.sum() * 0.125
}

fn nan_loss(model: &Weights) -> Tensor<1> {
    model.sum() * f32::NAN
}

/// Finite, with a NaN gradient for `w.1` alone. Mesa computes the derivative of the root at zero as
/// zero, so a masked logarithm of zero stands beside it.
fn root_of_zero(model: &Weights) -> Tensor<1> {
    let zero = (model.w[1].val().cast(DType::F32) - 3.0).square();
    let masked = zero
        .clone()
        .log()
        .mask_fill(zero.clone().equal_scalar(0.0), 0.0);
    model.w[0].val().cast(DType::F32).sum() * 0.125 + zero.sqrt() + masked
}

/// Steps, counted from 1, without reading any report. Returns the divergence, if one surfaces.
fn train(
    model: &mut Model,
    optim: &mut Optim,
    steps: u64,
    loss: impl Fn(u64, &Weights) -> Tensor<1>,
) -> Option<Divergence> {
    for step in 1..=steps {
        let grads = model.backward(loss(step, model));
        if let Err(error) = optim.step(model, 0.01, grads) {
            let divergence = diverged(error);
            let delay = match optim {
                Optim::Stock(_) => 0,
                Optim::Fused(_) => LossScaler::DIVERGENCE_DELAY,
            };
            assert!(step <= divergence.step() + delay, "surfaced at step {step}");
            return Some(divergence);
        }
    }
    None
}

pub fn diverged(error: Error) -> Divergence {
    match error {
        Error::Diverged(divergence) => *divergence,
        other => panic!("{other}"),
    }
}

#[test]
fn nan_gradients_take_the_scale_to_its_floor_and_end_in_an_error_that_names_the_parameter() {
    for (device, kind) in setups() {
        let (mut model, mut optim) = (model(&device, LossScalerConfig::new()), kind.adamw());
        let mut trial = model.clone();
        assert!(train(&mut trial, &mut kind.adamw(), 16, |_, m| root_of_zero(m)).is_none());
        assert_eq!(trial.report().unwrap().scale(), 1.0);

        let found = train(&mut model, &mut optim, 100, |_, m| root_of_zero(m)).unwrap();
        assert_eq!(
            found.to_string(),
            "training diverged at step 66: the loss is finite but gradients are NaN at the lowest \
             loss scale. The trouble began at step 1, and the loss scale is 1. Gradients not \
             finite: w.1. Look for a square root, logarithm or division at zero, or for inputs of \
             GELU beyond ±40 or of ELU beyond 11 in f16. Keep that part of the model in f32, or use \
             bf16. To find the operation and the layer, replay the batch of step 1 with \
             `MixedPrecision::diagnose`, which needs the feature `serve`. No skipped step has changed the weights."
        );
        assert_eq!(model.masters().values(), [vec![1.0, 2.0], vec![3.0]]);
        assert_eq!(model.values(), [vec![1.0, 2.0], vec![3.0]]);
    }
}

#[test]
fn infinite_gradients_at_the_floor_ask_for_a_lower_floor_and_train_with_one() {
    for (device, kind) in setups() {
        let huge = |_, model: &Weights| model.sum() * 1e6;
        let config = LossScalerConfig::new()
            .with_init_scale(4.0)
            .with_patience(Some(3));
        let found = train(
            &mut model(&device, config.clone()),
            &mut kind.adamw(),
            30,
            huge,
        )
        .unwrap();
        assert_eq!((found.cause(), found.step()), (Cause::InfiniteGradient, 5));
        assert_eq!(found.parameters(), ["w.0", "w.1"]);
        assert!(found.to_string().contains("lower `min_scale`"));

        let mut model = model(&device, config.with_min_scale(2f32.powi(-10)));
        assert!(train(&mut model, &mut kind.adamw(), 30, huge).is_none());
        let report = model.report().unwrap();
        assert_eq!((report.scale(), report.applied_steps()), (0.0625, 24));
    }
}

#[test]
fn a_bad_loss_leaves_the_scale_and_is_blamed_at_step_50() {
    for (device, kind) in setups() {
        for (value, cause) in [
            (f32::NAN, Cause::NanLoss),
            (f32::NEG_INFINITY, Cause::InfiniteLoss),
        ] {
            let mut model = model(&device, LossScalerConfig::new());
            let found = train(&mut model, &mut kind.sgd(), 70, |_, m| m.sum() * value).unwrap();
            assert_eq!(
                (found.cause(), found.step(), found.scale()),
                (cause, 50, 65536.0)
            );
        }
    }
}

#[test]
fn a_nan_loss_with_finite_gradients_is_skipped_as_a_bad_loss() {
    for (device, kind) in setups() {
        let mut model = model(&device, LossScalerConfig::new());
        train(&mut model, &mut kind.sgd(), 1, |_, m| healthy(m) + f32::NAN);
        let report = model.report().unwrap();
        assert_eq!(report.outcome(), Some(Outcome::BadLoss));
        assert_eq!((report.bad_loss_steps(), report.overflow_steps()), (1, 0));
        assert_eq!(model.masters().values()[1], [3.0]);
    }
}

#[test]
fn mostly_bad_losses_diverge_and_occasional_ones_never_do() {
    for (device, kind) in setups() {
        let run = |steps, bad: fn(u64) -> bool| {
            let loss = |step, m: &Weights| if bad(step) { nan_loss(m) } else { healthy(m) };
            let mut model = model(&device, LossScalerConfig::new());
            train(&mut model, &mut kind.sgd(), steps, loss)
        };
        let found = run(100, |step| step % 5 != 0).unwrap();
        assert_eq!((found.step(), found.first_step()), (82, 1));
        assert_eq!(run(600, |step| step % 10 == 0), None);
        // One early skip is forgotten, and does not count as the start of the trouble.
        let found = run(100, |step| step == 2 || step > 20).unwrap();
        assert_eq!((found.step(), found.first_step()), (70, 21));
    }
}

#[test]
fn a_divergence_holds_through_clean_steps_until_it_is_cleared() {
    for (device, kind) in setups() {
        let (mut model, mut optim) = (model(&device, LossScalerConfig::new()), kind.sgd());
        for step in 1..=53 {
            let loss = if step <= 50 {
                nan_loss(&model)
            } else {
                healthy(&model)
            };
            let grads = model.backward(loss);
            let result = optim.step(&mut model, 0.01, grads);
            assert!(step >= 50 || result.is_ok());
        }
        assert_eq!(diverged(model.finish().unwrap_err()).step(), 50);
        assert_eq!(model.report().unwrap().applied_steps(), 0);
        assert_eq!(model.masters().values()[1], [3.0]);

        // It also survives a save.
        let mut resumed = LossScalerConfig::new().init(&device).unwrap();
        resumed
            .load_record(model.scaler().to_record().unwrap())
            .unwrap();
        assert_eq!(diverged(resumed.check().unwrap_err()).step(), 50);

        model.scaler_mut().clear_divergence().unwrap();
        assert!(train(&mut model, &mut optim, 1, |_, m| healthy(m)).is_none());
        assert_close(
            &model.finish().unwrap().values()[1],
            &[3.0 - 0.01 * 0.125],
            1e-6,
        );
    }
}

#[test]
fn clearing_a_divergence_at_the_floor_restarts_the_scale() {
    for (device, kind) in setups() {
        let mut model = model(&device, modest().with_patience(Some(1)));
        train(&mut model, &mut kind.sgd(), 40, |_, m| root_of_zero(m)).unwrap();
        model.scaler_mut().clear_divergence().unwrap();
        assert_eq!(model.report().unwrap().scale(), 1024.0);
    }
}

#[test]
fn bf16_and_f32_fix_the_scale_at_one_and_still_diagnose() {
    for (device, kind) in setups() {
        for precision in Precision::supported_by(&device) {
            if precision == Precision::F16 {
                continue;
            }
            let config = in_half(precision)
                .with_scaler(LossScalerConfig::new().with_min_scale(2f32.powi(-10)));
            let mut model = config
                .init(Weights::new(&[&[1.0], &[3.0]], &device))
                .unwrap();
            let found = train(&mut model, &mut kind.sgd(), 70, |_, m| root_of_zero(m)).unwrap();
            assert_eq!(
                (found.cause(), found.step(), found.scale()),
                (Cause::NanGradient, 50, 1.0)
            );
        }
    }
}

#[test]
fn sixteen_bad_losses_are_skipped_with_few_log_lines_and_training_goes_on() {
    for (device, kind) in setups() {
        let mut model = model(&device, LossScalerConfig::new());
        let lines = logged(Level::Warn, || {
            let loss = |step, m: &Weights| if step <= 16 { nan_loss(m) } else { healthy(m) };
            assert!(train(&mut model, &mut kind.sgd(), 24, loss).is_none());
        });
        let report = model.report().unwrap();
        assert_eq!((report.skipped_steps(), report.applied_steps()), (16, 8));
        assert_eq!(report.scale(), 65536.0);
        assert_close(&model.finish().unwrap().values()[1], &[2.99], 1e-6);
        assert!((1..=5).contains(&lines.len()), "{lines:?}");
        // A count is logged when it has doubled, so the last one is above half of the total.
        let line = |n| format!("skipped {n} of {n} steps because the loss was not finite");
        assert!(
            (9..=16).any(|n| lines.last() == Some(&line(n))),
            "{lines:?}"
        );
    }
}

#[test]
fn zero_gradients_stop_the_scale_at_its_ceiling_and_give_one_warning() {
    for (device, kind) in setups() {
        let mut model = model(&device, LossScalerConfig::new().with_growth_interval(1));
        let lines = logged(Level::Warn, || {
            assert!(train(&mut model, &mut kind.adamw(), 200, |_, m| m.sum() * 0.0).is_none());
        });
        let report = model.report().unwrap();
        assert_eq!(
            (report.scale(), report.applied_steps()),
            (2f32.powi(24), 200)
        );
        assert_eq!(report.warnings(), [Warning::ZeroGradients]);
        assert_eq!(lines, [Warning::ZeroGradients.to_string()]);
        // Adam's epsilon of 1e-8 is zero in f16, and would have made these NaN.
        assert_eq!(model.masters().values(), [vec![1.0, 2.0], vec![3.0]]);
    }
}

#[test]
fn skips_and_updates_are_told_apart_at_the_floor_where_updates_give_a_warning() {
    for (device, kind) in setups() {
        let mut model = model(&device, classic().with_init_scale(2.0));
        let mut optim = kind.sgd();
        assert_eq!(model.report().unwrap().outcome(), None);
        let seen = [root_of_zero, root_of_zero, root_of_zero, healthy].map(|loss| {
            train(&mut model, &mut optim, 1, |_, m| loss(m));
            let report = model.report().unwrap();
            (report.outcome().unwrap(), report.scale(), report.warnings())
        });
        let skip = (Outcome::Overflow, 1.0, vec![]);
        let update = (Outcome::Applied, 1.0, vec![Warning::TrainingAtFloor]);
        assert_eq!(seen, [skip.clone(), skip.clone(), skip, update]);
    }
}

#[test]
fn extreme_scales_neither_hide_an_overflow_nor_flush_gradients_to_zero() {
    for (device, kind) in setups() {
        let step = |config: LossScalerConfig, scaled: f32| {
            let mut scaler = config.init(&device).unwrap();
            let mut model = Weights::new(&[&[0.0]], &device);
            let grads = model.given(&scaler, 1.0, &[&[scaled]], DType::F32);
            kind.sgd()
                .step_plain(&mut scaler, &mut model, 1.0, grads)
                .unwrap();
            (
                scaler.report().unwrap().outcome().unwrap(),
                model.values()[0][0],
            )
        };
        let tiny = 2f32.powi(-120);
        let low = LossScalerConfig::new()
            .with_min_scale(tiny)
            .with_init_scale(tiny);
        assert_eq!(step(low, 1024.0), (Outcome::Overflow, 0.0));
        let huge = 2f32.powi(127);
        let high = LossScalerConfig::new()
            .with_max_scale(f32::MAX)
            .with_init_scale(huge);
        assert_eq!(step(high, huge), (Outcome::Applied, -1.0));
    }
}

#[test]
fn a_stuck_optimizer_is_not_hidden_by_a_healthy_one() {
    for (device, kind) in setups() {
        let mut scaler = LossScalerConfig::new().init(&device).unwrap();
        let mut good = Weights::new(&[&[1.0]], &device);
        let mut stuck = Weights::new(&[&[1.0], &[3.0]], &device);
        let (mut first, mut second) = (kind.sgd(), kind.sgd());
        let error = (0..100).find_map(|_| {
            let grads = scaler.backward(healthy(&good), &good);
            let result = first.step_plain(&mut scaler, &mut good, 0.01, grads);
            let grads = scaler.backward(root_of_zero(&stuck), &stuck);
            result
                .and(second.step_plain(&mut scaler, &mut stuck, 0.01, grads))
                .err()
        });
        let found = diverged(error.unwrap());
        assert_eq!((found.step(), found.first_step()), (132, 2));
        assert_eq!(found.parameters(), ["w.1"]);
    }
}

#[test]
fn saved_state_resumes_one_step_before_growth_and_restarts_under_another_precision() {
    for (device, kind) in setups() {
        let mut saved = model(&device, LossScalerConfig::new().with_init_scale(256.0));
        let mut optim = kind.sgd();
        let grads = saved.backward(healthy(&saved));
        for _ in 0..1999 {
            optim.step(&mut saved, 0.0, grads.clone()).unwrap();
        }
        let json = serde_json::to_string(&saved.scaler().to_record().unwrap()).unwrap();

        let mut resumed = model(&device, LossScalerConfig::new());
        resumed
            .scaler_mut()
            .load_record(serde_json::from_str(&json).unwrap())
            .unwrap();
        assert_eq!(resumed.report().unwrap().scale(), 256.0);
        train(&mut resumed, &mut optim, 1, |_, m| healthy(m));
        let report = resumed.report().unwrap();
        assert_eq!((report.scale(), report.applied_steps()), (512.0, 2000));

        let wide = in_half(Precision::F32).init(saved.masters()).unwrap();
        resumed
            .scaler_mut()
            .load_record(wide.scaler().to_record().unwrap())
            .unwrap();
        assert_eq!(resumed.report().unwrap().scale(), 65536.0);
    }
}

#[test]
fn a_frozen_model_reports_no_gradients_and_a_partly_frozen_one_trains() {
    for (device, kind) in setups() {
        let mut frozen = model(&device, LossScalerConfig::new().with_growth_interval(1)).freeze();
        let lines = logged(Level::Warn, || {
            train(&mut frozen, &mut kind.sgd(), 3, |_, m| healthy(m));
        });
        let report = frozen.report().unwrap();
        assert_eq!(
            (report.outcome(), report.scale()),
            (Some(Outcome::NoGradients), 65536.0)
        );
        assert_eq!(lines.len(), 1, "{lines:?}");

        let mut weights = Weights::new(&[&[1.0], &[2.0], &[3.0]], &device);
        weights.w[0] = weights.w[0].clone().set_require_grad(false);
        let mut model = wrap(weights, modest());
        let without_last = |_, m: &Weights| (m.w[0].val() + m.w[1].val()).cast(DType::F32);
        train(&mut model, &mut kind.sgd(), 2, without_last);
        assert_close(&model.masters().values().concat(), &[1.0, 1.98, 3.0], 1e-6);
    }
}

#[test]
fn every_invalid_setting_is_an_error_that_names_it() {
    let new = LossScalerConfig::new;
    let mut cases = vec![
        ("init_scale", new().with_init_scale(0.5)),
        ("init_scale", new().with_init_scale(1e9)),
        ("min_scale", new().with_min_scale(1e-39)),
        ("min_scale", new().with_min_scale(3e38)),
        ("max_scale", new().with_max_scale(0.5)),
        ("growth_factor", new().with_growth_factor(1.0)),
        ("backoff_factor", new().with_backoff_factor(1.0)),
        ("growth_interval", new().with_growth_interval(0)),
        ("hysteresis", new().with_hysteresis(0)),
        ("patience", new().with_patience(Some(0))),
    ];
    for bad in [f32::NAN, f32::INFINITY, 0.0, -1.0] {
        cases.extend([
            ("init_scale", new().with_init_scale(bad)),
            ("min_scale", new().with_min_scale(bad)),
            ("max_scale", new().with_max_scale(bad)),
            ("growth_factor", new().with_growth_factor(bad)),
            ("backoff_factor", new().with_backoff_factor(bad)),
            ("max_grad_norm", new().with_max_grad_norm(Some(bad))),
        ]);
    }
    for (name, config) in cases {
        let error = config.init(&cpu()).unwrap_err();
        assert!(
            matches!(error, Error::InvalidSetting { field, .. } if field == name),
            "{error}"
        );
    }
    assert_eq!(
        new()
            .with_growth_factor(f32::NAN)
            .init(&cpu())
            .unwrap_err()
            .to_string(),
        "invalid setting: `growth_factor` is NaN, but must be finite and above 1"
    );
}

#[test]
fn no_sequence_of_steps_takes_the_scale_out_of_bounds_and_all_setups_decide_alike() {
    let bounds = (-125i32..100, 0i32..40, 1.0f32..2.0, 0.0f32..=1.0);
    let factors = (
        prop_oneof![1.01f32..8.0, Just(1e30)],
        prop_oneof![0.01f32..0.99, Just(1e-30)],
    );
    let steps = prop::collection::vec(0u8..5, 1..40);
    let strategy = (bounds, factors, 1u32..4, 1u32..4, steps);
    seeded(
        24,
        strategy,
        |((low, span, odd, start), (up, down), interval, hysteresis, steps)| {
            let min = 2f32.powi(low) * odd;
            let max = (min * 2f32.powi(span)).min(f32::MAX);
            let config = LossScalerConfig::new()
                .with_min_scale(min)
                .with_max_scale(max)
                .with_init_scale((min + (max - min) * start).clamp(min, max))
                .with_growth_factor(up)
                .with_backoff_factor(down)
                .with_growth_interval(interval)
                .with_hysteresis(hysteresis)
                .with_patience(None);
            let trace = |(device, kind): (_, Kind)| {
                let mut scaler = config.init(&device).unwrap();
                let (mut model, mut optim) = (Weights::new(&[&[0.0]], &device), kind.sgd());
                let step = |event: &u8| {
                    let (loss, grad) = match event {
                        0 => (f32::NAN, 0.0),
                        1 => (1.0, f32::INFINITY),
                        2 => (1.0, f32::NAN),
                        _ => (1.0, 0.0),
                    };
                    let grads = model.given(&scaler, loss, &[&[grad]], DType::F32);
                    optim
                        .step_plain(&mut scaler, &mut model, 0.1, grads)
                        .unwrap();
                    let report = scaler.report().unwrap();
                    assert!((min..=max).contains(&report.scale()), "{}", report.scale());
                    (report.outcome(), report.scale())
                };
                steps.iter().map(step).collect::<Vec<_>>()
            };
            let traces: Vec<_> = setups().map(trace).collect();
            assert!(traces.iter().all(|trace| *trace == traces[0]), "{traces:?}");
        },
    );
}
