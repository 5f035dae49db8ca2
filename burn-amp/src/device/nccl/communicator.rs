//! A communicator, and the collectives among the GPUs of one process.
//!
//! CubeCL does not share its streams, so the collectives run on streams of their own. The host orders
//! the two: it waits for every device before a collective, and for the collective after.

use std::collections::HashMap;
use std::ffi::{c_int, c_uint};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use burn::tensor::{DType, Device, ExecutionError, Tensor};
use burn_amp_core::lock;
use cudarc::driver::DriverError;
use cudarc::driver::result::{ctx, device, primary_ctx, stream};
use cudarc::driver::sys::{CUresult, CUstream, cuStreamQuery};

use super::Lent;
use super::library::{BYTE, Collective, Comm, FLOAT_32, NCCL, Nccl, SUM, Status, Stream};
use crate::device::cuda_index;
use crate::device::ordered::turn;

/// The environment variable that turns NCCL off, at 0.
const SWITCH: &str = "BURN_AMP_NCCL";

pub fn is_switched_off() -> bool {
    std::env::var_os(SWITCH).is_some_and(|value| value == "0")
}

/// Far longer than any model's gradients take, even through the host's memory.
const TIME_LIMIT: Duration = Duration::from_secs(60);

pub(super) struct Rank {
    pub comm: Comm,
    pub context: usize,
    pub stream: Stream,
}

impl Rank {
    /// It has yet to get its `comm`.
    pub fn open(gpu: c_int) -> Result<Self, String> {
        let open = || {
            // SAFETY: the device is the driver's own handle.
            let context = device::get(gpu).and_then(|it| unsafe { primary_ctx::retain(it) })?;
            let context = context.expose_provenance();
            let stream = in_context(context, || stream::create(stream::StreamKind::NonBlocking))??;
            Ok(Self {
                comm: 0,
                context,
                stream: stream.expose_provenance(),
            })
        };
        open().map_err(gpu_failed)
    }
}

/// Making one takes seconds, so each list of GPUs has one for the life of the process.
#[derive(Clone)]
pub struct Communicator {
    pub(super) nccl: &'static Nccl,
    /// After a failure, its message.
    ranks: Arc<Mutex<Result<Vec<Rank>, String>>>,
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
        let mut made = lock(&MADE);
        if let Some(known) = made.get(&gpus).filter(|known| known.works()) {
            return Some(Ok(known.clone()));
        }
        let new = Self::new(&gpus).and_then(|new| new.try_out(devices).map(|()| new));
        Some(new.inspect(|new| _ = made.insert(gpus, new.clone())))
    }

    /// NCCL connects the GPUs at the first collective, so most of its failures show only then.
    fn try_out(&self, devices: &[Device]) -> Result<(), String> {
        let zeros = |device| Tensor::zeros([1 << 16], (device, DType::F32));
        let buckets: Vec<_> = devices.iter().map(zeros).collect();
        let tried = self.all_reduce(&buckets).and(self.broadcast(&buckets));
        let state = lock(&self.ranks);
        state.as_ref().map_err(String::clone)?;
        tried.map_err(|error| error.to_string())
    }

    fn works(&self) -> bool {
        self.ranks.lock().is_ok_and(|ranks| ranks.is_ok())
    }

    fn new(gpus: &[c_int]) -> Result<Self, String> {
        if (1..gpus.len()).any(|at| gpus[..at].contains(&gpus[at])) {
            return Err("NCCL refuses a GPU that is listed twice. List each once".to_owned());
        }
        if is_switched_off() {
            return Err(format!("{SWITCH} is 0"));
        }
        let (nccl, mut comms) = (NCCL.as_ref()?, vec![0; gpus.len()]);
        let opened = gpus.iter().copied().map(Rank::open);
        let mut ranks = opened.collect::<Result<Vec<_>, _>>()?;

        let _turn = turn();
        // SAFETY: both arrays have an entry per rank.
        let init =
            || unsafe { (nccl.comm_init_all)(comms.as_mut_ptr(), gpus.len() as _, gpus.as_ptr()) };
        nccl.check(in_context(ranks[0].context, init).map_err(gpu_failed)?)?;
        std::iter::zip(&mut ranks, comms).for_each(|(rank, comm)| rank.comm = comm);
        Ok(Self::with(nccl, ranks))
    }

    pub(super) fn with(nccl: &'static Nccl, ranks: Vec<Rank>) -> Self {
        Self {
            nccl,
            ranks: Arc::new(Mutex::new(Ok(ranks))),
        }
    }

    /// Overwrites each GPU's f32 bucket with the sum of all.
    pub fn all_reduce(&self, buckets: &[Tensor<1>]) -> Result<(), ExecutionError> {
        assert!(buckets.iter().all(|it| it.dtype() == DType::F32));
        trace(buckets, 2);
        self.run(self.nccl.all_reduce, (FLOAT_32, 4), SUM, buckets)
    }

    /// Overwrites each GPU's bucket with the first one's.
    pub fn broadcast(&self, buckets: &[Tensor<1>]) -> Result<(), ExecutionError> {
        trace(buckets, 1);
        self.run(self.nccl.broadcast, (BYTE, 1), 0, buckets)
    }

    fn run(
        &self,
        collective: Collective,
        (element, size): (c_uint, usize),
        setting: c_int,
        buckets: &[Tensor<1>],
    ) -> Result<(), ExecutionError> {
        // Whatever can fail on one GPU alone comes first, since the others would wait for it.
        let buffers: Vec<_> = buckets.iter().map(Lent::of).collect::<Result<_, _>>()?;
        assert!(buffers.iter().all(|it| it.bytes == buffers[0].bytes));
        let call = |(rank, Lent { at, bytes, .. }): (&Rank, &Lent)| {
            let Rank { comm, stream, .. } = *rank;
            // SAFETY: the buffer is on the rank's GPU and has that many elements. No other work is
            // queued on it, and it stays in place until the collective has ended.
            unsafe { collective(*at, *at, bytes / size, element, setting, comm, stream) }
        };
        let queue = |ranks: &[Rank]| ranks.iter().zip(&buffers).map(call).collect();
        self.in_group(queue).map_err(ExecutionError::with_context)
    }

    /// Makes `calls` as one group, and waits for them. A failure ends the communicator.
    pub(super) fn in_group(&self, calls: impl Fn(&[Rank]) -> Vec<Status>) -> Result<(), String> {
        let _turn = turn();
        let mut state = lock(&self.ranks);
        let ranks = state.as_ref().map_err(String::clone)?;
        let queue = || {
            let mut statuses = vec![(self.nccl.group_start)()];
            statuses.extend(calls(ranks));
            statuses.push((self.nccl.group_end)());
            statuses.into_iter().try_for_each(|it| self.nccl.check(it))
        };
        let queued = in_context(ranks[0].context, queue).map_err(gpu_failed);
        let Err(error) = queued.flatten().and_then(|()| finish(self.nccl, ranks)) else {
            return Ok(());
        };
        for rank in ranks {
            // SAFETY: the state below keeps it from being used again.
            let abort = || unsafe { (self.nccl.comm_abort)(rank.comm) };
            _ = in_context(rank.context, abort);
        }
        *state = Err(error.clone());
        Err(error)
    }
}

