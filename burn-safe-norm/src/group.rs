//! Replicas of a model that normalize as one.

use std::sync::Arc;
use std::time::Duration;

use burn_amp_core::norms::{Barrier, Membership};

use crate::Error;
use crate::settings::BATCH_NORM;

/// Makes the replicas of a model, each on its own thread and device, use the statistics of all their
/// batches together. The model's `forward` stays as it is. Under burn-amp, `World::sync_norms` does the same with no guards, and
/// also across processes.
///
/// ```
/// use burn::module::Module;
/// use burn::tensor::{Device, Tensor};
/// use burn_safe_norm::{BatchNormConfig, SyncGroup};
///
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
/// # Ok::<_, burn_safe_norm::Error>(())
/// ```
///
/// Layers are matched by the ids of their parameters, so make replicas with `fork` or from one record.
/// The gradients are those of the sum of the replicas' losses: weigh each loss by its share of the
/// samples *before* the backward pass. Each layer waits for its device once in each direction.
///
/// A group needs this crate's feature for the backend: `cuda`, `wgpu`, `flex` or `serve`.
#[derive(Clone, Debug)]
#[doc(alias = "SyncBatchNorm")]
pub struct SyncGroup {
    barrier: Arc<Barrier>,
    time_limit: Duration,
}

impl SyncGroup {
    /// A group of `replicas`, with ranks from 0.
    ///
    /// # Errors
    ///
    /// If `replicas` is zero or above 1,024.
    pub fn new(replicas: usize) -> Result<Self, Error> {
        let fits = (1..=1024).contains(&replicas);
        BATCH_NORM.check("replicas", replicas, fits, "from 1 to 1024")?;
        Ok(Self {
            barrier: Barrier::new(replicas),
            time_limit: Barrier::TIME_LIMIT,
        })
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
        let membership = Membership::enter(&self.barrier, rank, self.time_limit)?;
        Ok(SyncGuard {
            membership,
            reported: false,
        })
    }

    /// Says that replica `rank` will enter no more steps. The others go on without it.
    pub fn leave(&self, rank: usize) {
        self.barrier.leave(rank);
    }
}

/// One replica's step in a [`SyncGroup`]. Dropping it releases the others: they go on without this
/// replica, or get an error if it is panicking.
#[derive(Debug)]
#[must_use = "the step ends when the guard is dropped"]
pub struct SyncGuard {
    membership: Membership,
    reported: bool,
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
        let failure = self.membership.participant.failure();
        failure.map_or(Ok(()), |fault| Err(fault.into()))
    }
}

impl Drop for SyncGuard {
    fn drop(&mut self) {
        let failure = self.membership.participant.failure();
        if let Some(fault) = failure.filter(|_| !self.reported) {
            log::error!("{}", Error::from(fault));
        }
    }
}
