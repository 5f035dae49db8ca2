//! Replicas of a model that normalize as one.

mod barrier;
mod batch;
pub(crate) mod team;

use std::cell::RefCell;
use std::collections::HashMap;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use burn::module::ParamId;
use burn::tensor::Tensor;

pub(crate) use batch::Batch;

use crate::Error;
use crate::config::KIND;
use barrier::{Barrier, Participant};

/// Makes the replicas of a model, each on its own thread and device, use the statistics of all their
/// batches together. The model's `forward` stays as it is.
///
/// ```
/// use burn::module::Module;
/// use burn::tensor::{Device, Tensor};
/// use burn_safe_norm::{BatchNormConfig, SyncGroup};
///
/// # fn main() -> Result<(), burn_safe_norm::Error> {
/// let device = Device::flex().autodiff();
/// let norm = BatchNormConfig::new(1).init(&device);
///
/// // Two replicas with one sample each behave as one with two.
/// let group = SyncGroup::new(2)?;
/// let replica = |rank: usize, sample: f32| {
///     let norm = norm.clone().fork(&device);
///     let guard = group.enter(rank)?;
///     let output = norm.forward(Tensor::<2>::from_floats([[sample]], &device));
///     guard.finish().map(|()| output.into_scalar::<f32>().round())
/// };
/// let outputs = std::thread::scope(|scope| {
///     let other = scope.spawn(|| replica(1, 3.0));
///     [replica(0, 1.0), other.join().unwrap()]
/// });
/// assert_eq!(outputs.into_iter().collect::<Result<Vec<_>, _>>()?, [-1.0, 1.0]);
/// # Ok(())
/// # }
/// ```
///
/// Layers are matched by the ids of their parameters, so make replicas with `fork` or from one record.
/// The gradients are those of the sum of the replicas' losses: weigh each loss by its share of the
/// samples *before* the backward pass. Each layer waits for its device once in each direction.
///
/// A group needs this crate's feature for the backend: `cuda`, `wgpu`, `flex` or `serve`.
#[derive(Clone, Debug)]
pub struct SyncGroup {
    barrier: Arc<Barrier>,
    time_limit: Duration,
    /// This process's rank, if the others are processes too.
    across: Option<(usize, Exchange)>,
}

/// From a layer's id, how often it has run before in the step and whether this is its backward pass, a count, and a vector:
/// the vectors of all ranks one after another, and their counts. A rank that takes no part has zeros.
type ExchangeFn = dyn Fn((ParamId, u32, bool), usize, Tensor<1>) -> Result<(Tensor<1>, Vec<usize>), String>
    + Send
    + Sync;

#[derive(Clone)]
struct Exchange(Arc<ExchangeFn>);

// A group can cross `catch_unwind`, and a panic in a step is reported as its failure.
impl std::panic::UnwindSafe for Exchange {}
impl std::panic::RefUnwindSafe for Exchange {}

impl std::fmt::Debug for Exchange {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Exchange")
    }
}

impl SyncGroup {
    /// A group of `replicas`, with ranks from 0.
    ///
    /// # Errors
    ///
    /// If `replicas` is zero or above 1,024.
    pub fn new(replicas: usize) -> Result<Self, Error> {
        KIND.check(
            "replicas",
            replicas,
            (1..=1024).contains(&replicas),
            "from 1 to 1024",
        )?;
        Ok(Self::of(replicas, None))
    }

    /// A group of processes, in which this one is `rank`. `exchange` is burn-amp's `World::norm_exchange()`, and the
    /// time limit is that world's. A rank without data need not enter a step.
    pub fn across(
        rank: usize,
        exchange: impl Fn(
            (ParamId, u32, bool),
            usize,
            Tensor<1>,
        ) -> Result<(Tensor<1>, Vec<usize>), String>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        Self::of(rank + 1, Some((rank, Exchange(Arc::new(exchange)))))
    }

    fn of(replicas: usize, across: Option<(usize, Exchange)>) -> Self {
        Self {
            barrier: Arc::new(Barrier::new(replicas)),
            time_limit: Duration::from_secs(600),
            across,
        }
    }

    /// How long a layer waits for a replica that is busy elsewhere, or that ended between steps without
    /// [`leave`](Self::leave). Default: ten minutes, since a first step compiles kernels.
    #[must_use]
    pub fn with_time_limit(self, time_limit: Duration) -> Self {
        Self { time_limit, ..self }
    }

    /// Begins the next step of replica `rank` on this thread. Run its forward and backward passes while
    /// the guard lives. Every replica enters every step; one without data passes an empty batch, or
    /// drops its guard at once and so misses that step's update of the running statistics.
    ///
    /// Under burn-amp's `DataParallel`, the others do not wait for a replica that has returned without
    /// entering. On threads of your own, enter before anything that can fail: a replica that misses a step
    /// stays one behind, and the others wait for it until the time limit. Make a new group then.
    ///
    /// # Errors
    ///
    /// If `rank` is out of range or has left, or the replica or the thread is in a step already.
    pub fn enter(&self, rank: usize) -> Result<SyncGuard, Error> {
        if CURRENT.with_borrow(Option::is_some) {
            return Err(Error::replica(
                rank,
                "entered on a thread that is in a step already",
            ));
        }
        if let Some((own, _)) = self.across.as_ref().filter(|(own, _)| *own != rank) {
            return Err(Error::replica(
                rank,
                format!("is another process than this one, which is {own}"),
            ));
        }
        let participant = Participant::enter(&self.barrier, rank, self.time_limit)?;
        let exchange = self.across.clone().map(|(_, exchange)| exchange);
        CURRENT.set(Some((participant.clone(), exchange, HashMap::new())));
        Ok(SyncGuard {
            participant,
            reported: false,
            on_this_thread: PhantomData,
        })
    }

    /// Says that replica `rank` will enter no more steps. The others go on without it.
    pub fn leave(&self, rank: usize) {
        self.barrier.leave(rank);
    }
}

/// A replica's step, its way to other processes, and how often each layer has run in it.
type Step = (Participant, Option<Exchange>, HashMap<ParamId, u32>);

thread_local! {
    static CURRENT: RefCell<Option<Step>> = const { RefCell::new(None) };
}

/// One replica's step in a [`SyncGroup`]. Dropping it releases the others: they go on without this
/// replica, or get an error if it is panicking.
#[derive(Debug)]
#[must_use = "the step ends when the guard is dropped"]
pub struct SyncGuard {
    participant: Participant,
    reported: bool,
    on_this_thread: PhantomData<*const ()>,
}

impl SyncGuard {
    /// Ends the step, and tells whether every layer in it met the other replicas.
    ///
    /// # Errors
    ///
    /// [`Error::Replica`] names a replica that panicked, ran other layers than this one, lost its
    /// device or did not arrive in time. From that layer on this replica's outputs or gradients were
    /// NaN, so that a loss scaler skips the step, and running statistics were left alone.
    pub fn finish(mut self) -> Result<(), Error> {
        self.reported = true;
        self.participant.failure().map_or(Ok(()), Err)
    }
}

impl Drop for SyncGuard {
    fn drop(&mut self) {
        CURRENT.take();
        if std::thread::panicking() {
            self.participant
                .fail(Error::replica(self.participant.rank, "panicked"));
        } else if let Some(error) = self.participant.failure().filter(|_| !self.reported) {
            log::error!("{error}");
        }
        self.participant.exit();
    }
}
