//! The model on one device.

use std::ops::Deref;

use burn::module::{Module, ParamId};
use burn::tensor::{DType, Device, Tensor};
use burn_amp_core::extension::Tensors;
use burn_amp_core::norms::out_of_turn;

use crate::buckets::{self, Collective, Copies};
use crate::device::ordered;
use crate::device::queue::verify;
use crate::error::Result;
use crate::gradients::{Count, ScaledGradients, ScaledLoss};
use crate::params::walk::Leaves;
use crate::params::{Table, walk};
use crate::precision::MixedPrecision;
use crate::world::share_of;

/// The working copy of the model on one device.
#[derive(Clone, Debug)]
pub struct WorkingCopy<M> {
    module: M,
    scale: Tensor<1>,
    /// With autodiff.
    device: Device,
}

impl<M: Module> WorkingCopy<M> {
    /// The model's own, on `device`, which is the model's.
    pub fn at_home(model: &MixedPrecision<M>, device: Device) -> Self {
        let (module, scale) = (M::clone(model), model.scaler().scale());
        Self {
            module,
            scale,
            device,
        }
    }

    /// A copy on each device of `route` but the first, with the autodiff of `home`.
    pub fn place(model: &MixedPrecision<M>, home: &Device, route: &Copies) -> Result<Vec<Self>> {
        let unplaced = |device: &Device| Self {
            module: walk::with_own_states::<M>(model),
            scale: model.scaler().scale(),
            device: device.clone().with_autodiff_context_from(home),
        };
        let mut copies: Vec<_> = route.0[1..].iter().map(unplaced).collect();
        if !copies.is_empty() {
            Self::update(&mut copies, model, |_| true, route)?;
        }
        // This moves whatever is not a float parameter.
        let fork = |copy: Self| Self {
            module: ordered::fork(copy.module, &copy.device),
            ..copy
        };
        Ok(copies.into_iter().map(fork).collect())
    }

    /// Waits until Burn has launched what this thread has queued for the device, and not for the device.
    fn flush(&self) {
        _ = verify(
            vec![self.scale.clone().into_dispatch()],
            &self.scale.device(),
        );
    }

    /// Its running states with these ids, as its latest batches have left them.
    pub fn states(&self, ids: &[ParamId]) -> Tensors {
        if ids.is_empty() {
            return Vec::new();
        }
        // `valid` takes in the updates that are still pending.
        let mut values = walk::values(&self.module.valid());
        ids.iter().filter_map(|id| values.remove(id)).collect()
    }

    /// Gives `copies` the model's scale, and its `wanted` float parameters.
    pub fn update(
        copies: &mut [Self],
        model: &MixedPrecision<M>,
        wanted: impl Fn(ParamId) -> bool,
        collective: &dyn Collective,
    ) -> Result<()> {
        let (table, values) = (Table::of(&**model), walk::values(&**model));
        let floats = table.params.iter().filter(|param| param.dtype.is_float());
        let sent = floats.filter(|param| param.elements() > 0 && wanted(param.id));
        let ids: Vec<_> = sent.map(|param| param.id).collect();
        let mut tensors: Vec<_> = ids.iter().map(|id| values[id].clone()).collect();
        tensors.push(model.scaler().scale().into_dispatch());
        let received = buckets::broadcast(collective, tensors, 0)?.into_iter();
        for (copy, mut values) in copies.iter_mut().zip(received.skip(1)) {
            copy.scale = Tensor::from_dispatch(values.remove(ids.len()));
            // Burn's BatchNorm keeps a pending update for every thread that has run it, until this.
            let _ = copy.module.valid();
            let values = ids.iter().copied().zip(values).collect();
            copy.module = walk::replace(copy.module.clone(), &values);
        }
        Ok(())
    }
}

/// One device's part in a step of [`DataParallel`](crate::DataParallel). It dereferences to the module
/// on that device.
#[derive(Debug)]
pub struct Replica<M> {
    rank: usize,
    /// The replicas of this process.
    count: usize,
    copy: WorkingCopy<M>,
    masters: Leaves,
    dtype: DType,
    /// See [`Count::divisor`].
    pub(crate) divisor: usize,
    pub(crate) grads: ScaledGradients,
}

impl<M: Module> Replica<M> {
    pub(super) fn new(
        rank: usize,
        count: usize,
        copy: WorkingCopy<M>,
        model: &MixedPrecision<M>,
        divisor: usize,
    ) -> Self {
        let (masters, dtype) = (model.leaves.clone(), model.stored_dtype());
        let grads = ScaledGradients::default();
        Self {
            rank,
            count,
            copy,
            masters,
            dtype,
            divisor,
            grads,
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

    /// Its part of this process's `batch`, as [`World::share`](crate::World::share) gives a rank's.
    pub fn share<'a, T>(&self, batch: &'a [T]) -> &'a [T] {
        share_of(batch, self.rank, self.count)
    }

    /// As [`MixedPrecision::cast`].
    pub fn cast<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        input.cast(self.dtype)
    }

    /// Runs the backward pass for `loss`, which is the mean over `samples` samples. Call it once for
    /// each micro-batch. With no samples the loss is ignored, but the other replicas' gradients still flow through any shared norm.
    ///
    /// # Errors
    ///
    /// As [`ScaledGradients::accumulate`].
    pub fn backward<const D: usize>(&mut self, loss: Tensor<D>, samples: usize) -> Result<()> {
        let (copy, count) = (&self.copy, Count::new(samples, self.divisor));
        let backward =
            || ScaledLoss::gradients(loss, copy.scale.clone(), count, &copy.module, &self.masters);
        self.grads
            .accumulate(out_of_turn(|| copy.flush(), backward))
    }

    pub(super) fn flush(&self) {
        self.copy.flush();
    }

    #[cfg(feature = "kernels")]
    pub(crate) fn is_alone(&self) -> bool {
        self.count == 1
    }

    #[cfg(feature = "kernels")]
    pub(crate) fn scale(&self) -> Tensor<1> {
        self.copy.scale.clone()
    }

    /// The same replica with another module and scale, and no gradients yet.
    #[cfg(feature = "kernels")]
    pub(crate) fn with(&self, module: M, scale: Tensor<1>) -> Self {
        let device = self.copy.device.clone();
        Self {
            copy: WorkingCopy {
                module,
                scale,
                device,
            },
            masters: Leaves::default(),
            grads: ScaledGradients::default(),
            ..*self
        }
    }
}

impl<M> Deref for Replica<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.copy.module
    }
}
