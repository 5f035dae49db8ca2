//! What a launcher has arranged: the number of processes, and devices for each.

use std::collections::HashMap;
use std::time::Duration;

use burn::tensor::Device;
use serde::{Deserialize, Serialize};

use super::link::Link;
use super::rendezvous::Rendezvous;
use crate::device::{BackendChoice, DeviceSet};
use crate::error::{Error, Result};

/// The variables in which launchers announce the number of processes, and what to do if MPI has not heard of it. The innermost
/// launcher comes first: `mpirun -n 1` in a larger allocation is right.
const LAUNCHERS: [(&str, &str); 4] = [
    ("WORLD_SIZE", TORCHRUN),
    ("OMPI_COMM_WORLD_SIZE", OTHER_MPI),
    ("PMI_SIZE", OTHER_MPI),
    // SLURM_NTASKS would describe the whole allocation, in which one process may run by itself.
    ("SLURM_STEP_NUM_TASKS", SLURM),
];
/// Other launchers tell a process only its own number.
const RANK_VARIABLES: [&str; 4] = ["PMIX_RANK", "PMI_RANK", "PALS_RANKID", "ALPS_APP_PE"];
const TORCHRUN: &str = "torchrun and its like do not start MPI. Use mpirun or srun";
const OTHER_MPI: &str = "Set BURN_AMP_MPI to the library that belongs to this launcher";
const SLURM: &str =
    "Use `srun --mpi=pmix`, or whichever of `srun --mpi=list` your MPI was built for";

/// The link to the other processes, if there are any.
pub fn join(time_limit: Duration) -> Result<Option<Link>> {
    let announced = LAUNCHERS.iter().filter_map(|(name, advice)| {
        let count: u64 = std::env::var(name).ok()?.parse().ok()?;
        let says = format!("{name} announces {count} processes");
        Some((count, says, *advice))
    });
    let announced: Vec<_> = announced.collect();
    let is_launched = match announced.is_empty() {
        true => RANK_VARIABLES.iter().find_map(std::env::var_os).is_some(),
        false => announced.iter().any(|(count, ..)| *count > 1),
    };
    if !is_launched {
        return Ok(None);
    }
    match (Link::start(time_limit), announced.first()) {
        (Ok(link), _) if link.size > 1 => Ok(Some(link)),
        (Ok(_), Some((2.., says, advice))) => Err(Error::job(format!(
            "{says}, but MPI sees only this one, so each would train a model of its own. {advice}"
        ))),
        (Ok(_), _) => Ok(None),
        (Err(problem), Some((_, says, advice))) => {
            Err(Error::job(format!("{says}, but {problem}. {advice}")))
        }
        (Err(problem), None) => Err(Error::job(problem)),
    }
}

/// The devices that a rank means to take.
#[derive(Serialize, Deserialize)]
struct Claim {
    /// The lowest rank on its machine.
    machine: usize,
    backend: BackendChoice,
    count: usize,
    /// Tells the real GPUs of a machine apart, whichever of them a process is shown.
    gpus: Vec<String>,
    visible: usize,
}

#[cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "NCCL uses it"))]
pub struct Taken {
    pub devices: Vec<Device>,
    pub backend: BackendChoice,
    /// The lowest rank on each rank's machine.
    pub machines: Vec<usize>,
    pub shares_gpus: bool,
    /// Some rank cannot see the GPUs of the others on its machine.
    pub hides_peers: bool,
}

/// Opens `count` devices for each rank. Two on the same GPU are an error, unless they `may_share`.
pub fn take_devices(
    ranks: Option<&Rendezvous>,
    backend: BackendChoice,
    count: usize,
    may_share: bool,
) -> Result<Taken> {
    let (machine, place) = ranks.map_or((0, 0), |it| (it.link.machine, it.link.local_rank));
    let (found, own) = (DeviceSet::find(backend), place * count..(place + 1) * count);
    let claim = found.as_ref().map_err(Error::job).map(|found| {
        let gpus = own.clone().filter(|_| found.is_gpu());
        Claim {
            gpus: gpus.map(|at| found.identity(at % found.count())).collect(),
            backend: found.backend(),
            visible: found.count(),
            machine,
            count,
        }
    });
    let claims = Rendezvous::agree_among(ranks, claim)?;
    let shares_gpus = check_claims(&claims, may_share)?;
    let found = found.map_err(Error::job)?;
    let devices = match count > found.count() {
        true => found.share_first(count),
        false => own.map(|at| found.for_rank(at)).collect(),
    };
    Rendezvous::agree_among(ranks, devices.as_ref().map(drop).map_err(Error::job))?;
    let is_blind = |claim: &Claim| claim.visible < ranks_beside(claim, &claims);
    Ok(Taken {
        devices: devices.map_err(Error::job)?,
        backend: found.backend(),
        machines: claims.iter().map(|claim| claim.machine).collect(),
        shares_gpus,
        hides_peers: claims.iter().any(is_blind),
    })
}

fn ranks_beside(claim: &Claim, all: &[Claim]) -> usize {
    all.iter().filter(|it| it.machine == claim.machine).count()
}

/// Whether any GPU is claimed twice.
fn check_claims(claims: &[Claim], may_share: bool) -> Result<bool> {
    let mut owners = HashMap::new();
    for (rank, claim) in claims.iter().enumerate() {
        let (backend, count, visible) = (claim.backend, claim.count, claim.visible);
        let (first_backend, first_count) = (claims[0].backend, claims[0].count);
        let take = |gpu| owners.insert((claim.machine, gpu), rank);
        let mut taken = claim.gpus.iter().filter_map(take);
        let problem = match taken.next() {
            _ if backend != first_backend => format!(
                "rank 0 has found the backend `{first_backend}`, and rank {rank} `{backend}`. Name one, to learn why a rank cannot use it"
            ),
            _ if count != first_count => format!(
                "the ranks differ: rank {rank} takes {count} devices, and rank 0 {first_count}"
            ),
            Some(other) if !may_share && other == rank => format!(
                "rank {rank} is to take {count} devices, but `{backend}` shows it only {visible}"
            ),
            Some(other) if !may_share => format!(
                "there are more ranks than GPUs: ranks {other} and {rank} would share one, since their machine has {} ranks, \
                 and `{backend}` shows rank {rank} only {visible}. Start one rank for each GPU",
                ranks_beside(claim, claims)
            ),
            _ => continue,
        };
        return Err(Error::job(problem));
    }
    Ok(owners.len() < claims.iter().map(|it| it.gpus.len()).sum())
}
