//! Runs that would learn nothing, or the wrong thing, without a word.

use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::module::{Module, ModuleVisitor, Param, ParamGroup};
use burn::optim::{GradientsParams, SgdConfig};
use burn::tensor::{DType, Device, Tensor};
use burn_amp::*;

use super::harness::{assert_says, stderr_of, warned};
use super::support::*;

type Model = MixedPrecision<Weights>;

fn both_modes() -> impl Iterator<Item = (Device, Kind)> {
    let autocast = devices().map(|device| device.amp(Precision::F16).unwrap());
    setups().chain(autocast.flat_map(|it| [(it.clone(), Kind::Stock), (it, Kind::Fused)]))
}

fn in_f32(module: Weights, scaler: LossScalerConfig) -> Model {
    in_half(Precision::F32)
        .with_scaler(scaler)
        .init(module)
        .unwrap()
}

/// Steps until there is an error, which `check` has at the latest.
fn run(
    model: &mut Model,
    optim: &mut Optim,
    steps: usize,
    mut loss: impl FnMut(&Model, usize) -> (Tensor<1>, f64),
) -> Result<(), Error> {
    for step in 0..steps {
        let (loss, lr) = loss(model, step);
        let grads = model.backward(loss);
        optim.step(model, lr, grads)?;
    }
    model.scaler().check()
}

#[track_caller]
fn divergence(result: Result<(), Error>) -> Divergence {
    match result {
        Err(Error::Diverged(divergence)) => *divergence,
        other => panic!("{other:?}"),
    }
}

struct Squares(Vec<Tensor<1>>);

impl ModuleVisitor for Squares {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.0.push(param.val().square().sum());
    }
}

fn penalty(module: &impl Module) -> Tensor<1> {
    let mut squares = Squares(Vec::new());
    module.visit(&mut squares);
    Tensor::cat(squares.0, 0).sum()
}

#[test]
fn a_penalty_on_the_masters_counts_beside_the_loss_of_the_working_copy() {
    for (device, kind) in both_modes() {
        let (mut model, mut optim) = (
            wrap(Weights::new(&[&[1.0, -2.0]], &device), modest()),
            kind.sgd(),
        );
        // Each step subtracts a quarter of 2w + 1.
        run(&mut model, &mut optim, 1, |it, _| {
            (it.sum() + penalty(it), 0.25)
        })
        .unwrap();
        run(&mut model, &mut optim, 1, |it, _| {
            (it.sum() + penalty(&it.masters()), 0.25)
        })
        .unwrap();
        assert_eq!(model.masters().values(), [[-0.125, -0.875]]);

        let mut grads = model.backward(penalty(&model));
        let [shared] = backward_shared(penalty(&model), [&model]);
        grads.accumulate(shared).unwrap();
        optim.step(&mut model, 0.125, grads).unwrap();
        assert_eq!(model.masters().values(), [[-0.0625, -0.4375]]);

        // A snapshot is no part of the model.
        let snapshot = model.masters().valid();
        run(&mut model, &mut optim, 1, |it, _| {
            (it.sum() + penalty(&snapshot).autodiff(), 1.0)
        })
        .unwrap();
        assert_eq!(model.masters().values(), [[-1.0625, -1.4375]]);
    }
}

#[test]
fn burns_own_loop_on_the_wrapper_is_told_what_to_call() {
    for device in devices() {
        let mut model = wrap(Weights::new(&[&[1.0]], &device), modest());
        let mut optim = SgdConfig::new().init();
        let said = warned(|| {
            for _ in 0..3 {
                let grads = GradientsParams::from_grads(model.sum().backward(), &model);
                model = optim.step(0.1, model.clone(), grads);
            }
        });
        assert_eq!(said.lines().count(), 1, "{said}");
        assert_says(&said, &["model.backward(loss)", "model.step("]);
        assert_says(&model.finish().unwrap_err(), &["model.backward(loss)"]);

        let grads = model.backward(model.sum());
        model.step(&mut optim, 0.5, grads).unwrap();
        assert_eq!(model.finish().unwrap().values(), [[0.5]]);

        // A frozen wrapper may be part of a model that Burn's loop trains.
        let (frozen, head) = (
            wrap(Weights::new(&[&[1.0]], &device).no_grad(), modest()),
            Weights::new(&[&[1.0]], &device),
        );
        let both = (frozen, head);
        assert_eq!(
            warned(|| drop(GradientsParams::from_grads(both.1.sum().backward(), &both))),
            ""
        );
    }
}

