//! Large tensors, many tensors and long runs.

use burn::optim::GradientsParams;
use burn::tensor::{DType, Tensor, s};
use burn_amp::*;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::counts::bytes_in_use;
use super::harness::alone;
use super::norm::{layer, statistics};
use super::support::*;

#[test]
fn a_tensor_larger_than_a_bank_and_a_row_of_cubes_is_processed_to_its_last_element() {
    const SIZE: usize = (1 << 24) + 3;
    for (device, kind) in setups() {
        let mut grad = vec![0.0; SIZE];
        let mut model = wrap(Weights::new(&[&[0.0], &grad, &[0.0]], &device), modest());
        (grad[0], grad[SIZE - 1]) = (3072.0, -4096.0);
        let grads = model.given(model.scaler(), 1.0, &[&[1.0], &grad, &[-1.0]], DType::F16);
        kind.adamw().step(&mut model, 0.5, grads).unwrap();

        assert_close(
            &[model.report().unwrap().grad_norm().unwrap()],
            &[5.0],
            1e-5,
        );
        let moved: Vec<_> = model.values().concat().into_iter().enumerate().collect();
        let (at, by): (Vec<_>, Vec<_>) = moved.into_iter().filter(|(_, by)| *by != 0.0).unzip();
        assert_eq!(at, [0, 1, SIZE, SIZE + 1]);
        assert_close(&by, &[-0.5, -0.5, 0.5, 0.5], 1e-3);
    }
}

#[test]
fn a_tensor_past_the_limit_is_an_error_that_names_it() {
    let mut model = wrap(Weights::new(&[&[1.0]], &cpu()), modest());
    let mut grads = GradientsParams::new();
    let huge = vector(&[1.0], &cpu().inner()).expand([1usize << 31]);
    grads.register(model.w[0].id, huge);
    let grads = (model.scaler()).backward_with(vector(&[1.0], &cpu()), &*model, |_| grads);
    let error = Kind::Fused.sgd().step(&mut model, 1.0, grads).unwrap_err();
    assert!(
        error
            .to_string()
            .contains("`w.0` has more than 2147483647 elements"),
        "{error}"
    );
}

/// One thread for each value, or one cube for each channel, would pass 65,535 cubes.
#[test]
fn the_norm_reaches_every_value_of_a_long_channel_and_every_one_of_many_channels() {
    for device in devices() {
        const SIZE: usize = (1 << 24) + 3;
        let norm = layer(1, &device);
        let input =
            Tensor::<3>::zeros([1, 1, SIZE], &device).slice_fill(s![.., .., -1..], 16_777_216.0);
        let output = norm.forward(input);
        // That value alone gives the batch a mean of 1 and a variance of 2^24.
        assert_close(&statistics(&norm), &[0.1, 1_677_722.0], 1e-4);
        let last = output.slice(s![.., .., -1..]);
        assert_close(&values(last.clone()), &[4096.0], 1e-4);
        let gamma_grad = norm.gamma.grad(&last.backward()).unwrap();
        assert_close(&values(gamma_grad), &[4096.0], 1e-4);

        const CHANNELS: usize = 70_001;
        let norm = layer(CHANNELS, &device);
        let input = vector(&[1.0, 3.0], &device)
            .reshape([2, 1])
            .repeat_dim(1, CHANNELS);
        let output = values(norm.forward(input));
        assert_close(&output, &[[-1.0; CHANNELS], [1.0; CHANNELS]].concat(), 1e-4);
        assert_close(
            &statistics(&norm),
            &[[0.2; CHANNELS], [1.0; CHANNELS]].concat(),
            1e-6,
        );
    }
}

#[test]
fn each_of_5000_tensors_gets_its_own_update_and_a_bad_one_is_named() {
    let slopes: Vec<_> = (0..5000)
        .map(|at| vec![(at % 2048) as f32; 1 + at % 9])
        .collect();
    let zeros: Vec<_> = slopes.iter().map(|it| vec![0.0; it.len()]).collect();
    let zeros: Vec<&[f32]> = zeros.iter().map(Vec::as_slice).collect();
    for device in devices() {
        let config = LossScalerConfig::new()
            .with_static_scale(1.0)
            .with_patience(Some(1));
        let (mut model, mut optim) = (
            wrap(Weights::new(&zeros, &device), config),
            Kind::Fused.sgd(),
        );
        let mut grads: Vec<&[f32]> = slopes.iter().map(Vec::as_slice).collect();
        let given = model.given(model.scaler(), 1.0, &grads, DType::F16);
        optim.step(&mut model, 1.0, given).unwrap();

        grads[4995] = &[f32::NAN];
        let given = model.given(model.scaler(), 1.0, &grads, DType::F16);
        let stepped = optim.step(&mut model, 1.0, given);
        let error = stepped.and(model.scaler().check()).unwrap_err();
        assert!(matches!(error, Error::Diverged(it) if it.parameters() == ["w.4995"]));
        assert!(
            model
                .masters()
                .values()
                .concat()
                .into_iter()
                .eq(slopes.iter().flatten().map(|it| -it))
        );
    }
}

