//! The job's processes, through MPI. It moves bytes, and knows nothing of tensors.
//!
//! A blocking call of MPI would wait for ever for a rank that has been stopped. So the collectives here are started and then
//! polled, while a thread finds out whether all ranks are still alive. The few calls that cannot be polled have a
//! watchdog, which ends the process.

use std::ffi::{c_int, c_void};
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use burn_amp_core::{Stopwatch, lock};

use super::mpi::{Handle, Mpi, SUCCESS, THREAD_SERIALIZED};
use crate::device::route::{Leg, Route};

/// A rank that has been silent for this long is taken to be gone.
const SILENCE: Duration = Duration::from_secs(30);
/// The longest sleep between two looks at a collective.
const TICK: Duration = Duration::from_millis(20);
/// After a failure, how long a call may still block. NCCL's collectives give up by themselves before that.
const GRACE: Duration = Duration::from_secs(65);

type Linked<T> = Result<T, String>;

/// MPI, once it has started. Its functions are called only while this is locked.
struct Session {
    mpi: Mpi,
    /// The communicator for the program's calls.
    data: Handle,
    heartbeats: Handle,
}

/// A call that cannot be polled.
#[derive(Clone, Copy)]
struct Blocked {
    what: &'static str,
    waited: Stopwatch,
    limit: Duration,
}

#[derive(Default)]
struct Shared {
    session: Mutex<Option<Session>>,
    /// After this, MPI is not called again.
    failure: OnceLock<String>,
    blocked: Mutex<Option<Blocked>>,
    ending: AtomicBool,
}

pub struct Link {
    pub rank: usize,
    pub size: usize,
    /// The lowest rank on this machine.
    pub machine: usize,
    /// This rank's place among those of its machine.
    pub local_rank: usize,
    time_limit: Duration,
    shared: Arc<Shared>,
    heart: Option<JoinHandle<()>>,
}

