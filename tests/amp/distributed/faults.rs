//! Ranks that differ, fail, leave or lag. Each case is an error on every rank, and never a wait without end.

use std::time::Duration;

use burn::optim::{AdamConfig, SgdConfig};
use burn::tensor::{DType, Tensor};
use burn_amp::*;

use super::super::harness::assert_says;
use super::super::programs::Run;
use super::super::support::*;
use super::steps::spread;
use super::{RANK_OF, launched, mpirun, on_ranks_of, preloadable};

fn on_the_cpu(body: impl FnOnce(World)) {
    on_ranks_of(&[BackendChoice::Cpu], 2, body);
}

fn small() -> MixedPrecision<Weights> {
    wrap(Weights::new(&[&[1.0, 2.0]], &cpu()), modest())
}

#[test]
fn ranks_with_different_models_or_settings_are_refused_at_the_start() {
    on_the_cpu(|world| {
        let refused = |odd: MixedPrecision<Weights>, parts: &[&str]| {
            let model = if world.rank() == 1 { odd } else { small() };
            assert_says(&Distributed::new(model, &world).unwrap_err(), parts);
        };
        refused(
            wrap(Weights::new(&[&[1.0; 3]], &cpu()), modest()),
            &[
                "rank 0 has `w.0` of shape [2]",
                "rank 1 has `w.0` of shape [3]",
            ],
        );
        refused(
            wrap(Weights::new(&[&[1.0; 2], &[1.0]], &cpu()), modest()),
            &["no further parameter", "`w.1`"],
        );
        refused(
            wrap(
                Weights::new(&[&[1.0; 2]], &cpu()),
                modest().with_max_grad_norm(Some(3.0)),
            ),
            &["max_grad_norm: 3.0"],
        );
        refused(
            in_half(Precision::Bf16)
                .init(Weights::new(&[&[1.0; 2]], &cpu()))
                .unwrap(),
            &["f16", "bf16"],
        );
        refused(
            wrap(Weights::new(&[&[1.0; 2]], &cpu().inner()), modest()),
            &["autodiff"],
        );
        let mut ahead = small();
        ahead
            .step(
                &mut FusedSgdConfig::new().init(),
                0.1,
                ahead.backward(ahead.sum()),
            )
            .unwrap();
        refused(ahead, &["taken 1 steps", "load the checkpoint"]);

        let wrap = [Distributed::new, Distributed::sharded][world.rank()];
        assert_says(
            &wrap(small(), &world).unwrap_err(),
            &["whole state", "sharded state"],
        );
        assert_says(&World::from_launcher().unwrap_err(), &["only once"]);
    });
}

#[test]
fn a_step_that_cannot_be_taken_changes_nothing_and_the_next_goes_ahead() {
    on_the_cpu(|world| {
        let rank = world.rank();
        for sharded in [false, true] {
            let (mut model, other) = (
                spread(small(), sharded, &world),
                spread(small(), sharded, &world),
            );
            let sgd = || FusedSgdConfig::new().init();
            let mut fails =
                |mut optim: FusedOptimizer, lr: f64, loss: Option<Tensor<1>>, parts: &[&str]| {
                    let grads = model.backward(loss.unwrap_or_else(|| model.sum()), 1);
                    let error = model.step(&mut optim, lr, grads).unwrap_err();
                    assert_says(&error, parts);
                    error
                };
            fails(
                sgd(),
                0.1 * (1 + rank) as f64,
                None,
                &["rank 1 has another learning rate"],
            );
            fails(
                FusedAdamWConfig::new()
                    .with_beta_1(0.1 * rank as f32)
                    .init(),
                0.1,
                None,
                &["rank 1 has another optimizer"],
            );
            let error = fails(
                sgd(),
                0.1,
                (rank == 1).then(|| Tensor::empty([0], &cpu())),
                &["the loss has no elements"],
            );
            assert_eq!(
                matches!(error, Error::Rank { rank: 1, .. }),
                rank == 0,
                "{error}"
            );
            let error = model
                .step(&mut sgd(), 0.1, other.backward(other.sum(), 1))
                .unwrap_err();
            assert!(matches!(error, Error::Mismatch(_)), "{error}");

            let mut optim = sgd();
            let error = match rank {
                0 => model.finish().unwrap_err(),
                _ => model
                    .step(&mut optim, 0.5, model.backward(model.sum(), 1))
                    .unwrap_err(),
            };
            assert_says(&error, &["`finish`", "`step`", "the same calls"]);

            model
                .step(&mut optim, 0.5, model.backward(model.sum(), 1))
                .unwrap();
            assert_eq!(model.finish().unwrap().values(), [[0.5, 1.5]]);
            if sharded {
                let (mut plain, mut other) = (small(), other);
                assert_says(
                    &plain
                        .step(&mut optim, 0.1, plain.backward(plain.sum()))
                        .unwrap_err(),
                    &["sharded", "`Distributed::gather`"],
                );
                assert_says(
                    &other
                        .step(&mut optim, 0.1, other.backward(other.sum(), 1))
                        .unwrap_err(),
                    &["none of this module's parameters"],
                );
                assert_says(
                    &model
                        .step(
                            &mut SgdConfig::new().init(),
                            0.1,
                            model.backward(model.sum(), 1),
                        )
                        .unwrap_err(),
                    &["fused optimizer"],
                );
            }
        }
    });
}

