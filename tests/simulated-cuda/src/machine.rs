//! Runs a launch: block after block, and in a block each warp as far as its next barrier.

use std::time::Duration;

use crate::Result;
use crate::memory::{self, Heap, POISON, Traffic, part};
use crate::ptx::{Effect, Kernel, Register};

pub const WARP: usize = 32;
pub const MAX_THREADS: u32 = 1024;
pub const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
const MAX_PARAM_BYTES: usize = 32_764;
/// CubeCL lengthens a probe until it takes this long.
const PROBE_TIME: Duration = Duration::from_millis(20);

/// One register of all the threads in a warp.
pub type Lanes = [u64; WARP];
/// A bit for each thread of a warp.
pub type Mask = u32;

pub fn lanes(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize % WARP)?;
        mask &= mask - 1;
        Some(lane)
    })
}

/// What a warp's instructions can reach.
pub struct Warp<'a> {
    pub registers: &'a mut [Lanes],
    device: usize,
    heap: &'a mut Heap,
    shared: &'a mut [u8],
    /// That of each lane in turn.
    local: &'a mut [u8],
    params: &'a mut [u8],
    tables: &'a mut [u8],
    traffic: Option<&'a mut Traffic>,
}

impl Warp<'_> {
    /// The bytes at a generic address. `len` is a power of two.
    #[inline]
    pub fn bytes(&mut self, lane: usize, at: u64, len: usize, writes: bool) -> Result<&mut [u8]> {
        if at & (len as u64 - 1) != 0 {
            return Err(format!("an access of {len} bytes at {at:#x} is misaligned"));
        }
        match memory::split(at) {
            (memory::SHARED, offset) => part(self.shared, offset, len, "shared memory"),
            (memory::LOCAL, offset) => {
                let each = self.local.len() / WARP;
                let own = &mut self.local[lane * each..][..each];
                part(own, offset, len, "local memory")
            }
            (memory::PARAMS | memory::TABLES, _) if writes => Err("it writes a constant".into()),
            (memory::PARAMS, offset) => part(self.params, offset, len, "the parameters"),
            (memory::TABLES, offset) => part(self.tables, offset, len, "the module's data"),
            _ => {
                if let Some(traffic) = &mut self.traffic {
                    traffic.touch(at, writes);
                }
                self.heap.bytes(self.device, at, len)
            }
        }
    }

    pub fn holds(&self, predicate: Register) -> Mask {
        let values = self.registers[predicate].iter().enumerate();
        values.fold(0, |mask, (lane, it)| mask | (*it as Mask & 1) << lane)
    }
}

/// The threads of a warp that have not ended, by their next instruction. The earliest come last.
#[derive(Clone)]
struct Paths(Vec<(usize, Mask)>);

/// Why a warp has stopped running.
#[derive(Clone, Copy)]
enum Stop {
    Ended,
    /// The barrier, and the threads that reached it.
    Barrier(usize, Mask),
    /// For other warps, at this instruction.
    Waits(usize),
}

impl Paths {
    fn add(&mut self, next: usize, mask: Mask) {
        match self.0.binary_search_by(|other| next.cmp(&other.0)) {
            _ if mask == 0 => {}
            Ok(at) => self.0[at].1 |= mask,
            Err(at) => self.0.insert(at, (next, mask)),
        }
    }

    /// Sets `has_passed` if a wait has come to its end.
    fn run(&mut self, kernel: &Kernel, warp: &mut Warp, has_passed: &mut bool) -> Result<Stop> {
        while let Some((mut at, mut mask)) = self.0.pop() {
            let others = self.0.last().map_or(usize::MAX, |(next, _)| *next);
            while at < others {
                let instruction = &kernel.code[at];
                let fault = |problem| kernel.fault(at, problem);
                let active = match instruction.guard {
                    None => mask,
                    Some((predicate, true)) => mask & warp.holds(predicate),
                    Some((predicate, false)) => mask & !warp.holds(predicate),
                };
                match &instruction.effect {
                    _ if active == 0 => {
                        at += 1;
                        continue;
                    }
                    Effect::Compute(action) => {
                        action(warp, active).map_err(fault)?;
                        at += 1;
                        continue;
                    }
                    Effect::Barrier => {
                        self.add(at + 1, mask);
                        return Ok(Stop::Barrier(at, active));
                    }
                    Effect::Wait(test, over) => {
                        test(warp, active).map_err(fault)?;
                        if warp.holds(*over) & active != active {
                            self.add(at, mask);
                            return Ok(Stop::Waits(at));
                        }
                        (at, *has_passed) = (at + 1, true);
                        continue;
                    }
                    Effect::Exit => {}
                    Effect::Jump(None, targets) => self.add(targets[0], active),
                    Effect::Jump(Some(index), targets) => {
                        for lane in lanes(active) {
                            let target = targets.get(warp.registers[*index][lane] as u32 as usize);
                            let target = target.ok_or_else(|| fault("no such target".into()))?;
                            self.add(*target, 1 << lane);
                        }
                    }
                }
                (at, mask) = (at + 1, mask & !active);
                break;
            }
            self.add(at, mask);
        }
        Ok(Stop::Ended)
    }
}

impl Kernel {
    fn fault(&self, at: usize, problem: String) -> String {
        let line = self.code[at].line;
        let text = self.text.lines().nth(line - 1).unwrap_or_default().trim();
        format!("{problem}, in PTX line {line}: {text}")
    }
}

#[derive(Clone)]
pub struct Launch {
    pub kernel: &'static Kernel,
    pub device: usize,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    /// Bytes besides those that the kernel declares.
    pub shared: usize,
    pub params: Vec<u8>,
}

