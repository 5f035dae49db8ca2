//! The trainers lose no file, and report no success that they have not had.

use std::fs;
use std::path::Path;

use super::super::programs::{Run, program};
use super::super::support::backend;

const TINY: &str = "tests/fixtures/pytorch/gpt2";
const TEXT: &str = "Light of the Sun, refracted in a Prism.\n";

/// `@` in the flags is the folder.
fn run(name: &str, folder: &Path, flags: &str) -> Run {
    Run::of(&mut program(
        name,
        &flags.replace('@', folder.to_str().unwrap()),
    ))
}

fn with_text() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("text"), TEXT.repeat(12)).unwrap();
    folder
}

#[test]
fn an_average_with_a_long_memory_is_nearly_as_good_as_the_live_model() {
    let report = run(
        "classify",
        Path::new(""),
        "--json --backend cpu --ema 0.999",
    )
    .report();
    assert!(report["ema_test_loss"].as_f64().unwrap() < 0.2, "{report}");
}

#[test]
fn a_run_does_not_resume_on_another_text_or_model() {
    let folder = with_text();
    let at = folder.path();
    let flags = "--json --backend cpu --steps 1 --data @/text --resume --checkpoint";
    run("language", at, &format!("{flags} @/one")).report();
    let gpt2 = |model: &str| {
        run(
            "gpt2",
            at,
            &format!("{flags} @/two --context 16 --output @/out --model {model}"),
        )
    };
    gpt2(TINY).report();
    fs::rename(at.join("out"), at.join("tuned")).unwrap();
    gpt2("@/tuned").assert_fails(1, &["another --model"]);

    fs::write(at.join("text"), TEXT.replace("Sun", "uSn").repeat(12)).unwrap();
    run("language", at, &format!("{flags} @/one")).assert_fails(1, &["another --data"]);
}

#[test]
fn the_losses_of_a_resumed_run_are_all_there_and_no_other_file_is_emptied() {
    let folder = with_text();
    let language = |flags: &str| {
        run(
            "language",
            folder.path(),
            &format!("--json --backend cpu --data @/text {flags}"),
        )
    };
    for steps in [2, 5] {
        language(&format!(
            "--steps {steps} --checkpoint @/run --resume --losses @/losses"
        ))
        .report();
    }
    let read = |name: &str| fs::read_to_string(folder.path().join(name)).unwrap();
    let step = |line: &str| {
        serde_json::from_str::<serde_json::Value>(line).unwrap()["step"]
            .as_u64()
            .unwrap()
    };
    assert_eq!(
        read("losses").lines().map(step).collect::<Vec<_>>(),
        [0, 1, 2, 3, 4]
    );

    let whole = read("losses");
    language("--steps 1 --checkpoint @/mistyped --resume --losses @/losses").report();
    assert_eq!(
        (read("losses.1"), read("losses").lines().count()),
        (whole, 1)
    );

    for flags in [
        "--losses @/text",
        "--checkpoint @/run --resume --losses @/text",
        "--plot @/text",
    ] {
        language(&format!("--steps 6 {flags}")).assert_fails(1, &["text", "Choose another file"]);
        assert_eq!(read("text"), TEXT.repeat(12));
    }
}

#[test]
fn an_earlier_result_is_not_replaced() {
    let folder = with_text();
    let gpt2 = format!(
        "--json --backend cpu --steps 1 --context 16 --data @/text --model {TINY} --output @/out"
    );
    for (name, flags) in [
        ("gpt2", &*gpt2),
        ("learner", "--backend cpu --epochs 1 --folder @/learned"),
    ] {
        assert_eq!(run(name, folder.path(), flags).code, Some(0));
        run(name, folder.path(), flags).assert_fails(1, &["already"]);
    }
}

#[test]
fn a_run_that_has_applied_no_step_fails_and_saves_no_model() {
    let folder = with_text();
    let flags = format!(
        "--backend cpu --steps 3 --corrupt-steps 0..3 --context 16 --data @/text --model {TINY} --output @/out"
    );
    run("gpt2", folder.path(), &flags).assert_fails(1, &["skipped"]);
    assert!(!folder.path().join("out/model.safetensors").exists());
}

#[test]
fn a_segmenter_that_trains_at_batch_size_1_evaluates_as_well_as_it_trains() {
    let report = run("segment", Path::new(""), "--json --backend cpu").report();
    let number = |name: &str| report[name].as_f64().unwrap();
    assert!(
        number("test_accuracy") >= 0.8
            && number("test_loss") <= 1.2 * number("train_mode_test_loss"),
        "{report}"
    );

    let flags = format!(
        "--json --backend {} --steps 30 --devices 2 --share-adapter --sync-norm",
        backend()
    );
    let report = run("segment", Path::new(""), &flags).report();
    assert!(
        report["applied_steps"].as_u64() > Some(20) && report["final_loss"].as_f64() < Some(1.5),
        "{report}"
    );
}
