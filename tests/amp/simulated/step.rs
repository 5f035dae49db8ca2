//! The step with CUDA's limits, and with little memory.

use burn::tensor::{DType, Tensor};
use burn_amp::*;

use super::super::counts::launches;
use super::super::harness::{alone, assert_says};
use super::super::support::*;

#[test]
fn a_step_over_160_tensors_takes_12_launches() {
    alone(&[], || {
        let ones = [[1.0; 8].as_slice(); 160];
        let (mut model, mut optim) = (
            wrap(Weights::new(&ones, &gpu()), modest()),
            Kind::Fused.adamw(),
        );
        let grads = model.given(model.scaler(), 1.0, &ones, DType::F16);
        optim.step(&mut model, 0.1, grads.clone()).unwrap();
        let names = launches(&gpu(), || optim.step(&mut model, 0.1, grads).unwrap());
        assert!((4..=12).contains(&names.len()), "{names:#?}");
    });
}

/// Takes every free stretch of at least `elements`.
pub fn all_memory(elements: usize) -> Vec<Tensor<1>> {
    let take = || Tensor::<1>::empty([elements], (&gpu().inner(), DType::F32));
    std::iter::repeat_with(take)
        .take_while(|it| it.clone().slice(0..1).try_into_data().is_ok())
        .collect()
}

#[test]
fn when_memory_runs_out_inside_the_step_nothing_is_lost() {
    alone(&[("SIMULATED_CUDA_MIB", "64")], || {
        const SIZE: usize = 1 << 16;
        let ones = [[1.0; SIZE].as_slice(); 2];
        // The first step makes the stores. A later one has to copy the moments that a clone of the optimizer shares, or
        // to find room for new weights beside those that a clone holds, all or one.
        for (precision, earlier, weights) in [
            (Precision::F16, 0, 2),
            (Precision::F16, 1, 0),
            (Precision::F16, 1, 1),
            (Precision::F16, 1, 2),
            (Precision::F32, 1, 2),
        ] {
            let config = in_half(precision).with_scaler(modest());
            let (mut model, mut optim) = (
                config.init(Weights::new(&ones, &gpu())).unwrap(),
                FusedAdamWConfig::new()
                    .with_epsilon(1e-8)
                    .with_weight_decay(0.0)
                    .init(),
            );
            let grads = model.given(model.scaler(), 1.0, &ones, DType::F16);
            (0..earlier).for_each(|_| model.step(&mut optim, 0.25, grads.clone()).unwrap());

            let kept = model.w[..weights].to_vec();
            let held = (
                kept,
                (weights == 0).then(|| optim.clone()),
                all_memory(SIZE / 2),
            );
            let error = model.step(&mut optim, 0.25, grads.clone()).unwrap_err();
            assert!(matches!(error, Error::Execution { .. }), "{error}");
            assert_says(&error.to_string().to_lowercase(), &["memory"]);
            drop(held);

            let expected = 1.0 - 0.25 * earlier as f32;
            assert_close(
                &model.masters().values().concat(),
                &[expected; 2 * SIZE],
                1e-5,
            );
            assert_close(&model.values().concat(), &[expected; 2 * SIZE], 1e-3);
            model.step(&mut optim, 0.25, grads).unwrap();
            assert_close(&model.values().concat(), &[expected - 0.25; 2 * SIZE], 1e-3);
            assert_eq!(model.report().unwrap().applied_steps(), earlier + 1);
        }
    });
}
