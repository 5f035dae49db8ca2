//! One forward and one backward pass in half, beside f32: the gradients, the launches and the memory.

mod models;

use anyhow::{Context, Result, bail};
use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::{Device, Tensor};
use burn_amp::{
    LossScalerConfig, MixedPrecision, MixedPrecisionConfig, Precision, UnscaledGradients,
};
use serde_json::{Value, json};

use super::common::{Bench, rounded};
use models::{Convolutions, Encoder, Flow, Model, Segmenter};

pub const CASES: [&str; 6] = [
    "pass-encoder",
    "pass-causal",
    "pass-groupnorm",
    "pass-batchnorm",
    "pass-segmenter",
    "pass-flow",
];

/// A gradient is measured against this share of the largest, if it is smaller. That of a key's bias is zero in theory.
const NEGLIGIBLE: f64 = 1e-3;

pub fn measure(bench: &Bench, case: &str) -> Result<Value> {
    match case {
        "pass-encoder" => compare(bench, |on| Encoder::new(false, on)),
        "pass-causal" => compare(bench, |on| Encoder::new(true, on)),
        "pass-groupnorm" => compare(bench, Convolutions::with_group_norm),
        "pass-batchnorm" => compare(bench, Convolutions::with_batch_norm),
        "pass-segmenter" => compare(bench, Segmenter::new),
        "pass-flow" => compare(bench, Flow::new),
        _ => bail!("there is no case `{case}`"),
    }
}

struct Side<M> {
    model: MixedPrecision<M>,
    input: Tensor<4>,
}

struct Gradients<'a>(&'a UnscaledGradients, Vec<Vec<f32>>);

impl ModuleVisitor for Gradients<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let grad = self.0.get(param).map(Tensor::into_data);
        self.1.extend(grad.map(|it| it.iter().collect()));
    }
}

impl<M: Model> Side<M> {
    /// At the highest loss scale that the batch allows, which is where a run's scale settles. It comes with its gradients.
    fn new(net: M, device: &Device, precision: Precision) -> Result<(Self, Vec<Vec<f32>>)> {
        for scale in (0..=16).rev().map(|power| 2f32.powi(power)) {
            let scaler = LossScalerConfig::new().with_static_scale(scale);
            let config = MixedPrecisionConfig::new(precision).with_scaler(scaler);
            let model = config.init(net.clone())?;
            let input = model.cast(net.input(device));
            let side = Self { model, input };
            let unscaled = side.model.backward(side.loss()).unscale()?;
            let mut found = Gradients(&unscaled, Vec::new());
            side.model.visit(&mut found);
            if found.1.iter().flatten().all(|it| it.is_finite()) {
                return Ok((side, found.1));
            }
        }
        bail!("the gradients in {precision} are not finite at any scale")
    }

    fn loss(&self) -> Tensor<1> {
        self.model.loss(self.input.clone())
    }

    fn pass(&self, device: &Device) -> Result<()> {
        // A gradient that is dropped while it is still queued would never be computed.
        let _grads = self.model.backward(self.loss());
        Ok(device.sync()?)
    }

    /// The launches, the activations and the peak.
    fn costs(&self, bench: &Bench) -> Result<[Option<u64>; 3]> {
        let launches = bench.launches(&mut || self.pass(&bench.device))?;
        let before = bench.bytes_in_use()?;
        let peak = bench.peak_bytes(&mut || self.pass(&bench.device))?;
        let loss = self.loss();
        let activations = bench.bytes_since(before)?;
        drop(self.model.backward(loss));
        let peak = peak.zip(before).map(|(peak, before)| peak - before);
        Ok([before.map(|_| launches as u64), activations, peak])
    }
}

/// The relative error of the worst gradient.
fn worst_error(actual: &[Vec<f32>], expected: &[Vec<f32>]) -> Result<f64> {
    let norm = |values: Vec<f32>| {
        values
            .into_iter()
            .map(|it| f64::from(it).powi(2))
            .sum::<f64>()
            .sqrt()
    };
    let largest = expected.iter().cloned().map(norm).fold(0.0, f64::max);
    let errors = actual.iter().zip(expected).map(|(actual, expected)| {
        let gaps = actual.iter().zip(expected).map(|(a, b)| a - b);
        norm(gaps.collect()) / norm(expected.clone()).max(NEGLIGIBLE * largest)
    });
    errors.reduce(f64::max).context("the model has no gradient")
}

fn compare<M: Model>(bench: &Bench, build: impl Fn(&Device) -> M) -> Result<Value> {
    let (device, cpu) = (&bench.device, &Device::flex().autodiff());
    cpu.seed(0);
    let original = build(cpu);
    let side = |device: &Device, precision| {
        let net = build(device).load_record(original.clone().into_record());
        Side::new(net, device, precision)
    };
    let (_, expected) = side(cpu, Precision::F32)?;
    let ((half, actual), (full, _)) =
        (side(device, Precision::F16)?, side(device, Precision::F32)?);
    let (ours, theirs) = (half.costs(bench)?, full.costs(bench)?);
    let share = |at: usize| Some(rounded(ours[at]? as f64 / theirs[at]? as f64));
    let [ours_time, full_time] =
        bench.alternate([&mut || half.pass(device), &mut || full.pass(device)])?;
    Ok(json!({
        "computes_in": half.model.computes_in(),
        "worst_gradient_error_percent": rounded(100.0 * worst_error(&actual, &expected)?),
        "launches": ours[0],
        "f32_launches": theirs[0],
        "launches_over_f32": share(0),
        "activations_over_f32": share(1),
        "peak_over_f32": share(2),
        "ours_ms": ours_time.ms(),
        "f32_ms": full_time.ms(),
        "speedup_over_f32": ours_time.speedup_over(&full_time),
    }))
}
