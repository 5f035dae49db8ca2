//! Everyday work beside the training step.

use burn::module::{Module, ParamGroup};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Linear, LinearConfig, Lstm, LstmConfig};
use burn::tensor::{DType, Device, FloatDType, Int, Tensor};
use burn_amp::*;

use super::counts::bytes_in_use;
use super::harness::{alone, assert_says, panic_of, warned};
use super::support::*;

#[derive(Module, Debug)]
struct Tagger {
    lstm: Lstm,
    head: Linear,
}

impl Tagger {
    fn new(device: &Device) -> Self {
        let (lstm, head) = (LstmConfig::new(2, 4, true), LinearConfig::new(4, 2));
        seeded(Self {
            lstm: lstm.init(device),
            head: head.init(device),
        })
    }

    fn loss(&self) -> Tensor<1> {
        let device = self.head.weight.device();
        let (states, _) = self.lstm.forward(Tensor::ones([1, 2, 2], &device), None);
        let logits = self
            .head
            .forward(states.cast(self.head.weight.dtype()))
            .cast(DType::F32);
        let weighted = CrossEntropyLossConfig::new()
            .with_weights(Some(vec![1.0, 2.0]))
            .with_smoothing(Some(0.1));
        weighted.init(&device).forward(
            logits.reshape([2, 2]),
            Tensor::<1, Int>::from_ints([0, 1], &device),
        )
    }
}

#[test]
fn the_advice_for_an_lstm_works_to_the_end() {
    let config = in_half(Precision::F16).with_scaler(modest());
    for device in devices() {
        let advice = config.init(Tagger::new(&device)).unwrap_err();
        assert_says(
            &advice,
            &["f32. Use `device.amp(..)`, or name it in `MixedPrecisionConfig::with_f32_group`"],
        );

        let kept = config
            .clone()
            .with_f32_group(ParamGroup::from_predicate("lstm"));
        let ways = [
            config.init(Tagger::new(&device.amp(Precision::F16).unwrap())),
            kept.init(Tagger::new(&device)),
        ];
        for mut model in ways.map(Result::unwrap) {
            let (first, mut optim) = (values(model.loss())[0], FusedAdamWConfig::new().init());
            for _ in 0..3 {
                let grads = model.backward(model.loss());
                model.step(&mut optim, 0.05, grads).unwrap();
            }
            assert!(values(model.finish().unwrap().loss())[0] < first);
        }
    }
}

#[test]
fn on_a_device_whose_default_is_f16_init_warns_of_what_then_fails() {
    alone(&[], || {
        let mut device = cpu();
        device.configure(FloatDType::F16).unwrap();
        let mut model = None;
        let said = warned(|| model = Some(wrap(Tagger::new(&device), modest())));
        assert_says(
            &said,
            &[
                "as long as the process runs",
                "label smoothing",
                "`finish`",
                "`valid()`",
            ],
        );

        let (model, x) = (model.unwrap(), Tensor::<3>::ones([1, 2, 2], &device));
        assert!(device.configure(FloatDType::F32).is_err());
        assert!(panic_of(|| values(model.loss())).is_err());
        assert!(
            panic_of(|| values(
                model
                    .finish()
                    .unwrap()
                    .lstm
                    .forward(x.clone().cast(DType::F32), None)
                    .0
            ))
            .is_err()
        );
        assert!(values(model.valid().lstm.forward(x.inner(), None).0)[0].is_finite());
    });
}

#[test]
fn a_module_without_autodiff_runs_in_half_and_holds_only_its_half_weights() {
    alone(&[], || {
        for device in devices().map(Device::inner) {
            const SIZE: usize = 1 << 20;
            let before = bytes_in_use();
            let mut model = wrap(Weights::new(&[&vec![2049.0; SIZE]], &device), modest());
            assert_eq!(
                values(model.w[0].val().slice(0..1) * model.cast(vector(&[2.0], &device))),
                [4096.0]
            );
            if device == gpu().inner() {
                assert_eq!((bytes_in_use() - before) / SIZE as u64, 2);
            }
            let net = model.finish().unwrap();
            assert_eq!((net.w[0].dtype(), net.values()[0][0]), (DType::F32, 2048.0));

            model = model
                .load_record(Weights::new(&[&vec![3.0; SIZE]], &device).into_record())
                .train();
            assert_eq!(
                (model.w[0].dtype(), model.values()[0][0]),
                (DType::F16, 3.0)
            );
            let grads = model.backward(model.sum());
            let error = model
                .step(&mut FusedSgdConfig::new().init(), 0.1, grads)
                .unwrap_err();
            assert_says(&error, &["not on an autodiff device", "before `init`"]);
        }
    });
}

#[test]
fn the_gradient_of_an_input_survives_a_tiny_loss_and_comes_unscaled_in_f32() {
    for device in devices().flat_map(|it| [it.amp(Precision::F16).unwrap(), it]) {
        let model = wrap(
            Weights::new(&[&[0.125, -0.25]], &device),
            LossScalerConfig::new(),
        );
        let [x, plain] = [(); 2].map(|()| vector(&[1.0, 1.0], &device));
        let x = x.require_grad();
        let output = model.w[0].val() * model.cast(x.clone() + plain.clone());
        let (grads, [of_x, none]) =
            model.backward_with_inputs(output.cast(DType::F32).sum() * 1e-7, [&x, &plain]);

        let of_x = of_x.unwrap();
        assert!(of_x.dtype() == DType::F32 && none.is_none());
        assert_close(&values(of_x * 1e7), &[0.125, -0.25], 1e-3);
        assert_close(
            &values(grads.unscale().unwrap().get(&model.w[0]).unwrap() * 1e7),
            &[2.0; 2],
            1e-3,
        );
    }
}

#[test]
fn the_manual_has_the_message_for_an_input_that_is_left_in_f32() {
    let manual = include_str!("../../docs/errors.md");
    for device in devices() {
        let model = wrap(LinearConfig::new(2, 2).init(&device), modest());
        let plain = Tensor::<2>::ones([1, 2], &device);
        let through_layer = panic_of(|| values(model.forward(plain.clone())));
        let as_constant =
            panic_of(|| values(model.forward(model.cast(plain.clone())) * plain.clone()));
        for message in [through_layer, as_constant].map(Result::unwrap_err) {
            let section = manual
                .split("## Panics from Burn")
                .nth(1)
                .unwrap()
                .split("\n## ")
                .next()
                .unwrap();
            let cells = section.lines().filter_map(|line| line.split('|').nth(1));
            let mut quoted = cells.flat_map(|cell| cell.split('`').skip(1).step_by(2));
            assert!(quoted.any(|it| message.contains(it)), "{message}");
        }
    }
}
