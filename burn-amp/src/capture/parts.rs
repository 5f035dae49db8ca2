//! The micro-batches of a step, and what is done with them whether or not that is recorded.

use burn::backend::TensorMetadata;
use burn::module::Module;
use burn::tensor::{DType, Device, Tensor};
use burn_amp_core::extension::Tensors;

use super::batch::{Batch, contents};
use crate::device::tensor::device_of;
use crate::error::{Error, Result};
use crate::gradients::ScaledGradients;
use crate::optim::any::AmpOptimizer;
use crate::parallel::{DataParallel, Replica};
use crate::scale::AmpLearningRate;

pub const MOST_SHAPES: usize = 4;

pub type LossOf<'a, M, B> = dyn Fn(&Replica<M>, B) -> Tensor<1> + Send + Sync + 'a;

#[derive(Clone)]
pub struct Part<B> {
    pub batch: B,
    pub samples: usize,
    /// See [`Count::divisor`](crate::gradients::Count::divisor).
    pub divisor: usize,
}

pub struct Dealt<B> {
    /// For each device.
    pub parts: Vec<Vec<Part<B>>>,
    /// The tensors of those.
    pub tensors: Vec<Tensors>,
    pub samples: usize,
    /// If all parts have one.
    pub divisor: Option<usize>,
    /// All that a graph depends on: how the tensors are grouped and counted, and their shapes and types.
    #[cfg_attr(not(feature = "kernels"), allow(dead_code))]
    pub shape: BatchShape,
}

pub type BatchShape = (Vec<usize>, Vec<DType>);

impl<B: Batch> Dealt<B> {
    /// Waits for the other ranks, as the driver's `backward` would.
    pub fn new<M: Module>(
        parts: impl IntoIterator<Item = (B, usize)>,
        model: &DataParallel<M>,
        pools_counts: bool,
    ) -> Result<Self> {
        let (parts, devices) = (Vec::from_iter(parts), model.devices.len());
        let samples = parts.iter().map(|part| part.1).sum();
        let mut dealt = Self {
            parts: vec![Vec::new(); devices],
            tensors: vec![Vec::new(); devices],
            samples,
            divisor: pools_counts.then(|| model.divisor(samples)).transpose()?,
            shape: BatchShape::default(),
        };
        for ((batch, samples), device) in parts.into_iter().zip((0..devices).cycle()) {
            let divisor = dealt.divisor.map_or_else(|| model.divisor(samples), Ok)?;
            let (found, (numbers, types)) = (contents(&batch), &mut dealt.shape);
            numbers.extend([samples, divisor].into_iter().chain(found.marks));
            for tensor in &found.tensors {
                numbers.extend(tensor.shape().iter());
                types.push(tensor.dtype());
            }
            dealt.tensors[device].extend(found.tensors);
            dealt.parts[device].push(Part {
                batch,
                samples,
                divisor,
            });
        }
        Ok(dealt)
    }

    /// Whether every device has parts, and none of those is empty.
    #[cfg(feature = "kernels")]
    pub fn is_full(&self) -> bool {
        let have_samples =
            |parts: &Vec<Part<B>>| !parts.is_empty() && parts.iter().all(|it| it.samples > 0);
        let mut tensors = self.tensors.iter().flatten();
        self.parts.iter().all(have_samples) && tensors.all(|it| it.shape().num_elements() > 0)
    }

    pub fn check_devices(&self, devices: &[Device]) -> Result<()> {
        for (tensors, device) in self.tensors.iter().zip(devices) {
            if let Some(other) = tensors.iter().map(device_of).find(|it| it != device) {
                let problem = format!(
                    "a tensor of the batch is on {other:?}, but its part is dealt to {device:?}"
                );
                return Err(Error::Mismatch(problem));
            }
            if tensors
                .iter()
                .any(|it| matches!(it.dtype(), DType::QFloat(_)))
            {
                return Err(Error::Mismatch(
                    "a tensor of the batch is quantized. Call `dequantize` on it".into(),
                ));
            }
        }
        Ok(())
    }
}

/// The forward and backward passes of one device.
pub fn run<M: Module, B>(
    replica: &mut Replica<M>,
    parts: Vec<Part<B>>,
    loss_of: &LossOf<M, B>,
) -> Result<()> {
    for part in parts {
        let loss = loss_of(replica, part.batch);
        replica.divisor = part.divisor;
        replica.backward(loss, part.samples)?;
    }
    Ok(())
}

/// The rest of the step. The other ranks wait in theirs, and so learn there that this one's passes have failed.
pub fn step<M: Module>(
    model: &mut DataParallel<M>,
    optim: &mut impl AmpOptimizer,
    lr: impl AmpLearningRate,
    grads: Result<ScaledGradients>,
) -> Result<()> {
    match grads {
        Err(error) if model.world.ranks.is_none() => Err(error),
        grads => model.step(optim, lr, grads.unwrap_or_else(ScaledGradients::failed)),
    }
}
