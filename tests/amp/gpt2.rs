//! The `gpt2` trainer, on a tiny model that `transformers` has saved.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use super::harness::assert_says;
use super::programs::{Run, program};
use super::support::backend;

const TINY: &str = "tests/fixtures/pytorch/gpt2";

fn run(model: impl AsRef<Path>, output: &Path, flags: &str) -> Run {
    let mut command = program("gpt2", &format!("--json --context 16 {flags}"));
    Run::of(
        command
            .arg("--model")
            .arg(model.as_ref())
            .arg("--output")
            .arg(output),
    )
}

fn changed(settings: Value) -> tempfile::TempDir {
    changed_copy(TINY, settings)
}

/// A copy of a `model`, with other settings.
pub fn changed_copy(model: &str, settings: Value) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for file in ["tokenizer.json", "model.safetensors"] {
        fs::copy(Path::new(model).join(file), folder.path().join(file)).unwrap();
    }
    let mut config: Value =
        serde_json::from_slice(&fs::read(Path::new(model).join("config.json")).unwrap()).unwrap();
    config
        .as_object_mut()
        .unwrap()
        .extend(settings.as_object().unwrap().clone());
    fs::write(
        folder.path().join("config.json"),
        format!("\u{feff}{config}\r\n"),
    )
    .unwrap();
    folder
}

pub fn tensor_names(folder: &Path) -> Vec<String> {
    let bytes = fs::read(folder.join("model.safetensors")).unwrap();
    let header: Value = serde_json::Deserializer::from_slice(&bytes[8..])
        .into_iter()
        .next()
        .unwrap()
        .unwrap();
    assert_eq!(header["__metadata__"]["format"], "pt");
    let mut names: Vec<_> = header
        .as_object()
        .unwrap()
        .iter()
        .map(|(name, it)| format!("{name} {} {}", it["shape"], it["dtype"]))
        .collect();
    names.sort();
    names
}

#[test]
fn it_agrees_with_pytorch_lowers_the_loss_and_saves_what_it_was_given_in_the_same_form() {
    for flags in ["", "--mode autocast", "--optimizer-state compact"] {
        let output = tempfile::tempdir().unwrap();
        let trained = run(
            TINY,
            output.path(),
            &format!("--backend cpu --half-on-cpu --steps 20 {flags}"),
        );
        let report = trained.report();
        assert_says(&trained.err, &["the logits are within"]);
        assert!(
            !trained.err.contains("warning") && trained.out.lines().count() > 2,
            "{}",
            trained.err
        );
        assert!(
            report["test_loss"].as_f64() < report["initial_test_loss"].as_f64(),
            "{report}"
        );
        assert_eq!(tensor_names(output.path()), tensor_names(Path::new(TINY)));

        let again = run(
            output.path(),
            tempfile::tempdir().unwrap().path(),
            &format!("--backend cpu --half-on-cpu --steps 1 {flags}"),
        );
        assert_eq!(again.report()["initial_test_loss"], report["test_loss"]);
    }
}

#[test]
fn on_the_gpu_it_passes_its_check_of_the_logits_and_trains() {
    let output = tempfile::tempdir().unwrap();
    let trained = run(
        TINY,
        output.path(),
        &format!(
            "--backend {} --steps 2 --data {}",
            backend(),
            short_text(output.path())
        ),
    );
    assert_eq!(trained.report()["applied_steps"], 2);
    assert_says(&trained.err, &["on the CPU, the logits are within"]);
}

pub fn short_text(folder: &Path) -> String {
    let path = folder.join("text");
    fs::write(&path, "Light of the Sun, refracted in a Prism.\n".repeat(9)).unwrap();
    path.display().to_string()
}

