//! Collectives among the CUDA GPUs of one process.

use burn::tensor::{DType, Device, Tensor};

use super::collective::{Collective, Vectors};
use crate::device::nccl::Communicator;
use crate::device::ordered;
use crate::error::Result;
use crate::notice::warn_once;

pub struct Nccl {
    nccl: Communicator,
    devices: Vec<Device>,
}

impl Nccl {
    /// `None` unless they are several CUDA GPUs that NCCL can serve. If it cannot, a warning says why.
    pub fn among(devices: Vec<Device>) -> Option<Self> {
        let explain = |reason| {
            let is_direct = ordered::races(&devices[0], &devices[devices.len() - 1]);
            let route = ["the host", "the first GPU"][usize::from(is_direct)];
            warn_once(format!(
                "gradients and weights go through {route}, which is slower than NCCL's all-reduce: {reason}"
            ));
        };
        let nccl = Communicator::of(&devices)?.map_err(explain).ok()?;
        Some(Self { nccl, devices })
    }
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

    fn term_type(&self, _: usize, _: DType) -> DType {
        DType::F32
    }
}
