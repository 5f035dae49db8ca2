//! What a program does with the model between replays.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::*;

#[test]
fn evaluating_and_saving_leave_the_graph_and_the_run_alone() {
    alone_on_cuda!();
    let (device, folder, calls) = (gpu(), tempfile::tempdir().unwrap(), AtomicUsize::new(0));
    let (mut plain, mut optim) = (model(Precision::F16, &device), adamw());
    let mut captured = model(Precision::F16, &device).capture(adamw(), |net, batch| {
        calls.fetch_add(1, Ordering::SeqCst);
        net.loss(batch)
    });
    let evaluate = |model: &Net| values(model.valid().loss(sample(0, 9, &device.clone().inner())));
    let mut kept = Vec::new();
    for step in 0..16 {
        let calls_before = calls.load(Ordering::SeqCst);
        ordinary_step((&mut plain, &mut optim), sample(step, 6, &device), 0.01).unwrap();
        let batch = [(sample(step, 6, &device), 6)];
        match step {
            10 => captured.run_uncaptured(batch, 0.01).unwrap(),
            _ => captured.run_parts(batch, 0.01).unwrap(),
        };
        if step > 10 {
            assert_eq!(calls.load(Ordering::SeqCst), calls_before);
        }
        let (model, captured_optim) = captured.parts().unwrap();
        assert_eq!(evaluate(model), evaluate(&plain));
        assert_eq!(state(model, captured_optim), state(&plain, &optim));
        let writer = CheckpointWriter::new()
            .part("model", model)
            .part("optim", captured_optim);
        writer.save(folder.path().join("run"), &()).unwrap();
        let snapshots = [Net::valid(model), model.masters().valid()];
        kept.extend(snapshots.map(|it| (bits(&it), it)));
    }
    assert!(kept.iter().all(|(then, snapshot)| bits(snapshot) == *then));
}

#[test]
fn a_clone_that_lives_on_keeps_its_values() {
    alone_on_cuda!();
    let device = gpu();
    let (mut plain, mut optim) = (model(Precision::F16, &device), adamw());
    let (mut captured, mut kept) = (
        model(Precision::F16, &device).capture(adamw(), loss_of),
        None,
    );
    for step in 10..16 {
        ordinary_step((&mut plain, &mut optim), sample(step, 6, &device), 0.01).unwrap();
        captured.run(sample(step, 6, &device), 0.01).unwrap();
        if step == 12 {
            let (model, optim) = captured.parts().unwrap();
            kept = Some((model.valid(), optim.clone(), state(model, optim)));
        }
    }
    let ((then, then_optim, expected), (now, now_optim)) = (kept.unwrap(), captured.into_parts());
    assert_eq!(state(&then, &then_optim), expected);
    assert_eq!(state(&now, &now_optim), state(&plain, &optim));
}

#[test]
fn a_checkpoint_loads_between_replays_and_into_a_fresh_step() {
    alone_on_cuda!();
    for device in devices() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("run");
        let fresh = || Distributed::from(model(Precision::F16, &device)).capture(adamw(), loss_of);
        let run = |step: &mut Captured<_, _, _>, steps: std::ops::Range<usize>| {
            steps.for_each(|at| _ = step.run(sample(at, 6, &device), 0.01).unwrap());
            let (model, optim): (&Distributed<Net>, _) = step.parts().unwrap();
            let State {
                counts,
                scale,
                masters,
                averages,
                ..
            } = state(model, optim);
            (counts[..3].to_vec(), scale, masters, averages)
        };
        let mut first = fresh();
        run(&mut first, 0..6);
        let (model, optim) = first.parts().unwrap();
        model.save_checkpoint(&path, optim, &()).unwrap();
        let unbroken = run(&mut first, 6..12);
        for mut step in [first, fresh()] {
            let (model, optim) = step.parts_mut();
            model.load_checkpoint::<()>(&path, optim).unwrap();
            assert_eq!(run(&mut step, 6..12), unbroken);
        }
    }
}

#[test]
fn steps_may_come_from_other_threads() {
    alone_on_cuda!();
    let device = gpu();
    let (mut plain, mut optim) = (model(Precision::F16, &device), adamw());
    let mut captured = model(Precision::F16, &device).capture(adamw(), loss_of);
    for step in 0..4 {
        ordinary_step((&mut plain, &mut optim), sample(step, 6, &device), 0.01).unwrap();
        let run = || captured.run(sample(step, 6, &device), 0.01).unwrap();
        std::thread::scope(|scope| scope.spawn(run).join().unwrap());
    }
    let (model, captured_optim) = captured.into_parts();
    assert_eq!(state(&model, &captured_optim), state(&plain, &optim));
}

#[test]
fn statistics_that_are_read_through_an_earlier_clone_stay_as_they_were() {
    alone_on_cuda!();
    let device = gpu();
    let model = model(Precision::F16, &device);
    let clone = Net::clone(&model);
    let mut captured = model.capture(adamw(), loss_of);
    captured.run(sample(0, 6, &device), 0.01).unwrap();
    let taken = clone.burns.norm.running_mean.value();
    let before = held(taken.clone());
    captured.run(sample(1, 6, &device), 0.01).unwrap();
    assert_eq!(held(taken), before);
    let (model, _) = captured.into_parts();
    assert_ne!(held(model.burns.norm.running_mean.value()), before);
}
