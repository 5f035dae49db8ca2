//! Collectives among processes on CUDA. They follow the same routes as those [through the host](super::collectives).

use std::sync::Arc;

use burn::backend::Dispatch;
use burn::backend::ops::FloatTensorOps;
use burn::tensor::{DType, Device, Shape, Tensor};
use burn_amp_core::extension;

use super::collectives::Mpi;
use super::launcher::Taken;
use super::rendezvous::Call;
use crate::buckets::{BUCKET_ELEMENTS, Collective, Vectors};
use crate::device::nccl::{self, Communicator, Lent, Transfer};
use crate::error::{Error, Result};
use crate::notice::warn_once;
use crate::ops::Mean;
use crate::params::flat::Place;

/// NCCL, unless the ranks have chosen to do without.
pub fn best(mpi: &Arc<Mpi>, taken: &Taken) -> Result<Arc<dyn Collective>> {
    let switches = mpi.ranks.agree(Call::Start, Ok(nccl::is_switched_off()))?;
    if switches.contains(&true) || taken.shares_gpus {
        let reason = match taken.shares_gpus {
            true => "NCCL refuses ranks that share a GPU",
            false => "BURN_AMP_NCCL is 0",
        };
        warn_once(format!(
            "gradients and weights go through the host, which is slower than NCCL: {reason}"
        ));
        return Ok(mpi.clone());
    }
    let hidden = if taken.hides_peers { HIDDEN_PEERS } else { "" };
    match Nccl::connect(mpi.clone(), &taken.devices[0]) {
        Err(Error::Job { problem }) => Err(Error::job(format!(
            "{problem}.{hidden} With BURN_AMP_NCCL=0, tensors go through the host instead"
        ))),
        connected => Ok(Arc::new(connected?)),
    }
}

const HIDDEN_PEERS: &str = " Each rank is shown only some of its machine's GPUs, which can hide the others from NCCL: under \
    Slurm, ask with --gpus-per-node, and not with --gpus-per-task.";

struct Nccl {
    nccl: Communicator,
    mpi: Arc<Mpi>,
}

impl Nccl {
    fn connect(mpi: Arc<Mpi>, device: &Device) -> Result<Self> {
        let link = &mpi.ranks.link;
        let invitation = Communicator::invitation(device, link.rank == 0).map_err(Error::job);
        let id = mpi.ranks.agree(Call::Start, invitation)?.remove(0);
        let join = || Communicator::join(device, &id, link.rank, link.size);
        let nccl = link.blocking("NCCL's set-up", join).map_err(Error::job)?;
        let (size, mpi) = (link.size, mpi.clone());
        let connected = Self { nccl, mpi };

        // NCCL connects two GPUs, and takes memory for that, when they first meet in a kind of transfer. A bad network or a small
        // `/dev/shm` should show now, and not at the first step's peak of memory. It chooses its algorithm and channels by the size.
        for len in [1, BUCKET_ELEMENTS] {
            let slice = len.div_ceil(size).next_multiple_of(Place::ALIGN);
            let tried = |transfer, slices: usize| {
                connected.send(transfer, Ok(blank(slices * slice, DType::F16, device)))
            };
            let stages = connected.mpi.routes.stages.iter();
            for route in stages.flat_map(|stage| [&stage.inward, &stage.outward]) {
                tried(Transfer::Along(route), route.slices_before())?;
            }
            tried(Transfer::AllGather, 1)?;
            tried(Transfer::Broadcast(0), size)?;
        }
        device.memory_cleanup();
        Ok(connected)
    }

    /// `own` goes into a new vector.
    fn send(&self, transfer: Transfer, own: Result<Tensor<1>>) -> Result<Tensor<1>> {
        let link = &self.mpi.ranks.link;
        let lend = |own: Tensor<1>| {
            let len = transfer.size_after(own.dims()[0], link.size);
            let target = blank(len, own.dtype(), &own.device());
            Ok(([Lent::of(&own)?, Lent::of(&target)?], target))
        };
        let (buffers, target) = self.mpi.ranks.when_ready(own.and_then(lend))?;
        let send = || self.nccl.transfer(transfer, &buffers, link.rank, link.size);
        link.blocking("NCCL", send).map_err(Error::job)?;
        Ok(target)
    }
}

impl Collective for Nccl {
    fn sum(&self, terms: Result<Vectors>, weights: &[f32], whole: bool) -> Result<Tensor<1>> {
        let mut mean = terms.map(|mut own| own.remove(0));
        for stage in &self.mpi.routes.stages {
            let terms = self.send(Transfer::Along(&stage.inward), mean)?;
            let weights = stage.weights(weights);
            let sum = extension::run(Mean { weights }, vec![terms.into_dispatch()]);
            mean = (|| Ok(Tensor::from_dispatch(sum?.remove(0))))();
        }
        match whole {
            true => self.join_slices(mean),
            false => self.mpi.ranks.when_ready(mean),
        }
    }

    fn broadcast(&self, own: Result<Tensor<1>>, root: usize) -> Result<Vectors> {
        Ok(vec![self.send(Transfer::Broadcast(root), own)?])
    }

    fn all_gather(&self, own: Result<Tensor<1>>) -> Result<Tensor<1>> {
        self.send(Transfer::AllGather, own)
    }

    fn join_slices(&self, mut own: Result<Tensor<1>>) -> Result<Tensor<1>> {
        if self.mpi.routes.stages.len() == 1 {
            return self.all_gather(own);
        }
        for stage in self.mpi.routes.stages.iter().rev() {
            own = Ok(self.send(Transfer::Along(&stage.outward), own)?);
        }
        own
    }
}

/// `Tensor::empty` would fix the device's default types, which the program may not have chosen yet.
fn blank(len: usize, dtype: DType, device: &Device) -> Tensor<1> {
    let device = device.clone().without_autodiff();
    let blank = Dispatch::float_empty(Shape::new([len]), device.as_dispatch(), dtype.into());
    Tensor::from_dispatch(blank)
}
