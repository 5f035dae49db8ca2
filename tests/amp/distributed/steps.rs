//! What a step of several ranks computes, and what it sends.

use burn::grad_clipping::GradientClippingConfig;
use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::module::{Module, ParamGroup};
use burn::tensor::{DType, Device, Tensor};
use burn_amp::*;
use log::Level;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::super::harness::{assert_says, logged};
use super::super::scaling::diverged;
use super::super::support::*;
use super::{assert_alike, on_ranks, on_ranks_of};

/// Some lie on one rank, some on two, and one is in f32.
const SIZES: [usize; 4] = [700, 3, 130, 40];

pub fn spread<M: Module>(model: MixedPrecision<M>, sharded: bool, world: &World) -> Distributed<M> {
    println!("sharded: {sharded}");
    let wrap = if sharded {
        Distributed::sharded
    } else {
        Distributed::new
    };
    wrap(model, world).unwrap()
}

/// Multiples of 1/64, whose sums are exact.
fn drawn(seed: u64) -> Vec<Vec<f32>> {
    let mut rng = StdRng::seed_from_u64(seed);
    SIZES
        .map(|len| {
            (0..len)
                .map(|_| rng.random_range(-64..64) as f32 / 64.0)
                .collect()
        })
        .into()
}

fn model(seed: u64, scaler: LossScalerConfig, device: &Device) -> MixedPrecision<Weights> {
    let values = drawn(seed);
    let config = in_half(Precision::F16)
        .with_scaler(scaler)
        .with_f32_group(ParamGroup::from_path("w.3"));
    config
        .init(Weights::new(
            &values.iter().map(Vec::as_slice).collect::<Vec<_>>(),
            device,
        ))
        .unwrap()
}

/// The mean over `samples`, each of which has a gradient of its own for the first `reached` parameters.
fn loss(net: &Weights, samples: &[u64], reached: usize) -> Tensor<1> {
    let terms = samples
        .iter()
        .flat_map(|seed| net.w.iter().zip(drawn(*seed)).take(reached));
    let terms = terms
        .map(|(param, grad)| (param.val().cast(DType::F32) * vector(&grad, &param.device())).sum());
    terms.reduce(|a, b| a + b).unwrap() / samples.len() as f32
}

fn all_values<M: Module + Clone>(
    model: &Distributed<M>,
    read: impl Fn(&M) -> Vec<Vec<f32>>,
) -> Vec<f32> {
    [read(&model.finish().unwrap()), read(model)]
        .concat()
        .concat()
}

