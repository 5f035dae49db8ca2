//! `recompute` against a plain call.

use std::sync::atomic::{AtomicUsize, Ordering};

use burn::module::RunningState;
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{self, DropoutConfig, Linear, LinearConfig};
use burn::tensor::{Bool, Distribution};
use burn_amp::activations::Dropout;
use burn_amp::{Arguments, recompute};

use super::super::harness::{alone, assert_says, panic_of, warned};
use super::super::norm::statistics;
use super::*;

fn call<M: Module + 'static, I: Arguments + 'static, O: Arguments + 'static>(
    recomputes: bool,
    module: &M,
    input: I,
    block: fn(&M, I) -> O,
) -> O {
    match recomputes {
        true => recompute(module, input, block),
        false => block(module, input),
    }
}

fn linear(device: &Device) -> Linear {
    seeded(LinearConfig::new(8, 8).init(device))
}

#[derive(Module, Debug)]
struct Block {
    first: Linear,
    tied: Linear,
    frozen: Linear,
    unused: Linear,
    ours: burn_safe_norm::BatchNorm,
    burns: nn::BatchNorm,
    dropout: Dropout,
    resting: Dropout,
}

impl Block {
    fn new(device: &Device) -> Self {
        let (first, dropout) = (linear(device), || {
            Dropout::from(DropoutConfig::new(0.4).init())
        });
        Self {
            tied: first.clone(),
            first,
            frozen: linear(device).no_grad(),
            unused: linear(device),
            ours: burn_safe_norm::BatchNormConfig::new(8).init(device),
            burns: nn::BatchNormConfig::new(8).init(device),
            dropout: dropout(),
            resting: dropout().freeze(),
        }
    }

    /// It has an input that it ignores, one that it hands on, and an output that the loss ignores.
    fn forward(
        &self,
        ([x, _], mask, gain, inner): ([Tensor<2>; 2], Option<Tensor<2, Bool>>, f32, bool),
    ) -> (Vec<Tensor<2>>, usize) {
        let y = self
            .dropout
            .forward(self.ours.forward(self.first.forward(x.clone())));
        let y = call(inner, self, y.mask_fill(mask.unwrap(), 0.5), |it, y| {
            it.dropout
                .forward(it.burns.forward(it.tied.forward(y).tanh()))
        });
        let y = self.resting.forward(self.frozen.forward(y)) * gain;
        (vec![y.clone(), x, self.unused.forward(y)], 7)
    }
}

#[test]
fn it_has_the_masks_the_gradients_and_the_statistics_of_a_plain_call_also_when_nested() {
    alone(&[], || {
        for (device, dtype, tolerance) in settings() {
            if dtype != DType::F32 {
                continue;
            }
            for device in [device.clone(), device.gradient_checkpointing()] {
                let run = |outer, inner| {
                    let (block, mut all) = (Block::new(&device), Vec::new());
                    device.seed(3);
                    // The norm falls back on the second.
                    for rows in [6, 1, 4] {
                        let x = leaf([rows, 8], 0, dtype, &device);
                        let mask = Some(drawn([rows, 8], 1, dtype, &device).greater_scalar(0.5));
                        let mut y = x.clone();
                        for _ in 0..2 {
                            let input = ([y, x.clone().exp()], mask.clone(), 1.5, inner);
                            let (outputs, seven) = call(outer, &block, input, Block::forward);
                            y = outputs[0].clone() + outputs[1].clone() * seven as f32;
                        }
                        let grads = backward(y.clone());
                        all.extend([values(y), values(x.grad(&grads).unwrap())]);
                        all.push(gradients(&block, &grads).concat());
                    }
                    let burns = block.burns.valid();
                    all.extend([statistics(&block.ours), values(burns.running_var.value())]);
                    assert_eq!(block.ours.fallbacks(), 2);
                    all
                };
                let expected = run(false, false);
                let said = warned(|| {
                    for inner in [false, true] {
                        assert_near(&run(true, inner), &expected, 3.0 * tolerance);
                    }
                });
                assert_eq!(said, "");
            }
        }
    });
}

/// With Burn's dropout in several places, and draws of its own.
fn encode(encoder: &TransformerEncoder, (x, draws): (Tensor<3>, bool)) -> Tensor<3> {
    let x = match draws {
        true => {
            x.random_like(Distribution::Normal(1.0, 0.3)) * x.clone()
                + x.random_like(Distribution::Default)
        }
        false => x,
    };
    encoder.forward(TransformerEncoderInput::new(x))
}

