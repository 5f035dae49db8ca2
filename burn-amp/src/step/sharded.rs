//! What sharded state, as in ZeRO's first stage, adds to a step: an exchange between its scan and its decision.
//!
//! Every host decides from the same numbers, so all have the same record, whatever their devices.

use std::collections::HashMap;
use std::sync::Arc;

use burn::backend::DispatchTensor;
use burn_amp_core::extension::Tensors;
use serde::{Deserialize, Serialize};

use super::prepared::{Prepared, Stepped};
use crate::device::readback::Readback;
use crate::device::tensor::{device_of, from_floats, from_words, read_words};
use crate::error::Result;
use crate::ops::decision::{Summary, decide, root};
use crate::ops::{Check, Decision};
use crate::params::Values;
use crate::scale::Coverage;
use crate::scale::rule::{DIVERGED_WORD, STATE_WORDS, outcome};

/// What a rank has found in its piece of a gradient.
#[derive(Serialize, Deserialize)]
pub struct Scanned {
    /// The parameter's place among those that have a gradient. The foreign gradients share the place after those.
    place: usize,
    summary: Summary,
}

/// Each call gives what all ranks have passed, or an error if any has passed one.
pub trait ShardExchange {
    fn scans(&mut self, own: Result<Vec<Scanned>>) -> Result<Vec<Scanned>>;

    /// After the update: the places of the weights that would have left their range.
    fn overflows(&mut self, own: Result<Vec<usize>>) -> Result<Vec<usize>>;
}

pub struct Shards<'a> {
    /// The whole parameters of the step.
    pub coverage: &'a [Coverage],
    pub loss: f32,
    /// The running statistics, which no shard has.
    pub statistics: Values,
    pub exchange: &'a mut dyn ShardExchange,
}

impl Shards<'_> {
    /// `foreign` has the pieces of other optimizers' gradients, and their scale. `records` are those of the scaler's latest step and of the optimizer's.
    pub(super) fn update(
        self,
        prepared: Result<Option<Prepared>>,
        (foreign, scale): (Tensors, DispatchTensor),
        mut check: Check,
        records: [DispatchTensor; 2],
        update: impl FnOnce(Prepared, Decision) -> Result<Stepped>,
    ) -> Result<Stepped> {
        let reached = self.coverage.iter().filter(|it| it.has_gradient);
        let params: Arc<[_]> = reached.map(|it| it.param.clone()).collect();
        let places: HashMap<_, _> = params.iter().map(|it| it.id).zip(0..).collect();
        let pieces = prepared.iter().flatten().flat_map(|it| &*it.scanned);
        let own: Vec<usize> = pieces.map(|piece| places[&piece.id]).collect();

        let device = device_of(&records[0]);
        let [shared, latest] = records.map(read_words);
        let scan = || {
            shared.clone().and(latest.clone())?;
            let prepared = prepared.as_ref().map_err(Clone::clone)?.iter();
            let pieces = prepared.flat_map(|it| &it.inputs[Check::FIXED_INPUTS..]);
            let found = Summary::of_each(pieces.cloned().chain(foreign).collect(), scale)?;
            let places = own.iter().copied().chain(std::iter::repeat(params.len()));
            let scanned = |(place, summary)| Scanned { place, summary };
            Ok(places.zip(found).map(scanned).collect())
        };
        let mut summaries = vec![Summary::default(); params.len() + 1];
        for Scanned { place, summary } in self.exchange.scans(scan())? {
            summaries[place].absorb(summary);
        }
        (check.grads, check.counted, check.foreign) = (summaries.len(), params.len(), 1);
        let (state, mut record) = decide(&check, &summaries, &[self.loss], [&shared?, &latest?]);

        if state.outcome == outcome::APPLIED {
            let words = record[..STATE_WORDS].iter();
            let decision = Decision {
                state: words.map(|word| word.to_le_bytes()).collect(),
                norms: own.iter().map(|at| root(summaries[*at].squares)).collect(),
            };
            let overflows = prepared?.map_or(Ok(Vec::new()), |prepared| {
                let stepped = update(prepared, decision)?;
                let flags = stepped.record.words.get()?[STATE_WORDS..].chunks_exact(2);
                let flagged = own.iter().zip(flags).filter(|(_, flags)| flags[0] != 0);
                Ok(flagged.map(|(place, _)| *place).collect())
            });
            for place in self.exchange.overflows(overflows)? {
                (record[DIVERGED_WORD], record[STATE_WORDS + 2 * place]) = (1, 1);
            }
        }
        let record = Readback::known(from_words(&record, &device), record);
        let scale = from_floats(vec![state.scale], &device).into_dispatch();
        Ok(Stepped::new(record, params, scale))
    }
}
