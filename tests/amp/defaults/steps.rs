//! The scale, spikes, clipping, accumulation and schedules.

use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::module::{Module, ParamGroup};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Initializer, LinearConfig};
use burn::optim::SgdConfig;
use burn::tensor::{DType, Device, Int, Tensor};
use burn::train::*;
use burn_amp::*;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::super::support::*;
use super::{sloped, unscaled};

#[test]
fn nan_gradients_on_one_step_in_a_hundred_do_not_cost_a_small_gradient_its_range() {
    for (device, steps) in devices().zip([3000, 2000]) {
        let mut model = wrap(
            Weights::new(&[&[0.0], &[0.0]], &device),
            LossScalerConfig::new(),
        );
        let config = FusedAdamWConfig::new().with_epsilon(1e-12);
        let mut optim = config.with_weight_decay(0.0).init();
        for step in 0..steps {
            // A NaN that is masked out of the loss is still in its gradient.
            let slope = if step % 100 == 99 { f32::NAN } else { 0.0 };
            let masked = model.w[1].val().cast(DType::F32) * vector(&[slope], &device);
            let masked = masked.mask_fill(Tensor::from_bool([true], &device), 0.0);
            let grads = model.backward(sloped(&model, &[-1e-8]) + masked);
            model.step(&mut optim, 1e-3, grads).unwrap();
        }
        let moved = model.finish().unwrap().values()[0][0];
        assert_close(&[moved], &[0.99e-3 * steps as f32], 0.005);
    }
}

#[test]
fn one_loss_that_is_a_million_times_too_large_is_skipped() {
    for (device, precision, steps) in [(cpu(), Precision::Bf16, 2000), (gpu(), Precision::F32, 200)]
    {
        let [calm, shaken] = [1.0, 1e6].map(|factor| {
            let mut model = in_half(precision)
                .init(Weights::new(&[&[0.0]], &device))
                .unwrap();
            let mut optim = FusedAdamWConfig::new().init();
            for step in 0..steps {
                let loss = (model.sum() - 5.0).square() * if step == 50 { factor } else { 1.0 };
                model.step(&mut optim, 0.01, model.backward(loss)).unwrap();
            }
            model.finish().unwrap().values()[0][0]
        });
        assert!(calm > 1.5);
        assert_close(&[shaken], &[calm], 0.01);
    }
}

#[test]
fn a_rare_task_with_large_gradients_trains_and_a_lasting_change_is_accepted() {
    for (device, kind) in setups() {
        let mut model = in_half(Precision::F32)
            .init(Weights::new(&[&[0.0]], &device))
            .unwrap();
        let mut optim = kind.sgd();
        let mut skipped_after = |slopes: &[f32]| {
            for slope in slopes {
                let grads = model.backward(sloped(&model, &[*slope]));
                optim.step(&mut model, 1e-9, grads).unwrap();
            }
            model.report().unwrap().skipped_steps()
        };
        assert_eq!(skipped_after(&[[1.0; 20].as_slice(), &[30.0]].concat()), 0);
        assert_eq!(skipped_after(&[1e6; 20]), 8);
    }
}

#[test]
fn under_autocast_a_backward_pass_without_a_scale_keeps_its_small_gradients() {
    for device in devices() {
        let [exact, ours] = [device.clone(), device.amp(Precision::F16).unwrap()].map(|device| {
            let head = LinearConfig::new(2, 256)
                .with_initializer(Initializer::Zeros)
                .init(&device);
            let logits = head.forward(Tensor::<2>::ones([64, 2], &device));
            let criterion = CrossEntropyLossConfig::new().init(&device);
            // As small as with 16,384 classes and 4,096 rows.
            let loss = criterion.forward(logits, Tensor::<1, Int>::zeros([64], &device)) / 4096.0;
            values(head.weight.grad(&loss.backward()).unwrap() * 1e6)
        });
        assert!(exact[1] > 0.9);
        assert_close(&ours, &exact, 2e-3);
    }
}

