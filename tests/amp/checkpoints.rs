//! `save_checkpoint` and `load_checkpoint`.

use std::fs;
use std::path::Path;

use burn::module::Module;
use burn::store::ModuleRecord;
use burn::tensor::Device;
use burn_amp::*;
use burn_safe_norm::BatchNorm;
use rand::SeedableRng;
use rand::rngs::StdRng;

use super::harness::{damaged, with_little_memory};
use super::norm::{column, layer, statistics};
use super::support::*;

type Net = (BatchNorm, Weights);

struct Training(MixedPrecision<Net>, FusedOptimizer);

impl Training {
    fn new(device: &Device) -> Self {
        let net = (layer(1, device), Weights::new(&[&[1.0, -2.0]], device));
        Self(
            wrap(net, classic().with_patience(Some(3))),
            FusedAdamWConfig::new().init(),
        )
    }

    fn step(&mut self, slope: f32) -> Result<(), Error> {
        let Self(model, optim) = self;
        let normalized = model
            .0
            .forward(column(&[slope, 3.0], &model.1.w[0].device()));
        let grads = model.backward(normalized.sum() + model.1.sum() * slope);
        model.step(optim, 0.1, grads)
    }

    /// After an overflow, two updates and a bad loss.
    fn begun(device: &Device) -> Self {
        let mut training = Self::new(device);
        for slope in [100.0, 1.0, -5.0, f32::NAN] {
            training.step(slope).unwrap();
        }
        training
    }

    fn numbers(&self) -> Vec<f32> {
        let ((norm, weights), report) = (self.0.masters(), self.0.report().unwrap());
        let counts = vec![
            report.scale(),
            report.applied_steps() as f32,
            report.skipped_steps() as f32,
        ];
        [
            weights.values().concat(),
            values(norm.beta.val()),
            statistics(&norm),
            counts,
        ]
        .concat()
    }

    fn save(&self, path: &Path) -> Result<(), Error> {
        self.0.save_checkpoint(path, &self.1, &"epoch 7")
    }

    fn load(&mut self, path: &Path) -> Result<String, Error> {
        self.0.load_checkpoint(path, &mut self.1)
    }
}

const FIXTURE: &str = "tests/fixtures/v1/checkpoint.bpk";

#[test]
fn a_run_goes_on_from_a_checkpoint_on_any_device_and_from_one_of_version_1() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    let mut unbroken = Training::begun(&gpu());
    unbroken.save(&path).unwrap();
    unbroken.step(2.0).unwrap();

    for device in devices().chain([gpu().amp(Precision::F16).unwrap()]) {
        for path in [&path, Path::new(FIXTURE)] {
            let mut resumed = Training::new(&device);
            assert_eq!(resumed.load(path).unwrap(), "epoch 7");
            let mut stuck = Training(resumed.0.clone(), resumed.1.clone());
            // The bad loss before the checkpoint counts towards the patience.
            (0..2).for_each(|_| drop(stuck.step(f32::NAN)));
            assert!(matches!(stuck.0.finish(), Err(Error::Diverged(_))));

            resumed.step(2.0).unwrap();
            assert_close(&resumed.numbers(), &unbroken.numbers(), 1e-5);
        }
    }
}

#[test]
fn burn_loads_the_weights_from_a_checkpoint() {
    let record = ModuleRecord::load(FIXTURE).unwrap().allow_unused(true);
    let (_, weights) = Training::new(&cpu()).0.masters().load_record(record);
    assert_close(
        &weights.values()[0],
        &Training::begun(&cpu()).numbers()[..2],
        1e-6,
    );
}

#[test]
fn a_damaged_checkpoint_is_an_error_that_names_it_and_changes_nothing() {
    with_little_memory(load_damaged_checkpoints);
}

