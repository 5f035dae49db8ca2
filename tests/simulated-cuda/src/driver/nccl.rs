//! The functions of `libnccl` that CubeCL and burn-amp call. [`super::processes`] serves ranks of several processes.

use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::{c_char, c_int, c_uint};
use std::thread::ThreadId;
use std::time::{Duration, SystemTime};

use super::cuda::{Out, done, give};
use super::processes::{Member, Message};
use super::streams::{Mark, Stop, Work};
use super::{Driver, current, wait_for, with};
use crate::Result;
use crate::settings::{Nccl, SETTINGS};

type Status = c_uint;
const SUCCESS: Status = 0;
const SYSTEM_ERROR: Status = 2;
const INVALID_USAGE: Status = 5;
const REMOTE_ERROR: Status = 6;

const FLOAT_32: c_uint = 7;
const SUM: c_uint = 0;

/// A communicator's number, and the two ranks of a send.
type Channel = (usize, Option<[usize; 2]>);
/// The ranks' calls match by their order on a channel.
pub type Key = (Channel, usize);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    AllReduce,
    /// From this part to all the others. A send is one too.
    Broadcast(usize),
}

/// One rank's call.
#[derive(Clone, Copy)]
struct Part {
    device: usize,
    /// Its stream, just before it.
    mark: Mark,
    from: u64,
    to: Option<u64>,
    /// The calling thread, unless the call was in a group.
    alone_on: Option<ThreadId>,
}

struct Collective {
    kind: Kind,
    bytes: usize,
    parts: Vec<Option<Part>>,
    running: bool,
}

struct Rank {
    communicator: usize,
    rank: usize,
    calls: HashMap<Channel, usize>,
}

#[derive(Default)]
pub struct State {
    /// The device of each rank that has joined.
    communicators: Vec<Vec<Option<usize>>>,
    ranks: Vec<Rank>,
    pending: HashMap<Key, Collective>,
    /// By their handles.
    members: HashMap<usize, Member>,
}

thread_local! {
    static GROUPS: Cell<usize> = const { Cell::new(0) };
}

impl State {
    fn rank(&mut self, handle: usize) -> Result<&mut Rank> {
        let found = self.ranks.get_mut(handle.wrapping_sub(1));
        Ok(found.ok_or("the communicator does not exist")?)
    }

    fn join(&mut self, communicator: usize, size: usize, rank: usize, device: usize) -> usize {
        let devices = &mut self.communicators[communicator];
        devices.resize(size, None);
        devices[rank] = Some(device);
        self.ranks.push(Rank {
            communicator,
            rank,
            calls: HashMap::new(),
        });
        self.ranks.len()
    }

    fn verdict(&self, communicator: usize) -> Status {
        let devices = &self.communicators[communicator];
        match (1..devices.len()).any(|at| devices[..at].contains(&devices[at])) {
            true => INVALID_USAGE,
            false => SUCCESS,
        }
    }
}

impl Driver {
    pub(super) fn run_collective(&mut self, key: Key) -> Result<(), Stop> {
        let collective = self.nccl.pending.get_mut(&key).ok_or(Stop::PeerMissing)?;
        let (kind, bytes) = (collective.kind, collective.bytes);
        let parts: Option<Vec<_>> = collective.parts.iter().copied().collect();
        let stalls = SETTINGS.nccl == Nccl::Stalls && kind == Kind::AllReduce && key.1 > 1;
        let parts = parts.filter(|_| !stalls).ok_or(Stop::PeerMissing)?;
        if std::mem::replace(&mut collective.running, true) {
            return Err(Stop::Fault(
                "NCCL calls wait for each other in a circle".into(),
            ));
        }
        if let Err(stop) = parts.iter().try_for_each(|part| self.reach(part.mark)) {
            self.nccl
                .pending
                .entry(key)
                .and_modify(|it| it.running = false);
            return Err(stop);
        }

        let heap = &mut self.machine.heap;
        let first = match kind {
            Kind::AllReduce => parts[0],
            Kind::Broadcast(root) => parts[root],
        };
        let mut result = heap.bytes(first.device, first.from, bytes)?.to_vec();
        for part in parts[1..].iter().filter(|_| kind == Kind::AllReduce) {
            let terms = heap.bytes(part.device, part.from, bytes)?.as_chunks().0;
            for (sum, term) in result.as_chunks_mut().0.iter_mut().zip(terms) {
                *sum = (f32::from_le_bytes(*sum) + f32::from_le_bytes(*term)).to_le_bytes();
            }
        }
        for part in parts {
            if let Some(to) = part.to {
                let heap = &mut self.machine.heap;
                heap.bytes(part.device, to, bytes)?.copy_from_slice(&result);
            }
            let stream = self.stream(part.mark.stream)?;
            stream.queue.pop_front();
            stream.advance(Duration::ZERO);
        }
        self.nccl.pending.remove(&key);
        Ok(())
    }
}

struct Call {
    name: &'static str,
    kind: Kind,
    /// The other rank of a send or a receive.
    peer: Option<c_int>,
    from: u64,
    to: Option<u64>,
}

