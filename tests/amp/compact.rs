//! Masters and moments in few bits.

use burn::module::Module;
use burn::nn::LinearConfig;
use burn::optim::momentum::MomentumConfig;
use burn::tensor::{DType, Device, Tensor};
use burn_amp::*;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::harness::{alone, assert_says};
use super::support::*;

fn adamw(compact: bool) -> FusedOptimizer {
    FusedAdamWConfig::new()
        .with_epsilon(1e-12)
        .with_compact_state(compact)
        .init()
}

fn sgd(compact: bool) -> FusedOptimizer {
    FusedSgdConfig::new().with_compact_state(compact).init()
}

/// With each number of moments.
fn all_compact() -> [FusedOptimizer; 5] {
    let momentum = FusedSgdConfig::new().with_momentum(Some(MomentumConfig::new()));
    [
        sgd(true),
        momentum.with_compact_state(true).init(),
        FusedLionConfig::new().with_compact_state(true).init(),
        adamw(true),
        FusedAdamConfig::new()
            .with_amsgrad(true)
            .with_compact_state(true)
            .init(),
    ]
}

/// Each device, in each precision that it has.
fn precisions() -> impl Iterator<Item = (Device, Precision)> {
    devices().flat_map(|it| {
        Precision::supported_by(&it)
            .into_iter()
            .map(move |precision| (it.clone(), precision))
    })
}

fn model(values: &[f32], precision: Precision, device: &Device) -> MixedPrecision<Weights> {
    let config = in_half(precision).with_scaler(LossScalerConfig::new().with_static_scale(1.0));
    config.init(Weights::new(&[values], device)).unwrap()
}

fn step(model: &mut MixedPrecision<Weights>, optim: &mut impl AmpOptimizer, lr: f64, grad: &[f32]) {
    let grads = model.given(model.scaler(), 1.0, &[grad], DType::F32);
    model.step(optim, lr, grads).unwrap();
}

fn masters(model: &MixedPrecision<Weights>) -> Vec<f32> {
    model.masters().values().concat()
}

/// Over six powers of ten. 37 is no whole number of groups, or of vectors.
fn noise(seed: u64) -> Vec<f32> {
    let mut rng = StdRng::seed_from_u64(seed);
    (0..37)
        .map(|at| rng.random_range(-1.0..1.0) * 0.1f32.powi(at % 7))
        .collect()
}

#[test]
fn updates_far_below_a_half_step_add_up_as_in_f32_also_where_f16_is_subnormal() {
    let (start, grad) = (
        [1.0, -1.0, 60_000.0, 0.0, 3e-5, -1e-7],
        [1.0, 1.0, 1e3, 1e-4, 0.03, -1e-3],
    );
    for (device, precision) in precisions() {
        let [full, compact] = [false, true].map(|compact| {
            let (mut model, mut optim) = (model(&start, precision, &device), sgd(compact));
            (0..200).for_each(|_| step(&mut model, &mut optim, 1e-5, &grad));
            let rounded = model.masters().w[0].val().cast(precision.dtype());
            assert_eq!(model.values().concat(), values(rounded));
            masters(&model)
        });
        assert!(
            (compact[0] - 0.998).abs() < 1e-5,
            "{precision}: {compact:?}"
        );
        for (full, compact) in full.iter().zip(&compact) {
            assert!(
                (full - compact).abs() <= 2e-7 * full.abs() + 1e-9,
                "{precision}: {full} and {compact}"
            );
        }
    }
}

#[test]
fn a_master_comes_back_whole_from_next_to_every_half_value() {
    for (device, precision) in precisions().filter(|it| it.1 != Precision::F32) {
        let (extra, range) = if precision == Precision::F16 {
            (13, 6.2e-5..65_500.0)
        } else {
            (16, 1e-37..3e38)
        };
        let around = |at: u32| {
            [0, 1, (1 << (extra - 1)) - 1, (1 << (extra - 1)) + 1]
                .map(|it| f32::from_bits((at << extra) + it))
        };
        let all = (0..1 << (32 - extra))
            .flat_map(around)
            .filter(|it| range.contains(&it.abs()));
        let all: Vec<_> = all
            .step_by(if precision == Precision::F16 { 3 } else { 5 })
            .collect();
        let mut model = model(&all, precision, &device);
        let before = model.values();
        step(&mut model, &mut sgd(true), 1.0, &vec![0.0; all.len()]);
        assert!(
            masters(&model) == all && model.values() == before,
            "{precision}"
        );
        assert_eq!(model.master_bytes(), 2 * all.len().next_multiple_of(128));
    }
}

