//! The processes of a job.

mod collectives;
mod launcher;
mod link;
mod mpi;
#[cfg(feature = "cuda")]
mod nccl;
mod norms;
mod process;
mod ranks;
mod rendezvous;
mod routes;

pub use process::{World, WorldConfig, share_of};
pub use ranks::{MastersService, Ranks};
pub use rendezvous::Call;
