//! Cuts Fusion's stream into segments.
//!
//! A segment begins with an operation on a half tensor, and ends before the next product or custom operation. So where it
//! ends follows from the program alone, and the layers of a model share their plans. Operations between segments go to Burn's
//! own fusers. The exceptions are a convolution's gradient in f32, where autotune could choose a faulty kernel for it, an
//! interpolation's, which Burn cannot run, and a random operation, whose plan must also serve while a graph is made.
//!
//! Burn keeps a copy of the fuser for each group of related operations, and searches on while any fuser of any group is
//! open. At a sync it runs whatever no fuser has taken, in half. So this one holds Burn's five, which are out of the registry, and
//! its copies share a [`Search`]. They all close at the same operation, and leave only that one over.

use std::sync::{Arc, Mutex};

use burn::tensor::DType;
use burn_amp_core::lock;
use burn_cubecl::CubeDevice;
use burn_cubecl::fusion::{CubeOptimization, FusedOperation};
use burn_fusion::{FuserProperties, FuserStatus, OperationFuser};
use burn_ir::{OperationIr as Op, TensorId};

use super::checked::Checked;
use super::fusers::{Fuser, Fusers};
use super::kinds::{Kind, has_half, is_dense_conv_gradient, kind, lacking_interpolation, place};
use super::random::random_settings;
use super::segment::Segment;
use super::unfused::Operations;
use crate::device::speed::{accelerates, is_tuned};

/// A stretch without a product is cut after this many operations, or this many uploads, which take memory while they wait.
const MOST_OPERATIONS: usize = 256;
const MOST_UPLOADS: usize = 8;
/// The results of this many operations before such a cut may be temporaries, and so are not rounded.
const RECENT: usize = 32;

#[derive(Clone, Copy, Default, PartialEq)]
enum Owner {
    #[default]
    Nobody,
    Burn,
    Us,
}

/// What has been queued since Fusion last ran anything.
#[derive(Default)]
struct Search {
    owner: Owner,
    has_ended: bool,
    /// The place of each operation that we have taken.
    places: Vec<TensorId>,
    uploads: usize,
}

impl Search {
    fn is_full(&self) -> bool {
        self.places.len() >= MOST_OPERATIONS || self.uploads >= MOST_UPLOADS
    }

    /// Whether `op` belongs to this search. Burn offers an operation again whenever it merges two groups.
    fn admits(&mut self, op: &Op, needs_mending: bool) -> bool {
        let kind = kind(op);
        let computes_in_half = has_half(op) && !matches!(kind, Kind::Bookkeeping | Kind::Opaque);
        match self.owner {
            Owner::Nobody if computes_in_half => self.owner = Owner::Us,
            Owner::Nobody if needs_mending => {
                (self.owner, self.has_ended) = (Owner::Us, true);
                return true;
            }
            // It runs alone, but through us, so that the twins of what it consumes are freed.
            Owner::Nobody if has_half(op) && matches!(op, Op::Drop(_) | Op::Custom(_)) => {
                (self.owner, self.has_ended) = (Owner::Us, true);
                return true;
            }
            Owner::Nobody | Owner::Burn => {
                self.owner = Owner::Burn;
                let is_ours = computes_in_half || needs_mending;
                self.has_ended |= is_ours;
                return !is_ours;
            }
            Owner::Us if self.has_ended => return false,
            Owner::Us if kind != Kind::Opaque && place(op) <= self.places.last().copied() => {
                return true;
            }
            Owner::Us if matches!(kind, Kind::Product | Kind::Opaque) || self.is_full() => {
                self.has_ended = true;
                return false;
            }
            Owner::Us => {}
        }
        self.places.extend(place(op));
        self.uploads += usize::from(matches!(op, Op::Init(_)));
        true
    }
}

pub struct Collector {
    device: CubeDevice,
    search: Arc<Mutex<Search>>,
    /// In a search of Burn's, only the first.
    ops: Vec<Op>,
    burns: Vec<Fuser>,
    /// To reset them takes longer than to run a small segment.
    has_fed_burns: bool,
    /// This group has the operation that ended the search.
    has_refused: bool,
}

