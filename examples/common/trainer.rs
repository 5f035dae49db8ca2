//! The training loop.

use std::f64::consts::PI;

use anyhow::{Result, bail};
use burn::module::Module;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::tensor::{DType, Device, Int, Tensor};
use burn_amp::{DataParallel, Error, FusedOptimizer, MixedPrecision, MixedPrecisionConfig};
use burn_safe_norm::SyncGroup;

use super::batches::{Batches, derived_seed};
use super::flags::Mode;
use super::plot::Plot;
use super::program::{say, without_panic};
use super::progress::Progress;
use super::report::{Evaluation, Report};
use super::resume::{Checkpoints, Place};
use super::signals::interrupted;
use super::{Flags, Hardware};

#[derive(Clone, Copy)]
pub enum Part {
    Train,
    Test,
}

pub struct Batch<'a> {
    pub part: Part,
    pub indices: &'a [usize],
    pub device: &'a Device,
    /// The type of the weights.
    pub dtype: DType,
    /// It is to have NaN in it.
    pub corrupt: bool,
}

/// Data, and how a network `N` predicts classes from it.
pub trait Task<N>: Sync {
    /// The training data in a few words. A checkpoint resumes only where they are the same.
    fn describe(&self) -> String;
    fn samples(&self, part: Part) -> usize;
    /// For AdamW.
    fn learning_rate(&self) -> f64;
    /// Logits, and the right class for each row.
    fn predict(&self, net: &N, batch: Batch) -> (Tensor<2>, Tensor<1, Int>);

    fn sync_norm(&self) -> bool {
        false
    }

    fn norm_fallbacks(&self, _: &N) -> u64 {
        0
    }

    /// Prints what the trained network can do, before the report.
    fn show(&self, _: &N, _: &Device) -> Result<()> {
        Ok(())
    }
}

/// Trains `net`, which is on the first device, and prints the report.
pub fn train<N: Module>(
    net: N,
    task: &impl Task<N>,
    hardware: &Hardware,
    flags: &Flags,
) -> Result<()> {
    let run = || Run::start(net, task, hardware, flags)?.finish();
    without_panic(run).map_err(|error| hardware.explain(error))
}

struct Run<'a, N, T> {
    task: &'a T,
    hardware: &'a Hardware,
    flags: &'a Flags,
    model: DataParallel<N>,
    optim: FusedOptimizer,
    group: Option<SyncGroup>,
    batches: Batches,
    checkpoints: Option<Checkpoints>,
    /// Where this process took the run up.
    start: Place,
    steps: std::ops::Range<usize>,
}

impl<'a, N: Module, T: Task<N>> Run<'a, N, T> {
    fn start(net: N, task: &'a T, hardware: &'a Hardware, flags: &'a Flags) -> Result<Self> {
        let mut model = MixedPrecisionConfig::new(flags.precision).init(net)?;
        let mut optim = flags.optimizer.init();
        let (samples, devices) = (task.samples(Part::Train), hardware.devices.len());

        let checkpoints = Checkpoints::open(flags, &hardware.devices)?;
        let mut start = Place::beginning(task.describe(), flags.seed);
        if let Some(checkpoints) = &checkpoints {
            checkpoints.resume(&mut start, samples, &mut model, &mut optim)?;
        }
        let first = steps_taken(&model)?;
        let size = flags.step_size(devices);
        let batches = Batches::new(samples, size, flags.seed, (first, start.position));
        let by_epochs = batches.steps_in(flags.epochs.get());

        say(format_args!(
            "training on {} in {}, with backend {} on {}{}",
            start.data,
            flags.precision,
            hardware.backend,
            hardware.adapter(),
            if devices > 1 {
                format!(", {devices} devices")
            } else {
                String::new()
            }
        ));
        Ok(Self {
            model: DataParallel::new(model, &hardware.devices)?,
            group: task
                .sync_norm()
                .then(|| SyncGroup::new(devices))
                .transpose()?,
            steps: first..flags.steps.map_or(by_epochs, usize::from).max(first),
            task,
            hardware,
            flags,
            optim,
            batches,
            checkpoints,
            start,
        })
    }

    fn finish(mut self) -> Result<()> {
        let mut progress = Progress::new(self.steps.clone())?;
        let mut plot = self.flags.plot.as_deref().map(Plot::new).transpose()?;
        let trained = self.run_steps(&mut progress, &mut plot);
        let diverged =
            |error: &anyhow::Error| matches!(error.downcast_ref(), Some(Error::Diverged(_)));
        if trained.as_ref().err().is_none_or(diverged) {
            self.save()?;
        }
        let drawn = plot.map_or(Ok(()), Plot::draw);
        trained.and(drawn)?;
        if let Some(checkpoints) = self.checkpoints.as_ref().filter(|_| interrupted()) {
            bail!(
                "interrupted after {} steps, which are saved in {}. --resume continues the run",
                steps_taken(&self.model)?,
                checkpoints.path.display()
            );
        }
        self.model.finish()?;

        let (model, device) = (
            MixedPrecision::valid(&self.model),
            &self.hardware.devices[0],
        );
        let evaluation = self.evaluate(&model, device)?;
        self.task.show(&model, device)?;
        let setup = (self.hardware, self.flags.mode);
        Report::new(setup, &model, &progress, evaluation, self.fallbacks())?.print(self.flags.json)
    }

