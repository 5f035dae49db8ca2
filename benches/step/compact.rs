//! The step on compact state, against the same on full state.

use anyhow::{Result, ensure};
use burn::tensor::DType;
use serde_json::{Value, json};

use super::common::{Bench, rounded};
use super::shapes;
use super::tensors::{Ours, Tensors, distance};

pub fn compare(bench: &Bench, model: &str) -> Result<Value> {
    let shapes = shapes::of(model, bench.is_gpu);
    let elements: usize = shapes.iter().map(|it| it.iter().product::<usize>()).sum();
    let scaled = Tensors::random(&shapes, 1, DType::F16, &bench.device.clone().inner());
    let start = Tensors::random(&shapes, 2, DType::F32, &bench.device);

    let measured = |compact: bool| -> Result<_> {
        let before = bench.bytes_in_use()?;
        let mut side = Ours::with_state(start.clone(), &bench.device, compact)?;
        let first_step = bench.time(1, &mut || side.step(&scaled))?;
        // The gradients were made before that reading, and they count.
        let peak = bench.peak_bytes(&mut || side.step(&scaled))?.zip(before);
        let peak =
            peak.map(|(peak, before)| rounded((peak - before) as f64 / elements as f64 + 2.0));
        let launches = bench.launches(&mut || side.step(&scaled))?;
        Ok((side, peak, launches, first_step))
    };
    let (mut compact, peak, launches, first_step) = measured(true)?;
    let (mut full, full_peak, full_launches, _) = measured(false)?;
    let [compact_time, full_time] =
        bench.alternate([&mut || compact.step(&scaled), &mut || full.step(&scaled)])?;

    let [ours, theirs] = [compact.model.finish()?, full.model.finish()?];
    let (moved, apart) = (distance(&theirs, &start)?, distance(&theirs, &ours)?);
    ensure!(
        apart < 0.3 * moved,
        "the sides disagree: weights moved by {moved} and are {apart} apart"
    );
    Ok(json!({
        "elements": elements,
        "compact_ms": compact_time.ms(),
        "full_ms": full_time.ms(),
        "speedup_over_full": compact_time.speedup_over(&full_time),
        "peak_bytes_per_parameter": peak,
        "full_peak_bytes_per_parameter": full_peak,
        "launches": launches,
        "full_launches": full_launches,
        "first_step_ms": rounded(first_step.as_secs_f64() * 1e3),
    }))
}
