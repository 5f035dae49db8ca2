//! Launches, reads and bytes.

use std::sync::atomic::{AtomicUsize, Ordering};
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
        // The others take the new weights from Burn's optimizer, and write their working copies.
        let checking = names
            .iter()
            .filter(|it| it.ends_with("Scan") || it.ends_with("Decide"));
        assert!(
            (2..=16).contains(&checking.count()) && ours(&names) <= 40,
            "{names:#?}"
        );

        let mut fused = Kind::Fused.adamw();
        fused.step(&mut model, 0.1, grads.clone()).unwrap();
        let names = launches(&gpu(), || fused.step(&mut model, 0.1, grads).unwrap());
        assert!((4..=40).contains(&names.len()), "{names:#?}");
        // Nothing is cast or copied on the side, the moments included.
        assert_eq!(ours(&names), names.len(), "{names:#?}");
    });
}

/// Counts the buffers that wgpu maps for reading, on any thread, from wgpu's own log.
struct Reads(AtomicUsize);

impl log::Log for Reads {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with("wgpu_core")
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata())
            && record.args().to_string().starts_with("Buffer::map_async")
        {
            self.0.fetch_add(1, Ordering::SeqCst);
        }
    }

    fn flush(&self) {}
}

#[test]
fn on_wgpu_a_stock_optimizer_reads_once_a_step_and_a_fused_one_once_in_seven() {
    alone(&[], || {
        static READS: Reads = Reads(AtomicUsize::new(0));
        log::set_logger(&READS).unwrap();
        log::set_max_level(log::LevelFilter::Trace);
        for (kind, expected) in [(Kind::Stock, 42), (Kind::Fused, 6)] {
            let ((mut model, _), mut optim) = (many([4, 8].into_iter()), kind.adamw());
            READS.0.store(0, Ordering::SeqCst);
            for _ in 0..42 {
                let grads = model.backward(model.sum());
                optim.step(&mut model, 0.1, grads).unwrap();
            }
            gpu().sync().unwrap();
            // This collects the copy that the last step began, and so reads nothing more.
            assert_eq!(model.report().unwrap().applied_steps(), 42);
            assert_eq!(READS.0.load(Ordering::SeqCst), expected, "{kind:?}");
        }
    });
}

#[test]
fn a_stock_optimizer_waits_for_a_read_once_a_step_and_a_fused_one_only_for_an_earlier_steps() {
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

    #[test]
    fn a_gradient_that_the_device_failed_to_write_is_an_error_at_once() {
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
            assert_eq!(first_failure(Kind::Fused), Some(0));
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
