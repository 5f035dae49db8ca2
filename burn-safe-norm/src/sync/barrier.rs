//! Where replicas wait for each other. It knows nothing of tensors.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use burn::module::ParamId;

use super::team::{self, Team};
use crate::Error;

/// How often a waiting replica looks at its team, which wakes nobody.
const LOOK_EVERY: Duration = Duration::from_millis(20);

/// One pass through one layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tag {
    pub layer: ParamId,
    /// How often the layer had run before in this step.
    pub turn: u32,
    pub backward: bool,
}

/// What a replica brings.
#[derive(Clone, Debug)]
pub struct Message {
    /// Per channel.
    pub values: usize,
    /// The address of its γ, which clones share.
    pub weights: usize,
    /// Its totals.
    pub vectors: Vec<f32>,
}

/// By rank.
pub type Messages = BTreeMap<usize, Message>;

/// A step's number, and a tag in it.
type Key = (u64, Tag);

#[derive(Debug)]
pub struct Barrier {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug)]
struct State {
    ranks: Vec<Rank>,
    gathers: HashMap<Key, AllGather>,
    /// The team that entered last, if it is large enough to fill the ranks.
    team: Option<Arc<Team>>,
}

#[derive(Clone, Debug, Default)]
struct Rank {
    /// The steps that it has ended, which is also the number of its current one.
    ended: u64,
    inside: bool,
    left: bool,
    waiting: Option<Key>,
    /// The first error of its latest step that had one.
    failed: Option<(u64, Error)>,
}

#[derive(Debug, Default)]
struct AllGather {
    expected: Vec<usize>,
    messages: Messages,
    /// The replicas that have sent and not yet taken the result.
    present: usize,
}

