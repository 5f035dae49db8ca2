//! Collectives among the devices of one process, by copies.

use burn::tensor::{DType, Device, Tensor};
use burn_amp_core::extension;

use super::collective::{Collective, Vectors};
use crate::device::transfer::transfer;
use crate::error::Result;
use crate::ops::Unscale;

/// Everything goes to the first of these devices, and comes from there.
pub struct Copies(pub Vec<Device>);

impl Collective for Copies {
    fn sum(&self, terms: Result<Vectors>, _: &[f32], _: bool) -> Result<Tensor<1>> {
        let one = Tensor::<1>::ones([1], (&self.0[0], DType::F32));
        let mut terms = terms?.into_iter();
        let mut sum = Vec::from_iter(terms.next().map(Tensor::into_dispatch));
        for term in terms {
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

    /// The first device's term does not travel, and so can be the start of the sum.
    fn term_type(&self, device: usize, dtype: DType) -> DType {
        if device == 0 { DType::F32 } else { dtype }
    }
}
