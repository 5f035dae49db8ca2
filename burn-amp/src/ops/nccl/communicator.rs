//! A communicator for the GPUs of this process.
//!
//! CubeCL does not share its streams, so the collectives run on streams of their own. The host orders
//! the two: it waits for every device before a collective, and for the collective after.

use std::collections::HashMap;
use std::ffi::{c_int, c_uint};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use burn::tensor::{DType, Device, ExecutionError, Tensor};
use cubecl::cuda::CudaRuntime;
use cubecl_runtime::runtime::Runtime;
use cudarc::driver::DriverError;
use cudarc::driver::result::{ctx, device, primary_ctx, stream};
use cudarc::driver::sys::{CUresult, CUstream, cuStreamQuery};

use super::buffer::buffer_of;
use super::library::{self, Collective, Comm, NCCL, Nccl, Stream};
use crate::device::cuda_index;

/// Far longer than any model's gradients take, even through the host's memory.
const TIME_LIMIT: Duration = Duration::from_secs(60);

struct Rank {
    comm: Comm,
    context: usize,
    stream: Stream,
}

/// Making one takes seconds, so each list of GPUs has one for the life of the process.
#[derive(Clone)]
pub struct Communicator {
    nccl: &'static Nccl,
    /// After a failure, its message.
    ranks: Arc<Mutex<Result<Vec<Rank>, String>>>,
}

impl std::fmt::Debug for Communicator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Communicator")
    }
}

impl Communicator {
    /// `None` unless the devices are several CUDA GPUs. An error says why NCCL cannot serve them.
    pub fn of(devices: &[Device]) -> Option<Result<Self, String>> {
        static MADE: LazyLock<Mutex<HashMap<Vec<c_int>, Communicator>>> =
            LazyLock::new(Mutex::default);

        let gpus = devices.iter().map(|it| Some(cuda_index(it)? as c_int));
        let gpus: Vec<_> = gpus.collect::<Option<_>>()?;
        if gpus.iter().all(|gpu| *gpu == gpus[0]) {
            return None;
        }
        let mut made = MADE.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = made.get(&gpus).filter(|known| known.works()) {
            return Some(Ok(known.clone()));
        }
        Some(Self::new(&gpus).inspect(|new| _ = made.insert(gpus, new.clone())))
    }

    fn works(&self) -> bool {
        self.ranks.lock().is_ok_and(|ranks| ranks.is_ok())
    }

    fn new(gpus: &[c_int]) -> Result<Self, String> {
        if (1..gpus.len()).any(|at| gpus[..at].contains(&gpus[at])) {
            return Err("NCCL refuses a GPU that is listed twice. List each once".to_owned());
        }
        let (nccl, mut comms) = (NCCL.as_ref()?, vec![0; gpus.len()]);
        // SAFETY: both arrays have an entry per rank.
        let status =
            unsafe { (nccl.comm_init_all)(comms.as_mut_ptr(), gpus.len() as _, gpus.as_ptr()) };
        nccl.check(status)?;

        let rank = |(gpu, comm): (&c_int, Comm)| {
            // SAFETY: the device is the driver's own handle.
            let context = device::get(*gpu).and_then(|it| unsafe { primary_ctx::retain(it) })?;
            let context = context.expose_provenance();
            let stream = in_context(context, || stream::create(stream::StreamKind::NonBlocking))?;
            let stream = stream.expose_provenance();
            Ok(Rank {
                comm,
                context,
                stream,
            })
        };
        let ranks: Result<_, DriverError> = gpus.iter().zip(comms).map(rank).collect();
        let ranks = ranks.map_err(|error| format!("a stream for NCCL failed ({:?})", error.0))?;
        Ok(Self {
            nccl,
            ranks: Arc::new(Mutex::new(Ok(ranks))),
        })
    }

    /// Overwrites each rank's f32 buckets with the sums over all ranks.
    pub fn all_reduce(&self, buckets: &[&[Tensor<1>]]) -> Result<(), ExecutionError> {
        trace(buckets, 2);
        let count = |bucket: &Tensor<1>| bucket.dims()[0];
        let floats = |it: &&[Tensor<1>]| it.iter().all(|bucket| bucket.dtype() == DType::F32);
        assert!(buckets.iter().all(floats), "gradients are summed in f32");
        self.run(
            self.nccl.all_reduce,
            library::FLOAT_32,
            library::SUM,
            count,
            buckets,
        )
    }

