//! Times forward and backward of our BatchNorm against Burn's, in the same type.
//!
//! On both sides the loss is a multiplication by a fixed tensor and a sum, which is timed too.

#[path = "../common/mod.rs"]
mod common;
mod streaming;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use burn::module::Module;
use burn::tensor::{DType, Distribution, Tensor};
use serde_json::{Value, json};

use common::{Bench, Cast, rounded};

/// Forward reads the input twice and writes once. Backward reads two tensors twice and writes once.
const PASSES: usize = 3 + 5;

fn main() -> ExitCode {
    run(std::env::args_os().collect())
}

pub fn run(args: Vec<OsString>) -> ExitCode {
    use common::When::{Always, Named};
    let cases = [
        ("resnet", Always),
        ("stem", Always),
        ("deep", Always),
        ("mlp", Always),
        ("resnet-channels-last", Always),
        ("resnet-f16", Always),
        ("stem-f16", Always),
        ("deep-f16", Always),
        ("mlp-f16", Always),
        ("resnet-channels-last-f16", Always),
        ("streaming", Named),
    ];
    common::run(args, &cases, |bench, case| {
        let dtype = if case.ends_with("-f16") {
            DType::F16
        } else {
            DType::F32
        };
        match case.trim_end_matches("-f16") {
            "resnet" => measure(bench, [32, 64, 28, 28], [0, 1, 2, 3], dtype),
            "stem" => measure(bench, [8, 3, 224, 224], [0, 1, 2, 3], dtype),
            "deep" => measure(bench, [32, 2048, 7, 7], [0, 1, 2, 3], dtype),
            "mlp" => measure(bench, [512, 1024], [0, 1], dtype),
            "resnet-channels-last" => measure(bench, [32, 28, 28, 64], [0, 3, 1, 2], dtype),
            _ => streaming::compare(&bench.device),
        }
    })
}

/// The tensors have the shape `stored` in memory, and the layers see their `axes`.
fn measure<const D: usize>(
    bench: &Bench,
    stored: [usize; D],
    axes: [usize; D],
    dtype: DType,
) -> Result<Value> {
    let device = &bench.device;
    device.seed(0);
    let random = || {
        let values = Tensor::<D>::random(stored, Distribution::Uniform(-1.0, 1.0), device);
        values.cast(dtype).permute(axes).detach()
    };
    let (input, upstream) = (random(), random());
    let (elements, channels) = (input.shape().num_elements(), input.dims()[1]);

    let safe = burn_safe_norm::BatchNormConfig::new(channels).init(device);
    let stock = burn::nn::BatchNormConfig::new(channels)
        .init(device)
        .map(&mut Cast(dtype));
    let pass = |layer: &dyn Fn(Tensor<D>) -> Tensor<D>| {
        let input = input.clone().require_grad();
        let output = layer(input.clone());
        let grads = (output.clone() * upstream.clone()).sum().backward();
        // A result that is dropped while still queued would never be computed.
        device.flush()?;
        anyhow::Ok([Some(output.inner()), input.grad(&grads)])
    };
    let (ours, theirs) = (|x| safe.forward(x), |x| stock.forward(x));
    let mut ours_side = || pass(&ours).map(drop);
    let mut baseline = || pass(&theirs).map(drop);
    let mut loss_alone = || pass(&|x| x).map(drop);

    let [ours_time, baseline_time, loss_time] =
        bench.alternate([&mut ours_side, &mut baseline, &mut loss_alone])?;
    let loss_launches = bench.launches(&mut loss_alone)?;
    let launches = bench.launches(&mut ours_side)? - loss_launches;
    let baseline_launches = bench.launches(&mut baseline)?.saturating_sub(loss_launches);

    let tolerance = if dtype == DType::F32 { 1e-4 } else { 2e-2 };
    for pair in pass(&ours)?.into_iter().zip(pass(&theirs)?) {
        let (Some(ours), Some(theirs)) = pair else {
            anyhow::bail!("the input has no gradient");
        };
        let gap = (ours.cast(DType::F32) - theirs.cast(DType::F32)).abs();
        let close: u32 = gap.lower_scalar(tolerance).int().sum().try_into_scalar()?;
        let apart = elements - close as usize;
        ensure!(
            apart == 0,
            "the sides disagree in {apart} of {elements} values"
        );
    }

    let bytes_per_ms = (elements * PASSES * dtype.size()) as f64 / ours_time.ms();
    Ok(json!({
        "ours_ms": ours_time.ms(),
        "baseline_ms": baseline_time.ms(),
        "loss_alone_ms": loss_time.ms(),
        "speedup": ours_time.speedup_over(&baseline_time),
        "launches": launches,
        "baseline_launches": baseline_launches,
        "bandwidth_fraction": rounded(bytes_per_ms / bench.copy_bytes_per_ms()?),
    }))
}