fn load_damaged_checkpoints() {
    let (folder, good) = (tempfile::tempdir().unwrap(), fs::read(FIXTURE).unwrap());
    let path = folder.path().join("run.bpk");
    let mut whole = Training::new(&cpu());
    whole.load(Path::new(FIXTURE)).unwrap();

    let mut rng = StdRng::seed_from_u64(0);
    for _ in 0..3000 {
        fs::write(&path, damaged(&good, &mut rng)).unwrap();
        let mut training = Training::new(&cpu());
        let before = training.numbers();
        match training.load(&path) {
            // The damage was to padding.
            Ok(state) => assert_eq!(
                (training.numbers(), state.as_str()),
                (whole.numbers(), "epoch 7")
            ),
            Err(error) => {
                assert!(error.to_string().contains("run.bpk"), "{error}");
                assert_eq!(training.numbers(), before);
            }
        }
    }
}

#[test]
fn a_foreign_or_newer_checkpoint_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let mut newer = fs::read(FIXTURE).unwrap();
    let key = b"burn_amp.checkpoint\xa1\x64UInt\x01";
    let at = newer.windows(key.len()).position(|it| it == key).unwrap();
    newer[at + key.len() - 1] = 4;
    fs::write(folder.path().join("newer"), newer).unwrap();

    let mut training = Training::new(&cpu());
    let before = training.numbers();
    let cases = [
        (folder.path().join("newer"), "format version 4"),
        (folder.path().join("missing"), "missing"),
        (folder.path().to_owned(), "not a file"),
        ("tests/fixtures/v1/model.bpk".into(), "but not a checkpoint"),
        (
            "tests/fixtures/v1/classify.bpk".into(),
            "from another model",
        ),
        ("tests/fixtures/v1/sgd.json".into(), "or not a checkpoint"),
    ];
    for (path, reason) in cases {
        let message = training.load(&path).unwrap_err().to_string();
        assert!(message.contains(reason), "{message}");
    }
    let other_state = training.0.load_checkpoint::<u32>(FIXTURE, &mut training.1);
    assert!(
        other_state
            .unwrap_err()
            .to_string()
            .contains("from another program")
    );
    training.1 = FusedSgdConfig::new().init();
    let other_optimizer = training.load(Path::new(FIXTURE));
    assert!(
        other_optimizer
            .unwrap_err()
            .to_string()
            .contains("another kind of optimizer")
    );
    assert_eq!(training.numbers(), before);
}

#[test]
fn a_failed_write_keeps_the_previous_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    // The name fits the file system, and that of the scratch file beside it does not.
    let path = folder.path().join("n".repeat(254));
    fs::copy(FIXTURE, &path).unwrap();
    let error = Training::new(&cpu()).save(&path).unwrap_err();
    assert!(
        error.to_string().starts_with("cannot write the checkpoint"),
        "{error}"
    );
    assert!(fs::read(path).unwrap() == fs::read(FIXTURE).unwrap());
}

#[test]
fn a_state_may_hold_infinity_and_an_optimizer_without_moments_is_told_apart() {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut training) = (folder.path().join("run"), Training::new(&cpu()));
    let mut sgd = FusedSgdConfig::new().init();
    training
        .0
        .save_checkpoint(&path, &sgd, &f32::INFINITY)
        .unwrap();
    let best: f32 = training.0.load_checkpoint(&path, &mut sgd).unwrap();
    assert_eq!(best, f32::INFINITY);
    let error = training
        .0
        .load_checkpoint::<f32>(&path, &mut training.1)
        .unwrap_err();
    assert!(
        error.to_string().contains("another kind of optimizer"),
        "{error}"
    );
}

#[test]
fn a_checkpoint_has_the_steps_that_another_thread_took() {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut training) = (folder.path().join("run"), Training::begun(&gpu()));
    std::thread::scope(|scope| _ = scope.spawn(|| training.step(2.0).unwrap()));
    let early = training.1.to_record().unwrap().into_bytes().unwrap();
    training.save(&path).unwrap();
    let mut resumed = Training::new(&gpu());
    resumed.load(&path).unwrap();
    assert!(*early == *resumed.1.to_record().unwrap().into_bytes().unwrap());
}
