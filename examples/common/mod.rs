//! What the trainers share: flags, devices, data, the loop, progress and the report.
#![allow(dead_code, unused_imports, reason = "each trainer uses a part")]

mod backend;
mod batches;
mod classifier;
mod flags;
mod hardware;
pub mod hub;
mod idx;
mod images;
mod losses;
mod optimizer;
mod peak;
mod plot;
mod program;
mod progress;
mod replay;
mod report;
mod resume;
mod signals;
mod stepper;
mod task;
mod text;
mod trainer;

pub use classifier::{Classifier, Classify};
pub use flags::{Flags, Mode, fraction};
pub use hardware::Hardware;
pub use images::{Data, Images};
pub use optimizer::Decay;
pub use program::{run, say};
pub use resume::{Digest, digest, digest_of_file};
pub use task::{Batch, Loaded, Manner, Part, Task};
pub use text::{OPTICKS, harmless, read_text};
pub use trainer::train;
