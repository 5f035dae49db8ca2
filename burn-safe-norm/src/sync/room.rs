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
pub struct Topic {
    pub layer: ParamId,
    /// How often the layer had run before in this step.
    pub turn: u32,
    pub backward: bool,
}

/// What a replica brings.
#[derive(Clone, Debug)]
pub struct Post {
    /// Per channel.
    pub values: usize,
    /// The address of its γ, which clones share.
    pub weights: usize,
    /// One after another.
    pub vectors: Vec<f32>,
}

/// By rank.
pub type Posts = BTreeMap<usize, Post>;

/// A step's number, and a topic in it.
type Key = (u64, Topic);

#[derive(Debug)]
pub struct Room {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug)]
struct State {
    seats: Vec<Seat>,
    meetings: HashMap<Key, Meeting>,
    /// The team that entered last, if it is large enough to fill the seats.
    team: Option<Arc<Team>>,
}

#[derive(Clone, Debug, Default)]
struct Seat {
    /// The steps that it has ended, which is also the number of its current one.
    ended: u64,
    inside: bool,
    left: bool,
    waiting: Option<Key>,
    /// The first error of its latest step that had one.
    failed: Option<(u64, Error)>,
}

#[derive(Debug, Default)]
struct Meeting {
    expected: Vec<usize>,
    posts: Posts,
    /// The replicas that have posted and not yet taken the result.
    present: usize,
}

impl Room {
    pub fn new(replicas: usize) -> Self {
        let (seats, meetings) = (vec![Seat::default(); replicas], HashMap::new());
        Self {
            state: Mutex::new(State {
                seats,
                meetings,
                team: None,
            }),
            changed: Condvar::new(),
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn leave(&self, rank: usize) {
        if let Some(seat) = self.lock().seats.get_mut(rank) {
            seat.left = true;
        }
        self.changed.notify_all();
    }
}

impl State {
    fn failure(&self, rank: usize, step: u64) -> Option<Error> {
        let (failed_in, error) = self.seats[rank].failed.as_ref()?;
        (*failed_in == step).then(|| error.clone())
    }

    fn absent(&self, key: &Key) -> impl Iterator<Item = usize> {
        let meeting = &self.meetings[key];
        let expected = meeting.expected.iter().copied();
        expected.filter(|rank| !meeting.posts.contains_key(rank))
    }

    /// The absent replicas that may still come.
    fn awaited(&self, key: &Key) -> Vec<usize> {
        let inside = self.seats.iter().filter(|seat| seat.inside).count();
        let is_settled =
            |team: &Arc<Team>| !team.has_failed() && inside + team.returned() >= team.size;
        let anyone_outside = !self.team.as_ref().is_some_and(is_settled);
        let may_come =
            |seat: &Seat| seat.ended <= key.0 && (seat.inside || !seat.left && anyone_outside);
        let absent = self.absent(key);
        absent.filter(|rank| may_come(&self.seats[*rank])).collect()
    }

    /// Whether `from` waits for `rank`, directly or through others.
    fn waits_for(&self, from: usize, rank: usize) -> bool {
        let (mut seen, mut next) = (vec![false; self.seats.len()], vec![from]);
        while let Some(at) = next.pop() {
            if !std::mem::replace(&mut seen[at], true) {
                next.extend(
                    self.seats[at]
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
pub struct Place {
    room: Arc<Room>,
    pub rank: usize,
    step: u64,
    time_limit: Duration,
}

impl Place {
    pub fn enter(room: &Arc<Room>, rank: usize, time_limit: Duration) -> Result<Self, Error> {
        let mut state = room.lock();
        let replicas = state.seats.len();
        let team = team::own().filter(|team| team.size >= replicas);
        let step_of = |team: &Option<Arc<Team>>| team.as_ref().map(|team| team.step);
        if step_of(&team) != step_of(&state.team) && !state.seats.iter().any(|seat| seat.inside) {
            // Whoever missed the last team's step catches up.
            let next = state.seats.iter().map(|seat| seat.ended).max().unwrap_or(0);
            state.seats.iter_mut().for_each(|seat| seat.ended = next);
            state.team = team;
        }
        let problem = match state.seats.get_mut(rank) {
            None => format!("is not in a group of {replicas}"),
            Some(Seat { left: true, .. }) => "has left the group".to_owned(),
            Some(Seat { inside: true, .. }) => "is in a step already".to_owned(),
            Some(seat) => {
                seat.inside = true;
                let (room, step) = (room.clone(), seat.ended);
                return Ok(Self {
                    room,
                    rank,
                    step,
                    time_limit,
                });
            }
        };
        Err(Error::replica(rank, problem))
    }

    pub fn exit(&self) {
        let seat = &mut self.room.lock().seats[self.rank];
        (seat.inside, seat.ended) = (false, self.step + 1);
        self.room.changed.notify_all();
    }

    pub fn failure(&self) -> Option<Error> {
        self.room.lock().failure(self.rank, self.step)
    }

    /// Whoever waits for this replica in this step gets the error too.
    pub fn fail(&self, error: Error) {
        let mut state = self.room.lock();
        if state.failure(self.rank, self.step).is_none() {
            state.seats[self.rank].failed = Some((self.step, error));
        }
        self.room.changed.notify_all();
    }

    /// Waits until each of `expected`, or of all replicas, has posted on `topic` or ended the step.
    /// `None` if this replica's step has failed.
    pub fn meet(&self, topic: Topic, expected: Option<&[usize]>, post: Post) -> Option<Posts> {
        let (key, started) = ((self.step, topic), Instant::now());
        let mut state = self.room.lock();
        if state.seats[self.rank].ended > self.step {
            log::error!(
                "replica {} ran its backward pass after dropping its guard, so its gradients are NaN",
                self.rank
            );
            return None;
        }
        if state.failure(self.rank, self.step).is_some() {
            return None;
        }
        let everyone = 0..state.seats.len();
        let meeting = state.meetings.entry(key).or_default();
        meeting.expected = expected.map_or_else(|| everyone.collect(), <[_]>::to_vec);
        meeting.posts.insert(self.rank, post);
        meeting.present += 1;
        state.seats[self.rank].waiting = Some(key);
        self.room.changed.notify_all();

        let outcome = loop {
            let left = self.time_limit.saturating_sub(started.elapsed());
            if let Some(outcome) = self.outcome(&state, &key, left.is_zero()) {
                break outcome;
            }
            let nap = state.team.as_ref().map_or(left, |_| left.min(LOOK_EVERY));
            let woken = self.room.changed.wait_timeout(state, nap);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        };

        state.seats[self.rank].waiting = None;
        if let Some(meeting) = state.meetings.get_mut(&key) {
            meeting.present -= 1;
            if outcome.is_err() {
                meeting.posts.remove(&self.rank);
            }
            if meeting.present == 0 {
                state.meetings.remove(&key);
            }
        }
        if let Err(error) = &outcome {
            state.seats[self.rank].failed = Some((self.step, error.clone()));
            self.room.changed.notify_all();
        }
        outcome.ok()
    }

    fn outcome(&self, state: &State, key: &Key, late: bool) -> Option<Result<Posts, Error>> {
        if let Some(error) = state
            .absent(key)
            .find_map(|it| state.failure(it, self.step))
        {
            return Some(Err(error));
        }
        let awaited = state.awaited(key);
        let Some(first) = awaited.first() else {
            return Some(Ok(state.meetings[key].posts.clone()));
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