fn bytes_of(count: usize, element: c_uint) -> Result<usize> {
    let size = [1, 1, 4, 4, 8, 8, 2, 4, 8, 2].get(element as usize);
    Ok(count * size.ok_or("it does not know this NCCL type")?)
}

impl Driver {
    fn queue_in_group(&mut self, stream: usize, messages: Vec<(usize, Message)>) -> Result<()> {
        match GROUPS.get() {
            0 => Err("among processes it takes calls only in a group".into()),
            _ => self.queue_messages(stream, messages),
        }
    }
}

impl Call {
    fn messages(&self, member: &mut Member, bytes: usize) -> Result<Vec<(usize, Message)>> {
        Ok(match (self.kind, self.peer, self.to) {
            (Kind::AllReduce, ..) => return Err("it has no all-reduce among processes".into()),
            (_, Some(peer), to) => vec![member.message(
                "send",
                (peer as usize, to.is_none()),
                to.unwrap_or(self.from),
                bytes,
            )],
            (Kind::Broadcast(root), _, to) => {
                let targets = 0..if member.rank() == root {
                    member.size
                } else {
                    0
                };
                let ends = targets
                    .map(|peer| ((peer, true), self.from))
                    .chain(to.map(|to| ((root, false), to)));
                ends.map(|(way, at)| member.message("broadcast", way, at, bytes))
                    .collect()
            }
        })
    }

    fn queue(self, count: usize, element: c_uint, handle: usize, stream: usize) -> Status {
        done(|driver| {
            driver.count(self.name, 1);
            let bytes = bytes_of(count, element)?;
            if let Some(member) = driver.nccl.members.get_mut(&handle) {
                let messages = self.messages(member, bytes)?;
                return driver.queue_in_group(stream, messages);
            }
            let mark = driver.end_of(stream)?;
            let caller = driver.nccl.rank(handle)?;
            let (communicator, rank) = (caller.communicator, caller.rank);
            let pair = self.peer.map(|peer| match self.to {
                None => [rank, peer as usize],
                Some(_) => [peer as usize, rank],
            });
            let calls = caller.calls.entry((communicator, pair)).or_default();
            *calls += 1;
            let key = ((communicator, pair), *calls);

            let devices = &driver.nccl.communicators[communicator];
            let device = devices[rank].ok_or("the rank has not joined")?;
            let (place, size) = match pair {
                Some(_) => (usize::from(self.to.is_some()), 2),
                None => (rank, devices.len()),
            };
            let collective = driver.nccl.pending.entry(key).or_insert(Collective {
                kind: self.kind,
                bytes,
                parts: vec![None; size],
                running: false,
            });
            if (collective.kind, collective.bytes) != (self.kind, bytes) {
                return Err(format!("the ranks disagree about a call of {}", self.name));
            }
            let alone_on = (GROUPS.get() == 0).then(|| std::thread::current().id());
            let mut earlier = collective.parts.iter().flatten();
            if alone_on.is_some() && earlier.any(|part| part.alone_on == alone_on) {
                return Err(
                    "one thread calls for several ranks outside a group, which can hang".into(),
                );
            }
            collective.parts[place] = Some(Part {
                device,
                mark,
                from: self.from,
                to: self.to,
                alone_on,
            });
            driver.enqueue(stream, device, Work::Collective(key))
        })
    }
}

