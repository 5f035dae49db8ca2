//! Ordinary models and losses.

use burn::module::{Lora, Module, Param, QLora, Quantizer};
use burn::nn::{DropoutConfig, LinearConfig};
use burn::tensor::module::interpolate;
use burn::tensor::ops::{InterpolateMode, InterpolateOptions};
use burn::tensor::quantization::{Calibration, QuantScheme};
use burn::tensor::{DType, Device, Int, Tensor};
use burn_amp::*;

use super::super::harness::{alone, local_device_sets, warned};
use super::super::support::*;
use super::unscaled;

#[test]
fn upsampling_has_the_cpus_gradient_on_a_gpu() {
    let wave = |len: usize| {
        (0..len)
            .map(|at| (at as f32 * 0.7).sin())
            .collect::<Vec<_>>()
    };
    let gradient =
        |device: &Device, dtype, [from, to]: [[usize; 2]; 2], options: &InterpolateOptions| {
            let tensor = |[height, width]: [usize; 2]| {
                typed(
                    &wave(6 * height * width),
                    [2, 3, height, width],
                    dtype,
                    device,
                )
            };
            let x = tensor(from).require_grad();
            let output = interpolate(x.clone(), options.clone().with_output_size(to));
            values(
                x.grad(&(output * tensor(to)).cast(DType::F32).sum().backward())
                    .unwrap(),
            )
        };
    let autocast = gpu().amp(Precision::F16).unwrap();
    for mode in [InterpolateMode::Bilinear, InterpolateMode::Bicubic] {
        for sizes in [[[3, 4], [7, 9]], [[1, 1], [4, 4]], [[6, 5], [3, 1]]] {
            for corners in [false, true] {
                let options = InterpolateOptions::new(mode.clone()).with_align_corners(corners);
                println!("{sizes:?}, {options:?}");
                let expected = gradient(&cpu(), DType::F32, sizes, &options);
                assert_close(
                    &gradient(&gpu(), DType::F32, sizes, &options),
                    &expected,
                    1e-3,
                );
                assert_close(
                    &gradient(&gpu(), DType::F16, sizes, &options),
                    &expected,
                    5e-3,
                );
                assert_close(
                    &gradient(&autocast, DType::F32, sizes, &options),
                    &expected,
                    5e-3,
                );
            }
        }
    }
}

#[test]
fn a_layer_of_ones_own_may_have_the_name_of_one_that_is_refused() {
    macro_rules! named {
        ($($name:ident),+) => {$(
            #[derive(Module, Debug)]
            struct $name { weight: Param<Tensor<1>> }
            for device in devices() {
                let mut model = unscaled($name { weight: Param::from_tensor(vector(&[1.0], &device)) });
                let grads = model.backward(model.weight.val().cast(DType::F32));
                model.step(&mut FusedSgdConfig::new().init(), 0.5, grads).unwrap();
                assert_eq!(values(model.finish().unwrap().weight.val()), [0.5]);
            }
        )+};
    }
    named!(RotaryEncoding, Lstm, PositionalEncoding);
}

#[test]
fn qlora_with_quantized_biases_trains_in_f16_as_in_f32() {
    // LoRA draws its factors from the process's generator.
    alone(&[], || {
        for device in devices() {
            let quantizer = Quantizer::new(Calibration::MinMax, QuantScheme::default());
            let net = seeded(LinearConfig::new(32, 32).init(&device));
            let net = net.apply_qlora(QLora::new(Lora::new(2, 2.0), quantizer));
            let [exact, half] = [Precision::F32, Precision::F16].map(|precision| {
                let mut model = in_half(precision)
                    .with_scaler(modest())
                    .init(net.clone())
                    .unwrap();
                let mut optim = FusedAdamConfig::new().init();
                [(); 10].map(|()| {
                    let output = model.forward(model.cast(Tensor::<2>::ones([2, 32], &device)));
                    let loss = output.cast(DType::F32).square().mean();
                    model
                        .step(&mut optim, 0.02, model.backward(loss.clone()))
                        .unwrap();
                    values(loss)[0]
                })
            });
            assert!(exact[9] < 0.8 * exact[0], "{exact:?}");
            assert_close(&half, &exact, 0.01);
        }
    });
}

