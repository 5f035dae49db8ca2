//! Tensors on their way between GPUs. The driver runs work as late as it may, so a missing wait
//! gives wrong bytes every time.

use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::module::Module;
use burn::optim::SgdConfig;
use burn::tensor::{DType, Device, Tensor};
use burn::train::*;
use burn_amp::*;
use log::Level;

use super::super::harness::{alone, logged};
use super::super::support::*;
use super::{alone_without, count, counted};

const SIZE: usize = 2048;

fn zeros(device: &Device) -> MixedPrecision<Weights> {
    wrap(Weights::new(&[&[0.0; SIZE][..]; 3], device), modest())
}

/// Its gradient is `slope`, and the last weight gets one only from an odd slope.
fn loss(weights: &Weights, slope: f32) -> Tensor<1> {
    let used = weights.w[..2 + slope as usize % 2].to_vec();
    Weights { w: used }.sum() * slope
}

/// Every value is exact in f16, so all devices must give the same bits.
fn train(devices: &[Device]) -> Vec<Vec<f32>> {
    let mut model = DataParallel::new(zeros(&devices[0]), devices).unwrap();
    let mut optim = FusedSgdConfig::new().init();
    for step in 0..4 {
        // Each step, another replica has no data.
        let idle = step % devices.len();
        let (grads, _) = model
            .backward(4, |replica| {
                let after_idle = (replica.rank() + devices.len() - idle) % devices.len();
                let samples = [0, 6 - devices.len(), 1, 1][after_idle];
                let slope = (1 + 2 * step + replica.rank()) as f32;
                Ok(replica.backward(loss(replica, slope), samples)?)
            })
            .unwrap();
        model.step(&mut optim, 1.0, grads).unwrap();
    }
    let (_, seen) = model.backward(0, |it| Ok(it.values().concat())).unwrap();
    seen
}

fn assert_trains_as_the_cpu_does(devices: &[Device]) {
    let (found, expected) = (train(devices), train(&vec![cpu(); devices.len()]));
    assert!(expected[0].iter().all(|it| *it < 0.0));
    assert_close(&found.concat(), &expected.concat(), 0.0);
}

fn under_autocast(devices: &[Device]) -> Vec<Device> {
    let server = Server::new(devices.to_vec()).with_autocast(Precision::F16);
    let hosted = server.host().unwrap().into_iter();
    hosted.map(Device::autodiff).collect()
}

/// The reason for burn-amp's waits. When this fails, Burn has its own, and they can go.
#[test]
fn burns_own_transfer_overtakes_the_targets_kernels() {
    alone(&[], || {
        let [from, to] = [0, 1].map(|at| gpus()[at].clone().inner());
        let dropped = vector(&[1.0; SIZE], &to);
        to.sync().unwrap();
        let sum = dropped.sum();
        to.flush().unwrap();
        let arrived = vector(&[2.0; SIZE], &from).to_device(&to);
        assert_eq!(values(arrived), [2.0; SIZE]);
        assert_eq!(values(sum), [2.0 * SIZE as f32]);
    });
}

#[test]
fn a_fork_neither_overtakes_the_targets_kernels_nor_is_overtaken_by_the_sources() {
    alone(&[], || {
        let [from, to] = [0, 1].map(|at| gpus()[at].clone());
        let model = wrap(Weights::new(&[&[2.0; SIZE]], &from), modest());
        let dropped = vector(&[1.0; SIZE], &to.clone().inner());
        to.sync().unwrap();
        let sum = dropped.sum();
        to.flush().unwrap();

        let moved = model.fork(&to);
        let later = [(); 8].map(|()| vector(&[3.0; SIZE], &from));
        later.into_iter().for_each(|it| _ = values(it));
        assert_eq!(values(sum), [SIZE as f32]);
        assert_close(&moved.masters().values()[0], &[2.0; SIZE], 0.0);
        assert!(count("ncclSend") > 0);
    });
}

#[test]
fn data_parallel_sums_the_right_bytes_on_two_gpus_and_on_four_in_both_modes() {
    alone(&[], || {
        for devices in [&gpus()[..2], gpus()] {
            assert_trains_as_the_cpu_does(devices);
            assert_trains_as_the_cpu_does(&under_autocast(devices));
        }
    });
}

#[test]
fn with_nccls_runtime_library_alone_a_step_is_one_all_reduce_and_nothing_passes_the_host() {
    alone_without(&["libnccl.so"], &[], || {
        for devices in [gpus().to_vec(), under_autocast(gpus())] {
            let warnings = logged(Level::Warn, || assert_trains_as_the_cpu_does(&devices));
            assert_eq!(warnings, [""; 0]);

            let mut model = DataParallel::new(zeros(&devices[0]), &devices).unwrap();
            devices.iter().for_each(|device| device.sync().unwrap());
            let step = || {
                let work = |it: &mut Replica<Weights>| Ok(it.backward(it.sum(), 1)?);
                let (grads, _) = model.backward(4, work).unwrap();
                let mut optim = FusedSgdConfig::new().init();
                model.step(&mut optim, 1.0, grads).unwrap();
            };
            let read = counted("bytes to the host", || {
                assert_eq!(counted("ncclAllReduce", step), 4);
            });
            assert!(read < SIZE as u64, "{read}");
        }
    });
}

fn assert_trains_after_one_warning(devices: &[Device], parts: [&str; 2]) {
    let warnings = logged(Level::Warn, || {
        (0..2).for_each(|_| assert_trains_as_the_cpu_does(devices));
    });
    let [warning] = warnings.try_into().unwrap();
    assert!(parts.iter().all(|it| warning.contains(it)), "{warning}");
}

