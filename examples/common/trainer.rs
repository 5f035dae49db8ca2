//! The training loop.

use anyhow::{Result, anyhow, bail};
use burn::module::Module;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::tensor::{DType, Device, Int, Tensor};
use burn_amp::{Cause, DataParallel, Divergence, Error, MixedPrecision, MixedPrecisionConfig};
use burn_safe_norm::SyncGroup;

use super::batches::{Batches, derived_seed};
use super::flags::{Corruption, Mode};
use super::optimizer::{LearningRate, Optimizer};
use super::plot::Plot;
use super::program::{say, without_panic};
use super::progress::Progress;
use super::replay;
use super::report::{Evaluation, Report, Results};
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

    /// The mean loss in f32.
    fn loss(&self, logits: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1> {
        let cross_entropy = CrossEntropyLossConfig::new().init(&logits.device());
        cross_entropy.forward(logits.cast(DType::F32), targets)
    }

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
    optim: Optimizer,
    rate: LearningRate,
    group: Option<SyncGroup>,
    batches: Batches,
    checkpoints: Option<Checkpoints>,
    /// Where this process took the run up.
    start: Place,
    steps: std::ops::Range<usize>,
}

impl<'a, N: Module, T: Task<N>> Run<'a, N, T> {
    fn start(net: N, task: &'a T, hardware: &'a Hardware, flags: &'a Flags) -> Result<Self> {
        let mut model = MixedPrecisionConfig::new(flags.precision)
            .with_scaler(flags.scaler())
            .init(net)?;
        let mut optim = Optimizer::new(flags)?;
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
        let steps = first..flags.steps.map_or(by_epochs, usize::from).max(first);
        let peak = flags.optimizer.learning_rate(task.learning_rate());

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
            rate: LearningRate::new(flags, peak, steps.end, &model.report()?)?,
            model: DataParallel::new(model, &hardware.devices)?,
            group: task
                .sync_norm()
                .then(|| SyncGroup::new(devices))
                .transpose()?,
            steps,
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
        let mut plot = self.flags.plot.as_deref().map(Plot::new).transpose()?;
        let audit_findings = self.flags.audit.then(|| self.audit()).transpose()?;
        let mut progress = Progress::new(self.steps.clone())?;
        let trained = self.run_steps(&mut progress, &mut plot);
        let diverged =
            |error: &anyhow::Error| matches!(error.downcast_ref(), Some(Error::Diverged(_)));
        if trained.as_ref().err().is_none_or(diverged) {
            self.save()?;
        }
        let drawn = plot.map_or(Ok(()), Plot::draw);
        trained.map_err(|error| self.explained(error)).and(drawn)?;
        if let Some(checkpoints) = self.checkpoints.as_ref().filter(|_| interrupted()) {
            bail!(
                "interrupted after {} steps, which are saved in {}. --resume continues the run",
                steps_taken(&self.model)?,
                checkpoints.path.display()
            );
        }
        self.model
            .finish()
            .map_err(|error| self.explained(error.into()))?;

        let (model, device) = (
            MixedPrecision::valid(&self.model),
            &self.hardware.devices[0],
        );
        let average = self
            .optim
            .average(&model)?
            .map(|it| self.evaluate(&it, device));
        let results = Results {
            evaluation: self.evaluate(&model, device)?,
            ema_test_loss: average.transpose()?.map(|it| it.test_loss),
            learning_rate: self.rate.of_last_applied_step(&model.report()?)?,
            norm_fallbacks: self.fallbacks(),
            audit_findings,
        };
        self.task.show(&model, device)?;
        Report::new((self.hardware, self.flags.mode), &model, &progress, results)?
            .print(self.flags.json)
    }

    /// The samples of each micro-batch of a step.
    fn parts_of(&mut self, step: usize) -> Vec<(usize, Vec<usize>)> {
        let chunks = self.batches.at(step).chunks(self.flags.batch_size.get());
        chunks.map(|samples| (step, samples.to_vec())).collect()
    }

    fn audit(&mut self) -> Result<usize> {
        let (_, samples) = self.parts_of(self.steps.start).remove(0);
        replay::audit(&self.model, |model| {
            loss::<N, T>(
                self.task,
                model,
                (&model.devices()[0], self.dtype()),
                &samples,
                None,
            )
        })
    }

    /// Adds the diagnosis to a divergence that has one.
    fn explained(&mut self, error: anyhow::Error) -> anyhow::Error {
        let has_one =
            |it: &Divergence| ![Cause::HugeGradient, Cause::WeightOverflow].contains(&it.cause());
        let steps = match error.downcast_ref() {
            Some(Error::Diverged(divergence)) if has_one(divergence) => {
                [divergence.first_step(), divergence.step()]
            }
            _ => return error,
        };
        let steps = steps.map(|step| (step as usize - 1).max(self.steps.start));
        let batches = steps
            .into_iter()
            .flat_map(|step| self.parts_of(step))
            .collect();
        let found = replay::diagnosis(&self.model, batches, |model, step, samples| {
            loss::<N, T>(
                self.task,
                model,
                (&model.devices()[0], self.dtype()),
                samples,
                self.flags.corruption(step),
            )
        });
        anyhow!("{error}\n{found}")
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
            let mut share = Tensor::zeros([1], (&devices[rank], DType::F32));

            let chunks = indices.chunks(flags.batch_size.get());
            for own in chunks.skip(rank).step_by(devices.len()) {
                let loss =
                    loss::<N, T>(task, replica, (&device, dtype), own, flags.corruption(step));
                replica.backward(loss.clone(), own.len())?;
                share = share + loss.inner() * (own.len() as f64 / indices.len() as f64);
            }
            guard.map(|guard| guard.finish()).transpose()?;
            Ok(share)
        })?;
        match &mut self.rate.schedule {
            Some(schedule) => self.optim.step(&mut self.model, schedule, grads)?,
            None => self
                .optim
                .step(&mut self.model, self.rate.at(step), grads)?,
        }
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
        Ok(self.optim.save(&self.model, &checkpoints.path, &place)?)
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

/// The mean loss of some training samples.
fn loss<N, T: Task<N>>(
    task: &T,
    net: &N,
    (device, dtype): (&Device, DType),
    indices: &[usize],
    corruption: Option<Corruption>,
) -> Tensor<1> {
    let batch = Batch {
        part: Part::Train,
        indices,
        device,
        dtype,
        corrupt: corruption == Some(Corruption::Loss),
    };
    let (logits, targets) = task.predict(net, batch);
    let loss = task.loss(logits, targets);
    match corruption {
        // The logarithm's slope at zero is infinite, and the clamp multiplies that by zero.
        Some(Corruption::Gradient) => loss.clone() + (loss * 0.0).log().clamp_min(0.0),
        Some(Corruption::Spike) => loss * 1000.0,
        _ => loss,
    }
}

fn steps_taken<N: Module>(model: &MixedPrecision<N>) -> Result<usize> {
    let report = model.report()?;
    Ok((report.applied_steps() + report.skipped_steps()).try_into()?)
}
