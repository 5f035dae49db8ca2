//! Each of Burn's layers, at a size where its sums are long.

use burn::nn::activation::*;
use burn::nn::attention::*;
use burn::nn::conv::*;
use burn::nn::interpolate::*;
use burn::nn::loss::*;
use burn::nn::pool::*;
use burn::nn::transformer::*;
use burn::nn::*;
use burn::tensor::{Device, Int, Tensor, TensorData, activation, module};

use burn_amp::activations;

use super::super::support::typed;
use super::draw;
use super::sweep::{Sweep, USUAL, WIDE};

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

pub fn activations(sweep: &mut Sweep) {
    let rows = (sweep.size([512, 16], [16, 16]), &WIDE[1..]);
    let classes = (sweep.size([4, 32_000], [2, 1000]), USUAL);
    cases! { sweep, on, m, x;
        "Celu", rows, CeluConfig::new().init();
        "Elu", rows, EluConfig::new().init();
        "Selu", rows, Selu::new();
        "Gelu", rows, Gelu::new();
        "Gelu::new_approximate", rows, Gelu::new_approximate();
        "activations::Gelu", rows, activations::Gelu::new();
        "activations::Gelu", rows, activations::Gelu::new_approximate();
        "GLU", rows, GLU::new(1);
        "HardShrink", rows, HardShrinkConfig::new().init();
        "HardSigmoid", rows, HardSigmoidConfig::new().init();
        // An input of exactly -3 lies on a kink, where a fused multiply-add decides the slope.
        "HardSwish", rows, HardSwish::new() => m.forward(x * 0.7);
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
        "softmax", classes, none() => activation::softmax(x, 1);
        "activations::softmax", classes, none() => activations::softmax(x, 1);
        "softmin", classes, none() => activation::softmin(x, 1);
        "log_softmax", classes, none() => activation::log_softmax(x, 1);
        "quiet_softmax", classes, none() => activation::quiet_softmax(x, 1);
    }
}

