//! Gradients that can be read and edited.

use burn::backend::TensorMetadata;
use burn::module::Param;
use burn::tensor::{DType, Tensor};

use super::scaled::{Count, ScaledGradients};
use crate::device::tensor::device_of;
use crate::error::{Error, Result};

impl ScaledGradients {
    /// The true gradients in f32, to read or edit before the step. In one process this does not wait for the device.
    ///
    /// Those of a [`Distributed`](crate::Distributed) model become the mean over all ranks, so every rank that has samples must
    /// call it.
    ///
    /// # Errors
    ///
    /// If the backward pass was given a loss or a module that cannot be trained, or another rank makes another call.
    #[doc(alias = "unscale_")]
    pub fn unscale(mut self) -> Result<UnscaledGradients> {
        // Without samples of its own, this rank has only a term of the others' sum.
        let excess = match self.count {
            Some(count) if count.samples == 0 => 1.0 / count.divisor.max(1) as f64,
            _ => self.excess(),
        };
        let own = self.check_fault().and_then(|()| self.divide(excess));
        self.count = self.count.map(|it| Count::new(it.samples, it.samples));
        match self.ranks.take() {
            Some(ranks) => ranks.average(&mut self, own)?,
            None => own?,
        }
        Ok(UnscaledGradients(self))
    }
}

/// Gradients in f32 at their true size, before any clipping. `step` takes them as well.
#[derive(Clone, Debug)]
#[must_use = "gradients do nothing until they are passed to `step`"]
pub struct UnscaledGradients(ScaledGradients);

impl UnscaledGradients {
    /// The gradient of `param`, if it has one. On a step that overflows it is not finite.
    pub fn get<const D: usize>(&self, param: &Param<Tensor<D>>) -> Option<Tensor<D>> {
        let entry = self.0.own().find(|it| it.param.id == param.id)?;
        let grad = entry.grad.clone().filter(|grad| grad.rank() == D)?;
        Some(Tensor::from_dispatch(grad))
    }

    /// Replaces the gradient of `param`. The step is skipped if either the old or the new one is not
    /// finite.
    ///
    /// # Errors
    ///
    /// If `param` has no gradient here, or `grad` has another shape or device.
    pub fn replace<const D: usize>(
        &mut self,
        param: &Param<Tensor<D>>,
        grad: Tensor<D>,
    ) -> Result<()> {
        let mut own = self.0.entries.iter_mut().filter(|it| !it.is_foreign);
        let entry = own.find(|it| it.param.id == param.id);
        let Some((old, entry)) = entry.and_then(|entry| Some((entry.grad.clone()?, entry))) else {
            let id = param.id.to_string();
            return Err(Error::parameter(&id, "has no gradient to replace"));
        };
        let grad = grad.inner().cast(DType::F32).into_dispatch();
        entry.param.expect_shape(&grad.shape())?;
        if device_of(&grad) != device_of(&old) {
            let problem = "was given a gradient on another device";
            return Err(Error::parameter(entry.param.path(), problem));
        }
        entry.replaced.push(old);
        entry.grad = Some(grad);
        Ok(())
    }
}

impl From<UnscaledGradients> for ScaledGradients {
    fn from(unscaled: UnscaledGradients) -> Self {
        unscaled.0
    }
}
