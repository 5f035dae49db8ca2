//! Ordinary jobs that a default could spoil in silence.

use std::time::Duration;

use burn::module::{Module, Param};
use burn::nn::DropoutConfig;
use burn::optim::SgdConfig;
use burn::tensor::{DType, Distribution, Tensor};
use burn_amp::*;

use super::super::defaults::memory::{EXACT_MALLOC, bytes, large, peak_of};
use super::super::defaults::statistics::Head;
use super::super::harness::assert_says;
use super::super::programs::{Run, signal};
use super::super::support::*;
use super::steps::spread;
use super::{RANK_OF, assert_alike, launched, mpirun, on_ranks};

fn head(world: &World) -> Distributed<Head> {
    let model = in_half(Precision::F32).init(Head::new(&world.device().autodiff()));
    spread(model.unwrap(), false, world)
}

#[test]
fn a_norm_that_only_the_second_rank_runs_keeps_what_it_learns() {
    on_ranks(2, |world| {
        for shares in [false, true] {
            if shares {
                world.sync_norms();
            }
            let (mut model, mut optim) = (head(&world), FusedSgdConfig::new().init());
            for _ in 0..10 {
                let grads = match world.rank() {
                    0 => model.backward(model.bias.val(), 1),
                    _ => model.backward(model.loss(&[9.0, 11.0]), 2),
                };
                model.step(&mut optim, 0.0, grads).unwrap();
            }
            assert_close(
                &[model.finish().unwrap().mean()],
                &[10.0 * (1.0 - 0.9f32.powi(10))],
                1e-5,
            );
        }
    });
}

#[test]
fn a_batch_that_counts_for_nothing_still_passes_gradients_through_a_shared_norm() {
    on_ranks(2, |world| {
        world.sync_norms();
        let mut model = head(&world);
        let (batch, count) = [([1.0, 2.0], 2), ([4.0, 7.0], 0)][world.rank()];
        for counts in [&[count][..], &[count, 2]] {
            let mut grads = ScaledGradients::default();
            for count in counts {
                grads
                    .accumulate(model.backward(model.loss(&batch), *count))
                    .unwrap();
            }
            model
                .step(&mut FusedSgdConfig::new().init(), 1.0, grads)
                .unwrap();
            assert_close(&values(model.masters().bias.val()), &[0.0], 1e-5);
        }
        assert_eq!(model.report().unwrap().applied_steps(), 2);
    });
}

fn with_exact_malloc() -> std::process::Command {
    let mut command = mpirun();
    command.envs([EXACT_MALLOC]);
    command
}

#[test]
fn a_rank_whose_batches_all_count_for_nothing_keeps_none_of_them() {
    launched(
        with_exact_malloc,
        &[BackendChoice::Cpu, backend()],
        2,
        |world| {
            let (mut model, mut optim) = (head(&world), FusedSgdConfig::new().init());
            let batch: Vec<_> = (0..1 << 16).map(|at| (at % 3) as f32).collect();
            let held = [(); 3].map(|()| {
                for _ in 0..60 {
                    model
                        .step(
                            &mut optim,
                            0.0,
                            model.backward(model.loss(&batch), 1 - world.rank()),
                        )
                        .unwrap();
                }
                bytes("VmRSS")
            });
            assert!(held[2] < held[1] + (4 << 20), "{held:?}");
        },
    );
}

