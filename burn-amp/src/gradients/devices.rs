//! The sum of the gradients of one process's devices.

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Device, Shape, Tensor};

use super::scaled::{Loss, ScaledGradients, mean_loss};
use crate::buckets::{Collective, Member, Sum};
use crate::device::transfer::transfer;
use crate::error::Result;

impl ScaledGradients {
    /// What [`accumulate`](Self::accumulate) would make of `parts`, on the first of their `devices`. All have one loss scale, and
    /// if they have counts, one divisor.
    pub(crate) fn sum_over(
        mut parts: Vec<Self>,
        devices: &[Device],
        collective: &dyn Collective,
    ) -> Result<Self> {
        parts.iter().try_for_each(Self::check_fault)?;
        let has_loss = |part: &&Self| !part.losses.is_empty();
        if !parts[1..].iter().any(|part| has_loss(&part)) {
            return Ok(parts.swap_remove(0));
        }
        // They travel as they are, in half, unless some device has accumulated.
        if parts.iter().filter(has_loss).any(|it| it.scale.is_none()) {
            parts.iter_mut().try_for_each(|it| it.divide(1.0))?;
        }
        let scale = parts.iter().find_map(|part| part.scale.clone());
        let scale = scale.map(|it| transfer(it, &devices[0])).transpose()?;
        let mut sum = Self {
            scale,
            ..Self::default()
        };
        let samples: usize = parts.iter().map(Self::samples).sum();

        // The losses come first in each list, as one number.
        let mut members = Vec::new();
        for (mut part, device) in parts.into_iter().zip(devices.iter().cloned()) {
            let loss = mean_loss(&part.losses, samples).map(Tensor::into_dispatch);
            let mut tensors = vec![loss];
            for (at, grad) in sum.take_in(&mut part)? {
                tensors.resize(tensors.len().max(at + 2), None);
                tensors[at + 1] = Some(grad);
            }
            members.push(Member { device, tensors });
        }
        let len = sum.entries.len() + 1;
        for member in &mut members {
            member.tensors.resize(len, None);
        }
        // The buckets have the type in which the other devices' terms travel.
        let spec = |at: usize| -> Option<(Shape, DType)> {
            let terms = members.iter().filter_map(|it| it.tensors[at].as_ref());
            let widest: &DispatchTensor = terms.max_by_key(|it| it.dtype().size())?;
            Some((widest.shape(), collective.term_type(1, widest.dtype())))
        };
        let specs = (0..len).map(spec).collect();
        let mut sums = Sum::of_all(specs, 1, &[1.0], collective, &mut members)?.into_iter();
        let value = sums.next().flatten().map(Tensor::from_dispatch);
        sum.losses
            .extend(value.map(|value| Loss { value, samples }));
        for (entry, grad) in sum.entries.iter_mut().zip(sums) {
            entry.grad = grad;
        }
        Ok(sum)
    }
}
