//! A small LSTM, which has to run under autocast, beside the same in f32. Its step is thousands of tiny operations.

use anyhow::{Result, ensure};
use burn::module::Module;
use burn::nn::{Lstm, LstmConfig};
use burn::tensor::{Device, Tensor, TensorData};
use burn_amp::{FusedAdamWConfig, LossScalerConfig};
use serde_json::{Value, json};

use super::common::{Bench, rounded};

const STEPS: usize = 60;
/// Batch, length and width.
const SHAPE: [usize; 3] = [16, 20, 32];

/// Trains a copy of `start`, and returns its last loss.
fn train(start: &Lstm, device: &Device) -> Result<f64> {
    let mut net = LstmConfig::new(SHAPE[2], SHAPE[2], true)
        .init(device)
        .load_record(start.clone().into_record());
    let mut scaler = LossScalerConfig::new()
        .with_init_scale(1024.0)
        .init(device)?;
    let (mut optim, mut last) = (FusedAdamWConfig::new().init(), None);
    for step in 0..STEPS {
        let values = (0..SHAPE.iter().product()).map(|at: usize| ((at + step) as f32).sin());
        let x = Tensor::<3>::from_data(TensorData::new(values.collect(), SHAPE), device);
        let loss = (net.forward(x.clone(), None).0 - x).square().mean();
        let grads = scaler.backward(loss.clone(), &net);
        scaler.step(&mut optim, 1e-2, &mut net, grads)?;
        last = Some(loss);
    }
    ensure!(
        scaler.report()?.skipped_steps() == 0,
        "a timed step was skipped"
    );
    Ok(last.expect("there are steps").try_into_scalar()?)
}

pub fn measure(bench: &Bench) -> Result<Value> {
    let (start, hosted) = (
        LstmConfig::new(SHAPE[2], SHAPE[2], true).init(&bench.device),
        bench.autocast()?,
    );
    let (mut full_loss, mut cast_loss) = (0.0, 0.0);
    let [full, cast] = bench.alternate([
        &mut || train(&start, &bench.device).map(|loss| full_loss = loss),
        &mut || train(&start, &hosted).map(|loss| cast_loss = loss),
    ])?;
    ensure!(
        (cast_loss / full_loss - 1.0).abs() < 0.02,
        "the loss is {cast_loss}, and in f32 it is {full_loss}"
    );
    Ok(json!({
        "steps": STEPS,
        "f32_ms": full.ms(),
        "autocast_ms": cast.ms(),
        "autocast_time_over_f32": full.speedup_over(&cast),
        "f32_loss": rounded(full_loss),
        "autocast_loss": rounded(cast_loss),
    }))
}
