//! The processes of a job.

mod collectives;
mod launcher;
#[cfg_attr(not(feature = "mpi"), path = "no_link.rs")]
mod link;
mod meeting;
mod norms;
mod routes;

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use burn::tensor::Device;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use meeting::Call;

use crate::device::BackendChoice;
use crate::device::nccl::{self, Communicator};
use crate::error::{Error, Result};
use crate::notice::warn_once;
use crate::settings::checked;
use crate::step::portable::Array;
use link::Link;
use meeting::{Members, Met};
use norms::Norms;
use routes::Routes;

/// How a process joins its job.
#[derive(Clone, Debug)]
#[must_use = "nothing starts until `init`"]
pub struct WorldOptions {
    backend: BackendChoice,
    share_gpus: bool,
    time_limit: Duration,
}

impl WorldOptions {
    /// Where to look for devices. Default: `Auto`.
    pub fn with_backend(self, backend: BackendChoice) -> Self {
        Self { backend, ..self }
    }

    /// Lets several ranks have one GPU, to try a program without the hardware. The CPU and a software adapter are always
    /// shared. Default: off.
    pub fn with_shared_gpus(self, share_gpus: bool) -> Self {
        Self { share_gpus, ..self }
    }

    /// How long a rank waits for one that is alive but busy elsewhere, as with a checkpoint. Default: ten minutes. One that
    /// has been stopped or killed is noticed within 35 seconds, whatever is set here.
    pub fn with_time_limit(self, time_limit: Duration) -> Self {
        Self { time_limit, ..self }
    }

    /// Starts MPI, and opens this rank's device.
    ///
    /// # Errors
    ///
    /// On every rank, if any has no device, two would share a GPU, their backends differ, or NCCL is missing or fails a trial on CUDA. Also if a
    /// launcher announces more processes than MPI sees, MPI has been started before, or the feature `mpi` is off.
    pub fn init(self) -> Result<World> {
        checked("time_limit", self.time_limit, "more than zero", |it| {
            !it.is_zero()
        })?;
        let members = Members(Link::start(self.time_limit).map_err(Error::job)?);
        let (size, machine) = (members.0.size, members.0.machine);
        if size == 1 {
            launcher::check_alone()?;
        }
        let found = launcher::find(self.backend);
        let claims = at_start(
            &members,
            found.clone().map(|it| launcher::claim(&it, machine)),
        )?;
        let (found, shares_gpus) = (found?, launcher::check_claims(&claims, self.share_gpus)?);
        let device = launcher::open(&found, machine.1);
        at_start(&members, device.clone().map(drop))?;

        let (device, backend) = (device?, found.backend());
        let advised = |error| with_nccl_advice(error, launcher::hides_peers(&claims));
        let nccl = match backend == BackendChoice::Cuda && size > 1 {
            true => connect(&members, &device, shares_gpus).map_err(advised)?,
            false => None,
        };
        let machine_of: Vec<_> = claims.iter().map(|claim| claim.machine).collect();
        let world = World(Arc::new(Inner {
            device,
            backend,
            nccl,
            routes: Routes::new(&machine_of, members.0.rank),
            spare: Mutex::default(),
            norms: Norms::default(),
            members,
        }));
        world.try_transfers().map_err(advised)?;
        Ok(world)
    }
}

fn at_start<T: Serialize + DeserializeOwned>(members: &Members, own: Result<T>) -> Result<Vec<T>> {
    members.agree(Call::Start, own, |payload| {
        members.meet(Call::Start, payload)
    })
}

/// NCCL, unless the ranks have chosen to do without.
fn connect(members: &Members, device: &Device, shares_gpus: bool) -> Result<Option<Communicator>> {
    let link = &members.0;
    if at_start(members, Ok(nccl::is_switched_off()))?.contains(&true) || shares_gpus {
        let reason = if shares_gpus {
            "NCCL refuses ranks that share a GPU"
        } else {
            "BURN_AMP_NCCL is 0"
        };
        warn_once(format!(
            "gradients and weights go through the host, which is slower than NCCL: {reason}"
        ));
        return Ok(None);
    }
    let id = at_start(
        members,
        Communicator::invitation(device, link.rank == 0).map_err(Error::job),
    )?
    .remove(0);
    let joined = link.blocking("NCCL's set-up", || {
        Communicator::join(device, &id, link.rank, link.size)
    });
    joined.map(Some).map_err(Error::job)
}

