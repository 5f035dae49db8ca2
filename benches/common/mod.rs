//! Timing several sides of a comparison in turn, and printing the result.
#![allow(dead_code, reason = "each benchmark uses a part")]

#[path = "../../examples/common/backend.rs"]
mod backend;
#[path = "../../examples/common/peak.rs"]
pub mod peak;
pub mod pytorch;
pub mod threads;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use burn::module::{ModuleMapper, Param};
use burn::tensor::{DType, Device, Distribution, Tensor};
use burn_amp::{BackendChoice, DeviceSet, Precision, Server};
use burn_safe_norm::remote;
use clap::Parser;
use cpu_time::ProcessTime;
use cubecl::logging::{LaunchObservation, LaunchObserver};
use serde_json::{Map, Value, json};

/// A timing covers up to ten steps, so that a fast device is not timed by its latency alone.
const TIMING: Duration = Duration::from_millis(20);

/// The flags of a benchmark that has none of its own.
#[derive(clap::Args)]
pub struct NoFlags {}

#[derive(Parser)]
struct Args<Own: clap::Args> {
    #[command(flatten)]
    own: Own,
    /// The cases to run, instead of all
    cases: Vec<String>,
    #[arg(long, default_value = "auto", value_parser = backend::parser())]
    backend: BackendChoice,
    /// Timings of each side
    #[arg(long, default_value = "11")]
    rounds: std::num::NonZeroUsize,
    /// Prints each case as one line of JSON
    #[arg(long)]
    json: bool,
    /// Takes the sizes that suit a software adapter, also on a GPU
    #[arg(long)]
    small: bool,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

pub struct Bench {
    /// With autodiff.
    pub device: Device,
    pub is_gpu: bool,
    /// Whether the cases have their sizes for a real GPU.
    pub large: bool,
    /// `--small` was given, so a run only tries the program.
    pub is_trial: bool,
    pub backend: BackendChoice,
    pub rounds: usize,
    /// An autocast device that runs on `device`, once a case has asked for one.
    hosted: OnceLock<Device>,
}

pub fn run(
    args: Vec<OsString>,
    cases: &[&str],
    measure: impl Fn(&Bench, &str) -> Result<Value>,
) -> ExitCode {
    run_with(args, cases, |bench, case, NoFlags {}| measure(bench, case))
}

pub fn run_with<Own: clap::Args>(
    args: Vec<OsString>,
    cases: &[&str],
    measure: impl Fn(&Bench, &str, &Own) -> Result<Value>,
) -> ExitCode {
    let args = Args::<Own>::parse_from(args);
    let all = || {
        if let Some(unknown) = args.cases.iter().find(|it| !cases.contains(&it.as_str())) {
            bail!(
                "there is no case `{unknown}`; the cases are {}",
                cases.join(", ")
            );
        }
        let mut bench = Bench::open(args.backend, args.rounds.get())?;
        (bench.large, bench.is_trial) = (bench.large && !args.small, args.small);
        let adapter = DeviceSet::name_of(&bench.device);
        eprintln!("backend {} on {adapter}", bench.backend);

        for name in cases {
            if !args.cases.is_empty() && !args.cases.iter().any(|it| it == name) {
                continue;
            }
            let mut line = Map::new();
            line.insert("case".into(), json!(name));
            if let Value::Object(figures) = measure(&bench, name, &args.own)? {
                line.extend(figures);
            }
            if args.json {
                line.insert("backend".into(), json!(bench.backend.to_string()));
                line.insert("adapter".into(), json!(adapter));
                line.insert("large".into(), json!(bench.large));
                println!("{}", Value::Object(line));
            } else {
                line.remove("case");
                let figures: Vec<_> = line.iter().map(|(key, it)| format!("{key}={it}")).collect();
                println!("{name:<24} {}", figures.join(" "));
            }
            bench.device.memory_cleanup();
        }
        Ok(())
    };
    match all() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// One step of one side.
pub type Side<'a> = &'a mut dyn FnMut() -> Result<()>;

/// Milliseconds per step, one for each round.
pub struct Timings(Vec<f64>);

impl Timings {
    pub fn ms(&self) -> f64 {
        rounded(median(self.0.clone()))
    }

    /// The median over the rounds of how many times faster this side was than `other`.
    pub fn speedup_over(&self, other: &Timings) -> f64 {
        let pairs = self.0.iter().zip(&other.0);
        rounded(median(pairs.map(|(ours, theirs)| theirs / ours).collect()))
    }
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub fn rounded(value: f64) -> f64 {
    (value * 1000.0).round() / 1000.0
}

impl Bench {
    pub fn open(backend: BackendChoice, rounds: usize) -> Result<Self> {
        let devices = DeviceSet::find(backend)?;
        Ok(Self {
            device: devices.first()?.autodiff(),
            is_gpu: devices.is_gpu(),
            large: devices.is_gpu(),
            is_trial: false,
            backend: devices.backend(),
            rounds,
            hosted: OnceLock::new(),
        })
    }

    /// The device under f16 autocast, with the norms' kernels. Timings and readings wait for it too from now on.
    pub fn autocast(&self) -> Result<Device> {
        if let Some(device) = self.hosted.get() {
            return Ok(device.clone());
        }
        let server = Server::new([self.device.clone().inner()]).with_autocast(Precision::F16);
        let device = server.with_ops(remote::ops()).host()?.remove(0).autodiff();
        Ok(self.hosted.get_or_init(|| device).clone())
    }

    fn sync(&self) -> Result<()> {
        let mut devices = self.hosted.get().into_iter().chain([&self.device]);
        Ok(devices.try_for_each(Device::sync)?)
    }

    /// From an idle device to an idle device.
    pub fn time(&self, steps: u32, side: Side) -> Result<Duration> {
        self.sync()?;
        let started = Instant::now();
        for _ in 0..steps {
            side()?;
        }
        self.sync()?;
        Ok(started.elapsed() / steps)
    }

    /// Warms the sides up, then times them in turn. Every side takes the same number of steps.
    pub fn alternate<const N: usize>(&self, sides: [Side; N]) -> Result<[Timings; N]> {
        Ok(self.alternate_with(sides, |_| Ok(Duration::ZERO))?.0)
    }

    /// With one more side, which takes the steps that it is told to and returns the time of one.
    pub fn alternate_with<const N: usize>(
        &self,
        mut sides: [Side; N],
        mut outside: impl FnMut(u32) -> Result<Duration>,
    ) -> Result<([Timings; N], Timings)> {
        outside(4)?;
        let mut quickest = Duration::MAX;
        for side in &mut sides {
            self.time(3, *side)?;
            quickest = quickest.min(self.time(1, *side)?);
        }
        let steps = (TIMING.div_duration_f64(quickest) as u32).clamp(1, 10);

        let (mut timings, mut theirs) =
            ([(); N].map(|()| Timings(Vec::new())), Timings(Vec::new()));
        for _ in 0..self.rounds {
            for (side, timings) in sides.iter_mut().zip(&mut timings) {
                timings.0.push(self.time(steps, *side)?.as_secs_f64() * 1e3);
            }
            theirs.0.push(outside(steps)?.as_secs_f64() * 1e3);
        }
        Ok((timings, theirs))
    }

    /// The kernels of one step, by name. The CPU backend has none.
    pub fn launched(&self, side: Side) -> Result<Vec<&'static str>> {
        struct Names(Sender<&'static str>);
        impl LaunchObserver for Names {
            fn launched(&self, name: &'static str) {
                let _ = self.0.send(name);
            }
        }
        self.sync()?;
        let (sender, names) = channel();
        let _observation = LaunchObservation::new(Arc::new(Names(sender)));
        self.time(1, side)?;
        Ok(names.try_iter().collect())
    }

    pub fn launches(&self, side: Side) -> Result<usize> {
        Ok(self.launched(side)?.len())
    }

    /// The most bytes that are in use at any launch of one step. `None` on the CPU backend.
    pub fn peak_bytes(&self, side: Side) -> Result<Option<u64>> {
        let step = || self.time(1, side);
        Ok(peak::measure(
            &self.device,
            self.hosted.get().map_or(&[], std::slice::from_ref),
            step,
        )?
        .1)
    }

    /// The processor time for one step, from an idle device to an idle device, of all threads but the kernels'.
    pub fn host_time(&self, steps: u32, side: Side) -> Result<Duration> {
        self.sync()?;
        let (in_kernels, started) = (self.kernel_time(), ProcessTime::now());
        self.time(steps, side)?;
        let all = started.elapsed();
        Ok(all.saturating_sub(self.kernel_time().saturating_sub(in_kernels)) / steps)
    }

    /// The time so far of the threads on which Mesa's software adapter runs kernels. They have its name or the
    /// process's, and Burn's have their own.
    fn kernel_time(&self) -> Duration {
        let read =
            |folder: &Path, file| std::fs::read_to_string(folder.join(file)).unwrap_or_default();
        let (own, main) = (
            read(Path::new("/proc/self"), "comm"),
            std::process::id().to_string(),
        );
        let threads = std::fs::read_dir("/proc/self/task")
            .into_iter()
            .flatten()
            .flatten();
        let others = threads
            .filter(|it| it.file_name() != *main)
            .map(|it| it.path());
        let mesas =
            others.filter(|it| read(it, "comm") == own || read(it, "comm").starts_with("llvmpipe"));
        let times = mesas.filter_map(|it| {
            read(&it, "schedstat")
                .split(' ')
                .next()?
                .parse::<u64>()
                .ok()
        });
        Duration::from_nanos(if self.backend == BackendChoice::Wgpu && !self.is_gpu {
            times.sum()
        } else {
            0
        })
    }

    /// Bytes read plus bytes written by an elementwise kernel on 256 MiB, more than any GPU caches.
    pub fn copy_bytes_per_ms(&self) -> Result<f64> {
        // With `--small` on a GPU, a run is only a trial of the program.
        let elements: usize = if self.is_gpu && self.is_trial {
            1 << 16
        } else {
            1 << 24
        };
        let device = self.device.clone().inner();
        let sources =
            [(); 4].map(|()| Tensor::<1>::random([elements], Distribution::Default, &device));
        let mut copies = Vec::new();
        let mut copy = || {
            copies.clear();
            copies.extend(sources.iter().map(|source| source.clone() + 1.0));
            // A result that is dropped while still queued would never be computed.
            Ok(device.flush()?)
        };
        let [timings] = self.alternate([&mut copy])?;
        Ok((sources.len() * elements * 2 * size_of::<f32>()) as f64 / timings.ms())
    }

    /// `None` on the CPU backend, which has no pool.
    pub fn bytes_in_use(&self) -> Result<Option<u64>> {
        self.sync()?;
        Ok(self.device.memory_pool_usage().map(|it| it.bytes_in_use))
    }

    /// Bytes in use beyond an earlier reading.
    pub fn bytes_since(&self, before: Option<u64>) -> Result<Option<u64>> {
        let both = self.bytes_in_use()?.zip(before);
        let added = both.map(|(now, before)| now.checked_sub(before).context("memory use fell"));
        added.transpose()
    }
}

/// Casts a whole module, as one does for plain half precision.
pub struct Cast(pub DType);

impl ModuleMapper for Cast {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|weight| weight.cast(self.0).detach().require_grad())
    }
}
