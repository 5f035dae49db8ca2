//! A Llama with all the savers, in both modes, on several devices and as a graph.

use burn::nn::DropoutConfig;
use burn_amp::*;

use super::super::harness::stderr_of;
use super::*;

const STEPS: u64 = 4;

fn model(
    recomputes: bool,
    has_adapters: bool,
    precision: Precision,
    device: &Device,
) -> MixedPrecision<llama::Net> {
    let mut net = small_llama(2, 0.0, 8, recomputes, device);
    if has_adapters {
        net = net.with_adapters(2, 0);
    }
    let config = MixedPrecisionConfig::new(precision);
    config
        .with_scaler(modest().with_init_scale(256.0))
        .init(net)
        .unwrap()
}

fn text(device: &Device) -> Tensor<2, Int> {
    tokens([4, 8], 64, 0, device)
}

fn losses(mut model: MixedPrecision<llama::Net>, device: &Device) -> Vec<f32> {
    let mut optim = FusedSgdConfig::new().init();
    let step = |_| {
        let loss = loss_of(&model, text(device));
        model
            .step(&mut optim, 0.05, model.backward(loss.clone()))
            .unwrap();
        values(loss)[0]
    };
    let losses = (0..STEPS).map(step).collect();
    assert_eq!(model.report().unwrap().warning_messages(), [""; 0]);
    losses
}

#[test]
fn it_trains_in_both_modes_and_on_two_devices_as_it_does_in_f32_without_recomputing() {
    for has_adapters in [false, true] {
        let expected = losses(model(false, has_adapters, Precision::F32, &cpu()), &cpu());
        assert!(expected[3] < 0.99 * expected[0], "{expected:?}");
        for device in [
            cpu(),
            gpu(),
            gpu().gradient_checkpointing(),
            under_autocast(),
        ] {
            assert_close(
                &losses(model(true, has_adapters, Precision::F16, &device), &device),
                &expected,
                3e-3,
            );
        }

        let mut both = DataParallel::new(
            model(true, has_adapters, Precision::F16, &gpu()),
            &gpus()[..2],
        )
        .unwrap();
        let mut optim = FusedSgdConfig::new().init();
        let step = |_| {
            let (grads, _) = both
                .backward(4, |replica| {
                    let own = text(replica.device()).narrow(0, 2 * replica.rank(), 2);
                    Ok(replica.backward(loss_of(replica, own), 2)?)
                })
                .unwrap();
            both.step(&mut optim, 0.05, grads).unwrap();
            values(both.mean_loss_on_device().unwrap())[0]
        };
        assert_close(&Vec::from_iter((0..STEPS).map(step)), &expected, 3e-3);
    }
}

/// CUDA forbids other threads to use a GPU during a recording.
fn runs_elsewhere() -> bool {
    backend() == BackendChoice::Cuda && stderr_of(&[], || ()).is_some()
}

#[test]
fn its_replays_give_the_bits_of_its_ordinary_steps() {
    if runs_elsewhere() {
        return;
    }
    for has_adapters in [false, true] {
        let build = || model(true, has_adapters, Precision::F16, &gpu());
        let mut step = build().capture(FusedSgdConfig::new().init(), |model, text| {
            loss_of(model, text)
        });
        let replayed: Vec<_> = (0..STEPS)
            .map(|_| values(step.run(text(&gpu()), 0.05).unwrap())[0])
            .collect();
        assert_eq!(
            (replayed, step.replayed_steps()),
            (losses(build(), &gpu()), STEPS)
        );
    }
}

#[test]
fn each_replay_draws_new_masks_and_its_backward_pass_has_those() {
    if runs_elsewhere() {
        return;
    }
    let burns = DropoutConfig::new(0.5).init();
    let dropouts = (burns.clone(), activations::Dropout::from(burns));
    let model = wrap(
        Weights::new(&[&[1.0; 256]], &gpu()),
        modest().with_init_scale(1.0),
    );
    let mut step = model.capture(FusedSgdConfig::new().init(), |model, ()| {
        let masked = recompute(&dropouts, model.w[0].val(), |(burns, ours), x| {
            burns.forward(ours.forward(x))
        });
        (masked.cast(DType::F32) * 0.25).sum()
    });
    let (mut before, mut masks) = (vec![1.0; 256], Vec::new());
    for _ in 0..3 {
        let loss = values(step.run((), 1.0).unwrap())[0];
        let now = step.parts().unwrap().0.masters().values().remove(0);
        let mask: Vec<_> = before
            .iter()
            .zip(&now)
            .map(|(old, new)| old - new)
            .collect();
        assert_eq!(
            loss,
            mask.iter().zip(&before).map(|(a, b)| a * b).sum::<f32>()
        );
        assert!(mask.contains(&1.0) && !masks.contains(&mask));
        masks.push(mask);
        before = now;
    }
}

#[test]
fn an_audit_finds_nothing_in_it() {
    let model = wrap(
        small_llama(1, 0.1, 8, true, &gpu()),
        modest().with_init_scale(256.0),
    );
    let audit = model
        .audit(|model| loss_of(model, text(&model.devices()[0])))
        .unwrap();
    assert!(audit.findings().is_empty(), "{audit:?}");
}
