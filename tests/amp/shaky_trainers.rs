//! The trainers' flags for finding trouble and living through it.

use serde_json::Value;

use super::programs::{Run, program};

fn classify(flags: &str) -> Run {
    Run::of(&mut program(
        "classify",
        &format!("--backend cpu --json {flags}"),
    ))
}

fn number(report: &Value, field: &str) -> f64 {
    report[field]
        .as_f64()
        .unwrap_or_else(|| panic!("{field}: {report}"))
}

#[test]
fn a_divergence_ends_with_the_batch_and_the_first_operation() {
    let told = [
        "diverged at step 70",
        "The batch of step 21 has the samples [",
        "forward: `mul_scalar`",
        "was given NaN",
    ];
    for flags in [
        "",
        "--mode autocast --devices 2 --share-adapter --batch-size 8",
    ] {
        classify(&format!("--corrupt-steps 20..100000 {flags}")).assert_fails(1, &told);
    }
    classify("--corrupt-steps 20..100000 --corrupt gradient")
        .assert_fails(1, &["step 21", "backward: `", "head"]);
}

#[test]
fn the_audit_raises_no_alarm_on_the_examples_and_does_not_change_the_run() {
    for name in ["classify", "language"] {
        let run = |flags: &str| {
            Run::of(&mut program(
                name,
                &format!("--backend cpu --json --steps 2 {flags}"),
            ))
        };
        for flags in ["", "--precision bf16", "--mode autocast"] {
            let audited = run(&format!("--audit {flags}"));
            assert_eq!(
                audited.report()["audit_findings"],
                0,
                "{name} {flags}: {}",
                audited.err
            );
            if flags.is_empty() {
                assert_eq!(
                    audited.report()["weights_digest"],
                    run("").report()["weights_digest"]
                );
            }
        }
    }
}

#[test]
fn the_headroom_rule_keeps_its_scale_through_nan_gradients() {
    let flags =
        "--steps 120 --batch-size 16 --corrupt gradient --corrupt-steps 10..120 --corrupt-every 10";
    let [classic, headroom] = ["classic", "headroom"]
        .map(|rule| classify(&format!("{flags} --scale-rule {rule}")).report());
    assert_eq!(
        (
            &headroom["bad_loss_steps"],
            number(&headroom, "skipped_steps") >= 11.0
        ),
        (&0.into(), true)
    );
    assert!(
        number(&classic, "loss_scale") <= 32.0 && number(&headroom, "loss_scale") >= 1024.0,
        "{classic} {headroom}"
    );
}

#[test]
fn spikes_are_skipped_in_bf16() {
    let flags = "--precision bf16 --steps 60 --batch-size 16 --corrupt spike --corrupt-steps 20..60 --corrupt-every 10";
    assert_eq!(classify(flags).report()["skipped_steps"], 0);
    let report = classify(&format!("{flags} --skip-spikes")).report();
    assert_eq!(
        (&report["spike_steps"], &report["skipped_steps"]),
        (&4.into(), &4.into())
    );
}

#[test]
fn the_warm_up_and_the_average_follow_applied_steps_and_are_resumed() {
    let flags = "--precision f32 --warmup 100 --ema 0.9 --corrupt-steps 5..15";
    let whole = classify(&format!("{flags} --steps 40")).report();
    assert!(
        (number(&whole, "learning_rate") - 5e-3 * 0.3).abs() < 1e-9,
        "{whole}"
    );
    assert!(
        number(&whole, "ema_test_loss") > number(&whole, "test_loss"),
        "{whole}"
    );

    let folder = tempfile::tempdir().unwrap();
    let resume = |flags: &str| {
        let flags = format!("--backend cpu --json {flags} --resume --checkpoint");
        Run::of(program("classify", &flags).arg(folder.path()))
    };
    resume(&format!("{flags} --steps 20")).report();
    resume("--precision f32 --steps 40").assert_fails(1, &["--ema", "Averaged"]);
    let resumed = resume(&format!("{flags} --steps 40")).report();
    for field in ["weights_digest", "ema_test_loss", "learning_rate"] {
        assert_eq!(resumed[field], whole[field]);
    }
    classify("--ema 1").assert_fails(2, &["below 1"]);
    classify("--corrupt spike").assert_fails(2, &["--corrupt-steps"]);
}

#[test]
fn on_wgpu_a_corrupt_gradient_is_skipped_under_a_finite_loss() {
    let flags = "--backend wgpu --json --precision f32 --batch-size 2 --steps 3 --corrupt gradient --corrupt-steps 1..2";
    let report = Run::of(&mut program("classify", flags)).report();
    assert_eq!(
        (&report["skipped_steps"], &report["bad_loss_steps"]),
        (&1.into(), &0.into())
    );
}