#[test]
fn burns_generator_repeats_on_a_gpu_and_elsewhere_the_call_is_plain_and_says_so() {
    alone(&[], || {
        let run = |recomputes, device: &Device| {
            let encoder = seeded(
                TransformerEncoderConfig::new(8, 16, 2, 1)
                    .with_dropout(0.3)
                    .init(device),
            );
            device.seed(5);
            let x = leaf([3, 7, 8], 0, DType::F32, device);
            let y = (0..2).fold(x.clone(), |x, _| {
                call(recomputes, &encoder, (x, true), encode)
            });
            let grads = backward(y.clone());
            let next = Tensor::<1>::random([4], Distribution::Default, device);
            [
                values(y),
                values(x.grad(&grads).unwrap()),
                gradients(&encoder, &grads).concat(),
                values(next),
            ]
        };
        assert_eq!(
            warned(|| assert_near(&run(true, &gpu()), &run(false, &gpu()), 2e-3)),
            ""
        );
        let said = warned(|| assert_near(&run(true, &cpu()), &run(false, &cpu()), 1e-6));
        assert_says(
            &said,
            &[
                "saves no memory",
                "TransformerEncoder",
                "burn_amp::activations::Dropout",
            ],
        );

        // The output is the mask, and so is the gradient.
        let (dropout, x) = (
            DropoutConfig::new(0.5).init(),
            Tensor::<1>::ones([64], &under_autocast()).require_grad(),
        );
        let mut output = None;
        let said = warned(|| output = Some(recompute(&dropout, x.clone(), |it, x| it.forward(x))));
        assert_says(&said, &["saves no memory", "Dropout"]);
        let output = output.unwrap();
        assert_eq!(
            values(x.grad(&output.clone().sum().backward()).unwrap()),
            values(output)
        );
    });
}

#[test]
fn masks_repeat_in_half_while_other_threads_draw() {
    let dropouts = (
        DropoutConfig::new(0.5).init(),
        Dropout::from(DropoutConfig::new(0.5).init()),
    );
    on_threads(3, |_| {
        for len in [1, 31, 64, 1000].repeat(5) {
            let x = Tensor::<1>::ones([len], (&gpu(), DType::F16)).require_grad();
            let output = recompute(&dropouts, x.clone(), |(burns, ours), x| {
                burns.forward(ours.forward(x.clone())) + burns.forward(x) * 8.0
            });
            assert_eq!(
                values(x.grad(&output.clone().sum().backward()).unwrap()),
                values(output)
            );
        }
    });
}

#[test]
fn on_the_cpu_a_draw_that_cannot_repeat_is_refused_and_the_next_pass_works() {
    let (layer, x) = (linear(&cpu()), leaf([2, 8], 0, DType::F32, &cpu()));
    let noisy = recompute(&layer, x.clone(), |it, x| {
        it.forward(x.random_like(Distribution::Default) * x)
    });
    assert_says(
        &panic_of(|| noisy.backward()).err().unwrap(),
        &["Linear", "`Tensor::random`", "pass them in"],
    );
    let (layer, x) = (linear(&cpu()), leaf([2, 8], 0, DType::F32, &cpu()));
    assert!(
        x.grad(&recompute(&layer, x.clone(), Linear::forward).backward())
            .is_some()
    );
}

#[derive(Module, Debug)]
struct Leaky {
    layer: Linear,
    bare: Tensor<2>,
    #[module(skip)]
    skipped: Tensor<2>,
}

#[test]
fn a_tracked_tensor_that_comes_in_by_a_field_hangs_nothing_and_gets_its_gradient() {
    type Forward = fn(&Leaky, Tensor<2>) -> Tensor<2>;
    let blocks: [Forward; 3] = [
        |it, x| it.layer.forward(x) * it.bare.clone(),
        |it, x| it.layer.forward(x) * it.skipped.clone(),
        |it, x| it.layer.forward(x) * (it.bare.clone() * 2.0).detach(),
    ];
    let said = warned(|| {
        for (device, block) in devices().flat_map(|it| blocks.map(|block| (it.clone(), block))) {
            let run = |recomputes| {
                let (x, layer) = (leaf([2, 8], 0, DType::F32, &device), linear(&device));
                let memory = x.clone().sin();
                let leaky = Leaky {
                    layer,
                    bare: memory.clone(),
                    skipped: memory.clone(),
                };
                let grads = backward(call(recomputes, &leaky, x.clone(), block) + memory);
                [
                    vec![values(x.grad(&grads).unwrap())],
                    gradients(&leaky, &grads),
                ]
                .concat()
            };
            assert_near(&run(true), &run(false), 1e-5);
        }
    });
    assert_says(&said, &["Leaky", "Pass that in the input"]);
}

