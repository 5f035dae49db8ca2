//! Times the optimizer step alone, from scaled f16 gradients to new weights.
//!
//! The baseline is what a careful user writes with Burn: unscale and sum the squares per tensor, read
//! the total once, then Burn's AdamW. Only our side also writes the f16 working copy.

#[path = "../common/mod.rs"]
mod common;
mod shapes;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use burn::module::{Module, Param};
use burn::optim::{AdamWConfig, GradientsParams};
use burn::tensor::{DType, Device, Distribution, Shape, Tensor};
use burn_amp::{FusedAdamWConfig, LossScalerConfig, MixedPrecisionConfig, Precision};
use serde_json::{Value, json};

use common::{Bench, When, rounded};

const SCALE: f32 = 1024.0;
const LEARNING_RATE: f64 = 1e-3;
/// The f16 gradient is read twice. The f32 weight and both moments are read and written, and the f16
/// weight is written.
const BYTES_PER_ELEMENT: usize = 2 * 2 + 3 * 8 + 2;

fn main() -> ExitCode {
    run(std::env::args_os().collect())
}

pub fn run(args: Vec<OsString>) -> ExitCode {
    let light = [
        "small",
        "large",
        "resnet50",
        "resnet50-channels-last",
        "base",
        "tensors-x10",
        "size-x10",
    ];
    let mut cases = light.map(|name| (name, When::Always)).to_vec();
    cases.insert(4, ("gpt2", When::OnRealGpu));
    common::run(args, &cases, measure)
}

/// Tensors of three ranks: a model's weights, or their gradients.
#[derive(Module, Debug, Default)]
struct Tensors {
    vectors: Vec<Param<Tensor<1>>>,
    matrices: Vec<Param<Tensor<2>>>,
    kernels: Vec<Param<Tensor<4>>>,
}

/// Runs `$body` on each pair of tensors of two [`Tensors`].
macro_rules! for_pairs {
    (($a:ident, $b:ident) in ($first:expr, $second:expr) $body:block) => {
        for ($a, $b) in $first.vectors.iter().zip(&$second.vectors) $body
        for ($a, $b) in $first.matrices.iter().zip(&$second.matrices) $body
        for ($a, $b) in $first.kernels.iter().zip(&$second.kernels) $body
    };
}

impl Tensors {
    fn random(shapes: &shapes::Shapes, seed: u64, dtype: DType, device: &Device) -> Self {
        fn one<const D: usize>(shape: &[usize], dtype: DType, device: &Device) -> Param<Tensor<D>> {
            // Made flat, since CUDA would pad the rows.
            let elements = [shape.iter().product::<usize>()];
            let values = Tensor::<1>::random(elements, Distribution::Uniform(-1.0, 1.0), device);
            Param::from_tensor(values.cast(dtype).reshape::<D, _>(Shape::from(shape)))
        }
        device.seed(seed);
        let mut all = Self::default();
        for shape in shapes {
            match shape.len() {
                1 => all.vectors.push(one(shape, dtype, device)),
                2 => all.matrices.push(one(shape, dtype, device)),
                _ => all.kernels.push(one(shape, dtype, device)),
            }
        }
        all
    }

    /// The layout in which Burn's GPU backends return the gradient of a convolution's weight.
    fn channels_last(mut self) -> Self {
        for kernel in &mut self.kernels {
            let stored = kernel.val().permute([0, 2, 3, 1]);
            let stored = stored.clone().flatten::<1>(0, 3).reshape(stored.dims());
            *kernel = Param::from_tensor(stored.permute([0, 3, 1, 2]));
        }
        self
    }

    fn as_gradients_of(&self, model: &Tensors) -> GradientsParams {
        let mut grads = GradientsParams::new();
        for_pairs!((param, grad) in (model, self) {
            grads.register(param.id, grad.val());
        });
        grads
    }
}

fn measure(bench: &Bench, case: &str) -> Result<Value> {
    let shapes = shapes::of(case, bench.is_gpu);
    let elements: usize = shapes.iter().map(|it| it.iter().product::<usize>()).sum();
    let inner = bench.device.clone().inner();
    let [scaled, wide] = [DType::F16, DType::F32].map(|dtype| {
        let grads = Tensors::random(&shapes, 1, dtype, &inner);
        if case.ends_with("channels-last") {
            grads.channels_last()
        } else {
            grads
        }
    });
    let start = Tensors::random(&shapes, 2, DType::F32, &bench.device);
    let loss = Tensor::<1>::ones([1], &inner);

    let before = bench.bytes_in_use()?;
    let scaler = LossScalerConfig::new().with_init_scale(SCALE);
    let config = MixedPrecisionConfig::new(Precision::F16).with_scaler(scaler);
    let mut model = config.init(start.clone())?;
    let mut fused = FusedAdamWConfig::new().init();
    let mut ours = || {
        let given = |_| scaled.as_gradients_of(&model);
        let grads = model.scaler().backward_with(loss.clone(), &*model, given);
        Ok(model.step(&mut fused, LEARNING_RATE, grads)?)
    };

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
    let baseline_first_step = bench.time(1, &mut baseline)?;
    let [ours_time, baseline_time, bare_time] =
        bench.alternate([&mut ours, &mut baseline, &mut bare])?;
    let (launches, baseline_launches) =
        (bench.launches(&mut ours)?, bench.launches(&mut baseline)?);

    let (moved, apart) = (
        distance(&careful, &start)?,
        distance(&careful, &model.finish()?)?,
    );
    ensure!(
        apart < 1e-3 * moved,
        "the sides disagree: weights moved by {moved} and are {apart} apart"
    );
    let bytes_per_ms = (elements * BYTES_PER_ELEMENT) as f64 / ours_time.ms();
    Ok(json!({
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
    }))
}

/// The sum over the tensors of their largest difference. NaN if any value is.
fn distance(first: &Tensors, second: &Tensors) -> Result<f32> {
    let mut parts = Vec::new();
    for_pairs!((a, b) in (first, second) {
        let difference = (a.val().inner() - b.val().inner()).abs();
        parts.push(difference.clone().max() + difference.sum() * f32::MIN_POSITIVE);
    });
    Ok(Tensor::cat(parts, 0).sum().try_into_scalar()?)
}