#[test]
fn a_loss_that_is_cut_off_or_comes_from_a_stale_clone_is_an_error_once_patience_runs_out() {
    for (device, kind) in setups() {
        for stale in [false, true] {
            let (mut model, mut optim) =
                (wrap(Weights::new(&[&[1.0]], &device), modest()), kind.sgd());
            let (clone, mut taken) = (model.clone(), 0);
            let result = run(&mut model, &mut optim, 200, |it, step| {
                taken = step + 1;
                (
                    if stale {
                        clone.sum()
                    } else {
                        it.sum().detach()
                    },
                    0.5,
                )
            });
            assert_says(&result.unwrap_err(), &["for 50 steps", "`detach`", "clone"]);
            // The clone has the model's weights for one step.
            assert_eq!(taken, 50 + usize::from(stale));
            assert!(matches!(model.finish(), Err(Error::NoGradients(_))));

            run(&mut model, &mut optim, 1, |it, _| (it.sum(), 0.5)).unwrap();
            assert!(model.finish().is_ok());
        }
    }
}

#[test]
fn a_model_that_is_frozen_or_a_head_that_is_idle_is_no_error() {
    let new = |module| wrap(module, modest().with_patience(Some(3)));
    let weights = || Weights::new(&[&[1.0]], &cpu());
    let (mut frozen, mut optim) = (new(weights().no_grad()), Kind::Fused.sgd());
    run(&mut frozen, &mut optim, 10, |it, _| (it.sum(), 0.1)).unwrap();

    let (body, mut head) = (new(weights()), new(weights()));
    for _ in 0..10 {
        let [_, idle] = backward_shared(body.sum(), [&body, &head]);
        optim.step(&mut head, 0.1, idle).unwrap();
    }
    assert!(head.finish().is_ok());
}

#[test]
fn frequent_skips_draw_a_warning_with_their_share_and_cause_for_as_long_as_they_last() {
    for (device, kind) in setups() {
        let new = |scaler| (wrap(Weights::new(&[&[0.0]], &device), scaler), kind.sgd());
        let (mut model, mut optim) = new(modest());
        let every = |nth: usize| {
            move |it: &Model, step: usize| {
                (it.sum() * if step % nth == 1 { f32::NAN } else { 1.0 }, 0.0)
            }
        };
        let said = warned(|| run(&mut model, &mut optim, 130, every(2)).unwrap());
        assert_says(
            &said,
            &[
                "50% of the last",
                "for a loss that was not finite, and 0 for a gradient",
            ],
        );
        assert_eq!(model.report().unwrap().warnings(), [Warning::FrequentSkips]);
        run(&mut model, &mut optim, 220, every(20)).unwrap();
        assert_eq!(model.report().unwrap().warnings(), []);

        let (mut model, mut optim) = new(modest().with_hysteresis(1000));
        let said = warned(|| {
            for _ in 0..130 {
                let grads = model.given(model.scaler(), 1.0, &[&[f32::NAN]], DType::F16);
                optim.step(&mut model, 0.1, grads).unwrap();
            }
        });
        assert_says(
            &said,
            &["100% of the last", ": 0 for a loss", "square root"],
        );
    }
}

#[test]
fn without_a_logger_warnings_go_to_standard_error() {
    let said = stderr_of(&[], || {
        let (mut model, mut optim) = (
            wrap(Weights::new(&[&[0.0]], &cpu()), modest()),
            Kind::Fused.sgd(),
        );
        run(&mut model, &mut optim, 130, |it, step| {
            (it.sum() * [1.0, f32::NAN][step % 2], 0.1)
        })
        .unwrap();
    });
    if let Some(said) = said {
        assert_says(&said, &["burn-amp: 50% of the last"]);
    }
}

