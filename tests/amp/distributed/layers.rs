//! Whatever works on one device works across ranks, sharded or not.

use std::path::PathBuf;

use burn::module::{Module, ModuleMapper, Param, ParamGroup};
use burn::tensor::{DType, Tensor};
use burn_amp::*;

use super::super::drivers::{Devices, Processes, check};
use super::super::harness::{assert_says, panic_of};
use super::super::programs::{FOLDER, Run, program};
use super::super::support::*;
use super::steps::spread;
use super::{mpirun, on_ranks, on_ranks_of};

/// In a folder that `mpirun`'s caller removes.
fn shared_file(name: &str) -> PathBuf {
    std::env::temp_dir().join(name)
}

fn on_the_cpu(count: usize, body: impl Fn(&World, bool)) {
    on_ranks_of(&[BackendChoice::Cpu], count, |world| {
        [false, true]
            .into_iter()
            .for_each(|sharded| body(&world, sharded))
    });
}

fn ones(world: &World, sharded: bool) -> Distributed<Weights> {
    spread(
        wrap(Weights::new(&[&[1.0; 300], &[1.0]], &cpu()), modest()),
        sharded,
        world,
    )
}

#[test]
fn three_ranks_take_every_optimizer_but_burns_with_sharded_state() {
    on_ranks(3, |world| {
        for sharded in [false, true] {
            let column = Processes {
                world: world.clone(),
                sharded,
            };
            check(
                &column,
                &world.device().autodiff(),
                &shared_file("run"),
                sharded,
            );
        }
    });
}

#[test]
fn two_ranks_with_two_devices_each_take_every_optimizer_but_burns_with_sharded_state() {
    on_ranks_of(&[BackendChoice::Cpu], 2, |world| {
        for sharded in [false, true] {
            let column = Devices(
                Processes {
                    world: world.clone(),
                    sharded,
                },
                vec![cpu(); 2],
            );
            check(&column, &cpu(), &shared_file("run"), sharded);
        }
    });
}

#[test]
fn unscale_gives_the_mean_of_all_ranks_and_an_edit_reaches_one_without_data() {
    on_the_cpu(3, |world, sharded| {
        let (mut model, mut optim) = (ones(world, sharded), FusedSgdConfig::new().init());
        let mut step = |slopes: [f32; 2]| {
            // Rank 0 has one sample, rank 1 three, and rank 2 none.
            let grads = match slopes.get(world.rank()) {
                Some(slope) => model.backward(model.sum() * *slope, 1 + 2 * world.rank()),
                None => ScaledGradients::default(),
            };
            let mut grads = grads.unscale().unwrap();
            let seen = grads
                .get(&model.w[1])
                .map(|it| (values(it)[0] * 1e3).round() / 1e3);
            if seen.is_some() {
                grads.replace(&model.w[1], vector(&[0.5], &cpu())).unwrap();
            }
            model.step(&mut optim, 0.125, grads).unwrap();
            (seen, model.report().unwrap().outcome().unwrap())
        };
        assert_eq!(
            step([1.0, 5.0]),
            ((world.rank() < 2).then_some(4.0), Outcome::Applied)
        );
        assert_eq!(
            model.finish().unwrap().values(),
            [vec![0.5; 300], vec![0.9375]]
        );

        // An edit hides no overflow, also from the rank that has not seen it.
        let overflowing = model.w[1].val().cast(DType::F32) * 1e3;
        let mut grads = model
            .backward(overflowing, usize::from(world.rank() == 0))
            .unscale()
            .unwrap();
        _ = grads.replace(&model.w[1], vector(&[0.5], &cpu()));
        model.step(&mut optim, 0.125, grads).unwrap();
        assert_eq!(model.report().unwrap().outcome(), Some(Outcome::Overflow));

        let grads = model.backward(model.sum(), 1);
        if world.rank() == 0 {
            assert_says(
                &grads.clone().unscale().unwrap_err(),
                &["rank 1", "has not called `unscale`"],
            );
        }
        model.step(&mut optim, 0.125, grads).unwrap();
    });
}

#[test]
fn one_rank_by_itself_gets_the_masters_and_saves_them_even_after_the_others_have_left() {
    on_ranks_of(&[BackendChoice::Cpu], 2, |world| {
        let mut models = [false, true].map(|sharded| ones(&world, sharded));
        for model in &mut models {
            let mut optim = FusedSgdConfig::new().init();
            model
                .step(&mut optim, 2e-4, model.backward(model.sum(), 1))
                .unwrap();
            let early = model.valid();
            model
                .step(&mut optim, 0.0, model.backward(model.sum(), 1))
                .unwrap();
            assert_close(&early.masters().values()[0], &[0.9998; 300], 1e-7);
            if world.rank() == 0 && model.master_bytes() < 1200 {
                assert_says(
                    &panic_of(|| early.masters()).unwrap_err(),
                    &["Every rank must keep"],
                );
            }
        }
        for model in models.iter().filter(|_| world.rank() == 0) {
            assert_eq!((model.values()[1][0], model.num_params()), (1.0, 301));
            for record in [model.valid().into_record(), model.clone().into_record()] {
                let saved = Weights::new(&[&[0.0; 300], &[0.0]], &cpu()).load_record(record);
                assert_close(&saved.values().concat(), &[0.9998; 301], 1e-7);
            }
        }
    });
}

