//! The job's processes, through MPI. It moves bytes, and knows nothing of tensors.
//!
//! A blocking call of MPI would wait for ever for a rank that has been stopped. So the collectives here are started and then
//! polled, while a thread finds out whether all ranks are still alive. The few calls that cannot be polled have a
//! watchdog, which ends the process.

use std::ffi::{c_int, c_void};
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use mpi::environment::Universe;
use mpi::ffi::{self, MPI_Comm, MPI_Request};
use mpi::raw::AsRaw;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Root};

use crate::device::nccl::{Leg, Route};

/// A rank that has been silent for this long is taken to be gone.
const SILENCE: Duration = Duration::from_secs(30);
/// Silence is counted in these and not by the clock, so that a job which is suspended as a whole can go on.
const TICK: Duration = Duration::from_millis(20);
/// After a failure, how long a call may still block. NCCL's collectives give up by themselves before that.
const GRACE: Duration = Duration::from_secs(65);

type Linked<T> = Result<T, String>;

/// The library's handles. Its functions are called only while this is locked.
struct Mpi {
    data: SimpleCommunicator,
    heartbeats: SimpleCommunicator,
    /// Dropping it finalizes MPI, so it comes last.
    _universe: Universe,
}

// SAFETY: MPI was started for calls from any thread, one at a time.
unsafe impl Send for Mpi {}

#[derive(Default)]
struct Shared {
    mpi: Mutex<Option<Mpi>>,
    /// After this, MPI is not called again.
    failure: OnceLock<String>,
    /// What a blocking call is doing, since when, and how long it may.
    blocked: Mutex<Option<(&'static str, Instant, Duration)>>,
    ending: AtomicBool,
}

pub struct Link {
    pub rank: usize,
    pub size: usize,
    /// The lowest rank on this machine, and this one's place there.
    pub machine: (usize, usize),
    time_limit: Duration,
    shared: Arc<Shared>,
    heart: Option<JoinHandle<()>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

const SUCCESS: c_int = ffi::MPI_SUCCESS as c_int;

/// MPI's own words for a `status` other than success. The caller holds the lock on MPI.
fn check(status: c_int) -> Linked<()> {
    if status == SUCCESS {
        return Ok(());
    }
    let (mut text, mut len) = ([0u8; ffi::MPI_MAX_ERROR_STRING as usize], 0);
    // SAFETY: the buffer has the size that MPI asks for.
    unsafe { ffi::MPI_Error_string(status, text.as_mut_ptr().cast(), &mut len) };
    Err(format!(
        "MPI failed: {}",
        String::from_utf8_lossy(&text[..len as usize])
    ))
}

/// A copy of `all` whose calls return their errors. By default MPI would end the process.
fn returning_errors(all: &SimpleCommunicator) -> SimpleCommunicator {
    let copy = all.duplicate();
    // SAFETY: both handles are alive.
    unsafe { ffi::MPI_Comm_set_errhandler(copy.as_raw(), ffi::RSMPI_ERRORS_RETURN) };
    copy
}

impl Shared {
    /// Starts a collective on `buffers`, and polls it. `pause` is called in between, and may give up.
    fn run<B>(
        &self,
        buffers: B,
        start: impl FnOnce(&Mpi, &mut B, &mut MPI_Request) -> c_int,
        mut pause: impl FnMut() -> Linked<()>,
    ) -> Linked<B> {
        let sound = || self.failure.get().cloned().map_or(Ok(()), Err);
        sound()?;
        // SAFETY: it is a constant of the library's.
        let (mut buffers, mut request, mut done) =
            (Box::new(buffers), unsafe { ffi::RSMPI_REQUEST_NULL }, 0);
        let mut status = start(
            lock(&self.mpi).as_ref().ok_or("MPI has ended")?,
            &mut buffers,
            &mut request,
        );
        loop {
            let turn = lock(&self.mpi);
            if status == SUCCESS {
                // SAFETY: the request has been started, and its buffers are alive.
                status =
                    unsafe { ffi::MPI_Test(&mut request, &mut done, ffi::RSMPI_STATUS_IGNORE) };
            }
            let checked = check(status);
            drop(turn);
            if done != 0 && checked.is_ok() {
                return Ok(*buffers);
            }
            if let Err(problem) = checked.and_then(|()| sound()).and_then(|()| pause()) {
                // A collective cannot be cancelled, so another rank may still write there.
                std::mem::forget(buffers);
                return Err(self.failure.get_or_init(|| problem).clone());
            }
        }
    }

    fn max<const N: usize>(
        &self,
        on: fn(&Mpi) -> MPI_Comm,
        own: [u32; N],
        pause: impl FnMut() -> Linked<()>,
    ) -> Linked<[u32; N]> {
        let start = |mpi: &Mpi, [own, all]: &mut [[u32; N]; 2], request: &mut _| {
            // SAFETY: both have N words.
            unsafe {
                ffi::MPI_Iallreduce(
                    own.as_ptr().cast(),
                    all.as_mut_ptr().cast(),
                    N as c_int,
                    ffi::RSMPI_UINT32_T,
                    ffi::RSMPI_MAX,
                    on(mpi),
                    request,
                )
            }
        };
        Ok(self.run([own; 2], start, pause)?[1])
    }