/// `BURN_AMP_SOAK_STEPS` lengthens it.
#[test]
fn over_a_long_run_with_overflows_and_bad_batches_memory_is_flat_and_the_scale_in_bounds() {
    alone(&[], || {
        let config = classic()
            .with_growth_interval(5)
            .with_min_scale(4.0)
            .with_max_scale(4096.0);
        let mut model = wrap(Weights::new(&[&[0.0; 4]], &gpu()), config);
        let (mut optim, mut rng) = (FusedSgdConfig::new().init(), StdRng::seed_from_u64(0));
        let steps = std::env::var("BURN_AMP_SOAK_STEPS").map_or(1000, |it| it.parse().unwrap());
        let (mut counts, mut scales, mut memory) = ([0; 3], Vec::new(), Vec::new());
        for step in 0..steps {
            // Calm and rough stretches take the scale to both of its bounds.
            let kind = match rng.random_range(0..[40, 6][step / 250 % 2]) {
                0 => 1,
                1 => 2,
                _ => 0,
            };
            counts[kind] += 1;
            let grads = model.backward(model.sum() * [1.0, 1e6, f32::NAN][kind]);
            model.step(&mut optim, 1.0, grads).unwrap();
            scales.push(model.report().unwrap().scale());
            if step % 100 == 99 {
                memory.push(bytes_in_use());
            }
        }

        let report = model.report().unwrap();
        assert_eq!(
            [
                report.applied_steps(),
                report.overflow_steps(),
                report.bad_loss_steps()
            ],
            counts
        );
        assert_eq!(model.finish().unwrap().values(), [[-(counts[0] as f32); 4]]);
        scales.sort_by(f32::total_cmp);
        assert_eq!((scales[0], scales[steps - 1]), (4.0, 4096.0));
        let spread = memory.iter().max().unwrap() - memory.iter().min().unwrap();
        assert!(spread < 16_384, "{memory:?}");
    });
}

/// The pages that this process has in memory.
#[cfg(target_os = "linux")]
fn resident_pages() -> u64 {
    let status = std::fs::read_to_string("/proc/self/statm").unwrap();
    status.split(' ').nth(1).unwrap().parse().unwrap()
}

/// `BURN_AMP_SOAK_STEPS` lengthens it.
#[test]
#[cfg(target_os = "linux")]
fn on_the_cpu_both_rules_come_through_every_kind_of_bad_step_with_finite_weights_and_flat_memory() {
    alone(&[], || {
        let steps: u64 =
            std::env::var("BURN_AMP_SOAK_STEPS").map_or(4000, |it| it.parse().unwrap());
        for rule in [ScaleRule::Classic, ScaleRule::Headroom] {
            let config = modest()
                .with_growth_interval(20)
                .with_min_scale(4.0)
                .with_max_scale(2048.0);
            let config = config.with_scale_rule(rule).with_spike_threshold(Some(6.0));
            let mut model = wrap(Weights::new(&[&[1.0; 4], &[-1.0]], &cpu()), config);
            let mut optim = Averaged::new(FusedAdamWConfig::new().init(), 0.999).unwrap();
            let mut schedule = Schedule::new(burn::lr_scheduler::constant::ConstantLr::new(1e-3));
            let (mut rng, mut counts, mut pages) = (StdRng::seed_from_u64(0), [0; 5], Vec::new());
            let (mut lowest, mut highest) = (f32::MAX, 0.0);
            for step in 0..steps {
                let kind = rng
                    .random_range(0..[200, 20][step as usize / 500 % 2])
                    .min(4);
                counts[kind] += 1;
                let loss = model.sum()
                    * rng.random_range(0.2..0.3)
                    * if rng.random() { 1.0 } else { -1.0 };
                let grads = model.backward(match kind {
                    0 => loss * f32::NAN,
                    1 => loss.clone() + (loss.clone() - loss).sqrt(),
                    2 => loss * 1e7,
                    3 => loss * 50.0,
                    _ => loss,
                });
                model.step(&mut optim, &mut schedule, grads).unwrap();

                let scale = model.report().unwrap().scale();
                (lowest, highest) = (scale.min(lowest), scale.max(highest));
                assert!(model.values().concat().iter().all(|it| it.is_finite()));
                if step % (steps / 10) == 0 {
                    pages.push(resident_pages());
                }
            }
            let report = model.report().unwrap();
            println!(
                "{rule:?}: {counts:?}, {} spikes skipped, pages {pages:?}",
                report.spike_steps()
            );
            assert_eq!(
                [report.bad_loss_steps(), report.overflow_steps()],
                [counts[0], counts[1] + counts[2]]
            );
            assert!((counts[3] * 9 / 10..=counts[3]).contains(&report.spike_steps()));
            assert!(
                lowest >= 4.0
                    && (lowest == 4.0 || rule == ScaleRule::Headroom)
                    && highest == 2048.0
            );
            assert!(
                optim
                    .average_of(&model.finish().unwrap())
                    .unwrap()
                    .values()
                    .concat()
                    .iter()
                    .all(|it| it.is_finite())
            );
            assert!(pages[9] < pages[3] + 64, "{pages:?}");
        }
    });
}
