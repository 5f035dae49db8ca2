//! Burn's layers, losses and activations under master weights, beside f32.

mod cases;
mod drop_ins;

use std::collections::BTreeMap;

use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::{DType, Device, Tensor};
use burn_amp::*;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::harness::{panic_of, warned};
use super::support::*;

const MANUAL: &str = include_str!("../../../docs/half-layers.md");

/// The largest input of an ordinary batch, and of one with outliers.
const USUAL: &[f32] = &[2.0, 60.0];
/// Norms and activations also meet fresh embeddings, and the residual stream of a deep model.
const WIDE: &[f32] = &[0.05, 2.0, 60.0, 1500.0];

/// Mostly small, and the same in every precision.
fn draw(len: usize, largest: f32, seed: u64) -> Vec<f32> {
    let mut rng = StdRng::seed_from_u64(seed);
    let rounded = |value| half::f16::from_f32(half::bf16::from_f32(value).to_f32()).to_f32();
    let one = |_| rounded(rng.random_range(-1.0f32..1.0).powi(3) * largest);
    (0..len).map(one).collect()
}

struct Gradients<'a>(&'a UnscaledGradients, Vec<Vec<f32>>);

impl ModuleVisitor for Gradients<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.1.extend(self.0.get(param).map(values));
    }
}

/// The relative error of the worst of several tensors.
fn error(actual: &[Vec<f32>], expected: &[Vec<f32>]) -> f64 {
    let norm = |values: &mut dyn Iterator<Item = f32>| {
        values.map(|it| f64::from(it).powi(2)).sum::<f64>().sqrt()
    };
    let size = |values: &Vec<f32>| norm(&mut values.iter().copied());
    // A gradient that is zero in theory, such as that of a key's bias, is only rounding.
    let floor = 1e-3 * expected[1..].iter().map(size).fold(0.0, f64::max);
    let errors = actual
        .iter()
        .zip(expected)
        .enumerate()
        .map(|(at, (actual, expected))| {
            let gap = norm(&mut actual.iter().zip(expected).map(|(a, b)| a - b));
            gap / size(expected).max(if at == 0 { 1e-30 } else { floor.max(1e-30) })
        });
    errors
        .map(|it| if it.is_nan() { f64::INFINITY } else { it })
        .fold(0.0, f64::max)
}

/// Some twenty units in the last place of f16, and ten of bf16.
fn tolerance(precision: Precision) -> f64 {
    if precision == Precision::F16 {
        0.02
    } else {
        0.08
    }
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Verdict {
    Agrees,
    /// `init` warns of it.
    Warned,
    /// `init` returns an error.
    Refused,
    /// It is wrong, and `init` says nothing.
    Unseen,
}

struct Sweep {
    device: Device,
    precision: Precision,
    verdicts: BTreeMap<&'static str, (Verdict, f64)>,
    /// What the audit has said of each layer that it was run on.
    findings: BTreeMap<&'static str, Vec<String>>,
}

impl Sweep {
    /// Compares the output and every gradient, the input's too, with f32's on the CPU.
    fn case<M: Module, const D: usize, const E: usize>(
        &mut self,
        name: &'static str,
        (shape, sizes): ([usize; D], &[f32]),
        build: impl Fn(&Device) -> M,
        forward: impl Fn(&M, Tensor<D>) -> Tensor<E>,
    ) {
        let wrapped = |device: &Device, precision: Precision, largest: f32| {
            let input = typed(
                &draw(shape.iter().product(), largest, 0),
                shape,
                DType::F32,
                device,
            );
            let net = (Param::from_tensor(input), seeded(build(device)));
            let scaler = LossScalerConfig::new().with_static_scale(1.0);
            MixedPrecisionConfig::new(precision)
                .with_scaler(scaler)
                .init(net)
        };
        let output_and_loss = |model: &MixedPrecision<(Param<Tensor<D>>, M)>| {
            let output = forward(&model.1, model.0.val())
                .cast(DType::F32)
                .flatten::<1>(0, E - 1);
            // Gradients that lean one way, so that their sums grow.
            let upstream: Vec<_> = draw(output.dims()[0], 0.25, 1)
                .iter()
                .map(|it| it + 1.0 / 32.0)
                .collect();
            (
                output.clone(),
                (output.clone() * vector(&upstream, &output.device())).sum(),
            )
        };
        let run = |device: &Device, precision: Precision, largest: f32| {
            let model = wrapped(device, precision, largest)?;
            let (output, loss) = output_and_loss(&model);
            let grads = model.backward(loss).unscale()?;
            let mut all = Gradients(&grads, vec![values(output)]);
            model.visit(&mut all);
            Ok::<_, Error>(all.1)
        };
        let (mut worst, mut refused) = (0.0, false);
        let warnings = warned(|| {
            for largest in sizes {
                let expected = run(&cpu(), Precision::F32, *largest).unwrap();
                // Some of Burn's formulas overflow in f32 too, and no layer can return what f16 cannot hold.
                let finite = expected.iter().flatten().all(|it| it.abs() < 65_504.0);
                match panic_of(|| run(&self.device, self.precision, *largest)) {
                    Ok(Ok(actual)) if finite => worst = error(&actual, &expected).max(worst),
                    Ok(Ok(_)) => assert!(*largest > 2.0, "{name} is not finite in f32"),
                    Ok(Err(Error::UnsupportedLayer { .. })) => refused = true,
                    Ok(Err(error)) => panic!("{name}: {error}"),
                    Err(_) => worst = f64::INFINITY,
                }
                // A replay has no fusion, and so compiles many more kernels.
                let is_audited = self.device == cpu()
                    || ["Conv1d", "Gelu", "activations::Gelu", "Linear"].contains(&name);
                if is_audited && finite && !refused {
                    let model = wrapped(&self.device, self.precision, *largest).unwrap();
                    let findings = self.findings.entry(name).or_default();
                    match model.audit(|model| output_and_loss(model).1) {
                        Ok(audit) => {
                            findings.extend(audit.findings().iter().map(Finding::to_string))
                        }
                        Err(error) => findings.push(error.to_string()),
                    }
                }
            }
        });
        let verdict = match () {
            () if refused => Verdict::Refused,
            () if warnings.contains(" at `1") => Verdict::Warned,
            () if worst > tolerance(self.precision) => Verdict::Unseen,
            () => Verdict::Agrees,
        };
        println!(
            "{name} in {}: {verdict:?}, off by {worst:.4}",
            self.precision
        );
        let known = self.verdicts.entry(name).or_insert((verdict, worst));
        if (verdict, worst) > *known {
            *known = (verdict, worst);
        }
    }
}

/// The cell for `precision` in the row of the manual's table that has `name` in its first cell.
fn documented(name: &str, precision: Precision) -> Option<&'static str> {
    let rows = MANUAL
        .lines()
        .map(|line| line.split('|').map(str::trim).collect::<Vec<_>>());
    let mut rows = rows.filter(|cells| cells.len() > 4);
    let row = rows.find(|cells| cells[1].split(", ").any(|it| it.trim_matches('`') == name))?;
    Some(row[if precision == Precision::F16 { 2 } else { 3 }])
}

