//! Each of Burn's layers, at a size where its sums are long.

use burn::nn::activation::*;
use burn::nn::attention::*;
use burn::nn::conv::*;
use burn::nn::interpolate::*;
use burn::nn::loss::*;
use burn::nn::pool::*;
use burn::nn::transformer::*;
use burn::nn::*;
use burn::tensor::{DType, Device, Int, Tensor, TensorData, activation, module};

use burn_amp::activations;

use super::super::support::typed;
use super::{Sweep, USUAL, WIDE, draw};

/// Each entry is a name, its input, the layer on the device `on`, and what to do with it as `m` and the input `x`.
macro_rules! cases {
    ($sweep:ident, $on:ident, $m:ident, $x:ident; $($name:literal, $input:expr, $build:expr $(=> $forward:expr)?;)+) => {$(
        #[allow(unused_variables)]
        $sweep.case($name, $input, |$on: &Device| $build, |$m, $x| cases!(@or $m.forward($x) $(, $forward)?));
    )+};
    (@or $default:expr) => { $default };
    (@or $default:expr, $given:expr) => { $given };
}

/// Stands for the layer of a plain function.
fn none() -> Identity {
    Identity::new()
}

/// Labels below `classes`. As in a text, the low ones are the frequent ones.
fn labels<const D: usize>(shape: [usize; D], classes: usize, device: &Device) -> Tensor<D, Int> {
    let labels = draw(shape.iter().product(), classes as f32 * 0.99, 2);
    let labels: Vec<_> = labels.into_iter().map(|it| it.abs() as i32).collect();
    Tensor::from_data(TensorData::new(labels, shape), device)
}

/// Another tensor like `x`, with values up to 2.
fn other<const D: usize>(x: &Tensor<D>, seed: u64) -> Tensor<D> {
    typed(
        &draw(x.shape().num_elements(), 2.0, seed),
        x.dims(),
        x.dtype(),
        &x.device(),
    )
}

/// As under a loss scale, for results whose gradients are small.
fn scaled<const D: usize>(output: Tensor<D>) -> Tensor<D> {
    output.cast(DType::F32) * 1024.0
}

pub fn activations(sweep: &mut Sweep) {
    let rows = ([512, 16], &WIDE[1..]);
    let classes = ([4, 32_000], USUAL);
    cases! { sweep, on, m, x;
        "Celu", rows, CeluConfig::new().init();
        "Elu", rows, EluConfig::new().init();
        "Selu", rows, Selu::new();
        "Gelu", rows, Gelu::new();
        "Gelu::new_approximate", rows, Gelu::new_approximate();
        "activations::Celu", rows, activations::CeluConfig::new().init();
        "activations::Elu", rows, activations::EluConfig::new().init();
        "activations::Selu", rows, activations::Selu::new();
        "activations::Gelu", rows, activations::Gelu::new();
        "activations::Gelu", rows, activations::Gelu::new_approximate();
        "GLU", rows, GLU::new(1);
        "HardShrink", rows, HardShrinkConfig::new().init();
        "HardSigmoid", rows, HardSigmoidConfig::new().init();
        "HardSwish", rows, HardSwish::new();
        "Hardtanh", rows, HardtanhConfig::new().init();
        "LeakyRelu", rows, LeakyReluConfig::new().init();
        "LogSigmoid", rows, LogSigmoid::new();
        "Mish", rows, Mish::new();
        "PRelu", rows, PReluConfig::new().init(on);
        "Relu", rows, Relu::new();
        "Relu6", rows, Relu6::new();
        "RRelu", rows, RReluConfig::new().with_lower(0.25).with_upper(0.2501).init();
        "Shrink", rows, ShrinkConfig::new().init();
        "Sigmoid", rows, Sigmoid::new();
        "SiLU", rows, SiLU::new();
        "SoftShrink", rows, SoftShrinkConfig::new().init();
        "Softplus", rows, SoftplusConfig::new().init();
        "Softsign", rows, Softsign::new();
        "SwiGlu", rows, SwiGluConfig::new(16, 16).init(on);
        "Tanh", rows, Tanh::new();
        "Tanhshrink", rows, Tanhshrink::new();
        "Threshold", rows, ThresholdConfig::new(0.5, -1.0).init();
        "ThresholdedRelu", rows, ThresholdedReluConfig::new().init();
        "elu", rows, none() => activation::elu(x, 1.0);
        "celu", rows, none() => activation::celu(x, 1.0);
        "selu", rows, none() => activation::selu(x);
        "gelu", rows, none() => activation::gelu(x);
        "gelu_approximate", rows, none() => activation::gelu_approximate(x);
        "softmax", classes, none() => scaled(activation::softmax(x, 1));
        "activations::softmax", classes, none() => scaled(activations::softmax(x, 1));
        "softmin", classes, none() => scaled(activation::softmin(x, 1));
        "log_softmax", classes, none() => activation::log_softmax(x, 1);
        "quiet_softmax", classes, none() => scaled(activation::quiet_softmax(x, 1));
    }
}

