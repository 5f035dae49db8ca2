//! Products take half operands and sum in f32.

use burn::module::Param;
use burn::tensor::module::{attention, conv_transpose2d, conv1d, conv2d, conv3d};
use burn::tensor::ops::{AttentionModuleOptions, ConvOptions, ConvTransposeOptions};
use burn::tensor::{DType, Device, Tensor};
use burn_amp::*;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::super::counts::launches;
use super::super::harness::alone;
use super::super::support::*;
use super::{draw, error, half_precisions};

/// One rounding of each result.
fn tolerance(precision: Precision) -> f64 {
    if precision == Precision::F16 {
        5e-4
    } else {
        4e-3
    }
}

/// The output, and the gradients of the input, the weight and the bias.
fn both_passes<const D: usize>(
    (shapes, biases, channels_last): ([[usize; D]; 2], usize, bool),
    (device, dtype): (Device, DType),
    layer: impl Fn(Tensor<D>, Tensor<D>, Option<Tensor<1>>) -> Tensor<D>,
) -> [Vec<f32>; 4] {
    let drawn = |shape: [usize; D], seed| {
        let mut stored = shape;
        let axis = if channels_last { D - 1 } else { 1 };
        stored.swap(1, axis);
        typed(
            &draw(shape.iter().product(), 2.0, seed),
            stored,
            dtype,
            &device,
        )
        .swap_dims(1, axis)
    };
    let [x, weight] = [0, 1].map(|at| drawn(shapes[at], at as u64).require_grad());
    let bias = typed(&draw(biases, 2.0, 2), [biases], dtype, &device).require_grad();
    let output = layer(x.clone(), weight.clone(), Some(bias.clone()));
    let grads = (output.clone() * drawn(output.dims(), 3)).backward();
    let [of_x, of_weight] = [x, weight].map(|it| values(it.grad(&grads).unwrap()));
    [
        values(output),
        of_x,
        of_weight,
        values(bias.grad(&grads).unwrap()),
    ]
}

#[test]
fn convolutions_of_any_groups_strides_and_layout_are_rounded_once() {
    let mut rng = StdRng::seed_from_u64(0);
    for precision in half_precisions(&gpu()) {
        for round in 0..32 {
            let mut pick = |choices: &[usize]| choices[rng.random_range(0..choices.len())];
            let (batch, groups, reads, writes) = (
                pick(&[1, 3, 4]),
                pick(&[1, 1, 2, 3]),
                pick(&[1, 3, 4]),
                pick(&[1, 2, 8]),
            );
            let [size, taps, stride, padding, dilation] = [
                &[5, 6, 9][..],
                &[1, 2, 3],
                &[1, 1, 2, 3],
                &[0, 1, 2],
                &[1, 1, 2],
            ]
            .map(|it| [(); 3].map(|()| pick(it)));
            let (inputs, outputs, is_last) = (groups * reads, groups * writes, pick(&[0, 1]) == 1);
            let two = |all: [usize; 3]| [all[0], all[1]];
            let run = |on| match round % 4 {
                0 => {
                    let shapes = [[batch, inputs, size[0]], [outputs, reads, taps[0]]];
                    let options = ConvOptions::new_with_padding(
                        [stride[0]],
                        [two(padding).into()],
                        [dilation[0]],
                        groups,
                    );
                    // On the CPU, Burn's gradient of a grouped weight is wrong where the stride leaves positions over.
                    let paddings = [(0, 0), two(padding).into()];
                    let in_2d = ConvOptions::new_with_padding(
                        [1, stride[0]],
                        paddings,
                        [1, dilation[0]],
                        groups,
                    );
                    both_passes((shapes, outputs, is_last), on, |x, w, b| match x.dtype() {
                        DType::F32 => {
                            conv2d(x.unsqueeze_dim(2), w.unsqueeze_dim(2), b, in_2d.clone())
                                .squeeze_dim(2)
                        }
                        _ => conv1d(x, w, b, options.clone()),
                    })
                }
                1 => {
                    let shapes = [
                        [batch, inputs, size[0], size[1]],
                        [outputs, reads, taps[0], taps[1]],
                    ];
                    let options =
                        ConvOptions::new(two(stride), two(padding), two(dilation), groups);
                    both_passes((shapes, outputs, is_last), on, |x, w, b| {
                        conv2d(x, w, b, options.clone())
                    })
                }
                2 => {
                    let shapes = [
                        [batch, inputs, size[0], size[1]],
                        [inputs, writes, taps[0], taps[1]],
                    ];
                    let extra = two(stride).map(|it| it - 1);
                    let options = ConvTransposeOptions::new(
                        two(stride),
                        two(padding),
                        extra,
                        two(dilation),
                        groups,
                    );
                    both_passes((shapes, outputs, is_last), on, |x, w, b| {
                        conv_transpose2d(x, w, b, options.clone())
                    })
                }
                _ => {
                    let shapes = [
                        [batch, inputs, size[0], 5, 5],
                        [outputs, reads, taps[0], taps[1], taps[2]],
                    ];
                    let options = ConvOptions::new(stride, padding, dilation, groups);
                    both_passes((shapes, outputs, is_last), on, |x, w, b| {
                        conv3d(x, w, b, options.clone())
                    })
                }
            };
            let (actual, expected) = (run((gpu(), precision.dtype())), run((cpu(), DType::F32)));
            for at in 0..4 {
                let error = error(&actual[at], &expected[at], 0.0);
                assert!(
                    error <= 2.0 * tolerance(precision),
                    "round {round} in {precision}, with {:?}: result {at} is off by {error}",
                    (groups, size, taps, stride, padding, dilation)
                );
            }
        }
    }
}

