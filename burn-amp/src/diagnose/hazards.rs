//! Burn's layers that run in half, and go wrong there on values that real models have. The manual has the
//! table, and `tests/amp/half` measures it.

use burn::module::Module;
use burn::tensor::{DType, Device};

use super::outline::{self, Layer};
use crate::diagnose::Warning;
use crate::dtype::Precision;
use crate::notice::abridged;
use crate::params::survey::Survey;

struct Hazard {
    layers: &'static [&'static str],
    /// Otherwise in f16 alone.
    in_bf16: bool,
    /// Otherwise the forward pass is sound.
    in_inference: bool,
    problem: &'static str,
    advice: &'static str,
}

const SWAP: &str = "Use the layer of that name in `burn_amp::activations`";
const WIDEN: &str = "Use `device.amp(..)`, or keep it in f32 and cast its input and output";

const HAZARDS: [Hazard; 9] = [
    Hazard {
        layers: &["Embedding"],
        in_bf16: true,
        in_inference: false,
        problem: "sums its gradient in half, which loses most of a frequent token's",
        advice: "Use `burn_amp::Embedding`, which loads the same records",
    },
    Hazard {
        layers: &["Elu", "Celu", "Selu"],
        in_bf16: false,
        in_inference: false,
        problem: "has a NaN gradient for inputs above 11, at any loss scale",
        advice: SWAP,
    },
    Hazard {
        layers: &["Gelu"],
        in_bf16: false,
        in_inference: false,
        problem: "can have a NaN gradient for inputs beyond ±40, at any loss scale",
        advice: "Use `burn_amp::activations::Gelu`. In Burn's transformers, which cannot take it, use bf16 or `device.amp(..)`",
    },
    Hazard {
        layers: &["LocalResponseNorm", "CosineSimilarity", "PairwiseDistance"],
        in_bf16: false,
        in_inference: true,
        problem: "sums squares in half, which overflow for inputs in the tens or hundreds",
        advice: WIDEN,
    },
    Hazard {
        layers: &["MultiHeadAttention", "CrossAttention"],
        in_bf16: false,
        in_inference: false,
        problem: "has wrong gradients once its attention is spread over more than 256 positions",
        advice: "For longer sequences, use bf16 or `device.amp(..)`",
    },
    Hazard {
        layers: &["RmsNorm"],
        in_bf16: false,
        in_inference: false,
        problem: "has a wrong gradient once its input's root mean square is above 256",
        advice: "Use `burn_safe_norm::RmsNorm`, which loads the same records",
    },
    Hazard {
        layers: &[
            "Conv1d",
            "Conv2d",
            "Conv3d",
            "ConvTranspose1d",
            "ConvTranspose2d",
            "ConvTranspose3d",
        ],
        in_bf16: true,
        in_inference: false,
        problem: "sums its weight's gradient in half, which in f16 is off by 1% over 10,000 positions in a batch, and \
            by a third over 100,000",
        advice: "That is Burn's kernel without its feature `autotune`. Turn that on, or use `device.amp(..)`",
    },
    Hazard {
        layers: &[
            "AdaptiveAvgPool1d",
            "AdaptiveAvgPool2d",
            "AdaptiveAvgPool3d",
        ],
        in_bf16: false,
        in_inference: true,
        problem: "sums in half on the CPU, and is off by some percent over thousands of positions",
        advice: "Use `mean_dim`, which is sound",
    },
    Hazard {
        layers: &["RotaryEncoding"],
        in_bf16: true,
        in_inference: true,
        problem: "computes its angles in half, so they are coarse for long sequences",
        advice: "Build its table on an f32 device and cast it, or use `device.amp(..)`",
    },
];

/// The warnings for a module whose working copy has the precision `stored`.
pub fn of(
    module: &impl Module,
    survey: &Survey,
    stored: Precision,
    device: &Device,
) -> Vec<(Warning, String)> {
    if stored == Precision::F32 {
        return Vec::new();
    }
    let training = survey.has_autodiff();
    let hazard = |name: &str| {
        let applies = |it: &&Hazard| {
            (it.in_bf16 || stored == Precision::F16) && (it.in_inference || training)
        };
        HAZARDS
            .iter()
            .filter(applies)
            .find(|it| it.layers.contains(&name))
    };
    let mut found: Vec<(String, Vec<String>)> = Vec::new();
    outline::layers(
        module,
        |name| hazard(name).is_some(),
        |layer| {
            if is_spared(&layer, survey, device) {
                return;
            }
            match found.iter_mut().find(|(name, _)| name == layer.name) {
                Some((_, paths)) => paths.push(format!("`{}`", layer.path)),
                None => found.push((layer.name.to_owned(), vec![format!("`{}`", layer.path)])),
            }
        },
    );

    let warning = |(name, paths): (String, Vec<String>)| {
        let (
            Hazard {
                problem, advice, ..
            },
            paths,
        ) = (hazard(&name)?, abridged(&paths));
        Some((
            Warning::UnsoundLayer,
            format!("in {stored}, Burn's {name} at {paths} {problem}. {advice}"),
        ))
    };
    let mut warnings: Vec<_> = found.into_iter().filter_map(warning).collect();
    if DType::from(device.settings().float_dtype) != DType::F32 {
        warnings.push((Warning::HalfDevice, Warning::HalfDevice.to_string()));
    }
    warnings
}

fn is_spared(layer: &Layer, survey: &Survey, device: &Device) -> bool {
    match layer.name {
        _ if survey.keeps_layer(&layer.path) => true,
        // A frozen table has no gradient, and a struct of the user's may have this name too.
        "Embedding" => {
            let weight = format!("{}.weight", layer.path);
            let weight = weight.trim_start_matches('.');
            !survey
                .below(&layer.path)
                .any(|it| it.path == weight && it.trained_on.is_some())
        }
        name if name.starts_with("Conv") => {
            crate::device::is_cpu(device) || !crate::device::convolves_directly()
        }
        name if name.starts_with("AdaptiveAvgPool") => !crate::device::is_cpu(device),
        // It has one, and never calls it.
        "Gelu" if survey.holder_of(&layer.path) == Some("MultiHeadAttention") => true,
        // The CPU backend has a backward pass of its own for the exact form.
        "Gelu" => {
            crate::device::is_cpu(device) && layer.rest.starts_with("Gelu { approximate: false")
        }
        _ => false,
    }
}
