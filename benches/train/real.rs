//! Whole steps of ResNet-50 and GPT-2, and their peak memory. `benches/pytorch.py` has the same cases.
//!
//! Each case is one side, so that it has the device's memory to itself. In f32 that is the same network under Burn's AdamW.

use anyhow::{Result, ensure};
use burn::module::{Module, ModuleMapper, Param};
use burn::optim::AdamWConfig;
use burn::tensor::{DType, Device, Distribution, Int, Tensor};
use burn_amp::{CrossEntropyLoss, FusedAdamWConfig, Precision};
use serde_json::{Value, json};

use super::common::{Bench, rounded};
use super::gpt2::{Net, Sizes};
use super::models::{Workload, random_ints};
use super::resnet::ResNet;
use super::{LEARNING_RATE, Trainer, wrapped};

pub const CASES: [&str; 8] = [
    "resnet50-f16",
    "resnet50-bf16",
    "resnet50-f32",
    "gpt2-f16",
    "gpt2-bf16",
    "gpt2-f32",
    "resnet50-captured",
    "gpt2-captured",
];

struct Photos {
    /// Channels-last in memory.
    images: Tensor<4>,
    targets: Tensor<1, Int>,
    width: usize,
    stages: &'static [usize],
    classes: usize,
}

impl Photos {
    fn new(large: bool, device: &Device) -> Self {
        let (batch, side, classes) = if large { (64, 224, 1000) } else { (4, 16, 16) };
        let images = Tensor::<4>::random(
            [batch, side, side, 3],
            Distribution::Normal(0.0, 1.0),
            device,
        );
        Self {
            images: images.permute([0, 3, 1, 2]),
            targets: random_ints([batch], classes, device),
            width: if large { 64 } else { 8 },
            stages: if large { &[3, 4, 6, 3] } else { &[1, 1] },
            classes,
        }
    }
}

impl Workload for Photos {
    type Net = ResNet;

    fn build(&self, device: &Device) -> ResNet {
        ResNet::new(self.width, self.stages, self.classes, device)
    }

    fn logits(&self, net: &ResNet, dtype: DType) -> Tensor<2> {
        net.forward(self.images.clone().cast(dtype))
    }

    fn targets(&self) -> Tensor<1, Int> {
        self.targets.clone()
    }
}

struct Prose {
    tokens: Tensor<2, Int>,
    targets: Tensor<1, Int>,
    sizes: Sizes,
}

impl Prose {
    fn new(large: bool, device: &Device) -> Self {
        let (batch, length, vocab_size) = if large {
            (8, 1024, 50_257)
        } else {
            (2, 32, 257)
        };
        let (n_embd, n_head, n_layer) = if large { (768, 12, 12) } else { (32, 2, 2) };
        Self {
            tokens: random_ints([batch, length], vocab_size, device),
            targets: random_ints([batch * length], vocab_size, device),
            sizes: Sizes {
                vocab_size,
                n_positions: length,
                n_embd,
                n_layer,
                n_head,
                n_inner: None,
                layer_norm_epsilon: 1e-5,
                embd_pdrop: 0.1,
                attn_pdrop: 0.1,
                resid_pdrop: 0.1,
            },
        }
    }
}

/// Draws every matrix as GPT-2 does.
struct Narrow;

impl ModuleMapper for Narrow {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        match D {
            2 => param.map(|it| {
                it.random_like(Distribution::Normal(0.0, 0.02))
                    .detach()
                    .require_grad()
            }),
            _ => param,
        }
    }
}

impl Workload for Prose {
    type Net = Net;

    fn build(&self, device: &Device) -> Net {
        Net::new(&self.sizes, device).map(&mut Narrow)
    }

    fn logits(&self, net: &Net, _: DType) -> Tensor<2> {
        net.logits(net.hidden(self.tokens.clone()).flatten(0, 1))
    }

    fn targets(&self) -> Tensor<1, Int> {
        self.targets.clone()
    }

    fn loss(&self, logits: Tensor<2>, _: DType) -> Tensor<1> {
        CrossEntropyLoss::new(None, &logits.device()).forward(logits, self.targets())
    }
}

