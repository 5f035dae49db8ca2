//! The `classify` trainer, run as a user runs it.

use std::fs;
use std::io::Write;
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;
use rand::SeedableRng;
use rand::rngs::StdRng;

use super::harness::{NO_ADAPTER, damaged, with_little_memory};
use super::programs::{Run, program};

fn run(args: &str, data: Option<&Path>, env: &[(&str, &str)]) -> Run {
    let mut command = program("classify", args);
    command.args(data.iter().flat_map(|path| [Path::new("--data"), path]));
    Run::of(command.envs(env.iter().copied()))
}

#[test]
fn with_no_adapter_it_learns_the_digits_on_the_cpu_and_shrugs_off_bad_batches() {
    let clean = run("--json", None, &NO_ADAPTER).report();
    let corrupt = run("--json --corrupt-steps 20..36", None, &NO_ADAPTER).report();
    for (report, bad) in [(&clean, 0), (&corrupt, 16)] {
        assert_eq!(
            (&report["backend"], &report["precision"]),
            (&"cpu".into(), &"f16".into())
        );
        assert_eq!(
            (&report["steps"], &report["bad_loss_steps"]),
            (&184.into(), &bad.into())
        );
        assert!(
            report["test_accuracy"].as_f64().unwrap() >= 0.96,
            "{report}"
        );
    }
    assert_ne!(clean["weights_digest"], corrupt["weights_digest"]);
}

#[test]
fn each_optimizer_learns_and_resumes_only_its_own_checkpoint() {
    let digests = [("sgd", "lion"), ("lion", "sgd"), ("adamw", "lion")].map(|(own, other)| {
        let folder = tempfile::tempdir().unwrap();
        let train = |optimizer: &str, steps: usize| {
            let flags = format!(
                "--backend cpu --json --resume --optimizer {optimizer} --steps {steps} --checkpoint"
            );
            Run::of(program("classify", &flags).arg(folder.path()))
        };
        train(own, 50).report();
        train(other, 80).assert_fails(1, &["another kind of optimizer"]);
        let report = train(own, 80).report();
        assert!(
            report["test_accuracy"].as_f64().unwrap() >= 0.9,
            "{own}: {report}"
        );
        report["weights_digest"].clone()
    });
    assert!(digests[0] != digests[1] && digests[1] != digests[2]);
}

#[test]
fn it_trains_on_the_gpu_backend_and_stops_when_every_batch_is_bad() {
    let backend = std::env::var("BURN_AMP_TEST_BACKEND").unwrap_or("wgpu".into());
    let common = format!("--backend {backend} --batch-size 16 --json --corrupt-steps");
    let report = run(&format!("{common} 20..36 --steps 100"), None, &[]).report();
    assert_eq!(
        (&report["backend"], &report["bad_loss_steps"]),
        (&backend.into(), &16.into())
    );
    assert!(
        report["test_accuracy"].as_f64().unwrap() >= 0.85,
        "{report}"
    );

    let stuck = run(&format!("{common} 20..100000"), None, &[]);
    stuck.assert_fails(
        1,
        &[
            "training diverged at step 70: the loss is NaN",
            "began at step 21",
        ],
    );
}

#[test]
fn it_trains_at_batch_size_one_and_with_one_sample_over_and_counts_the_fallbacks() {
    // There are 1,438 images, which is 479 threes and one.
    for (batch_size, fallbacks) in [(1, 2 * 1438), (3, 2)] {
        let flags = format!("--backend cpu --json --epochs 2 --batch-size {batch_size}");
        let report = run(&flags, None, &[]).report();
        assert_eq!(report["norm_fallbacks"], fallbacks);
        assert!(report["test_accuracy"].as_f64().unwrap() >= 0.9, "{report}");
    }
}

#[test]
fn burns_batch_norm_trains_in_f32_and_under_autocast_and_is_refused_in_f16() {
    let flags = "--backend cpu --json --epochs 3 --norm burn";
    for more in ["--precision f32", "--mode autocast --corrupt-steps 20..24"] {
        let report = run(&format!("{flags} {more}"), None, &[]).report();
        assert!(report["test_accuracy"].as_f64().unwrap() >= 0.9, "{report}");
    }
    run(flags, None, &[]).assert_fails(1, &["the BatchNorm at `stem.norm", "burn-safe-norm"]);
}

#[test]
fn wrong_flags_exit_with_2_and_a_missing_gpu_with_1() {
    let wrong = [
        "--batch-size 0",
        "--steps 0",
        "--epochs x",
        "--precision f8",
        "--corrupt-steps 9..2",
    ];
    for flags in wrong {
        run(flags, None, &[]).assert_fails(2, &[flags.split(' ').next().unwrap()]);
    }
    for backend in ["gpu", "cuda", "wgpu"] {
        let failed = run(&format!("--backend {backend}"), None, &NO_ADAPTER);
        failed.assert_fails(1, &[&format!("found no device for backend `{backend}`")]);
    }
}

const NAMES: [&str; 4] = [
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
];

fn idx(dims: &[u32], values: usize) -> Vec<u8> {
    let header = [0x800 + dims.len() as u32]
        .into_iter()
        .chain(dims.iter().copied());
    let values = (0..values).map(|at| (at * at % 7) as u8);
    header.flat_map(u32::to_be_bytes).chain(values).collect()
}

