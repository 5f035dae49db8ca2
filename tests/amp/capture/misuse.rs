//! What cannot be captured is an error that names it, and loses nothing.

use std::sync::atomic::{AtomicUsize, Ordering};

use burn::optim::AdamWConfig;

use super::super::harness::assert_says;
use super::*;

#[track_caller]
fn assert_refused(result: Result<Tensor<1>, Error>, expected: Uncapturable, words: &[&str]) {
    let error = result.unwrap_err();
    assert!(
        matches!(&error, Error::Capture { cause, .. } if *cause == expected),
        "{error}"
    );
    assert_says(&error, words);
}

/// The closure also gets the number of its earlier calls. Afterwards the model must go on as if it had never been captured.
fn after_two_steps(
    closure: impl Fn(&Net, Sample, usize) -> Tensor<1> + Sync,
    judge: impl FnOnce(&mut dyn FnMut() -> Result<Tensor<1>, Error>),
) {
    let (device, calls) = (gpu(), AtomicUsize::new(0));
    let [mut expected, mut found] = [(); 2].map(|()| (model(Precision::F16, &device), adamw()));
    let go_on = |(model, optim): &mut (_, _), steps: std::ops::Range<usize>| {
        steps.for_each(|at| {
            _ = ordinary_step((model, optim), sample(at, 6, &device), 0.01).unwrap()
        });
        state(model, optim)
    };
    go_on(&mut found, 0..2);
    let closure =
        |net: &Replica<Net>, batch| closure(net, batch, calls.fetch_add(1, Ordering::SeqCst));
    let mut captured = found.0.capture(found.1, closure);
    judge(&mut || captured.run(sample(2, 6, &device), 0.01));
    assert_eq!(
        go_on(&mut captured.into_parts(), 2..4),
        go_on(&mut expected, 0..4)
    );
}

#[test]
fn a_read_is_named() {
    alone_on_cuda!();
    let of_the_loss = |net: &Net, batch, _| {
        let loss = net.loss(batch);
        match loss.clone().into_scalar::<f32>() > 1.0 {
            true => loss.sqrt(),
            false => loss,
        }
    };
    after_two_steps(of_the_loss, |run| {
        assert_refused(run(), Uncapturable::Read, &["reads a tensor"])
    });
    let of_the_batch = |net: &Net, batch: Sample, _| {
        assert_eq!(batch.2.to_data().num_elements(), 1);
        net.loss(batch)
    };
    after_two_steps(of_the_batch, |run| {
        assert_refused(run(), Uncapturable::Read, &[])
    });
}

#[test]
fn an_upload_is_named() {
    alone_on_cuda!();
    let closure = |net: &Net, (x, y, factor): Sample, _| {
        let shift = typed(&[0.5, 1.5], [1, 2], DType::F32, &y.device());
        net.loss((x, y + shift, factor))
    };
    after_two_steps(closure, |run| {
        assert_refused(run(), Uncapturable::Upload, &["f32", "[1, 2]"])
    });
}

#[test]
fn a_choice_or_a_number_from_the_host_is_named() {
    alone_on_cuda!();
    let choice = |net: &Net, batch, call: usize| match call % 2 {
        0 => net.loss(batch).sqrt(),
        _ => net.loss(batch).exp(),
    };
    after_two_steps(choice, |run| {
        assert_refused(
            run(),
            Uncapturable::Branch,
            &["was `Exp`, and is now `Sqrt`"],
        )
    });
    let number = |net: &Net, batch, call| net.loss(batch) * (call as f32 + 1.0);
    after_two_steps(number, |run| {
        assert_refused(
            run(),
            Uncapturable::Branch,
            &["`MulScalar`, has another number"],
        )
    });
}

#[test]
fn a_change_after_the_recording_is_found_by_the_next_check() {
    alone_on_cuda!();
    let (device, epoch) = (gpu(), AtomicUsize::new(1));
    let closure = |net: &Replica<Net>, batch| net.loss(batch) / epoch.load(Ordering::SeqCst) as f32;
    let mut captured = model(Precision::F16, &device).capture(adamw(), closure);
    let mut run = || captured.run(sample(0, 6, &device), 0.01);
    (0..6).for_each(|_| _ = run().unwrap());
    epoch.store(2, Ordering::SeqCst);
    (0..2).for_each(|_| _ = run().unwrap());
    assert_refused(
        run(),
        Uncapturable::Branch,
        &["Up to 4 of the latest steps"],
    );
}

#[test]
fn another_module_that_trains_its_statistics_is_refused_and_keeps_them() {
    alone_on_cuda!();
    let teacher = Net::new(&gpu());
    let closure =
        |net: &Net, batch: Sample, _| net.loss(batch.clone()) + teacher.loss(batch).detach();
    after_two_steps(closure, |run| {
        assert_refused(run(), Uncapturable::Branch, &["`valid()`"])
    });
    assert!(!bits(&teacher).contains(&u32::MAX));
}

#[test]
fn a_lazy_module_beside_the_model_is_a_constant() {
    alone_on_cuda!();
    let device = gpu();
    let teacher = LinearConfig::new(5, 2).init(&device).no_grad();
    let closure = |net: &Replica<Net>, (x, _, factor): Sample| {
        net.loss((x.clone(), teacher.forward(x), factor))
    };
    let mut captured = model(Precision::F16, &device).capture(adamw(), closure);
    let (mut plain, mut optim) = (model(Precision::F16, &device), adamw());
    for step in 0..4 {
        let (x, y, factor) = sample(step, 6, &device);
        captured.run((x.clone(), y, factor.clone()), 0.01).unwrap();
        ordinary_step(
            (&mut plain, &mut optim),
            (x.clone(), teacher.forward(x), factor),
            0.01,
        )
        .unwrap();
    }
    assert_eq!(bits(&captured.into_parts().0), bits(&plain));
}

