//! The fused optimizers against Burn's own.

use burn::grad_clipping::GradientClippingConfig as Clip;
use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrSchedulerConfig};
use burn::module::{Module, ParamGroup};
use burn::optim::decay::WeightDecayConfig;
use burn::optim::momentum::MomentumConfig;
use burn::optim::{
    AdamConfig, AdamWConfig, GradientsParams, LionConfig, ModuleOptimizer, SgdConfig,
};
use burn::tensor::{DType, Device};
use burn_amp::*;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::support::*;

const SIZES: [usize; 4] = [8, 20_000, 4, 12];

fn random(seed: u64, spread: f32) -> Vec<Vec<f32>> {
    let mut rng = StdRng::seed_from_u64(seed);
    let tensor = |size| {
        (0..size)
            .map(|_| rng.random_range(-spread..spread))
            .collect()
    };
    SIZES.map(tensor).into()
}

fn start(device: &Device) -> Weights {
    let weights = random(0, 1.0);
    Weights::new(
        &weights.iter().map(Vec::as_slice).collect::<Vec<_>>(),
        device,
    )
}

/// They shrink, which AMSGrad notices. `w.2` joins late, and `w.3` misses every third step.
fn gradients(model: &Weights, step: u64) -> GradientsParams {
    let mut grads = GradientsParams::new();
    for (at, values) in random(step + 1, 0.5f32.powi(step as i32 - 1))
        .iter()
        .enumerate()
    {
        if !(at == 2 && step < 2 || at == 3 && step % 3 == 1) {
            grads.register(
                model.w[at].id,
                vector(values, &model.w[at].device().inner()),
            );
        }
    }
    grads
}

fn step(optim: &mut impl AmpOptimizer, model: &mut Weights, at: u64, lr: ModuleLearningRate) {
    let device = model.w[0].device();
    let mut scaler = LossScalerConfig::new()
        .with_static_scale(1.0)
        .init(&device)
        .unwrap();
    let grads = scaler.backward_with(vector(&[1.0], &device), model, |_| gradients(model, at));
    scaler.step(optim, lr, model, grads).unwrap();
}

/// Burn's optimizer runs on the CPU, with no scaler.
fn assert_matches(stock: &ModuleOptimizer, fused: &FusedOptimizer, device: &Device) {
    let (mut stock, mut fused) = (stock.clone(), fused.clone());
    let (mut expected, mut actual) = (start(&cpu()), start(device));
    let mut schedule =
        ModuleLrSchedulerConfig::new(LinearLrSchedulerConfig::new(0.1, 0.01, 7).into())
            .with_group(
                ParamGroup::from_path("w.0"),
                LinearLrSchedulerConfig::new(0.02, 0.2, 7),
            )
            .init()
            .unwrap();
    for at in 0..7 {
        let lr = schedule.step();
        let grads = gradients(&expected, at);
        expected = stock.step(lr.clone(), expected, grads);
        step(&mut fused, &mut actual, at, lr);
    }
    assert_close(&actual.values().concat(), &expected.values().concat(), 1e-5);
}

fn pairs() -> Vec<(&'static str, ModuleOptimizer, FusedOptimizer)> {
    macro_rules! pair {
        ($stock:ident, $fused:ident $($settings:tt)*) => {(
            stringify!($stock$($settings)*),
            $stock::new()$($settings)*.init(),
            $fused::new()$($settings)*.init(),
        )};
    }
    let decay = || Some(WeightDecayConfig::new(0.1));
    let momentum = MomentumConfig::new;
    vec![
        pair!(SgdConfig, FusedSgdConfig.with_weight_decay(decay())),
        pair!(SgdConfig, FusedSgdConfig.with_momentum(Some(momentum()))),
        pair!(
            SgdConfig,
            FusedSgdConfig.with_momentum(Some(momentum().with_nesterov(true)))
        ),
        pair!(
            SgdConfig,
            FusedSgdConfig.with_gradient_clipping(Some(Clip::Norm(0.7)))
        ),
        pair!(
            SgdConfig,
            FusedSgdConfig.with_gradient_clipping(Some(Clip::Value(0.2)))
        ),
        pair!(
            AdamConfig,
            FusedAdamConfig
                .with_weight_decay(decay())
                .with_epsilon(1e-2)
        ),
        pair!(
            AdamConfig,
            FusedAdamConfig.with_amsgrad(true).with_beta_2(0.5)
        ),
        pair!(AdamWConfig, FusedAdamWConfig),
        pair!(
            AdamWConfig,
            FusedAdamWConfig
                .with_beta_1(0.5)
                .with_grad_clipping(Some(Clip::Norm(0.7)))
        ),
        pair!(
            AdamWConfig,
            FusedAdamWConfig
                .with_amsgrad(true)
                .with_beta_2(0.5)
                .with_weight_decay(0.3)
        ),
        pair!(
            AdamWConfig,
            FusedAdamWConfig
                .with_cautious_weight_decay(true)
                .with_weight_decay(0.3)
        ),
        pair!(LionConfig, FusedLionConfig),
        pair!(
            LionConfig,
            FusedLionConfig
                .with_beta_1(0.5)
                .with_beta_2(0.8)
                .with_weight_decay(0.3)
                .with_grad_clipping(Some(Clip::Value(0.2)))
        ),
    ]
}