pub fn measure(bench: &Bench, case: &str) -> Result<Value> {
    let precision = match case.rsplit('-').next() {
        Some("f16" | "captured") => Precision::F16,
        Some("bf16") => Precision::Bf16,
        _ => Precision::F32,
    };
    // Most adapters of wgpu lack bf16. Without f16 there is nothing to measure, and the wrapper says so.
    if precision == Precision::Bf16 && !Precision::supported_by(&bench.device).contains(&precision)
    {
        return Ok(json!({ "unsupported": precision }));
    }
    let before = bench.bytes_in_use()?;
    let (large, device) = (bench.large, &bench.device);
    match (case.starts_with("gpt2"), case.ends_with("captured")) {
        (true, false) => train(bench, &Prose::new(large, device), precision, before),
        (false, false) => train(bench, &Photos::new(large, device), precision, before),
        (true, true) => replay(bench, &Prose::new(large, device)),
        (false, true) => replay(bench, &Photos::new(large, device)),
    }
}

/// The step in f16 as a graph. The batch stays where it is, as in PyTorch's case.
fn replay(bench: &Bench, work: &impl Workload) -> Result<Value> {
    let model = wrapped(Precision::F16, work.build(&bench.device))?;
    let dtype = model.computes_in().dtype();
    let mut step = model.capture(FusedAdamWConfig::new().init(), |model, ()| {
        work.loss(work.logits(model, dtype), DType::F32)
    });
    let first_loss: f64 = step.run((), LEARNING_RATE)?.try_into_scalar()?;
    bench.device.memory_cleanup();
    let [time] = bench.alternate([&mut || Ok(step.run((), LEARNING_RATE).map(drop)?)])?;
    let last_loss: f64 = step.run((), LEARNING_RATE)?.try_into_scalar()?;
    let figures = json!({
        "ours_ms": time.ms(),
        "reserved_bytes": bench.device.memory_pool_usage().map(|it| it.bytes_reserved),
        "first_loss": rounded(first_loss),
        "last_loss": rounded(last_loss),
    });
    let has_learned = last_loss < first_loss && step.scaler().report()?.skipped_steps() == 0;
    ensure!(
        has_learned,
        "the loss on one batch did not fall, or a step was skipped: {figures}"
    );
    Ok(figures)
}

/// The peak is what the pool has in use beyond `before`: the batch, weights, optimizer state, activations and gradients.
fn train(
    bench: &Bench,
    work: &impl Workload,
    precision: Precision,
    before: Option<u64>,
) -> Result<Value> {
    let net = work.build(&bench.device);
    let parameters = net.num_params();
    let mut trainer = match precision {
        Precision::F32 => Trainer::Plain(net, AdamWConfig::new().init(), DType::F32),
        half => Trainer::mixed_in(half, net)?,
    };
    let mut first_loss = 0.0;
    let first_step = bench.time(1, &mut || {
        trainer.step_with_loss(work).map(|loss| first_loss = loss)
    })?;
    // Autotune's trials leave pages behind that no step needs.
    bench.device.memory_cleanup();
    let [time] = bench.alternate([&mut || trainer.step(work)])?;
    let peak = bench.peak_bytes(&mut || trainer.step(work))?;
    let launches = bench.launches(&mut || trainer.step(work))?;
    let last_loss = trainer.step_with_loss(work)?;
    let figures = json!({
        "ours_ms": time.ms(),
        "first_step_ms": rounded(first_step.as_secs_f64() * 1e3),
        "peak_bytes": peak.zip(before).map(|(peak, before)| peak - before),
        "reserved_bytes": bench.device.memory_pool_usage().map(|it| it.bytes_reserved),
        "launches": launches,
        "parameters": parameters,
        "first_loss": rounded(first_loss),
        "last_loss": rounded(last_loss),
    });
    ensure!(
        last_loss < first_loss,
        "the loss on one batch did not fall: {figures}"
    );
    trainer.check_no_step_was_skipped()?;
    Ok(figures)
}
