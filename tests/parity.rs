//! Replays what PyTorch and Megatron-Core computed. `vectors/generate.py` records the cases, and
//! `PARITY_VECTORS` names another folder of them.

#[path = "parity/layers.rs"]
mod layers;
#[path = "support/mod.rs"]
mod support;

use std::ops::Range;
use std::path::PathBuf;

use burn::module::{Param, ParamId, RunningState};
use burn::optim::decay::WeightDecayConfig;
use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdamConfig, AdamWConfig, GradientsParams, SgdConfig};
use burn::tensor::{DType, Device};
use burn_amp::*;
use burn_safe_norm::{BatchNormConfig, SyncGroup};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use support::*;

fn cases<C: DeserializeOwned>(name: &str) -> Vec<C> {
    #[derive(Deserialize)]
    struct File<C> {
        cases: Vec<C>,
    }
    let folder = std::env::var_os("PARITY_VECTORS").unwrap_or("tests/vectors".into());
    let path = PathBuf::from(folder).join(name);
    let text = std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("{path:?}: {error}"));
    let file: File<C> =
        serde_json::from_str(&text).unwrap_or_else(|error| panic!("{path:?}: {error}"));
    assert!(!file.cases.is_empty(), "{path:?} has no cases");
    file.cases
}

#[derive(Deserialize)]
struct ScalerCase {
    name: String,
    config: LossScalerConfig,
    overflows: Vec<bool>,
    scales_after: Vec<f32>,
}

fn as_in_pytorch(config: LossScalerConfig) -> LossScalerConfig {
    config
        .with_scale_rule(ScaleRule::Classic)
        .with_spike_factor(None)
}

#[test]
fn scales_follow_pytorch_and_megatron_exactly() {
    for (device, kind) in setups() {
        for case in cases::<ScalerCase>("scaler.json") {
            // Neither of them ever gives up.
            let mut scaler = as_in_pytorch(case.config)
                .with_patience(None)
                .init(&device)
                .unwrap();
            let (mut model, mut optim) = (Weights::new(&[&[0.0]], &device), kind.sgd());
            let step = |overflow: &bool| {
                let grad = if *overflow { f32::INFINITY } else { 1.0 };
                let grads = model.given(&scaler, 1.0, &[&[grad]], DType::F32);
                optim
                    .step_plain(&mut scaler, &mut model, 0.0, grads)
                    .unwrap();
                scaler.report().unwrap().scale()
            };
            let scales: Vec<_> = case.overflows.iter().map(step).collect();
            assert!(!scales.is_empty());
            assert_eq!(scales, case.scales_after, "{}", case.name);
        }
    }
}

/// JSON has no infinity or NaN, so those are strings.
#[derive(Deserialize)]
#[serde(untagged)]
enum Number {
    Finite(f32),
    Other(String),
}

impl Number {
    fn value(&self) -> f32 {
        match self {
            Self::Finite(value) => *value,
            Self::Other(text) => text.parse().unwrap(),
        }
    }
}

#[derive(Deserialize)]
struct OptimizerCase {
    name: String,
    optimizer: Settings,
    scaler: LossScalerConfig,
    max_grad_norm: Option<f32>,
    weights: Vec<Vec<f32>>,
    steps: Vec<RecordedStep>,
}

#[derive(Deserialize)]
struct Settings {
    lr: f64,
    weight_decay: f32,
    #[serde(flatten)]
    algorithm: Algorithm,
}

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
enum Algorithm {
    Sgd(MomentumConfig),
    Adam { betas: [f32; 2], eps: f32 },
    AdamW { betas: [f32; 2], eps: f32 },
}

#[derive(Deserialize)]
struct RecordedStep {
    scaled_grads: Vec<Option<Vec<Number>>>,
    skipped: bool,
    grad_norm: Option<f32>,
    scale_after: f32,
    weights_after: Vec<Vec<f32>>,
}

