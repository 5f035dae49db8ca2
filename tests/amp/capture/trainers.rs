//! The trainers' `--capture`.

use serde_json::Value;

use super::super::programs::{Run, program};
use super::*;

fn report(name: &str, flags: &str) -> Value {
    Run::of(&mut program(name, &format!("--json {flags}"))).report()
}

/// With and without the flag, on the GPU. Returns the steps that were replayed.
fn replayed_with_the_same_weights(name: &str, flags: &str) -> Value {
    let flags = format!("--backend {} {flags}", backend());
    let [plain, captured] = ["", "--capture"].map(|more| report(name, &format!("{flags} {more}")));
    for field in [
        "weights_digest",
        "final_loss",
        "ema_test_loss",
        "norm_fallbacks",
        "skipped_steps",
        "learning_rate",
    ] {
        assert_eq!(captured[field], plain[field], "{field}");
    }
    assert_eq!(plain["replayed_steps"], 0);
    captured["replayed_steps"].clone()
}

#[test]
fn classify_has_the_same_weights_and_does_without_a_graph_for_the_short_batch() {
    // An epoch has five whole batches and one of 158 images.
    let flags = "--batch-size 256 --steps 8 --warmup 3 --ema 0.9 --corrupt-steps 2..3";
    assert_eq!(replayed_with_the_same_weights("classify", flags), 7);
}

#[test]
fn classify_has_the_same_weights_on_two_devices_with_accumulation() {
    let flags = "--devices 2 --share-adapter --accumulate 2 --batch-size 4 --steps 4 --optimizer-state compact";
    assert_eq!(replayed_with_the_same_weights("classify", flags), 4);
}

#[test]
fn language_has_the_same_weights() {
    assert_eq!(
        replayed_with_the_same_weights("language", "--batch-size 2 --steps 3"),
        3
    );
}

#[test]
fn on_the_cpu_the_flag_changes_nothing_and_under_autocast_it_is_an_error() {
    let [plain, captured] = ["", "--capture"]
        .map(|more| report("classify", &format!("--backend cpu --steps 4 {more}")));
    assert_eq!(captured["weights_digest"], plain["weights_digest"]);
    assert_eq!(captured["replayed_steps"], 0);
    let run = Run::of(&mut program(
        "classify",
        "--backend cpu --steps 4 --capture --mode autocast",
    ));
    assert!(
        run.code == Some(1)
            && run
                .err
                .contains("cannot capture the step: the device is under autocast"),
        "{}",
        run.err
    );
}
