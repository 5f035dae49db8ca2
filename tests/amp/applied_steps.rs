//! Schedules and weight averages, which a skipped step must not advance.

use burn::lr_scheduler::exponential::ExponentialLrSchedulerConfig;
use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrSchedulerConfig;
use burn::module::{Module, ParamGroup};
use burn::optim::{AdamWConfig, SgdConfig};
use burn::tensor::{DType, Device};
use burn_amp::*;
use log::Level;

use super::harness::{assert_says, logged};
use super::support::*;

fn fixed() -> LossScalerConfig {
    LossScalerConfig::new().with_static_scale(1.0)
}

/// Both devices, and both under autocast.
fn everywhere() -> impl Iterator<Item = Device> {
    devices().flat_map(|it| [it.amp(Precision::F16).unwrap(), it])
}

/// Rates of 1, 2, 3 and so on, over 1,024.
fn counting() -> Schedule {
    Schedule::new(
        LinearLrSchedulerConfig::new(1.0 / 1024.0, 1.0, 1023)
            .init()
            .unwrap(),
    )
}

fn step(
    model: &mut MixedPrecision<Weights>,
    optim: &mut impl AmpOptimizer,
    lr: impl AmpLearningRate,
    slope: f32,
) {
    let grads = model.backward(model.sum() * slope);
    model.step(optim, lr, grads).unwrap();
}

#[test]
fn a_run_with_skipped_steps_equals_one_without_those_batches() {
    fn run<O>(device: &Device, optim: O, slopes: &[f32]) -> [Vec<Vec<f32>>; 2]
    where
        Averaged<O>: AmpOptimizer,
    {
        let mut model = wrap(
            Weights::new(&[&[1.0, -2.0, 3.0], &[0.5; 8]], device),
            fixed(),
        );
        let falling = ExponentialLrSchedulerConfig::new(0.1, 0.9);
        let rising = LinearLrSchedulerConfig::new(0.001, 0.1, 50);
        let groups = ModuleLrSchedulerConfig::new(falling.into())
            .with_group(ParamGroup::from_ids(vec![model.w[1].id]), rising);
        let groups = groups.init().unwrap();
        let (mut optim, mut schedule) = (Averaged::new(optim, 0.9).unwrap(), Schedule::new(groups));
        slopes
            .iter()
            .for_each(|slope| step(&mut model, &mut optim, &mut schedule, *slope));
        assert_eq!(
            u64::from(schedule.applied_steps().unwrap()),
            model.report().unwrap().applied_steps()
        );
        [
            model.masters().values(),
            optim.average_of(&model.masters()).unwrap().values(),
        ]
    }
    // The run of bad steps is longer than the host is ahead.
    let slope = |at: usize| {
        if at.is_multiple_of(5) || (20..38).contains(&at) {
            f32::NAN
        } else {
            at as f32 / 8.0 - 3.0
        }
    };
    let all: Vec<_> = (0..60).map(slope).collect();
    let good: Vec<_> = all.iter().copied().filter(|it| it.is_finite()).collect();
    for device in everywhere() {
        let [fused, without] =
            [&all, &good].map(|it| run(&device, FusedAdamWConfig::new().init(), it));
        assert_eq!(fused, without);
        let [stock, without] = [&all, &good].map(|it| run(&device, AdamWConfig::new().init(), it));
        assert_eq!(stock, without);
        assert_close(&fused.concat().concat(), &stock.concat().concat(), 1e-4);
        assert_ne!(fused[0], fused[1]);
    }
}

#[test]
fn each_applied_step_takes_the_next_rate_and_nothing_more_is_read() {
    let mut reads = Vec::new();
    for follows in [false, true] {
        let mut model = wrap(Weights::new(&[&[0.0]], &gpu()), fixed());
        let (mut optim, mut schedule) = (
            Averaged::new(FusedSgdConfig::new().init(), 0.5).unwrap(),
            counting(),
        );
        let lines = logged(Level::Trace, || {
            for at in 0..60 {
                let slope = if at % 3 == 1 { f32::NAN } else { 1.0 };
                match follows {
                    true => step(&mut model, &mut optim, &mut schedule, slope),
                    false => step(&mut model, &mut optim, 820.0 / 1024.0 / 40.0, slope),
                }
            }
        });
        reads.push(
            lines
                .iter()
                .filter(|it| it.contains("waiting for the device"))
                .count(),
        );
        assert_close(&model.masters().values()[0], &[-820.0 / 1024.0], 1e-6);
        assert_eq!(
            schedule
                .last_rate()
                .unwrap()
                .map(|it| (it * 1024.0).round()),
            follows.then_some(40.0)
        );
    }
    assert_eq!(reads, [0, 0]);
}

