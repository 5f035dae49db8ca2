//! Moves float vectors among the ranks: through NCCL on CUDA, and else through the host and MPI.
//!
//! Each rank first does all that can fail for it alone. Then they meet, and only then does anything travel.

use std::sync::PoisonError;

use burn::tensor::{DType, Device, Shape, Tensor};

use super::{Call, World};
use crate::device::extension;
use crate::device::nccl::{Communicator, Lent, Transfer};
use crate::device::queue::verify;
use crate::error::{Error, Result};
use crate::step::buckets::Mean;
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

    /// `own` goes into a new vector of `len` elements.
    fn through_nccl(
        &self,
        nccl: &Communicator,
        transfer: Transfer,
        own: Result<Tensor<1>>,
        len: impl Fn(usize) -> usize,
    ) -> Result<Tensor<1>> {
        let lend = |own: Tensor<1>| {
            let target = Tensor::empty([len(own.dims()[0])], (&own.device(), own.dtype()));
            Ok(([Lent::of(&own)?, Lent::of(&target)?], target))
        };
        let (buffers, target) = self.when_all_ready(own.and_then(lend))?;
        let moved = self
            .link()
            .blocking("NCCL", || nccl.transfer(transfer, &buffers, self.size()));
        moved.map(|()| target).map_err(Error::job)
    }

    /// The vectors of all ranks, one after another.
    pub(in crate::distributed) fn concatenate(&self, own: Result<Tensor<1>>) -> Result<Tensor<1>> {
        if let Some(nccl) = &self.0.nccl {
            return self.through_nccl(nccl, Transfer::AllGather, own, |len| len * self.size());
        }
        let (own, device) = self.when_all_ready(own.and_then(download))?;
        Ok(upload(self.gathered(own)?, &device))
    }

    fn gathered(&self, own: Array) -> Result<Array> {
        let room = zeros(own.len() * self.size(), own.dtype);
        let [_, all] = self.link().all_gather(own, room).map_err(Error::job)?;
        Ok(all)
    }

    /// The vector as `root` has it.
    pub(in crate::distributed) fn broadcast(
        &self,
        own: Result<Tensor<1>>,
        root: usize,
    ) -> Result<Tensor<1>> {
        if let Some(nccl) = &self.0.nccl {
            return self.through_nccl(nccl, Transfer::Broadcast(root), own, |len| len);
        }
        let (own, device) = self.when_all_ready(own.and_then(download))?;
        Ok(upload(
            self.link().broadcast(own, root).map_err(Error::job)?,
            &device,
        ))
    }

    /// The sum of the ranks' buckets with these `weights`: the `whole` of it, or only this rank's slice.
    ///
    /// Each rank gets its slice of every bucket, and sums those in f32. That sends no more than a ring's all-reduce would, but
    /// no sum is ever in half, and one rank alone computes each value.
    pub(in crate::distributed) fn mean(
        &self,
        own: Result<Tensor<1>>,
        weights: &[f32],
        whole: bool,
    ) -> Result<Tensor<1>> {
        if let Some(nccl) = &self.0.nccl {
            let slices = self.through_nccl(nccl, Transfer::AllToAll, own, |len| len)?;
            let mean = extension::run(
                Mean {
                    weights: weights.to_vec(),
                },
                vec![slices.into_dispatch()],
            );
            let mean = mean
                .map(|mut it| Tensor::from_dispatch(it.remove(0)))
                .map_err(Error::from);
            return if whole {
                self.concatenate(mean)
            } else {
                self.when_all_ready(mean)
            };
        }
        let (own, device) = self.when_all_ready(own.and_then(download))?;
        let mut spare = self.0.spare.lock().unwrap_or_else(PoisonError::into_inner);
        let (len, dtype) = (own.len(), own.dtype);
        let room = Array::recycled(spare[0].take(), len, dtype);
        let [all, slices] = self.link().all_to_all(own, room).map_err(Error::job)?;
        let mut mean = Array::recycled(spare[1].take_if(|_| whole), len / self.size(), dtype);
        write_mean(&slices, weights, mean.bytes_mut());
        spare[0] = Some(slices);
        if !whole {
            return Ok(upload(mean, &device));
        }
        let [mean, all] = self.link().all_gather(mean, all).map_err(Error::job)?;
        spare[1] = Some(mean);
        Ok(upload(all, &device))
    }

    /// As [`concatenate`](Self::concatenate), for values that are on the host, and stay there.
    pub(in crate::distributed) fn concatenate_on_host(&self, values: &[f32]) -> Result<Array> {
        let mut own = self.when_all_ready(Ok(zeros(values.len(), DType::F32)))?;
        own.floats_mut().copy_from_slice(values);
        self.gathered(own)
    }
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