#[test]
fn every_option_matches_burn_under_a_schedule_with_groups_and_missing_gradients() {
    for device in devices() {
        for (name, stock, fused) in pairs() {
            println!("{name}");
            assert_matches(&stock, &fused, &device);
        }
    }
}

#[test]
fn through_a_server_each_kind_matches_burn() {
    for device in devices().map(|it| it.amp(Precision::F16).unwrap()) {
        let mut kinds = pairs();
        kinds.dedup_by_key(|(name, ..)| name.split('.').next().map(str::trim));
        assert_eq!(kinds.len(), 4);
        kinds
            .iter()
            .for_each(|(_, stock, fused)| assert_matches(stock, fused, &device));
    }
}

#[test]
fn a_group_has_its_own_weight_decay() {
    let group = || ParamGroup::from_path("w.1");
    let decaying = AdamWConfig::new().with_weight_decay(0.5).build();
    let stock = AdamWConfig::new()
        .init()
        .with_group(group(), decaying, None);
    let fused = FusedAdamWConfig::new()
        .with_group_weight_decay(group(), 9.0)
        .with_group_weight_decay(group(), 0.5);
    for device in devices() {
        assert_matches(&stock, &fused.init(), &device);
    }
}

#[test]
fn a_run_continues_bit_for_bit_from_a_record() {
    for device in devices() {
        for (name, _, fresh) in pairs() {
            let (mut model, mut optim) = (start(&device), fresh.clone());
            (0..4).for_each(|at| step(&mut optim, &mut model, at, 0.1.into()));

            let mut resumed = start(&device).load_record(model.clone().into_record());
            let mut loaded = fresh;
            loaded.load_record(optim.to_record().unwrap()).unwrap();
            for at in 4..7 {
                step(&mut optim, &mut model, at, 0.1.into());
                step(&mut loaded, &mut resumed, at, 0.1.into());
                // `w.3` has no gradient at step 4, and its state must survive another save.
                loaded.load_record(loaded.to_record().unwrap()).unwrap();
            }
            assert_eq!(resumed.values(), model.values(), "{name}");
        }
    }
}

#[test]
fn records_pass_between_burn_and_the_fused_optimizers() {
    for (name, fresh_stock, mut fused) in pairs() {
        println!("{name}");
        let (mut expected, mut reference) = (start(&cpu()), fresh_stock.clone());
        let (mut model, mut stock) = (expected.clone(), fresh_stock.clone());
        (0..7).for_each(|at| step(&mut reference, &mut expected, at, 0.1.into()));

        (0..3).for_each(|at| step(&mut stock, &mut model, at, 0.1.into()));
        fused.load_record(stock.to_record()).unwrap();
        (3..5).for_each(|at| step(&mut fused, &mut model, at, 0.1.into()));
        // Burn loads onto its default device, which the test must have opened.
        gpu();
        stock = fresh_stock.load_record(fused.to_record().unwrap());
        (5..7).for_each(|at| step(&mut stock, &mut model, at, 0.1.into()));
        assert_close(&model.values().concat(), &expected.values().concat(), 1e-5);
    }
}

#[test]
fn state_follows_the_model_to_another_device() {
    let (mut expected, mut reference) = (start(&cpu()), FusedAdamWConfig::new().init());
    let (mut model, mut optim) = (expected.clone(), reference.clone());
    for (at, device) in (0..).zip([cpu(), gpu(), gpu(), cpu()]) {
        model = model.fork(&device);
        step(&mut optim, &mut model, at, 0.1.into());
        step(&mut reference, &mut expected, at, 0.1.into());
    }
    assert_close(&model.values().concat(), &expected.values().concat(), 1e-5);
}