#[test]
fn without_gradients_it_is_a_plain_call() {
    for device in devices() {
        let (layer, x) = (linear(&device), drawn([2, 8], 0, DType::F32, &device));
        let expected = values(layer.forward(x.clone()));
        for (layer, x) in [(layer.valid(), x.clone().inner()), (layer.no_grad(), x)] {
            let output = recompute(&layer, x, Linear::forward);
            assert!(!output.is_tracked());
            assert_eq!(values(output), expected);
        }
    }
}

/// Its output depends on a state that it moves, as with spectral norm, and on a plain field that goes through dropout.
#[derive(Module, Debug)]
struct Moving {
    gain: RunningState<Tensor<1>>,
    table: Tensor<1>,
    dropout: Dropout,
}

#[test]
fn the_second_run_sees_the_states_and_the_plain_fields_of_the_first() {
    for device in [cpu(), gpu(), under_autocast()] {
        let block = Moving {
            gain: RunningState::new(Tensor::ones([1], &device)),
            table: Tensor::ones([256], &device),
            dropout: DropoutConfig::new(0.5).init().into(),
        };
        for gain in [1.0, 2.0, 3.0] {
            let x = Tensor::<1>::ones([256], &device).require_grad();
            let y = recompute(&block, x.clone(), |it, x| {
                let gain = it.gain.value_sync();
                it.gain.update(gain.clone() + 1.0);
                (it.dropout.forward(it.table.clone()) + 1.0) * it.dropout.forward(x) * gain
            });
            let grad = values(x.grad(&y.clone().sum().backward()).unwrap());
            assert!(grad == values(y) && grad.contains(&(6.0 * gain)));
        }
    }
}

#[test]
fn a_second_run_that_leaves_a_dropout_out_is_refused() {
    static RUNS: AtomicUsize = AtomicUsize::new(0);
    let burns = DropoutConfig::new(0.5).init();
    let dropouts = (burns.clone(), Dropout::from(burns));
    for is_ours in [false, true] {
        let input = (leaf([8], 0, DType::F32, &gpu()), is_ours);
        let output = recompute(&dropouts, input, |(burns, ours), (x, is_ours)| {
            match (RUNS.fetch_add(1, Ordering::Relaxed) % 2, is_ours) {
                (0, true) => ours.forward(x),
                (0, false) => burns.forward(x),
                _ => x * 2.0,
            }
        });
        assert_says(
            &panic_of(|| output.backward()).err().unwrap(),
            &["other layers", "pass it in"],
        );
    }
}

#[test]
fn a_wrapper_and_burns_dropout_beside_ours_get_a_plain_call() {
    #[derive(Module, Debug)]
    struct Mixed {
        dropout: nn::Dropout,
        dropout2: Dropout,
    }

    let said = warned(|| {
        let mut model = wrap(Weights::new(&[&[1.0]], &gpu()), modest());
        let loss = recompute(&model, (), |it, ()| it.sum());
        model
            .step(
                &mut burn_amp::FusedSgdConfig::new().init(),
                0.25,
                model.backward(loss),
            )
            .unwrap();
        assert_eq!(model.finish().unwrap().values(), [[0.75]]);

        let dropout = DropoutConfig::new(0.5).init();
        let mixed = Mixed {
            dropout2: dropout.clone().into(),
            dropout,
        };
        let x = Tensor::<1>::ones([64], &cpu()).require_grad();
        let output = recompute(&mixed, x.clone(), |it, x| it.dropout.forward(x));
        assert_eq!(
            values(x.grad(&output.clone().sum().backward()).unwrap()),
            values(output)
        );
    });
    assert_says(&said, &["`&*model`", "Mixed`, since it draws"]);
}
