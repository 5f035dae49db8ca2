//! Many tensors as a few flat ones, and how those travel between devices and processes.

mod collective;
mod devices;
mod layout;

pub use collective::{Collective, Member, Sum, Vectors, broadcast};
pub use devices::{Copies, among_devices};
pub use layout::{BUCKET_ELEMENTS, Bucket, Placement};
