//! Runs the replicas of one step side by side.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use burn::backend::StreamId;
use burn::module::Module;
use burn_amp_core::norms::{Barrier, Fault, Membership, Team};

use super::replica::Replica;
use crate::error::{Error, Result, panic_text};
use crate::gradients::ScaledGradients;
use crate::notice::warn;

pub type Failure = Box<dyn std::error::Error + Send + Sync>;

/// How the replicas run beside each other.
pub struct Manner {
    pub syncs_norms: bool,
    /// Their forward passes draw random numbers, and so must come in a fixed order.
    pub takes_turns: Arc<AtomicBool>,
}

/// A panic, or else the first error, is more likely the cause of the others than their effect. So they sort in that order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Failed {
    has_returned: bool,
    /// How many replicas had ended before it, if they could affect each other.
    place: usize,
    rank: usize,
    message: String,
}

/// Each replica's gradients, and what `work` returned for it. The first runs on this thread.
pub fn run<M: Module, T: Send>(
    replicas: Vec<Replica<M>>,
    streams: &[Option<StreamId>],
    Manner {
        syncs_norms,
        takes_turns: wish,
    }: Manner,
    work: impl Fn(&mut Replica<M>) -> Result<T, Failure> + Sync,
) -> Result<(Vec<ScaledGradients>, Vec<T>)> {
    let takes_turns = replicas.len() > 1 && wish.load(Ordering::SeqCst);
    let team = Team::of(replicas.len(), takes_turns.then(|| wish.clone()));
    // Each stream has a memory pool of its own, so the new threads work on this one's.
    let current = StreamId::current();
    let barrier = (syncs_norms && replicas.len() > 1).then(|| Barrier::new(replicas.len()));
    let in_group = |replica: &mut Replica<M>| -> Result<T, Failure> {
        let explain = |Fault { rank, problem }| {
            format!("cannot normalize across devices: replica {rank} {problem}")
        };
        let enter = |barrier| Membership::enter(barrier, replica.rank(), Barrier::TIME_LIMIT);
        let member = barrier.as_ref().map(enter).transpose().map_err(explain)?;
        let output = work(replica)?;
        if takes_turns {
            replica.flush();
        }
        let fault = member.and_then(|member| member.participant.failure());
        fault.map_or(Ok(output), |fault| Err(explain(fault).into()))
    };
    let run = |mut replica: Replica<M>| {
        let rank = replica.rank();
        let failed = |has_returned, message| Failed {
            has_returned,
            place: 0,
            rank,
            message,
        };
        let (output, place) = team.clone().run(rank, || {
            let stream = streams[rank].unwrap_or(current);
            let work = AssertUnwindSafe(|| stream.executes(|| in_group(&mut replica)));
            let panicked = |panic: Box<_>| format!("it panicked: {}", panic_text(&*panic));
            let output = catch_unwind(work).map_err(|panic| failed(false, panicked(panic)))?;
            output.map_err(|error| failed(true, error.to_string()))
        });
        let output = output.map_err(|failed| Failed { place, ..failed })?;
        Ok((replica.grads, output))
    };
    let finished: Vec<Result<_, Failed>> = std::thread::scope(|scope| {
        let mut replicas = replicas.into_iter();
        let first = replicas.next();
        let others: Vec<_> = replicas.map(|it| scope.spawn(|| run(it))).collect();
        let first = first.map(run);
        let joined = others.into_iter().map(|thread| thread.join());
        let others = joined.map(|result| result.unwrap_or_else(|panic| resume_unwind(panic)));
        first.into_iter().chain(others).collect()
    });

    if takes_turns && !wish.load(Ordering::SeqCst) {
        warn(
            "a replica's forward pass has taken 30 seconds, as it would if it waited for the others. They now run side by side, so a \
             seed no longer fixes their dropout masks",
        );
    }

    let (mut done, mut failures) = (Vec::new(), Vec::new());
    for result in finished {
        match result {
            Ok(result) => done.push(result),
            Err(failed) if team.shares_statistics.load(Ordering::SeqCst) => failures.push(failed),
            Err(failed) => failures.push(Failed { place: 0, ..failed }),
        }
    }
    failures.sort();
    let Some(first) = failures.first() else {
        return Ok(done.into_iter().unzip());
    };
    let alike = failures.iter().filter(|it| it.message == first.message);
    let rank = alike.fold(first.rank, |lowest, it| lowest.min(it.rank));
    let mut message = first.message.clone();
    for other in &failures {
        if !message.contains(&other.message) {
            message += &format!(". Replica {} failed too: {}", other.rank, other.message);
        }
    }
    Err(Error::Replica { rank, message })
}
