//! What signals and closed pipes do to a trainer.
#![cfg(unix)]

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::harness::assert_says;
use super::programs::{FOLDER, Run, Served, signal};
use super::resuming::{classify, saved, under_way};

const ENDLESS: &str = "--backend cpu --batch-size 4 --steps 9999999 --save-every 20";

#[test]
fn a_hangup_saves_the_run_unless_it_is_under_nohup() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = classify(ENDLESS, folder.path());
    // The tests may run under nohup themselves.
    let heed_hangups = || {
        // SAFETY: it installs no handler.
        unsafe { libc::signal(libc::SIGHUP, libc::SIG_DFL) };
        Ok(())
    };
    // SAFETY: `signal` may be called between `fork` and `exec`.
    unsafe { command.pre_exec(heed_hangups) };
    let child = under_way(&mut command, folder.path());
    signal(child.id(), libc::SIGHUP);
    Run::from(child.wait_with_output().unwrap()).assert_fails(1, &["interrupted after"]);

    let mut command = Command::new("nohup");
    command
        .arg(FOLDER.join("classify"))
        .args(ENDLESS.split(' '))
        .args(["--resume", "--checkpoint"])
        .arg(folder.path());
    let mut child = under_way(command.stdout(std::process::Stdio::null()), folder.path());
    signal(child.id(), libc::SIGHUP);
    // One save could be its answer to the signal.
    for _ in 0..3 {
        let before = saved(folder.path());
        while saved(folder.path()) == before {
            assert_eq!(child.try_wait().unwrap(), None);
            sleep(Duration::from_millis(2));
        }
    }
    child.kill().unwrap();
    child.wait().unwrap();
}

#[test]
fn a_trainer_whose_standard_error_is_closed_trains_on() {
    let folder = tempfile::tempdir().unwrap();
    let flags = "--backend cpu --steps 40 --corrupt-steps 3..5 --resume";
    let mut child = classify(flags, folder.path()).spawn().unwrap();
    drop(child.stderr.take());
    assert_eq!(
        Run::from(child.wait_with_output().unwrap()).report()["steps"],
        40
    );
    assert!(saved(folder.path()).is_some());
}

#[test]
fn two_signals_in_a_row_are_one_request_to_save() {
    let folder = tempfile::tempdir().unwrap();
    // A step of this size is long enough for both signals to come within it.
    let flags = "--backend cpu --batch-size 1024 --steps 9999999 --save-every 1 --resume";
    for _ in 0..3 {
        let child = under_way(&mut classify(flags, folder.path()), folder.path());
        for _ in 0..4 {
            signal(child.id(), libc::SIGTERM);
            sleep(Duration::from_millis(1));
        }
        Run::from(child.wait_with_output().unwrap()).assert_fails(1, &["which are saved"]);
    }
}

#[test]
fn a_server_that_is_suspended_draws_a_warning_and_sigterm_still_ends_the_trainer() {
    let (folder, server) = (tempfile::tempdir().unwrap(), Served::start("", "secret"));
    let mut command = classify(
        &format!("--steps 9999999 --save-every 5 --remote {}", server.url),
        folder.path(),
    );
    let mut child = under_way(command.env("BURN_AMP_TOKEN", "secret"), folder.path());
    signal(server.id(), libc::SIGSTOP);

    let (sender, lines) = std::sync::mpsc::channel();
    let stderr = BufReader::new(child.stderr.take().unwrap());
    std::thread::spawn(move || {
        stderr
            .lines()
            .try_for_each(|line| sender.send(line.unwrap()))
    });
    // Far more than the stated 15 seconds, since the machine may be busy.
    let deadline = Instant::now() + Duration::from_secs(90);
    let next = |part: &str| {
        let mut lines = std::iter::from_fn(|| {
            lines
                .recv_timeout(deadline.saturating_duration_since(Instant::now()))
                .ok()
        });
        lines.find(|line| line.contains(part))
    };
    let warning = next("has not answered");
    signal(child.id(), libc::SIGTERM);
    let farewell = next("interrupted");
    if farewell.is_none() {
        child.kill().unwrap();
    }
    assert_eq!(child.wait().unwrap().code(), Some(1));
    assert_says(&warning.unwrap(), &[&server.url, "suspended"]);
    assert_says(&farewell.unwrap(), &["--resume"]);
}
