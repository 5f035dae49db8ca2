//! Times whole training steps, and measures their memory, in f32, in plain f16 and in both modes
//! of mixed precision.
//!
//! The baseline is plain f16: half weights under Burn's AdamW, with no masters and no scaler. The
//! networks are small on a software adapter or a CPU, and large on a real GPU.

#[path = "../common/mod.rs"]
mod common;
mod deep;
#[path = "../../examples/language/encoder.rs"]
mod encoder;
mod features;
mod fused;
#[path = "../../examples/gpt2/net.rs"]
mod gpt2;
mod host;
mod lean;
#[path = "../../examples/llama/net.rs"]
mod llama;
mod loss;
mod models;
mod passes;
mod real;
mod recurrent;
mod resnet;
mod savers;
mod silent;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use burn::module::Module;
use burn::optim::{AdamWConfig, GradientsParams, ModuleOptimizer};
use burn::tensor::{DType, Tensor};
use burn_amp::{
    FusedAdamWConfig, FusedOptimizer, LossScalerConfig, MixedPrecision, MixedPrecisionConfig,
    Precision,
};
use serde_json::{Value, json};

use common::{Bench, Cast, rounded};
use models::{Images, Movable, Text, Workload};

const LEARNING_RATE: f64 = 1e-4;

#[derive(clap::Args)]
struct Flags {
    /// Makes it an error if the `host` cases cannot run PyTorch. PYTHON names the interpreter [default: python3]
    #[arg(long)]
    pytorch: bool,
}

fn main() -> ExitCode {
    run(std::env::args_os().collect())
}

pub fn run(args: Vec<OsString>) -> ExitCode {
    let own = [
        "transformer",
        "cnn",
        "cnn-groupnorm",
        "soak",
        "deep",
        "transformer-fused",
        "cross-entropy",
        "host",
        "host-48",
        "lstm",
        "features",
        "features-x10",
    ];
    let cases = [
        &own[..],
        &passes::CASES,
        &real::CASES,
        &lean::CASES,
        &savers::CASES,
    ]
    .concat();
    common::run_with(args, &cases, |bench, case, flags: &Flags| {
        let (large, device) = (bench.large, &bench.device);
        device.seed(0);
        match case {
            "transformer" => compare(bench, &Text::new(large, device)),
            "host" => host::measure(bench, 12, flags.pytorch),
            "host-48" => host::measure(bench, 48, flags.pytorch),
            "lstm" => recurrent::measure(bench),
            "features" => features::measure(bench, 2),
            "features-x10" => features::measure(bench, 20),
            "deep" => deep::measure(bench),
            "transformer-fused" => fused::measure(bench),
            "cross-entropy" => loss::measure(bench),
            _ if passes::CASES.contains(&case) => passes::measure(bench, case),
            _ if real::CASES.contains(&case) => real::measure(bench, case),
            _ if lean::CASES.contains(&case) => lean::measure(bench, case),
            _ if savers::CASES.contains(&case) => savers::measure(bench, case),
            "soak" => soak(bench, &Images::new(false, false, device)),
            _ => compare(bench, &Images::new(large, case == "cnn-groupnorm", device)),
        }
    })
}

fn wrapped<N: Module>(precision: Precision, net: N) -> Result<MixedPrecision<N>> {
    // A scale that no step overflows at, so that no step is cheaper than the others.
    let scaler = LossScalerConfig::new().with_init_scale(1024.0);
    Ok(MixedPrecisionConfig::new(precision)
        .with_scaler(scaler)
        .init(net)?)
}

#[allow(clippy::large_enum_variant, reason = "there are only four")]
enum Trainer<N> {
    Plain(N, ModuleOptimizer, DType),
    Mixed(MixedPrecision<N>, FusedOptimizer, DType),
}

impl<N: Module> Trainer<N> {
    fn plain(net: N, dtype: DType) -> Self {
        Self::Plain(net.map(&mut Cast(dtype)), AdamWConfig::new().init(), dtype)
    }

    fn mixed(net: N) -> Result<Self> {
        Self::mixed_in(Precision::F16, net)
    }

    fn mixed_in(precision: Precision, net: N) -> Result<Self> {
        let model = wrapped(precision, net)?;
        let dtype = model
            .cast(Tensor::<1>::zeros([1], &model.devices()[0]))
            .dtype();
        Ok(Self::Mixed(model, FusedAdamWConfig::new().init(), dtype))
    }

    fn loss(&self, work: &impl Workload<Net = N>) -> Tensor<1> {
        match self {
            Self::Plain(net, _, dtype) => work.loss(work.logits(net, *dtype), *dtype),
            Self::Mixed(model, _, dtype) => work.loss(work.logits(model, *dtype), DType::F32),
        }
    }

    fn update(&mut self, loss: Tensor<1>) -> Result<()> {
        match self {
            Self::Plain(net, optim, _) => {
                let grads = GradientsParams::from_grads(loss.backward(), net);
                *net = optim.step(LEARNING_RATE, net.clone(), grads);
            }
            Self::Mixed(model, optim, _) => {
                model.step(optim, LEARNING_RATE, model.backward(loss))?
            }
        }
        Ok(())
    }

