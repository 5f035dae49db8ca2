//! One table: every driver with every kind of optimizer. Each run has two optimizers, averages, schedules, clipping and unequal
//! micro-batches, and goes through a checkpoint. It must end where one device ends on whole batches, unbroken.

use std::path::Path;

use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::module::{Module, Param, ParamGroup};
use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdamWConfig, SgdConfig};
use burn::tensor::{DType, Device, Tensor};
use burn::train::*;
use burn_amp::*;

use super::harness::local_device_sets;
use super::support::*;

/// Each number is a sample. The third step is skipped, and in the fifth some ranks have nothing.
const BATCHES: [&[f32]; 6] = [
    &[1.0, -0.5, 2.0, 0.25, 1.5, -1.0, 0.75],
    &[0.5, 3.0, -0.25, 1.0],
    &[1.0, 0.5, f32::NAN],
    &[-2.0, 0.25, -1.0, -0.5, 1.0],
    &[1.5],
    &[0.25, 2.0, 1.0, -0.75, 0.5, 1.25],
];
/// The steps before the checkpoint.
const SAVED_AT: usize = 4;

#[derive(Module, Debug)]
pub struct Net {
    body: Param<Tensor<1>>,
    head: Param<Tensor<1>>,
}

impl Net {
    fn wrapped(device: &Device) -> MixedPrecision<Self> {
        let ramp = |len: usize| {
            let values: Vec<_> = (0..len).map(|at| 1.0 + (at % 16) as f32 / 16.0).collect();
            Param::from_tensor(vector(&values, device))
        };
        let net = Self {
            body: ramp(300),
            head: ramp(5),
        };
        wrap(net, modest().with_max_grad_norm(Some(0.05)))
    }

    /// The mean over `samples`.
    fn loss_over(&self, samples: &[f32]) -> Tensor<1> {
        let size = |param: &Param<Tensor<1>>| param.val().cast(DType::F32).square().mean();
        (size(&self.body) + size(&self.head) * 0.5) * vector(samples, &self.body.device()).mean()
    }

    fn numbers(&self) -> Vec<f32> {
        [values(self.body.val()), values(self.head.val())].concat()
    }
}

fn head() -> ParamGroup {
    ParamGroup::from_path("head")
}

fn rates() -> ModuleLrScheduler {
    LinearLrSchedulerConfig::new(0.1, 0.02, 5).init().unwrap()
}

pub trait AnyOptimizer: AmpOptimizer + CheckpointPart + Send + 'static {
    fn average(&self, net: &Net) -> Net;
}

impl<O> AnyOptimizer for Averaged<O>
where
    Self: AmpOptimizer + CheckpointPart + Send + 'static,
{
    fn average(&self, net: &Net) -> Net {
        self.average_of(net).unwrap()
    }
}

/// A column of the table.
pub trait Column {
    /// The last weights, and then their averages.
    fn train<O: AnyOptimizer>(&self, optim: impl Fn() -> O, path: &Path)
    -> Result<Vec<f32>, Error>;
}

/// Runs `column` with each kind of optimizer, and compares it with one `device`.
pub fn check(column: &impl Column, device: &Device, path: &Path, refuses_burns: bool) {
    fn row<O: AnyOptimizer>(
        name: &str,
        column: &impl Column,
        optim: impl Fn() -> O,
        device: &Device,
        path: &Path,
    ) -> Result<(), Error> {
        println!("with {name}");
        let mut whole = Run::new(Net::wrapped(device), &optim);
        for batch in BATCHES {
            let grads = whole.model.backward(whole.model.loss_over(batch));
            whole.step(grads, |model, optim, schedule, grads| {
                model.step(optim, schedule, grads)
            })?;
        }
        assert_eq!(whole.schedules[0].applied_steps()?, 5);
        let expected = whole.numbers(whole.model.finish()?);
        let start = Net::wrapped(device).masters().numbers();
        assert!(
            [0, 304]
                .iter()
                .all(|at| (expected[*at] - start[*at]).abs() > 2e-4),
            "{:?}",
            &expected[300..305]
        );
        // Compact moments round by their place, which sharding changes.
        let tolerance = if name.contains("compact") { 2e-3 } else { 1e-4 };
        assert_close(&column.train(optim, path)?, &expected, tolerance);
        Ok(())
    }
    let momentum = || Some(MomentumConfig::new());
    macro_rules! rows {
        ($($name:literal: $config:expr;)+) => {
            [$(row($name, column, || Averaged::new($config.init(), 0.5).unwrap(), device, path)),+]
        };
    }
    let fused = rows! {
        "SGD": FusedSgdConfig::new().with_momentum(momentum());
        "Adam": FusedAdamConfig::new().with_epsilon(0.01).with_amsgrad(true);
        "AdamW": FusedAdamWConfig::new().with_epsilon(0.01);
        "Lion": FusedLionConfig::new();
        "compact SGD": FusedSgdConfig::new().with_momentum(momentum()).with_compact_state(true);
        "compact AdamW": FusedAdamWConfig::new().with_epsilon(0.01).with_compact_state(true);
        "compact Lion": FusedLionConfig::new().with_compact_state(true);
    };
    fused.into_iter().for_each(Result::unwrap);
    let burns = rows! {
        "Burn's SGD": SgdConfig::new().with_momentum(momentum());
        "Burn's AdamW": AdamWConfig::new().with_epsilon(0.01);
    };
    for result in burns {
        match refuses_burns {
            true => assert!(matches!(result, Err(Error::Sharded(_))), "{result:?}"),
            false => result.unwrap(),
        }
    }
}

