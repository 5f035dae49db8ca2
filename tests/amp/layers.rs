//! Burn's layers under the wrapper: each learns as it does in f32, or is refused.

use burn::module::{Module, ModuleVisitor, Param, ParamGroup};
use burn::nn::attention::*;
use burn::nn::conv::*;
use burn::nn::transformer::*;
use burn::nn::*;
use burn::tensor::{DType, Device, FloatDType, Int, Tensor};
use burn_amp::*;

use super::harness::{alone, logged};
use super::support::*;

/// A batch of 2, with 4 channels or positions, and 8 features.
fn input(dtype: DType, device: &Device) -> Tensor<3> {
    let values: Vec<_> = (0..64).map(|i| (i as f32 * 1.3).sin()).collect();
    typed(&values, [2, 4, 8], dtype, device)
}

fn loss<const D: usize>(output: Tensor<D>) -> Tensor<1> {
    let count = output.shape().num_elements();
    let target: Vec<_> = (0..count).map(|i| (i as f32 * 0.9).cos()).collect();
    let target = vector(&target, &output.device());
    (output.cast(DType::F32).reshape([count]) - target)
        .square()
        .mean()
}

fn flat(module: &impl Module) -> Vec<f32> {
    struct All(Vec<f32>);
    impl ModuleVisitor for All {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.extend(values(param.val()));
        }
    }
    let mut all = All(Vec::new());
    module.visit(&mut all);
    all.0
}

/// One step in half must be applied, and move the weights as a plain f32 step on the CPU does. With
/// no `reference` it must lower the loss.
fn trains<M: Module, const D: usize>(
    name: &str,
    device: &Device,
    precision: Precision,
    build: impl Fn(&Device) -> M,
    forward: impl Fn(&M, Tensor<3>) -> Tensor<D>,
) {
    println!("{name} in {precision}");
    let loss_of = |model: &MixedPrecision<M>, device: &Device| {
        loss(forward(model, input(model.precision().dtype(), device)))
    };
    let step = |module: M, precision: Precision, device: &Device| {
        let config = in_half(precision).with_scaler(modest());
        let mut model = config.init(module).unwrap();
        let before = flat(&model);
        let first = loss_of(&model, device);
        let grads = model.backward(first.clone());
        model
            .step(&mut FusedSgdConfig::new().init(), 0.05, grads)
            .unwrap();
        assert_eq!(model.report().unwrap().outcome(), Some(Outcome::Applied));
        let moved: Vec<_> = flat(&model)
            .iter()
            .zip(before)
            .map(|(a, b)| a - b)
            .collect();
        (moved, values(first)[0], model)
    };
    let module = seeded(build(device));
    let (moved, first, model) = step(module.clone(), precision, device);

    if cpu().settings().float_dtype != FloatDType::F32 {
        return assert!(values(loss_of(&model, device))[0] < first);
    }
    let reference = build(&cpu()).load_record(module.into_record());
    let (expected, ..) = step(reference, Precision::F32, &cpu());
    let norm = |values: &mut dyn Iterator<Item = f32>| values.map(|it| it * it).sum::<f32>().sqrt();
    let size = norm(&mut expected.iter().copied());
    let error = norm(&mut moved.iter().zip(&expected).map(|(a, b)| a - b)) / size;
    assert!(
        error
            < if precision == Precision::Bf16 {
                0.15
            } else {
                0.03
            },
        "off by {error}"
    );
}

fn halves(device: &Device) -> impl Iterator<Item = Precision> {
    Precision::supported_by(device)
        .into_iter()
        .filter(|it| *it != Precision::F32)
}

/// Each entry is a config and what to do with the layer `m` and the input `x`.
macro_rules! train_all {
    ($device:expr, $precision:expr, $m:ident, $x:ident; $($config:expr => $forward:expr,)*) => {$(
        trains(stringify!($config), $device, $precision, |on| $config.init(on), |$m, $x| $forward);
    )*};
}

#[test]
fn convolutions_train() {
    for device in devices() {
        for precision in halves(&device) {
            train_all! { &device, precision, m, x;
                Conv1dConfig::new(4, 4, 3) => m.forward(x),
                Conv2dConfig::new([4, 4], [2, 2]) => m.forward(x.reshape([2, 4, 2, 4])),
                Conv3dConfig::new([4, 4], [2, 2, 1]) => m.forward(x.reshape([2, 4, 2, 2, 2])),
                ConvTranspose1dConfig::new([4, 2], 3) => m.forward(x),
                ConvTranspose2dConfig::new([4, 2], [2, 2]) => m.forward(x.reshape([2, 4, 2, 4])),
                ConvTranspose3dConfig::new([4, 2], [2, 2, 1]) => m.forward(x.reshape([2, 4, 2, 2, 2])),
                DeformConv2dConfig::new([4, 2], [1, 1]) => {
                    let x = x.reshape([2, 4, 2, 4]);
                    m.forward(x.clone(), x.narrow(1, 0, 2) * 0.3, None)
                },
            }
        }
    }
}

