//! The wrapper: masters, the working copy, and how it behaves as a module.

use burn::module::{Flag, Lora, Module, ModuleMapper, Param, ParamGroup, RunningState};
use burn::nn::{BatchNormConfig, Linear, LinearConfig};
use burn::tensor::{DType, Device, Distribution, Tensor};
use burn_amp::*;

use super::harness::alone;
use super::support::*;

fn f16() -> MixedPrecisionConfig {
    in_half(Precision::F16).with_scaler(modest())
}

fn descend(model: &mut MixedPrecision<Weights>, optim: &mut Optim, lr: f64) {
    let grads = model.backward(model.sum());
    optim.step(model, lr, grads).unwrap();
}

#[test]
fn updates_too_small_for_half_precision_add_up_in_the_masters() {
    for (device, kind) in setups() {
        for precision in Precision::supported_by(&device) {
            let config = in_half(precision).with_scaler(modest());
            let mut model = config.init(Weights::new(&[&[1.0]], &device)).unwrap();
            let (mut optim, grads) = (kind.sgd(), model.backward(model.sum()));
            for _ in 0..1000 {
                optim.step(&mut model, 1e-5, grads.clone()).unwrap();
            }
            let net = model.finish().unwrap();
            assert_eq!(
                (model.w[0].dtype(), net.w[0].dtype()),
                (precision.dtype(), DType::F32)
            );
            assert_close(&net.values()[0], &[0.99], 2e-5);
            assert_close(&model.values()[0], &[0.99], 2e-3);
        }
    }
}

#[test]
fn a_mapper_acts_on_the_masters_and_the_next_step_starts_from_them() {
    struct Clip;
    impl ModuleMapper for Clip {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(|weight| weight.clamp(-0.1001, 0.1001))
        }
    }
    for (device, kind) in setups() {
        let mut model = f16()
            .init(Weights::new(&[&[5.0, 0.050001]], &device))
            .unwrap()
            .map(&mut Clip);
        assert_eq!(model.masters().values(), [[0.1001, 0.050001]]);
        assert_eq!(
            model.values()[0],
            [0.1001, 0.050001].map(|it| half::f16::from_f32(it).to_f32())
        );
        descend(&mut model, &mut kind.sgd(), 0.01);
        assert_close(&model.masters().values()[0], &[0.0901, 0.040001], 1e-7);
    }
}

#[test]
fn a_tied_weight_gets_one_update_from_the_summed_gradient_and_stays_tied() {
    for (device, kind) in setups() {
        let mut tied = Weights::new(&[&[1.0]], &device);
        tied.w.push(tied.w[0].clone());
        // Loading gives the two places separate autodiff leaves.
        let loaded = tied.clone().load_record(tied.clone().into_record());
        for module in [tied, loaded] {
            let (mut model, mut optim) = (f16().init(module.clone()).unwrap(), kind.sgd());
            let (mut plain, mut scaler) = (module, modest().init(&device).unwrap());
            for _ in 0..2 {
                descend(&mut model, &mut optim, 0.125);
                let grads = scaler.backward(plain.sum(), &plain);
                optim
                    .step_plain(&mut scaler, &mut plain, 0.125, grads)
                    .unwrap();
            }
            for result in [model.values(), model.masters().values(), plain.values()] {
                assert_eq!(result, [[0.5], [0.5]]);
            }
        }
    }
}

#[test]
fn a_frozen_copy_beside_its_original_is_refused_and_keeps_its_values() {
    for (device, kind) in setups() {
        let online = Weights::new(&[&[1.0]], &device);
        for target in [online.valid(), online.clone().no_grad()] {
            let mut agent = (online.clone(), target);
            let (mut scaler, mut optim) = (modest().init(&device).unwrap(), kind.sgd());
            let grads = scaler.backward(agent.0.sum(), &agent.0);
            let stepped = optim.step_plain(&mut scaler, &mut agent, 0.5, grads.clone());
            for error in [f16().init(agent.clone()).unwrap_err(), stepped.unwrap_err()] {
                let message = error.to_string();
                assert!(message.contains("`1.w.0` shares its id"), "{message}");
                assert!(message.contains("target network"), "{message}");
            }
            // As the message advises.
            optim
                .step_plain(&mut scaler, &mut agent.0, 0.5, grads)
                .unwrap();
            assert_eq!([agent.0.values(), agent.1.values()], [[[0.5]], [[1.0]]]);
        }
    }
}

