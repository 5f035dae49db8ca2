//! Runs that are killed again and again end with the bits of an unbroken one.

use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;
use std::{fs, thread};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::harness::assert_says;
use super::programs::Run;
use super::resuming::{classify, under_way};

pub const FLAGS: &str = "--backend cpu --half-on-cpu --corrupt-steps 30..33 --ema 0.9 --resume";

/// Makes so many `tenths` of the kills that `BURN_AMP_SOAK_KILLS` asks for. `kill` gets a run that has saved, or one that has just been
/// started. After 25 kills a run goes to its end and is compared, and the next begins.
pub fn soak(
    tenths: usize,
    command: impl Fn(&Path) -> Command,
    kill: impl Fn(&mut Child, &Path, &mut StdRng),
) {
    let all = std::env::var("BURN_AMP_SOAK_KILLS").map_or(30, |it| it.parse().unwrap());
    let (wanted, mut rng) = (all * tenths / 10, StdRng::seed_from_u64(0));
    let unbroken = Run::of(&mut command(tempfile::tempdir().unwrap().path()));
    assert_says(&unbroken.err, &["there is nothing to resume"]);

    let (unbroken, mut kills, mut runs, mut in_saves) = (unbroken.report(), 0, 0, 0);
    while kills < wanted {
        let folder = tempfile::tempdir().unwrap();
        let (folder, mut command) = (folder.path(), command(folder.path()));
        // With more, the run would be at its last step for most of them.
        let last = wanted.min(kills + 25);
        let ended = loop {
            // Some are killed while they start and load.
            let mut child = match rng.random_ratio(1, 4) {
                true => command.spawn().unwrap(),
                false => under_way(&mut command, folder),
            };
            if kills < last {
                kill(&mut child, folder, &mut rng);
            }
            let run = Run::from(child.wait_with_output().unwrap());
            if run.code == Some(0) {
                break run.report();
            }
            assert!(
                kills < last && !run.err.contains("checkpoint.bpk:"),
                "{}",
                run.err
            );
            (kills, in_saves) = (kills + 1, in_saves + usize::from(is_saving(folder)));
        };
        for field in [
            "weights_digest",
            "ema_test_loss",
            "applied_steps",
            "skipped_steps",
            "loss_scale",
            "norm_fallbacks",
        ] {
            assert_eq!(
                ended[field], unbroken[field],
                "{field}, after {kills} kills"
            );
        }
        runs += 1;
    }
    println!("{kills} kills in {runs} runs, after {in_saves} of which a save was unfinished");
}

fn is_saving(folder: &Path) -> bool {
    fs::read_dir(folder)
        .unwrap()
        .flatten()
        .any(|it| it.file_name() != "checkpoint.bpk")
}

pub fn pause(most_millis: u64, rng: &mut StdRng) {
    thread::sleep(Duration::from_micros(
        rng.random_range(0..1000 * most_millis),
    ));
}

#[test]
fn one_process_comes_through_kills_at_any_time() {
    let flags = format!("{FLAGS} --batch-size 7 --steps 300 --save-every 2");
    soak(
        4,
        |folder| classify(&flags, folder),
        |child, _, rng| {
            pause(40, rng);
            child.kill().unwrap();
        },
    );
}

#[test]
fn one_process_comes_through_kills_inside_its_saves_and_leaves_no_file_behind() {
    let flags =
        format!("{FLAGS} --batch-size 7 --steps 100 --save-every 1 --optimizer-state compact");
    soak(
        3,
        |folder| classify(&flags, folder),
        |child, folder, _| {
            let own = format!(".{}-", child.id());
            let is_own = |entry: fs::DirEntry| entry.file_name().to_string_lossy().contains(&own);
            while !fs::read_dir(folder).unwrap().flatten().any(is_own)
                && child.try_wait().unwrap().is_none()
            {}
            child.kill().unwrap();
            assert!(fs::read_dir(folder).unwrap().count() <= 2);
        },
    );
}
