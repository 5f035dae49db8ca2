//! What a tensor carries in a replay.

use std::sync::{Arc, OnceLock};

use super::judge::{History, Judge};

/// Links a tensor of the real run to its shadow, which is filled in when the journal reaches it.
pub type Trace<T> = Arc<OnceLock<Shadow<T>>>;

#[derive(Debug)]
pub struct Shadow<T> {
    pub reference: T,
    /// The value that its readers got.
    pub value: T,
    pub history: History,
    /// If the provider has not rounded it. A product reads it rounded all the same.
    pub unrounded: Option<Origin>,
}

/// The operation that made a tensor, for a judgement on its rounding.
#[derive(Debug)]
pub struct Origin {
    pub operation: &'static str,
    pub inputs: Vec<History>,
    pub judge: Judge,
}
