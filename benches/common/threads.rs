//! The processor time of each of Burn's threads, without what it spends on waiting for the others.
//!
//! CubeCL's threads spin on each other's queues. So a timer interrupts each thread, and its processor time since the last sample counts
//! as waiting if it is next to the instruction `pause`, or in `sched_yield`. This needs x86-64 Linux.

use std::time::Duration;

use anyhow::Result;

/// The time of the program's thread, of Fusion's and of the device's.
pub type Busy = [Duration; 3];

/// Runs `work` on this thread.
pub fn busy(work: impl FnOnce() -> Result<()>) -> Result<Busy> {
    cfg_select! {
        all(target_os = "linux", target_arch = "x86_64") => sampler::busy(work),
        _ => work().and(Err(anyhow::anyhow!("only x86-64 Linux can tell work from spinning"))),
    }
}

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod sampler {
    use std::cell::Cell;
    use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

    use super::{Busy, Duration, Result};

    const INTERVAL: libc::timespec = libc::timespec {
        tv_sec: 0,
        tv_nsec: 200_000,
    };
    const PAUSE: [u8; 2] = [0xf3, 0x90];
    /// A loop that spins is about this long on either side of its `pause`.
    const NEAR: usize = 40;

    static NANOSECONDS: [AtomicU64; 3] = [const { AtomicU64::new(0) }; 3];
    static MEASUREMENT: AtomicU64 = AtomicU64::new(0);

    thread_local! {
        /// At the thread's latest sample: the measurement, its processor time, and whether it was waiting.
        static LATEST: Cell<(u64, u64, bool)> = const { Cell::new((0, 0, false)) };
    }

    pub fn busy(work: impl FnOnce() -> Result<()>) -> Result<Busy> {
        MEASUREMENT.fetch_add(1, SeqCst);
        let timers = threads()
            .into_iter()
            .map(start_timer)
            .collect::<Result<Vec<_>>>()?;
        let worked = work();
        for timer in timers {
            // SAFETY: it has been created, and is not used again.
            unsafe { libc::timer_delete(timer) };
        }
        worked.map(|()| {
            NANOSECONDS
                .each_ref()
                .map(|it| Duration::from_nanos(it.swap(0, SeqCst)))
        })
    }

    /// Each one's id, and its place in [`Busy`].
    fn threads() -> Vec<(i32, usize)> {
        let own = std::fs::canonicalize("/proc/thread-self").unwrap_or_default();
        let describe = |thread: std::fs::DirEntry| {
            let name = std::fs::read_to_string(thread.path().join("comm")).ok()?;
            let roles = [
                own.ends_with(thread.file_name()),
                name.starts_with("DSU-"),
                name.starts_with("DSD-"),
            ];
            Some((
                thread.file_name().to_str()?.parse().ok()?,
                roles.iter().position(|it| *it)?,
            ))
        };
        let all = std::fs::read_dir("/proc/self/task")
            .into_iter()
            .flatten()
            .flatten();
        all.filter_map(describe).collect()
    }

    /// The kernel's timers of processor time fire only at its ticks, which are in step with the threads' turns. This one follows the clock.
    fn start_timer((thread, role): (i32, usize)) -> Result<libc::timer_t> {
        let (mut timer, times) = (
            std::ptr::null_mut(),
            libc::itimerspec {
                it_interval: INTERVAL,
                it_value: INTERVAL,
            },
        );
        // SAFETY: the handler has the signature that `SA_SIGINFO` asks for, and makes only calls that a handler may make.
        let failed = unsafe {
            let (mut action, mut event): (libc::sigaction, libc::sigevent) = std::mem::zeroed();
            (action.sa_sigaction, action.sa_flags) = (
                (sample as *const ()).addr(),
                libc::SA_SIGINFO | libc::SA_RESTART,
            );
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_THREAD_ID, libc::SIGPROF);
            (event.sigev_notify_thread_id, event.sigev_value.sival_ptr) =
                (thread, std::ptr::without_provenance_mut(role));
            libc::sigaction(libc::SIGPROF, &action, std::ptr::null_mut()) != 0
                || libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer) != 0
                || libc::timer_settime(timer, 0, &times, std::ptr::null_mut()) != 0
        };
        anyhow::ensure!(!failed, std::io::Error::last_os_error());
        Ok(timer)
    }

    extern "C" fn sample(_: i32, signal: &libc::siginfo_t, context: &libc::ucontext_t) {
        let at = context.uc_mcontext.gregs[libc::REG_RIP as usize] as usize;
        let (first, end, mut time) = (
            (at - NEAR).max(at & !4095),
            (at + NEAR).min((at | 4095) + 1),
            INTERVAL,
        );
        // SAFETY: those bytes are on the page of the code that was running, and a timer's signal has a value.
        let (code, role) = unsafe {
            libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time);
            let code = std::slice::from_raw_parts(
                std::ptr::with_exposed_provenance::<u8>(first),
                end - first,
            );
            (code, signal.si_value().sival_ptr.addr())
        };
        let (measurement, now) = (
            MEASUREMENT.load(SeqCst),
            time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64,
        );
        let (earlier, before, was_waiting) = LATEST.get();
        let is_in = |function: *const (), len: usize| at.wrapping_sub(function.addr()) < len;
        let is_asleep = is_in(libc::syscall as *const (), NEAR)
            || is_in(libc::clock_nanosleep as *const (), 4 * NEAR);
        let is_spinning =
            code.windows(2).any(|it| it == PAUSE) || is_in(libc::sched_yield as *const (), NEAR);
        // The time before a thread fell asleep was spent as its last sample found it. What it spends from then on is this handler's.
        let counts = if is_asleep {
            !was_waiting
        } else {
            !is_spinning
        };
        if counts && earlier == measurement {
            NANOSECONDS[role].fetch_add(now - before, SeqCst);
        }
        LATEST.set((measurement, now, is_asleep || is_spinning));
    }
}