    /// Overwrites each rank's buckets with those of the first.
    pub fn broadcast(&self, buckets: &[&[Tensor<1>]]) -> Result<(), ExecutionError> {
        trace(buckets, 1);
        let count = |bucket: &Tensor<1>| bucket.dims()[0] * bucket.dtype().size();
        self.run(self.nccl.broadcast, library::BYTE, 0, count, buckets)
    }

    fn run(
        &self,
        collective: Collective,
        element: c_uint,
        setting: c_int,
        count: impl Fn(&Tensor<1>) -> usize,
        buckets: &[&[Tensor<1>]],
    ) -> Result<(), ExecutionError> {
        let failed = |reason: String| ExecutionError::with_context(reason);
        let counts = |it: &[Tensor<1>]| it.iter().map(&count).collect::<Vec<_>>();
        let lengths = counts(buckets[0]);
        assert!(
            buckets.iter().all(|it| counts(it) == lengths),
            "the ranks' buckets differ"
        );

        // Whatever can fail on one rank alone comes first, since the others would wait for it.
        let mut resources = Vec::new();
        for bucket in buckets.iter().copied().flatten() {
            let buffer = buffer_of(bucket)?;
            let resource = buffer
                .client
                .get_resource::<<CudaRuntime as Runtime>::Server>(buffer.handle);
            resources.push(resource.map_err(|error| failed(error.to_string()))?);
        }

        let mut state = self.ranks.lock().unwrap_or_else(PoisonError::into_inner);
        let ranks = state.as_ref().map_err(|error| failed(error.clone()))?;
        let mut statuses = vec![(self.nccl.group_start)()];
        let calls = ranks
            .iter()
            .flat_map(|rank| lengths.iter().map(move |len| (rank, *len)));
        for ((rank, len), resource) in calls.zip(&resources) {
            let at = resource.resource().ptr;
            // SAFETY: the buffer is on the rank's GPU and has that many elements. No other work is
            // queued on it, and `resources` keeps it in place until the collective has ended.
            statuses
                .push(unsafe { collective(at, at, len, element, setting, rank.comm, rank.stream) });
        }
        statuses.push((self.nccl.group_end)());

        let queued = statuses.into_iter().try_for_each(|it| self.nccl.check(it));
        let Err(error) = queued.and_then(|()| finish(ranks)) else {
            return Ok(());
        };
        for rank in ranks {
            // SAFETY: the state below keeps it from being used again.
            unsafe { (self.nccl.comm_abort)(rank.comm) };
        }
        *state = Err(error.clone());
        Err(failed(error))
    }
}

/// In a ring, each of a collective's `passes` takes a bucket over all links but one.
fn trace(buckets: &[&[Tensor<1>]], passes: usize) {
    for bucket in buckets[0] {
        let bytes = bucket.dims()[0] * bucket.dtype().size();
        log::trace!("moving {} bytes", passes * (buckets.len() - 1) * bytes);
    }
}

/// Leaves the thread's context as it was, since the application may use CUDA too.
fn in_context<T>(
    context: usize,
    call: impl FnOnce() -> Result<T, DriverError>,
) -> Result<T, DriverError> {
    let before = ctx::get_current()?.unwrap_or_default();
    // SAFETY: primary contexts are retained and never released, and `before` was current.
    unsafe {
        ctx::set_current(std::ptr::with_exposed_provenance_mut(context))?;
        let result = call();
        ctx::set_current(before).and(result)
    }
}

/// Polls, because NCCL itself waits without limit where two GPUs cannot reach each other.
fn finish(ranks: &[Rank]) -> Result<(), String> {
    let started = Instant::now();
    for rank in ranks {
        let stream: CUstream = std::ptr::with_exposed_provenance_mut(rank.stream);
        // SAFETY: the stream is never destroyed.
        while let Err(error) =
            in_context(rank.context, || unsafe { cuStreamQuery(stream) }.result())
        {
            if error.0 != CUresult::CUDA_ERROR_NOT_READY {
                return Err(format!("a GPU failed while NCCL ran ({:?})", error.0));
            }
            if started.elapsed() > TIME_LIMIT {
                return Err(format!(
                    "NCCL did not finish within {} seconds. If the GPUs cannot reach each other \
                     directly, set NCCL_P2P_DISABLE=1",
                    TIME_LIMIT.as_secs()
                ));
            }
            std::thread::sleep(started.elapsed() / 20);
        }
    }
    Ok(())
}