#[test]
fn a_tied_weight_whose_places_differ_is_refused() {
    let mut tied = Weights::new(&[&[1.0, 2.0]], &cpu());
    let other = |_| vector(&[1.0, 3.0], &cpu()).require_grad();
    tied.w.push(tied.w[0].clone().map(other));
    let message = f16().init(tied).unwrap_err().to_string();
    let expected = "`w.1` shares its id with a parameter of other values";
    assert!(message.contains(expected), "{message}");
}

#[test]
fn records_are_those_of_the_plain_module_and_lose_nothing_of_frozen_weights() {
    for (device, kind) in setups() {
        let fresh = || Weights::new(&[&[0.0], &[0.0]], &device);
        let net = Weights::new(&[&[0.123_456_7], &[1.000_001]], &device);
        let mut model = f16()
            .init(net)
            .unwrap()
            .freeze_group(ParamGroup::from_path("w.0"));
        descend(&mut model, &mut kind.sgd(), 0.5);
        let expected = [[0.123_456_7], [1.000_001 - 0.5]];

        let plain = fresh().load_record(model.into_record());
        assert_eq!(plain.w[0].dtype(), DType::F32);
        assert_eq!(plain.values(), expected);

        // A group of ids goes on matching although the record brings other ids.
        let target = fresh();
        let config = f16().with_f32_group(ParamGroup::from_ids(vec![target.w[0].id]));
        let mut wrapped = config
            .init(target)
            .unwrap()
            .load_record(plain.into_record());
        assert_eq!(
            (wrapped.w[0].dtype(), wrapped.w[1].dtype()),
            (DType::F32, DType::F16)
        );
        assert_eq!(wrapped.masters().values(), expected);
        descend(&mut wrapped, &mut kind.sgd(), 0.5);
        assert_close(
            &wrapped.masters().values().concat(),
            &[-0.376_543_3, 0.000_001],
            1e-7,
        );
    }
}

#[test]
fn valid_keeps_the_precision_without_autodiff_and_train_returns() {
    for (device, kind) in setups() {
        let valid = f16()
            .init(Weights::new(&[&[1.0]], &device))
            .unwrap()
            .valid();
        assert_eq!(valid.w[0].dtype(), DType::F16);
        assert!(!valid.w[0].is_autodiff() && !valid.masters().w[0].is_autodiff());
        let mut model = valid.train();
        descend(&mut model, &mut kind.sgd(), 0.25);
        assert_eq!(model.masters().values(), [[0.75]]);
    }
}

#[test]
fn gradient_checkpointing_survives_wrapping_and_steps() {
    for (device, kind) in setups() {
        let device = device.gradient_checkpointing();
        let (mut model, mut optim) = (
            f16().init(Weights::new(&[&[1.0]], &device)).unwrap(),
            kind.sgd(),
        );
        (0..2).for_each(|_| descend(&mut model, &mut optim, 0.25));
        assert_eq!(model.values(), [[0.5]]);
        let strategy = model.w[0].gradient_checkpointing_strategy();
        assert_eq!(strategy, device.gradient_checkpointing_strategy());
    }
}

#[test]
fn a_fork_takes_the_masters_and_the_scaler_to_the_other_device() {
    let mut model = f16().init(Weights::new(&[&[1.000_001]], &cpu())).unwrap();
    let mut optim = Kind::Fused.sgd();
    descend(&mut model, &mut optim, 0.25);
    let mut model = model.fork(&gpu());
    descend(&mut model, &mut optim, 0.25);
    assert_eq!(model.devices(), [gpu()]);
    assert_eq!(model.masters().values(), [[1.000_001 - 0.5]]);
    assert_eq!(model.report().unwrap().applied_steps(), 2);
}

