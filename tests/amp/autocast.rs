//! Burn's own layers, unchanged, on an autocast device.

use burn::module::{Module, ModuleVisitor, Param};
use burn::nn::attention::{MhaInput, MultiHeadAttentionConfig};
use burn::nn::conv::{Conv1dConfig, Conv2dConfig, ConvTranspose2dConfig};
use burn::nn::loss::{
    BinaryCrossEntropyLossConfig, CTCLossConfig, CrossEntropyLossConfig, MseLoss, Reduction,
};
use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput};
use burn::nn::*;
use burn::optim::{AdamWConfig, GradientsParams, SgdConfig};
use burn::tensor::activation::{gelu, log_softmax, relu, sigmoid};
use burn::tensor::module::attention;
use burn::tensor::{Bool, Device, Gradients, Int, Tensor};
use burn_amp::*;
use log::Level;

use super::counts::launches;
use super::harness::{alone, logged};
use super::support::*;

fn f16_devices() -> impl Iterator<Item = Device> {
    devices().map(|device| device.amp(Precision::F16).unwrap())
}

fn wave<const D: usize>(shape: [usize; D], device: &Device) -> Tensor<D> {
    let len = shape.iter().product();
    let values: Vec<_> = (0..len).map(|at| (at as f32 * 1.7).sin()).collect();
    vector(&values, device).reshape(shape)
}

/// The same values, out of a product, and so stored in half.
fn halved<const D: usize>(x: Tensor<D>) -> Tensor<D> {
    let (shape, one) = (x.shape(), Tensor::<2>::ones([1, 1], &x.device()));
    x.reshape([-1, 1]).matmul(one).reshape(shape)
}

fn weighed<const D: usize>(output: Tensor<D>) -> Tensor<1> {
    let weights = wave(output.dims(), &output.device()).cos();
    (output.square() * weights).mean()
}

struct AllGradients(Gradients, Vec<f32>);

impl ModuleVisitor for AllGradients {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if param.is_require_grad() {
            self.1.extend(values(param.grad(&self.0).unwrap()));
        }
    }
}

/// Checks the loss and all gradients against f32 on the CPU: in f16 on the GPU, and in bf16 on the CPU.
fn agrees<M: Module>(build: impl Fn(&Device) -> M, loss: impl Fn(&M, &Device) -> Tensor<1>) {
    let run = |device: &Device| {
        let module = seeded(build(device));
        let loss = loss(&module, device);
        let mut grads = AllGradients((loss.clone() * 256.0).backward(), Vec::new());
        module.visit(&mut grads);
        (values(loss), grads.1)
    };
    let (loss, grads) = run(&cpu());
    let norm = |values: &[f32]| values.iter().map(|it| it * it).sum::<f32>().sqrt();
    for (device, precision, tolerance) in [
        (gpu(), Precision::F16, 5e-3),
        (cpu(), Precision::Bf16, 4e-2),
    ] {
        let (half_loss, half_grads) = run(&device.amp(precision).unwrap());
        let errors: Vec<_> = half_grads.iter().zip(&grads).map(|(a, b)| a - b).collect();
        let error = norm(&errors) / norm(&grads);
        // Any less, and nothing ran in half.
        assert!(
            (1e-5..tolerance).contains(&error),
            "{precision}: gradients are off by {error}"
        );
        assert_close(&half_loss, &loss, tolerance);
    }
}

#[test]
fn linear_layers_and_smoothed_cross_entropy_agree_with_f32() {
    let build = |device: &Device| {
        let [first, second] = [(6, 8), (8, 5)].map(|(i, o)| LinearConfig::new(i, o).init(device));
        (first, LayerNormConfig::new(8).init(device), second)
    };
    agrees(build, |(first, norm, second), device| {
        let logits = second.forward(gelu(norm.forward(first.forward(wave([4, 6], device)))));
        let loss = CrossEntropyLossConfig::new()
            .with_smoothing(Some(0.1))
            .init(device);
        loss.forward(logits, Tensor::from_ints([0, 4, 2, 2], device))
    });
}