pub fn norms(sweep: &mut Sweep) {
    let tokens = (sweep.size([256, 768], [4, 768]), WIDE);
    let images = (sweep.size([2, 8, 56, 56], [1, 8, 20, 20]), WIDE);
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

pub fn convolutions(sweep: &mut Sweep) {
    let line = (sweep.size([2, 4, 4096], [1, 4, 600]), USUAL);
    let image = (sweep.size([2, 4, 64, 64], [1, 4, 24, 24]), USUAL);
    let volume = (sweep.size([2, 4, 16, 16, 16], [1, 4, 8, 8, 8]), USUAL);
    let batch = (sweep.size([32, 2, 56, 56], [4, 2, 20, 20]), &USUAL[..1]);
    let deep = (sweep.size([2, 512, 7, 7], [1, 128, 3, 3]), &USUAL[..1]);
    // They follow a ReLU, so their terms do not cancel.
    cases! { sweep, on, m, x;
        "Conv1d", line, Conv1dConfig::new(4, 4, 3).init(on);
        "Conv2d", image, Conv2dConfig::new([4, 4], [3, 3]).init(on);
        "Conv2d", batch, Conv2dConfig::new([2, 2], [3, 3]).init(on) => m.forward(activation::relu(x));
        "Conv2d, small", batch, Conv2dConfig::new([2, 1], [1, 1]).init(on) => m.forward(activation::relu(x));
        "Conv2d, strided", batch, Conv2dConfig::new([2, 4], [3, 3]).with_stride([2, 2]).init(on) => m.forward(activation::relu(x));
        "Conv2d, depthwise", batch, Conv2dConfig::new([2, 2], [5, 5]).with_groups(2).init(on) => m.forward(activation::relu(x));
        "Conv2d, deep", deep, Conv2dConfig::new([deep.0[1], 4], [3, 3]).with_initializer(Initializer::Ones).init(on) => m.forward(activation::relu(x));
        "Conv3d", volume, Conv3dConfig::new([4, 4], [3, 3, 3]).init(on);
        "ConvTranspose1d", line, ConvTranspose1dConfig::new([4, 4], 3).init(on);
        "ConvTranspose2d", image, ConvTranspose2dConfig::new([4, 4], [3, 3]).init(on);
        "ConvTranspose3d", volume, ConvTranspose3dConfig::new([4, 4], [3, 3, 3]).init(on);
        "DeformConv2d", image, DeformConv2dConfig::new([4, 4], [1, 1]).init(on)
            => m.forward(x.clone(), other(&x, 3).narrow(1, 0, 2), None);
    }
}

pub fn with_weights(sweep: &mut Sweep) {
    // Attention follows a norm.
    let (tokens, few) = (
        (sweep.size([2, 256, 16], [1, 24, 16]), &USUAL[..1]),
        ([2, 4, 8], &USUAL[..1]),
    );
    let long = (sweep.size([1, 1024, 8], [1, 300, 8]), &USUAL[..1]);
    let lookups = sweep.size([16, 1024], [4, 512]);
    let text = |x: Tensor<3>| labels(lookups, 64, &x.device());
    let ([batch, length, _], width) = (tokens.0, sweep.size(4096, 600));
    cases! { sweep, on, m, x;
        "Linear", (sweep.size([8, 1024, 16], [2, 300, 16]), USUAL), LinearConfig::new(16, 16).init(on);
        "Linear", ([4, width], USUAL), LinearConfig::new(width, 16).init(on);
        "Linear, on a vector", ([1, width], USUAL), LinearConfig::new(width, 1).with_initializer(Initializer::Ones).init(on)
            => m.forward(activation::relu(x));
        "Embedding", few, EmbeddingConfig::new(64, 4).init(on) => m.forward(text(x));
        "burn_amp::Embedding", few, burn_amp::EmbeddingConfig::new(64, 4).init(on) => m.forward(text(x));
        "MultiHeadAttention", tokens, MultiHeadAttentionConfig::new(16, 2).with_dropout(0.0).init(on)
            => m.forward(MhaInput::self_attn(x.clone()).mask_attn(generate_autoregressive_mask(batch, length, &x.device()))).context;
        "CrossAttention", tokens, CrossAttentionConfig::new(16, 16, 2, 1, 8).with_dropout(0.0).init(on)
            => m.forward(x.clone(), x, None);
        "MultiHeadAttention", long, MultiHeadAttentionConfig::new(8, 1).with_dropout(0.0).init(on)
            => m.forward(MhaInput::self_attn(x)).context;
        "CrossAttention", long, CrossAttentionConfig::new(8, 8, 1, 1, 8).with_dropout(0.0).init(on)
            => m.forward(x.clone(), x, None);
        "PositionWiseFeedForward", (tokens.0, USUAL), PositionWiseFeedForwardConfig::new(16, 64).with_dropout(0.0).init(on);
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
        (sweep.size([2, 4, 4096], [1, 2, 600]), USUAL),
        (sweep.size([2, 4, 56, 56], [1, 4, 28, 28]), USUAL),
        ([2, 4, 7, 7], USUAL),
    );
    let resized = |mode| {
        Interpolate2dConfig::new()
            .with_output_size(Some([56, 56]))
            .with_mode(mode)
            .init()
    };
    let heads = (sweep.size([1, 2, 256, 16], [1, 2, 24, 16]), &USUAL[..1]);
    let (long, lookups) = (line.0[2], sweep.size(16_384, 2048));
    // Half cannot count the positions of the wider ones.
    for (width, factor) in [(100, 3), (350, 4), (700, 2), (1400, 2), (1400, 3)] {
        let wider = Interpolate2dConfig::new().with_output_size(Some([2, width * factor]));
        cases! { sweep, on, m, x; "Interpolate2d", ([1, 1, 1, width], &USUAL[..1]), wider.clone().init(); }
    }
    // Pooling follows a ReLU, so its terms do not cancel.
    cases! { sweep, on, m, x;
        "AvgPool1d", line, AvgPool1dConfig::new(4).init() => m.forward(activation::relu(x));
        "AvgPool2d", image, AvgPool2dConfig::new([7, 7]).init() => m.forward(activation::relu(x));
        "AdaptiveAvgPool1d", line, AdaptiveAvgPool1dConfig::new(1).init() => m.forward(activation::relu(x));
        "AdaptiveAvgPool2d", image, AdaptiveAvgPool2dConfig::new([1, 1]).init() => m.forward(activation::relu(x));
        "AdaptiveAvgPool3d", (sweep.size([2, 4, 8, 14, 14], [1, 2, 4, 14, 14]), USUAL), AdaptiveAvgPool3dConfig::new([1, 1, 1]).init()
            => m.forward(activation::relu(x));
        "AdaptiveAvgPool2d", image, AdaptiveAvgPool2dConfig::new([2, 2]).init() => m.forward(activation::relu(x));
        "MaxPool2d, overlapping", image, MaxPool2dConfig::new([13, 13]).with_strides([1, 1]).init();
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
        "attention", (sweep.size([1, 1, 1024, 8], [1, 1, 300, 8]), &[0.5]), none() => module::attention(x.clone(), other(&x, 3), other(&x, 4) + 1.0, None, None, Default::default());
        "div", ([64, 4], &WIDE[1..]), none() => other(&x, 3) / (x.abs().mean() * 2.0 + 1.0).unsqueeze();
        "mean", ([2, 8 * long], USUAL), none() => activation::relu(x).mean_dim(1);
        "sum", ([8, long], USUAL), none() => activation::relu(x).sum_dim(1);
        "cumsum", ([2, long], USUAL), none() => activation::relu(x).cumsum(1);
        "select", ([64, 4], USUAL), none() => x.clone().select(0, labels([lookups], 64, &x.device()));
    }
}

pub fn by_hand(sweep: &mut Sweep) {
    let rows = (sweep.size([8, 4096], [2, 600]), WIDE);
    let (usual, pixels) = (
        (rows.0, USUAL),
        (sweep.size([2, 2, 64, 64], [1, 1, 64, 64]), USUAL),
    );
    let centered = |x: Tensor<2>| x.clone() - x.mean_dim(1);
    let kept = |x: &Tensor<2>| other(x, 3).greater_elem(-0.1);
    cases! { sweep, on, m, x;
        "variance", rows, none() => centered(x).square().mean_dim(1).sqrt();
        "variance from moments", rows, none() => (x.clone().square().mean_dim(1) - x.mean_dim(1).square()).sqrt();
        "var", rows, none() => x.var(1).sqrt();
        "standardizing", rows, none() => centered(x.clone()) / (centered(x).powf_scalar(2.0).mean_dim(1) + 1e-5).sqrt();
        "unit length", rows, none() => x.clone() * (x.square().sum_dim(1) + 1e-12).powf_scalar(-0.5);
        "masked mean", rows, none() => {
            let mask = kept(&x).float().cast(x.dtype());
            (x.abs() * mask.clone()).sum_dim(1) / mask.sum_dim(1)
        };
        "masked mean of all", rows, none() => {
            let mask = kept(&x);
            let count = mask.clone().float().cast(x.dtype()).sum();
            x.abs().mask_fill(mask.bool_not(), 0.0).sum() / count
        };
        "masked softmax", usual, none() => activation::softmax(x.clone().mask_fill(kept(&x), -1e9), 1);
        "softmax over pixels", pixels, none() => activation::softmax(x.flatten::<3>(2, 3), 2);
        "logsumexp", usual, none() => (x.clone() - x.clone().detach().max_dim(1)).exp().sum_dim(1).log() + x.detach().max_dim(1);
        "softplus", usual, none() => (x.exp() + 1.0).log();
        "sigmoid", (rows.0, &[2.0, 30.0]), none() => ((-x).exp() + 1.0).recip();
        "log of tanh's slope", (rows.0, &[2.0, 5.0]), none() => (-x.tanh().square() + 1.0 + 1e-6).log();
        "inverse root", rows, none() => x.clone() * (x.square() + 1.0).powf_scalar(-0.5);
        "weighted mean", rows, none() => (x.clone().square() * other(&x, 3).abs()).sum_dim(1) / x.square().sum_dim(1);
    }
}

/// On the model's output in half.
pub fn losses(sweep: &mut Sweep) {
    use Reduction::Mean;

    let (rows, classes) = (
        (sweep.size([4096, 8], [128, 8]), USUAL),
        (sweep.size([64, 4096], [4, 600]), USUAL),
    );
    let class = |x: &Tensor<2>| labels([x.dims()[0]], x.dims()[1], &x.device());
    let sign = |x: &Tensor<2>| other(x, 4).add_scalar(0.1).sign();
    let lengths = |x: &Device, len: i32| Tensor::<1, Int>::from_ints([len, len], x);
    cases! { sweep, on, m, x;
        "MseLoss", rows, MseLoss::new() => m.forward(x.clone(), other(&x, 3), Mean);
        "LpLoss", rows, LpLossConfig::new(1.5).init() => m.forward(x.clone(), other(&x, 3) + 0.001, Mean);
        "HuberLoss", rows, HuberLossConfig::new(1.0).init() => m.forward(x.clone(), other(&x, 3), Mean);
        "SmoothL1Loss", rows, SmoothL1LossConfig::new().init() => m.forward(x.clone(), other(&x, 3)).mean();
        "CrossEntropyLoss", classes, CrossEntropyLossConfig::new().init(on) => m.forward(x.clone(), class(&x));
        "CrossEntropyLoss::with_smoothing", classes, CrossEntropyLossConfig::new().with_smoothing(Some(0.1)).init(on)
            => m.forward(x.clone(), class(&x));
        "burn_amp::CrossEntropyLoss", classes, burn_amp::CrossEntropyLossConfig::new().with_smoothing(Some(0.1)).init(on)
            => m.forward(x.clone(), class(&x));
        "BinaryCrossEntropyLoss", rows, BinaryCrossEntropyLossConfig::new().with_logits(true).init(on)
            => m.forward(x.clone(), labels(x.dims(), 2, &x.device()));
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
            => m.forward(x.clone(), other(&x, 3), Tensor::ones([x.dims()[0]], &x.device()));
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
