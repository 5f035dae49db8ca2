//! Queued work, which runs as late as the driver's rules allow: only when the host waits for something
//! that depends on it, and after all of the other streams' work that the same wait needs.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::Driver;
use crate::machine::Launch;
use crate::{Fault, Result};

/// The point in a stream after `position` pieces of work.
#[derive(Clone, Copy)]
pub struct Mark {
    pub stream: usize,
    pub position: usize,
}

#[derive(Clone)]
pub enum Work {
    Launch(Launch),
    Copy(Transfer),
    Wait(Mark),
    Collective(super::nccl::Key),
    Message(super::processes::Message),
}

pub struct Stream {
    pub device: usize,
    pub queue: VecDeque<Work>,
    /// The seconds that it had worked for at each position that it has reached.
    pub times: Vec<f64>,
}

impl Stream {
    /// The pieces of work that it has finished.
    fn done(&self) -> usize {
        self.times.len() - 1
    }

    /// Takes note that the next piece of work is finished.
    pub fn advance(&mut self, took: Duration) {
        self.times
            .push(self.times[self.done()] + took.as_secs_f64());
    }
}

pub enum Stop {
    /// Another rank has not queued its part of a collective yet.
    PeerMissing,
    Fault(Fault),
}

impl From<Fault> for Stop {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

/// One side of a copy.
#[derive(Clone)]
pub enum Side {
    Device(u64),
    Host(usize),
    /// What pageable host memory held when the copy was queued.
    Staged(Vec<u8>),
}

/// Each side has the distance between its rows.
#[derive(Clone)]
pub struct Transfer {
    pub from: (Side, usize),
    pub to: (Side, usize),
    pub width: usize,
    pub rows: usize,
}

impl Transfer {
    pub fn span(&self, pitch: usize) -> usize {
        (self.rows * pitch + self.width).saturating_sub(pitch)
    }
}

impl Driver {
    pub(super) fn stream(&mut self, handle: usize) -> Result<&mut Stream> {
        let found = self.streams.get_mut(handle.wrapping_sub(1));
        found.ok_or_else(|| format!("{handle:#x} is not a stream that was created"))
    }

    pub(super) fn end_of(&mut self, stream: usize) -> Result<Mark> {
        self.graphs
            .forbid_on(stream, "recording an event, or waiting,")?;
        let found = self.stream(stream)?;
        let position = found.done() + found.queue.len();
        Ok(Mark { stream, position })
    }

    pub(super) fn enqueue(&mut self, stream: usize, device: usize, work: Work) -> Result<()> {
        let other = self.stream(stream)?.device;
        if other != device {
            return Err(format!(
                "work for device {device} is on a stream of device {other}"
            ));
        }
        let work = self.graphs.keep(stream, work)?;
        self.stream(stream)?.queue.extend(work);
        Ok(())
    }

    pub(super) fn finish_device(&mut self, device: usize) -> Result<(), Stop> {
        for stream in 1..=self.streams.len() {
            if self.stream(stream)?.device == device {
                let end = self.end_of(stream)?;
                self.reach(end)?;
            }
        }
        Ok(())
    }

    pub(super) fn reach(&mut self, mark: Mark) -> Result<(), Stop> {
        self.graphs.forbid("waiting for a stream or an event")?;
        let stream = self.stream(mark.stream)?;
        let needed = stream
            .queue
            .iter()
            .take(mark.position.saturating_sub(stream.done()));
        let awaited = needed.filter_map(|work| match work {
            Work::Wait(other) => Some(*other),
            _ => None,
        });
        for other in awaited.collect::<Vec<_>>() {
            self.reach(other)?;
        }

        loop {
            let stream = self.stream(mark.stream)?;
            if stream.done() >= mark.position {
                return Ok(());
            }
            if let Some(&Work::Collective(key)) = stream.queue.front() {
                self.run_collective(key)?;
                continue;
            }
            self.deliver(mark.stream)?;
            let (stream, started) = (self.stream(mark.stream)?, Instant::now());
            match (stream.device, stream.queue.pop_front()) {
                (_, Some(Work::Launch(launch))) => launch.run(&mut self.machine)?,
                (device, Some(Work::Copy(transfer))) => self.copy(device, transfer)?,
                _ => {}
            }
            self.stream(mark.stream)?.advance(started.elapsed());
        }
    }

    fn copy(&mut self, device: usize, mut transfer: Transfer) -> Result<()> {
        let (width, rows) = (transfer.width, transfer.rows);
        if let Side::Host(_) = transfer.to.0 {
            self.count("bytes to the host", width * rows);
        }
        for row in 0..rows {
            let bytes = self.row(device, &mut transfer.from, row, width)?.to_vec();
            let to = self.row(device, &mut transfer.to, row, width)?;
            to.copy_from_slice(&bytes);
        }
        Ok(())
    }

    fn row<'a>(
        &'a mut self,
        device: usize,
        (side, pitch): &'a mut (Side, usize),
        row: usize,
        width: usize,
    ) -> Result<&'a mut [u8]> {
        let start = row * *pitch;
        match side {
            Side::Host(_) if width == 0 => Ok(&mut []),
            Side::Device(at) => self.machine.heap.bytes(device, *at + start as u64, width),
            Side::Staged(bytes) => Ok(&mut bytes[start..][..width]),
            Side::Host(at) => {
                let first = std::ptr::with_exposed_provenance_mut(*at + start);
                // SAFETY: page-locked memory is freed only when all queued work is done, and a copy
                // to other memory runs before the call that asked for it returns.
                Ok(unsafe { std::slice::from_raw_parts_mut(first, width) })
            }
        }
    }
}