/// The first optimizer and schedule are the head's.
struct Run<D, O> {
    model: D,
    optims: [O; 2],
    schedules: [Schedule; 2],
}

impl<D: CheckpointPart, O: AnyOptimizer> Run<D, O> {
    fn new(model: D, optim: impl Fn() -> O) -> Self {
        Self {
            model,
            optims: [optim(), optim()],
            schedules: [(); 2].map(|()| Schedule::new(rates())),
        }
    }

    fn step(
        &mut self,
        mut grads: ScaledGradients,
        step: impl Fn(&mut D, &mut O, &mut Schedule, ScaledGradients) -> Result<(), Error>,
    ) -> Result<(), Error> {
        for (at, part) in [grads.split_off(&head()), grads].into_iter().enumerate() {
            step(
                &mut self.model,
                &mut self.optims[at],
                &mut self.schedules[at],
                part,
            )?;
        }
        Ok(())
    }

    fn resume_in(self, mut fresh: Self, path: &Path) -> Result<Self, Error> {
        let ([head, body], [first, second]) = (&self.optims, &self.schedules);
        let writer = CheckpointWriter::new()
            .part("model", &self.model)
            .part("head", head)
            .part("body", body);
        writer.part("1", first).part("2", second).save(path, &())?;
        let ([head, body], [first, second]) = (&mut fresh.optims, &mut fresh.schedules);
        let reader = CheckpointReader::new()
            .part("model", &mut fresh.model)
            .part("head", head)
            .part("body", body);
        reader.part("1", first).part("2", second).load::<()>(path)?;
        Ok(fresh)
    }

    fn numbers(&self, net: Net) -> Vec<f32> {
        let average = self.optims[1].average(&self.optims[0].average(&net));
        [net.numbers(), average.numbers()].concat()
    }
}

/// The loop is one text for all drivers. They differ in how they are built, and in how they get the gradients of a batch.
macro_rules! column {
    ($column:ty, |$this:ident| $driver:expr, |$model:ident, $batch:ident| $gradients:expr) => {
        impl Column for $column {
            fn train<O: AnyOptimizer>(
                &self,
                optim: impl Fn() -> O,
                path: &Path,
            ) -> Result<Vec<f32>, Error> {
                let $this = self;
                let mut run = Run::new($driver, &optim);
                for (step, $batch) in BATCHES.into_iter().enumerate() {
                    if step == SAVED_AT {
                        run = run.resume_in(Run::new($driver, &optim), path)?;
                    }
                    let $model = &mut run.model;
                    let grads = $gradients;
                    run.step(grads, |model, optim, schedule, grads| {
                        model.step(optim, schedule, grads)
                    })?;
                }
                Ok(run.numbers(run.model.finish()?))
            }
        }
    };
}

struct OneDevice(Device);

column!(OneDevice, |this| Net::wrapped(&this.0), |model, batch| {
    let mut grads = ScaledGradients::default();
    for part in batch.chunks(3) {
        grads.accumulate(model.backward(model.loss_over(part)).with_count(part.len()))?;
    }
    grads
});

pub struct Processes {
    pub world: World,
    pub sharded: bool,
}

impl Processes {
    fn model(&self) -> Result<Distributed<Net>, Error> {
        let wrap = if self.sharded {
            Distributed::sharded
        } else {
            Distributed::new
        };
        wrap(Net::wrapped(&self.world.device().autodiff()), &self.world)
    }
}

column!(Processes, |this| this.model()?, |model, batch| {
    let mut grads = ScaledGradients::default();
    for part in this.world.share(batch).chunks(2) {
        grads.accumulate(model.backward(model.loss_over(part), part.len()))?;
    }
    grads
});

