//! Whole steps of a Llama in f16, and their peak memory. `benches/pytorch.py` has the same cases.

use anyhow::{Result, ensure};
use burn::module::Module;
use burn_amp::{CheckpointWriter, FusedAdamWConfig, Precision};
use serde_json::{Value, json};

use super::common::{Bench, median, rounded};
use super::llama::{Net, Sizes};
use super::models::random_ints;
use super::{LEARNING_RATE, wrapped};

pub const CASES: [&str; 4] = ["llama", "llama-lean", "llama-lean-long", "llama-lora"];

const RANK: usize = 8;

/// With the batch and the length. The large sizes are those of SmolLM2-135M.
pub fn sizes(case: &str, bench: &Bench) -> (Sizes, [usize; 2]) {
    let is_lora = case == "llama-lora";
    let [vocabulary, width, inner, layers, heads, key_heads] = match bench.large || is_lora {
        _ if bench.is_trial => [256, 32, 64, 2, 2, 1],
        true => [49_152, 576, 1536, 30, 9, 3],
        false => [4096, 128, 352, 12, 4, 4],
    };
    let [batch, length] = match bench.large {
        true => [8, 1024],
        false if is_lora || bench.is_trial => [1, 32],
        false => [2, 512],
    };
    let sizes = Sizes {
        vocab_size: vocabulary,
        hidden_size: width,
        intermediate_size: inner,
        num_hidden_layers: layers,
        num_attention_heads: heads,
        num_key_value_heads: Some(key_heads),
        tie_word_embeddings: true,
        ..Sizes::default()
    };
    (
        sizes,
        [
            batch,
            if case == "llama-lean-long" {
                4 * length
            } else {
                length
            },
        ],
    )
}

/// The peak is what the pool has in use beyond the start: the batch, weights, optimizer state, activations and gradients.
pub fn measure(bench: &Bench, case: &str) -> Result<Value> {
    let (device, before) = (&bench.device, bench.bytes_in_use()?);
    let (sizes, [batch, length]) = sizes(case, bench);
    let tokens = random_ints([batch, length], sizes.vocab_size, device);
    let targets = random_ints([batch * length], sizes.vocab_size, device);
    let mut net = Net::new(&sizes, length, case != "llama", device);
    let mut trained = net.num_params();
    if case == "llama-lora" {
        net = net.with_adapters(RANK, 0);
        trained = net.num_params() - trained;
    }
    let mut model = wrapped(Precision::F16, net)?;
    let compact = case.starts_with("llama-lean");
    let mut optim = FusedAdamWConfig::new().with_compact_state(compact).init();
    let loss_of = |net: &Net| net.loss(net.hidden(tokens.clone()).flatten(0, 1), targets.clone());
    let (mut losses, mut in_use) = (Vec::new(), None);
    let mut step = |reads: bool| {
        let loss = loss_of(&model);
        if reads {
            in_use = bench.bytes_since(before)?;
        }
        losses.push(loss.clone().inner());
        Ok(model.step(&mut optim, LEARNING_RATE, model.backward(loss))?)
    };
    // A step takes minutes on a software adapter, so those that measure memory are also the warm-up.
    bench.time(1, &mut || step(false))?;
    // Autotune's trials leave pages behind that no step needs.
    device.memory_cleanup();
    let resting = bench.bytes_since(before)?;
    let launches = bench.launches(&mut || step(true))?;
    let peak = bench
        .peak_bytes(&mut || step(false))?
        .zip(before)
        .map(|(peak, before)| peak - before);
    let times =
        (0..bench.rounds).map(|_| Ok(bench.time(1, &mut || step(false))?.as_secs_f64() * 1e3));
    let ms = median(times.collect::<Result<_>>()?);
    let kept = in_use.zip(resting).map(|(now, resting)| now - resting);
    let [first_loss, last_loss] =
        [0, losses.len() - 1].map(|at| losses[at].clone().into_scalar::<f64>());

    let mut figures = json!({
        "ours_ms": rounded(ms),
        "peak_bytes": peak,
        "resting_bytes": resting,
        "kept_bytes": kept,
        "gradient_bytes": trained * model.computes_in().dtype().size(),
        "launches": launches,
        "trained_parameters": trained,
        "first_loss": rounded(first_loss),
        "last_loss": rounded(last_loss),
    });
    if case == "llama-lora" {
        let folder = tempfile::tempdir()?;
        let (path, writer) = (folder.path().join("run"), CheckpointWriter::new());
        writer
            .part_without_frozen("model", &model)
            .part("optimizer", &optim)
            .save(&path, &())?;
        let bytes = std::fs::metadata(path)?.len();
        figures["checkpoint_bytes"] = bytes.into();
        figures["checkpoint_over_adapters"] = rounded(bytes as f64 / (4 * trained) as f64).into();
    }
    ensure!(
        last_loss < first_loss && model.report()?.skipped_steps() == 0,
        "the loss on one batch did not fall, or a step was skipped: {figures}"
    );
    Ok(figures)
}
