//! Many tensors as a few flat ones, and how those travel between devices and processes.

mod changes;
pub use changes::changed;
mod collective;
mod devices;
mod layout;
#[cfg(feature = "cuda")]
mod nccl;

pub use collective::{Collective, Member, Sparse, Sum, Vectors, broadcast};
pub use devices::Copies;
pub use layout::*;

/// NCCL among CUDA GPUs, and copies otherwise.
pub fn among_devices(devices: Vec<burn::tensor::Device>) -> std::sync::Arc<dyn Collective> {
    #[cfg(feature = "cuda")]
    if let Some(nccl) = nccl::Nccl::among(devices.clone()) {
        return std::sync::Arc::new(nccl);
    }
    std::sync::Arc::new(Copies(devices))
}