#[test]
fn a_parameter_that_never_gets_a_gradient_is_named_and_a_frozen_one_is_not() {
    for (device, kind) in setups() {
        let mut net = Weights::new(&[&[1.0], &[1.0], &[1.0], &[1.0]], &device);
        net.w[2] = net.w[2].clone().no_grad();
        let (mut model, mut optim) = (wrap(net, modest()), kind.sgd());
        let used = |it: &Model, at: usize| it.w[at].val().cast(DType::F32);
        let loss = |it: &Model, step| {
            (
                used(it, 0) + used(it, if step % 30 == 29 { 3 } else { 0 }),
                0.0,
            )
        };
        let said = warned(|| run(&mut model, &mut optim, 70, loss).unwrap());
        assert_says(&said, &["no gradient", "learning: w.1. "]);
        assert_eq!(model.report().unwrap().warning_messages(), [said]);
    }
}

#[test]
fn a_gradient_whose_square_overflows_is_skipped_and_the_weight_trains_on() {
    for (device, kind) in setups() {
        let (mut model, mut optim) = (
            in_f32(Weights::new(&[&[0.0, 0.0]], &device), modest()),
            kind.adamw(),
        );
        let slopes = |first| vector(&[first, 1.0], &device);
        let loss = |it: &Model, step| {
            (
                (it.w[0].val() * slopes(if step == 1 { 1e22 } else { 1.0 })).sum(),
                0.125,
            )
        };
        run(&mut model, &mut optim, 9, loss).unwrap();
        assert_close(&model.masters().values()[0], &[-1.0; 2], 1e-4);
        assert_eq!(model.report().unwrap().overflow_steps(), 1);

        // The message has the largest gradient, which every device must find.
        let always = |it: &Model, _| ((it.w[0].val() * slopes(-1.5e22)).sum(), 0.125);
        let found = divergence(run(&mut model, &mut optim, 70, always));
        assert_eq!(
            (found.cause(), found.parameters()),
            (Cause::HugeGradient, &["w.0".to_owned()][..])
        );
        assert_says(&found, &["The largest is 1.50e22", "max_grad_norm"]);

        let mut clipped = in_f32(
            Weights::new(&[&[0.0, 0.0]], &device),
            modest().with_max_grad_norm(Some(1.0)),
        );
        run(&mut clipped, &mut kind.adamw(), 2, always).unwrap();
        assert_close(&clipped.masters().values()[0][..1], &[0.25], 1e-4);
    }
}

#[test]
fn an_update_out_of_range_is_an_error_that_names_the_parameter_and_leaves_it_finite() {
    for (device, kind) in setups() {
        for (precision, start, lr, adaptive) in [
            (Precision::F16, 65_000.0, 400.0, true),
            (Precision::F16, 65_000.0, 400.0, false),
            (Precision::F32, 2e38, 1e38, false),
        ] {
            let net = Weights::new(&[&[0.0], &[0.0, -start, 0.0, 0.0], &[0.0; 3]], &device);
            let mut model = in_half(precision).with_scaler(modest()).init(net).unwrap();
            // With equal gradients, AdamW's steps are SGD's.
            let mut optim = if adaptive { kind.adamw() } else { kind.sgd() };
            let ones = [model.report().unwrap().scale(); 4];
            let stepped = (0..30).try_for_each(|_| {
                let grads = model.given(
                    model.scaler(),
                    1.0,
                    &[&ones[..1], &ones, &ones[..3]],
                    precision.dtype(),
                );
                optim.step(&mut model, lr, grads)
            });
            let found = divergence(stepped);
            assert_eq!((found.cause(), found.step()), (Cause::WeightOverflow, 2));
            assert_says(&found, &["Parameters: w.1. "]);

            let (lr, masters) = (lr as f32, model.masters().values());
            assert_close(
                &masters[1],
                &[-2.0 * lr, -start - lr, -2.0 * lr, -2.0 * lr],
                1e-4,
            );
            assert!(model.values().concat().iter().all(|it| it.is_finite()));
        }
    }
}

