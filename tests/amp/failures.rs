//! A failure must cost one step, and neither the weights nor a long wait.

use std::time::{Duration, Instant};

use burn::module::Module;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{self, Linear, LinearConfig};
use burn::remote::CustomOpClient;
use burn::tensor::{DType, Device, Int, Tensor};
use burn_amp::*;
use burn_ir::CustomOpIr;
use burn_safe_norm::{BatchNorm, SyncGroup};

use super::harness::{alone, assert_says, local_device_sets, panic_of, warned};
use super::norm::{column, layer, statistics};
use super::support::*;

#[derive(Module, Debug)]
struct Net {
    wide: Linear,
    ours: BatchNorm,
    burns: nn::BatchNorm,
}

fn net(device: &Device) -> MixedPrecision<Net> {
    let net = Net {
        wide: seeded(LinearConfig::new(8, 2048).init(device)),
        ours: layer(2048, device),
        burns: nn::BatchNormConfig::new(2048).init(device),
    };
    let config = MixedPrecisionConfig::new(Precision::F16)
        .with_scaler(LossScalerConfig::new().with_init_scale(4.0));
    config
        .with_f32_group(burn::module::ParamGroup::from_predicate("burns"))
        .init(net)
        .unwrap()
}

fn loss(model: &MixedPrecision<Net>, rows: usize) -> Tensor<1> {
    let device = model.wide.weight.device();
    let x = model
        .cast(column(&[1.0, -1.0], &device))
        .unsqueeze::<3>()
        .expand([rows / 2, 2, 8])
        .reshape([rows, 8]);
    let normalized = model.ours.forward(model.wide.forward(x)).cast(DType::F32);
    (model.burns.forward(normalized) - 1.0).square().mean()
}

fn numbers(net: Net) -> Vec<f32> {
    let burns = [net.burns.beta.val(), net.burns.valid().running_mean.value()]
        .map(values)
        .concat();
    [values(net.wide.weight.val()), statistics(&net.ours), burns].concat()
}

#[test]
fn a_batch_that_is_too_large_is_an_error_and_the_run_goes_on_as_if_it_had_not_come() {
    alone(&[("SIMULATED_CUDA_MIB", "128")], || {
        // Mesa's limit is 128 MiB for one tensor. No GPU has 256 GiB.
        let name = DeviceSet::name_of(&gpu()).to_lowercase();
        let is_small = name.contains("llvmpipe") || name.contains("simulated");
        let too_many = if is_small { 40_000 } else { 1 << 26 };
        let folder = tempfile::tempdir().unwrap();
        for device in [gpu(), gpu().amp(Precision::F16).unwrap()] {
            for kind in [Kind::Fused, Kind::Stock] {
                println!("{kind:?}, autocast {:?}", device.autocast());
                let [(mut model, mut optim), (mut calm, mut its_optim)] =
                    [(); 2].map(|()| (net(&device), kind.adamw()));
                for _ in 0..2 {
                    let grads = model.backward(loss(&model, too_many));
                    let error = optim.step(&mut model, 0.01, grads).unwrap_err();
                    assert!(matches!(error, Error::Execution { .. }), "{error}");
                    println!("{error}");
                    // There the norm is Burn's operations. Fusion groups those anew after a failure, and NVRTC
                    // rounds a product and a sum only once if they are in one kernel.
                    let rounding = if device.autocast().is_some() {
                        1e-7
                    } else {
                        0.0
                    };
                    assert_close(
                        &numbers(model.finish().unwrap()),
                        &numbers(calm.finish().unwrap()),
                        rounding,
                    );

                    for (model, optim) in [(&mut model, &mut optim), (&mut calm, &mut its_optim)] {
                        let grads = model.backward(loss(model, 4));
                        optim.step(model, 0.01, grads).unwrap();
                    }
                }
                assert_eq!(model.report().unwrap().applied_steps(), 2);

                // The program may find the failure first, and never come to the step.
                assert!(loss(&model, too_many).try_into_data().is_err());
                if let Optim::Fused(optim) = &optim {
                    model
                        .save_checkpoint(folder.path().join("run"), optim, &())
                        .unwrap();
                }
                let (ours, theirs) = (model.finish().unwrap(), calm.finish().unwrap());
                assert_eq!(
                    values(ours.wide.weight.val()),
                    values(theirs.wide.weight.val())
                );
            }
        }
    });
}

#[test]
fn under_autocast_a_label_out_of_range_is_an_error_and_the_model_trains_on_and_saves() {
    alone(&[], || {
        let folder = tempfile::tempdir().unwrap();
        for kind in [Kind::Fused, Kind::Stock] {
            let device = cpu().amp(Precision::F16).unwrap();
            let (mut model, mut optim) = (
                wrap(seeded(LinearConfig::new(2, 3).init(&device)), modest()),
                kind.adamw(),
            );
            let mut step = |label: i32| {
                let logits = model.forward(Tensor::<2>::ones([1, 2], &device));
                let loss = CrossEntropyLossConfig::new()
                    .init(&device)
                    .forward(logits, Tensor::<1, Int>::from_ints([label], &device));
                let (read, grads) = (loss.clone().try_into_scalar::<f32>(), model.backward(loss));
                (
                    read.map_err(|it| it.to_string()),
                    optim.step(&mut model, 0.1, grads),
                )
            };
            let (first, _) = step(0);
            let (read, stepped) = step(77);
            assert_says(&read.unwrap_err(), &["77"]);
            assert_says(&stepped.unwrap_err(), &["the device failed", "77"]);
            assert!(step(0).0.unwrap() < first.unwrap());

            assert_eq!(model.report().unwrap().applied_steps(), 2);
            if let Optim::Fused(optim) = &optim {
                model
                    .save_checkpoint(folder.path().join("run"), optim, &())
                    .unwrap();
            }
        }
    });
}

