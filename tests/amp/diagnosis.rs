//! Faults planted in one of Burn's transformers, and where a replay says that they began.

use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::nn::transformer::{TransformerEncoder, TransformerEncoderConfig};
use burn::nn::{DropoutConfig, LinearConfig};
use burn::tensor::activation::{sigmoid, softmax};
use burn::tensor::{DType, Device, Distribution, Tensor};
use burn_amp::*;

use super::harness::{alone, assert_says};
use super::support::*;

type Model = MixedPrecision<TransformerEncoder>;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    Input,
    Weight,
    Overflow,
    Logarithm,
    Slope,
}

struct Times(ParamId, f32);

impl ModuleMapper for Times {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        match param.id == self.0 {
            true => param.map(|it| (it * self.1).detach().require_grad()),
            false => param,
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Case {
    fault: Fault,
    depth: usize,
    /// As the diagnosis advises.
    mended: bool,
}

impl Case {
    fn model(self, device: &Device, autocast: bool) -> Model {
        let precision = if self.mended && self.fault == Fault::Overflow {
            Precision::Bf16
        } else {
            Precision::F16
        };
        let device = if autocast {
            device.amp(precision).unwrap()
        } else {
            device.clone()
        };
        let net = seeded(
            TransformerEncoderConfig::new(8, 16, 2, 8)
                .with_dropout(0.0)
                .init(&device),
        );
        let pwff = &net.layers[self.depth].pwff;
        let (inner, outer) = (pwff.linear_inner.weight.id, pwff.linear_outer.weight.id);
        let scaler = LossScalerConfig::new()
            .with_init_scale(4.0)
            .with_patience(Some(2));
        let model = in_half(precision).with_scaler(scaler).init(net).unwrap();
        match self.fault {
            Fault::Weight if !self.mended => model.map(&mut Times(inner, f32::NAN)),
            Fault::Overflow => model
                .map(&mut Times(inner, 10.0))
                .map(&mut Times(outer, 1e5)),
            _ => model,
        }
    }

    fn loss(self, model: &Model) -> Tensor<1> {
        let mut input: Vec<_> = (0..64).map(|at| (at as f32 * 1.7).sin()).collect();
        if self.fault == Fault::Input && !self.mended {
            input[13] = f32::NAN;
        }
        let input = typed(&input, [2, 4, 8], DType::F32, &model.devices()[0]);
        let mut x = model.cast(input.clone());
        for (depth, layer) in model.layers.iter().enumerate() {
            x = layer.forward(x, None, None);
            x = match (self.fault, self.mended) {
                _ if depth != self.depth => x,
                (Fault::Logarithm, false) => x.log(),
                (Fault::Logarithm, true) => x.clamp_min(0.1).log(),
                (Fault::Slope, false) => x.clone() + (x * 0.0).log().clamp_min(0.0),
                (Fault::Slope, true) => x.clone() + (x * 0.0 + 0.01).log().clamp_min(0.0),
                _ => x,
            };
        }
        (x.cast(DType::F32) - input).square().mean()
    }

    /// The first loss and the last.
    fn train(self, mut model: Model) -> Result<[f32; 2], Error> {
        let (mut optim, first) = (
            FusedAdamWConfig::new().init(),
            self.loss(&model).into_scalar(),
        );
        for _ in 0..6 {
            let grads = model.backward(self.loss(&model));
            model.step(&mut optim, 0.01, grads)?;
        }
        model.finish()?;
        Ok([first, self.loss(&model).into_scalar()])
    }

