//! Where autocast could choose the wrong type, and what it cannot do.

use burn::module::Param;
use burn::nn::LinearConfig;
use burn::optim::{GradientsParams, MuonConfig};
use burn::tensor::{DType, Device, Tensor};
use burn_amp::*;

use super::harness::{alone, assert_says, stderr_of};
use super::support::*;

fn f16_devices() -> impl Iterator<Item = Device> {
    devices().map(|device| device.amp(Precision::F16).unwrap())
}

#[test]
fn a_permuted_tensor_keeps_its_values_and_its_region() {
    alone(&[], || {
        for device in f16_devices() {
            let x = Tensor::<2>::from_floats([[1.0, 2.0], [3.0, 4.0]], &device);
            for x in [x.clone(), x.matmul(Tensor::eye(2, &device))] {
                assert_eq!(values(x.permute([1, 0]) + 1.0), [2.0, 4.0, 3.0, 5.0]);
            }
        }
    });
}

#[test]
fn a_permutation_does_not_end_a_region() {
    alone(&[], || {
        for (device, fine) in autocast_devices_with_a_fine_number()
            .collect::<Vec<_>>()
            .into_iter()
            .rev()
        {
            let x = enter_f32(Tensor::<2>::from_floats([[fine, 98_304.0]], &device));
            let product = x.permute([1, 0]).matmul(Tensor::ones([1, 1], &device));
            assert_eq!(values(leave_f32(product)), [fine, 98_304.0]);
        }
    });
}

#[test]
fn the_gradients_of_a_weight_on_the_left_are_summed_in_f32() {
    for device in f16_devices() {
        let weight = Tensor::<2>::ones([1, 1], &device).require_grad();
        let terms = [1.0, 2048.0, 1.0]
            .map(|it| weight.clone().matmul(Tensor::from_floats([[it]], &device)));
        let loss = terms.into_iter().reduce(|sum, term| sum + term).unwrap();
        assert_eq!(values(weight.grad(&loss.backward()).unwrap()), [2050.0]);
    }
}

/// F16 has no 2049.
#[test]
fn a_linear_layer_stores_its_output_in_half_and_other_sums_with_f32_do_not() {
    for device in f16_devices() {
        let mut linear = LinearConfig::new(1, 1).init(&device);
        linear.weight = Param::from_tensor(Tensor::ones([1, 1], &device));
        linear.bias = Some(Param::from_tensor(vector(&[1.0], &device)));
        let x = || Tensor::<2>::full([1, 1], 2048.0, &device);
        assert_eq!(held(linear.forward(x())), [2048.0]);
        assert_eq!(
            held(linear.forward(x().unsqueeze::<3>().repeat_dim(0, 2))),
            [2048.0; 2]
        );
        assert_eq!(values(leave_f32(linear.forward(enter_f32(x())))), [2049.0]);

        let (one, row) = (
            Tensor::<2>::ones([1, 1], &device),
            vector(&[1.0], &device).unsqueeze(),
        );
        let (residual, key) = (one.clone(), one.clone().matmul(one.clone()));
        assert_eq!(values(x().matmul(one) + residual), [2049.0]);
        assert_eq!(values(x().matmul(key) + row), [2049.0]);
    }
}

/// Two steps of Muon on given gradients.
fn muon(device: &Device) -> Vec<f32> {
    let mut net = seeded(LinearConfig::new(4, 4).with_bias(false).init(device));
    let mut scaler = LossScalerConfig::new()
        .with_static_scale(1.0)
        .init(device)
        .unwrap();
    let (mut optim, plain) = (MuonConfig::new().init(), device.clone().inner());
    for step in 1..3 {
        let grad: Vec<_> = (0..16).map(|at| ((at * at * step) as f32).sin()).collect();
        let mut given = GradientsParams::new();
        given.register(net.weight.id, typed(&grad, [4, 4], DType::F32, &plain));
        let grads = scaler.backward_with(vector(&[1.0], device), &net, |_| given);
        scaler.step(&mut optim, 1.0, &mut net, grads).unwrap();
    }
    if device.autocast().is_some() {
        // The weight has left the optimizer's region.
        let weight = net.weight.val().slice([0..1, 0..1]) * 0.0 + 2049.0;
        assert_eq!(
            values(weight.matmul(Tensor::ones([1, 1], device))),
            [2048.0]
        );
    }
    values(net.weight.val())
}

#[test]
fn an_optimizers_matrix_products_run_in_f32() {
    for device in devices() {
        assert_close(
            &muon(&device.amp(Precision::F16).unwrap()),
            &muon(&device),
            2e-5,
        );
    }
}

#[test]
fn an_optimizer_that_multiplies_gradients_outside_a_step_draws_a_warning() {
    let said = stderr_of(&[], || {
        let device = cpu().amp(Precision::Bf16).unwrap();
        let net = seeded(LinearConfig::new(4, 4).with_bias(false).init(&device));
        let grads = || {
            GradientsParams::from_grads(
                net.forward(Tensor::<2>::eye(4, &device))
                    .square()
                    .sum()
                    .backward(),
                &net,
            )
        };
        values(
            burn::optim::AdamWConfig::new()
                .init()
                .step(0.1, net.clone(), grads())
                .weight
                .val(),
        );
        _ = std::io::Write::write_all(&mut std::io::stderr(), b"now Muon\n");
        values(
            MuonConfig::new()
                .init()
                .step(0.1, net.clone(), grads())
                .weight
                .val(),
        );
    });
    if let Some(said) = said {
        let (before, after) = said.split_once("now Muon").unwrap();
        assert!(!before.contains("burn-amp"), "{before}");
        assert_says(&after, &["product of two gradients", "LossScaler"]);
    }
}

#[test]
fn what_burns_server_cannot_run_ends_the_device_and_the_next_step_says_why() {
    alone(&[], || {
        let quantized = |x: Tensor<2>| x.quantize_dynamic(&Default::default()).dequantize();
        let recast = |x: Tensor<2>| x.int().cast(burn::tensor::IntDType::I16).float();
        for through in [quantized, recast] {
            let device = cpu().amp(Precision::F16).unwrap();
            let mut model = wrap(Weights::new(&[&[1.0]], &device), modest());
            let x = through(Tensor::<2>::ones([4, 4], &device).inner());
            let grads = model.backward(model.sum() * x.sum().autodiff());
            let error = model.step(&mut FusedSgdConfig::new().init(), 0.1, grads);
            assert_says(
                &error.unwrap_err(),
                &["quantized tensors", "a cast between integer types"],
            );
        }
    });
}

#[test]
fn the_gradient_of_a_convolutions_weight_does_not_stop_growing() {
    for device in f16_devices() {
        let weight = Tensor::<4>::ones([1, 1, 1, 1], &device).require_grad();
        let options = burn::tensor::ops::ConvOptions::new([1; 2], [0; 2], [1; 2], 1);
        let output = burn::tensor::module::conv2d(
            Tensor::ones([5, 1, 50, 50], &device),
            weight.clone(),
            None,
            options,
        );
        assert_close(
            &values(weight.grad(&output.sum().backward()).unwrap()),
            &[12_500.0],
            1e-3,
        );
    }
}
