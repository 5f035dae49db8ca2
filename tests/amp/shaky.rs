//! The headroom rule, spikes and the range report.

use burn::module::ParamGroup;
use burn::tensor::DType;
use burn_amp::*;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::harness::assert_says;
use super::support::*;

fn headroom() -> LossScalerConfig {
    LossScalerConfig::new().with_scale_rule(ScaleRule::Headroom)
}

/// A step whose true gradient is `size` everywhere, under a finite loss.
fn step(model: &mut MixedPrecision<Weights>, optim: &mut Optim, size: f32) -> StepReport {
    let scaled = [size * model.report().unwrap().scale(); 4];
    let grads = model.given(model.scaler(), 1.0, &[&scaled], DType::F16);
    optim.step(model, 1e-6, grads).unwrap();
    model.report().unwrap()
}

/// The report on each step of a run on gradients of these sizes.
fn run(
    device: &burn::tensor::Device,
    kind: Kind,
    config: LossScalerConfig,
    sizes: &[f32],
) -> Vec<StepReport> {
    let (mut model, mut optim) = (wrap(Weights::new(&[&[0.0; 4]], device), config), kind.sgd());
    sizes
        .iter()
        .map(|size| step(&mut model, &mut optim, *size))
        .collect()
}

/// Around `usual`, with a spread of so many bits.
fn noisy(steps: usize, usual: f32, bits: f32) -> Vec<f32> {
    let mut rng = StdRng::seed_from_u64(0);
    let mut normal = || (0..12).map(|_| rng.random::<f32>()).sum::<f32>() - 6.0;
    (0..steps)
        .map(|_| usual * (bits * normal()).exp2())
        .collect()
}

fn scales(reports: &[StepReport]) -> Vec<f32> {
    reports.iter().map(StepReport::scale).collect()
}

fn outcomes(reports: &[StepReport]) -> Vec<Outcome> {
    reports.iter().filter_map(StepReport::outcome).collect()
}

#[test]
fn nan_on_every_20th_step_sinks_the_classic_rule_and_not_the_headroom_rule() {
    let clean = noisy(2000, 0.05, 0.5);
    let spoil = |(at, size): (usize, &f32)| if at % 20 == 19 { f32::NAN } else { *size };
    let spoiled: Vec<_> = clean.iter().enumerate().map(spoil).collect();
    let lost_bits = |config: LossScalerConfig| {
        let [clean, spoiled] =
            [&clean, &spoiled].map(|it| run(&cpu(), Kind::Fused, config.clone(), it));
        assert!(clean[1999].skipped_steps() <= 20);
        let gaps = clean
            .iter()
            .zip(&spoiled)
            .map(|(a, b)| (a.scale() / b.scale()).log2());
        gaps.fold(0.0, f32::max)
    };
    assert!(lost_bits(LossScalerConfig::new().with_scale_rule(ScaleRule::Classic)) >= 16.0);
    assert!(lost_bits(headroom()) <= 6.0);
}

#[test]
fn nan_on_a_random_twentieth_of_the_steps_does_not_sink_the_headroom_rule_in_a_long_run() {
    let mut rng = StdRng::seed_from_u64(0);
    let sizes: Vec<_> = (0..30_000)
        .map(|_| {
            if rng.random_ratio(1, 20) {
                f32::NAN
            } else {
                0.05
            }
        })
        .collect();
    let mut scales = scales(&run(&cpu(), Kind::Fused, headroom(), &sizes)[20_000..]);
    scales.sort_by(f32::total_cmp);
    assert!(scales[5000] >= 2048.0, "{}", scales[5000]);
}

#[test]
fn after_a_burst_the_headroom_rule_returns_at_once_but_only_while_there_is_room() {
    for (device, kind) in setups() {
        let config = headroom().with_init_scale(1024.0);
        let sizes = [1.0, 1e3, 1e3, 1e3, 1.0, 20.0, 1.0, 1.0, 1.0];
        let expected = [
            1024.0, 512.0, 256.0, 128.0, 256.0, 256.0, 512.0, 1024.0, 1024.0,
        ];
        assert_eq!(scales(&run(&device, kind, config, &sizes)), expected);
    }
}

