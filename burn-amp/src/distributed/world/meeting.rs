//! Where the ranks tell each other what they are about to do, and whether they can. Every transfer comes after such a
//! meeting, so a rank that has failed, left or taken another way gives an error everywhere, and nobody waits for it.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::link::Link;
use super::norms::Pass;
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Call {
    Start,
    Wrap,
    Step,
    Transfer,
    Gather,
    Values,
    Norm(Pass),
    Leave,
}

impl Call {
    pub fn doing(self) -> &'static str {
        match self {
            Self::Start => "is starting",
            Self::Wrap => "is in `Distributed::new`",
            Self::Step => "is in `step`",
            Self::Transfer => "is sending tensors",
            Self::Gather => "is in `gather`, `finish` or `save_checkpoint`",
            Self::Values => "is in `all_gather`",
            Self::Norm(_) => "is in a synchronized norm",
            Self::Leave => "has left the job",
        }
    }
}

/// What each rank has come for, and what it has brought.
pub struct Met {
    pub calls: Vec<Call>,
    payloads: Vec<Vec<u8>>,
}

impl Met {
    /// What each has brought, if all have come for `call`.
    pub fn all_for<T: DeserializeOwned>(&self, call: Call, own_rank: usize) -> Result<Vec<T>> {
        let leaver = self.calls.iter().position(|it| *it == Call::Leave);
        if let Some(rank) = leaver.or_else(|| self.calls.iter().position(|it| *it != call)) {
            let (theirs, ours) = (self.calls[rank].doing(), call.doing());
            let advice = match leaver {
                Some(_) => "If it has failed, its own message says why",
                None => "All ranks must make the same calls in the same order",
            };
            return Err(Error::job(format!(
                "rank {rank} {theirs}, while rank {own_rank} {ours}. {advice}"
            )));
        }
        self.payloads
            .iter()
            .map(|it| decoded(&mut &it[..]))
            .collect()
    }
}

fn decoded<T: DeserializeOwned>(bytes: &mut &[u8]) -> Result<T> {
    ciborium::from_reader(bytes).map_err(|error| {
        Error::job(format!(
            "the ranks run different programs or releases: {error}"
        ))
    })
}

/// When it is dropped, it waits until the other ranks leave too.
pub struct Members(pub Link);

impl Members {
    pub fn meet(&self, call: Call, payload: &impl Serialize) -> Result<Met> {
        let (link, mut note) = (&self.0, Vec::new());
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

        let mut met = Met {
            calls: Vec::new(),
            payloads: Vec::new(),
        };
        for mut note in notes.chunks(room) {
            met.calls.push(decoded(&mut note)?);
            met.payloads.push(note.to_vec());
        }
        Ok(met)
    }

    /// Every rank's value, or an error on all if one has failed. That one gets its own. `meet` is [`meet`](Self::meet) or does more.
    pub fn agree<T: Serialize + DeserializeOwned>(
        &self,
        call: Call,
        own: Result<T>,
        meet: impl FnOnce(&Result<&T, String>) -> Result<Met>,
    ) -> Result<Vec<T>> {
        let met = meet(&own.as_ref().map_err(Error::to_string));
        own?;
        let all = met?
            .all_for::<Result<T, String>>(call, self.0.rank)?
            .into_iter()
            .enumerate();
        all.map(|(rank, theirs)| theirs.map_err(|message| Error::Rank { rank, message }))
            .collect()
    }
}

impl Drop for Members {
    fn drop(&mut self) {
        // Whoever comes for something else gets an error, and then leaves too.
        while self
            .meet(Call::Leave, &())
            .is_ok_and(|met| met.calls.iter().any(|it| *it != Call::Leave))
        {}
    }
}
