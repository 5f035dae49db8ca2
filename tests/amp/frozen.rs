//! Frozen weights whose f32 values wait on the host.

use burn::module::{Lora, Module, ParamGroup};
use burn::nn::LinearConfig;
use burn::tensor::{DType, Device, Tensor};
use burn_amp::*;

use super::harness::{alone, assert_says, warned};
use super::support::*;

/// Values that f16 would round.
const FINE: [f32; 2] = [1.000_1, -3.333_333];

fn config(on_host: bool) -> MixedPrecisionConfig {
    let config = in_half(Precision::F16).with_scaler(modest());
    config.with_frozen_on_host(on_host)
}

fn half_frozen(frozen: [f32; 2], device: &Device) -> MixedPrecision<Weights> {
    let net = Weights::new(&[&frozen, &[0.0]], device).freeze_group(ParamGroup::from_path("w.0"));
    config(true).init(net).unwrap()
}

#[test]
fn a_lora_model_takes_half_the_bytes_of_f32_on_the_device_through_steps_and_a_checkpoint() {
    alone(&[], || {
        let in_use = || {
            gpu().sync().unwrap();
            gpu().memory_pool_usage().unwrap().bytes_in_use as f32
        };
        let (folder, mut alive) = (tempfile::tempdir().unwrap(), Vec::new());
        for (on_host, expected) in [(false, 1.5), (true, 0.5)] {
            let before = in_use();
            let net = LinearConfig::new(512, 512).with_bias(false).init(&gpu());
            let mut model = config(on_host)
                .init(net.apply_lora(Lora::new(1, 1.0)))
                .unwrap();
            let mut optim = FusedAdamWConfig::new().init();
            for _ in 0..2 {
                let output = model.forward(model.cast(Tensor::<2>::ones([1, 512], &gpu())));
                model
                    .step(
                        &mut optim,
                        1e-3,
                        model.backward(output.cast(DType::F32).mean()),
                    )
                    .unwrap();
            }
            model
                .save_checkpoint(folder.path().join("run"), &optim, &())
                .unwrap();
            assert_eq!(model.report().unwrap().applied_steps(), 2);
            let share = (in_use() - before) / (512.0 * 512.0 * 4.0);
            assert!((expected..expected + 0.04).contains(&share), "{share}");
            alive.push((model, optim));
        }
    });
}

#[test]
fn finishing_unfreezing_moving_and_resuming_all_give_back_the_f32_values() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    for (device, kind) in setups() {
        let (mut model, mut optim) = (half_frozen(FINE, &device), kind.sgd());
        let mut step = |model: &mut MixedPrecision<Weights>| {
            let grads = model.backward(model.sum());
            optim.step(model, 0.25, grads).unwrap();
        };
        step(&mut model);
        let expected = [FINE.to_vec(), vec![-0.25]];
        assert_ne!(model.values(), expected);
        assert_eq!(model.finish().unwrap().values(), expected);
        assert_eq!(model.clone().fork(&cpu()).masters().values(), expected);

        CheckpointWriter::new()
            .part("model", &model)
            .save(&path, &())
            .unwrap();
        let mut resumed = half_frozen([0.0; 2], &device);
        CheckpointReader::new()
            .part("model", &mut resumed)
            .load::<()>(&path)
            .unwrap();
        // Without autodiff every weight looks frozen, and `train` runs no mapper that would fetch them.
        let mut resumed = resumed.valid().fork(&device.clone().inner()).train();
        step(&mut resumed);
        assert_eq!(resumed.masters().values(), [FINE.to_vec(), vec![-0.5]]);

        let mut thawed = resumed.unfreeze();
        step(&mut thawed);
        assert_eq!(
            thawed.finish().unwrap().values(),
            [FINE.map(|it| it - 0.25).to_vec(), vec![-0.75]]
        );
    }
}

#[test]
fn fetching_them_at_every_step_draws_a_warning_and_at_every_other_none() {
    alone(&[], || {
        let said = [2, 1].map(|every| {
            let (mut model, mut optim) = (half_frozen(FINE, &cpu()), FusedSgdConfig::new().init());
            warned(|| {
                for step in 0..24 {
                    let penalty = (step % every == 0).then(|| model.masters().sum());
                    let loss = penalty.into_iter().fold(model.sum(), |loss, it| loss + it);
                    model.step(&mut optim, 0.1, model.backward(loss)).unwrap();
                }
            })
        });
        assert_eq!(said[0], "");
        assert_says(&said[1], &["at every step", "`with_frozen_on_host`"]);
    });
}
