//! Burn's `Learner`, and a loop of one's own with two optimizers.

use std::path::Path;

use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::lr_scheduler::exponential::ExponentialLrSchedulerConfig;
use burn::lr_scheduler::module_lr_scheduler::{
    ModuleLearningRate, ModuleLrScheduler, ModuleLrSchedulerConfig,
};
use burn::module::{Module, ModuleMapper, Param, ParamGroup};
use burn::nn::LinearConfig;
use burn::optim::{GradientsParams, ModuleOptimizer, RmsPropConfig, SgdConfig};
use burn::store::ModuleRecord;
use burn::tensor::{DType, Device, Tensor};
use burn::train::*;
use burn_amp::*;
use burn_safe_norm::BatchNorm;

use super::harness::{assert_says, local_device_sets, logged_up_to};
use super::norm::{layer, statistics};
use super::programs::{Run, program};
use super::support::*;

/// The gradient of its weight is the batch's one number.
#[derive(Module, Debug)]
struct Slope {
    weight: Param<Tensor<1>>,
    norm: BatchNorm,
    frozen: Option<Param<Tensor<1>>>,
}

impl LossStep for Slope {
    type Input = Tensor<1>;
    type Output = RegressionOutput;

    fn loss(&self, slope: Tensor<1>) -> (Tensor<1>, RegressionOutput) {
        let _ = self
            .norm
            .forward(slope.clone().repeat_dim(0, 2).unsqueeze_dim::<2>(1));
        let loss = self.weight.val().cast(DType::F32) * slope;
        let shown = loss.clone().unsqueeze::<2>();
        (
            loss.clone(),
            RegressionOutput::new(loss, shown.clone(), shown),
        )
    }
}

#[derive(Clone)]
struct Numbers;

impl Batcher<f32, Tensor<1>> for Numbers {
    fn batch(&self, items: Vec<f32>, device: &Device) -> Tensor<1> {
        vector(&items, device)
    }
}

fn wrapped(device: &Device) -> MixedPrecision<Slope> {
    let (weight, norm) = (Param::from_tensor(vector(&[0.0], device)), layer(1, device));
    wrap(
        Slope {
            weight,
            norm,
            frozen: None,
        },
        classic().with_patience(Some(3)),
    )
}

type Training = SupervisedTraining<Supervised<Slope>>;

fn learn(
    slopes: &[f32],
    (device, folder): (&Device, &Path),
    adjust: impl FnOnce(Training) -> Training,
) -> LearningResult<Supervised<Slope>> {
    learn_at(|_| 1.0.into(), slopes, (device, folder), adjust)
}

fn learn_at(
    rates: impl FnOnce(&Supervised<Slope>) -> ModuleLrScheduler,
    slopes: &[f32],
    (device, folder): (&Device, &Path),
    adjust: impl FnOnce(Training) -> Training,
) -> LearningResult<Supervised<Slope>> {
    let loader = |items: &[f32]| {
        let builder = DataLoaderBuilder::new(Numbers)
            .batch_size(1)
            .set_device(device.clone());
        builder.build(InMemDataset::new(items.to_vec()))
    };
    let training = SupervisedTraining::new(folder, loader(slopes), loader(&[1.0]));
    let model = wrapped(device).stopping(training.interrupter());
    let training = training
        .metrics((FiniteLossMetric::new(),))
        .metric_train_numeric(ScalerMetric::loss_scale(&model))
        .metric_train_numeric(ScalerMetric::skipped_steps(&model))
        .metric_train_numeric(ScalerMetric::grad_norm(&model))
        .with_application_logger(None)
        .renderer(Box::new(renderer::CliMetricsRenderer::new()))
        .with_default_checkpointers();
    let rates = rates(&model);
    let result = adjust(training).launch(Learner::new(model, SgdConfig::new().init(), rates));
    assert!(result.error.is_none(), "{:?}", result.error);
    result
}

/// The weight, the scale and the skipped steps.
fn outcome(result: &LearningResult<Supervised<Slope>>) -> (f32, f32, u64) {
    let report = result.model.report().unwrap();
    (
        values(result.model.masters().weight.val())[0],
        report.scale(),
        report.skipped_steps(),
    )
}

