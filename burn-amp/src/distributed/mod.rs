//! One model trained by several processes, each with a part of the batch.

mod alike;
mod checks;
mod layout;
mod model;
mod pieces;
mod saving;
mod shard;
mod step;

pub use model::Distributed;