#[test]
fn a_scale_that_fails_at_once_is_not_tried_again_until_the_interval_is_over() {
    for (device, kind) in setups() {
        let config = headroom()
            .with_init_scale(64.0)
            .with_growth_interval(3)
            .with_max_scale(128.0);
        let sizes = [
            1.0,
            1.0,
            1.0,
            f32::INFINITY,
            1.0,
            1.0,
            1.0,
            1.0,
            1.0,
            1.0,
            1.0,
        ];
        let expected = [
            64.0, 64.0, 128.0, 64.0, 64.0, 64.0, 128.0, 128.0, 128.0, 128.0, 128.0,
        ];
        assert_eq!(scales(&run(&device, kind, config, &sizes)), expected);
    }
}

#[test]
fn the_headroom_rule_rises_only_if_every_part_of_a_pass_has_room() {
    for device in devices() {
        let config = headroom().with_init_scale(64.0).with_growth_interval(1);
        let mut model = wrap(Weights::new(&[&[0.0], &[0.0]], &device), config);
        let mut optims = [Kind::Fused.sgd(), Kind::Fused.sgd()];
        for (second, expected) in [(30_000.0, 64.0), (1.0, 128.0)] {
            let mut grads = model.given(model.scaler(), 1.0, &[&[1.0], &[second]], DType::F16);
            let first = grads.split_off(&ParamGroup::from_ids(vec![model.w[0].id]));
            optims[0].step(&mut model, 1e-6, first).unwrap();
            optims[1].step(&mut model, 1e-6, grads).unwrap();
            assert_eq!(model.report().unwrap().scale(), expected);
        }
    }
}

#[test]
fn an_optimizer_that_steps_more_often_does_not_hold_the_scale_above_what_another_can_take() {
    for (device, kind) in setups() {
        let train = |size: f32| {
            let mut scaler = headroom().with_patience(Some(3)).init(&device)?;
            let mut nets = [(); 2].map(|()| (Weights::new(&[&[0.0]], &device), kind.sgd()));
            for (at, size) in [(0, 1e-4), (0, 1e-4), (1, size)].repeat(24) {
                let (net, optim) = &mut nets[at];
                let scaled = [size * scaler.report()?.scale()];
                let grads = net.given(&scaler, 1.0, &[&scaled], DType::F16);
                optim.step_plain(&mut scaler, net, 1e-6, grads)?;
            }
            scaler.check().and_then(|()| scaler.report())
        };
        let report = train(4.0).unwrap();
        assert_eq!((report.overflow_steps(), report.scale()), (4, 8192.0));
        assert!(matches!(train(f32::NAN), Err(Error::Diverged(_))));
    }
}

fn wary() -> LossScalerConfig {
    LossScalerConfig::new()
        .with_static_scale(1.0)
        .with_spike_threshold(Some(6.0))
}

#[test]
fn a_single_spike_is_skipped_and_changes_nothing() {
    for (device, kind) in setups() {
        let (mut model, mut optim) = (
            wrap(Weights::new(&[&[0.0; 4]], &device), wary()),
            kind.adamw(),
        );
        for (at, size) in noisy(40, 1.0, 0.3).into_iter().enumerate() {
            let (before, is_spike) = (model.masters().values(), at % 10 == 9);
            let report = step(
                &mut model,
                &mut optim,
                if is_spike { 1000.0 * size } else { size },
            );
            assert_eq!(
                report.outcome(),
                Some(if is_spike {
                    Outcome::Spike
                } else {
                    Outcome::Applied
                })
            );
            assert_eq!(model.masters().values() == before, is_spike);
        }
        let report = model.report().unwrap();
        assert_eq!(
            (
                report.spike_steps(),
                report.skipped_steps(),
                report.last_applied_step()
            ),
            (4, 4, Some(39))
        );
    }
}

#[test]
fn a_clean_run_loses_almost_no_steps_to_the_search_for_spikes() {
    for bits in [0.0, 0.3, 0.7] {
        let reports = run(&cpu(), Kind::Fused, wary(), &noisy(3000, 1.0, bits));
        assert!(
            reports[2999].spike_steps() <= 15,
            "{bits}: {}",
            reports[2999].spike_steps()
        );
    }
}

#[test]
fn spikes_are_still_skipped_after_a_divergence_is_cleared() {
    let config = wary().with_patience(Some(1));
    let mut model = wrap(Weights::new(&[&[0.0; 4]], &cpu()), config);
    let mut optim = Kind::Stock.sgd();
    for _ in 0..10 {
        step(&mut model, &mut optim, 1.0);
    }
    let grads = model.given(model.scaler(), f32::NAN, &[&[1.0; 4]], DType::F16);
    optim.step(&mut model, 1e-6, grads).unwrap_err();
    model.scaler_mut().clear_divergence().unwrap();
    let report = step(&mut model, &mut optim, 1000.0);
    assert_eq!(report.outcome(), Some(Outcome::Spike));
}