#[test]
fn convolutions_and_burns_batch_norm_agree_with_f32() {
    let build = |device: &Device| {
        (
            Conv2dConfig::new([2, 4], [3, 3]).init(device),
            BatchNormConfig::new(4).init(device),
            ConvTranspose2dConfig::new([4, 2], [2, 2]).init(device),
            Conv1dConfig::new(2, 2, 3).init(device),
        )
    };
    agrees(build, |(conv, norm, up, line), device| {
        let x = norm.forward(conv.forward(wave([3, 2, 6, 6], device)));
        weighed(line.forward(up.forward(x.tanh()).flatten(2, 3)))
    });
}

#[test]
fn the_transformer_and_rotary_encoding_agree_with_f32() {
    let config = TransformerEncoderConfig::new(8, 16, 2, 1).with_dropout(0.0);
    agrees(
        |device| config.init(device),
        |encoder, device| {
            let x = encoder.forward(TransformerEncoderInput::new(wave([2, 4, 8], device)));
            weighed(
                RotaryEncodingConfig::new(4, 8)
                    .init(device)
                    .forward(halved(x)),
            )
        },
    );
}

#[test]
fn lstm_and_gru_agree_with_f32() {
    let build = |it: &Device| {
        (
            LstmConfig::new(4, 4, true).init(it),
            GruConfig::new(4, 4, true).init(it),
        )
    };
    agrees(build, |(lstm, gru), device| {
        weighed(gru.forward(lstm.forward(wave([2, 3, 4], device), None).0, None))
    });
}

#[test]
fn connectionist_temporal_classification_agrees_with_f32() {
    agrees(
        |device| LinearConfig::new(4, 3).init(device),
        |linear, device| {
            let log_odds = log_softmax(linear.forward(wave([5, 2, 4], device)), 2);
            let targets = Tensor::<2, Int>::from_ints([[1, 2], [2, 1]], device);
            let [inputs, outputs] = [5, 2].map(|len| Tensor::from_ints([len, len], device));
            CTCLossConfig::new()
                .init()
                .forward(log_odds, targets, inputs, outputs)
                .mean()
        },
    );
}

#[test]
fn products_run_in_f16_and_sums_exponentials_and_squares_in_f32() {
    for device in f16_devices() {
        let half = |values: &[f32]| halved(vector(values, &device));
        // f16 has no 2049, and nothing above 65,504.
        assert_eq!(values(half(&[2049.0])), [2048.0]);
        let mut conv = Conv1dConfig::new(1, 1, 1).with_bias(false).init(&device);
        conv.weight = conv.weight.map(|it| it.ones_like());
        assert_eq!(
            values(conv.forward(Tensor::full([1, 1, 1], 2049.0, &device))),
            [2048.0]
        );
        assert_eq!(held(half(&[2048.0]) + half(&[1.0])), [2048.0]);
        let pooled = half(&[60_000.0]).reshape([1, 1, 1, 1]);
        let pooled = relu(pool::MaxPool2dConfig::new([1, 1]).init().forward(pooled));
        assert_eq!(
            held(pooled.flatten(0, 3) + half(&[60_000.0])),
            [f32::INFINITY]
        );

        assert_eq!(values(half(&[2048.0, 1.0]).sum()), [2049.0]);
        assert_eq!(values(half(&[60_000.0; 4]).mean()), [60_000.0]);
        assert_close(&values(half(&[20.0]).exp()), &[20f32.exp()], 1e-5);
        assert_eq!(values(half(&[300.0]).square()), [90_000.0]);
        assert_eq!(values(half(&[2048.0]) + vector(&[1.0], &device)), [2049.0]);
        assert_eq!(values(half(&[1.0]) + 1e6), [1_000_001.0]);
        assert_eq!(values(half(&[60_000.0]) * 2.0), [120_000.0]);
        assert_eq!(values(half(&[0.0]) + 1e-10), [1e-10]);
        assert_eq!(
            values(log_softmax(half(&[-60_000.0, 60_000.0]), 0)),
            [-120_000.0, 0.0]
        );
    }
}

