//! The values of `--backend` and `--precision`, which other programs than the trainers take too.

use burn_amp::{Backend, Precision};
use clap::builder::{PossibleValuesParser, TypedValueParser};

pub fn parser() -> impl TypedValueParser<Value = Backend> {
    let names = PossibleValuesParser::new(["auto", "gpu", "cuda", "wgpu", "cpu"]);
    names.map(|name| match name.as_str() {
        "gpu" => Backend::Gpu,
        "cuda" => Backend::Cuda,
        "wgpu" => Backend::Wgpu,
        "cpu" => Backend::Cpu,
        _ => Backend::Auto,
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
