//! NCCL's ranks in several processes. What one sends to another is a file in a folder that their id names.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::PathBuf;

use super::streams::{Stop, Work};
use super::{Driver, wait_for};
use crate::Result;
use crate::settings::{Nccl, SETTINGS};

/// This process's rank.
pub struct Member {
    folder: PathBuf,
    rank: usize,
    pub size: usize,
    device: usize,
    /// Whether each rank is on another machine, by `NCCL_HOSTID`.
    is_far: Vec<bool>,
    /// How many messages have come from each rank, and gone to each. They match by their order.
    counts: HashMap<(usize, bool), usize>,
}

/// A part of a call, between this process's memory and a file.
#[derive(Clone)]
pub struct Message {
    file: PathBuf,
    /// The kind of call, on which both sides must agree.
    kind: &'static str,
    at: u64,
    bytes: usize,
    is_sent: bool,
    is_far: bool,
}

thread_local! {
    /// The receives of this thread's group, with their streams and devices. They come after all its sends.
    static DEFERRED: RefCell<Vec<(usize, usize, Message)>> = const { RefCell::new(Vec::new()) };
}

fn publish(file: &PathBuf, bytes: &[u8]) -> Result<()> {
    let scratch = file.with_extension("new");
    let written = std::fs::write(&scratch, bytes).and_then(|()| std::fs::rename(&scratch, file));
    written.map_err(|error| format!("cannot write {}: {error}", file.display()))
}

impl Member {
    /// Returns when all ranks have called it. `None` if two have one GPU.
    pub fn join(folder: PathBuf, [rank, size]: [usize; 2], device: usize) -> Result<Option<Self>> {
        std::fs::create_dir_all(&folder).map_err(|error| error.to_string())?;
        let note = |rank: usize| folder.join(format!("rank-{rank}"));
        let host = std::env::var("NCCL_HOSTID").unwrap_or_default() + "/";
        publish(
            &note(rank),
            format!("{host}{}", SETTINGS.visible[device]).as_bytes(),
        )?;
        let mut gpus = Vec::new();
        wait_for(|_| {
            gpus = (0..size)
                .map_while(|rank| std::fs::read(note(rank)).ok())
                .collect();
            (gpus.len() == size).then_some(()).ok_or(Stop::PeerMissing)
        });
        let are_distinct = (1..size).all(|at| !gpus[..at].contains(&gpus[at]));
        Ok(are_distinct.then(|| Self {
            folder,
            rank,
            size,
            device,
            is_far: gpus
                .iter()
                .map(|gpu| !gpu.starts_with(host.as_bytes()))
                .collect(),
            counts: HashMap::new(),
        }))
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The next message to `peer`, or from it.
    pub fn message(
        &mut self,
        kind: &'static str,
        (peer, is_sent): (usize, bool),
        at: u64,
        bytes: usize,
    ) -> (usize, Message) {
        let [from, to] = if is_sent {
            [self.rank, peer]
        } else {
            [peer, self.rank]
        };
        let number = self
            .counts
            .entry((peer, is_sent))
            .and_modify(|it| *it += 1)
            .or_default();
        (
            self.device,
            Message {
                file: self.folder.join(format!("{from}-{to}-{number}")),
                kind,
                at,
                bytes,
                is_sent,
                is_far: self.is_far[peer],
            },
        )
    }
}

impl Driver {
    pub(super) fn queue_messages(
        &mut self,
        stream: usize,
        messages: Vec<(usize, Message)>,
    ) -> Result<()> {
        for (device, message) in messages {
            if message.is_sent && message.is_far {
                self.count("bytes to other machines", message.bytes);
            }
            match message.is_sent {
                true => self.enqueue(stream, device, Work::Message(message))?,
                false => DEFERRED.with_borrow_mut(|it| it.push((stream, device, message))),
            }
        }
        Ok(())
    }

    pub(super) fn queue_receives(&mut self) -> Result<()> {
        DEFERRED
            .take()
            .into_iter()
            .try_for_each(|(stream, device, it)| self.enqueue(stream, device, Work::Message(it)))
    }

    /// Moves the message at the front of `stream`.
    pub(super) fn deliver(&mut self, stream: usize) -> Result<(), Stop> {
        let stream = &self.streams[stream - 1];
        let Some(Work::Message(message)) = stream.queue.front() else {
            return Ok(());
        };
        let memory = self
            .machine
            .heap
            .bytes(stream.device, message.at, message.bytes)?;
        if message.is_sent {
            return Ok(publish(
                &message.file,
                &[message.kind.as_bytes(), memory].concat(),
            )?);
        }
        let sent = std::fs::read(&message.file).ok();
        let sent = sent
            .filter(|_| SETTINGS.nccl != Nccl::Breaks)
            .ok_or(Stop::PeerMissing)?;
        let values = sent
            .strip_prefix(message.kind.as_bytes())
            .filter(|it| it.len() == message.bytes);
        memory.copy_from_slice(values.ok_or_else(|| {
            format!("the ranks disagree about a call of NCCL's {}", message.kind)
        })?);
        Ok(std::fs::remove_file(&message.file).map_err(|error| error.to_string())?)
    }
}
