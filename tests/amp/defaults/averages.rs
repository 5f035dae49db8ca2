//! An average of the weights is a model that one would want to keep.

use burn::module::{Module, ParamGroup};
use burn::optim::SgdConfig;
use burn::tensor::{DType, Device};
use burn_amp::*;
use burn_safe_norm::BatchNormConfig;

use super::super::support::*;
use super::unscaled;

/// Runs a generic function with a fused optimizer and with one of Burn's, on each device.
macro_rules! with_each_sgd {
    ($check:ident) => {
        for device in devices() {
            $check(&device, FusedSgdConfig::new().init());
            $check(&device, SgdConfig::new().init());
        }
    };
}

/// Raises every trainable weight by `rise`.
fn raise(model: &mut MixedPrecision<Weights>, optim: &mut impl AmpOptimizer, rise: f64) {
    model
        .step(optim, rise, model.backward(-model.sum()))
        .unwrap();
}

/// The mean in which each value counts `decay` times as much as the next.
fn weighted(values: impl IntoIterator<Item = f64>, decay: f64) -> f32 {
    let add = |(sum, mass), value| (sum * decay + value, mass * decay + 1.0);
    let (sum, mass): (f64, f64) = values.into_iter().fold((0.0, 0.0), add);
    (sum / mass) as f32
}

#[test]
fn the_initial_weights_have_no_share_in_it() {
    fn check<O>(device: &Device, optim: O)
    where
        Averaged<O>: AmpOptimizer,
    {
        let mut model = unscaled(Weights::new(&[&[-50.0]], device));
        let mut optim = Averaged::new(optim, 0.999).unwrap();
        for rise in [51.0, 1.0, 1.0, 1.0] {
            raise(&mut model, &mut optim, rise);
        }
        let average = optim.average_of(&model.masters()).unwrap().values();
        assert_close(&average[0], &[weighted([1.0, 2.0, 3.0, 4.0], 0.999)], 1e-6);
    }
    with_each_sgd!(check);
}

#[test]
fn it_has_the_running_statistics_that_go_with_its_weights() {
    fn check<O>(device: &Device, optim: O)
    where
        Averaged<O>: AmpOptimizer,
    {
        let norm = || BatchNormConfig::new(1).with_momentum(1.0).init(device);
        let mut model = unscaled((norm(), (norm(), norm())));
        let mut optim = Averaged::new(optim, 0.9).unwrap();
        for (mean, slope) in [(1.0, 1.0), (2.0, 1.0), (70.0, f32::NAN), (9.0, 1.0)] {
            let output =
                model
                    .1
                    .0
                    .forward(typed(&[mean - 1.0, mean + 1.0], [2, 1], DType::F32, device));
            model
                .step(&mut optim, 0.1, model.backward(output.sum() * slope))
                .unwrap();
        }
        let average = optim.average_of(&model.masters().1).unwrap();
        assert_close(
            &values(average.0.running_mean.value()),
            &[weighted([1.0, 2.0, 9.0], 0.9)],
            1e-6,
        );
        assert_eq!(values(model.1.0.running_mean.value()), [9.0]);
    }
    with_each_sgd!(check);
}

#[test]
fn it_goes_on_following_a_layer_that_is_frozen() {
    fn check<O>(device: &Device, optim: O)
    where
        Averaged<O>: AmpOptimizer,
    {
        let mut model = unscaled(Weights::new(&[&[0.0], &[0.0]], device));
        let mut optim = Averaged::new(optim, 0.9).unwrap();
        let first = || ParamGroup::from_path("w.0");
        (0..10).for_each(|_| raise(&mut model, &mut optim, 0.1));
        model = model.freeze_group(first());
        (0..20).for_each(|_| raise(&mut model, &mut optim, 0.1));
        let path = (1..=30).map(|step| 0.1 * f64::from(step.min(10)));
        let average = optim.average_of(&model.masters()).unwrap().values();
        assert_close(&average[0], &[weighted(path.clone(), 0.9)], 1e-5);

        model = model.unfreeze_group(first());
        raise(&mut model, &mut optim, 1.0);
        let average = optim.average_of(&model.masters()).unwrap().values();
        assert_close(&average[0], &[weighted(path.chain([2.0]), 0.9)], 1e-5);
    }
    with_each_sgd!(check);
}

#[test]
fn it_follows_a_change_that_is_below_its_last_bit_in_each_step() {
    for device in devices() {
        let mut model = unscaled(Weights::new(&[&[1.0]], &device));
        let mut optim = Averaged::new(FusedSgdConfig::new().init(), 0.9999).unwrap();
        for step in 0..3000 {
            raise(
                &mut model,
                &mut optim,
                if step == 1500 { 5e-5 } else { 0.0 },
            );
        }
        let moved = optim.average_of(&model.masters()).unwrap().values()[0][0] - 1.0;
        let expected = weighted((0..3000).map(|step| f64::from(step >= 1500)), 0.9999);
        assert_close(&[moved / 5e-5], &[expected], 0.02);
    }
}
