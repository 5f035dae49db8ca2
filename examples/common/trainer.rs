//! The training loop.

use std::fs::File;
use std::io::Write;

use anyhow::{Result, anyhow, bail, ensure};
use burn::module::Module;
use burn::tensor::DType;
use burn_amp::{
    Cause, CheckpointWriter, DataParallel, Distributed, Divergence, Error, LossScaler,
    MixedPrecision, MixedPrecisionConfig, Schedule,
};

use super::batches::{Batches, derived_seed};
use super::flags::Mode;
use super::losses;
use super::optimizer;
use super::peak;
use super::plot::Plot;
use super::program::{say, without_panic};
use super::progress::Progress;
use super::replay;
use super::report::{Report, Results};
use super::resume::{Checkpoints, Place};
use super::signals::interrupted;
use super::stepper::Stepper;
use super::task::{Part, Task, evaluate, evaluate_in_train_mode, loss};
use super::{Flags, Hardware};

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

struct Run<'a, N: Module, T: Task<N>> {
    task: &'a T,
    hardware: &'a Hardware,
    flags: &'a Flags,
    stepper: Stepper<'a, N, T>,
    schedule: Schedule,
    batches: Batches,
    checkpoints: Option<Checkpoints>,
    /// Where this process took the run up.
    start: Place,
    steps: std::ops::Range<usize>,
}

/// What only the first rank writes while it trains.
struct Outputs {
    progress: Progress,
    plot: Option<Plot>,
    losses: Option<File>,
    peak_bytes: Option<u64>,
}

impl<'a, N: Module, T: Task<N>> Run<'a, N, T> {
    fn start(net: N, task: &'a T, hardware: &'a Hardware, flags: &'a Flags) -> Result<Self> {
        let model = MixedPrecisionConfig::new(flags.precision)
            .with_half_on_cpu(flags.half_on_cpu)
            .with_scaler(task.scaler(flags.scaler()))
            .init(net)?;
        let mut optim = optimizer::optimizer(flags, task.weight_decay())?;
        let (samples, devices) = (task.samples(Part::Train), hardware.count());
        let checkpoints = Checkpoints::open(flags, &hardware.devices)?;
        let mut start = Place::beginning(task.describe(), task.digests(), flags.seed);
        let flag = |name, is_set| format!("{} {name}", if is_set { "the flag" } else { "no" });
        let digests = start
            .digests
            .iter()
            .map(|(flag, digest)| format!("{flag} with the SHA-256 {digest}"));
        hardware.expect_alike([
            start.data.clone(),
            Vec::from_iter(digests).join(" and "),
            format!("--seed {}", flags.seed),
            format!(
                "--batch-size {} --accumulate {}",
                flags.batch_size, flags.accumulate
            ),
            flag("--sync-norm", task.sync_norm()),
            flag("--audit", flags.audit),
            match &checkpoints {
                Some(it) if it.exists => format!(
                    "a checkpoint to resume and --save-every {}",
                    flags.save_every
                ),
                Some(_) => format!(
                    "no checkpoint to resume and --save-every {}",
                    flags.save_every
                ),
                None => "no --checkpoint".into(),
            },
        ])?;

        let mut model = match flags.shard {
            true => Distributed::sharded(model, &hardware.world)?,
            false => Distributed::new(model, &hardware.world)?,
        };
        if let Some(checkpoints) = &checkpoints {
            checkpoints.resume(&mut start, samples, &mut model, &mut optim)?;
        }
        let first = steps_taken(model.scaler())?;
        let size = flags.step_size(devices);
        let batches = Batches::new(samples, size, flags.seed, (first, start.position));
        let by_epochs = batches.steps_in(flags.epochs.get());
        let steps = first..flags.steps.map_or(by_epochs, usize::from).max(first);
        let peak = flags.optimizer.learning_rate(task.learning_rate());
        hardware.expect_alike([format!("the steps {steps:?}")])?;

        say(format_args!(
            "training on {} in {}, with backend {} on {}{}",
            start.data,
            model.computes_in(),
            hardware.backend,
            hardware.adapter(),
            if devices > 1 {
                format!(", {devices} devices")
            } else {
                String::new()
            }
        ));
        if task.sync_norm() {
            hardware.world.sync_norms();
        }
        let dtype = match flags.mode {
            Mode::Master => model.computes_in().dtype(),
            Mode::Autocast => DType::F32,
        };
        Ok(Self {
            schedule: optimizer::schedule(flags, (peak, T::DECAY), steps.end, &model.report()?)?,
            stepper: Stepper::new(
                (DataParallel::new(model, &hardware.devices)?, optim),
                (task, dtype),
                hardware,
                flags,
            ),
            steps,
            task,
            hardware,
            flags,
            batches,
            checkpoints,
            start,
        })
    }

