//! Times what a data-parallel step adds to a step on one device: combining the gradients, and sending
//! the new weights back. It uses real devices where there are enough, and else logical ones.

#[path = "../common/mod.rs"]
mod common;
#[path = "../step/shapes.rs"]
mod shapes;

use std::ffi::OsString;
use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use anyhow::{Result, ensure};
use burn::module::Param;
use burn::tensor::{DType, Device, Tensor};
use burn_amp::{
    DataParallel, DeviceSet, FusedSgdConfig, LossScalerConfig, MixedPrecisionConfig, Precision,
};
use serde_json::{Value, json};

use common::{Bench, When, median, rounded};

fn main() -> ExitCode {
    run(std::env::args_os().collect())
}

pub fn run(args: Vec<OsString>) -> ExitCode {
    if log::set_logger(&MOVED).is_ok() {
        log::set_max_level(log::LevelFilter::Trace);
    }
    let cases = [
        "small/1",
        "small/2",
        "small/4",
        "resnet50/1",
        "resnet50/2",
        "resnet50/4",
    ];
    common::run(args, &cases.map(|it| (it, When::Always)), |bench, case| {
        let (model, count) = case.split_once('/').unwrap_or_default();
        let (found, count) = (DeviceSet::find(bench.backend)?, count.parse()?);
        let devices = found.take(count).or_else(|_| found.share_first(count))?;
        let shapes = shapes::of(model, bench.is_gpu);
        let sizes: Vec<usize> = shapes.iter().map(|shape| shape.iter().product()).collect();
        let mut figures = measure(bench, &sizes, &devices)?;
        figures["shared_adapter"] = json!(count > found.count());
        Ok(figures)
    })
}

/// Counts the transfers that the library logs, and their bytes.
struct Moved([AtomicUsize; 2]);

static MOVED: Moved = Moved([const { AtomicUsize::new(0) }; 2]);

impl log::Log for Moved {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        ["transfer", "nccl::communicator"]
            .map(|it| format!("burn_amp::device::{it}"))
            .iter()
            .any(|it| it == metadata.target())
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            let line = record.args().to_string();
            let bytes = line.split(' ').find_map(|word| word.parse().ok());
            self.0[0].fetch_add(1, Ordering::Relaxed);
            self.0[1].fetch_add(bytes.unwrap_or(0), Ordering::Relaxed);
        }
    }

    fn flush(&self) {}
}

fn measure(bench: &Bench, sizes: &[usize], devices: &[Device]) -> Result<Value> {
    const LEARNING_RATE: f64 = 1.0 / 64.0;
    let param = |size: &usize| Param::from_tensor(Tensor::<1>::zeros([*size], &bench.device));
    let scaler = LossScalerConfig::new().with_init_scale(1024.0);
    let config = MixedPrecisionConfig::new(Precision::F16).with_scaler(scaler);
    let model = config.init(sizes.iter().map(param).collect::<Vec<_>>())?;
    let (mut model, mut optim) = (
        DataParallel::new(model, devices)?,
        FusedSgdConfig::new().init(),
    );
    let sync = || devices.iter().try_for_each(Device::sync);

    let (mut combining, mut stepping, mut moved) = (Vec::new(), Vec::new(), [0; 2]);
    const WARM_UP: usize = 2;
    for _ in 0..WARM_UP + bench.rounds {
        let (grads, ends) = model.backward(devices.len(), |replica| {
            let firsts = replica
                .iter()
                .map(|it| it.val().slice([0]).cast(DType::F32));
            replica.backward(Tensor::cat(firsts.collect(), 0).sum(), 1)?;
            replica.device().sync()?;
            Ok(Instant::now())
        })?;
        sync()?;
        let (ready, combined) = (ends.into_iter().max(), Instant::now());
        combining.extend(ready.map(|it| (combined - it).as_secs_f64() * 1e3));
        model.step(&mut optim, LEARNING_RATE, grads)?;
        sync()?;
        stepping.push(combined.elapsed().as_secs_f64() * 1e3);
        moved = MOVED.0.each_ref().map(|it| it.swap(0, Ordering::Relaxed));
    }

    // The mean gradient of each first element is 1.
    let read = |last: &Param<Tensor<1>>| last.val().slice([0]).try_into_scalar::<f64>();
    let (_, weights) = model.backward(0, |replica| Ok(read(&replica[sizes.len() - 1])?))?;
    let expected = -LEARNING_RATE * stepping.len() as f64;
    ensure!(
        weights.iter().all(|it| *it == expected),
        "the replicas have {weights:?}, not {expected}"
    );
    Ok(json!({
        "parameters": sizes.iter().sum::<usize>(),
        "combine_ms": rounded(median(combining.split_off(WARM_UP))),
        "update_and_send_ms": rounded(median(stepping.split_off(WARM_UP))),
        "transfers": moved[0],
        "bytes_moved": moved[1],
    }))
}