#[test]
fn a_resnets_convolutions_agree_with_the_cpu_also_where_they_take_many_tiles() {
    for precision in Precision::supported_by(&gpu()) {
        // The larger images have sums that are long enough to be cut into pieces.
        for (side, inputs, outputs, taps, stride, dilation) in [
            (10, 64, 72, 3, 1, 1),
            (10, 64, 64, 3, 2, 1),
            (6, 8, 6, 3, 1, 1),
            (10, 136, 64, 1, 2, 1),
            (47, 3, 16, 7, 2, 1),
            (24, 8, 24, 3, 1, 2),
            (23, 24, 8, 1, 1, 1),
            (46, 8, 8, 1, 2, 1),
        ] {
            let shapes = [[4, inputs, side, side + 1], [outputs, inputs, taps, taps]];
            let options = ConvOptions::new([stride; 2], [taps / 2; 2], [dilation; 2], 1);
            let run = |on| {
                both_passes((shapes, outputs, side % 2 == 0), on, |x, w, b| {
                    conv2d(x, w, b, options.clone())
                })
            };
            let (actual, expected) = (run((gpu(), precision.dtype())), run((cpu(), DType::F32)));
            let errors = [0, 1, 2, 3].map(|at| error(&actual[at], &expected[at], 0.0));
            assert!(
                errors.iter().all(|it| *it <= 2.0 * tolerance(precision)),
                "{shapes:?} in {precision}: {errors:?}"
            );
        }
    }
}

#[test]
fn in_f32_a_convolutions_gradients_agree_with_the_cpu_whatever_autotune_would_choose() {
    // Burn's kernels on tensor cores are wrong for the first one's weight, and for the second one's input.
    for (inputs, outputs) in [(64, 64), (8, 6)] {
        let shapes = [[2, inputs, 6, 7], [outputs, inputs, 3, 3]];
        let options = ConvOptions::new([1; 2], [1; 2], [1; 2], 1);
        let [actual, expected] = [gpu(), cpu()].map(|device| {
            both_passes((shapes, outputs, true), (device, DType::F32), |x, w, b| {
                conv2d(x, w, b, options.clone())
            })
        });
        let errors = [0, 1, 2, 3].map(|at| error(&actual[at], &expected[at], 0.0));
        assert!(
            errors.iter().all(|it| *it <= 2e-3),
            "{shapes:?}: {errors:?}"
        );
    }
}

#[test]
fn attention_on_whole_tiles_agrees_with_the_cpu_and_keeps_the_range_of_bf16() {
    for precision in half_precisions(&gpu()) {
        let size = if precision == Precision::Bf16 {
            1_048_576.0
        } else {
            1.0
        };
        for (rows, length, width, is_causal) in [
            (64, 64, 32, true),
            (32, 70, 16, false),
            (48, 48, 16, true),
            (128, 600, 64, false),
        ] {
            let run = |device: Device, dtype| {
                let drawn = |rows: usize, size: f32, seed| {
                    let all: Vec<_> = draw(2 * rows * width, 1.0, seed)
                        .iter()
                        .map(|it| it * size)
                        .collect();
                    typed(&all, [1, 2, rows, width], dtype, &device.clone().inner())
                };
                let options = AttentionModuleOptions {
                    is_causal,
                    ..Default::default()
                };
                values(attention(
                    drawn(rows, 1.0, 0),
                    drawn(length, 1.0, 1),
                    drawn(length, size, 2).abs(),
                    None,
                    None,
                    options,
                ))
            };
            let error = error(&run(gpu(), precision.dtype()), &run(cpu(), DType::F32), 0.0);
            assert!(
                error <= 2.0 * tolerance(precision),
                "{rows} by {length} in {precision}: {error}"
            );
        }
    }
}

#[test]
fn on_wgpu_a_convolution_of_100_000_terms_sums_them_all() {
    let eighths =
        |outer| Tensor::<4>::full([outer, 2048, 7, 7], 0.125, (&gpu().inner(), DType::F16));
    let options = ConvOptions::new([1; 2], [0; 2], [1; 2], 1);
    assert_eq!(
        values(conv2d(eighths(1), eighths(8), None, options)),
        [1568.0; 8]
    );
}