    /// Meets the other ranks' hearts once a second, until any of them says that the job ends.
    fn beat(&self) {
        loop {
            let mut silent = Duration::ZERO;
            let pause = || {
                thread::sleep(TICK);
                silent += TICK;
                (silent < SILENCE).then_some(()).ok_or_else(|| {
                    format!("a rank has not answered for {} seconds. It has been stopped or killed, or its machine cannot be reached", SILENCE.as_secs())
                })
            };
            let ending = self.ending.load(Ordering::SeqCst);
            if self.max(|it| it.heartbeats.as_raw(), [ending.into()], pause) != Ok([0]) {
                return;
            }
            if !self.ending.load(Ordering::SeqCst) {
                thread::park_timeout(Duration::from_secs(1));
            }
        }
    }

    fn blocking<T>(&self, what: &'static str, limit: Duration, call: impl FnOnce() -> T) -> T {
        *lock(&self.blocked) = Some((what, Instant::now(), limit));
        let result = call();
        *lock(&self.blocked) = None;
        result
    }

    fn watch(&self) {
        if let Some((what, since, limit)) = *lock(&self.blocked) {
            let failure = self.failure.get();
            if since.elapsed() > failure.map_or(limit, |_| GRACE.min(limit)) {
                let cause = failure.map_or(
                    "not every rank takes part, or they cannot reach each other",
                    |it| it,
                );
                let seconds = since.elapsed().as_secs();
                _ = writeln!(
                    std::io::stderr(),
                    "burn-amp: error: {what} has not returned in {seconds} seconds: {cause}"
                );
                std::process::exit(1);
            }
        }
    }
}

impl Link {
    pub fn start(time_limit: Duration) -> Linked<Self> {
        let shared = Arc::new(Shared::default());
        let watched = Arc::downgrade(&shared);
        let watchdog = move || {
            while watched.upgrade().map(|it| it.watch()).is_some() {
                thread::sleep(Duration::from_secs(1));
            }
        };
        thread::Builder::new()
            .spawn(watchdog)
            .map_err(|error| error.to_string())?;

        let (rank, size, machine) =
            shared.blocking("MPI's start", time_limit.max(SILENCE), || {
                let started = mpi::initialize_with_threading(mpi::Threading::Serialized);
                let (universe, threading) = started
                    .ok_or("MPI starts only once in a process. Make one `World`, and clone it")?;
                if threading < mpi::Threading::Serialized {
                    return Err("this MPI was built without support for threads");
                }
                let all = universe.world();
                let (local, mut lowest) = (all.split_shared(all.rank()), all.rank());
                local.process_at_rank(0).broadcast_into(&mut lowest);
                let found = (
                    all.rank() as usize,
                    all.size() as usize,
                    (lowest as usize, local.rank() as usize),
                );
                *lock(&shared.mpi) = Some(Mpi {
                    data: returning_errors(&all),
                    heartbeats: returning_errors(&all),
                    _universe: universe,
                });
                Ok(found)
            })?;
        let beating = shared.clone();
        let heart = thread::Builder::new()
            .spawn(move || beating.beat())
            .map_err(|error| error.to_string())?;
        Ok(Self {
            rank,
            size,
            machine,
            time_limit,
            shared,
            heart: Some(heart),
        })
    }

    /// Runs a call of another library's that waits for the other ranks, and cannot be interrupted.
    pub fn blocking<T>(&self, what: &'static str, call: impl FnOnce() -> Linked<T>) -> Linked<T> {
        let result = self.shared.blocking(what, self.time_limit.max(GRACE), call);
        result.map_err(|problem| self.shared.failure.get_or_init(|| problem).clone())
    }

    fn within_limit(&self, started: Instant) -> Linked<()> {
        (started.elapsed() < self.time_limit)
            .then_some(())
            .ok_or_else(|| {
                format!(
                    "a rank is alive, but has not come within the time limit of {:?}",
                    self.time_limit
                )
            })
    }

    /// The largest of each word. It is where a rank waits for the others, without a time limit if it is `patient`.
    pub fn max<const N: usize>(&self, own: [u32; N], patient: bool) -> Linked<[u32; N]> {
        let started = Instant::now();
        let pause = || {
            // A short wait must stay short, and a long one leave the processor to others.
            match started.elapsed() {
                waited if waited < Duration::from_millis(1) => thread::yield_now(),
                waited => thread::sleep((waited / 100).min(TICK)),
            }
            if patient {
                Ok(())
            } else {
                self.within_limit(started)
            }
        };
        self.shared.max(|it| it.data.as_raw(), own, pause)
    }