#[test]
fn the_parts_of_one_backward_pass_are_clipped_by_the_norm_of_the_whole() {
    for (device, kind) in setups() {
        let config = modest().with_max_grad_norm(Some(0.1));
        let mut model = wrap(Weights::new(&[&[0.0], &[0.0]], &device), config);
        let mut grads =
            model.backward(sloped(&model, &[0.3]) + model.w[1].val().cast(DType::F32) * 0.4);
        let first = grads.split_off(&ParamGroup::from_path("w.0"));
        for part in [first, grads] {
            kind.sgd().step(&mut model, 1.0, part).unwrap();
        }
        assert_close(
            &model.finish().unwrap().values().concat(),
            &[-0.06, -0.08],
            1e-4,
        );
    }
}

#[test]
fn micro_batches_with_unequal_counts_give_the_gradient_of_one_batch() {
    for device in devices() {
        let (mut model, mut grads) = (
            unscaled(Weights::new(&[&[0.0]], &device)),
            ScaledGradients::default(),
        );
        for (slope, tokens) in [(-0.5, 1), (0.5, 4)] {
            grads
                .accumulate(model.backward(sloped(&model, &[slope])).with_count(tokens))
                .unwrap();
        }
        model
            .step(&mut FusedSgdConfig::new().init(), 1.0, grads)
            .unwrap();
        assert_close(&model.finish().unwrap().values()[0], &[-0.3], 1e-5);
    }
}

#[derive(Module, Debug)]
struct Slope {
    weights: Weights,
}

impl LossStep for Slope {
    type Input = f32;
    type Output = RegressionOutput;

    fn loss(&self, slope: f32) -> (Tensor<1>, RegressionOutput) {
        let loss = sloped(&self.weights, &[slope]);
        let shown = loss.clone().unsqueeze::<2>();
        (
            loss.clone(),
            RegressionOutput::new(loss, shown.clone(), shown),
        )
    }
}

#[derive(Clone)]
struct First;

impl Batcher<f32, f32> for First {
    fn batch(&self, items: Vec<f32>, _: &Device) -> f32 {
        items[0]
    }
}

#[test]
fn under_learner_skipped_steps_do_not_use_up_the_warm_up() {
    for device in devices() {
        let moved = |slopes: &[f32], first_epoch: usize, folder: &tempfile::TempDir| {
            let loader = |items: &[f32]| {
                let builder = DataLoaderBuilder::new(First)
                    .batch_size(1)
                    .set_device(device.clone());
                builder.build(InMemDataset::new(items.to_vec()))
            };
            let mut training =
                SupervisedTraining::new(folder.path(), loader(slopes), loader(&[1.0]))
                    .with_application_logger(None)
                    .renderer(Box::new(renderer::CliMetricsRenderer::new()))
                    .with_default_checkpointers()
                    .num_epochs(first_epoch);
            if first_epoch > 1 {
                training = training.checkpoint(first_epoch - 1);
            }
            let weights = Weights::new(&[&[0.0]], &device);
            let model = unscaled(Slope { weights }).stopping(training.interrupter());
            let warm_up = LinearLrSchedulerConfig::new(0.0025, 0.1, 39)
                .init()
                .unwrap();
            let result = training.launch(Learner::new(model, SgdConfig::new().init(), warm_up));
            result.model.finish().unwrap().weights.values()[0][0]
        };
        let folder = tempfile::tempdir().unwrap();
        let after = |steps: f32| 0.0025 * steps * (steps + 1.0) / 2.0;
        assert_close(
            &[moved(&[[f32::NAN; 20], [-1.0; 20]].concat(), 1, &folder)],
            &[after(20.0)],
            1e-5,
        );
        assert_close(&[moved(&[-1.0; 5], 2, &folder)], &[after(25.0)], 1e-5);
    }
}

#[test]
fn the_default_rule_costs_a_clean_run_at_most_three_steps_in_a_thousand() {
    let mut rng = StdRng::seed_from_u64(0);
    for bits in [0.5, 1.0, 1.5] {
        let mut model = wrap(Weights::new(&[&[0.0]], &cpu()), LossScalerConfig::new());
        let mut optim = FusedSgdConfig::new().init();
        for _ in 0..6000 {
            let normal = (0..12).map(|_| rng.random::<f32>()).sum::<f32>() - 6.0;
            let grads = model.backward(sloped(&model, &[0.2 * (bits * normal).exp2()]));
            model.step(&mut optim, 1e-6, grads).unwrap();
        }
        assert!(
            model.report().unwrap().skipped_steps() <= 18,
            "{:?}",
            model.report()
        );
    }
}
