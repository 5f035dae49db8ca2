//! Collectives among processes, through the host and MPI.
//!
//! Each rank first does all that can fail for it alone. Then they meet, and only then does anything travel. A sum follows the
//! [routes](super::routes), and each of its parts is computed by one rank alone.

use std::sync::{Arc, Mutex};

use burn::tensor::{DType, Device, Shape, Tensor};
use burn_amp_core::lock;

use super::rendezvous::Rendezvous;
use super::routes::Routes;
use crate::buckets::{Collective, Vectors};
use crate::device::queue::verify;
use crate::device::route::Route;
use crate::error::{Error, Result};
use crate::ops::portable::{Array, write_mean};

pub struct Mpi {
    pub(super) ranks: Arc<Rendezvous>,
    pub(super) routes: Routes,
    /// Buffers that are kept, since fresh memory takes longer to touch than to send.
    spares: Mutex<Vec<Array>>,
}

impl Collective for Mpi {
    fn sum(&self, terms: Result<Vectors>, weights: &[f32], whole: bool) -> Result<Tensor<1>> {
        let (mut mean, device) = self.download(terms.map(|mut own| own.remove(0)))?;
        for stage in &self.routes.stages {
            let (terms, weights) = (self.along(&stage.inward, mean)?, stage.weights(weights));
            mean = self.room(terms.len() / weights.len(), terms.dtype);
            write_mean(&terms, &weights, mean.bytes_mut());
            self.keep(terms);
        }
        let mean = if whole { self.outward(mean)? } else { mean };
        Ok(Tensor::from_dispatch(mean.into_tensor(&device)))
    }

    fn broadcast(&self, own: Result<Tensor<1>>, root: usize) -> Result<Vectors> {
        let (own, device) = self.download(own)?;
        let sent = self.ranks.link.broadcast(own, root).map_err(Error::job)?;
        Ok(vec![self.upload(sent, &device)?])
    }

    fn all_gather(&self, own: Result<Tensor<1>>) -> Result<Tensor<1>> {
        let (own, device) = self.download(own)?;
        let room = Array::zeros(Shape::new([own.len() * self.ranks.link.size]), own.dtype);
        let [_, all] = self.ranks.link.all_gather(own, room).map_err(Error::job)?;
        Ok(Tensor::from_dispatch(all.into_tensor(&device)))
    }

    fn join_slices(&self, own: Result<Tensor<1>>) -> Result<Tensor<1>> {
        let (own, device) = self.download(own)?;
        self.upload(self.outward(own)?, &device)
    }
}

impl Mpi {
    pub(super) fn new(ranks: Arc<Rendezvous>, routes: Routes) -> Self {
        let spares = Mutex::default();
        Self {
            ranks,
            routes,
            spares,
        }
    }

    fn download(&self, own: Result<Tensor<1>>) -> Result<(Array, Device)> {
        let read = |vector: Tensor<1>| Ok((vector.device(), Array::of(vector.into_dispatch())?));
        let (device, values) = self.ranks.when_ready(own.and_then(read))?;
        Ok((values, device))
    }

    /// For weights, which no rank may take unless all have found the memory for them.
    fn upload(&self, values: Array, device: &Device) -> Result<Tensor<1>> {
        let vector = values.into_tensor(device);
        let written = verify(vec![vector.clone()], device).map_err(Error::from);
        self.ranks
            .when_ready(written.map(|()| Tensor::from_dispatch(vector)))
    }

    fn outward(&self, own: Array) -> Result<Array> {
        let mut stages = self.routes.stages.iter().rev();
        stages.try_fold(own, |own, stage| self.along(&stage.outward, own))
    }

    fn along(&self, route: &Route, own: Array) -> Result<Array> {
        let room = self.room(route.size_after(own.len()), own.dtype);
        let exchanged = self.ranks.link.exchange(route, [own, room]);
        let [sent, arrived] = exchanged.map_err(Error::job)?;
        self.keep(sent);
        Ok(arrived)
    }

    /// A vector with any values, in the smallest spare buffer that has room for it and is at most twice as large.
    fn room(&self, len: usize, dtype: DType) -> Array {
        let (mut spares, needed) = (lock(&self.spares), len * dtype.size());
        let fits = |at: &usize| (needed..=2 * needed).contains(&spares[*at].capacity());
        let fitting = (0..spares.len()).filter(fits);
        let best = fitting.min_by_key(|at| spares[*at].capacity());
        Array::recycled(best.map(|at| spares.remove(at)), len, dtype)
    }

    /// Makes `used` a spare buffer, in place of the oldest.
    fn keep(&self, used: Array) {
        const SPARES: usize = 4;
        let mut spares = lock(&self.spares);
        spares.insert(0, used);
        spares.truncate(SPARES);
    }
}