#[test]
fn norms_embeddings_and_layers_with_weights_in_their_activation_train() {
    for device in devices() {
        for precision in halves(&device) {
            train_all! { &device, precision, m, x;
                LinearConfig::new(8, 4) => DropoutConfig::new(0.0).init().forward(m.forward(x)),
                LayerNormConfig::new(8) => m.forward(x),
                RmsNormConfig::new(8) => m.forward(x),
                GroupNormConfig::new(2, 4) => m.forward(x),
                InstanceNormConfig::new(4) => m.forward(x),
                PReluConfig::new() => m.forward(x),
                SwiGluConfig::new(8, 4) => m.forward(x),
                burn::nn::EmbeddingConfig::new(5, 8) => m.forward(Tensor::<2, Int>::from_ints([[0, 3, 3]], &x.device())),
            }
        }
    }
}

#[test]
fn attention_and_transformers_train() {
    let mask = |x: &Tensor<3>| generate_autoregressive_mask(2, 4, &x.device());
    for device in devices() {
        for precision in halves(&device) {
            train_all! { &device, precision, m, x;
                MultiHeadAttentionConfig::new(8, 2).with_dropout(0.0)
                    => m.forward(MhaInput::self_attn(x.clone()).mask_attn(mask(&x))).context,
                CrossAttentionConfig::new(8, 8, 2, 1, 4).with_dropout(0.0) => m.forward(x.clone(), x, None),
                TransformerEncoderConfig::new(8, 8, 2, 1).with_dropout(0.0)
                    => m.forward(TransformerEncoderInput::new(x.clone()).mask_attn(mask(&x))),
                TransformerDecoderConfig::new(8, 8, 2, 1).with_dropout(0.0)
                    => m.forward(TransformerDecoderInput::new(x.clone(), x)),
            }
        }
    }
}

#[test]
fn layers_that_use_the_default_type_train_on_an_f16_device() {
    alone(&[], || {
        let configured = [cpu(), gpu()].map(|mut device| {
            device.configure(FloatDType::F16).unwrap();
            device
        });
        for device in configured {
            device.seed(0);
            train_all! { &device, Precision::F16, m, x;
                LstmConfig::new(8, 4, true) => m.forward(x, None).0,
                BiLstmConfig::new(8, 4, true) => m.forward(x, None).0,
                GruConfig::new(8, 4, true) => m.forward(x, None),
                BiGruConfig::new(8, 4, true) => m.forward(x, None).0,
                RnnConfig::new(8, 4, true) => m.forward(x, None).0,
                BiRnnConfig::new(8, 4, true) => m.forward(x, None).0,
            }
            let build = |on: &Device| {
                let encodings = (
                    PositionalEncodingConfig::new(8).init(on),
                    RotaryEncodingConfig::new(4, 8).init(on),
                );
                let noise = (
                    GaussianNoiseConfig::new(1e-4).init(),
                    DropoutConfig::new(1e-6).init(),
                );
                (LinearConfig::new(8, 8).init(on), encodings, noise)
            };
            let warnings = logged(log::Level::Warn, || {
                trains(
                    "encodings and noise",
                    &device,
                    Precision::F16,
                    build,
                    |(linear, (added, rotary), noise), x| {
                        noise.1.forward(
                            noise
                                .0
                                .forward(rotary.forward(added.forward(linear.forward(x)))),
                        )
                    },
                );
            });
            assert!(
                warnings[0].contains("`RotaryEncoding` are rounded"),
                "{warnings:?}"
            );

            let wide = in_half(Precision::F32).init(build(&device));
            assert!(matches!(wide, Err(Error::UnsupportedLayer { .. })));
        }
    });
}

#[test]
fn on_an_f32_device_they_are_refused_unless_kept_in_f32() {
    fn refused<M: Module>(name: &str, layer: M, device: &Device) {
        let net = (LinearConfig::new(8, 8).init(device), layer);
        let config = in_half(Precision::F16);
        let message = config.init(net.clone()).unwrap_err().to_string();
        assert!(
            message.starts_with(&format!("the {name} at `1` cannot run in f16")),
            "{message}"
        );
        let advice = match name.ends_with("Encoding") {
            true => format!("`burn_amp::layers::{name}`"),
            false => "device.configure(FloatDType::F16)".into(),
        };
        assert!(message.contains(&advice), "{message}");

        let kept = config.with_f32_group(ParamGroup::from_regex(r"^1(\.|$)").unwrap());
        assert_eq!(kept.init(net.clone()).unwrap().0.weight.dtype(), DType::F16);
        in_half(Precision::F32).init(net).unwrap();
    }
    for on in devices() {
        refused("Lstm", LstmConfig::new(8, 4, true).init(&on), &on);
        refused("BiLstm", BiLstmConfig::new(8, 4, true).init(&on), &on);
        refused("Gru", GruConfig::new(8, 4, true).init(&on), &on);
        refused("BiGru", BiGruConfig::new(8, 4, true).init(&on), &on);
        refused("Rnn", RnnConfig::new(8, 4, true).init(&on), &on);
        refused("BiRnn", BiRnnConfig::new(8, 4, true).init(&on), &on);
        refused(
            "PositionalEncoding",
            PositionalEncodingConfig::new(8).init(&on),
            &on,
        );
        refused(
            "RotaryEncoding",
            RotaryEncodingConfig::new(4, 8).init(&on),
            &on,
        );
        refused("GaussianNoise", GaussianNoiseConfig::new(0.1).init(), &on);
    }
}