#[test]
fn it_skips_bad_steps_logs_its_metrics_and_resumes_with_its_scale() {
    for device in devices().chain([cpu().amp(Precision::F16).unwrap()]) {
        let folder = tempfile::tempdir().unwrap();
        let (slopes, place) = ([1.0, f32::NAN, 1e38, 2.0], (&device, folder.path()));
        assert_eq!(outcome(&learn(&slopes, place, |it| it)), (-3.0, 512.0, 2));

        let log = |name: &str| -> Vec<f64> {
            let text =
                std::fs::read_to_string(folder.path().join(format!("train/epoch-1/{name}.log")));
            let number = |line: &str| line.split(',').next().unwrap().parse().unwrap();
            text.unwrap().lines().map(number).collect()
        };
        // The last of each is the epoch's.
        assert_eq!(log("Loss_Scale"), [1024.0, 1024.0, 512.0, 512.0, 512.0]);
        assert_eq!(log("Skipped_Steps"), [0.0, 1.0, 2.0, 2.0, 2.0]);
        assert_eq!(log("Gradient_Norm"), [1.0, 2.0, 1.5]);
        assert!(log("Loss").len() == 4 && log("Loss").iter().all(|it| it.is_finite()));

        let resumed = learn(&[4.0], place, |it| it.checkpoint(1).num_epochs(2));
        assert_eq!(outcome(&resumed), (-7.0, 512.0, 2));
    }
}

#[test]
fn a_schedule_can_follow_the_applied_steps_also_across_a_checkpoint() {
    let halving = |model: &Supervised<Slope>| {
        let schedule = ModuleLrSchedulerConfig::new(0.125.into());
        let own = ExponentialLrSchedulerConfig::new(1.0, 0.5);
        model.on_applied_steps(
            schedule
                .with_group(ParamGroup::from_path("weight"), own)
                .init()
                .unwrap(),
        )
    };
    for device in devices() {
        let folder = tempfile::tempdir().unwrap();
        let place = (&device, folder.path());
        let first = learn_at(
            halving,
            &[1.0, f32::NAN, f32::NAN, 1.0, f32::NAN],
            place,
            |it| it,
        );
        assert_eq!(outcome(&first).0, -1.5);
        let resumed = learn_at(halving, &[1.0], place, |it| it.checkpoint(1).num_epochs(2));
        assert_eq!(outcome(&resumed).0, -1.75);
    }
}

#[test]
fn one_bad_batch_skips_its_whole_window_and_every_device() {
    let slopes = [1.0, 2.0, f32::NAN, 4.0, 8.0, 100.0, 16.0, 32.0];
    for devices in local_device_sets(2) {
        let folder = tempfile::tempdir().unwrap();
        let place = (&devices[0], folder.path());
        let accumulated = learn(&slopes, place, |it| it.grads_accumulation(2));
        assert_eq!(outcome(&accumulated), (-51.0, 512.0, 2));

        for optim in [
            MultiDeviceOptim::OptimMainDevice,
            MultiDeviceOptim::OptimSharded,
        ] {
            // Each device has half of the list, so the pairs are (1, 8), (2, 100), (NaN, 16), (4, 32).
            let strategy = ExecutionStrategy::multi(devices.clone(), optim);
            let result = learn(&slopes, place, |it| {
                it.with_training_strategy(strategy.into())
            });
            assert_eq!(outcome(&result), (-45.0, 512.0, 2));
            assert!(statistics(&result.model.finish().unwrap().norm)[0] > 1.0);
        }
    }
}

#[test]
fn divergence_stops_the_run_and_the_model_has_the_last_good_weights_and_the_error() {
    for device in devices() {
        let folder = tempfile::tempdir().unwrap();
        let slopes = [1.0, f32::NAN, f32::NAN, f32::NAN, 5.0];
        let result = learn(&slopes, (&device, folder.path()), |it| it.num_epochs(9));
        assert_eq!(outcome(&result), (-1.0, 1024.0, 3));
        assert!(matches!(result.model.finish(), Err(Error::Diverged(it)) if it.step() == 4));
        assert!(
            result
                .interrupted
                .unwrap()
                .reason
                .unwrap()
                .contains("diverged at step 4")
        );
    }
}

#[test]
fn a_run_that_learner_itself_stops_does_not_finish_well() {
    let interrupter = Interrupter::new();
    let model = wrapped(&cpu()).stopping(interrupter.clone());
    interrupter.fail(burn::data::dataset::DatasetError::new(
        std::io::Error::other("no disk"),
    ));
    let error = model.finish().unwrap_err();
    assert!(
        matches!(error, Error::Learner { .. }) && error.to_string().contains("no disk"),
        "{error}"
    );
}