#[test]
fn a_group_that_names_nothing_draws_a_warning() {
    for device in devices() {
        let net = || Weights::new(&[&[1.0], &[1.0]], &device);
        let groups = [
            (ParamGroup::from_path("w.0"), None),
            (ParamGroup::from_paths(vec!["w.0", "w.l"]), Some("`w.l`")),
            (ParamGroup::from_predicate("bais"), Some("bais")),
            (ParamGroup::from_regex("^v").unwrap(), Some("^v")),
        ];
        for (group, named) in groups {
            let config = in_half(Precision::F16).with_scaler(modest());
            let at_init =
                warned(|| drop(config.with_f32_group(group.clone()).init(net()).unwrap()));

            let mut model = wrap(net(), modest());
            let mut optim = Optim::Fused(
                FusedAdamWConfig::new()
                    .with_group_weight_decay(group, 0.0)
                    .init(),
            );
            let at_step =
                warned(|| run(&mut model, &mut optim, 2, |it, _| (it.sum(), 0.1)).unwrap());
            let Some(named) = named else {
                assert_eq!(at_init + &at_step, "");
                continue;
            };
            assert_says(&at_init, &["with_f32_group", named, "like `w.0`"]);
            assert_says(&at_step, &["with_group_weight_decay", named]);
            assert_eq!(
                model.report().unwrap().warnings(),
                [Warning::UnmatchedGroup]
            );
        }
    }
    let model = wrap(Weights::new(&[&[1.0]], &cpu()), modest());
    let said = warned(|| {
        drop(
            model
                .backward(model.sum())
                .split_off(&ParamGroup::from_path("w.nought")),
        )
    });
    assert_says(&said, &["split_off", "w.nought"]);
}

#[test]
fn either_path_of_a_tied_weight_selects_it() {
    for (device, kind) in setups() {
        for path in ["w.0", "w.1"] {
            let mut net = Weights::new(&[&[8.0]], &device);
            net.w.push(net.w[0].clone());
            let (group, new) = (ParamGroup::from_path(path), || wrap(net.clone(), modest()));

            let mut model = new();
            let decaying = FusedSgdConfig::new().with_group_weight_decay(group.clone(), 0.5);
            run(
                &mut model,
                &mut Optim::Fused(decaying.init()),
                1,
                |it, _| (it.sum(), 1.0),
            )
            .unwrap();
            assert_eq!(model.values(), [[2.0]; 2]);

            let mut model = new();
            let grads = model.backward(model.sum()).split_off(&group);
            kind.sgd().step(&mut model, 0.25, grads).unwrap();
            assert_eq!(model.values(), [[7.5]; 2]);

            // Leaving out either path leaves it out.
            let mut model = new();
            let decaying = FusedSgdConfig::new()
                .with_group_weight_decay(ParamGroup::all().exclude(group), 0.5);
            run(
                &mut model,
                &mut Optim::Fused(decaying.init()),
                1,
                |it, _| (it.sum(), 1.0),
            )
            .unwrap();
            assert_eq!(model.values(), [[6.0]; 2]);
        }
    }
}

#[test]
fn a_rate_for_the_second_path_of_a_tied_weight_draws_a_warning() {
    let mut net = Weights::new(&[&[8.0]], &cpu());
    net.w.push(net.w[0].clone());
    let mut model = wrap(net, modest());
    let rates = ModuleLrScheduler::new(1.0)
        .with_group(ParamGroup::from_path("w.1"), 0.25)
        .step();
    let grads = model.backward(model.sum());
    let said = warned(|| Kind::Fused.sgd().step(&mut model, rates, grads).unwrap());
    assert_says(&said, &["`w.0` and `w.1` are tied", "learning rates"]);
    assert_eq!(model.values(), [[6.0]; 2]);
}

#[test]
fn a_penalty_on_the_masters_has_its_whole_weight_on_several_devices() {
    let model = wrap(Weights::new(&[&[1.0]], &cpu()), modest());
    let mut model = DataParallel::new(model, &[cpu(), cpu()]).unwrap();
    let masters = std::sync::Mutex::new(model.masters());
    let (grads, _) = model
        .backward(2, |replica| {
            let masters = masters.lock().unwrap();
            Ok(replica.backward(penalty(&*masters), 1)?)
        })
        .unwrap();
    model
        .step(&mut FusedSgdConfig::new().init(), 0.25, grads)
        .unwrap();
    assert_eq!(model.values(), [[0.5]]);
}