#[test]
fn unequal_ranks_give_the_step_of_one_process_with_clipping_groups_a_schedule_and_an_average() {
    on_ranks(3, |world| {
        let device = world.device().autodiff();
        for (sharded, compact) in [(false, false), (true, false), (true, true)] {
            let scaler = || modest().with_max_grad_norm(Some(4.0));
            let config = FusedAdamWConfig::new()
                .with_epsilon(0.1)
                .with_grad_clipping(Some(GradientClippingConfig::Norm(2.0)))
                .with_group_weight_decay(ParamGroup::from_path("w.2"), 0.5)
                .with_compact_state(compact);
            let start = || {
                let schedule =
                    Schedule::new(LinearLrSchedulerConfig::new(0.2, 0.05, 3).init().unwrap());
                (Averaged::new(config.init(), 0.5).unwrap(), schedule)
            };
            let (mut one, (mut its, mut its_schedule)) = (model(0, scaler(), &device), start());
            // Only rank 0 has the right weights.
            let (mut model, (mut optim, mut schedule)) = (
                spread(
                    model(world.rank() as u64, scaler(), &device),
                    sharded,
                    &world,
                ),
                start(),
            );

            // Each rank's micro-batches, and the parameters that it reaches.
            type Batches<'a> = &'a [&'a [u64]];
            let steps: [[(Batches, usize); 3]; 4] = [
                [(&[&[1]], 3), (&[&[2, 3]], 1), (&[&[4]], 2)],
                [(&[], 0), (&[&[5], &[6, 7]], 4), (&[&[8]], 4)],
                [(&[&[9, 10, 11]], 2), (&[], 0), (&[&[12]], 2)],
                [(&[&[13, 14]], 4), (&[&[15]], 4), (&[&[16]], 3)],
            ];
            for ranks in steps {
                let parts = ranks.iter().flat_map(|(batches, reached)| {
                    batches
                        .iter()
                        .map(|it| loss(&one, it, *reached) * it.len() as f32 / 4.0)
                });
                let whole = parts.reduce(|a, b| a + b).unwrap();
                let expected = values(whole.clone());
                one.step(&mut its, &mut its_schedule, one.backward(whole))
                    .unwrap();

                let (mut grads, (batches, reached)) =
                    (ScaledGradients::default(), ranks[world.rank()]);
                for batch in batches {
                    grads
                        .accumulate(model.backward(loss(&model, batch, reached), batch.len()))
                        .unwrap();
                }
                model.step(&mut optim, &mut schedule, grads).unwrap();
                assert_close(&[model.mean_loss().unwrap()], &expected, 0.02);
                let [ours, theirs] =
                    [model.report(), one.report()].map(|it| [it.unwrap().grad_norm().unwrap()]);
                assert_close(&ours, &theirs, 1e-3);
                assert_alike(&world, &all_values(&model, Weights::values));
            }
            let tolerance = if compact { 0.02 } else { 3e-4 };
            assert_close(
                &model.finish().unwrap().values().concat(),
                &one.masters().values().concat(),
                tolerance,
            );
            assert_eq!(
                (
                    schedule.applied_steps().unwrap(),
                    model.report().unwrap().warnings()
                ),
                (4, one.report().unwrap().warnings())
            );

            let gathered = model.gather(&optim).unwrap();
            assert_eq!(gathered.is_some(), world.rank() == 0);
            if let Some((whole, optim)) = gathered {
                let [ours, theirs] = [
                    optim.average_of(&whole.masters()),
                    its.average_of(&one.masters()),
                ]
                .map(|it| it.unwrap().values().concat());
                assert_close(&ours, &theirs, tolerance);
            }
        }
    });
}

#[test]
fn one_ranks_overflow_or_bad_loss_skips_the_step_on_all_and_a_mean_that_fits_is_no_overflow() {
    on_ranks(3, |world| {
        for sharded in [false, true] {
            let start = wrap(
                Weights::new(&[&[0.0; 300], &[0.0]], &world.device().autodiff()),
                modest().with_patience(Some(3)),
            );
            let (mut model, mut optim) =
                (spread(start, sharded, &world), FusedSgdConfig::new().init());
            // The factor of the last parameter's gradient on one rank, and what is added to the loss there.
            let mut step =
                |model: &mut Distributed<Weights>, odd: usize, factor: f32, term: f32| {
                    let (factor, term) = if world.rank() == odd {
                        (factor, term)
                    } else {
                        (60.0, 0.0)
                    };
                    let [first, last] = [0, 1].map(|at| model.w[at].val().cast(DType::F32).sum());
                    let grads = model.backward(first + last * factor + term, 1);
                    model
                        .step(&mut optim, 0.5, grads)
                        .map(|()| model.report().unwrap().outcome().unwrap())
                };
            // At the scale of 1,024, each rank's gradient is 61,440.
            assert_eq!(step(&mut model, 0, 60.0, 0.0).unwrap(), Outcome::Applied);
            assert_eq!(step(&mut model, 2, 1e3, 0.0).unwrap(), Outcome::Overflow);
            assert_eq!(
                step(&mut model, 1, 60.0, f32::NAN).unwrap(),
                Outcome::BadLoss
            );
            assert_eq!(step(&mut model, 0, 0.0, 0.0).unwrap(), Outcome::Applied);
            assert_eq!(
                model.finish().unwrap().values(),
                [vec![-1.0; 300], vec![-50.0]]
            );

            let ended =
                (0..9).find_map(|at| Some((at, step(&mut model, 1, 60.0, f32::INFINITY).err()?)));
            let (at, error) = ended.unwrap();
            assert_eq!(
                world.all_gather((at, error.to_string())).unwrap(),
                vec![(2, error.to_string()); 3]
            );
            assert_eq!(diverged(error).cause(), Cause::InfiniteLoss);

            model.clear_divergence().unwrap();
            let grads = model.backward(model.w[1].val().cast(DType::F32), 1);
            let found = diverged(model.step(&mut optim, 1e5, grads).unwrap_err());
            assert_eq!(
                (found.cause(), found.parameters()),
                (Cause::WeightOverflow, &["w.1".to_owned()][..])
            );
            assert_eq!(model.values(), [vec![-1.0; 300], vec![-50.0]]);
        }
    });
}

#[test]
fn a_step_sends_under_four_bytes_per_parameter_and_a_shard_is_a_quarter() {
    const ELEMENTS: usize = 16 * 4096;
    on_ranks_of(&[BackendChoice::Cpu], 4, |world| {
        for (sharded, bytes) in [(false, 12), (true, 3)] {
            let start = wrap(
                Weights::new(&[&[0.0; 4096][..]; 16], &world.device().autodiff()),
                modest(),
            );
            let (mut model, mut optim) = (
                spread(start, sharded, &world),
                FusedAdamWConfig::new().init(),
            );
            let lines = logged(Level::Trace, || {
                model
                    .step(
                        &mut optim,
                        0.1,
                        model.backward(model.sum() + world.rank() as f32, 1),
                    )
                    .unwrap()
            });
            let sent: usize = lines
                .iter()
                .filter_map(|it| {
                    it.strip_prefix("sending ")?
                        .strip_suffix(" bytes")?
                        .parse::<usize>()
                        .ok()
                })
                .sum();
            assert!(
                (3 * ELEMENTS..3 * ELEMENTS + 2000).contains(&sent),
                "{sent}"
            );
            assert_eq!(model.master_bytes() + optim.state_bytes(), bytes * ELEMENTS);
        }
    });
}

#[test]
fn a_checkpoint_is_the_same_run_sharded_or_not_and_in_one_process() {
    on_ranks_of(&[BackendChoice::Cpu], 2, |world| {
        let (device, folder) = (world.device().autodiff(), tempfile::tempdir().unwrap());
        let path = world
            .all_gather(folder.path().join("run"))
            .unwrap()
            .remove(0);
        let adamw = || FusedAdamWConfig::new().with_amsgrad(true).init();
        let steps = |model: &mut Distributed<Weights>,
                     optim: &mut FusedOptimizer,
                     seeds: std::ops::Range<u64>| {
            for seed in seeds {
                let grads = model.backward(loss(model, &[2 * seed + world.rank() as u64], 4), 1);
                model.step(optim, 0.1, grads).unwrap();
            }
        };
        let mut unbroken = spread(model(0, modest(), &device), false, &world);
        steps(&mut unbroken, &mut adamw(), 0..4);
        let expected = all_values(&unbroken, Weights::values);

        for [before, after] in [[true, true], [true, false], [false, true]] {
            let (mut saved, mut optim) =
                (spread(model(0, modest(), &device), before, &world), adamw());
            steps(&mut saved, &mut optim, 0..2);
            saved.save_checkpoint(&path, &optim, &7).unwrap();
            let record = optim.to_record().unwrap().into_bytes().unwrap();
            assert!(record.len() > 3 * 4 * SIZES.iter().sum::<usize>());

            let (mut resumed, mut optim) = (model(5, modest(), &device), adamw());
            assert_eq!(resumed.load_checkpoint::<u8>(&path, &mut optim).unwrap(), 7);
            let (mut alone, mut its) = (resumed.clone(), optim.clone());
            let mut resumed = spread(resumed, after, &world);
            steps(&mut resumed, &mut optim, 2..4);
            assert!(all_values(&resumed, Weights::values) == expected);

            (2..4).for_each(|seed| {
                alone
                    .step(
                        &mut its,
                        0.1,
                        alone.backward(loss(&alone, &[2 * seed, 2 * seed + 1], 4)),
                    )
                    .unwrap()
            });
            assert_close(
                &alone.masters().values().concat(),
                &expected[..SIZES.iter().sum()],
                1e-5,
            );
        }
        let error = unbroken
            .save_checkpoint("/nonexistent/run", &adamw(), &())
            .unwrap_err();
        assert_says(&error, &["/nonexistent/run"]);
    });
}

#[test]
fn burns_optimizers_tied_and_frozen_weights_and_autocast_work_too() {
    on_ranks(2, |world| {
        let plain = world.device().autodiff();
        let setups = [
            (plain.clone(), Kind::Stock, false),
            (plain.clone(), Kind::Fused, true),
            (plain.amp(Precision::F16).unwrap(), Kind::Fused, true),
        ];
        for (device, kind, sharded) in setups {
            let mut net = Weights::new(&[&[1.0; 200], &[1.000_1 + world.rank() as f32]], &device)
                .freeze_group(ParamGroup::from_path("w.1"));
            net.w.push(net.w[0].clone());
            let (mut model, mut optim) = (spread(wrap(net, modest()), sharded, &world), kind.sgd());
            for _ in 0..2 {
                let grads = model.backward(model.sum() * world.rank() as f32, 1);
                match &mut optim {
                    Optim::Stock(optim) => model.step(optim, 0.125, grads).unwrap(),
                    Optim::Fused(optim) => model.step(optim, 0.125, grads).unwrap(),
                }
            }
            assert_eq!(
                model.finish().unwrap().values(),
                [vec![0.75; 200], vec![1.000_1], vec![0.75; 200]]
            );
        }
    });
}

#[test]
fn with_more_ranks_than_pieces_and_with_no_data_anywhere_nobody_waits() {
    on_ranks_of(&[BackendChoice::Cpu], 3, |world| {
        for sharded in [false, true] {
            let start = wrap(Weights::new(&[&[1.0]], &cpu()), classic());
            let (mut model, mut optim) =
                (spread(start, sharded, &world), FusedSgdConfig::new().init());
            model
                .step(&mut optim, 0.5, ScaledGradients::default())
                .unwrap();
            assert_eq!(
                (model.mean_loss(), model.report().unwrap().applied_steps()),
                (None, 0)
            );
            // These gradients are from before the scale fell.
            let stale = model.backward(model.sum(), world.rank());
            model
                .step(&mut optim, 0.5, model.backward(model.sum() * 1e3, 1))
                .unwrap();
            model.step(&mut optim, 0.5, stale).unwrap();
            assert_eq!(
                (
                    model.finish().unwrap().values(),
                    model.report().unwrap().scale()
                ),
                (vec![vec![0.5]], 512.0)
            );
        }
    });
}

#[cfg(feature = "simulated")]
#[test]
fn on_cuda_the_buffers_go_through_nccl_and_never_through_the_host() {
    use super::super::simulated::counted;

    on_ranks_of(&[BackendChoice::Cuda], 2, |world| {
        for sharded in [false, true] {
            let start = wrap(
                Weights::new(&[&[0.0; 40_000]], &world.device().autodiff()),
                modest(),
            );
            let mut sends = 0;
            let read = counted("bytes to the host", || {
                sends = counted("ncclSend", || {
                    let mut model = spread(start, sharded, &world);
                    model
                        .step(
                            &mut FusedAdamWConfig::new().init(),
                            0.1,
                            model.backward(model.sum(), 1),
                        )
                        .unwrap();
                });
            });
            assert!(sends == 2 && read < 4000, "{sends} sends, {read} bytes");
        }
    });
}

#[test]
fn a_checkpoint_without_frozen_weights_keeps_those_that_other_shards_have_trained() {
    on_ranks_of(&[BackendChoice::Cpu], 2, |world| {
        let (device, folder) = (world.device().autodiff(), tempfile::tempdir().unwrap());
        let path = world
            .all_gather(folder.path().join("run"))
            .unwrap()
            .remove(0);
        let mut saved = spread(model(0, modest(), &device), true, &world);
        let grads = saved.backward(loss(&saved, &[world.rank() as u64], 4), 1);
        saved
            .step(&mut FusedSgdConfig::new().init(), 0.1, grads)
            .unwrap();
        let expected = all_values(&saved, Weights::values);
        let saved = saved.freeze().unfreeze_group(ParamGroup::from_path("w.0"));
        let writer = CheckpointWriter::new().part_without_frozen("model", &saved);
        writer.save(&path, &()).unwrap();

        let mut resumed = spread(model(0, modest(), &device), false, &world);
        CheckpointReader::new()
            .part("model", &mut resumed)
            .load::<()>(&path)
            .unwrap();
        assert!(all_values(&resumed, Weights::values) == expected);
    });
}
