//! What autocast's socket costs: a deep model of tiny tensors, whose steps are all host time.

use anyhow::{Result, ensure};
use burn::module::Module;
use burn::nn::{Linear, LinearConfig};
use burn::tensor::activation::relu;
use burn::tensor::{DType, Device, Tensor};
use burn_amp::{
    FusedAdamWConfig, FusedOptimizer, LossScalerConfig, MixedPrecision, MixedPrecisionConfig,
    Precision, Server,
};
use serde_json::{Value, json};

use super::common::{Bench, rounded};

const LAYERS: usize = 100;
const WIDTH: usize = 8;

struct Side {
    model: MixedPrecision<Vec<Linear>>,
    optim: FusedOptimizer,
    device: Device,
}

impl Side {
    fn new(like: &[Linear], device: Device) -> Result<Self> {
        let layers = layers(&device).load_record(like.to_vec().into_record());
        let scaler = LossScalerConfig::new().with_static_scale(1.0);
        let model = MixedPrecisionConfig::new(Precision::F16)
            .with_scaler(scaler)
            .init(layers)?;
        Ok(Self {
            model,
            optim: FusedAdamWConfig::new().init(),
            device,
        })
    }

    fn step(&mut self) -> Result<()> {
        let input = self.model.cast(Tensor::<2>::ones([2, WIDTH], &self.device));
        let output = self
            .model
            .iter()
            .fold(input, |x, layer| relu(layer.forward(x)));
        let grads = self.model.backward(output.cast(DType::F32).mean());
        self.model.step(&mut self.optim, 1e-5, grads)?;
        Ok(self.device.sync()?)
    }
}

fn layers(device: &Device) -> Vec<Linear> {
    (0..LAYERS)
        .map(|_| LinearConfig::new(WIDTH, WIDTH).init(device))
        .collect()
}

/// The wrapper on the device, the same behind a server that casts nothing, and autocast.
pub fn measure(bench: &Bench) -> Result<Value> {
    let (start, served) = (
        layers(&bench.device),
        Server::new([bench.device.clone()]).host()?.remove(0),
    );
    let mut local = Side::new(&start, bench.device.clone())?;
    let mut served = Side::new(&start, served.autodiff())?;
    let mut cast = Side::new(&start, bench.autocast()?)?;
    let [local_time, served_time, cast_time] =
        bench.alternate([&mut || local.step(), &mut || served.step(), &mut || {
            cast.step()
        }])?;
    for side in [&local, &served, &cast] {
        ensure!(
            side.model.report()?.skipped_steps() == 0,
            "a timed step was skipped"
        );
    }
    Ok(json!({
        "layers": LAYERS,
        "ours_ms": local_time.ms(),
        "served_ms": served_time.ms(),
        "autocast_ms": cast_time.ms(),
        "autocast_time_over_ours": local_time.speedup_over(&cast_time),
        "autocast_extra_us_per_layer": rounded((cast_time.ms() - local_time.ms()) * 1e3 / LAYERS as f64),
        "launches": bench.launches(&mut || local.step())?,
        "autocast_launches": bench.launches(&mut || cast.step())?,
    }))
}