/// The settings of Burn's optimizers cannot be seen.
#[test]
fn ranks_that_drift_apart_end_the_run() {
    on_the_cpu(|world| {
        let mut optim = AdamConfig::new()
            .with_epsilon(0.1 + world.rank() as f32)
            .init();
        let mut model = spread(small(), false, &world);
        let grads = model.backward(model.w[0].val().cast(DType::F32).sum(), 1);
        assert_says(
            &model.step(&mut optim, 0.1, grads).unwrap_err(),
            &["ranks 0 and 1", "different weights"],
        );
        assert_says(&model.finish().unwrap_err(), &["resume from a checkpoint"]);
    });
}

#[test]
fn a_rank_that_leaves_is_an_error_at_once() {
    on_the_cpu(|world| {
        let mut model = spread(small(), false, &world);
        for _ in 0..2 * world.rank() {
            let error = model.step(
                &mut FusedSgdConfig::new().init(),
                0.1,
                model.backward(model.sum(), 1),
            );
            assert_says(&error.unwrap_err(), &["rank 0 has left"]);
        }
    });
}

#[test]
fn an_error_in_mpi_is_returned_and_does_not_end_the_process() {
    let launcher = || {
        let mut command = mpirun();
        // After a failure, the ranks leave without ending MPI.
        command.env("OMPI_MCA_orte_allowed_exit_without_sync", "1");
        command.args(["-x", &format!("LD_PRELOAD={}", preloadable("broken_mpi"))]);
        command
    };
    launched(launcher, &[BackendChoice::Cpu], 2, |world| {
        let mut model = spread(small(), false, &world);
        let grads = model.backward(model.sum(), 1);
        let error = model
            .step(&mut FusedSgdConfig::new().init(), 0.1, grads)
            .unwrap_err();
        assert!(matches!(error, Error::Job { .. }), "{error}");
        assert_says(&error, &["MPI failed", "datatype"]);
    });
}

#[test]
fn a_rank_that_is_alive_but_never_comes_ends_the_job_at_the_time_limit() {
    if std::env::var_os(RANK_OF).is_some() {
        let options = World::options().with_backend(BackendChoice::Cpu);
        let world = options
            .with_time_limit(Duration::from_secs(5))
            .init()
            .unwrap();
        std::thread::sleep(Duration::from_secs(3600 * world.rank() as u64));
        return world.all_gather(()).map(drop).unwrap();
    }
    let mut command = mpirun();
    command
        .args(["-n", "2"])
        .arg(std::env::current_exe().unwrap())
        .env(RANK_OF, "cpu");
    let run = Run::of(command.args([
        "--exact",
        "--nocapture",
        std::thread::current().name().unwrap(),
    ]));
    assert_ne!(run.code, Some(0));
    assert_says(&run.err, &["has not come within the time limit of 5s"]);
}
