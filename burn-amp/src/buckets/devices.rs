//! Collectives among the devices of one process.

use std::sync::Arc;

use burn::tensor::{DType, Device, Tensor};
use burn_amp_core::extension;

use super::collective::{Collective, Vectors};
use crate::device::nccl::Communicator;
use crate::device::ordered;
use crate::device::transfer::transfer;
use crate::error::Result;
use crate::notice::warn_once;
use crate::ops::Unscale;

/// NCCL among CUDA GPUs, and copies otherwise.
pub fn among_devices(devices: Vec<Device>) -> Arc<dyn Collective> {
    match Communicator::of(&devices) {
        Some(Ok(nccl)) => return Arc::new(Nccl { nccl, devices }),
        Some(Err(reason)) => {
            let is_direct = ordered::races(&devices[0], &devices[devices.len() - 1]);
            let route = ["the host", "the first GPU"][usize::from(is_direct)];
            warn_once(format!(
                "gradients and weights go through {route}, which is slower than NCCL's all-reduce: {reason}"
            ));
        }
        None => {}
    }
    Arc::new(Copies(devices))
}

/// Everything goes to the first of these devices, and comes from there.
pub struct Copies(pub Vec<Device>);

impl Collective for Copies {
    fn sum(&self, terms: Result<Vectors>, _: &[f32], _: bool) -> Result<Tensor<1>> {
        let one = Tensor::<1>::ones([1], (&self.0[0], DType::F32));
        let mut sum = Vec::new();
        for term in terms? {
            let inputs = [one.clone(), transfer(term, &self.0[0])?].map(Tensor::into_dispatch);
            let inputs = inputs.into_iter().chain(sum).collect();
            sum = extension::run(Unscale { grads: 1 }, inputs)?;
        }
        Ok(Tensor::from_dispatch(sum.remove(0)))
    }

    fn broadcast(&self, own: Result<Tensor<1>>, _: usize) -> Result<Vectors> {
        let mut copies = vec![own?];
        for device in &self.0[1..] {
            copies.push(transfer(copies[0].clone(), device)?);
        }
        Ok(copies)
    }
}

struct Nccl {
    nccl: Communicator,
    devices: Vec<Device>,
}

impl Collective for Nccl {
    fn sum(&self, terms: Result<Vectors>, _: &[f32], _: bool) -> Result<Tensor<1>> {
        let mut terms = terms?;
        self.nccl.all_reduce(&terms)?;
        Ok(terms.swap_remove(0))
    }

    fn broadcast(&self, own: Result<Tensor<1>>, _: usize) -> Result<Vectors> {
        let own = own?;
        let blank = |device| Tensor::empty(own.shape(), (device, own.dtype()));
        let mut copies = vec![own.clone()];
        copies.extend(self.devices[1..].iter().map(blank));
        self.nccl.broadcast(&copies)?;
        Ok(copies)
    }

    fn term_type(&self, _: DType) -> DType {
        DType::F32
    }
}
