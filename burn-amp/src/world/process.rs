//! Joining a job, and this process's place in it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use burn::tensor::Device;
use burn_amp_core::config;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::launcher;
use super::ranks::Ranks;
use super::rendezvous::{Call, Message, Rendezvous};
use crate::device::BackendChoice;
use crate::device::random::draw_seed;
use crate::error::Result;
use crate::settings::checked;

config! {
    /// How a process joins its job.
    WorldConfig() version 1 {
        /// Where to look for devices. Default: `Auto`.
        backend: BackendChoice = BackendChoice::Auto => with_backend,
        /// How many devices each process takes, for a [`DataParallel`](crate::DataParallel). Default: 1.
        devices: usize = 1 => with_devices,
        /// Lets several ranks or devices have one GPU, to try a program without the hardware. The CPU and a software adapter are always
        /// shared. Default: off.
        shared_gpus: bool = false => with_shared_gpus,
        /// How long a rank waits for one that is alive but busy elsewhere, as with a checkpoint. Default: ten minutes. One that
        /// has been stopped or killed is noticed within 35 seconds, whatever is set here.
        time_limit: Duration = Duration::from_secs(600) => with_time_limit,
    }
}

static IS_IN_A_JOB: AtomicBool = AtomicBool::new(false);

/// Whether this process has connected to others.
pub fn is_in_a_job() -> bool {
    IS_IN_A_JOB.load(Ordering::Relaxed)
}

impl WorldConfig {
    /// Opens this process's devices. Under a launcher it also loads MPI, connects to the other processes, and seeds all their devices alike.
    ///
    /// # Errors
    ///
    /// On every rank, if any has no device, two would share a GPU, their backends differ, or NCCL is missing or fails a trial on CUDA. Also if
    /// a launcher announces several processes, and MPI is missing, sees only this one or has been started before.
    pub fn init(&self) -> Result<World> {
        let is_some = |limit: Duration| !limit.is_zero();
        checked("time_limit", self.time_limit, "more than zero", is_some)?;
        checked("devices", self.devices, "at least 1", |count| count >= 1)?;
        let rendezvous = launcher::join(self.time_limit)?.map(Rendezvous::new);
        let (ranks, count) = (rendezvous.as_ref(), self.devices);
        let taken = launcher::take_devices(ranks, self.backend, count, self.shared_gpus)?;
        let ranks = rendezvous.map(|it| Ranks::connect(it, &taken));
        let ranks = ranks.transpose()?;
        if let Some(ranks) = &ranks {
            IS_IN_A_JOB.store(true, Ordering::Relaxed);
            // No visitor sees a module's plain tensors, so only this makes random ones the same on all ranks.
            ranks
                .device
                .seed(ranks.agree(Call::Start, draw_seed(&ranks.device))?[0]);
        }
        Ok(World {
            ranks,
            devices: taken.devices,
            backend: taken.backend,
            syncs_norms: Arc::default(),
        })
    }
}

/// This process's place in a job that `mpirun` or `srun` has started. Without a launcher it is the only rank, and needs no MPI.
/// Several ranks need the feature `mpi`. [`Distributed`](crate::Distributed) has a whole program.
///
/// Clones are the same world. Dropping the last one, and the last model, leaves the job. The process waits for the other ranks as it
/// exits, and only briefly if it has failed.
#[derive(Clone)]
#[doc(alias = "init_process_group")]
pub struct World {
    /// Without autodiff.
    devices: Vec<Device>,
    backend: BackendChoice,
    /// `None` in a world of one.
    pub(crate) ranks: Option<Arc<Ranks>>,
    syncs_norms: Arc<AtomicBool>,
}

impl World {
    /// [`WorldConfig::init`] with the default settings.
    pub fn from_launcher() -> Result<Self> {
        Self::options().init()
    }

    /// The default settings, to change before `init`.
    pub fn options() -> WorldConfig {
        WorldConfig::new()
    }

    /// A world of this process alone, whatever launcher has started it, on `devices` that the program has opened, such as remote ones.
    ///
    /// # Panics
    ///
    /// If there is no device.
    pub fn alone(devices: &[Device]) -> Self {
        assert!(!devices.is_empty(), "a world needs a device");
        let devices = devices.iter().cloned().map(Device::without_autodiff);
        let (devices, backend) = (devices.collect(), BackendChoice::Auto);
        Self {
            devices,
            backend,
            ranks: None,
            syncs_norms: Arc::default(),
        }
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.ranks.as_ref().map_or(0, |ranks| ranks.rank)
    }

    /// The number of processes.
    pub fn size(&self) -> usize {
        self.ranks.as_ref().map_or(1, |ranks| ranks.size)
    }

    /// The first of this rank's [`devices`](Self::devices), where its model belongs.
    pub fn device(&self) -> Device {
        self.devices[0].clone()
    }

    /// This rank's devices, without autodiff. They follow from the rank's place on its own machine.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// The backend of all ranks: `Cuda`, `Wgpu` or `Cpu`. It is `Auto` if the program has opened the devices.
    pub fn backend(&self) -> BackendChoice {
        self.backend
    }

    /// This rank's part of a `batch` that all ranks have. The parts differ in length by one at most, and the last ranks' may be empty.
    #[doc(alias = "DistributedSampler")]
    pub fn share<'a, T>(&self, batch: &'a [T]) -> &'a [T] {
        share_of(batch, self.rank(), self.size())
    }

    /// From here on, each of burn-safe-norm's BatchNorms in a model of this world trains with the statistics of all ranks and
    /// devices. Call it on every rank. A failure in a layer is returned by the next `step`.
    #[doc(alias = "SyncBatchNorm", alias = "convert_sync_batchnorm")]
    pub fn sync_norms(&self) {
        self.syncs_norms.store(true, Ordering::Relaxed);
        self.ranks.iter().for_each(Ranks::share_norms);
    }

    pub(crate) fn syncs_norms(&self) -> bool {
        self.syncs_norms.load(Ordering::Relaxed)
    }

    /// Every rank's `value`, in their order. It is for small things, such as a metric or the wish to stop.
    ///
    /// # Errors
    ///
    /// [`Error::Job`](crate::Error::Job) if a rank has left, is gone, or makes another call.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        self.agree(Call::Values, Ok(value))
    }

    /// As [`Ranks::agree`].
    pub(crate) fn agree<T: Message>(&self, call: Call, own: Result<T>) -> Result<Vec<T>> {
        match &self.ranks {
            Some(ranks) => ranks.agree(call, own),
            None => own.map(|value| vec![value]),
        }
    }
}

/// One of so many `parts` of `batch`. The first ones take what is left over.
pub fn share_of<T>(batch: &[T], index: usize, parts: usize) -> &[T] {
    let start = |index: usize| index * (batch.len() / parts) + index.min(batch.len() % parts);
    &batch[start(index)..start(index + 1)]
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "World(rank {} of {})", self.rank(), self.size())
    }
}
