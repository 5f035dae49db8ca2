//! Moves float vectors among the ranks: through NCCL on CUDA, and else through the host and MPI.
//!
//! Each rank first does all that can fail for it alone. Then they meet, and only then does anything travel.

use std::sync::PoisonError;

use burn::backend::Dispatch;
use burn::backend::ops::FloatTensorOps;
use burn::tensor::{DType, Device, Shape, Tensor};

use super::{Call, World};
use crate::device::extension;
use crate::device::nccl::{Communicator, Lent, Route, Transfer};
use crate::device::queue::verify;
use crate::error::{Error, Result};
use crate::params::flat::Place;
use crate::step::buckets::{BUCKET_ELEMENTS, Mean};
use crate::step::portable::{Array, write_mean};

impl World {
    fn when_all_ready<T>(&self, own: Result<T>) -> Result<T> {
        self.agree(Call::Transfer, own.as_ref().map(drop).map_err(Error::clone))?;
        own
    }

    /// A vector that has arrived, once every rank is sure to have found the memory for it.
    pub(in crate::distributed) fn confirmed(&self, vector: Tensor<1>) -> Result<Tensor<1>> {
        let written = verify(vec![vector.clone().into_dispatch()], &vector.device());
        self.when_all_ready(written.map(|()| vector).map_err(Error::from))
    }

    /// `own` goes into a new vector.
    fn through_nccl(
        &self,
        nccl: &Communicator,
        transfer: Transfer,
        own: Result<Tensor<1>>,
    ) -> Result<Tensor<1>> {
        let lend = |own: Tensor<1>| {
            let target = blank(
                transfer.size_after(own.dims()[0], self.size()),
                own.dtype(),
                &own.device(),
            );
            Ok(([Lent::of(&own)?, Lent::of(&target)?], target))
        };
        let (buffers, target) = self.when_all_ready(own.and_then(lend))?;
        let moved = self.link().blocking("NCCL", || {
            nccl.transfer(transfer, &buffers, self.rank(), self.size())
        });
        moved.map(|()| target).map_err(Error::job)
    }

    /// NCCL connects two GPUs, and takes memory for that, when they first meet in a kind of transfer. A bad network or a small
    /// `/dev/shm` should show now, and not at the first step's peak of memory.
    pub(super) fn try_transfers(&self) -> Result<()> {
        let Some(nccl) = &self.0.nccl else {
            return Ok(());
        };
        let tried = |transfer, own| self.through_nccl(nccl, transfer, Ok(own));
        // NCCL chooses its algorithm and its number of channels by the size.
        for len in [1, BUCKET_ELEMENTS] {
            let slice = len.div_ceil(self.size()).next_multiple_of(Place::ALIGN);
            let slices = |count: usize| blank(count * slice, DType::F16, &self.0.device);
            for route in self
                .0
                .routes
                .stages
                .iter()
                .flat_map(|stage| [&stage.inward, &stage.outward])
            {
                tried(Transfer::Along(route), slices(route.slices_before()))?;
            }
            tried(Transfer::AllGather, slices(1))?;
            tried(Transfer::Broadcast(0), slices(self.size()))?;
        }
        self.0.device.memory_cleanup();
        Ok(())
    }

    /// The vectors of all ranks, one after another.
    pub(in crate::distributed) fn concatenate(&self, own: Result<Tensor<1>>) -> Result<Tensor<1>> {
        if let Some(nccl) = &self.0.nccl {
            return self.through_nccl(nccl, Transfer::AllGather, own);
        }
        let (own, device) = self.when_all_ready(own.and_then(download))?;
        let room = zeros(own.len() * self.size(), own.dtype);
        let [_, all] = self.link().all_gather(own, room).map_err(Error::job)?;
        Ok(upload(all, &device))
    }

    /// The vector as `root` has it.
    pub(in crate::distributed) fn broadcast(
        &self,
        own: Result<Tensor<1>>,
        root: usize,
    ) -> Result<Tensor<1>> {
        if let Some(nccl) = &self.0.nccl {
            return self.through_nccl(nccl, Transfer::Broadcast(root), own);
        }
        let (own, device) = self.when_all_ready(own.and_then(download))?;
        Ok(upload(
            self.link().broadcast(own, root).map_err(Error::job)?,
            &device,
        ))
    }

