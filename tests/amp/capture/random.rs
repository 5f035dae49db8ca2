//! Each replay draws other random numbers.

use std::collections::HashSet;

use burn::nn::DropoutConfig;
use burn::tensor::{Distribution, Int};

use super::super::harness::alone;
use super::*;

const LEN: usize = 4096;

/// What `draw` gives in each of four replays. The gradient of the sum of a product is its other factor.
fn drawn(precision: Precision, draw: impl Fn(Tensor<1>) -> Tensor<1> + Sync) -> Vec<Vec<f32>> {
    let device = gpu();
    let fixed = LossScalerConfig::new().with_init_scale(1.0);
    let model = in_half(precision)
        .with_scaler(fixed)
        .init(Weights::new(&[&[0.0; LEN]], &device));
    let mut step =
        model
            .unwrap()
            .capture(FusedSgdConfig::new().init(), |model, ones: Tensor<1>| {
                (model.w[0].val() * draw(model.cast(ones)))
                    .cast(DType::F32)
                    .sum()
            });
    let mut before = vec![0.0; LEN];
    let replay = |_| {
        step.run(Tensor::ones([LEN], &device), 1.0).unwrap();
        let now = step.parts().unwrap().0.masters().values().remove(0);
        let earlier = std::mem::replace(&mut before, now.clone());
        earlier
            .iter()
            .zip(now)
            .map(|(old, new)| old - new)
            .collect()
    };
    (0..4).map(replay).collect()
}

fn mean(values: impl IntoIterator<Item = f32>) -> f32 {
    values.into_iter().sum::<f32>() / LEN as f32
}

#[test]
fn both_dropouts_draw_masks_that_are_independent_between_replays_and_between_layers() {
    alone_on_cuda!();
    let burns = DropoutConfig::new(0.5).init();
    let ours = activations::Dropout::from(burns.clone());
    for precision in [Precision::F16, Precision::F32] {
        let twice = [
            drawn(precision, |x| burns.forward(burns.forward(x))),
            drawn(precision, |x| ours.forward(ours.forward(x))),
        ];
        for masks in twice {
            for (at, mask) in masks.iter().enumerate() {
                assert!(mask.iter().all(|it| [0.0, 4.0].contains(it)));
                assert!((mean(mask.iter().map(|it| it / 4.0)) - 0.25).abs() < 0.04);
                let in_both = mask
                    .iter()
                    .zip(&masks[(at + 1) % 4])
                    .map(|(a, b)| a * b / 16.0);
                assert!((mean(in_both) - 0.0625).abs() < 0.025);
            }
        }
    }
}

#[test]
fn each_distribution_has_its_mean_and_its_deviation() {
    alone_on_cuda!();
    let laws = [
        (Distribution::Default, 0.5, 0.2887),
        (Distribution::Uniform(-3.0, 1.0), -1.0, 1.1547),
        (Distribution::Bernoulli(0.2), 0.2, 0.4),
        (Distribution::Normal(2.0, 3.0), 2.0, 3.0),
    ];
    for (law, expected, deviation) in laws {
        for values in drawn(Precision::F32, |x| x.random_like(law)) {
            let spread = mean(values.iter().map(|it| (it - expected).powi(2))).sqrt();
            assert!((mean(values) - expected).abs() < 0.1 * deviation, "{law:?}");
            assert!((spread / deviation - 1.0).abs() < 0.1, "{law:?}");
        }
    }
    let dice = |x: Tensor<1>| {
        Tensor::<1, Int>::random([LEN], Distribution::Uniform(1.0, 7.0), &x.device()).float()
    };
    let thrown = drawn(Precision::F32, dice)
        .concat()
        .into_iter()
        .map(|it| it as u32);
    assert_eq!(
        HashSet::from_iter(thrown),
        HashSet::from([1, 2, 3, 4, 5, 6])
    );
}

#[test]
fn a_seed_repeats_the_masks_and_a_step_without_any_leaves_the_generator_alone() {
    alone_on_cuda!();
    alone(&[], || {
        let (device, dropout) = (gpu(), DropoutConfig::new(0.5).init());
        let masks = |seed| {
            device.seed(seed);
            drawn(Precision::F16, |x| dropout.forward(x))
        };
        assert!(masks(1) == masks(1) && masks(1) != masks(2));

        let next_after = |work: &dyn Fn()| {
            device.seed(3);
            work();
            values(Tensor::<1>::random([4], Distribution::Default, &device))
        };
        assert_eq!(
            next_after(&|| _ = drawn(Precision::F16, |x| x)),
            next_after(&|| ())
        );
    });
}
