//! What is rounded, and what is not.

use burn::tensor::activation::sigmoid;
use burn::tensor::{DType, Int, Tensor};

use super::super::support::*;

pub fn f16(values: &[f32]) -> Tensor<1> {
    typed(values, [values.len()], DType::F16, &gpu().inner())
}

/// Whatever is held must last beyond it.
pub fn product() {
    let one = f16(&[1.0]).unsqueeze::<2>();
    assert_eq!(values(one.clone().matmul(one)), [1.0]);
}

#[test]
fn a_temporary_is_f32_and_a_tensor_that_is_held_is_rounded_for_every_reader() {
    assert_eq!(values((f16(&[2048.0]) + 0.5).abs() - 2048.0), [0.5]);
    assert_eq!(
        values((f16(&[300.0]).square() / 3.0).abs() / 3.0),
        [10_000.0]
    );

    let held = f16(&[2048.0]) + 0.5;
    let rest = held.clone() - 2048.0;
    assert_eq!((values(rest), values(held)), (vec![0.0], vec![2048.0]));
}

#[test]
fn a_marker_matches_the_value_that_it_was_rounded_to() {
    let marked = f16(&[-9999.0, 0.1, 1.0]);
    assert_eq!(
        values(marked.clone().equal_elem(-9999.0).float()),
        [1.0, 0.0, 0.0]
    );
    assert_eq!(values(marked.not_equal_elem(0.1).float()), [1.0, 0.0, 1.0]);
}

#[test]
fn a_cast_to_half_rounds() {
    let wide = vector(&[2048.5, 1e5], &gpu().inner());
    assert_eq!(
        values(wide.cast(DType::F16).cast(DType::F32) * 1.0),
        [2048.0, f32::INFINITY]
    );
}

#[test]
fn a_sum_keeps_its_digits_and_its_range_beyond_a_product_and_reads_as_half() {
    let ones = || f16(&[1.0; 2049]);
    let sums = [
        ones().sum(),
        ones().sum_dim(0),
        ones().reshape([3, 683]).sum_dims(&[0, 1]).reshape([1]),
        ones().mean() * 2049.0,
    ];
    let large = (ones() * 100.0).sum();
    product();
    for sum in sums {
        let data = sum.to_data();
        assert_eq!(
            (data.dtype(), data.iter::<f32>().next()),
            (DType::F16, Some(2048.0))
        );
        assert_eq!(values(sum.cast(DType::F32)), [2049.0]);
    }
    assert_eq!(values(large.clone()), [f32::INFINITY]);
    assert_eq!(values(large / 2049.0), [100.0]);
}

#[test]
fn an_extreme_equals_one_of_the_values_that_it_is_of() {
    let thirds = || f16(&[1.0, 7.0, 4.0]) / 3.0;
    let count =
        |x: Tensor<1>, most: Tensor<1>| x.equal(most.expand([3])).int().sum().into_scalar::<i32>();
    let x = thirds();
    assert_eq!(count(x.clone(), x.max()), 1);

    let x = thirds();
    let (most, top) = (x.clone().max_dim(0), x.clone().topk(1, 0));
    product();
    assert_eq!([count(x.clone(), most), count(x, top)], [1, 1]);
}

#[test]
fn a_divisor_keeps_its_range_and_one_that_has_overflowed_gives_nan_and_never_zero() {
    let x = typed(&[1000.0], [1], DType::F16, &gpu()).require_grad();
    let quotients = [
        x.clone() / (x.clone().square() + 1.0),
        (x.clone().square() + 1.0).powf_scalar(-0.5),
    ];
    product();
    for quotient in quotients {
        assert_close(&values(quotient.clone() * 1000.0), &[1.0], 1e-3);
        let grads = (quotient * 1024.0).backward();
        assert_close(&values(x.grad(&grads).unwrap() * 1000.0), &[-1.024], 2e-3);
    }

    let large = f16(&[300.0]).unsqueeze::<2>();
    assert_close(
        &values(large.clone() / (large.clone() * 1000.0)),
        &[1e-3],
        1e-3,
    );
    let ways: [fn(Tensor<2>) -> Tensor<2>; 5] = [
        |it| it + 1.0,
        |it| it.clamp_min(1e-6),
        |it| it.clamp(1e-6, f32::INFINITY),
        |it| it.repeat_dim(1, 2).sum_dim(1),
        |it| {
            let sum = it.repeat_dim(1, 2).sum_dim(1);
            product();
            sum
        },
    ];
    for way in ways {
        let divisor = way(large.clone().matmul(large.clone()));
        assert!(values(large.clone() / divisor)[0].is_nan());
    }

    // One that the program has made infinite is meant.
    let lengths = f16(&[0.0, 2.0]);
    let lengths = lengths
        .clone()
        .mask_fill(lengths.equal_elem(0.0), f32::INFINITY);
    assert_eq!(values(f16(&[1.0, 1.0]) / lengths), [0.0, 0.5]);
}

#[test]
fn the_logarithm_of_a_probability_near_one_has_its_value_and_its_gradient() {
    let x = typed(&[10.0], [1], DType::F16, &gpu()).require_grad();
    let loss = -(-sigmoid(x.clone()).cast(DType::F32) + 1.0).log();
    product();
    assert_close(&values(loss.clone()), &[10.0], 1e-3);
    assert_close(&values(x.grad(&loss.backward()).unwrap()), &[1.0], 1e-2);
}

#[test]
fn the_logarithm_of_a_saturated_tanhs_slope_has_its_value_and_its_gradient() {
    // In f16, tanh(5) rounds to 1. A policy with squashed actions has this term, and holds the action.
    let x = typed(&[5.0], [1], DType::F16, &gpu()).require_grad();
    let action = x.clone().tanh();
    let term = (-action.clone().square() + 1.0 + 1e-6).log();
    product();
    assert_close(&values(term.clone()), &[-8.608], 1e-2);
    assert_close(&values(x.grad(&term.backward()).unwrap()), &[-1.989], 1e-2);
    assert_eq!(action.to_data().iter::<f32>().next(), Some(1.0));
}

#[test]
fn the_gradient_of_a_weight_that_is_used_at_every_time_step_keeps_growing() {
    let weight = typed(&[1.0], [1, 1], DType::F16, &gpu()).require_grad();
    let step = |value| {
        typed(&[value], [1, 1], DType::F16, &gpu())
            .matmul(weight.clone())
            .cast(DType::F32)
    };
    // Each 1 is half a unit in the last place of 2,048, which comes both first and last.
    let terms = [2048.0].into_iter().chain([1.0; 200]).chain([2048.0]);
    let grads = terms.map(step).reduce(|a, b| a + b).unwrap().backward();
    assert_close(&values(weight.grad(&grads).unwrap()), &[4296.0], 2e-3);
}

#[test]
fn positions_and_constants_that_half_cannot_hold_are_exact_as_temporaries() {
    let device = gpu().inner();
    let positions =
        Tensor::<1, Int>::arange(4097..4099, &device).cast(burn::tensor::FloatDType::F16);
    assert_eq!(values(positions - 4096.0), [1.0, 2.0]);
    let tiny = Tensor::<1>::full([2], 1e-9, (&device, DType::F16));
    assert_eq!(values(tiny * 1e9), [1.0; 2]);
}

#[test]
fn empty_tensors_pass_beside_others() {
    let (empty, one) = (f16(&[]), f16(&[3.0]) * 2.0);
    let results = [
        empty.clone() * one.clone(),
        (empty + 1.0).sum() + one.clone(),
        one,
    ];
    assert_eq!(results.map(values), [vec![], vec![6.0], vec![6.0]]);
}
