//! Frozen weights: their f32 values wait on the host, and a checkpoint can leave them out.

use std::path::Path;

use burn::module::{Lora, Module, Param, ParamGroup};
use burn::nn::LinearConfig;
use burn::tensor::{DType, Device, Tensor};
use burn_amp::*;

use super::harness::{alone, assert_says, warned};
use super::support::*;

/// Values that f16 would round.
const FINE: [f32; 2] = [1.000_1, -3.333_333];

fn config(on_host: bool) -> MixedPrecisionConfig {
    let config = in_half(Precision::F16).with_scaler(modest());
    match on_host {
        true => config,
        false => config.with_frozen_on_host(false),
    }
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
        assert_says(&said[1], &["at every step", "`with_frozen_on_host(false)`"]);
    });
}

fn step(model: &mut MixedPrecision<Weights>, optim: &mut FusedOptimizer) {
    model
        .step(optim, 0.25, model.backward(model.sum()))
        .unwrap();
}

#[test]
fn weights_from_a_half_file_come_back_exactly_and_cost_no_fetch_if_they_have_the_type() {
    alone(&[], || {
        // The first is too small for f16.
        for (dtype, frozen, warns) in [
            (DType::BF16, [3.0 * 2f32.powi(-40), 0.75], true),
            (DType::F16, [2f32.powi(-24), 0.75], false),
        ] {
            let mut net = Weights::new(&[&[0.0], &[0.0]], &cpu());
            net.w[0] = Param::from_tensor(typed(&frozen, [2], dtype, &cpu())).no_grad();
            let (mut model, mut optim) = (
                config(true).init(net).unwrap(),
                FusedSgdConfig::new().init(),
            );
            assert_eq!(model.master_bytes(), 4);
            let said = warned(|| {
                for _ in 0..12 {
                    assert_eq!(model.masters().values()[0], frozen);
                    step(&mut model, &mut optim);
                }
            });
            assert_eq!(said.contains("from the host"), warns, "{said}");
        }
    });
}

#[test]
fn a_loop_that_maps_at_every_step_keeps_them_on_the_device_until_it_stops() {
    let (mut model, mut optim) = (half_frozen(FINE, &gpu()), FusedSgdConfig::new().init());
    assert_eq!(model.master_bytes(), 4);
    step(&mut model, &mut optim);
    model = model.freeze().unfreeze_group(ParamGroup::from_path("w.1"));
    assert_eq!(model.master_bytes(), 12);
    let bytes = [(); 10].map(|()| {
        step(&mut model, &mut optim);
        model.master_bytes()
    });
    assert_eq!(
        (bytes[8] - bytes[9], model.masters().values().remove(0)),
        (8, FINE.into())
    );
}

fn save_without_frozen(model: &impl CheckpointPart, optim: &FusedOptimizer, path: &Path) {
    let writer = CheckpointWriter::new().part_without_frozen("model", model);
    writer.part("optimizer", optim).save(path, &7).unwrap();
}

#[test]
fn a_checkpoint_without_them_resumes_on_the_same_weights_and_on_no_others() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    let base: Vec<_> = (0..10_000).map(|it| (it as f32).sqrt() / 100.0).collect();
    let build = |base: &[f32], config: MixedPrecisionConfig, device: &Device| {
        let net = Weights::new(&[base, &[0.0]], device).freeze_group(ParamGroup::from_path("w.0"));
        (config.init(net).unwrap(), FusedAdamWConfig::new().init())
    };
    let (mut model, mut optim) = build(&base, config(true), &gpu());
    step(&mut model, &mut optim);
    // Without autodiff, the trained weight must not pass for a frozen one.
    save_without_frozen(&model.valid(), &optim, &path);
    assert!(std::fs::metadata(&path).unwrap().len() < 10_000);
    step(&mut model, &mut optim);

    for (config, device) in [
        (config(true), gpu()),
        (config(false), gpu()),
        (in_half(Precision::F32), cpu()),
    ] {
        let (mut resumed, mut its) = build(&base, config, &device);
        assert_eq!(resumed.load_checkpoint::<u8>(&path, &mut its).unwrap(), 7);
        step(&mut resumed, &mut its);
        let [ours, theirs] = [&resumed, &model].map(|it| it.finish().unwrap().values());
        assert_eq!(ours[0], base);
        assert_close(&ours[1], &theirs[1], 1e-6);
    }

    // In half they are the same.
    let mut other = base.clone();
    other[5000] = other[5000].next_up();
    for (base, parts) in [
        (&other[..], ["left out the frozen weights", "`w.0`"]),
        (&base[1..], ["another model", "[9999]"]),
    ] {
        let (mut wrong, mut its) = build(base, config(true), &gpu());
        assert_says(
            &wrong.load_checkpoint::<u8>(&path, &mut its).unwrap_err(),
            &parts,
        );
        assert_eq!(wrong.masters().values(), [base.to_vec(), vec![0.0]]);
    }
    let refused = CheckpointWriter::new()
        .part_without_frozen("optimizer", &optim)
        .save(&path, &());
    assert_says(&refused.unwrap_err(), &["takes a model"]);
}

