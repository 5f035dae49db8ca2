//! The `language` trainer, run as a user runs it.

use std::fs;

use rand::SeedableRng;
use rand::rngs::StdRng;

use super::harness::{damaged, with_little_memory};
use super::programs::{Run, program};

fn loss(flags: &str) -> f64 {
    let run = Run::of(&mut program(
        "language",
        &format!("--backend cpu --json {flags}"),
    ));
    assert!(
        run.out.lines().rev().skip(1).map(str::len).sum::<usize>() > 200,
        "{}",
        run.out
    );
    run.report()["test_loss"].as_f64().unwrap()
}

#[test]
fn it_learns_as_well_in_both_modes_as_in_f32_and_prints_a_sample() {
    let exact = loss("--steps 40 --precision f32");
    assert!(exact < 2.9, "{exact}");
    for mode in ["master", "autocast"] {
        let half = loss(&format!("--steps 40 --half-on-cpu --mode {mode}"));
        assert!(
            half != exact && (half / exact - 1.0).abs() < 0.02,
            "{mode}: {half}, {exact}"
        );
    }
}

#[test]
fn on_the_cpu_it_computes_in_f32_and_says_so() {
    for (flags, expected) in [
        ("", "f32"),
        ("--half-on-cpu", "f16"),
        ("--mode autocast", "f16"),
    ] {
        let run = Run::of(&mut program(
            "language",
            &format!("--backend cpu --json --steps 1 {flags}"),
        ));
        let report = run.report();
        assert!(
            report["precision"] == "f16" && report["computes_in"] == expected,
            "{report}"
        );
        assert_eq!(
            run.err.matches("computing in f32, not f16").count(),
            usize::from(flags.is_empty())
        );
    }
}

#[test]
fn devices_and_micro_batches_do_not_change_a_step() {
    let flags = "--steps 5 --precision f32";
    let whole = loss(&format!("{flags} --batch-size 12"));
    let split = loss(&format!(
        "{flags} --batch-size 2 --accumulate 3 --devices 2 --share-adapter"
    ));
    assert!((whole - split).abs() < 1e-4, "{whole}, {split}");
}

fn train_on(bytes: &[u8]) -> Run {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("my text.txt");
    fs::write(&path, bytes).unwrap();
    Run::of(
        program(
            "language",
            "--backend cpu --precision f32 --json --steps 1 --data",
        )
        .arg(path),
    )
}

#[test]
fn a_text_reads_the_same_with_any_byte_order_mark_and_line_ends() {
    let text = "Grüße, 世界 🌍\u{1b}[2J\n".repeat(30);
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let forms: [Vec<u8>; 4] = [
        text.replace('\n', "\r").into(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        marked.into(),
    ];
    let plain = train_on(text.as_bytes());
    assert!(
        plain.out.contains("\\u{1b}") && !plain.out.contains('\u{1b}'),
        "{}",
        plain.out
    );
    for form in forms {
        assert_eq!(
            train_on(&form).report()["weights_digest"],
            plain.report()["weights_digest"]
        );
    }
}

#[test]
fn a_text_that_is_too_short_or_in_another_encoding_is_named_as_such() {
    let long = "word ".repeat(100);
    let unmarked: Vec<u8> = long.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin = [long.as_bytes(), b"\ncaf\xe9"].concat();
    let cases: [(&[u8], _); 4] = [
        (b"", "too short: it has 0 characters"),
        (
            &long.as_bytes()[..320],
            "it has 320 characters, and needs 321",
        ),
        (&latin, "line 2 is not UTF-8 text"),
        (&unmarked, "line 1 is not UTF-8 text"),
    ];
    for (bytes, reason) in cases {
        train_on(bytes).assert_fails(1, &["my text.txt", reason]);
    }
    assert_eq!(train_on(&long.as_bytes()[..321]).report()["steps"], 1);
}

#[test]
fn damaged_texts_train_or_are_named_with_little_memory() {
    with_little_memory(|| {
        let text = format!("\u{feff}{}", "Grüße, 世界 🌍\r\n".repeat(40));
        let wide = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let (forms, mut rng) = ([wide, text.into_bytes()], StdRng::seed_from_u64(0));
        for form in forms.iter().cycle().take(40) {
            train_on(&damaged(form, &mut rng)).assert_survives("my text.txt");
        }
    });
}

#[test]
fn a_text_past_the_limit_is_refused_unread() {
    with_little_memory(|| {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len((1 << 30) + 1).unwrap();
        Run::of(program("language", "--data").arg(file.path()))
            .assert_fails(1, &["larger than 1 GiB"]);
    });
}
