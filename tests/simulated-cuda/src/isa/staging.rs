//! Asynchronous copies to shared memory, and the barriers there that count arrivals. A copy is done at once.

use super::access::{Place, read, take_window};
use super::{Action, Decoder, unknown};
use crate::Result;
use crate::machine::{Warp, lanes};
use crate::memory::SHARED;
use crate::ptx::{Operand, Register};

const MOST_ARRIVALS: u64 = (1 << 20) - 1;

/// An `mbarrier`, which lives in 8 bytes of shared memory.
struct Barrier {
    expected: u64,
    pending: u64,
    /// The parity of the current phase.
    phase: u64,
}

impl Barrier {
    fn load(warp: &mut Warp, lane: usize, place: Place) -> Result<Self> {
        let word = read(warp.bytes(lane, place.of(warp, lane), 8, false)?);
        if word >> 41 != 0 {
            return Err("the barrier has not been initialized".into());
        }
        Ok(Self {
            expected: word & MOST_ARRIVALS,
            pending: word >> 20 & MOST_ARRIVALS,
            phase: word >> 40,
        })
    }

    fn store(self, warp: &mut Warp, lane: usize, place: Place) -> Result<()> {
        let word = self.expected | self.pending << 20 | self.phase << 40;
        let bytes = warp.bytes(lane, place.of(warp, lane), 8, true)?;
        bytes.copy_from_slice(&word.to_le_bytes());
        Ok(())
    }
}

pub fn decode(it: &mut Decoder) -> Result<Action> {
    use Operand::{Address, Register as Value};
    if it.name == "nanosleep" {
        return Ok(Box::new(|_, _| Ok(())));
    }
    if take_window(it) != SHARED || (it.name == "cp") != it.flag("async") {
        return unknown();
    }
    let shared = |base: Register, offset| Place {
        base,
        offset,
        window: SHARED,
    };
    let action = it.choice(&["init", "arrive", "test_wait", "ca", "cg"]);
    Ok(match (it.name, action, it.operands) {
        ("mbarrier", Some("init"), &[Address(base, offset), Value(count)]) => {
            per_lane(move |warp, lane| {
                let expected = warp.registers[count][lane] & MOST_ARRIVALS;
                let fresh = Barrier {
                    expected,
                    pending: expected,
                    phase: 0,
                };
                fresh.store(warp, lane, shared(base, offset))
            })
        }
        ("mbarrier", Some("arrive"), &[Value(token), Address(base, offset)]) => {
            per_lane(move |warp, lane| {
                let mut barrier = Barrier::load(warp, lane, shared(base, offset))?;
                warp.registers[token][lane] = barrier.phase;
                barrier.pending -= 1;
                if barrier.pending == 0 {
                    (barrier.pending, barrier.phase) = (barrier.expected, barrier.phase ^ 1);
                }
                barrier.store(warp, lane, shared(base, offset))
            })
        }
        ("mbarrier", Some("test_wait"), &[Value(over), Address(base, offset), Value(phase)]) => {
            // A token is a parity too.
            it.flag("parity");
            per_lane(move |warp, lane| {
                let barrier = Barrier::load(warp, lane, shared(base, offset))?;
                warp.registers[over][lane] = (barrier.phase ^ warp.registers[phase][lane]) & 1;
                Ok(())
            })
        }
        // It adds an arrival, and makes it when the thread's copies are done.
        ("cp", Some("arrive"), &[Address(base, offset)]) if it.flag("mbarrier") => {
            per_lane(move |warp, lane| Barrier::load(warp, lane, shared(base, offset)).map(drop))
        }
        (
            "cp",
            Some("ca" | "cg"),
            &[
                Address(to, skip),
                Address(base, offset),
                Value(size),
                Value(valid),
            ],
        ) if it.flag("global") => {
            let from = Place {
                base,
                offset,
                window: 0,
            };
            copy(shared(to, skip), from, [size, valid])
        }
        _ => return unknown(),
    })
}

fn per_lane(act: impl Fn(&mut Warp, usize) -> Result<()> + Send + Sync + 'static) -> Action {
    Box::new(move |warp, mask| lanes(mask).try_for_each(|lane| act(warp, lane)))
}

/// The second of the `lengths` is how many bytes are read. Zeros follow them.
fn copy(to: Place, from: Place, lengths: [Register; 2]) -> Action {
    per_lane(move |warp, lane| {
        let [size, valid] = lengths.map(|it| warp.registers[it][lane] as u32 as usize);
        if ![4, 8, 16].contains(&size) || valid > size {
            return Err(format!("it copies {valid} of {size} bytes"));
        }
        let (mut bytes, source) = ([0; 16], from.of(warp, lane));
        if valid > 0 {
            bytes[..valid].copy_from_slice(&warp.bytes(lane, source, size, false)?[..valid]);
        }
        let target = warp.bytes(lane, to.of(warp, lane), size, true)?;
        target.copy_from_slice(&bytes[..size]);
        Ok(())
    })
}
