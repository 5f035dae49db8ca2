//! What a captured step asks of the driver.

use burn_amp::*;

use super::super::capture::{adamw, loss_of, model, ordinary_step, sample, state};
use super::super::harness::alone;
use super::super::support::*;
use super::counted;
use super::step::all_memory;

#[test]
fn a_replay_is_one_graph_between_a_few_copies() {
    alone(&[], || {
        let mut step = model(Precision::F16, &gpu()).capture(adamw(), loss_of);
        let mut run = || _ = step.run(sample(0, 6, &gpu()), 0.01).unwrap().into_data();
        (0..5).for_each(|_| run());
        assert_eq!(counted("graph launches", &mut run), 1);
        assert!(counted("launches", &mut run) <= 10);
    });
}

#[test]
fn two_gpus_replay_a_graph_each_and_one_for_the_update() {
    alone(&[], || {
        let parallel = DataParallel::new(model(Precision::F16, &gpu()), &gpus()[..2]).unwrap();
        let mut step = parallel.capture(adamw(), loss_of);
        for _ in 0..3 {
            let parts = [0, 1].map(|at| (sample(at, 6, &gpus()[at]), 6));
            assert_eq!(
                counted("graph launches", || _ =
                    step.run_parts(parts, 0.01).unwrap()),
                3
            );
        }
    });
}

#[test]
fn when_memory_runs_out_around_a_recording_or_a_replay_nothing_is_lost() {
    alone(&[("SIMULATED_CUDA_MIB", "64")], || {
        let (mut plain, mut optim) = (model(Precision::F16, &gpu()), adamw());
        let mut step = model(Precision::F16, &gpu()).capture(adamw(), loss_of);
        for at in 0..2 {
            let batch = sample(at, 6, &gpu());
            ordinary_step((&mut plain, &mut optim), batch.clone(), 0.01).unwrap();
            let taken = [1 << 18, 1 << 14, 1 << 9, 1].map(all_memory);
            assert!(matches!(
                step.run(batch.clone(), 0.01),
                Err(Error::Execution { .. })
            ));
            drop(taken);
            step.run(batch, 0.01).unwrap();
        }
        let (model, captured_optim) = step.into_parts();
        assert_eq!(state(&model, &captured_optim), state(&plain, &optim));
    });
}
