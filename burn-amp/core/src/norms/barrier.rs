//! Where the replicas of one process wait for each other.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use burn::module::ParamId;

use super::exchange::{Shared, Size};
use super::team::{TEAM, Team};
use crate::{Stopwatch, lock};

/// How often a waiting replica looks at the time, and at its team, which wakes nobody.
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
    pub size: Size,
    /// The address of its γ, which clones share.
    pub address: usize,
    pub totals: Vec<f32>,
}

#[derive(Clone, Default)]
pub struct Gathered {
    /// By rank.
    pub messages: BTreeMap<usize, Message>,
    /// The size of the group.
    pub replicas: usize,
    /// What the other processes add. The first replica to need it fetches it for all.
    pub across: Arc<OnceLock<Option<Shared>>>,
}

/// What a replica has done wrong.
#[derive(Clone, Debug)]
pub struct Fault {
    pub rank: usize,
    pub problem: String,
}

impl Fault {
    pub fn new(rank: usize, problem: impl Into<String>) -> Self {
        let problem = problem.into();
        Self { rank, problem }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    step: u64,
    tag: Tag,
}

pub struct Barrier {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    ranks: Vec<Rank>,
    gathers: HashMap<Key, AllGather>,
    /// The team that entered last, if it is large enough to fill the ranks.
    team: Option<Arc<Team>>,
}

#[derive(Clone, Default)]
struct Rank {
    /// The steps that it has ended, which is also the number of its current one.
    ended: u64,
    inside: bool,
    left: bool,
    waiting: Option<Key>,
    /// The first error of its latest step that had one.
    failed: Option<(u64, Fault)>,
}

#[derive(Default)]
struct AllGather {
    expected: Vec<usize>,
    gathered: Gathered,
    /// The replicas that have sent and not yet taken the result.
    present: usize,
}

crate::debug_as_name!(Barrier);

fn has_failed(team: &Team) -> bool {
    team.has_failed.load(Ordering::SeqCst)
}

impl Barrier {
    /// It is long, since a first step compiles kernels.
    pub const TIME_LIMIT: Duration = Duration::from_secs(600);

    pub fn new(replicas: usize) -> Arc<Self> {
        let mut state = State::default();
        state.ranks.resize(replicas, Rank::default());
        let (state, changed) = (Mutex::new(state), Condvar::new());
        Arc::new(Self { state, changed })
    }

    pub fn leave(&self, rank: usize) {
        if let Some(member) = lock(&self.state).ranks.get_mut(rank) {
            member.left = true;
        }
        self.changed.notify_all();
    }
}

impl State {
    fn failure(&self, rank: usize, step: u64) -> Option<Fault> {
        let (failed_in, error) = self.ranks[rank].failed.as_ref()?;
        (*failed_in == step).then(|| error.clone())
    }

    fn absent(&self, key: &Key) -> impl Iterator<Item = usize> {
        let gather = &self.gathers[key];
        let expected = gather.expected.iter().copied();
        expected.filter(|rank| !gather.gathered.messages.contains_key(rank))
    }

    /// The absent replicas that may still come.
    fn awaited(&self, key: &Key) -> Vec<usize> {
        let inside = self.ranks.iter().filter(|member| member.inside).count();
        let is_settled = |team: &Arc<Team>| {
            !has_failed(team) && inside + team.returned.load(Ordering::SeqCst) >= team.size
        };
        let anyone_outside = !self.team.as_ref().is_some_and(is_settled);
        let may_come = |member: &Rank| {
            member.ended <= key.step && (member.inside || !member.left && anyone_outside)
        };
        let absent = self.absent(key);
        absent.filter(|rank| may_come(&self.ranks[*rank])).collect()
    }