impl Settings {
    fn init(&self, kind: Kind) -> Optim {
        macro_rules! either {
            ($stock:ident, $fused:ident, $($settings:tt)*) => {
                match kind {
                    Kind::Stock => Optim::Stock($stock::new()$($settings)*.init()),
                    Kind::Fused => Optim::Fused($fused::new()$($settings)*.init()),
                }
            };
        }
        let penalty = Some(WeightDecayConfig::new(self.weight_decay));
        match &self.algorithm {
            Algorithm::Sgd(momentum) => either!(SgdConfig, FusedSgdConfig,
                .with_momentum(Some(momentum.clone())).with_weight_decay(penalty)),
            Algorithm::Adam { betas, eps } => either!(AdamConfig, FusedAdamConfig,
                .with_beta_1(betas[0]).with_beta_2(betas[1]).with_epsilon(*eps)
                .with_weight_decay(penalty)),
            Algorithm::AdamW { betas, eps } => either!(AdamWConfig, FusedAdamWConfig,
                .with_beta_1(betas[0]).with_beta_2(betas[1]).with_epsilon(*eps)
                .with_weight_decay(self.weight_decay)),
        }
    }
}

/// The recorded gradients are f16 values. Each is the exact sum of two bf16 values, as micro-batches.
fn parts(value: f32, precision: Precision) -> Vec<f32> {
    let high = half::bf16::from_f32(value).to_f32();
    match precision {
        Precision::Bf16 if value.is_finite() => vec![high, value - high],
        Precision::Bf16 => vec![value, 0.0],
        _ => vec![value],
    }
}

#[test]
fn weights_follow_pytorch_through_skips_and_clipping_in_every_precision() {
    let in_every_precision = setups().flat_map(|(device, kind)| {
        let precisions = Precision::supported_by(&device).into_iter();
        precisions.map(move |precision| (device.clone(), kind, precision))
    });
    for (device, kind, precision) in in_every_precision {
        for case in cases::<OptimizerCase>("optimizer.json") {
            println!("{} in {precision}", case.name);
            let weights: Vec<_> = case.weights.iter().map(Vec::as_slice).collect();
            let scaler = as_in_pytorch(case.scaler).with_max_grad_norm(case.max_grad_norm);
            // Only f16 has a scale. The others get the gradients divided by it, which is exact.
            let mut recorded = scaler.init(&device).unwrap().report().unwrap().scale();
            let own_scale = |recorded| {
                if precision == Precision::F16 {
                    recorded
                } else {
                    1.0
                }
            };
            let config = in_half(precision).with_scaler(scaler);
            let mut model = config.init(Weights::new(&weights, &device)).unwrap();
            let mut optim = case.optimizer.init(kind);

            assert!(!case.steps.is_empty());
            for step in case.steps {
                let (mut grads, factor) =
                    (ScaledGradients::default(), own_scale(recorded) / recorded);
                recorded = step.scale_after;
                for part in 0..parts(0.0, precision).len() {
                    let mut scaled = GradientsParams::new();
                    for (param, grad) in model.w.iter().zip(&step.scaled_grads) {
                        let Some(grad) = grad else { continue };
                        let own = |it: &Number| parts(it.value() * factor, precision)[part];
                        let grad: Vec<_> = grad.iter().map(own).collect();
                        let grad = typed(&grad, [grad.len()], precision.dtype(), &device);
                        scaled.register(param.id, grad);
                    }
                    let loss = vector(&[1.0], &device);
                    let more = model.scaler().backward_with(loss, &*model, |_| scaled);
                    grads.accumulate(more).unwrap();
                }
                optim.step(&mut model, case.optimizer.lr, grads).unwrap();

                let report = model.report().unwrap();
                let expected = if step.skipped {
                    Outcome::Overflow
                } else {
                    Outcome::Applied
                };
                assert_eq!(report.outcome(), Some(expected));
                assert_eq!(report.scale(), own_scale(recorded));
                assert_close(
                    report.grad_norm().as_slice(),
                    step.grad_norm.as_slice(),
                    1e-5,
                );
                let after = model.masters().values().concat();
                assert_close(&after, &step.weights_after.concat(), 1e-5);
                assert_close(&model.values().concat(), &after, 1.0 / 256.0);
            }
        }
    }
}

#[derive(Deserialize)]
struct NormCase {
    name: String,
    dtype: Precision,
    shape: Vec<usize>,
    shards: Option<Vec<usize>>,
    #[serde(flatten)]
    tensors: std::collections::HashMap<String, Vec<f32>>,
}