    fn step(&mut self, work: &impl Workload<Net = N>) -> Result<()> {
        self.update(self.loss(work))
    }

    /// Takes a step, and returns its loss.
    fn step_with_loss(&mut self, work: &impl Workload<Net = N>) -> Result<f64> {
        let loss = self.loss(work);
        self.update(loss.clone())?;
        Ok(loss.try_into_scalar()?)
    }

    fn check_no_step_was_skipped(&self) -> Result<()> {
        if let Self::Mixed(model, ..) = self {
            ensure!(
                model.report()?.skipped_steps() == 0,
                "a timed step was skipped"
            );
        }
        Ok(())
    }

    /// Takes a step, and returns the bytes in use after its forward pass beyond `before`.
    fn measured_step(
        &mut self,
        bench: &Bench,
        work: &impl Workload<Net = N>,
        before: Option<u64>,
    ) -> Result<Option<u64>> {
        let loss = self.loss(work);
        let bytes = bench.bytes_since(before)?;
        self.update(loss)?;
        Ok(bytes)
    }
}

fn compare<W: Workload + Movable>(bench: &Bench, work: &W) -> Result<Value> {
    // `initial` outlives the readings of memory, so that freeing it does not lower one.
    let initial = work.build(&bench.device);
    let record = initial.clone().into_record();
    let hosted = bench.autocast()?;
    let hosted_work = &work.on(&hosted);
    let prepare = |work: &W, device, make: &dyn Fn(W::Net) -> Result<Trainer<W::Net>>| {
        let before = bench.bytes_in_use()?;
        let mut trainer = make(work.build(device).load_record(record.clone()))?;
        trainer.step(work)?;
        let bytes = trainer.measured_step(bench, work, before)?;
        anyhow::Ok((trainer, bytes))
    };
    let local = &bench.device;
    let (mut ours, ours_bytes) = prepare(work, local, &|net| Trainer::mixed(net))?;
    let (mut half, half_bytes) = prepare(work, local, &|net| Ok(Trainer::plain(net, DType::F16)))?;
    let (mut full, full_bytes) = prepare(work, local, &|net| Ok(Trainer::plain(net, DType::F32)))?;
    let (mut cast, cast_bytes) = prepare(hosted_work, &hosted, &|net| Trainer::mixed(net))?;

    let [ours_time, half_time, full_time, cast_time] = bench.alternate([
        &mut || ours.step(work),
        &mut || half.step(work),
        &mut || full.step(work),
        &mut || cast.step(hosted_work),
    ])?;
    let mut launches = Vec::new();
    let mut losses = Vec::new();
    let sides = [
        (&mut ours, work),
        (&mut half, work),
        (&mut full, work),
        (&mut cast, hosted_work),
    ];
    for (trainer, work) in sides {
        launches.push(bench.launches(&mut || trainer.step(work))?);
        losses.push(trainer.step_with_loss(work)?);
    }

    // Plain f16 is here for its speed. It is not expected to learn as well.
    for (trainer, loss) in [(&ours, losses[0]), (&cast, losses[3])] {
        let agree = (loss - losses[2]).abs() <= 0.02 * losses[2];
        ensure!(agree, "our loss is {loss}, and in f32 it is {}", losses[2]);
        trainer.check_no_step_was_skipped()?;
    }
    let share = |bytes: Option<u64>| Some(rounded(bytes? as f64 / full_bytes? as f64));
    Ok(json!({
        "ours_ms": ours_time.ms(),
        "baseline_ms": half_time.ms(),
        "f32_ms": full_time.ms(),
        "speedup": ours_time.speedup_over(&half_time),
        "speedup_over_f32": ours_time.speedup_over(&full_time),
        "launches": launches[0],
        "baseline_launches": launches[1],
        // A whole step is bound by arithmetic, and has no fewest bytes to compare with.
        "bandwidth_fraction": null,
        "ours_bytes": ours_bytes,
        "baseline_bytes": half_bytes,
        "f32_bytes": full_bytes,
        "memory_over_f32": share(ours_bytes),
        "ours_loss": rounded(losses[0]),
        "baseline_loss": rounded(losses[1]),
        "f32_loss": rounded(losses[2]),
        "autocast_ms": cast_time.ms(),
        "autocast_time_over_ours": ours_time.speedup_over(&cast_time),
        "autocast_launches": launches[3],
        "autocast_bytes": cast_bytes,
        "autocast_memory_over_f32": share(cast_bytes),
        "autocast_loss": rounded(losses[3]),
    }))
}

/// Memory at every hundredth of 1,000 steps.
fn soak(bench: &Bench, work: &impl Workload) -> Result<Value> {
    let before = bench.bytes_in_use()?;
    let mut trainer = Trainer::mixed(work.build(&bench.device))?;
    let mut readings = Vec::new();
    for _ in 0..10 {
        bench.time(99, &mut || trainer.step(work))?;
        readings.push(trainer.measured_step(bench, work, before)?);
    }
    Ok(json!({ "steps": 1000, "bytes_every_100_steps": readings }))
}