#[test]
fn lora_trains_its_factors_and_leaves_the_base_whether_added_before_or_after_wrapping() {
    // LoRA draws its factors from the process's generator.
    alone(&[], || {
        for (device, kind) in setups() {
            device.seed(0);
            let net = LinearConfig::new(4, 4).init(&device);
            let base = values(net.weight.val());
            let lora = || Lora::new(2, 2.0);
            let input = Tensor::<2>::random([8, 4], Distribution::Default, &device);
            let before = f16().init(net.clone().apply_lora(lora())).unwrap();
            for mut model in [before, f16().init(net).unwrap().apply_lora(lora())] {
                let mut optim = kind.adamw();
                let losses = [(); 10].map(|()| {
                    let loss = (model.forward(model.cast(input.clone())).cast(DType::F32) - 2.0)
                        .square()
                        .mean();
                    let grads = model.backward(loss.clone());
                    optim.step(&mut model, 0.05, grads).unwrap();
                    values(loss)[0]
                });
                assert!(losses[9] < 0.9 * losses[0], "{losses:?}");
                assert_eq!(model.weight.adapter().unwrap().a.dtype(), DType::F16);
                let net = model.finish().unwrap();
                assert_eq!(values(net.weight.base()), base);
                assert_eq!(net.weight.adapter().unwrap().b.dtype(), DType::F32);
                assert_close(
                    &values(model.materialize().weight.val()),
                    &values(net.weight.val()),
                    1e-3,
                );
            }
        }
    });
}

#[test]
fn one_loss_feeds_several_wrappers_and_an_overflow_in_either_lowers_its_scale() {
    for (device, kind) in setups() {
        let mut first = f16().init(Weights::new(&[&[0.0]], &device)).unwrap();
        let mut second = f16().init(Weights::new(&[&[0.0]], &device)).unwrap();
        let mut optim = kind.sgd();
        // The second overflows at scales 1024 and 512.
        for _ in 0..3 {
            let [a, b] = backward_shared(first.sum() + second.sum() * 128.0, [&first, &second]);
            optim.step(&mut first, 1.0, a).unwrap();
            optim.step(&mut second, 1.0, b).unwrap();
        }
        assert_eq!(
            (first.values(), second.values()),
            (vec![vec![-3.0]], vec![vec![-128.0]])
        );
    }
}

#[derive(Module, Debug)]
struct Marked<K: Module> {
    inner: Linear,
    average: RunningState<Tensor<1>>,
    keep_f32: K,
}

#[derive(Module, Debug)]
struct Unmarked {
    inner: Linear,
    average: RunningState<Tensor<1>>,
}

fn parts(device: &Device) -> (Linear, RunningState<Tensor<1>>) {
    (
        seeded(LinearConfig::new(2, 2).init(device)),
        RunningState::new(vector(&[1e6], device)),
    )
}

#[test]
fn a_field_named_keep_f32_keeps_its_layer_in_f32() {
    fn check<K: Module + burn::module::ModuleDisplay>(keep_f32: K, device: &Device) {
        let (inner, average) = parts(device);
        let model = f16()
            .init((
                Marked {
                    inner,
                    average,
                    keep_f32,
                },
                parts(device).0,
            ))
            .unwrap();
        assert_eq!(
            (model.0.inner.weight.dtype(), model.1.weight.dtype()),
            (DType::F32, DType::F16)
        );
        assert_eq!(values(model.0.average.value()), [1e6]);
        assert_eq!(model.into_record().len(), 5);
    }
    for device in devices() {
        check(KeepF32, &device);
        check(Param::<Flag>::from_bool(true), &device);
    }
}