impl NormCase {
    /// One shard's output, input gradient, gradients of γ and β, and running mean and variance.
    fn run<const D: usize>(
        &self,
        rows: Range<usize>,
        unbiased: bool,
        device: &Device,
    ) -> [Vec<f32>; 6] {
        let of = |name: &str| self.tensors[name].as_slice();
        let mut shape: [usize; D] = self.shape.clone().try_into().unwrap();
        let row: usize = shape[1..].iter().product();
        shape[0] = rows.len();
        let part = |name| &of(name)[rows.start * row..rows.end * row];
        let tensor = |name| typed::<D>(part(name), shape, self.dtype.dtype(), device);

        let config = BatchNormConfig::new(shape[1]).with_unbiased_running_var(unbiased);
        let mut norm = config.init(device);
        [norm.gamma, norm.beta] = [(1, "gamma"), (2, "beta")].map(|(id, it)| {
            Param::initialized(ParamId::from(id), vector(of(it), device).require_grad())
        });
        [norm.running_mean, norm.running_var] =
            ["running_mean", "running_var"].map(|it| RunningState::new(vector(of(it), device)));
        let input = tensor("input").require_grad();
        let output = norm.forward(input.clone());
        let [mean, variance] = [&norm.running_mean, &norm.running_var].map(|it| values(it.value()));
        if rows.is_empty() {
            return [
                vec![],
                vec![],
                vec![0.0; shape[1]],
                vec![0.0; shape[1]],
                mean,
                variance,
            ];
        }
        let grads = (output.clone() * tensor("upstream")).backward();
        let [gamma, beta] = [norm.gamma, norm.beta].map(|it| values(it.grad(&grads).unwrap()));
        [
            values(output),
            values(input.grad(&grads).unwrap()),
            gamma,
            beta,
            mean,
            variance,
        ]
    }

    fn replay<const D: usize>(&self, unbiased: bool, devices: &[Device]) {
        println!("{}, unbiased: {unbiased}", self.name);
        let results = match &self.shards {
            None => vec![self.run::<D>(0..self.shape[0], unbiased, &devices[0])],
            Some(shards) => {
                let group = SyncGroup::new(shards.len()).unwrap();
                on_threads(shards.len(), |rank| {
                    let (start, guard) = (shards[..rank].iter().sum(), group.enter(rank).unwrap());
                    let device = &devices[rank % devices.len()];
                    let result = self.run::<D>(start..start + shards[rank], unbiased, device);
                    guard.finish().map(|()| result).unwrap()
                })
            }
        };

        let exact = if self.name == "large-mean" {
            1e-3
        } else {
            1e-5
        };
        let rounded = match self.dtype {
            Precision::F16 => 1.0 / 1024.0,
            Precision::Bf16 => 1.0 / 128.0,
            _ => exact,
        };
        let variance = if unbiased {
            "running_var_after_unbiased"
        } else {
            "running_var_after_biased"
        };
        for (at, name) in [(0, "output"), (1, "input_grad")] {
            let joined: Vec<_> = results.iter().flat_map(|it| it[at].clone()).collect();
            assert_close(&joined, &self.tensors[name], rounded);
        }
        for (at, name) in [(2, "gamma_grad"), (3, "beta_grad")] {
            let sum = |channel| results.iter().map(|it| -> f32 { it[at][channel] }).sum();
            let sums: Vec<_> = (0..self.shape[1]).map(sum).collect();
            assert_close(&sums, &self.tensors[name], exact);
        }
        for [.., running_mean, running_var] in &results {
            assert_close(running_mean, &self.tensors["running_mean_after"], exact);
            assert_close(running_var, &self.tensors[variance], exact);
        }
    }
}

#[test]
fn batch_norm_on_one_device_and_on_several_follows_pytorch() {
    let cases = cases::<NormCase>("batch_norm.json");
    for devices in norm_devices().map(|it| {
        if it == gpu() {
            gpus().to_vec()
        } else {
            vec![it]
        }
    }) {
        for (case, unbiased) in cases.iter().flat_map(|it| [(it, false), (it, true)]) {
            let supported = Precision::supported_by(&devices[0]).contains(&case.dtype);
            let devices = if supported {
                devices.clone()
            } else {
                vec![cpu()]
            };
            match case.shape.len() {
                2 => case.replay::<2>(unbiased, &devices),
                3 => case.replay::<3>(unbiased, &devices),
                4 => case.replay::<4>(unbiased, &devices),
                _ => case.replay::<5>(unbiased, &devices),
            }
        }
    }
}