#[test]
fn on_eight_sharded_ranks_a_save_and_a_load_take_at_most_two_bytes_per_parameter_more_than_a_step()
{
    const PARAMS: usize = 12 << 20;
    launched(with_exact_malloc, &[BackendChoice::Cpu], 8, |world| {
        let (path, device) = (std::env::temp_dir().join("run"), cpu());
        let mut model = spread(large(12, PARAMS / 12, &device), true, &world);
        let mut optim = FusedAdamWConfig::new().init();
        let step = |model: &mut Distributed<Weights>, optim: &mut FusedOptimizer| {
            model
                .step(optim, 1e-3, model.backward(model.sum(), 1))
                .unwrap();
        };
        step(&mut model, &mut optim);
        let peaks = [
            peak_of(&device, || step(&mut model, &mut optim)),
            peak_of(&device, || {
                model.save_checkpoint(&path, &optim, &()).unwrap()
            }),
            peak_of(&device, || {
                model.load_checkpoint(&path, &mut optim).unwrap()
            }),
            peak_of(&device, || step(&mut model, &mut optim)),
        ];
        let figures = peaks.map(|it| it as f32 / PARAMS as f32);
        println!("rank {}: {figures:?}", world.rank());
        assert!(
            peaks.iter().all(|it| *it <= peaks[0] + 2 * PARAMS),
            "{figures:?}"
        );

        // A load before the model is sharded adds as little to the start of a run.
        drop((model, optim));
        let [fresh, resumed] = [false, true].map(|loads| {
            peak_of(&device, || {
                let (mut model, mut optim) = (
                    large(12, PARAMS / 12, &device),
                    FusedAdamWConfig::new().init(),
                );
                if loads {
                    model.load_checkpoint::<()>(&path, &mut optim).unwrap();
                }
                step(&mut spread(model, true, &world), &mut optim);
            })
        });
        assert!(resumed <= fresh + 2 * PARAMS, "{resumed} against {fresh}");
    });
}

#[test]
fn an_older_clone_of_a_sharded_run_saves_and_so_does_its_optimizer_alone() {
    on_ranks(3, |world| {
        let (device, path) = (world.device().autodiff(), std::env::temp_dir().join("best"));
        let fresh = || {
            (
                wrap(Weights::new(&[&[1.0; 300], &[2.0; 200]], &device), modest()),
                FusedAdamConfig::new().init(),
            )
        };
        let (mut model, mut optim) = (spread(fresh().0, true, &world), fresh().1);
        let [best, _] = [(); 2].map(|()| {
            model
                .step(&mut optim, 0.25, model.backward(model.sum(), 1))
                .unwrap();
            (model.clone(), optim.clone())
        });
        best.0.save_checkpoint(&path, &best.1, &()).unwrap();
        let (mut loaded, mut optim) = fresh();
        loaded.load_checkpoint::<()>(&path, &mut optim).unwrap();
        assert_close(&loaded.finish().unwrap().values()[0], &[0.75; 300], 1e-4);

        let own = path.with_extension(world.rank().to_string());
        CheckpointWriter::new()
            .part("adam", &best.1)
            .save(&own, &())
            .unwrap();
        // The checkpoint has the ids of rank 0.
        if world.rank() > 0 {
            return;
        }
        CheckpointReader::new()
            .part("adam", &mut optim)
            .load::<()>(&own)
            .unwrap();
        loaded
            .step(&mut optim, 0.25, loaded.backward(-loaded.sum()))
            .unwrap();
        assert_close(
            &loaded.finish().unwrap().values()[0],
            &[0.75 + 0.25 / 19.0; 300],
            1e-4,
        );
    });
}

#[derive(Module, Debug)]
struct Projected {
    weight: Param<Tensor<1>>,
    projection: Tensor<1>,
}

#[test]
fn ranks_build_the_same_model_and_draw_different_masks_with_one_seed_or_none() {
    on_ranks(2, |world| {
        let device = world.device().autodiff();
        for seed in [None, Some(7)] {
            seed.inspect(|seed| device.seed(*seed));
            let random = || Tensor::random([64], Distribution::Default, &device);
            let net = Projected {
                weight: Param::from_tensor(random()),
                projection: random(),
            };
            let mut model = spread(wrap(net, modest()), false, &world);
            assert_alike(&world, &values(model.projection.clone()));

            let burns = DropoutConfig::new(0.5).init();
            let ours = activations::Dropout::from(burns.clone());
            for _ in 0..2 {
                let ones = Tensor::<1>::ones([64], &device);
                for mask in [burns.forward(ones.clone()), ours.forward(ones)] {
                    let masks = world.all_gather(values(mask)).unwrap();
                    assert_ne!(masks[0], masks[1]);
                }
                seed.inspect(|seed| device.seed(*seed));
                let grads = model.backward(model.weight.val().cast(DType::F32).sum(), 1);
                model
                    .step(&mut FusedSgdConfig::new().init(), 0.1, grads)
                    .unwrap();
            }
        }
    });
}

