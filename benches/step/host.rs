//! What the host spends. The tensors here have eight values each, which leaves the kernels next to nothing.

use std::time::Instant;

use anyhow::{Result, ensure};
use burn::module::{Module, ModuleMapper};
use burn::tensor::DType;
use serde_json::{Value, json};

use super::common::{Bench, median, rounded};
use super::tensors::{Ours, Tensors, distance};

/// Weights, and gradients for them.
fn tiny(bench: &Bench, count: usize) -> [Tensors; 2] {
    let (shapes, inner) = (vec![vec![8]; count], bench.device.clone().inner());
    [
        Tensors::random(&shapes, 2, DType::F32, &bench.device),
        Tensors::random(&shapes, 1, DType::F16, &inner),
    ]
}

/// It checks no result, so that it also runs on a driver whose launches do nothing.
pub fn per_tensor(bench: &Bench, count: usize) -> Result<Value> {
    // A multiple of the steps between two reads of the scaler's state.
    const STEPS: u32 = 28;
    let [weights, grads] = tiny(bench, count);
    let mut ours = Ours::new(weights, &bench.device)?;
    let step = &mut || ours.step(&grads);
    bench.time(STEPS, step)?;
    let (mut processor, mut elapsed) = (Vec::new(), Vec::new());
    for _ in 0..bench.rounds {
        processor.push(bench.host_time(STEPS, step)?.as_secs_f64());
        elapsed.push(bench.time(STEPS, step)?.as_secs_f64());
    }
    let each = |seconds| rounded(median(seconds) * 1e6 / count as f64);
    Ok(json!({
        "tensors": count,
        "host_us_per_tensor": each(processor),
        "elapsed_us_per_tensor": each(elapsed),
        "launches": bench.launches(step)?,
    }))
}

/// A step over parameters that each got their first gradient in another step, beside a usual one.
pub fn staggered(bench: &Bench) -> Result<Value> {
    const COUNT: usize = 200;
    let [weights, grads] = tiny(bench, COUNT);
    let mut usual = Ours::new(weights.clone(), &bench.device)?;
    let mut late = Ours::new(weights, &bench.device)?;
    for reached in 1..=COUNT {
        let mut some = grads.clone();
        some.vectors.truncate(reached);
        late.step(&some)?;
    }
    let [usual_time, late_time] =
        bench.alternate([&mut || usual.step(&grads), &mut || late.step(&grads)])?;
    ensure!(
        late.model.report()?.skipped_steps() == 0,
        "a step was skipped"
    );
    Ok(json!({
        "tensors": COUNT,
        "usual_ms": usual_time.ms(),
        "staggered_ms": late_time.ms(),
        "time_over_usual": usual_time.speedup_over(&late_time),
    }))
}

struct Unchanged;

impl ModuleMapper for Unchanged {}

/// How `init`, `finish` and `map` grow from 2,000 tensors to 20,000. The last two follow a step.
pub fn wrapping(bench: &Bench) -> Result<Value> {
    let sizes = [2_000, 20_000].map(|count| tiny(bench, count));
    let mut times = [(); 2].map(|()| [(); 3].map(|()| Vec::new()));
    for _ in 0..bench.rounds {
        for ([weights, grads], [init, finish, map]) in sizes.iter().zip(&mut times) {
            let mut ours = timed(bench, init, || Ours::new(weights.clone(), &bench.device))?;
            ours.step(grads)?;
            let finished = timed(bench, finish, || Ok(ours.model.finish()?))?;
            ours.step(grads)?;
            let _mapped = timed(bench, map, || Ok(ours.model.clone().map(&mut Unchanged)))?;
            let [moved, from] = [&finished, weights].map(|it| Tensors {
                vectors: it.vectors[..1].to_vec(),
                ..Tensors::default()
            });
            ensure!(distance(&moved, &from)? > 0.0, "the step changed nothing");
        }
    }
    let [few, many] = times.map(|calls| calls.map(median));
    let mut figures = json!({});
    for (at, call) in ["init", "finish", "map"].into_iter().enumerate() {
        figures[format!("{call}_ms")] = json!([rounded(few[at]), rounded(many[at])]);
        figures[format!("{call}_growth")] = json!(rounded(many[at] / few[at]));
    }
    Ok(figures)
}

fn timed<T>(bench: &Bench, ms: &mut Vec<f64>, work: impl FnOnce() -> Result<T>) -> Result<T> {
    bench.device.sync()?;
    let started = Instant::now();
    let output = work()?;
    bench.device.sync()?;
    ms.push(started.elapsed().as_secs_f64() * 1e3);
    Ok(output)
}
