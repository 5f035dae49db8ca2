//! The processes of a job.

mod collectives;
mod farewell;
mod launcher;
mod lenders;
mod link;
mod loans;
mod mpi;
#[cfg(feature = "cuda")]
mod nccl;
mod norms;
mod process;
mod ranks;
mod rendezvous;
mod routes;

pub use lenders::{Lender, Piece};
pub use process::{World, WorldConfig, is_in_a_job, share_of};
pub use ranks::Ranks;
pub use rendezvous::{Call, Wanted};