#[test]
fn a_lasting_rise_is_accepted_after_8_skips() {
    for (device, kind) in setups() {
        let sizes = [[1.0; 20], [1000.0; 20]].concat();
        let expected = [
            vec![Outcome::Applied; 20],
            vec![Outcome::Spike; 8],
            vec![Outcome::Applied; 12],
        ]
        .concat();
        assert_eq!(outcomes(&run(&device, kind, wary(), &sizes)), expected);
    }
}

#[test]
fn both_go_on_from_a_record_as_if_unbroken() {
    let config = headroom()
        .with_init_scale(16.0)
        .with_growth_interval(40)
        .with_spike_threshold(Some(6.0));
    let spoil = |(at, size): (usize, f32)| {
        size * [
            f32::NAN,
            1.0,
            1.0,
            1.0,
            if at > 20 { 9.0 } else { 1.0 },
            1.0,
            1.0,
        ][at % 7]
    };
    let sizes: Vec<_> = noisy(60, 1.0, 0.2)
        .into_iter()
        .enumerate()
        .map(spoil)
        .collect();
    let unbroken = run(&cpu(), Kind::Fused, config.clone(), &sizes);
    assert!(unbroken[59].spike_steps() > 0);
    for device in devices() {
        let (mut model, mut optim) = (
            wrap(Weights::new(&[&[0.0; 4]], &device), config.clone()),
            Kind::Fused.sgd(),
        );
        let resumed = |size: &f32| {
            let saved = serde_json::to_string(&model.scaler().to_record().unwrap()).unwrap();
            *model.scaler_mut() = config.init(&device).unwrap();
            model
                .scaler_mut()
                .load_record(serde_json::from_str(&saved).unwrap())
                .unwrap();
            step(&mut model, &mut optim, *size)
        };
        let resumed: Vec<_> = sizes.iter().map(resumed).collect();
        assert_eq!(
            (scales(&resumed), outcomes(&resumed)),
            (scales(&unbroken), outcomes(&unbroken))
        );
    }
}

#[test]
fn a_threshold_that_is_not_positive_is_refused() {
    for threshold in [0.0, -1.0, f32::NAN] {
        let error = wary()
            .with_spike_threshold(Some(threshold))
            .init(&cpu())
            .unwrap_err();
        assert_says(&error, &["spike_threshold"]);
    }
}

#[test]
fn the_range_report_counts_what_vanishes_and_the_bits_that_are_left() {
    for device in devices() {
        let mut model = wrap(Weights::new(&[&[0.0; 4], &[0.0]], &device), modest());
        let grads = model.given(
            model.scaler(),
            1.0,
            &[&[-2047.0, 0.0, 1e-9, 1e-6], &[0.0]],
            DType::F32,
        );
        for grads in [grads.clone(), grads.clone().unscale().unwrap().into()] {
            let report = model.scaler().ranges(&grads).unwrap();
            let [first, second] = report.gradients() else {
                panic!("{report}")
            };
            assert_eq!(
                (
                    first.path(),
                    first.largest(),
                    first.zero_share(),
                    first.subnormal_share()
                ),
                ("w.0", 2047.0, 0.5, 0.25)
            );
            assert_close(&[first.headroom_bits().unwrap()], &[5.0], 1e-5);
            assert_eq!(
                (second.headroom_bits(), second.zero_share(), report.scale()),
                (None, 1.0, 1024.0)
            );
            assert_says(
                &report,
                &["w.0          2.05e3        5.0   50.0%      25.0%"],
            );
        }
        Kind::Fused.sgd().step(&mut model, 0.1, grads).unwrap();
        assert_close(
            &[model.report().unwrap().headroom_bits().unwrap()],
            &[5.0],
            1e-5,
        );
    }
}

#[test]
fn the_range_report_judges_a_parameter_that_is_kept_in_f32_by_that_type() {
    let model = in_half(Precision::F16)
        .with_f32_group(ParamGroup::from_path("w.1"))
        .init(Weights::new(&[&[0.0], &[0.0]], &cpu()))
        .unwrap();
    let grads = model.given(model.scaler(), 1.0, &[&[1e-9], &[1e-9]], DType::F32);
    let report = model.scaler().ranges(&grads).unwrap();
    let zeros = report.gradients().iter().map(GradientRange::zero_share);
    assert_eq!(zeros.collect::<Vec<_>>(), [1.0, 0.0]);
}