    fn finish(mut self) -> Result<()> {
        let (flags, is_first) = (self.flags, self.hardware.rank() == 0);
        let plot = flags
            .plot
            .as_deref()
            .filter(|_| is_first)
            .map(Plot::new)
            .transpose()?;
        let losses = flags.losses.as_deref().filter(|_| is_first);
        let losses = losses
            .map(|path| losses::open(path, self.steps.start, flags.resume))
            .transpose()?;
        let audit_findings = if flags.audit { self.audit()? } else { None };
        let place = (&self.hardware.devices[0], self.stepper.dtype);
        let before = (T::PRETRAINED && is_first)
            .then(|| evaluate(self.task, &N::valid(self.stepper.parts()?.0), place));
        let initial_test_loss = before.transpose()?.map(|it| it.test_loss);

        let mut outputs = Outputs {
            progress: Progress::new(self.steps.clone())?,
            plot,
            losses,
            peak_bytes: None,
        };
        let trained = self.run_steps(&mut outputs);
        let diverged =
            |error: &anyhow::Error| matches!(error.downcast_ref(), Some(Error::Diverged(_)));
        if trained.as_ref().err().is_none_or(diverged) {
            self.save()?;
        }
        let drawn = outputs.plot.map_or(Ok(()), Plot::draw);
        let was_interrupted = trained.map_err(|error| self.explained(error))?;
        drawn?;
        if let Some(checkpoints) = self.checkpoints.as_ref().filter(|_| was_interrupted) {
            bail!(
                "interrupted after {} steps, which are saved in {}. --resume continues the run",
                steps_taken(self.stepper.scaler())?,
                checkpoints.path.display()
            );
        }
        let checked = self.stepper.scaler().check();
        checked.map_err(|error| self.explained(error.into()))?;
        let (model, optim, replayed_steps) = self.stepper.into_parts();
        let report = model.report()?;
        ensure!(
            report.applied_steps() > 0,
            "all {} steps were skipped, so the model is untrained: {} for an overflow, and {} for a loss that was not finite",
            report.skipped_steps(),
            report.overflow_steps(),
            report.bad_loss_steps()
        );

        let state_bytes = model.master_bytes() + optim.optimizer().state_bytes();
        let norm_fallbacks = self.start.norm_fallbacks + self.task.norm_fallbacks(&model);
        let Some((model, optim)) = model.gather(&optim)? else {
            return Ok(());
        };
        self.task.keep(model.finish()?)?;
        let model = model.valid();
        let average = flags
            .ema
            .map(|_| evaluate(self.task, &*optim.average_of(&model)?, place));
        let sharing = if self.task.sync_norm() {
            self.hardware.count()
        } else {
            1
        };
        let size = flags.batch_size.get().saturating_mul(sharing);
        let in_training =
            T::TESTS_TRAIN_MODE.then(|| evaluate_in_train_mode(self.task, &*model, place, size));
        let results = Results {
            train_mode_test_loss: in_training.transpose()?.map(|it| it.test_loss),
            evaluation: evaluate(self.task, &*model, place)?,
            initial_test_loss,
            ema_test_loss: average.transpose()?.map(|it| it.test_loss),
            learning_rate: self.schedule.last_rate()?,
            replayed_steps,
            norm_fallbacks,
            audit_findings,
            state_bytes,
            peak_bytes: outputs.peak_bytes,
        };
        self.task.show(&model, &self.hardware.devices[0])?;
        Report::new(
            (self.hardware, flags.mode),
            &model,
            &outputs.progress,
            results,
        )?
        .print(flags.json)
    }

    /// The samples of each micro-batch of a step.
    fn parts_of(&mut self, step: usize) -> Vec<(usize, Vec<usize>)> {
        let chunks = self.batches.at(step).chunks(self.flags.batch_size.get());
        chunks.map(|samples| (step, samples.to_vec())).collect()
    }

