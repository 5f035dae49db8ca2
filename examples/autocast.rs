//! Autocast, for a model that cannot run wholly in half. Copy this file to start a program of your own. It needs the feature `serve`.
//!
//! An LSTM learns to continue waves of several frequencies. The module stays in f32, and the device picks a type for each
//! operation: half for products, and f32 for sums. The comments that begin with "AMP" mark what differs from an f32 program.

use burn::nn::loss::{MseLoss, Reduction};
use burn::nn::{Linear, LinearConfig, Lstm, LstmConfig};
use burn::prelude::*;
use burn_amp::{
    Autocast, BackendChoice, DeviceSet, FusedAdamConfig, LossScalerConfig, MixedPrecisionConfig,
    Precision,
};

const STEPS: usize = 120;
const BATCH: usize = 32;
/// The values that the network sees of each wave.
const LENGTH: usize = 6;
const WIDTH: usize = 16;

#[derive(Module, Debug)]
struct Net {
    lstm: Lstm,
    head: Linear,
}

impl Net {
    fn new(device: &Device) -> Self {
        Self {
            lstm: LstmConfig::new(1, WIDTH, true).init(device),
            head: LinearConfig::new(WIDTH, 1).init(device),
        }
    }

    /// From `[batch, length, 1]` to the next value of each wave.
    fn forward(&self, waves: Tensor<3>) -> Tensor<2> {
        let (_, last) = self.lstm.forward(waves, None);
        self.head.forward(last.hidden)
    }

    fn loss(&self, number: usize, device: &Device) -> Tensor<1> {
        let (waves, next) = batch(number, device);
        MseLoss::new().forward(self.forward(waves), next, Reduction::Mean)
    }
}

/// The waves of the batch with this number, and how each goes on.
fn batch(number: usize, device: &Device) -> (Tensor<3>, Tensor<2>) {
    let mut values = Vec::new();
    for sample in number * BATCH..(number + 1) * BATCH {
        let frequency = 0.3 + 0.5 * (sample as f64 * 0.618_034).fract();
        let wave = (0..=LENGTH).map(|time| (sample as f64 + frequency * time as f64).sin());
        values.extend(wave.map(|value| value as f32));
    }
    let all = Tensor::<2>::from_data(TensorData::new(values, [BATCH, LENGTH + 1]), device);
    let seen = all.clone().narrow(1, 0, LENGTH).unsqueeze_dim(2);
    (seen, all.narrow(1, LENGTH, 1))
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let plain = DeviceSet::find(BackendChoice::Auto)?.first()?;
    // AMP: this device computes on the plain one, and casts by itself.
    let device = plain.amp(Precision::F16)?.autodiff();
    device.seed(0);

    // AMP: here the wrapper only scales the loss, since the module stays in f32.
    let scaler = LossScalerConfig::new().with_init_scale(1024.0);
    let config = MixedPrecisionConfig::new(Precision::F16).with_scaler(scaler);
    let mut model = config.init(Net::new(&device))?;
    let mut optim = FusedAdamConfig::new().init();

    for step in 1..=STEPS {
        // AMP: there is no cast, neither of the input nor of the loss.
        let loss = model.loss(step, &device);
        let grads = model.backward(loss.clone());
        model.step(&mut optim, 0.02, grads)?;

        if step % 30 == 0 {
            let (loss, scale) = (loss.into_scalar::<f32>(), model.report()?.scale());
            println!("step {step}: loss {loss:.4}, loss scale {scale}");
        }
    }

    // AMP: on the plain device, the trained module runs in f32.
    let net: Net = model.finish()?.valid().fork(&plain);
    println!("test loss {:.4}", net.loss(0, &plain).into_scalar::<f32>());
    Ok(())
}
