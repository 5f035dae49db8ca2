//! The exchange that burn-safe-norm's layers need to share their statistics across processes.
//!
//! A collective needs every rank. So one that has no part in a layer's pass, since it has no data or is done, takes part with
//! zeros from wherever it is waiting.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use burn::module::ParamId;
use burn::tensor::{DType, Tensor};
use serde::{Deserialize, Serialize};

use super::{Call, World};
use crate::device::tensor::from_floats;
use crate::error::{Error, Result};
use crate::params::Table;

/// One rank's pass through one layer.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pass {
    /// The checksum of its path, how often it has run before in this step, and the length of its vector.
    layer: (u32, u32, usize),
    /// In the backward pass, the samples of which the loss is the mean.
    backward: Option<usize>,
    /// Forward, its values per channel. Backward, the ranks that had any.
    count: usize,
}

impl Pass {
    pub fn is(self, call: Call) -> bool {
        matches!(call, Call::Norm(it) if it.layer == self.layer && it.backward.is_some() == self.backward.is_some())
    }
}

#[derive(Default)]
pub struct Norms {
    /// A parameter has another id in each process.
    layers: Mutex<HashMap<ParamId, u32>>,
    /// Of the latest backward pass.
    samples: AtomicUsize,
}

/// The pass that runs now, if ranks have come for any.
pub fn next(calls: &[Call]) -> Result<Option<Pass>> {
    let passes = calls
        .iter()
        .enumerate()
        .filter_map(|(rank, call)| match call {
            Call::Norm(pass) => Some((rank, *pass)),
            _ => None,
        });
    let first = passes
        .clone()
        .find(|(_, it)| it.backward.is_some())
        .or_else(|| passes.clone().next());
    let Some((rank, first)) = first.filter(|_| !calls.contains(&Call::Leave)) else {
        return Ok(None);
    };
    // A rank whose batch was empty has no backward pass, and may be in its next micro-batch already.
    let is_complete =
        first.backward.is_some() && calls.iter().filter(|it| first.is(**it)).count() == first.count;
    let mut elsewhere = passes
        .filter(|(_, it)| !first.is(Call::Norm(*it)) && (!is_complete || it.backward.is_some()));
    match elsewhere.next() {
        None => Ok(Some(first)),
        Some((other, _)) => Err(Error::job(format!(
            "ranks {rank} and {other} wait for each other in different norms. They must run the same layers in the same order. \
             A backward pass goes by the graph's depth, so pad sequences to one length"
        ))),
    }
}

impl World {
    /// What burn-safe-norm's `SyncGroup::across` takes. Its layers then use the statistics of all ranks, if they are in a
    /// [`Distributed`](crate::Distributed) model and its `backward` runs their backward pass.
    #[allow(
        clippy::type_complexity,
        reason = "the two crates can share no type of their own"
    )]
    pub fn norm_exchange(
        &self,
    ) -> impl Fn((ParamId, u32, bool), usize, Tensor<1>) -> Result<(Tensor<1>, Vec<usize>), String>
    + Send
    + Sync
    + use<> {
        // Burn may keep a graph, and this with it, until the process ends.
        let world = Arc::downgrade(&self.0);
        move |tag, count, own| {
            let world = Self(world.upgrade().ok_or("its `World` has been dropped")?);
            world
                .exchange(tag, count, own)
                .map_err(|error| error.to_string())
        }
    }

    fn exchange(
        &self,
        (id, turn, backward): (ParamId, u32, bool),
        count: usize,
        own: Tensor<1>,
    ) -> Result<(Tensor<1>, Vec<usize>)> {
        let norms = &self.0.norms;
        let layer = norms
            .layers
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .get(&id)
            .copied();
        let layer =
            layer.ok_or_else(|| Error::job("a synchronized norm is in no `Distributed` model"))?;
        let ([len], samples) = (own.dims(), norms.samples.load(Ordering::Relaxed).max(1));
        let pass = Pass {
            layer: (layer, turn, len),
            backward: backward.then_some(samples),
            count,
        };
        let met = self.meet(Call::Norm(pass), &())?;
        if met.calls.contains(&Call::Leave) {
            met.all_for::<()>(Call::Norm(pass), self.rank())?;
        }
        let theirs = met.calls.iter().map(|call| match call {
            Call::Norm(theirs) if pass.is(*call) => Some(*theirs),
            _ => None,
        });

        let mut all = self.concatenate(Ok(own))?;
        // Each rank's sums are of its own mean loss, and the step weighs that by its samples.
        let weight = |it: Option<Pass>| {
            it.and_then(|it| it.backward)
                .map_or(1.0, |it| it as f32 / samples as f32)
        };
        let weights: Vec<_> = theirs.clone().map(weight).collect();
        if weights.iter().any(|it| *it != 1.0) {
            let weights = from_floats(weights, &all.device()).unsqueeze_dim::<2>(1);
            all = (all.reshape([self.size(), len]) * weights).flatten(0, 1);
        }
        Ok((all, theirs.map(|it| it.map_or(0, |it| it.count)).collect()))
    }

    /// A failure is that of the ranks in the layer, which bring it to the step.
    pub(super) fn stand_by(&self, pass: Pass) {
        _ = self.concatenate(Ok(Tensor::zeros(
            [pass.layer.2],
            (&self.0.device, DType::F32),
        )));
    }

    pub(in crate::distributed) fn learn_layers(&self, table: &Table) {
        let checksums = table
            .params
            .iter()
            .map(|it| (it.id, crc32fast::hash(it.path().as_bytes())));
        self.0
            .norms
            .layers
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .extend(checksums);
    }

    pub(in crate::distributed) fn begin_backward(&self, samples: usize) {
        self.0.norms.samples.store(samples, Ordering::Relaxed);
    }
}
