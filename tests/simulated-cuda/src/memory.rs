//! Device memory. An address is a region's number and an offset, so the host cannot follow one, and an
//! index that runs off one allocation never lands in another.

use std::collections::HashSet;

use crate::Result;
use crate::settings::SETTINGS;

/// Fresh memory holds this. It reads as NaN in every float type, and as an index out of bounds.
pub const POISON: u8 = 0xff;

const OFFSET_BITS: u32 = 40;

/// Where a block's own spaces, and the tables of its module, lie among the generic addresses.
pub const SHARED: u64 = 1 << OFFSET_BITS;
pub const LOCAL: u64 = 2 << OFFSET_BITS;
pub const PARAMS: u64 = 3 << OFFSET_BITS;
pub const TABLES: u64 = 4 << OFFSET_BITS;
const FIRST_ALLOCATION: usize = 8;

/// The start of the region, and the offset in it.
pub fn split(address: u64) -> (u64, usize) {
    let offset = address & ((1 << OFFSET_BITS) - 1);
    (address - offset, offset as usize)
}

struct Allocation {
    device: usize,
    bytes: Vec<u8>,
}

/// The allocations of all devices. No address is used twice.
#[derive(Default)]
pub struct Heap(Vec<Option<Allocation>>);

impl Heap {
    pub fn allocate(&mut self, device: usize, len: usize) -> u64 {
        let address = ((FIRST_ALLOCATION + self.0.len()) as u64) << OFFSET_BITS;
        // Zeros take no room until they are written.
        let bytes = vec![if SETTINGS.empty_launches { 0 } else { POISON }; len];
        self.0.push(Some(Allocation { device, bytes }));
        address
    }

    pub fn free(&mut self, address: u64) -> Result<()> {
        let entry = self.entry(address).filter(|_| split(address).1 == 0);
        let freed = entry.and_then(Option::take).map(drop);
        freed.ok_or_else(|| format!("{address:#x} is not the start of a live allocation"))
    }

    pub fn in_use(&self, device: usize) -> usize {
        let own = self.0.iter().flatten().filter(|it| it.device == device);
        own.map(|it| it.bytes.len()).sum()
    }

    fn entry(&mut self, address: u64) -> Option<&mut Option<Allocation>> {
        let region = (address >> OFFSET_BITS) as usize;
        self.0.get_mut(region.wrapping_sub(FIRST_ALLOCATION))
    }

    /// `len` bytes, as `device` may see them.
    #[inline]
    pub fn bytes(&mut self, device: usize, address: u64, len: usize) -> Result<&mut [u8]> {
        match self.entry(address) {
            // An empty buffer may have any address.
            _ if len == 0 => Ok(&mut []),
            Some(Some(it)) => match it.device {
                owner if owner == device => {
                    part(&mut it.bytes, split(address).1, len, "an allocation")
                }
                owner => Err(format!("{address:#x} is on device {owner}, not {device}")),
            },
            Some(None) => Err(format!("{address:#x} has been freed")),
            None => Err(format!("{address:#x} is out of bounds of every allocation")),
        }
    }
}

#[inline]
pub fn part<'a>(all: &'a mut [u8], at: usize, len: usize, name: &str) -> Result<&'a mut [u8]> {
    let size = all.len();
    all.get_mut(at..at.saturating_add(len)).ok_or_else(|| {
        format!("{len} bytes at offset {at} are out of bounds of {name}, which has {size}")
    })
}

/// Counts what passes between the blocks and global memory: each 32-byte sector that a block reads
/// and each that it writes, once per block, as if its cache kept all and no block shared any.
#[derive(Default)]
pub struct Traffic {
    sectors: HashSet<(u64, bool)>,
    pub bytes: u64,
}

impl Traffic {
    const SECTOR: u64 = 32;

    pub fn touch(&mut self, address: u64, writes: bool) {
        self.sectors.insert((address / Self::SECTOR, writes));
    }

    pub fn end_block(&mut self) {
        self.bytes += self.sectors.drain().count() as u64 * Self::SECTOR;
    }
}
