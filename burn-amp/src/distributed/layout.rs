//! How the trained parameters lie in buckets, and which pieces of them are this rank's.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, Weak};

use burn::module::{Module, ParamId};
use burn::tensor::Shape;

use crate::buckets::Bucket;
use crate::error::Result;
use crate::optim::{Saved, SavedState, Sharding};
use crate::params::{Parameter, Source, Table};
use crate::precision::MixedPrecision;
use crate::world::{Call, Lender, Piece, Ranks, Wanted};

/// The buckets go by the indices of the table.
#[derive(Debug)]
pub struct Layout {
    pub table: Arc<Table>,
    pub buckets: Vec<Bucket>,
    /// This rank's slice of each bucket, with its pieces as the parts.
    pub slices: Vec<Bucket>,
    /// The elements that this rank has of each trained parameter.
    pub ranges: HashMap<ParamId, Range<usize>>,
    /// The running states, which a forward pass changes on each rank in its own way. They are in the table's order.
    pub states: Vec<ParamId>,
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
        let (changing, ids) = (model.changing_ids(), table.params.iter().map(|it| it.id));
        let states = ids
            .filter(|id| changing.contains(id) && !ranges.contains_key(id))
            .collect();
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
    pub fn cut(&self, whole: SavedState) -> Result<SavedState> {
        let mut pieces = SavedState::new();
        for (id, mut saved) in whole {
            if let Some((range, param)) = self.ranges.get(&id).zip(self.table.get(id)) {
                param.expect_like("optimizer state", &saved.shape)?;
                if range.is_empty() {
                    continue;
                }
                saved.shape = Shape::new([range.len()]);
                saved.planes = saved
                    .planes
                    .into_iter()
                    .map(|it| it.slice(range.clone()))
                    .collect();
            }
            pieces.insert(id, saved);
        }
        Ok(pieces)
    }
}

/// This rank's pieces of an optimizer's state, each with the place of its first value. They go by their indices in the table.
struct Loan(HashMap<usize, (usize, Saved)>);

impl Lender for Loan {
    fn piece(&self, wanted: Wanted) -> Result<Piece> {
        let Some((first, saved)) = self.0.get(&wanted.index) else {
            return Ok(Piece::default());
        };
        let (first, values) = (*first, saved.planes[wanted.plane].read()?);
        Ok(Piece { first, values })
    }
}

impl Sharding for Layout {
    fn assemble(&self, own: Result<SavedState>) -> Result<SavedState> {
        let ranks = Ranks::upgrade(&self.ranks)?;
        let (mut pieces, mut whole) = (HashMap::new(), SavedState::new());
        // For the index of each parameter that has state: its count of steps, and of planes.
        let contents = own.map(|own| {
            for (id, saved) in own {
                match self.table.index_of(id).zip(self.ranges.get(&id)) {
                    Some((index, range)) => _ = pieces.insert(index, (range.start, saved)),
                    None => _ = whole.insert(id, saved),
                }
            }
            BTreeMap::from_iter(
                pieces
                    .iter()
                    .map(|(index, (_, it))| (*index, (it.steps, it.planes.len()))),
            )
        });
        let contents = ranks.agree(Call::Gather, contents)?.into_iter().flatten();
        let loan: Arc<dyn Lender> = Arc::new(Loan(pieces));
        let lender = ranks.lend(&loan);
        for (index, (steps, planes)) in contents {
            let param = &self.table.params[index];
            let source = |plane| {
                let wanted = Wanted {
                    lender,
                    index,
                    plane,
                };
                let (ranks, loan, len) = (ranks.clone(), loan.clone(), param.elements());
                Source::deferred(move || ranks.fetch(wanted, &*loan, len))
            };
            whole.insert(
                param.id,
                Saved::of_param(param, steps, (0..planes).map(source).collect()),
            );
        }
        Ok(whole)
    }

    fn end_reading(&self, own: Result<()>) -> Result<()> {
        Ranks::upgrade(&self.ranks)?
            .agree(Call::Gather, own)
            .map(drop)
    }
}
