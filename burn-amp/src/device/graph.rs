//! Records launches as a graph of CubeCL's. Burn's own `capture` would hide a failure, and run the closure in the graph's place.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use burn::backend::read_sync;
use burn::tensor::DType;
use burn_amp_core::extension::cube::{Buffers, drain};
use burn_amp_core::extension::launch::{bind_handle, whole};
use burn_cubecl::CubeDevice;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::error::{Error, Result, Uncapturable};

/// A recording fails if the pool lacks a buffer that the rehearsal did not need, and on CUDA if another thread allocates or waits.
const ATTEMPTS: usize = 3;

pub struct Graph {
    graph: cubecl::client::Graph,
    kept: Buffers,
}

impl Graph {
    /// Runs `body` as a rehearsal, which compiles its kernels and fills the pool, and then records it. Returns what the recorded call
    /// did. That has not run yet, and each replay writes it anew. Each attempt gives both calls an `A` of its own, and returns it.
    ///
    /// `kept` are the buffers that `body` writes in place. They are readable after a failure too.
    pub fn record<A: Default, T>(
        device: &CubeDevice,
        kept: Buffers,
        mut body: impl FnMut(&A) -> Result<T>,
    ) -> Result<(Self, A, T)> {
        let client = device.client();
        let mut attempts = 0;
        loop {
            drain(device)?;
            client.graph_prepare().map_err(refused)?;
            let (attempt, mut is_rehearsed) = (A::default(), false);
            let recorded = catch_unwind(AssertUnwindSafe(|| {
                // Fusion leaves out what has been dropped before it runs.
                let rehearsed = body(&attempt)?;
                drain(device)?;
                drop(rehearsed);
                drain(device)?;
                read_sync(client.sync()).map_err(refused)?;
                is_rehearsed = true;
                client.start_capture().map_err(refused)?;
                body(&attempt)
            }));
            let drained = drain(device);
            let graph = client.stop_capture();
            if graph.is_err() || !matches!(recorded, Ok(Ok(_))) {
                kept.iter().for_each(revive);
            }
            attempts += 1;
            let output = recorded.unwrap_or_else(|panic| resume_unwind(panic));
            match (graph, drained.map_err(Error::from).and(output)) {
                (Ok(graph), Ok(output)) => return Ok((Self { graph, kept }, attempt, output)),
                (_, Err(error)) if !is_rehearsed => return Err(error),
                _ if attempts < ATTEMPTS => {}
                (_, Err(error @ Error::Capture { .. })) => return Err(error),
                (_, Err(error)) => return Err(refused(error)),
                (Err(error), _) => return Err(refused(error)),
            }
        }
    }

    /// Does not wait for the device. It must be called on the stream of the recording, with Fusion's queue drained.
    pub fn replay(&self) -> Result<()> {
        // SAFETY: CubeCL keeps every page that the graph touches out of the pool, and no tensor that a user can hold is over a buffer
        // that it writes.
        let replayed = unsafe { self.graph.replay() };
        replayed.map_err(|error| {
            self.kept.iter().for_each(revive);
            Error::Execution {
                message: error.to_string(),
            }
        })
    }
}

fn refused(error: impl std::fmt::Display) -> Error {
    let problem = format!(
        "the device has refused to record it. The closure must not read any tensor, wait for the device or use another one, and on \
         CUDA no other thread may use a GPU during the first step with each shape: {error}"
    );
    Error::capture(Uncapturable::Device, problem)
}

#[cube(launch_unchecked)]
pub fn touch(buffer: &mut [u32], never: u32) {
    if never != 0 {
        buffer[0] = 0;
    }
}

/// After a failed recording or replay CubeCL takes all that it would have written for lost, though nothing has run. A launch that could write
/// the buffer, and does not read it, ends that.
fn revive(tensor: &CubeTensor) {
    let (one, buffer) = (
        CubeDim::new_1d(1),
        bind_handle(&whole(tensor).0, DType::U32),
    );
    // SAFETY: it accesses nothing.
    unsafe { touch::launch_unchecked(&tensor.client, CubeCount::new_single(), one, buffer, 0) };
}