#[test]
fn a_schedule_keeps_its_place_through_other_steps_a_reload_and_a_seek() {
    for device in devices() {
        let mut model = wrap(Weights::new(&[&[0.0]], &device), fixed());
        let (mut optim, mut schedule) = (FusedSgdConfig::new().init(), counting());
        for slope in [1.0, f32::NAN, 1.0] {
            step(&mut model, &mut optim, &mut schedule, slope);
        }
        step(&mut model, &mut optim, 0.0, 1.0);
        step(&mut model, &mut optim, &mut schedule, 1.0);
        let record = model.scaler().to_record().unwrap();
        model.scaler_mut().load_record(record).unwrap();
        step(&mut model, &mut optim, &mut schedule, 1.0);
        schedule.seek(99);
        step(&mut model, &mut optim, &mut schedule, 1.0);
        assert_close(&model.masters().values()[0], &[-110.0 / 1024.0], 1e-6);
    }
}

#[test]
fn with_a_decay_of_0_9999_the_average_moves_and_is_an_f32_module() {
    fn check<O>(device: &Device, optim: O)
    where
        Averaged<O>: AmpOptimizer,
    {
        let mut model = wrap(Weights::new(&[&[1.0; 5]], device), fixed());
        let mut optim = Averaged::new(optim, 0.9999).unwrap();
        assert_eq!(
            optim.average_of(&model.masters()).unwrap().values(),
            [[1.0; 5]]
        );
        step(&mut model, &mut optim, 1.0, -1.0);
        let early = optim.average_of(&model.masters()).unwrap();
        (1..20).for_each(|at| step(&mut model, &mut optim, f64::from(at == 10), -1.0));

        let average: Weights = optim.average_of(&model.masters()).unwrap();
        assert_eq!(
            (average.w[0].dtype(), average.w[0].is_autodiff()),
            (DType::F32, false)
        );
        assert_close(
            &average.values()[0],
            &[2.0 + (1.0 / (1.0 + 0.9999f64.powi(10))) as f32; 5],
            1e-6,
        );
        assert_close(&early.values()[0], &[2.0; 5], 1e-6);
    }
    for device in everywhere() {
        check(&device, FusedSgdConfig::new().init());
        check(&device, FusedLionConfig::new().init());
        check(&device, SgdConfig::new().init());
    }
}

#[test]
fn an_average_can_begin_late_and_takes_in_a_parameter_that_is_unfrozen() {
    for device in devices() {
        let mut model = wrap(Weights::new(&[&[0.0], &[8.0; 200]], &device), fixed());
        let mut optim = FusedAdamWConfig::new().with_weight_decay(0.0).init();
        let first_only =
            |model: &MixedPrecision<Weights>| model.backward(model.w[0].val().cast(DType::F32));
        let grads = first_only(&model);
        model.step(&mut optim, 1.0, grads).unwrap();

        let mut optim = Averaged::new(optim, 0.5).unwrap();
        let grads = first_only(&model);
        model.step(&mut optim, 1.0, grads).unwrap();
        step(&mut model, &mut optim, 1.0, 1.0);
        let grads = model.backward(model.w[1].val().cast(DType::F32).sum());
        model.step(&mut optim, 1.0, grads).unwrap();

        let average = optim.average_of(&model.masters()).unwrap().values();
        assert_close(
            &[average[0][0], average[1][199]],
            &[-20.0 / 7.0, 46.0 / 7.0],
            1e-3,
        );
    }
}

#[test]
fn a_wrong_decay_or_module_is_named() {
    for decay in [1.0, -0.1, 999.0, f64::NAN] {
        assert_says(
            &Averaged::new(FusedSgdConfig::new().init(), decay).unwrap_err(),
            &["decay", "below 1"],
        );
    }
    let mut model = wrap(Weights::new(&[&[0.0]], &cpu()), fixed());
    let mut optim = Averaged::new(FusedSgdConfig::new().init(), 0.5).unwrap();
    step(&mut model, &mut optim, 1.0, 1.0);
    assert_says(&optim.average_of(&*model).unwrap_err(), &["w.0", "masters"]);
    assert_says(
        &optim
            .average_of(&Weights::new(&[&[0.0]], &cpu()))
            .unwrap_err(),
        &["none of this module"],
    );
    assert_eq!(optim.average_of(&model.valid()).unwrap().values(), [[-1.0]]);
}
