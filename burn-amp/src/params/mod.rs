//! A module's parameters: walking them, what is known about each, and where their masters are kept.

pub mod compact;
pub mod filling;
pub mod flat;
pub mod groups;
mod masters;
pub mod offloaded;
pub mod plane;
pub mod reader;
mod source;
pub mod statistics;
pub mod survey;
mod table;
pub mod taken;
pub mod walk;
pub mod widen;

use std::collections::HashMap;

use burn::backend::DispatchTensor;
use burn::module::ParamId;

pub use masters::{Masters, ShardedMasters};
pub use offloaded::Upload;
pub use source::Source;
pub use table::{Parameter, Params, Table};

/// Values of parameters, without autodiff.
pub type Values = HashMap<ParamId, DispatchTensor>;
