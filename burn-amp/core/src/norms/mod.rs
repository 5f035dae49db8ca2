//! What burn-amp tells burn-safe-norm's BatchNorm, and how that shares its statistics, as PyTorch's SyncBatchNorm does.

mod barrier;
mod exchange;
mod requests;
mod team;
mod threads;
mod turns;
mod weightless;

pub use barrier::{Barrier, Fault, Participant};
pub use exchange::{Exchange, Layer, Shared, Size, across_processes, exchange_for, unshared};
pub use requests::{
    Request, Tallies, Tally, add_tallies, request, take_back_batches, tallies, with_request,
};
pub use team::{Team, out_of_turn};
pub use threads::Membership;
pub use weightless::{is_weightless, note_shared_values, take_shared_values, weightless};
