//! Each other feature as a program calls it, beside the least that its work could take.

use std::io::Write;
use std::time::Instant;

use anyhow::{Result, ensure};
use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::module::{Module, ModuleVisitor, Param};
use burn::nn::transformer::TransformerEncoderConfig;
use burn::tensor::{DType, Device, Tensor, TensorData};
use burn::train::{InferenceStep, RegressionOutput, SupervisedTraining, TrainOutput, TrainStep};
use burn_amp::{
    DataParallel, FusedAdamWConfig, LossScalerConfig, MixedPrecision, MixedPrecisionConfig,
    Precision,
};
use serde_json::{Value, json};

use super::LEARNING_RATE;
use super::common::{Bench, Timings, median, rounded};
use super::encoder::Encoder;
use super::silent::Silent;

const ROWS: usize = 4;
const LENGTH: usize = 8;
const WIDTH: usize = 64;
/// In one run of `Learner`, beyond those of a shorter one.
const LEARNER_STEPS: usize = 14;

#[derive(Module, Debug)]
struct Net {
    encoder: Encoder,
    /// Its type is that of the inputs.
    shift: Param<Tensor<1>>,
}

impl Net {
    fn regress(&self, x: Tensor<3>) -> RegressionOutput {
        let output = self
            .encoder
            .forward(x.clone().cast(self.shift.dtype()) + self.shift.val().unsqueeze());
        let [output, target] = [output.cast(DType::F32), x].map(|it| it.flatten::<2>(0, 1));
        RegressionOutput::new(
            (output.clone() - target.clone()).square().mean(),
            output,
            target,
        )
    }
}

impl TrainStep for Net {
    type Input = Tensor<3>;
    type Output = RegressionOutput;

    fn step(&self, x: Tensor<3>) -> TrainOutput<RegressionOutput> {
        let item = self.regress(x);
        TrainOutput::new(self, burn_amp::scaled(item.loss.clone()).backward(), item)
    }
}

impl InferenceStep for Net {
    type Input = Tensor<3>;
    type Output = RegressionOutput;

    fn step(&self, x: Tensor<3>) -> RegressionOutput {
        self.regress(x)
    }
}

fn batch(rows: usize, device: &Device) -> Tensor<3> {
    let values = (0..rows * LENGTH * WIDTH).map(|at| (at as f32).sin());
    Tensor::from_data(
        TensorData::new(values.collect(), [rows, LENGTH, WIDTH]),
        device,
    )
}

#[derive(Clone)]
struct Rows;

impl Batcher<usize, Tensor<3>> for Rows {
    fn batch(&self, rows: Vec<usize>, device: &Device) -> Tensor<3> {
        batch(rows.len(), device)
    }
}

/// The sum of the squares of all weights.
#[derive(Default)]
struct Penalty(Vec<Tensor<1>>);

impl ModuleVisitor for Penalty {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.0.push(param.val().cast(DType::F32).square().sum());
    }
}

fn penalty(net: &Net) -> Tensor<1> {
    let mut penalty = Penalty::default();
    net.visit(&mut penalty);
    Tensor::cat(penalty.0, 0).sum() * 1e-4
}

/// A loop of steps on the loss that `loss_of` gives.
fn stepping(
    mut model: MixedPrecision<Net>,
    loss_of: impl Fn(&MixedPrecision<Net>) -> Tensor<1>,
) -> impl FnMut() -> Result<()> {
    let mut optim = FusedAdamWConfig::new().init();
    move || Ok(model.step(&mut optim, LEARNING_RATE, model.backward(loss_of(&model)))?)
}

/// What one more step adds to a run of `Learner`, in milliseconds.
fn learner_step(bench: &Bench, model: &dyn Fn() -> Result<MixedPrecision<Net>>) -> Result<f64> {
    let run = |steps: usize| -> Result<f64> {
        let loader = |steps: usize| {
            let builder = DataLoaderBuilder::new(Rows)
                .batch_size(ROWS)
                .set_device(bench.device.clone());
            builder.build(InMemDataset::new(vec![0; steps * ROWS]))
        };
        let folder = tempfile::tempdir()?;
        let training = SupervisedTraining::new(folder.path(), loader(steps), loader(1))
            .with_application_logger(None);
        let (model, started) = (model()?.stopping(training.interrupter()), Instant::now());
        let result = training
            .renderer(Box::new(Silent))
            .launch(model.learner(FusedAdamWConfig::new().init(), LEARNING_RATE));
        ensure!(
            result.model.report()?.applied_steps() == steps as u64,
            "a timed step was skipped"
        );
        Ok(started.elapsed().as_secs_f64() * 1e3)
    };
    run(2)?;
    let rounds =
        (0..bench.rounds).map(|_| Ok((run(2 + LEARNER_STEPS)? - run(2)?) / LEARNER_STEPS as f64));
    Ok(median(rounds.collect::<Result<_>>()?))
}