    /// The sum of the ranks' buckets with these `weights`: the `whole` of it, or only this rank's slice.
    ///
    /// It follows the [routes](super::routes). Each sum is computed in f32, and by one rank alone.
    pub(in crate::distributed) fn mean(
        &self,
        own: Result<Tensor<1>>,
        weights: &[f32],
        whole: bool,
    ) -> Result<Tensor<1>> {
        let stages = &self.0.routes.stages;
        if let Some(nccl) = &self.0.nccl {
            let mut mean = own;
            for stage in stages {
                let terms = self.through_nccl(nccl, Transfer::Along(&stage.inward), mean)?;
                let sum = extension::run(
                    Mean {
                        weights: stage.weights(weights),
                    },
                    vec![terms.into_dispatch()],
                );
                mean = sum
                    .map(|mut it| Tensor::from_dispatch(it.remove(0)))
                    .map_err(Error::from);
            }
            return if whole {
                self.spread(mean)
            } else {
                self.when_all_ready(mean)
            };
        }
        let (mut mean, device) = self.when_all_ready(own.and_then(download))?;
        for stage in stages {
            let (terms, weights) = (self.along(&stage.inward, mean)?, stage.weights(weights));
            mean = self.room(terms.len() / weights.len(), terms.dtype);
            write_mean(&terms, &weights, mean.bytes_mut());
            self.keep(terms);
        }
        Ok(upload(
            if whole { self.outward(mean)? } else { mean },
            &device,
        ))
    }

    /// The bucket of which each rank has its `own` slice.
    pub(in crate::distributed) fn spread(&self, own: Result<Tensor<1>>) -> Result<Tensor<1>> {
        match (&self.0.nccl, &self.0.routes.stages[..]) {
            (Some(_), [_]) => self.concatenate(own),
            (Some(nccl), stages) => {
                let mut whole = own;
                for stage in stages.iter().rev() {
                    whole = Ok(self.through_nccl(nccl, Transfer::Along(&stage.outward), whole)?);
                }
                whole
            }
            (None, _) => {
                let (own, device) = self.when_all_ready(own.and_then(download))?;
                Ok(upload(self.outward(own)?, &device))
            }
        }
    }

    /// As [`spread`](Self::spread), for values that are on the host, and stay there.
    pub(in crate::distributed) fn spread_from_host(&self, values: &[f32]) -> Result<Array> {
        let mut own = self.when_all_ready(Ok(zeros(values.len(), DType::F32)))?;
        own.floats_mut().copy_from_slice(values);
        self.outward(own)
    }

    fn outward(&self, own: Array) -> Result<Array> {
        let mut stages = self.0.routes.stages.iter().rev();
        stages.try_fold(own, |own, stage| self.along(&stage.outward, own))
    }

    /// Through MPI.
    fn along(&self, route: &Route, own: Array) -> Result<Array> {
        let room = self.room(route.size_after(own.len()), own.dtype);
        let [sent, arrived] = self.link().exchange(route, own, room).map_err(Error::job)?;
        self.keep(sent);
        Ok(arrived)
    }

    /// A vector with any values, in the smallest spare buffer that has room for it and is at most twice as large.
    fn room(&self, len: usize, dtype: DType) -> Array {
        let mut spare = self.0.spare.lock().unwrap_or_else(PoisonError::into_inner);
        let needed = len * dtype.size();
        let fitting =
            (0..spare.len()).filter(|at| (needed..=2 * needed).contains(&spare[*at].capacity()));
        let best = fitting.min_by_key(|at| spare[*at].capacity());
        Array::recycled(best.map(|at| spare.remove(at)), len, dtype)
    }

    /// Makes `used` a spare buffer, in place of the oldest.
    fn keep(&self, used: Array) {
        const SPARES: usize = 4;
        let mut spare = self.0.spare.lock().unwrap_or_else(PoisonError::into_inner);
        spare.insert(0, used);
        spare.truncate(SPARES);
    }
}

/// `Tensor::empty` would fix the device's default types, which the program may not have chosen yet.
fn blank(len: usize, dtype: DType, device: &Device) -> Tensor<1> {
    let device = device.clone().without_autodiff();
    Tensor::from_dispatch(Dispatch::float_empty(
        Shape::new([len]),
        device.as_dispatch(),
        dtype.into(),
    ))
}

fn zeros(len: usize, dtype: DType) -> Array {
    Array::zeros(Shape::new([len]), dtype)
}

fn download(vector: Tensor<1>) -> Result<(Array, Device)> {
    let device = vector.device();
    Ok((Array::of(vector.into_dispatch())?, device))
}

fn upload(values: Array, device: &Device) -> Tensor<1> {
    Tensor::from_dispatch(values.into_tensor(device))
}
