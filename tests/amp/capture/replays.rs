//! Replays give the bits of ordinary steps.

use burn::tensor::{Bool, Int};

use super::super::harness::{assert_says, local_device_sets, warned};
use super::*;

/// Takes `steps` both ways, and returns where they lead.
fn both_ways(precision: Precision, optim: Optimizer, steps: usize, device: &Device) -> State {
    let (mut plain, mut plain_optim) = (model(precision, device), optim.clone());
    let mut captured = model(precision, device).capture(optim, loss_of);
    let (mut schedules, mut losses) = ([warm_up(), warm_up()], [Vec::new(), Vec::new()]);
    for step in 0..steps {
        let batch = || sample(step, 6, device);
        losses[0].push(
            ordinary_step((&mut plain, &mut plain_optim), batch(), &mut schedules[0]).unwrap(),
        );
        losses[1].push(captured.run(batch(), &mut schedules[1]).unwrap());
    }
    let [expected, found] =
        losses.map(|it| Vec::from_iter(it.into_iter().map(|it| word(it.into_scalar()))));
    assert_eq!(found, expected);
    assert_eq!(captured.replayed_steps(), replays_on(device, steps));
    assert_eq!(
        schedules[1].last_rate().unwrap(),
        schedules[0].last_rate().unwrap()
    );
    let (model, optim) = captured.into_parts();
    let reached = state(&model, &optim);
    assert_eq!(reached, state(&plain, &plain_optim));
    reached
}

#[test]
fn two_hundred_replays_go_through_overflows_nan_batches_and_a_warm_up() {
    alone_on_cuda!();
    for device in devices() {
        let State { counts, scale, .. } = both_ways(Precision::F16, adamw(), 200, &device);
        let [applied, overflows, bad_losses, rejected, _] = counts;
        assert!(
            applied > 180 && overflows >= 4 && scale != 1024.0,
            "{counts:?} {scale}"
        );
        assert_eq!((bad_losses, rejected), (4, 4 * 12));
    }
}

#[test]
fn every_fused_optimizer_replays_with_either_kind_of_state() {
    alone_on_cuda!();
    let momentum = Some(burn::optim::momentum::MomentumConfig::new());
    let optimizers = [
        (Precision::F32, FusedSgdConfig::new().init()),
        (
            Precision::F16,
            FusedSgdConfig::new().with_momentum(momentum).init(),
        ),
        (Precision::F16, FusedLionConfig::new().init()),
        (
            Precision::F16,
            FusedAdamConfig::new().with_amsgrad(true).init(),
        ),
        (
            Precision::F16,
            FusedAdamWConfig::new().with_compact_state(true).init(),
        ),
        (
            Precision::F32,
            FusedAdamWConfig::new().with_compact_state(true).init(),
        ),
    ];
    for (at, (precision, optim)) in optimizers.into_iter().enumerate() {
        println!("optimizer {at}");
        assert!(both_ways(precision, averaged(optim), 12, &gpu()).counts[0] >= 10);
    }
}

/// The rows of each micro-batch.
const PARTS: [usize; 4] = [6, 3, 5, 2];

#[test]
fn unequal_micro_batches_accumulate_within_the_graph() {
    alone_on_cuda!();
    for device in devices() {
        let (mut plain, mut optim) = (model(Precision::F16, &device), adamw());
        let mut captured = model(Precision::F16, &device).capture(adamw(), loss_of);
        for step in 0..6 {
            let parts = || {
                (4 * step..)
                    .zip(PARTS)
                    .map(|(at, rows)| (sample(at, rows, &device), rows))
            };
            let mut grads = ScaledGradients::default();
            for (batch, rows) in parts() {
                grads
                    .accumulate(plain.backward(plain.loss(batch)).with_count(rows))
                    .unwrap();
            }
            plain.step(&mut optim, 0.01, grads).unwrap();
            captured.run_parts(parts(), 0.01).unwrap();
        }
        assert_eq!(captured.replayed_steps(), replays_on(&device, 6));
        let (model, captured_optim) = captured.parts().unwrap();
        assert_eq!(state(model, captured_optim), state(&plain, &optim));
    }
}

#[test]
fn several_devices_replay_their_passes_and_the_update() {
    alone_on_cuda!();
    for (devices, count) in local_device_sets(2)
        .into_iter()
        .flat_map(|it| [(it.clone(), 2), (it, 4)])
    {
        let parallel = || DataParallel::new(model(Precision::F16, &devices[0]), &devices).unwrap();
        let (mut plain, mut optim, mut schedules) = (parallel(), adamw(), [warm_up(), warm_up()]);
        let mut captured = parallel().capture(adamw(), loss_of);
        for step in 0..8 {
            let part = |at: usize| {
                (
                    sample(count * step + at, PARTS[at], &devices[at % 2]),
                    PARTS[at],
                )
            };
            let (grads, _) = plain
                .backward(PARTS[..count].iter().sum(), |replica| {
                    for (batch, rows) in (replica.rank()..count).step_by(2).map(part) {
                        replica.backward(replica.loss(batch), rows)?;
                    }
                    Ok(())
                })
                .unwrap();
            plain.step(&mut optim, &mut schedules[0], grads).unwrap();
            let loss = captured
                .run_parts((0..count).map(part), &mut schedules[1])
                .unwrap();
            assert_eq!(word(loss.into_scalar()), word(plain.mean_loss().unwrap()));
            if step % 4 == 3 {
                let (model, captured_optim) = captured.parts().unwrap();
                assert_eq!(state(model, captured_optim), state(&plain, &optim));
            }
        }
        assert_eq!(captured.replayed_steps(), replays_on(&devices[0], 8));
    }
}