    /// All ranks have just met, and data moves only while MPI is being called.
    fn transfer<B>(
        &self,
        buffers: B,
        sent: usize,
        start: impl FnOnce(MPI_Comm, &mut B, &mut MPI_Request) -> c_int,
    ) -> Linked<B> {
        log::trace!("sending {sent} bytes");
        let started = Instant::now();
        let pause = || {
            thread::yield_now();
            self.within_limit(started)
        };
        self.shared.run(
            buffers,
            |mpi, buffers, request| start(mpi.data.as_raw(), buffers, request),
            pause,
        )
    }

    /// Sends the slices of `from` along `route`, and puts those that come into `to`.
    pub fn exchange<B: AsMut<[u8]>>(
        &self,
        route: &Route,
        mut from: B,
        mut to: B,
    ) -> Linked<[B; 2]> {
        let bytes = from.as_mut().len();
        assert_eq!(to.as_mut().len(), route.size_after(bytes));
        let slice = route.slice_of(bytes);
        let (sends, receives) = (
            self.spans(&route.sends, slice)?,
            self.spans(&route.receives, slice)?,
        );
        let buffers = ([from, to], [sends, receives]);
        let moved = self.transfer(
            buffers,
            route.sent_by(self.rank, bytes),
            |comm, ([from, to], [sends, receives]), request| {
                // SAFETY: the spans lie within their buffers, have an entry for each rank, and live as long as the buffers.
                unsafe {
                    ffi::MPI_Ialltoallv(
                        address(from),
                        sends.lens.as_ptr(),
                        sends.starts.as_ptr(),
                        ffi::RSMPI_UINT32_T,
                        address(to),
                        receives.lens.as_ptr(),
                        receives.starts.as_ptr(),
                        ffi::RSMPI_UINT32_T,
                        comm,
                        request,
                    )
                }
            },
        );
        Ok(moved?.0)
    }

    /// For slices of so many bytes.
    fn spans(&self, legs: &[Leg], slice: usize) -> Linked<Spans> {
        let mut spans = Spans {
            starts: vec![0; self.size],
            lens: vec![0; self.size],
        };
        for leg in legs {
            spans.starts[leg.peer] = words_in(leg.slices.start * slice)?;
            spans.lens[leg.peer] = words_in(leg.slices.len() * slice)?;
        }
        Ok(spans)
    }

    /// Puts what rank r has as its `own` into slice r of `all`.
    pub fn all_gather<B: AsMut<[u8]>>(&self, mut own: B, mut all: B) -> Linked<[B; 2]> {
        assert_eq!(own.as_mut().len() * self.size, all.as_mut().len());
        let bytes = own.as_mut().len();
        let (words, sent) = (words_in(bytes)?, bytes * (self.size - 1));
        self.transfer([own, all], sent, |comm, [own, all], request| {
            // SAFETY: `own` has that many words, and `all` as many for each rank.
            unsafe {
                ffi::MPI_Iallgather(
                    address(own),
                    words,
                    ffi::RSMPI_UINT32_T,
                    address(all),
                    words,
                    ffi::RSMPI_UINT32_T,
                    comm,
                    request,
                )
            }
        })
    }

    pub fn broadcast<B: AsMut<[u8]>>(&self, mut buffer: B, root: usize) -> Linked<B> {
        let len = buffer.as_mut().len();
        let words = words_in(len)?;
        self.transfer(buffer, len, |comm, buffer, request| {
            // SAFETY: it has that many words.
            unsafe {
                ffi::MPI_Ibcast(
                    address(buffer),
                    words,
                    ffi::RSMPI_UINT32_T,
                    root as c_int,
                    comm,
                    request,
                )
            }
        })
    }
}

/// The words of a buffer that go to each rank, or come from it.
struct Spans {
    starts: Vec<c_int>,
    lens: Vec<c_int>,
}

fn address(buffer: &mut impl AsMut<[u8]>) -> *mut c_void {
    buffer.as_mut().as_mut_ptr().cast()
}

fn words_in(bytes: usize) -> Linked<c_int> {
    assert!(bytes.is_multiple_of(4));
    c_int::try_from(bytes / 4).map_err(|_| format!("MPI cannot send {bytes} bytes at once"))
}

/// Every rank does this at about the same time. After a failure MPI is left as it is, since finalizing would wait for the
/// missing rank. The launcher ends a job in which a process exits like that.
impl Drop for Link {
    fn drop(&mut self) {
        self.shared.ending.store(true, Ordering::SeqCst);
        if let Some(heart) = self.heart.take() {
            heart.thread().unpark();
            _ = heart.join();
        }
        let mpi = lock(&self.shared.mpi).take();
        match self.shared.failure.get() {
            None => self.shared.blocking("MPI's end", GRACE, || drop(mpi)),
            Some(_) => std::mem::forget(mpi),
        }
    }
}