    fn check(self, device: &Device, autocast: bool) {
        let model = self.model(device, autocast);
        let found = model.diagnose(|model| self.loss(model)).unwrap().unwrap();
        println!("{self:?}, autocast {autocast}: {found}");
        let layer = format!("layers.{}.", self.depth);
        let (pass, origin, path, advice) = match self.fault {
            Fault::Input => (
                Pass::Forward,
                Origin::BadInput,
                String::new(),
                "those samples",
            ),
            Fault::Weight => (
                Pass::Forward,
                Origin::BadWeight,
                layer + "pwff.linear_inner.weight",
                "Load weights",
            ),
            Fault::Overflow => (
                Pass::Forward,
                Origin::Overflow,
                layer + "pwff.linear_outer.weight",
                "use bf16",
            ),
            Fault::Logarithm => (
                Pass::Forward,
                Origin::InvalidOperation,
                layer + "norm_2",
                "clamp its input",
            ),
            _ => (
                Pass::Backward,
                Origin::InvalidOperation,
                layer + "norm_2",
                "add a small number",
            ),
        };
        assert_eq!((found.pass(), found.origin()), (pass, origin));
        assert!(
            found
                .parameter()
                .map_or(path.is_empty(), |it| it.starts_with(&path)
                    && !path.is_empty())
        );
        assert_eq!(
            found.largest_in_f32() > Some(65_504.0),
            self.fault == Fault::Overflow
        );
        assert_eq!(found.operation() == "log", self.fault == Fault::Logarithm);
        assert_says(&found, &[advice, &path]);
    }
}

const FAULTS: [Fault; 5] = [
    Fault::Input,
    Fault::Weight,
    Fault::Overflow,
    Fault::Logarithm,
    Fault::Slope,
];

#[test]
fn each_fault_is_found_at_each_depth_in_both_modes() {
    for (fault, autocast) in FAULTS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        for depth in [0, 3, 7] {
            Case {
                fault,
                depth,
                mended: false,
            }
            .check(&cpu(), autocast);
        }
    }
}

#[test]
fn on_a_gpu_a_fault_of_either_pass_is_found_in_both_modes() {
    for (fault, autocast) in [(Fault::Overflow, true), (Fault::Slope, false)] {
        Case {
            fault,
            depth: 5,
            mended: false,
        }
        .check(&gpu(), autocast);
    }
}

#[test]
fn the_error_points_to_the_diagnosis_and_its_advice_makes_the_run_train() {
    for (fault, autocast) in FAULTS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let [broken, mended] = [false, true].map(|mended| Case {
            fault,
            depth: 3,
            mended,
        });
        assert_says(
            &broken.train(broken.model(&cpu(), autocast)).unwrap_err(),
            &["diagnose", "batch of step 1"],
        );
        let [first, last] = mended.train(mended.model(&cpu(), autocast)).unwrap();
        assert!(last < first, "{mended:?}: from {first} to {last}");
    }
}

#[test]
fn a_sound_batch_has_no_diagnosis_and_no_finding() {
    for autocast in [false, true] {
        let case = Case {
            fault: Fault::None,
            depth: 0,
            mended: false,
        };
        let model = case.model(&cpu(), autocast);
        assert!(model.diagnose(|model| case.loss(model)).unwrap().is_none());
        let audit = model.audit(|model| case.loss(model)).unwrap();
        assert!(audit.findings().is_empty(), "{}", audit.findings()[0]);
    }
}

#[test]
fn a_mask_of_minus_infinity_is_not_blamed_unless_it_covers_a_row() {
    for device in devices() {
        let model = wrap(Weights::new(&[&[1.0, 2.0, 12.0]], &device), modest());
        let diagnose = |from: f32, fill: f32, then: fn(Tensor<1>) -> Tensor<1>| {
            let masked = |model: &MixedPrecision<Weights>| {
                let scores = model.w[0].val();
                let open = softmax(scores.clone().mask_fill(scores.greater_elem(from), fill), 0);
                then(open).cast(DType::F32).sum()
            };
            model.diagnose(masked).unwrap()
        };
        for fill in [f32::NEG_INFINITY, -1e9] {
            assert!(diagnose(5.0, fill, |it| it).is_none());
            assert_eq!(
                diagnose(5.0, fill, |it| (it - 2.0).log())
                    .unwrap()
                    .operation(),
                "log"
            );
        }
        assert_says(
            &diagnose(0.0, f32::NEG_INFINITY, |it| it).unwrap(),
            &["whole row"],
        );

        let saturated = model.diagnose(|model| {
            (-sigmoid(model.w[0].val()) + 1.0)
                .log()
                .cast(DType::F32)
                .sum()
        });
        // A GPU does not round the probability, so nothing goes wrong there.
        let found = saturated.unwrap();
        assert_eq!(
            found.as_ref().map(|it| (it.origin(), it.operation())),
            (device == cpu()).then_some((Origin::Rounding, "log"))
        );
    }
}

