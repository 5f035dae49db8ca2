//! LayerNorm and RmsNorm on a transformer's activations. The baseline is Burn's layer in f32, whatever our type is.

use anyhow::{Result, ensure};
use burn::tensor::{DType, Distribution, Tensor};
use serde_json::{Value, json};

use super::common::{Bench, rounded};
use super::{Layer, agree, forward_backward};

const WIDTH: usize = 768;

pub fn layer_norm(bench: &Bench, dtype: DType) -> Result<Value> {
    let ours = burn_safe_norm::LayerNormConfig::new(WIDTH).init(&bench.device);
    let burns = burn::nn::LayerNormConfig::new(WIDTH).init(&bench.device);
    measure(bench, &|x| ours.forward(x), &|x| burns.forward(x), dtype)
}

pub fn rms_norm(bench: &Bench, dtype: DType) -> Result<Value> {
    let ours = burn_safe_norm::RmsNormConfig::new(WIDTH).init(&bench.device);
    let burns = burn::nn::RmsNormConfig::new(WIDTH).init(&bench.device);
    measure(bench, &|x| ours.forward(x), &|x| burns.forward(x), dtype)
}

fn measure(bench: &Bench, ours: Layer<3>, burns: Layer<3>, dtype: DType) -> Result<Value> {
    let shape = if bench.large {
        [32, 512, WIDTH]
    } else {
        [8, 256, WIDTH]
    };
    bench.device.seed(0);
    let random = |()| Tensor::<3>::random(shape, Distribution::Uniform(-1.0, 1.0), &bench.device);
    let own = [(); 2].map(random).map(|it| it.cast(dtype).detach());
    let wide = own.clone().map(|it| it.cast(DType::F32).detach());
    let pass = |layer: Layer<3>, [input, upstream]: &[Tensor<3>; 2]| {
        forward_backward(layer, input, upstream)
    };
    let mut ours_side = || pass(ours, &own).map(drop);
    let mut baseline = || pass(burns, &wide).map(drop);
    let mut loss_alone = || pass(&|x| x, &own).map(drop);

    let [ours_time, baseline_time, loss_time] =
        bench.alternate([&mut ours_side, &mut baseline, &mut loss_alone])?;
    ensure!(
        agree(pass(ours, &own)?, &pass(burns, &wide)?)?,
        "our results are not those of Burn's layer"
    );
    let kernels = bench.launched(&mut ours_side)?;
    Ok(json!({
        "ours_ms": ours_time.ms(),
        "baseline_ms": baseline_time.ms(),
        "loss_alone_ms": loss_time.ms(),
        "speedup": ours_time.speedup_over(&baseline_time),
        "launches": kernels.iter().filter(|name| name.contains("burn_safe_norm")).count(),
        "launches_with_loss": kernels.len(),
        "baseline_launches_with_loss": bench.launches(&mut baseline)?,
        // Forward reads the input and writes once. Backward reads two tensors and writes once.
        "bandwidth_fraction": rounded(
            (5 * own[0].shape().num_elements() * dtype.size()) as f64 / ours_time.ms() / bench.copy_bytes_per_ms()?
        ),
    }))
}