#[test]
fn a_divergence_names_the_rank_whose_batches_are_bad() {
    on_ranks(3, |world| {
        for sharded in [false, true] {
            let net = Weights::new(&[&[1.0; 4]], &world.device().autodiff());
            let mut model = spread(wrap(net, modest().with_patience(Some(2))), sharded, &world);
            let (slope, mut optim) = (
                [1.0, f32::NAN, 1.0][world.rank()],
                FusedSgdConfig::new().init(),
            );
            let stepped = (0..3).try_for_each(|_| {
                model.step(&mut optim, 0.1, model.backward(model.sum() * slope, 1))
            });
            assert_says(&stepped.unwrap_err(), &["come from rank 1."]);
        }
    });
}

#[test]
fn weights_that_drift_late_or_only_in_their_sign_are_an_error_at_the_end() {
    on_ranks(2, |world| {
        for rates in [[1.0, 1.5], [0.5, 1.5]] {
            let net = Weights::new(&[&[1.0; 4]], &world.device().autodiff());
            let mut model = spread(wrap(net, modest()), false, &world);
            for _ in 0..4 {
                model
                    .step(
                        &mut SgdConfig::new().init(),
                        0.0,
                        model.backward(model.sum(), 1),
                    )
                    .unwrap();
            }
            // The settings of Burn's optimizers cannot be seen. With a weight of 1, a penalty adds to the rate.
            let decay = burn::optim::decay::WeightDecayConfig::new(2.0 * rates[world.rank()] - 1.0);
            let mut optim = SgdConfig::new().with_weight_decay(Some(decay)).init();
            model
                .step(&mut optim, 0.5, model.backward(model.sum(), 1))
                .unwrap();
            assert_says(&model.finish().unwrap_err(), &["different weights"]);
        }
    });
}

/// Starts the calling test on two ranks, unless this is one of them.
fn job() -> Option<std::process::Child> {
    std::env::var_os(RANK_OF).is_none().then(|| {
        let mut command = mpirun();
        command
            .args(["-n", "2"])
            .arg(std::env::current_exe().unwrap())
            .env(RANK_OF, "cpu");
        command.args([
            "--exact",
            "--nocapture",
            std::thread::current().name().unwrap(),
        ]);
        command.spawn().unwrap()
    })
}

fn on_the_cpu(time_limit: u64) -> World {
    let options = World::options().with_backend(BackendChoice::Cpu);
    options
        .with_time_limit(Duration::from_secs(time_limit))
        .init()
        .unwrap()
}

#[test]
fn a_rank_that_returns_an_error_says_why_and_ends_the_job_while_another_is_stuck()
-> Result<(), &'static str> {
    let Some(job) = job() else {
        let world = on_the_cpu(600);
        if world.rank() == 0 {
            std::thread::sleep(Duration::from_secs(60));
            eprintln!("rank 0 has had to wake up");
        }
        return Err("the data are missing");
    };
    let run = Run::from(job.wait_with_output().unwrap());
    assert!(
        run.code != Some(0) && !run.err.contains("wake up"),
        "{}",
        run.err
    );
    assert_says(&run.err, &["the data are missing"]);
    Ok(())
}

#[test]
fn a_job_that_is_suspended_for_longer_than_its_time_limit_goes_on() {
    use std::io::{BufRead, BufReader};

    let Some(mut job) = job() else {
        let world = on_the_cpu(6);
        println!("\npids {:?}", world.all_gather(std::process::id()).unwrap());
        (0..20 * world.rank()).for_each(|_| std::thread::sleep(Duration::from_millis(100)));
        return world.all_gather(()).map(drop).unwrap();
    };
    let mut lines = BufReader::new(job.stdout.take().unwrap()).lines();
    let pids = lines.find_map(|line| {
        serde_json::from_str::<Vec<u32>>(line.unwrap().split_once("pids ")?.1).ok()
    });
    std::thread::sleep(Duration::from_millis(300));
    for (sent, seconds) in [(libc::SIGSTOP, 8), (libc::SIGCONT, 0)] {
        pids.iter().flatten().for_each(|pid| signal(*pid, sent));
        std::thread::sleep(Duration::from_secs(seconds));
    }
    lines.for_each(drop);
    let run = Run::from(job.wait_with_output().unwrap());
    assert!(run.code == Some(0) && pids.is_some(), "{}", run.err);
}
