//! A communicator of which this process has one rank.

use std::ffi::c_int;

use burn::tensor::Device;

use super::Lent;
use super::communicator::{Communicator, Rank, gpu_failed, in_context};
use super::library::{BYTE, NCCL, UniqueId};
use crate::device::cuda_index;
use crate::device::route::Route;

/// From one buffer to another, among processes.
#[derive(Clone, Copy)]
pub enum Transfer<'a> {
    Along(&'a Route),
    AllGather,
    Broadcast(usize),
}

impl Transfer<'_> {
    /// The size of the target among so many `ranks`, for a source of this `size`.
    pub fn size_after(self, size: usize, ranks: usize) -> usize {
        match self {
            Self::Along(route) => route.size_after(size),
            Self::AllGather => size * ranks,
            Self::Broadcast(_) => size,
        }
    }
}

fn open(device: &Device) -> Result<Rank, String> {
    Rank::open(cuda_index(device).ok_or("the device is not a CUDA GPU")? as c_int)
}

impl Communicator {
    /// Loads NCCL. The `first` rank gets the id that all need to [`join`](Self::join).
    pub fn invitation(device: &Device, first: bool) -> Result<Vec<u8>, String> {
        let (nccl, mut id) = (NCCL.as_ref()?, UniqueId([0; 128]));
        if first {
            let made = in_context(open(device)?.context, || (nccl.get_unique_id)(&mut id));
            nccl.check(made.map_err(gpu_failed)?)?;
        }
        Ok(id.0.to_vec())
    }

    /// Returns once all ranks have called it.
    pub fn join(device: &Device, id: &[u8], rank: usize, size: usize) -> Result<Self, String> {
        let (nccl, mut own) = (NCCL.as_ref()?, open(device)?);
        let id = UniqueId(id.try_into().map_err(|_| "NCCL's id has another length")?);
        let joined = in_context(own.context, || {
            (nccl.comm_init_rank)(&mut own.comm, size as c_int, id, rank as c_int)
        });
        nccl.check(joined.map_err(gpu_failed)?)?;
        Ok(Self::with(nccl, vec![own]))
    }

    /// As this `rank` of `size`, all of which call it with slices of the same length.
    pub fn transfer(
        &self,
        transfer: Transfer,
        [from, to]: &[Lent; 2],
        rank: usize,
        size: usize,
    ) -> Result<(), String> {
        assert_eq!(to.bytes, transfer.size_after(from.bytes, size));
        let sent = match transfer {
            Transfer::Along(route) => route.sent_by(rank, from.bytes),
            Transfer::AllGather => to.bytes - from.bytes,
            Transfer::Broadcast(_) => from.bytes,
        };
        log::trace!("sending {sent} bytes");
        let (nccl, source, target, bytes) = (self.nccl, from.at, to.at, from.bytes);
        self.in_group(|ranks| {
            let (comm, stream) = (ranks[0].comm, ranks[0].stream);
            // SAFETY: the buffers are on this rank's GPU and have those lengths. No other work is queued on them, and they
            // stay in place until the collective has ended.
            unsafe {
                match transfer {
                    Transfer::AllGather => {
                        vec![(nccl.all_gather)(source, target, bytes, BYTE, comm, stream)]
                    }
                    Transfer::Broadcast(root) => {
                        let (call, root) = (nccl.broadcast, root as c_int);
                        vec![call(source, target, bytes, BYTE, root, comm, stream)]
                    }
                    Transfer::Along(route) => {
                        let slice = route.slice_of(from.bytes);
                        let sends = route.sends.iter().map(|leg| (nccl.send, from, leg));
                        let receives = route.receives.iter().map(|leg| (nccl.receive, to, leg));
                        let calls = sends.chain(receives).map(|(call, buffer, leg)| {
                            let start = buffer.at + (leg.slices.start * slice) as u64;
                            let bytes = leg.slices.len() * slice;
                            call(start, bytes, BYTE, leg.peer as c_int, comm, stream)
                        });
                        calls.collect()
                    }
                }
            }
        })
    }
}
