//! Sums and copies among CUDA GPUs, through NCCL.

mod buffer;
mod communicator;
mod library;
mod processes;

pub use buffer::Lent;
#[cfg(feature = "serve")]
pub use buffer::hosted::{LEND, lend};
pub use communicator::{Communicator, is_switched_off};
pub use processes::Transfer;