impl Barrier {
    pub fn new(replicas: usize) -> Self {
        let (ranks, gathers) = (vec![Rank::default(); replicas], HashMap::new());
        Self {
            state: Mutex::new(State {
                ranks,
                gathers,
                team: None,
            }),
            changed: Condvar::new(),
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn leave(&self, rank: usize) {
        if let Some(member) = self.lock().ranks.get_mut(rank) {
            member.left = true;
        }
        self.changed.notify_all();
    }
}

impl State {
    fn failure(&self, rank: usize, step: u64) -> Option<Error> {
        let (failed_in, error) = self.ranks[rank].failed.as_ref()?;
        (*failed_in == step).then(|| error.clone())
    }

    fn absent(&self, key: &Key) -> impl Iterator<Item = usize> {
        let gather = &self.gathers[key];
        let expected = gather.expected.iter().copied();
        expected.filter(|rank| !gather.messages.contains_key(rank))
    }

    /// The absent replicas that may still come.
    fn awaited(&self, key: &Key) -> Vec<usize> {
        let inside = self.ranks.iter().filter(|member| member.inside).count();
        let is_settled =
            |team: &Arc<Team>| !team.has_failed() && inside + team.returned() >= team.size;
        let anyone_outside = !self.team.as_ref().is_some_and(is_settled);
        let may_come = |member: &Rank| {
            member.ended <= key.0 && (member.inside || !member.left && anyone_outside)
        };
        let absent = self.absent(key);
        absent.filter(|rank| may_come(&self.ranks[*rank])).collect()
    }

    /// Whether `from` waits for `rank`, directly or through others.
    fn waits_for(&self, from: usize, rank: usize) -> bool {
        let (mut seen, mut next) = (vec![false; self.ranks.len()], vec![from]);
        while let Some(at) = next.pop() {
            if !std::mem::replace(&mut seen[at], true) {
                next.extend(
                    self.ranks[at]
                        .waiting
                        .iter()
                        .flat_map(|key| self.awaited(key)),
                );
            }
        }
        seen[rank]
    }
}

/// One replica in one step.
#[derive(Clone, Debug)]
pub struct Participant {
    barrier: Arc<Barrier>,
    pub rank: usize,
    step: u64,
    time_limit: Duration,
}

impl Participant {
    pub fn enter(barrier: &Arc<Barrier>, rank: usize, time_limit: Duration) -> Result<Self, Error> {
        let mut state = barrier.lock();
        let replicas = state.ranks.len();
        let team = team::own().filter(|team| team.size >= replicas);
        let step_of = |team: &Option<Arc<Team>>| team.as_ref().map(|team| team.step);
        if step_of(&team) != step_of(&state.team) && !state.ranks.iter().any(|member| member.inside)
        {
            // Whoever missed the last team's step catches up.
            let next = state
                .ranks
                .iter()
                .map(|member| member.ended)
                .max()
                .unwrap_or(0);
            state
                .ranks
                .iter_mut()
                .for_each(|member| member.ended = next);
            state.team = team;
        }
        let problem = match state.ranks.get_mut(rank) {
            None => format!("is not in a group of {replicas}"),
            Some(Rank { left: true, .. }) => "has left the group".to_owned(),
            Some(Rank { inside: true, .. }) => "is in a step already".to_owned(),
            Some(member) => {
                member.inside = true;
                let (barrier, step) = (barrier.clone(), member.ended);
                return Ok(Self {
                    barrier,
                    rank,
                    step,
                    time_limit,
                });
            }
        };
        Err(Error::replica(rank, problem))
    }

    pub fn exit(&self) {
        let member = &mut self.barrier.lock().ranks[self.rank];
        (member.inside, member.ended) = (false, self.step + 1);
        self.barrier.changed.notify_all();
    }

    pub fn failure(&self) -> Option<Error> {
        self.barrier.lock().failure(self.rank, self.step)
    }

    /// Whoever waits for this replica in this step gets the error too.
    pub fn fail(&self, error: Error) {
        let mut state = self.barrier.lock();
        if state.failure(self.rank, self.step).is_none() {
            state.ranks[self.rank].failed = Some((self.step, error));
        }
        self.barrier.changed.notify_all();
    }

    /// Waits until each of `expected`, or of all replicas, has sent on `tag` or ended the step.
    /// `None` if this replica's step has failed.
    pub fn all_gather(
        &self,
        tag: Tag,
        expected: Option<&[usize]>,
        message: Message,
    ) -> Option<Messages> {
        let (key, started) = ((self.step, tag), Instant::now());
        let mut state = self.barrier.lock();
        if state.ranks[self.rank].ended > self.step {
            log::error!(
                "replica {} ran its backward pass after dropping its guard, so its gradients are NaN",
                self.rank
            );
            return None;
        }
        if state.failure(self.rank, self.step).is_some() {
            return None;
        }
        let everyone = 0..state.ranks.len();
        let gather = state.gathers.entry(key).or_default();
        gather.expected = expected.map_or_else(|| everyone.collect(), <[_]>::to_vec);
        gather.messages.insert(self.rank, message);
        gather.present += 1;
        state.ranks[self.rank].waiting = Some(key);
        self.barrier.changed.notify_all();

        let outcome = loop {
            let left = self.time_limit.saturating_sub(started.elapsed());
            if let Some(outcome) = self.outcome(&state, &key, left.is_zero()) {
                break outcome;
            }
            let nap = state.team.as_ref().map_or(left, |_| left.min(LOOK_EVERY));
            let woken = self.barrier.changed.wait_timeout(state, nap);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        };

        state.ranks[self.rank].waiting = None;
        if let Some(gather) = state.gathers.get_mut(&key) {
            gather.present -= 1;
            if outcome.is_err() {
                gather.messages.remove(&self.rank);
            }
            if gather.present == 0 {
                state.gathers.remove(&key);
            }
        }
        if let Err(error) = &outcome {
            state.ranks[self.rank].failed = Some((self.step, error.clone()));
            self.barrier.changed.notify_all();
        }
        outcome.ok()
    }

    fn outcome(&self, state: &State, key: &Key, late: bool) -> Option<Result<Messages, Error>> {
        if let Some(error) = state
            .absent(key)
            .find_map(|it| state.failure(it, self.step))
        {
            return Some(Err(error));
        }
        let awaited = state.awaited(key);
        let Some(first) = awaited.first() else {
            return Some(Ok(state.gathers[key].messages.clone()));
        };
        if let Some(other) = awaited.iter().find(|it| state.waits_for(**it, self.rank)) {
            let advice = match key.1.backward {
                true => {
                    ". A backward pass goes by the graph's depth, so pad sequences to one length"
                }
                false => "",
            };
            let problem = format!(
                "and replica {} wait for each other in different layers. Replicas must run the same \
                 layers in the same order, and be forks of one model{advice}",
                self.rank
            );
            return Some(Err(Error::replica(*other, problem)));
        }
        if state.team.as_ref().is_some_and(|team| team.has_failed()) {
            return Some(Err(Error::replica(
                *first,
                "did not reach the layer, because the step has failed",
            )));
        }
        let problem = || format!("did not reach the layer within {:?}", self.time_limit);
        late.then(|| Err(Error::replica(*first, problem())))
    }
}