#[test]
fn an_operation_that_the_server_lacks_ends_the_device_and_amp_then_gives_a_new_one() {
    alone(&[], || {
        let device = cpu().amp(Precision::F16).unwrap();
        let model = wrap(Weights::new(&[&[1.0]], &device), modest());
        let burn::backend::DispatchDevice::Remote(remote) =
            device.clone().inner().as_dispatch().clone()
        else {
            panic!("an autocast device is remote");
        };
        CustomOpClient::new(&remote).register(CustomOpIr::new("unknown", &[], &[]));
        let error = model.clone().step(
            &mut FusedSgdConfig::new().init(),
            0.1,
            model.backward(model.sum()),
        );
        assert_says(
            &error.unwrap_err(),
            &["was sent an operation that it lacks"],
        );

        let fresh = cpu().amp(Precision::F16).unwrap();
        assert!(fresh != device);
        assert_eq!(values(vector(&[2.0], &fresh)), [2.0]);
    });
}

#[test]
fn a_replica_that_returns_before_it_enters_the_group_is_not_waited_for() {
    for devices in local_device_sets(3) {
        let model = wrap(layer(1, &devices[0]), modest());
        let mut model = DataParallel::new(model, &devices).unwrap();
        let limit = Duration::from_secs(120);
        let (group, started) = (
            SyncGroup::new(3).unwrap().with_time_limit(limit),
            Instant::now(),
        );
        let mut step =
            |samples: usize, early: &(dyn Fn(usize) -> Option<Result<(), &'static str>> + Sync)| {
                let outputs = model.backward(samples, |replica| {
                    if let Some(result) = early(replica.rank()) {
                        return Ok(result.map(|()| f32::MAX)?);
                    }
                    let guard = group.enter(replica.rank())?;
                    let output =
                        replica.forward(column(&[replica.rank() as f32], replica.device()));
                    replica.backward(output.clone().sum(), 1)?;
                    guard.finish()?;
                    Ok(values(output)[0])
                });
                outputs.map(|(_, outputs)| outputs)
            };
        for rank in [2, 0] {
            let error = step(3, &|at| (at == rank).then_some(Err("no such file"))).unwrap_err();
            assert!(
                error
                    .to_string()
                    .starts_with(&format!("replica {rank} failed: no such file")),
                "{error}"
            );
            assert_close(&step(3, &|_| None).unwrap(), &[-1.2247, 0.0, 1.2247], 1e-3);
        }
        assert_close(
            &step(2, &|at| (at == 1).then_some(Ok(()))).unwrap(),
            &[-1.0, f32::MAX, 1.0],
            1e-3,
        );
        assert_close(&step(3, &|_| None).unwrap(), &[-1.2247, 0.0, 1.2247], 1e-3);
        assert!(started.elapsed() < limit);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn asking_for_the_same_devices_in_each_trial_keeps_no_more_threads_or_files() {
    alone(&[], || {
        let trial = || {
            let devices = DeviceSet::find(backend()).unwrap().share_first(2).unwrap();
            for device in devices.iter().map(|it| it.amp(Precision::F16).unwrap()) {
                assert_eq!(values(vector(&[1.0], &device) + 1.0), [2.0]);
            }
            ["task", "fd"].map(|it| {
                std::fs::read_dir(format!("/proc/self/{it}"))
                    .unwrap()
                    .count()
            })
        };
        let counts = [(); 8].map(|()| trial());
        // A runtime starts a helper or two when it likes.
        assert!(
            counts[7][0] <= counts[1][0] + 2 && counts[7][1] <= counts[1][1] + 2,
            "{counts:?}"
        );
    });
}

#[test]
fn hosting_anew_again_and_again_draws_a_warning() {
    alone(&[], || {
        let host =
            |times| warned(|| (0..times).for_each(|_| drop(Server::new([cpu()]).host().unwrap())));
        assert_eq!(host(16), "");
        assert_says(&host(1), &["keeps its threads", "device.amp"]);
    });
}

#[test]
fn on_wgpu_a_wrapper_that_is_moved_to_where_init_would_refuse_it_says_so_and_keeps_its_weights() {
    let model = in_half(Precision::Bf16)
        .init(Weights::new(&[&[1.001]], &cpu()))
        .unwrap();
    let f16_device = cpu().amp(Precision::F16).unwrap();
    let moves = [
        (model.clone().fork(&gpu()), "has no bf16"),
        (model.clone().to_device(&gpu()), "has no bf16"),
        (model.fork(&f16_device), "the one that the device casts to"),
    ];
    for (mut moved, reason) in moves {
        let grads = panic_of(|| moved.backward(moved.sum())).unwrap();
        assert_says(
            &moved
                .step(&mut FusedSgdConfig::new().init(), 0.1, grads)
                .unwrap_err(),
            &[reason],
        );
        assert_says(&moved.report().unwrap_err(), &[reason]);
        assert_says(&moved.finish().unwrap_err(), &[reason]);

        let back = moved.fork(&cpu());
        assert_eq!(back.w[0].dtype(), DType::BF16);
        assert_eq!(back.finish().unwrap().values(), [[1.001]]);
    }
}
