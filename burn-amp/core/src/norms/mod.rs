//! What burn-amp tells burn-safe-norm's BatchNorm, and how that shares its statistics, as PyTorch's SyncBatchNorm does.

mod barrier;
mod exchange;
mod requests;
mod team;
mod threads;

pub use barrier::{Barrier, Fault, Participant};
pub use exchange::{Exchange, Layer, Shared, across_processes, exchange_for, unshared};
pub use requests::{Request, pending_request, request};
pub use team::Team;
pub use threads::Membership;
