//! What a saver of memory does by itself, beside what it replaces. Each side is a forward and a backward pass in f16.

use anyhow::{Result, ensure};
use burn::module::{Lora, Module};
use burn::tensor::ops::AttentionModuleOptions;
use burn::tensor::{DType, Distribution, Tensor, module};
use burn_amp::layers::{Linear, attention};
use burn_amp::{CrossEntropyLoss, Precision};
use serde_json::{Value, json};

use super::common::{Bench, rounded};
use super::lean::sizes;
use super::models::random_ints;
use super::wrapped;

pub const CASES: [&str; 4] = [
    "saver-attention",
    "saver-attention-long",
    "saver-head",
    "saver-adapter",
];

pub fn measure(bench: &Bench, case: &str) -> Result<Value> {
    let (device, (sizes, [batch, length])) = (&bench.device, sizes("llama", bench));
    let (width, vocabulary) = (sizes.hidden_size, sizes.vocab_size);
    match case {
        "saver-head" => {
            let targets = random_ints([batch * length], vocabulary, device);
            let input = leaf([batch * length, width], bench);
            let (weight, loss) = (
                leaf([width, vocabulary], bench),
                CrossEntropyLoss::new(None, device),
            );
            compare(
                bench,
                || loss.forward_linear(input.clone(), weight.clone(), None, targets.clone()),
                || loss.forward(input.clone().matmul(weight.clone()), targets.clone()),
            )
        }
        "saver-adapter" => {
            let (side, input) = (8 * width, leaf([32, 8 * width], bench));
            let layer = burn::nn::LinearConfig::new(side, side).init(device);
            let layer = layer.apply_lora(Lora::new(8, 16.0));
            let ours = wrapped(Precision::F16, Linear::from(layer.clone()))?;
            let theirs = wrapped(Precision::F16, layer)?;
            compare(
                bench,
                || mean_square(ours.forward(input.clone())),
                || mean_square(theirs.forward(input.clone())),
            )
        }
        _ => {
            let length = if case == "saver-attention-long" {
                4 * length
            } else {
                length
            };
            // Burn's would not fit a device with a whole batch of long sequences.
            let shape = [1, sizes.num_attention_heads, length, sizes.depth()];
            let [query, key, value] = [(); 3].map(|()| leaf(shape, bench));
            let causal = AttentionModuleOptions {
                is_causal: true,
                ..Default::default()
            };
            let through = |attend: fn(_, _, _, _, _, _) -> Tensor<4>| {
                mean_square(attend(
                    query.clone(),
                    key.clone(),
                    value.clone(),
                    None,
                    None,
                    causal,
                ))
            };
            compare(bench, || through(attention), || through(module::attention))
        }
    }
}

fn leaf<const D: usize>(shape: [usize; D], bench: &Bench) -> Tensor<D> {
    let values = Tensor::<D>::random(shape, Distribution::Normal(0.0, 0.3), &bench.device);
    values.cast(DType::F16).detach().require_grad()
}

fn mean_square<const D: usize>(output: Tensor<D>) -> Tensor<1> {
    output.square().mean().cast(DType::F32)
}

/// The bytes are those that a side adds to its inputs and weights. The peak includes their gradients.
fn compare(
    bench: &Bench,
    ours: impl Fn() -> Tensor<1>,
    theirs: impl Fn() -> Tensor<1>,
) -> Result<Value> {
    let passes = |side: &dyn Fn() -> Tensor<1>| {
        let _grads = (side() * 1024.0).backward();
        // A gradient that is dropped while still queued would never be computed.
        Ok(bench.device.sync()?)
    };
    let times = bench.alternate([&mut || passes(&ours), &mut || passes(&theirs)])?;
    let mut figures = json!({ "speedup": times[0].speedup_over(&times[1]) });
    let mut losses = Vec::new();
    let sides: [(_, &dyn Fn() -> Tensor<1>); 2] = [("ours", &ours), ("baseline", &theirs)];
    for ((name, side), time) in sides.into_iter().zip(times) {
        let before = bench.bytes_in_use()?;
        let peak = bench.peak_bytes(&mut || passes(side))?.zip(before);
        let loss = side();
        figures[format!("{name}_ms")] = time.ms().into();
        figures[format!("{name}_kept_bytes")] = bench.bytes_since(before)?.into();
        figures[format!("{name}_peak_bytes")] = peak.map(|(peak, before)| peak - before).into();
        losses.push(loss.clone().try_into_scalar::<f64>()?);
        loss.backward();
        figures[format!("{name}_launches")] = bench.launches(&mut || passes(side))?.into();
    }
    let error = (losses[0] / losses[1] - 1.0).abs();
    ensure!(
        error < 0.01,
        "our loss is {}, and the baseline's {}",
        rounded(losses[0]),
        rounded(losses[1])
    );
    Ok(figures)
}