#[test]
fn a_negative_learning_rate_is_an_error_and_changes_nothing() {
    for (device, kind) in setups() {
        let mut model = wrap(Weights::new(&[&[1.0]], &device), modest());
        let error = run(&mut model, &mut kind.adamw(), 1, |it, _| (it.sum(), -0.5)).unwrap_err();
        assert_says(&error, &["`learning rate` is -0.5", "not negative"]);
        assert_eq!(
            (model.masters().values(), model.report().unwrap().outcome()),
            (vec![vec![1.0]], None)
        );
    }
}

#[test]
fn the_scale_moves_once_for_the_parts_of_one_backward_pass_and_they_are_clipped_together() {
    for (device, kind) in both_modes() {
        let scaler = classic()
            .with_init_scale(4096.0)
            .with_growth_interval(2)
            .with_max_grad_norm(Some(1.0));
        let mut model = wrap(Weights::new(&[&[0.0], &[0.0], &[0.0]], &device), scaler);
        let mut optims = [(); 3].map(|()| kind.sgd());
        let mut step = |slopes: [f32; 3]| {
            let scaled = slopes.map(|it| [it * model.report().unwrap().scale()]);
            let mut grads = model.given(
                model.scaler(),
                1.0,
                &scaled.each_ref().map(|it| &it[..]),
                DType::F32,
            );
            for (at, optim) in optims.iter_mut().enumerate() {
                let part = grads.split_off(&ParamGroup::from_path(format!("w.{at}")));
                optim.step(&mut model, 1.0, part).unwrap();
            }
            model.report().unwrap().scale()
        };
        let (clean, bad) = ([2.0; 3], f32::INFINITY);
        // In the last pass the first part would let the scale grow.
        let scales = [[bad; 3], clean, clean, clean, [2.0, bad, 2.0]].map(&mut step);
        assert_eq!(scales, [2048.0, 2048.0, 4096.0, 4096.0, 2048.0]);
        assert_close(
            &model.masters().values().concat(),
            &[-3f32.sqrt() - 1.0, -3f32.sqrt(), -3f32.sqrt() - 1.0],
            1e-6,
        );
    }
}

#[test]
fn the_divergence_shows_a_loss_that_climbed_and_both_ends_of_a_long_list() {
    for (device, kind) in setups() {
        let mut model = in_f32(
            Weights::new(&[&[1.0f32][..]; 20], &device),
            modest().with_patience(Some(5)),
        );
        // At a rate of 8 each weight grows 15 times a step.
        let jumping = |it: &Model, step| (penalty(&**it), if step < 20 { 0.01 } else { 8.0 });
        let found = divergence(run(&mut model, &mut kind.sgd(), 70, jumping));
        assert_says(
            &found,
            &[
                "probably spoiled",
                "had climbed: 8.91e0 at step 21, ",
                "lower learning rate",
            ],
        );
        assert!(!found.to_string().contains("good"), "{found}");

        let mut model = in_f32(
            Weights::new(&[&[1.0f32][..]; 20], &device),
            modest().with_patience(Some(5)),
        );
        let bad_batches =
            |it: &Model, step| (it.sum() * if step < 3 { 1.0 } else { f32::NAN }, 0.0);
        let found = divergence(run(&mut model, &mut kind.sgd(), 30, bad_batches));
        assert_says(
            &found,
            &[
                "w.0, w.1, w.2, w.3, 12 more, w.16, w.17, w.18, w.19. ",
                "as step 3 left them. Before its update, the size of the loss was 2.00e1.",
            ],
        );
    }
}

/// Burn's fused kernels leave a result unwritten if another is empty.
#[test]
fn a_loss_with_the_sum_of_an_empty_tensor_trains() {
    for device in devices() {
        for precision in [Precision::F16, Precision::F32] {
            let config = in_half(precision).with_scaler(modest());
            let mut model = config.init(Weights::new(&[&[], &[1.0]], &device)).unwrap();
            run(&mut model, &mut Kind::Fused.sgd(), 12, |it, _| {
                (it.sum(), 1.0)
            })
            .unwrap();
            assert_eq!(model.values()[1], [-11.0]);
        }
    }
}