#[test]
fn running_state_is_never_narrowed_and_a_layer_that_would_mix_it_with_half_is_refused() {
    for device in devices() {
        let (inner, average) = parts(&device);
        let net = Unmarked { inner, average };
        let message = f16().init(net.clone()).unwrap_err().to_string();
        assert!(
            message.starts_with("the Unmarked cannot run in f16") && message.contains("keep_f32"),
            "{message}"
        );

        let model = f16()
            .with_f32_group(ParamGroup::from_path("average"))
            .init(net.clone())
            .unwrap();
        assert_eq!(model.inner.weight.dtype(), DType::F16);
        assert_eq!(
            [values(model.average.value()), values(net.average.value())],
            [[1e6]; 2]
        );

        let net = (parts(&device).0, BatchNormConfig::new(2).init(&device));
        for config in [
            f16(),
            f16().with_f32_group(ParamGroup::from_predicate("running")),
        ] {
            let message = config.init(net.clone()).unwrap_err().to_string();
            assert!(
                message.starts_with("the BatchNorm at `1` cannot run in f16"),
                "{message}"
            );
            assert!(message.contains("burn-safe-norm"), "{message}");
        }
        assert_eq!(net.1.running_var.value().dtype(), DType::F32);

        let mut model = f16()
            .with_f32_group(ParamGroup::from_predicate("1."))
            .init(net)
            .unwrap();
        let input = Tensor::<2>::from_floats([[1.0, 2.0], [3.0, 5.0]], &device);
        let output = model
            .1
            .forward(model.0.forward(model.cast(input)).cast(DType::F32));
        let grads = model.backward(output.mean());
        Kind::Fused.sgd().step(&mut model, 1.0, grads).unwrap();
        let norm = model.finish().unwrap().valid().1;
        assert_close(&values(norm.beta.val()), &[-0.5, -0.5], 1e-6);
        assert_ne!(values(norm.running_mean.value()), [0.0, 0.0]);
    }
}

#[test]
fn running_statistics_that_no_step_has_repaired_are_an_error_at_the_end() {
    for device in devices() {
        let config = in_half(Precision::F32);
        let net = (BatchNormConfig::new(1).init(&device), KeepF32);
        let model = config.init(net).unwrap();
        assert!(model.finish().is_ok());
        let _ = model
            .0
            .forward(typed(&[1.0, f32::INFINITY], [2, 1], DType::F32, &device));
        let message = model.finish().unwrap_err().to_string();
        assert!(
            message.starts_with("parameter `0.running_mean` is not finite"),
            "{message}"
        );
    }
}

#[test]
fn gradients_asked_of_the_wrapper_and_not_its_working_copy_are_an_error() {
    let mut model = f16().init(Weights::new(&[&[1.0]], &cpu())).unwrap();
    let grads = model.scaler().backward(model.sum(), &model);
    let error = Kind::Fused.sgd().step(&mut model, 0.1, grads).unwrap_err();
    assert!(
        error.to_string().contains("the wrapper's own `backward`"),
        "{error}"
    );
}

#[test]
fn a_module_that_cannot_be_trained_is_refused_with_the_reason() {
    let weights = |device: &Device| Weights::new(&[&[1.0, 2.0]], device);
    let with_second = |second: fn(&Weights) -> Param<Tensor<1>>| {
        let mut net = weights(&cpu());
        net.w.push(second(&net));
        net
    };
    let cases = [
        (Weights { w: vec![] }, "the module has no float parameters"),
        (
            with_second(|net| net.w[0].clone().map(|it| it * 2.0)),
            "`w.1` was computed from other tensors",
        ),
        (
            with_second(|net| net.w[0].clone().map(|it| it.sum().detach())),
            "`w.1` shares its id",
        ),
        (
            with_second(|_| Param::from_tensor(typed(&[1.0], [1], DType::F64, &cpu()))),
            "`w.1` is f64",
        ),
        (
            with_second(|_| Param::from_tensor(vector(&[1.0], &gpu()))),
            "Wrap each device's part",
        ),
    ];
    for (net, reason) in cases {
        let message = f16().init(net).unwrap_err().to_string();
        assert!(message.contains(reason), "{message}");
    }
}

#[test]
fn on_wgpu_a_precision_that_the_device_lacks_is_an_error_that_lists_those_it_has() {
    let device = DeviceSet::find(BackendChoice::Wgpu)
        .unwrap()
        .first()
        .unwrap()
        .autodiff();
    let result = in_half(Precision::Bf16).init(Weights::new(&[&[1.0]], &device));
    match result {
        Err(error) => assert_eq!(
            error.to_string(),
            "this device has no bf16; it supports f16, f32"
        ),
        // SPIR-V has bf16 on some adapters. WGSL never has.
        Ok(model) => assert_eq!(
            (cfg!(feature = "vulkan"), model.values()),
            (true, vec![vec![1.0]])
        ),
    }
}

#[test]
fn an_empty_parameter_does_not_cost_its_neighbour_its_working_copy() {
    for device in devices() {
        let model = wrap(Weights::new(&[&[3.0], &[]], &device), modest());
        assert_eq!(model.values(), [vec![3.0], vec![]]);
    }
}
