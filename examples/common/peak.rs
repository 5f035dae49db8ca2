//! The most memory that a device's pool has in use.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::ThreadId;

use anyhow::Result;
use burn::backend::DispatchDevice;
use burn::tensor::{Device, Tensor};
use cubecl::MemoryScope;
use cubecl::client::Client;
use cubecl::logging::{LaunchObservation, LaunchObserver};

struct Readings {
    client: Client,
    /// The one that launches this device's kernels.
    thread: OnceLock<ThreadId>,
    most: AtomicU64,
}

impl LaunchObserver for Readings {
    fn launched(&self, _: &'static str) {
        let thread = std::thread::current().id();
        if *self.thread.get_or_init(|| thread) == thread {
            let usage = self.client.memory_report(MemoryScope::Device).usage();
            self.most.fetch_max(usage.bytes_in_use, Ordering::Relaxed);
        }
    }
}

/// Runs `work`, and reads the pool of `pooled` at each launch, which is slow. All `devices` are idle before and afterwards.
/// There is no figure for the CPU or for a remote device.
pub fn measure<T>(
    pooled: &Device,
    devices: &[Device],
    work: impl FnOnce() -> Result<T>,
) -> Result<(T, Option<u64>)> {
    let pooled = pooled.clone().without_autodiff();
    let DispatchDevice::Cube(cube) = pooled.as_dispatch() else {
        return Ok((work()?, None));
    };
    // A device that has failed says so in a step, with the cause.
    let wait = || devices.iter().chain([&pooled]).for_each(|it| _ = it.sync());
    let (client, thread, most) = (cube.client(), OnceLock::new(), AtomicU64::new(0));
    let readings = Arc::new(Readings {
        client,
        thread,
        most,
    });
    wait();
    let _observation = LaunchObservation::new(readings.clone());
    _ = Tensor::<1>::ones([1], &pooled).exp().try_into_data();
    let output = work()?;
    wait();
    Ok((output, Some(readings.most.load(Ordering::Relaxed))))
}