    fn audit(&mut self) -> Result<Option<usize>> {
        let (_, samples) = self.parts_of(self.steps.start).remove(0);
        let (task, dtype) = (self.task, self.stepper.dtype);
        let loss_of = |model: &MixedPrecision<N>| {
            loss(task, &**model, (&model.devices()[0], dtype), &samples, None)
        };
        let (model, optim) = self.stepper.parts()?;
        model
            .gather(optim)?
            .map(|(model, _)| replay::audit(&model, loss_of))
            .transpose()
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
        let gathered = self
            .stepper
            .parts()
            .map(|(model, optim)| model.gather(optim));
        let Ok(Ok(Some((model, _)))) = gathered else {
            return error;
        };
        let steps = steps.map(|step| (step as usize - 1).max(self.steps.start));
        let batches = steps
            .into_iter()
            .flat_map(|step| self.parts_of(step))
            .collect();
        let found = replay::diagnosis(&model, batches, |model, step, samples| {
            loss(
                self.task,
                &**model,
                (&model.devices()[0], self.stepper.dtype),
                samples,
                self.flags.corruption(step),
            )
        });
        anyhow!("{error}\n{found}")
    }

    /// Returns whether a signal has stopped it.
    fn run_steps(&mut self, outputs: &mut Outputs) -> Result<bool> {
        // The first step also has autotune's trials. A replay has no launches to read the pool at.
        let measured = self.steps.start + usize::from(self.steps.len() > 1 && !self.flags.capture);
        for step in self.steps.clone() {
            let seed = derived_seed(!self.flags.seed, step) ^ (self.hardware.rank() as u64) << 40;
            self.hardware.devices[0].seed(seed);
            let (samples, corruption) = (self.batches.at(step), self.flags.corruption(step));
            let mut take = || self.stepper.step(samples, corruption, &mut self.schedule);
            let loss = if step == measured {
                let (loss, bytes) =
                    peak::measure(&self.hardware.world.device(), &self.hardware.devices, take)?;
                outputs.peak_bytes = bytes;
                loss
            } else {
                take()?
            };
            let scaler = self.stepper.scaler();
            if let Some(plot) = &mut outputs.plot {
                plot.add(step, &loss, scaler.report()?)?;
            }
            if let Some(file) = &mut outputs.losses {
                let loss = loss.clone().try_into_scalar::<f32>()?;
                let report = scaler.report()?;
                let is_applied = report.last_applied_step() == Some(step as u64 + 1);
                let rate = self.schedule.last_rate()?.filter(|_| is_applied);
                file.write_all(losses::line(step, samples, loss, rate)?.as_bytes())?;
            }
            outputs.progress.step(loss, samples.len(), scaler)?;
            match &self.checkpoints {
                Some(_) if self.hardware.anywhere(interrupted())? => return Ok(true),
                Some(_) if (step + 1) % self.flags.save_every == 0 => {
                    scaler.check()?;
                    self.save()?;
                }
                _ => {}
            }
        }
        Ok(false)
    }

    fn save(&mut self) -> Result<()> {
        let Some(checkpoints) = &self.checkpoints else {
            return Ok(());
        };
        let (model, optim) = self.stepper.parts()?;
        let scaler = model.scaler();
        if self.hardware.rank() == 0 {
            checkpoints.before_saving(matches!(scaler.check(), Err(Error::Diverged(_))))?;
        }
        // The steps after a divergence were not taken, so the scaler's count is the one to go by.
        let place = Place {
            position: self.batches.position(steps_taken(scaler)?),
            norm_fallbacks: self.start.norm_fallbacks + self.task.norm_fallbacks(model),
            ..self.start.clone()
        };
        let writer = match self.task.saves_frozen_weights() {
            true => CheckpointWriter::new().part("model", model),
            false => CheckpointWriter::new().part_without_frozen("model", model),
        };
        Ok(writer
            .part("optimizer", optim)
            .save(&checkpoints.path, &place)?)
    }
}

fn steps_taken(scaler: &LossScaler) -> Result<usize> {
    let report = scaler.report()?;
    Ok((report.applied_steps() + report.skipped_steps()).try_into()?)
}