#[test]
fn mappers_and_freezing_work_between_steps_and_keep_the_optimizers_state() {
    struct Clip;
    impl ModuleMapper for Clip {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(|weight| weight.clamp_max(0.75))
        }
    }
    on_the_cpu(2, |world, sharded| {
        let first = || ParamGroup::from_path("w.0");
        let [ours, alone] = [world, &World::alone(&[cpu()])].map(|world| {
            let (mut model, mut optim) = (ones(world, sharded), FusedAdamConfig::new().init());
            for (step, slope) in [1.0, -0.25, 2.0, -1.0, 0.5].into_iter().enumerate() {
                model = match step {
                    1 => model.map(&mut Clip),
                    2 => model.freeze_group(first()),
                    3 => model.unfreeze_group(first()),
                    _ => model,
                };
                model
                    .step(&mut optim, 0.1, model.backward(model.sum() * slope, 1))
                    .unwrap();
            }
            model.finish().unwrap().values()
        });
        assert!(
            ours == alone && ours[0][0] < 0.75 && ours[0][0] != ours[1][0],
            "{ours:?}"
        );
    });
}

#[test]
fn a_large_gradient_of_few_samples_is_no_overflow_if_the_mean_fits() {
    on_the_cpu(2, |world, sharded| {
        for micro_batches in [1, 2] {
            let (mut model, mut grads) = (ones(world, sharded), ScaledGradients::default());
            let (slope, count) = [(100.0, 1), (0.0, 99)][world.rank()];
            for _ in 0..micro_batches {
                grads
                    .accumulate(model.backward(model.sum() * slope, count))
                    .unwrap();
            }
            model
                .step(&mut FusedSgdConfig::new().init(), 0.5, grads)
                .unwrap();
            assert_close(&model.finish().unwrap().values()[1], &[0.5], 1e-3);
        }
    });
}

#[test]
fn two_models_in_another_order_two_runs_checkpoints_and_a_change_on_one_rank_are_errors() {
    on_the_cpu(2, |world, sharded| {
        let (mut models, mut optim) = (
            [(); 2].map(|()| ones(world, sharded)),
            FusedSgdConfig::new().init(),
        );
        let model = &mut models[world.rank()];
        let error = model
            .step(&mut optim, 0.1, model.backward(model.sum(), 1))
            .unwrap_err();
        assert!(matches!(error, Error::Job { .. }), "{error}");
        assert_says(&error, &["`step` of model"]);

        let [mut model, _] = models;
        let (mut own, path) = (
            ones(&World::alone(&[cpu()]), false),
            shared_file(&world.rank().to_string()),
        );
        // The two runs differ only in the sign of their weights.
        own.step(
            &mut optim,
            0.5 + world.rank() as f64,
            own.backward(own.sum(), 1),
        )
        .unwrap();
        own.save_checkpoint(&path, &optim, &()).unwrap();
        let error = model.load_checkpoint::<()>(&path, &mut optim).unwrap_err();
        assert_says(&error, &["rank 1 has read another file"]);

        if world.rank() == 0 {
            model = model.freeze();
        }
        let error = model.step(
            &mut FusedSgdConfig::new().init(),
            0.1,
            ScaledGradients::default(),
        );
        assert_says(&error.unwrap_err(), &["has changed its model"]);
    });
}

#[test]
fn the_example_cluster_ends_with_one_loss_alone_on_three_ranks_and_sharded() {
    let last_loss = |command: &mut std::process::Command| {
        let run = Run::of(command);
        let last = run
            .out
            .split_whitespace()
            .last()
            .and_then(|it| it.parse::<f32>().ok());
        assert!(
            run.code == Some(0) && run.out.matches("final loss").count() == 1,
            "{}{}",
            run.out,
            run.err
        );
        last.unwrap()
    };
    let alone = last_loss(&mut program("cluster", ""));
    assert!(alone < 0.5, "{alone}");
    for flags in [&[][..], &["--shard"]] {
        let three = last_loss(
            mpirun()
                .args(["-n", "3"])
                .arg(FOLDER.join("cluster"))
                .args(flags),
        );
        assert_close(&[three], &[alone], 1e-4);
    }
}