/// A module with a `TrainStep` of its own, which does not scale its loss. It may have its own `optimize` too.
macro_rules! with_train_step {
    ($name:ident $(, $optimize:item)?) => {
        #[derive(Module, Debug)]
        struct $name {
            weights: Weights,
        }

        impl InferenceStep for $name {
            type Input = Tensor<1>;
            type Output = RegressionOutput;

            fn step(&self, slope: Tensor<1>) -> RegressionOutput {
                let loss = self.weights.sum() * slope;
                let shown = loss.clone().unsqueeze::<2>();
                RegressionOutput::new(loss, shown.clone(), shown)
            }
        }

        impl TrainStep for $name {
            type Input = Tensor<1>;
            type Output = RegressionOutput;

            fn step(&self, slope: Tensor<1>) -> TrainOutput<RegressionOutput> {
                let item = InferenceStep::step(self, slope);
                TrainOutput::new(self, item.loss.backward(), item)
            }

            $($optimize)?
        }
    };
}

with_train_step!(Unchanged);
with_train_step!(
    Clipped,
    fn optimize(
        self,
        optim: &mut ModuleOptimizer,
        rates: ModuleLearningRate,
        grads: GradientsParams,
    ) -> Self {
        optim.step(rates, self, grads).map(&mut Clip)
    }
);

struct Clip;

impl ModuleMapper for Clip {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|weight| weight.clamp(-0.1, 0.1).detach().require_grad())
    }
}

fn quiet<M>(slopes: &[f32], device: &Device, folder: &Path) -> SupervisedTraining<M>
where
    M: LearnerModel + TrainStep<Input = Tensor<1>> + InferenceStep<Input = Tensor<1>>,
{
    let loader = |items: &[f32]| {
        let builder = DataLoaderBuilder::new(Numbers)
            .batch_size(1)
            .set_device(device.clone());
        builder.build(InMemDataset::new(items.to_vec()))
    };
    SupervisedTraining::new(folder, loader(slopes), loader(&[1.0]))
        .with_application_logger(None)
        .renderer(Box::new(renderer::CliMetricsRenderer::new()))
}

#[test]
fn an_unchanged_train_step_trains_in_bf16_and_f32_and_is_an_error_in_f16() {
    for precision in [Precision::Bf16, Precision::F32, Precision::F16] {
        let folder = tempfile::tempdir().unwrap();
        let training = quiet(&[1.0, f32::NAN, 2.0], &cpu(), folder.path());
        let weights = Weights::new(&[&[0.0]], &cpu());
        let model = in_half(precision).init(Unchanged { weights }).unwrap();
        let learner = model
            .stopping(training.interrupter())
            .learner(FusedSgdConfig::new().init(), 1.0);
        let model = training.launch(learner).model;
        match model.finish() {
            Ok(net) => assert!(precision != Precision::F16 && net.weights.values() == [[-3.0]]),
            Err(error) => {
                assert!(
                    precision == Precision::F16 && matches!(error, Error::Loss(_)),
                    "{error}"
                );
                assert_says(&error, &["scaled(loss).backward()"]);
            }
        }
    }
}

#[test]
fn a_train_step_with_its_own_update_is_refused() {
    let weights = Weights::new(&[&[0.05]], &cpu());
    let model = in_half(Precision::F32).init(Clipped { weights }).unwrap();
    let error = model.stopping(Interrupter::new()).finish().unwrap_err();
    assert!(matches!(error, Error::UnsupportedTraining(_)), "{error}");
}

/// It also pins the names by which the model knows `Learner`'s visitors: a frozen master on the host would be fetched for each.
#[test]
fn with_a_fused_optimizer_no_step_waits_for_the_device_or_asks_for_the_masters() {
    for count in [1, 2] {
        let folder = tempfile::tempdir().unwrap();
        let strategy =
            ExecutionStrategy::multi(gpus()[..count].to_vec(), MultiDeviceOptim::OptimMainDevice);
        let mut training = quiet(&[1.0; 120], &gpu(), folder.path()).grads_accumulation(2);
        if count > 1 {
            training = training.with_training_strategy(strategy.into());
        }
        let weight = Param::from_tensor(vector(&[0.0], &gpu()));
        let frozen = Some(Param::from_tensor(vector(&[1.0], &gpu())).no_grad());
        let config = in_half(Precision::F16)
            .with_scaler(modest())
            .with_frozen_on_host(true);
        let model = config
            .init(Slope {
                weight,
                norm: layer(1, &gpu()),
                frozen,
            })
            .unwrap();
        let learner = model
            .stopping(training.interrupter())
            .learner(FusedSgdConfig::new().init(), 0.125);
        let mut net = None;
        let lines = logged_up_to(log::Level::Trace, || {
            net = Some(training.launch(learner).model.finish().unwrap())
        });
        let count_of = |part: &str| lines.iter().filter(|it| it.contains(part)).count();
        assert!(
            count_of("waiting for the device") <= 2 && count_of("frozen weights") == 0,
            "{lines:?}"
        );
        assert_eq!(values(net.unwrap().weight.val()), [-15.0]);
    }
}

