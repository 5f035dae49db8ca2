//! Half tensors with f32 arithmetic.

mod cases;
#[path = "../../../benches/common/mod.rs"]
pub mod common;
mod graphs;
mod in_charge;
#[path = "../../../benches/train/passes/mod.rs"]
mod passes;
mod products;
mod rule;
mod segments;
mod sweep;

use burn::tensor::Device;
use burn_amp::{DeviceSet, Precision};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::harness::alone;
use super::support::*;

/// The simulated driver is an interpreter, and gets smaller tensors.
fn is_simulated() -> bool {
    DeviceSet::name_of(&gpu()).contains("Simulated")
}

fn half_precisions(device: &Device) -> impl Iterator<Item = Precision> + use<> {
    let all = Precision::supported_by(device).into_iter();
    all.filter(|it| *it != Precision::F32)
}

/// Mostly small, and the same in every precision.
pub fn draw(len: usize, largest: f32, seed: u64) -> Vec<f32> {
    let mut rng = StdRng::seed_from_u64(seed);
    let rounded = |value| half::f16::from_f32(half::bf16::from_f32(value).to_f32()).to_f32();
    let one = |_| rounded(rng.random_range(-1.0f32..1.0).powi(3) * largest);
    (0..len).map(one).collect()
}

fn norm(values: impl IntoIterator<Item = f32>) -> f64 {
    let squares = values.into_iter().map(|it| f64::from(it).powi(2));
    squares.sum::<f64>().sqrt()
}

/// Relative to the norm of `expected`, or to `floor` if that is larger. It is infinite if a value is not finite.
pub fn error(actual: &[f32], expected: &[f32], floor: f64) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let gap = norm(actual.iter().zip(expected).map(|(a, b)| a - b));
    match gap / norm(expected.iter().copied()).max(floor).max(1e-30) {
        error if error.is_nan() => f64::INFINITY,
        error => error,
    }
}

#[test]
fn on_wgpu_whole_models_have_f32s_gradients_in_fewer_launches_and_less_memory() {
    alone(&[], || {
        let bench = |backend| common::Bench::open(backend, 1).unwrap();
        let (on_gpu, on_cpu) = (bench(backend()), bench(burn_amp::BackendChoice::Cpu));
        // The launches, the activations and the peak, over f32's.
        let (transformer, cnn) = (Some([0.8, 0.55, 0.6]), Some([1.0, 0.71, 0.75]));
        let limits = [transformer, transformer, cnn, cnn, cnn, None];
        for (case, limits) in passes::CASES.into_iter().zip(limits) {
            let figures = [&on_gpu, &on_cpu].map(|it| passes::measure(it, case).unwrap());
            for (figures, computes_in) in figures.iter().zip(["f16", "f32"]) {
                let error = figures["worst_gradient_error_percent"].as_f64().unwrap();
                assert!(
                    error <= 2.0 && figures["computes_in"] == computes_in,
                    "{case}: {figures}"
                );
            }
            for (name, limit) in ["launches", "activations", "peak"]
                .into_iter()
                .zip(limits.into_iter().flatten())
            {
                let share = figures[0][format!("{name}_over_f32")].as_f64().unwrap();
                assert!(share <= limit, "{case}: {}", figures[0]);
            }
        }
    });
}
