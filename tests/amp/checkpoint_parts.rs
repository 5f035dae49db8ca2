//! A run of several models and optimizers in one file.

use std::path::Path;

use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::optim::{AdamConfig, ModuleOptimizer, SgdConfig};
use burn::tensor::Device;
use burn_amp::*;

use super::harness::assert_says;
use super::support::*;

/// Saved after 12 steps.
const FIXTURE: &str = "tests/fixtures/v3/checkpoint.bpk";

struct Gan {
    generator: MixedPrecision<Weights>,
    fused: Averaged<FusedOptimizer>,
    schedule: Schedule,
    critic: Weights,
    adam: Averaged<ModuleOptimizer>,
    scaler: LossScaler,
}

impl Gan {
    fn new(device: &Device) -> Self {
        let config = modest()
            .with_scale_rule(ScaleRule::Headroom)
            .with_spike_threshold(Some(6.0));
        Self {
            generator: wrap(
                Weights::new(&[&[1.0, -2.0], &[0.5]], device),
                config.clone(),
            ),
            fused: Averaged::new(FusedAdamWConfig::new().init(), 0.8).unwrap(),
            schedule: Schedule::new(
                LinearLrSchedulerConfig::new(0.001, 0.05, 30)
                    .init()
                    .unwrap(),
            ),
            critic: Weights::new(&[&[3.0]], device),
            adam: Averaged::new(AdamConfig::new().init(), 0.6).unwrap(),
            scaler: config.init(device).unwrap(),
        }
    }

    fn train(&mut self, steps: std::ops::Range<usize>) {
        for step in steps {
            let factor = [
                1.0,
                1.0,
                f32::NAN,
                1.0,
                1.0,
                1.0,
                if step > 6 { 10.0 } else { 1.0 },
            ][step % 7];
            let loss = |it: &Self| it.generator.sum() * it.critic.sum() * factor;
            let grads = self.generator.backward(loss(self));
            self.generator
                .step(&mut self.fused, &mut self.schedule, grads)
                .unwrap();
            let grads = self.scaler.backward(-loss(self), &self.critic);
            self.scaler
                .step(&mut self.adam, 0.02, &mut self.critic, grads)
                .unwrap();
        }
    }

    fn save(&self, path: &Path) {
        let writer = CheckpointWriter::new()
            .part("generator", &self.generator)
            .part("fused", &self.fused);
        let writer = writer
            .part("schedule", &self.schedule)
            .module("critic", &self.critic);
        writer
            .part("critic's Adam, \"new\"", &self.adam)
            .part("scaler", &self.scaler)
            .save(path, &12)
            .unwrap();
    }

    fn reader(&mut self) -> CheckpointReader<'_> {
        let reader = CheckpointReader::new()
            .part("scaler", &mut self.scaler)
            .part("generator", &mut self.generator);
        let reader = reader
            .part("fused", &mut self.fused)
            .part("schedule", &mut self.schedule);
        reader
            .module("critic", &mut self.critic)
            .part("critic's Adam, \"new\"", &mut self.adam)
    }

    fn numbers(&self) -> Vec<f32> {
        let masters = self.generator.masters();
        let averages = [
            self.fused.average_of(&masters).unwrap(),
            self.adam.average_of(&self.critic).unwrap(),
        ];
        let mut all: Vec<_> = averages
            .iter()
            .chain([&masters, &self.critic])
            .flat_map(|it| it.values().concat())
            .collect();
        for report in [
            self.generator.report().unwrap(),
            self.scaler.report().unwrap(),
        ] {
            all.extend([
                report.scale(),
                report.spike_steps() as f32,
                report.applied_steps() as f32,
            ]);
        }
        all
    }
}

#[test]
fn a_gan_goes_on_from_one_file_as_if_unbroken() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("gan");
    for device in devices() {
        let mut unbroken = Gan::new(&device);
        unbroken.train(0..12);
        unbroken.save(&path);
        unbroken.train(12..24);
        assert!(unbroken.generator.report().unwrap().spike_steps() > 0);

        for (path, tolerance) in [(&*path, 0.0), (Path::new(FIXTURE), 1e-3)] {
            let mut resumed = Gan::new(&device);
            let step: usize = resumed.reader().load(path).unwrap();
            resumed.train(step..24);
            assert_close(&resumed.numbers(), &unbroken.numbers(), tolerance);
        }
    }
}

/// The numbers are those that the release which saved it went on to.
#[test]
fn the_averages_of_version_2_go_on_as_they_would_have() {
    for device in devices() {
        let mut resumed = Gan::new(&device);
        let step: usize = resumed
            .reader()
            .load("tests/fixtures/v2/checkpoint.bpk")
            .unwrap();
        resumed.train(step..24);
        let averages = [0.82305, -2.1769, 0.32306, 2.65914];
        let rest = [
            0.73494, -2.26498, 0.23495, 2.6263, 1024.0, 2.0, 18.0, 1024.0, 2.0, 18.0,
        ];
        assert_close(&resumed.numbers(), &[&averages[..], &rest].concat(), 1e-4);
    }
}

#[test]
fn a_part_that_does_not_fit_is_named_and_nothing_is_loaded() {
    let mut gan = Gan::new(&cpu());
    let (before, mut extra) = (gan.numbers(), Weights::new(&[&[0.0]], &cpu()));
    let refused = |reader: CheckpointReader, parts: &[&str]| {
        assert_says(&reader.load::<usize>(FIXTURE).unwrap_err(), parts)
    };

    refused(
        gan.reader().module("target", &mut extra),
        &["no part `target`", "`generator`"],
    );
    refused(
        gan.reader().module("critic", &mut extra),
        &["two parts are named `critic`"],
    );
    refused(
        CheckpointReader::new().part("generator", &mut gan.generator),
        &["also has `fused`", "allow_unused"],
    );
    refused(
        CheckpointReader::new().part("fused", &mut gan.fused.optimizer().clone()),
        &["`fused`", "AveragedFusedOptimizer"],
    );
    gan.adam = Averaged::new(SgdConfig::new().init(), 0.6).unwrap();
    refused(
        gan.reader(),
        &["another kind of optimizer", "critic's Adam"],
    );
    assert_eq!(gan.numbers(), before);

    let only = CheckpointReader::new()
        .module("critic", &mut extra)
        .allow_unused();
    assert_eq!(only.load::<usize>(FIXTURE).unwrap(), 12);
    assert!(extra.values()[0][0] > 2.0);
}

#[test]
fn a_save_that_could_not_resume_is_refused_and_the_earlier_file_stays() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.bpk");
    let mut gan = Gan::new(&cpu());
    gan.train(0..2);
    gan.save(&path);
    let before = std::fs::read(&path).unwrap();

    let half = CheckpointWriter::new().module("generator", &*gan.generator);
    assert_says(&half.save(&path, &0).unwrap_err(), &["f32 masters"]);
    let foreign = gan.generator.save_checkpoint(&path, &gan.adam, &0);
    assert_says(&foreign.unwrap_err(), &["`optimizer`", "belongs to none"]);
    assert_eq!(std::fs::read(&path).unwrap(), before);
}