#[test]
fn without_nccl_it_goes_through_the_host_and_says_so_once() {
    alone_without(&["libnccl.so", "libnccl.so.2"], &[], || {
        assert_trains_after_one_warning(&gpus()[..2], ["through the host", "libnccl.so.2"]);
    });
}

#[test]
fn a_gpu_that_is_listed_twice_is_served_by_ordered_sends() {
    alone(&[], || {
        let devices = [0, 1, 1].map(|at| gpus()[at].clone());
        assert_trains_after_one_warning(&devices, ["the first GPU", "listed twice"]);
        assert!(count("ncclSend") > 0);
    });
}

#[test]
fn an_nccl_that_cannot_connect_is_passed_over_with_its_error() {
    let refusing = [("SIMULATED_CUDA_NCCL", "refuses")];
    alone_without(&["libnccl.so"], &refusing, || {
        assert_trains_after_one_warning(&gpus()[..2], ["through the host", "system error"]);
    });
}

#[test]
fn nccl_can_be_turned_off() {
    alone_without(&["libnccl.so"], &[("BURN_AMP_NCCL", "0")], || {
        assert_trains_after_one_warning(&gpus()[..2], ["through the host", "BURN_AMP_NCCL"]);
        assert_eq!(count("ncclAllReduce"), 0);
    });
}

#[test]
fn nccl_opens_no_gpu_that_is_not_listed() {
    alone(&[], || {
        let found = DeviceSet::find(BackendChoice::Cuda).unwrap();
        assert_trains_as_the_cpu_does(&[2, 3].map(|at| found.for_rank(at).unwrap().autodiff()));
        assert!(count("ncclAllReduce") > 0);
        assert_eq!(count("contexts on device 0"), 0);
    });
}

#[test]
fn a_gpu_that_runs_out_of_memory_is_an_error_and_the_next_step_works() {
    alone(&[("SIMULATED_CUDA_MIB", "512")], || {
        for list in [&[0, 1][..], &[0, 1, 1]] {
            let devices: Vec<_> = list.iter().map(|at| gpus()[*at].clone()).collect();
            let mut model = DataParallel::new(zeros(&gpu()), &devices).unwrap();
            let mut step = |elements: usize| {
                let (grads, _) = model.backward(list.len(), |it| {
                    let len = if it.rank() == 1 { elements } else { 1 };
                    let batch = Tensor::<1>::empty([len], it.device()).slice_fill(0..1, 1.0);
                    Ok(it.backward(it.sum() * batch.slice(0..1), 1)?)
                })?;
                model.step(&mut FusedSgdConfig::new().init(), 1.0, grads)
            };
            assert!(matches!(step(1 << 28), Err(Error::Execution { .. })));
            step(1).unwrap();
            assert_close(&model.masters().values()[0], &[-1.0; SIZE], 1e-3);
        }
    });
}

#[test]
fn an_all_reduce_that_never_ends_is_an_error_and_the_weights_are_kept() {
    alone(&[("SIMULATED_CUDA_NCCL", "stalls")], || {
        let mut model = DataParallel::new(zeros(&gpu()), &gpus()[..2]).unwrap();
        for _ in 0..2 {
            let failed = model.backward(2, |it| Ok(it.backward(it.sum(), 1)?));
            let error = failed.unwrap_err().to_string();
            assert!(error.contains("NCCL_P2P_DISABLE"), "{error}");
        }
        assert_eq!(model.masters().values(), [[0.0; SIZE]; 3]);
    });
}

impl LossStep for Weights {
    type Input = f32;
    type Output = RegressionOutput;

    fn loss(&self, slope: f32) -> (Tensor<1>, RegressionOutput) {
        let loss = loss(self, slope).cast(DType::F32);
        let shown = loss.clone().unsqueeze::<2>();
        let output = RegressionOutput::new(loss.clone(), shown.clone(), shown);
        (loss, output)
    }
}

#[derive(Clone)]
struct Slopes;

impl Batcher<f32, f32> for Slopes {
    fn batch(&self, items: Vec<f32>, _: &Device) -> f32 {
        items[0]
    }
}

#[test]
fn learner_sums_the_right_bytes_on_four_gpus() {
    alone(&[], || {
        let loader = |count: usize| {
            let slopes = (1..=count).map(|it| it as f32).collect();
            let builder = DataLoaderBuilder::new(Slopes).batch_size(1);
            builder.set_device(gpu()).build(InMemDataset::new(slopes))
        };
        for optim in [
            MultiDeviceOptim::OptimMainDevice,
            MultiDeviceOptim::OptimSharded,
        ] {
            let folder = tempfile::tempdir().unwrap();
            let training = SupervisedTraining::new(folder.path(), loader(12), loader(1));
            let model = zeros(&gpu()).stopping(training.interrupter());
            let result = training
                .with_application_logger(None)
                .renderer(Box::new(renderer::CliMetricsRenderer::new()))
                .grads_accumulation(3)
                .with_training_strategy(ExecutionStrategy::multi(gpus().to_vec(), optim).into())
                .launch(Learner::new(model, SgdConfig::new().init(), 1.0));
            let expected = [[-78.0; SIZE], [-78.0; SIZE], [-36.0; SIZE]].concat();
            let found = result.model.finish().unwrap().values().concat();
            assert_close(&found, &expected, 0.0);
        }
    });
}