#[test]
fn adam_stays_near_its_full_self_for_each_weight_whatever_its_neighbours_gradients() {
    for device in devices() {
        let [full, compact] = [false, true].map(|compact| {
            let (mut model, mut optim) =
                (model(&[0.0; 37], Precision::F16, &device), adamw(compact));
            for seed in 0..100 {
                // Up to 1,000 times apart, in one group.
                let grad: Vec<_> = noise(seed)
                    .iter()
                    .zip(0..)
                    .map(|(it, at)| (it * 10f32.powi(at % 7) + 1.0) * 0.1f32.powi(at % 4))
                    .collect();
                step(&mut model, &mut optim, 0.01, &grad);
            }
            masters(&model)
        });
        assert_ne!(compact, full);
        assert_close(&compact, &full, 0.08);
        let [ours, theirs] = [compact, full].map(|it| [it.iter().sum::<f32>()]);
        assert_close(&ours, &theirs, 0.015);
    }
}

/// A thousandth per step is far less than the distance between two codes.
#[test]
fn a_second_moment_still_decays_while_its_gradient_is_zero() {
    let [full, compact] = [false, true].map(|compact| {
        let (mut model, mut optim) = (model(&[0.0; 16], Precision::F16, &cpu()), adamw(compact));
        let beside_a_large_one = |grad: f32| [vec![100.0], vec![grad; 15]].concat();
        step(&mut model, &mut optim, 0.0, &beside_a_large_one(1.0));
        (0..3000).for_each(|_| step(&mut model, &mut optim, 0.0, &beside_a_large_one(0.0)));
        step(&mut model, &mut optim, 1.0, &beside_a_large_one(1e-3));
        masters(&model)[1..].iter().sum::<f32>()
    });
    assert!((compact / full - 1.0).abs() < 0.2, "{compact}, {full}");
}

#[test]
fn skips_and_resuming_change_no_bit_with_any_number_of_moments_and_an_average() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    for (device, precision) in precisions() {
        for optim in all_compact() {
            let start = || {
                (
                    model(&noise(99), precision, &device),
                    Averaged::new(optim.clone(), 0.5).unwrap(),
                )
            };
            let ((mut unbroken, mut its), (mut model, mut optim)) = (start(), start());
            for seed in 0..5 {
                step(&mut unbroken, &mut its, 1e-3, &noise(seed));
                step(&mut model, &mut optim, 1e-3, &noise(seed));
                step(
                    &mut model,
                    &mut optim,
                    1e-3,
                    &[noise(seed)[..36].to_vec(), vec![f32::NAN]].concat(),
                );
                if seed == 2 {
                    CheckpointWriter::new()
                        .part("model", &model)
                        .part("optimizer", &optim)
                        .save(&path, &())
                        .unwrap();
                    (model, optim) = start();
                    CheckpointReader::new()
                        .part("model", &mut model)
                        .part("optimizer", &mut optim)
                        .load::<()>(&path)
                        .unwrap();
                }
            }
            assert_eq!(model.report().unwrap().skipped_steps(), 5);
            assert_eq!(
                (masters(&model), model.values()),
                (masters(&unbroken), unbroken.values())
            );
            let [ours, theirs] = [(&optim, &model), (&its, &unbroken)]
                .map(|(optim, model)| optim.average_of(&model.masters()).unwrap().values());
            assert!(ours == theirs && ours.concat() != masters(&model));
        }
    }
}

#[test]
fn a_checkpoint_goes_from_either_state_to_the_other() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    for (device, compact) in devices().flat_map(|it| [(it.clone(), false), (it, true)]) {
        let (mut saved, mut its) = (model(&[0.5; 3], Precision::F16, &device), adamw(compact));
        (0..3).for_each(|_| step(&mut saved, &mut its, 0.1, &[4.0, -3.0, 2.0]));
        saved.save_checkpoint(&path, &its, &()).unwrap();
        let (mut model, mut optim) = (model(&[0.0; 3], Precision::F16, &device), adamw(!compact));
        model.load_checkpoint::<()>(&path, &mut optim).unwrap();
        assert_eq!(masters(&model), masters(&saved));

        // Without the moments, this would go the other way.
        step(&mut saved, &mut its, 0.1, &[-1.0, 1.0, -1.0]);
        step(&mut model, &mut optim, 0.1, &[-1.0, 1.0, -1.0]);
        assert_close(&masters(&model), &masters(&saved), 3e-3);
    }
}

