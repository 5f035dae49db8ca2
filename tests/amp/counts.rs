//! Launches, reads and bytes.

use std::sync::{Arc, Mutex};

use burn::tensor::{DType, Device};
use burn_amp::*;
use cubecl::logging::{LaunchObservation, LaunchObserver};
use log::Level;

use super::harness::{alone, logged};
use super::support::*;

#[derive(Default)]
struct Names(Mutex<Vec<&'static str>>);

impl LaunchObserver for Names {
    fn launched(&self, kernel: &'static str) {
        self.0.lock().unwrap().push(kernel);
    }
}

/// The observer sees the whole process, so its tests run alone.
pub fn launches(device: &Device, work: impl FnOnce()) -> Vec<&'static str> {
    device.sync().unwrap();
    let names = Arc::new(Names::default());
    let _observation = LaunchObservation::new(names.clone());
    work();
    device.sync().unwrap();
    names.0.lock().unwrap().clone()
}

fn many(sizes: impl Iterator<Item = usize>) -> (MixedPrecision<Weights>, ScaledGradients) {
    let ones: Vec<_> = sizes.map(|size| vec![1.0; size]).collect();
    let ones: Vec<&[f32]> = ones.iter().map(Vec::as_slice).collect();
    let model = wrap(Weights::new(&ones, &gpu()), modest());
    let grads = model.given(model.scaler(), 1.0, &ones, DType::F16);
    (model, grads)
}

#[test]
fn for_160_tensors_checking_takes_16_launches_at_most_and_a_fused_step_40() {
    alone(&[], || {
        let ours = |names: &[&str]| names.iter().filter(|it| it.contains("burn_amp")).count();
        // Every size is different, and a third of them are odd.
        let (mut model, grads) = many((1..=160).map(|at| 8 * at + usize::from(at % 3 == 0)));

        let mut stock = Kind::Stock.sgd();
        let names = launches(&gpu(), || {
            stock.step(&mut model, 0.1, grads.clone()).unwrap()
        });
        assert!((2..=16).contains(&ours(&names)), "{names:#?}");

        let mut fused = Kind::Fused.adamw();
        fused.step(&mut model, 0.1, grads.clone()).unwrap();
        let names = launches(&gpu(), || fused.step(&mut model, 0.1, grads).unwrap());
        assert!((4..=40).contains(&names.len()), "{names:#?}");
        // Nothing is cast or copied on the side, the moments included.
        assert_eq!(ours(&names), names.len(), "{names:#?}");
    });
}

#[test]
fn a_stock_optimizer_waits_for_the_device_once_a_step_and_a_fused_one_never() {
    for (kind, expected) in [(Kind::Stock, 40), (Kind::Fused, 0)] {
        let ((mut model, _), mut optim) = (many([4, 8].into_iter()), kind.adamw());
        let waits = logged(Level::Trace, || {
            for _ in 0..40 {
                let grads = model.backward(model.sum());
                optim.step(&mut model, 0.1, grads).unwrap();
            }
        });
        assert_eq!(waits.len(), expected);
        assert_eq!(model.report().unwrap().applied_steps(), 40);
    }
}

/// Only Fusion can make a tensor that cannot be read.
#[cfg(feature = "fusion")]
mod failure {
    use burn::backend::Cube;
    use burn::backend::fusion::custom::{
        CustomOpIr, HandleContainer, Operation, OperationIr, StreamId, TensorIr,
    };
    use burn::backend::fusion::{ExecutionError, FusionRuntime};
    use burn::optim::GradientsParams;
    use burn::tensor::Tensor;

    use super::*;

    #[derive(Debug)]
    struct Fail;

    impl<R: FusionRuntime> Operation<R> for Fail {
        fn execute(&self, _: &mut HandleContainer<R::FusionHandle>) -> Result<(), ExecutionError> {
            Err(ExecutionError::with_context("never written"))
        }
    }

    /// Reading this tensor fails, and so does reading anything that was computed from it.
    fn unreadable(like: Tensor<1>) -> Tensor<1> {
        let like = like.try_into_primitive::<Cube>().unwrap();
        let output = TensorIr::uninit(
            like.client.create_empty_handle(),
            like.shape.clone(),
            like.dtype,
        );
        let described = OperationIr::Custom(CustomOpIr::new("fail", &[], &[output]));
        let mut outputs = like.client.register(StreamId::current(), described, Fail);
        Tensor::from_primitive::<Cube>(outputs.remove(0))
    }

    /// This needs no help from the library: a step that read anything would fail.
    #[test]
    fn a_fused_step_reads_nothing_and_a_failure_of_the_device_still_surfaces() {
        alone(&[], || {
            let first_failure = |kind: Kind| {
                let ((mut model, _), mut optim) = (many([4].into_iter()), kind.adamw());
                (0..100).find(|_| {
                    let mut grads = GradientsParams::new();
                    grads.register(model.w[0].id, unreadable(vector(&[0.0; 4], &gpu().inner())));
                    let grads =
                        model
                            .scaler()
                            .backward_with(vector(&[1.0], &gpu()), &*model, |_| grads);
                    let result = optim.step(&mut model, 0.1, grads);
                    matches!(result, Err(Error::Execution { .. }))
                })
            };
            assert_eq!(first_failure(Kind::Stock), Some(0));
            assert_eq!(
                first_failure(Kind::Fused),
                Some(LossScaler::DIVERGENCE_DELAY)
            );
        });
    }
}

pub fn bytes_in_use() -> u64 {
    gpu().sync().unwrap();
    gpu().memory_pool_usage().unwrap().bytes_in_use
}

#[test]
fn memory_stays_flat_also_when_parameters_stop_getting_gradients() {
    alone(&[], || {
        const SIZE: usize = 1 << 16;
        let ((mut model, _), mut optim) = (many([SIZE; 8].into_iter()), Kind::Fused.adamw());
        let mut train = |steps, used: usize| {
            for _ in 0..steps {
                let loss = Weights {
                    w: model.w[..used].to_vec(),
                }
                .sum();
                let grads = model.backward(loss);
                optim.step(&mut model, 0.1, grads).unwrap();
            }
            bytes_in_use()
        };
        let settled = train(32, 8);
        let half_a_tensor = SIZE as u64;
        assert!(train(64, 8).abs_diff(settled) < half_a_tensor);
        for used in (1..8).rev() {
            assert!(
                train(2, used).abs_diff(settled) < half_a_tensor,
                "with {used} in use"
            );
        }
    });
}