#[test]
fn it_keeps_statistics_and_a_weight_that_was_frozen_after_it_was_trained() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    let build = || {
        let net = (
            half_frozen(FINE, &cpu()).masters(),
            burn_safe_norm::BatchNormConfig::new(1)
                .init(&cpu())
                .no_grad(),
        );
        (
            config(true).init(net).unwrap(),
            FusedSgdConfig::new().init(),
        )
    };
    let (mut model, mut optim) = build();
    model
        .1
        .forward(typed(&[1.0, 3.0], [2, 1], DType::F32, &cpu()));
    model
        .step(&mut optim, 0.25, model.backward(model.0.sum()))
        .unwrap();
    // The second save is of a model that has only loaded that weight.
    for _ in 0..2 {
        save_without_frozen(&model.freeze(), &optim, &path);
        (model, optim) = build();
        model.load_checkpoint::<u8>(&path, &mut optim).unwrap();
        assert_eq!(model.masters().0.values(), [FINE.to_vec(), vec![-0.25]]);
        assert_close(&values(model.1.running_mean.value()), &[0.2], 1e-6);
    }
}

#[test]
fn it_keeps_what_was_trained_before_a_resume_and_only_that() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    let mut optim = FusedSgdConfig::new().init();
    let mut model = half_frozen(FINE, &cpu());
    step(&mut model, &mut optim);
    model.save_checkpoint(&path, &optim, &7).unwrap();
    for frozen in [FINE, [0.0; 2]] {
        let mut resumed = half_frozen(frozen, &cpu());
        match resumed.load_checkpoint::<u8>(&path, &mut optim) {
            Ok(_) => assert_eq!(resumed.masters().values(), [FINE.to_vec(), vec![-0.25]]),
            Err(error) => return assert_says(&error, &["run had: `w.0`. Load"]),
        }
        save_without_frozen(&resumed.freeze(), &optim, &path);
    }
    panic!("the weight that was never trained is still in the file");
}

#[test]
fn it_keeps_a_base_that_adapters_were_merged_into() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    let build = || {
        let net = seeded(LinearConfig::new(4, 4).init(&cpu()));
        config(true)
            .init(net)
            .unwrap()
            .apply_lora(Lora::new(2, 2.0))
    };
    let (mut model, mut optim) = (build(), FusedSgdConfig::new().init());
    let output = model.forward(model.cast(Tensor::<2>::ones([1, 4], &cpu())));
    model
        .step(&mut optim, 0.25, model.backward(output.sum()))
        .unwrap();
    let model = model.materialize().apply_lora(Lora::new(2, 2.0));
    let writer = CheckpointWriter::new().part_without_frozen("model", &model);
    writer.save(&path, &()).unwrap();

    let (mut resumed, base) = (build(), |it: &MixedPrecision<burn::nn::Linear>| {
        values(it.masters().weight.base())
    });
    assert_ne!(base(&resumed), base(&model));
    CheckpointReader::new()
        .part("model", &mut resumed)
        .load::<()>(&path)
        .unwrap();
    assert_eq!(base(&resumed), base(&model));
}
