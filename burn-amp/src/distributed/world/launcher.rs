//! What a launcher has arranged: the number of processes, and a device for each.

use burn::tensor::Device;
use serde::{Deserialize, Serialize};

use crate::device::{BackendChoice, DeviceSet};
use crate::error::{Error, Result};

/// The variables in which launchers announce the number of processes, and what to do if MPI has not heard of it.
const LAUNCHERS: [(&str, &str); 4] = [
    (
        "WORLD_SIZE",
        "torchrun and its like do not start MPI. Use mpirun or srun",
    ),
    ("OMPI_COMM_WORLD_SIZE", OTHER_MPI),
    ("PMI_SIZE", OTHER_MPI),
    // SLURM_NTASKS would describe the whole allocation, in which one process may run by itself.
    ("SLURM_STEP_NUM_TASKS", SLURM),
];
const OTHER_MPI: &str = "Use the launcher of the MPI that this program was built with";
const SLURM: &str =
    "Use `srun --mpi=pmix`, or whichever of `srun --mpi=list` your MPI was built for";

/// For a process that MPI takes to be the only one.
pub fn check_alone() -> Result<()> {
    let announced = |(name, advice): &(&'static str, &'static str)| {
        Some((
            *name,
            std::env::var(name).ok()?.parse::<u64>().ok()?,
            *advice,
        ))
    };
    // The innermost launcher comes first: `mpirun -n 1` in a larger allocation is right.
    match LAUNCHERS.iter().find_map(announced) {
        Some((name, count @ 2.., advice)) => Err(Error::job(format!(
            "{name} announces {count} processes, but MPI sees only this one, so each would train a model of its own. {advice}"
        ))),
        _ => Ok(()),
    }
}

/// The device that a rank means to take.
#[derive(Serialize, Deserialize)]
pub struct Claim {
    /// The lowest rank on its machine.
    pub machine: usize,
    backend: String,
    /// Tells the real GPUs of a machine apart, whichever of them a process is shown.
    gpu: Option<String>,
    visible: usize,
}

pub fn claim(found: &DeviceSet, (machine, local_rank): (usize, usize)) -> Claim {
    Claim {
        machine,
        backend: found.backend().to_string(),
        gpu: found
            .is_gpu()
            .then(|| found.identity(local_rank % found.count())),
        visible: found.count(),
    }
}

/// Whether any two ranks have the same GPU, which is an error unless they `may_share`.
pub fn check_claims(claims: &[Claim], may_share: bool) -> Result<bool> {
    if let Some(rank) = claims.iter().position(|it| it.backend != claims[0].backend) {
        return Err(Error::job(format!(
            "rank 0 has found the backend `{}`, and rank {rank} `{}`. Name one, to learn why a rank cannot use it",
            claims[0].backend, claims[rank].backend
        )));
    }
    let mut owners = std::collections::HashMap::new();
    for (rank, claim) in claims.iter().enumerate().filter(|(_, it)| it.gpu.is_some()) {
        match owners.insert((claim.machine, &claim.gpu), rank) {
            Some(_) if may_share => return Ok(true),
            Some(other) => {
                let ranks = claims
                    .iter()
                    .filter(|it| it.machine == claim.machine)
                    .count();
                return Err(Error::job(format!(
                    "there are more ranks than GPUs: ranks {other} and {rank} would share one, since their machine has {ranks} ranks, \
                     and `{}` shows rank {rank} only {}. Start one rank for each GPU",
                    claim.backend, claim.visible
                )));
            }
            None => {}
        }
    }
    Ok(false)
}

/// Whether some rank cannot see the GPUs of the others on its machine.
pub fn hides_peers(claims: &[Claim]) -> bool {
    let ranks_on = |machine| claims.iter().filter(|it| it.machine == machine).count();
    claims.iter().any(|it| it.visible < ranks_on(it.machine))
}

pub fn find(backend: BackendChoice) -> Result<DeviceSet> {
    DeviceSet::find(backend).map_err(Error::job)
}

pub fn open(found: &DeviceSet, local_rank: usize) -> Result<Device> {
    found.for_rank(local_rank).map_err(Error::job)
}