    fn run_steps(&mut self, progress: &mut Progress, plot: &mut Option<Plot>) -> Result<()> {
        for step in self.steps.clone() {
            let (losses, samples) = self.step(step)?;
            if let Some(plot) = plot {
                plot.add(step, &losses, self.model.report()?)?;
            }
            progress.step(losses, samples, self.model.scaler())?;
            match &self.checkpoints {
                Some(_) if interrupted() => break,
                Some(_) if (step + 1) % self.flags.save_every == 0 => {
                    self.model.scaler().check()?;
                    self.save()?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Returns each device's share of the mean loss, and the number of samples.
    fn step(&mut self, step: usize) -> Result<(Vec<Tensor<1>>, usize)> {
        let (task, flags, group, dtype) = (self.task, self.flags, &self.group, self.dtype());
        let (indices, devices) = (self.batches.at(step), &self.hardware.devices);
        devices[0].seed(derived_seed(!flags.seed, step));

        let (grads, losses) = self.model.backward(indices.len(), |replica| {
            let (rank, device) = (replica.rank(), replica.device().clone());
            let guard = group.as_ref().map(|group| group.enter(rank)).transpose()?;
            let cross_entropy = CrossEntropyLossConfig::new().init(&device);
            let mut share = Tensor::zeros([1], (&devices[rank], DType::F32));

            let chunks = indices.chunks(flags.batch_size.get());
            for own in chunks.skip(rank).step_by(devices.len()) {
                let (part, corrupt) = (Part::Train, flags.corrupts(step));
                let batch = Batch {
                    part,
                    indices: own,
                    device: &device,
                    dtype,
                    corrupt,
                };
                let (logits, targets) = task.predict(replica, batch);
                let loss = cross_entropy.forward(logits.cast(DType::F32), targets);
                replica.backward(loss.clone(), own.len())?;
                share = share + loss.inner() * (own.len() as f64 / indices.len() as f64);
            }
            guard.map(|guard| guard.finish()).transpose()?;
            Ok(share)
        })?;
        let cosine = (1.0 + (PI * step as f64 / self.steps.end as f64).cos()) / 2.0;
        let peak = self.flags.optimizer.learning_rate(task.learning_rate());
        self.model.step(&mut self.optim, peak * cosine, grads)?;
        Ok((losses, indices.len()))
    }

    fn dtype(&self) -> DType {
        match self.flags.mode {
            Mode::Master => self.flags.precision.dtype(),
            Mode::Autocast => DType::F32,
        }
    }

    fn fallbacks(&self) -> u64 {
        self.start.norm_fallbacks + self.task.norm_fallbacks(&self.model)
    }

    fn save(&self) -> Result<()> {
        let Some(checkpoints) = &self.checkpoints else {
            return Ok(());
        };
        checkpoints.before_saving(matches!(
            self.model.scaler().check(),
            Err(Error::Diverged(_))
        ))?;
        // The steps after a divergence were not taken, so the scaler's count is the one to go by.
        let place = Place {
            position: self.batches.position(steps_taken(&self.model)?),
            norm_fallbacks: self.fallbacks(),
            ..self.start.clone()
        };
        Ok(self
            .model
            .save_checkpoint(&checkpoints.path, &self.optim, &place)?)
    }

    fn evaluate(&self, net: &N, device: &Device) -> Result<Evaluation> {
        let cross_entropy = CrossEntropyLossConfig::new().init(device);
        let (mut loss, mut correct, mut rows) = (0.0, 0, 0);
        let all: Vec<_> = (0..self.task.samples(Part::Test)).collect();
        for indices in all.chunks(64) {
            let (part, dtype) = (Part::Test, self.dtype());
            let batch = Batch {
                part,
                indices,
                device,
                dtype,
                corrupt: false,
            };
            let (logits, targets) = self.task.predict(net, batch);
            let (logits, [count]) = (logits.cast(DType::F32), targets.dims());
            let hits = logits
                .clone()
                .argmax(1)
                .flatten(0, 1)
                .equal(targets.clone());
            correct += hits.int().sum().try_into_scalar::<u32>()?;
            loss += cross_entropy
                .forward(logits, targets)
                .try_into_scalar::<f64>()?
                * count as f64;
            rows += count;
        }
        Ok(Evaluation {
            test_loss: (loss / rows as f64) as f32,
            test_accuracy: correct as f32 / rows as f32,
        })
    }
}

fn steps_taken<N: Module>(model: &MixedPrecision<N>) -> Result<usize> {
    let report = model.report()?;
    Ok((report.applied_steps() + report.skipped_steps()).try_into()?)
}