/// In a ring, each of a collective's `passes` takes a bucket over all links but one.
fn trace(buckets: &[Tensor<1>], passes: usize) {
    let bytes = buckets[0].dims()[0] * buckets[0].dtype().size();
    log::trace!("moving {} bytes", passes * (buckets.len() - 1) * bytes);
}

pub(super) fn gpu_failed(error: DriverError) -> String {
    format!("a GPU failed under NCCL ({:?})", error.0)
}

/// On a thread with no context, NCCL would open GPU 0. Afterwards the thread has its own again, since
/// the application may use CUDA too.
pub(super) fn in_context<T>(context: usize, call: impl FnOnce() -> T) -> Result<T, DriverError> {
    let before = ctx::get_current()?.unwrap_or_default();
    // SAFETY: primary contexts are retained and never released.
    unsafe { ctx::set_current(std::ptr::with_exposed_provenance_mut(context)) }?;
    let result = call();
    // SAFETY: it was current.
    unsafe { ctx::set_current(before) }.map(|()| result)
}

/// Polls, because NCCL itself waits without limit where two GPUs cannot reach each other.
fn finish(nccl: &Nccl, ranks: &[Rank]) -> Result<(), String> {
    let mut waited = burn_amp_core::Stopwatch::start();
    for rank in ranks {
        let stream: CUstream = std::ptr::with_exposed_provenance_mut(rank.stream);
        // SAFETY: the stream is never destroyed.
        let query = || unsafe { cuStreamQuery(stream) }.result();
        while let Err(error) = in_context(rank.context, query).flatten() {
            if error.0 != CUresult::CUDA_ERROR_NOT_READY {
                return Err(gpu_failed(error));
            }
            // A network's errors show nowhere else.
            for rank in ranks {
                let mut status = 0;
                // SAFETY: the communicator has not been aborted.
                nccl.check(unsafe { (nccl.async_error)(rank.comm, &mut status) })?;
                nccl.check(status)?;
            }
            if waited.elapsed() > TIME_LIMIT {
                return Err(format!(
                    "NCCL did not finish within {} seconds. If the GPUs of a machine cannot reach each other \
                     directly, set NCCL_P2P_DISABLE=1. Between machines, name the network in NCCL_SOCKET_IFNAME or NCCL_IB_HCA. \
                     {SWITCH}=0 does without NCCL",
                    TIME_LIMIT.as_secs()
                ));
            }
            std::thread::sleep((waited.elapsed() / 20).min(Duration::from_millis(100)));
        }
    }
    Ok(())
}