pub fn norms(sweep: &mut Sweep) {
    let (tokens, images) = (([256, 768], WIDE), ([2, 8, 56, 56], WIDE));
    cases! { sweep, on, m, x;
        "LayerNorm", tokens, LayerNormConfig::new(768).init(on);
        "RmsNorm", tokens, RmsNormConfig::new(768).init(on);
        "burn_safe_norm::LayerNorm", tokens, burn_safe_norm::LayerNormConfig::new(768).init(on);
        "burn_safe_norm::RmsNorm", tokens, burn_safe_norm::RmsNormConfig::new(768).init(on);
        "GroupNorm", images, GroupNormConfig::new(2, 8).init(on);
        "InstanceNorm", images, InstanceNormConfig::new(8).init(on);
        "LocalResponseNorm", images, LocalResponseNormConfig::new(5).init();
        "BatchNorm", images, BatchNormConfig::new(8).init(on);
        "burn_safe_norm::BatchNorm", images, burn_safe_norm::BatchNormConfig::new(8).init(on);
        "CosineSimilarity", tokens, CosineSimilarityConfig::new().init() => m.forward(x.clone(), other(&x, 3) + 0.5);
        "PairwiseDistance", tokens, PairwiseDistanceConfig::new().init() => m.forward(x.clone(), other(&x, 3));
    }
}

pub fn with_weights(sweep: &mut Sweep) {
    let (line, image, volume) = (
        ([2, 4, 4096], USUAL),
        ([2, 4, 64, 64], USUAL),
        ([2, 4, 16, 16, 16], USUAL),
    );
    // Attention follows a norm.
    let (tokens, few) = (([2, 256, 16], &USUAL[..1]), ([2, 4, 8], &USUAL[..1]));
    let text = |x: Tensor<3>| labels([16, 1024], 64, &x.device());
    cases! { sweep, on, m, x;
        "Linear", ([8, 1024, 16], USUAL), LinearConfig::new(16, 16).init(on);
        "Linear", ([4, 4096], USUAL), LinearConfig::new(4096, 16).init(on);
        "Conv1d", line, Conv1dConfig::new(4, 4, 3).init(on);
        "Conv2d", image, Conv2dConfig::new([4, 4], [3, 3]).init(on);
        "Conv2d", ([32, 2, 56, 56], &USUAL[..1]), Conv2dConfig::new([2, 2], [3, 3]).init(on) => m.forward(activation::relu(x));
        "Conv3d", volume, Conv3dConfig::new([4, 4], [3, 3, 3]).init(on);
        "ConvTranspose1d", line, ConvTranspose1dConfig::new([4, 4], 3).init(on);
        "ConvTranspose2d", image, ConvTranspose2dConfig::new([4, 4], [3, 3]).init(on);
        "ConvTranspose3d", volume, ConvTranspose3dConfig::new([4, 4], [3, 3, 3]).init(on);
        "DeformConv2d", image, DeformConv2dConfig::new([4, 4], [1, 1]).init(on)
            => m.forward(x.clone(), other(&x, 3).narrow(1, 0, 2), None);
        "Embedding", few, EmbeddingConfig::new(64, 4).init(on) => m.forward(text(x));
        "burn_amp::Embedding", few, burn_amp::EmbeddingConfig::new(64, 4).init(on) => m.forward(text(x));
        "MultiHeadAttention", tokens, MultiHeadAttentionConfig::new(16, 2).with_dropout(0.0).init(on)
            => m.forward(MhaInput::self_attn(x.clone()).mask_attn(generate_autoregressive_mask(2, 256, &x.device()))).context;
        "CrossAttention", tokens, CrossAttentionConfig::new(16, 16, 2, 1, 8).with_dropout(0.0).init(on)
            => m.forward(x.clone(), x, None);
        "MultiHeadAttention", ([1, 1024, 8], &USUAL[..1]), MultiHeadAttentionConfig::new(8, 1).with_dropout(0.0).init(on)
            => m.forward(MhaInput::self_attn(x)).context;
        "CrossAttention", ([1, 1024, 8], &USUAL[..1]), CrossAttentionConfig::new(8, 8, 1, 1, 8).with_dropout(0.0).init(on)
            => m.forward(x.clone(), x, None);
        "PositionWiseFeedForward", ([2, 256, 16], USUAL), PositionWiseFeedForwardConfig::new(16, 64).with_dropout(0.0).init(on);
        "TransformerEncoder", tokens, TransformerEncoderConfig::new(16, 64, 2, 1).with_dropout(0.0).init(on)
            => m.forward(TransformerEncoderInput::new(x));
        "TransformerDecoder", tokens, TransformerDecoderConfig::new(16, 64, 2, 1).with_dropout(0.0).init(on)
            => m.forward(TransformerDecoderInput::new(x.clone(), x));
        "Lstm", few, LstmConfig::new(8, 4, true).init(on) => m.forward(x, None).0;
        "BiLstm", few, BiLstmConfig::new(8, 4, true).init(on) => m.forward(x, None).0;
        "Gru", few, GruConfig::new(8, 4, true).init(on) => m.forward(x, None);
        "BiGru", few, BiGruConfig::new(8, 4, true).init(on) => m.forward(x, None).0;
        "Rnn", few, RnnConfig::new(8, 4, true).init(on) => m.forward(x, None).0;
        "BiRnn", few, BiRnnConfig::new(8, 4, true).init(on) => m.forward(x, None).0;
        "PositionalEncoding", few, PositionalEncodingConfig::new(8).init(on);
        "RotaryEncoding", few, RotaryEncodingConfig::new(4, 8).init(on);
        "GaussianNoise", few, GaussianNoiseConfig::new(1e-6).init();
    }
}