impl Collector {
    pub fn new(device: &CubeDevice) -> Self {
        Self {
            device: device.clone(),
            search: Arc::default(),
            ops: Vec::new(),
            burns: Fusers::new(device).all(),
            has_fed_burns: false,
            has_refused: false,
        }
    }

    /// The fuser that Burn would choose, with its score: the first of the best that are ready.
    fn best_of_burns(&self) -> Option<(usize, u64)> {
        if lock(&self.search).owner == Owner::Us {
            return None;
        }
        let properties = self.burns.iter().map(|it| it.properties()).enumerate();
        let ready = properties.filter(|(_, it)| it.ready);
        let scores = ready.map(|(at, it)| (at, it.score));
        scores.rev().max_by_key(|(_, score)| *score)
    }

    /// Without a fuser, Burn would run the operation that we have refused together with those before it.
    fn takes_group(&self, best: Option<(usize, u64)>) -> bool {
        lock(&self.search).owner == Owner::Us
            || self.has_refused && best.is_none_or(|(_, score)| score == 0)
    }
}

impl OperationFuser<CubeOptimization> for Collector {
    fn fuse(&mut self, op: &Op) {
        let needs_mending = is_tuned()
            && is_dense_conv_gradient(op)
            && accelerates(&self.device.client(), DType::F32)
            || lacking_interpolation(op).is_some()
            || random_settings(op).is_some();
        self.has_refused = self.has_refused || !lock(&self.search).admits(op, needs_mending);
        if self.has_refused {
            return;
        }
        let is_ours = lock(&self.search).owner == Owner::Us;
        if is_ours || self.ops.is_empty() {
            self.ops.push(op.clone());
        }
        if !is_ours {
            self.has_fed_burns = true;
            self.burns.iter_mut().for_each(|it| it.fuse(op));
        }
    }

    fn finish(&mut self) -> CubeOptimization {
        let best = self.best_of_burns();
        if let Some((at, _)) = best.filter(|_| !self.takes_group(best)) {
            return CubeOptimization::new(Checked::from(self.burns[at].finish()));
        }
        let search = lock(&self.search);
        let first_recent = search.places.len().saturating_sub(RECENT);
        let operations = Operations {
            ops: self.ops.clone(),
            recent_from: search.is_full().then(|| search.places[first_recent]),
        };
        CubeOptimization::new(Segment::from_state(&self.device, operations))
    }

    fn reset(&mut self) {
        // Copies of the old search may still be in use.
        self.search = Arc::default();
        self.ops.clear();
        if std::mem::take(&mut self.has_fed_burns) {
            self.burns.iter_mut().for_each(|it| it.reset());
        }
        self.has_refused = false;
    }

    fn status(&self) -> FuserStatus {
        let search = lock(&self.search);
        let is_open = |it: &Fuser| matches!(it.status(), FuserStatus::Open);
        match !search.has_ended && (search.owner == Owner::Us || self.burns.iter().any(is_open)) {
            true => FuserStatus::Open,
            false => FuserStatus::Closed,
        }
    }

    fn properties(&self) -> FuserProperties {
        let best = self.best_of_burns();
        let score = match self.takes_group(best) {
            true => Some(u64::from(u32::MAX)),
            false => best.map(|(_, score)| score),
        };
        let (ready, score) = (score.is_some(), score.unwrap_or(0));
        FuserProperties { ready, score }
    }

    fn len(&self) -> usize {
        let best = self.best_of_burns();
        let burns = best.filter(|_| !self.takes_group(best));
        burns.map_or(self.ops.len(), |(at, _)| self.burns[at].len())
    }

    fn clone_dyn(&self) -> Fuser {
        Box::new(Self {
            device: self.device.clone(),
            search: self.search.clone(),
            ops: self.ops.clone(),
            burns: self.burns.iter().map(|it| it.clone_dyn()).collect(),
            has_fed_burns: self.has_fed_burns,
            has_refused: self.has_refused,
        })
    }
}
