//! Masters and moments are overwritten where they lie, and nobody else may notice.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use burn::backend::DispatchDevice;
use burn::module::Module;
use burn::optim::{ModuleOptimizer, Optimizer};
use burn::tensor::{DType, Device, Tensor};
use burn_amp::*;
use cubecl::MemoryScope;
use cubecl::client::Client;
use cubecl::logging::{LaunchObservation, LaunchObserver};

use super::counts::{bytes_in_use, launches};
use super::harness::{alone, assert_says};
use super::support::*;

/// A whole number of the store's units, and one that is not. SGD at the rate 1 lowers each value by 1.
fn zeros(device: &Device) -> MixedPrecision<Weights> {
    wrap(Weights::new(&[&[0.0; 256], &[0.0; 3]], device), modest())
}

fn descend(model: &mut MixedPrecision<Weights>, optim: &mut impl AmpOptimizer, steps: usize) {
    for _ in 0..steps {
        let grads = model.backward(model.sum());
        model.step(optim, 1.0, grads).unwrap();
    }
}

#[track_caller]
fn assert_all(weights: &Weights, value: f32) {
    assert_eq!(weights.values().concat(), [value; 259]);
}

/// The CPU and the GPU, and each behind a server that does not cast, where the masters are remote.
fn everywhere() -> impl Iterator<Item = Device> {
    let served = |it: Device| Server::new([it]).host().unwrap().remove(0).autodiff();
    devices().chain(devices().map(served))
}

#[test]
fn whatever_was_taken_from_the_model_keeps_its_values() {
    alone(&[], || {
        for device in everywhere() {
            let original = Weights::new(&[&[0.0; 256], &[0.0; 3]], &device);
            let (mut model, mut optim) = (
                wrap(original.clone(), modest()),
                FusedSgdConfig::new().init(),
            );
            let takes: [fn(&MixedPrecision<Weights>) -> Weights; 4] = [
                |it| it.masters(),
                |it| Weights::clone(it),
                |it| it.finish().unwrap().valid(),
                |it| std::thread::scope(|scope| scope.spawn(|| it.masters()).join().unwrap()),
            ];
            let mut taken = vec![original];
            for take in takes {
                descend(&mut model, &mut optim, 3);
                taken.push(take(&model));
            }
            descend(&mut model, &mut optim, 3);
            let clone = std::thread::scope(|scope| scope.spawn(|| model.clone()).join().unwrap());
            descend(&mut model, &mut optim, 3);
            taken.extend([clone.masters(), model.masters()]);
            for (at, weights) in taken.iter().enumerate() {
                assert_all(weights, -3.0 * at as f32);
            }
        }
    });
}

#[test]
fn a_thread_that_reads_the_weights_again_and_again_sees_the_latest() {
    for device in devices() {
        let (mut model, mut optim) = (zeros(&device), FusedSgdConfig::new().init());
        let ((requests, requested), (answers, answered)) =
            (std::sync::mpsc::channel(), std::sync::mpsc::channel());
        let read = |weights: Weights| (weights.values().concat(), drop(weights)).0;
        std::thread::spawn(move || requested.iter().try_for_each(|it| answers.send(read(it))));
        for round in 1..=6 {
            descend(&mut model, &mut optim, 2);
            // The reader gets to know this stream, which must not make it trust what is written there later.
            requests.send(Weights::new(&[&[1.0]], &device)).unwrap();
            answered.recv().unwrap();
            descend(&mut model, &mut optim, 1);
            requests
                .send(if round % 2 == 0 {
                    model.masters()
                } else {
                    Weights::clone(&model)
                })
                .unwrap();
            assert_eq!(answered.recv().unwrap(), [-3.0 * round as f32; 259]);
        }
    }
}

/// SGD that keeps the weights that it is shown.
#[derive(Clone, Default)]
struct Keeping(Arc<Mutex<Vec<Tensor<1>>>>);

impl Optimizer for Keeping {
    type State<const D: usize> = ();

    fn step<const D: usize>(
        &self,
        _: f64,
        weight: Tensor<D>,
        grad: Tensor<D>,
        _: Option<()>,
    ) -> (Tensor<D>, Option<()>) {
        self.0
            .lock()
            .unwrap()
            .push(Tensor::from_dispatch(weight.clone().into_dispatch()));
        (weight - grad, None)
    }

    fn to_device<const D: usize>((): (), _: &Device) {}
}

#[test]
fn a_fused_optimizer_and_one_of_burns_can_take_turns() {
    for device in devices() {
        let (mut model, mut fused, keeping) = (
            zeros(&device),
            FusedSgdConfig::new().init(),
            Keeping::default(),
        );
        let mut stock = ModuleOptimizer::from(keeping.clone());
        for _ in 0..3 {
            descend(&mut model, &mut fused, 2);
            descend(&mut model, &mut stock, 1);
        }
        assert_all(&model.masters(), -9.0);
        assert_all(&model, -9.0);
        let kept = keeping.0.lock().unwrap();
        let firsts: Vec<_> = kept.iter().map(|it| values(it.clone())[0]).collect();
        assert_eq!(firsts, [-2.0, -2.0, -5.0, -5.0, -8.0, -8.0]);
    }
}

