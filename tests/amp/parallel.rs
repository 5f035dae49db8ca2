//! `DataParallel`.

use burn::module::Module;
use burn::nn::{Linear, LinearConfig};
use burn::tensor::{DType, Device, Tensor};
use burn_amp::*;
use burn_safe_norm::{BatchNorm, SyncGroup};
use log::Level;

use super::harness::{alone, device_sets, local_device_sets, logged};
use super::norm::{column, layer, statistics};
use super::support::*;

fn spread<M: Module>(module: M, scaler: LossScalerConfig, devices: &[Device]) -> DataParallel<M> {
    DataParallel::new(wrap(module, scaler), devices).unwrap()
}

/// Each replica has micro-batches, each with its gradient and its number of samples.
fn step(model: &mut DataParallel<Weights>, batches: &[&[(f32, usize)]]) -> StepReport {
    let samples = batches.concat().iter().map(|(_, samples)| samples).sum();
    let (grads, _) = model
        .backward(samples, |replica| {
            for (slope, samples) in batches[replica.rank()] {
                // Under Fusion, the sum of an empty tensor makes Burn's gradients zero.
                let mut used = Weights::clone(replica);
                used.w.retain(|it| it.dims() != [0]);
                replica.backward(used.sum() * *slope, *samples)?;
            }
            Ok(())
        })
        .unwrap();
    model
        .step(&mut FusedSgdConfig::new().init(), 1.0, grads)
        .unwrap();
    model.report().unwrap()
}

fn weights_everywhere(model: &mut DataParallel<Weights>) -> Vec<f32> {
    let (_, weights) = model
        .backward(0, |replica| Ok(replica.values()[0][0]))
        .unwrap();
    weights
}

#[test]
fn gradients_are_averaged_by_sample_count_and_every_replica_gets_the_new_weights() {
    for devices in device_sets(3) {
        let mut model = spread(
            Weights::new(&[&[0.0], &[]], &devices[0]),
            modest(),
            &devices,
        );
        let report = step(&mut model, &[&[(8.0, 1)], &[(4.0, 2), (16.0, 1)], &[]]);
        assert_eq!(report.grad_norm(), Some(8.0), "{report:?}");
        assert_eq!(weights_everywhere(&mut model), [-8.0; 3]);
        // The first has no data, and an empty batch's NaN loss does not count.
        step(&mut model, &[&[], &[(f32::NAN, 0)], &[(2.0, 5)]]);
        assert_eq!(weights_everywhere(&mut model), [-10.0; 3]);
    }
}

#[test]
fn halves_are_summed_in_f32() {
    for devices in device_sets(2) {
        let scaler = LossScalerConfig::new().with_static_scale(1.0);
        let mut model = spread(Weights::new(&[&[60_000.0]], &devices[0]), scaler, &devices);
        step(&mut model, &[&[(120_000.0, 1)], &[(120_000.0, 1)]]);
        assert_eq!(model.masters().values(), [[-60_000.0]]);
    }
}

#[test]
fn an_overflow_or_a_bad_loss_on_one_device_skips_the_step_on_all() {
    for devices in device_sets(2) {
        let mut model = spread(Weights::new(&[&[1.0]], &devices[0]), modest(), &devices);
        let report = step(&mut model, &[&[(1.0, 1)], &[(200.0, 1)]]);
        assert_eq!(
            (report.outcome(), report.scale()),
            (Some(Outcome::Overflow), 512.0)
        );
        let report = step(&mut model, &[&[(1.0, 1)], &[(f32::NAN, 1)]]);
        assert_eq!(
            (report.outcome(), report.scale()),
            (Some(Outcome::BadLoss), 512.0)
        );
        assert_eq!(weights_everywhere(&mut model), [1.0; 2]);
        // This fits only if the second device has the lower scale too.
        step(&mut model, &[&[(2.0, 1)], &[(200.0, 1)]]);
        assert_eq!(weights_everywhere(&mut model), [-100.0; 2]);
    }
}