/// Adds what to try to a failure of this rank's NCCL.
fn with_nccl_advice(error: Error, peers_are_hidden: bool) -> Error {
    let Error::Job { problem } = &error else {
        return error;
    };
    let hidden = match peers_are_hidden {
        true => {
            " Each rank is shown only some of its machine's GPUs, which can hide the others from NCCL: under Slurm, ask with \
                 --gpus-per-node, and not with --gpus-per-task."
        }
        false => "",
    };
    Error::job(format!(
        "{problem}.{hidden} With BURN_AMP_NCCL=0, tensors go through the host instead"
    ))
}

/// This process's place in a job that `mpirun` or `srun` has started, with one process for each device. It needs the
/// feature `mpi`. [`Distributed`](crate::Distributed) has a whole program.
///
/// Clones are the same world. Dropping the last waits for the other ranks, and ends MPI.
#[derive(Clone)]
pub struct World(Arc<Inner>);

struct Inner {
    /// Without autodiff.
    device: Device,
    backend: BackendChoice,
    /// Without it, tensors go through the host.
    nccl: Option<Communicator>,
    /// Buffers for that, which are kept since fresh memory takes longer to touch than to send.
    spare: Mutex<Vec<Array>>,
    routes: Routes,
    norms: Norms,
    members: Members,
}

impl World {
    /// Joins with the default [`options`](Self::options). Without a launcher, the process is the only rank.
    ///
    /// # Errors
    ///
    /// As [`WorldOptions::init`].
    pub fn from_launcher() -> Result<Self> {
        Self::options().init()
    }

    /// For another backend or time limit.
    pub fn options() -> WorldOptions {
        WorldOptions {
            backend: BackendChoice::Auto,
            share_gpus: false,
            time_limit: Duration::from_secs(600),
        }
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.link().rank
    }

    /// The number of processes.
    pub fn size(&self) -> usize {
        self.link().size
    }

    /// This rank's device, without autodiff. It follows from the rank's place on its own machine.
    pub fn device(&self) -> Device {
        self.0.device.clone()
    }

    /// The backend of all ranks: `Cuda`, `Wgpu` or `Cpu`.
    pub fn backend(&self) -> BackendChoice {
        self.0.backend
    }

    /// Every rank's `value`, in their order. It is for small things, such as a metric or the wish to stop.
    ///
    /// # Errors
    ///
    /// [`Error::Job`] if a rank has left, is gone, or makes another call.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        self.agree(Call::Values, Ok(value))
    }

    /// The slice of each bucket that this rank sums, and keeps if the state is sharded.
    pub(super) fn slice(&self) -> usize {
        self.0.routes.slice
    }

    fn link(&self) -> &Link {
        &self.0.members.0
    }

    /// See [`Members::agree`].
    pub(super) fn agree<T: Serialize + DeserializeOwned>(
        &self,
        call: Call,
        own: Result<T>,
    ) -> Result<Vec<T>> {
        self.0
            .members
            .agree(call, own, |payload| self.meet(call, payload))
    }

    /// Until the others come for `call`, this rank stands by in their norms.
    fn meet(&self, call: Call, payload: &impl Serialize) -> Result<Met> {
        loop {
            let met = self.0.members.meet(call, payload)?;
            match norms::next(&met.calls) {
                Ok(Some(pass)) if !pass.is(call) => self.stand_by(pass),
                Ok(_) => return Ok(met),
                Err(error) if matches!(call, Call::Norm(_)) => return Err(error),
                Err(_) => {}
            }
        }
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "World(rank {} of {})", self.rank(), self.size())
    }
}
