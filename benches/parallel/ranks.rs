//! The same step with one process for each device. The benchmark starts itself under `mpirun` for that.

use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use burn::module::Param;
use burn::tensor::{DType, Tensor};
use burn_amp::{
    BackendChoice, Distributed, FusedAdamWConfig, LossScalerConfig, MixedPrecisionConfig,
    Precision, World,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::common::{Bench, median, rounded};
use super::traffic::TRAFFIC;
use super::{LEARNING_RATE, WARM_UP};

/// Has the [`Case`] in each rank's process.
pub const CASE: &str = "BURN_AMP_BENCH_CASE";

#[derive(Serialize, Deserialize)]
pub struct Case {
    pub sizes: Vec<usize>,
    pub ranks: usize,
    pub sharded: bool,
    pub backend: String,
    pub rounds: usize,
}

fn figures_of(command: &mut Command) -> Result<Value> {
    let output = command
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("cannot run {:?}", command.get_program()))?;
    ensure!(
        output.status.success(),
        "{:?} failed",
        command.get_program()
    );
    // Gloo prints there too.
    Ok(serde_json::from_str(
        str::from_utf8(&output.stdout)?
            .lines()
            .last()
            .unwrap_or_default(),
    )?)
}

impl Case {
    pub fn launch(&self, bench: &Bench, with_pytorch: bool) -> Result<Value> {
        // Both sides share the cores out evenly.
        let threads = (std::thread::available_parallelism()?.get() / self.ranks)
            .max(1)
            .to_string();
        let mut command = Command::new("mpirun");
        command
            .args("--allow-run-as-root --oversubscribe --bind-to none -n".split(' '))
            .arg(self.ranks.to_string());
        command
            .arg(std::env::current_exe()?)
            .env(CASE, serde_json::to_string(self)?)
            .env("RAYON_NUM_THREADS", &threads);
        let mut figures = figures_of(&mut command)?;
        if with_pytorch && bench.backend == BackendChoice::Cpu && !self.sharded {
            let mut command = Command::new(std::env::var_os("PYTHON").unwrap_or("python3".into()));
            command.args([
                concat!(env!("CARGO_MANIFEST_DIR"), "/benches/parallel/ddp.py"),
                &serde_json::to_string(self)?,
            ]);
            let theirs = figures_of(command.env("OMP_NUM_THREADS", threads))?;
            figures
                .as_object_mut()
                .context("no figures")?
                .extend(theirs.as_object().context("no figures")?.clone());
        }
        Ok(figures)
    }

    /// One rank's part. The first prints the figures.
    pub fn run(&self) -> Result<()> {
        let backends = [BackendChoice::Cuda, BackendChoice::Wgpu, BackendChoice::Cpu];
        let backend = backends
            .into_iter()
            .find(|it| it.to_string() == self.backend)
            .unwrap_or_default();
        let world = World::options()
            .with_backend(backend)
            .with_shared_gpus(true)
            .init()?;
        let device = world.device();
        TRAFFIC.time_averaging_on(device.clone());

        let param = |size: &usize| {
            Param::from_tensor(Tensor::<1>::zeros([*size], &device.clone().autodiff()))
        };
        let config = MixedPrecisionConfig::new(Precision::F16)
            .with_half_on_cpu(true)
            .with_scaler(LossScalerConfig::new().with_init_scale(1024.0));
        let wrap = if self.sharded {
            Distributed::sharded
        } else {
            Distributed::new
        };
        let mut model = wrap(
            config.init(self.sizes.iter().map(param).collect::<Vec<_>>())?,
            &world,
        )?;
        let mut optim = FusedAdamWConfig::new().with_weight_decay(0.0).init();

        let (mut combining, mut stepping, mut sent) = (Vec::new(), Vec::new(), 0);
        for _ in 0..WARM_UP + self.rounds {
            let firsts = model.iter().map(|it| it.val().slice([0]).cast(DType::F32));
            let grads = model.backward(
                Tensor::cat(firsts.collect(), 0).sum() * (1 + world.rank()) as f32,
                1,
            );
            device.sync()?;
            world.all_gather(())?;
            TRAFFIC.take();
            let started = Instant::now();
            model.step(&mut optim, LEARNING_RATE, grads)?;
            device.sync()?;
            let averaged = TRAFFIC
                .averaged()
                .context("the library has not said when it had the mean")?;
            let own = (
                [averaged - started, averaged.elapsed()].map(|it| it.as_secs_f64() * 1e3),
                TRAFFIC.take()[1],
            );
            let all = world.all_gather(own)?;
            combining.push(all.iter().map(|it| it.0[0]).fold(0.0, f64::max));
            stepping.push(all.iter().map(|it| it.0[1]).fold(0.0, f64::max));
            sent = all.iter().map(|it| it.1).max().unwrap_or(0);
        }

        // Under a constant gradient, Adam moves a weight by the learning rate.
        let weight = model[self.sizes.len() - 1]
            .val()
            .slice([0])
            .try_into_scalar::<f64>()?;
        let expected = -LEARNING_RATE * stepping.len() as f64;
        ensure!(
            (weight / expected - 1.0).abs() < 1e-3,
            "rank {} has {weight}, not {expected}",
            world.rank()
        );
        let parameters: usize = self.sizes.iter().sum();
        let state = world
            .all_gather(model.master_bytes() + optim.state_bytes())?
            .into_iter()
            .max()
            .unwrap_or(0);
        if world.rank() == 0 {
            let figures = json!({
                "parameters": parameters,
                "combine_ms": rounded(median(combining.split_off(WARM_UP))),
                "update_and_send_ms": rounded(median(stepping.split_off(WARM_UP))),
                "bytes_sent": sent,
                "bytes_sent_per_parameter": rounded(sent as f64 / parameters as f64),
                "state_bytes_per_parameter": rounded(state as f64 / parameters as f64),
            });
            println!("{figures}");
        }
        Ok(())
    }
}