#[test]
fn on_wgpu_a_step_of_a_hundred_tensors_takes_two_transfers_each_way() {
    alone(&[], || {
        let found = DeviceSet::find(BackendChoice::Wgpu).unwrap();
        let devices = found.share_first(2).unwrap().into_iter();
        let devices: Vec<_> = devices.map(Device::autodiff).collect();
        let mut model = spread(
            Weights::new(&[&[1.0f32; 10][..]; 100], &devices[0]),
            modest(),
            &devices,
        );
        let lines = logged(Level::Trace, || {
            _ = step(&mut model, &[&[(1.0, 1)], &[(1.0, 1)]])
        });
        let moved: Vec<_> = lines
            .iter()
            .filter_map(|it| it.strip_prefix("moving "))
            .collect();
        // The loss and the scale, the gradients, the weights, and the next scale. Each tensor takes 128 elements.
        assert_eq!(
            moved,
            ["512 bytes", "25600 bytes", "25600 bytes", "512 bytes"]
        );
    });
}

#[test]
fn an_error_or_a_panic_names_its_replica_and_changes_nothing() {
    let devices = [cpu(), cpu(), cpu()];
    let mut model = spread(Weights::new(&[&[1.0]], &cpu()), modest(), &devices);
    let mut fail = |samples, work: fn(usize) -> Result<(), String>| {
        let result = model.backward(samples, |replica| {
            work(replica.rank())?;
            Ok(replica.backward(replica.sum(), 1)?)
        });
        result.unwrap_err().to_string()
    };
    assert_eq!(
        fail(3, |rank| (rank != 1).then_some(()).ok_or("no data".into())),
        "replica 1 failed: no data"
    );
    assert_eq!(
        fail(3, |rank| if rank == 2 {
            panic!("oh")
        } else {
            Err("too".into())
        }),
        "replica 2 failed: it panicked: oh. Replica 0 failed too: too"
    );
    assert!(fail(4, |_| Ok(())).contains("4 samples, but the replicas passed 3"));
    assert_eq!(
        step(&mut model, &[&[(1.0, 1)], &[], &[]]).applied_steps(),
        1
    );

    for devices in [
        vec![],
        vec![gpu()],
        vec![cpu(), cpu().amp(Precision::F16).unwrap()],
    ] {
        let refused = DataParallel::new(wrap(Weights::new(&[&[1.0]], &cpu()), modest()), &devices);
        assert!(matches!(
            refused,
            Err(Error::InvalidSetting {
                field: "devices",
                ..
            })
        ));
    }
}

#[test]
fn without_a_group_one_bad_replica_does_not_spoil_the_running_statistics() {
    for devices in device_sets(2) {
        let mut model = spread(layer(1, &devices[0]), modest(), &devices);
        for bad in [1, 0] {
            let (grads, _) = model
                .backward(4, |replica| {
                    let last = if replica.rank() == bad {
                        f32::NAN
                    } else {
                        11.0
                    };
                    let loss = replica
                        .forward(column(&[9.0, last], replica.device()))
                        .mean();
                    Ok(replica.backward(loss, 2)?)
                })
                .unwrap();
            model
                .step(&mut FusedSgdConfig::new().init(), 1.0, grads)
                .unwrap();
        }
        let (_, found) = model
            .backward(0, |replica| Ok(statistics(replica)))
            .unwrap();
        // Each step has taken the statistics of the replica whose batch was good.
        assert_close(&found.concat(), &[1.9, 1.0, 1.9, 1.0], 1e-6);
        assert_eq!(
            (
                model.report().unwrap().skipped_steps(),
                model.rejected_updates().unwrap()
            ),
            (2, 2)
        );
    }
}

