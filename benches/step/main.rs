//! Times the optimizer step alone, from scaled f16 gradients to new weights.
//!
//! The baseline is what a careful user writes with Burn: unscale and sum the squares per tensor, read
//! the total once, then Burn's AdamW. Only our side also writes the f16 working copy.

#[path = "../common/mod.rs"]
mod common;
mod compact;
mod host;
mod shapes;
mod tensors;

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use burn::optim::{AdamWConfig, GradientsParams};
use burn::tensor::{DType, Tensor};
use serde_json::{Value, json};

use common::pytorch::PyTorch;
use common::{Bench, rounded};
use tensors::{LEARNING_RATE, Ours, SCALE, Tensors, distance, for_pairs};

/// The f16 gradient is read twice. The f32 weight and both moments are read and written, and the f16
/// weight is written.
const BYTES_PER_ELEMENT: usize = 2 * 2 + 3 * 8 + 2;

#[derive(clap::Args)]
struct Flags {
    /// Also runs each case in PyTorch, in turns with ours. PYTHON names the interpreter [default: python3]
    #[arg(long)]
    pytorch: bool,
}

fn main() -> ExitCode {
    run(std::env::args_os().collect())
}

pub fn run(args: Vec<OsString>) -> ExitCode {
    let cases = [
        "small",
        "large",
        "resnet50",
        "resnet50-channels-last",
        "base",
        "tensors-x10",
        "size-x10",
        "gpt2",
        "host",
        "staggered",
        "wrapping",
        "large-compact",
        "resnet50-compact",
        "gpt2-compact",
    ];
    common::run_with(args, &cases, |bench, case, flags: &Flags| match case {
        "host" => host::per_tensor(bench, 160),
        "staggered" => host::staggered(bench),
        "wrapping" => host::wrapping(bench),
        _ => match case.strip_suffix("-compact") {
            Some(model) => compact::compare(bench, model),
            None => compare(bench, case, flags.pytorch),
        },
    })
}

fn compare(bench: &Bench, case: &str, with_pytorch: bool) -> Result<Value> {
    let shapes = shapes::of(case, bench.is_gpu);
    let elements: usize = shapes.iter().map(|it| it.iter().product::<usize>()).sum();
    let (inner, channels_last) = (
        bench.device.clone().inner(),
        case.ends_with("channels-last"),
    );
    let theirs = json!({ "shapes": shapes, "channels_last": channels_last });
    let pytorch = with_pytorch.then(|| PyTorch::start(&theirs, bench.large));
    let mut pytorch = pytorch.transpose()?;
    let [scaled, wide] = [DType::F16, DType::F32].map(|dtype| {
        let grads = Tensors::random(&shapes, 1, dtype, &inner);
        if channels_last {
            grads.channels_last()
        } else {
            grads
        }
    });
    let start = Tensors::random(&shapes, 2, DType::F32, &bench.device);

    let before = bench.bytes_in_use()?;
    let mut fused = Ours::new(start.clone(), &bench.device)?;
    let mut ours = || fused.step(&scaled);

    let (mut careful, mut adamw) = (start.clone(), AdamWConfig::new().init());
    let mut baseline = || {
        let (mut grads, mut squares) = (GradientsParams::new(), Vec::new());
        for_pairs!((param, grad) in (careful, scaled) {
            let grad = grad.val().cast(DType::F32) * SCALE.recip();
            squares.push(grad.clone().square().sum());
            grads.register(param.id, grad);
        });
        if Tensor::cat(squares, 0)
            .sum()
            .try_into_scalar::<f32>()?
            .is_finite()
        {
            careful = adamw.step(LEARNING_RATE, std::mem::take(&mut careful), grads);
        }
        Ok(())
    };

    let (mut unchecked, mut bare_adamw) = (start.clone(), AdamWConfig::new().init());
    let mut bare = || {
        let grads = wide.as_gradients_of(&unchecked);
        unchecked = bare_adamw.step(LEARNING_RATE, std::mem::take(&mut unchecked), grads);
        Ok(())
    };

    let first_step = bench.time(1, &mut ours)?;
    let bytes = bench.bytes_since(before)?;
    // The gradients were made before that reading, and they count.
    let peak = bench.peak_bytes(&mut ours)?.zip(before);
    let peak = peak.map(|(peak, before)| rounded((peak - before) as f64 / elements as f64 + 2.0));
    let baseline_first_step = bench.time(1, &mut baseline)?;
    baseline()?;
    let theirs = |steps| {
        pytorch
            .as_mut()
            .map_or(Ok(Duration::ZERO), |it| it.time(steps))
    };
    let ([ours_time, baseline_time, bare_time], pytorch_time) =
        bench.alternate_with([&mut ours, &mut baseline, &mut bare], theirs)?;
    let (launches, baseline_launches) =
        (bench.launches(&mut ours)?, bench.launches(&mut baseline)?);

    let (moved, apart) = (
        distance(&careful, &start)?,
        distance(&careful, &fused.model.finish()?)?,
    );
    ensure!(
        apart < 1e-3 * moved,
        "the sides disagree: weights moved by {moved} and are {apart} apart"
    );
    let bytes_per_ms = (elements * BYTES_PER_ELEMENT) as f64 / ours_time.ms();
    let mut figures = json!({
        "tensors": shapes.len(),
        "elements": elements,
        "ours_ms": ours_time.ms(),
        "baseline_ms": baseline_time.ms(),
        "bare_adamw_ms": bare_time.ms(),
        "speedup": ours_time.speedup_over(&baseline_time),
        "launches": launches,
        "baseline_launches": baseline_launches,
        "bandwidth_fraction": rounded(bytes_per_ms / bench.copy_bytes_per_ms()?),
        "first_step_ms": rounded(first_step.as_secs_f64() * 1e3),
        "baseline_first_step_ms": rounded(baseline_first_step.as_secs_f64() * 1e3),
        "ours_bytes": bytes,
        "peak_bytes_per_parameter": peak,
        "host_us_per_tensor": host::per_tensor(bench, shapes.len())?["host_us_per_tensor"],
    });
    if let Some(pytorch) = pytorch {
        figures["pytorch"] = json!(pytorch.about);
        figures["pytorch_ms"] = json!(pytorch_time.ms());
        figures["speedup_over_pytorch"] = json!(ours_time.speedup_over(&pytorch_time));
    }
    Ok(figures)
}