/// What launches work on.
#[derive(Default)]
pub struct Machine {
    pub heap: Heap,
    pub traffic: Option<Traffic>,
    /// Kept between launches, since large kernels need megabytes.
    registers: Vec<Lanes>,
}

impl Launch {
    /// `most_shared` is what the kernel has been allowed.
    pub fn check(&self, most_shared: usize) -> Result<()> {
        let (Self { grid, block, .. }, kernel) = (self, self.kernel);
        let within = |sizes: &[u32; 3], limits: [u32; 3]| {
            (0..3).all(|axis| (1..=limits[axis]).contains(&sizes[axis]))
        };
        let most_threads = kernel.most_threads.unwrap_or(MAX_THREADS).min(MAX_THREADS);
        let shared = kernel.shared + self.shared;
        let what = if !within(grid, MAX_GRID) {
            format!("a grid of {grid:?}")
        } else if !within(block, MAX_BLOCK)
            || block.iter().product::<u32>() > most_threads
            || kernel.required_block.is_some_and(|it| it != *block)
        {
            format!("a block of {block:?}")
        } else if shared > most_shared {
            format!("{shared} bytes of shared memory")
        } else if self.params.len() > MAX_PARAM_BYTES {
            format!("{} bytes of parameters", self.params.len())
        } else {
            return Ok(());
        };
        Err(format!("{what} is past the limits for `{}`", kernel.name))
    }

    /// Autotune's probes of peak speed have no result but their time, and one stores a matrix from a single thread.
    pub fn is_probe(&self) -> bool {
        self.kernel.name.contains("_throughput_")
    }

    pub fn run(mut self, machine: &mut Machine) -> Result<()> {
        let kernel = self.kernel;
        if self.is_probe() {
            std::thread::sleep(PROBE_TIME);
            return Ok(());
        }
        let threads = self.block.iter().product::<u32>() as usize;
        let warps = threads.div_ceil(WARP);
        let needed = machine.registers.len().max(warps * kernel.registers);
        machine.registers.resize(needed, [u64::MAX; WARP]);
        let files = machine.registers.chunks_exact_mut(kernel.registers);
        for (warp, registers) in files.take(warps).enumerate() {
            for (value, register) in &kernel.constants {
                registers[*register] = [*value; WARP];
            }
            for axis in 0..3 {
                let thread = |lane| position((warp * WARP + lane) as u64, self.block)[axis];
                registers[axis] = std::array::from_fn(thread);
                registers[3 + axis] = [self.block[axis].into(); WARP];
                registers[9 + axis] = [self.grid[axis].into(); WARP];
            }
            registers[12] = std::array::from_fn(|lane| lane as u64);
        }

        let mut tables = kernel.tables.clone();
        for block in 0..self.grid.iter().map(|it| u64::from(*it)).product() {
            let ran = self.run_block(block, threads, &mut tables, machine);
            ran.map_err(|problem| format!("`{}`, block {block}: {problem}", kernel.name))?;
            machine.traffic.iter_mut().for_each(Traffic::end_block);
        }
        Ok(())
    }

    fn run_block(
        &mut self,
        block: u64,
        threads: usize,
        tables: &mut [u8],
        machine: &mut Machine,
    ) -> Result<()> {
        let (kernel, warps) = (self.kernel, threads.div_ceil(WARP));
        let whole = |warp: usize| Mask::MAX >> (WARP - (threads - warp * WARP).min(WARP));
        let mut paths: Vec<_> = (0..warps).map(|it| Paths(vec![(0, whole(it))])).collect();
        let mut shared = vec![POISON; kernel.shared + self.shared];
        let mut local = vec![POISON; kernel.local * warps * WARP];
        let place = position(block, self.grid).map(|it| [it; WARP]);
        // A warp that has none has not run since the last barrier.
        let mut stops = vec![None; warps];
        loop {
            let mut has_moved = stops.iter().any(Option::is_none);
            for turn in 0..warps {
                // A missing barrier may hide under one order of the warps, but seldom under both.
                let warp = [turn, warps - 1 - turn][block as usize % 2];
                if matches!(stops[warp], Some(Stop::Ended | Stop::Barrier(..))) {
                    continue;
                }
                let registers = &mut machine.registers[warp * kernel.registers..];
                registers[6..9].copy_from_slice(&place);
                let mut reach = Warp {
                    registers,
                    device: self.device,
                    heap: &mut machine.heap,
                    shared: &mut shared,
                    local: &mut local[warp * WARP * kernel.local..][..WARP * kernel.local],
                    params: &mut self.params,
                    tables,
                    traffic: machine.traffic.as_mut(),
                };
                stops[warp] = Some(paths[warp].run(kernel, &mut reach, &mut has_moved)?);
            }
            let (mut waiting, mut barrier, mut arrived) = (None, None, 0);
            for stop in stops.iter().flatten() {
                match *stop {
                    Stop::Waits(at) => waiting = Some(at),
                    // Warps that have different jobs meet at different instructions.
                    Stop::Barrier(at, mask) => {
                        barrier = Some(at);
                        arrived += mask.count_ones() as usize;
                    }
                    Stop::Ended => {}
                }
            }
            match (waiting, barrier) {
                (Some(_), _) if has_moved => {}
                (Some(at), _) => return Err(kernel.fault(at, "a wait never ends".into())),
                (None, None) => return Ok(()),
                (None, Some(_)) if arrived == threads => stops.fill(None),
                (None, Some(at)) => {
                    let problem = format!("only {arrived} of {threads} threads reach a barrier");
                    return Err(kernel.fault(at, problem));
                }
            }
        }
    }
}

fn position(index: u64, sizes: [u32; 3]) -> [u64; 3] {
    let [x, y, _] = sizes.map(u64::from);
    [index % x, index / x % y, index / x / y]
}