#[test]
fn a_part_in_evaluation_mode_is_so_on_every_replica() {
    for devices in device_sets(2) {
        let weights = |value| Weights::new(&[&[value]], &devices[0]);
        let fixed = (layer(1, &devices[0]), weights(2.0)).valid();
        let mut model = spread((fixed, weights(1.0)), modest(), &devices);
        let work = |replica: &mut Replica<((BatchNorm, Weights), Weights)>| {
            let ((norm, fixed), trained) = &**replica;
            let output = norm.forward(column(&[9.0, 11.0], replica.device())).mean();
            let loss = output.clone() + fixed.sum() + trained.sum();
            replica.backward(loss, 2)?;
            Ok(values(output))
        };
        for _ in 0..2 {
            let (grads, outputs) = model.backward(4, work).unwrap();
            // The batch's own statistics would give 0.
            assert_close(&outputs.concat(), &[10.0; 2], 1e-3);
            model
                .step(&mut FusedSgdConfig::new().init(), 0.25, grads)
                .unwrap();
        }
        let ((_, fixed), trained) = model.masters();
        assert_eq!([fixed.values(), trained.values()], [[[2.0]], [[0.5]]]);
    }
}

#[test]
fn with_a_group_uneven_shards_train_as_one_device_does() {
    type Net = (Linear, BatchNorm, Linear);
    let build = |device: &Device| -> Net {
        let [first, last] = [(1, 3), (3, 1)].map(|(i, o)| LinearConfig::new(i, o).init(device));
        (first, layer(3, device), last)
    };
    let record = seeded(build(&cpu())).into_record();
    let train = |devices: &[Device], shards: &[&[f32]]| {
        let config = in_half(Precision::F32);
        let model = config
            .init(build(&devices[0]).load_record(record.clone()))
            .unwrap();
        let mut model = DataParallel::new(model, devices).unwrap();
        let (group, mut optim) = (
            SyncGroup::new(devices.len()).unwrap(),
            FusedSgdConfig::new().init(),
        );
        for _ in 0..3 {
            let work = |replica: &mut Replica<Net>| {
                let (guard, shard) = (group.enter(replica.rank())?, shards[replica.rank()]);
                if !shard.is_empty() {
                    let x = column(shard, replica.device());
                    let y: Tensor<2> = replica
                        .2
                        .forward(replica.1.forward(replica.0.forward(x.clone()).tanh()));
                    replica.backward((y - x.cast(DType::F32)).square().mean(), shard.len())?;
                }
                Ok(guard.finish()?)
            };
            let (grads, _) = model.backward(5, work).unwrap();
            model.step(&mut optim, 0.01, grads).unwrap();
        }
        let (first, norm, _) = model.finish().unwrap();
        [
            values(first.weight.val()),
            values(norm.gamma.val()),
            statistics(&norm),
        ]
        .concat()
    };
    let expected = train(&[cpu()], &[&[0.5, -1.0, 2.0, 0.1, -0.7]]);
    for devices in local_device_sets(3) {
        let checkpointing: Vec<_> = devices
            .iter()
            .cloned()
            .map(Device::gradient_checkpointing)
            .collect();
        for devices in [devices, checkpointing] {
            assert_close(
                &train(&devices, &[&[0.5], &[], &[-1.0, 2.0, 0.1, -0.7]]),
                &expected,
                1e-4,
            );
        }
    }
}

#[test]
fn replicas_keep_the_kind_of_autodiff_of_constants_and_no_updates_of_burns_batch_norm() {
    alone(&[], || {
        let devices: Vec<_> = gpus()[..2]
            .iter()
            .cloned()
            .map(Device::gradient_checkpointing)
            .collect();
        let constant = Tensor::<2>::ones([2, 4096], &devices[0]);
        let net = (
            burn::nn::BatchNormConfig::new(4096).init(&devices[0]),
            constant,
        );
        let model = in_half(Precision::F32).init(net).unwrap();
        let mut model = DataParallel::new(model, &devices).unwrap();
        let mut optim = FusedSgdConfig::new().init();
        let mut train = |steps| {
            for _ in 0..steps {
                let loss =
                    |net: &(burn::nn::BatchNorm, Tensor<2>)| net.0.forward(net.1.clone()).mean();
                let (grads, _) = model
                    .backward(4, |it| Ok(it.backward(loss(it), 2)?))
                    .unwrap();
                model.step(&mut optim, 0.1, grads).unwrap();
            }
            devices[1].sync().unwrap();
            devices[1].memory_pool_usage().unwrap().bytes_in_use
        };
        let settled = train(4);
        assert!(train(20) < settled + 4 * 16_384);
    });
}