pub fn without_weights(sweep: &mut Sweep) {
    let (line, image, small) = (
        ([2, 4, 4096], USUAL),
        ([2, 4, 56, 56], USUAL),
        ([2, 4, 7, 7], USUAL),
    );
    let resized = |mode| {
        Interpolate2dConfig::new()
            .with_output_size(Some([56, 56]))
            .with_mode(mode)
            .init()
    };
    let heads = ([1, 2, 256, 16], &USUAL[..1]);
    // Pooling follows a ReLU, so its terms do not cancel.
    cases! { sweep, on, m, x;
        "AvgPool1d", line, AvgPool1dConfig::new(4).init() => m.forward(activation::relu(x));
        "AvgPool2d", image, AvgPool2dConfig::new([7, 7]).init() => m.forward(activation::relu(x));
        "AdaptiveAvgPool1d", line, AdaptiveAvgPool1dConfig::new(1).init() => scaled(m.forward(activation::relu(x)));
        "AdaptiveAvgPool2d", image, AdaptiveAvgPool2dConfig::new([1, 1]).init() => scaled(m.forward(activation::relu(x)));
        "AdaptiveAvgPool3d", ([2, 4, 8, 14, 14], USUAL), AdaptiveAvgPool3dConfig::new([1, 1, 1]).init()
            => scaled(m.forward(activation::relu(x)));
        "MaxPool1d", line, MaxPool1dConfig::new(3).init();
        "MaxPool2d", image, MaxPool2dConfig::new([3, 3]).init();
        "Interpolate1d", ([2, 4, 64], USUAL), Interpolate1dConfig::new().with_output_size(Some(512)).init();
        "Interpolate2d", small, resized(InterpolateMode::Nearest);
        "Dropout", image, DropoutConfig::new(1e-9).init();
        "Unfold4d", small, Unfold4dConfig::new([3, 3]).init();
        "Fold4d", ([2, 36, 25], USUAL), Fold4dConfig::new([7, 7], [3, 3]).init();
        "PixelShuffle", image, PixelShuffleConfig::new(2).init();
        "PixelUnshuffle", image, PixelUnshuffleConfig::new(2).init();
        "attention", heads, none() => module::attention(x.clone(), x.clone(), x, None, None, Default::default());
        "attention", ([1, 1, 1024, 8], &[0.5]), none() => scaled(module::attention(x.clone(), other(&x, 3), other(&x, 4) + 1.0, None, None, Default::default()));
        "div", ([64, 4], &WIDE[1..]), none() => scaled(other(&x, 3) / (x.abs().mean() * 2.0 + 1.0).unsqueeze());
        "mean", ([8, 32_768], USUAL), none() => activation::relu(x).mean_dim(1);
        "sum", ([8, 4096], USUAL), none() => activation::relu(x).sum_dim(1);
        "cumsum", ([2, 4096], USUAL), none() => activation::relu(x).cumsum(1);
        "select", ([64, 4], USUAL), none() => x.clone().select(0, labels([16_384], 64, &x.device()));
    }
}