#[repr(C)]
pub struct UniqueId([u8; 128]);

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetErrorString(status: Status) -> *const c_char {
    match status {
        INVALID_USAGE => c"invalid usage".as_ptr(),
        REMOTE_ERROR => c"remote process exited or there was a network error".as_ptr(),
        _ => c"unhandled system error".as_ptr(),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommGetAsyncError(_handle: usize, status: Out<Status>) -> Status {
    give(
        status,
        if SETTINGS.nccl == Nccl::Breaks {
            REMOTE_ERROR
        } else {
            SUCCESS
        },
    )
}

/// NCCL goes back to the thread's device after its work, and a thread with no context has device 0.
fn open_current_device() {
    if current().is_err() {
        super::lock().count("contexts on device 0", 1);
    }
}

fn new_communicator() -> usize {
    open_current_device();
    let communicators = &mut super::lock().nccl.communicators;
    communicators.push(Vec::new());
    communicators.len() - 1
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetUniqueId(id: Out<UniqueId>) -> Status {
    let now = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_nanos();
    let words = [
        new_communicator(),
        std::process::id() as usize,
        now as usize,
    ]
    .map(usize::to_le_bytes);
    let mut bytes = [0; 128];
    bytes[..24].copy_from_slice(words.as_flattened());
    give(id, UniqueId(bytes))
}

/// It returns when all ranks have called it.
#[unsafe(no_mangle)]
pub extern "C" fn ncclCommInitRank(
    out: Out<usize>,
    size: c_int,
    id: UniqueId,
    rank: c_int,
) -> Status {
    let [communicator, process, time] =
        [0, 1, 2].map(|at| usize::from_le_bytes(id.0.as_chunks().0[at]));
    let (size, rank, device) = (size as usize, rank as usize, with(|_| current()));
    let folder = std::env::temp_dir().join(format!("simulated-nccl-{process}-{time}"));
    if process == std::process::id() as usize {
        let handle = with(|it| Ok(it.nccl.join(communicator, size, rank, device)));
        // A rank of another process makes the folder.
        wait_for(|driver| {
            match driver.nccl.communicators[communicator].contains(&None) && !folder.exists() {
                true => Err(Stop::PeerMissing),
                false => Ok(()),
            }
        });
        if !folder.exists() {
            out.write(handle);
            return super::lock().nccl.verdict(communicator);
        }
    }
    let Some(member) =
        Member::join(folder, [rank, size], device).unwrap_or_else(|fault| super::fail(&fault))
    else {
        return INVALID_USAGE;
    };
    let members = &mut super::lock().nccl.members;
    let handle = usize::MAX - members.len();
    members.insert(handle, member);
    give(out, handle)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommInitAll(
    out: *mut usize,
    size: c_int,
    devices: *const c_int,
) -> Status {
    let (communicator, size) = (new_communicator(), size as usize);
    let state = &mut super::lock().nccl;
    for rank in 0..size {
        // SAFETY: both of the caller's arrays have an entry per rank.
        unsafe {
            let device = devices.add(rank).read() as usize;
            out.add(rank)
                .write(state.join(communicator, size, rank, device));
        }
    }
    state.verdict(communicator)
}

/// The rank's calls that have not run never will.
#[unsafe(no_mangle)]
pub extern "C" fn ncclCommAbort(handle: usize) -> Status {
    done(|driver| {
        let is_member = driver.nccl.members.contains_key(&handle);
        let aborted = if is_member {
            usize::MAX
        } else {
            driver.nccl.rank(handle)?.communicator
        };
        for (at, stream) in driver.streams.iter_mut().enumerate() {
            let (stream, queue) = (at + 1, &mut stream.queue);
            let ours = |work: &&mut Work| match work {
                Work::Collective(key) => key.0.0 == aborted,
                other => is_member && matches!(other, Work::Message(_)),
            };
            let nothing = Mark {
                stream,
                position: 0,
            };
            queue
                .iter_mut()
                .filter(ours)
                .for_each(|it| *it = Work::Wait(nothing));
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGroupStart() -> Status {
    GROUPS.set(GROUPS.get() + 1);
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGroupEnd() -> Status {
    let left = GROUPS.get().checked_sub(1);
    GROUPS.set(left.unwrap_or_else(|| super::fail("no NCCL group has started")));
    open_current_device();
    with(Driver::queue_receives);
    match SETTINGS.nccl {
        Nccl::Refuses => SYSTEM_ERROR,
        _ => SUCCESS,
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclAllReduce(
    from: u64,
    to: u64,
    count: usize,
    element: c_uint,
    operation: c_uint,
    handle: usize,
    stream: usize,
) -> Status {
    if (element, operation) != (FLOAT_32, SUM) {
        super::fail("its only all-reduce is the sum of f32 values");
    }
    let call = Call {
        name: "ncclAllReduce",
        kind: Kind::AllReduce,
        peer: None,
        from,
        to: Some(to),
    };
    call.queue(count, element, handle, stream)
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclBroadcast(
    from: u64,
    to: u64,
    count: usize,
    element: c_uint,
    root: c_int,
    handle: usize,
    stream: usize,
) -> Status {
    let call = Call {
        name: "ncclBroadcast",
        kind: Kind::Broadcast(root as usize),
        peer: None,
        from,
        to: Some(to),
    };
    call.queue(count, element, handle, stream)
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclAllGather(
    from: u64,
    to: u64,
    count: usize,
    element: c_uint,
    handle: usize,
    stream: usize,
) -> Status {
    done(|driver| {
        driver.count("ncclAllGather", 1);
        let member = driver
            .nccl
            .members
            .get_mut(&handle)
            .ok_or("its only all-gather is among processes")?;
        let bytes = bytes_of(count, element)?;
        let ends = (0..member.size).flat_map(|peer| {
            [
                ((peer, true), from),
                ((peer, false), to + (peer * bytes) as u64),
            ]
        });
        let messages = ends
            .map(|(way, at)| member.message("all-gather", way, at, bytes))
            .collect();
        driver.queue_in_group(stream, messages)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclSend(
    from: u64,
    count: usize,
    element: c_uint,
    peer: c_int,
    handle: usize,
    stream: usize,
) -> Status {
    let call = Call {
        name: "ncclSend",
        kind: Kind::Broadcast(0),
        peer: Some(peer),
        from,
        to: None,
    };
    call.queue(count, element, handle, stream)
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclRecv(
    to: u64,
    count: usize,
    element: c_uint,
    peer: c_int,
    handle: usize,
    stream: usize,
) -> Status {
    let call = Call {
        name: "ncclRecv",
        kind: Kind::Broadcast(0),
        peer: Some(peer),
        from: 0,
        to: Some(to),
    };
    call.queue(count, element, handle, stream)
}