#[test]
fn a_skipped_step_leaves_weights_moments_and_step_counts_bit_for_bit() {
    for device in devices() {
        let mut model = wrap(
            Weights::new(&[&[0.3, -1e-40, 0.7, -0.0]], &device),
            modest(),
        );
        let mut optim = FusedAdamWConfig::new().with_amsgrad(true).init();
        let mut state_after = |loss, grad| {
            let grads = model.given(model.scaler(), loss, &[&[grad, 0.0, 2.0, 0.0]], DType::F16);
            model.step(&mut optim, 0.1, grads).unwrap();
            let bits: Vec<_> = model.masters().values()[0]
                .iter()
                .map(|it| it.to_bits())
                .collect();
            (
                bits,
                model.values(),
                optim.to_record().unwrap().into_bytes().unwrap().to_vec(),
            )
        };
        let before = state_after(1.0, 1.0);
        assert_eq!(state_after(1.0, f32::INFINITY), before);
        assert_eq!(state_after(f32::NAN, 1.0), before);
        assert_ne!(state_after(1.0, 1.0), before);
    }
}

#[test]
fn clones_of_the_model_and_of_the_optimizer_never_change() {
    for (device, kind) in setups() {
        let (mut model, mut optim) = (wrap(start(&device), modest()), kind.adamw());
        let train = |model: &mut MixedPrecision<Weights>, optim: &mut Optim| {
            for _ in 0..3 {
                let loss = model.w[1].val().cast(DType::F32).square().sum();
                let grads = model.backward(loss);
                optim.step(model, 0.1, grads).unwrap();
            }
        };
        train(&mut model, &mut optim);
        let (mut kept, mut kept_optim, best) = (model.clone(), optim.clone(), model.masters());
        let before = (best.values(), kept.values());

        train(&mut model, &mut optim);
        assert_ne!(model.masters().values(), before.0);
        assert_eq!((best.values(), kept.values()), before);
        assert_eq!(kept.report().unwrap().applied_steps(), 3);
        train(&mut kept, &mut kept_optim);
        assert_eq!(kept.masters().values(), model.masters().values());
    }
}

#[test]
fn wrong_settings_and_foreign_records_are_errors() {
    let first_step = |mut optim: FusedOptimizer, mut model: Weights| {
        let mut scaler = modest().init(&cpu()).unwrap();
        let grads = scaler.backward(model.sum(), &model);
        scaler
            .step(&mut optim, 0.1, &mut model, grads)
            .unwrap_err()
            .to_string()
    };
    let adamw = FusedAdamWConfig::new;
    let momentum = MomentumConfig::new;
    let invalid = [
        ("beta_1", adamw().with_beta_1(1.0).init()),
        (
            "beta_2",
            FusedAdamConfig::new().with_beta_2(f32::NAN).init(),
        ),
        ("beta_2", FusedLionConfig::new().with_beta_2(1.5).init()),
        ("epsilon", adamw().with_epsilon(0.0).init()),
        ("weight_decay", adamw().with_weight_decay(-1.0).init()),
        (
            "weight_decay",
            adamw()
                .with_group_weight_decay(ParamGroup::all(), f32::NAN)
                .init(),
        ),
        (
            "grad_clipping",
            adamw().with_grad_clipping(Some(Clip::Norm(0.0))).init(),
        ),
        (
            "momentum",
            FusedSgdConfig::new()
                .with_momentum(Some(momentum().with_momentum(2.0)))
                .init(),
        ),
    ];
    for (field, optim) in invalid {
        let message = first_step(optim, start(&cpu()));
        assert!(
            message.starts_with(&format!("invalid setting: `{field}`")),
            "{message}"
        );
    }

    let (mut model, mut trained) = (start(&cpu()), adamw().init());
    step(&mut trained, &mut model, 0, 0.1.into());
    for mut other in [
        FusedSgdConfig::new().init(),
        FusedLionConfig::new().init(),
        adamw().with_amsgrad(true).init(),
    ] {
        let error = other.load_record(trained.to_record().unwrap()).unwrap_err();
        assert!(
            error.to_string().contains("another kind of optimizer"),
            "{error}"
        );
    }
    let mut loaded = adamw().init();
    loaded.load_record(trained.to_record().unwrap()).unwrap();
    assert!(first_step(loaded, start(&cpu())).contains("Load the module's record as well"));

    model.w[0] = model.w[0]
        .clone()
        .map(|_| vector(&[0.0; 99], &cpu()).require_grad());
    assert!(
        first_step(trained, model)
            .contains("`w.0` has shape [99], but optimizer state of shape [8]")
    );
}
