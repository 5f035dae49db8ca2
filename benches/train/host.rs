//! What a whole step costs the host: an encoder with tiny tensors, which leave the kernels next to nothing.
//!
//! It checks no result, so that it also runs on a driver whose launches do nothing.

use std::time::Duration;

use anyhow::{Result, ensure};
use burn::module::Module;
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::tensor::{DType, Tensor, TensorData};
use burn_amp::{BackendChoice, FusedAdamWConfig, MixedPrecisionConfig, Precision, Schedule};
use serde_json::{Value, json};

use super::LEARNING_RATE;
use super::common::pytorch::PyTorch;
use super::common::threads::busy;
use super::common::{Bench, median, rounded};
use super::encoder::Encoder;

/// Batch, length and width. `benches/pytorch.py` has the same.
const SHAPE: [usize; 3] = [2, 8, 16];
const HEADS: usize = 2;
/// In each round. The first is a multiple of the steps between two reads of the scaler's state.
const ORDINARY_STEPS: u32 = 14;
const REPLAYS: u32 = 100;

/// Uploaded for each step, as a data loader would.
fn batch(bench: &Bench) -> Tensor<3> {
    let values = (0..SHAPE.iter().product()).map(|at: usize| (at as f32).sin());
    Tensor::from_data(TensorData::new(values.collect(), SHAPE), &bench.device)
}

fn mean_square(output: Tensor<3>) -> Tensor<1> {
    output.cast(DType::F32).square().mean()
}

fn ordinary<'a, N: Module + 'a>(
    bench: &'a Bench,
    net: N,
    forward: fn(&N, Tensor<3>) -> Tensor<3>,
) -> Result<impl FnMut() -> Result<()> + 'a> {
    let mut model = MixedPrecisionConfig::new(Precision::F16).init(net)?;
    let is_half = model.computes_in() == Precision::F16;
    ensure!(
        is_half || bench.backend == BackendChoice::Cpu,
        "the model does not compute in f16"
    );
    let (mut optim, mut schedule) = (FusedAdamWConfig::new().init(), Schedule::new(LEARNING_RATE));
    Ok(move || {
        let grads = model.backward(mean_square(forward(&model, model.cast(batch(bench)))));
        Ok(model.step(&mut optim, &mut schedule, grads)?)
    })
}

/// `needs_pytorch` makes its absence an error.
pub fn measure(bench: &Bench, layers: usize, needs_pytorch: bool) -> Result<Value> {
    let sizes = TransformerEncoderConfig::new(SHAPE[2], 4 * SHAPE[2], HEADS, layers);
    let (sizes, device) = (sizes.with_dropout(0.0).with_norm_first(true), &bench.device);
    let mut fused = ordinary(bench, Encoder::new(&sizes, device), Encoder::forward)?;
    let forward = |net: &TransformerEncoder, x| net.forward(TransformerEncoderInput::new(x));
    let mut burns = ordinary(bench, sizes.init(device), forward)?;

    let model = MixedPrecisionConfig::new(Precision::F16).init(Encoder::new(&sizes, device))?;
    let mut step = model.capture(FusedAdamWConfig::new().init(), |model, x| {
        mean_square(model.forward(model.cast(x)))
    });
    let mut schedule = Schedule::new(LEARNING_RATE);
    let mut captured = || Ok(step.run(batch(bench), &mut schedule).map(drop)?);
    bench.time(3, &mut fused)?;
    bench.time(3, &mut burns)?;
    let recording = bench.time(1, &mut captured)?;

    let start = |is_graph: bool| {
        PyTorch::start(&json!({ "layers": layers, "graph": is_graph }), bench.large)
    };
    let mut pytorch = match start(false) {
        Err(error) if !needs_pytorch => {
            eprintln!("without PyTorch's side: {error:#}");
            Vec::new()
        }
        plain => std::iter::once(plain)
            .chain(bench.large.then(|| start(true)))
            .collect::<Result<_>>()?,
    };
    for side in &mut pytorch {
        side.time(4)?;
    }

    let ms = |time: Duration| time.as_secs_f64() * 1e3;
    let (mut threads, mut clock) = ([[0.0; 3]; 2], [(); 5].map(|()| Vec::new()));
    for _ in 0..bench.rounds {
        let sides: [&mut dyn FnMut() -> Result<()>; 2] = [&mut fused, &mut burns];
        for ((side, threads), clock) in sides.into_iter().zip(&mut threads).zip(&mut clock) {
            clock.push(ms(bench.time(ORDINARY_STEPS, side)?));
            let spent = busy(|| bench.time(ORDINARY_STEPS, side).map(drop))?;
            for (sum, time) in threads.iter_mut().zip(spent) {
                *sum += ms(time / ORDINARY_STEPS) / bench.rounds as f64;
            }
        }
        clock[2].push(ms(bench.time(REPLAYS, &mut captured)?));
        for (side, clock) in pytorch.iter_mut().zip(&mut clock[3..]) {
            clock.push(ms(side.time(REPLAYS / 2)?));
        }
    }
    let [eager_clock, burns_clock, captured_ms, pytorch_ms, graph_ms] =
        clock.map(|it| (!it.is_empty()).then(|| rounded(median(it))));
    let [eager_ms, burns_ms] = threads.map(|it| rounded(it.into_iter().fold(0.0, f64::max)));
    let over_pytorch = |ms: Option<f64>| Some(rounded(ms? / pytorch_ms?));
    Ok(json!({
        "layers": layers,
        "eager_ms": eager_ms,
        "eager_threads_ms": threads[0].map(rounded),
        "eager_clock_ms": eager_clock,
        "eager_launches": bench.launches(&mut fused)?,
        "burns_layers_ms": burns_ms,
        "burns_layers_threads_ms": threads[1].map(rounded),
        "burns_layers_clock_ms": burns_clock,
        "burns_layers_launches": bench.launches(&mut burns)?,
        "captured_ms": captured_ms,
        "recording_ms": rounded(ms(recording)),
        "pytorch": pytorch.first().map(|it| it.about.clone()),
        "pytorch_ms": pytorch_ms,
        "pytorch_graph_ms": graph_ms,
        "eager_over_pytorch": over_pytorch(Some(eager_ms)),
        "captured_over_pytorch": over_pytorch(captured_ms),
    }))
}
