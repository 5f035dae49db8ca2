//! The values of `--backend` and `--precision`, which other programs than the trainers take too.

use burn_amp::{BackendChoice, Precision};
use clap::builder::{PossibleValuesParser, TypedValueParser};

pub fn parser() -> impl TypedValueParser<Value = BackendChoice> {
    let names = PossibleValuesParser::new(["auto", "gpu", "cuda", "wgpu", "cpu"]);
    names.map(|name| match name.as_str() {
        "gpu" => BackendChoice::Gpu,
        "cuda" => BackendChoice::Cuda,
        "wgpu" => BackendChoice::Wgpu,
        "cpu" => BackendChoice::Cpu,
        _ => BackendChoice::Auto,
    })
}

#[allow(dead_code, reason = "the benchmarks choose their own")]
pub fn precision() -> impl TypedValueParser<Value = Precision> {
    PossibleValuesParser::new(["f16", "bf16", "f32"]).map(|name| match name.as_str() {
        "bf16" => Precision::Bf16,
        "f32" => Precision::F32,
        _ => Precision::F16,
    })
}
