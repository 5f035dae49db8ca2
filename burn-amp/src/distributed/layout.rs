//! How the trained parameters lie in buckets, and which pieces of them are this rank's.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::sync::{Arc, Weak};

use burn::module::{Module, ParamId};
use burn::tensor::Shape;

use crate::buckets::{Bucket, Placement};
use crate::error::{Error, Result};
use crate::optim::{HostState, Saved, Sharding};
use crate::params::{Parameter, Table};
use crate::precision::MixedPrecision;
use crate::world::{Call, Ranks};

/// The buckets go by the indices of the table.
#[derive(Debug)]
pub struct Layout {
    pub table: Arc<Table>,
    pub buckets: Vec<Bucket>,
    /// This rank's slice of each bucket, with its pieces as the parts.
    pub slices: Vec<Bucket>,
    /// The elements that this rank has of each trained parameter.
    pub ranges: HashMap<ParamId, Range<usize>>,
    /// The running states, which a forward pass changes on each rank in its own way.
    pub states: HashSet<ParamId>,
    pub ranks: Weak<Ranks>,
}

impl Layout {
    pub fn new(model: &MixedPrecision<impl Module>, table: Arc<Table>, ranks: &Arc<Ranks>) -> Self {
        let spec = |it: &Arc<Parameter>| it.trainable.then(|| (it.shape.clone(), it.dtype));
        let buckets = Bucket::all_for(table.params.iter().map(spec), ranks.size);
        let (mut slices, mut ranges) = (Vec::new(), HashMap::new());
        for mut slice in buckets.iter().cloned() {
            slice.len /= ranks.size;
            let (first, end) = (ranks.slice * slice.len, (ranks.slice + 1) * slice.len);
            slice.parts.retain_mut(|part| {
                let elements = part.shape.num_elements();
                let [from, to] =
                    [first, end].map(|at| at.saturating_sub(part.offset).min(elements));
                ranges.insert(table.params[part.index].id, from..to);
                (part.offset, part.shape) = (part.offset.saturating_sub(first), [to - from].into());
                from < to
            });
            slices.push(slice);
        }
        let mut states = model.changing_ids();
        states.retain(|id| !ranges.contains_key(id));
        let ranks = Arc::downgrade(ranks);
        Self {
            table,
            buckets,
            slices,
            ranges,
            states,
            ranks,
        }
    }

    /// This rank's pieces of `whole`. The state of what is not trained stays as it is.
    pub fn cut(&self, whole: HostState) -> Result<HostState> {
        let mut pieces = HostState::new();
        for (id, mut saved) in whole {
            if let Some((range, param)) = self.ranges.get(&id).zip(self.table.get(id)) {
                param.expect_like("optimizer state", &saved.shape)?;
                if range.is_empty() {
                    continue;
                }
                saved.shape = Shape::new([range.len()]);
                for plane in &mut saved.planes {
                    *plane = plane[range.clone()].to_vec();
                }
            }
            pieces.insert(id, saved);
        }
        Ok(pieces)
    }

    /// See [`Sharding::assemble`].
    pub fn assemble_among(
        &self,
        ranks: &Ranks,
        own: Result<HostState>,
        wants: bool,
    ) -> Result<HostState> {
        // For the index of each parameter that has state: its count of steps, and of planes.
        let contents = own.as_ref().map_err(Error::clone).map(|own| {
            let cut = own.iter().filter(|(id, _)| self.ranges.contains_key(id));
            let entry = |(id, it): (&ParamId, &Saved)| {
                Some((self.table.index_of(*id)?, (it.steps, it.planes.len())))
            };
            cut.filter_map(entry).collect::<BTreeMap<_, _>>()
        });
        let contents = ranks.agree(Call::Gather, contents)?.into_iter();
        let contents: BTreeMap<_, _> = contents.flatten().collect();
        let is_cut = |(id, _): &(ParamId, Saved)| self.ranges.contains_key(id);
        let (own, mut whole): (HostState, HostState) = own?.into_iter().partition(is_cut);
        for (index, (steps, _)) in contents.iter().filter(|_| wants) {
            let param = &self.table.params[*index];
            whole.insert(param.id, Saved::of_param(param, *steps, Vec::new()));
        }
        let id_of = |part: &Placement| self.table.params[part.index].id;
        for (bucket, slice) in self.buckets.iter().zip(&self.slices) {
            let present = bucket.parts.iter().filter_map(|it| contents.get(&it.index));
            for plane in 0..present.map(|(_, planes)| *planes).max().unwrap_or(0) {
                let mut values = vec![0.0; slice.len];
                for part in &slice.parts {
                    let piece = own.get(&id_of(part)).map(|saved| &saved.planes[plane][..]);
                    let piece = piece.unwrap_or_default();
                    values[part.offset..][..piece.len()].copy_from_slice(piece);
                }
                let mut all = ranks.host.join_floats(&values)?;
                for part in &bucket.parts {
                    let values = &all.floats_mut()[part.offset..][..part.shape.num_elements()];
                    if let Some(saved) = whole.get_mut(&id_of(part)) {
                        saved.planes.push(values.to_vec());
                    }
                }
            }
        }
        Ok(whole)
    }
}

impl Sharding for Layout {
    fn assemble(&self, own: Result<HostState>, wants: bool) -> Result<HostState> {
        self.assemble_among(&*Ranks::upgrade(&self.ranks)?, own, wants)
    }
}
