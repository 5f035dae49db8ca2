//! A world of several processes.
//!
//! A collective needs every rank, but some calls need not come from all: a rank may have no data, or want the masters by itself. So
//! a rank *stands by* in those from wherever it is waiting. It takes part with zeros or with its shard, and then waits again.

use std::collections::{BTreeMap, HashMap};
use std::mem::take;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use burn::backend::TensorMetadata;
use burn::module::ParamId;
use burn::tensor::{DType, Device, Shape, Tensor};
use burn_amp_core::lock;
use serde::{Deserialize, Serialize};

use super::collectives::Mpi;
use super::farewell::leave_in_background;
use super::launcher::Taken;
use super::lenders::Lenders;
use super::rendezvous::{Arrivals, Call, Message, Pass, Rendezvous};
use super::routes::Routes;
use crate::buckets::{Collective, Member, Sparse, Sum};
use crate::device::tensor::times;
use crate::error::{Error, Result};

pub struct Ranks {
    pub rank: usize,
    pub size: usize,
    /// The slice of each bucket that this rank sums, and keeps if the state is sharded.
    pub slice: usize,
    pub device: Device,
    /// For tensors on the device.
    pub collective: Arc<dyn Collective>,
    pub lenders: Mutex<Lenders>,
    /// For each model, whether this rank has gradients that no step has taken yet.
    awaiting_step: Mutex<HashMap<u64, bool>>,
    /// The checksum of each parameter's path, since a parameter has another id in each process.
    pub(super) paths: Mutex<HashMap<ParamId, u32>>,
    /// The forward exchanges of shared norms so far.
    pub(super) exchanges: AtomicU64,
    /// The first failure in a shared norm since the latest step.
    pub norm_failure: Mutex<Option<Error>>,
    numbers: AtomicU64,
    pub(super) rendezvous: Arc<Rendezvous>,
    /// The program has dropped it, and it only stands by until the others leave too.
    is_leaving: bool,
}

/// What a rank brings to a mean in f32.
#[derive(Serialize, Deserialize)]
struct Offer {
    samples: usize,
    /// Its tensors are a sum that has been divided by this.
    divisor: usize,
    /// By index.
    shapes: BTreeMap<usize, Shape>,
}

impl Ranks {
    pub(super) fn connect(rendezvous: Rendezvous, taken: &Taken) -> Result<Arc<Self>> {
        let (rank, size) = (rendezvous.link.rank, rendezvous.link.size);
        let rendezvous = Arc::new(rendezvous);
        let routes = Routes::new(&taken.machines, rank);
        let slice = routes.slice;
        let host = Arc::new(Mpi::new(rendezvous.clone(), routes));
        Ok(Arc::new(Self {
            collective: match taken.backend {
                #[cfg(feature = "cuda")]
                crate::device::BackendChoice::Cuda => super::nccl::best(&host, taken)?,
                _ => host,
            },
            device: taken.devices[0].clone(),
            lenders: Mutex::default(),
            is_leaving: false,
            awaiting_step: Mutex::default(),
            paths: Mutex::default(),
            exchanges: AtomicU64::new(0),
            norm_failure: Mutex::default(),
            numbers: AtomicU64::new(0),
            rank,
            size,
            slice,
            rendezvous,
        }))
    }

    pub fn upgrade(ranks: &Weak<Self>) -> Result<Arc<Self>> {
        let gone = || Error::job("the `World` of this sharded state has been dropped");
        ranks.upgrade().ok_or_else(gone)
    }

    /// A new number, which is the same on all ranks if all ask.
    pub fn next_number(&self) -> u64 {
        self.numbers.fetch_add(1, Ordering::Relaxed)
    }

    pub fn set_awaiting_step(&self, model: u64, has_gradients: bool) {
        lock(&self.awaiting_step).insert(model, has_gradients);
    }

    /// Every rank's value, or an error on all if one has failed. That one gets its own.
    pub fn agree<T: Message>(&self, call: Call, own: Result<T>) -> Result<Vec<T>> {
        Arrivals::agreed(own, |payload| self.meet(call, payload))
    }

    /// Stands by until it is the turn of `call`.
    pub fn meet(&self, call: Call, payload: &impl Serialize) -> Result<Arrivals> {
        loop {
            let arrivals = self.rendezvous.meet(call, payload)?;
            match next_turn(&arrivals.calls) {
                Ok(Some(next)) if !next.joins(call) => self.stand_by(next),
                Ok(_) => return Ok(arrivals),
                Err(error) if matches!(call, Call::Norm(_)) => return Err(error),
                Err(_) => {}
            }
        }
    }

    /// A failure is that of the ranks that made the call.
    fn stand_by(&self, call: Call) {
        match call {
            Call::Norm(pass) => {
                let zeros = Tensor::zeros([pass.len], (&self.device, DType::F32));
                _ = self.exchange_totals(pass, Ok(zeros));
            }
            Call::Fetch(wanted) => _ = self.serve(wanted),
            Call::Unscale { model } => {
                let (device, tensors) = (self.device.clone(), Vec::new());
                let own = match lock(&self.awaiting_step).get(&model) {
                    Some(true) => Err(Error::job(NO_UNSCALE)),
                    _ => Ok(Member { device, tensors }),
                };
                _ = self.mean_in_f32(own, 0);
            }
            _ => {}
        }
    }

