//! One backward pass for several wrapped modules.

use burn::module::Module;
use burn::tensor::{Gradients, Tensor};

use super::MixedPrecision;
use crate::dtype::Precision;
use crate::error::Error;
use crate::sealed::Inside;
use crate::step::ScaledGradients;
use crate::step::{ScaledLoss, WithMasters};

/// A [`MixedPrecision`] wrapper of any module, for [`backward_shared`]. It cannot be implemented
/// outside this crate.
pub trait Wrapped: Member {}

impl<M: Module> Wrapped for MixedPrecision<M> {}

pub trait Member {
    fn precision_and_scale(&self, _: Inside) -> (Precision, Tensor<1>);
    fn collect(&self, loss: &ScaledLoss, grads: &mut Option<Gradients>) -> ScaledGradients;
}

impl<M: Module> Member for MixedPrecision<M> {
    fn precision_and_scale(&self, _: Inside) -> (Precision, Tensor<1>) {
        (self.policy.precision, self.scaler.scale())
    }

    fn collect(&self, loss: &ScaledLoss, grads: &mut Option<Gradients>) -> ScaledGradients {
        loss.collect(&self.working, &mut WithMasters(grads, &self.leaves))
    }
}

/// Runs one backward pass for a loss that several wrapped modules went into, and returns the
/// gradients of each for its own `step`.
///
/// The pass uses the lowest scale among the f16 modules. Each skips its own step and lowers its own
/// scale. Weights are tied only inside one wrapper: two wrappers train a copy each.
///
/// ```
/// # use burn::nn::LinearConfig;
/// # use burn::tensor::Tensor;
/// # use burn_amp::*;
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let device = DeviceSet::find(BackendChoice::Auto)?.first()?.autodiff();
/// # let wrap = || MixedPrecisionConfig::new(Precision::F16).init(LinearConfig::new(2, 2).init(&device));
/// # let (mut encoder, mut decoder) = (wrap()?, wrap()?);
/// # let [mut slow, mut fast] = [(); 2].map(|()| FusedSgdConfig::new().init());
/// # let x = Tensor::<2>::ones([1, 2], &device);
/// let loss = decoder.forward(encoder.forward(encoder.cast(x))).mean();
/// let [first, second] = backward_shared(loss, [&encoder, &decoder]);
/// encoder.step(&mut slow, 0.001, first)?;
/// decoder.step(&mut fast, 0.1, second)?;
/// # Ok(())
/// # }
/// ```
pub fn backward_shared<const D: usize, const N: usize>(
    loss: Tensor<D>,
    modules: [&dyn Wrapped; N],
) -> [ScaledGradients; N] {
    let mut scales = modules
        .map(|module| module.precision_and_scale(Inside))
        .to_vec();
    let apart = scales
        .iter()
        .any(|(_, it)| it.device() != scales[0].1.device());
    if scales
        .iter()
        .any(|(precision, _)| *precision == Precision::F16)
    {
        scales.retain(|(precision, _)| *precision == Precision::F16);
    }
    let lowest = scales
        .into_iter()
        .map(|(_, scale)| scale)
        .filter(|_| !apart);
    let loss = match lowest.reduce(Tensor::min_pair) {
        Some(scale) => ScaledLoss::new(loss, scale),
        None => Err(Error::untrainable(
            "modules that share a loss must be on one device",
        )),
    };
    match loss {
        Ok(loss) => {
            let mut grads = loss.backward();
            let mut parts = modules.map(|module| module.collect(&loss, &mut grads));
            // A head that this loss does not use is not cut off from training.
            let reached_any = parts.iter().any(|part| part.reached_any);
            parts
                .iter_mut()
                .for_each(|part| part.reached_any = reached_any);
            parts
        }
        Err(error) => modules.map(|_| ScaledGradients::failed(error.clone())),
    }
}