impl Shared {
    /// Starts a collective on `buffers`, and polls it. `pause` is called in between, and may give up.
    fn run<B>(
        &self,
        buffers: B,
        start: impl FnOnce(&Session, &mut B, &mut Handle) -> c_int,
        mut pause: impl FnMut() -> Linked<()>,
    ) -> Linked<B> {
        let sound = || self.failure.get().cloned().map_or(Ok(()), Err);
        sound()?;
        let (mut buffers, mut request, mut done) = (Box::new(buffers), 0, 0);
        let mut start = Some(start);
        loop {
            let turn = lock(&self.session);
            let session = turn.as_ref().ok_or("MPI has ended")?;
            let mpi = &session.mpi;
            let begin = start
                .take()
                .map(|it| it(session, &mut buffers, &mut request));
            let mut status = begin.unwrap_or(SUCCESS);
            if status == SUCCESS {
                // SAFETY: the request has been started, and its buffers are alive.
                status = unsafe { (mpi.test)(&mut request, &mut done, mpi.constants.no_status) };
            }
            let checked = mpi.check(status);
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
        on: fn(&Session) -> Handle,
        own: [u32; N],
        pause: impl FnMut() -> Linked<()>,
    ) -> Linked<[u32; N]> {
        let start = |session: &Session, [own, all]: &mut [[u32; N]; 2], request: &mut _| {
            let (mpi, on) = (&session.mpi, on(session));
            let (own, all) = (own.as_ptr().cast(), all.as_mut_ptr().cast());
            let (word, max) = (mpi.constants.word, mpi.constants.max);
            // SAFETY: both have N words.
            unsafe { (mpi.all_reduce)(own, all, N as c_int, word, max, on, request) }
        };
        Ok(self.run([own; 2], start, pause)?[1])
    }

    /// Meets the other ranks' hearts once a second, until any of them says that the job ends.
    fn beat(&self) {
        loop {
            let mut silent = Stopwatch::start();
            let pause = || {
                thread::sleep(TICK);
                let seconds = SILENCE.as_secs();
                let why = "It has been stopped or killed, or its machine cannot be reached";
                let gone = || format!("a rank has not answered for {seconds} seconds. {why}");
                (silent.elapsed() < SILENCE).then_some(()).ok_or_else(gone)
            };
            let ending = self.ending.load(Ordering::SeqCst);
            if self.max(|it| it.heartbeats, [ending.into()], pause) != Ok([0]) {
                return;
            }
            if !self.ending.load(Ordering::SeqCst) {
                thread::park_timeout(Duration::from_secs(1));
            }
        }
    }

    fn blocking<T>(&self, what: &'static str, limit: Duration, call: impl FnOnce() -> T) -> T {
        let waited = Stopwatch::start();
        *lock(&self.blocked) = Some(Blocked {
            what,
            waited,
            limit,
        });
        let result = call();
        *lock(&self.blocked) = None;
        result
    }

    fn watch(&self) {
        if let Some(Blocked {
            what,
            waited,
            limit,
        }) = &mut *lock(&self.blocked)
        {
            let (failure, waited) = (self.failure.get(), waited.elapsed());
            if waited > failure.map_or(*limit, |_| GRACE.min(*limit)) {
                let usual = "not every rank takes part, or they cannot reach each other";
                let (cause, seconds) = (failure.map_or(usual, |it| it), waited.as_secs());
                let message = format!("{what} has not returned in {seconds} seconds: {cause}");
                _ = writeln!(std::io::stderr(), "burn-amp: error: {message}");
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
                thread::sleep(Stopwatch::LONGEST_GAP / 2);
            }
        };
        thread::spawn(watchdog);
        let mut link = Self {
            rank: 0,
            size: 0,
            machine: 0,
            local_rank: 0,
            time_limit,
            shared: shared.clone(),
            heart: None,
        };
        let open = || link.open(Mpi::load()?);
        let session = shared.blocking("MPI's start", time_limit.max(SILENCE), open)?;
        *lock(&shared.session) = Some(session);
        link.heart = Some(thread::spawn(move || shared.beat()));
        Ok(link)
    }

    /// Starts MPI, and finds this rank's place. Until the communicators have their handler, an error ends the process.
    fn open(&mut self, mpi: Mpi) -> Linked<Session> {
        let [mut was_started, mut threading] = [0; 2];
        let [mut rank, mut size, mut local_rank] = [0; 3];
        let [mut local, mut data, mut heartbeats] = [0; 3];
        let (constants, none) = (&mpi.constants, std::ptr::null_mut());
        let (all, same_machine) = (constants.world, constants.same_machine);
        // SAFETY: every handle is the library's own, and the broadcast is of one word.
        unsafe {
            (mpi.initialized)(&mut was_started);
            if was_started != 0 {
                let problem = "MPI starts only once in a process. Make one `World`, and clone it";
                return Err(problem.into());
            }
            mpi.check((mpi.init)(none, none, THREAD_SERIALIZED, &mut threading))?;
            (mpi.rank)(all, &mut rank);
            (mpi.size)(all, &mut size);
            (mpi.split)(all, same_machine, rank, constants.no_info, &mut local);
            (mpi.rank)(local, &mut local_rank);
            let mut lowest = rank;
            (mpi.blocking_broadcast)((&raw mut lowest).cast(), 1, constants.word, 0, local);
            self.machine = lowest as usize;
            for copy in [&mut data, &mut heartbeats] {
                (mpi.duplicate)(all, copy);
                (mpi.set_handler)(*copy, constants.errors_return);
            }
        }
        [self.rank, self.size, self.local_rank] = [rank, size, local_rank].map(|it| it as usize);
        match threading < THREAD_SERIALIZED {
            true => Err("this MPI was built without support for threads".into()),
            false => Ok(Session {
                mpi,
                data,
                heartbeats,
            }),
        }
    }

    /// Runs a call of another library's that waits for the other ranks, and cannot be interrupted.
    #[cfg(feature = "cuda")]
    pub fn blocking<T>(&self, what: &'static str, call: impl FnOnce() -> Linked<T>) -> Linked<T> {
        let result = self.shared.blocking(what, self.time_limit.max(GRACE), call);
        result.map_err(|problem| self.shared.failure.get_or_init(|| problem).clone())
    }

    fn within_limit(&self, waited: Duration) -> Linked<()> {
        let limit = self.time_limit;
        let late =
            || format!("a rank is alive, but has not come within the time limit of {limit:?}");
        (waited < limit).then_some(()).ok_or_else(late)
    }

    /// The largest of each word. It is where a rank waits for the others, without a time limit if it is `patient`.
    pub fn max<const N: usize>(&self, own: [u32; N], patient: bool) -> Linked<[u32; N]> {
        let mut waited = Stopwatch::start();
        let pause = || {
            // A short wait must stay short, and a long one leave the processor to others.
            match waited.elapsed() {
                waited if waited < Duration::from_millis(1) => thread::yield_now(),
                waited => thread::sleep((waited / 100).min(TICK)),
            }
            self.within_limit(if patient {
                Duration::ZERO
            } else {
                waited.elapsed()
            })
        };
        self.shared.max(|it| it.data, own, pause)
    }

    /// All ranks have just met, and data moves only while MPI is being called.
    fn transfer<B>(
        &self,
        buffers: B,
        sent: usize,
        start: impl FnOnce(&Session, &mut B, &mut Handle) -> c_int,
    ) -> Linked<B> {
        log::trace!("sending {sent} bytes");
        let mut waited = Stopwatch::start();
        let pause = || {
            thread::yield_now();
            self.within_limit(waited.elapsed())
        };
        self.shared.run(buffers, start, pause)
    }

    /// Sends the slices of `from` along `route`, and puts those that come into `to`.
    pub fn exchange<B: AsMut<[u8]>>(&self, route: &Route, buffers: [B; 2]) -> Linked<[B; 2]> {
        let [mut from, mut to] = buffers;
        let bytes = from.as_mut().len();
        assert_eq!(to.as_mut().len(), route.size_after(bytes));
        let slice = route.slice_of(bytes);
        let sends = self.spans(&route.sends, slice)?;
        let receives = self.spans(&route.receives, slice)?;
        let sent = route.sent_by(self.rank, bytes);
        let buffers = ([from, to], [sends, receives]);
        let moved = self.transfer(buffers, sent, |session, (buffers, spans), request| {
            let (Session { mpi, data, .. }, word) = (session, session.mpi.constants.word);
            let [from, to] = buffers.each_mut().map(address);
            let [sent, received] = spans.each_ref().map(|it| it.lens.as_ptr());
            let [sent_at, received_at] = spans.each_ref().map(|it| it.starts.as_ptr());
            // SAFETY: the spans lie within their buffers, have an entry for each rank, and live as long as the buffers.
            unsafe {
                (mpi.all_to_all)(
                    from,
                    sent,
                    sent_at,
                    word,
                    to,
                    received,
                    received_at,
                    word,
                    *data,
                    request,
                )
            }
        });
        Ok(moved?.0)
    }

    /// For slices of so many bytes.
    fn spans(&self, legs: &[Leg], slice: usize) -> Linked<Spans> {
        let [mut starts, mut lens] = [(); 2].map(|()| vec![0; self.size]);
        for leg in legs {
            starts[leg.peer] = words_in(leg.slices.start * slice)?;
            lens[leg.peer] = words_in(leg.slices.len() * slice)?;
        }
        Ok(Spans { starts, lens })
    }

    /// Puts what rank r has as its `own` into slice r of `all`.
    pub fn all_gather<B: AsMut<[u8]>>(&self, mut own: B, mut all: B) -> Linked<[B; 2]> {
        assert_eq!(own.as_mut().len() * self.size, all.as_mut().len());
        let bytes = own.as_mut().len();
        let (words, sent) = (words_in(bytes)?, bytes * (self.size - 1));
        self.transfer([own, all], sent, |session, buffers, request| {
            let (Session { mpi, data, .. }, word) = (session, session.mpi.constants.word);
            let [own, all] = buffers.each_mut().map(address);
            // SAFETY: `own` has that many words, and `all` as many for each rank.
            unsafe { (mpi.all_gather)(own, words, word, all, words, word, *data, request) }
        })
    }

    pub fn broadcast<B: AsMut<[u8]>>(&self, mut buffer: B, root: usize) -> Linked<B> {
        let len = buffer.as_mut().len();
        let words = words_in(len)?;
        self.transfer(buffer, len, |session, buffer, request| {
            let (Session { mpi, data, .. }, word) = (session, session.mpi.constants.word);
            // SAFETY: it has that many words.
            unsafe { (mpi.broadcast)(address(buffer), words, word, root as c_int, *data, request) }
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
        let session = lock(&self.shared.session).take();
        if let Some(Session { mpi, .. }) = session.filter(|_| self.shared.failure.get().is_none()) {
            // SAFETY: nothing can call MPI any more.
            self.shared
                .blocking("MPI's end", GRACE, || unsafe { (mpi.finalize)() });
        }
    }
}
