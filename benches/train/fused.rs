//! What a transformer keeps for its backward pass: with Burn's layers, and with the drop-ins in both modes.

use anyhow::{Result, ensure};
use burn::module::Module;
use burn::nn::transformer::TransformerEncoderConfig;
use burn::nn::{Linear, LinearConfig};
use burn::tensor::{DType, Device, Int, Tensor};
use burn_amp::{CrossEntropyLoss, Embedding, EmbeddingConfig};
use serde_json::{Value, json};

use super::Trainer;
use super::common::{Bench, rounded};
use super::encoder::Encoder;
use super::models::{Movable, Text, Workload};

/// It has the records of the one from Burn's layers.
#[derive(Module, Debug)]
struct Net {
    tokens: Embedding,
    positions: Embedding,
    encoder: Encoder,
    head: Linear,
}

struct Fused(Text);

impl Workload for Fused {
    type Net = Net;

    fn build(&self, device: &Device) -> Net {
        let (text, width) = (&self.0, self.0.config.d_model);
        Net {
            tokens: EmbeddingConfig::new(text.vocabulary, width).init(device),
            positions: EmbeddingConfig::new(text.tokens.dims()[1], width).init(device),
            encoder: Encoder::new(&text.config, device),
            head: LinearConfig::new(width, text.vocabulary).init(device),
        }
    }

    fn logits(&self, net: &Net, _: DType) -> Tensor<2> {
        let x = net.tokens.forward(self.0.tokens.clone()) + net.positions.weight.val().unsqueeze();
        net.head.forward(net.encoder.forward(x)).flatten(0, 1)
    }

    fn targets(&self) -> Tensor<1, Int> {
        self.0.targets()
    }

    fn loss(&self, logits: Tensor<2>, _: DType) -> Tensor<1> {
        CrossEntropyLoss::new(None, &logits.device()).forward(logits, self.targets())
    }
}

/// The loss of a second step, and the bytes that its forward pass adds.
fn activations<W: Workload>(
    bench: &Bench,
    trainer: &mut Trainer<W::Net>,
    work: &W,
) -> Result<(f64, Option<u64>)> {
    trainer.step(work)?;
    let before = bench.bytes_in_use()?;
    let loss = trainer.loss(work);
    let figures = (loss.clone().try_into_scalar()?, bench.bytes_since(before)?);
    trainer.update(loss)?;
    Ok(figures)
}

pub fn measure(bench: &Bench) -> Result<Value> {
    let (sizes, [width, heads, layers]) = match bench.large {
        true => ([8, 512, 50_257], [768, 12, 6]),
        false => ([2, 256, 4096], [128, 4, 2]),
    };
    let config = TransformerEncoderConfig::new(width, 4 * width, heads, layers).with_dropout(0.1);
    let (local, hosted) = (&bench.device, &bench.autocast()?);
    let stock = &Text::of(sizes, config, local);
    let (fused, hosted_fused) = (&Fused(stock.on(local)), &Fused(stock.on(hosted)));
    let record = stock.build(local).into_record();

    let mut full = Trainer::plain(stock.build(local).load_record(record.clone()), DType::F32);
    let mut burns = Trainer::mixed(stock.build(local).load_record(record.clone()))?;
    let mut ours = Trainer::mixed(fused.build(local).load_record(record.clone()))?;
    let mut cast = Trainer::mixed(hosted_fused.build(hosted).load_record(record))?;
    let (full_loss, full_bytes) = activations(bench, &mut full, stock)?;
    let (_, burns_bytes) = activations(bench, &mut burns, stock)?;
    let (ours_loss, ours_bytes) = activations(bench, &mut ours, fused)?;
    let (cast_loss, cast_bytes) = activations(bench, &mut cast, hosted_fused)?;
    for loss in [ours_loss, cast_loss] {
        // Each side draws its own dropout.
        ensure!(
            (loss / full_loss - 1.0).abs() < 0.01,
            "our loss is {loss}, and in f32 it is {full_loss}"
        );
    }

    let [ours_time, burns_time, full_time, cast_time] = bench.alternate([
        &mut || ours.step(fused),
        &mut || burns.step(stock),
        &mut || full.step(stock),
        &mut || cast.step(hosted_fused),
    ])?;
    let share = |bytes: Option<u64>| Some(rounded(bytes? as f64 / full_bytes? as f64));
    Ok(json!({
        "ours_ms": ours_time.ms(),
        "baseline_ms": burns_time.ms(),
        "f32_ms": full_time.ms(),
        "autocast_ms": cast_time.ms(),
        "speedup": ours_time.speedup_over(&burns_time),
        "speedup_over_f32": ours_time.speedup_over(&full_time),
        "f32_activation_bytes": full_bytes,
        "activation_bytes": ours_bytes,
        "activations_over_f32": share(ours_bytes),
        "baseline_activations_over_f32": share(burns_bytes),
        "autocast_activations_over_f32": share(cast_bytes),
        "ours_loss": rounded(ours_loss),
        "f32_loss": rounded(full_loss),
        "autocast_loss": rounded(cast_loss),
    }))
}
