//! What this rank has that the others may [fetch](super::loans).

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use super::rendezvous::Wanted;
use crate::error::Result;

/// Gives this rank's pieces of some state.
pub trait Lender: Send + Sync {
    fn piece(&self, wanted: Wanted) -> Result<Piece>;
}

#[derive(Default)]
pub struct Piece {
    /// The place of its first value in the whole.
    pub first: usize,
    pub values: Vec<f32>,
}

/// By their numbers.
#[derive(Default)]
pub struct Lenders {
    /// The latest shard of each sharded model. It outlives the model, since another rank may still want its masters.
    pub shards: HashMap<u64, Arc<dyn Lender>>,
    /// Optimizers' states while this rank is saving them, and by their revisions all shards that it still has.
    pub(super) loans: HashMap<u64, Weak<dyn Lender>>,
}