#[test]
fn a_failure_or_a_panic_in_the_middle_of_the_recording_loses_nothing() {
    alone_on_cuda!();
    // Three runs and a probe come before the first rehearsal and its recording. wgpu refuses an upload there.
    let is_recorded = |call: usize| call >= 5 && call % 2 == 1;
    let uploads = |net: &Net, batch: Sample, call| {
        if is_recorded(call) {
            drop(vector(&[1.0], &batch.0.device()));
        }
        net.loss(batch)
    };
    after_two_steps(uploads, |run| {
        assert_refused(run(), Uncapturable::Branch, &["`Init`"])
    });
    let panics = |net: &Net, batch, call| {
        let loss = net.loss(batch);
        assert!(!is_recorded(call), "the user's own");
        loss
    };
    after_two_steps(panics, |run| {
        assert_refused(run(), Uncapturable::Device, &["the user's own"])
    });
    after_two_steps(
        |_, _, _| panic!("at once"),
        |run| {
            assert!(
                matches!(run(), Err(Error::Replica { message, .. }) if message.contains("at once"))
            )
        },
    );
}

#[test]
fn a_recording_that_the_device_refuses_once_is_made_again() {
    alone_on_cuda!();
    let (device, calls) = (gpu(), AtomicUsize::new(0));
    let closure = |net: &Replica<Net>, batch: Sample| {
        if calls.fetch_add(1, Ordering::SeqCst) == 5 {
            drop(vector(&[1.0], net.device()));
        }
        net.loss(batch)
    };
    let mut captured = model(Precision::F16, &device).capture(adamw(), closure);
    let (mut plain, mut optim) = (model(Precision::F16, &device), adamw());
    for step in 0..3 {
        captured.run(sample(step, 6, &device), 0.01).unwrap();
        ordinary_step((&mut plain, &mut optim), sample(step, 6, &device), 0.01).unwrap();
    }
    let (model, captured_optim) = captured.into_parts();
    assert_eq!(state(&model, &captured_optim), state(&plain, &optim));
    assert!(calls.into_inner() > 8);
}

#[test]
fn a_read_of_a_random_number_is_refused() {
    alone_on_cuda!();
    let skips = |net: &Net, batch: Sample, _| {
        let coin = Tensor::<1>::random([1], burn::tensor::Distribution::Default, &batch.0.device());
        assert!(coin.into_scalar::<f32>() >= 0.0);
        net.loss(batch)
    };
    after_two_steps(skips, |run| {
        assert_refused(run(), Uncapturable::Device, &["must not read"])
    });
}

#[test]
fn a_setting_of_a_fused_layer_from_the_host_is_named() {
    alone_on_cuda!();
    let closure = |net: &Net, (x, y, factor): Sample, call: usize| {
        let dropout = activations::Dropout::from(
            burn::nn::DropoutConfig::new(0.1 + 0.01 * call as f64).init(),
        );
        net.loss((dropout.forward(x), y, factor))
    };
    after_two_steps(closure, |run| {
        assert_refused(run(), Uncapturable::Branch, &[])
    });
}

#[test]
fn burns_optimizers_autocast_and_shared_norms_are_named_on_any_device() {
    alone_on_cuda!();
    for device in devices() {
        let mut stock = model(Precision::F16, &device).capture(AdamWConfig::new().init(), loss_of);
        assert_refused(
            stock.run(sample(0, 6, &device), 0.01),
            Uncapturable::Optimizer,
            &["FusedAdamWConfig"],
        );

        let hosted = device.amp(Precision::F16).unwrap();
        let mut cast = model(Precision::F16, &hosted).capture(adamw(), loss_of);
        assert_refused(
            cast.run(sample(0, 6, &hosted), 0.01),
            Uncapturable::Autocast,
            &["autocast"],
        );

        let devices = [device.clone(), device.clone()];
        let world = World::alone(&devices);
        let on_one = Distributed::new(model(Precision::F16, &device), &world).unwrap();
        let parallel = DataParallel::new(on_one, &devices).unwrap();
        let mut step = parallel.capture(adamw(), loss_of);
        assert_says(
            &step.run(sample(0, 6, &device), 0.01).unwrap_err(),
            &["2 devices", "run_parts"],
        );
        world.sync_norms();
        let parts = [0, 1].map(|at| (sample(at, 6, &device), 6));
        assert_refused(
            step.run_parts(parts, 0.01),
            Uncapturable::SharedNorms,
            &["sync_norms"],
        );
    }
}

#[test]
fn a_batch_on_another_device_a_bad_rate_and_a_loss_without_the_model_are_errors() {
    alone_on_cuda!();
    let device = gpu();
    let mut captured = model(Precision::F16, &device).capture(adamw(), loss_of);
    assert!(matches!(
        captured.run(sample(0, 6, &cpu()), 0.01),
        Err(Error::Mismatch(_))
    ));
    assert!(matches!(
        captured.run(sample(0, 6, &device), -1.0),
        Err(Error::InvalidSetting { .. })
    ));
    captured.run(sample(0, 6, &device), 0.01).unwrap();
    assert_eq!(captured.scaler().report().unwrap().applied_steps(), 1);

    let mut cut_off = model(Precision::F16, &device).capture(adamw(), |_, batch: Sample| batch.2);
    assert!(matches!(
        cut_off.run(sample(0, 6, &device), 0.01),
        Err(Error::NoGradients(_))
    ));
}