    pub(super) fn exchange_totals(&self, pass: Pass, own: Result<Tensor<1>>) -> Result<Tensor<1>> {
        self.exchanges
            .fetch_add((!pass.is_backward).into(), Ordering::Relaxed);
        self.collective.all_gather(own)
    }

    /// The most samples that any rank has in the backward pass that this one is about to run.
    pub fn most_samples(&self, samples: usize) -> Result<usize> {
        let calls = self.meet(Call::Backward { samples }, &())?.calls;
        let count = |call| match call {
            Call::Backward { samples } => samples,
            _ => 0,
        };
        Ok(calls.into_iter().map(count).fold(samples, usize::max))
    }

    /// The mean of the ranks' f32 tensors, weighted by their `samples`. A rank without any may bring a term of the sum. All
    /// come from [`Call::Unscale`].
    pub fn mean_in_f32(&self, own: Result<Member>, samples: usize) -> Result<Sparse> {
        let offer = own.as_ref().map_err(Error::clone).map(|own| {
            let tensors = own.tensors.iter().enumerate();
            let shapes = tensors.filter_map(|(at, it)| Some((at, it.as_ref()?.shape())));
            let shapes = shapes.collect();
            let divisor = samples.max(usize::from(!own.tensors.is_empty()));
            Offer {
                samples,
                divisor,
                shapes,
            }
        });
        let (offers, mut own) = (self.rendezvous.agree(Call::Transfer, offer)?, own?);
        let weights: Vec<_> = offers.iter().map(|it| it.divisor as f32).collect();
        let all: usize = offers.iter().map(|it| it.samples).sum();
        let factor = weights.iter().sum::<f32>() / all.max(1) as f32;
        let mut specs = vec![None; own.tensors.len()];
        for (at, shape) in offers.into_iter().flat_map(|it| it.shapes) {
            specs.resize(specs.len().max(at + 1), None);
            specs[at] = Some((shape, DType::F32));
        }
        own.tensors.resize(specs.len(), None);
        let means = Sum::of_all(specs, self.size, &weights, &*self.collective, &mut [own])?;
        Ok(means
            .into_iter()
            .map(|mean| Some(times(mean?, factor)))
            .collect())
    }
}

const NO_UNSCALE: &str =
    "it has gradients too, and has not called `unscale`. Every rank with samples must";

/// The call in which all others stand by now, if there is one. Those that come earlier in a step go first.
fn next_turn(calls: &[Call]) -> Result<Option<Call>> {
    let first = |wanted: fn(&Call) -> bool| calls.iter().copied().find(wanted);
    if let Some(fetch) = first(|it| matches!(it, Call::Fetch(_))) {
        return Ok(Some(fetch));
    }
    let backward = first(|it| matches!(it, Call::Backward { .. }));
    let unscale = first(|it| matches!(it, Call::Unscale { .. }));
    Ok(next_norm(calls)?.or(backward).or(unscale))
}

fn next_norm(calls: &[Call]) -> Result<Option<Call>> {
    let is_norm = |(_, call): &(usize, &Call)| matches!(call, Call::Norm(_));
    let mut norms = calls.iter().enumerate().filter(is_norm);
    // A rank whose batch was empty has no backward pass, and may be in its next micro-batch already.
    let is_complete = |call: &&Call| {
        let present = calls.iter().filter(|it| it.joins(**call)).count();
        matches!(call, Call::Norm(pass) if pass.is_backward && pass.ranks == present)
    };
    let Some((rank, first)) = norms.next().filter(|_| !calls.contains(&Call::Leave)) else {
        return Ok(None);
    };
    let Some((other, _)) = norms.find(|(_, call)| !call.joins(*first)) else {
        return Ok(Some(*first));
    };
    let stuck = Error::job(format!(
        "ranks {rank} and {other} wait for each other in different norms. They must run the same layers in the same order. \
         A backward pass goes by the graph's depth, so pad sequences to one length"
    ));
    Ok(Some(*calls.iter().find(is_complete).ok_or(stuck)?))
}

impl Drop for Ranks {
    fn drop(&mut self) {
        if self.is_leaving {
            return self.rendezvous.leave(|| self.meet(Call::Leave, &()));
        }
        leave_in_background(Self {
            device: self.device.clone(),
            collective: self.collective.clone(),
            lenders: take(&mut self.lenders),
            awaiting_step: take(&mut self.awaiting_step),
            paths: take(&mut self.paths),
            exchanges: take(&mut self.exchanges),
            norm_failure: take(&mut self.norm_failure),
            numbers: take(&mut self.numbers),
            rendezvous: self.rendezvous.clone(),
            is_leaving: true,
            ..*self
        });
    }
}

burn_amp_core::debug_as_name!(Ranks);
