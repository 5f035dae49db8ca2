//! `classify` on the digits.

use super::super::harness::is_about_speed;
use super::super::programs::{Run, program};

fn lowers_the_loss(flags: &str, kernels: &[&str]) {
    let compiled = tempfile::tempdir().unwrap();
    let flags = format!("--steps 30 --batch-size 16 --json {flags}");
    let mut trainer = program("classify", &format!("--backend cuda {flags}"));
    let run = Run::of(trainer.env("CUBECL_CUDA_DUMP_PTX", compiled.path()));
    let report = run.report();
    let warnings: Vec<_> = run
        .err
        .lines()
        .filter(|it| it.contains("warning"))
        .collect();
    assert!(
        matches!(warnings[..], [only] if is_about_speed(only)),
        "{}",
        run.err
    );
    assert_eq!(report["computes_in"], report["precision"]);
    assert!(report["adapter"].as_str().unwrap().contains("Simulated"));

    // Guessing gives ln 10, which is 2.3.
    let on_cpu = format!("--backend cpu --share-adapter {flags}");
    let on_cpu = Run::of(&mut program("classify", &on_cpu)).report();
    let [loss, expected] = [&report, &on_cpu].map(|it| it["test_loss"].as_f64().unwrap());
    assert!(
        loss < 2.0 && (loss - expected).abs() < 0.3,
        "{report}\n{on_cpu}"
    );

    let read = |file: std::io::Result<std::fs::DirEntry>| std::fs::read_to_string(file?.path());
    let files = std::fs::read_dir(compiled.path()).unwrap().map(read);
    let ptx: String = files.map(Result::unwrap).collect();
    for kernel in kernels {
        assert!(ptx.contains(&format!(".entry {kernel}")), "{kernel}");
    }
}

/// CubeCL writes some kernels to one file, so this is one kernel of each pass.
const ALL: [&str; 5] = ["scan", "decide", "update", "moments", "sums"];

#[test]
fn it_lowers_the_loss_in_f16() {
    lowers_the_loss("--precision f16", &ALL);
}

#[test]
fn it_lowers_the_loss_in_bf16() {
    lowers_the_loss("--precision bf16", &ALL);
}

#[test]
fn it_lowers_the_loss_under_autocast() {
    lowers_the_loss("--mode autocast", &ALL);
}

#[test]
fn it_lowers_the_loss_on_two_gpus_with_shared_statistics() {
    lowers_the_loss("--devices 2 --sync-norm", &ALL);
}
