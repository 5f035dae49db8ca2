//! Cross-entropy, forward and backward, from the f16 logits of a model to their gradient. Burn's needs them in f32.

use anyhow::{Context, Result, ensure};
use burn::tensor::{DType, Distribution, Tensor};
use serde_json::{Value, json};

use super::common::{Bench, rounded};
use super::models::random_ints;

const SCALE: f32 = 1024.0;

pub fn measure(bench: &Bench) -> Result<Value> {
    let device = &bench.device;
    let [rows, classes] = if bench.large {
        [4096, 50_257]
    } else {
        [512, 4096]
    };
    let logits = Tensor::<2>::random([rows, classes], Distribution::Normal(0.0, 2.0), device);
    let logits = logits.cast(DType::F16).detach();
    // The baseline starts from these, so that no cast counts against it.
    let wide = logits.clone().cast(DType::F32).detach();
    let targets = random_ints([rows], classes, device);

    let (fused, stock) = (
        burn_amp::CrossEntropyLoss::new(None, device),
        burn::nn::loss::CrossEntropyLoss::new(None, device),
    );
    let pass = |is_ours: bool, between: &mut dyn FnMut() -> Result<()>| {
        let input = if is_ours { &logits } else { &wide }.clone().require_grad();
        let loss = match is_ours {
            true => fused.forward(input.clone(), targets.clone()),
            false => stock.forward(input.clone(), targets.clone()),
        };
        between()?;
        let grads = (loss.clone() * SCALE).backward();
        // A result that is dropped while still queued would never be computed.
        device.flush()?;
        anyhow::Ok((
            loss.inner(),
            input.grad(&grads).context("the logits have no gradient")?,
        ))
    };
    let mut ours = || pass(true, &mut || Ok(())).map(drop);
    let mut baseline = || pass(false, &mut || Ok(())).map(drop);
    let [ours_time, baseline_time] = bench.alternate([&mut ours, &mut baseline])?;

    // Each side's own logits count, and the other's do not.
    let inputs = [2, 4].map(|size| (size * rows * classes) as u64);
    let resting = bench.bytes_in_use()?;
    let own = |bytes: Option<u64>, side: usize| Some(bytes? - resting? + inputs[side]);
    let peaks = [
        own(bench.peak_bytes(&mut ours)?, 0),
        own(bench.peak_bytes(&mut baseline)?, 1),
    ];
    let (mut kept, mut results) = ([None; 2], Vec::new());
    for (side, kept) in kept.iter_mut().enumerate() {
        let mut read = || bench.bytes_in_use().map(|bytes| *kept = own(bytes, side));
        let (loss, grad) = pass(side == 0, &mut read)?;
        results.push([loss.try_into_vec_as::<f32>()?, grad.try_into_vec_as()?].concat());
    }
    let is_close =
        |(ours, theirs): (&f32, &f32)| (ours - theirs).abs() <= 1e-3 * theirs.abs() + 1e-6;
    ensure!(
        results[0].iter().zip(&results[1]).all(is_close),
        "our results are not those of Burn's loss in f32"
    );

    let share = |[ours, theirs]: [Option<u64>; 2]| Some(rounded(ours? as f64 / theirs? as f64));
    let bytes_per_ms = 3.0 * inputs[0] as f64 / ours_time.ms();
    Ok(json!({
        "ours_ms": ours_time.ms(),
        "baseline_ms": baseline_time.ms(),
        "speedup": ours_time.speedup_over(&baseline_time),
        "launches": bench.launches(&mut ours)?,
        "baseline_launches": bench.launches(&mut baseline)?,
        "kept_bytes": kept[0],
        "baseline_kept_bytes": kept[1],
        "kept_over_baseline": share(kept),
        "peak_bytes": peaks[0],
        "baseline_peak_bytes": peaks[1],
        "peak_over_baseline": share(peaks),
        "bandwidth_fraction": rounded(bytes_per_ms / bench.copy_bytes_per_ms()?),
    }))
}
