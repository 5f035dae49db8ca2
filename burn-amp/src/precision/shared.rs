//! One backward pass for several wrapped modules.

use burn::module::Module;
use burn::tensor::{Gradients, Tensor};

use super::MixedPrecision;
use crate::dtype::Precision;
use crate::error::Error;
use crate::gradients::{ScaledGradients, ScaledLoss, WithMasters};
use crate::scale::Scaler;
use crate::scaler::LossScaler;

/// A [`MixedPrecision`] or [`Distributed`](crate::Distributed) model of any module, for [`backward_shared`]. It cannot be implemented
/// outside this crate.
pub trait Wrapped {
    #[doc(hidden)]
    fn loss_scaler(&self) -> &LossScaler;

    #[doc(hidden)]
    fn collect(&self, loss: &ScaledLoss, grads: &mut Option<Gradients>) -> ScaledGradients;
}

impl<M: Module> Wrapped for MixedPrecision<M> {
    fn loss_scaler(&self) -> &LossScaler {
        &self.scaler
    }

    fn collect(&self, loss: &ScaledLoss, grads: &mut Option<Gradients>) -> ScaledGradients {
        let grads = loss.collect(&self.working, &mut WithMasters(grads, &self.leaves));
        grads.meant_for(&self.scaler.stepper.scaler)
    }
}

/// Runs one backward pass for a loss that several wrapped modules went into, and returns the
/// gradients of each for its own `step`.
///
/// The pass uses the lowest scale among the f16 modules. Each skips its own step and lowers its own
/// scale. Weights are tied only inside one wrapper: two wrappers train a copy each.
///
#[doc = crate::example::start!()]
/// # let wrap = || MixedPrecisionConfig::new(Precision::F16).init(LinearConfig::new(2, 2).init(&device));
/// # let (mut encoder, mut decoder) = (wrap()?, wrap()?);
/// # let [mut slow, mut fast] = [(); 2].map(|()| FusedSgdConfig::new().init());
/// # let x = Tensor::<2>::ones([1, 2], &device);
/// let loss = decoder.forward(encoder.forward(encoder.cast(x))).mean();
/// let [first, second] = backward_shared(loss, [&encoder, &decoder]);
/// encoder.step(&mut slow, 0.001, first)?;
/// decoder.step(&mut fast, 0.1, second)?;
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
pub fn backward_shared<const D: usize, const N: usize>(
    loss: Tensor<D>,
    modules: [&dyn Wrapped; N],
) -> [ScaledGradients; N] {
    let scalers = modules.map(|module| &module.loss_scaler().stepper.scaler);
    let is_apart = scalers.iter().any(|it| it.device != scalers[0].device);
    let any_f16 = scalers.iter().any(|it| it.precision == Precision::F16);
    let scales = |it: &&&Scaler| !is_apart && (it.precision == Precision::F16) == any_f16;
    let lowest = scalers.iter().filter(scales).map(|scaler| scaler.scale());
    let lowest = lowest.reduce(Tensor::min_pair);
    let apart = || Error::Loss("modules that share a loss must be on one device".into());
    let loss = match lowest.map_or_else(|| Err(apart()), |scale| ScaledLoss::new(loss, scale)) {
        Ok(loss) => loss,
        Err(error) => return modules.map(|_| ScaledGradients::failed(error.clone())),
    };
    let mut grads = loss.backward();
    let parts = modules.map(|module| module.collect(&loss, &mut grads));
    // A head that this loss does not use is not cut off from training.
    let reached_any = parts.iter().any(|part| part.reached_any);
    parts.map(|part| ScaledGradients {
        reached_any,
        ..part
    })
}