    /// Whether `from` waits for `rank`, directly or through others.
    fn waits_for(&self, from: usize, rank: usize) -> bool {
        let (mut seen, mut next) = (vec![false; self.ranks.len()], vec![from]);
        while let Some(at) = next.pop() {
            if !std::mem::replace(&mut seen[at], true) {
                let waiting = self.ranks[at].waiting.iter();
                next.extend(waiting.flat_map(|key| self.awaited(key)));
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
    pub fn enter(barrier: &Arc<Barrier>, rank: usize, time_limit: Duration) -> Result<Self, Fault> {
        let mut state = lock(&barrier.state);
        let replicas = state.ranks.len();
        let team = TEAM.with_borrow(Clone::clone);
        if let Some(team) = &team {
            team.shares_statistics.store(true, Ordering::SeqCst);
        }
        let team = team.filter(|team| team.size >= replicas);
        let is_new = team.as_ref().map(Arc::as_ptr) != state.team.as_ref().map(Arc::as_ptr);
        if is_new && !state.ranks.iter().any(|member| member.inside) {
            // Whoever missed the last team's step catches up.
            let next = state.ranks.iter().map(|member| member.ended).max();
            for member in &mut state.ranks {
                member.ended = next.unwrap_or(0);
            }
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
        Err(Fault::new(rank, problem))
    }

    pub fn exit(&self) {
        let member = &mut lock(&self.barrier.state).ranks[self.rank];
        (member.inside, member.ended) = (false, self.step + 1);
        self.barrier.changed.notify_all();
    }

    pub fn failure(&self) -> Option<Fault> {
        lock(&self.barrier.state).failure(self.rank, self.step)
    }

    /// Whoever waits for this replica in this step gets the error too.
    pub fn fail(&self, culprit: usize, problem: &str) {
        let mut state = lock(&self.barrier.state);
        if state.failure(self.rank, self.step).is_none() {
            state.ranks[self.rank].failed = Some((self.step, Fault::new(culprit, problem)));
        }
        self.barrier.changed.notify_all();
    }

    /// Waits until each of `expected`, or of all replicas, has sent on `tag` or ended the step.
    /// `None` if this replica's step has failed.
    pub fn all_gather(
        &self,
        tag: Tag,
        expected: Option<&[usize]>,
        own: Message,
    ) -> Option<Gathered> {
        let step = self.step;
        let (key, mut waited) = (Key { step, tag }, Stopwatch::start());
        let mut state = lock(&self.barrier.state);
        if state.ranks[self.rank].ended > self.step {
            let what = "ran its backward pass after dropping its guard, so its gradients are NaN";
            log::error!("replica {} {what}", self.rank);
            return None;
        }
        if state.failure(self.rank, self.step).is_some() {
            return None;
        }
        let everyone = 0..state.ranks.len();
        let gather = state.gathers.entry(key).or_default();
        gather.expected = expected.map_or_else(|| everyone.clone().collect(), <[_]>::to_vec);
        gather.gathered.replicas = everyone.end;
        gather.gathered.messages.insert(self.rank, own);
        gather.present += 1;
        state.ranks[self.rank].waiting = Some(key);
        self.barrier.changed.notify_all();

        let outcome = loop {
            let left = self.time_limit.saturating_sub(waited.elapsed());
            if let Some(outcome) = self.outcome(&state, &key, left.is_zero()) {
                break outcome;
            }
            let woken = self
                .barrier
                .changed
                .wait_timeout(state, left.min(LOOK_EVERY));
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        };

        state.ranks[self.rank].waiting = None;
        if let Some(gather) = state.gathers.get_mut(&key) {
            gather.present -= 1;
            if outcome.is_err() {
                gather.gathered.messages.remove(&self.rank);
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

    fn outcome(&self, state: &State, key: &Key, late: bool) -> Option<Result<Gathered, Fault>> {
        let failure_of = |rank| state.failure(rank, self.step);
        if let Some(error) = state.absent(key).find_map(failure_of) {
            return Some(Err(error));
        }
        let awaited = state.awaited(key);
        let Some(first) = awaited.first() else {
            return Some(Ok(state.gathers[key].gathered.clone()));
        };
        if let Some(other) = awaited.iter().find(|it| state.waits_for(**it, self.rank)) {
            let padding =
                ". A backward pass goes by the graph's depth, so pad sequences to one length";
            let advice = if key.tag.backward { padding } else { "" };
            let problem = format!(
                "and replica {} wait for each other in different layers. Replicas must run the same \
                 layers in the same order, and be forks of one model{advice}",
                self.rank
            );
            return Some(Err(Fault::new(*other, problem)));
        }
        if state.team.as_ref().is_some_and(|team| has_failed(team)) {
            let problem = "did not reach the layer, because the step has failed";
            return Some(Err(Fault::new(*first, problem)));
        }
        let problem = || format!("did not reach the layer within {:?}", self.time_limit);
        late.then(|| Err(Fault::new(*first, problem())))
    }
}