#[test]
fn what_breaks_in_plain_f16_is_as_in_f32() {
    for device in f16_devices() {
        let x = vector(&[50.0, -50.0], &device).require_grad();
        let grads = gelu(halved(x.clone())).sum().backward();
        assert_eq!(values(x.grad(&grads).unwrap()), [1.0, 0.0]);

        let large = || halved(vector(&[300.0, -300.0], &device));
        let normalized = RmsNormConfig::new(2)
            .init(&device)
            .forward(large().unsqueeze::<2>());
        assert_close(&values(normalized), &[1.0, -1.0], 1e-5);
        let loss = MseLoss::new().forward(large(), halved(-large()), Reduction::Mean);
        assert_eq!(values(loss), [360_000.0]);
    }
}

#[test]
fn a_fully_masked_attention_row_is_as_in_f32() {
    let config = MultiHeadAttentionConfig::new(4, 1)
        .with_dropout(0.0)
        .with_min_float(-1e9);
    let outputs = |device: &Device| {
        let mask = Tensor::<3, Bool>::from_data([[[true, true], [false, true]]], device);
        let x = halved(wave([1, 2, 4], device));
        let layer = seeded(config.init(device));
        let context = layer
            .forward(MhaInput::self_attn(x.clone()).mask_attn(mask.clone()))
            .context;
        let x = x.unsqueeze::<4>();
        let whole = attention(
            x.clone(),
            x.clone(),
            x,
            Some(mask.unsqueeze()),
            None,
            Default::default(),
        );
        [values(context), values(whole)].concat()
    };
    // Without autodiff, `attention` reaches the backend as one operation.
    for device in devices().flat_map(|it| [it.clone(), it.inner()]) {
        assert_close(
            &outputs(&device.amp(Precision::F16).unwrap()),
            &outputs(&device),
            3e-3,
        );
    }
}

#[test]
fn a_region_runs_in_f32_forward_and_backward_and_nothing_else_does() {
    let both = |(device, fine): (Device, f32)| {
        [
            (device.clone(), fine),
            (device.gradient_checkpointing(), fine),
        ]
    };
    for (device, fine) in autocast_devices_with_a_fine_number().flat_map(both) {
        let number = |value: f32| Tensor::<2>::from_floats([[value]], &device);
        let mut model = Weights::new(&[&[1.0], &[fine], &[1.0]], &device);
        let (mut optim, config) = (FusedSgdConfig::new().init(), LossScalerConfig::new());
        let mut scaler = config.with_static_scale(1.0).init(&device).unwrap();
        for _ in 0..2 {
            let [before, within, after] = [0, 1, 2].map(|at| model.w[at].val().unsqueeze::<2>());
            let entering = number(3.0).matmul(before);
            let left = leave_f32(enter_f32(entering).matmul(within));
            assert_eq!(values(left.clone()), [3.0 * fine]);
            let output = left.matmul(after);
            assert_eq!(values(output.clone()), [3.0 * fine + 1.0]);

            let grads = scaler.backward(output, &model).unscale().unwrap();
            // The fine number leaves the region whole, and is rounded by the product before it.
            let expected = [3.0 * (fine - 1.0), 3.0, 3.0 * fine + 1.0];
            assert_eq!(
                [0, 1, 2].map(|at| values(grads.get(&model.w[at]).unwrap())[0]),
                expected
            );
            scaler.step(&mut optim, 0.0, &mut model, grads).unwrap();
        }
        let x = number(1.0).require_grad();
        let grads = leave_f32(enter_f32(x.clone()).matmul(number(fine))).backward();
        assert_eq!(values(x.grad(&grads).unwrap()), [fine]);
    }
}

#[test]
fn the_end_of_an_inner_region_does_not_end_the_outer_one() {
    let device = cpu().amp(Precision::F16).unwrap();
    let through = |x: Tensor<2>| x.matmul(Tensor::ones([1, 1], &device));
    let outer = enter_f32(Tensor::from_floats([[2049.0]], &device));
    let after_inner = leave_f32(through(enter_f32(outer)));
    assert_eq!(values(through(after_inner.clone())), [2049.0]);
    assert_eq!(values(through(leave_f32(after_inner))), [2048.0]);
}

