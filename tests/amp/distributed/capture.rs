//! A captured step on several ranks.

use burn::tensor::Tensor;
use burn_amp::*;

use super::super::capture::{
    Net, Sample, adamw, loss_of, model, replays_on, sample, state, warm_up, word,
};
use super::super::support::backend;
use super::steps::spread;
use super::{on_ranks, on_ranks_of};

#[test]
fn ranks_with_unequal_parts_replay_to_the_bits_of_ordinary_steps_sharded_or_not() {
    on_ranks(2, |world| {
        let (device, rank) = (world.device().autodiff(), world.rank());
        for sharded in [false, true] {
            let fresh = || spread(model(Precision::F16, &device), sharded, &world);
            let (mut plain, mut optim, mut schedules) = (fresh(), adamw(), [warm_up(), warm_up()]);
            let mut captured = fresh().capture(adamw(), loss_of);
            for step in 0..7 {
                // In one step the second rank has no data, and in another a NaN follows a good part.
                let rows: &[usize] = [&[6, 3][..], &[5][..usize::from(step != 5)]][rank];
                let parts = || {
                    (3 * step + 2 * rank + 2..)
                        .zip(rows)
                        .map(|(at, rows)| (sample(at, *rows, &device), *rows))
                };
                let mut grads = ScaledGradients::default();
                for (batch, rows) in parts() {
                    grads
                        .accumulate(plain.backward(plain.loss(batch), rows))
                        .unwrap();
                }
                plain.step(&mut optim, &mut schedules[0], grads).unwrap();
                let loss = captured.run_parts(parts(), &mut schedules[1]).unwrap();
                assert_eq!(word(loss.into_scalar()), word(plain.mean_loss().unwrap()));
                if step % 3 == 0 {
                    let (model, captured_optim) = captured.parts().unwrap();
                    assert_eq!(state(model, captured_optim), state(&plain, &optim));
                }
            }
            assert_eq!(captured.replayed_steps(), replays_on(&device, 7 - rank));
            assert_eq!(plain.report().unwrap().skipped_steps(), 2);
        }
    });
}

#[test]
fn a_closure_that_cannot_be_captured_on_one_rank_fails_the_step_on_all() {
    on_ranks_of(&[backend()], 2, |world| {
        let (device, rank) = (world.device().autodiff(), world.rank());
        let closure = |net: &Replica<Net>, batch: Sample| match rank {
            0 => net.loss(batch),
            _ => net.loss(batch) * Tensor::from_floats([2.0], net.device()),
        };
        let mut step =
            spread(model(Precision::F16, &device), false, &world).capture(adamw(), closure);
        match (rank, step.run(sample(0, 6, &device), 0.01).unwrap_err()) {
            (
                0,
                Error::Rank {
                    rank: 1, message, ..
                },
            ) if message.contains("uploads") => {}
            (
                1,
                Error::Capture {
                    cause: Uncapturable::Upload,
                    ..
                },
            ) => {}
            other => panic!("{other:?}"),
        }
        step.run_uncaptured([(sample(0, 6, &device), 6)], 0.01)
            .unwrap();
        assert_eq!(step.scaler().report().unwrap().applied_steps(), 1);
    });
}