#[test]
fn a_checkpoint_with_another_kind_of_optimizer_stops_the_run() {
    let folder = tempfile::tempdir().unwrap();
    let start = |epochs| {
        let training = quiet(&[1.0], &cpu(), folder.path())
            .metrics((FiniteLossMetric::new(),))
            .with_default_checkpointers()
            .num_epochs(epochs);
        (wrapped(&cpu()).stopping(training.interrupter()), training)
    };
    let (model, training) = start(1);
    training
        .launch(model.learner(FusedAdamConfig::new().init(), 0.1))
        .model
        .finish()
        .unwrap();
    let (model, training) = start(2);
    let resumed = training
        .checkpoint(1)
        .launch(model.learner(FusedLionConfig::new().init(), 0.1));
    assert_says(
        &resumed.model.finish().unwrap_err(),
        &["another kind of optimizer"],
    );
}

#[test]
fn ddp_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let config = burn::backend::distributed::DistributedConfig {
        all_reduce_op: burn::backend::distributed::ReduceOperation::Mean,
    };
    let strategy = ExecutionStrategy::ddp(gpus()[..2].to_vec(), config);
    let result = learn(&[1.0; 4], (&gpu(), folder.path()), |it| {
        it.with_training_strategy(strategy.into())
    });
    assert_eq!(outcome(&result), (0.0, 1024.0, 0));
    assert!(
        result
            .model
            .finish()
            .unwrap_err()
            .to_string()
            .contains("DDP strategy is not supported")
    );
}

#[test]
fn a_learner_checkpoint_of_version_1_loads_whole() {
    let record = ModuleRecord::load("tests/fixtures/v1/supervised.bpk").unwrap();
    let model = wrapped(&cpu())
        .stopping(Interrupter::new())
        .load_record(record);
    let report = model.report().unwrap();
    assert_eq!(
        (
            report.scale(),
            report.applied_steps(),
            report.skipped_steps()
        ),
        (512.0, 2, 2)
    );
    assert_eq!(values(model.finish().unwrap().weight.val()), [-3.0]);
}

#[test]
fn the_example_trains_resumes_and_reports_a_divergence() {
    let folder = tempfile::tempdir().unwrap();
    let run = |flags: &str| {
        Run::of(program("learner", &format!("--backend cpu {flags} --folder")).arg(folder.path()))
    };
    let trained = run("--epochs 1");
    assert!(
        trained.out.contains("trained 4810 weights"),
        "{}",
        trained.err
    );
    let resumed = run("--epochs 2 --resume 1 --devices 2 --accumulate 2");
    assert!(
        resumed.out.contains("trained 4810 weights"),
        "{}",
        resumed.err
    );
    std::fs::remove_dir_all(folder.path()).unwrap();
    assert!(
        run("--corrupt-images 9999")
            .err
            .contains("training diverged at step 50")
    );
}

#[test]
fn a_wasserstein_gan_trains_with_two_optimizers_and_clipped_weights() {
    for device in devices() {
        let mut generator = wrap(Weights::new(&[&[0.0]], &device), LossScalerConfig::new());
        let mut critic = wrap(
            seeded(LinearConfig::new(1, 1).init(&device)),
            LossScalerConfig::new(),
        );
        let (mut critic_optim, mut generator_optim) =
            (RmsPropConfig::new().init(), FusedSgdConfig::new().init());
        let noise = critic.cast(vector(&[-0.5, 0.5], &device));
        for step in 0..120 {
            let score = |critic: &MixedPrecision<burn::nn::Linear>, x: Tensor<1>| {
                critic
                    .forward(x.unsqueeze_dim::<2>(1))
                    .cast(DType::F32)
                    .mean()
            };
            let fake = noise.clone() + generator.w[0].val();
            let loss = score(&critic, fake.clone().detach()) - score(&critic, noise.clone() + 2.0);
            critic
                .step(&mut critic_optim, 0.05, critic.backward(loss))
                .unwrap();
            critic = critic.map(&mut Clip);
            let grads = generator.backward(-score(&critic, fake));
            generator
                .step(&mut generator_optim, 1.0 - step as f64 / 120.0, grads)
                .unwrap();
        }
        assert_close(&generator.finish().unwrap().values()[0], &[2.0], 0.05);
        assert!(values(critic.finish().unwrap().weight.val())[0].abs() <= 0.1);
    }
}