#[test]
fn one_model_can_change_between_compact_full_and_burns_optimizers_and_its_clones_stay() {
    for device in devices() {
        let (mut model, mut expected) = (model(&[1.0, 3.0], Precision::F16, &device), [1f32, 3.0]);
        let mut optims = [
            Optim::Fused(sgd(true)),
            Optim::Fused(sgd(false)),
            Kind::Stock.sgd(),
        ];
        for at in [0, 0, 1, 0, 2, 0, 1, 2, 1] {
            let (clone, view) = (model.clone(), model.masters());
            let grads = model.given(model.scaler(), 1.0, &[&[1.0, 1.0]], DType::F16);
            optims[at].step(&mut model, 2f64.powi(-18), grads).unwrap();
            assert_eq!([masters(&clone), view.values().concat()], [expected; 2]);
            expected = expected.map(|it| it - 2f32.powi(-18));
            assert_eq!(masters(&model), expected);
        }
        let grads = model.backward(model.masters().sum());
        optims[0].step(&mut model, 1.0, grads).unwrap();
        assert_eq!(
            masters(&model.clone().fork(&cpu())),
            expected.map(|it| it - 1.0)
        );
    }
}

#[test]
fn a_weight_that_would_leave_the_range_stays_and_one_that_is_outside_is_named() {
    for device in devices() {
        let mut model = model(&[65_000.5, 1.0], Precision::F16, &device);
        let grads = model.given(model.scaler(), 1.0, &[&[-1000.0, 1.0]], DType::F16);
        let error = model
            .step(&mut sgd(true), 1.0, grads)
            .and(model.scaler().check())
            .unwrap_err();
        assert!(
            matches!(&error, Error::Diverged(it) if it.cause() == Cause::WeightOverflow),
            "{error}"
        );
        assert_eq!(masters(&model), [65_000.5, 0.0]);

        let outside = Weights::new(&[&[1e5, 1.0]], &device).into_record();
        let mut model = self::model(&[0.0; 2], Precision::F16, &device).load_record(outside);
        let grads = model.given(model.scaler(), 1.0, &[&[1.0, 1.0]], DType::F16);
        assert_says(
            &model.step(&mut sgd(true), 1.0, grads).unwrap_err(),
            &["`w.0`", "100000", "f16"],
        );
        assert_eq!(masters(&model), [1e5, 1.0]);
    }
}

#[test]
fn adamw_holds_six_and_a_quarter_bytes_for_a_weight_and_a_failed_pass_loses_none() {
    alone(&[("SIMULATED_CUDA_MIB", "128")], || {
        let in_use = || {
            gpu().sync().unwrap();
            gpu().memory_pool_usage().unwrap().bytes_in_use as f32
        };
        let before = in_use();
        let layer = || seeded(LinearConfig::new(256, 2048).with_bias(false).init(&gpu()));
        let (mut model, mut optim) = (
            wrap(
                vec![layer(), layer()],
                LossScalerConfig::new().with_init_scale(1.0),
            ),
            adamw(true),
        );
        let elements = 2.0 * 256.0 * 2048.0;
        let mut step = |model: &mut MixedPrecision<Vec<burn::nn::Linear>>, rows: usize| {
            let each = model.iter().map(|it| {
                it.weight
                    .val()
                    .narrow(0, 0, 1)
                    .expand([rows, 2048])
                    .exp()
                    .cast(DType::F32)
                    .sum()
            });
            let grads = model.backward(Tensor::cat(each.collect(), 0).mean());
            model.step(&mut optim, 0.01, grads)
        };
        (0..2).for_each(|_| step(&mut model, 1).unwrap());
        let bytes = (in_use() - before) / elements;
        assert!((6.25..6.3).contains(&bytes), "{bytes}");

        let weights =
            |model: &MixedPrecision<Vec<burn::nn::Linear>>| values(model.masters()[1].weight.val());
        let name = DeviceSet::name_of(&gpu()).to_lowercase();
        let too_many = if name.contains("llvmpipe") || name.contains("simulated") {
            40_000
        } else {
            1 << 26
        };
        let before = weights(&model);
        assert!(matches!(
            step(&mut model, too_many),
            Err(Error::Execution { .. })
        ));
        assert!(weights(&model) == before);
        step(&mut model, 1).unwrap();
        assert!(weights(&model) != before && model.report().unwrap().applied_steps() == 3);
        assert_eq!(
            (model.master_bytes() + optim.state_bytes()) as f32,
            4.25 * elements
        );
    });
}

#[test]
fn it_works_through_a_server_with_and_without_autocast() {
    alone(&[], || {
        for device in devices() {
            let served = Server::new([device.clone().inner()])
                .host()
                .unwrap()
                .remove(0)
                .autodiff();
            let runs =
                [device.clone(), served, device.amp(Precision::F16).unwrap()].map(|device| {
                    let (mut model, mut optim) =
                        (model(&[0.5; 37], Precision::F16, &device), adamw(true));
                    (0..3).for_each(|seed| step(&mut model, &mut optim, 0.01, &noise(seed)));
                    masters(&model)
                });
            assert_ne!(runs[0], [0.5; 37]);
            runs[1..]
                .iter()
                .for_each(|it| assert_close(it, &runs[0], 1e-6));
        }
    });
}
