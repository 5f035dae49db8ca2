//! Burn's layers, losses and activations under master weights with the default settings, beside f32 on the CPU.

use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::{DType, Device, Tensor};
use burn_amp::*;

use super::super::harness::{panic_of, warned};
use super::super::support::*;
use super::{cases, draw, error, half_precisions, is_simulated, norm};

/// The largest input of an ordinary batch, and of one with outliers.
pub const USUAL: &[f32] = &[2.0, 60.0];
/// Norms and activations also meet fresh embeddings, and the residual stream of a deep model.
pub const WIDE: &[f32] = &[0.05, 2.0, 60.0, 1500.0];

/// These are in the manual.
const REFUSED: &str =
    "BatchNorm Lstm BiLstm Gru BiGru Rnn BiRnn PositionalEncoding RotaryEncoding GaussianNoise";
const NEED_A_CAST: &str = "BinaryCrossEntropyLoss CrossEntropyLoss::with_smoothing RNNTLoss";
/// Half arithmetic would spoil these, and a replay must not say that it has.
const AUDITED: &str = "Conv1d Embedding Gelu Elu RmsNorm LocalResponseNorm div";

struct Gradients<'a>(&'a UnscaledGradients, Vec<Vec<f32>>);

impl ModuleVisitor for Gradients<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.1.extend(self.0.get(param).map(values));
    }
}