/// Several devices in each of the processes.
pub struct Devices(pub Processes, pub Vec<Device>);

column!(
    Devices,
    |this| DataParallel::new(this.0.model()?, &this.1)?,
    |model, batch| {
        let own = this.0.world.share(batch);
        let (grads, _) = model.backward(own.len(), |replica| {
            for part in replica.share(own).chunks(2) {
                replica.backward(replica.loss_over(part), part.len())?;
            }
            Ok(())
        })?;
        grads
    }
);

/// Half of a step's batch, for one device or micro-batch. `Learner` sums those, so each has its share of the mean.
#[derive(Clone, Debug)]
pub struct Half {
    step: usize,
    side: usize,
}

#[derive(Clone)]
struct Halves;

impl Batcher<Half, Half> for Halves {
    fn batch(&self, mut items: Vec<Half>, _: &Device) -> Half {
        items.remove(0)
    }
}

impl InferenceStep for Net {
    type Input = Half;
    type Output = RegressionOutput;

    fn step(&self, Half { step, side }: Half) -> RegressionOutput {
        let batch = BATCHES[step];
        let share: f32 = batch.iter().skip(side).step_by(2).sum();
        let loss = self.loss_over(&[share / batch.len() as f32]);
        let shown = loss.clone().unsqueeze::<2>();
        RegressionOutput::new(loss, shown.clone(), shown)
    }
}

impl TrainStep for Net {
    type Input = Half;
    type Output = RegressionOutput;

    fn step(&self, half: Half) -> TrainOutput<RegressionOutput> {
        let item = InferenceStep::step(self, half);
        TrainOutput::new(self, scaled(item.loss.clone()).backward(), item)
    }
}

/// With accumulation on one device, or else on two.
struct UnderLearner(Vec<Device>);

impl Column for UnderLearner {
    fn train<O: AnyOptimizer>(
        &self,
        optim: impl Fn() -> O,
        path: &Path,
    ) -> Result<Vec<f32>, Error> {
        let (folder, mut numbers) = (
            tempfile::tempdir_in(path.parent().unwrap()).unwrap(),
            Vec::new(),
        );
        for (epoch, steps) in [(1, 0..SAVED_AT), (2, SAVED_AT..BATCHES.len())] {
            let mut halves: Vec<_> = steps
                .flat_map(|step| [0, 1].map(|side| Half { step, side }))
                .collect();
            if self.0.len() > 1 {
                // Each device gets one half of the list.
                halves.sort_by_key(|half| half.side);
            }
            let loader = |items: &[Half]| {
                let builder = DataLoaderBuilder::new(Halves)
                    .batch_size(1)
                    .set_device(self.0[0].clone());
                builder.build(InMemDataset::new(items.to_vec()))
            };
            let mut training =
                SupervisedTraining::new(folder.path(), loader(&halves), loader(&halves[..1]))
                    .metrics((FiniteLossMetric::new(),))
                    .with_application_logger(None)
                    .renderer(Box::new(renderer::CliMetricsRenderer::new()))
                    .with_default_checkpointers()
                    .num_epochs(epoch);
            training = match self.0.len() {
                1 => training.grads_accumulation(2),
                _ => training.with_training_strategy(
                    ExecutionStrategy::multi(self.0.clone(), MultiDeviceOptim::OptimMainDevice)
                        .into(),
                ),
            };
            if epoch > 1 {
                training = training.checkpoint(1);
            }
            let model = Net::wrapped(&self.0[0]).stopping(training.interrupter());
            let trained = training
                .launch(model.with_group(head(), optim()).learner(optim(), rates()))
                .model;
            numbers = [
                trained.finish()?.numbers(),
                trained.finish_averaged()?.numbers(),
            ]
            .concat();
        }
        Ok(numbers)
    }
}

fn check_here(column: &impl Column, device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    check(column, device, &folder.path().join("run"), false);
}

#[test]
fn one_device_takes_every_optimizer() {
    devices().for_each(|device| check_here(&OneDevice(device.clone()), &device));
}

#[test]
fn a_world_of_one_takes_every_optimizer_on_one_device_and_on_several() {
    for devices in local_device_sets(3) {
        let alone = |sharded| Processes {
            world: World::alone(&devices),
            sharded,
        };
        check_here(&alone(true), &devices[0]);
        check_here(&Devices(alone(false), devices.clone()), &devices[0]);
    }
}

#[test]
fn learner_takes_every_optimizer_on_one_device_and_on_two() {
    for devices in local_device_sets(2) {
        check_here(&UnderLearner(devices[..1].to_vec()), &devices[0]);
        check_here(&UnderLearner(devices.clone()), &devices[0]);
    }
}