#[test]
fn each_shape_has_a_graph_until_there_are_too_many() {
    alone_on_cuda!();
    let device = gpu();
    let (mut plain, mut optim) = (model(Precision::F16, &device), adamw());
    let mut captured = model(Precision::F16, &device).capture(adamw(), loss_of);
    // With one row, the norm falls back.
    let rows = [6, 1, 6, 3, 1, 4, 5, 6, 7, 3, 5, 1];
    let warning = warned(|| {
        for (step, rows) in rows.into_iter().enumerate() {
            ordinary_step((&mut plain, &mut optim), sample(step, rows, &device), 0.01).unwrap();
            captured.run(sample(step, rows, &device), 0.01).unwrap();
        }
    });
    assert_says(&warning, &["more than 4 shapes"]);
    assert_eq!(captured.replayed_steps(), 9);
    let (model, captured_optim) = captured.into_parts();
    assert_eq!(state(&model, &captured_optim), state(&plain, &optim));
    assert_eq!(model.safe.fallbacks(), 3);
}

#[test]
fn a_batch_may_have_any_kind_of_tensor_in_any_layout() {
    alone_on_cuda!();
    type Odd = (Vec<Tensor<2>>, Tensor<1, Int>, Option<Tensor<2, Bool>>);
    let device = gpu();
    let loss = |net: &Linear, (halves, picks, mask): Odd| {
        let x = Tensor::cat(halves, 1)
            .select(0, picks - (1 << 30))
            .mask_fill(mask.unwrap(), 0.5);
        net.forward(x).cast(DType::F32).square().mean()
    };
    let batch = |step: usize| -> Odd {
        let x = sample(10 + step, 7, &device).0.cast(DType::F16);
        let picks = Tensor::from_data([step as i32, 6, 1].map(|it| it + (1 << 30)), &device);
        let turned = sample(20 + step, 3, &device)
            .0
            .cast(DType::F16)
            .transpose()
            .repeat_dim(0, 2)
            .narrow(0, 1, 7);
        let mask = sample(30 + step, 8, &device)
            .0
            .narrow(1, 1, 3)
            .transpose()
            .greater_scalar(0.0);
        (vec![x, turned], picks, Some(mask))
    };
    let model = || wrap(seeded(LinearConfig::new(8, 3).init(&device)), modest());
    let (mut plain, mut optim) = (model(), FusedSgdConfig::new().init());
    let mut captured = model().capture(optim.clone(), |net, batch| loss(net, batch));
    for step in 0..4 {
        let [first, second] = [(); 2].map(|()| batch(step));
        device.sync().unwrap();
        plain
            .step(&mut optim, 0.1, plain.backward(loss(&plain, first)))
            .unwrap();
        captured.run(second, 0.1).unwrap();
    }
    assert_eq!(captured.replayed_steps(), 4);
    assert_eq!(bits(&captured.into_parts().0), bits(&plain));
}

#[test]
fn a_divergence_ends_the_run_in_the_step_where_it_ends_an_ordinary_one() {
    alone_on_cuda!();
    let device = gpu();
    let batch = |step: usize| sample(if step < 3 { step } else { 9 }, 6, &device);
    let (mut plain, mut optim) = (model(Precision::F16, &device), adamw());
    let mut captured = model(Precision::F16, &device).capture(adamw(), loss_of);
    let ending = |run: &mut dyn FnMut(usize) -> Result<Tensor<1>, Error>| match (0..200)
        .find_map(|step| Some((step, run(step).err()?)))
    {
        Some((step, Error::Diverged(divergence))) => {
            (step as u64 + 1, divergence.step(), divergence.to_string())
        }
        other => panic!("{other:?}"),
    };
    let found = ending(&mut |step| captured.run(batch(step), 0.01));
    assert_eq!(
        found,
        ending(&mut |step| ordinary_step((&mut plain, &mut optim), batch(step), 0.01))
    );
    assert!(found.0 - found.1 <= LossScaler::DIVERGENCE_DELAY);
    assert!(matches!(
        captured.run(batch(0), 0.01),
        Err(Error::Diverged(_))
    ));

    captured
        .parts_mut()
        .0
        .scaler_mut()
        .clear_divergence()
        .unwrap();
    captured.run(batch(0), 0.01).unwrap();
    assert_eq!(captured.scaler().report().unwrap().applied_steps(), 4);
}