/// Each has the output, and then the gradients.
fn worst_error(actual: &[Vec<f32>], expected: &[Vec<f32>]) -> f64 {
    assert_eq!(actual.len(), expected.len());
    // A gradient that is zero in theory, such as that of a key's bias, is only rounding.
    let largest = expected[1..].iter().cloned().map(norm).fold(0.0, f64::max);
    let floor = |at: usize| if at == 0 { 0.0 } else { 1e-3 * largest };
    let errors = (0..expected.len()).map(|at| error(&actual[at], &expected[at], floor(at)));
    errors.fold(0.0, f64::max)
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Verdict {
    Agrees,
    Refused,
    Panics,
    Wrong,
}

pub struct Sweep {
    device: Device,
    precision: Precision,
    problems: Vec<String>,
}

impl Sweep {
    /// The first on an adapter, and the second on the simulated driver.
    pub fn size<T>(&self, full: T, small: T) -> T {
        if is_simulated() { small } else { full }
    }

    /// Compares the output and every gradient, the input's too.
    pub fn case<M: Module, const D: usize, const E: usize>(
        &mut self,
        name: &str,
        (shape, sizes): ([usize; D], &[f32]),
        build: impl Fn(&Device) -> M,
        forward: impl Fn(&M, Tensor<D>) -> Tensor<E>,
    ) {
        let wrapped = |device: &Device, precision, largest: f32, scale: f32| {
            let input = draw(shape.iter().product(), largest, 0);
            let input = Param::from_tensor(typed(&input, shape, DType::F32, device));
            let scaler = LossScalerConfig::new().with_static_scale(scale);
            let config = MixedPrecisionConfig::new(precision).with_scaler(scaler);
            config.init((input, seeded(build(device))))
        };
        let output_and_loss = |model: &MixedPrecision<(Param<Tensor<D>>, M)>| {
            let output = forward(&model.1, model.0.val());
            // As in a model, a product follows. Whatever the layer has kept must last beyond it.
            let device = model.0.device().without_autodiff();
            let square = model.cast(Tensor::<2>::ones([1, 1], &device));
            let _product = square.clone().matmul(square);
            let output = output.cast(DType::F32).flatten::<1>(0, E - 1);
            // Gradients that lean one way, so that their sums grow.
            let upstream = draw(output.dims()[0], 0.25, 1);
            let upstream = vector(&upstream, &output.device()) + 1.0 / 32.0;
            (output.clone(), (output * upstream).sum())
        };
        let run = |device: &Device, precision, largest, scale| {
            let model = wrapped(device, precision, largest, scale)?;
            let (output, loss) = output_and_loss(&model);
            device.sync().unwrap();
            let grads = model.backward(loss).unscale()?;
            let mut all = Gradients(&grads, vec![values(output)]);
            model.visit(&mut all);
            Ok::<_, Error>(all.1)
        };

        let is_in = |names: &str| names.split(' ').any(|it| it == name);
        let (device, precision) = (&self.device, self.precision);
        let expected_verdict = match () {
            () if is_in(REFUSED) => Verdict::Refused,
            () if is_in(NEED_A_CAST) && *device != cpu() => Verdict::Panics,
            () => Verdict::Agrees,
        };
        // Some twenty units in the last place of f16, and ten of bf16.
        let tolerance = if precision == Precision::F16 {
            0.02
        } else {
            0.08
        };
        for &largest in sizes {
            let expected = run(&cpu(), Precision::F32, largest, 1.0).unwrap();
            // Some of Burn's formulas overflow in f32 too, and no layer can return what f16 cannot hold.
            if !expected.iter().flatten().all(|it| it.abs() < 65_504.0) {
                assert!(largest > 2.0, "{name} is not finite in f32");
                continue;
            }
            // As a scaler would, it comes down from a scale that the gradients just survive.
            let gradients = expected[1..].iter().flatten();
            let room = 32_768.0 / gradients.fold(1e-3, |most, it| it.abs().max(most));
            let mut scale = room.log2().floor().clamp(0.0, 16.0).exp2();
            let mut outcome = Err(String::new());
            let warnings = warned(|| {
                outcome = panic_of(|| {
                    loop {
                        let actual = run(device, precision, largest, scale)?;
                        match worst_error(&actual, &expected) {
                            f64::INFINITY if scale > 1.0 => scale = (scale / 4.0).max(1.0),
                            error => return Ok(error),
                        }
                    }
                })
            });
            let verdict = match &outcome {
                Ok(Ok(error)) if *error <= tolerance => Verdict::Agrees,
                Ok(Err(Error::UnsupportedLayer { .. })) => Verdict::Refused,
                Ok(_) => Verdict::Wrong,
                Err(_) => Verdict::Panics,
            };
            let account = format!(
                "{name} on {shape:?} up to {largest} in {precision} at a scale of {scale}: {outcome:.4?}"
            );
            println!("{account}");
            let is_quiet = warnings
                .lines()
                .all(|it| it.starts_with("computing in f32"));
            if verdict != expected_verdict || !is_quiet {
                self.problems.push(format!("{account} {warnings}"));
            } else if is_in(AUDITED) && sizes.last() == Some(&largest) && *device != cpu() {
                let model = wrapped(device, precision, largest, scale).unwrap();
                let audit = model.audit(|model| output_and_loss(model).1).unwrap();
                let findings = audit.findings().iter();
                self.problems
                    .extend(findings.map(|it| format!("{account}, and the audit says: {it}")));
            }
        }
    }
}

macro_rules! sweeps {
    ($($test:ident: $cases:ident;)+) => {$(
        #[test]
        fn $test() {
            let mut problems = Vec::new();
            // On the CPU both precisions compute in f32.
            let on_gpu = half_precisions(&gpu()).map(|it| (gpu(), it));
            for (device, precision) in on_gpu.chain([(cpu(), Precision::F16)]) {
                let mut sweep = Sweep { device, precision, problems };
                cases::$cases(&mut sweep);
                problems = sweep.problems;
            }
            assert!(problems.is_empty(), "{}", problems.join("\n"));
        }
    )+};
}

sweeps! {
    activations_agree_with_f32: activations;
    norms_agree_with_f32: norms;
    convolutions_agree_with_f32: convolutions;
    layers_with_weights_agree_with_f32: with_weights;
    layers_without_weights_agree_with_f32: without_weights;
    formulas_written_by_hand_agree_with_f32: by_hand;
    losses_agree_with_f32: losses;
}