/// In half, which the manual advises against.
pub fn losses(sweep: &mut Sweep) {
    use Reduction::Mean;

    let (rows, classes) = (([4096, 8], USUAL), ([64, 4096], USUAL));
    let class = |x: &Tensor<2>| labels([x.dims()[0]], x.dims()[1], &x.device());
    let sign = |x: &Tensor<2>| other(x, 4).add_scalar(0.1).sign();
    let lengths = |x: &Device, len: i32| Tensor::<1, Int>::from_ints([len, len], x);
    macro_rules! losses {
        ($on:ident, $m:ident, $x:ident; $($name:literal, $input:expr, $build:expr => $loss:expr;)+) => {
            cases! { sweep, $on, $m, $x; $($name, $input, $build => scaled($loss);)+ }
        };
    }
    losses! { on, m, x;
        "MseLoss", rows, MseLoss::new() => m.forward(x.clone(), other(&x, 3), Mean);
        "LpLoss", rows, LpLossConfig::new(1.5).init() => m.forward(x.clone(), other(&x, 3) + 0.001, Mean);
        "HuberLoss", rows, HuberLossConfig::new(1.0).init() => m.forward(x.clone(), other(&x, 3), Mean);
        "SmoothL1Loss", rows, SmoothL1LossConfig::new().init() => m.forward(x.clone(), other(&x, 3)).mean();
        "CrossEntropyLoss", classes, CrossEntropyLossConfig::new().init(on) => m.forward(x.clone(), class(&x));
        "CrossEntropyLoss", classes, CrossEntropyLossConfig::new().with_smoothing(Some(0.1)).init(on)
            => m.forward(x.clone(), class(&x));
        "burn_amp::CrossEntropyLoss", classes, burn_amp::CrossEntropyLossConfig::new().with_smoothing(Some(0.1)).init(on)
            => m.forward(x.clone(), class(&x));
        "BinaryCrossEntropyLoss", rows, BinaryCrossEntropyLossConfig::new().with_logits(true).init(on)
            => m.forward(x.clone(), labels([4096, 8], 2, &x.device()));
        "KLDivLoss", classes, KLDivLossConfig::new().init()
            => m.forward(activation::log_softmax(x.clone(), 1), activation::softmax(other(&x, 3), 1), Reduction::BatchMean);
        "PoissonNllLoss", rows, PoissonNllLossConfig::new().init() => m.forward(x.clone(), other(&x, 3).abs(), Mean);
        "GaussianNLLLoss", rows, GaussianNLLLossConfig::new().init()
            => m.forward(x.clone(), other(&x, 3), x.abs() + 0.001, Mean);
        "SoftMarginLoss", rows, SoftMarginLoss::new() => m.forward(x.clone(), sign(&x), Mean);
        "HingeEmbeddingLoss", rows, HingeEmbeddingLossConfig::new().init() => m.forward(x.clone(), sign(&x), Mean);
        "MarginRankingLoss", rows, MarginRankingLossConfig::new().init() => m.forward(x.clone(), other(&x, 3), sign(&x), Mean);
        "MultiMarginLoss", rows, MultiMarginLossConfig::new().init() => m.forward(x.clone(), class(&x), Mean);
        "TripletMarginLoss", classes, TripletMarginLossConfig::new().init() => m.forward(x.clone(), other(&x, 3), other(&x, 4), Mean);
        "CosineEmbeddingLoss", classes, CosineEmbeddingLossConfig::new().init()
            => m.forward(x.clone(), other(&x, 3), Tensor::ones([64], &x.device()));
        "CTCLoss", ([100, 2, 8], &USUAL[..1]), CTCLossConfig::new().init() => {
            let on = x.device();
            m.forward(activation::log_softmax(x, 2), labels([2, 10], 7, &on) + 1, lengths(&on, 100), lengths(&on, 10)).mean() / 64
        };
        "RNNTLoss", ([2, 24, 4, 8], &USUAL[..1]), RNNTLossConfig::new().init() => {
            let on = x.device();
            m.forward(x, labels([2, 3], 7, &on) + 1, lengths(&on, 24), lengths(&on, 3)).mean() / 64
        };
    }
}
