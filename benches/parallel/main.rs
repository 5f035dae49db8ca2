//! Times what a data-parallel step adds to a step on one device: combining the gradients, and sending
//! the new weights back. It uses real devices where there are enough, and else logical ones. The cases with `ranks` or `shards`
//! have a process for each device, and need the feature `mpi`.

#[path = "../common/mod.rs"]
mod common;
mod ranks;
#[path = "../step/shapes.rs"]
mod shapes;
mod traffic;

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
use burn::module::Param;
use burn::tensor::{DType, Device, Tensor};
use burn_amp::{
    DataParallel, DeviceSet, FusedSgdConfig, LossScalerConfig, MixedPrecisionConfig, Precision,
};
use serde_json::{Value, json};

use common::{Bench, median, rounded};
use ranks::Case;
use traffic::TRAFFIC;

const LEARNING_RATE: f64 = 1.0 / 64.0;
const WARM_UP: usize = 2;

#[derive(clap::Args)]
struct Flags {
    /// On the CPU, also runs each case of `ranks` under PyTorch's DDP. PYTHON names the interpreter [default: python3]
    #[arg(long)]
    pytorch: bool,
}

fn main() -> ExitCode {
    run(std::env::args_os().collect())
}

pub fn run(args: Vec<OsString>) -> ExitCode {
    TRAFFIC.listen();
    if let Ok(case) = std::env::var(ranks::CASE) {
        let result = serde_json::from_str::<Case>(&case)
            .map_err(Into::into)
            .and_then(|it| it.run());
        return result.map_or_else(
            |error| {
                eprintln!("error: {error:#}");
                ExitCode::FAILURE
            },
            |()| ExitCode::SUCCESS,
        );
    }
    let cases = [
        "small/1",
        "small/2",
        "small/4",
        "resnet50/1",
        "resnet50/2",
        "resnet50/4",
        "small/ranks-2",
        "resnet50/ranks-2",
        "resnet50/ranks-4",
        "resnet50/shards-2",
        "resnet50/shards-4",
        "resnet50/shards-8",
    ];
    common::run_with(args, &cases, |bench, case, flags: &Flags| {
        let (model, count) = case.split_once('/').unwrap_or_default();
        let sizes: Vec<usize> = shapes::of(model, bench.is_gpu)
            .iter()
            .map(|shape| shape.iter().product())
            .collect();
        if let Some((kind, ranks)) = count.split_once('-') {
            let (backend, rounds) = (bench.backend.to_string(), bench.rounds);
            return Case {
                sizes,
                ranks: ranks.parse()?,
                sharded: kind == "shards",
                backend,
                rounds,
            }
            .launch(bench, flags.pytorch);
        }
        let (found, count) = (DeviceSet::find(bench.backend)?, count.parse()?);
        let devices = found.take(count).or_else(|_| found.share_first(count))?;
        let mut figures = measure(bench, &sizes, &devices)?;
        figures["shared_adapter"] = json!(count > found.count());
        Ok(figures)
    })
}

fn measure(bench: &Bench, sizes: &[usize], devices: &[Device]) -> Result<Value> {
    let param = |size: &usize| Param::from_tensor(Tensor::<1>::zeros([*size], &bench.device));
    let scaler = LossScalerConfig::new().with_init_scale(1024.0);
    let config = MixedPrecisionConfig::new(Precision::F16)
        .with_half_on_cpu(true)
        .with_scaler(scaler);
    let model = config.init(sizes.iter().map(param).collect::<Vec<_>>())?;
    let (mut model, mut optim) = (
        DataParallel::new(model, devices)?,
        FusedSgdConfig::new().init(),
    );
    let sync = || devices.iter().try_for_each(Device::sync);

    let (mut combining, mut stepping, mut moved) = (Vec::new(), Vec::new(), [0; 2]);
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
        moved = TRAFFIC.take();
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
