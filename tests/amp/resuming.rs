//! Runs of the trainers that are stopped, and go on.

use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{fs, thread};

use super::harness::NO_ADAPTER;
use super::programs::{Run, Served, program};

pub fn classify(flags: &str, folder: &Path) -> Command {
    let mut command = program("classify", &format!("--json {flags}"));
    command.arg("--checkpoint").arg(folder);
    command
}

pub fn saved(folder: &Path) -> Option<Vec<u8>> {
    fs::read(folder.join("checkpoint.bpk")).ok()
}

/// Starts a run, and returns once it has written a checkpoint.
pub fn under_way(command: &mut Command, folder: &Path) -> Child {
    let (before, started) = (saved(folder), Instant::now());
    let mut child = command.spawn().unwrap();
    while saved(folder) == before && child.try_wait().unwrap().is_none() {
        assert!(
            started.elapsed().as_secs() < 300,
            "no checkpoint was written"
        );
        thread::sleep(Duration::from_millis(2));
    }
    child
}

#[test]
#[cfg(unix)]
fn ctrl_c_saves_the_run() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = classify(
        "--backend cpu --batch-size 4 --steps 9999999 --save-every 50",
        folder.path(),
    );
    let child = under_way(&mut command, folder.path());
    let signal = format!("kill -INT {}", child.id());
    assert!(
        Command::new("sh")
            .args(["-c", &signal])
            .status()
            .unwrap()
            .success()
    );
    let stopped = Run::from(child.wait_with_output().unwrap());
    stopped.assert_fails(1, &["interrupted after", "--resume"]);

    let report = Run::of(&mut classify(
        "--backend cpu --steps 1 --resume",
        folder.path(),
    ))
    .report();
    assert!(
        stopped
            .err
            .contains(&format!("after {} steps", report["steps"])),
        "{report}"
    );
}

#[test]
fn a_run_that_diverged_is_saved_and_goes_on_with_other_settings_and_no_adapter() {
    let folder = tempfile::tempdir().unwrap();
    let run = |flags: &str| Run::of(classify(flags, folder.path()).envs(NO_ADAPTER));
    let backend = std::env::var("BURN_AMP_TEST_BACKEND").unwrap_or("wgpu".into());
    let flags = format!("--backend {backend} --batch-size 16 --corrupt-steps 5..9999");
    Run::of(&mut classify(&flags, folder.path())).assert_fails(1, &["diverged at step 55"]);

    let before = saved(folder.path());
    run("").assert_fails(1, &["checkpoint.bpk holds a run already"]);
    run("--resume --seed 1").assert_fails(1, &["checkpoint.bpk is from a run with --seed 0"]);
    let mut other = program("language", "--backend cpu --resume --checkpoint");
    Run::of(other.arg(folder.path()))
        .assert_fails(1, &["checkpoint.bpk: it is from another model"]);
    assert!(saved(folder.path()) == before);

    let resumed = run("--resume --steps 60");
    assert!(
        resumed.err.contains("that run diverged at step 55"),
        "{}",
        resumed.err
    );
    assert_eq!(resumed.report()["bad_loss_steps"], 50);
    // 55 × 16 and 5 × 64 samples leave 238 of the first epoch.
    let report =
        run("--resume --precision bf16 --mode autocast --devices 2 --share-adapter --epochs 4")
            .report();
    assert_eq!(
        (&report["steps"], &report["devices"]),
        (&(60 + 2 + 3 * 12).into(), &2.into())
    );
    // The first weights differ between backends, and some give only 0.85.
    assert!(report["test_accuracy"].as_f64().unwrap() >= 0.8, "{report}");
}

#[test]
fn a_divergence_does_not_replace_the_only_checkpoint_from_before_it() {
    let folder = tempfile::tempdir().unwrap();
    let run = |flags: &str| {
        Run::of(&mut classify(
            &format!("--backend cpu --resume {flags}"),
            folder.path(),
        ))
    };
    run("--steps 5").report();
    let before = saved(folder.path());
    for _ in 0..2 {
        run("--steps 999 --save-every 999 --corrupt-steps 8..999").assert_fails(1, &["diverged"]);
        assert!(saved(folder.path()) != before);
        assert!(fs::read(folder.path().join("before-divergence.bpk")).ok() == before);
    }
}

#[test]
fn the_trainers_checkpoint_of_version_1_resumes() {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(
        "tests/fixtures/v1/classify.bpk",
        folder.path().join("checkpoint.bpk"),
    )
    .unwrap();
    let report = Run::of(&mut classify(
        "--backend cpu --seed 5 --epochs 2 --resume",
        folder.path(),
    ))
    .report();
    // It was saved after 30 steps, of which 3 were corrupt.
    assert_eq!(
        (&report["steps"], &report["bad_loss_steps"]),
        (&46.into(), &3.into())
    );
    assert!(report["test_accuracy"].as_f64().unwrap() >= 0.9, "{report}");
}

#[test]
fn two_servers_train_one_model_and_when_either_is_killed_the_run_can_be_resumed() {
    let folder = tempfile::tempdir().unwrap();
    let start = || Served::start("--autocast f16", "secret");
    let command = |servers: &[Served], flags: &str| {
        let urls: Vec<_> = servers.iter().map(|it| it.url.as_str()).collect();
        let common = "--mode autocast --sync-norm --batch-size 32 --save-every 5 --resume";
        let mut command = classify(
            &format!("{common} {flags} --remote {}", urls.join(",")),
            folder.path(),
        );
        command.env("BURN_AMP_TOKEN", "secret");
        command
    };
    for victim in [1, 0] {
        let mut servers = vec![start(), start()];
        let child = under_way(&mut command(&servers, "--steps 9999999"), folder.path());
        let url = servers.remove(victim).url.clone();
        let ended = Run::from(child.wait_with_output().unwrap());
        ended.assert_fails(1, &[&format!("the server at {url} no longer answers")]);
    }
    let servers = [start(), start()];
    let resumed = Run::of(&mut command(&servers, "--epochs 4"));
    let report = resumed.report();
    assert!(
        resumed.err.contains("resuming from") && report["devices"] == 2,
        "{report}"
    );
    assert!(
        report["test_accuracy"].as_f64().unwrap() >= 0.93,
        "{report}"
    );

    Run::of(command(&servers, "").env("BURN_AMP_TOKEN", "other"))
        .assert_fails(1, &["token is wrong"]);
    Run::of(&mut command(&servers, "--precision bf16")).assert_fails(1, &["casts to f16"]);
    Run::of(&mut command(&servers, "--devices 3"))
        .assert_fails(1, &["from 1 to 2", &servers[1].url]);
}
