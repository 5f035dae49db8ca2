//! The sum of several GPUs' gradients, through NCCL.

use std::collections::HashMap;

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Device, Shape, Tensor};

use super::buckets::Packed;
use super::gradients::{Entry, ScaledGradients};
use crate::device::nccl::Communicator;
use crate::device::tensor::unflatten;
use crate::error::Result;

/// One tensor of the sum, and what each rank has for it.
struct Term {
    shape: Shape,
    ranks: Vec<Option<DispatchTensor>>,
}

impl ScaledGradients {
    /// What [`accumulate`](Self::accumulate) would make of `parts`, on the first of their `devices`.
    /// Each is unscaled where it is, and the sums are in f32.
    pub(crate) fn all_reduce(
        parts: Vec<Self>,
        devices: &[Device],
        communicator: &Communicator,
    ) -> Result<Self> {
        let term = |shape| Term {
            shape,
            ranks: vec![None; devices.len()],
        };
        let (mut sum, mut places) = (Self::default(), HashMap::new());
        let (mut losses, mut grads) = (Vec::new(), Vec::<Option<Term>>::new());
        for (rank, part) in parts.into_iter().enumerate() {
            let part = Self::from(part.unscale()?);
            sum.reached_any |= part.reached_any;
            sum.table = sum.table.or(part.table);
            // Each loss has a place of its own, to which the other ranks add zeros.
            for loss in part.losses {
                let mut own = term(loss.shape());
                own.ranks[rank] = Some(loss.into_dispatch());
                losses.push(own);
            }
            for entry in part.entries {
                let at = *places.entry(entry.param.id).or_insert_with(|| {
                    sum.entries.push(Entry::new(&entry.param));
                    grads.push(None);
                    grads.len() - 1
                });
                let target = &mut sum.entries[at];
                target.earlier = target.earlier.take().or(entry.earlier);
                if let Some(grad) = entry.grad {
                    let shared = grads[at].get_or_insert_with(|| term(grad.shape()));
                    target.param.expect_shape(&grad.shape())?;
                    shared.ranks[rank] = Some(grad);
                }
            }
        }
        if losses.is_empty() {
            return Ok(sum);
        }

        let pack = |(rank, device): (usize, &Device)| {
            let terms = losses.iter_mut().chain(grads.iter_mut().flatten());
            Packed::new(terms.map(|Term { shape, ranks }| {
                let zeros = || Tensor::zeros([shape.num_elements()], (device, DType::F32));
                let own = ranks[rank].take();
                own.unwrap_or_else(|| unflatten(zeros(), shape.clone()))
            }))
        };
        let packed: Vec<_> = devices
            .iter()
            .enumerate()
            .map(pack)
            .collect::<Result<_, _>>()?;
        communicator.all_reduce(&packed.iter().map(Packed::buckets).collect::<Vec<_>>())?;

        let mut sums = packed[0].unpack()?.into_iter();
        let summed_losses = sums.by_ref().take(losses.len());
        sum.losses = summed_losses.map(Tensor::from_dispatch).collect();
        for (entry, grad) in sum.entries.iter_mut().zip(grads) {
            entry.grad = grad.and_then(|_| sums.next());
        }
        Ok(sum)
    }
}
