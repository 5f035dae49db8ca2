//! Where the ranks tell each other what they are about to do, and whether they can. Every transfer comes after such a
//! rendezvous, so a rank that has failed, left or taken another way gives an error everywhere, and nobody waits for it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicBool, Ordering};

use burn_amp_core::norms::Size;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::link::Link;
use crate::error::{Error, Result};

/// A value that ranks can tell each other.
pub trait Message: Serialize + DeserializeOwned {}
impl<T: Serialize + DeserializeOwned> Message for T {}

/// Models are numbered in the order in which they were wrapped.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Call {
    Start,
    Wrap,
    Backward { samples: usize },
    Unscale { model: u64 },
    Step { model: u64 },
    Fetch(Wanted),
    Load,
    Transfer,
    Gather,
    Values,
    Norm(Pass),
    Leave,
}

/// A tensor of which each rank has a piece.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wanted {
    /// The revision of a shard of masters, or the number of the loan of an optimizer's state.
    pub lender: u64,
    /// The parameter's place in its table.
    pub index: usize,
    pub plane: usize,
}

/// One rank's pass through a shared norm.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pass {
    /// Forward, the checksum of the layer's path. Backward, the number of the forward exchange.
    pub layer: u64,
    pub is_backward: bool,
    /// The length of the totals.
    pub len: usize,
    /// Backward, the ranks that had values.
    pub ranks: usize,
    /// Forward, the rank's part of the batch.
    pub size: Size,
}

impl Call {
    /// Whether ranks that come for these two take part in the same thing.
    pub fn joins(self, other: Self) -> bool {
        match (self, other) {
            (Self::Backward { .. }, Self::Backward { .. }) => true,
            (Self::Norm(ours), Self::Norm(theirs)) => {
                let size = ours.size;
                ours == Pass { size, ..theirs }
            }
            _ => self == other,
        }
    }

    fn doing(self) -> String {
        let place = match self {
            Self::Start => "is starting",
            Self::Wrap => "is in `Distributed::new`, or has changed its model",
            Self::Backward { .. } => "is in `backward`",
            Self::Unscale { .. } => "is in `unscale`",
            Self::Step { model } => return format!("is in `step` of model {model}"),
            Self::Fetch(_) => "is fetching sharded state",
            Self::Load => "is loading a checkpoint",
            Self::Transfer => "is sending tensors",
            Self::Gather => "is in `gather`, `finish`, `to_record` or a checkpoint",
            Self::Values => "is in `all_gather`",
            Self::Norm(_) => "is in a synchronized norm",
            Self::Leave => "has left the job",
        };
        place.to_owned()
    }
}

/// What each rank has come for, and what it has brought.
pub struct Arrivals {
    pub calls: Vec<Call>,
    payloads: Vec<Vec<u8>>,
    own_rank: usize,
}

impl Arrivals {
    /// Fails unless all have come for the same as this rank.
    pub fn expect_one_call(&self) -> Result<()> {
        let (own_rank, call) = (self.own_rank, self.calls[self.own_rank]);
        let leaver = self.calls.iter().position(|it| *it == Call::Leave);
        let Some(rank) = leaver.or(self.calls.iter().position(|it| *it != call)) else {
            return Ok(());
        };
        let (theirs, ours) = (self.calls[rank].doing(), call.doing());
        let advice = match leaver {
            Some(_) => "If it has failed, its own message says why",
            None => "All ranks must make the same calls in the same order",
        };
        let problem = format!("rank {rank} {theirs}, while rank {own_rank} {ours}. {advice}");
        Err(Error::job(problem))
    }

    /// Every rank's value, or an error on all if one has failed. That one gets its own. `meet` takes this rank's to the others.
    pub fn agreed<T: Message>(
        own: Result<T>,
        meet: impl FnOnce(&Result<&T, String>) -> Result<Self>,
    ) -> Result<Vec<T>> {
        let arrivals = meet(&own.as_ref().map_err(Error::to_string));
        let arrivals = own.and(arrivals)?;
        arrivals.expect_one_call()?;
        let value = |(rank, payload): (usize, &Vec<u8>)| {
            let theirs: Result<T, String> = decoded(&mut &payload[..])?;
            theirs.map_err(|message| Error::Rank { rank, message })
        };
        arrivals.payloads.iter().enumerate().map(value).collect()
    }
}

fn decoded<T: DeserializeOwned>(bytes: &mut &[u8]) -> Result<T> {
    let foreign = |error| format!("the ranks run different programs or releases: {error}");
    ciborium::from_reader(bytes).map_err(|error| Error::job(foreign(error)))
}

/// When it is dropped, it waits until the other ranks leave too.
pub struct Rendezvous {
    pub link: Link,
    has_left: AtomicBool,
}

impl Rendezvous {
    pub fn new(link: Link) -> Self {
        let has_left = AtomicBool::new(false);
        Self { link, has_left }
    }

    pub fn meet(&self, call: Call, payload: &impl Serialize) -> Result<Arrivals> {
        let (link, mut note) = (&self.link, Vec::new());
        let written = ciborium::into_writer(&call, &mut note)
            .and_then(|()| ciborium::into_writer(payload, &mut note));
        written.map_err(|error| Error::job(format!("a value cannot be sent: {error}")))?;

        // Most of the time all have the same to say, which a few words can tell.
        let mut hasher = DefaultHasher::new();
        note.hash(&mut hasher);
        let [low, high] = [0, 32].map(|shift| (hasher.finish() >> shift) as u32);
        let own = [note.len().div_ceil(4) as u32, low, !low, high, !high];
        let most = link.max(own, call == Call::Leave).map_err(Error::job)?;
        let room = 4 * most[0] as usize;
        note.resize(room, 0);
        let mut notes = note.repeat(link.size);
        if most[1] != !most[2] || most[3] != !most[4] {
            [_, notes] = link.all_gather(note, notes).map_err(Error::job)?;
        }

        let (mut calls, mut payloads, own_rank) = (Vec::new(), Vec::new(), link.rank);
        for mut note in notes.chunks(room) {
            calls.push(decoded(&mut note)?);
            payloads.push(note.to_vec());
        }
        Ok(Arrivals {
            calls,
            payloads,
            own_rank,
        })
    }

    /// [`Arrivals::agreed`], among ranks that come straight from another rendezvous.
    pub fn agree<T: Message>(&self, call: Call, own: Result<T>) -> Result<Vec<T>> {
        Arrivals::agreed(own, |payload| self.meet(call, payload))
    }

    /// The same at the start, where a process may be alone.
    pub fn agree_among<T: Message>(ranks: Option<&Self>, own: Result<T>) -> Result<Vec<T>> {
        let Some(ranks) = ranks else {
            return Ok(vec![own?]);
        };
        ranks.agree(Call::Start, own)
    }

    /// Returns `own` once every rank has passed its own without an error.
    pub fn when_ready<T>(&self, own: Result<T>) -> Result<T> {
        self.agree(Call::Transfer, own.as_ref().map(drop).map_err(Error::clone))?;
        own
    }

    /// Whoever comes for something else gets an error, and then leaves too. `meet` comes for [`Call::Leave`].
    pub fn leave(&self, meet: impl Fn() -> Result<Arrivals>) {
        let is_early = |all: Arrivals| all.calls.iter().any(|it| *it != Call::Leave);
        if !self.has_left.swap(true, Ordering::Relaxed) {
            while meet().is_ok_and(is_early) {}
        }
    }
}

impl Drop for Rendezvous {
    fn drop(&mut self) {
        self.leave(|| self.meet(Call::Leave, &()));
    }
}