#[test]
fn a_region_does_not_spread_between_devices() {
    alone(&[], || {
        let server = Server::new([cpu(), cpu()]).with_autocast(Precision::F16);
        let devices = server.host().unwrap();
        let net = Weights::new(&[&[1.0], &[2049.0]], &devices[0].clone().autodiff());
        let scaler = LossScalerConfig::new().with_static_scale(1.0);
        let mut model = DataParallel::new(wrap(net, scaler), &devices).unwrap();
        let mut optim = SgdConfig::new().init();
        for _ in 0..2 {
            let (grads, outside) = model
                .backward(2, |replica| {
                    let x = vector(&[3.0], replica.device());
                    let inside = leave_f32(enter_f32(x) * replica.w[0].val());
                    let outside = halved(replica.w[1].val());
                    replica.backward(inside + outside.clone(), 1)?;
                    Ok(values(outside)[0])
                })
                .unwrap();
            assert_eq!(outside, [2048.0; 2]);
            model.step(&mut optim, 0.0, grads).unwrap();
        }
    });
}

#[test]
fn a_confident_sigmoid_and_a_mask_in_an_attention_bias_are_as_in_f32() {
    let outputs = |device: &Device| {
        let odds = sigmoid(halved(vector(&[10.0], device)));
        let loss = BinaryCrossEntropyLossConfig::new().init(device);
        let loss = loss.forward(odds, Tensor::from_ints([0], device));
        let x = halved(wave([1, 1, 2, 4], device));
        let bias = Tensor::from_floats([[[[-1e9, -1e9], [0.0, -1e9]]]], device);
        let options = Default::default();
        let context = attention(x.clone(), x.clone(), x, None, Some(bias), options);
        [values(loss), values(context)].concat()
    };
    for device in devices().map(Device::inner) {
        let autocast = device.amp(Precision::F16).unwrap();
        assert_close(&outputs(&autocast), &outputs(&device), 3e-3);
    }
}

#[test]
fn the_gradients_of_a_weight_that_is_used_many_times_are_summed_in_f32() {
    for device in f16_devices() {
        let weight = Tensor::<2>::ones([1, 1], &device).require_grad();
        let uses = [2048.0, 1.0, 2048.0].map(|x| Tensor::<2>::full([1, 1], x, &device));
        let outputs = uses.map(|x| x.matmul(weight.clone()));
        let grads = Tensor::cat(outputs.into(), 0).sum().backward();
        assert_eq!(values(weight.grad(&grads).unwrap()), [4097.0]);
    }
}

#[test]
fn in_bf16_with_no_scaler_weights_and_optimizer_state_stay_f32() {
    let train = |device: &Device| {
        let mut model = Weights::new(&[&[1.0]], device);
        let mut optim = AdamWConfig::new()
            .with_beta_1(0.5)
            .with_weight_decay(0.0)
            .init();
        for step in 0..300 {
            // The gradient comes out of a product, and bf16 holds it.
            let x = Tensor::<2>::full([1, 1], (129 + step % 7) as f32, device);
            let grads = x.matmul(model.w[0].val().unsqueeze()).backward();
            let grads = GradientsParams::from_grads(grads, &model);
            model = optim.step(1e-4, model, grads);
        }
        model.values()
    };
    assert_eq!(train(&cpu().amp(Precision::Bf16).unwrap()), train(&cpu()));
}

#[test]
fn both_kinds_of_optimizer_back_off_skip_and_diverge_as_on_a_local_device() {
    for (device, kind) in setups() {
        let device = device.amp(Precision::F16).unwrap();
        let (mut model, mut optim) = (Weights::new(&[&[1.0]], &device), kind.sgd());
        let mut scaler = LossScalerConfig::new().init(&device).unwrap();
        let mut step = |factor: f32| {
            let loss = halved(model.w[0].val()) * factor;
            let mut grads = scaler.backward(loss.clone(), &model);
            grads
                .accumulate(scaler.backward(halved(model.w[0].val()), &model))
                .unwrap();
            let stepped = optim.step_plain(&mut scaler, &mut model, 0.125, grads);
            stepped.map(|()| (scaler.report().unwrap(), model.values()[0][0]))
        };
        let (report, weight) = step(1.0).unwrap();
        assert_eq!(
            (report.outcome(), report.scale(), weight),
            (Some(Outcome::Overflow), 32_768.0, 1.0)
        );
        let (report, weight) = step(1.0).unwrap();
        assert_eq!((report.grad_norm(), weight), (Some(2.0), 0.75));

        let error = (0..70).find_map(|_| step(f32::NAN).err());
        assert!(matches!(error, Some(Error::Diverged(it)) if it.step() == 52));
        assert_eq!(model.values(), [[0.75]]);
    }
}