pub fn measure(bench: &Bench, layers: usize) -> Result<Value> {
    let device = &bench.device;
    let model = || {
        let sizes = TransformerEncoderConfig::new(WIDTH, 4 * WIDTH, 4, layers).with_dropout(0.0);
        let (encoder, shift) = (
            Encoder::new(&sizes, device),
            Param::from_tensor(Tensor::zeros([WIDTH], device)),
        );
        let config = MixedPrecisionConfig::new(Precision::F16)
            .with_scaler(LossScalerConfig::new().with_init_scale(256.0));
        Ok(config.init(Net { encoder, shift })?)
    };
    let loss = |model: &MixedPrecision<Net>| model.regress(batch(ROWS, &model.shift.device())).loss;
    let parameters = model()?.num_params();
    let mut figures = json!({ "layers": layers, "parameters": parameters });
    let mut note = |name: &str, [ours, least]: [f64; 2]| {
        figures[name] = json!({ "ms": rounded(ours), "least_ms": rounded(least), "ratio": rounded(ours / least) });
    };
    let ms = |timings: [Timings; 2]| timings.map(|it| it.ms());

    let mut plain = stepping(model()?, loss);
    let [step] = bench.alternate([&mut plain])?;
    note("learner", [learner_step(bench, &model)?, step.ms()]);

    let mut parallel = DataParallel::new(model()?, &[device.clone(), device.clone()])?;
    let mut optim = FusedAdamWConfig::new().init();
    let mut on_two = || {
        let (grads, _) = parallel.backward(2 * ROWS, |replica| {
            Ok(replica.backward(replica.regress(batch(ROWS, replica.device())).loss, ROWS)?)
        })?;
        Ok(parallel.step(&mut optim, LEARNING_RATE, grads)?)
    };
    note(
        "two_devices",
        ms(bench.alternate([&mut on_two, &mut || plain().and_then(|()| plain())])?),
    );

    let mut of_masters = stepping(model()?, |model| loss(model) + penalty(&model.masters()));
    let mut of_copy = stepping(model()?, |model| loss(model) + penalty(model));
    note(
        "penalty",
        ms(bench.alternate([&mut of_masters, &mut of_copy])?),
    );

    let (mut saved, mut optim, folder) = (
        model()?,
        FusedAdamWConfig::new().init(),
        tempfile::tempdir()?,
    );
    saved.step(&mut optim, LEARNING_RATE, saved.backward(loss(&saved)))?;
    let mut audit = || Ok(saved.audit(loss).map(drop)?);
    note("audit", ms(bench.alternate([&mut audit, &mut plain])?));

    // The weights and two moments, as one tensor and one write.
    let ([path, bare], inner) = (
        ["run", "bare"].map(|it| folder.path().join(it)),
        device.clone().inner(),
    );
    let all = Tensor::<1>::ones([3 * parameters], &inner);
    let mut write = || {
        let mut file = std::fs::File::create(&bare)?;
        file.write_all(all.to_data().as_bytes())?;
        Ok(file.sync_all()?)
    };
    note(
        "save",
        ms(bench.alternate([
            &mut || Ok(saved.save_checkpoint(&path, &optim, &())?),
            &mut write,
        ])?),
    );
    // The moments go to the device in the next update, so each side ends with one.
    let (mut other, mut its_optim) = (model()?, FusedAdamWConfig::new().init());
    let [grads, its_grads] = [&saved, &other].map(|it| it.backward(loss(it)));
    let mut load = || {
        saved.load_checkpoint::<()>(&path, &mut optim)?;
        Ok(saved.step(&mut optim, LEARNING_RATE, grads.clone())?)
    };
    let mut read = || {
        let data = TensorData::from_bytes_vec(std::fs::read(&bare)?, [3 * parameters], DType::F32);
        Tensor::<1>::from_data(data, &inner).device().sync()?;
        Ok(other.step(&mut its_optim, LEARNING_RATE, its_grads.clone())?)
    };
    note("load", ms(bench.alternate([&mut load, &mut read])?));
    Ok(figures)
}
