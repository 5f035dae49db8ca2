//! The `llama` trainer, on a tiny model that `transformers` has saved. What it shares with `gpt2` is tested there.

use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::gpt2::{changed_copy, short_text, tensor_names};
use super::harness::assert_says;
use super::programs::{Run, program};
use super::support::backend;

const TINY: &str = "tests/fixtures/pytorch/llama";

fn run(model: impl AsRef<Path>, flags: &str) -> (Run, tempfile::TempDir) {
    let [output, scratch] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let mut command = program("llama", &format!("--json --context 16 {flags}"));
    command
        .args(["--data", &short_text(scratch.path())])
        .arg("--model")
        .arg(model.as_ref())
        .arg("--output")
        .arg(output.path());
    (Run::of(&mut command), output)
}

#[test]
fn it_agrees_with_pytorch_lowers_the_loss_and_saves_the_tensors_that_it_was_given_in_f32() {
    for flags in ["", "--lora 4", "--lora 4 --keep-activations --dropout 0.1"] {
        let (trained, output) = run(TINY, &format!("--backend cpu --steps 20 {flags}"));
        let report = trained.report();
        assert_says(&trained.err, &["the logits are within"]);
        assert!(
            !trained.err.contains("saves no memory") && trained.out.lines().count() > 2,
            "{}",
            trained.err
        );
        assert!(
            report["test_loss"].as_f64() < report["initial_test_loss"].as_f64(),
            "{report}"
        );
        let given = tensor_names(Path::new(TINY))
            .into_iter()
            .map(|it| it.replace("BF16", "F32"));
        assert_eq!(tensor_names(output.path()), Vec::from_iter(given));

        let again = run(output.path(), "--backend cpu --steps 1").0.report();
        let gap =
            again["initial_test_loss"].as_f64().unwrap() - report["test_loss"].as_f64().unwrap();
        assert!(gap.abs() < 1e-5, "{again} after {report}");
    }
}

#[test]
fn on_the_gpu_it_trains_in_both_modes_and_as_a_graph_and_reports_its_peak() {
    let flags = format!("--backend {} --steps 3 --lora 2", backend());
    let [plain, captured, cast] = ["", "--capture", "--mode autocast"]
        .map(|more| run(TINY, &format!("{flags} {more}")).0.report());
    assert_eq!(plain["weights_digest"], captured["weights_digest"]);
    for report in [plain, captured, cast] {
        assert!(
            report["applied_steps"] == 3 && report["peak_bytes"].as_u64() > Some(30_000),
            "{report}"
        );
    }
}

#[test]
fn a_checkpoint_of_adapters_has_no_base_and_resumes_bit_for_bit() {
    let scratch = tempfile::tempdir().unwrap();
    // The rate is the same whatever the run's length.
    let flags = |steps| format!("--backend cpu --lora 1 --warmup 9 --steps {steps}");
    let resuming = |steps| {
        format!(
            "{} --resume --checkpoint {}",
            flags(steps),
            scratch.path().display()
        )
    };
    run(TINY, &resuming(2)).0.report();
    let saved = fs::read(scratch.path().join("checkpoint.bpk")).unwrap();
    let marks = String::from_utf8_lossy(&saved)
        .matches("embed_tokens.weight")
        .count();
    assert!(
        marks == 1 && String::from_utf8_lossy(&saved).contains(r#""embed_tokens.weight":{"shape""#)
    );
    let [resumed, whole] = [resuming(4), flags(4)].map(|it| run(TINY, &it).0.report());
    assert_eq!(resumed["weights_digest"], whole["weights_digest"]);
    run(TINY, &resuming(5).replace("--lora 1", "--lora 2"))
        .0
        .assert_fails(1, &["another model", "lora.a"]);
}

/// Puts the tensors whose names have `word` into a file of their own.
fn split(folder: &Path, word: &str) {
    let whole = fs::read(folder.join("model.safetensors")).unwrap();
    let start = 8 + u64::from_le_bytes(*whole.first_chunk().unwrap()) as usize;
    let mut header: Map<_, _> = serde_json::from_slice(&whole[8..start]).unwrap();
    header.remove("__metadata__");
    let mut places = Map::new();
    for (file, has_word) in [("first.safetensors", false), ("second.safetensors", true)] {
        let (mut own, mut data) = (header.clone(), Vec::new());
        own.retain(|name, _| name.contains(word) == has_word);
        for (name, tensor) in &mut own {
            let [from, to] =
                [0, 1].map(|at| start + tensor["data_offsets"][at].as_u64().unwrap() as usize);
            tensor["data_offsets"] = json!([data.len(), data.len() + to - from]);
            data.extend(&whole[from..to]);
            places.insert(name.clone(), file.into());
        }
        let mut own = Value::Object(own).to_string().into_bytes();
        own.resize(own.len().next_multiple_of(8), b' ');
        fs::write(
            folder.join(file),
            [&(own.len() as u64).to_le_bytes()[..], &own, &data].concat(),
        )
        .unwrap();
    }
    fs::remove_file(folder.join("model.safetensors")).unwrap();
    fs::write(
        folder.join("model.safetensors.index.json"),
        json!({ "weight_map": places }).to_string(),
    )
    .unwrap();
}

#[test]
fn weights_in_several_files_and_an_older_config_give_the_same_run() {
    let older = json!({
        "rope_parameters": null,
        "rope_theta": 100,
        "rope_scaling": { "type": "llama3", "factor": 4, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 32 },
    });
    let model = changed_copy(TINY, older);
    split(model.path(), "layers.1.");
    let [parted, whole] =
        [model.path(), Path::new(TINY)].map(|it| run(it, "--backend cpu --steps 2").0.report());
    assert_eq!(parted["weights_digest"], whole["weights_digest"]);

    fs::remove_file(model.path().join("second.safetensors")).unwrap();
    run(model.path(), "--backend cpu")
        .0
        .assert_fails(1, &["second.safetensors"]);
}

#[test]
fn what_it_cannot_use_is_named_before_it_trains() {
    for (settings, part) in [
        (json!({ "model_type": "gpt2" }), "`model_type` is \"gpt2\""),
        (
            json!({ "rope_parameters": { "rope_type": "yarn" } }),
            "`rope_type` is \"yarn\"",
        ),
        (json!({ "rope_parameters": null }), "differ from PyTorch's"),
        (json!({ "num_key_value_heads": 3 }), "does not divide"),
        (json!({ "num_attention_heads": 0 }), "a size is zero"),
        (json!({ "num_hidden_layers": 3 }), "layers.2."),
        (
            json!({ "quantization_config": {} }),
            "`quantization_config`",
        ),
    ] {
        run(
            changed_copy(TINY, settings).path(),
            "--backend cpu --steps 1",
        )
        .0
        .assert_fails(1, &[part]);
    }
    run(TINY, "--lora 0").0.assert_fails(2, &["--lora"]);
}