#[test]
fn on_a_gpu_an_overflow_is_named_only_where_a_tensor_is_rounded() {
    let model = wrap(Weights::new(&[&[300.0]], &gpu()), modest());
    type Formula = fn(Tensor<2>) -> Tensor<2>;
    let cases: [(Formula, _); 5] = [
        (|x| x.square() / 1000.0, None),
        (|x| burn::tensor::activation::gelu(x), None),
        // The backward pass keeps the square.
        (|x| x.clone().square() * x.recip(), Some("mul")),
        (
            |x| x.clone().square().sum_dim(1).matmul(x.recip()),
            Some("sum_dim"),
        ),
        // In half arithmetic this would be zero.
        (|x| x.clone() / (x.clone().matmul(x) + 1.0), Some("matmul")),
    ];
    for (formula, operation) in cases {
        let found = model.diagnose(|it| formula(it.w[0].val().unsqueeze()).cast(DType::F32).sum());
        let found = found.unwrap();
        assert_eq!(
            found.as_ref().map(Diagnosis::operation),
            operation,
            "{found:?}"
        );
        assert!(found.is_none_or(|it| it.largest_in_f32() == Some(90_000.0)));
    }
}

#[test]
fn a_replay_changes_neither_the_model_nor_the_random_numbers() {
    alone(&[], || {
        for device in [cpu(), hosted(cpu(), true), gpu()] {
            let norm = burn_safe_norm::BatchNormConfig::new(2).init(&device);
            let net = (
                LinearConfig::new(2, 2).init(&device),
                norm,
                DropoutConfig::new(0.5).init(),
            );
            let model = wrap(net, modest());
            let draw = || values(Tensor::<1>::random([4], Distribution::Default, &device));
            device.seed(5);
            let expected = draw();
            device.seed(5);

            for (rows, value) in [(1, 1.0), (4, 1.0), (4, f32::NAN)] {
                let found = model.diagnose(|model| {
                    // It is on the original's device, and `cast` moves it.
                    let x = model.cast(Tensor::<2>::full([rows, 2], value, &device));
                    model
                        .2
                        .forward(model.1.forward(model.0.forward(x)))
                        .cast(DType::F32)
                        .sum()
                });
                assert_eq!(found.unwrap().is_some(), value.is_nan());
            }
            assert_eq!(draw(), expected);
            assert_eq!(
                (values(model.1.running_mean.value()), model.1.fallbacks()),
                (vec![0.0; 2], 0)
            );
            assert_eq!(
                (
                    model.1.running_mean.value().device(),
                    model.report().unwrap().outcome()
                ),
                (device, None)
            );
        }
    });
}

#[test]
fn a_closure_that_uses_the_original_gets_advice_and_the_next_replay_works() {
    let model = wrap(Weights::new(&[&[1.0]], &cpu()), modest());
    let mixed = model.diagnose(|copy| copy.sum() * vector(&[1.0], &cpu()));
    assert_says(&mixed.unwrap_err(), &["cannot replay", "devices()[0]"]);
    assert_says(
        &model.audit(|_| model.sum()).unwrap_err(),
        &["closure's model"],
    );
    assert!(model.diagnose(|copy| copy.sum()).unwrap().is_none());
}

#[test]
fn under_autocast_an_f32_region_up_to_the_norm_mends_an_overflow() {
    let case = Case {
        fault: Fault::Overflow,
        depth: 0,
        mended: false,
    };
    let model = case.model(&cpu(), true);
    let loss = |model: &Model, region: bool| {
        let x = Tensor::<3>::random(
            [2, 4, 8],
            Distribution::Normal(0.0, 1.0),
            &model.devices()[0],
        );
        leave_f32(model.layers[0].forward(if region { enter_f32(x) } else { x }, None, None))
            .abs()
            .mean()
    };
    assert_says(
        &model.diagnose(|it| loss(it, false)).unwrap().unwrap(),
        &["to the next norm", "enter_f32"],
    );
    assert!(model.diagnose(|it| loss(it, true)).unwrap().is_none());
    assert_says(
        &model.diagnose(|_| loss(&model, true)).unwrap_err(),
        &["closure's model"],
    );
}

#[test]
fn an_infinite_input_is_no_mask_and_a_large_one_is_to_be_scaled_down() {
    let model = wrap(seeded(LinearConfig::new(2, 16).init(&cpu())), modest());
    for (value, origin, advice) in [
        (f32::NEG_INFINITY, Origin::BadInput, "those samples"),
        (1e5, Origin::Overflow, "Scale the input"),
    ] {
        let found = model.diagnose(|it| {
            it.forward(it.cast(vector(&[1.0, value], &cpu())))
                .cast(DType::F32)
                .sum()
        });
        let found = found.unwrap().unwrap();
        assert_eq!(found.origin(), origin);
        assert_says(&found, &[advice]);
    }
}
