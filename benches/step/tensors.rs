//! A model that is only weights, and our step on it.

use anyhow::Result;
use burn::module::{Module, Param};
use burn::optim::GradientsParams;
use burn::tensor::{DType, Device, Distribution, Shape, Tensor};
use burn_amp::{
    FusedAdamWConfig, FusedOptimizer, LossScalerConfig, MixedPrecision, MixedPrecisionConfig,
    Precision,
};

use super::shapes::Shapes;

pub const SCALE: f32 = 1024.0;
pub const LEARNING_RATE: f64 = 1e-3;

/// Tensors of three ranks: a model's weights, or their gradients.
#[derive(Module, Debug, Default)]
pub struct Tensors {
    pub vectors: Vec<Param<Tensor<1>>>,
    pub matrices: Vec<Param<Tensor<2>>>,
    pub kernels: Vec<Param<Tensor<4>>>,
}

/// Runs `$body` on each pair of tensors of two [`Tensors`].
macro_rules! for_pairs {
    (($a:ident, $b:ident) in ($first:expr, $second:expr) $body:block) => {
        for ($a, $b) in $first.vectors.iter().zip(&$second.vectors) $body
        for ($a, $b) in $first.matrices.iter().zip(&$second.matrices) $body
        for ($a, $b) in $first.kernels.iter().zip(&$second.kernels) $body
    };
}
pub(super) use for_pairs;

impl Tensors {
    pub fn random(shapes: &Shapes, seed: u64, dtype: DType, device: &Device) -> Self {
        fn one<const D: usize>(shape: &[usize], dtype: DType, device: &Device) -> Param<Tensor<D>> {
            // Made flat, since CUDA would pad the rows.
            let elements = [shape.iter().product::<usize>()];
            let values = Tensor::<1>::random(elements, Distribution::Uniform(-1.0, 1.0), device);
            Param::from_tensor(values.cast(dtype).reshape::<D, _>(Shape::from(shape)))
        }
        device.seed(seed);
        let mut all = Self::default();
        for shape in shapes {
            match shape.len() {
                1 => all.vectors.push(one(shape, dtype, device)),
                2 => all.matrices.push(one(shape, dtype, device)),
                _ => all.kernels.push(one(shape, dtype, device)),
            }
        }
        all
    }

    /// The layout in which Burn's GPU backends return the gradient of a convolution's weight.
    pub fn channels_last(mut self) -> Self {
        for kernel in &mut self.kernels {
            let stored = kernel.val().permute([0, 2, 3, 1]);
            let stored = stored.clone().flatten::<1>(0, 3).reshape(stored.dims());
            *kernel = Param::from_tensor(stored.permute([0, 3, 1, 2]));
        }
        self
    }

    pub fn as_gradients_of(&self, model: &Tensors) -> GradientsParams {
        let mut grads = GradientsParams::new();
        for_pairs!((param, grad) in (model, self) {
            grads.register(param.id, grad.val());
        });
        grads
    }
}

/// The sum over the tensors of their largest difference. NaN if any value is.
pub fn distance(first: &Tensors, second: &Tensors) -> Result<f32> {
    let mut parts = Vec::new();
    for_pairs!((a, b) in (first, second) {
        let difference = (a.val().inner() - b.val().inner()).abs();
        parts.push(difference.clone().max() + difference.sum() * f32::MIN_POSITIVE);
    });
    Ok(Tensor::cat(parts, 0).sum().try_into_scalar()?)
}

pub struct Ours {
    pub model: MixedPrecision<Tensors>,
    optim: FusedOptimizer,
    loss: Tensor<1>,
}

impl Ours {
    pub fn new(weights: Tensors, device: &Device) -> Result<Self> {
        Self::with_state(weights, device, false)
    }

    pub fn with_state(weights: Tensors, device: &Device, compact: bool) -> Result<Self> {
        let scaler = LossScalerConfig::new().with_init_scale(SCALE);
        let config = MixedPrecisionConfig::new(Precision::F16)
            .with_half_on_cpu(true)
            .with_scaler(scaler);
        Ok(Self {
            model: config.init(weights)?,
            optim: FusedAdamWConfig::new().with_compact_state(compact).init(),
            loss: Tensor::ones([1], &device.clone().inner()),
        })
    }

    /// `scaled` has f16 gradients for the first of the weights, or for all.
    pub fn step(&mut self, scaled: &Tensors) -> Result<()> {
        let (model, loss) = (&mut self.model, self.loss.clone());
        let given = |_| scaled.as_gradients_of(model);
        let grads = model.scaler().backward_with(loss, &**model, given);
        Ok(model.step(&mut self.optim, LEARNING_RATE, grads)?)
    }
}
