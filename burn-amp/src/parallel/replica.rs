use std::ops::Deref;

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::module::{Module, ParamId};
use burn::tensor::{DType, Device, Tensor};

use crate::device::ordered;
use crate::error::Result;
use crate::params::walk;
use crate::params::walk::Leaves;
use crate::precision::MixedPrecision;
use crate::step::ScaledGradients;
use crate::step::buckets::Packed;
use crate::step::{ScaledLoss, WithMasters};

/// The working copy of the model on one device.
#[derive(Clone, Debug)]
pub struct Placed<M> {
    pub module: M,
    pub scale: Tensor<1>,
    /// With autodiff.
    pub device: Device,
}

impl<M: Module> Placed<M> {
    pub fn of(model: &MixedPrecision<M>, device: Device) -> Result<Self> {
        let module = walk::with_own_states::<M>(model);
        let (mut ids, mut values) = (Vec::new(), Vec::new());
        walk::visit(&module, &mut |id, _: &str, value: DispatchTensor| {
            if value.dtype().is_float() && value.shape().num_elements() > 0 {
                ids.push(id);
                values.push(value);
            }
        });
        let scale = model.scaler().scale();
        values.push(scale.clone().into_dispatch());

        let mut copy = Self {
            module,
            scale,
            device,
        };
        copy.receive(&ids, &Packed::new(values)?.to_device(&copy.plain_device())?)?;
        // This moves whatever is not a float parameter.
        copy.module = ordered::fork(copy.module, &copy.device);
        Ok(copy)
    }

    pub fn plain_device(&self) -> Device {
        self.device.clone().without_autodiff()
    }

    /// Takes the values of `ids`, and then the scale. They are on its device.
    pub fn receive(&mut self, ids: &[ParamId], packed: &Packed) -> Result<()> {
        let mut values = packed.unpack()?;
        if let Some(scale) = values.pop() {
            self.scale = Tensor::from_dispatch(scale);
        }
        // Burn's BatchNorm keeps a pending update for every thread that has run it, until this.
        let _ = self.module.valid();
        let values = ids.iter().copied().zip(values).collect();
        self.module = walk::replace(self.module.clone(), &values);
        Ok(())
    }
}

/// One device's part in a step of [`DataParallel`](crate::DataParallel). It dereferences to the module
/// on that device.
#[derive(Debug)]
pub struct Replica<M> {
    rank: usize,
    copy: Placed<M>,
    masters: Leaves,
    dtype: DType,
    /// The samples of the whole step.
    total: usize,
    samples: usize,
    grads: ScaledGradients,
}

impl<M: Module> Replica<M> {
    pub(super) fn new(
        rank: usize,
        copy: Placed<M>,
        masters: Leaves,
        dtype: DType,
        total: usize,
    ) -> Self {
        Self {
            rank,
            copy,
            masters,
            dtype,
            total,
            samples: 0,
            grads: ScaledGradients::default(),
        }
    }

    /// Its device's place in the list, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Its device, with autodiff.
    pub fn device(&self) -> &Device {
        &self.copy.device
    }

    /// As [`MixedPrecision::cast`].
    pub fn cast<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        input.cast(self.dtype)
    }

    /// Runs the backward pass for `loss`, which is the mean over `samples` samples. Call it once for
    /// each micro-batch. With no samples the loss is ignored.
    ///
    /// # Errors
    ///
    /// As [`ScaledGradients::accumulate`].
    pub fn backward<const D: usize>(&mut self, loss: Tensor<D>, samples: usize) -> Result<()> {
        if samples == 0 {
            return Ok(());
        }
        // Weighing afterwards would be too late for a layer that mixes the replicas' gradients.
        let mut loss = ScaledLoss::widened(loss);
        if samples != self.total {
            loss = loss * (samples as f64 / self.total as f64);
        }
        let loss = ScaledLoss::new(loss, self.copy.scale.clone())?;
        let grads = loss.collect(
            &self.copy.module,
            &mut WithMasters(&mut loss.backward(), &self.masters),
        );
        self.grads.accumulate(grads)?;
        self.samples += samples;
        Ok(())
    }

    pub(super) fn samples(&self) -> usize {
        self.samples
    }

    pub(super) fn into_grads(self) -> ScaledGradients {
        self.grads
    }
}

impl<M> Deref for Replica<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.copy.module
    }
}
