//! The `--backend` flag, which the benchmarks take too.

use burn_amp::Backend;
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