#[test]
fn a_fused_step_runs_as_kernels_and_never_waits_for_the_device() {
    alone(&[], || {
        let device = gpu().amp(Precision::F16).unwrap();
        let net = seeded(LinearConfig::new(4, 4).init(&device));
        let (mut model, mut optim) = (wrap(net, modest()), FusedAdamWConfig::new().init());
        let mut step = || {
            let loss = model.forward(model.cast(wave([2, 4], &device))).mean();
            model.step(&mut optim, 0.01, model.backward(loss)).unwrap();
        };
        let names = launches(&device, &mut step);
        assert!(
            names
                .iter()
                .any(|it| it.contains("burn_amp::ops::kernels::update")),
            "{names:#?}"
        );
        assert_eq!(
            logged(Level::Trace, || (0..40).for_each(|_| step())),
            [""; 0]
        );
        assert_eq!(model.report().unwrap().applied_steps(), 41);
    });
}

#[test]
fn the_scale_follows_the_devices_precision_and_a_wrapper_must_agree_with_it() {
    let device = cpu().amp(Precision::Bf16).unwrap();
    let scaler = LossScalerConfig::new().init(&device).unwrap();
    assert_eq!(scaler.report().unwrap().scale(), 1.0);
    let wrapped = in_half(Precision::F16).init(Weights::new(&[&[1.0]], &device));
    assert!(matches!(
        wrapped,
        Err(Error::InvalidSetting {
            field: "precision",
            ..
        })
    ));
}

#[test]
fn a_bad_batch_does_not_ruin_the_running_statistics_of_burns_batch_norm() {
    for (device, kind) in setups() {
        let device = device.amp(Precision::F16).unwrap();
        let (mut norm, mut optim) = (BatchNormConfig::new(1).init(&device), kind.sgd());
        let mut scaler = modest().init(&device).unwrap();
        let good = [9.0, 11.0];
        for batches in [
            &[good][..],
            &[[f32::NAN, 1.0]],
            &[[f32::INFINITY, 1.0], good],
            &[good],
        ] {
            let mut grads = ScaledGradients::default();
            for batch in batches {
                let loss = norm
                    .forward(vector(batch, &device).unsqueeze_dim::<2>(1))
                    .mean();
                grads.accumulate(scaler.backward(loss, &norm)).unwrap();
            }
            optim
                .step_plain(&mut scaler, &mut norm, 0.0, grads)
                .unwrap();
        }
        assert_eq!(scaler.report().unwrap().skipped_steps(), 2);
        assert_close(&values(norm.running_mean.value()), &[1.9], 1e-6);
        assert_close(&values(norm.running_var.value()), &[1.0], 1e-6);
    }
}

#[test]
fn loaded_statistics_survive_a_bad_micro_batch_in_the_next_step() {
    let device = cpu();
    let mut norm = BatchNormConfig::new(1).init(&device);
    let mut scaler = modest().init(&device).unwrap();
    // The second load is into a model that has stepped.
    for mean in [7.0, -3.0] {
        let mut saved = BatchNormConfig::new(1).init(&device);
        saved.running_mean = burn::module::RunningState::new(vector(&[mean], &device));
        norm = norm.load_record(saved.into_record());
        let mut grads = ScaledGradients::default();
        for batch in [[f32::NAN, 1.0], [9.0, 11.0]] {
            let output = norm.forward(vector(&batch, &device).unsqueeze_dim::<2>(1));
            grads.accumulate(scaler.backward(output, &norm)).unwrap();
        }
        scaler
            .step(&mut SgdConfig::new().init(), 0.0, &mut norm, grads)
            .unwrap();
        assert_eq!(values(norm.running_mean.value()), [mean]);
    }
}