/// On no device may a layer be worse than the manual says. The audit must find the wrong ones, and no others.
fn sweep(device: Device, cases: fn(&mut Sweep)) {
    // With autotune, `init` trusts a GPU's convolutions.
    let is_spared =
        |name: &str| device == cpu() || cfg!(feature = "autotune") && name.starts_with("Conv");
    let mut problems = Vec::new();
    for precision in Precision::supported_by(&device)
        .into_iter()
        .filter(|it| *it != Precision::F32)
    {
        let mut sweep = Sweep {
            device: device.clone(),
            precision,
            verdicts: BTreeMap::new(),
            findings: BTreeMap::new(),
        };
        cases(&mut sweep);
        for (name, (verdict, error)) in sweep.verdicts {
            let fits = match (documented(name, precision), verdict) {
                (Some("agrees"), Verdict::Agrees)
                | (Some("warns"), Verdict::Warned)
                | (Some("refused"), Verdict::Refused) => true,
                (Some("warns on a GPU"), _) => {
                    verdict
                        == if is_spared(name) {
                            Verdict::Agrees
                        } else {
                            Verdict::Warned
                        }
                }
                (Some("warns on the CPU"), _) => {
                    verdict
                        == if device == cpu() {
                            Verdict::Warned
                        } else {
                            Verdict::Agrees
                        }
                }
                (Some("unsound"), Verdict::Unseen | Verdict::Agrees) => true,
                _ => false,
            };
            let findings = sweep.findings.get(name);
            // A replay takes GELU's gradient as a GPU does.
            let has_gelu = precision == Precision::F16
                && ["Gelu", "gelu", "PositionWiseFeedForward"].contains(&name);
            if findings
                .is_some_and(|it| it.is_empty() == (has_gelu || error > tolerance(precision)))
            {
                problems.push(format!(
                    "{name} in {precision} is off by {error}, and the audit says {findings:?}"
                ));
            }
            if !fits {
                problems.push(format!(
                    "{name} in {precision}: {verdict:?}, off by {error}"
                ));
            }
        }
    }
    assert!(problems.is_empty(), "{}", problems.join("\n"));
}

macro_rules! sweeps {
    ($($test:ident: $cases:ident;)+) => {$(
        #[test]
        fn $test() {
            let failed = devices().map(|device| panic_of(|| sweep(device, cases::$cases)));
            assert_eq!(failed.filter_map(Result::err).collect::<Vec<_>>(), [""; 0]);
        }
    )+};
}

sweeps! {
    activations_are_as_the_manual_says: activations;
    norms_are_as_the_manual_says: norms;
    layers_with_weights_are_as_the_manual_says: with_weights;
    layers_without_weights_are_as_the_manual_says: without_weights;
    losses_are_as_the_manual_says: losses;
}