/// In the order of `NAMES`.
fn contents() -> [Vec<u8>; 4] {
    [
        idx(&[9, 5, 3], 135),
        idx(&[9], 9),
        idx(&[2, 5, 3], 30),
        idx(&[2], 2),
    ]
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn train_on(files: impl IntoIterator<Item = (String, Vec<u8>)>) -> Run {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    run(
        "--backend cpu --batch-size 4 --epochs 2 --json",
        Some(folder.path()),
        &[],
    )
}

#[test]
fn mnist_files_are_read_under_the_names_that_people_have() {
    type Spelling = fn(&str, Vec<u8>) -> (String, Vec<u8>);
    let spellings: [Spelling; 6] = [
        |name, bytes| (name.into(), bytes),
        |name, bytes| (format!("{name}.gz"), gzip(&bytes)),
        |name, bytes| (format!("{name}.gz"), bytes),
        |name, bytes| (name.replace("-idx", ".idx"), gzip(&bytes)),
        |name, bytes| (format!("{name}.gz").to_uppercase(), gzip(&bytes)),
        |name, bytes| (format!("{name}/{name}"), bytes),
    ];
    let reports = spellings.map(|spell| {
        train_on(
            NAMES
                .into_iter()
                .zip(contents())
                .map(|(name, bytes)| spell(name, bytes)),
        )
        .report()
    });
    // Nine images in batches of four: the last, shorter batch is kept.
    assert_eq!(reports[0]["steps"], 6);
    assert!(
        reports
            .iter()
            .all(|it| it["weights_digest"] == reports[0]["weights_digest"])
    );
}

#[test]
fn a_bad_file_is_an_error_that_names_it() {
    let packed = gzip(&contents()[0]);
    let mut wrong_checksum = packed.clone();
    wrong_checksum[packed.len() - 6] ^= 1;
    let cases = [
        (1, None, "has no file"),
        (0, Some(vec![]), "header is cut short"),
        (0, Some(idx(&[9, 5, 3], 134)), "more than the file holds"),
        (0, Some(idx(&[9, 5, 3], 136)), "holds more than"),
        (
            0,
            Some(idx(&[u32::MAX; 3], 135)),
            "more than the file holds",
        ),
        (
            0,
            Some(gzip(&idx(&[60_000, 280, 280], 135))),
            "more than the file holds",
        ),
        (
            0,
            Some(packed[..packed.len() - 12].to_vec()),
            "cut short or damaged",
        ),
        (0, Some(wrong_checksum), "cut short or damaged"),
        (0, Some(idx(&[9], 9)), "an MNIST image file has 0x00000803"),
        (
            0,
            Some(b"<!DOCTYPE html>".to_vec()),
            "starts with 0x3c21444f",
        ),
        (2, Some(idx(&[0, 5, 3], 0)), "it is empty"),
        (1, Some(idx(&[8], 8)), "has 8 labels"),
        (2, Some(idx(&[2, 3, 5], 30)), "has images of [3, 5] pixels"),
    ];
    for (at, bytes, reason) in cases {
        let mut files = contents().map(Some);
        files[at] = bytes;
        let files = NAMES.into_iter().zip(files);
        let failed = train_on(files.filter_map(|(name, bytes)| Some((name.to_owned(), bytes?))));
        failed.assert_fails(1, &[NAMES[at], reason]);
    }
    run("", Some(Path::new("no/such/folder")), &[]).assert_fails(1, &["no/such/folder"]);
}

#[test]
fn damaged_files_train_or_are_named_with_little_memory() {
    with_little_memory(|| {
        let mut rng = StdRng::seed_from_u64(0);
        for round in 0..240 {
            let (mut files, at) = (contents(), round % 4);
            let (header, rest) = files[at].split_at([16, 8][at % 2]);
            files[at] = match round % 3 {
                0 => damaged(&gzip(&files[at]), &mut rng),
                1 => gzip(&damaged(&files[at], &mut rng)),
                _ => [&damaged(header, &mut rng), rest].concat(),
            };
            train_on(NAMES.map(String::from).into_iter().zip(files)).assert_survives(NAMES[at]);
        }
    });
}

#[test]
fn a_step_is_the_same_however_it_is_split_among_devices_and_micro_batches() {
    let report = |flags: &str| {
        let flags = format!("--backend cpu --precision f32 --steps 50 --json {flags}");
        run(&flags, None, &[]).report()
    };
    let whole = report("--batch-size 32");
    for split in ["--devices 2 --batch-size 16", "--devices 32 --batch-size 1"] {
        let split = report(&format!("{split} --share-adapter --sync-norm"));
        let [ours, theirs] = [&split, &whole].map(|it| it["test_loss"].as_f64().unwrap());
        assert!((ours - theirs).abs() < 1e-3, "{split} {whole}");
        assert_eq!(split["norm_fallbacks"], 0);
    }
}

#[test]
fn too_few_or_too_many_devices_is_an_error_that_lists_those_found() {
    for flags in ["--devices 0", "--devices 2", "--devices 0 --share-adapter"] {
        run(&format!("--backend cpu {flags}"), None, &[])
            .assert_fails(1, &["from 1 to 1: cpu has CPU"]);
    }
}

#[test]
fn the_plot_marks_skipped_steps_and_is_drawn_after_a_divergence_too() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.svg");
    let bands = |flags: &str| {
        let mut command = program(
            "classify",
            &format!("--backend cpu --precision f32 {flags}"),
        );
        Run::of(command.arg("--plot").arg(&path));
        fs::read_to_string(&path)
            .unwrap()
            .matches("fill=\"#F7BEBE\"")
            .count()
    };
    // One is the legend's, and a band is drawn in all three panels.
    assert_eq!(bands("--steps 5"), 1);
    assert_eq!(bands("--corrupt-steps 3..9999"), 4);
    run("--backend cpu --plot no/such/run.svg", None, &[]).assert_fails(1, &["no/such/run.svg"]);
}
