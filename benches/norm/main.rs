//! Times forward and backward of our layers against Burn's, in the same type.
//!
//! On both sides the loss is a multiplication by a fixed tensor and a sum, which is timed too. Both
//! are checked against Burn's layer in f32 on the CPU, since on a GPU it is not always right itself.

#[path = "../common/mod.rs"]
mod common;
mod rows;
mod streaming;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use burn::module::Module;
use burn::tensor::{DType, Device, Distribution, Tensor};
use serde_json::{Value, json};

use common::{Bench, Cast, rounded};

/// Forward reads the input twice and writes once. Backward reads two tensors twice and writes once.
const PASSES: usize = 3 + 5;

fn main() -> ExitCode {
    run(std::env::args_os().collect())
}

pub fn run(args: Vec<OsString>) -> ExitCode {
    let cases = [
        "resnet",
        "stem",
        "deep",
        "mlp",
        "resnet-channels-last",
        "resnet-f16",
        "stem-f16",
        "deep-f16",
        "mlp-f16",
        "resnet-channels-last-f16",
        "layer-norm",
        "rms-norm",
        "layer-norm-f16",
        "rms-norm-f16",
        "streaming",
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
            "layer-norm" => rows::layer_norm(bench, dtype),
            "rms-norm" => rows::rms_norm(bench, dtype),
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
    let pass = |layer: Layer<D>| forward_backward(layer, &input, &upstream);
    let (ours, theirs) = (|x| safe.forward(x), |x| stock.forward(x));
    let mut ours_side = || pass(&ours).map(drop);
    let mut baseline = || pass(&theirs).map(drop);
    let mut loss_alone = || pass(&|x| x).map(drop);

    let [ours_time, baseline_time, loss_time] =
        bench.alternate([&mut ours_side, &mut baseline, &mut loss_alone])?;
    let kernels = bench.launched(&mut ours_side)?;
    let baseline_launches = bench.launches(&mut baseline)?;

    let reference = {
        let cpu = Device::flex().autodiff();
        let on_cpu = |it: &Tensor<D>| Tensor::from_data(it.to_data(), (&cpu, DType::F32));
        let layer = burn::nn::BatchNormConfig::new(channels).init(&cpu);
        forward_backward(&|x| layer.forward(x), &on_cpu(&input), &on_cpu(&upstream))?
    };
    ensure!(
        agree(pass(&ours)?, &reference)?,
        "our results are not those of Burn's layer on the CPU"
    );

    let bytes_per_ms = (elements * PASSES * dtype.size()) as f64 / ours_time.ms();
    Ok(json!({
        "ours_ms": ours_time.ms(),
        "baseline_ms": baseline_time.ms(),
        "loss_alone_ms": loss_time.ms(),
        "speedup": ours_time.speedup_over(&baseline_time),
        "launches": kernels.iter().filter(|name| name.contains("burn_safe_norm")).count(),
        "launches_with_loss": kernels.len(),
        "baseline_launches_with_loss": baseline_launches,
        "baseline_is_right": agree(pass(&theirs)?, &reference)?,
        "bandwidth_fraction": rounded(bytes_per_ms / bench.copy_bytes_per_ms()?),
    }))
}

type Layer<'a, const D: usize> = &'a dyn Fn(Tensor<D>) -> Tensor<D>;

/// Returns the output and the input's gradient.
fn forward_backward<const D: usize>(
    layer: Layer<D>,
    input: &Tensor<D>,
    upstream: &Tensor<D>,
) -> Result<[Tensor<D>; 2]> {
    let input = input.clone().require_grad();
    let output = layer(input.clone());
    let grads = (output.clone() * upstream.clone()).sum().backward();
    // A result that is dropped while still queued would never be computed.
    input.device().flush()?;
    Ok([
        output.inner(),
        input.grad(&grads).context("the input has no gradient")?,
    ])
}

fn agree<const D: usize>(results: [Tensor<D>; 2], reference: &[Tensor<D>; 2]) -> Result<bool> {
    let mut close = true;
    for (result, expected) in results.into_iter().zip(reference) {
        let tolerance = if result.dtype() == DType::F32 {
            1e-3
        } else {
            1e-2
        };
        let pairs = result.try_into_vec_as::<f32>()?.into_iter();
        let mut pairs = pairs.zip(expected.clone().try_into_vec_as::<f32>()?);
        close &= pairs.all(|(value, expected)| (value - expected).abs() <= tolerance);
    }
    Ok(close)
}