#[test]
fn one_optimizer_can_go_back_and_forth_between_two_devices() {
    let (mut here, mut optim) = (
        zeros(&gpu()),
        FusedAdamWConfig::new().with_weight_decay(0.0).init(),
    );
    let mut there = here.clone().fork(&cpu());
    for _ in 0..2 {
        descend(&mut here, &mut optim, 2);
        descend(&mut there, &mut optim, 1);
    }
    assert_close(&here.masters().values().concat(), &[-4.0; 259], 1e-3);
    assert_close(&there.masters().values().concat(), &[-2.0; 259], 1e-3);
}

#[test]
fn the_working_copy_alone_is_refused_also_after_the_wrapper_has_stepped() {
    for (device, kind) in setups() {
        let (mut model, mut optim) = (zeros(&device), kind.sgd());
        let grads = model.backward(model.sum());
        optim.step(&mut model, 1.0, grads).unwrap();
        let (mut working, grads) = (Weights::clone(&model), model.backward(model.sum()));
        let error = optim
            .step_plain(model.scaler_mut(), &mut working, 1.0, grads)
            .unwrap_err();
        assert_says(&error, &["updates need f32 weights"]);
        assert_all(&working, -1.0);
    }
}

#[test]
fn a_bare_scaler_refuses_a_tie_between_two_shapes() {
    let mut model = Weights::new(&[&[0.0; 2], &[0.0; 3]], &cpu());
    model.w[1].id = model.w[0].id;
    let mut scaler = modest().init(&cpu()).unwrap();
    let grads = scaler.backward(model.w[0].val().sum(), &model);
    let error = Kind::Fused
        .sgd()
        .step_plain(&mut scaler, &mut model, 1.0, grads)
        .unwrap_err();
    assert_says(
        &error,
        &["`w.1` shares its id with a parameter of another shape"],
    );
}

struct Peak(Client, AtomicU64);

impl LaunchObserver for Peak {
    fn launched(&self, _: &'static str) {
        let bytes = self
            .0
            .memory_report(MemoryScope::Device)
            .usage()
            .bytes_in_use;
        self.1.fetch_max(bytes, Ordering::SeqCst);
    }
}

#[test]
fn from_the_first_step_on_adamw_in_f16_needs_16_and_a_half_bytes_per_parameter_at_most() {
    alone(&[], || {
        const SIZE: usize = 1 << 14;
        let DispatchDevice::Cube(device) = gpu().inner().as_dispatch().clone() else {
            panic!("a GPU has a pool");
        };
        let (before, ones) = (bytes_in_use(), [[1.0; SIZE].as_slice(); 16]);
        let (mut model, mut optim) = (
            wrap(Weights::new(&ones, &gpu()), modest()),
            Kind::Fused.adamw(),
        );
        let peak = Arc::new(Peak(device.client(), AtomicU64::new(0)));
        let _observation = LaunchObservation::new(peak.clone());
        for _ in 0..3 {
            let grads = model.given(model.scaler(), 1.0, &ones, DType::F16);
            optim.step(&mut model, 0.1, grads).unwrap();
        }
        let each = (peak.1.load(Ordering::SeqCst) - before) as f64 / (16 * SIZE) as f64;
        assert!((16.0..=16.5).contains(&each), "{each}");
    });
}

#[test]
fn parameters_that_came_one_by_one_take_no_more_launches_than_those_that_came_together() {
    alone(&[], || {
        let ones = [[1.0; 8].as_slice(); 40];
        let [together, one_by_one] = [40, 1].map(|first| {
            let (mut model, mut optim) = (
                wrap(Weights::new(&ones, &gpu()), modest()),
                Kind::Fused.adamw(),
            );
            for reached in first..=40 {
                let grads = model.given(model.scaler(), 1.0, &ones[..reached], DType::F16);
                optim.step(&mut model, 0.01, grads).unwrap();
            }
            let grads = model.given(model.scaler(), 1.0, &ones, DType::F16);
            let launched = launches(&gpu(), || optim.step(&mut model, 0.01, grads).unwrap());
            // Each of Adam's updates for a steady gradient is the learning rate.
            let expected = (0..40).map(|at: usize| 1.0 - 0.01 * (42 - first.max(at + 1)) as f32);
            let firsts: Vec<_> = model.masters().values().iter().map(|it| it[0]).collect();
            assert_close(&firsts, &expected.collect::<Vec<_>>(), 1e-4);
            launched
        });
        assert_eq!(one_by_one, together);
    });
}