#[test]
fn attention_without_autodiff_sums_in_f32_with_any_option() {
    for precision in half_precisions(&gpu()) {
        for (length, is_causal, is_masked, scale) in [
            (600, false, false, None),
            (33, true, false, None),
            (32, false, true, None),
            (600, false, false, Some(0.01)),
        ] {
            let run = |device: Device, dtype| {
                let device = device.inner();
                let drawn = |rows: usize, seed| {
                    typed(&draw(rows * 16, 1.0, seed), [1, 2, rows, 8], dtype, &device)
                };
                let rows = if is_causal { length } else { 8 };
                let mask = draw(2 * rows * length, 1.0, 3);
                let mask =
                    typed(&mask, [1, 2, rows, length], DType::F32, &device).greater_elem(0.1);
                let options = AttentionModuleOptions {
                    is_causal,
                    scale,
                    ..Default::default()
                };
                values(attention(
                    drawn(rows, 0),
                    drawn(length, 1),
                    drawn(length, 2).abs(),
                    is_masked.then_some(mask),
                    None,
                    options,
                ))
            };
            let error = error(&run(gpu(), precision.dtype()), &run(cpu(), DType::F32), 0.0);
            assert!(
                error <= 2.0 * tolerance(precision),
                "{length} positions in {precision}: {error}"
            );
        }
    }
}

#[test]
fn attention_without_autodiff_takes_any_layout_and_a_mask_that_is_broadcast() {
    for precision in half_precisions(&gpu()) {
        for round in 0..24 {
            let run = |device: Device, dtype| {
                let (device, mut rng) = (device.inner(), StdRng::seed_from_u64(round));
                let [rows, length, width, value_width] =
                    [[1, 8, 16], [5, 8, 32], [3, 8, 16], [6, 8, 24]]
                        .map(|it| it[rng.random_range(0..3)]);
                let mask_shape = [2, 3, rows, length].map(|it| if rng.random() { it } else { 1 });
                let mut drawn = |shape: [usize; 4], dtype| {
                    let (mut stored, axis) = (shape, rng.random_range(1..4));
                    let other = rng.random_range(2..4);
                    stored.swap(axis, other);
                    let data = draw(shape.iter().product(), 1.0, rng.random());
                    typed(&data, stored, dtype, &device).swap_dims(axis, other)
                };
                let mask = drawn(mask_shape, DType::F32);
                let mask = mask.swap_dims(2, 3).greater_elem(0.3).swap_dims(2, 3);
                let query = drawn([2, 3, rows, width], dtype);
                let key = drawn([2, 3, length, width], dtype);
                let value = drawn([2, 3, length, value_width], dtype);
                let mask = (round % 4 > 0).then_some(mask);
                let mask = match device == cpu().inner() {
                    true => mask.map(|it| it.expand([2, 3, rows, length])),
                    false => mask,
                };
                values(attention(query, key, value, mask, None, Default::default()))
            };
            let error = error(
                &run(gpu(), precision.dtype()),
                &run(cpu(), DType::F32),
                1e-3,
            );
            assert!(
                error <= 2.0 * tolerance(precision),
                "round {round} in {precision}: {error}"
            );
        }
    }
}

#[test]
fn a_convolution_and_attention_make_no_f32_copy() {
    alone(&[], || {
        let shapes = ([[2, 4, 8, 8], [4, 4, 3, 3]], 4, false);
        let options = ConvOptions::new([1; 2], [1; 2], [1; 2], 1);
        let names = launches(&gpu(), || {
            both_passes(shapes, (gpu(), DType::F16), |x, w, b| {
                conv2d(x, w, b, options.clone())
            });
            let x = Tensor::<4>::ones([1, 1, 32, 16], (&gpu().inner(), DType::F16));
            attention(x.clone(), x.clone(), x, None, None, Default::default()).into_data();
        });
        assert!(
            !names.is_empty() && !names.iter().any(|it| it.contains("Cast")),
            "{names:#?}"
        );
    });
}

/// Its operands are rounded, its sums are not, and its result is.
pub fn assert_autocast_sums_in_f32(device: &Device, precision: Precision) {
    let device = &device.amp(precision).unwrap();
    let rounded = |value: f32| values(typed(&[value], [1], precision.dtype(), &cpu()))[0];
    let expected = rounded(4096.0 * rounded(0.1));

    let ones = Tensor::<2>::ones([1, 4096], device);
    assert_eq!(
        values(ones.matmul(Tensor::full([4096, 4], 0.1, device))),
        [expected; 4]
    );

    let weight = Param::from_tensor(Tensor::<3>::ones([2, 1, 1], device));
    let options = ConvOptions::new([1], [0], [1], 2);
    let output = conv1d(
        Tensor::full([1, 2, 4096], 0.1, device),
        weight.val(),
        None,
        options,
    );
    assert_eq!(values(output.clone())[0], rounded(0.1));
    let scaler = burn_amp::LossScalerConfig::new()
        .with_static_scale(1.0)
        .init(device)
        .unwrap();
    let grads = scaler.backward(output.sum(), &weight).unscale().unwrap();
    assert_eq!(values(grads.get(&weight).unwrap()), [expected; 2]);
}

#[test]
fn under_autocast_a_product_rounds_its_operands_and_sums_in_f32() {
    for device in devices() {
        half_precisions(&device).for_each(|it| assert_autocast_sums_in_f32(&device, it));
    }
}
