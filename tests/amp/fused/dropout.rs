//! Dropout without a mask.

use burn::module::Module;
use burn::nn::DropoutConfig;
use burn::tensor::{DType, Device, Tensor};
use burn_amp::activations::Dropout;

use super::super::harness::alone;
use super::super::support::*;

fn dropout(prob: f64) -> Dropout {
    DropoutConfig::new(prob).init().into()
}

/// Which of 200 × 100 elements are kept. The backward pass must keep the same.
fn kept(transposed: bool, device: &Device) -> Vec<bool> {
    let shape = if transposed { [100, 200] } else { [200, 100] };
    let input = Tensor::<2>::full(shape, 3.0, (device, DType::F16));
    let input = if transposed { input.transpose() } else { input }
        .detach()
        .require_grad();
    let output = dropout(0.25).forward(input.clone());
    let grad = values(input.grad(&(output.clone() * 0.75).backward()).unwrap());
    let output = values(output);
    assert!(
        output
            .iter()
            .all(|it| *it == 0.0 || (it - 4.0).abs() < 0.01)
    );
    assert_close(
        &grad,
        &output.iter().map(|it| it / 4.0).collect::<Vec<_>>(),
        1e-3,
    );
    output.iter().map(|it| *it > 0.0).collect()
}

#[test]
fn it_keeps_the_right_share_independently_and_the_gradient_follows_the_same_mask() {
    for device in norm_devices() {
        let [first, second] = [false, true].map(|it| kept(it, &device));
        let both = |a: &[bool], b: &[bool]| {
            let pairs = a.iter().zip(b);
            pairs.clone().filter(|(a, b)| **a && **b).count() as f32 / pairs.count() as f32
        };
        // Each limit is more than six standard deviations.
        assert_close(
            &[both(&first, &first), both(&second, &second)],
            &[0.75; 2],
            0.012,
        );
        let others = [&second[..], &first[1..], &first[8..], &first[100..]];
        assert_close(&others.map(|it| both(&first, it)), &[0.5625; 4], 0.02);
    }
}

#[test]
fn a_seed_repeats_its_masks() {
    alone(&[], || {
        for device in devices() {
            let [first, again, other] = [1, 1, 2].map(|seed| {
                device.seed(seed);
                kept(false, &device)
            });
            assert!(first == again && first != other);
        }
    });
}

#[test]
fn it_passes_its_input_on_without_autodiff_or_when_frozen() {
    for device in devices() {
        let x = Tensor::<1>::ones([64], &device);
        for output in [
            dropout(0.9).forward(x.clone().inner()),
            dropout(0.9).freeze().forward(x),
        ] {
            assert_eq!(values(output), [1.0; 64]);
        }
    }
}