#[test]
fn the_tokenizers_settings_go_with_the_model_which_only_its_own_run_replaces() {
    let (model, output) = (
        changed(json!({ "activation_function": "gelu_pytorch_tanh" })),
        tempfile::tempdir().unwrap(),
    );
    let (settings, name) = (r#"{"eos_token": "Ω"}"#, "tokenizer_config.json");
    fs::write(model.path().join(name), settings).unwrap();
    let resuming = |steps: u32| {
        format!(
            "--backend cpu --steps {steps} --resume --checkpoint {}",
            model.path().join("run").display()
        )
    };
    for steps in [1, 2] {
        run(model.path(), output.path(), &resuming(steps)).report();
    }
    assert_eq!(
        fs::read_to_string(output.path().join(name)).unwrap(),
        settings
    );

    fs::write(output.path().join("model.safetensors"), "another's").unwrap();
    run(model.path(), output.path(), &resuming(3)).assert_fails(1, &["already"]);
}

#[test]
fn what_it_cannot_use_is_named_before_it_trains() {
    let scratch = tempfile::tempdir().unwrap();
    let fails = |model: &Path, flags: &str, parts: &[&str]| {
        let failed = run(
            model,
            &scratch.path().join("out"),
            &format!("--backend cpu --steps 1 {flags}"),
        );
        failed.assert_fails(1, parts);
        assert!(!failed.err.contains("training on"), "{}", failed.err);
    };
    fails(
        &Path::new(TINY).join("model.safetensors"),
        "",
        &["is not a folder"],
    );
    fails(scratch.path(), "", &["config.json"]);
    fails(
        changed(json!({ "model_type": "llama" })).path(),
        "",
        &["`model_type` is \"llama\""],
    );
    fails(changed(json!({ "n_head": 3 })).path(), "", &["`n_head`"]);
    fails(
        changed(json!({ "n_head": 4 })).path(),
        "",
        &["differ from PyTorch's"],
    );
    fails(
        changed(json!({ "n_layer": 1 })).path(),
        "",
        &["model.safetensors", "h.1."],
    );
    fails(
        changed(json!({ "n_layer": 3 })).path(),
        "",
        &["model.safetensors", "h.2."],
    );
    fails(
        changed(json!({ "n_embd": 32 })).path(),
        "",
        &["model.safetensors"],
    );
    fails(
        changed(json!({ "n_positions": 8 })).path(),
        "",
        &["--context is 16", "8 positions"],
    );
    fails(
        changed(json!({ "vocab_size": 100 })).path(),
        "",
        &["another model's"],
    );

    let text = scratch.path().join("short.txt");
    fs::write(&text, "Too short.").unwrap();
    fails(
        Path::new(TINY),
        &format!("--data {}", text.display()),
        &["short.txt", "needs 33"],
    );
    let own = changed(json!({}));
    run(own.path(), own.path(), "--backend cpu").assert_fails(1, &["Choose another --output"]);
}

#[test]
fn a_text_gives_the_same_run_however_it_was_saved() {
    let scratch = tempfile::tempdir().unwrap();
    let text = "Light of the Sun, refracted in a Prism. Ça marche.\n".repeat(9);
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let digests = [
        text.into_bytes(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.into_bytes(),
    ]
    .map(|bytes| {
        let path = scratch.path().join("text");
        fs::write(&path, bytes).unwrap();
        run(
            TINY,
            tempfile::tempdir().unwrap().path(),
            &format!("--backend cpu --steps 2 --data {}", path.display()),
        )
        .report()["weights_digest"]
            .take()
    });
    assert!(digests.iter().all(|it| *it == digests[0]), "{digests:?}");
}

#[test]
fn on_wgpu_a_table_that_the_adapter_cannot_bind_is_an_error_that_names_the_cpu() {
    let (huge, output) = (
        changed(json!({ "vocab_size": 16_000_000, "n_embd": 8192 })),
        tempfile::tempdir().unwrap(),
    );
    let failed = run(huge.path(), output.path(), "--backend wgpu");
    failed.assert_fails(1, &["500000 MiB"]);
    assert_says(&failed.err, &["cannot bind", "--backend cpu"]);
}
