//! Mixed precision on one device. Copy this file to start a program of your own.
//!
//! A small network learns to tell three spirals apart. The comments that begin with "AMP" mark what differs from an f32 program.

use std::f32::consts::TAU;

use burn::lr_scheduler::cosine::CosineAnnealingLrSchedulerConfig;
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::gelu;
use burn_amp::{
    BackendChoice, CrossEntropyLossConfig, DeviceSet, FusedAdamWConfig, LossScalerConfig,
    MixedPrecisionConfig, Precision, Schedule,
};

const CLASSES: usize = 3;
const STEPS: usize = 400;
const BATCH: usize = 96;

/// Nothing in the network knows about precision.
#[derive(Module, Debug)]
struct Net {
    hidden: [Linear; 2],
    head: Linear,
}

impl Net {
    fn new(device: &Device) -> Self {
        Self {
            hidden: [2, 64].map(|inputs| LinearConfig::new(inputs, 64).init(device)),
            head: LinearConfig::new(64, CLASSES).init(device),
        }
    }

    fn forward(&self, mut x: Tensor<2>) -> Tensor<2> {
        for layer in &self.hidden {
            x = gelu(layer.forward(x));
        }
        self.head.forward(x)
    }
}

/// The points of the batch with this number, and the spiral that each lies on.
fn batch(number: usize, device: &Device) -> (Tensor<2>, Tensor<1, Int>) {
    let (mut points, mut labels) = (Vec::new(), Vec::new());
    for sample in number * BATCH..(number + 1) * BATCH {
        let class = sample % CLASSES;
        let radius = 0.2 + 2.0 * (sample as f64 * 0.618_034).fract() as f32;
        let angle = 2.0 * radius + TAU * class as f32 / CLASSES as f32;
        points.extend([radius * angle.cos(), radius * angle.sin()]);
        labels.push(class as i32);
    }
    let points = Tensor::from_data(TensorData::new(points, [BATCH, 2]), device);
    (points, Tensor::from_ints(labels.as_slice(), device))
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // AMP: this takes a GPU if there is one, and prepares it for half precision.
    let device = DeviceSet::find(BackendChoice::Auto)?.first()?.autodiff();
    device.seed(0);

    // AMP: the wrapper runs the network in f16, and keeps its weights in f32.
    let scaler = LossScalerConfig::new().with_max_grad_norm(Some(1.0));
    let config = MixedPrecisionConfig::new(Precision::F16).with_scaler(scaler);
    let mut model = config.init(Net::new(&device))?;

    // AMP: a fused optimizer never waits for the GPU, and the schedule ignores skipped steps.
    let mut optim = FusedAdamWConfig::new().init();
    let mut schedule = Schedule::new(CosineAnnealingLrSchedulerConfig::new(0.02, STEPS).init()?);
    let cross_entropy = CrossEntropyLossConfig::new().init(&device);

    for step in 1..=STEPS {
        let (points, labels) = batch(step, &device);
        // AMP: the input is cast to half, and this loss gives f32.
        let loss = cross_entropy.forward(model.forward(model.cast(points)), labels);
        // AMP: `step` skips a bad batch, and returns an error if the run is stuck.
        let grads = model.backward(loss.clone());
        model.step(&mut optim, &mut schedule, grads)?;

        if step % 100 == 0 {
            let (loss, report) = (loss.into_scalar::<f32>(), model.report()?);
            let (scale, skipped) = (report.scale(), report.skipped_steps());
            println!("step {step}: loss {loss:.4}, loss scale {scale}, {skipped} steps skipped");
        }
    }

    // AMP: this is an ordinary f32 module again.
    let net: Net = model.finish()?.valid();
    let (points, labels) = batch(0, &device.inner());
    let hits = net.forward(points).argmax(1).flatten(0, 1).equal(labels);
    println!("accuracy {:.3}", hits.float().mean().into_scalar::<f32>());
    Ok(())
}