#[test]
fn a_class_weight_of_0_leaves_that_class_out() {
    for device in devices() {
        let criterion = CrossEntropyLossConfig::new()
            .with_weights(Some(vec![0.0, 2.0]))
            .init(&device);
        let logits = typed(&[5.0, 0.0, 0.0, 0.0], [2, 2], DType::F16, &device).require_grad();
        let loss = criterion.forward(logits.clone(), Tensor::from_ints([0, 1], &device));
        assert_close(
            &values(logits.grad(&loss.clone().backward()).unwrap()),
            &[0.0, 0.0, 0.5, -0.5],
            1e-3,
        );
        assert_close(&values(loss), &[2f32.ln()], 1e-6);
    }
}

#[test]
fn the_loss_takes_images_and_gives_a_value_for_each_pixel() {
    for device in devices() {
        let config = CrossEntropyLossConfig::new().with_weights(Some(vec![1.0, 3.0]));
        let criterion = config.with_pad_tokens(Some(vec![255])).init(&device);
        let logits = typed(
            &[0.0, 1.0, f32::NAN, 0.0, -1.0, 0.0],
            [1, 2, 1, 3],
            DType::F16,
            &device,
        )
        .require_grad();
        let targets = Tensor::<3, Int>::from_ints([[[0, 1, 255]]], &device);
        let each = [2f32.ln(), 3.0 * (1.0 + 2f32.exp()).ln(), 0.0];

        let unreduced = criterion.forward_no_reduction(logits.clone(), targets.clone());
        assert_close(&values(unreduced.clone()), &each, 1e-5);
        let mean = criterion.forward_per_pixel(logits.clone(), targets);
        assert_close(&values(mean.clone()), &[(each[0] + each[1]) / 4.0], 1e-5);
        let slope = 0.75 / (1.0 + (-2f32).exp());
        for loss in [mean, unreduced.sum() / 4.0] {
            let expected = [-0.125, slope, 0.0, 0.125, -slope, 0.0];
            assert_close(
                &values(logits.grad(&loss.backward()).unwrap()),
                &expected,
                1e-3,
            );
        }
    }
}

#[test]
fn each_model_gets_its_own_warnings() {
    for _ in 0..2 {
        let config = MixedPrecisionConfig::new(Precision::F16);
        let said = warned(|| drop(config.init(Weights::new(&[&[0.0]], &cpu()))));
        assert_eq!(said.matches("computing in f32").count(), 1, "{said}");
    }
}

#[test]
fn with_one_seed_dropout_on_several_devices_gives_the_same_bits_in_each_run() {
    alone(&[], || {
        for devices in local_device_sets(3) {
            let runs = [(); 3].map(|()| {
                devices.iter().for_each(|device| device.seed(7));
                let net = (
                    Weights::new(&[&[0.0; 64]], &devices[0]),
                    DropoutConfig::new(0.5).init(),
                );
                let mut model = DataParallel::new(unscaled(net), &devices).unwrap();
                for _ in 0..10 {
                    let passes = model.backward(3, |replica| {
                        let kept = (0..3).fold(replica.0.w[0].val(), |x, _| replica.1.forward(x));
                        Ok(replica.backward(
                            kept.cast(DType::F32).sum() * (1 + replica.rank()) as f32,
                            1,
                        )?)
                    });
                    model
                        .step(&mut FusedSgdConfig::new().init(), 0.1, passes.unwrap().0)
                        .unwrap();
                }
                model.finish().unwrap().0.values()
            });
            assert!(runs[0] == runs[1] && runs[0] == runs[2]);
        }
    });
}

#[test]
fn replicas_with_dropout_that_meet_at_a_barrier_of_their_own_do_not_hang() {
    let net = (
        Weights::new(&[&[0.0]], &cpu()),
        DropoutConfig::new(0.5).init(),
    );
    let mut model = DataParallel::new(unscaled(net), &[cpu(), cpu()]).unwrap();
    let barrier = std::sync::Barrier::new(2);
    let said =
        warned(|| (0..3).for_each(|_| drop(model.backward(0, |_| Ok(barrier.wait())).unwrap())));
    assert_eq!(said.matches("side by side").count(), 1, "{said}");
}
